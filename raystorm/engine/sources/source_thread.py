"""The reader thread of a `Source`, and the form of it that a plain topology uses.

Trident's form, which also replays logged ranges, is in `operators/source_threads.py`.
"""

from collections.abc import Mapping
from functools import partial

from raystorm.data.schema import Schema
from raystorm.engine.operator import TaskContext
from raystorm.engine.sources.partitions import Partitions
from raystorm.engine.sources.reader_thread import ReaderThread
from raystorm.engine.user_code.retry import retry
from raystorm.errors import TopologyError
from raystorm.space.errors import OvertakenError
from raystorm.topology.components import DEFAULT_STREAM
from raystorm.topology.settings import Options
from raystorm.topology.sources import Position, Source


class SourceThread(ReaderThread):
    def __init__(self, task: TaskContext, source: Source, schema: Schema, options: Options) -> None:
        super().__init__(task)
        self._source = source
        self._partitions = Partitions(task, source, schema, options)

    def open(self) -> None:
        self._partitions.prepare()

    def commit(self, positions: Mapping[str, Position]) -> None:
        self._partitions.commit(positions)

    def close(self) -> None:
        self._partitions.close()

    def _rows_wanted(self) -> int:
        return max(self.read_ahead.room, 1)

    def _read(self) -> bool:
        """Add a batch to `read_ahead`, if any partition has moved."""
        if (batch := self._partitions.read(self._rows_wanted())) is not None:
            self.read_ahead.add(batch)
        return batch is not None


class AckedSourceThread(SourceThread):
    """With no transaction to commit its positions, it stores them itself as rows are acked."""

    def __init__(self, task: TaskContext, source: Source) -> None:
        component = task.component
        super().__init__(task, source, component.streams[DEFAULT_STREAM], component.options)
        self._name, self._stored = component.name, task.graph.stored_positions

    def open(self) -> None:
        super().open()
        self._resume()
        # Its predecessor may have been idle, not ended: dead letters can still be released.
        self.ended &= self._source.bounded

    def commit(self, positions: Mapping[str, Position]) -> None:
        if ours := {p: at for p, at in positions.items() if not self._source.keeps_position(p)}:
            retry(self._task, "commit", partial(self._stored.store, self._name, ours))
        # Last, because the source may now discard what a successor would otherwise ask it for.
        super().commit(positions)

    def _resume(self) -> None:
        self._partitions.rewind(retry(self._task, "seek", partial(self._stored.load, self._name)))

    def _fetch(self) -> bool:
        try:
            has_read = self._read()
        except TopologyError as error:
            if not isinstance(error.__cause__, OvertakenError):
                raise
            # A superseded task has processed those rows, and nothing fences a plain topology.
            self._resume()
            return True
        self.ended = self._partitions.ended
        if self._partitions.is_spent != self.is_spent:
            self.is_spent = not self.is_spent
            self.read_ahead.rouse()
        return has_read
