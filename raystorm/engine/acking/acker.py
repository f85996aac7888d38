"""The coordinator's side of acking.

Storm keeps an XOR of edge ids for each tuple. Here there is one for each *root*, a spout's whole
batch, so tracking costs the same for one row as for 100,000. Two things still go row by row: a
failure names its trees, and a bolt that keeps rows past their batch reports them as *held*.

A tree is complete when its root's XOR is zero and nobody holds it. Reports from different tasks
may arrive in any order, because each one that consumes an edge also carries the edges and holds
made from it: until every report is in, some random id is left in the XOR.

A task's death leaves XORs that never reach zero. The spouts upstream of it fail all that they have
pending, and move to new *slots*; whatever arrives for an old slot is ignored.
"""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from raystorm.data.batches import Indices
from raystorm.engine.acking.lineage import SLOTS, by_root, slot_of
from raystorm.engine.messages import Acks, Settled
from raystorm.topology.graph import TaskId


@dataclass(slots=True)
class _Root:
    xor: int = 0
    #: Known once the spout's own report has arrived.
    trees: int | None = None
    urgent: bool = False
    holds: npt.NDArray[np.int32] | None = None
    #: Trees that the spout has been told about, kept only once a root settles in parts.
    told: npt.NDArray[np.bool_] | None = None
    failures: list[Settled] = field(default_factory=list)

    def hold(self, rows: Indices, change: int) -> None:
        self.holds = self.holds_for(int(rows[-1]) + 1)
        self.holds[rows] += change

    def holds_for(self, trees: int) -> npt.NDArray[np.int32]:
        holds = np.zeros(0, np.int32) if self.holds is None else self.holds
        return holds if len(holds) >= trees else np.pad(holds, (0, trees - len(holds)))


class Acker:
    def __init__(self) -> None:
        self._roots: dict[int, _Root] = {}
        self._spouts: dict[int, TaskId] = {}
        self._last_slot = 0
        self._settled: dict[TaskId, list[Settled]] = {}
        #: A spout is waiting for something in `take_settled`.
        self.urgent = False
        #: Counts reports of new holds, and of completed roots, so that others can see a change.
        self.holds_taken = 0
        self.completed = 0

    def __bool__(self) -> bool:
        return bool(self._settled)

    @property
    def any_held(self) -> bool:
        return any(root.holds is not None and root.holds.any() for root in self._roots.values())

    def slot_for(self, spout: TaskId) -> int:
        for slot, owner in self._spouts.items():
            if owner == spout:
                return slot
        while (slot := (self._last_slot + 1) % SLOTS) in self._spouts:
            self._last_slot = slot
        self._last_slot = slot
        self._spouts[slot] = spout
        return slot

    def retire(self, spout: TaskId) -> None:
        self._spouts = {slot: owner for slot, owner in self._spouts.items() if owner != spout}
        self._roots = {n: root for n, root in self._roots.items() if slot_of(n) in self._spouts}

    def apply(self, acks: Acks, component: str) -> None:
        touched: dict[int, _Root] = {}

        def entry(number: int) -> _Root:
            if slot_of(number) not in self._spouts:
                return _Root()
            return touched.setdefault(number, self._roots.setdefault(number, _Root()))

        for number, (count, urgent) in acks.roots.items():
            root = entry(number)
            root.trees, root.urgent = count, urgent
        for number, xor in acks.edges.items():
            entry(number).xor ^= xor
        for trees, change in acks.holds:
            self.holds_taken += change > 0
            for number, rows in by_root(trees):
                entry(number).hold(rows, change)
        for trees, cause in acks.failures:
            for number, rows in by_root(trees):
                entry(number).failures.append(Settled(number, rows, cause, component))
        for number, root in touched.items():
            self._settle(number, root)

    def take_settled(self) -> dict[TaskId, list[Settled]]:
        settled, self._settled, self.urgent = self._settled, {}, False
        return settled

    def _settle(self, number: int, root: _Root) -> None:
        complete = root.xor == 0 and (root.holds is None or not root.holds.any())
        if complete:
            del self._roots[number]
        if root.trees is None:
            return
        events, root.failures = root.failures, []
        if complete:
            self.completed += 1
            events.append(Settled(number, None))
        elif root.xor == 0:
            free = root.holds_for(root.trees) == 0
            fresh = np.flatnonzero(free if root.told is None else free & ~root.told)
            root.told = free
            if len(fresh):
                events.append(Settled(number, fresh))
        if events:
            self._settled.setdefault(self._spouts[slot_of(number)], []).extend(events)
            self.urgent |= root.urgent
