"""Orders: keep the paid ones, and sum quantity times price by the customer's region.

The job is written as the manual teaches it, with expressions and no settings. It declares every
field, used or not. CSV cannot nest, so there the customer's fields are columns of their own.
"""

import datetime as dt
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import raystorm as rs
from benchmarks.cases.brokers import Kafka
from benchmarks.frame import Bench, Contender, Function, Peer, Rates, Report, Result, case, copies
from benchmarks.frame.environments import jars_of
from benchmarks.totals import check_totals
from raystorm import trident
from raystorm.connectors.kafka import KafkaSource

_ORDERS_IN_A_FILE = 200_000
_CUSTOMER = {"id": int, "name": str, "region": str}
_COMMON = {"id": int, "at": dt.datetime, "status": str, "sku": str, "qty": int, "cents": int}
_NESTED = _COMMON | {"customer": _CUSTOMER}
_FLAT = _COMMON | {f"customer_{name}": kind for name, kind in _CUSTOMER.items()}


def _orders() -> Iterator[dict[str, Any]]:
    """About 180 bytes each, as JSON."""
    chance = random.Random(0)
    for number in range(_ORDERS_IN_A_FILE):
        customer = chance.randrange(100_000)
        yield {
            "id": number,
            "at": f"2024-03-{chance.randint(10, 28)}T12:{chance.randint(10, 59)}:00Z",
            "status": chance.choice(["paid", "paid", "open", "refunded"]),
            "customer": {"id": customer, "name": f"Name {customer}", "region": f"r{customer % 20}"},
            "sku": f"sku-{chance.randrange(10_000)}",
            "qty": chance.randint(1, 9),
            "cents": chance.randint(1, 99_999),
        }


def _table() -> pa.Table:
    table = pa.Table.from_pylist(list(_orders()))
    return table.set_column(1, "at", table["at"].cast(pa.timestamp("us", "UTC")))


def _write_json(file: Path) -> None:
    file.write_text("".join(json.dumps(order) + "\n" for order in _orders()))


def _write_csv(file: Path) -> None:
    flat = pa.Table.from_pylist(list(_orders())).flatten()
    flat = flat.rename_columns([name.replace(".", "_") for name in flat.column_names])
    pyarrow.csv.write_csv(flat, file, pyarrow.csv.WriteOptions(quoting_style="none"))


def takings(source: rs.Source, region: str = "customer.region") -> Report:
    app = trident.Topology("sales")
    orders = app.stream(source).filter(rs.col("status") == "paid")
    by_region = orders.with_columns(region=rs.col(region)).group_by("region")
    by_region.persistent_aggregate("takings", cents=trident.Sum(rs.col("qty") * rs.col("cents")))
    with rs.run(app, space="space", active=False) as running:
        started = time.perf_counter()
        running.activate()
        running.wait()
        steady_s = time.perf_counter() - started
        return Report(running.state("takings").to_dict(), steady_s)


def _folders(form: str, files: int, write: Callable[[Path], object]) -> dict[str, Any]:
    name = "orders" if form == "jsonl" else f"orders-{form}"
    folder, warm_up = (copies(name, f".{form}", count, write) for count in (files, files // 10))
    return {"form": form, "folder": folder, "warm_up": warm_up}


def _race(
    bench: Bench, what: str, files: int, ours: Contender, settings: dict[str, Any]
) -> Iterator[Result]:
    answer: Counter[str] = Counter()
    for order in _orders():
        if order["status"] == "paid":
            answer[order["customer"]["region"]] += order["qty"] * order["cents"] * files
    form = settings["form"]
    spark = {"jars": jars_of("spark-kafka")} if form == "kafka" else {}
    flink = {"jars": jars_of(f"flink-{form}")} if form in ("kafka", "parquet") else {}
    bytewax = {"kafka": "bytewax-kafka", "parquet": "bytewax-arrow"}.get(form, "bytewax")
    peers = {
        "Spark": Peer("spark", "orders_spark.py", **settings, **spark),
        "Flink": Peer("flink", "orders_flink.py", **settings, **flink),
        "Bytewax": Peer(bytewax, "orders_bytewax.py", **settings),
    }
    if form != "parquet":  # which it cannot read
        peers["Pathway"] = Peer("pathway", "orders_pathway.py", **settings)
    batch = {} if form == "kafka" else {"DuckDB": Peer("duckdb", "orders_duckdb.py", **settings)}
    runs = bench.race(
        {"raystorm": ours, **batch, **peers}, check=lambda _, given: check_totals(given, answer)
    )
    rates = Rates(runs, files * _ORDERS_IN_A_FILE / 1e6, "M rows/s")
    yield from rates.beside(batch, f"Orders from {what}", at_least=0.6)
    yield from rates.beside(peers, f"Orders from {what}", at_least=3)


@case
def orders_json(bench: Bench) -> Iterator[Result]:
    """Nested JSON lines through expressions, exactly once, with no settings."""
    files = bench.size(quick=30, full=100)
    settings = _folders("jsonl", files, _write_json)
    ours = Function(takings, rs.JsonLinesFiles(settings["folder"], emits=_NESTED))
    yield from _race(bench, "JSON lines", files, ours, settings)


@case
def orders_csv(bench: Bench) -> Iterator[Result]:
    """The same from CSV."""
    files = bench.size(quick=30, full=100)
    settings = _folders("csv", files, _write_csv)
    ours = Function(takings, rs.CsvFiles(settings["folder"], emits=_FLAT), "customer_region")
    yield from _race(bench, "CSV", files, ours, settings)


@case
def orders_parquet(bench: Bench) -> Iterator[Result]:
    """The same from Parquet."""
    files = bench.size(quick=150, full=500)
    settings = _folders("parquet", files, lambda file: pq.write_table(_table(), file))
    ours = Function(takings, rs.ParquetFiles(settings["folder"], emits=_NESTED))
    yield from _race(bench, "Parquet", files, ours, settings)


@case
def orders_kafka(bench: Bench) -> Iterator[Result]:
    """The same from a topic with an order in each record."""
    files, values = bench.size(quick=12, full=40), [json.dumps(o).encode() for o in _orders()]
    with Kafka() as kafka:
        topic, warm_up = (kafka.filled_topic([values] * count) for count in (files, 4))
        settings = {"form": "kafka", "address": kafka.address, "folder": topic, "warm_up": warm_up}
        source = KafkaSource(f"kafka://{kafka.address}/{topic}", _NESTED, follow=False)
        yield from _race(bench, "Kafka", files, Function(takings, source), settings)
