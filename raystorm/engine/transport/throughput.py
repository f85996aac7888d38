"""Measures how fast a task works, from which its batches and windows are sized.

Time spent waiting for credit is left out. It grows as messages shrink, so counting it would keep
a chain of tasks on a busy machine at tiny messages. In its place stands the time that the tasks
downstream say they need for what was emitted, so a slow bolt keeps short every queue before it.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from raystorm.engine.transport import credit
from raystorm.engine.transport.router import Router, Tally

# How long it takes for a measurement to lose most of its weight.
_MEMORY_S = 1.0
# A call of batch code may last this many times its overhead.
_OVERHEADS_A_CALL = 3
# A task is given at most this many times the rows that it has been seen to process.
_MAX_TRUST = 16
# On a busy machine a call can wait this long for a core. So a row is taken to cost what it did in
# the best of a few calls, though never much less than on average: that call may have hit a cache.
_HICCUP_S = 0.2
_CALLS_COMPARED = 8
_MAX_DOUBT = 8
# What the engine spends on a message. A call this short says little about the cost of a row.
_MESSAGE_S = 0.001
_LONGEST_REST_S = 0.05


class Lap(NamedTuple):
    started: float
    emitted: Tally


class Work(NamedTuple):
    own_s: float
    emitted: Tally

    @property
    def downstream_s(self) -> float:
        return max((lane.work_s(rows) for lane, rows in self.emitted.items()), default=0.0)

    @property
    def rest_s(self) -> float:
        """How long a source should leave after this, or tiny first batches would fill the cores."""
        return min(self.downstream_s / 4, _LONGEST_REST_S)


NO_WORK = Work(0.0, {})


class Stopwatch:
    def __init__(self, now: Callable[[], float], router: Router) -> None:
        self._now, self._router = now, router
        self._paused_at: float | None = None
        self._paused_s = 0.0

    def pause(self) -> None:
        self._paused_at = self._now()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._paused_s += self._now() - self._paused_at
            self._paused_at = None

    def start(self) -> Lap:
        return Lap(self._now() - self._paused_s, self._router.tally())

    def read(self, lap: Lap) -> Work:
        """Rows count as emitted once the router has been flushed."""
        emitted = {lane: lane.rows - before for lane, before in lap.emitted.items()}
        return Work(self._now() - self._paused_s - lap.started, emitted)


class ThroughputEstimate:
    """Give `batch_timeout_s` for batch code, which may be slow whatever its batch's size."""

    def __init__(self, first_rows: int, batch_timeout_s: float) -> None:
        self.first_rows = first_rows
        # Making up for overhead must not bring a call near its timeout.
        self._max_overhead_s = batch_timeout_s / 3 / _OVERHEADS_A_CALL
        #: How long a call takes, however few its rows.
        self._overhead_s = 0.0
        self._total_rows = 0
        #: Sums for a least-squares fit. Each call counts by its rows: small ones are all overhead.
        self._recent_rows = 0.0
        self._recent = NO_WORK
        self._row_costs_s: deque[float] = deque(maxlen=_CALLS_COMPARED)

    @property
    def trusted_rows(self) -> int:
        return max(self._total_rows * _MAX_TRUST, self.first_rows)

    def record(self, rows: int, work: Work) -> None:
        if not rows:
            return
        own_s, recent = work.own_s, self._recent
        kept = _MEMORY_S / (_MEMORY_S + 2 * max(own_s, work.downstream_s) + 0.01)
        self._total_rows += rows
        self._recent_rows = self._recent_rows * kept + rows * rows
        # Rows are kept, not their time, so that news from downstream counts in full at once.
        emitted = {
            lane: recent.emitted.get(lane, 0) * kept + n * rows for lane, n in work.emitted.items()
        }
        believed_s = max(own_s - _HICCUP_S, own_s / _MAX_DOUBT)
        self._recent = Work(recent.own_s * kept + believed_s * rows, emitted)
        self._row_costs_s.append(max(own_s - _MESSAGE_S, own_s / _MAX_TRUST) / rows)
        if rows <= credit.MIN_WINDOW_ROWS or own_s < self._overhead_s:
            self._overhead_s = min((self._overhead_s + own_s) / 2, self._max_overhead_s)

    def rows_in(self, seconds: float, calls: int) -> int:
        """The rows for that long, or for as long as so many calls need to be worth their cost."""
        if not self._total_rows:
            return self.first_rows
        recent, least_s = self._recent, calls * _OVERHEADS_A_CALL * self._overhead_s
        own_row_s = max(recent.own_s / self._recent_rows, min(self._row_costs_s), 1e-9)
        here = max(seconds, least_s) / own_row_s
        return round(min(here, seconds * self._recent_rows / max(recent.downstream_s, 1e-9)))
