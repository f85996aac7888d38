"""Steps that read each row's time, in the source's own task, and set late rows apart."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches, spans
from raystorm.data.batches import Mask
from raystorm.data.schema import Schema
from raystorm.data.spans import AnySpan
from raystorm.engine.messages import Message
from raystorm.engine.transactions.partition_clocks import PartitionClocks
from raystorm.engine.transactions.protocol import (
    EARLIEST,
    DeadLetters,
    Open,
    PartitionTime,
    TimeSnapshot,
    Transaction,
)
from raystorm.engine.transactions.shared_watermark import SourceTiming
from raystorm.engine.transactions.watermarks import MICROSECONDS, time_text
from raystorm.engine.user_code import dead_letters
from raystorm.engine.user_code.failures import describe_rows
from raystorm.errors import TopologyError
from raystorm.operators.base import RowError, Step, StepContext, visible
from raystorm.operators.scopes import Scope
from raystorm.operators.source import Read
from raystorm.operators.windows.kinds import TIME_LIMIT
from raystorm.operators.windows.times import BadTimeError, Micros, TimeField, to_micros
from raystorm.topology.components import BatchBolt

LATE = "__late"
# Where the year 10000 starts. No datetime is as late, and a count of milliseconds usually is.
_END_OF_TIME = 253_402_300_800 * MICROSECONDS
_BEHIND = "the time is more than lag_s behind, or its window is closed"
_FUTURE = "the time is more than max_future_s ahead (a number is seconds, never milliseconds)"


class LateRowError(Exception):
    """Never raised: it is what a late row's dead letter says."""


@dataclass(kw_only=True)
class Gate(Step):
    """Keeps rows from windows that are closed. It runs in a source's task, which knows them."""

    time: TimeField
    #: Set by the planner: those of the steps that the rows go on to.
    spans: frozenset[AnySpan] = frozenset()

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._before = TimeSnapshot()
        self._replayed_at: int | None = None

    def on_message(self, message: Message) -> None:
        if isinstance(message, Open):
            self._before, self._replayed_at = message.before, message.replayed_at

    def _open_from(self, watermark: int) -> int:
        return max((spans.open_from(span, watermark) for span in self.spans), default=EARLIEST)

    def _times_of(self, batch: pa.RecordBatch) -> Micros:
        try:
            return self.time.of(batch)
        except BadTimeError as error:
            raise RowError(ValueError(str(error)), self._describe(batch, error.row)) from None

    def _describe(self, batch: pa.RecordBatch, row: int) -> str:
        return describe_rows(visible(self.context.inputs[0]), batch.slice(row, 1))

    def _set_aside(self, scope: Scope, step: str, rows: pa.RecordBatch, reason: str) -> None:
        assert isinstance(scope, Transaction)
        letters = dead_letters.make(self.context.task, step, rows, LateRowError(reason))
        self.context.task.tell_coordinator(DeadLetters(scope, step, batches.encode(letters)))


@dataclass(kw_only=True)
class Readmit(Gate):
    """A released dead letter stays one if it would give a closed window a second result."""

    #: The step whose dead letters they are.
    step: str

    def describe(self) -> str:
        return "rows of open windows"

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        if self.spans:
            late = self._times_of(batch) < self._open_from(self.time.watermark(self._before))
            if late.any():
                self._set_aside(scope, self.step, batch.filter(late), "its window is closed")
                batch = batch.filter(~late)
        self.context.emit(scope, batch)


