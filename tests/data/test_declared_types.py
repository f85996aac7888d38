"""Record classes, enums, literals, UUIDs and vectors, as fields and as return annotations."""

import enum
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

ID = uuid.UUID("c0ffee00-0000-4000-8000-00000000000a")


class Status(enum.Enum):
    PAID = "paid"
    OPEN = "open"


class Other(enum.Enum):
    PAID = "paid"


class Place(NamedTuple):
    city: str
    floor: int = 1


class Note(TypedDict):
    text: str
    author: NotRequired[str]


class Order(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(alias="orderId")
    status: Status
    size: Literal[1, 2] = 2
    place: Place | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


@dataclass
class Tree:
    children: "list[Tree]"


ORDER = Order(orderId=ID, status=Status.PAID, place=Place("Oslo", 3))


def through(kind, value):
    schema = rs.Schema.of({"n": int, "v": kind})
    return next(schema.rows(schema.rows_to_batch([(0, value)]))).v


def output(stream):
    with Simulation(stream.topology, collect=[stream]) as simulation:
        simulation.drain()
        return simulation.output(stream)


@pytest.mark.parametrize(
    ("kind", "given", "arrives"),
    [
        (Order, ORDER, ORDER),
        (Note, {"text": "a"}, {"text": "a", "author": None}),
        (Status, "open", Status.OPEN),
        (dict[Status, uuid.UUID], {Status.PAID: ID.hex.upper()}, {Status.PAID: ID}),
        (Literal["a", None], None, None),
        (list[float], np.array([0.5, 2], "float32"), [0.5, 2.0]),
        (list[list[int]], np.eye(2, dtype=int), [[1, 0], [0, 1]]),
        (pa.list_(pa.float32(), 1), np.array([0.1], "float32"), [float(np.float32(0.1))]),
    ],
)
def test_a_value_arrives_as_its_declared_type(kind, given, arrives):
    assert through(kind, given) == arrives


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (Status, "void", r"its values are \['paid', 'open'\]"),
        (Status, Other.PAID, "declared Status but got Other"),
        (Literal[1, 2], True, "got bool"),
        (uuid.UUID, "c0ffee", "declared UUID"),
        (Place, ("Oslo", 1), "declared Place"),
        (list[int], np.array([0.5]), "got float"),
        (list[int], np.array([5], "datetime64[ns]"), "got datetime64"),
        (pa.list_(pa.float32()), np.array([0.1]), "Round it with numpy.float32"),
    ],
)
def test_a_value_that_would_change_is_refused(kind, given, message):
    with pytest.raises(rs.EmitError, match=message):
        through(kind, given)


def test_columns_are_checked_too():
    schema = rs.Schema.of({"status": list[Status], "e": list[float]})
    batch = schema.conform({"status": pa.array([["paid"]]), "e": np.ones((1, 2), "float32")})
    assert schema.tuples(batch) == [([Status.PAID], [1.0, 1.0])]
    with pytest.raises(rs.EmitError, match="'void'"):
        schema.conform({"status": pa.array([["void"]]), "e": [[]]})


def test_a_class_that_contains_itself_is_refused():
    with pytest.raises(rs.DefinitionError, match="'children': Tree contains itself"):
        rs.Schema.of(Tree)


@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
def test_files_are_read_by_a_model(tmp_path, form):
    def read(status):
        record, path = {"orderId": str(ID).upper(), "status": status}, tmp_path / status
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist([record | {"orderId": ID.bytes}]), path)
        else:
            rows = "\n".join(map(",".join, [record, record.values()]))
            path.write_text(json.dumps(record) if form == "json" else rows)
        files = {"json": rs.JsonLinesFiles, "csv": rs.CsvFiles, "parquet": rs.ParquetFiles}[form]
        return output(trident.Topology("t").stream(files(path, emits=Order)))

    assert read("paid") == [(ID, Status.PAID, 2, None, [])]
    with pytest.raises(rs.RaystormError, match="'status' is declared Status but got str 'void'"):
        read("void")


def test_expressions_and_merges_see_the_values():
    app = trident.Topology("t")
    orders = app.stream([ORDER, ORDER.model_copy(update={"status": Status.OPEN})])
    is_paid = (rs.col("status") == Status.PAID) & rs.col("orderId").is_in([ID])
    texts = app.stream([{"status": "void"}], name="texts")
    merged = orders.filter(is_paid).select("status").merge(texts)
    assert sorted(output(merged)) == [("paid",), ("void",)]


def test_emits_come_from_return_annotations():
    def places(row: "Unimported") -> "Iterator[Place]":  # noqa: F821
        yield Place(row.line)

    def letters(row) -> list[str]:
        return list(row.city)

    def noted(row, state) -> Note | None:
        return {"text": "".join(row.letters)}

    lines = trident.Topology("t").stream([{"line": "Rio"}])
    notes = lines.flat_map(places).each(letters).group_by("city").process(noted)
    assert output(notes) == [("Rio", None)]

    def orders() -> Iterator[Order]:
        yield ORDER

    assert output(rs.Topology("p").spout(orders)) == [(ID, Status.PAID, 2, ("Oslo", 3), [])]


def test_a_row_is_copied_with_a_field_changed():
    places = trident.Topology("t").stream([Place("Rio")])
    assert output(places.map(lambda row: row._replace(floor=7))) == [("Rio", 7)]
    with pytest.raises(ValueError, match="Did you mean 'floor'"):
        output(places.map(lambda row: row._replace(flor=7)))
