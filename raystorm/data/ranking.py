"""Partial results that are each group's least or greatest items.

An item is a record of the fields that it is ranked by, and then its value. Items are compared field
by field, so the value settles a tie, and the order in which they are merged makes no difference.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data import batches, group_lists
from raystorm.data.batches import Indices
from raystorm.data.groups import Groups, group_rows
from raystorm.data.keys import hash_keys, is_hashable
from raystorm.data.sorting import ordering

VALUE = "value"


def items_of(columns: list[pa.Array], groups: Groups, kind: pa.DataType) -> tuple[pa.Array, Groups]:
    """An item for each row that has a value and a rank, which a NaN is not."""
    *ranks, values = columns
    items = pa.StructArray.from_arrays(columns, fields=list(kind))
    missing = [values.is_null(), *(rank.is_null(nan_is_null=True) for rank in ranks or [values])]
    lacking = [each.to_numpy(zero_copy_only=False) for each in missing if each.true_count]
    if not lacking:
        return items, groups
    return group_lists.chosen(items, groups, ~np.logical_or.reduce(lacking))


def keep(items: pa.Array, groups: Groups, limit: int | None, *, greatest: bool) -> pa.Array:
    """For each group, a list of at most `limit` items in ascending order."""
    if limit is not None:
        items, groups = _shortlist(items, groups, limit, greatest=greatest)
    order, bounds = in_order(items.flatten(), groups)
    sizes = np.diff(bounds).clip(0, limit)
    kept = batches.runs(bounds[1:] - sizes if greatest else bounds[:-1], sizes)
    return group_lists.between(items.take(order[kept]), _bounds(sizes))


def in_order(columns: list[pa.Array], groups: Groups) -> tuple[Indices, Indices]:
    """`Groups.members`, with each group's rows in ascending order of these columns."""
    order = np.arange(len(groups.ids))
    for column in reversed(columns):
        order = order[ordering(_codes(column)[order])]
    members, bounds = Groups(groups.ids[order], groups.count, []).members()
    return order[members], bounds


def only_value(lists: pa.Array) -> pa.Array:
    """The value in each list of one item, or null."""
    bounds = _bounds(group_lists.sizes(lists))
    return lists.flatten().field(VALUE).take(pa.array(bounds[:-1], mask=np.diff(bounds) == 0))


def all_values(lists: pa.Array, *, descending: bool) -> pa.Array:
    values, sizes = lists.flatten().field(VALUE), group_lists.sizes(lists)
    bounds = _bounds(sizes)
    if descending:
        values = values.take(np.repeat(bounds[:-1] + bounds[1:] - 1, sizes) - np.arange(bounds[-1]))
    return group_lists.between(values, bounds)


def _shortlist(
    items: pa.Array, groups: Groups, limit: int, *, greatest: bool
) -> tuple[pa.Array, Groups]:
    """Rule out most items a field at a time, so that few need sorting by all fields."""
    for index in range(items.type.num_fields):
        if not len(items) or np.bincount(groups.ids).max() <= limit:
            break
        codes = _codes(items.field(index))
        if codes.min() < codes.max():
            codes = ~codes if greatest else codes
            contends = codes <= _cutoffs(codes, groups, limit)[groups.ids]
            items, groups = group_lists.chosen(items, groups, contends)
            # With a limit of one, all that are left of a group tie on this field.
            if limit > 1:
                break
    return items, groups


def _cutoffs(codes: Indices, groups: Groups, limit: int) -> Indices:
    """For each group, the greatest of its `limit` least codes."""
    cutoffs = np.full(groups.count, np.iinfo(np.int64).max)
    if limit == 1:
        np.minimum.at(cutoffs, groups.ids, codes)
        return cutoffs
    order, bounds = in_order([pa.array(codes)], groups)
    is_full = np.diff(bounds) > limit
    cutoffs[is_full] = codes[order[bounds[:-1][is_full] + limit - 1]]
    return cutoffs


def _codes(column: pa.Array) -> Indices:
    """Whole numbers in the same order as the values. Lists and records get some fixed order."""
    kind, types = column.type, pa.types
    if not is_hashable(kind) or not len(column):
        return np.zeros(len(column), np.int64)
    if types.is_nested(kind):
        return hash_keys([column]).view(np.int64)
    if types.is_signed_integer(kind) or types.is_temporal(kind):
        whole = column.view(pa.type_for_alias(f"int{kind.bit_width}"))
        return whole.to_numpy().astype(np.int64, copy=False)
    if types.is_floating(kind):
        # A float's bits sort as it does, once those of a negative one are flipped.
        bits = (column.to_numpy().astype(np.float64) + 0.0).view(np.int64)
        return bits ^ (bits >> 63 & np.iinfo(np.int64).max)
    equal = group_rows([column], len(column))
    return pc.rank(equal.keys[0]).to_numpy().astype(np.int64)[equal.ids]


def _bounds(sizes: Indices) -> Indices:
    return np.concatenate([[0], np.cumsum(sizes)])
