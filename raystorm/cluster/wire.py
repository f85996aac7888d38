"""An envelope as the arguments of an actor call.

Ray sends an argument of up to 100 KiB inline, and a larger one through the object store, which
costs about 3 ms whatever the size. So middling envelopes are cut into inline pieces, and only large
ones use the store, where the receiver reads their batches in place.
"""

import pickle
from pickle import PickleBuffer
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.engine.acking.lineage import Lineage
from raystorm.engine.messages import Data, Envelope
from raystorm.topology.graph import TaskId

_INLINE_BYTES = 96_000
_WORTH_STORING_BYTES = 1_300_000


def to_arguments(envelope: Envelope) -> list[Any]:
    size = sum(message.payload.size for message in envelope.messages if type(message) is Data)
    if size < _WORTH_STORING_BYTES:
        pickled = pickle.dumps(_flatten(envelope), protocol=5)
        return [pickled[at : at + _INLINE_BYTES] for at in range(0, len(pickled), _INLINE_BYTES)]
    buffers: list[PickleBuffer] = []
    pickled = pickle.dumps(_flatten(envelope), 5, buffer_callback=buffers.append)
    return [(pickled, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])]


def from_arguments(arguments: tuple[Any, ...]) -> Envelope:
    if isinstance(arguments[0], bytes):
        return _rebuild(*pickle.loads(b"".join(arguments)))
    pickled, buffers = arguments[0]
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
