"""Storm's batch spout: a source that is asked for each transaction's rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import Any

from raystorm.data.schema import SchemaLike
from raystorm.errors import DefinitionError
from raystorm.space.space import Space
from raystorm.topology.context import Context
from raystorm.topology.declaring import as_spout
from raystorm.topology.sources import Replay, Source


class End(Enum):
    END = "end"


#: What `BatchSpout.emit` returns when its partition has run out.
END = End.END


class BatchSpout(ABC):
    """An input that is asked for each transaction's rows. Each task works on its own copy.

    It declares `emits` and `replay` as an `rs.Source` does, and with `interval_s`, the seconds from
    one of its transactions to the next. A transaction waits for `emit`, so an input that may block
    is better made an `rs.Source`.
    """

    emits: SchemaLike
    #: "transactional" promises that `emit` gives the same rows whenever it is given the same txid.
    replay: Replay = "none"
    #: Seconds from one of its transactions to the next. 0 is as fast as they can be committed.
    interval_s = 0.0
    #: As for a `Source`. Its partitions are fixed.
    bounded = True
    is_auxiliary = False

    def partitions(self) -> Sequence[str]:
        """They are dealt to the tasks, and each is asked for every transaction."""
        return ["0"]

    def place_of(self, partition: str) -> tuple[str, int]:
        """See `Source.place_of`."""
        return partition, 0

    def prepare(self, context: Context) -> None:  # noqa: B027 - optional
        """Called in each task, before anything else."""

    @abstractmethod
    def emit(self, txid: int, partition: str) -> Any:
        """Rows or a batch, None if there are none for now, or `END`.

        Txids count from 1. They have no gaps unless the topology has other sources too.
        """

    def ack(self, txid: int) -> None:  # noqa: B027 - optional
        """This transaction, and every earlier one, is committed. A crash may skip or repeat it."""

    def read_only(self, space: Space | None) -> "BatchSpout":
        """See `Source.read_only`. By default the copy is never acked."""
        spout = copy.copy(self)
        spout.ack = lambda txid: None  # type: ignore[method-assign]
        return spout

    def close(self) -> None:  # noqa: B027 - optional
        """Called on an orderly stop."""


def as_source(source: Any, emits: SchemaLike) -> Source | BatchSpout:
    """What a Trident stream can read, from what a user passes."""
    code = source if isinstance(source, BatchSpout) else as_spout(source, emits)
    if not isinstance(code, Source | BatchSpout):
        raise DefinitionError(
            "a generator or an rs.Spout cannot go back to a position, as a transaction needs. "
            "Write its rows to a stream in the space, or make it an rs.Source"
        )
    return code
