"""A batch that waits for credit is sent in pieces, whose reports may come in any order."""

from types import SimpleNamespace

import pyarrow as pa

import raystorm as rs
from raystorm.engine.acking.ack_buffer import AckBuffer
from raystorm.engine.acking.lineage import Lineage
from raystorm.engine.messages import Credit
from raystorm.engine.transport.router import Router
from raystorm.topology.graph import TaskId


def test_no_piece_completes_the_trees_before_the_sender_has_reported_them_all():
    topology = rs.Topology("t")
    topology.spout([], name="in", emits={"n": int}).bolt(print, name="out")
    sent, ack_buffer = [], AckBuffer(seed=0)
    post = SimpleNamespace(add=lambda _, data: sent.append(data))
    router = Router(topology.build(), TaskId("in", 0), post, ack_buffer)
    router.emit("default", pa.record_batch({"n": range(4)}), Lineage.of_root(1, 4, urgent=False))
    router.flush()
    xor = ack_buffer.report().edges[1]
    for data in sent:
        xor ^= data.edge_id

    router.add_credit(TaskId("out", 0), Credit(sent[0].channel, len(sent), 0, 2, 2))
    router.flush()
    *_, slow, last = sent
    assert sum(data.rows for data in sent) == 4
    assert xor ^ last.edge_id != 0
    assert xor ^ last.edge_id ^ slow.edge_id ^ ack_buffer.report().edges[1] == 0
