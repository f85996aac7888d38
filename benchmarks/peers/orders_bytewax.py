"""The takings of paid orders by region on Bytewax, pre-aggregated.

JSON is parsed by orjson. Bytewax has no source for Parquet, so that is read, and summed, by Arrow.
"""

import csv
from collections import Counter
from pathlib import Path

import bytewax_cluster
import exchange
from bytewax import operators as op
from bytewax.connectors.files import DirSource
from bytewax.inputs import DynamicSource, StatelessSourcePartition
from wordcount_bytewax import Total

SETTINGS = exchange.settings()
FORM, PLACE = SETTINGS["form"], SETTINGS["folder"]

if FORM == "parquet":
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
else:
    import orjson


class Tables(StatelessSourcePartition):
    def __init__(self, paths):
        self.paths = iter(paths)

    def next_batch(self):
        columns = ["status", "customer.region", "qty", "cents"]
        return [pq.ParquetFile(next(self.paths)).read(columns, use_threads=False)]


class ParquetFiles(DynamicSource):
    def build(self, step_id, worker_index, worker_count):
        return Tables(sorted(Path(PLACE).iterdir())[worker_index::worker_count])


def from_tables(tables):
    paid = pa.concat_tables(tables).flatten().filter(pc.field("status") == "paid")
    paid = paid.append_column("total", pc.multiply_checked(paid["qty"], paid["cents"]))
    sums = paid.group_by("customer.region", use_threads=False).aggregate([("total", "sum")])
    return zip(*sums.to_pydict().values(), strict=True)


def from_json(lines):
    sums = Counter()
    for order in map(orjson.loads, lines):
        if order["status"] == "paid":
            sums[order["customer"]["region"]] += order["qty"] * order["cents"]
    return sums.items()


def from_csv(lines):
    sums = Counter()
    for _, _, status, _, _, region, _, qty, cents in csv.reader(lines):
        if status == "paid":
            sums[region] += int(qty) * int(cents)
    return sums.items()


def source_and_sums():
    if FORM == "parquet":
        return ParquetFiles(), from_tables
    if FORM != "kafka":
        return DirSource(Path(PLACE), batch_size=1000), from_csv if FORM == "csv" else from_json
    from bytewax.connectors.kafka import KafkaSource

    quick = {"fetch.queue.backoff.ms": "10", "fetch.wait.max.ms": "100"}
    topic = KafkaSource([SETTINGS["address"]], [PLACE], False, batch_size=20_000, add_config=quick)
    return topic, lambda messages: from_json([message.value for message in messages])


def build(flow):
    source, sums = source_and_sums()
    partial = op.flat_map_batch("combine", op.input("orders", flow, source), sums)
    return op.stateful_batch("takings", partial, Total)


if __name__ == "__main__":
    totals, steady_s = bytewax_cluster.run(build)
    exchange.report(dict(totals), steady_s)
