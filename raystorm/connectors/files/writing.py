"""Turns rows into whole files. Both the sink bolt and Trident's step write through this."""

import datetime as dt
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Literal, NamedTuple

import pyarrow as pa

from raystorm.connectors.files import hive
from raystorm.connectors.files.encoders import ENCODERS
from raystorm.connectors.files.storage import S3, at_start, outages, storage_of
from raystorm.data.codecs import OBJECT
from raystorm.data.groups import group_rows
from raystorm.errors import DefinitionError, InputError, unknown_name

FileFormat = Literal["parquet", "jsonl", "jsonl.gz", "csv", "csv.gz"]
_types = pa.types
# The dot is that of a draft which a crash left half written.
_DRAFT_NAME = re.compile(r"\.?([0-9]+)-[0-9a-f]{32}")


class Draft(NamedTuple):
    """A finished file that is still hidden. Its paths start from the sink's folder."""

    path: str
    #: Where it will appear, and what its name will end with.
    folder: str
    format: str


class FileWriter:
    def __init__(
        self, folder: str, file_format: FileFormat, partition_by: str | None, s3: S3 | None
    ) -> None:
        if file_format not in ENCODERS:
            raise DefinitionError(f"format is one of {unknown_name(file_format, ENCODERS)}")
        self._storage = storage_of(folder, s3)
        self.is_local = not isinstance(self._storage, S3)
        self._folder = os.path.abspath(os.path.expanduser(folder)) if self.is_local else folder
        self._format = file_format
        self._partition_by = partition_by

    @property
    def settings(self) -> dict[str, str | None]:
        """All that decides which files a table becomes."""
        return {"folder": self._folder, "format": self._format, "partition_by": self._partition_by}

    @property
    def output(self) -> tuple[str, str]:
        """Its folder, and a path below that which is like those of its files."""
        part = "" if self._partition_by is None else hive.folder_name(self._partition_by, "value")
        return self._folder, os.path.join(part, f"{new_stem(0)}.{self._format}")

    def check_folder(self) -> None:
        try:
            # A full disk is an outage even at the start.
            with nullcontext() if self.is_local else at_start(), outages(self._folder):
                self._storage.check_writable(self._folder)
        except OSError as error:
            raise InputError(f"cannot write to {self._folder!r}: {error}") from None

    def check_fields(self, fields: pa.Schema) -> None:
        for field in fields:
            if OBJECT.extension_name in str(field.type):
                raise DefinitionError(f"field {field.name!r} holds objects, which no file can")
        if (name := self._partition_by) is None:
            return
        if name not in fields.names:
            known = unknown_name(name, fields.names)
            raise DefinitionError(f"partition_by is {name!r}, but the fields are: {known}")
        kinds = _types.is_string, _types.is_integer, _types.is_date, _types.is_boolean
        if len(fields) == 1 or not any(is_a(fields.field(name).type) for is_a in kinds):
            raise DefinitionError("partition_by names a str, int, date or bool among other fields")

    def check_rows(self, batch: pa.RecordBatch | pa.Table) -> None:
        """Refuse now what would fail the whole of a file later."""
        if self._partition_by is not None:
            self._folders_for(batch[self._partition_by].unique())

    def write(self, table: pa.Table, stem: str) -> int:
        """Say how many files it took. Writing the same again replaces them with their like."""
        count = 0
        for folder, part in self._parts(table):
            self._put(os.path.join(folder, f"{stem}.{self._format}"), part)
            count += 1
        return count

    def draft(self, table: pa.Table, owner: str, txid: int) -> list[Draft]:
        drafts = []
        for folder, part in self._parts(table):
            path = os.path.join(_drafts_folder(owner), f"{txid}-{uuid.uuid4().hex}")
            self._put(path, part)
            drafts.append(Draft(path, folder, self._format))
        return drafts

    def drafts_of(self, owner: str) -> dict[str, int]:
        """The txid of each path."""
        folder = _drafts_folder(owner)
        with outages(self._folder):
            names = map(os.path.basename, self._storage.paths_in(self.locate(folder)))
        matches = filter(None, map(_DRAFT_NAME.match, names))
        return {os.path.join(folder, match.string): int(match[1]) for match in matches}

    def reveal(self, draft: Draft, stem: str) -> None:
        """Does nothing if it was revealed before."""
        final = os.path.join(draft.folder, f"{stem}.{draft.format}")
        with outages(self._folder), suppress(FileNotFoundError):
            self._storage.move(self.locate(draft.path), self.locate(final))

    def discard(self, path: str) -> None:
        with outages(self._folder), suppress(FileNotFoundError):
            self._storage.delete(self.locate(path))

    def locate(self, path: str) -> str:
        return os.path.join(self._folder, path)

    def _put(self, path: str, table: pa.Table) -> None:
        encode = partial(ENCODERS[self._format], table.replace_schema_metadata())
        with outages(self._folder):
            self._storage.put(self.locate(path), encode)

    def _parts(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        if self._partition_by is None:
            yield "", table
            return
        groups = group_rows([table[self._partition_by].combine_chunks()], len(table))
        if self._format == "parquet":
            # Its readers take the field from the folder, and refuse to have it twice.
            table = table.drop_columns(self._partition_by)
        order, bounds = groups.members()
        table = table.take(order)
        for index, folder in enumerate(self._folders_for(groups.keys[0])):
            yield folder, table[bounds[index] : bounds[index + 1]]

    def _folders_for(self, values: pa.Array) -> list[str]:
        assert self._partition_by is not None
        texts = values.cast(pa.string()).to_pylist()
        return [hive.folder_name(self._partition_by, text) for text in texts]


def _drafts_folder(owner: str) -> str:
    return os.path.join(".drafts", owner)


def new_stem(now: float) -> str:
    """Names sort by time, and no two tasks or runs share one."""
    moment = dt.datetime.fromtimestamp(now, dt.UTC)
    return f"{moment:%Y%m%dT%H%M%S.%f}Z-{uuid.uuid4().hex[:12]}"