@dataclass(kw_only=True)
class Stamp(Gate):
    """A row is judged by the rows before it in its partition, however they were cut into batches.

    A row that is in order can still find its window closed, if its partition was silent or is new,
    or if an earlier run ended. Then a result has gone out without it, which by default is an error.
    """

    source: str
    timing: SourceTiming
    max_jump: int
    max_future: int
    #: Whether a row that is in order is an error if its window is closed.
    stops: bool
    #: Set by the planner. If not, the late rows are dead letters.
    late_is_read: bool = False
    #: Set by the planner: a later step has no windows, but takes its rows in order of time.
    needs_order: bool = False

    @property
    def lag(self) -> int:
        return TIME_LIMIT if self.timing.lag is None else self.timing.lag

    def describe(self) -> str:
        return f"event time from {self.time.name}"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, self.time.name} if self.late_is_read else set(given.names)

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        times = self._times_of(batch)
        now = self._replayed_at or round(self.context.task.host.wall_time() * MICROSECONDS)
        future = (times >= min(now + self.max_future, _END_OF_TIME)) | (times <= -TIME_LIMIT)
        late = times < self._open_from(self.time.watermark(self._before))
        read = self.context.stage.step(self.source)
        assert isinstance(read, Read)
        # Dead letters that re-enter belong to no partition.
        if read.clocks and read.clocks.current is not None and not future.all():
            judged = ~future if future.any() else slice(None)
            lags = np.zeros(len(times), bool)
            stood = read.clocks.of(read.clocks.current)
            lags[judged] = self._judge(read.clocks, times[judged], now)
            if self.stops and (in_order := late & ~lags & ~future).any():
                self._check_not_closed(batch, times, int(in_order.argmax()), stood)
            late |= lags
        self._report(scope, batch, future, "future", _FUTURE)
        self._report(scope, batch, late & ~future, "late", _BEHIND)
        self.context.emit(scope, batch.append_column(LATE, pa.array(late | future)))

    def _open_from(self, watermark: int) -> int:
        # More rows of the last time that such a step has had are still in order.
        return max(super()._open_from(watermark), watermark - 1 if self.needs_order else EARLIEST)

    def _report(
        self, scope: Scope, batch: pa.RecordBatch, rows: Mask, counter: str, reason: str
    ) -> None:
        if not (count := int(np.count_nonzero(rows))):
            return
        self.context.task.counts[counter] += count
        if self.late_is_read:
            self.context.task.notify(f"{self.source!r} has rows in its late stream: {reason}")
        else:
            self._set_aside(scope, self.context.name, batch.filter(rows), reason)

    def _check_not_closed(
        self, batch: pa.RecordBatch, times: Micros, row: int, partition: PartitionTime
    ) -> None:
        expects_late_rows = self.late_is_read or self.timing.closes_when_idle
        # A later segment of a file may be behind the segments before it, and then it is just late.
        was_left_behind = partition.status == "idle" or partition.place[1] == 0
        if self.source in self._before.closed:
            cause = "the end of an earlier run closed its windows"
            remedy = "Topology(..., at_end='keep_open'), and a lag_s that covers them"
        elif was_left_behind and not expects_late_rows:
            cause = "while its partition was silent or not yet there, others closed its windows"
            remedy = "a lag_s that covers the longest time for which a writer holds rows back"
        else:
            return
        open_from = self._open_from(self.time.watermark(self._before))
        raise TopologyError(
            f"source {self.source!r} has a row of {time_text(int(times[row]))}, but {cause} up to "
            f"{time_text(open_from)}. To go on and treat such rows as late, give event_time "
            "on_error='dead_letter'. To count them, discard the windows' state and the source's "
            f"positions with `raystorm space reset`, and run again with {remedy}",
            component=self.source,
            row=self._describe(batch, row),
        )

    def _judge(self, clocks: PartitionClocks, times: Micros, now: int) -> Mask:
        """Move the partition's clock, and say which rows are further behind it than the lag."""
        assert clocks.current is not None
        stood = clocks.of(clocks.current)
        previous = np.concatenate([[stood.last], times[:-1]])
        # A time is believed unless it is far ahead of both its neighbours.
        steps = times - previous
        believed = np.where(steps <= self._jumps_of(times, now), times, EARLIEST)
        np.maximum(believed, previous, out=believed, where=steps >= -self._jumps_of(previous, now))
        believed[0] = max(believed[0], stood.newest)
        newest = np.maximum.accumulate(believed)
        latest = max(stood.latest, int(times.max()))
        clocks.advance(
            clocks.current, len(times), newest=int(newest[-1]), last=int(times[-1]), latest=latest
        )
        lags: Mask = times < newest - self.lag
        return lags

    def _jumps_of(self, times: Micros, now: int) -> Micros | int:
        """How far each may be ahead of a neighbour. One that is ahead of the clock is suspect."""
        if self.max_future == TIME_LIMIT or times.max() <= now + self.lag:
            return self.max_jump
        return np.where(times > now + self.lag, min(self.lag, self.max_jump), self.max_jump)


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
