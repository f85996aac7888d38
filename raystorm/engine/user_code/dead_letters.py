"""Makes dead letters of rows that a component gives up on."""

import datetime as dt

import numpy as np
import pyarrow as pa

from raystorm.engine.operator import TaskContext
from raystorm.engine.user_code.failures import summary, user_traceback
from raystorm.space.dead_letters import NOTES


def make(
    task: TaskContext, component: str, rows: pa.RecordBatch, error: Exception
) -> pa.RecordBatch:
    """The rows, each with the error."""
    task.counts["dead_letters"] += len(rows)
    space = task.graph.separate_letter_space
    kept = f"dead letters in {space.location}" if space else "dead letters"
    task.notify(f"{component!r} set {len(rows)} row(s) aside as {kept}: {summary(error)}")
    texts = (summary(error), user_traceback(error))
    now = dt.datetime.fromtimestamp(task.host.wall_time(), dt.UTC)
    note = NOTES.rows_to_batch([(*(text.encode(errors="replace").decode() for text in texts), now)])
    notes = note.take(np.zeros(len(rows), np.intp))
    names = [*rows.schema.names, *NOTES.names]
    return pa.RecordBatch.from_arrays(rows.columns + notes.columns, names=names)
