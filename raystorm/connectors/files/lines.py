"""Cuts a stream of UTF-8 into batches of lines, in bounded memory.

As with Python's `open`, a line ends with LF, CRLF or a CR alone.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raystorm.connectors.files.compression import DAMAGE
from raystorm.connectors.files.encodings import Encoding
from raystorm.connectors.files.storage import outages
from raystorm.data.batches import Indices
from raystorm.errors import DefinitionError, InputError

#: The most that is read at a time, unless one line is longer.
READ_BYTES = 4 << 20
#: How much of its start is looked at to tell an input's encoding.
HEAD_BYTES = 16
# Temporaries for this much text stay in the processor's cache.
_BLOCK_BYTES = 1 << 17
_SMALLEST_READ_BYTES = 4 << 10
# Arrow's strings stop at 2 GiB a batch, and `errors` can make a line four times as long.
_HIGHEST_LINE_LIMIT = 256 << 20


@dataclass(frozen=True)
class LineFormat:
    encoding: Encoding
    max_line_bytes: int

    def __post_init__(self) -> None:
        if not 0 < self.max_line_bytes <= _HIGHEST_LINE_LIMIT:
            raise DefinitionError(f"max_line_bytes is from 1 to {_HIGHEST_LINE_LIMIT:,}")


class Lines(NamedTuple):
    #: Their bytes, line ends included.
    raw: memoryview
    #: Where each ends in `raw`.
    ends: Indices
    #: Where the first starts in its input.
    offset: int
    #: The input's own, for its `errors` and for messages.
    encoding: Encoding
    #: Whether they are just the line end of a line that was passed on without it.
    is_late_end: bool = False

    @property
    def text(self) -> pa.StringArray:
        """Less their line ends."""
        raw, ends = self.raw, self.ends
        try:
            _strings(raw, np.array([0, len(raw)], np.int32)).validate(full=True)
        except pa.ArrowInvalid:
            lines = bytes(raw).splitlines()[self.is_late_end :]
            try:
                str(raw, "utf-8", self.encoding.errors)  # Python's error says where
            except UnicodeDecodeError as error:
                raise self.encoding.refusal(bytes(raw), error, self.offset) from None
            return pa.array(
                [line.decode(errors=self.encoding.errors) for line in lines], pa.string()
            )
        octets = np.frombuffer(raw, np.uint8)
        # Lines and their line ends take turns in these offsets.
        offsets = np.zeros(2 * len(ends) + 1, np.int32)
        offsets[2::2] = ends
        stops = ends - (octets[ends - 1] == ord("\n"))
        stops -= (stops > offsets[:-1:2]) & (octets[stops - 1] == ord("\r"))
        offsets[1::2] = stops
        wanted = np.arange(2 * self.is_late_end, 2 * len(ends), 2, dtype=np.int32)
        return _strings(raw, offsets).take(wanted)


class LineCutter:
    """`read(size)` gives up to so many bytes, and none only at the end of what there is."""

    def __init__(
        self, read: Callable[[int], bytes], encoding: Encoding, offset: int, max_line_bytes: int
    ) -> None:
        self._read = read
        self._encoding = encoding
        self._max_line_bytes = max_line_bytes
        #: Where the next line starts.
        self.offset = offset
        self._data = b""
        #: How much of the data has been passed on, and where in it the other whole lines end.
        self._taken = 0
        self._ends: Indices = np.zeros(0, np.intp)
        self._line_bytes = 128.0

    def next(self, max_rows: int, *, follow: bool, stop: float = math.inf) -> Lines | None:
        """Lines that start before `stop`. With `follow`, an unfinished last one is held back."""
        expected = min(max_rows * self._line_bytes, stop - self.offset)
        self._fill(int(min(expected + _SMALLEST_READ_BYTES, READ_BYTES)))
        rest, ends = memoryview(self._data)[self._taken :], self._ends[:max_rows] - self._taken
        if not len(ends):
            if follow or not rest:
                return None
            ends = np.array([len(rest)])
        if ends[-1] > stop - self.offset:
            ends = ends[: np.searchsorted(ends, stop - self.offset) + 1]
        size = int(ends[-1])
        if size > self._max_line_bytes:
            self._check_lengths(ends)
        lines = Lines(rest[:size], ends, self.offset, self._encoding)
        self._taken, self._ends = self._taken + size, self._ends[len(ends) :]
        if not len(self._ends):
            # Copied, so that a followed file that has gone quiet holds on to nothing more.
            self._data, self._taken, self._ends = bytes(rest[size:]), 0, self._ends.copy()
        self._line_bytes = size / len(ends)
        self.offset += size
        return lines

    def starts_with(self, prefix: bytes) -> bool:
        """Whether the next line does."""
        self._fill(_SMALLEST_READ_BYTES)
        return self._data.startswith(prefix, self._taken)

    def _fill(self, wanted_bytes: int) -> None:
        """Read until there is a whole line or nothing more."""
        while not len(self._ends):
            size = len(self._data)
            self._check_lengths(np.array([size]))
            # Doubling keeps the search for the end of a long line linear.
            more = self._read(max(wanted_bytes, min(size, self._max_line_bytes + 1 - size)))
            if not more:
                return
            self._data += more
            self._ends = self._find_ends(self._data)

    def _find_ends(self, data: bytes) -> Indices:
        return line_ends(data)

    def _check_lengths(self, ends: Indices) -> None:
        lengths = np.diff(ends, prepend=0)
        line = lengths.argmax()
        if lengths[line] > self._max_line_bytes:
            raise InputError(
                f"the line at byte {self.offset + ends[line] - lengths[line]:,} is longer than "
                f"the limit of {self._max_line_bytes:,} bytes"
            )


def line_ends(data: bytes) -> Indices:
    """The offset just past each line end. A last CR is none yet, since an LF may follow."""
    octets, has_cr = np.frombuffer(data, np.uint8), b"\r" in data
    ends = [np.zeros(0, np.intp)]
    for start in range(0, len(octets), _BLOCK_BYTES):
        block = octets[start : start + _BLOCK_BYTES + 1]
        is_end = block == ord("\n")
        if has_cr:
            is_end[:-1] |= (block[:-1] == ord("\r")) & ~is_end[1:]
        ends.append(np.flatnonzero(is_end[:_BLOCK_BYTES]) + (start + 1))
    return np.concatenate(ends)


def _strings(data: memoryview, offsets: Indices) -> pa.StringArray:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever is wrong with an input into one line that names it."""
    try:
        with outages(name):
            yield
    except (InputError, EOFError, *DAMAGE) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name!r}: {cause}") from None
