"""Lifecycles, ticks and async bolts, in process."""

import asyncio

import pytest

import raystorm as rs
from raystorm.testing import Simulation

N = {"n": int}


def recording(base, calls, *names):
    methods = {name: lambda self, *_, name=name: calls.append(name) for name in names}
    return type(base.__name__, (base,), methods)()


def test_callbacks_come_in_order_and_finish_only_at_the_real_end():
    class Once(rs.Spout):
        emits = N

        def open(self, context):
            spout_calls.append("open")
            self.emit(1, id=1)

        def next_tuple(self):
            if self.context.config["ends"]:
                self.end()

    for ends in (True, False):
        spout_calls, bolt_calls = [], []
        topology = rs.Topology("t", config={"ends": ends})
        spout = recording(Once, spout_calls, "activate", "deactivate", "ack", "close")
        bolt = recording(rs.Bolt, bolt_calls, "prepare", "execute", "finish", "close")
        topology.spout(spout).bolt(bolt)
        with Simulation(topology) as simulation:
            simulation.advance(1)
        assert spout_calls == ["open", "activate", "ack", "deactivate", "close"]
        assert bolt_calls == ["prepare", "execute", *["finish"] * ends, "close"]


def test_what_finish_emits_reaches_the_next_finish():
    class Total(rs.Bolt):
        emits = N
        total = 0

        def execute(self, row):
            self.total += row.n

        def finish(self):
            return self.total

    topology = rs.Topology("t")
    topology.spout(range(100), emits=N).bolt(Total(), parallelism=3).bolt(Total(), name="sum")
    simulation = Simulation(topology)
    simulation.drain()
    assert simulation.output("sum") == [(4950,)]


def test_a_stop_closes_a_generator():
    closed = []

    def endless():
        try:
            yield from range(10**12)
        finally:
            closed.append(True)

    topology = rs.Topology("t")
    topology.spout(endless, emits=N).bolt(lambda row: None)
    with Simulation(topology) as simulation:
        simulation.advance(0.01)
    assert closed == [True]


class Clock(rs.Bolt):
    emits = {"at": float}

    def execute(self, row):
        pass

    def tick(self):
        return self.context.now()


def test_each_bolt_ticks_at_its_own_pace():
    topology = rs.Topology("t")
    rows = topology.spout([], emits=N)
    rows.bolt(Clock(), name="quick", tick_s=0.1)
    rows.bolt(Clock(), name="slow", tick_s=2)
    simulation = Simulation(topology, feed=["rows"], start_time=0.0)
    simulation.advance(4)
    assert [row.at for row in simulation.output("slow")] == [2, 4]
    assert [row.at for row in simulation.output("quick")] == pytest.approx(
        [n / 10 for n in range(1, 41)]
    )


def run_async(code, rows=40, raise_errors=True, **options):
    topology = rs.Topology("t", max_tries=2)
    topology.spout(range(rows), emits=N).bolt(code, name="calls", **{"emits": N, **options})
    simulation = Simulation(topology, raise_errors=raise_errors, start_time=0.0)
    simulation.drain()
    return simulation


def numbers(simulation):
    return sorted(row[0] for row in simulation.output("calls"))


def test_calls_overlap_up_to_the_cap():
    running, most = set(), []

    async def call(row):
        running.add(row.n)
        most.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(row.n)
        return row.n

    assert numbers(run_async(call, max_in_flight=5)) == list(range(40))
    assert max(most) == 5


def test_the_rate_limit_covers_all_tasks():
    async def call(row, context):
        return context.now()

    starts = numbers(run_async(call, emits={"at": float}, rate_per_s=10, parallelism=2))
    assert 3.7 < starts[-1] - starts[0] < 4.5
    assert all(later - earlier > 0.99 for earlier, later in zip(starts, starts[10:], strict=False))


class Client(rs.Bolt):
    async def prepare(self, context):
        self.loop = asyncio.get_running_loop()

    async def execute(self, row):
        assert asyncio.get_running_loop() is self.loop
        self.emit(row.n)


class Callable:
    async def __call__(self, row):
        return row.n


async def yielding(row):
    await asyncio.sleep(0)
    yield row.n


@rs.batch_bolt(batch_rows=3)
async def batches(batch):
    return batch


@pytest.mark.parametrize("code", [Client(), Callable(), yielding, batches])
def test_every_form_of_async_code(code):
    assert numbers(run_async(code)) == list(range(40))


async def stall():
    await asyncio.sleep(60)


async def outage():
    raise rs.TransientError


async def cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


@pytest.mark.parametrize(
    ("trouble", "counted"),
    [(stall, "failed.timeout"), (outage, "outages"), (cancelled, "failed.error")],
)
def test_a_call_in_trouble_is_made_again_and_its_output_is_dropped(trouble, counted):
    troubles = [trouble]

    async def call(row):
        yield row.n
        if row.n == 7 and troubles:
            await troubles.pop()()

    simulation = run_async(call, raise_errors=False, timeout_s=0.2)
    assert numbers(simulation) == list(range(40))
    assert simulation.counters()["calls"][counted] == 1


def test_a_simulation_runs_inside_an_event_loop():
    async def notebook_cell():
        return numbers(run_async(yielding, rows=3))

    assert asyncio.run(notebook_cell()) == [0, 1, 2]
