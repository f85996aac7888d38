"""A value arrives as it was emitted, or the emit raises, naming component and field."""

import datetime as dt
import enum
import pickle
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import raystorm as rs
from raystorm.data import batches
from raystorm.engine.user_code.collector import Outlets
from raystorm.testing import Simulation


@dataclass
class Point:
    x: float
    tags: list[str]
    note: str | None = None


class Colour(enum.IntEnum):
    RED = 1


INTEGERS = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(allow_nan=False)
ZONES = st.integers(-720, 720).map(lambda minutes: dt.timezone(dt.timedelta(minutes=minutes)))
TEXT = st.text(max_size=12)
GOOD = [
    (str, TEXT),
    (bytes, st.binary()),
    (bool, st.booleans()),
    (int, INTEGERS),
    (float, FLOATS),
    (Decimal, st.decimals(-(10**9), 10**9, places=12)),
    (dt.datetime, st.datetimes(dt.datetime(2, 1, 1), dt.datetime(9998, 1, 1), timezones=ZONES)),
    (rs.NaiveDatetime, st.datetimes()),
    (dt.date, st.dates()),
    (dt.time, st.times()),
    (dt.timedelta, st.timedeltas(dt.timedelta(-(10**7)), dt.timedelta(10**7))),
    (int | None, st.none() | INTEGERS),
    (list[int | None], st.lists(st.none() | INTEGERS)),
    (list[list[str]], st.lists(st.lists(TEXT, max_size=3), max_size=3)),
    (dict[str, list[float]], st.dictionaries(TEXT, st.lists(FLOATS, max_size=3), max_size=3)),
    (Point | None, st.none() | st.builds(Point, FLOATS, st.lists(TEXT), st.none() | TEXT)),
    ({"a": int, "b": object}, st.fixed_dictionaries({"a": INTEGERS, "b": st.sets(TEXT)})),
    (list[object], st.lists(st.tuples(st.integers()) | st.none())),
    (object, st.tuples(st.integers(), st.frozensets(TEXT)) | st.fractions() | st.none()),
    (pa.uint8(), st.integers(0, 255)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
]
ANYTHING = st.recursive(
    st.one_of(
        *(values for _, values in GOOD),
        st.integers(),
        st.decimals(allow_nan=False),
        st.timedeltas(),
        st.datetimes(timezones=ZONES),
        st.times(timezones=ZONES),
        st.sampled_from([Colour.RED, "\ud800", 2**53 + 1, np.timedelta64(1, "s"), pd.NaT]),
    ),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(TEXT, inner),
    max_leaves=3,
)
every_type = pytest.mark.parametrize(("declared", "values"), GOOD, ids=[str(d) for d, _ in GOOD])


def after_the_wire(schema, batch):
    arrived = batches.decode(batches.encode(batch), schema.arrow)
    return [row.value for row in schema.rows(arrived)]


def three_forms(schema, values):
    """Yielded rows, emitted rows and a batch."""
    rows, outlets = [(0, value) for value in values], Outlets("c", {"default": schema})
    yield lambda: schema.rows_to_batch(rows)
    yield lambda: schema.packed_to_batch([outlets.packed_values(row) for row in rows])
    yield lambda: schema.conform({"n": [0] * len(values), "value": values})


@every_type
@settings(max_examples=15)
@given(data=st.data())
def test_every_type_round_trips_in_every_form(declared, values, data):
    schema = rs.Schema.of({"n": int, "value": declared})
    column = data.draw(st.lists(values, max_size=4))
    for form in three_forms(schema, column):
        arrived = after_the_wire(schema, schema.conform(form()[1:]))
        assert arrived == column[1:]
        assert list(map(type, arrived)) == list(map(type, column[1:]))


SCHEMAS = [rs.Schema.of({"n": int, "value": declared}) for declared, _ in GOOD]


@settings(max_examples=150)
@given(ANYTHING)
@example(dt.datetime.min.replace(tzinfo=dt.timezone(dt.timedelta(hours=5))))
@example(dt.timedelta.max)
@example(Decimal("Infinity"))
@example(2**1023 + 1)
def test_any_value_arrives_equal_or_is_refused_by_all_forms(value):
    for schema in SCHEMAS:
        outcomes = []
        for form in three_forms(schema, [value]):
            try:
                outcomes.append(after_the_wire(schema, form()))
            except rs.EmitError as error:
                outcomes.append("field 'value'" in str(error))
        assert outcomes in ([True] * 3, [[value]] * 3), schema


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (int, 1.5),
        (int, True),
        (int, 2**63),
        (int, Colour.RED),
        (int, None),
        (float, 2**53 + 1),
        (str, b"a"),
        (str, "\ud800"),
        (dt.date, dt.datetime(2020, 1, 1, 12)),
        (dt.datetime, dt.datetime(2020, 1, 1)),
        (list[int], (1, 2)),
        (list[int], [None]),
        (Decimal, Decimal("1e-19")),
        (object, (n for n in ())),
    ],
)
@pytest.mark.parametrize("form", ["return", "emit", "batch", "generator"])
def test_a_refusal_names_component_and_field(declared, value, form):
    emits = {"n": int, "price": declared}

    class Emitting(rs.Bolt):
        def execute(self, row):
            self.emit(0, value)

    topology = rs.Topology("t")
    if form == "generator":
        topology.spout(lambda: iter([(0, value)]), name="culprit", emits=emits)
    else:
        code = {
            "return": lambda row: (0, value),
            "emit": Emitting(),
            "batch": rs.batch_bolt()(lambda batch: {"n": [0], "price": [value]}),
        }
        topology.spout([{"n": 0}]).bolt(code[form], name="culprit", emits=emits)
    with pytest.raises(rs.RaystormError, match=r"'culprit' cannot emit.*field 'price'"):
        Simulation(topology).drain()


