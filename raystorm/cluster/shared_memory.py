"""Memory that two actors on one machine share, so that a call need not carry its batches.

Ray's object store costs about 3 ms for each value, and an inline argument as much for each
megabyte. Here the sender copies the batches in, the call says where they are, and the receiver
copies them out at once and counts that in the header. The sender then reuses their space.

The memory is an anonymous file, which goes with the last process that has it open. Only Linux has
those.
"""

import os
import secrets
from collections import deque
from collections.abc import Sequence
from io import FileIO

import pyarrow as pa

IS_SUPPORTED = hasattr(os, "memfd_create")

_HEADER_BYTES = 8
# The file never shrinks, so a rare huge row must not go through it.
_MAX_WRITE_BYTES = 32 << 20

#: The path under /proc that leads to the file, and the file's name.
Address = tuple[str, str]


class Writer:
    def __init__(self) -> None:
        name = f"raystorm-{secrets.token_hex(8)}"
        self._file = FileIO(os.memfd_create(name), "r+")
        self.address: Address = f"/proc/{os.getpid()}/fd/{self._file.fileno()}", name
        #: The start and end of each write that has not been read.
        self._unread: deque[tuple[int, int]] = deque()
        self._reads = 0

    def write(self, buffers: Sequence[memoryview]) -> int | None:
        """Where they now are, or None if they must travel another way.

        The first write tests the link: no other succeeds until the receiver has read that one.
        """
        reads = int.from_bytes(os.pread(self._file.fileno(), _HEADER_BYTES, 0))
        for _ in range(reads - self._reads):
            self._unread.popleft()
        self._reads, size = reads, sum(buffer.nbytes for buffer in buffers)
        if size > _MAX_WRITE_BYTES or (self._unread and not reads):
            return None
        offset = _HEADER_BYTES
        for start, end in sorted(self._unread):
            if offset + size <= start:
                break
            offset = end
        self._file.seek(offset)
        if sum(map(self._file.write, buffers)) != size:
            raise MemoryError("there is no memory left to share with another task")
        self._unread.append((offset, offset + size))
        return offset


class Reader:
    def __init__(self, address: Address) -> None:
        """Raises `OSError` if the writer is on another machine, or has died."""
        path, name = self.address = address
        if name not in os.readlink(path):
            raise FileNotFoundError(path)
        self._file = FileIO(path, "r+")
        self._reads = int.from_bytes(self._file.read(_HEADER_BYTES))

    def read(self, offset: int, sizes: Sequence[int]) -> list[pa.Buffer]:
        """Each write must be read once, and in order."""
        buffers = [pa.allocate_buffer(size) for size in sizes]
        self._file.seek(offset)
        for buffer in buffers:
            self._file.readinto(buffer)
        self._reads += 1
        os.pwrite(self._file.fileno(), self._reads.to_bytes(_HEADER_BYTES), 0)
        return buffers
