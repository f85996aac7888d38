"""The coordinator's half of acking: tells the spouts when to read, and which trees are settled.

When a task dies, the spouts upstream of it are suspended, and fail all that they have pending. They
are resumed only when every task has the new routing table, so nothing that they replay can be sent
to the dead task.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

from raystorm.engine.acking.ack_buffer import ACK_INTERVAL_S, AckBuffer
from raystorm.engine.acking.acker import Acker
from raystorm.engine.guarantee import Guarantee
from raystorm.engine.host import NEVER, CoordinatorHost
from raystorm.engine.messages import (
    Acks,
    Barrier,
    Data,
    Message,
    Output,
    Positions,
    Resume,
    SetActive,
    SpoutState,
    Suspend,
)
from raystorm.engine.task_table import TaskTable
from raystorm.engine.transport.links import Transport
from raystorm.topology.graph import COORDINATOR, Graph, TaskId


class Acking(Guarantee):
    def __init__(
        self, host: CoordinatorHost, graph: Graph, transport: Transport, task_table: TaskTable
    ) -> None:
        self._host, self._transport, self._task_table = host, transport, task_table
        self.rebalance(graph)
        self._acker = Acker()
        self._acks_due = -NEVER
        self._is_active = self._is_connected = False
        #: Numbers each `SetActive`, so that a spout's answer to an earlier one is not believed.
        self._orders = 0
        self._holds_flushed = 0
        self._collected = AckBuffer(host.seed)
        self._outputs = 0
        #: The acks of collected rows, each with the count of outputs that must be delivered first.
        self._undelivered: deque[tuple[int, Acks]] = deque()
        #: By spout, then by partition: what is acked. Tasks resume from the space's copy.
        self.positions: dict[str, dict[str, Any]] = defaultdict(dict)

    @property
    def completed(self) -> int:
        return self._acker.completed

    @property
    def is_settled(self) -> bool:
        states = self._spout_states()
        return len(states) == len(self._spouts) and all(state.settled for state in states)

    @property
    def has_ended(self) -> bool:
        return all(state.ended for state in self._spout_states())

    def take_flush(self) -> bool:
        """A spout is waiting for rows that a bolt holds, and has not been flushed since."""
        acker = self._acker
        is_due = acker.any_held and acker.holds_taken != self._holds_flushed
        if is_due and any(state.waiting for state in self._spout_states()):
            self._holds_flushed = acker.holds_taken
            return True
        return False

    def set_active(self, active: bool) -> None:
        self._is_active = active
        if self._is_connected:
            self._orders += 1
            for spout in self._spouts:
                self._transport.add(spout, SetActive(active, self._orders))

    def suspend(self, lost: Collection[TaskId]) -> None:
        self._is_connected, self._holds_flushed = False, 0
        upstream = {name for task in lost for name in self._graph.upstream_of(task.component)}
        # Acks that are already decided go first, or they would be failed for nothing.
        self._tell_spouts()
        for spout in self._spouts:
            if spout.component in upstream:
                self._acker.retire(spout)
                self._transport.add(spout, Suspend())

    def resume(self, locations: Mapping[TaskId, str]) -> None:
        for task, member in self._task_table.members.items():
            if task in self._spouts:
                slot = self._acker.slot_for(task)
                self._transport.add(task, Resume(locations, slot, member.exhausted))
            else:
                self._transport.add(task, Resume(locations))
        self._is_connected = True
        self.set_active(self._is_active)

    def rebalance(self, graph: Graph) -> None:
        self._graph = graph
        self._spouts = [task for task in graph.tasks if graph.components[task.component].is_spout]

    def send_barrier(self, barrier: Barrier) -> Collection[int]:
        for spout in self._spouts:
            self._transport.add(spout, barrier)
        return self._graph.inputs_of(COORDINATOR.component)

    def on_message(self, sender: TaskId, message: Message) -> None:
        match message:
            case Acks():
                self._acker.apply(message, sender.component)
            case SpoutState():
                member = self._task_table.members[sender]
                member.state, member.exhausted = message, message.ended and message.settled
                self._acker.urgent |= message.waiting
            case Positions():
                self.positions[sender.component].update(message.positions)

    def on_output(self, label: str, data: Data) -> None:
        self._host.publish(Output(label, [data.payload]))
        self._outputs += 1
        self._collected.close_edge(data.tag, data.edge_id)

    def on_end_marker(self, channel: int, scope: object) -> None:
        pass

    def poll(self) -> float:
        host, acker = self._host, self._acker
        if self._collected:
            self._undelivered.append((self._outputs, self._collected.report()))
        while self._undelivered and self._undelivered[0][0] <= self._outputs - host.undelivered():
            acker.apply(self._undelivered.popleft()[1], COORDINATOR.component)
        if acker and (acker.urgent or host.now() >= self._acks_due):
            self._tell_spouts()
            self._acks_due = host.now() + ACK_INTERVAL_S * host.patience
        return self._acks_due if acker else NEVER

    def _spout_states(self) -> list[SpoutState]:
        reported = (self._task_table.members[spout].state for spout in self._spouts)
        return [state for state in reported if state and state.orders == self._orders]

    def _tell_spouts(self) -> None:
        for spout, events in self._acker.take_settled().items():
            for settled in events:
                self._transport.add(spout, settled)
