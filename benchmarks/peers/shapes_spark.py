"""Sums by key on Spark Structured Streaming, for each of the shapes in `cases/shapes.py`.

Python code runs in `mapInArrow`, which takes every field, so none is pruned before a repartition.
"""

import pickle
from fractions import Fraction
from pathlib import Path

import exchange
import pyarrow as pa
import pyarrow.compute as pc
import spark_session

SETTINGS = exchange.settings()
SHAPE = SETTINGS["shape"]
STAGES, KEYED_STAGES = 10, 4
PAIR = "key long, value long"
BATCH_ROWS = {"megabyte": 4, "wide": 10_000}.get(SHAPE, 50_000)
TUNING = {
    "spark.sql.execution.arrow.maxRecordsPerBatch": BATCH_ROWS,
    "spark.sql.parquet.columnarReaderBatchSize": min(BATCH_ROWS, 4096),
    # The sort only makes a retried task repeatable, and the shuffle crosses no network.
    "spark.sql.execution.sortBeforeRepartition": False,
    "spark.shuffle.compress": False,
}


def rows_of(batch):
    return zip(*batch.to_pydict().values(), strict=True)


def each_row(function, second="value", kind="int64"):
    """A function of a row that gives a key and one more field, as a function of batches."""

    def run(batches):
        for batch in batches:
            results = list(map(function, rows_of(batch)))
            keys = pa.array([result[0] for result in results], pa.int64())
            yield pa.record_batch(
                {"key": keys, second: pa.array([result[1] for result in results], kind)}
            )

    return run


def init(row):
    return row[1]


def combine(left, right):
    return left + right


def combine_partition(batches):
    """A stream takes no Python aggregator. This leaves Spark's own sum a row a key and task."""
    sums = {}
    for batch in batches:
        for row in rows_of(batch):
            key = row[0]
            sums[key] = combine(sums[key], init(row)) if key in sums else init(row)
    if sums:
        yield pa.record_batch({"key": list(sums), "value": list(sums.values())})


def read_every_field(batches):
    for batch in batches:
        assert all(len(column) == len(batch) for column in batch.columns)
        yield batch.select(["key", "value"])


def mirror_batches(batches):
    for batch in batches:
        yield pa.record_batch({"key": batch["key"], "value": pc.negate(batch["value"])})


def rotate_keys(batches):
    for batch in batches:
        first = pc.divide(batch["key"], 1000)
        key = pc.subtract(pc.multiply(batch["key"], 10), pc.multiply(first, 9999))
        yield pa.record_batch({"key": key, "value": batch["value"]})


look_at_blob = each_row(lambda row: (row[0], row[1] * (len(row[2]) >> 20)))
# Spark has no type for a Python object, so one travels as its pickle.
box = each_row(lambda row: (row[0], pickle.dumps(Fraction(row[1]))), "number", "binary")
unbox = each_row(lambda row: (row[0], pickle.loads(row[1]).numerator))
mirror_rows = each_row(lambda row: (row[0], -row[1]))


def by_key(rows, function):
    return rows.repartition(spark_session.CORES, "key").mapInArrow(function, PAIR)


def shuffled_stages(rows, function):
    for _ in range(STAGES):
        rows = rows.repartition(spark_session.CORES).mapInArrow(function, PAIR)
    return rows


def keyed_stages(rows):
    for _ in range(KEYED_STAGES):
        rows = by_key(rows, rotate_keys)
    return rows


STEPS = {
    "integer": lambda rows: rows,
    "two-keys": lambda rows: rows,
    "combiner": lambda rows: rows.mapInArrow(combine_partition, PAIR),
    "wide": lambda rows: by_key(rows, read_every_field),
    "megabyte": lambda rows: by_key(rows, look_at_blob),
    "objects": lambda rows: by_key(rows.mapInArrow(box, "key long, number binary"), unbox),
    "row-stages": lambda rows: shuffled_stages(rows, mirror_rows),
    "batch-stages": lambda rows: shuffled_stages(rows, mirror_batches),
    "keyed-stages": keyed_stages,
}


def sums(spark, folder):
    schema = spark.read.parquet(str(Path(folder, "0.parquet"))).schema
    rows = STEPS[SHAPE](spark.readStream.schema(schema).parquet(folder))
    return rows.groupBy(*SETTINGS["keys"]).sum("value")


if __name__ == "__main__":
    spark_session.report_totals(sums, TUNING)
