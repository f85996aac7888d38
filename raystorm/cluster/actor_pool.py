"""The coordinator's task actors: starting them in the right places, and noticing their loss."""

import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Protocol

import ray
from ray.exceptions import ActorUnavailableError, RayActorError

from raystorm.cluster import crash_files, placement
from raystorm.cluster.deployment import Deployment
from raystorm.cluster.placement import Machine
from raystorm.cluster.task_actor import TASK_ACTOR
from raystorm.engine.host import Handle
from raystorm.engine.messages import Death
from raystorm.topology.graph import Rebalance, TaskId
from raystorm.topology.settings import Options

# Ray takes up to 65 s to give up on a node that has gone silent.
_SILENCE_S = 8.0
_PROBE_S = 2.0
# How long an actor may take to start: for resources that others hold, for any other reason, and
# for a node that an autoscaler must first set up.
_OCCUPIED_S, _START_S, _SCALING_S = 60.0, 180.0, 900.0


@dataclass
class Slot:
    handle: Handle
    options: Options
    #: Where it was sent or, once it has started, where it is.
    node: str | None
    #: Gives its node and its actor's id, once its process is up.
    arrival: "Future[tuple[str, str]]"
    incarnation: int = -1
    since: float = field(default_factory=time.monotonic)
    is_overdue: bool = False

    def settle(self, arrival: "Future[tuple[str, str]]") -> None:
        if arrival.exception() is None:
            self.node, _ = arrival.result()


class PoolListener(Protocol):
    """Called from any thread."""

    def died(self, task: TaskId, incarnation: int, reason: str | Death) -> None: ...

    def notice(self, task: TaskId, text: str) -> None: ...

    def cannot_start(self, task: TaskId, text: str) -> None: ...


class ActorPool:
    def __init__(self, listener: PoolListener) -> None:
        self._listener = listener
        self._coordinator = ray.get_runtime_context().current_actor
        self._home = placement.this_node()
        self.slots: dict[TaskId, Slot] = {}
        #: Actors that were started ahead of a rebalance.
        self.spares: dict[TaskId, Slot] = {}
        self._silent_since: dict[str, float] = {}
        self._threads = ThreadPoolExecutor(32)

    def launch(self, task: TaskId, incarnation: int, options: Options, code: Deployment) -> Handle:
        self.slots.pop(task, None)
        slot = self.spares.pop(task, None) or self._spawn(task, options, self.slots)
        slot.incarnation, self.slots[task] = incarnation, slot
        # `run` lasts as long as the task, so its end reports a death, with no polling.
        life = slot.handle.run.remote(code, incarnation, self._home).future()
        life.add_done_callback(lambda _: self._threads.submit(self._on_exit, task, slot, life))
        return slot.handle

    def dismiss(self, handle: Handle) -> None:
        self.slots = {task: slot for task, slot in self.slots.items() if slot.handle is not handle}
        ray.kill(handle)

    def dismiss_spares(self, spares: dict[TaskId, Slot]) -> None:
        while spares:
            ray.kill(spares.popitem()[1].handle)

    def spawn_for(self, change: Rebalance) -> dict[TaskId, Slot]:
        """Start actors now, so that the pause does not include it.

        Not those that reserve resources, which the tasks that leave may still be holding.
        """
        staying = {t: s for t, s in dict(self.slots).items() if t.component not in change.leaving}
        spares: dict[TaskId, Slot] = {}
        for task in change.graph.tasks:
            options = change.graph.components[task.component].options
            if task.component in change.joining and not options.demand:
                spares[task] = self._spawn(task, options, staying | spares)
        wait([slot.arrival for slot in spares.values()], _START_S)
        return spares

    def watch(self) -> None:
        slots = dict(self.slots)
        for task, slot in slots.items():
            if not slot.arrival.done():
                self._chase(task, slot)
        if self._silent_since or any(slot.node != self._home for slot in slots.values()):
            lost = self._probe({slot.node for slot in slots.values()})
            for task, slot in slots.items():
                if slot.node in lost:
                    reason = f"its node, {lost[slot.node].address}, has stopped answering"
                    self._listener.died(task, slot.incarnation, reason)

    def _spawn(self, task: TaskId, options: Options, others: dict[TaskId, Slot]) -> Slot:
        node = None
        if options.on_driver_node:
            node = self._home
        elif not options.demand:
            answering = [m for m in placement.machines() if m.id not in self._silent_since]
            node = placement.choose(task, answering, {t: slot.node for t, slot in others.items()})
        actor = TASK_ACTOR.options(**placement.actor_options(options, node))
        handle = actor.remote(task, self._coordinator)
        slot = Slot(handle, options, node, handle.address.remote().future())
        slot.arrival.add_done_callback(slot.settle)
        return slot

    def _on_exit(self, task: TaskId, slot: Slot, life: "Future[str]") -> None:
        error = life.exception()
        reason: str | Death
        if isinstance(error, ActorUnavailableError):
            reason = "it is out of reach"
        elif isinstance(error, RayActorError) and error.actor_init_failed:
            reason = str(error)
        else:
            reason = str(error).partition("\n")[0] if error else life.result()
            if isinstance(error, RayActorError):
                reason = "its process ended"
            if slot.arrival.exception() is None:
                reason = crash_files.explained(reason, *slot.arrival.result())
        self._listener.died(task, slot.incarnation, reason)

    def _chase(self, task: TaskId, slot: Slot) -> None:
        limit_s, quiet_s, wanted = _START_S, _START_S / 2, "its process to start"
        if demand := slot.options.demand:
            limit_s = _SCALING_S if placement.worker_types() else _OCCUPIED_S
            quiet_s, wanted = _OCCUPIED_S / 4, f"a node with {placement.in_words(demand)} free"
        if (waited_s := time.monotonic() - slot.since) > limit_s:
            self._listener.cannot_start(task, f"waited {limit_s:g} s in vain for {wanted}")
        elif waited_s > quiet_s and not slot.is_overdue:
            slot.is_overdue = True
            self._listener.notice(task, f"is waiting for {wanted}")

    def _probe(self, used: set[str | None]) -> dict[str, Machine]:
        """The nodes that have been silent too long. A task may be too busy to answer for one."""
        now, before = time.monotonic(), self._silent_since
        others = [m for m in placement.machines() if m.id in {*used, *before} - {self._home}]
        answers = zip(others, self._threads.map(_answers, others), strict=True)
        silent = {machine.id: machine for machine, answered in answers if not answered}
        self._silent_since = since = {node: before.get(node, now) for node in silent}
        return {node: machine for node, machine in silent.items() if now > since[node] + _SILENCE_S}


def _answers(machine: Machine) -> bool:
    try:
        socket.create_connection((machine.address, machine.port), _PROBE_S).close()
    except OSError:
        return False
    return True
