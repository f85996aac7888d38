"""Sets aside the rows that a sink refuses, by the rules for any other step's failed calls."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Mask
from raystorm.engine.messages import Message
from raystorm.engine.transactions.protocol import Transaction
from raystorm.operators.base import Gathering, StepContext
from raystorm.operators.calling import Caller
from raystorm.operators.persist import Committing, Work
from raystorm.space.state_layout import StateDescription
from raystorm.topology.components import BatchBolt
from raystorm.topology.settings import Options

# Each call has `timeout_s`, and a refusal costs a search through its rows.
_CALL_ROWS = 1 << 14


@dataclass(kw_only=True)
class WriteWithBolt(Committing, Gathering):
    """Gives a transaction's rows, in its turn to commit, to a bolt that writes all or none."""

    sink: BatchBolt
    options: Options
    stored_as: StateDescription

    def describe(self) -> str:
        return f"write with {type(self.sink).__name__}"

    def description(self) -> StateDescription:
        return self.stored_as

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._caller = Caller(context, self.sink, self.options, None, lambda *_: None)

    def on_message(self, message: Message) -> None:
        super().on_message(message)
        self._caller.on_message(message)

    def watch(self) -> None:
        self._caller.watch()

    def close(self) -> None:
        self._caller.close()

    def _commit(self, scope: Transaction) -> Work:
        [held] = self.scopes.pop(scope, [[]])
        rows = self.context.inputs[0].concat(held)
        for start in range(0, len(rows), _CALL_ROWS):
            self._caller.call(scope, rows.slice(start, _CALL_ROWS), lambda: None)
            yield None


class Checked(BatchBolt):
    """A filter that keeps every row, unless `check` raises on it."""

    stateless = True

    def __init__(self, check: Callable[[pa.RecordBatch], object]) -> None:
        self._check = check

    def execute(self, batch: pa.RecordBatch, /) -> Mask:
        self._check(batch)
        return np.ones(len(batch), bool)
