"""Parses JSON lines to a schema.

ISO times are read, a missing optional key is null, and an extra key is ignored. Bytes are base64,
a timedelta is seconds, a Decimal is a number or text, and "NaN" and "Infinity" are floats. Nothing
here is ever unpickled.

Arrow parses a block at a time. It cannot say which line is bad, has no reading for dicts, bytes
or objects, and lets decimals overflow. A block with any of those is parsed line by line instead.
"""

import base64
import codecs
import datetime as dt
import io
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raystorm.data.codecs import Codec, ListOf, MapOf, Pickled, Record
from raystorm.data.schema import Schema
from raystorm.data.uniform_json import parse_uniform
from raystorm.errors import EmitError, InputError

#: Of an `object` value. Pickling or printing one much deeper would exhaust Python's stack.
MAX_NESTING = 256
_BLOCK_BYTES = 1 << 20
_FILLED_LINE = re.compile(rb"^[ \t\r]*[^ \t\r\n]", re.MULTILINE)
_types = pa.types


class DecodeError(InputError):
    """A line is not a row of the schema."""

    def __init__(self, line: int, problem: str, field: str | None = None) -> None:
        super().__init__(line, problem, field)
        self.line, self.problem, self.field = line, problem, field

    def __str__(self) -> str:
        field = "" if self.field is None else f"field {self.field!r} "
        return f"line {self.line}: {field}{self.problem}"


class JsonLines:
    """Make one for a schema, and use it from any thread."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # Each field has a cost for each block, so a block of wide rows must not hold too few.
        self._block_bytes = max(_BLOCK_BYTES, len(schema.names) << 12)
        self._record = Record(schema.fields, nullable=False)
        parsed = _parsed_type(self._record.arrow)
        self._options = parsed and pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(parsed), unexpected_field_behavior="ignore"
        )

    def decode(self, data: bytes, *, first_line: int = 1) -> pa.RecordBatch:
        """A row for each line that is not blank, or `DecodeError` for the first bad one."""
        return self._schema.concat(list(self.batches(data, first_line=first_line)))

    def batches(self, data: bytes, *, first_line: int = 1) -> Iterator[pa.RecordBatch]:
        """The same rows, about a megabyte at a time."""
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DecodeError(first_line, "the text is UTF-16; save it as UTF-8")
        start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        while start < len(data):
            stop = data.find(b"\n", start + self._block_bytes) + 1 or len(data)
            block = data[start:stop]
            if batch := self._by_column(block):
                lines = len(batch)
            else:
                lines, rows = _lines_and_rows(block)
                batch = self._by_block(block, rows) or self._by_line(block, first_line)
            yield batch
            start, first_line = stop, first_line + lines

    def _by_column(self, block: bytes) -> pa.RecordBatch | None:
        parsed = self._options and parse_uniform(block, self._options.explicit_schema)
        return parsed and self._conformed(parsed)

    def _by_block(self, block: bytes, rows: int) -> pa.RecordBatch | None:
        # Arrow crashes on a block that starts with `null`.
        if not self._options or not block.lstrip().startswith(b"{"):
            return None
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        try:
            [batch] = pyarrow.json.read_json(pa.py_buffer(block), whole, self._options).to_batches()
        except (pa.ArrowException, ValueError):
            return None
        # Arrow takes no notice of where lines end, so its rows are counted against them.
        return self._conformed(batch) if len(batch) == rows else None

    def _conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch | None:
        try:
            batch.validate(full=True)
            batch = batch.cast(self._schema.arrow)
        except (pa.ArrowException, ValueError):
            return None
        complete = all(map(_is_complete, batch.columns, self._schema.fields.values()))
        return batch if complete else None

    def _by_line(self, block: bytes, first_line: int) -> pa.RecordBatch:
        columns: dict[str, list[Any]] = {name: [] for name in self._schema.names}
        for number, line in enumerate(io.BytesIO(block), first_line):
            if line.isspace():
                continue
            members = _object_on(line, number)
            for name, codec in self._schema.fields.items():
                try:
                    if name in members:
                        columns[name].append(_checked(members[name], codec))
                    elif codec.is_required:
                        raise EmitError("is missing")
                    else:
                        columns[name].append(codec.default and codec.check(codec.default.make()))
                except EmitError as error:
                    raise DecodeError(number, str(error), name) from None
                except RecursionError:
                    raise DecodeError(number, "is nested too deeply", name) from None
        arrays = [codec.checked_to_array(columns[n]) for n, codec in self._schema.fields.items()]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema.arrow)


def read_column(values: Sequence[Any], codec: Codec) -> pa.Array:
    """A column from values that are of the field's type, or stand for it as they would in JSON."""
    try:
        return codec.to_array(values)
    except EmitError:
        return codec.checked_to_array([_checked(_with_digits(value), codec) for value in values])


def _lines_and_rows(block: bytes) -> tuple[int, int]:
    octets = np.frombuffer(block, np.uint8)
    later_starts = octets[1:][octets[:-1] == ord("\n")]
    lines, is_tidy = len(later_starts) + 1, (later_starts == ord("{")).all()
    return lines, lines if is_tidy else len(_FILLED_LINE.findall(block))


def _with_digits(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_digits, value))
    if isinstance(value, dict):
        return {key: _with_digits(item) for key, item in value.items()}
    return _Fraction(repr(value)) if type(value) is float else value


class _Fraction(float):
    """A JSON number that keeps its digits, in case a Decimal is wanted."""

    __slots__ = ("digits",)

    def __init__(self, digits: str) -> None:
        self.digits = digits


