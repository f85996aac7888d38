"""The coordinator: one for each topology. It keeps the tasks alive and knows when work is done.

Recovery. When a task dies, the spouts upstream of it are suspended, and fail all that they have
pending. A replacement is launched and every task gets the new routing table. Only when all have
confirmed it are the spouts resumed, so nothing that they replay can be sent to the dead task.

Sweeps. A sweep starts at the spouts and follows the data through every channel, so a task that has
been swept has processed everything emitted before it. One flushes bolts that hold rows for which a
spout is waiting, one marks the end of the input, and one closes the tasks. A death cancels a sweep,
and it is started again.

Rebalance. The spouts pause, what is in flight settles, and a sweep closes the tasks that leave.
From there it is a recovery: new tasks, a new routing table, and a resume. If nothing settles in
time the sweep is left out, and what was in flight is replayed as after a death.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from raystorm.engine.acking.ack_buffer import AckBuffer
from raystorm.engine.acking.acker import Acker
from raystorm.engine.counters import Counters
from raystorm.engine.host import NEVER, CoordinatorHost, Handle
from raystorm.engine.messages import (
    OVER,
    Acks,
    Barrier,
    BarrierPassed,
    Broken,
    Counts,
    Data,
    Death,
    EndMarker,
    Envelope,
    Fatal,
    Message,
    Notice,
    Output,
    Positions,
    Purpose,
    Ready,
    Rebalanced,
    Resume,
    SetActive,
    SpoutState,
    Status,
    StatusChanged,
    Suspend,
)
from raystorm.engine.task import ACK_INTERVAL_S
from raystorm.engine.task_table import TaskTable
from raystorm.engine.transactions.coordinator import Transactions
from raystorm.engine.transport.inbox import Inbox
from raystorm.engine.transport.links import GapError, Transport
from raystorm.engine.transport.throughput import Stopwatch
from raystorm.errors import RaystormError, TopologyError
from raystorm.topology.graph import COORDINATOR, Graph, Rebalance, TaskId


@dataclass
class _BarrierUnderWay:
    barrier: Barrier
    #: The tasks, and the numbers of the collected channels, that it has yet to pass.
    remaining: set[TaskId | int]


class Coordinator:
    def __init__(
        self,
        host: CoordinatorHost,
        graph: Graph,
        code: Any = None,
        *,
        active: bool = True,
        restarts: int = 0,
    ) -> None:
        """`restarts` counts the coordinators before this one, whose tasks died with them."""
        self._host = host
        self._graph = graph
        self._restarts = restarts
        self._transport = Transport(host, COORDINATOR, 0)
        self._inbox = self._new_inbox()
        self._ack_buffer = AckBuffer(host.seed)
        self._acker = Acker()
        self._outputs = 0
        #: The acks of collected rows, each with the count of outputs that must be delivered first.
        self._receipts: deque[tuple[int, Acks]] = deque()
        self.task_table = TaskTable(host, graph, self._transport, restarts)
        self._spouts = _spouts_of(graph)
        #: By spout, then by partition: what is acked. Tasks resume from the space's copy.
        self.positions: dict[str, dict[str, Any]] = defaultdict(dict)
        self._rebalance: Rebalance | None = None
        self._rebalance_by = NEVER
        self.status = Status.STARTING
        self._active = active
        self._resumed_epoch = self._orders = 0
        self._barriers = 0
        self._barrier: _BarrierUnderWay | None = None
        self._holds_flushed = 0
        self._acks_due = -NEVER
        self.transactions: Transactions | None = code and code.make_transactions(
            host, graph, self._transport, restarts
        )

    @property
    def is_over(self) -> bool:
        return self.status in OVER

    @property
    def is_rebalancing(self) -> bool:
        return self._rebalance is not None

    @property
    def is_connected(self) -> bool:
        """Whether every task is alive, and knows of all the others."""
        return self._resumed_epoch == self.task_table.epoch > 0 and self.task_table.all_ready

    def receive(self, envelope: Envelope) -> None:
        sender = envelope.sender
        if self.is_over or not self.task_table.is_current(sender, envelope.incarnation):
            return
        try:
            messages = self._transport.open(envelope)
        except GapError as gap:
            self.task_died(sender, envelope.incarnation, str(gap))
            return
        for message in messages:
            # The last word of a task that is closing for a rebalance removes it.
            if self.task_table.is_current(sender, envelope.incarnation):
                self._dispatch(sender, message)

    def probe(self, handle: Handle) -> None:
        self._transport.probe(handle)

    def task_died(self, task: TaskId, incarnation: int, reason: str | Death) -> None:
        if self.is_over or not self.task_table.is_current(task, incarnation):
            return
        if hopeless := self.task_table.mark_dead(task, reason, self._progress):
            self._set_status(Status.FAILED, hopeless)
            return
        self._host.publish(Notice(task, f"died, and will be replaced: {reason}"))
        self._suspend_for([task])

    def set_active(self, active: bool) -> None:
        if self.status is not Status.STOPPING:
            self._active = active
            self._announce_activity()

    def check_can_rebalance(self) -> None:
        if self.is_rebalancing or self.status not in (Status.RUNNING, Status.DRAINED):
            doing = "rebalancing" if self.is_rebalancing else self.status.value
            raise TopologyError(f"{self._graph.name!r} cannot be rebalanced while it is {doing}")

    def rebalance(self, change: Rebalance) -> None:
        self.check_can_rebalance()
        self._rebalance = change
        self._rebalance_by = self._host.now() + self._graph.settings.timeout_s
        self._announce_activity()

    def fail(self, error: TopologyError) -> None:
        self._set_status(Status.FAILED, error)

    def stop(self) -> None:
        """Read no more, finish what is in flight, and close every task."""
        if not self.is_over:
            self.set_active(False)
            self._set_status(Status.STOPPING)

    def counters(self) -> Counters:
        counters = {
            task: Counter({**member.counts, **member.gauges})
            for task, member in self.task_table.members.items()
        }
        if own := self.transactions:
            counters[COORDINATOR] = Counter(
                commits=own.commits, txid=own.committed_txid, outages=own.outages
            )
        if self._restarts:
            counters.setdefault(COORDINATOR, Counter())["restarts"] = self._restarts
        return Counters(counters, self.task_table.step_counts)

    def handle_of(self, function: str) -> Handle | None:
        """The task that takes a DRPC function's calls, once every task is ready."""
        task = TaskId(self._graph.functions[function].component, 0)
        return self._transport.peers[task].handle if self.is_connected else None

    def step(self) -> float:
        if self.is_over:
            return NEVER
        now = self._host.now()
        if now >= self._rebalance_by:
            self._host.publish(Notice(COORDINATOR, "nothing settled in time; rebalancing anyway"))
            self._switch()
        self.task_table.launch_due(self._progress)
        if self._resumed_epoch != self.task_table.epoch and self.task_table.all_ready:
            self._resume()
        self._collect()
        due = self._tend_transactions()
        if self._acker and (self._acker.urgent or now >= self._acks_due):
            self._tell_spouts()
            self._acks_due = now + ACK_INTERVAL_S * self._host.patience
        has_begun = self.transactions is None or self.transactions.has_begun
        if self.status is Status.STARTING and self.is_connected and has_begun:
            self._set_status(Status.RUNNING)
        if self._barrier is None and self.is_connected and (purpose := self._next_barrier()):
            self._start_barrier(purpose)
        self._transport.flush()
        due = min(due, self.task_table.next_launch, self._rebalance_by)
        return min(due, self._acks_due if self._acker else NEVER)

    @property
    def _is_reading(self) -> bool:
        return self._active and not self.is_rebalancing

    @property
    def _progress(self) -> int:
        """Changes whenever work is completed."""
        return self.transactions.commits if self.transactions else self._acker.completed

    def _new_inbox(self) -> Inbox:
        return Inbox(self._graph, COORDINATOR.component, self._transport, Stopwatch(self._host))

    def _announce_activity(self) -> None:
        if self.is_connected:
            self._orders += 1
            for spout in self._spouts:
                self._transport.add(spout, SetActive(self._is_reading, self._orders))

    def _suspend_for(self, lost: Collection[TaskId]) -> None:
        self._barrier, self._holds_flushed = None, 0
        for task in lost:
            self._inbox.forget(task)
        if self.transactions:
            self.transactions.suspend()
        upstream = {name for task in lost for name in self._graph.upstream_of(task.component)}
        # Acks that are already decided go first, or they would be failed for nothing.
        self._tell_spouts()
        for spout in self._spouts:
            if spout.component in upstream:
                self._acker.retire(spout)
                self._transport.add(spout, Suspend())

    def _switch(self) -> None:
        change, self._rebalance, self._rebalance_by = self._rebalance, None, NEVER
        assert change is not None
        self._suspend_for([task for task in self._graph.tasks if task.component in change.leaving])
        self._graph = graph = change.graph
        self._spouts = _spouts_of(graph)
        self.task_table.rebalance(change)
        self._host.publish(Rebalanced(graph))
        if self.transactions is None:
            self._inbox.resize(graph)
            return
        self._inbox = self._new_inbox()
        self.transactions.set_roles(graph, graph.code[COORDINATOR.component].roles)

    def _tend_transactions(self) -> float:
        if self.transactions is None:
            return NEVER
        self.transactions.active = self._is_reading
        try:
            return self.transactions.poll()
        except RaystormError as error:
            failure = error if isinstance(error, TopologyError) else TopologyError(str(error))
            self._set_status(Status.FAILED, failure)
            return NEVER

    def _dispatch(self, sender: TaskId, message: Message) -> None:
        member = self.task_table.members[sender]
        match message:
            case Acks():
                self._acker.apply(message, sender.component)
            case Data() | EndMarker():
                self._inbox.add(sender, message)
            case Counts():
                self.task_table.count(sender, message)
            case Ready():
                member.ready_epoch, member.location = message.epoch, message.location
                member.ready_incarnation = member.incarnation
            case SpoutState():
                member.state = message
                member.exhausted = message.ended and message.settled
                self._acker.urgent |= message.waiting
            case Positions():
                self.positions[sender.component].update(message.positions)
            case BarrierPassed():
                self._passed(message.barrier, sender)
            case Notice():
                self._host.publish(message)
            case Broken():
                self.task_died(sender, member.incarnation, message.reason)
            case Fatal():
                self._set_status(Status.FAILED, message.error)
            case _ if self.transactions:
                self.transactions.on_message(sender, message)

    def _resume(self) -> None:
        self._resumed_epoch = self.task_table.epoch
        locations = {task: member.location for task, member in self.task_table.members.items()}
        for task, member in self.task_table.members.items():
            if task not in self._spouts:
                self._transport.add(task, Resume(locations))
                continue
            slot = self._acker.slot_for(task)
            self._transport.add(task, Resume(locations, slot, member.exhausted))
        self._announce_activity()
        if self.transactions:
            self.transactions.resume()

    def _collect(self) -> None:
        while taken := self._inbox.take(lambda _: not self._host.is_backed_up()):
            message = taken[1]
            if isinstance(message, EndMarker):
                self._passed(message.scope, message.channel)
                if self.transactions:
                    self.transactions.on_end_marker(message.channel, message.scope)
                continue
            label = self._graph.edges[message.channel].collected_as
            assert label is not None
            if self.transactions:
                self.transactions.on_output(label, message)
            else:
                self._host.publish(Output(label, [message.payload]))
                self._outputs += 1
            self._inbox.start_timing(message.channel, message.rows)
            self._inbox.stop_timing(lambda _: True)
            self._ack_buffer.close_edge(message.tag, message.edge_id)
        if self._ack_buffer:
            self._receipts.append((self._outputs, self._ack_buffer.report()))
        while self._receipts and self._receipts[0][0] <= self._outputs - self._host.undelivered():
            self._acker.apply(self._receipts.popleft()[1], COORDINATOR.component)

    def _tell_spouts(self) -> None:
        for spout, events in self._acker.take_settled().items():
            for settled in events:
                self._transport.add(spout, settled)

    def _next_barrier(self) -> Purpose | None:
        is_closing = self.is_rebalancing or self.status is Status.STOPPING
        if self.transactions:
            if self.transactions.is_settled and is_closing:
                return Purpose.STOP
            is_done = self.transactions.is_settled and self.transactions.has_ended
            return Purpose.FINISH if is_done and self.status is Status.RUNNING else None
        reported = [self.task_table.members[spout].state for spout in self._spouts]
        states = [s for s in reported if s and s.orders == self._orders]
        if len(states) == len(reported) and all(state.settled for state in states):
            if is_closing:
                return None if any(state.active for state in states) else Purpose.STOP
            if self.status is Status.RUNNING and all(state.ended for state in states):
                return Purpose.FINISH
        fresh_holds = self._acker.holds_taken != self._holds_flushed
        if fresh_holds and any(state.waiting for state in states) and self._acker.any_held:
            self._holds_flushed = self._acker.holds_taken
            return Purpose.FLUSH
        return None

    def _start_barrier(self, purpose: Purpose) -> None:
        self._barriers += 1
        only = self._rebalance.leaving if self._rebalance and purpose is Purpose.STOP else None
        barrier = Barrier(self._barriers, purpose, only)
        # Settled transactions leave nothing in any channel, so each stage is told directly.
        collected = {} if self.transactions else self._graph.inputs_of(COORDINATOR.component)
        self._barrier = _BarrierUnderWay(barrier, {*self.task_table.members, *collected})
        for first in self.task_table.members if self.transactions else self._spouts:
            self._transport.add(first, barrier)

    def _passed(self, barrier: object, place: TaskId | int) -> None:
        under_way = self._barrier
        if under_way is None or under_way.barrier != barrier:
            return
        under_way.remaining.discard(place)
        if under_way.remaining:
            return
        self._barrier = None
        if under_way.barrier.only is not None:
            self._switch()
        elif under_way.barrier.purpose is Purpose.STOP:
            self._set_status(Status.STOPPED)
        elif under_way.barrier.purpose is Purpose.FINISH and self.status is Status.RUNNING:
            self._set_status(Status.DRAINED)

    def _set_status(self, status: Status, error: TopologyError | None = None) -> None:
        if status is not self.status and not self.is_over:
            self.status = status
            self._host.publish(StatusChanged(status, error))


def _spouts_of(graph: Graph) -> list[TaskId]:
    return [task for each in graph.components.values() if each.is_spout for task in each.tasks]
