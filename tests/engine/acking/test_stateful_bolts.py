"""A plain bolt's saved state: never behind its acks, and tied to keys rather than to tasks."""

import random
from collections import Counter
from functools import partial

import pytest

import raystorm as rs
from raystorm.data.keys import HashRange
from raystorm.space.records import GuardError
from raystorm.space.state_layout import bolts_bucket
from raystorm.space.transaction_log import TopologyRecords
from raystorm.state.bolts import BoltStore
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
    assert len(sim.space.records.sizes(bolts_bucket("t"))) < 12
    TopologyRecords(sim.space.records, "t").reset(["gather"], [])
    assert not sim.space.records.sizes(bolts_bucket("t"))


def task(space, low, high):
    store = BoltStore(space.records, "t", "b", HashRange(low, high), is_listed=True)
    return store, store.take_over("a key", space.location)


def save(store, changed):
    store.stage(changed, 0, ())
    store.write()


def test_a_superseded_task_cannot_write_and_its_other_keys_are_kept(tmp_path):
    space = rs.Space(tmp_path)
    (low, _), (high, _) = task(space, 0, 63), task(space, 64, 127)
    save(high, {70: [("a", 1)], 100: [("b", 1)], 120: [("c", 1)]})
    assert task(space, 85, 110)[1] == {100: [("b", 1)]}
    save(low, {0: [("d", 1)]})
    with pytest.raises(GuardError):
        save(high, {100: [("b", 2)]})
    whole = task(space, 0, 127)[1]
    assert whole == {0: [("d", 1)], 70: [("a", 1)], 100: [("b", 1)], 120: [("c", 1)]}


def test_a_write_that_lands_twice_changes_nothing(tmp_path, monkeypatch):
    space, writes = rs.Space(tmp_path), []
    store, _ = task(space, 0, 127)
    write = space.records.write

    def time_out(changes, guard):
        writes.append(partial(write, changes, guard=guard))
        writes[0]()
        raise rs.TransientError("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(space.records, "write", time_out)
        with pytest.raises(rs.TransientError):
            save(store, {1: [("a", 1)]})
    store.write()
    save(store, {1: [("a", 2)]})
    with pytest.raises(GuardError):
        writes[0]()
    assert task(space, 0, 127)[1] == {1: [("a", 2)]}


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
