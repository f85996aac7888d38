"""The coordinator's side of time: what time it is in each transaction, and when one is needed.

All times are whole microseconds since the epoch. A *watermark* promises that no row older than it
will follow. It is decided once for each transaction, after every source has sealed and before the
next one opens, so the sources always know which rows are late. The decision is logged with the
ranges, and a replay fires the same windows and timers.

After each commit the steps that wait for time set an *alarm*. A transaction with no rows is sealed
only when an alarm is due or an input has ended.

The end of an input closes every window, and they must stay closed if a later run finds more. So
the watermark moves past the windows of all rows whose times are believed. It must not follow a
lone row far ahead, or all before that would be late; only the *period* of its windows is closed.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from raystorm.engine.host import NEVER
from raystorm.engine.transactions.protocol import (
    EARLIEST,
    LATEST,
    PROCESSING,
    PartitionTime,
    Periods,
    TimeSnapshot,
)

MICROSECONDS = 1_000_000
# A wall clock can be set, so a distant alarm is looked at again.
_LONGEST_WAIT_S = 600.0
_MAX_PERIODS = 1024

#: By source, then by partition.
PartitionTimes = dict[str, dict[str, PartitionTime]]


class Span(NamedTuple):
    """How far a row reaches: its windows start at multiples of `slide`, and have `length`."""

    length: int
    slide: int = 1

    def first_start(self, time: int) -> int:
        return ((time - self.length) // self.slide + 1) * self.slide

    def last_end(self, time: int) -> int:
        return time // self.slide * self.slide + self.length


@dataclass(frozen=True)
class Reach:
    """Which rows share a result in one step."""

    sources: frozenset[str]
    #: Each way from a source: the windows that rows pass through, and last the step's own span.
    paths: frozenset[tuple[Span, ...]]

    def around(self, start: int, end: int) -> tuple[int, int]:
        """The period of all rows that could add to a result of the rows in this one."""
        firsts, ends = [], []
        for path in self.paths:
            first, after = start, end
            for span in path:
                # The time of a window's result is the last that is in it.
                first, after = span.first_start(first) + span.length - 1, span.last_end(after - 1)
            firsts.append(first)
            ends.append(after)
        starts = (
            reduce(lambda time, span: span.first_start(time), reversed(path), min(firsts))
            for path in self.paths
        )
        return min(starts), max(ends)


@dataclass(frozen=True)
class EventClock:
    """Sources whose rows meet in some step, and so share a watermark."""

    #: Each one's allowed lag.
    lags: Mapping[str, int]
    reaches: tuple[Reach, ...]


@dataclass(frozen=True)
class Timing:
    clocks: tuple[EventClock, ...]
    #: The sources whose end closes some window or fires some timer.
    sources: frozenset[str]


@dataclass
class TimeRecord:
    """What is committed with a transaction. Of the partitions, only those that moved."""

    snapshot: TimeSnapshot = field(default_factory=TimeSnapshot)
    #: For a source's event time or for `PROCESSING`, when some step next has work to do.
    next_timers: dict[str, int] = field(default_factory=dict)
    partitions: PartitionTimes = field(default_factory=dict)


class _Standing(NamedTuple):
    """Where the partitions of one clock stand."""

    watermark: int
    #: Set if every partition that has not ended is idle: the watermark by all that was seen.
    resting: int | None


class Watermarks:
    """Good for one attempt."""

    def __init__(self, timing: Timing, committed: TimeRecord) -> None:
        self._timing = timing
        #: That of the last transaction sealed.
        self.snapshot = committed.snapshot
        self.next_timers = committed.next_timers
        self._partitions: PartitionTimes = {s: {} for c in timing.clocks for s in c.lags}
        #: With those that only an earlier run has read, whose rows may still be in open windows.
        self._ever = {s: dict(committed.partitions.get(s, {})) for s in self._partitions}
        self._standings: list[_Standing] | None = None
        #: For each clock that rests: its watermark when that began, and the time then.
        self._rests: dict[int, tuple[int, int]] = {}

    def note(self, source: str, partitions: Mapping[str, PartitionTime]) -> None:
        self._partitions[source].update(partitions)
        self._ever[source].update(partitions)
        self._standings = None

    def pause(self) -> None:
        """Silence while nothing is being read says nothing about the input."""
        self._rests.clear()

    def has_closing(self, ended: Set[str]) -> bool:
        """Whether an input has ended, and no transaction has yet said so."""
        return bool((ended & self._timing.sources) - self.snapshot.ended)

    def wait_s(self, wall_time: float, ended: Set[str]) -> float:
        """Seconds until a transaction is needed even if no rows come."""
        if self.has_closing(ended):
            return 0.0
        now = round(wall_time * MICROSECONDS)
        waits = [self.next_timers[PROCESSING] - now] if PROCESSING in self.next_timers else []
        for index, clock in enumerate(self._timing.clocks):
            watermark = self._watermark(index, now)
            next_timer = min(self.next_timers.get(source, LATEST) for source in clock.lags)
            if next_timer <= watermark or (next_timer < LATEST and index in self._rests):
                waits.append(next_timer - watermark)
        return min(max(min(waits), 0) / MICROSECONDS, _LONGEST_WAIT_S) if waits else NEVER

    def decide(self, wall_time: float, ended: Set[str], after: Iterable[int] = ()) -> TimeSnapshot:
        now = round(wall_time * MICROSECONDS)
        watermarks: dict[str, int] = {}
        closed: dict[str, Periods] = {}
        for index, clock in enumerate(self._timing.clocks):
            watermark = self._watermark(index, now)
            if ended >= clock.lags.keys() and (newest := self._newest(clock.lags)) > EARLIEST:
                ends = (reach.around(newest, newest + 1)[1] for reach in clock.reaches)
                watermark = max(watermark, newest, *ends)
            watermarks |= dict.fromkeys(clock.lags, watermark)
            closing = {r: self._closed_by(r) for r in clock.reaches if r.sources <= ended}
            for source in clock.lags:
                more = (each for r in closing if source in r.sources for each in closing[r])
                if periods := merged([*self.snapshot.closed.get(source, ()), *more], watermark):
                    closed[source] = periods
        now = max(now, max([self.snapshot.now, *after]) + 1)
        return TimeSnapshot(now, watermarks, frozenset(ended & self._timing.sources), closed)

    def _newest(self, sources: Iterable[str]) -> int:
        return max((at.newest for s in sources for at in self._ever[s].values()), default=EARLIEST)

    def _closed_by(self, reach: Reach) -> list[tuple[int, int]]:
        ahead = [each for s in reach.sources for at in self._ever[s].values() for each in at.ahead]
        newest = self._newest(reach.sources)
        periods = [reach.around(*each) for each in merged(ahead, newest + 1)]
        if newest > EARLIEST:
            # A source that is still going may share the watermark, and hold it back.
            periods.append((EARLIEST, reach.around(newest, newest + 1)[1]))
        return periods

    def _watermark(self, index: int, now: int) -> int:
        standing, sources = self._stand()[index], self._timing.clocks[index].lags
        watermark = max(standing.watermark, *map(self.snapshot.watermark_of, sources))
        if standing.resting is None:
            self._rests.pop(index, None)
            return watermark
        # With no input to tell the time, it goes on with the clock. A last row that no other has
        # borne out is believed then, unless it is from the future.
        rest = max(watermark, min(standing.resting, now)), now
        start, since = self._rests.setdefault(index, rest)
        return max(watermark, start + now - since)

    def _stand(self) -> list[_Standing]:
        if self._standings is None:
            self._standings = [
                _standing((self._partitions[s].values(), lag) for s, lag in clock.lags.items())
                for clock in self._timing.clocks
            ]
        return self._standings


def merged(periods: npt.ArrayLike, since: int) -> Periods:
    """The union of those that reach past `since`. If it has too many gaps, the shortest go."""
    pairs = np.asarray(periods, np.int64).reshape(-1, 2)
    pairs = pairs[pairs[:, 1] > np.maximum(pairs[:, 0], since)]
    if not len(pairs):
        return ()
    starts, ends = np.sort(pairs, axis=0).T
    gaps = starts[1:] - ends[:-1]
    widest = np.argsort(gaps, kind="stable")[1 - _MAX_PERIODS :]
    cuts = np.sort(widest[gaps[widest] > 0])
    starts, ends = starts[np.append(0, cuts + 1)], ends[np.append(cuts, -1)]
    return tuple(zip(starts.tolist(), ends.tolist(), strict=True))


def _standing(sources: Iterable[tuple[Iterable[PartitionTime], int]]) -> _Standing:
    holding: list[int] = []
    furthest = seen = EARLIEST
    has_idle = has_rows = False
    for partitions, lag in sources:
        sequence, reached = None, EARLIEST
        for each in sorted(partitions, key=lambda each: each.place):
            # A later piece of a sequence has come at least as far as the pieces before it.
            reached = max(reached, each.newest) if each.place[0] == sequence else each.newest
            sequence = each.place[0]
            if each.status == "open":
                holding.append(reached - lag)
            has_idle |= each.status == "idle"
            furthest = max(furthest, reached - lag)
            seen = max(seen, each.last - lag if each.status == "idle" else EARLIEST)
            has_rows |= each.last > EARLIEST
    rests = has_idle and has_rows and not holding
    return _Standing(min(holding, default=furthest), max(furthest, seen) if rests else None)
