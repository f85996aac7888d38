"""The coordinator: one for each topology. It keeps the tasks alive, and knows when work is done.

This is its lifecycle. Rows are tracked by a `Guarantee`: acks, or Trident's transactions.

Recovery. When a task dies, reading is suspended and a replacement is launched. Every task then gets
the new routing table, and reading resumes once all have confirmed it.

Barriers. A task passes a barrier after everything that was emitted before it. One flushes bolts
that hold rows for which a spout is waiting, one marks the end of the input, and one closes the
tasks. A death cancels a barrier, and it is sent again.

Rebalance. Reading pauses, what is in flight settles, and a barrier closes the tasks that leave.
From there it is a recovery. If nothing settles in time the barrier is left out, and what was in
flight is replayed as after a death.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from raystorm.engine.acking.coordinator import Acking
from raystorm.engine.counters import Counters
from raystorm.engine.guarantee import Guarantee
from raystorm.engine.host import NEVER, CoordinatorHost, Handle
from raystorm.engine.messages import (
    OVER,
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
    Purpose,
    Ready,
    Rebalanced,
    Status,
    StatusChanged,
)
from raystorm.engine.task_table import TaskTable
from raystorm.engine.transactions.space_log import CoordinatorCode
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
        code: CoordinatorCode | None = None,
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
        self.task_table = TaskTable(host, graph, self._transport, restarts)
        self._rebalance: Rebalance | None = None
        self._rebalance_by = NEVER
        self.status = Status.STARTING
        self._active = active
        self._resumed_epoch = self._barriers = 0
        self._barrier: _BarrierUnderWay | None = None
        self.guarantee: Guarantee = (
            code.make_transactions(host, graph, self._transport, restarts)
            if code
            else Acking(host, graph, self._transport, self.task_table)
        )
        self._update_activity()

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
            # Checked again, since a message can complete a rebalance that removes its sender.
            if self.task_table.is_current(sender, envelope.incarnation):
                self._dispatch(sender, message)

    def probe(self, handle: Handle) -> None:
        self._transport.probe(handle)

    def task_died(self, task: TaskId, incarnation: int, reason: str | Death) -> None:
        if self.is_over or not self.task_table.is_current(task, incarnation):
            return
        if hopeless := self.task_table.mark_dead(task, reason, self.guarantee.completed):
            self._set_status(Status.FAILED, hopeless)
            return
        self._host.publish(Notice(task, f"died, and will be replaced: {reason}"))
        self._suspend_for([task])

    def set_active(self, active: bool) -> None:
        if self.status is not Status.STOPPING:
            self._active = active
            self._update_activity()

    def check_can_rebalance(self) -> None:
        if self.is_rebalancing or self.status not in (Status.RUNNING, Status.DRAINED):
            doing = "rebalancing" if self.is_rebalancing else self.status.value
            raise TopologyError(f"{self._graph.name!r} cannot be rebalanced while it is {doing}")

    def rebalance(self, change: Rebalance) -> None:
        self.check_can_rebalance()
        self._rebalance = change
        self._rebalance_by = self._host.now() + self._graph.settings.timeout_s
        self._update_activity()

    def fail(self, error: TopologyError) -> None:
        self._set_status(Status.FAILED, error)

    def stop(self, *, drain: bool = False) -> None:
        """Read no more, finish what is in flight, and close every task.

        With `drain`, every open window is closed first, and every timer fires.
        """
        if not self.is_over:
            if drain:
                self.guarantee.drain()
            self.set_active(False)
            self._set_status(Status.STOPPING)

    def counters(self) -> Counters:
        counters = {
            task: Counter({**member.counts, **member.gauges})
            for task, member in self.task_table.members.items()
        }
        own = self.guarantee.counts()
        if self._restarts:
            own["restarts"] = self._restarts
        if own:
            counters[COORDINATOR] = own
        return Counters(counters, self.task_table.step_counts)

    def handle_of(self, function: str) -> Handle | None:
        """The task that takes a DRPC function's calls, once every task is ready."""
        task = TaskId(self._graph.functions[function].component, 0)
        return self._transport.peers[task].handle if self.is_connected else None

    def step(self) -> float:
        if self.is_over:
            return NEVER
        if self._host.now() >= self._rebalance_by:
            self._host.publish(Notice(COORDINATOR, "nothing settled in time; rebalancing anyway"))
            self._switch()
        self.task_table.launch_due(self.guarantee.completed)
        if self._resumed_epoch != self.task_table.epoch and self.task_table.all_ready:
            self._resumed_epoch, members = self.task_table.epoch, self.task_table.members
            self.guarantee.resume({task: member.location for task, member in members.items()})
        self._collect()
        due = self._poll_guarantee()
        if self.status is Status.STARTING and self.is_connected and self.guarantee.has_begun:
            self._set_status(Status.RUNNING)
        if self._barrier is None and self.is_connected and (purpose := self._next_barrier()):
            self._start_barrier(purpose)
        self._transport.flush()
        return min(due, self.task_table.next_launch, self._rebalance_by)

    def _new_inbox(self) -> Inbox:
        return Inbox(self._graph, COORDINATOR.component, self._transport, Stopwatch(self._host))

    def _update_activity(self) -> None:
        self.guarantee.set_active(self._active and not self.is_rebalancing)

    def _suspend_for(self, lost: Collection[TaskId]) -> None:
        self._barrier = None
        for task in lost:
            self._inbox.forget(task)
        self.guarantee.suspend(lost)

    def _switch(self) -> None:
        change, self._rebalance, self._rebalance_by = self._rebalance, None, NEVER
        assert change is not None
        self._suspend_for([task for task in self._graph.tasks if task.component in change.leaving])
        self._graph = graph = change.graph
        self.task_table.rebalance(change)
        self.guarantee.rebalance(graph)
        self._update_activity()
        self._host.publish(Rebalanced(graph))
        if graph.is_transactional:
            # It was planned anew, and has other channels.
            self._inbox = self._new_inbox()
        else:
            self._inbox.resize(graph)

    def _poll_guarantee(self) -> float:
        try:
            return self.guarantee.poll()
        except RaystormError as error:
            self.fail(error if isinstance(error, TopologyError) else TopologyError(str(error)))
            return NEVER

    def _dispatch(self, sender: TaskId, message: Message) -> None:
        member = self.task_table.members[sender]
        match message:
            case Data() | EndMarker():
                self._inbox.add(sender, message)
            case Counts():
                self.task_table.count(sender, message)
            case Ready():
                member.ready_epoch, member.location = message.epoch, message.location
                member.ready_incarnation = member.incarnation
            case BarrierPassed():
                self._passed(message.barrier, sender)
            case Notice():
                self._host.publish(message)
            case Broken():
                self.task_died(sender, member.incarnation, message.reason)
            case Fatal():
                self._set_status(Status.FAILED, message.error)
            case _:
                self.guarantee.on_message(sender, message)

    def _collect(self) -> None:
        while taken := self._inbox.take(lambda _: not self._host.is_backed_up()):
            message = taken[1]
            if isinstance(message, EndMarker):
                self._passed(message.scope, message.channel)
                self.guarantee.on_end_marker(message.channel, message.scope)
                continue
            label = self._graph.edges[message.channel].collected_as
            assert label is not None
            self._inbox.start_timing(message.channel, message.rows)
            self.guarantee.on_output(label, message)
            self._inbox.stop_timing(lambda _: True)

    def _next_barrier(self) -> Purpose | None:
        if self.guarantee.is_settled:
            if self.is_rebalancing or self.status is Status.STOPPING:
                return Purpose.STOP
            if self.status is Status.RUNNING and self.guarantee.has_ended:
                return Purpose.FINISH
        return Purpose.FLUSH if self.guarantee.take_flush() else None

    def _start_barrier(self, purpose: Purpose) -> None:
        self._barriers += 1
        only = self._rebalance.leaving if self._rebalance and purpose is Purpose.STOP else None
        barrier = Barrier(self._barriers, purpose, only)
        channels = self.guarantee.send_barrier(barrier)
        self._barrier = _BarrierUnderWay(barrier, {*self.task_table.members, *channels})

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
