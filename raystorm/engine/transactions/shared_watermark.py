"""The watermark of some sources, from where their partitions stand.

The slowest partition holds it back. One that is silent cannot do so for ever, for it may be a file
that has been rotated. But it may as well be a writer that flushes now and then, so silence alone is
not enough. It is left out only once it has been *overtaken*: since it went idle, a new partition
has had rows, or another has had rows twice, the idle time apart. Writers that flush equally often
never do that to each other.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raystorm.engine.transactions.protocol import EARLIEST, LATEST, PartitionTime, TimeSnapshot


class SourceTiming(NamedTuple):
    #: None if rows may be in any order.
    lag: int | None
    idle: int
    closes_when_idle: bool = False


@dataclass
class _Partition:
    time: PartitionTime
    #: When it was found, and then when it had rows, brought up to date once in each idle time.
    active_at: int
    idle_since: int = LATEST


class _Standing(NamedTuple):
    watermark: int
    #: Set if time is to go on with the clock: the watermark by all that was seen.
    resting: int | None


class SharedWatermark:
    """A new attempt starts a new one."""

    def __init__(self, sources: Mapping[str, SourceTiming]) -> None:
        self.sources = sources
        self._idle = min(each.idle for each in sources.values())
        self._partitions: dict[str, dict[str, _Partition]] = {source: {} for source in sources}
        #: Partitions that have been idle since before this are left out.
        self._overtaken_at = EARLIEST
        self._standing: _Standing | None = None
        #: While it goes on with the clock: the watermark when that began, and the time then.
        self._rest: tuple[int, int] | None = None

    @property
    def follows_wall_clock(self) -> bool:
        return self._rest is not None

    @property
    def is_silent(self) -> bool:
        partitions = (each for source in self._partitions.values() for each in source.values())
        return all(each.time.status != "open" for each in partitions)

    def note(self, source: str, times: Mapping[str, PartitionTime], now: int) -> None:
        self._standing = None
        for name, time in times.items():
            known = self._partitions[source].setdefault(name, _Partition(PartitionTime(), now))
            before, known.time = known.time, time
            if time.rows > before.rows:
                known.idle_since = LATEST
                if not before.rows or now >= known.active_at + self._idle:
                    self._overtaken_at = max(self._overtaken_at, known.active_at)
                    known.active_at = now
            known.idle_since = min(known.idle_since, now) if time.status == "idle" else LATEST

    def pause(self) -> None:
        self._rest = None

    def watermark(self, before: TimeSnapshot, wall_time: int) -> int:
        standing = self._standing = self._standing or self._stand()
        watermark = max(standing.watermark, *map(before.watermark_of, self.sources))
        if standing.resting is None:
            self._rest = None
            return watermark
        # A last row that no other has borne out is believed now, unless it is from the future.
        self._rest = self._rest or (max(watermark, min(standing.resting, wall_time)), wall_time)
        start, since = self._rest
        return max(watermark, start + wall_time - since)

    def _stand(self) -> _Standing:
        holding: list[int] = []
        furthest = seen = EARLIEST
        may_rest = has_rows = False
        for source, timing in self.sources.items():
            sequence, reached = None, EARLIEST
            lag = LATEST if timing.lag is None else timing.lag
            for each in sorted(self._partitions[source].values(), key=lambda p: p.time.place):
                time = each.time
                # A later piece of a sequence has come at least as far as the pieces before it.
                reached = max(reached, time.newest) if time.place[0] == sequence else time.newest
                sequence = time.place[0]
                if time.status == "idle" and timing.closes_when_idle:
                    may_rest, seen = True, max(seen, time.last - lag)
                elif time.status != "ended" and each.idle_since >= self._overtaken_at:
                    holding.append(reached - lag)
                furthest = max(furthest, reached - lag)
                has_rows |= time.last > EARLIEST
        rests = may_rest and has_rows and not holding
        return _Standing(min(holding, default=furthest), max(furthest, seen) if rests else None)
