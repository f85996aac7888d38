"""A topology for each feature. The `value`s of its result add up to those of its input."""

import datetime as dt
import math
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import raystorm as rs
from raystorm import trident

KEYS = 10_000
PAIR = {"key": int, "value": int}
_TASKS = 2
_SUM = trident.Sum("value")
_EPOCH = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)


class Feature(NamedTuple):
    #: Of input, enough for a second or two.
    files: int
    build: Callable[[rs.Source, rs.Space], Any]


# Spouts and bolts


class _Total(rs.BatchBolt):
    emits = {"value": int}
    total = 0

    def execute(self, batch: pa.RecordBatch) -> None:
        self.total += pc.sum(batch["value"]).as_py()

    def finish(self) -> None:
        self.emit(self.total)


def _pairs_of(source: rs.Source) -> Iterator[tuple[int, int]]:
    for partition in source.partitions():
        reader = source.open(partition, None)
        while (batch := reader.read(10_000)) is not None:
            yield from zip(*batch.to_pydict().values(), strict=True)
        reader.close()


class _WithIds(rs.Spout):
    emits = PAIR

    def __init__(self, source: rs.Source) -> None:
        self.source = source

    def open(self, context: rs.Context) -> None:
        self.rows = enumerate(_pairs_of(self.source))

    def next_tuple(self) -> None:
        for number, (key, value) in self.rows:
            self.emit(key, value, id=number)
            return
        self.end()


def _dicts(source: rs.Source) -> Callable[[], Iterator[dict[str, int]]]:
    def dicts() -> Iterator[dict[str, int]]:
        for key, value in _pairs_of(source):
            yield {"key": key, "value": value}

    return dicts


class _Emitting(rs.Bolt):
    emits = PAIR

    def execute(self, row: rs.Row) -> None:
        self.emit(row.key, row.value)


class _Acking(rs.Bolt):
    emits, auto_ack = PAIR, False

    def execute(self, row: rs.Row) -> None:
        self.emit(row.key, row.value, anchors=[row])
        self.ack(row)


class _Keeping(rs.StatefulBolt):
    emits = PAIR

    def execute(self, row: rs.Row) -> None:
        self.state[row.key] = self.state.get(row.key, 0) + row.value

    def finish(self) -> Iterator[tuple[int, int]]:
        yield from self.state.items()


@rs.bolt(emits=PAIR)
def _returning(row: rs.Row) -> tuple[int, int]:
    return row.key, row.value


@rs.bolt(emits=PAIR)
def _by_name(row: rs.Row) -> dict[str, int]:
    return {"key": row["key"], "value": row["value"]}


@rs.bolt(emits=PAIR)
async def _awaited(row: rs.Row) -> tuple[int, int]:
    return row.key, row.value


@rs.bolt(streams={"other": PAIR})
def _to_other(row: rs.Row) -> rs.Emit:
    return rs.Emit((row.key, row.value), stream="other")


@rs.bolt(emits=PAIR)
def _directed(row: rs.Row) -> rs.Emit:
    return rs.Emit((row.key, row.value), task=row.key % _TASKS)


@rs.bolt(emits={"value": int, "at": dt.datetime, "price": Decimal})
def _priced(row: rs.Row) -> tuple[int, dt.datetime, Decimal]:
    return row.value, _EPOCH, Decimal(row.key)


@rs.bolt(emits={"value": int})
def _value(row: rs.Row) -> int:
    return row.value


def _plain(files: int, steps: Callable[[rs.Stream], Any], spout: Any = lambda s: s) -> Feature:
    def build(source: rs.Source, space: rs.Space) -> rs.Stream:
        rows = rs.Topology("feature").spout(spout(source), emits=PAIR)
        return steps(rows).bolt(_Total(), parallelism=_TASKS)

    return Feature(files, build)


def _row_bolt(files: int, code: Any) -> Feature:
    return _plain(files, lambda rows: rows.bolt(code, parallelism=_TASKS))


_BOLTS = {
    "A generator of dicts": _plain(20, lambda rows: rows, _dicts),
    "A spout class, with an id for each row": _plain(10, lambda rows: rows, _WithIds),
    "A bolt that returns a tuple": _row_bolt(50, _returning),
    "A bolt that reads by name and returns a dict": _row_bolt(20, _by_name),
    "A bolt that calls `emit`": _row_bolt(20, _Emitting()),
    "A bolt that anchors and acks": _row_bolt(10, _Acking()),
    "An async bolt": _row_bolt(1, _awaited),
    "A `StatefulBolt`": _plain(20, lambda s: s.fields("key").bolt(_Keeping(), parallelism=_TASKS)),
    "A named stream": _plain(10, lambda s: s.bolt(_to_other, parallelism=_TASKS).stream("other")),
    "Times and Decimals, written and read": _plain(5, lambda s: s.bolt(_priced).bolt(_value)),
    "`fields`": _plain(200, lambda rows: rows.fields("key")),
    "`partial_key`": _plain(200, lambda rows: rows.partial_key("key")),
    "`direct`": _plain(5, lambda rows: rows.bolt(_directed, parallelism=_TASKS).direct()),
    "`custom`": _plain(20, lambda rows: rows.custom(lambda row, tasks: row.key % tasks)),
}


# Trident


class _Reducing(trident.Reducer):
    returns = int

    def init(self) -> int:
        return 0

    def reduce(self, value: int, row: Any) -> int:
        return value + row.value


