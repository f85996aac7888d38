"""The JSON reader of arrow-rs, made safe for any input.

It builds only the fields that it is asked for, in two thirds of pyarrow's time. It overlooks
stray commas and takes no notice of where lines end. Its faults are worked around here, and each has
a case in `tests/data/test_decoding.py`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import arro3.io
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.json

from raystorm.data.conversion import EXACT_FLOATS

#: The work for so many rows stays in the processor's cache.
_BATCH_ROWS = 2048
#: The parser recurses to word an error, and overflows an 8 MiB stack at about 100,000 levels.
_MAX_BRACKETS = 1 << 15
#: Larger temporaries are mapped afresh each time, which costs several times as much as the scan.
_SCAN_BYTES = 96 << 10
_FILLED_LINE = re.compile(rb"^[ \t\r]*[^ \t\r\n]", re.MULTILINE)
_SURROGATES = re.compile(
    rb"\\(?:\\|(u[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2})|u[dD][89a-fA-F]H{2}())".replace(
        b"H", b"[0-9a-fA-F]"
    )
)


def parse(block: bytes, schema: pa.Schema) -> pa.Table | None:
    """A row for each object in what `without_surrogates` gave, or None if any does not fit."""
    # It would cut 1.5 to 1 for an integer, and some exponents abort its parser of decimals.
    if any(map(_has_integers, schema.types)):
        return _parse_with_pyarrow(block, schema)
    # An error that quotes a NUL aborts the process.
    if b"\0" in block or (b"\\" in block and b"\\u0000" in block):
        return None
    # The two opening brackets differ in one bit.
    brackets = sum(np.count_nonzero(piece | 0x20 == ord("{")) for piece in _pieces(block))
    if brackets > _MAX_BRACKETS:
        return _parse_in_halves(block, schema)
    try:
        return pa.table(arro3.io.read_json(block, schema, batch_size=_BATCH_ROWS))
    except pa.ArrowException:
        return None


def _has_integers(kind: pa.DataType) -> bool:
    members = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_integer(kind) or any(map(_has_integers, members))


def _parse_with_pyarrow(block: bytes, schema: pa.Schema) -> pa.Table | None:
    # It crashes on a block that starts with `null`.
    if not block.lstrip().startswith(b"{"):
        return None
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    fields = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.py_buffer(block), whole, fields)
        table.validate(full=True)
    except (pa.ArrowException, ValueError):
        return None
    return table


def _parse_in_halves(block: bytes, schema: pa.Schema) -> pa.Table | None:
    middle = len(block) // 2
    if not (cut := block.find(b"\n", middle, -1) + 1 or block.rfind(b"\n", 0, middle) + 1):
        return None
    halves = [parse(half, schema) for half in (block[:cut], block[cut:])]
    return None if any(half is None for half in halves) else pa.concat_tables(halves)


def lines_and_rows(block: bytes) -> tuple[int, int]:
    """How many lines it has, and how many of them are not blank."""
    lines = tidy = 0
    view = memoryview(block)
    for piece, following in zip(_pieces(view[:-1]), _pieces(view[1:]), strict=True):
        breaks = piece == ord("\n")
        lines += int(np.count_nonzero(breaks))
        tidy += int(np.count_nonzero(breaks & (following == ord("{"))))
    is_tidy = tidy == lines and block.startswith(b"{")
    return lines + 1, lines + 1 if is_tidy else len(_FILLED_LINE.findall(block))


def _pieces(data: bytes | memoryview) -> Iterator[npt.NDArray[np.uint8]]:
    octets = np.frombuffer(data, np.uint8)
    return (octets[start : start + _SCAN_BYTES] for start in range(0, len(octets), _SCAN_BYTES))


def number_type(kind: pa.DataType, sample: list[Any]) -> pa.DataType:
    """What to parse for a field of numbers: floats, unless they would lose digits."""
    is_large = any(type(value) is int and abs(value) >= EXACT_FLOATS // 2 for value in sample)
    if not is_large or pa.types.is_floating(kind):
        return pa.float64()
    return kind if pa.types.is_integer(kind) else pa.int64()


def without_surrogates(block: bytes) -> bytes:
    """Writes escaped pairs as UTF-8, and half a pair, as in text cut inside an emoji, as U+FFFD.

    The parser refuses a half, and reads some pairs beyond U+1FFFF as other characters.
    """
    return _SURROGATES.sub(_unescaped, block) if b"\\" in block else block


def _unescaped(found: re.Match[bytes]) -> bytes:
    if found[1]:
        return str(json.loads(b'"%b"' % found[0])).encode()
    return found[0] if found[2] is None else "\ufffd".encode()
