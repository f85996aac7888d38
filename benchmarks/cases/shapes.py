"""Sums by key, on rows and graphs of many shapes, beside Spark, Bytewax and Flink.

All read the same Parquet. Where a shape has Python code, the peers run Python too, and where it
has a repartition, their rows cross one whole.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray

import raystorm as rs
from benchmarks.cases.wordcount import timed
from benchmarks.frame import (
    Bench,
    Contender,
    Function,
    Peer,
    Rates,
    Report,
    Result,
    case,
    copies,
    private_mb,
    process_tree,
)
from benchmarks.frame.environments import jars_of
from benchmarks.totals import check_totals
from raystorm import trident
from raystorm.cluster.embedded import ensure_ray

_TASKS = 2
_WIDE_FIELDS = 40
_STAGES = 10
_KEYED_STAGES = 4
_BARE_BATCHES_IN_FLIGHT = 16
_ROWS_PER_MERGE = 1 << 19
_WARM_UP_SHARE = 8
_EXACT, _ACKED = "exactly once", "spouts and bolts, acks on"
_PAIR = {"key": int, "value": int}
_SUM = trident.Sum("value")
_Columns = dict[str, Any]


def _pairs(random: np.random.Generator, rows: int) -> _Columns:
    return {"key": random.zipf(1.2, rows) % 10_000, "value": random.integers(0, 100, rows)}


def _with_country(random: np.random.Generator, rows: int) -> _Columns:
    countries = pa.array(["DE", "FR", "JP", "UA", "US"]).take(random.integers(0, 5, rows))
    return _pairs(random, rows) | {"country": countries}


def _wide(random: np.random.Generator, rows: int) -> _Columns:
    extra = {f"field{n}": random.integers(0, 100, rows) for n in range(_WIDE_FIELDS - 2)}
    return _pairs(random, rows) | extra


def _with_megabyte(random: np.random.Generator, rows: int) -> _Columns:
    return _pairs(random, rows) | {"blob": [random.bytes(1 << 20) for _ in range(rows)]}


class _Plus(trident.Combiner):
    returns = int

    def init(self, row: Any) -> int:
        return row.value

    def combine(self, left: int, right: int) -> int:
        return left + right


@rs.batch_bolt(emits=_PAIR)
def _read_every_field(batch: pa.RecordBatch) -> _Columns:
    assert all(len(column) == len(batch) for column in batch.columns)
    return {"key": batch["key"], "value": batch["value"]}


@rs.bolt(emits=_PAIR)
def _look_at_blob(row: rs.Row) -> tuple[int, int]:
    return row.key, row.value * (len(row.blob) >> 20)


@rs.bolt(emits={"key": int, "number": object})
def _box(row: rs.Row) -> tuple[int, Fraction]:
    return row.key, Fraction(row.value)


@rs.bolt(emits=_PAIR)
def _unbox(row: rs.Row) -> tuple[int, int]:
    return row.key, row.number.numerator


def _mirror_row(row: rs.Row) -> tuple[int, int]:
    return row.key, -row.value


@rs.batch_bolt(emits=_PAIR)
def _mirror_batch(batch: pa.RecordBatch) -> _Columns:
    return {"key": batch["key"], "value": pc.negate(batch["value"])}


def _stages(function: Any) -> Callable[[trident.Stream], trident.Stream]:
    def chain(stream: trident.Stream) -> trident.Stream:
        for number in range(_STAGES):
            stream = stream.shuffle().map(function, name=f"stage{number}")
        return stream

    return chain


@rs.batch_bolt(emits=_PAIR)
def _rotate_key(batch: pa.RecordBatch) -> _Columns:
    """Moves the first of the key's four digits to the end, so that four stages restore it."""
    first = pc.divide(batch["key"], 1000)
    key = pc.subtract(pc.multiply(batch["key"], 10), pc.multiply(first, 9999))
    return {"key": key, "value": batch["value"]}


def _keyed_stages(stream: trident.Stream) -> trident.Stream:
    for number in range(_KEYED_STAGES):
        stream = stream.partition_by("key").map(_rotate_key, name=f"stage{number}")
    return stream


