"""The takings of paid orders by region, as one batch query on all of DuckDB's threads."""

import time

import duckdb
from exchange import report, settings, timed

FORM = settings()["form"]
READER = {"jsonl": "read_ndjson", "csv": "read_csv", "parquet": "read_parquet"}[FORM]
REGION = "customer_region" if FORM == "csv" else "customer.region"
QUERY = f"SELECT {REGION}, sum(qty * cents) FROM {READER}(?) WHERE status = 'paid' GROUP BY 1"


def takings(folder):
    return dict(duckdb.execute(QUERY, [f"{folder}/*.{FORM}"]).fetchall())


takings(settings()["warm_up"])
with timed():
    started = time.perf_counter()
    answer = takings(settings()["folder"])
report(answer, time.perf_counter() - started)
