"""Steps that read each row's time, in the source's own task, and set late rows apart."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Mask
from raystorm.data.schema import Schema
from raystorm.engine.messages import Message
from raystorm.engine.transactions.protocol import (
    EARLIEST,
    Open,
    PartitionTime,
    Periods,
    TimeSnapshot,
)
from raystorm.engine.transactions.watermarks import MICROSECONDS, merged
from raystorm.engine.user_code.failures import describe_rows
from raystorm.operators.base import RowError, Step, StepContext, visible
from raystorm.operators.scopes import Scope
from raystorm.operators.source import Read
from raystorm.operators.windows.kinds import TIME_LIMIT
from raystorm.operators.windows.times import BadTimeError, Micros, TimeField, to_micros
from raystorm.topology.components import BatchBolt

LATE = "__late"
# Where the year 10000 starts. No datetime is as late, and a count of milliseconds usually is.
_END_OF_TIME = 253_402_300_800 * MICROSECONDS


@dataclass
class Stamp(Step):
    """A row is judged by the rows before it in its partition, however they were cut into batches.

    The shared watermark can make it late too, but only if its partition was idle or is new. So can
    the end of an earlier run.
    """

    time: TimeField
    source: str
    lag: int
    max_jump: int
    max_future: int

    def describe(self) -> str:
        return f"event time from {self.time.name}"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, self.time.name}

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._before = TimeSnapshot()
        self._replayed_at: int | None = None

    def on_message(self, message: Message) -> None:
        if isinstance(message, Open):
            self._before, self._replayed_at = message.before, message.replayed_at

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        task = self.context.task
        try:
            times = self.time.of(batch)
        except BadTimeError as error:
            row = describe_rows(visible(self.context.inputs[0]), batch.slice(error.row, 1))
            raise RowError(ValueError(str(error)), row) from None
        now = self._replayed_at or round(task.host.wall_time() * MICROSECONDS)
        late = (times >= min(now + self.max_future, _END_OF_TIME)) | (times <= -TIME_LIMIT)
        if future := int(late.sum()):
            late[~late] = self._judge(times[~late], now)
            task.counts["future"] += future
            task.notify(
                f"{self.source!r} has rows dated too far in the future (a number is read as "
                "seconds, never milliseconds); see max_future_s and its late stream"
            )
        else:
            late = self._judge(times, now)
        if behind := int(late.sum()) - future:
            task.counts["late"] += behind
            task.notify(f"{self.source!r} has rows that are later than lag_s; see its late stream")
        self.context.emit(scope, batch.append_column(LATE, pa.array(late)))

    def _judge(self, times: Micros, now: int) -> Mask:
        read = self.context.stage.step(self.source)
        assert isinstance(read, Read)
        late, clocks = times < self._before.watermark_of(self.source), read.clocks
        if closed := self._before.closed.get(self.source):
            late |= np.ravel(closed).searchsorted(times, "right") % 2 == 1
        # Dead letters that re-enter belong to no partition.
        if clocks is None or clocks.current is None or not len(times):
            return late
        stood = clocks.of(clocks.current)
        previous = np.concatenate([[stood.last], times[:-1]])
        # A time is believed unless it is far ahead of both its neighbours.
        steps = times - previous
        believed = np.where(steps <= self._jumps_of(times, now), times, EARLIEST)
        np.maximum(believed, previous, out=believed, where=steps >= -self._jumps_of(previous, now))
        believed[0] = max(believed[0], stood.newest)
        newest = np.maximum.accumulate(believed)
        ahead = _ahead(stood, times[(times > newest[-1]) & ~late], int(newest[-1]))
        clocks.update(clocks.current, newest=int(newest[-1]), last=int(times[-1]), ahead=ahead)
        return late | (times < newest - self.lag)

    def _jumps_of(self, times: Micros, now: int) -> Micros | int:
        """How far each may be ahead of a neighbour. One that is ahead of the clock is suspect."""
        if self.max_future == TIME_LIMIT or times.max() <= now + self.lag:
            return self.max_jump
        return np.where(times > now + self.lag, min(self.lag, self.max_jump), self.max_jump)


def _ahead(stood: PartitionTime, lone: Micros, newest: int) -> Periods:
    if not len(lone) and (not stood.ahead or stood.ahead[0][1] > newest + 1):
        return stood.ahead
    return merged(np.vstack([*stood.ahead, np.column_stack([lone, lone + 1])]), newest + 1)


@dataclass
class Pick(Step):
    """The rows that are late, or those that are not."""

    late: bool

    def describe(self) -> str:
        return "late rows" if self.late else "rows on time"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, LATE}

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        if batch[LATE].true_count or self.late:
            rows = np.flatnonzero(batch[LATE].to_numpy(zero_copy_only=False) == self.late)
            batch = batches.take(batch, rows)
        self.context.emit(scope, batch)


class HasTime(BatchBolt):
    """A filter that raises on a bad time, so that the row is found and made a dead letter."""

    stateless = True

    def __init__(self, field: str) -> None:
        self._field = field

    def execute(self, batch: pa.RecordBatch, /) -> Mask:
        return np.ones(len(to_micros(batch[self._field])), bool)
