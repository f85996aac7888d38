"""A snapshot of what a topology's tasks have done."""

from collections import Counter
from collections.abc import Iterator, Mapping

from raystorm.topology.graph import COORDINATOR, TaskId
from raystorm.topology.naming import look_up


class Counters(Mapping[str, Counter[str]]):
    """Totals by component or Trident step, as in `counters["split"]["emitted"]`.

    A missing count is 0.
    """

    def __init__(
        self, tasks: Mapping[TaskId, Counter[str]], steps: Mapping[str, Counter[str]] | None = None
    ) -> None:
        #: The counts of each task, by (component, index). A Trident task runs several steps.
        self.tasks = dict(tasks)
        counted = [(t.component, c) for t, c in tasks.items() if not steps or t == COORDINATOR]
        self._totals: dict[str, Counter[str]] = {}
        for name, counts in (*(steps or {}).items(), *counted):
            total = self._totals.setdefault(name, Counter())
            total.update(counts)
            total.update({"failed": n} if (n := _failed(counts)) else {})

    def total(self, name: str) -> int:
        """One count, summed over all components."""
        return sum(counts[name] for counts in self._totals.values())

    def __getitem__(self, component: str) -> Counter[str]:
        counts: Counter[str] = look_up(self._totals, component, "component")
        return counts

    def __contains__(self, component: object) -> bool:
        return component in self._totals

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return repr({name: dict(counts) for name, counts in self._totals.items()})


def _failed(counts: Counter[str]) -> int:
    return sum(count for name, count in counts.items() if name.startswith("failed."))
