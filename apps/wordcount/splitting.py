"""From lines to words. A word is what `str.split()` gives."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa

import raystorm as rs
from raystorm.text import split_words

Code = Literal["batch", "row"]

COUNTS = {"word": str, "count": int}
WORDS = rs.col("line").str.split().explode()


@rs.bolt(emits={"word": str})
def split(row: rs.Row) -> list[str]:
    return row.line.split()


@rs.batch_bolt(emits=COUNTS)
def count_batch(batch: pa.RecordBatch, context: rs.Context) -> dict[str, Any]:
    """Partial counts of one batch of lines. A word may have several."""
    words = split_words(batch["line"])
    context.count("words", len(words))
    return {"word": words.dictionary, "count": np.bincount(words.indices.to_numpy())}
