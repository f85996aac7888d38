"""The takings of paid orders by region on Spark, with only the fields that it needs declared."""

from pathlib import Path

import exchange
import spark_session
from pyspark.sql import functions as f

SETTINGS = exchange.settings()
FORM = SETTINGS["form"]
NESTED = "status string, customer struct<region: string>, qty long, cents long"
COLUMNS = (
    "id long, at timestamp, status string, customer_id long, customer_name string, "
    "customer_region string, sku string, qty long, cents long"
)


def read(spark, place):
    if FORM == "csv":
        return spark.readStream.schema(COLUMNS).csv(place, header=True)
    if FORM != "kafka":
        return (
            spark.readStream.schema(NESTED).format("json" if FORM == "jsonl" else FORM).load(place)
        )
    options = {"subscribe": place, "startingOffsets": "earliest", "kafka.max.poll.records": 20_000}
    options["kafka.bootstrap.servers"] = SETTINGS["address"]
    records = spark.readStream.format("kafka").options(**options).load()
    return records.select(f.from_json(records.value.cast("string"), NESTED).alias("o")).select(
        "o.*"
    )


def takings(spark, place):
    paid = read(spark, place).where("status = 'paid'")
    region = f.col("customer_region" if FORM == "csv" else "customer.region").alias("region")
    return paid.groupBy(region).agg(f.sum(paid.qty * paid.cents))


if __name__ == "__main__":
    jars = map(str, Path(SETTINGS["jars"]).glob("*.jar")) if "jars" in SETTINGS else ()
    spark_session.report_totals(takings, {"spark.jars": ",".join(jars)})
