"""Notices which partitions have gone silent or have ended, so that they hold no window open."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from raystorm.engine.transactions.protocol import PartitionStatus


class PartitionEvent(NamedTuple):
    partition: str
    status: PartitionStatus


class Activity:
    """A partition is idle once reads of it have found nothing for a while.

    Time in which it was not read, because of an outage or a slow stage, does not make it so.
    """

    def __init__(self, idle_s: float, now: Callable[[], float]) -> None:
        self._idle_s, self._now = idle_s, now
        self._silent_since: dict[str, float] = {}
        self._idle: set[str] = set()
        self._events: list[PartitionEvent] = []
        #: The partition that a read is waiting for, and since when. Any thread may look.
        self.awaited: tuple[str, float] | None = None

    def note(self, name: str, *, moved: bool, ended: bool) -> None:
        """A read has returned."""
        if moved or ended:
            self._silent_since.pop(name, None)
            self._idle.discard(name)
            self._events += [PartitionEvent(name, "ended")] * ended
        elif name not in self._idle:
            now = self._now()
            if now >= self._silent_since.setdefault(name, now) + self._idle_s:
                self._idle.add(name)
                self._events.append(PartitionEvent(name, "idle"))

    def is_idle(self, name: str) -> bool:
        return name in self._idle

    def discover(self, names: Iterable[str]) -> None:
        self._events += [PartitionEvent(name, "open") for name in names]

    @contextmanager
    def waiting_for(self, name: str) -> Iterator[None]:
        self.awaited = name, self._now()
        try:
            yield
        finally:
            self.awaited = None

    def take_events(self) -> list[PartitionEvent]:
        events, self._events = self._events, []
        return events
