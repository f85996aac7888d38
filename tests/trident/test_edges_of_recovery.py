"""Narrow moments in which a transaction could go wrong."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.space import dead_letters
from raystorm.space.records import GuardError
from raystorm.space.transaction_log import LogWriter, TopologyRecords
from raystorm.testing import Faults, Simulation
from raystorm.trident import Count


def test_a_task_with_nothing_to_read_does_no_work():
    app = trident.Topology("t", parallelism=2)
    app.stream([], name="in", emits={"v": int}).persistent_aggregate("n", n=Count())
    with Simulation(app, feed=["in"]) as sim:
        sim.feed("in", [1])
        # Only work that goes on and on makes a simulation's clock move by itself.
        assert sim.now == 0


@pytest.mark.parametrize("seed", range(6))
def test_a_short_pause_just_before_the_last_rows_loses_none(seed):
    app = trident.Topology("t", parallelism=2)
    rows = app.stream([], name="in", emits={"v": int})
    # A long way to the commit, so that the pause leaves an empty transaction in the queue.
    for step in range(4):
        rows = rows.shuffle().group_by("v").persistent_aggregate(f"s{step}", n=Count()).new_values
    with Simulation(app, feed=["in"], seed=seed, faults=Faults(delay_s=0.05)) as sim:
        sim.advance(1)
        sim.feed("in", [1])
        sim.advance(0.1)
        sim.deactivate()
        sim.advance(0.05)
        sim.activate()
        sim.feed("in", [2])
        sim.drain()
    assert sim.state("s0").to_dict() == {1: 1, 2: 1}


@pytest.mark.parametrize("victim", ["task", "coordinator"])
def test_collected_rows_come_once_if_a_commit_lands_unanswered_before_a_death(victim, monkeypatch):
    commit = LogWriter.commit

    def unanswered(*arguments):
        monkeypatch.undo()
        commit(*arguments)
        sim.kill("in") if victim == "task" else sim.kill_coordinator()
        raise rs.TransientError("the connection was reset")

    app = trident.Topology("t")
    rows = app.stream([], name="in", emits={"v": int})
    with Simulation(app, feed=["in"], collect=[rows]) as sim:
        monkeypatch.setattr(LogWriter, "commit", unanswered)
        sim.feed("in", [1])
        sim.drain()
    assert sim.output(rows) == [(1,)]


def test_a_commit_that_timed_out_cannot_land_later(monkeypatch):
    delayed = []

    def time_out(log, *arguments):
        monkeypatch.undo()
        delayed.append(partial(copy.copy(log).commit, *arguments))
        raise rs.TransientError("it timed out")

    app = trident.Topology("t")
    total = app.stream([], name="in", emits={"v": int}).persistent_aggregate("n", n=Count())
    with Simulation(app, feed=["in"]) as sim:
        monkeypatch.setattr(LogWriter, "commit", time_out)
        for _ in range(2):
            sim.feed("in", [1])
            sim.advance(1)
        with pytest.raises(GuardError):
            delayed[0]()
        assert sim.state(total).rows() == [(2,)]
        assert sim.counters().total("outages") == 1


def test_a_superseded_coordinator_that_starts_late_leaves_the_fence_alone(tmp_path):
    first, second = (LogWriter(rs.Space(tmp_path), "t", "run", restarts) for restarts in (0, 1))
    second.begin_attempt({}, {})
    with pytest.raises(GuardError):
        first.begin_attempt({}, {})
    second.commit(1, {}, [])
    assert second.committed_txid() == 1


def test_nothing_is_read_while_the_log_is_out_of_reach(monkeypatch):
    def unreachable(*_, **__):
        raise rs.TransientError("it is down")

    seen, app = [], trident.Topology("t")
    rows = app.stream([], name="in", emits={"v": int}).peek(lambda row: seen.append(row.v))
    total = rows.persistent_aggregate("n", n=Count())
    with Simulation(app, feed=["in"]) as sim:
        monkeypatch.setattr(LogWriter, "_write", unreachable)
        for v in (1, 2):
            sim.feed("in", [v])
            sim.advance(5)
        assert seen == [1]
        monkeypatch.undo()
        sim.drain()
    assert sim.state(total).rows() == [(2,)]


@pytest.mark.parametrize("seed", range(4))
def test_dead_letters_re_enter_a_topology_that_has_drained(seed):
    offset, app = [0], trident.Topology("t")
    rows = app.stream([0], emits={"v": int}, transaction_rows=seed % 2 + 1)
    shares = rows.map(lambda row: 1 // (row.v + offset[0]), name="f", on_error="dead_letter")
    total = shares.persistent_aggregate("n", n=Count())
    with Simulation(app, seed=seed) as sim:
        sim.drain()
        offset[0] = 1
        dead_letters.release(sim.space, "t.f.dead")
        sim.advance(1)
        assert sim.state(total).rows() == [(1,)]


def test_a_state_with_no_cache_can_be_queried():
    app = trident.Topology("t", parallelism=2)
    rows = app.stream([1, 1], emits={"v": int})
    counts = rows.group_by("v").persistent_aggregate("n", n=Count(), cache_bytes=0)
    app.drpc("n", v=int).state_query(counts, "v")
    with Simulation(app) as sim:
        sim.drain()
        assert sim.call("n", 1) == [(1, 2)]


def test_a_reset_empties_a_map_in_the_space(tmp_path):
    app = trident.Topology("t")
    rows = app.stream([1], name="in", emits={"v": int})
    counts = rows.group_by("v").persistent_aggregate("n", n=Count(), kind="opaque").new_values
    for _ in range(2):
        with Simulation(app, space=tmp_path, collect=[counts]) as sim:
            sim.drain()
        assert sim.output(counts) == [(1, 1)]
        TopologyRecords(sim.space.records, "t").reset(["n"], ["in"])


def test_a_map_in_the_space_finds_a_record_key_in_any_process():
    code = (
        "from raystorm.data.groups import hashable; from raystorm.state.maps import _spelt;"
        "print(_spelt(hashable((dict(a='x', b='y', c='z', d='w'), {}0.0))))"
    )
    spellings = {
        subprocess.check_output(
            [sys.executable, "-c", code.format(sign)], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, sign in (("1", "+"), ("2", "-"))
    }
    assert len(spellings) == 1
