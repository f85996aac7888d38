"""The takings of paid orders by region on Pathway, with no Python in the flow."""

import os

import exchange
import pathway_cluster

SETTINGS = exchange.settings()


def read(pw, place):
    schema = pw.schema_from_types(status=str, customer_region=str, qty=int, cents=int)
    if SETTINGS["form"] == "csv":
        return pw.io.csv.read(place, schema=schema, mode="static")
    options = {"schema": schema, "json_field_paths": {"customer_region": "/customer/region"}}
    if SETTINGS["form"] == "jsonl":
        return pw.io.jsonlines.read(place, mode="static", **options)
    client = {
        "bootstrap.servers": SETTINGS["address"],
        "group.id": f"pathway-{os.getppid()}",
        "auto.offset.reset": "earliest",
        "fetch.queue.backoff.ms": "10",
    }
    return pw.io.kafka.read(client, place, format="json", mode="static", **options)


def takings(pw, place):
    paid = read(pw, place).filter(pw.this.status == "paid")
    return paid.groupby(paid.customer_region).reduce(
        word=paid.customer_region, count=pw.reducers.sum(paid.qty * paid.cents)
    )


if __name__ == "__main__":
    pathway_cluster.report_totals(takings)
