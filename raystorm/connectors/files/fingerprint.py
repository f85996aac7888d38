"""What is remembered of a file's content, and the comparisons that find that content again."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from typing import NamedTuple, Self

import xxhash

from raystorm.connectors.files.compression import DAMAGE, MAGIC_BYTES, compression_of, decompressed
from raystorm.connectors.files.lines import reading
from raystorm.connectors.files.storage import Stat, stat_of

_EDGE_BYTES = 4096
_STEP_DIGITS = 8
_COMPARED_BYTES = 1 << 20
#: A new file with fewer lines than this may be little more than a banner that every log has.
_BANNER_LINES = 100
_COLUMN_LINES = 500
#: A date and its time are one number, so that the same time on another day is not a match.
_NUMBER = re.compile(rb"\d+(?:[-/:.T]\d+| \d+:\d+)*")
_WORD = re.compile(rb"[a-z\x80-\xff]+")

_digest = xxhash.xxh3_64_hexdigest


class MovedError(Exception):
    """A file has left its path, or changed, since it was listed."""


class Fingerprint(NamedTuple):
    """Hashes of a file's first 4 KiB once decompressed, and of its last 4 KiB as stored."""

    head_bytes: int = 0
    head: str = ""
    #: Hashes of the first 1, 2, 4... bytes, by which heads of different lengths are compared.
    steps: str = ""
    tail: str = ""
    compression: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        head_bytes, *rest = text.split(":")
        return cls(int(head_bytes or 0), *rest)

    def starts(self) -> list[str]:
        """The `steps` that any start of this file would have, longest first."""
        return [self.steps[:end] for end in range(len(self.steps), 0, -_STEP_DIGITS)]

    def __str__(self) -> str:
        return ":".join(map(str, self)) if self.head_bytes else ""


class Sample(NamedTuple):
    """A file on disk as it is now."""

    path: str
    stat: Stat
    head: bytes = b""
    fingerprint: Fingerprint = Fingerprint()

    @classmethod
    def at(cls, path: str, stat: Stat) -> Self:
        # Rotation makes an empty file first, and only then lets others read it.
        if not stat.size:
            return cls(path, stat)
        with _opened(path, stat.inode) as stream:
            return cls.of(path, stream.fileno())

    @classmethod
    def of(cls, path: str, descriptor: int) -> Self:
        stat = stat_of(os.fstat(descriptor))
        head = tail = os.pread(descriptor, min(stat.size, _EDGE_BYTES), 0)
        if stat.size > _EDGE_BYTES:
            tail = os.pread(descriptor, _EDGE_BYTES, stat.size - _EDGE_BYTES)
        if compression := compression_of(head[:MAGIC_BYTES]):
            with _opened(path, stat.inode, compression) as stream:
                head = _read(stream, 0, _EDGE_BYTES)
        powers = range(len(head).bit_length())
        steps = "".join([xxhash.xxh32_hexdigest(head[: 1 << power]) for power in powers])
        fingerprint = Fingerprint(len(head), _digest(head), steps, _digest(tail), compression)
        return cls(path, stat, head, fingerprint)

    def starts_like(self, other: Fingerprint) -> bool:
        return _digest(self.head[: other.head_bytes]) == other.head

    def goes_on_from(self, other: Fingerprint, size: int) -> bool:
        """Whether it has the first and the last bytes of a file of that size, in their places."""
        if not self.starts_like(other):
            return False
        if other.head_bytes < _EDGE_BYTES or not other.tail:
            return True
        compression = self.fingerprint.compression
        if other.compression and other.compression != compression:
            # Its length before compression is unknown. The reader checks all that it had read.
            return True
        wanted = min(size, _EDGE_BYTES)
        with _opened(self.path, self.stat.inode, "" if other.compression else compression) as file:
            return _digest(_read(file, size - wanted, wanted)) == other.tail

    def is_start_of(self, other: "Sample") -> bool:
        """Whether it could be a copy of the other, finished or not."""
        if not self.head:
            return True
        if self.fingerprint.compression:
            return other.head.startswith(self.head)
        return other.goes_on_from(self.fingerprint, self.stat.size)

    def is_shorter_than(self, size: int) -> bool:
        with _opened(self.path, self.stat.inode, self.fingerprint.compression) as stream:
            return not _read(stream, size - 1, 1)

    def resembles(self, old: "Sample") -> bool:
        """An edited file does, and the next log after a rotation does not."""
        new_lines, old_lines = self._lines(), old._lines()
        # The first line may be a header.
        ours, theirs = _unique(new_lines[1:]), _unique(old_lines[1:])
        if 2 * len(ours & theirs) > min(len(theirs), max(len(ours), _BANNER_LINES)):
            return True
        ours, theirs = _column_runs(new_lines), _column_runs(old_lines)
        return 2 * len(ours & theirs) >= len(theirs) > 0

    def _lines(self) -> list[bytes]:
        """From both ends. UTF-16 without its zero bytes is near enough to UTF-8."""
        compression = self.fingerprint.compression
        with _opened(self.path, self.stat.inode, compression) as stream:
            data = _read(stream, 0, _COMPARED_BYTES)
            if not compression:
                last = max(len(data), self.stat.size - _COMPARED_BYTES)
                data += _read(stream, last, _COMPARED_BYTES)
        return data.replace(b"\0", b"").splitlines()


def _column_runs(lines: list[bytes]) -> set[Hashable]:
    """The values that one column has in three lines in a row.

    An edit of every line still leaves most columns as they were. The next log has the same messages
    with other numbers, so a line's words count only if it has no numbers.
    """
    rows = [_NUMBER.findall(line) or _WORD.findall(line.lower()) for line in lines[:_COLUMN_LINES]]
    threes = zip(rows, rows[1:], rows[2:], strict=False)
    runs = (run for three in threes for run in zip(*three, strict=False))
    return _unique(run for run in runs if len(set(run)) > 1)


def _unique(items: Iterable[Hashable]) -> set[Hashable]:
    """What repeats within a file is likely to be in any other file of its kind."""
    return {item for item, times in Counter(items).items() if times == 1}


@contextmanager
def _opened(path: str, inode: int, compression: str = "") -> Iterator[BufferedIOBase]:
    with reading(path), suppress(FileNotFoundError), open(path, "rb") as stream:
        if os.fstat(stream.fileno()).st_ino == inode:
            yield decompressed(stream, compression)
            return
    raise MovedError(path)


def _read(stream: BufferedIOBase, offset: int, size: int) -> bytes:
    """As much as there is. Damage is left for the file's reader to report."""
    data = b""
    with suppress(EOFError, *DAMAGE):
        stream.seek(offset)
        while len(data) < size and (more := stream.read1(size - len(data))):
            data += more
    return data
