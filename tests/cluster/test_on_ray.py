"""What only real actors can show: deaths, stuck calls, threads and the wire."""

import asyncio
import importlib
import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import psutil
import pytest

import raystorm as rs

N = {"n": int}


class Reliable(rs.Spout):
    emits = N
    streams = {"acked": N}

    def __init__(self, count):
        self.queue = deque(range(count))

    def next_tuple(self):
        if self.queue:
            self.emit(self.queue[0], id=self.queue.popleft())
        else:
            self.end()

    def ack(self, id):
        self.emit(id, stream="acked")

    def fail(self, id):
        self.queue.append(id)


def slowed_until(gate):
    @rs.bolt(emits=N)
    def work(row):
        if not gate.exists():
            time.sleep(0.01)
        return row.n

    return work


def column(running, stream):
    return running.table(stream)["n"].to_pylist()


def test_every_id_is_acked_once_though_a_bolt_is_killed_mid_run(tmp_path, eventually):
    topology = rs.Topology("killed-bolt")
    numbers = topology.spout(Reliable(20_000))
    done = numbers.fields("n").bolt(slowed_until(tmp_path / "go"), parallelism=2)
    acked = numbers.stream("acked")
    with rs.run(topology, collect=[done, acked]) as running:
        eventually(lambda: column(running, acked))
        psutil.Process(running.pids()["work", 1]).kill()
        eventually(lambda: running.counters()["reliable"]["failed.restart"])
        (tmp_path / "go").touch()
        assert running.wait(60)
        assert sorted(column(running, acked)) == list(range(20_000))
        assert set(column(running, done)) == set(range(20_000))
        assert running.counters()["work"]["restarts"] == 1
        pids = running.pids().values()
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_killed_source_goes_on_from_what_was_acked(tmp_path, eventually):
    topology = rs.Topology("killed-spout")
    done = topology.spout(range(5_000), emits=N).bolt(slowed_until(tmp_path / "go"))
    with rs.run(topology, collect=done) as running:
        eventually(lambda: running.counters()["rows"]["acked"] > 20)
        psutil.Process(running.pids()["rows", 0]).kill()
        (tmp_path / "go").touch()
        assert running.wait(60)
        assert set(column(running, done)) == set(range(5_000))
        assert column(running, done).count(0) == 1


def test_a_stuck_call_times_out_and_its_task_is_replaced(caplog):
    @rs.bolt(emits=N)
    def sticky(row, context):
        if row.n == 3 and not context.restarts:
            threading.Event().wait()
        return row.n

    topology = rs.Topology("stuck", timeout_s=0.4)
    table = rs.collect(topology.spout(range(10), emits=N).bolt(sticky))
    assert set(table["n"].to_pylist()) == set(range(10))
    assert "called on Row(n=3), a call has hung" in caplog.text
    assert "in sticky" in caplog.text


def test_a_task_whose_flush_hangs_is_replaced(caplog):
    class Holder(rs.Bolt):
        emits = N
        auto_ack = False

        def prepare(self, context):
            importlib.import_module("raystorm.engine.acking.bolt")._HUNG_HOOK_S = 0
            self.held = []

        def execute(self, row):
            self.held.append(row)

        def flush(self):
            if self.held and not self.context.restarts:
                threading.Event().wait()
            while self.held:
                row = self.held.pop()
                self.emit(row.n, anchors=[row])
                self.ack(row)

    topology = rs.Topology("stuck-flush", timeout_s=0.4)
    table = rs.collect(topology.spout(range(10), emits=N).bolt(Holder()))
    assert set(table["n"].to_pylist()) == set(range(10))
    assert "flush has hung" in caplog.text


def test_a_poison_row_raises_in_the_driver():
    topology = rs.Topology("poison", max_tries=2)
    inverses = topology.spout([1, 0, 2], emits=N).bolt(lambda r: 1 / r.n, emits={"x": float})
    with pytest.raises(
        rs.TopologyError, match=r"(?s)'lambda'.*Row\(n=0\).*test_on_ray.py.*1 / r.n"
    ):
        rs.collect(inverses)


def test_blocking_and_looping_spouts_hear_acks_are_held_back_and_stop_promptly(eventually):
    class Blocking(rs.Spout):
        emits = N

        def next_tuple(self):
            self.emit(1, id=1)
            threading.Event().wait()

        def ack(self, id):
            self.context.count("heard")

    class Looping(Blocking):
        def next_tuple(self):
            for n in range(10**12):
                self.emit(n, id=n)
                self.context.count("made")

    @rs.spout(emits=N)
    def generator():
        yield 1
        threading.Event().wait()

    topology = rs.Topology("blocking")
    spouts = [topology.spout(code) for code in (Blocking(), Looping(), generator)]
    topology.bolt(lambda row: time.sleep(0.002), *spouts, name="slow")
    with rs.run(topology) as running:
        eventually(lambda: running.counters()["blocking"]["heard"] == 1)
        eventually(lambda: running.counters()["looping"]["heard"] > 300)
    counters = running.counters()
    assert counters["generator"]["acked"] == 1
    assert counters["looping"]["heard"] == counters["looping"]["emitted"]
    assert counters["looping"]["made"] < 5_000
    assert counters.total("failed") == 0


def test_a_slow_spout_that_never_blocks_hears_acks_on_its_own_thread():
    class Unhurried(Reliable):
        def next_tuple(self):
            self.thread = threading.get_ident()
            time.sleep(0.02)
            super().next_tuple()

        def ack(self, id):
            self.context.count("elsewhere", self.thread != threading.get_ident())

    topology = rs.Topology("unhurried")
    topology.spout(Unhurried(50)).bolt(lambda row: None)
    with rs.run(topology) as running:
        assert running.wait(60)
        assert running.counters()["unhurried"]["acked"] == 50
        assert running.counters()["unhurried"]["elsewhere"] == 0


def test_frames_values_and_large_batches_cross_the_wire():
    @dataclass
    class Price:
        amount: Decimal

    @rs.bolt(emits={"n": int, "price": Price, "anything": object})
    async def enrich(row):
        await asyncio.sleep(0.01)
        return row.n, Price(Decimal("1.25")), {row.n, os.getpid()}

    @rs.batch_bolt(emits=N)
    def everything(batch):
        parents = np.arange(len(batch))
        return rs.Emit(batch, parents=parents)

    topology = rs.Topology("wire")
    rich = topology.spout(pd.DataFrame({"n": [7]})).bolt(enrich)
    many = topology.spout({"n": np.arange(3_000_000)}, name="many").bolt(everything)
    with rs.run(topology, collect=[rich, many]) as running:
        assert running.wait(60)
        (row,) = running.rows(rich)
        assert row == (7, Price(Decimal("1.25")), {7, running.pids()["enrich", 0]})
        assert np.array_equal(running.table(many)["n"], np.arange(3_000_000))