@pytest.mark.parametrize(
    ("declared", "column"),
    [
        (int, pa.array([1.0])),
        (int, pa.array([2**63], pa.uint64())),
        (int, np.array([True])),
        (int, pd.Series([1, 2.5], dtype=object)),
        (float, pa.array([2**53 + 1])),
        (str, pa.array([b"a"])),
        (str, pa.array([None], pa.string())),
        (str, "abc"),
        (list[int], pa.array([[1, None]])),
        (dict[str, int], pa.array([[("a", None)]], pa.map_(pa.string(), pa.int64()))),
        ({"a": int}, pa.array([{"a": None}], pa.struct({"a": pa.int64()}))),
        (dt.datetime, pa.array([1], pa.timestamp("us"))),
        (dt.datetime, pa.array([1], pa.timestamp("ns", "UTC"))),
        (bytes, rs.Schema.of({"value": object}).conform({"value": [1]})["value"]),
    ],
)
def test_a_column_that_would_change_is_refused(declared, column):
    with pytest.raises(rs.EmitError, match="field 'value'"):
        rs.Schema.of({"value": declared}).conform({"value": column})


@pytest.mark.parametrize(
    ("declared", "data", "expected"),
    [
        (float, pa.array([1, 2], pa.int8()), [1.0, 2.0]),
        (Decimal, np.array([3]), [Decimal(3)]),
        (str, pa.array(["a", "a"]).dictionary_encode(), ["a", "a"]),
        (str, pl.DataFrame({"value": ["a"]}), ["a"]),
        (str, pl.Series(["a"]), ["a"]),
        (str | None, pd.DataFrame({"value": ["a", None]}, index=[7, 3]), ["a", None]),
        (object, pd.DataFrame({"value": [(1, 2), "a", None]}), [(1, 2), "a", None]),
        (list[float], np.eye(2), [[1.0, 0.0], [0.0, 1.0]]),
        (int, pa.chunked_array([[1], [2]]), [1, 2]),
        (int, pa.chunked_array([], pa.int64()), []),
    ],
)
def test_columns_and_frames_are_batches(declared, data, expected):
    schema = rs.Schema.of({"value": declared})
    assert after_the_wire(schema, schema.conform(data)) == expected


