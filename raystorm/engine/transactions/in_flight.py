"""What the coordinator knows of a transaction between its opening and its commit."""

from dataclasses import dataclass, field

from raystorm.engine.host import NEVER
from raystorm.engine.transactions.log import Logged, Outcome
from raystorm.engine.transactions.protocol import Ranges, TimeSnapshot, Transaction
from raystorm.topology.graph import TaskId


@dataclass
class InFlight:
    id: Transaction
    replayed: Logged | None
    before: TimeSnapshot
    unsealed: set[TaskId]
    unprepared: set[TaskId]
    unwritten: set[TaskId]
    unmarked: set[int]
    #: For each task that was given something to read, the count of `Open`s that it must reach.
    owed: dict[TaskId, int] = field(default_factory=dict)
    opens: int = 0
    asked: set[str] = field(default_factory=set)
    filling_since: float = NEVER
    is_full: bool = False
    #: Time has come for something, so it is committed even with no rows.
    is_due: bool = False
    #: It is the last, and closes every window.
    is_draining: bool = False
    sealed_at: float = NEVER
    is_logged: bool = False
    is_committing: bool = False
    is_pre_committed: bool = False
    held_bytes: int = 0
    ranges: Ranges = field(default_factory=dict)
    snapshot: TimeSnapshot | None = None
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def is_sealing(self) -> bool:
        return self.sealed_at != NEVER

    @property
    def is_replay(self) -> bool:
        return self.replayed is not None

    @property
    def is_empty(self) -> bool:
        return self.filling_since == NEVER
