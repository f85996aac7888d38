"""Finding the row that crashes its task. In process, `sys.exit` stands in for a signal."""

import asyncio
import ctypes
import gc
import resource
import sys

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

N = {"n": int}
ROWS, BAD = 600, 417


@pytest.fixture(scope="module", autouse=True)
def collect_abandoned_calls():
    """asyncio logs each call that a crash cut off. Let it do so while the log is captured."""
    yield
    gc.collect()


def in_rows(row):
    return sys.exit(3) if row.n == BAD else row.n


async def in_async_rows(row):
    await asyncio.sleep(0)
    return in_rows(row)


@rs.batch_bolt()
def in_batches(batch):
    return sys.exit(3) if BAD in batch["n"].to_pylist() else batch


def mapped(code):
    return lambda stream, **options: stream.map(code, name="parse", **options)


def keyed(stream, **options):
    return stream.group_by("n").process(lambda r, _: in_rows(r), emits=N, name="parse", **options)


def counted(step, **options):
    app = trident.Topology("t", max_tries=2)
    parsed = step(app.stream(list(range(ROWS)), emits=N), **options)
    return app, parsed.persistent_aggregate("count", n=trident.Count())


STEPS = [mapped(in_rows), mapped(in_async_rows), mapped(in_batches), keyed]


@pytest.mark.parametrize("step", STEPS)
def test_the_row_becomes_a_dead_letter(step):
    app, count = counted(step, on_error="dead_letter")
    with Simulation(app, raise_errors=False) as simulation:
        simulation.drain()
        assert simulation.state(count).rows() == [(ROWS - 1,)]
        assert [row.n for row in simulation.space.stream("t.parse.dead").rows()] == [BAD]


@pytest.mark.parametrize("step", STEPS)
def test_the_row_and_its_step_are_named(step):
    app, _ = counted(step)
    with pytest.raises(rs.TopologyError, match=rf"(?s)'parse' gave up.*SystemExit.*n={BAD}"):
        Simulation(app, raise_errors=False).drain()


@pytest.mark.parametrize("code", [in_rows, in_batches])
def test_a_bolt_loses_no_other_row(code):
    topology = rs.Topology("t", max_tries=2)
    topology.spout(range(ROWS), emits=N).bolt(code, emits=N, name="parse", on_error="dead_letter")
    with Simulation(topology, raise_errors=False) as simulation:
        simulation.drain()
        assert {row.n for row in simulation.output("parse")} == set(range(ROWS)) - {BAD}


def test_a_segmentation_fault_names_the_step_the_signal_and_the_row():
    def fault(row):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return ctypes.string_at(0) if row.n == 4 else row.n

    app = trident.Topology("segv", max_tries=1)
    with pytest.raises(rs.TopologyError, match=r"(?s)'fault' gave up.*SIGSEGV.*Row\(n=4\)"):
        rs.collect(app.stream(list(range(9)), emits=N).map(fault))
