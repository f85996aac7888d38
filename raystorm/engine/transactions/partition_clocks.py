"""How far in event time each of a task's partitions has come."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raystorm.engine.transactions.protocol import PartitionTime


class PartitionClocks:
    """Good for one attempt."""

    def __init__(
        self,
        names: Iterable[str],
        committed: Mapping[str, PartitionTime],
        place_of: Callable[[str], tuple[str, int]],
        idle_s: float,
        now: Callable[[], float],
    ) -> None:
        self._committed, self._place_of, self._idle_s, self._now = committed, place_of, idle_s, now
        #: For each partition, since when a filter has dropped its rows before their time was read.
        self._filtered_since: dict[str, float] = {}
        self._times: dict[str, PartitionTime] = {}
        self._unreported: set[str] = set()
        #: The partition whose rows are passing through the stage just now.
        self.current: str | None = None
        #: Whether one has changed its status, which the coordinator must hear at once.
        self.has_events = False
        for name in names:
            self.update(name)

    def of(self, name: str) -> PartitionTime:
        if name not in self._times:
            stood = self._committed.get(name, PartitionTime())
            self._times[name] = stood._replace(status="open", place=self._place_of(name))
            self._unreported.add(name)
            self.has_events = True
        return self._times[name]

    def update(self, name: str, **changes: Any) -> None:
        before = self.of(name)
        after = self._times[name] = before._replace(**changes)
        if after != before:
            self._unreported.add(name)
            self.has_events |= after.status != before.status

    def admit(self, name: str) -> bool:
        """Whether rows of this partition can join the next batch, which is all of one."""
        if self.current in (None, name):
            self.current = name
            self.of(name)
            since = self._filtered_since.setdefault(name, self._now())
            if self._now() >= since + self._idle_s:
                self.update(name, status="idle")
        return self.current == name

    def advance(self, name: str, rows: int, **times: int) -> None:
        """The times of so many more rows have been read."""
        self._filtered_since.pop(name, None)
        self.update(name, rows=self.of(name).rows + rows, status="open", **times)

    def report(self) -> dict[str, PartitionTime]:
        changed = {name: self._times[name] for name in self._unreported}
        self._unreported, self.has_events = set(), False
        return changed
