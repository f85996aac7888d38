"""Works out what a task has counted since it last told the coordinator."""

from collections import Counter

from raystorm.engine.messages import Counts
from raystorm.engine.operator import TaskContext


class CountReporter:
    """Other threads count too, so the counters are compared with copies and never reset."""

    def __init__(self, task: TaskContext) -> None:
        self._task = task
        self._counts: Counter[str] = Counter()
        self._step_counts: dict[str, Counter[str]] = {}
        self._gauges: dict[str, float] = {}

    @property
    def has_changes(self) -> bool:
        """Time alone is no change, or an idle task would report for ever."""
        task = self._task
        reported = self._counts, self._step_counts, self._gauges
        return (task.counts, task.step_counts, task.gauges) != reported

    def report(self) -> Counts:
        task = self._task
        counts, step_counts = task.counts.copy(), {s: c.copy() for s, c in task.step_counts.items()}
        steps = {
            step: {**(now - self._step_counts.get(step, Counter())), **task.step_seconds[step]}
            for step, now in step_counts.items()
        }
        report = Counts({**(counts - self._counts), **task.seconds}, dict(task.gauges), steps)
        self._counts, self._step_counts, self._gauges = counts, step_counts, dict(task.gauges)
        for seconds in (task.seconds, *task.step_seconds.values()):
            seconds.clear()
        return report
