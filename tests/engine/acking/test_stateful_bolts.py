"""A plain bolt's saved state: never behind its acks, and tied to keys rather than to tasks."""

import random
from collections import Counter

import pytest

import raystorm as rs
from raystorm.space.bolt_state import BoltRecords
from raystorm.space.records import GuardError
from raystorm.space.state_layout import bolts_bucket
from raystorm.space.transaction_log import TopologyRecords
from raystorm.testing import Faults, Simulation

ROW = {"word": str, "n": int}


class Gather(rs.StatefulBolt):
    """Changes its values in place, and forgets a word when it is given a negative number."""

    emits = {"word": str, "numbers": list[int]}

    def execute(self, row):
        self.state.setdefault(row.word, []).append(row.n)
        if row.n < 0:
            del self.state[row.word]

    def finish(self):
        yield from self.state.items()


def gathering(rows=(), tasks=2, bolt=None):
    topology = rs.Topology("t", max_pending=20)
    words = topology.spout(list(rows), name="in", emits=ROW)
    return topology, words.fields("word").bolt(bolt or Gather(), name="gather", parallelism=tasks)


def test_state_is_unchanged_through_two_three_and_one_tasks():
    topology, totals = gathering()
    with Simulation(topology, feed=["in"]) as sim:
        for n, tasks in enumerate((3, 1, 2)):
            sim.feed("in", [(f"w{word}", n) for word in range(50)])
            sim.rebalance(gather=tasks)
        sim.feed("in", [("w0", -1)])
        sim.kill_coordinator()
        sim.drain()
    assert dict(sim.output(totals)) == {f"w{word}": [0, 1, 2] for word in range(1, 50)}


@pytest.mark.parametrize("seed", range(4))
def test_no_acked_row_is_lost_through_deaths_and_reruns(seed, tmp_path):
    chance = random.Random(seed)
    rows = [(f"w{chance.randrange(9)}", n) for n in range(200)]
    for is_last in (False, True):
        topology, totals = gathering(rows, chance.randint(1, 3))
        sim = Simulation(topology, space=tmp_path, seed=seed, faults=Faults(delay_s=0.01))
        for _ in range(2):
            sim.advance(chance.random() * 0.15)
            sim.kill("gather")
        if is_last:
            sim.drain()
    assert {(word, n) for word, numbers in sim.output(totals) for n in numbers} == set(rows)


class Tally(rs.StatefulBolt, rs.BatchBolt):
    def execute(self, batch):
        for word, count in Counter(batch["word"].to_pylist()).items():
            self.state[word] = self.state.get(word, 0) + count


def test_what_is_stored_follows_the_state_and_can_be_reset():
    with Simulation(gathering(tasks=1, bolt=Tally())[0], feed=["in"]) as sim:
        for _ in range(40):
            sim.feed("in", [("a", 0), ("a", 0)])
        sim.kill("gather")
        sim.advance(2)
        assert dict(sim.instance("gather").state) == {"a": 80}
    assert len(sim.space.records.sizes(bolts_bucket("t"))) < 10
    TopologyRecords(sim.space.records, "t").reset(["gather"], [])
    assert not sim.space.records.sizes(bolts_bucket("t"))


def test_a_superseded_task_cannot_write(tmp_path):
    def task(groups):
        records = BoltRecords(rs.Space(tmp_path).records, "t", "b", groups, is_listed=True)
        return records, records.take_over("a key", str(tmp_path))

    (low, _), (high, _) = task(range(64)), task(range(64, 128))
    high.write(high.changes(100, {"a": 1}, ["a"]))
    assert task(range(85, 128))[1] == {100: {"a": 1}}
    low.write(low.changes(0, {"b": 1}, ["b"]))
    with pytest.raises(GuardError):
        high.write(high.changes(100, {"a": 2}, ["a"]))


class Stray(rs.StatefulBolt):
    def execute(self, row):
        self.state["total"] = row.n


def test_state_that_no_rebalance_could_place_is_refused():
    topology, _ = gathering([(f"w{n}", n) for n in range(20)], bolt=Stray())
    with pytest.raises(rs.TopologyError, match="'total' goes to another task"):
        Simulation(topology, raise_errors=False).drain()
    topology = rs.Topology("t")
    topology.spout([], emits=ROW).shuffle().bolt(Stray(), parallelism=2)
    with pytest.raises(rs.DefinitionError, match="each key needs one owner"):
        topology.build()
