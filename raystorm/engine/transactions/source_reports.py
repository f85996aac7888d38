"""Keeps the coordinator informed about a task's sources, in as few messages as will do."""

from collections.abc import Mapping
from typing import Protocol

from raystorm.engine.host import NEVER
from raystorm.engine.messages import Message
from raystorm.engine.operator import TaskContext
from raystorm.engine.transactions.partition_clocks import PartitionClocks
from raystorm.engine.transactions.protocol import (
    Abandon,
    Begin,
    Full,
    Open,
    Range,
    Reading,
    Seal,
    Sealed,
    Times,
    Transaction,
)

# A short burst is not worth reporting until it is over.
_BURST_S = 0.05


class Read(Protocol):
    """One source's reading into the open transaction."""

    ranges: dict[str, Range]
    clocks: PartitionClocks | None
    #: How many reads that the coordinator asked for are still under way.
    jobs: int
    has_ended: bool

    @property
    def is_behind(self) -> bool: ...

    @property
    def is_full(self) -> bool: ...

    def seal(self) -> dict[str, Range]:
        """Read no more into the transaction, and say what it has."""

    def finish(self, transaction: Transaction, /) -> None:
        """Tell the steps after it that the transaction has no more rows."""


class SourceReports:
    def __init__(self, task: TaskContext, reads: Mapping[str, Read]) -> None:
        self._task = task
        self._reads = reads
        self._open: Transaction | None = None
        self._opens = 0
        self._owes = self._said_full = self._said_behind = False
        self._said: Reading | None = None
        self._said_ended: frozenset[str] = frozenset()
        self._behind_since = NEVER

    def on_message(self, message: Message) -> None:
        match message:
            case Begin():
                self._open, self._said_ended = None, frozenset()
            case Abandon():
                self._open = None
                for read in self._reads.values():
                    read.seal()
            case Open():
                if message.transaction != self._open:
                    self._open, self._opens = message.transaction, 0
                    self._said, self._said_full = None, False
                self._opens += 1
                self._owes |= bool(message.due) or message.replay is not None
            case Seal():
                self._seal(message.transaction)

    def poll(self) -> float:
        if self._open is None:
            return NEVER
        reads, now = self._reads.values(), self._task.host.now()
        if any(read.clocks and read.clocks.has_events for read in reads):
            self._report_times(self._open)
        has_rows = any(read.ranges for read in reads)
        if has_rows and not self._said_full and any(read.is_full for read in reads):
            self._said_full = True
            self._task.tell_coordinator(Full(self._open))
        behind = any(read.is_behind for read in reads)
        self._behind_since = min(self._behind_since, now) if behind else NEVER
        if behind and not self._said_behind and now < self._behind_since + _BURST_S:
            return self._behind_since + _BURST_S
        if any(read.jobs for read in reads):
            return NEVER
        ended = frozenset(name for name, read in self._reads.items() if read.has_ended)
        has_changed = (
            self._owes
            or has_rows != bool(self._said and self._said.has_rows)
            or (behind, ended) != (self._said_behind, self._said_ended)
        )
        if has_changed:
            self._said = Reading(self._open, has_rows, behind, self._opens, ended)
            self._owes, self._said_behind, self._said_ended = False, behind, ended
            self._task.tell_coordinator(self._said)
        return NEVER

    def _report_times(self, transaction: Transaction) -> None:
        for name, read in self._reads.items():
            if read.clocks and (moved := read.clocks.report()):
                self._task.tell_coordinator(Times(transaction, name, moved))

    def _seal(self, transaction: Transaction) -> None:
        self._report_times(transaction)
        self._open = None
        self._said_behind = any(read.is_behind for read in self._reads.values())
        ranges = {name: found for name, read in self._reads.items() if (found := read.seal())}
        self._task.tell_coordinator(Sealed(transaction, ranges, self._said_behind))
        for read in self._reads.values():
            read.finish(transaction)
