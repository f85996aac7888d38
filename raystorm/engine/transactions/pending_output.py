"""Keeps a transaction's collected rows outside the coordinator, so that its death loses none.

The rows are sent there before the commit. Whichever coordinator next knows what is committed says
so, and they are then released, or dropped if their attempt failed.
"""

from collections.abc import Sequence
from typing import TypeVar

from raystorm.engine.messages import Output, OutputCommitted, PreCommit

Other = TypeVar("Other")


class PendingOutput:
    def __init__(self) -> None:
        self._held: PreCommit | None = None

    def pass_on(self, event: PreCommit | OutputCommitted | Other) -> Sequence[Output | Other]:
        """What there is to hear now, of this event and those before it."""
        if isinstance(event, PreCommit):
            self._held = event
            return []
        if isinstance(event, OutputCommitted):
            held, self._held = self._held, None
            return held.outputs if held and held.txid <= event.committed_txid else []
        return [event]
