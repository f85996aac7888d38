"""A *scope* is what Trident's aggregates and joins range over: a transaction, or DRPC calls."""

from typing import NamedTuple, Self

from raystorm.engine.transactions.protocol import Transaction

#: In a DRPC stream every batch has this hidden field: which call of its scope a row belongs to.
CALL = "__call"


class Calls(NamedTuple):
    """Concurrent calls of one function, which travel together."""

    function: str
    epoch: int
    number: int
    size: int

    def take(self, rows: object) -> Self:
        return self


Scope = Transaction | Calls
