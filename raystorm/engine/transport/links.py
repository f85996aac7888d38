"""Numbered links between nodes, and the routing table of their handles.

A call between actors can be lost without either of them dying. The receiver sees the gap in the
numbers, at the latest when the host has the sender `probe` after a failed call. Nothing is sent
twice: a gap is mended as a death is, by replacing a task.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from raystorm.engine.host import Handle, Host
from raystorm.engine.messages import Envelope, Message, Peer
from raystorm.topology.graph import TaskId


class GapError(Exception):
    def __init__(self, sender: TaskId) -> None:
        super().__init__(f"a message from {sender} was lost")


class Transport:
    def __init__(self, host: Host, task: TaskId, incarnation: int) -> None:
        self._host = host
        self._task = task
        self._incarnation = incarnation
        self.peers: dict[TaskId, Peer] = {}
        self._sent: dict[TaskId, int] = defaultdict(int)
        self._received: dict[TaskId, int] = defaultdict(int)
        self._waiting: dict[TaskId, list[Message]] = {}
        self._early: list[Envelope] = []

    def set_peers(self, peers: Mapping[TaskId, Peer]) -> list[TaskId]:
        """Adopt newer incarnations, and say which tasks were replaced."""
        replaced = []
        for task, peer in peers.items():
            known = self.peers.get(task)
            if known is None or known.incarnation < peer.incarnation:
                self.peers[task] = peer
                if known is not None:
                    replaced.append(task)
                    self._host.disconnect(known.handle)
                    self._sent[task] = self._received[task] = 0
                    self._waiting.pop(task, None)
        return replaced

    def keep_only(self, tasks: Collection[TaskId]) -> list[TaskId]:
        """Forget the peers that a rebalance removed, and say which they were."""
        removed = [task for task in self.peers if task not in tasks]
        for task in removed:
            self._host.disconnect(self.peers[task].handle)
            for table in (self.peers, self._sent, self._received, self._waiting):
                table.pop(task, None)
        return removed

    def take_early(self) -> list[Envelope]:
        """Envelopes from an incarnation not yet known. Open them again after `set_peers`."""
        early, self._early = self._early, []
        return early

    def open(self, envelope: Envelope) -> list[Message]:
        """Its messages, or none if it is early, repeated or from a replaced task."""
        sender = envelope.sender
        peer = self.peers.get(sender)
        if peer is None or envelope.incarnation > peer.incarnation:
            self._early.append(envelope)
            return []
        if envelope.incarnation < peer.incarnation:
            return []
        if envelope.sequence is None:
            return envelope.messages
        if envelope.sequence < self._received[sender]:
            return []
        if envelope.sequence > self._received[sender]:
            raise GapError(sender)
        self._received[sender] += 1
        return envelope.messages

    def add(self, receiver: TaskId, message: Message) -> None:
        self._waiting.setdefault(receiver, []).append(message)

    def add_first(self, receiver: TaskId, message: Message) -> None:
        self._waiting.setdefault(receiver, []).insert(0, message)

    def send_now(self, receiver: TaskId, message: Message) -> None:
        """Send out of turn. Any thread may call this."""
        envelope = Envelope(self._task, self._incarnation, None, [message])
        self._host.send(self.peers[receiver].handle, envelope)

    def has_mail_for(self, receiver: TaskId) -> bool:
        return receiver in self._waiting

    def probe(self, handle: Handle) -> None:
        for task, peer in self.peers.items():
            if peer.handle is handle:
                self._waiting.setdefault(task, [])

    def flush(self) -> None:
        """Make one call to each task that has messages waiting."""
        waiting, self._waiting = self._waiting, {}
        for receiver, messages in waiting.items():
            envelope = Envelope(self._task, self._incarnation, self._sent[receiver], messages)
            self._sent[receiver] += 1
            self._host.send(self.peers[receiver].handle, envelope)
