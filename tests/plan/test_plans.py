"""What the planner makes of a program as a whole."""

import pytest

import raystorm as rs
from raystorm import col, trident
from raystorm.testing import Simulation
from raystorm.trident import Count


def numbers():
    return trident.Topology("t").stream(range(9), emits={"n": int}, name="numbers")


def tasks(graph):
    return {step: len(each.tasks) for each in graph.components.values() for step in each.steps}


def test_parallelism_gives_its_own_step_the_tasks():
    wide = numbers().peek(print, name="show").parallelism(3)
    assert tasks(wide.topology.build()) == {"numbers": 3, "show": 3}


def test_parallelism_leaves_a_stream_that_is_used_elsewhere_as_it_was():
    stream = numbers()
    stream.peek(print, name="narrow")
    stream.parallelism(4)
    assert tasks(stream.topology.build()) == {"numbers": 1, "narrow": 1}
    wide = stream.parallelism(3).map(lambda row: row.n, name="wide")
    counts = tasks(stream.topology.build())
    assert (counts["numbers"], counts["narrow"], counts["wide"]) == (1, 1, 3)
    with Simulation(stream.topology, collect=[wide]) as sim:
        sim.drain()
    assert sorted(row.n for row in sim.output(wide)) == list(range(9))


def test_parallelism_after_an_aggregate_of_all_rows_is_for_what_follows():
    app = trident.Topology("t")
    words = app.drpc("words").select(col("args").str.split().explode())
    words.aggregate(n=Count()).parallelism(2)
    with Simulation(app) as sim:
        assert sim.call("words", "the man") == [(2,)]


@pytest.mark.parametrize("order", [(2, 3), (3, 2)])
def test_a_function_that_branches_must_name_its_reply(order):
    app = trident.Topology("t")
    asked = app.drpc("times", n=int)
    branches = {by: asked.select(col("n") * by, step_name=f"by {by}") for by in order}
    with pytest.raises(rs.DefinitionError, match=r"end in 'by \d', 'by \d'; call .reply()"):
        app.build()
    branches[2].reply()
    with Simulation(app) as sim:
        assert sim.call("times", 5) == [(10,)]


def test_an_operation_that_is_refused_leaves_nothing_behind():
    stream = numbers()
    stream.persistent_aggregate("total", n=Count())
    before = stream.topology.explain()
    with pytest.raises(rs.DefinitionError, match="is taken"):
        stream.group_by("n").persistent_aggregate("total", rows=Count())
    assert stream.topology.explain() == before


def test_explain_says_which_steps_call_python():
    stream = numbers().filter(col("n") > 1).map(lambda row: row.n, name="rows")
    stream.peek(rs.batch_bolt()(lambda batch: None), name="batches")
    assert stream.topology.explain().splitlines()[2:] == [
        "  (filter): filter col('n') > 1 -> n",
        "  rows: map [Python for each row] -> n",
        "  batches: peek [Python for each batch]",
    ]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (lambda s: s.filter(col("line") != "").group_by("line").aggregate(n=Count()), 3),
        (lambda s: s.group_by("line").persistent_aggregate("s", n=Count()).new_values, 3),
        (lambda s: s.filter(col("line") != ""), 1),
        (lambda s: s.filter(bool).group_by("line").aggregate(n=Count()), 1),
        (lambda s: s.partition_aggregate(n=Count()), 1),
        (lambda s: s.first_n(1), 1),
        (lambda s: s.parallelism(2).group_by("line").aggregate(n=Count()), 2),
    ],
)
def test_the_cores_are_used_where_only_speed_could_tell(tmp_path, job, expected):
    for name in "abc":
        (tmp_path / name).write_text(f"{name}\n")
    result = job(trident.Topology("t").stream(rs.TextFiles(tmp_path), name="lines"))
    graph = result.topology.build(collect=(result,))
    assert tasks(graph.on_cores(8))["lines"] == expected
    assert tasks(graph.on_cores(2))["lines"] == min(expected, 2)
