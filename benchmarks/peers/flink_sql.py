"""A streaming aggregation in Flink SQL: mini-batch, two-phase, checkpointed and warmed up.

Bringing every update into Python would be most of its time, so its answer is a digest of the
totals. Planning and submitting the job are not timed.
"""

import os
import sys
import time
from pathlib import Path

import exchange
from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment

CONFIGURATION = {
    "parallelism.default": min(os.cpu_count() or 1, 4),
    "pipeline.object-reuse": True,
    "table.exec.mini-batch.enabled": True,
    "table.exec.mini-batch.allow-latency": "5 s",
    "table.exec.mini-batch.size": 1_000_000,
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "execution.checkpointing.interval": "5 s",
    "execution.checkpointing.dir": Path("checkpoints").resolve().as_uri(),
    **dict.fromkeys(
        ("jobmanager.bind-host", "rest.bind-address", "taskmanager.bind-host", "taskmanager.host"),
        "127.0.0.1",
    ),
}
DIGEST = "SELECT COUNT(*), SUM(n), SUM(n * n), SUM(n * CHAR_LENGTH(word)) FROM ({})"


def files(folder):
    return {"connector": "filesystem", "path": Path(folder).as_uri()}


def report_totals(query, *, columns, file_format, connector=files):
    """The query reads the table `input`, and gives a total `n` for each string `word`.

    `connector(place)` gives the table's options.
    """
    os.environ.update(PYFLINK_CLIENT_EXECUTABLE=sys.executable, JVM_ARGS="-Xmx6g")
    configuration, settings = Configuration(), exchange.settings()
    for key, value in CONFIGURATION.items():
        configuration.set_string(key, str(value))
    builder = EnvironmentSettings.new_instance().in_streaming_mode()
    tables = TableEnvironment.create(builder.with_configuration(configuration).build())

    def submit(folder):
        tables.execute_sql("DROP TABLE IF EXISTS input")
        options = connector(folder) | {"format": file_format}
        listed = ", ".join(f"'{key}' = '{value}'" for key, value in options.items())
        tables.execute_sql(f"CREATE TABLE input ({columns}) WITH ({listed})")
        return tables.execute_sql(DIGEST.format(query))

    _await_digest(submit(settings["warm_up"]))
    job = submit(settings["folder"])
    with exchange.timed():
        exchange.report(*_await_digest(job))


def _await_digest(job):
    started = time.perf_counter()
    with job.collect() as updates:
        *_, (digest, ended) = [(list(update), time.perf_counter()) for update in updates]
    return digest, ended - started
