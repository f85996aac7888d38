"""Reads the body of `POST /api/pageviews`: one object, an array, or JSON lines.

Arrow reads a large body, at a fixed cost that a single view cannot bear. A small body is read
row by row, and so is a bad one, to say what is wrong with it.
"""

import codecs
import json
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import raystorm as rs

from .store import LONGEST_FIELD, VIEW

View = tuple[str | None, ...]

_LARGE_BYTES = 8192
_LINES = rs.JsonLines(rs.Schema.of(VIEW))
_ARRAY = rs.JsonLines(rs.Schema.of({"rows": list[list[VIEW]]}))  # type: ignore[valid-type]
_HALF_PAIR = re.compile("[\ud800-\udfff]")
_JSON_TYPES = {dict: "an object", list: "an array", bool: "true or false", str: "text"}


class BadBodyError(rs.InputError):
    def __init__(self, problem: str, row: int | None = None, field: str | None = None) -> None:
        where = "" if row is None else f"row {row}: "
        super().__init__(where + (problem if field is None else f"field {field!r} {problem}"))
        self.row, self.field = row, field


def read(body: bytes) -> pa.RecordBatch | list[View]:
    """The views, with the fields of `VIEW`. Raises `BadBodyError` if any is bad."""
    if len(body) >= _LARGE_BYTES and (batch := _read_whole(body)) is not None:
        return batch
    return [_checked(value, row) for row, value in _values(body)]


def _read_whole(body: bytes) -> pa.RecordBatch | None:
    text = body.removeprefix(codecs.BOM_UTF8).strip()
    try:
        if text.startswith(b"["):
            # A tab is white space wherever a line break is, and as wrong inside a string.
            [[rows]] = _ARRAY.decode(b'{"rows":[%b]}' % text.replace(b"\n", b"\t"))["rows"]
            batch = pa.RecordBatch.from_struct_array(rows.values)
        else:
            batch = _LINES.decode(text)
    except (rs.InputError, ValueError):
        return None
    longest = max(pc.max(pc.binary_length(column)).as_py() or 0 for column in batch.columns)
    has_pages = pc.min(pc.binary_length(batch["page"])).as_py()
    return batch if has_pages and longest <= LONGEST_FIELD else None


def _values(body: bytes) -> list[tuple[int, Any]]:
    """Each JSON value and its row. The rows of JSON lines are its lines."""
    try:
        text = body.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        row = body.count(b"\n", 0, error.start) + 1
        raise BadBodyError(f"line {row} is not UTF-8; send the body as UTF-8") from None
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text.strip():
            raise BadBodyError("the body is empty; send a JSON object with a 'page'") from None
        if text.lstrip().startswith(("[", "{\n", "{\r")):
            raise BadBodyError(f"the body is not JSON: {error}") from None
        lines = enumerate(text.split("\n"), 1)
        return [(row, _parsed(line, row)) for row, line in lines if line.strip()]
    return list(enumerate(whole, 1)) if type(whole) is list else [(1, whole)]


def _parsed(line: str, row: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise BadBodyError(f"not JSON: {problem} at column {error.colno}", row) from None
    except (ValueError, RecursionError):
        raise BadBodyError("a number is too long, or the nesting too deep", row) from None


def _checked(members: Any, row: int) -> View:
    if type(members) is not dict:
        raise BadBodyError(f"a view is an object, not {_kind(members)}", row)
    view = list(map(members.get, VIEW))
    for index, (field, value) in enumerate(zip(VIEW, view, strict=True)):
        if value is None:
            continue
        if type(value) is not str:
            raise BadBodyError(f"is text, not {_kind(value)}", row, field)
        # Half of an emoji becomes U+FFFD, as it does in a large body.
        text = view[index] = value if value.isascii() else _HALF_PAIR.sub("\ufffd", value)
        if len(text.encode()) > LONGEST_FIELD:
            raise BadBodyError(f"is longer than {LONGEST_FIELD} bytes", row, field)
    if not members.get("page"):
        raise BadBodyError("is missing or empty", row, "page")
    return tuple(view)


def _kind(value: Any) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "a number")
