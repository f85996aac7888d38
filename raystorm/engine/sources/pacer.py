"""Decides when a spout or source passes on what it has read, and how much at once.

An actor call costs as much as thousands of rows, so batches are paced here, once, and every later
task forwards at once. A row that follows a quiet spell is sent without delay.
"""

from raystorm.engine.host import NEVER
from raystorm.engine.operator import TaskContext
from raystorm.engine.transport.throughput import ThroughputEstimate, Work
from raystorm.topology.graph import Graph
from raystorm.topology.groupings import Global, Shuffle

# Any shorter, and the calls fill the cores, which lengthens the tail of latency.
_LINGER_S, _LINGER_PER_CALL_S = 0.0024, 0.0008
_LONGEST_LINGER_S = 0.025
# At this rate the longest linger applies: throughput now matters more than a few milliseconds.
_BUSY_ROWS_PER_S = 250_000
# A batch is sized to be this much work, so that a stop or a commit never waits longer for one.
_BATCH_S = 0.1
_BATCH_BYTES = 16 << 20
_FIRST_BATCH_ROWS = 16
_TURNS_YIELDED = 3


class Pacer:
    def __init__(self, task: TaskContext) -> None:
        self._host, self._inbox = task.host, task.inbox
        calls = _calls_caused(task.graph, task.task_id.component)
        self._shortest_s = min(_LINGER_S + _LINGER_PER_CALL_S * calls, 0.02)
        self._sent_at = self._lingers_until = -NEVER
        self._last_work = Work(0.0, {})
        self._throughput = ThroughputEstimate(
            task.stopwatch, _FIRST_BATCH_ROWS, task.batch_timeout_s
        )
        self._row_bytes = 1.0

    @property
    def batch_rows(self) -> int:
        fitting = max(int(_BATCH_BYTES / self._row_bytes), 1)
        return min(self._throughput.batch_rows(_BATCH_S), fitting)

    @property
    def is_timing(self) -> bool:
        return self._throughput.is_timing

    def due(self, *, is_full: bool) -> float:
        """When the next batch may go."""
        work = self._last_work
        # A little over the pace that the tasks downstream ask for keeps them busy. They ask for few
        # rows until they have timed some, and any faster those tiny batches would fill the cores.
        rest_s = 0.8 * min(work.downstream_s, _BATCH_S)
        if not self._inbox.is_empty:
            # Rows from other tasks come first, or those tasks would stand idle waiting for credit.
            rest_s = max(rest_s, _TURNS_YIELDED * min(work.own_s, _BATCH_S) + work.own_s)
        return self._sent_at + self._host.patience * rest_s if is_full else self._lingers_until

    def start(self, rows: int, size_bytes: int) -> None:
        """These rows are about to be passed on."""
        now = self._host.now()
        load = rows / max(now - self._sent_at, 0.001) / _BUSY_ROWS_PER_S
        linger_s = max(self._shortest_s, min(load, 1.0) * _LONGEST_LINGER_S)
        self._sent_at, self._lingers_until = now, now + self._host.patience * linger_s
        if rows:
            self._row_bytes = max(size_bytes / rows, 1.0)
        self._throughput.start(rows)

    def stop(self) -> None:
        """The task could take more."""
        self._last_work = self._throughput.stop()


def _calls_caused(graph: Graph, component: str) -> int:
    """Roughly how many actor calls follow from one batch that this component emits."""
    calls, seen, frontier = 0, {component}, [(component, 1)]
    while frontier:
        name, senders = frontier.pop()
        for edge in graph.outputs_of(name).values():
            if edge.is_internal and isinstance(edge.grouping, Shuffle):
                continue
            tasks = len(graph.tasks_of(edge.target))
            made = senders if isinstance(edge.grouping, Shuffle | Global) else senders * tasks
            calls += made
            if edge.target not in seen:
                seen.add(edge.target)
                frontier.append((edge.target, min(made, tasks)))
    return calls
