"""Sums by key on Bytewax, pre-aggregated, for each of the shapes in `cases/shapes.py`.

Where raystorm has batch code or none, items are Arrow batches. Elsewhere they are Python rows.
"""

from collections import defaultdict
from fractions import Fraction
from itertools import islice
from pathlib import Path

import bytewax_cluster
import exchange
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from bytewax import operators as op
from bytewax.inputs import DynamicSource, StatelessSourcePartition
from wordcount_bytewax import Total

SETTINGS = exchange.settings()
SHAPE, KEYS = SETTINGS["shape"], SETTINGS["keys"]
IN_ARROW = SHAPE in ("integer", "two-keys", "wide", "batch-stages", "keyed-stages")
BATCH_ROWS = 4 if SHAPE == "megabyte" else 500_000 if IN_ARROW else 50_000
#: Arrow batches are summed several at a time, since each sum makes an item of every key.
BATCHES_AT_ONCE = 2 if SHAPE == "wide" else 8
STAGES, KEYED_STAGES = 10, 4
#: Rows go to a worker by one of this many labels, in bulk, so that each is not an item to route.
BUCKETS = 16 if IN_ARROW else 64


class Batches(StatelessSourcePartition):
    def __init__(self, paths):
        self.batches = (
            batch
            for path in paths
            for batch in pq.ParquetFile(path).iter_batches(BATCH_ROWS, use_threads=False)
        )

    def next_batch(self):
        if not IN_ARROW:
            return list(zip(*next(self.batches).to_pydict().values(), strict=True))
        return [next(self.batches), *islice(self.batches, BATCHES_AT_ONCE - 1)]


class Files(DynamicSource):
    def build(self, step_id, worker_index, worker_count):
        return Batches(sorted(Path(SETTINGS["folder"]).iterdir())[worker_index::worker_count])


class Each(op.StatefulBatchLogic):
    """Bytewax sends items to their key's worker only on the way into a stateful step."""

    def __init__(self, function):
        self.function = function

    def on_batch(self, parts):
        return self.function(parts), self.RETAIN

    def snapshot(self):
        return None


def rows_by_bucket(rows):
    buckets = defaultdict(list)
    for row in rows:
        buckets[row[0] % BUCKETS].append(row)
    return [(str(bucket), rows) for bucket, rows in buckets.items()]


def batches_by_bucket(batches):
    for batch in batches:
        buckets = pc.bit_wise_and(batch["key"], BUCKETS - 1)
        for bucket in range(BUCKETS):
            yield str(bucket), batch.filter(pc.equal(buckets, bucket))


def repartitioned(items, by_bucket, function, name="once"):
    keyed = op.flat_map_batch(f"bucket_{name}", items, by_bucket)
    each = op.stateful_batch(f"each_{name}", keyed, lambda _: Each(lambda parts: [function(parts)]))
    return op.flat_map(f"items_{name}", each, lambda result: result[1])


def rotate_keys(parts):
    """The parts are joined, or each repartition would make the batches smaller."""
    batch = pa.concat_batches(parts)
    first = pc.divide(batch["key"], 1000)
    key = pc.subtract(pc.multiply(batch["key"], 10), pc.multiply(first, 9999))
    return [pa.record_batch({"key": key, "value": batch["value"]})]


def shuffled_stages(parts, function):
    for number in range(STAGES):
        parts = op.map(f"stage{number}", op.redistribute(f"shuffle{number}", parts), function)
    return parts


def mirror_batch(batch):
    return pa.record_batch({"key": batch["key"], "value": pc.negate(batch["value"])})


def sum_batches(batches):
    if not batches:
        return []
    groups = pa.Table.from_batches(batches).group_by(KEYS, use_threads=False)
    sums = groups.aggregate([("value", "sum")])
    labels = pc.binary_join_element_wise(*(sums[key].cast(pa.string()) for key in KEYS), " ")
    return zip(labels.to_pylist(), sums["value_sum"].to_pylist(), strict=True)


def sum_rows(rows):
    sums = defaultdict(int)
    for key, value in rows:
        sums[key] += value
    return [(str(key), total) for key, total in sums.items()]


def steps(items):
    if SHAPE == "wide":
        return repartitioned(
            items, batches_by_bucket, lambda parts: [b.select(["key", "value"]) for b in parts]
        )
    if SHAPE == "megabyte":
        return repartitioned(
            items,
            rows_by_bucket,
            lambda parts: [(k, v * (len(blob) >> 20)) for rows in parts for k, v, blob in rows],
        )
    if SHAPE == "objects":
        return repartitioned(
            op.map("box", items, lambda row: (row[0], Fraction(row[1]))),
            rows_by_bucket,
            lambda parts: [(k, number.numerator) for rows in parts for k, number in rows],
        )
    if SHAPE == "row-stages":
        lists = op.flat_map_batch("gather", items, lambda rows: [rows])
        return op.flatten(
            "flatten", shuffled_stages(lists, lambda rows: [(k, -v) for k, v in rows])
        )
    if SHAPE == "batch-stages":
        return shuffled_stages(items, mirror_batch)
    if SHAPE == "keyed-stages":
        for number in range(KEYED_STAGES):
            items = repartitioned(items, batches_by_bucket, rotate_keys, name=number)
    return items


def build(flow):
    items = steps(op.input("input", flow, Files()))
    partial = op.flat_map_batch("combine", items, sum_batches if IN_ARROW else sum_rows)
    return op.stateful_batch("sum", partial, Total)


if __name__ == "__main__":
    sums, steady_s = bytewax_cluster.run(build)
    exchange.report(dict(sums), steady_s)
