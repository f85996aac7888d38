import itertools
from collections import Counter

import raystorm as rs
from raystorm.testing import Simulation


def test_full_queues_stop_no_bolts_ticks():
    ticks = Counter()

    class Relay(rs.Bolt):
        emits = {"n": int}
        tick_s = 0.5

        def execute(self, row):
            return [row.n] * 100

        def tick(self):
            ticks[self.context.component] += 1

    class Slow(Relay):
        def execute(self, row):
            simulation._world.now += 0.005

    topology = rs.Topology("t")
    rows = topology.spout(lambda: itertools.count(), emits={"n": int}, name="endless")
    rows.bolt(Relay(), name="blocked").bolt(Slow(), name="swamped")
    rows.bolt(Relay(), name="beside")
    simulation = Simulation(topology)
    simulation.advance(10.25)
    counters = simulation.counters()
    assert counters["blocked"]["emitted"] > counters["swamped"]["executed"] > 500
    assert min(ticks[name] for name in ("blocked", "swamped", "beside")) >= 19
