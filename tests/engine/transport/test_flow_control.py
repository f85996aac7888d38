"""How large batches and queues grow, with code that takes virtual time."""

from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.engine.host import NEVER
from raystorm.testing import Simulation

N = {"n": int}


class Clock:
    """Lets code spend the time of a simulation that is made after it."""

    def start(self, topology, **options):
        self.simulation = Simulation(topology, active=False, **options)
        self.simulation.activate()
        return self.simulation

    def spend(self, seconds):
        self.simulation._world.now += seconds

    def __deepcopy__(self, _):
        return self


def chain(api, last, *, hops):
    """A long input, then so many shuffles, with quick steps between them and `last` at the end."""
    rows, steps = {"n": np.arange(3_000_000)}, [rs.batch_bolt(emits=N)(lambda batch: batch)] * hops
    if api == "plain":
        topology = rs.Topology("t", timeout_s=5)
        stream = topology.spout(rows, name="in")
        for number, step in enumerate([*steps[1:], last]):
            stream = stream.shuffle().bolt(step, name=f"step{number}", parallelism=2)
        return topology
    topology = trident.Topology("t", parallelism=2, timeout_s=5)
    stream = topology.stream(rows, name="in")
    for number, step in enumerate(steps):
        stream = stream.map(step, name=f"step{number}").shuffle()
    stream.peek(last, name="last")
    return topology


def test_a_slow_bolt_holds_back_its_spout_causes_no_replays_and_stops_soon():
    @rs.spout(emits=N)
    def endless():
        yield from range(10**12)

    clock, topology = Clock(), rs.Topology("t", timeout_s=5)
    topology.spout(endless).bolt(lambda row: clock.spend(0.01))
    simulation = clock.start(topology)
    simulation.advance(30)
    asked_at = simulation.now
    simulation.stop()
    assert simulation.now - asked_at < 3
    counters = simulation.counters()
    assert counters["endless"]["emitted"] == counters["endless"]["acked"] > 2_000
    assert counters.total("failed") == counters.total("replayed") == 0


@pytest.mark.parametrize("api", ["plain", "trident"])
@pytest.mark.parametrize("hops", [1, 6])
@pytest.mark.parametrize("row_s", [0.01, 1])
def test_a_slow_step_keeps_every_queue_before_it_short(api, hops, row_s):
    clock = Clock()
    simulation = clock.start(chain(api, lambda row: clock.spend(row_s), hops=hops))
    simulation.advance(10)
    asked_at = simulation.now
    simulation.stop()
    # Each of a hop's four links holds a quarter of a second, or two rows, and each task a batch.
    assert simulation.now - asked_at < (hops + 3) * max(3, 15 * row_s)


@pytest.mark.parametrize(
    ("api", "hops"), [("plain", 1), ("plain", 4), ("trident", 0), ("trident", 4)]
)
def test_batch_code_with_a_fixed_cost_per_call_gets_large_batches(api, hops):
    clock, sizes = Clock(), []

    @rs.batch_bolt()
    def remote_model(batch):
        sizes.append(len(batch))
        clock.spend(0.4)

    clock.start(chain(api, remote_model, hops=hops)).advance(75)
    assert max(sizes) > 1_000


@pytest.mark.parametrize("api", ["plain", "trident"])
def test_batches_grow_along_a_chain_whose_calls_often_wait_for_a_core(api):
    clock, sizes = Clock(), []

    @rs.batch_bolt()
    def interrupted(batch):
        sizes.append(len(batch))
        clock.spend(0.1 if len(sizes) % 3 else 0)

    clock.start(chain(api, interrupted, hops=8)).advance(20)
    assert max(sizes) > 10_000


@pytest.mark.parametrize("api", ["plain", "trident"])
def test_a_few_quick_calls_do_not_make_slow_code_look_free(api):
    clock = Clock()

    def look_up(row):
        clock.spend(0.1 if row.n % 4 else 0)

    topology = (rs if api == "plain" else trident).Topology("t")
    if api == "plain":
        topology.spout([], emits=N, name="in").bolt(look_up)
    else:
        topology.stream([], emits=N, name="in").peek(look_up)
    simulation = clock.start(topology, feed=["in"])
    for n in range(100):
        simulation.feed("in", [n])
        simulation.advance(0.3)
    asked_at = simulation.now
    simulation.feed("in", range(20_000))
    simulation.stop()
    assert simulation.now - asked_at < 10


@contextmanager
def held_up(simulation, component):
    """Its task takes nothing meanwhile, so that messages queue."""
    host = simulation._world.hosts[simulation._task(component, 0)]
    host.node.step = lambda: NEVER
    yield
    del host.node.step
    host.wake()


def test_small_messages_that_have_queued_are_processed_in_one_call():
    calls, topology = [], rs.Topology("t")
    note = rs.batch_bolt()(lambda batch: calls.append(batch["n"].to_pylist()))
    topology.spout([], emits=N, name="in").fields("n").bolt(note, name="note")
    simulation = Simulation(topology, feed=["in"])
    with held_up(simulation, "note"):
        for n in range(5):
            simulation.feed("in", [n])
    simulation.drain()
    assert calls == [[0, 1, 2, 3, 4]]
    assert simulation.counters()["in"]["acked"] == 5


def test_rows_with_no_id_keep_their_tries_beside_one_that_is_replayed():
    waiting, errors, got = deque([(1, None), (2, 2), (3, None)]), [ValueError()], []

    class Mixed(rs.Spout):
        emits = N

        def next_tuple(self):
            if waiting:
                n, id = waiting.popleft()
                self.emit(n, id=id)

        def fail(self, id):
            waiting.append((id, id))

    @rs.batch_bolt()
    def flaky(batch):
        if errors:
            raise errors.pop()
        got.extend(batch["n"].to_pylist())

    topology = rs.Topology("t")
    topology.spout(Mixed()).fields("n").bolt(flaky)
    simulation = Simulation(topology, active=False, raise_errors=False)
    with held_up(simulation, "flaky"):
        simulation.activate()
        simulation.advance(1)
    simulation.advance(5)
    assert sorted(got) == [1, 2, 3]


def test_a_row_on_its_last_try_takes_no_fresh_row_with_it():
    stored = []

    class Store(rs.BatchBolt):
        on_error = "dead_letter"

        def execute(self, batch):
            if -1 in (rows := batch["n"].to_pylist()):
                raise ValueError("poison")
            stored.extend(rows)

    topology = rs.Topology("t", max_tries=2)
    topology.spout([], emits=N, name="in").fields("n").bolt(Store())
    simulation = Simulation(topology, feed=["in"], raise_errors=False)
    simulation.feed("in", [-1])
    with held_up(simulation, "store"):
        simulation.advance(5)
        simulation.feed("in", [1])
    simulation.drain()
    assert stored == [1]