def test_changing_a_row_after_its_emit_changes_nothing():
    @rs.bolt(emits={"items": list[int], "anything": object})
    def grow(row):
        items = []
        for n in range(2):
            items.append(n)
            yield items, items

    topology = rs.Topology("t")
    topology.spout([{"n": 0}]).bolt(grow)
    simulation = Simulation(topology)
    simulation.drain()
    assert simulation.output("grow") == [([0], [0]), ([0, 1], [0, 1])]


@pytest.mark.parametrize("make", [np.array, pd.Series, pl.Series, list])
def test_changing_a_column_after_its_emit_changes_nothing(make):
    column = make([1, 2])
    batch = rs.Schema.of({"n": int}).conform({"n": column})
    column[0] = 9
    assert batch["n"].to_pylist() == [1, 2]


def test_a_row_may_be_a_tuple_a_dict_a_dataclass_or_another_row():
    schema = rs.Schema.of(Point)
    reordered = rs.Schema.of({"note": str | None, "tags": list[str], "x": float})
    (other,) = reordered.rows(reordered.rows_to_batch([(None, ["a"], 1.0)]))
    forms = [(1, ["a"], None), {"x": 1.0, "tags": ["a"]}, Point(1.0, ["a"]), other]
    assert list(schema.rows(schema.rows_to_batch(forms))) == [(1.0, ["a"], None)] * 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(1,)], "a row has 2 field"),
        ([{"a": 1}], "field 'bee' is missing"),
        ([{"a": 1, "be": 2}], "Did you mean 'bee'"),
        ({"a": [1], "bee": []}, "columns differ in length"),
        (pa.table([[1], [2], [3]], names=["a", "bee", "a"]), "two columns have one name"),
    ],
)
def test_a_wrong_shape_is_refused(data, message):
    with pytest.raises(rs.EmitError, match=message):
        rs.Schema.of({"a": int, "bee": int}).to_batch(data)


def test_a_row_is_read_by_name_or_place_and_pickles():
    schema = rs.Schema.of({"count": int, "two words": str})
    (row,) = schema.rows(schema.rows_to_batch([(3, "x")]))
    row = pickle.loads(pickle.dumps(row))
    assert (row.count, row["two words"], row[0], tuple(row)) == (3, "x", 3, (3, "x"))
    with pytest.raises(KeyError, match="Did you mean 'count'"):
        row["cuont"]


@dataclass
class Pair:
    value: object
    n: int


@pytest.mark.parametrize("declared", [int, list[int]])
@pytest.mark.parametrize(
    "shape",
    [
        lambda n, value: (n, value),
        lambda n, value: {"value": value, "n": n},
        lambda n, value: Pair(value, n),
        lambda n, value: namedtuple("Swapped", "value n")(value, n),
    ],
    ids=["tuple", "dict", "dataclass", "namedtuple"],
)
def test_a_bad_value_among_rows_of_any_shape_fails_only_its_own(declared, shape):
    def value_of(n):
        value = 1.5 if n == 150 else n
        return value if declared is int else [value]

    topology = rs.Topology("t")
    rows = topology.spout(range(200), emits={"n": int}).bolt(
        lambda row: shape(row.n, value_of(row.n)),
        name="shaper",
        emits={"n": int, "value": declared},
        on_error="dead_letter",
    )
    with Simulation(topology) as simulation:
        simulation.drain()
        assert sorted(simulation.output(rows)) == [(n, value_of(n)) for n in range(200) if n != 150]
        assert simulation.counters()["shaper"]["dead_letters"] == 1


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Kyiv"])
def test_times_are_read_as_arrow_reads_them(unit, zone):
    column = pa.array([0, None, -(10**9), 1_711_846_800, 7], pa.timestamp(unit, zone))[1:]
    schema = rs.Schema.of(pa.schema({"at": column.type}))
    read = [row.at for row in schema.rows(pa.record_batch({"at": column}))]
    assert list(map(repr, read)) == list(map(repr, column.to_pylist()))
