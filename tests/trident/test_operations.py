"""Each operation, on the worked cases from Storm's documentation and tests."""

import asyncio
import datetime as dt
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation
from raystorm.trident import Count, DistinctCount, Max, Mean, Min, Sum


@pytest.fixture(params=[1, 3], ids=["fused", "shuffled"])
def tasks(request):
    return request.param


@pytest.fixture
def one_transaction(tasks):
    """The sorted output of some operations on inputs that all come in one transaction."""

    def run(operate, *inputs):
        app = trident.Topology("case", parallelism=tasks)
        streams = [
            app.stream(Once(fields, rows), name=f"in{index}")
            for index, (fields, rows) in enumerate(inputs)
        ]
        result = operate(*streams)
        with Simulation(app, collect=[result]) as sim:
            sim.drain()
            assert sim.counters()["__coordinator"]["commits"] == 1
            return sorted(map(tuple, sim.output(result)), key=repr)

    return run


class Once(trident.BatchSpout):
    replay = "transactional"

    def __init__(self, emits, rows):
        self.emits, self.rows = emits, rows

    def partitions(self):
        return ["0", "1", "2"]

    def emit(self, txid, partition):
        return self.rows[int(partition) :: 3] if txid == 1 else trident.END


ABC = {"a": int, "b": int, "c": int}
PAIRS = (
    {"a": str, "b": int},
    [("a", 1), ("a", 3), ("e", 1), ("b", 2), ("c", 8), ("d", 9), ("d", 10)],
)


def count_to_b(row):
    yield from range(row.b)


@rs.batch_bolt()
def count_to_b_in_batches(batch):
    lists = pa.array([list(range(b)) for b in batch["b"].to_pylist()], pa.list_(pa.int64()))
    return rs.Emit({"d": lists.flatten()}, parents=pc.list_parent_indices(lists))


async def count_to_b_later(row):
    await asyncio.sleep(0.001)
    return list(range(row.b))


class CountToB(rs.Bolt):
    def prepare(self, context):
        self.count = range

    def execute(self, row):
        for d in self.count(row.b):
            self.emit(d)


@pytest.mark.parametrize("code", [count_to_b, count_to_b_in_batches, count_to_b_later, CountToB()])
def test_each_appends_fields(one_transaction, code):
    rows = [(1, 2, 3), (4, 1, 6), (3, 0, 8)]
    output = one_transaction(lambda s: s.each(code, emits={"d": int}), (ABC, rows))
    assert output == [(1, 2, 3, 0), (1, 2, 3, 1), (4, 1, 6, 0)]


@rs.batch_bolt()
def is_one_two(batch):
    return pc.and_(pc.equal(batch["a"], 1), pc.equal(batch["b"], 2))


async def is_one_two_later(row):
    return (row.a, row.b) == (1, 2)


@pytest.mark.parametrize("code", [lambda r: r.a == 1 and [r.b], is_one_two, is_one_two_later])
def test_filter(one_transaction, code):
    rows = [(1, 2, 3), (2, 1, 1), (2, 3, 4)]
    assert one_transaction(lambda s: s.filter(code), (ABC, rows)) == [(1, 2, 3)]


def test_map_project_peek_and_explode(one_transaction):
    seen = []

    def operate(stream):
        lists = stream.map(lambda r: (r.a, [r.b] * r.b), emits={"a": int, "bs": list[int]})
        items = lists.peek(lambda row: seen.append(row.a)).shuffle().explode("bs", into="b")
        return items.project("b", first="a")

    assert one_transaction(operate, (ABC, [(7, 2, 0), (8, 0, 0)])) == [(2, 7), (2, 7)]
    assert sorted(seen) == [7, 8]


def test_map_may_give_none(one_transaction):
    output = one_transaction(
        lambda s: s.map(lambda r: r.a or None, emits={"a": int | None}),
        (ABC, [(0, 0, 0), (1, 0, 0)]),
    )
    assert output == [(1,), (None,)]


