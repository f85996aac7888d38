"""Batch code that waits for a minimum batch, as a bolt and in Trident."""

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

N = {"n": int}


@rs.batch_bolt(emits={"n": int, "size": int})
def sized(batch):
    return {"n": batch["n"], "size": [len(batch)] * len(batch)}


@rs.batch_bolt(emits={"n": int, "size": int})
async def sized_later(batch):
    return {"n": batch["n"], "size": [len(batch)] * len(batch)}


def plain(code, **options):
    topology = rs.Topology("t", timeout_s=1)
    results = topology.spout([], name="in", emits=N).bolt(code, name="model", **options)
    return Simulation(topology, feed="in"), results


def exact(code, **options):
    app = trident.Topology("t", timeout_s=1)
    results = app.stream([], name="in", emits=N).map(code, name="model", **options)
    return Simulation(app, feed="in", collect=[results]), results


both_apis = pytest.mark.parametrize("build", [plain, exact])


@both_apis
@pytest.mark.parametrize("code", [sized, sized_later], ids=["sync", "async"])
def test_a_trickle_fills_batches_and_the_rest_goes_at_the_limit(build, code):
    simulation, results = build(code, min_batch_rows=16, batch_wait_s=3)
    with simulation:
        for n in range(40):
            simulation.feed("in", [n])
            simulation.advance(0.05)
        assert len(simulation.output(results)) <= 32
        simulation.advance(3)
        assert simulation.output(results) == [(n, 16 if n < 32 else 8) for n in range(40)]


@both_apis
def test_what_is_left_after_full_batches_waits_for_more(build):
    simulation, results = build(sized, min_batch_rows=4, batch_rows=4, batch_wait_s=3)
    with simulation:
        for start in range(0, 12, 3):
            simulation.feed("in", range(start, start + 3))
            simulation.advance(0.1)
        simulation.drain()
        assert simulation.output(results) == [(n, 4) for n in range(12)]


@both_apis
def test_waiting_rows_are_replayed_after_a_crash(build):
    simulation, results = build(sized, min_batch_rows=16, batch_wait_s=3)
    with simulation:
        simulation.feed("in", [1, 2])
        simulation.advance(0.5)
        simulation.kill("model")
        simulation.drain()
        assert sorted(row.n for row in simulation.output(results)) == [1, 2]


@both_apis
def test_a_stop_loses_no_waiting_rows(build):
    simulation, results = build(sized, min_batch_rows=16, batch_wait_s=3)
    with simulation:
        simulation.feed("in", [1, 2])
        simulation.advance(0.5)
        simulation.stop()
        assert simulation.output(results) == [(1, 2), (2, 2)]


@both_apis
def test_senseless_limits_are_refused(build):
    with pytest.raises(rs.DefinitionError, match="is for batch code"):
        build(lambda row: row, emits=N, min_batch_rows=2)
    with pytest.raises(rs.DefinitionError, match="more than batch_rows"):
        build(sized, min_batch_rows=3, batch_rows=2)
