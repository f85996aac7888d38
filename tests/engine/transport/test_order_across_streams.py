import random

import pytest

import raystorm as rs
from raystorm.testing import Faults, Simulation

FIELDS = {"n": int}
STREAMS = {"left": FIELDS, "right": FIELDS}


def stream_of(n):
    return random.Random(n // 3).choice(["default", "default", "left", "right"])


@rs.spout(emits=FIELDS, streams=STREAMS)
def scattered():
    for n in range(600):
        yield n if stream_of(n) == "default" else rs.Emit(n, stream_of(n))


class Scatter(rs.Bolt):
    emits, streams = FIELDS, STREAMS

    def execute(self, row):
        stream = stream_of(row.n)
        if row.n % 7 == 0:
            self.emit_batch({"n": [row.n]}, stream=stream)
        elif row.n % 2:
            self.emit(row.n, stream=stream)
        else:
            yield row.n if stream == "default" else rs.Emit(row.n, stream)


class Gather(rs.Bolt):
    def prepare(self, context):
        self.seen = []

    def execute(self, row):
        assert rs.origin(row).stream == stream_of(row.n)
        self.seen.append(row.n)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("from_bolt", [False, True])
def test_rows_keep_their_order_across_streams(seed, from_bolt):
    topology = rs.Topology("order")
    if from_bolt:
        source = topology.spout(list(range(600)), emits=FIELDS).bolt(Scatter())
    else:
        source = topology.spout(scattered)
    inputs = source.shuffle(), source.stream("left").fields("n"), source.stream("right").global_()
    topology.bolt(Gather(), *inputs, parallelism=2)
    with Simulation(topology, seed=seed, faults=Faults(delay_s=0.01)) as sim:
        sim.drain()
        first, second = (sim.instance("gather", index).seen for index in range(2))
    assert (first, second) == (sorted(first), sorted(second))
    assert sorted(first + second) == list(range(600))
