"""The takings of paid orders by region in Flink SQL."""

import os
from pathlib import Path

import exchange
import flink_sql

SETTINGS = exchange.settings()
FORM = SETTINGS["form"]
# Its Parquet reader needs all members of a record declared.
CUSTOMER = "id BIGINT, name STRING, region STRING" if FORM == "parquet" else "region STRING"
NESTED = f"status STRING, customer ROW<{CUSTOMER}>, qty BIGINT, cents BIGINT"
COLUMNS = (
    "id BIGINT, `at` STRING, status STRING, customer_id BIGINT, customer_name STRING, "
    "customer_region STRING, sku STRING, qty BIGINT, cents BIGINT"
)
REGION = "customer_region" if FORM == "csv" else "customer.region"
TAKINGS = (
    f"SELECT {REGION} AS word, SUM(qty * cents) AS n FROM input "
    f"WHERE status = 'paid' GROUP BY {REGION}"
)


def topic(name):
    return {
        "connector": "kafka",
        "topic": name,
        "properties.bootstrap.servers": SETTINGS["address"],
        "properties.max.poll.records": 20_000,
        "scan.startup.mode": "earliest-offset",
        "scan.bounded.mode": "latest-offset",
    }


def csv_files(folder):
    # It has no other way past a header.
    return flink_sql.files(folder) | {"csv.ignore-parse-errors": "true"}


if __name__ == "__main__":
    if "jars" in SETTINGS:
        os.environ["HADOOP_CLASSPATH"] = str(Path(SETTINGS["jars"], "*"))
    flink_sql.report_totals(
        TAKINGS,
        columns=COLUMNS if FORM == "csv" else NESTED,
        file_format=FORM if FORM in ("csv", "parquet") else "json",
        connector={"kafka": topic, "csv": csv_files}.get(FORM, flink_sql.files),
    )
