"""Envelopes as the arguments of actor calls.

Within a machine, all but small batches go through shared memory. Otherwise Ray carries them. It
sends an argument of up to 100 KiB inline, and a larger one through the object store, which costs
about 3 ms whatever the size. So middling envelopes are cut into inline pieces.
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from pickle import PickleBuffer
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.cluster import shared_memory
from raystorm.engine.acking.lineage import Lineage
from raystorm.engine.messages import Data, Envelope
from raystorm.topology.graph import TaskId

_WORTH_SHARING_BYTES = 32_000
_INLINE_BYTES = 96_000
_WORTH_STORING_BYTES = 1_300_000


class Encoder:
    """The sending end of one link."""

    def __init__(self) -> None:
        self._memory: shared_memory.Writer | None = None

    def calls(self, envelope: Envelope) -> Iterator[list[Any]]:
        """The arguments of each call to make for it."""
        size = sum(message.payload.size for message in envelope.messages if type(message) is Data)
        if size >= _WORTH_SHARING_BYTES and shared_memory.IS_SUPPORTED:
            if self._memory is None:
                self._memory = shared_memory.Writer()
                yield _shared(self._memory, replace(envelope, sequence=None, messages=[]))
            elif arguments := _shared(self._memory, envelope):
                yield arguments
                return
        if size < _WORTH_STORING_BYTES:
            yield _inline(_flatten(envelope))
        else:
            pickled, buffers = _pickled_apart(envelope)
            yield [(pickled, [np.frombuffer(buffer, np.uint8) for buffer in buffers])]


class Decoder:
    """The receiving end of all links."""

    def __init__(self) -> None:
        self._memories: dict[tuple[str, int], shared_memory.Reader] = {}

    def envelope(self, arguments: tuple[Any, ...]) -> Envelope | None:
        """None if it is in memory that cannot be reached, and so as good as lost."""
        if not isinstance(arguments[0], bytes):
            return _unpickled(*arguments[0])
        value = pickle.loads(b"".join(arguments))
        if type(value) is tuple:
            return _rebuild(*value)
        sender, address, offset, sizes, pickled = value
        memory = self._memories.get(sender)
        if memory is None or memory.address != address:
            try:
                memory = self._memories[sender] = shared_memory.Reader(address)
            except OSError:
                return None
        return _unpickled(pickled, memory.read(offset, sizes))


def _shared(memory: shared_memory.Writer, envelope: Envelope) -> list[Any]:
    pickled, buffers = _pickled_apart(envelope)
    if (offset := memory.write(buffers)) is None:
        return []
    sizes = [buffer.nbytes for buffer in buffers]
    return _inline([tuple(envelope.sender), memory.address, offset, sizes, pickled])


def _inline(value: object) -> list[Any]:
    pickled = pickle.dumps(value, protocol=5)
    return [pickled[at : at + _INLINE_BYTES] for at in range(0, len(pickled), _INLINE_BYTES)]


def _pickled_apart(envelope: Envelope) -> tuple[bytes, list[memoryview]]:
    buffers: list[PickleBuffer] = []
    pickled = pickle.dumps(_flatten(envelope), 5, buffer_callback=buffers.append)
    return pickled, [buffer.raw() for buffer in buffers]


def _unpickled(pickled: bytes, buffers: list[Any]) -> Envelope:
    return _rebuild(*pickle.loads(pickled, buffers=buffers))


def _flatten(envelope: Envelope) -> tuple[Any, ...]:
    """Built-in types pickle several times faster than classes, and `Data` is most of the mail."""
    messages = [
        (m.channel, PickleBuffer(m.payload), m.rows, _flatten_tag(m.tag), m.edge_id)
        if type(m) is Data
        else m
        for m in envelope.messages
    ]
    return *envelope.sender, envelope.incarnation, envelope.sequence, messages


def _flatten_tag(tag: Any) -> Any:
    if type(tag) is not Lineage:
        return tag
    codes = (
        PickleBuffer(np.ascontiguousarray(tag.codes).data)
        if type(tag.codes) is np.ndarray
        else tag.codes
    )
    return [codes, tag.sets, tag.roots, tag.urgent]


def _rebuild(
    component: str, number: int, incarnation: int, sequence: int | None, messages: list[Any]
) -> Envelope:
    rebuilt = [
        Data(m[0], pa.py_buffer(m[1]), m[2], _rebuild_tag(m[3]), m[4]) if type(m) is tuple else m
        for m in messages
    ]
    return Envelope(TaskId(component, number), incarnation, sequence, rebuilt)


def _rebuild_tag(tag: Any) -> Any:
    if type(tag) is not list:
        return tag
    codes, *rest = tag
    return Lineage(codes if type(codes) in (int, range) else np.frombuffer(codes, np.int64), *rest)
