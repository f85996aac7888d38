"""The hand-over from a spout's own thread, where it may block, to its task's."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.topology.components import DEFAULT_STREAM

_READ_AHEAD_BYTES = 2 << 20
# One call of a spout may overshoot its allowance by this much before its emits wait.
_SPARE_ITEMS = 256


class SpoutRow(NamedTuple):
    """A packed row with a stream, an id or a task. Other rows are queued as bare tuples."""

    stream: str
    row: Any
    id: Any
    task: int | None


@dataclass(slots=True)
class Place:
    """Where a source's partition stands after a batch, and how much of that is not yet acked."""

    partition: str
    position: Any
    unacked: int


@dataclass(slots=True)
class SpoutBatch:
    stream: str
    batch: pa.RecordBatch
    tasks: Indices | None = None
    #: The user's ids: one for each row, or a single one for the batch. None if there are none.
    ids: Sequence[Any] | None = None
    place: Place | None = None
    #: How many times these rows have failed.
    failures: int = 0

    @classmethod
    def of_partition(cls, partition: str, batch: pa.RecordBatch, position: Any) -> Self:
        return cls(DEFAULT_STREAM, batch, place=Place(partition, position, batch.num_rows))


class ReadAhead:
    """Each counter has one writer, so neither thread takes a lock."""

    def __init__(self, wake_task: Callable[[], None]) -> None:
        self.items: deque[Any] = deque()
        self._wake_task = wake_task
        #: How many rows may wait here. Set by the task.
        self.allowance = 0
        #: Set by the task when it has no timer due, so that a new item must wake it.
        self.task_sleeps = True
        self._rows_in = self._bytes_in = self._rows_out = self._bytes_out = 0

    @property
    def room(self) -> int:
        # The task clears the allowance before it takes, so this order never overestimates.
        waiting = len(self.items) + self._rows_in - self._rows_out
        if self._bytes_in - self._bytes_out >= _READ_AHEAD_BYTES:
            return 0
        return max(self.allowance - waiting, 0)

    @property
    def is_overfull(self) -> bool:
        waiting_bytes = self._bytes_in - self._bytes_out
        return (
            len(self.items) > self.allowance + _SPARE_ITEMS or waiting_bytes > 4 * _READ_AHEAD_BYTES
        )

    def allow(self, rows: int) -> bool:
        """Set the allowance. True if that makes room, so that the reader must be woken."""
        had_room, self.allowance = self.room, rows
        return bool(self.room) and not had_room

    def add(self, item: Any) -> None:
        if type(item) is SpoutBatch:
            size_bytes = item.batch.nbytes  # releases the interpreter lock, so not inside a `+=`
            self._rows_in += item.batch.num_rows - 1
            self._bytes_in += size_bytes
        self.items.append(item)
        if self.task_sleeps:
            self.rouse()

    def rouse(self) -> None:
        self.task_sleeps = False
        self._wake_task()

    def take(self, limit: float) -> tuple[list[Any], bool]:
        """Up to `limit` rows or batches, and whether they are all bare rows."""
        self.allowance = 0
        pop = self.items.popleft
        items = [pop() for _ in range(int(min(len(self.items), limit)))]
        kinds = set(map(type, items))
        if SpoutBatch in kinds:
            batches = [item.batch for item in items if type(item) is SpoutBatch]
            self._rows_out += sum(batch.num_rows - 1 for batch in batches)
            self._bytes_out += sum(batch.nbytes for batch in batches)
        return items, not kinds & {SpoutBatch, SpoutRow}