def test_batch_code_that_loses_track_of_rows_is_an_error(one_transaction):
    short = rs.batch_bolt(emits={"d": int})(lambda batch: {"d": [1] * (len(batch) + 1)})
    with pytest.raises(rs.EmitError, match="parents"):
        one_transaction(lambda s: s.each(short), (ABC, [(1, 1, 1)] * 9))


def test_partition_aggregate_runs_on_every_partition():
    app = trident.Topology("case")
    rows = [("a", 1), ("a", 3), ("e", 1), ("b", 2), ("c", 8), ("d", 9)]
    sums = app.stream(Once(PAIRS[0], rows), parallelism=4).partition_aggregate(
        n=Count(), total=Sum("b")
    )
    with Simulation(app, collect=[sums]) as sim:
        sim.drain()
        assert sorted(sim.output(sums)) == [(0, 0), (2, 3), (2, 10), (2, 11)]


class Adder(trident.Combiner):
    returns = int

    def init(self, row):
        return row.b

    def combine(self, left, right):
        return left + right

    def zero(self):
        return 0


class Reducing(trident.Reducer):
    returns = int

    def init(self):
        return 0

    def reduce(self, value, row):
        return value + row.b


@pytest.mark.parametrize("total", [Sum("b"), Adder(), Reducing()])
def test_chained_aggregates(one_transaction, total):
    assert one_transaction(lambda s: s.aggregate(n=Count(), total=total), PAIRS) == [(7, 34)]
    assert one_transaction(lambda s: s.group_by("a").aggregate(n=Count(), total=total), PAIRS) == [
        ("a", 2, 4), ("b", 1, 2), ("c", 1, 8), ("d", 2, 19), ("e", 1, 1),
    ]  # fmt: skip
    nothing = one_transaction(
        lambda s: s.filter(lambda _: False).aggregate(n=Count(), t=total), PAIRS
    )
    assert nothing == [(0, 0)]


class OddOnes(trident.Combiner):
    def init(self, row):
        return {row.b} if row.b % 2 else None

    def combine(self, left, right):
        left |= right
        return left


def test_a_combiner_of_objects_skips_none_and_may_change_its_left_value(one_transaction):
    rows = PAIRS[0], [("a", 2), ("a", 1), ("b", 4), ("a", 3), ("a", 1)]
    found = one_transaction(lambda s: s.group_by("a").aggregate(odd=OddOnes()), rows)
    assert found == [("a", {1, 3}), ("b", None)]


class Tagging(trident.Combiner):
    def __init__(self, returns, into_left):
        self.returns, self.into_left, self.tags = returns, into_left, {1: ["x"], 2: ["y"]}

    def init(self, row):
        return self.tags[row.b]

    def combine(self, left, right):
        kept, other = (left, right) if self.into_left else (right, left)
        kept += other
        kept.sort()
        return kept


@pytest.mark.parametrize("into_left", [True, False])
@pytest.mark.parametrize("returns", [object, list[str]])
def test_a_combiner_never_changes_a_value_that_init_keeps(one_transaction, returns, into_left):
    rows = PAIRS[0], [("a", 1), ("a", 2), ("b", 1), ("c", 2)]
    tagging = Tagging(returns, into_left)
    found = one_transaction(lambda s: s.group_by("a").aggregate(tags=tagging), rows)
    assert found == [("a", ["x", "y"]), ("b", ["x"]), ("c", ["y"])]


@pytest.mark.parametrize("total", [Adder(), Reducing()])
def test_a_row_on_which_an_aggregator_raises_is_named(total):
    app = trident.Topology("case")
    app.stream(Once({"a": str, "b": object}, [("fine", 1), ("culprit", "2")])).aggregate(n=total)
    refusal = pytest.raises(rs.TopologyError, match=r"(?s)TypeError.*culprit")
    with refusal, Simulation(app, raise_errors=False) as sim:
        sim.drain()


