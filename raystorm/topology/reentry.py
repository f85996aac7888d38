"""The hidden source through which released dead letters re-enter the component that failed."""

from collections.abc import Mapping
from functools import cached_property

import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.space import dead_letters
from raystorm.space.space import Space
from raystorm.space.stream import Cursor, Stream
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader, Replay, Source


class Reentry(Source):
    replay: Replay = "transactional"
    bounded = False
    is_auxiliary = True

    def __init__(self, stream: str, emits: Schema, *, is_lazy: bool = False) -> None:
        """With `is_lazy`, the stream is made by its first row, and until then fixes no fields."""
        self.stream_name, self._is_lazy = stream, is_lazy
        self.emits = emits

    def use_space(self, space: Space) -> None:
        self.space = space
        if self.stream_name not in space.streams():
            if not self._is_lazy:
                space.stream(self.stream_name, dead_letters.with_notes(self.emits))
        else:
            dead_letters.check_convertible(space, self.stream_name, self.emits)

    @cached_property
    def stream(self) -> Stream:
        return self.space.stream(self.stream_name)

    def partitions(self) -> list[str]:
        return ["0"]

    def keeps_position(self, partition: str) -> bool:
        return True

    def prepare(self, context: Context) -> None:
        self.context = context

    def open(self, partition: str, position: Position) -> Reader:
        return _Released(self, position)

    def commit(self, positions: Mapping[str, Position]) -> None:
        self.stream.register(self.context.topology, self.context.component)
        self.stream.commit(self.context.topology, self.context.component, {0: positions["0"]})


class _Released(Reader):
    def __init__(self, source: Reentry, offset: int | None) -> None:
        self._source, self._start = source, offset

    @cached_property
    def _cursor(self) -> Cursor:
        source = self._source
        reader = source.context.topology, source.context.component
        return source.stream.resume(*reader, 0, self._start, source.emits)

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        if until is None:
            until = dead_letters.released_offset(self._source.space, self._source.stream_name)
        if not until:
            return None
        batch = self._cursor.read(min(max_rows, until - self._cursor.offset))
        if batch is not None:
            self.position = self._cursor.offset
        return batch