def _summed(rows: pa.Table) -> pa.Table:
    sums = rows.group_by("key", use_threads=False).aggregate([("value", "sum")])
    return sums.rename_columns({"value_sum": "value"})


@rs.batch_bolt(emits=_PAIR)
def _sum_batch(batch: pa.RecordBatch) -> pa.Table:
    return _summed(pa.table(batch))


class _Totals(rs.BatchBolt):
    emits = _PAIR

    def prepare(self, context: rs.Context) -> None:
        self.parts: list[pa.Table] = []
        self.new_rows = 0

    def execute(self, batch: pa.RecordBatch) -> None:
        self.parts.append(pa.table(batch))
        self.new_rows += len(batch)
        if self.new_rows >= _ROWS_PER_MERGE:
            self.parts, self.new_rows = [self.merged()], 0

    def finish(self) -> None:
        if self.parts:
            self.emit_batch(self.merged())

    def merged(self) -> pa.Table:
        return _summed(pa.concat_tables(self.parts, promote_options="default"))


def _summing_spout(topology: rs.Topology, source: rs.Source) -> rs.Stream:
    return topology.spout(source.map(_sum_batch), parallelism=_TASKS)


def _bolt_stages(topology: rs.Topology, source: rs.Source) -> rs.Stream:
    stream = topology.spout(source, parallelism=_TASKS)
    for number in range(_STAGES):
        stream = stream.shuffle().bolt(_mirror_batch, name=f"stage{number}", parallelism=_TASKS)
    return stream


@dataclass(frozen=True)
class Shape:
    what: str
    #: In each of the input's files.
    rows: int
    files: int
    columns: Callable[[np.random.Generator, int], _Columns] = _pairs
    steps: Callable[[trident.Stream], trident.Stream] = lambda stream: stream
    keys: tuple[str, ...] = ("key",)
    aggregator: Any = _SUM
    #: The same steps as spouts and bolts, for the shapes that are also measured so.
    plain: Callable[[rs.Topology, rs.Source], rs.Stream] | None = None
    #: Whether it needs no code but SQL, and so suits Flink.
    built_in: bool = False
    #: The ratio to the fastest peer. Moving rows between processes costs more on Ray.
    target: float = 2


_SHAPES = {
    "integer": Shape("Integer keys", 500_000, 600, plain=_summing_spout, built_in=True),
    "two-keys": Shape(
        "Keys of two fields", 500_000, 160, _with_country, keys=("country", "key"), built_in=True
    ),
    "combiner": Shape("A user's aggregator", 500_000, 32, aggregator=_Plus()),
    "wide": Shape(
        "Rows of 40 fields, repartitioned",
        *(50_000, 120, _wide),
        lambda rows: rows.partition_by("key").flat_map(_read_every_field),
        target=1.5,
    ),
    "megabyte": Shape(
        "1 MB values, repartitioned",
        *(16, 120, _with_megabyte),
        lambda rows: rows.partition_by("key").flat_map(_look_at_blob),
        target=1,
    ),
    "objects": Shape(
        "`object` fields, repartitioned",
        *(100_000, 16, _pairs),
        lambda rows: rows.flat_map(_box).partition_by("key").flat_map(_unbox),
        target=1.5,
    ),
    "row-stages": Shape(
        "Ten stages of row code", 100_000, 32, steps=_stages(_mirror_row), target=1
    ),
    "keyed-stages": Shape("Four keyed repartitions", 500_000, 48, steps=_keyed_stages),
    "batch-stages": Shape("Ten stages of batch code", 100_000, 256, steps=_stages(_mirror_batch)),
}


def _source(folder: Path) -> rs.Source:
    fields = [field.with_nullable(False) for field in pq.read_schema(folder / "0.parquet")]
    return rs.ParquetFiles(folder, emits=pa.schema(fields))


def _by_label(sums: Iterable[Sequence[Any]]) -> dict[str, int]:
    return {" ".join(map(str, keys)): total for *keys, total in sums}


