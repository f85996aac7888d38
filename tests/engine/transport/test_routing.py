"""Groupings, streams, inputs and flow control, in process."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import raystorm as rs
from raystorm.testing import Simulation

N = {"n": int}


@rs.bolt(emits={"task": int, "n": int})
def where(row, context):
    return context.task_index, row.n


def drained(topology, **options):
    simulation = Simulation(topology, **options)
    simulation.drain()
    return simulation


def shares(group, rows=range(600), tasks=6):
    topology = rs.Topology("t")
    group(topology.spout(rows, emits=N)).bolt(where, parallelism=tasks)
    by_task = defaultdict(list)
    for task, n in drained(topology).output("where"):
        by_task[task].append(n)
    return by_task


ONE_COPY = {
    "shuffle": lambda s: s.shuffle(),
    "in turn": lambda s: s.shuffle(load_aware=False),
    "none": lambda s: s.none(),
    "local": lambda s: s.local_or_shuffle(),
    "fields": lambda s: s.fields("n"),
    "partial key": lambda s: s.partial_key("n"),
    "custom": lambda s: s.custom(lambda row, tasks: row.n % tasks),
    "custom batches": lambda s: s.custom(lambda b, k: b["n"].to_numpy() % k, batches=True),
}


@pytest.mark.parametrize("tasks", [1, 2, 6])
@pytest.mark.parametrize("name", ONE_COPY)
def test_each_row_arrives_once_in_order_and_every_task_has_work(name, tasks):
    by_task = shares(ONE_COPY[name], tasks=tasks)
    assert sorted(n for rows in by_task.values() for n in rows) == list(range(600))
    assert all(rows == sorted(rows) for rows in by_task.values())
    assert len(by_task) == tasks


def test_all_and_global():
    assert shares(lambda s: s.all()) == {task: list(range(600)) for task in range(6)}
    assert shares(lambda s: s.global_()) == {0: list(range(600))}


def test_partial_key_splits_a_hot_key_between_two_tasks():
    by_task = shares(lambda s: s.partial_key("n"), rows=[7] * 600)
    assert list(map(len, by_task.values())) == [300, 300]


def test_equal_keys_of_two_types_and_nulls_meet():
    topology = rs.Topology("t")
    ints = topology.spout([*range(20), None], name="ints", emits={"k": int | None})
    floats = topology.spout([None, *range(20)], name="floats", emits={"k": float | None})
    topology.bolt(
        lambda row, context: (row.k, context.task_index),
        ints.fields("k"),
        floats.fields("k"),
        name="meet",
        emits={"k": float | None, "task": int},
        parallelism=5,
    )
    assert list(Counter(drained(topology).output("meet")).values()) == [2] * 21


def test_a_custom_grouping_that_names_no_task_stops_the_topology():
    topology = rs.Topology("t")
    topology.spout([1], emits=N).custom(lambda row, tasks: tasks).bolt(where, parallelism=6)
    with pytest.raises(rs.TopologyError, match=r"grouping of 'where'.*there is no task 6"):
        drained(topology, raise_errors=False)


class DirectSpout(rs.Spout):
    emits = N

    def next_tuple(self):
        for n in range(9):
            self.emit(n, id=n if n % 2 else None, task=n % 3)
        self.end()


@rs.bolt(emits=N)
def direct_rows(row):
    return rs.Emit(row.n, task=row.n % 3)


@rs.batch_bolt(emits=N)
def direct_batches(batch):
    tasks = batch["n"].to_numpy() % 3
    yield rs.Emit(batch, task=tasks)
    tasks[:] = 0


@pytest.mark.parametrize("sender", [None, direct_rows, direct_batches])
def test_direct_grouping(sender):
    topology = rs.Topology("t")
    source = topology.spout(range(9), emits=N) if sender else topology.spout(DirectSpout())
    (source.bolt(sender) if sender else source).direct().bolt(where, parallelism=3)
    assert sorted(drained(topology).output("where")) == sorted((n % 3, n) for n in range(9))


@pytest.mark.parametrize(
    ("result", "group", "message"),
    [
        (1, "direct", "each emit needs task="),
        (rs.Emit(1, task=1), "direct", "there is no task 1"),
        (rs.Emit(1, task=0), "shuffle", r"no bolt subscribes to the stream with \.direct"),
        (rs.Emit(1, stream="defualt"), "shuffle", "Did you mean 'default'"),
        (rs.Emit(1, id=1), "shuffle", "only a spout gives ids"),
    ],
)
def test_a_misaddressed_emit_raises(result, group, message):
    topology = rs.Topology("t")
    sender = topology.spout([1], emits=N).bolt(lambda row: result, emits=N)
    getattr(sender, group)().bolt(where)
    with pytest.raises(rs.EmitError, match=message):
        drained(topology)


@pytest.mark.parametrize("declare", [rs.bolt, rs.batch_bolt])
def test_several_inputs_tell_their_origin(declare):
    @rs.spout(emits=N, streams={"odd": {"word": str}}, parallelism=2)
    def both(context):
        yield 0
        yield rs.Emit("one", stream="odd")

    origins = set()
    topology = rs.Topology("t")
    source = topology.spout(both)
    note = declare()(lambda given: origins.add(rs.origin(given)))
    topology.bolt(note, source, source.stream("odd"))
    drained(topology)
    assert origins == {rs.Origin("both", s, task) for s in ("default", "odd") for task in (0, 1)}


def test_rows_and_batches_keep_the_order_of_their_emits():
    class Mixed(rs.Bolt):
        emits = N

        def execute(self, row):
            self.emit(row.n)
            self.emit_batch({"n": [row.n + 1, row.n + 2]})
            yield row.n + 3

    topology = rs.Topology("t")
    topology.spout(range(0, 400, 4), emits=N).bolt(Mixed()).bolt(where)
    assert [row.n for row in drained(topology).output("where")] == list(range(400))


@pytest.mark.parametrize("expects", [{"b": object}, {}])
def test_only_expected_fields_are_sent(expects):
    seen = []
    topology = rs.Topology("t")
    keep = rs.bolt(expects=expects)(lambda row: seen.append(row._fields))
    topology.spout([{"a": n, "b": n} for n in range(100)]).bolt(keep, parallelism=2)
    drained(topology)
    assert seen == [tuple(expects)] * 100


@pytest.mark.parametrize("frame", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("rows", [0, 3])
def test_tables_and_frames_are_sources(frame, rows):
    topology = rs.Topology("t")
    data = pa.table({"n": [1, 2, 3], "word": ["a", None, "c"]})
    source = topology.spout(frame(data.to_pydict())[:rows])
    source.bolt(where)
    simulation = drained(topology)
    assert simulation.table(source).to_pylist() == data[:rows].to_pylist()
    assert len(simulation.output("where")) == rows


def test_a_partial_may_carry_the_declaration():
    topology = rs.Topology("t")
    add = rs.bolt(emits=N)(partial(lambda k, row: row.n + k, 10))
    added = topology.spout([1], emits=N).bolt(add)
    assert drained(topology).output(added) == [(11,)]


def test_the_context_describes_the_task():
    topology = rs.Topology("named", config={"answer": 42})
    seen = []
    topology.spout([1], emits=N).all().bolt(
        lambda row, context: seen.append(context), parallelism=2
    )
    drained(topology)
    described = sorted((c.topology, c.task_index, c.task_count, c.config["answer"]) for c in seen)
    assert described == [("named", 0, 2, 42), ("named", 1, 2, 42)]


def test_batch_rows_caps_a_batch():
    sizes = []
    topology = rs.Topology("t")
    measure = rs.batch_bolt(batch_rows=7)(lambda batch: sizes.append(len(batch)))
    topology.spout({"n": np.arange(1_000)}).bolt(measure)
    drained(topology)
    assert (sum(sizes), max(sizes)) == (1_000, 7)
