"""The step that numbers rows, for aggregators that go by their order.

Partial results are merged in any order, so each value carries its place with it.
"""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.engine.transactions.protocol import Transaction
from raystorm.operators.base import Step, joined
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.times import TimeField

_TIME, _TXID, _ARRIVAL = "__order_time", "__order_txid", "__order_arrival"


@dataclass
class NumberRows(Step):
    time: TimeField | None

    @property
    def added(self) -> Schema:
        """The hidden fields by which rows are in order, the most significant first."""
        return Schema.of(dict.fromkeys([_TIME, _TXID, _ARRIVAL][not self.time :], int))

    def describe(self) -> str:
        return f"order by {self.time.name}, then arrival" if self.time else "order by arrival"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, *([self.time.name] if self.time else [])} - self.added.fields.keys()

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        start = self.scopes.get(scope, 0)
        self.scopes[scope] = start + len(batch)
        columns = {_TIME: self.time.of(batch)} if self.time else {}
        columns[_TXID] = np.full(len(batch), scope.txid if isinstance(scope, Transaction) else 0)
        columns[_ARRIVAL] = np.arange(start, start + len(batch))
        self.context.emit(scope, joined(batch, pa.record_batch(columns)))

    def finish(self, scope: Scope) -> None:
        self.scopes.pop(scope, None)
        self.context.done(scope)
