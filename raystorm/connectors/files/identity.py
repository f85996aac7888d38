"""How a file on disk looks now, and what is remembered of it to know it again."""

import fcntl
import gzip
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, BinaryIO, NamedTuple, Self

import xxhash

from raystorm.connectors.files.lines import GZIP_MAGIC, reading
from raystorm.connectors.files.partition_names import KnownName

_HEAD_BYTES = 4096
_TAIL_BYTES = 4096
_STEP_DIGITS = 8
_FS_IOC_GETVERSION = 0x80087601
_NUMBERED_GZIP = re.compile(r"(\.\d+)\.gz$")

digest_of = xxhash.xxh3_64_hexdigest


class MovedError(Exception):
    """A file has left its path since it was looked at, so the listing is out of date."""


class Look(NamedTuple):
    """A file as it is now. The head of a gzipped one is unpacked."""

    stat: os.stat_result
    head: bytes = b""
    is_gzip: bool = False
    #: Of its last bytes as they are stored.
    tail_digest: str = ""
    #: Parts the files that have had one inode. 0 where the file system does not tell.
    generation: int = 0

    @classmethod
    def of(cls, descriptor: int) -> Self:
        stat, raw = os.fstat(descriptor), os.pread(descriptor, 2 * _HEAD_BYTES, 0)
        tail_bytes = min(stat.st_size, _TAIL_BYTES)
        tail = os.pread(descriptor, tail_bytes, stat.st_size - tail_bytes)
        head, is_gzip = raw[:_HEAD_BYTES], False
        if raw and GZIP_MAGIC.startswith(raw[: len(GZIP_MAGIC)]):
            head, is_gzip = b"", True
            with suppress(zlib.error):  # its reader reports that
                head = zlib.decompressobj(31).decompress(raw, _HEAD_BYTES)
        return cls(stat, head, is_gzip, digest_of(tail), _generation(descriptor))

    @classmethod
    def at(cls, path: str, before: Self | None = None) -> Self | None:
        with reading(path), suppress(FileNotFoundError):
            stat = os.stat(path)
            if before and before.is_current(stat):
                return before
            if not stat.st_size:  # rotation makes a file first, and then gives it its owner
                return cls(stat)
            with open(path, "rb", buffering=0) as file:
                return cls.of(file.fileno())
        return None

    @property
    def mark(self) -> tuple[int, bytes, int]:
        """Stays the same while a long file only grows."""
        # A short one may have been filled, copied and emptied since.
        written = self.stat.st_mtime_ns if len(self.head) < _HEAD_BYTES else 0
        return self.stat.st_ino, self.head, written

    def is_current(self, stat: os.stat_result) -> bool:
        was = self.stat
        is_unwritten = (was.st_size, was.st_ctime_ns) == (stat.st_size, stat.st_ctime_ns)
        return is_unwritten and os.path.samestat(was, stat)


@dataclass(frozen=True)
class Identity:
    """What is remembered of a file. It has no device number, since those change at a reboot."""

    #: Where it was first seen, and a number that parts it from others first seen there.
    origin: str
    serial: int
    path: str
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    head_bytes: int = 0
    head_digest: str = ""
    is_gzip: bool = False
    #: Its length, if it was plain at first and has since been gzipped.
    plain_bytes: int | None = None
    #: Whether its head was once changed. It may then be put back, and must keep its name.
    was_edited: bool = False
    #: Of the bytes just before `size`.
    tail_digest: str = ""
    generation: int = 0
    #: Whether it is read on in a copy, which lacks what was written after that was made.
    is_copy: bool = False
    #: Where the space was when the file was at `path`, if the space is a folder.
    space_folder: str = ""
    #: Tells a copy that lacks some of its head.
    head_steps: str = ""
    #: The mount point that `path` was under.
    mount: str = ""
    #: When it was first found to be gone, in seconds since the epoch.
    gone_since: float | None = None
    #: The last write to any unlisted file named after it, as of when it was first seen.
    neighbours_ns: int = 0

    @cached_property
    def name(self) -> str:
        return str(KnownName(self.origin, self.serial))

    @cached_property
    def stem(self) -> str:
        """What the names that rotation gives it start with."""
        return PurePath(_NUMBERED_GZIP.sub(r"\1", self.origin)).stem

    def starts(self, look: Look) -> bool:
        digest = digest_of(look.head[: self.head_bytes])
        return digest == self.head_digest and look.is_gzip >= self.is_gzip

    def shorter_steps(self) -> list[str]:
        """What `steps_of` can give for a start of its head, longest first."""
        return [self.head_steps[:end] for end in range(len(self.head_steps), 0, -_STEP_DIGITS)]

    def is_in(self, path: str, look: Look, *, may_be_short: bool = False) -> bool:
        """Whether that file starts as this did, and has its last bytes in the same place."""
        if not self.starts(look):
            return False
        if not self.tail_digest or (self.size == self.head_bytes and not self.is_gzip):
            return True
        wanted = min(self.size, _TAIL_BYTES)
        with reading(path), suppress(FileNotFoundError):
            opener: Callable[..., Any] = gzip.open if look.is_gzip > self.is_gzip else _open_plain
            with opener(path) as file:
                if os.path.samestat(os.fstat(file.fileno()), look.stat):
                    try:
                        file.seek(self.size - wanted)
                        tail = file.read(wanted)
                    except (EOFError, zlib.error, gzip.BadGzipFile):  # its reader reports that
                        return False
                    is_short = len(tail) < wanted
                    return may_be_short if is_short else digest_of(tail) == self.tail_digest
        raise MovedError

    def is_unwritten(self, look: Look) -> bool:
        # An archive may keep only whole seconds.
        times = self.mtime_ns, self.mtime_ns - self.mtime_ns % 10**9
        return look.stat.st_size == self.size and look.stat.st_mtime_ns in times

    def was_blank(self, look: Look) -> bool:
        """Whether it had at most a heading, and so fits any later form of a log, such as that."""
        return look.head[: self.head_bytes].count(b"\n") <= 1

    def is_in_place(self, look: Look) -> bool:
        return look.stat.st_ino == self.inode and self.starts(look)

    def seen(self, path: str, look: Look) -> Self:
        was_gzipped = look.is_gzip and not self.is_gzip and self.head_bytes
        return replace(
            self,
            path=path,
            inode=look.stat.st_ino,
            size=look.stat.st_size,
            mtime_ns=look.stat.st_mtime_ns,
            head_bytes=len(look.head),
            head_digest=digest_of(look.head),
            head_steps=steps_of(look.head),
            gone_since=None,
            tail_digest=look.tail_digest,
            generation=look.generation,
            is_gzip=look.is_gzip,
            plain_bytes=_unpacked_size(path, look) if was_gzipped else self.plain_bytes,
        )


def steps_of(head: bytes) -> str:
    """Hashes of the first 1, 2, 4... bytes. They cover over half of them."""
    powers = range(len(head).bit_length())
    return "".join(xxhash.xxh32_hexdigest(head[: 1 << power]) for power in powers)


def _unpacked_size(path: str, look: Look) -> int:
    with reading(path), suppress(FileNotFoundError), gzip.open(path) as file:
        if os.path.samestat(os.fstat(file.fileno()), look.stat):
            return file.seek(0, os.SEEK_END)
    raise MovedError


def _open_plain(path: str) -> BinaryIO:
    return open(path, "rb")


def _generation(descriptor: int) -> int:
    with suppress(OSError):
        if sys.platform == "linux":
            answer = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
            return int.from_bytes(answer, sys.byteorder)
    return 0
