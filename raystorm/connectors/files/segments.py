"""Reads the lines of one segment of a file, and can resume there in any later run.

Segment k has the lines that start in the k-th run of `SEGMENT_BYTES`, and a file's last segment has
all the rest. A file gains segments as it grows, but only while it is plain UTF-8: any other can be
read only from its start.

A position is `[offset, digest]`: where the next line starts, in the text as decompressed and turned
into UTF-8, and a hash of the segment up to there. Opening at a position hashes those bytes again,
which shows any change to them. A segment with no line yet is at `[]`.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import pyarrow as pa
import xxhash

from raystorm.connectors.files.catalog import FileRecord
from raystorm.connectors.files.encodings import Encoding, mark_length, tells_encoding
from raystorm.connectors.files.file_bytes import (
    Bytes,
    ChangedError,
    InputFile,
    PlainBytes,
    TranscodedBytes,
    content_of,
)
from raystorm.connectors.files.lines import (
    HEAD_BYTES,
    READ_BYTES,
    LineCutter,
    LineFormat,
    Lines,
    line_ends,
    reading,
)
from raystorm.errors import InputError
from raystorm.topology.sources import Position, Reader

#: Stored positions depend on this, so it never changes.
SEGMENT_BYTES = 8 << 20
_SEARCH_BYTES = 64 << 10
#: Starts the digest of transcoded text. 0.1.0 had none, and counted bytes in the file's encoding.
_TRANSCODED = "t"


def segments_of(file: InputFile, encoding: Encoding) -> Sequence[int]:
    count = file.record.size // SEGMENT_BYTES + 1
    if count <= max(len(file.record.pieces), 1) or file.compression():
        return [0]
    return range(count if encoding.for_input(file.read_at(0, HEAD_BYTES)).is_utf8 else 1)


def unread_bytes(record: FileRecord, index: int, position: Position) -> int | None:
    """None for a compressed file, whose length shows only when it is read."""
    if record.fingerprint.compression:
        return None
    is_last = index + 1 >= len(record.pieces)
    end = record.size if is_last else (index + 1) * SEGMENT_BYTES
    return max(end - (position[0] if position else max(index * SEGMENT_BYTES, record.skip)), 0)


class SegmentReader(Reader):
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
        self._follow = follow
        self._bytes: Bytes = PlainBytes(file)
        self._encoding = line_format.encoding
        self._cutter: LineCutter | None = None
        self._digest = xxhash.xxh3_64()
        #: Where the lines of this segment and of the next may start.
        self._bounds = index * SEGMENT_BYTES, (index + 1) * SEGMENT_BYTES
        #: Bytes from here on are out of sight, during a replay.
        self._horizon = math.inf
        #: The last byte that was passed on, or None before the first.
        self._last_byte: bytes | None = None
        #: Whether the last read left nothing more to read for now.
        self.is_caught_up = False
        #: Where a replay ends, as a position and as an offset.
        self._until: tuple[Position, int] = None, 0

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        with reading(self._file.path):
            lines = self._next(max_rows, until)
            return None if lines is None else self._to_batch(lines)

    def verify(self) -> None:
        """Raise `ChangedError` unless the bytes before its position are as they were."""
        self._open()

    def offset_of_line(self, number: int | None) -> int:
        """Where a line starts, counted from 1. None is the one after the last whole line."""
        start, left = self._open_text() or 0, math.inf if number is None else number - 1
        self._bytes.seek(start)
        cutter = LineCutter(self._read_bytes, self._encoding, start, self._format.max_line_bytes)
        while left and (lines := cutter.next(int(min(left, READ_BYTES)), follow=self._follow)):
            left -= len(lines.ends)
        return cutter.offset

    def close(self) -> None:
        self._bytes.close()

    @property
    def _stop(self) -> float:
        """Lines that start here or later belong to the next segment."""
        return self._bounds[1] if self._index + 1 < len(self._file.record.pieces) else math.inf

    @abstractmethod
    def _to_batch(self, lines: Lines) -> pa.RecordBatch: ...

    def _after_heading(self, start: int) -> int | None:
        """Where the first record starts, or None if that is not yet known."""
        return start

    def _next(self, max_rows: int, until: Position) -> Lines | None:
        self._horizon = math.inf
        cutter = self._cutter = self._cutter or self._open()
        if until is not None and until != self._until[0]:
            self._until = until, self._offset_of(until)
            cutter = self._cutter = cutter and self._cutter_at(cutter.offset)
        self._horizon = math.inf if until is None else self._until[1]
        follow = self._follow and until is None
        lines = None if cutter is None else self._cut(cutter, max_rows, follow=follow)
        if until is None:
            self._until = None, 0
            is_plain = isinstance(self._bytes, PlainBytes)
            is_at_end = is_plain and cutter is not None and cutter.offset == self._file.record.size
            self.is_caught_up = lines is None or is_at_end
            self.ended |= (self.is_caught_up and not self._follow) or self._is_complete()
        elif cutter and cutter.offset == self._horizon and self._is_old(until):
            self.position = until
        elif self.position != until and (lines is None or self.position[0] >= self._horizon):
            raise ChangedError
        return lines

    def _is_complete(self) -> bool:
        return self._last_byte == b"\n" and self.position[0] >= self._stop

    def _cut(self, cutter: LineCutter, max_rows: int, *, follow: bool) -> Lines | None:
        # A last line that had no line end was passed on as it was. All it may gain is that end.
        unfinished = self._last_byte not in (None, b"\n")
        if self._last_byte == b"\r":
            unfinished = cutter.starts_with(b"\n")
        if not unfinished and cutter.offset >= self._stop:
            return None
        if unfinished:
            lines = cutter.next(1, follow=follow)
        else:
            lines = cutter.next(max_rows, follow=follow, stop=self._stop)
        if lines is None:
            return None
        if unfinished and bytes(lines.raw).strip(b"\r\n"):
            raise InputError(
                "its last line had no line end when it was read, and has since grown; "
                "follow a file that is still being written"
            )
        self._digest.update(lines.raw)
        self._last_byte = bytes(lines.raw[-1:])
        self.position = [cutter.offset, self._digest_text()]
        return lines._replace(is_late_end=unfinished)

    def _open(self) -> LineCutter | None:
        """None if the segment has no first line yet, or will have no more."""
        # To check a segment of a compressed file would decompress all that comes before it.
        if self._file.record.has_all_pieces and self.position and self.position[0] >= self._stop:
            self.ended = self._file.compression() != "" and self._format.encoding.is_utf8
            if self.ended:
                return None
        start = self._open_text()
        if isinstance(self._bytes, TranscodedBytes) and len(self._file.record.pieces) > 1:
            # Only 0.1.0 cut such a file into segments.
            self._bounds = (
                self._bytes.offset_of(self._bounds[0]),
                self._bytes.offset_of(self._bounds[1]),
            )
        if start is not None:
            start = self._first_line_start() if self._index else self._after_heading(start)
        if start is not None:
            start = max(start, self._file.record.skip)
        if not self.position:
            return None if start is None else self._cutter_at(start)
        offset = self._offset_of(self.position)
        if start is None or not self._hash_up_to(offset, start):
            # It was read between a copy and a truncation, so nothing in the copy is new.
            if not self._file.record.is_copy:
                raise ChangedError
            self.ended = True
            return None
        if self._digest_text() != self.position[1] and not self._is_old(self.position):
            raise ChangedError
        return self._new_cutter(offset)

    def _open_text(self) -> int | None:
        """Gives the offset after any byte-order mark, or None if too little has come to tell."""
        self._bytes.close()
        self._bytes = content_of(self._file, follow=self._follow)
        head = self._bytes.read(HEAD_BYTES)
        if not (tells_encoding(head) or (head and not self._follow) or self.position):
            return None
        self._encoding = self._format.encoding.for_input(head)
        if not self._encoding.is_utf8:
            self._bytes = TranscodedBytes(self._bytes, self._encoding, follow=self._follow)
            head = self._bytes.read(HEAD_BYTES)
        return mark_length(head)

    def _first_line_start(self) -> int | None:
        first, stop = self._bounds[0] - 1, self._stop
        while first < stop:
            self._bytes.seek(first)
            # One byte more, to tell a CR from a CRLF.
            data = self._bytes.read(_SEARCH_BYTES + 1)
            if len(ends := line_ends(data)):
                return first + int(ends[0])
            if len(data) <= _SEARCH_BYTES:
                break
            first += _SEARCH_BYTES
        return None

    def _hash_up_to(self, offset: int, start: int) -> bool:
        """False if the text ends before there."""
        self._bytes.seek(start)
        self._digest.reset()
        while (left := offset - self._bytes.offset) > 0:
            if not (data := self._bytes.read(min(left, READ_BYTES))):
                return False
            self._digest.update(data)
            self._last_byte = data[-1:]
        return True

    def _digest_text(self) -> str:
        return _TRANSCODED * (not self._encoding.is_utf8) + self._digest.hexdigest()

    def _is_old(self, position: Position) -> bool:
        return not (self._encoding.is_utf8 or position[1].startswith(_TRANSCODED))

    def _offset_of(self, position: Position) -> int:
        if isinstance(self._bytes, TranscodedBytes) and self._is_old(position):
            return self._bytes.offset_of(position[0])
        return position[0]

    def _cutter_at(self, offset: int) -> LineCutter:
        self._bytes.seek(offset)
        return self._new_cutter(offset)

    def _new_cutter(self, offset: int) -> LineCutter:
        return LineCutter(self._read_bytes, self._encoding, offset, self._format.max_line_bytes)

    def _read_bytes(self, size: int) -> bytes:
        size = int(min(size, self._horizon - self._bytes.offset))
        return self._bytes.read(size) if size > 0 else b""
