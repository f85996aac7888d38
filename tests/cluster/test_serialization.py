"""Envelopes between two ends of a link, with no Ray between them."""

import os
import random
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pytest
import ray

from raystorm.cluster import shared_memory
from raystorm.cluster.host import RayHost
from raystorm.cluster.serialization import Decoder, Encoder
from raystorm.engine.messages import Data, Envelope, Peer
from raystorm.engine.transport.links import Transport
from raystorm.topology.graph import TaskId

needs_sharing = pytest.mark.skipif(not shared_memory.IS_SUPPORTED, reason="Linux only")


def envelope_of(sequence, *payloads):
    messages = [Data(0, pa.py_buffer(payload), 1, None, 0) for payload in payloads]
    return Envelope(TaskId("sender", 0), 0, sequence, messages)


def numbered(decoder, calls):
    envelopes = (decoder.envelope(tuple(arguments)) for arguments in calls)
    return [each for each in envelopes if each and each.sequence is not None]


@pytest.mark.parametrize("seed", range(5))
def test_envelopes_arrive_whole_however_far_the_receiver_lags(seed):
    chance, encoder, decoder = random.Random(seed), Encoder(), Decoder()
    sent, in_flight, received = [], [], []
    for sequence in range(60):
        sizes = chance.choices([10, 40_000, 300_000, 1_500_000], [4, 4, 2, 1], k=2)
        sent.append(envelope_of(sequence, *map(chance.randbytes, sizes)))
        in_flight += encoder.calls(sent[-1])
        count = chance.choice([0, 0, 1, 4])
        received += numbered(decoder, in_flight[:count])
        del in_flight[:count]
    assert received + numbered(decoder, in_flight) == sent


@needs_sharing
def test_a_call_on_one_machine_does_not_carry_its_batch():
    encoder, decoder, envelope = Encoder(), Decoder(), envelope_of(0, bytes(500_000))
    numbered(decoder, encoder.calls(envelope))
    [[argument]] = encoder.calls(envelope)
    assert len(argument) < 1_000


def test_a_receiver_on_another_machine_gets_its_batches_in_the_calls(monkeypatch):
    monkeypatch.setattr(shared_memory.os, "readlink", lambda path: "socket:[7]")
    encoder, decoder = Encoder(), Decoder()
    for sequence in range(3):
        envelope = envelope_of(sequence, bytes([sequence]) * 500_000)
        assert numbered(decoder, encoder.calls(envelope)) == [envelope]


@needs_sharing
def test_the_memory_shared_with_a_task_is_freed_when_it_is_replaced_or_removed(monkeypatch):
    monkeypatch.setattr(ray, "get_runtime_context", Mock())
    transport, receiver = Transport(RayHost(), TaskId("sender", 0), 0), TaskId("receiver", 0)
    before = shared_files()
    for incarnation in range(3):
        transport.set_peers({receiver: Peer(incarnation, Mock())})
        transport.add(receiver, *envelope_of(0, bytes(50_000)).messages)
        transport.flush()
        assert len(shared_files() - before) == 1
    transport.keep_only([])
    assert not shared_files() - before


def shared_files():
    targets = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return {target for target in targets if "memfd:raystorm" in target}
