"""What a simulation puts in place of a real source or sink."""

from typing import Any, Self

import pyarrow as pa

from raystorm.data.rows import Row
from raystorm.data.schema import Schema
from raystorm.topology.components import Bolt
from raystorm.topology.sources import Position, Reader, Replay, Source


class _Shared:
    """Lives outside the tasks, as a broker or a database would, and so outlasts their deaths."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __copy__(self) -> Self:
        return self


class Feed(_Shared, Source):
    replay: Replay = "transactional"

    def __init__(self, schema: Schema) -> None:
        self.emits = schema
        self.table = pa.Table.from_batches([], schema.arrow)
        self.ended = False

    def add(self, rows: Any) -> None:
        self.table = pa.Table.from_batches([*self.table.to_batches(), self.emits.to_batch(rows)])

    def partitions(self) -> list[str]:
        return ["feed"]

    def open(self, partition: str, position: Position) -> Reader:
        return _FeedReader(self, position or 0)


class _FeedReader(Reader):
    def __init__(self, feed: Feed, position: int) -> None:
        self._feed = feed
        self._next = position

    def read(self, max_rows: int, until: Position = None) -> pa.Table | None:
        table = self._feed.table
        rows = table.slice(
            self._next, max_rows if until is None else min(max_rows, until - self._next)
        )
        self._next += rows.num_rows
        self.position = self._next or None
        self.ended = self._feed.ended and self._next == table.num_rows
        return rows if rows.num_rows else None


class Capture(Bolt):
    def __init__(self) -> None:
        self.log = _Log()

    def execute(self, row: Row) -> None:
        self.log.rows.append(row)


class _Log(_Shared):
    def __init__(self) -> None:
        self.rows: list[Row] = []
