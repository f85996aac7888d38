"""A world in which a fault can strike at any *moment*: a message, a call of a store or user code.

A process that stalls or pauses does so inside its call, while the rest of the world runs on above
it on the stack. So others act between any two of its reads and writes, as they do on Ray.
"""

from collections import Counter, deque
from contextlib import suppress
from functools import partial

from raystorm.engine.coordinator import Coordinator
from raystorm.engine.messages import (
    Credit,
    Data,
    Notice,
    Output,
    PreCommit,
    Rebalanced,
    Status,
    StatusChanged,
)
from raystorm.engine.task import Task
from raystorm.engine.transport import credit
from raystorm.errors import DefinitionError, TopologyError
from raystorm.space.errors import SpaceUnavailableError
from raystorm.space.records import GuardError
from raystorm.testing.world import Faults, SimulatedHost, World
from raystorm.topology.declaring import fresh_copy
from raystorm.topology.graph import COORDINATOR

from .store import MemoryStore

_MOST_FAULTS = 10
_MOST_STEPS = 100_000
_LONGEST_RUN_S = 300.0
# By a moment's first word, how much likelier it is to be aimed at.
_WEIGHTS = {"runs": 2, "will": 3, "has": 2}


class Violation(BaseException):
    """A guarantee was broken. The engine cannot catch it."""


class Killed(BaseException):
    """Unwinds the call that a process was in when it died."""


def require(holds, promise, *details):
    if not holds:
        raise Violation(promise, *details)


