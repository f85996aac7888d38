"""Schemas as a space keeps them: free of the user's classes, and able to gain optional fields."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.codecs import Codec, ListOf, MapOf, Pickled, Record
from raystorm.data.declarations import codec_for
from raystorm.data.record_classes import has_instances
from raystorm.data.schema import Schema, is_columnar
from raystorm.space.errors import SpaceError

_OBJECT = {b"raystorm": b"object"}


def to_text(schema: Schema) -> str:
    """An Arrow IPC schema that says what may be null, at every depth, and marks objects."""
    fields = [as_field(name, codec) for name, codec in schema.fields.items()]
    return base64.b64encode(pa.schema(fields).serialize()).decode()


def from_text(text: str) -> Schema:
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
    return Schema({field.name: _codec(field) for field in fields})


def merged(stored: Schema, declared: Schema, owner: str) -> Schema:
    """The stored fields, then any new ones. The two may differ only by optional fields."""
    check_readable(stored, declared, owner)
    for name, codec in stored.fields.items():
        if name not in declared.fields:
            if not codec.nullable:
                raise SpaceError(f"{owner} has a required field {name!r}, which {declared} lacks")
        elif declared.fields[name].nullable != codec.nullable:
            raise _mismatch(owner, name, codec, declared.fields[name])
    gained = {name: codec for name, codec in declared.fields.items() if name not in stored.fields}
    return Schema(stored.fields | gained)


def check_readable(stored: Schema, declared: Schema, owner: str) -> None:
    for name, codec in declared.fields.items():
        kept = stored.fields.get(name)
        if kept is None:
            if not codec.nullable:
                raise SpaceError(
                    f"{owner} has no field {name!r}; its fields are {stored}. A new field must "
                    f"be optional: declare it as `{codec.label} | None`"
                )
        elif kept.arrow != codec.arrow or (kept.nullable and not codec.nullable):
            raise _mismatch(owner, name, kept, codec)


def project(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The schema's columns, by name. One that the batch lacks is null, and a narrower is cast."""
    if batch.schema == schema:
        return batch
    present = set(batch.schema.names)
    columns = [
        _widened(batch[field.name], field.type)
        if field.name in present
        else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _widened(column: pa.Array, kind: pa.DataType) -> pa.Array:
    # Not safely, or an integer that a float must round would be an error.
    return column if column.type == kind else column.cast(kind, safe=False)


def as_batch(schema: Schema, data: Any) -> pa.RecordBatch:
    """A batch from one row, many rows, or anything that has columns."""
    if isinstance(data, Mapping):
        is_one_row = not any(_is_column(schema.fields.get(name), data[name]) for name in data)
    else:
        is_one_row = not is_columnar(data) and (
            isinstance(data, tuple | str | bytes)
            or has_instances(type(data))
            or not isinstance(data, Iterable)
        )
    return schema.rows_to_batch([data]) if is_one_row else schema.to_batch(data)


def _is_column(codec: Codec | None, value: Any) -> bool:
    if codec is None or isinstance(codec, Pickled):
        return False
    return isinstance(value, pa.Array | pa.ChunkedArray | np.ndarray) or (
        isinstance(value, list) and not isinstance(codec, ListOf)
    )


def label_of(codec: Codec) -> str:
    return f"{codec.label}{' | None' * codec.nullable}"


def _mismatch(owner: str, name: str, kept: Codec, declared: Codec) -> SpaceError:
    return SpaceError(f"field {name!r} of {owner} is {label_of(kept)}, not {label_of(declared)}")


def as_field(name: str, codec: Codec) -> pa.Field:
    kind = codec.storage
    if isinstance(codec, ListOf):
        kind = pa.list_(as_field("item", codec._item), codec._size)
    elif isinstance(codec, MapOf):
        key = as_field("key", codec._key).with_nullable(False)
        kind = pa.map_(key, as_field("value", codec._item))
    elif isinstance(codec, Record):
        kind = pa.struct([as_field(*member) for member in codec._fields.items()])
    return pa.field(name, kind, codec.nullable, _OBJECT if isinstance(codec, Pickled) else None)


def _codec(field: pa.Field) -> Codec:
    kind = field.type
    if field.metadata == _OBJECT:
        return Pickled()
    if pa.types.is_map(kind):
        return MapOf(_codec(kind.key_field), _codec(kind.item_field), field.nullable)
    if pa.types.is_struct(kind):
        return Record({member.name: _codec(member) for member in kind}, field.nullable)
    if pa.types.is_nested(kind):
        return ListOf(_codec(kind.value_field), field.nullable, getattr(kind, "list_size", -1))
    return codec_for(field)


def field_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