def _timed(running: rs.Running, fetch: Callable[[], Iterable[Sequence[Any]]]) -> Report:
    report = timed(running, lambda: list(fetch()))
    return replace(report, answer=_by_label(report.answer))


def _sums_of(folder: Path, name: str) -> rs.Running:
    shape, app = _SHAPES[name], trident.Topology("sums", parallelism=_TASKS)
    rows = shape.steps(app.stream(_source(folder)))
    rows.group_by(*shape.keys).persistent_aggregate("sums", total=shape.aggregator)
    return rs.run(app, space="space", active=False)


def with_transactions(folder: Path, name: str) -> Report:
    with _sums_of(folder, name) as running:
        return _timed(running, lambda: running.state("sums").rows())


def with_acks(folder: Path, steps: Callable[[rs.Topology, rs.Source], rs.Stream]) -> Report:
    topology = rs.Topology("sums")
    totals = steps(topology, _source(folder)).fields("key").bolt(_Totals(), parallelism=_TASKS)
    with rs.run(topology, collect=totals, active=False) as running:
        return _timed(running, running.rows)


def _peers(bench: Bench, name: str, folder: Path, warm_up: Path) -> dict[str, Contender]:
    """Spark comes first, since it is never slow enough to need stopping."""
    shape = _SHAPES[name]
    settings = {"shape": name, "keys": shape.keys, "folder": folder, "warm_up": warm_up}
    peers: dict[str, Contender] = {
        "Spark": Peer("spark", "shapes_spark.py", **settings),
        "Bytewax, pre-aggregated": Peer("bytewax-arrow", "shapes_bytewax.py", **settings),
    }
    if shape.built_in and not bench.quick:
        jars = jars_of("flink-parquet")
        peers["Flink SQL"] = Peer("flink", "shapes_flink.py", jars=jars, **settings)
    return peers


def _input(name: str, files: int) -> tuple[Path, dict[str, int]]:
    """A folder of so many files of the shape, and their sums."""
    shape = _SHAPES[name]
    table = pa.table(shape.columns(np.random.default_rng(0), shape.rows))
    folder = copies(
        f"shapes/{name}-{shape.rows}", ".parquet", files, partial(pq.write_table, table)
    )
    sums: Counter[str] = Counter()
    for *keys, value in zip(
        *table.select([*shape.keys, "value"]).to_pydict().values(), strict=True
    ):
        sums[" ".join(map(str, keys))] += value * files
    return folder, sums


