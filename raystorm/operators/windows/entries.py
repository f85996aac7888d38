"""An *entry* is a row as a timed step keeps it: its key, its payload, and columns of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices, Mask
from raystorm.data.groups import SLOTS_A_ROW, Groups, group_rows, number_slots, refine
from raystorm.data.schema import Schema
from raystorm.data.sorting import changes, ordering
from raystorm.state.blocks import DUE, HASHES

#: The time of the entry's first row, and of its last.
TIME, LAST = "__time", "__last"


def numbers(*names: str) -> Schema:
    return Schema.of(dict.fromkeys(names, int))


def combined(*schemas: Schema) -> Schema:
    return Schema({name: codec for schema in schemas for name, codec in schema.fields.items()})


#: The columns by which the block store finds an entry.
HASH_AND_DUE = combined(HASHES, numbers(DUE))


def with_columns(batch: pa.RecordBatch, columns: dict[str, Any]) -> pa.RecordBatch:
    """Each replaces the column of its name, or is added at the end."""
    return pa.record_batch(dict(zip(batch.schema.names, batch.columns, strict=True)) | columns)


def by_key(batch: pa.RecordBatch, keys: Sequence[str]) -> Groups:
    return group_rows([batch[key] for key in keys], len(batch))


def subdivided(outer: Groups, values: Indices) -> Groups:
    """Groups of rows that are in one group and have one whole number. There must be rows."""
    least = int(values.min())
    cells = (int(values.max()) - least + 1) * outer.count
    row_bits = len(values).bit_length()
    if cells << row_bits >= 2**63:
        return refine(Groups(outer.ids, outer.count, []), group_rows([pa.array(values)], 0))
    codes = (values - least) * outer.count + outer.ids
    if cells > SLOTS_A_ROW * len(values):
        # With many groups, sorting is quicker than a hash table that fits no cache.
        ordered = np.sort(codes << row_bits | np.arange(len(values)))
        return numbered(ordered & (1 << row_bits) - 1, changes(ordered >> row_bits))
    ids, used = number_slots(codes, cells)
    return Groups(ids, len(used), [])


def ordering_within(groups: Groups, values: Indices) -> Indices:
    """The rows in order of group, and within each in order of value. There must be rows."""
    least = int(values.min())
    if groups.count * (span := int(values.max()) - least + 1) < 2**63:
        return ordering(groups.ids.astype(np.int64) * span + (values - least))
    order = ordering(values)
    return order[ordering(groups.ids[order].astype(np.int64))]


def numbered(order: Indices, opens: Mask) -> Groups:
    """Groups from the rows in some order, and from where in that order each group starts."""
    ids = np.empty(len(order), np.intp)
    ids[order] = np.cumsum(opens) - 1
    return Groups(ids, int(opens.sum()), [])


def samples(groups: Groups) -> Indices:
    """One row of each group. None may be empty."""
    rows = np.empty(groups.count, np.intp)
    rows[groups.ids] = np.arange(len(groups.ids))
    return rows


def greatest(groups: Groups, values: Indices, of_none: int) -> Indices:
    found = np.full(groups.count, of_none)
    np.maximum.at(found, groups.ids, values)
    return found


def least(groups: Groups, values: Indices, of_none: int) -> Indices:
    found = np.full(groups.count, of_none)
    np.minimum.at(found, groups.ids, values)
    return found
