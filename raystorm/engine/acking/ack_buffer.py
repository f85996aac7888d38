"""A task's side of acking: what it has done to tuple trees and not yet reported."""

import random
from collections.abc import Callable
from typing import Any

from raystorm.engine.acking.lineage import Lineage, Trees
from raystorm.engine.messages import Acks, Cause

#: Acks are merged for this long, unless a spout is waiting for them.
ACK_INTERVAL_S = 0.2


class AckBuffer:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._acks = Acks()
        self.urgent = False
        #: Called before a report, to save the state that its acks depend on.
        self.before_report: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        acks = self._acks
        return bool(acks.edges or acks.roots or acks.holds or acks.failures)

    def add_root(self, root: int, trees: int, *, urgent: bool) -> None:
        self._acks.roots[root] = (trees, urgent)
        self.urgent |= urgent

    def open_edge(self, tag: Any) -> int:
        """Keep the tag's roots from completing until `close_edge`, here or in another task."""
        if not isinstance(tag, Lineage) or not tag.roots:
            return 0
        edge_id = self._random.getrandbits(64) or 1
        self.close_edge(tag, edge_id)  # XOR is its own inverse
        return edge_id

    def close_edge(self, tag: Any, edge_id: int) -> None:
        if edge_id:
            edges = self._acks.edges
            for root in tag.roots:
                edges[root] = edges.get(root, 0) ^ edge_id
            self.urgent |= tag.urgent

    def hold(self, trees: Trees, change: int, *, urgent: bool) -> None:
        if len(trees):
            self._acks.holds.append((trees, change))
            self.urgent |= urgent

    def fail(self, trees: Trees, cause: Cause) -> None:
        if len(trees):
            self._acks.failures.append((trees, cause))

    def report(self) -> Acks:
        self.before_report()
        acks, self._acks, self.urgent = self._acks, Acks(), False
        return acks
