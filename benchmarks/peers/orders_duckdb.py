"""The takings of paid orders by region, as one batch query on all of DuckDB's threads."""

import time

import duckdb
from exchange import report, settings, timed

QUERY = """
    SELECT customer.region, sum(qty * cents) FROM read_ndjson(?) WHERE status = 'paid' GROUP BY 1
"""


def takings(folder):
    return dict(duckdb.execute(QUERY, [f"{folder}/*.jsonl"]).fetchall())


takings(settings()["warm_up"])
with timed():
    started = time.perf_counter()
    answer = takings(settings()["folder"])
report(answer, time.perf_counter() - started)