class Chaos(World):
    def __init__(self, seed, model_class):
        super().__init__(
            None,
            seed=seed,
            faults=Faults(),
            start_time=1_700_000_000.0,
            on_event=lambda event: self.model.on_event(event),
            on_output=lambda *_: None,
            on_error=lambda _: None,
        )
        choose = self.random
        self.faults = Faults(delay_s=choose.choice([0, 0, 0.002, 0.02]))
        self.store = MemoryStore()
        #: The process whose code is running.
        self.current = None
        self.processes = []
        #: How often each (fault, role of the process, moment) came about.
        self.fired = Counter()
        self.trace = []
        self.active, self.is_stopping, self.runs_again = True, False, True
        self._budget = _MOST_FAULTS
        self._rate = choose.choice([0.02, 0.05, 0.1, 0.2])
        #: For each kind of moment, how many more of it are to pass before a fault.
        self._countdowns = {}
        # Each seed leaves some faults out, so that the others get further.
        self._kinds = choose.sample(list(_FAULTS), choose.randint(2, len(_FAULTS)))
        self._steps = self._power_cuts = 0
        self._down_until = -1.0
        self.model = model_class(self)

    def __deepcopy__(self, memo):
        return self

    @property
    def overseer(self):
        return self.hosts[COORDINATOR]

    def has_reached(self, status):
        host = self.overseer
        if status is Status.STOPPED and host._events:
            return False  # a handle learns of the stop only after all that came before it
        return host.alive and host.node.status is status and not host.node.is_rebalancing

    def run_until(self, done, goal):
        while not done():
            require(self.next_time < _LONGEST_RUN_S, "no hang", f"it did not {goal}")
            self.run_next()

    def run_next(self):
        self._steps += 1
        require(self._steps < _MOST_STEPS, "no hang", "it goes round in circles")
        super().run_next()

    def spell(self):
        """Seconds, from next to none to longer than a recovery."""
        return 0.001 * 1500 ** self.random.random()

    def start_coordinator(self, *, active=None):
        restarts = self.overseer.incarnation + 1 if self.hosts else 0
        host = Process(self, COORDINATOR, restarts, None)
        self.hosts = {COORDINATOR: host}
        host.graph = graph = self.graph
        code = graph.code.get(COORDINATOR.component)
        host.node = Coordinator(host, graph, code, active=self.active, restarts=restarts)
        host.node.task_table.persists = True
        if self.is_stopping:
            host.node.stop()
        host.wake()

    def command(self, action):
        host = self.overseer
        host.at(self.now, lambda: (action(host.node), host.wake()))

    def stop(self):
        self.is_stopping = True
        self.command(Coordinator.stop)

    def end_run(self):
        self.runs_again = False
        self.stop()
        self.run_until(lambda: self.has_reached(Status.STOPPED), "stop")

    def start_run(self, graph):
        self.graph, self.is_stopping, self.runs_again = graph, False, True
        self.overseer.dismiss()
        self.start_coordinator()

    def aim_anew(self):
        """Faults come early, so a later part of a long trial would have none."""
        self._countdowns, self._budget = {}, max(self._budget, _MOST_FAULTS // 3)

    def wait(self, seconds):
        until = self.now + seconds
        self.schedule(until, lambda: None)
        self.run_until(lambda: self.now >= until, "let time pass")

    def hear(self, event):
        super().hear(event)
        if isinstance(event, StatusChanged):
            if event.error:
                self.model.on_failure(event.error)
            require(event.error is None, "it recovers from every fault", event.error)
            if event.status is Status.STOPPED and self.runs_again:
                self.start_run(self.graph)

    def may_strike(self, name, *own_faults):
        """Perhaps a fault strikes. One of `own_faults` is returned, for the caller to carry out."""
        host, choose = self.current, self.random
        if host is None:
            return None
        self.trace.append((self.now, host, name))
        if not self._budget or host.is_superseded:
            return None
        if not self._is_aimed_at(host.role, name):
            return None
        self._budget -= 1
        fault = choose.choice(own_faults if own_faults and choose.random() < 0.5 else self._kinds)
        if name.startswith("will write") and choose.random() < 0.25:
            # Only a fence stands between this and a wrong result.
            fault = "superseded"
        note = partial(self._note, fault, host, name)
        if fault in own_faults:
            note()
            return fault
        _FAULTS[fault](self, host, note)
        if not host.alive:
            raise Killed
        return None

    def reach_store(self, name, *own_faults):
        fault = self.may_strike(name, "outage", *own_faults)
        if fault == "outage" and self.random.random() < 0.3:
            self._down_until = self.now + self.spell()
        if fault == "outage" or (self.current and self.now < self._down_until):
            raise SpaceUnavailableError("the store went away")
        return fault

    def land_late(self, land):
        def land_if_allowed():
            with suppress(GuardError):
                if self._power_cuts == power_cuts:
                    land()

        power_cuts = self._power_cuts
        self.schedule(self.now + self.spell(), land_if_allowed)

    def _is_aimed_at(self, role, name):
        """Kinds of moment are drawn, not moments, or the commonest would use up the faults."""
        choose, left = self.random, self._countdowns.pop((role, name), None)
        if left is None:
            is_target = choose.random() < self._rate * _WEIGHTS.get(name.split()[0], 1)
            left = choose.randrange(choose.choice([1, 3, 12])) if is_target else -1
        if left:
            self._countdowns[role, name] = left - 1
        return not left

    def _note(self, fault, host, name):
        self.fired[fault, host.role, name] += 1
        self.trace.append((self.now, host, f"*** {fault}"))

    def _crash(self, host, note):
        note()
        host.die()
        self._report_death(host)

    def _crash_another(self, host, note):
        others = [p for p in self.hosts.values() if p.alive and not p.is_superseded]
        if others := [process for process in others if process is not host]:
            self._crash(self.random.choice(others), note)

    def _supersede(self, host, note):
        """It is taken for dead, and replaced, but runs on."""
        note()
        host.lingers_s = self.spell() + 0.5
        self._report_death(host)
        if self.random.random() < 0.7:
            host.pause(self.random.choice([self.spell(), 0.3]))

    def _stall(self, host, note):
        note()
        host.pause(self.spell())

    def _cut_power(self, _, note):
        note()
        self._power_cuts += 1
        self.store.lose_power(self.random)
        self.model.on_power_cut()
        for process in self.processes:
            process.alive = False
        self._report_death(self.overseer)

    def _deactivate(self, _, note):
        def set_active(active):
            self.active = active
            self.command(lambda coordinator: coordinator.set_active(self.active))

        note()
        set_active(False)
        self.schedule(self.now + self.spell(), partial(set_active, True))

    def _stop_early(self, _, note):
        note()
        self.stop()

    def _rebalance(self, _, note):
        def begin(coordinator):
            names = self.random.sample(self.model.resizable, self.random.randint(0, 1))
            with suppress(DefinitionError, TopologyError):
                coordinator.check_can_rebalance()
                tasks = {name: self.random.randint(1, 3) for name in names}
                change = coordinator._graph.rebalanced(tasks)
                coordinator.rebalance(change)
                if not self.current.is_superseded:
                    self.graph = change.graph
                note()

        self.command(begin)

    def _report_death(self, host):
        overseer = host.overseer

        def replace_coordinator():
            if host is self.overseer:
                host.dismiss()
                self.start_coordinator()

        def tell_coordinator():
            overseer.node.task_died(host.task, host.incarnation, "it was killed")
            overseer.wake()

        if host is overseer:
            self.schedule(self.now + self.delay(), replace_coordinator)
        else:
            overseer.at(self.now + self.delay(), tell_coordinator)


_FAULTS = {
    "crash": Chaos._crash,
    "crash of another": Chaos._crash_another,
    "superseded": Chaos._supersede,
    "stall": Chaos._stall,
    "power cut": Chaos._cut_power,
    "deactivate": Chaos._deactivate,
    "stop": Chaos._stop_early,
    "rebalance": Chaos._rebalance,
}


class Process(SimulatedHost):
    def __init__(self, chaos, task, incarnation, overseer):
        super().__init__(chaos, task, incarnation)
        self.overseer = overseer or self
        self.role = "task" if overseer else "coordinator"
        #: How long it lives on once it is dismissed.
        self.lingers_s = 0.0
        self._is_dismissed = False
        #: While it is paused, what it will do afterwards.
        self._put_off = None
        #: By receiver: calls that are under way, and when the last of them arrives.
        self._calls, self._arrivals = {}, {}
        self._events = deque()
        #: By receiver and channel: bytes that it has sent and has had no credit for.
        self._uncredited = Counter()
        self._taken = set()
        chaos.processes.append(self)

    def __repr__(self):
        return f"{self.task}#{self.overseer.incarnation}.{self.incarnation}"

    @property
    def is_superseded(self):
        return self._is_dismissed or self.overseer._is_dismissed

    def die(self):
        for process in self.world.processes:
            if self in (process, process.overseer):
                process.alive = False

    def dismiss(self):
        self._is_dismissed = True
        if self.lingers_s:
            self.world.schedule(self.now() + self.lingers_s, self.die)
        else:
            self.die()

    def at(self, time, action):
        self.world.schedule(time, partial(self._run, action))

    def pause(self, seconds):
        chaos, until = self.world, self.now() + seconds
        self._put_off, chaos.current = [], None
        chaos.schedule(until, lambda: None)
        while chaos.now < until:
            chaos.run_next()
        put_off, self._put_off, chaos.current = self._put_off, None, self
        for action in put_off:
            self.at(chaos.now, action)
        if not self.alive:
            raise Killed

    def launch(self, task, incarnation):
        host = Process(self.world, task, incarnation, self)
        code = fresh_copy(self.graph.code[task.component])
        host.node = Task(host, self.graph, task, incarnation, code, self)
        if not self.is_superseded:
            self.world.hosts[task] = host
        return host

    def kill(self, handle):
        handle.dismiss()

    def publish(self, event):
        if isinstance(event, Rebalanced):
            self.graph = event.graph
        elif isinstance(event, Notice):
            self.world.trace.append((self.now(), self, f"says of {event.task}: {event.text}"))
        else:
            self._events.append(event)
            self.at(self.now() + self.world.delay(), self._deliver_events)

    def undelivered(self):
        return sum(isinstance(event, Output | PreCommit) for event in self._events)

    def send(self, handle, envelope):
        chaos, faults = self.world, set()
        for message in envelope.messages or [None]:
            name = f"sends {type(message).__name__ if message else 'a probe'}"
            faults.add(chaos.may_strike(name, "lost", "late", "repeated"))
            chaos.model.on_send(self, message)
            if isinstance(message, Data):
                self._spend(handle, message)
        if "repeated" in faults:
            again_at = self.now() + chaos.random.choice([chaos.delay(), chaos.spell()])
            handle.at(again_at, partial(handle._take, self, envelope))
        if "lost" in faults or not handle.alive:
            # A dead receiver is probed too, but to no effect.
            if envelope.sequence is not None and handle.alive:
                self.at(self.now() + chaos.spell(), partial(self._probe, handle))
            return
        arrival = self.now() + (chaos.spell() if "late" in faults else chaos.delay())
        arrival = self._arrivals[handle] = max(arrival, self._arrivals.get(handle, 0.0))
        self._calls.setdefault(handle, deque()).append(envelope)
        handle.at(arrival, partial(handle._take_next, self))

    def _run(self, action):
        if self._put_off is not None:
            self._put_off.append(action)
        elif self.alive:
            self.world.current = self
            with suppress(Killed):
                action()
            self.world.current = None

    def _spend(self, receiver, data):
        owed = self._uncredited[receiver, data.channel]
        window = credit.window_bytes(self.node.task.graph.edges[data.channel], 1)
        require(owed < window, "queues are bounded", f"{self} has {owed} bytes at {receiver}")
        self._uncredited[receiver, data.channel] += (
            data.payload.size + credit.MESSAGE_OVERHEAD_BYTES
        )

    def _take_next(self, sender):
        calls = sender._calls[self]
        # A dead sender's last calls may or may not have left it.
        if not sender.alive and self.world.random.random() < 0.5:
            calls.clear()
        if calls:
            self._take(sender, calls.popleft())

    def _take(self, sender, envelope):
        for message in envelope.messages:
            self.world.may_strike(f"receives {type(message).__name__}")
            if isinstance(message, Credit) and (sender, envelope.sequence) not in self._taken:
                self._uncredited[sender, message.channel] -= message.size_bytes
        self._taken.add((sender, envelope.sequence))
        self.node.receive(envelope)
        self.wake()

    def _deliver_events(self):
        if self.is_superseded:
            return
        self.world.hear(self._events.popleft())
        self.wake()
