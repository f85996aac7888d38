"""An existing Redis stream as a source. Needs the `redis` extra, and Redis 7.

A position is `[id of the last entry read, number of entries that are read or known to be gone]`.
Ids have gaps, so at the stream's end only that number shows whether later entries were trimmed.
Short of the end, the number misses entries that XDEL removed, so the next entry's id is added.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, Literal

import pyarrow as pa

from raystorm.connectors.decoders import decode_or_blame
from raystorm.connectors.resetting import reset_command
from raystorm.data.codecs import Pickled
from raystorm.data.column_conversion import ColumnConverter
from raystorm.data.conversion import PLAIN, is_bytes
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError, EmitError, InputError
from raystorm.space.redis import Server
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader, Replay, Source

__all__ = ["RedisStream"]

_BATCH_ROWS, _BATCH_BYTES = 8192, 2 << 20
_CONVERTER = ColumnConverter(PLAIN, nulls_are_missing=True)


class RedisStream(Source):
    """Reads the stream at `key`, from where this topology last committed. It changes nothing there.

    Each field of `emits` is parsed from the entry's field of that name, except `id_field`, which
    gets the entry's id. Without `follow`, it ends where the stream ended when the topology started.
    """

    replay: Replay = "transactional"

    def __init__(
        self,
        url: str,
        key: str,
        emits: SchemaLike,
        *,
        id_field: str | None = None,
        start: Literal["earliest", "latest"] = "earliest",
        follow: bool = True,
        expired: Literal["stop", "skip"] = "stop",
    ) -> None:
        self.emits = self._schema = Schema.of(emits)
        for name, codec in self._schema.fields.items():
            if isinstance(codec, Pickled):
                raise DefinitionError(
                    f"field {name!r} is {codec.label}, which an entry's text cannot be read as; "
                    "declare it as bytes, and decode it in the next step"
                )
        if id_field is not None and id_field not in self._schema.fields:
            raise DefinitionError(f"id_field is {id_field!r}, so emits needs that field")
        if start not in ("earliest", "latest") or expired not in ("stop", "skip"):
            raise DefinitionError("start is 'earliest' or 'latest', and expired 'stop' or 'skip'")
        self._url, self._key, self._id_field = url, key, id_field
        self._start, self._skips_expired = start, expired == "skip"
        self.bounded = not follow
        self.default_name = "redis_stream"
        self._context: Context | None = None

    def partitions(self) -> list[str]:
        if self._context is None:
            server = Server(self._url)
            self._label = f"stream {self._key!r} at {server.location}"
            with server.explaining() as client, client:
                if client.type(self._key) != b"stream":
                    raise InputError(f"there is no {self._label}")
                about = client.xinfo_stream(self._key)
            if "entries-added" not in about:
                raise InputError(f"to read {self._label}, the server must be Redis 7 or later")
            self._last = _end(about)
        return [self._key]

    def prepare(self, context: Context) -> None:
        self._context, self._server = context, Server(self._url)
        # The client's own conversion makes a tuple and a dict of each entry, in Python.
        self._server.client.set_response_callback("XRANGE", lambda entries, **_: entries)

    def open(self, partition: str, position: Position) -> Reader:
        is_latest = position is None and self._start == "latest"
        return _EntryReader(self, self._last if is_latest else position)

    def close(self) -> None:
        self._server.close()

    def _parse(self, texts: pa.RecordBatch) -> pa.RecordBatch:
        columns = {}
        for name, codec in self._schema.fields.items():
            if texts[name].null_count and codec.is_required:
                raise ValueError(f"field {name!r} is missing")
            try:
                cells = texts[name] if is_bytes(codec.arrow) else texts[name].cast(pa.string())
                columns[name] = _CONVERTER.member({name: cells}, name, codec, len(texts))
            except pa.ArrowInvalid:
                raise ValueError(f"field {name!r} is not UTF-8") from None
            except EmitError as error:
                raise ValueError(f"field {name!r} {error}") from None
        return pa.record_batch(columns)


class _EntryReader(Reader):
    def __init__(self, source: RedisStream, position: Position) -> None:
        self._source = source
        self.position = position
        self._batch_rows = 16

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        source, count = self._source, min(max_rows, self._batch_rows)
        stop = until or (source._last if source.bounded else None)
        after = self.position[0] if self.position else "0-0"
        with source._server.explaining() as client, client.pipeline() as together:
            together.xinfo_stream(source._key)
            together.xrange(source._key, f"({after}", stop[0] if stop else "+", count + 1)
            about, entries = together.execute()
        passed = self._passed(about, after)
        if len(entries) <= count:
            reached = stop or _end(about)
            self.position = reached if _order(reached[0]) >= _order(after) else self.position
            self.ended = source.bounded and until is None
        else:
            following = entries.pop()[0].decode()
            self.position = [entries[-1][0].decode(), passed + count, following]
        return self._rows(entries) if entries else None

    def _passed(self, about: dict[str, Any], after: str) -> int:
        """The number of entries that are read or known to be gone."""
        source, deleted = self._source, about["entries-added"] - about["length"]
        assert source._context is not None
        if self.position is None:
            return deleted
        last, added = _end(about)
        if _order(after) > _order(last) or self.position[1] > added:
            raise InputError(
                f"{source._label} is shorter than it was at {after}: it was made again, or Redis "
                f"lost entries. To read it afresh: {reset_command(source._context)}"
            )
        oldest = about["first-entry"]
        if oldest and _order(oldest[0].decode()) <= _order(after):
            return self.position[1]
        missed = _trimmed_unread(self.position, about)
        if missed <= 0:
            return deleted
        if not source._skips_expired:
            raise InputError(
                f"{missed} entries of {source._label} were deleted before they were read. To go "
                'on from the oldest, pass expired="skip"'
            )
        source._context.count("expired", missed)
        return deleted

    def _rows(self, entries: Sequence[Any]) -> pa.RecordBatch:
        source = self._source
        columns = _columns(list(map(itemgetter(1), entries)), source._schema.names)
        if source._id_field is not None:
            columns[source._id_field] = list(map(itemgetter(0), entries))
        texts = pa.record_batch({n: pa.array(cells, pa.binary()) for n, cells in columns.items()})
        self._batch_rows = max(1, min(_BATCH_BYTES * len(texts) // texts.nbytes, _BATCH_ROWS))
        return decode_or_blame(
            source._parse, texts, lambda row: f"entry {entries[row][0].decode()} of {source._label}"
        )


def _trimmed_unread(position: list[Any], about: dict[str, Any]) -> int:
    """At most how many, now that all which was read is gone. Redis counts XDEL and trims as one."""
    after, passed, *following = position
    oldest, last_xdel = about["first-entry"], about["max-deleted-entry-id"].decode()
    if oldest and [oldest[0].decode()] == following:
        return 0
    # Only the highest id that XDEL removed is on record.
    has_xdel = [last_xdel] == following if following else _order(last_xdel) > _order(after)
    return about["entries-added"] - about["length"] - passed - has_xdel


def _columns(members: Sequence[list[bytes]], names: Sequence[str]) -> dict[str, Sequence[Any]]:
    """Each entry's members are names and values by turns. Mostly all have the same names."""
    count, width = len(members), len(members[0])
    flat = list(chain.from_iterable(members))
    turns = [flat[at::width] for at in range(width)] if len(set(map(len, members))) == 1 else []
    if turns and all(column.count(column[0]) == count for column in turns[::2]):
        found = {named[0]: cells for named, cells in zip(turns[::2], turns[1::2], strict=True)}
        return {name: found.get(name.encode(), [None] * count) for name in names}
    entries = [dict(zip(each[::2], each[1::2], strict=True)) for each in members]
    return {name: [entry.get(name.encode()) for entry in entries] for name in names}


def _end(about: dict[str, Any]) -> list[Any]:
    return [about["last-generated-id"].decode(), about["entries-added"]]


def _order(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))
