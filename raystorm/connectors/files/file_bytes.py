"""The content of a file, plain or gzipped, that may grow while it is read."""

import gzip
import io
import os
from contextlib import ExitStack
from typing import Any, BinaryIO
from urllib.parse import quote, unquote_to_bytes

import pyarrow as pa

from raystorm.connectors.files.lines import GZIP_MAGIC
from raystorm.connectors.files.storage import Storage
from raystorm.errors import InputError

_OVERLAP_BYTES = 64
_COMPRESSED_READ_BYTES = 1 << 20


class ChangedError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "it was truncated or changed in a part that was already read; "
            "put it back as it was, or start again with a new space"
        )


class GzippedError(Exception):
    """A plain file has been replaced by its gzipped form, in which its reader must go on."""


class InputFile:
    """A file that is known by nothing but its path."""

    def __init__(self, name: str, storage: Storage) -> None:
        #: What its partitions are named after.
        self.name = name
        self.storage = storage
        #: Whether its reader can wait for the next listing to find it, if it has moved.
        self.can_wait = False
        self._path = unquoted(name)

    @property
    def path(self) -> str:
        return self._path

    @property
    def plain_bytes(self) -> int | None:
        """Its length, if it was plain at first and has since been gzipped."""
        return None

    @property
    def is_copy(self) -> bool:
        """Whether it is read on in a copy that rotation made of it."""
        return False

    @property
    def is_forgotten(self) -> bool:
        """Whether its name will never stand for a file again."""
        return False

    def open(self) -> BinaryIO:
        return self.storage.open(self.path)

    def open_for_arrow(self) -> pa.NativeFile:
        return self.storage.open_for_arrow(self.path)

    def size(self) -> int:
        return self.storage.size(self.path)

    def read_at(self, offset: int, size: int) -> bytes:
        with self.open() as stream:
            # S3 refuses a seek past the end.
            if offset > stream.seek(0, io.SEEK_END):
                return b""
            stream.seek(offset)
            return stream.read(size)

    def is_gzip(self) -> bool:
        try:
            return self.read_at(0, len(GZIP_MAGIC)) == GZIP_MAGIC
        except GzippedError:
            return True


class PlainBytes:
    """Opens the file for each read, so that following thousands holds none open."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self.offset = 0
        self._last = b""

    def seek(self, offset: int) -> None:
        self.offset, self._last = offset, b""

    def read(self, size: int) -> bytes:
        # Reading the last few bytes again shows whether the file was truncated or replaced.
        data = self._file.read_at(self.offset - len(self._last), len(self._last) + size)
        if not data.startswith(self._last):
            raise ChangedError
        data = data[len(self._last) :]
        self.offset += len(data)
        self._last = (self._last + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return data

    def close(self) -> None:
        pass


class GzipBytes:
    """Offsets count uncompressed bytes. With `follow`, a cut-off end is still being written."""

    def __init__(self, file: InputFile, *, follow: bool) -> None:
        self._packed = file
        self._opened = ExitStack()
        self._follow = follow
        self.offset = 0
        self._file: gzip.GzipFile | None = None
        self._size_when_opened = -1

    def seek(self, offset: int) -> None:
        self.close()
        self.offset, self._size_when_opened = offset, -1

    def read(self, size: int) -> bytes:
        try:
            data = file.read(size) if (file := self._file or self._open_if_grown()) else b""
        except EOFError:
            if not self._follow:
                raise
            data = b""
        if not data:
            self.close()
        self.offset += len(data)
        return data

    def close(self) -> None:
        self._opened.close()
        self._file = None

    def _open_if_grown(self) -> gzip.GzipFile | None:
        size = self._packed.size()
        if size < self._size_when_opened:
            raise ChangedError
        if size > self._size_when_opened:
            raw: Any = self._packed.open()
            packed = self._opened.enter_context(io.BufferedReader(raw, _COMPRESSED_READ_BYTES))
            self._file, self._size_when_opened = gzip.GzipFile(fileobj=packed), size
            self._file.seek(self.offset)
        return self._file


def quoted(path: str) -> str:
    """A file's name need not be valid Unicode, but a partition's must."""
    return quote(os.fsencode(path))


def unquoted(name: str) -> str:
    return os.fsdecode(unquote_to_bytes(name))
