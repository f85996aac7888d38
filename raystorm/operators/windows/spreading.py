"""Deals entries to the numbered windows that they belong to, when those are due.

An entry belongs to a run of windows. A short run is simply copied to each. A long one is cut at its
roundest window number, and each piece again when it is due, so the pieces of many entries come to
be the same run and merge. An entry then costs the logarithm of its run, and a window a constant.
"""

from collections.abc import Generator

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.data.groups import Groups
from raystorm.engine.transactions.protocol import LATEST
from raystorm.operators.windows.summaries import Summary
from raystorm.state.entries import FIRST, STOP, least, subdivided, with_columns

#: The number of the entry's key.
OWNER = "__owner"
_SHORT_RUN = 8
_MAX_COPIES = 1 << 20


def spread(
    summary: Summary, entries: pa.RecordBatch, limits: Indices
) -> Generator[tuple[pa.RecordBatch, Groups], None, pa.RecordBatch]:
    """Yield copies, grouped by key and window, and return what is left for later windows.

    `limits` gives each key's first window that is not due. In a copy, `FIRST` is its window.
    """
    while (_column(entries, FIRST) < limits[_column(entries, OWNER)]).any():
        bounds = _next_bounds(summary, entries, limits)
        if summary.condenses:
            entries = _shortened(summary, entries, bounds)
        firsts, stops = _column(entries, FIRST), _column(entries, STOP)
        reached = np.maximum(np.minimum(stops, bounds[_column(entries, OWNER)]), firsts)
        counts, copies = reached - firsts, entries
        if not (counts == 1).all():
            copies = entries.take(np.repeat(np.arange(len(entries)), counts))
            copies = with_columns(copies, {FIRST: batches.runs(firsts, counts)})
        yield copies, subdivided(_owners(copies, len(limits)), _column(copies, FIRST))
        entries = with_columns(entries, {FIRST: reached}).filter(reached < stops)
    return entries


def condensed(summary: Summary, entries: pa.RecordBatch, keys: Groups) -> pa.RecordBatch:
    """Merge the entries that have the same key and the same run."""
    if not summary.condenses or not len(entries):
        return entries
    firsts, stops = _column(entries, FIRST), _column(entries, STOP)
    return summary.condense(entries, subdivided(subdivided(keys, firsts), stops - firsts))


def _next_bounds(summary: Summary, entries: pa.RecordBatch, limits: Indices) -> Indices:
    """How far each key can go in one pass that fits in memory."""
    owners = _owners(entries, len(limits))
    firsts, stops = _column(entries, FIRST), _column(entries, STOP)
    starts = np.minimum(least(owners, firsts, LATEST), limits)
    stride = int((limits - starts).max())
    while True:
        bounds = starts + np.minimum(limits - starts, stride)
        copies = (np.minimum(stops, bounds[owners.ids]) - firsts).clip(0).sum(dtype=float)
        if summary.condenses:
            copies = min(copies, _SHORT_RUN * (bounds - starts).sum(dtype=float))
        if stride == 1 or copies <= max(_MAX_COPIES, 2 * len(entries)):
            return bounds
        stride = max(stride // 4, 1)


def _shortened(summary: Summary, entries: pa.RecordBatch, bounds: Indices) -> pa.RecordBatch:
    """Cut the long runs that start below their key's bound, until there are none."""
    settled = []
    while True:
        firsts, stops = _column(entries, FIRST), _column(entries, STOP)
        is_long = (stops - firsts > _SHORT_RUN) & (firsts < bounds[_column(entries, OWNER)])
        if not is_long.any():
            break
        settled.append(entries.filter(~is_long))
        long, middles = entries.filter(is_long), _roundest(firsts[is_long], stops[is_long])
        halves = [with_columns(long, {STOP: middles}), with_columns(long, {FIRST: middles})]
        entries = batches.concat(halves)
        entries = condensed(summary, entries, _owners(entries, len(bounds)))
    if not settled:
        return entries
    entries = batches.concat([*settled, entries])
    return condensed(summary, entries, _owners(entries, len(bounds)))


def _roundest(firsts: Indices, stops: Indices) -> Indices:
    """The number strictly between each pair that ends in the most zero bits."""
    differing = (firsts ^ (stops - 1)).view(np.uint64)
    for shift in (1, 2, 4, 8, 16, 32):
        differing |= differing >> np.uint64(shift)
    return (stops - 1) & ~(differing >> np.uint64(1)).view(np.int64)


def _owners(entries: pa.RecordBatch, count: int) -> Groups:
    return Groups(_column(entries, OWNER), count, [])


def _column(entries: pa.RecordBatch, name: str) -> Indices:
    return entries[name].to_numpy()
