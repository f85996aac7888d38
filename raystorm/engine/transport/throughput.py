"""Measures how fast a task works. Every batch size and credit window is derived from this.

Time spent waiting for credit is left out. It grows as messages shrink, so counting it would keep
a chain of tasks on a busy machine at tiny messages. In its place stands the time that the tasks
downstream say they need for what was emitted, so a slow bolt keeps short every queue before it.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from raystorm.engine.host import Host
from raystorm.engine.transport import credit

# How long it takes for a measurement to lose most of its weight.
_MEMORY_S = 1.0
# A call of batch code may last this many times its overhead.
_OVERHEADS_A_CALL = 3
# A task is given at most this many times the rows that it has been seen to process.
_MAX_GROWTH = 32
# On a busy machine a call can wait this long for a core. So a row is taken to cost what it did in
# the best of a few calls, though never much less than on average: that call may have hit a cache.
_HICCUP_S = 0.2
_CALLS_COMPARED = 8
_MAX_DOUBT = 8
# What the engine spends on a message. A call this short says little about the cost of a row.
_MESSAGE_S = 0.001


class Downstream(Protocol):
    def work_s(self, rows: float) -> float:
        """How long the tasks at the other end of a route need for this many rows."""


#: A number of rows for each route.
Tally = Mapping[Downstream, float]


class Lap(NamedTuple):
    started: float
    runnable_s: float
    emitted: Tally


class Work(NamedTuple):
    own_s: float
    emitted: Tally

    @property
    def downstream_s(self) -> float:
        return max((route.work_s(rows) for route, rows in self.emitted.items()), default=0.0)


class Stopwatch:
    """A task's clock, which stands still while it waits for credit, and its count of rows sent."""

    def __init__(self, host: Host, tally: Callable[[], Tally] = dict) -> None:
        self._now, self._runnable_s, self._tally = host.now, host.runnable_s, tally
        self._paused_at: float | None = None
        self._paused_s = 0.0
        #: How long a call takes, however few its rows, as each of the task's inputs has seen it.
        #: Only the input just before slow batch code sees all of it, and every input must allow it.
        self.overheads_s: dict[ThroughputEstimate, float] = {}

    def pause(self) -> None:
        self._paused_at = self._now()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._paused_s += self._now() - self._paused_at
            self._paused_at = None

    def start(self) -> Lap:
        return Lap(self._now() - self._paused_s, self._runnable_s(), self._tally())

    def read(self, lap: Lap) -> Work:
        now = self._tally()
        emitted = {route: now[route] - was for route, was in lap.emitted.items() if route in now}
        # A wait for a core says nothing about the rows, but a long one does lengthen queues.
        waited_s = self._runnable_s() - lap.runnable_s
        waited_s -= max(waited_s - _HICCUP_S, 0.0) / _MAX_DOUBT
        return Work(max(self._now() - self._paused_s - lap.started - waited_s, 0.0), emitted)


class ThroughputEstimate:
    """What the rows from one input cost. Give `batch_timeout_s` if they reach batch code."""

    def __init__(self, stopwatch: Stopwatch, first_rows: int, batch_timeout_s: float) -> None:
        self._stopwatch = stopwatch
        self.first_rows = first_rows
        # Making up for overhead must not bring a call near its timeout.
        self._max_overhead_s = batch_timeout_s / 3 / _OVERHEADS_A_CALL
        stopwatch.overheads_s[self] = 0.0
        self._total_rows = 0
        #: Sums for a least-squares fit. Each call counts by its rows: small ones are all overhead.
        self._recent_rows = 0.0
        self._recent = Work(0.0, {})
        self._row_costs_s: deque[float] = deque(maxlen=_CALLS_COMPARED)
        self._lap: Lap | None = None
        self._lap_rows = 0

    @property
    def is_timing(self) -> bool:
        return self._lap is not None

    @property
    def trusted_rows(self) -> int:
        """The most rows to be given at once, since a few rows say little about many."""
        return min(max(self._total_rows * _MAX_GROWTH, self.first_rows), credit.MAX_WINDOW_ROWS)

    def start(self, rows: int) -> None:
        """The task begins on these rows."""
        self._lap = self._lap or self._stopwatch.start()
        self._lap_rows += rows

    def stop(self) -> Work:
        """The task could take more. Gives what the rows since `start` took."""
        assert self._lap is not None
        work = self._stopwatch.read(self._lap)
        if self._lap_rows:
            self._record(self._lap_rows, work)
        self._lap, self._lap_rows = None, 0
        return work

    def own_s(self, rows: int) -> float:
        """How long this task would need for so many rows. Infinite until it has been timed."""
        if not self._total_rows:
            return float("inf")
        return rows * max(self._recent.own_s / self._recent_rows, min(self._row_costs_s), 1e-9)

    def rows_in(self, seconds: float, calls: int) -> int:
        """The rows for that long, or for as long as so many calls need to be worth their cost."""
        if not self._total_rows:
            return self.first_rows
        least_s = calls * _OVERHEADS_A_CALL * max(self._stopwatch.overheads_s.values())
        here = max(seconds, least_s) / self.own_s(1)
        downstream = seconds * self._recent_rows / max(self._recent.downstream_s, 1e-9)
        return round(min(here, downstream))

    def batch_rows(self, seconds: float) -> int:
        """The size of a batch that takes about that long."""
        return max(min(self.rows_in(seconds, calls=1), self.trusted_rows), 1)

    def _record(self, rows: int, work: Work) -> None:
        own_s, recent = work.own_s, self._recent
        kept = _MEMORY_S / (_MEMORY_S + 2 * max(own_s, work.downstream_s) + 0.01)
        self._total_rows += rows
        self._recent_rows = self._recent_rows * kept + rows * rows
        # Rows are kept, not their time, so that a change downstream counts in full at once.
        emitted = {
            route: recent.emitted.get(route, 0) * kept + n * rows
            for route, n in work.emitted.items()
        }
        believed_s = max(own_s - _HICCUP_S, own_s / _MAX_DOUBT)
        self._recent = Work(recent.own_s * kept + believed_s * rows, emitted)
        self._row_costs_s.append(max(own_s - _MESSAGE_S, own_s / _MAX_GROWTH) / rows)
        overheads_s = self._stopwatch.overheads_s
        if rows <= credit.MIN_WINDOW_ROWS or own_s < overheads_s[self]:
            overheads_s[self] = min((overheads_s[self] + own_s) / 2, self._max_overhead_s)