class Each(trident.Aggregator):
    def __init__(self, name, batches=False):
        self.emits, self.batches = {name: int, f"{name}_txid": int}, batches

    def init(self, txid):
        return txid, []

    def aggregate(self, state, given):
        state[1].extend(given["b"].to_pylist() if self.batches else [given.b])

    def complete(self, state):
        for b in state[1]:
            yield b, state[0]


def test_general_aggregators_give_a_cross_product(one_transaction):
    def operate(stream):
        both = stream.group_by("a").aggregate(Each("x"), Each("y", batches=True), n=Count())
        return both.project("a", "n", "x", "y", "x_txid")

    assert one_transaction(operate, (PAIRS[0], [("a", 1), ("a", 3), ("b", 2)])) == [
        ("a", 2, 1, 1, 1), ("a", 2, 1, 3, 1), ("a", 2, 3, 1, 1), ("a", 2, 3, 3, 1),
        ("b", 1, 2, 2, 1),
    ]  # fmt: skip


def test_built_in_aggregators_skip_nulls(one_transaction):
    fields = {"k": str | None, "v": int | None, "money": Decimal, "day": dt.date}
    day = dt.date(2024, 1, 1)
    rows = [
        (None, 4, Decimal("0.1"), day),
        (None, 4, Decimal("0.2"), day.replace(day=9)),
        (None, 1, Decimal(1), day),
        ("none", None, Decimal(5), day),
    ]

    def operate(stream):
        return stream.group_by("k").aggregate(
            n=Count("v"),
            total=Sum("v"),
            low=Min("v"),
            mean=Mean("v"),
            kinds=DistinctCount("v"),
            money=Sum("money"),
            last=Max("day"),
        )

    assert one_transaction(operate, (fields, rows)) == [
        ("none", 0, 0, None, None, 0, Decimal(5), day),
        (None, 3, 9, 1, 3.0, 2, Decimal("1.3"), day.replace(day=9)),
    ]


def test_equal_keys_form_one_group(one_transaction):
    rows = [(0.0, [1]), (-0.0, [1]), (math.nan, []), (-math.nan, []), (0.0, [2])]
    output = one_transaction(
        lambda s: s.group_by("x", "y").aggregate(n=Count()), ({"x": float, "y": list[int]}, rows)
    )
    assert repr(output) == "[(0.0, [1], 2), (0.0, [2], 1), (nan, [], 2)]"


@pytest.mark.parametrize("value", [2**62, Decimal(9 * 10**19)])
def test_an_overflowing_sum_is_an_error(one_transaction, value):
    with pytest.raises(OverflowError):
        one_transaction(lambda s: s.aggregate(total=Sum("v")), ({"v": type(value)}, [value] * 4))


INNER = [(1, "a", "b", "p"), (1, "a", "b", "q")]


@pytest.mark.parametrize(
    ("how", "more"),
    [
        ("inner", []),
        ("left", [(2, "c", "d", None)]),
        ("right", [(3, None, None, "r")]),
        ("outer", [(2, "c", "d", None), (3, None, None, "r")]),
    ],
)
def test_join(one_transaction, how, more):
    left = {"key": int, "v1": str, "v2": str}, [(1, "a", "b"), (2, "c", "d")]
    right = {"x": int, "w": str}, [(1, "p"), (1, "q"), (3, "r")]
    output = one_transaction(lambda a, b: a.join(b, "key", right_on="x", how=how), left, right)
    assert output == INNER + more


@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_a_key_with_a_null_in_it_matches_nothing(one_transaction, how):
    def operate(rows):
        others = rows.project("a", "b", w="v")
        return rows.join(others, ["a", "b"], how=how).map(
            lambda row: repr(tuple(row)), emits={"row": str}
        )

    rows = [(1, 1, 1), (None, 1, 2), (None, 1, 3), (1, None, 4)]
    pairs = [(1, 1, 1, 1)]
    pairs += [(a, b, v, None) for a, b, v in rows[1:] if how in ("left", "outer")]
    pairs += [(a, b, None, v) for a, b, v in rows[1:] if how in ("right", "outer")]
    output = one_transaction(operate, ({"a": int | None, "b": int | None, "v": int}, rows))
    assert output == sorted((repr(pair),) for pair in pairs)


