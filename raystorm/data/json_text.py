"""Writes columns as JSON text, in the forms that `decoding` reads back."""

import base64
import datetime as dt
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.record_classes import as_dict, has_instances
from raystorm.data.subsets import plain_value
from raystorm.errors import EmitError

_types = pa.types
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in (ord("\\"), ord('"'), *range(32))}


def json_objects(batch: pa.RecordBatch, end: str = "\n") -> pa.Buffer:
    """One object for each row, each followed by `end`."""
    parts: list[Any] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        parts += ["," if parts else "{", json.dumps(name, ensure_ascii=False), ":"]
        parts += _pieces(column)
    return text_of(_join([*parts, "}" + end]))


def json_values(column: pa.Array) -> pa.StringArray:
    return _join(_pieces(column))


def text_of(strings: pa.StringArray) -> pa.Buffer:
    """All the strings, end to end."""
    _, offsets, data = strings.buffers()
    if not len(strings) or data is None:
        return pa.py_buffer(b"")
    bounds = np.frombuffer(offsets, np.int32)
    return data[int(bounds[strings.offset]) : int(bounds[strings.offset + len(strings)])]


def dumps(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))


def iso_times(column: pa.Array) -> pa.StringArray:
    # Arrow's cast is several times as fast without a zone, and its numbers are UTC in any case.
    text = column.view(pa.timestamp(column.type.unit)).cast(pa.string())
    text = pc.replace_substring(text, " ", "T")
    return _join([text, "Z"]) if column.type.tz else text


def _pieces(column: pa.Array) -> list[Any]:
    """Strings and columns that give each value's JSON when they are joined."""
    kind = column.type
    if _types.is_string(kind):
        pieces = ['"', _escaped(column), '"']
    elif _types.is_timestamp(kind):
        pieces = ['"', iso_times(column), '"']
    elif _types.is_date(kind) or _types.is_time(kind):
        pieces = ['"', column.cast(pa.string()), '"']
    elif _types.is_integer(kind) or _types.is_boolean(kind):
        pieces = [column.cast(pa.string())]
    elif _types.is_float64(kind) and pc.all(pc.is_finite(column)).as_py():
        text = column.cast(pa.string())
        # 2.0 stays a float for readers that infer types.
        pieces = [text, pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), ".0", "")]
    else:
        values = column.to_pylist(maps_as_pydicts="strict")
        return [pa.array(map(dumps, values), pa.string())]
    return [_join(pieces).fill_null("null")] if column.null_count else pieces


def _escaped(column: pa.StringArray) -> pa.StringArray:
    octets = np.frombuffer(text_of(column), np.uint8)
    present = set(np.unique(octets[(octets < 32) | (octets == ord('"')) | (octets == ord("\\"))]))
    for code, escape in _ESCAPES.items():
        if code in present:
            column = pc.replace_substring(column, chr(code), escape)
    return column


def _join(parts: Sequence[Any]) -> pa.StringArray:
    merged: list[Any] = []
    for part in parts:
        if merged and isinstance(part, str) and isinstance(merged[-1], str):
            merged[-1] += part
        else:
            merged.append(part)
    return merged[0] if len(merged) == 1 else pc.binary_join_element_wise(*merged, "")


def _plain(value: Any) -> Any:
    match value := plain_value(value):
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | str() | int() | float():
            return value
        case list() | tuple():
            return list(map(_plain, value))
        case dict():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case dt.date() | dt.time():
            return value.isoformat()
        case dt.timedelta():
            seconds = Decimal(value // value.resolution).scaleb(-6)
            # Over centuries, a float would lose the microseconds.
            return float(seconds) if Decimal(repr(float(seconds))) == seconds else str(seconds)
        case Decimal():
            digits = f"{value:f}"
            return digits.rstrip("0").removesuffix(".") if "." in digits else digits
        case bytes():
            return base64.b64encode(value).decode()
    if has_instances(type(value)):
        return _plain(as_dict(value))
    raise EmitError(f"a {type(value).__name__} cannot be written as JSON")
