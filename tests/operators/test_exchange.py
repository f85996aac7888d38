"""Repartitions among the tasks of one stage."""

from collections import Counter

import numpy as np
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Faults, Simulation

N = {"n": int}


def tasks_used(rows, row_s, before=lambda stream: stream):
    """How many rows each task runs, when one of them reads all and each row takes that long."""
    used = Counter()

    def work(row, context):
        used[context.task_index] += 1
        simulation._world.now += row_s

    app = trident.Topology("t", parallelism=4)
    before(app.stream(OnePartition(rows), name="in")).shuffle().peek(work)
    simulation = Simulation(app, active=False)
    simulation.activate()
    simulation.drain()
    return used


class OnePartition(rs.Source):
    emits, replay = N, "transactional"

    def __init__(self, rows):
        self.rows = rows

    def partitions(self):
        return ["all"]

    def open(self, partition, position):
        return Numbers(self.rows, position)


class Numbers(rs.Reader):
    def __init__(self, rows, position):
        self.rows, self.position = rows, position

    def read(self, max_rows, until=None):
        start = self.position or 0
        self.position = min(start + max_rows, until or self.rows)
        self.ended = self.position == self.rows
        return {"n": np.arange(start, self.position)}


def test_a_heavy_step_after_one_reader_uses_every_task():
    used = tasks_used(400, row_s=0.05)
    assert used.total() == 400
    assert len(used) == 4
    assert min(used.values()) >= 40


def test_a_shuffle_spreads_the_few_rows_that_a_filter_keeps():
    used = tasks_used(5_000, 0.05, lambda rows: rows.shuffle().filter(lambda row: row.n >= 4_920))
    assert (used.total(), len(used)) == (80, 4)


@pytest.mark.parametrize("readers", [1, 4])
def test_a_shuffle_spreads_the_slow_rows_of_a_hot_key(readers):
    def hot(rows):
        return rows.each(lambda row: 0, emits={"key": int}, parallelism=readers).partition_by("key")

    used = tasks_used(200, 0.5, hot)
    assert used.total() == 200
    assert max(used.values()) < 140


def test_a_shuffle_spreads_work_that_waits_for_the_end_of_the_transaction():
    class Size(trident.Reducer):
        returns = int

        def init(self):
            return 0

        def reduce(self, value, row):
            return value + 1

    app = trident.Topology("t", parallelism=4)
    sizes = app.stream(OnePartition(1_000)).shuffle().partition_aggregate(size=Size())
    with Simulation(app, collect=[sizes]) as simulation:
        simulation.drain()
    assert [row.size for row in simulation.output(sizes)] == [250] * 4


class ThreePartitions(OnePartition):
    def partitions(self):
        return ["a", "b", "c"]


# With these, one reader's next transaction arrives ahead of another's present one.
@pytest.mark.parametrize(("seed", "delay_s"), [(4, 0.3), (12, 0.1)])
def test_a_readers_rows_keep_their_order_though_transactions_overlap(seed, delay_s):
    seen = {0: [], 1: [], 2: []}
    app = trident.Topology("t", parallelism=3)
    rows = app.stream(ThreePartitions(60), transaction_rows=3)
    rows = rows.each(lambda row, context: (context.task_index, 0), emits={"by": int, "key": int})
    rows.partition_by("key").partition_by("by").peek(lambda row: seen[row.by].append(row.n))
    with Simulation(app, seed=seed, faults=Faults(delay_s=delay_s)) as simulation:
        simulation.drain()
    assert list(seen.values()) == [list(range(60))] * 3


def test_siblings_get_the_right_fields_though_another_branch_reads_more():
    seen = {}

    def work(row, context):
        seen[row.n] = context.task_index
        simulation._world.now += 0.05

    app = trident.Topology("t", parallelism=2)
    rows = app.stream(OnePartition(40)).map(lambda row: (-1, row.n), emits={"other": int, **N})
    rows.peek(lambda row: None)
    rows.shuffle().project("n").peek(work)
    simulation = Simulation(app, active=False)
    simulation.activate()
    simulation.drain()
    assert (sorted(seen), set(seen.values())) == (list(range(40)), {0, 1})


def test_a_light_step_keeps_its_rows():
    [(_, kept)] = tasks_used(50_000, row_s=0).most_common(1)
    assert kept > 49_900


@pytest.mark.parametrize("tasks", [2, 5])
def test_a_chain_of_repartitions_is_one_stage_and_counts_by_step(tasks):
    app = trident.Topology("t", parallelism=tasks)
    rows = app.stream(OnePartition(1_000), name="in")
    for number in range(3):
        rows = rows.partition_by("n").map(lambda row: row.n + 1, emits=N, name=f"add{number}")
    odd = rows.filter(lambda row: row.n % 2, name="odd")
    with Simulation(app, collect=[odd]) as simulation:
        simulation.drain()
        simulation.rebalance(add1=3)
        counters = simulation.counters()
    assert app.explain().count("stage ") == 1
    assert sorted(row.n for row in simulation.output(odd)) == list(range(3, 1_003, 2))
    assert [counters[f"add{number}"]["executed"] for number in range(3)] == [1_000] * 3
    assert (counters["odd"]["executed"], counters["odd"]["emitted"]) == (1_000, 500)