class _Aggregating(trident.Aggregator):
    emits = {"value": int}

    def init(self, txid: int | None) -> int:
        return 0

    def aggregate(self, state: int, row: Any) -> int:
        return state + row.value

    def complete(self, state: int) -> int:
        return state


class _InMemory(trident.BackingMap):
    def prepare(self, context: rs.Context) -> None:
        self.values: dict[Any, Any] = {}

    def get_many(self, keys: Any) -> list[Any]:
        return list(map(self.values.get, keys))

    def put_many(self, keys: Any, values: Any) -> None:
        self.values.update(zip(keys, values, strict=True))


class _Own(trident.State):
    kind = "opaque"

    def open(self, context: rs.Context, shard: int) -> None:
        self.sums: Counter[int] = Counter()


def _update(state: _Own, rows: list[rs.Row]) -> None:
    for key, value in rows:
        state.sums[key] += value


def _remember(row: rs.Row, state: Any) -> int:
    state.value = row.value
    return row.value


def _beside(rows: trident.Stream, branch: object) -> trident.Stream:
    """For a feature whose own result has no sum to check."""
    return rows


def _joined(rows: trident.Stream) -> trident.Stream:
    return rows.join(rows.group_by("key").aggregate(rows=trident.Count()), "key")


def _queried(rows: trident.Stream) -> trident.Stream:
    state = rows.group_by("key").persistent_aggregate("rows", rows=trident.Count())
    return rows.state_query(state, "key")


def _by_day(rows: trident.Stream) -> trident.Stream:
    timed = rows.with_columns(time=rs.col("value") * 86_400).event_time("time", lag_s=math.inf)
    days = timed.group_by("key").window(trident.Calendar("day", "Europe/Berlin"))
    return _beside(rows, days.aggregate(value=_SUM))


@rs.batch_bolt(emits=PAIR)
def _same_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch


def _looked_up(lookup: trident.Lookup) -> Callable[[trident.Stream], trident.Stream]:
    return lambda rows: rows.state_query(lookup, "key")


def _exact(files: int, steps: Callable[[trident.Stream], trident.Stream]) -> Feature:
    def build(source: rs.Source, space: rs.Space) -> trident.Stream:
        ranks = space.table("ranks", {"key": int, "rank": int}, key="key")
        ranks.put({"key": np.arange(KEYS), "rank": np.arange(KEYS)})
        rows = trident.Topology("feature", parallelism=_TASKS).stream(source)
        return steps(rows).partition_aggregate(value=_SUM)

    return Feature(files, build)


def _kept(files: int, **keywords: Any) -> Feature:
    return _exact(
        files, lambda s: _beside(s, s.group_by("key").persistent_aggregate("kept", **keywords))
    )


_TRIDENT = {
    "`each`": _exact(50, lambda rows: rows.each(lambda row: row.key, emits={"copy": int})),
    "`filter`": _exact(50, lambda rows: rows.filter(lambda row: row.value > 0)),
    "`join`": _exact(100, _joined),
    "`first_n`": _exact(100, lambda s: _beside(s, s.group_by("key").first_n(3, "value"))),
    "A `Reducer`": _exact(50, lambda rows: rows.group_by("key").aggregate(value=_Reducing())),
    "An `Aggregator`": _exact(50, lambda rows: rows.group_by("key").aggregate(_Aggregating())),
    "`Min`, `Max` and `Mean`": _kept(
        400, least=trident.Min("value"), most=trident.Max("value"), mean=trident.Mean("value")
    ),
    "`DistinctCount`": _kept(200, values=trident.DistinctCount("value")),
    "`First` and `Last`": _kept(200, first=trident.First("value"), last=trident.Last("value")),
    "`LastN`": _kept(100, recent=trident.LastN("value", 10)),
    "`Collect`": _kept(50, values=trident.Collect("value")),
    "`MinBy` and `MaxBy`": _kept(
        100, low=trident.MinBy("key", "value"), high=trident.MaxBy("key", "value")
    ),
    "`TopK`": _kept(100, top=trident.TopK("value", 10)),
    "`Variance`": _kept(200, variance=trident.Variance("value")),
    "`ApproxDistinctCount`": _kept(100, values=trident.ApproxDistinctCount("value")),
    "`ApproxQuantile`": _kept(100, p99=trident.ApproxQuantile("value", 0.99)),
    "`where`": _kept(400, large=trident.Sum("value", where=rs.col("value") > 50)),
    "`distinct`": _exact(100, lambda s: _beside(s, s.distinct("key", "value", within_s=3600))),
    "A calendar window": _exact(100, _by_day),
    "`min_batch_rows`": _exact(200, lambda rows: rows.map(_same_batch, min_batch_rows=1000)),
    "A backing map": _kept(400, backing=_InMemory(), total=_SUM),
    "A state of your own": _exact(
        30, lambda s: _beside(s, s.partition_persist("own", _Own(), _update, key="key"))
    ),
    "`state_query`": _exact(100, _queried),
    "`TableLookup`": _exact(50, _looked_up(trident.TableLookup("ranks", {"rank": int}))),
    "`SqlLookup`": _exact(
        5, _looked_up(trident.SqlLookup("SELECT rank FROM ranks WHERE key = ?", {"rank": int}))
    ),
    "A keyed function": _exact(
        10, lambda s: s.group_by("key").process(_remember, emits={"value": int}, keeps=int)
    ),
    "A window of 100 rows": _exact(
        50, lambda s: _beside(s, s.group_by("key").window(trident.Counted(100)).aggregate(n=_SUM))
    ),
}

FAMILIES = {"bolts": _BOLTS, "trident": _TRIDENT}