def test_a_stream_can_meet_itself(one_transaction):
    def operate(stream):
        totals = stream.group_by("a").aggregate(total=Sum("b"))
        return stream.join(totals, "a").filter(lambda row: row.b < row.total).project("b")

    assert one_transaction(operate, PAIRS) == [(1,), (10,), (3,), (9,)]


def test_merge_matches_by_name_or_position(one_transaction):
    inputs = (
        ({"a": int, "b": str}, [(1, "x")]),
        ({"b": str, "a": int}, [("y", 2)]),
        ({"p": int, "q": str}, [(3, "z")]),
    )
    assert one_transaction(lambda a, b, c: a.merge(b, c), *inputs) == [(1, "x"), (2, "y"), (3, "z")]


def test_first_n(one_transaction):
    assert one_transaction(lambda s: s.first_n(2, "b", reverse=True), PAIRS) == [
        ("d", 10),
        ("d", 9),
    ]
    firsts = one_transaction(lambda s: s.group_by("a").first_n(1, "b"), PAIRS)
    assert firsts == [("a", 1), ("b", 2), ("c", 8), ("d", 9), ("e", 1)]


@pytest.mark.parametrize(
    ("move", "counts"),
    [("broadcast", [7, 7, 7]), ("batch_global", [0, 0, 7])],
)
def test_repartitioning(one_transaction, move, counts):
    output = one_transaction(
        lambda s: getattr(s, move)().partition_aggregate(n=Count()).parallelism(3), PAIRS
    )
    assert [n for (n,) in output] == counts


def test_batch_rows_caps_what_batch_code_is_given(one_transaction):
    size = rs.batch_bolt(emits={"n": int})(lambda batch: {"n": [len(batch)]})
    sizes = one_transaction(lambda s: s.flat_map(size, batch_rows=2), ({"v": int}, list(range(30))))
    assert max(sizes) == (2,)
    assert sum(n for (n,) in sizes) == 30


@pytest.mark.parametrize(
    "operate",
    [
        lambda s: s.each(rs.bolt(emits={"d": int}, expects={"wrod": str})(lambda row: 1)),
        lambda s: s.group_by("wrod"),
        lambda s: s.aggregate(total=Sum("wrod")),
        lambda s: s.project("wrod"),
        lambda s: s.partition_by("wrod"),
        lambda s: s.partition_aggregate(total=Max("wrod")),
        lambda s: s.persistent_aggregate("state", total=Sum("wrod")),
        lambda s: s.partition_persist(
            "state", trident.State(), print, key="wrod", exactly_once=False
        ),
        lambda s: s.state_query(trident.TableLookup("t", {"v": int}), "wrod"),
        lambda s: s.join(s, "wrod"),
        lambda s: s.first_n(1, "wrod"),
    ],
)
def test_an_unknown_field_is_refused_at_once(operate):
    with pytest.raises(rs.DefinitionError, match=r"'wrod'.*Did you mean 'word'"):
        operate(trident.Topology("t").stream(["x"], emits={"word": str}))


def test_explain_shows_fusing_combining_and_dropped_fields():
    app = trident.Topology("t", parallelism=2)
    rows = app.stream([("x", 1)], name="pairs", emits=PAIRS[0])
    counts = rows.group_by("a").persistent_aggregate("counts", n=Count())
    app.drpc("get", a=str).state_query(counts, "a")
    assert app.explain().splitlines()[:5] == [
        "stage 'pairs', 2 tasks",
        "  pairs: read TableSource -> a",
        "  (combine): combine n -> a, n.0",
        "  <- partition by a among its tasks",
        "  counts: persist n in the space",
    ]
    assert "stage 'get()', 1 task" in app.explain()
