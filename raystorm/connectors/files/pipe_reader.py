"""The bytes of a pipe, plain or compressed, in waits that the end of the run cuts short."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from raystorm.connectors.files.compression import MAGIC_BYTES, compression_of, decompressed
from raystorm.connectors.files.encodings import tells_encoding
from raystorm.connectors.files.lines import HEAD_BYTES
from raystorm.connectors.files.paths import STANDARD_INPUT

Result = TypeVar("Result")

_CHUNK_BYTES = 64 << 10
_QUEUED_CHUNKS = 64


class StoppedError(Exception):
    """The run is over."""


class PipeReader:
    """Reads on a thread of its own, so that all that came during one write goes into the next."""

    def __init__(self, path: str, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._chunks: queue.Queue[bytes | Exception] = queue.Queue(_QUEUED_CHUNKS)
        self._data = bytearray()
        self._ended = False
        threading.Thread(target=self._pump, args=(path,), name="pipe", daemon=True).start()

    def head(self) -> bytes:
        while not (self._ended or tells_encoding(bytes(self._data))):
            self._take()
        return bytes(self._data[:HEAD_BYTES])

    def skip(self, size: int) -> None:
        del self._data[:size]

    def read(self, size: int) -> bytes:
        """Waits for one byte, but for no more."""
        while not self._ended and len(self._data) < size:
            if self._data and self._chunks.empty():
                break
            self._take()
        data = bytes(self._data[:size])
        self.skip(size)
        return data

    def _take(self) -> None:
        chunk = keep_trying(partial(self._chunks.get, timeout=0.2), queue.Empty, self._stopped)
        if isinstance(chunk, Exception):
            raise chunk
        self._data += chunk
        self._ended = not chunk

    def _pump(self, path: str) -> None:
        with suppress(StoppedError):
            try:
                for chunk in _chunks_of(path):
                    self._put(chunk)
                self._put(b"")
            except Exception as error:
                self._put(error)

    def _put(self, item: bytes | Exception) -> None:
        keep_trying(partial(self._chunks.put, item, timeout=0.2), queue.Full, self._stopped)


def _chunks_of(path: str) -> Iterator[bytes]:
    # Not through `sys.stdin`, which Python cannot close at exit while a thread waits in it.
    own = path != STANDARD_INPUT
    with open(path if own else sys.stdin.fileno(), "rb", closefd=own) as pipe:
        content = decompressed(pipe, compression_of(pipe.peek(MAGIC_BYTES)))
        yield from iter(partial(content.read1, _CHUNK_BYTES), b"")


def keep_trying(
    call: Callable[[], Result], busy: type[Exception], stopped: threading.Event
) -> Result:
    while True:
        with suppress(busy):
            return call()
        if stopped.is_set():
            raise StoppedError
