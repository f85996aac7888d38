"""Lists, records and dicts."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.codecs import Codec, ListOf, MapOf, Record
from raystorm.data.nullable import optional
from raystorm.errors import DefinitionError, unknown_name
from raystorm.expressions.functions.coercion import unified
from raystorm.expressions.functions.signature import LIST, RECORD, Function, Value, always


def _field(record: Value, name: Any) -> Value:
    if pa.types.is_map(record.type):
        return pc.map_lookup(record, pa.scalar(name, record.type.key_type), "last")
    if name not in record.type.names:
        raise DefinitionError(f"its fields are: {unknown_name(name, record.type.names)}")
    return pc.struct_field(record, [record.type.get_field_index(name)])


def _member(record: Record | MapOf, name: Any) -> Codec:
    if isinstance(record, MapOf):
        return optional(record._item)
    return optional(record._fields[name]) if record.nullable else record._fields[name]


def lengths(lists: Value) -> Any:
    """Of each list, in NumPy. A null has no items."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _get(lists: Value, index: int, null_on_oob: bool) -> Value:
    sizes = lengths(lists)
    places = sizes + index if index < 0 else np.full_like(sizes, index)
    is_missing = (places < 0) | (places >= sizes)
    if not null_on_oob and is_missing.sum() > lists.null_count:
        raise ValueError("the list has no such item; pass null_on_oob=True to get null for it")
    return lists.flatten().take(pa.array(np.cumsum(sizes) - sizes + places, mask=is_missing))


def _item(lists: ListOf, index: int, null_on_oob: bool) -> Codec:
    return optional(lists._item) if lists.nullable or null_on_oob else lists._item


def _contains(lists: Value, item: Value) -> Value:
    rows = max(len(each) for each in (lists, item) if isinstance(each, pa.Array))
    lists = pa.repeat(lists, rows) if isinstance(lists, pa.Scalar) else lists
    parents = np.repeat(np.arange(rows), lengths(lists))
    sought = item if isinstance(item, pa.Scalar) else item.take(parents)
    matches = pc.equal(*unified(lists.flatten(), sought)).fill_null(False)
    found = np.bincount(parents[matches.to_numpy(zero_copy_only=False)], minlength=rows) > 0
    return pc.if_else(pc.or_(pc.is_null(lists), pc.is_null(item)), None, found)


FUNCTIONS = {
    "field": Function(_field, [RECORD], returns=_member),
    "list.len": Function(lambda lists: pc.cast(pc.list_value_length(lists), pa.int64()), [LIST]),
    "list.get": Function(_get, [LIST], returns=_item),
    "list.contains": Function(_contains, [LIST]),
    "list.join": Function(
        lambda lists, separator: pc.binary_join(lists, separator), [LIST], always
    ),
}
