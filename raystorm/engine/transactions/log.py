"""What the coordinator needs of the durable log of transactions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import pyarrow as pa

from raystorm.engine.messages import Output
from raystorm.engine.transactions.protocol import Positions, Ranges, TimeSnapshot
from raystorm.engine.transactions.watermarks import TimeRecord
from raystorm.space.records import Change


class Logged(NamedTuple):
    ranges: Ranges
    snapshot: TimeSnapshot | None


@dataclass
class Outcome:
    """What is written in one piece with a commit."""

    positions: Positions = field(default_factory=dict)
    dead_letters: list[tuple[str, pa.Buffer]] = field(default_factory=list)
    collected: list[Output] = field(default_factory=list)
    #: Changes to the manifests of states.
    state: list[Change] = field(default_factory=list)
    time: TimeRecord = field(default_factory=TimeRecord)


@dataclass(frozen=True)
class Recovered:
    attempt: int
    fence: bytes
    committed_txid: int
    positions: Positions
    #: The transactions after that one, in order.
    logged: Sequence[Logged]
    time: TimeRecord = field(default_factory=TimeRecord)

    def replays(self) -> Iterator[Logged]:
        """Those logged, without the snapshots that are stale.

        A snapshot is stale if an earlier transaction has a newer one. That transaction was replayed
        with other rows, so this one's watermark no longer follows from it.
        """
        latest = self.time.snapshot.now
        for each in self.logged:
            if each.snapshot and each.snapshot.now > latest:
                latest = each.snapshot.now
                yield each
            else:
                yield each._replace(snapshot=None)


class TransactionLog(Protocol):
    """Each call may raise `TransientError`, and is then followed by `begin_attempt`."""

    def begin_attempt(self) -> Recovered: ...

    def record(self, txid: int, logged: Logged) -> None: ...

    def commit(self, txid: int, outcome: Outcome) -> None: ...
