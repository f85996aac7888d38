"""Decides when a spout sends what it has read, and how far it may read ahead.

An actor call costs as much as thousands of rows, so batches are paced here, once, and every later
task forwards at once. A row that follows a quiet spell is sent without delay.
"""

from raystorm.engine.host import NEVER
from raystorm.topology.graph import Graph
from raystorm.topology.groupings import Global, Shuffle

# Any shorter, and the calls fill the cores, which lengthens the tail of latency.
_LINGER_S, _LINGER_PER_CALL_S = 0.0024, 0.0008
_LONGEST_LINGER_S = 0.025
# At this rate the longest linger applies: throughput now matters more than a few milliseconds.
_BUSY_ROWS_PER_S = 250_000
_BATCH_BYTES = 4 << 20
_FIRST_BATCH_ROWS = 16
_MAX_GROWTH = 16


class Pacer:
    def __init__(self, graph: Graph, component: str, patience: float) -> None:
        self._patience = patience
        self._shortest_s = min(
            _LINGER_S + _LINGER_PER_CALL_S * _calls_caused(graph, component), 0.02
        )
        self._sent_at = self._rests_until = self._lingers_until = -NEVER
        #: How many rows make a batch of a sensible size in bytes.
        self.batch_rows = _FIRST_BATCH_ROWS

    def due(self, *, is_full: bool) -> float:
        """When the next batch may go."""
        return self._rests_until if is_full else self._lingers_until

    def sent(self, now: float, rows: int, size_bytes: int, rest_s: float) -> None:
        load = rows / max(now - self._sent_at, 0.001) / _BUSY_ROWS_PER_S
        linger_s = max(self._shortest_s, min(load, 1.0) * _LONGEST_LINGER_S)
        self._sent_at, self._rests_until = now, now + self._patience * rest_s
        self._lingers_until = now + self._patience * linger_s
        if rows:
            fitting = _BATCH_BYTES * rows // max(size_bytes, rows)
            self.batch_rows = max(min(fitting, max(self.batch_rows, rows * _MAX_GROWTH)), 1)


def _calls_caused(graph: Graph, component: str) -> int:
    """Roughly how many actor calls follow from one batch that this component emits."""
    calls, seen, frontier = 0, {component}, [(component, 1)]
    while frontier:
        name, senders = frontier.pop()
        for edge in graph.outputs_of(name).values():
            tasks = len(graph.tasks_of(edge.target))
            made = senders if isinstance(edge.grouping, Shuffle | Global) else senders * tasks
            calls += made
            if edge.target not in seen:
                seen.add(edge.target)
                frontier.append((edge.target, min(made, tasks)))
    return calls
