"""The files that one source knows, kept in the space so that all its tasks and runs agree on them.

The catalog is a log. Each write adds one version with the records that changed, and is guarded by
the version before it, so an old view of the disk never replaces a newer one. A task catches up by
reading the versions after its own. A record is written before any position that names it, and so
is lost in a power cut only with that position.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from raystorm.connectors.files.fingerprint import Fingerprint, Sample
from raystorm.connectors.files.storage import Stat
from raystorm.space.records import Change, Delete, Guard, Put, Records
from raystorm.space.state_layout import prefix_range

_FEWEST_VERSIONS_TO_COMPACT = 256


class FileRecord(NamedTuple):
    """It has no device number, since those change at a reboot."""

    #: `PATH@VERSION`, after where and when it was first seen. Its partitions are `NAME#PIECE`.
    name: str
    #: Where it is or was last. Empty if it is gone and another file has taken that path.
    path: str
    inode: int = 0
    size: int = -1
    mtime_ns: int = 0
    ctime_ns: int = 0
    #: A `Fingerprint` as text. Empty for an object in S3, and for a file with no content yet.
    content: str = ""
    pieces: Sequence[int] = ()
    #: Whether it gains no more pieces, as a file that has been compressed does not.
    has_all_pieces: bool = False
    #: Whether it is read on in a copy, which lacks what was written after that was made.
    is_copy: bool = False
    #: If it lies outside the source's paths: the path inside them that it came from.
    home: str = ""
    #: The path that it had before this one.
    left: str = ""
    #: Lines that start before this offset are not read.
    skip: int = 0
    #: The last write to any rotated log beside it, as of when it was first seen.
    older_logs_ns: int = 0
    mount: str = ""
    #: When it was first missed, in seconds since the epoch.
    gone_since: float | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.parse(self.content)

    @property
    def stamp(self) -> str:
        """Differs after any write to the file."""
        return f"{self.inode}:{self.size}:{self.ctime_ns}"

    @property
    def partitions(self) -> list[str]:
        return [f"{self.name}#{piece}" for piece in self.pieces]

    def has(self, stat: Stat) -> bool:
        return self[2:6] == stat

    def seen_as(self, sample: Sample) -> "FileRecord":
        return self._replace(
            **sample.stat._asdict(),
            path=sample.path,
            content=str(sample.fingerprint),
            left=self.left if sample.path == self.path else self.path,
            gone_since=None,
        )


#: By name. None deletes a record.
Changes = Mapping[str, FileRecord | None]


class Catalog:
    """One process's copy. With no `store` it is the only one."""

    def __init__(self, store: Records | None, bucket: str, prefix: str) -> None:
        self._store, self.bucket, self._prefix = store, bucket, prefix
        self.version = 0
        #: Where the space was at the last write, if it is a folder.
        self.space_folder = ""
        self.by_name: dict[str, FileRecord] = {}
        #: Those that are not gone.
        self.by_path: dict[str, FileRecord] = {}
        self.gone: dict[str, FileRecord] = {}
        #: The names of the records that have changed since someone last emptied this.
        self.changed: dict[str, None] = {}
        self._keys: list[str] = []

    def catch_up(self) -> None:
        if self._store is None:
            return
        start, stop = self._key(self.version + 1), prefix_range(f"{self._prefix}log/")[1]
        for key, value in self._store.scan(self.bucket, start, stop):
            is_whole, self.space_folder, rows, deleted = json.loads(value)
            changes: dict[str, FileRecord | None] = {row[0]: FileRecord._make(row) for row in rows}
            if is_whole:
                deleted, self._keys = self.by_name.keys() - changes.keys(), []
            self._apply(key, changes | dict.fromkeys(deleted))

    def write(self, changes: Changes, also: Iterable[Change] = (), *, version: int = 0) -> None:
        """Raises `GuardError` if this copy is out of date."""
        version = max(version, self.version + 1)
        is_whole = len(self._keys) > max(_FEWEST_VERSIONS_TO_COMPACT, len(self.by_name) // 10)
        if self._store is not None:
            written = {**self.by_name, **changes} if is_whole else changes
            rows = [record for record in written.values() if record]
            deleted = [name for name, record in changes.items() if record is None]
            entry = json.dumps([is_whole, self.space_folder, rows, deleted], separators=(",", ":"))
            latest = f"{self._prefix}version"
            self._store.write(
                [
                    *(Delete(self.bucket, key) for key in self._keys if is_whole),
                    Put(self.bucket, self._key(version), entry.encode()),
                    Put(self.bucket, latest, b"%d" % version),
                    *also,
                ],
                guard=Guard(self.bucket, latest, b"%d" % self.version if self.version else None),
                durable=False,
            )
        self._keys = [] if is_whole else self._keys
        self._apply(self._key(version), changes)

    def rulings(self) -> dict[str, int | None]:
        """By path, the line from which the user has said to read it. None is its end."""
        prefix = self.ruling_key("")
        found = self._store.scan(self.bucket, *prefix_range(prefix)) if self._store else []
        return {unquoted(key.removeprefix(prefix)): json.loads(line) for key, line in found}

    def add_ruling(self, path: str, line: int | None) -> None:
        assert self._store is not None
        self._store.write([Put(self.bucket, self.ruling_key(path), json.dumps(line).encode())])

    def ruling_key(self, path: str) -> str:
        return f"{self._prefix}settled/{quoted(path)}"

    def _key(self, version: int) -> str:
        return f"{self._prefix}log/{version:016}"

    def _apply(self, key: str, changes: Changes) -> None:
        by_name, by_path = self.by_name, self.by_path
        for name, record in changes.items():
            if (before := by_name.get(name)) is not None:
                if before == record:
                    continue
                self.gone.pop(name, None)
                if by_path.get(before.path) is before:
                    del by_path[before.path]
            self.changed[name] = None
            if record is None:
                by_name.pop(name, None)
            elif record.gone_since is None:
                by_name[name] = by_path[record.path] = record
            else:
                by_name[name] = self.gone[name] = record
        self.version = int(key.rpartition("/")[2])
        self._keys.append(key)


def place_of(partition: str) -> tuple[str, int]:
    """The name of its file, and its piece."""
    name, _, piece = partition.rpartition("#")
    return (name, int(piece)) if name else (partition, 0)


def quoted(path: str) -> str:
    """A file's name need not be valid Unicode, but a partition's must."""
    return quote(os.fsencode(path))


def unquoted(name: str) -> str:
    return os.fsdecode(unquote_to_bytes(name))
