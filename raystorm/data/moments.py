"""Partial results for a variance: a count, a mean, and the sum of squared distances from the mean.

Unlike a sum of squares, these stay accurate when the values are large and close together.
"""

import numpy as np
import pyarrow as pa

from raystorm.data import group_lists
from raystorm.data.declarations import codec_for
from raystorm.data.groups import Groups

CODEC = codec_for({"count": int, "mean": float, "squares": float}, nullable=True)


def of_values(values: pa.Array, groups: Groups) -> pa.Array:
    values, groups = group_lists.without_nulls(values.cast(pa.float64(), safe=False), groups)
    return _merged(np.ones(len(values)), values.to_numpy(), np.zeros(len(values)), groups)


def merge(moments: pa.Array, groups: Groups) -> pa.Array:
    moments, groups = group_lists.without_nulls(moments, groups)
    counts, means, squares = (column.to_numpy() for column in moments.flatten())
    return _merged(counts, means, squares, groups)


def variance(moments: pa.Array) -> pa.Array:
    counts, _, squares = (column.fill_null(0).to_numpy() for column in moments.flatten())
    return pa.array(squares / np.maximum(counts - 1, 1), mask=counts < 2)


def _merged(counts: np.ndarray, means: np.ndarray, squares: np.ndarray, groups: Groups) -> pa.Array:
    ids, size = groups.ids, groups.count
    # Distances are taken from one of the group's own values, so equal values have none at all.
    origins = np.zeros(size)
    origins[ids] = means
    with np.errstate(all="ignore"):
        distances = means - origins[ids]
        totals = np.bincount(ids, counts, size)
        shifts = np.bincount(ids, counts * distances, size) / np.maximum(totals, 1)
        spreads = np.bincount(ids, squares + counts * (distances - shifts[ids]) ** 2, size)
        columns = [totals.astype(np.int64), origins + shifts, spreads.astype(np.float64)]
    return pa.StructArray.from_arrays(columns, fields=list(CODEC.arrow), mask=pa.array(totals == 0))
