"""Nested orders: keep the paid ones, and sum quantity times price by the customer's region."""

import json
import os
import random
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import raystorm as rs
from benchmarks.frame import Bench, Contender, Function, Peer, Rates, Report, Result, case, copies
from raystorm import trident

_ORDERS_IN_A_FILE = 200_000
_USED = {"status": str, "customer": {"region": str}, "qty": int, "cents": int}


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


def _write(file: Path) -> None:
    file.write_text("".join(json.dumps(order) + "\n" for order in _orders()))


def _paid(orders: pa.RecordBatch) -> dict[str, pa.Array]:
    paid = orders.filter(pc.equal(orders["status"], "paid"))
    cents = pc.multiply_checked(paid["qty"], paid["cents"])
    return {"region": paid["customer"].field("region"), "cents": cents}


def takings(folder: Path) -> Report:
    app = trident.Topology("orders")
    orders = app.stream(rs.JsonLinesFiles(folder, emits=_USED), parallelism=os.cpu_count() or 1)
    paid = orders.flat_map(rs.batch_bolt(emits={"region": str, "cents": int})(_paid))
    paid.group_by("region").persistent_aggregate("takings", cents=trident.Sum("cents"))
    with rs.run(app, space="space", active=False) as running:
        started = time.perf_counter()
        running.activate()
        running.wait()
        steady_s = time.perf_counter() - started
        return Report(running.state("takings").to_dict(), steady_s)


@case
def nested_json(bench: Bench) -> Iterator[Result]:
    """Nested JSON lines through batch code, exactly once, beside DuckDB's batch query."""
    files = bench.size(quick=50, full=150)
    folder, warm_up = (copies("orders", ".jsonl", count, _write) for count in (files, 2))
    answer: Counter[str] = Counter()
    for order in _orders():
        if order["status"] == "paid":
            answer[order["customer"]["region"]] += order["qty"] * order["cents"] * files
    contenders: dict[str, Contender] = {
        "raystorm": Function(takings, folder),
        "DuckDB": Peer("duckdb", "orders_duckdb.py", folder=folder, warm_up=warm_up),
    }
    rates = Rates(bench.race(contenders, answer=dict(answer)), files * _ORDERS_IN_A_FILE, "rows/s")
    yield from rates.beside(["DuckDB"], "Nested JSON lines, summed by region", at_least=0.6)
