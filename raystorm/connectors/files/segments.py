"""Reads the lines of one segment of a file, and can resume there in any later run.

Segment k has the lines that start in the k-th run of `SEGMENT_BYTES`. So segments depend on
nothing but the file, and one that has grown only has more of them. A gzipped file is one segment,
unless it was plain when it was first seen.

A position is `[offset, digest]`: where the next line starts, and a hash of the segment up to
there. Opening at a position hashes those bytes again, which shows any change to them. A file
that was found to have no line yet is at `[]`, which tells a later run that it was begun.
"""

import math

import pyarrow as pa
import xxhash

from raystorm.connectors.files.encodings import Encoding
from raystorm.connectors.files.file_bytes import (
    ChangedError,
    GzipBytes,
    GzippedError,
    InputFile,
    PlainBytes,
)
from raystorm.connectors.files.lines import (
    HEAD_BYTES,
    READ_BYTES,
    LineCutter,
    LineFormat,
    Lines,
    reading,
)
from raystorm.errors import InputError
from raystorm.topology.sources import Position, Reader

#: Stored positions depend on this, so it never changes.
SEGMENT_BYTES = 8 << 20
_SEARCH_BYTES = 64 << 10


def segments_of(file: InputFile, size: int, *, follow: bool) -> range:
    if size >= SEGMENT_BYTES // 2 and _is_one_piece(file):
        size = 0
    # A growing file's next segment is named early, so that it has a reader when lines reach it.
    size += SEGMENT_BYTES // 2 if follow else 0
    return range(size // SEGMENT_BYTES + 1)


def unread_bytes(file: InputFile, index: int, position: Position) -> int | None:
    """None for a gzipped file, whose length shows only when it is read."""
    if _is_one_piece(file):
        return None
    start = index * SEGMENT_BYTES
    end = min(file.plain_bytes or file.size(), start + SEGMENT_BYTES)
    return max(end - (position[0] if position else start), 0)


def _is_one_piece(file: InputFile) -> bool:
    return file.is_gzip() and file.plain_bytes is None


class SegmentReader(Reader):
    """Gives lines. A reader of records overrides `_to_batch`."""

    #: Whether a file is one segment, even if it is not gzipped.
    _reads_whole_files = False

    def __init__(
        self,
        file: InputFile,
        index: int,
        position: Position,
        line_format: LineFormat,
        *,
        follow: bool,
    ) -> None:
        self.position = position
        self._file = file
        self._index = index
        self._format = line_format
        self._follow = self._awaits_a_lost_file = follow
        self._bytes: PlainBytes | GzipBytes = PlainBytes(file)
        self._encoding = line_format.encoding
        self._cutter: LineCutter | None = None
        self._digest = xxhash.xxh3_64()
        #: Lines that start here or later belong to the next segment.
        self._stop = math.inf if self._reads_whole_files else (index + 1) * SEGMENT_BYTES
        #: Bytes from here on are out of sight, during a replay.
        self._horizon = math.inf
        #: The last code unit that was passed on, or None before the first.
        self._last_unit: bytes | None = None

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        self._file.can_wait = self._awaits_a_lost_file and until is None
        with reading(self._file.path):
            try:
                lines = self._next(max_rows, until)
            except GzippedError:
                self._cutter = None
                return self.read(max_rows, until)
            except ChangedError:
                # The copy may end before what was read ahead from the original.
                if self._cutter is None or until is not None or not self._file.is_copy:
                    raise
                self._cutter = None
                return self.read(max_rows, until)
            except FileNotFoundError:
                if not self._file.can_wait:
                    raise
                self.ended = self._file.is_forgotten
                return None
            return None if lines is None else self._to_batch(lines)

    def close(self) -> None:
        self._bytes.close()

    def _to_batch(self, lines: Lines) -> pa.RecordBatch:
        return pa.record_batch([lines.text], names=["line"])

    def _after_heading(self, start: int) -> int | None:
        """Where the first record starts, or None if that is not yet known."""
        return start

    def _next(self, max_rows: int, until: Position) -> Lines | None:
        if until is not None and until in (self.position, []):
            self.position = until
            return None
        if self._cutter is None and until is None and self._is_sealed():
            self.ended = True
            return None
        horizon = math.inf if until is None else until[0]
        cutter = self._cutter = self._cutter or self._open()
        if cutter is not None and horizon < self._bytes.offset:
            cutter = self._cutter = self._cutter_at(cutter.offset)
        self._horizon = horizon
        follow = self._follow and until is None
        lines = None if cutter is None else self._cut(cutter, max_rows, follow=follow)
        if until is None:
            if self.position is None and not self._index:
                self.position = []
            self.ended = lines is None and (not self._follow or self._is_complete())
        elif self.position != until and (lines is None or self.position[0] >= horizon):
            raise ChangedError
        return lines

    def _is_sealed(self) -> bool:
        """Read to its end and then gzipped, or read past the end of the copy that replaced it."""
        if not self.position:
            return False
        # To check a gzipped segment would unpack all that comes before it.
        if (size := self._file.plain_bytes) is not None:
            return bool(self.position[0] >= min(self._stop, size))
        is_plain_copy = self._file.is_copy and not self._file.is_gzip()
        return is_plain_copy and self.position[0] > self._file.size()

    def _is_complete(self) -> bool:
        return self._last_unit == self._encoding.lf and self.position[0] >= self._stop

    def _cut(self, cutter: LineCutter, max_rows: int, *, follow: bool) -> Lines | None:
        # A last line that had no line end was passed on as it was. All it may gain is that end.
        last, encoding = self._last_unit, self._encoding
        unfinished = last is not None and last != encoding.lf
        if unfinished and last == encoding.cr:
            unfinished = cutter.starts_with(encoding.lf)
        if not unfinished and cutter.offset >= self._stop:
            return None
        if unfinished:
            lines = cutter.next(1, follow=follow)
        else:
            lines = cutter.next(max_rows, follow=follow, stop=self._stop)
        if lines is None:
            return None
        if unfinished and lines.text[0].as_py():
            raise InputError(
                "its last line had no line end when it was read, and has since grown; "
                "follow a file that is still being written"
            )
        self._digest.update(lines.raw)
        self._last_unit = bytes(lines.raw[-encoding.width :])
        self.position = [cutter.offset, self._digest.hexdigest()]
        return lines._replace(is_late_end=unfinished)

    def _open(self) -> LineCutter | None:
        """None if the segment has no first line yet."""
        if isinstance(self._bytes, PlainBytes) and self._file.is_gzip():
            if self._file.plain_bytes is None:
                self._stop = math.inf
            else:
                self._follow = False
            self._bytes = GzipBytes(self._file, follow=self._follow)
        self._bytes.seek(0)
        head = self._bytes.read(HEAD_BYTES)
        start = None
        if Encoding.is_told_by(head) or (head and not self._follow) or self.position:
            self._encoding, start = self._format.encoding.for_file(head)
        if start is not None and self._index:
            start = self._first_line_start()
        elif start is not None:
            start = self._after_heading(start)
        if not self.position:
            return None if start is None else self._cutter_at(start)
        if start is None:
            raise ChangedError
        self._verify(start, *self.position)
        return self._new_cutter(self.position[0])

    def _first_line_start(self) -> int | None:
        width = self._encoding.width
        first = self._index * SEGMENT_BYTES - width
        for offset in range(first, first + SEGMENT_BYTES, _SEARCH_BYTES):
            self._bytes.seek(offset)
            # One unit more, to tell a CR from a CRLF.
            data = self._bytes.read(_SEARCH_BYTES + width)
            if len(ends := self._encoding.line_ends(data)):
                return offset + int(ends[0])
            if len(data) <= _SEARCH_BYTES:
                break
        return None

    def _verify(self, start: int, offset: int, digest: str) -> None:
        self._bytes.seek(start)
        self._digest.reset()
        while (left := offset - self._bytes.offset) > 0:
            data = self._bytes.read(min(left, READ_BYTES))
            if not data:
                raise ChangedError
            self._digest.update(data)
            self._last_unit = data[-self._encoding.width :]
        if self._digest.hexdigest() != digest:
            raise ChangedError

    def _cutter_at(self, offset: int) -> LineCutter:
        self._bytes.seek(offset)
        return self._new_cutter(offset)

    def _new_cutter(self, offset: int) -> LineCutter:
        return LineCutter(self._read_bytes, self._encoding, offset, self._format.max_line_bytes)

    def _read_bytes(self, size: int) -> bytes:
        size = int(min(size, self._horizon - self._bytes.offset))
        return self._bytes.read(size) if size > 0 else b""