def _race(bench: Bench, name: str) -> Iterator[Result]:
    shape = _SHAPES[name]
    files = bench.size(quick=shape.files // 2, full=shape.files)
    folder, sums = _input(name, files)
    warm_up, _ = _input(name, max(_TASKS, files // _WARM_UP_SHARE))
    forms = {_EXACT: Function(with_transactions, folder, name)}
    if shape.plain:
        forms[_ACKED] = Function(with_acks, folder, shape.plain)
    peers = _peers(bench, name, folder, warm_up)
    runs = bench.race(
        {**forms, **peers}, check=lambda _, got: check_totals(got, sums), rivals=peers
    )
    rates = Rates(runs, shape.rows * files, "rows/s")
    for form in forms:
        yield from rates.beside(peers, f"{shape.what}, {form}", ours=form, at_least=shape.target)


@case
def shapes_integer(bench: Bench) -> Iterator[Result]:
    """Sums by an integer key, exactly once and as spouts and bolts."""
    return _race(bench, "integer")


@case
def shapes_two_keys(bench: Bench) -> Iterator[Result]:
    """Sums by a key of two fields."""
    return _race(bench, "two-keys")


@case
def shapes_combiner(bench: Bench) -> Iterator[Result]:
    """Sums by a user's aggregator."""
    return _race(bench, "combiner")


@case
def shapes_wide(bench: Bench) -> Iterator[Result]:
    """Rows of 40 fields, sent between tasks."""
    return _race(bench, "wide")


@case
def shapes_megabyte(bench: Bench) -> Iterator[Result]:
    """1 MB values, sent between tasks."""
    return _race(bench, "megabyte")


@case
def shapes_objects(bench: Bench) -> Iterator[Result]:
    """`object` fields, sent between tasks."""
    return _race(bench, "objects")


@case
def shapes_row_stages(bench: Bench) -> Iterator[Result]:
    """Ten shuffled stages of row code."""
    return _race(bench, "row-stages")


@case
def shapes_batch_stages(bench: Bench) -> Iterator[Result]:
    """Ten shuffled stages of batch code."""
    return _race(bench, "batch-stages")


@case
def shapes_keyed_stages(bench: Bench) -> Iterator[Result]:
    """Four stages of batch code, each after a repartition by another key."""
    return _race(bench, "keyed-stages")


class _BareStage:
    def read(self, path: Path) -> pa.Table:
        return pq.ParquetFile(path).read(use_threads=False)

    def mirror(self, rows: pa.Table) -> pa.Table:
        return pa.table({"key": rows["key"], "value": pc.negate(rows["value"])})

    def summed(self, rows: pa.Table) -> pa.Table:
        return _summed(rows)


def on_bare_actors(folder: Path) -> Report:
    """An actor for each task and a call for each file, with no acks and no checks."""
    ensure_ray()
    actor = ray.remote(num_cpus=0, enable_task_events=False)(_BareStage)
    chains = [[actor.remote() for _ in range(_STAGES + 2)] for _ in range(_TASKS)]
    paths = sorted(folder.iterdir())

    def through(chain: list[Any], path: Path) -> Any:
        rows = chain[0].read.remote(path)
        for stage in chain[1:-1]:
            rows = stage.mirror.remote(rows)
        return chain[-1].summed.remote(rows)

    ray.get([through(chain, paths[0]) for chain in chains])
    started, sums = time.perf_counter(), list[Any]()
    for number, path in enumerate(paths):
        if number >= _BARE_BATCHES_IN_FLIGHT:
            ray.wait([sums[number - _BARE_BATCHES_IN_FLIGHT]])
        sums.append(through(chains[number % _TASKS], path))
    totals = _summed(pa.concat_tables(ray.get(sums))).to_pydict().values()
    steady_s = time.perf_counter() - started
    return Report(_by_label(zip(*totals, strict=True)), steady_s)


@case
def shapes_bolt_stages(bench: Bench) -> Iterator[Result]:
    """Ten shuffled stages of batch bolts, an actor for each task, beside bare Ray actors."""
    files, bare = bench.size(quick=128, full=256), "Bare Ray actors"
    folder, sums = _input("batch-stages", files)
    contenders = {
        "raystorm": Function(with_acks, folder, _bolt_stages),
        bare: Function(on_bare_actors, folder),
    }
    runs = bench.race(contenders, check=lambda _, got: check_totals(got, sums))
    rates = Rates(runs, _SHAPES["batch-stages"].rows * files, "rows/s")
    return rates.beside([bare], f"Ten stages of batch code, {_ACKED}", at_least=0.75)


def start_up(folder: Path, name: str) -> Report:
    started = time.perf_counter()
    with _sums_of(folder, name) as running:
        figures = {"s": time.perf_counter() - started}
        report = _timed(running, lambda: running.state("sums").rows())
        return replace(report, figures=figures | {"mb": private_mb(process_tree())})


@case
def shapes_start(bench: Bench) -> Iterator[Result]:
    """What ten shuffled stages add to the start-up and the memory of a sum."""
    (folder, sums), bare = _input("batch-stages", 64), "The same job without them"
    contenders = {
        "raystorm": Function(start_up, folder, "batch-stages"),
        bare: Function(start_up, folder, "integer"),
    }
    runs = bench.race(contenders, check=lambda _, got: check_totals(got, sums))
    ours, theirs = (run.figures for run in runs.values())
    yield Result("Ten stages: start-up", "s", ours["s"], bare, theirs["s"], at_most=1.15)
    yield Result("Ten stages: memory", "MB", ours["mb"], bare, theirs["mb"], at_most=1.15)
