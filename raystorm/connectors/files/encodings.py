"""Finds line ends in encoded text, and turns whole lines into Arrow strings.

Lines are cut before they are decoded, so a position in a file is a plain count of bytes. As with
Python's `open`, a line ends with LF, CRLF or a CR alone.
"""

import codecs
from typing import Self

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.errors import DefinitionError, InputError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_STATEFUL = ("iso2022", "hz", "utf-7", "idna", "punycode", "unicode-escape", "raw-unicode-escape")
# Temporaries for this much text stay in the processor's cache.
_BLOCK_UNITS = 1 << 17
_HINT = "name its encoding if it is text"


class Encoding:
    def __init__(self, name: str) -> None:
        try:
            "".encode(name)
        except (LookupError, ValueError):
            raise DefinitionError(f"{name!r} is not a known text encoding") from None
        name = codecs.lookup(name).name
        if name.startswith(_STATEFUL):
            raise DefinitionError(f"{name} cannot be read a line at a time; convert it to UTF-8")
        self.name = _WITHOUT_MARK.get(name, name)
        self.lf, self.cr = "\n".encode(self.name), "\r".encode(self.name)
        #: The size of a code unit in bytes. Lines start at multiples of it.
        self.width = len(self.lf)
        self._unit = np.dtype(f"u{self.width}")
        self._lf_unit, self._cr_unit = np.frombuffer(self.lf + self.cr, self._unit)

    @staticmethod
    def is_told_by(head: bytes) -> bool:
        """Whether enough of an input has come to know if it has a byte-order mark or is gzipped."""
        return len(head) >= max(map(len, _MARKS)) or b"\n" in head

    def for_file(self, head: bytes) -> tuple[Self, int]:
        """The encoding of a file that starts so, and the size of its byte-order mark."""
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return type(self)(name), len(mark)
        # Such text is also valid in most other encodings, so it would be misread without a word.
        for order, zeros, letters in ("le", head[1::2], head[::2]), ("be", head[::2], head[1::2]):
            if self.width == 1 and len(zeros) >= 4 and not any(zeros) and all(letters):
                raise InputError(f"it looks like utf-16-{order}, not {self.name}; {_HINT}")
        return self, 0

    def line_ends(self, data: bytes) -> Indices:
        """The offset just past each line end. A last CR is none yet, since an LF may follow."""
        units = np.frombuffer(data, self._unit, len(data) // self.width)
        has_cr = self.cr in data
        ends = [np.zeros(0, np.intp)]
        for start in range(0, len(units), _BLOCK_UNITS):
            block = units[start : start + _BLOCK_UNITS + 1]
            is_end = block == self._lf_unit
            if has_cr:
                is_end[:-1] |= (block[:-1] == self._cr_unit) & ~is_end[1:]
            ends.append(np.flatnonzero(is_end[:_BLOCK_UNITS]) + (start + 1))
        return np.concatenate(ends) * self.width

    def decode(self, data: memoryview, ends: Indices, offset: int) -> pa.StringArray:
        """The lines that end at `ends`, less their line ends. `data` was found at `offset`."""
        try:
            if self.name == "utf-8":
                return _strings(data, ends)
            text = str(data, self.name).encode()
        except UnicodeDecodeError as error:
            found = f"0x{data[error.start]:02x} at byte {offset + error.start:,}"
            raise InputError(f"{found} is not valid {self.name}; {_HINT}") from None
        ends = np.append(_UTF8.line_ends(text)[: len(ends) - 1], len(text))
        return _strings(memoryview(text), ends)


_UTF8 = Encoding("utf-8")


def _strings(data: memoryview, ends: Indices) -> pa.StringArray:
    try:
        _cut(data, np.array([0, len(data)], np.int32)).validate(full=True)
    except pa.ArrowInvalid:
        str(data, "utf-8")  # Python's error, unlike Arrow's, says where.
        raise
    octets = np.frombuffer(data, np.uint8)
    # Lines and their line ends take turns in these offsets.
    offsets = np.zeros(2 * len(ends) + 1, np.int32)
    offsets[2::2] = ends
    stops = ends - (octets[ends - 1] == ord("\n"))
    stops -= (stops > offsets[:-1:2]) & (octets[stops - 1] == ord("\r"))
    offsets[1::2] = stops
    return _cut(data, offsets).take(np.arange(0, 2 * len(ends), 2, dtype=np.int32))


def _cut(data: memoryview, offsets: Indices) -> pa.StringArray:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