def _object_on(line: bytes, number: int) -> dict[str, Any]:
    if line.lstrip().startswith(b"["):
        raise DecodeError(number, "each line is a JSON object, not an array")
    try:
        members = json.loads(line.decode().removeprefix("\ufeff"), parse_float=_Fraction)
    except UnicodeDecodeError:
        raise DecodeError(number, "the text is not UTF-8") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise DecodeError(number, f"not JSON: {problem} at column {error.pos + 1}") from None
    except (ValueError, RecursionError):
        raise DecodeError(number, "a number is too long, or the nesting too deep") from None
    if not isinstance(members, dict):
        raise DecodeError(number, f"each line is a JSON object, not {reprlib.repr(members)}")
    return members


def _parsed_type(kind: pa.DataType) -> pa.DataType | None:
    """What Arrow should parse for this type, or None if it cannot."""
    if _types.is_struct(kind):
        members = [(field.name, _parsed_type(field.type)) for field in kind]
        return None if any(member is None for _, member in members) else pa.struct(members)
    if _types.is_list(kind):
        item = _parsed_type(kind.value_type)
        return None if item is None else pa.list_(item)
    if _types.is_timestamp(kind) or _types.is_date(kind):
        # Arrow's cast insists on a time zone where one is due, and its JSON parser does not.
        return pa.string()
    plain = (_types.is_string, _types.is_boolean, _types.is_integer)
    return kind if _types.is_float64(kind) or any(is_a(kind) for is_a in plain) else None


def _is_complete(column: pa.Array, codec: Codec) -> bool:
    """Whether it has nulls only where they are allowed, and no year that Python lacks."""
    if column.null_count and (codec.default or not codec.nullable):
        return False
    if isinstance(codec, ListOf):
        return _is_complete(column.flatten(), codec._item)
    if isinstance(codec, Record):
        return all(map(_is_complete, column.drop_null().flatten(), codec._fields.values()))
    return is_in_calendar(column)


def is_in_calendar(column: pa.Array) -> bool:
    """Arrow also reads the years 0 and 10000, and a row with one could not be given to row code."""
    if _types.is_timestamp(column.type) or _types.is_date(column.type):
        try:
            pc.min_max(column).as_py()
        except (OverflowError, ValueError):
            return False
    return True


def _checked(value: Any, codec: Codec) -> Any:
    """What `codec.check` would give for the Python value that this JSON value stands for."""
    if value is None:
        if not codec.nullable:
            raise EmitError("cannot be null")
        return None
    if isinstance(codec, Pickled):
        _check_nesting(value)
        return codec.check(json.loads(json.dumps(value)))
    if isinstance(codec, ListOf) and isinstance(value, list) and codec._size in (-1, len(value)):
        return [_checked(item, codec._item) for item in value]
    if isinstance(codec, MapOf) and isinstance(value, dict):
        return [(_key(key, codec._key), _checked(item, codec._item)) for key, item in value.items()]
    if isinstance(codec, Record) and isinstance(value, dict):
        return {name: _member(value, name, member) for name, member in codec._fields.items()}
    try:
        return codec.check(_scalar(value, codec.arrow))
    except (ValueError, ArithmeticError):
        raise EmitError(f"is declared {codec.label} but got {reprlib.repr(value)}") from None


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (nested := [each for each in level if isinstance(each, list | dict)]):
            return
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    raise EmitError(f"is nested more than {MAX_NESTING} levels deep")


def _member(record: dict[str, Any], name: str, codec: Codec) -> Any:
    try:
        return _checked(record.get(name), codec)
    except EmitError as error:
        raise EmitError(f"has a member {name!r} that {error}") from None


def _key(text: str, codec: Codec) -> Any:
    """JSON writes every key as text."""
    kind = codec.arrow
    if not (_types.is_integer(kind) or _types.is_floating(kind) or _types.is_boolean(kind)):
        return _checked(text, codec)
    try:
        return _checked(json.loads(text), codec)
    except ValueError:
        raise EmitError(f"has keys of type {codec.label} but got {reprlib.repr(text)}") from None


def _scalar(value: Any, kind: pa.DataType) -> Any:
    if type(value) in (int, float, _Fraction):
        if _types.is_decimal(kind):
            return Decimal(getattr(value, "digits", value))
        if _types.is_duration(kind):
            dt.timedelta(seconds=value)  # raises at once, where rounding 1e999999 takes minutes
            return dt.timedelta(
                microseconds=round(Decimal(getattr(value, "digits", value)) * 10**6)
            )
        if _types.is_floating(kind):
            return pa.scalar(float(value), kind).as_py()
        if type(value) is int:
            return value
        # Data frames write whole numbers as 41.0.
        is_whole = value.is_integer() and Decimal(value.digits) == int(value)
        return int(value) if is_whole and _types.is_integer(kind) else float(value)
    if type(value) is not str or _types.is_string(kind):
        return value
    if _types.is_floating(kind) and value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    if _types.is_timestamp(kind):
        if kind.unit == "ns":
            return pa.scalar(value).cast(kind).as_py()
        time = dt.datetime.fromisoformat(value)
        if kind.tz and time.tzinfo is None:
            raise EmitError(f"needs a time zone, such as Z or +02:00, after {value!r}")
        return time
    if _types.is_date(kind):
        return dt.date.fromisoformat(value)
    if _types.is_time(kind):
        return dt.time.fromisoformat(value)
    if _types.is_decimal(kind):
        return Decimal(value)
    if _types.is_binary(kind) or _types.is_large_binary(kind) or _types.is_fixed_size_binary(kind):
        return base64.b64decode(value, validate=True)
    return value
