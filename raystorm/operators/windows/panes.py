"""The half of a window that runs before the shuffle."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.data.folds import Fold
from raystorm.data.groups import Groups
from raystorm.data.schema import Schema
from raystorm.engine.transactions.protocol import EARLIEST, LATEST
from raystorm.operators.base import Step, StepContext
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.kinds import Calendar, Session, Sliding
from raystorm.operators.windows.times import TimeField
from raystorm.state.entries import (
    LAST,
    TIME,
    by_key,
    combined,
    greatest,
    least,
    numbers,
    samples,
    subdivided,
    with_columns,
)

# After a batch that did not shrink by half, this many times its rows pass without being combined.
_RESPITE = 8


@dataclass
class CombinePanes(Step):
    """A *pane* is a stretch of time in which a key's rows share their windows, or their session."""

    fold: Fold
    time: TimeField
    window: Sliding | Calendar | Session

    @property
    def schema(self) -> Schema:
        times = numbers(TIME, LAST) if isinstance(self.window, Session) else numbers(TIME)
        return combined(self.fold.partial, times)

    def describe(self) -> str:
        return f"combine {', '.join(self.fold.measures)} by pane"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*self.fold.reads, self.time.name}

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._respite_rows = 0

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        firsts: Indices = self.time.of(batch)
        lasts = firsts
        keys = batch.select(self.fold.keys.names)
        self._respite_rows -= len(batch)
        if self._respite_rows >= 0:
            groups = Groups(np.arange(len(batch)), len(batch), keys.columns)
        else:
            panes = subdivided(by_key(batch, self.fold.keys.names), self._panes_of(firsts))
            self._respite_rows = _RESPITE * len(batch) if 2 * panes.count > len(batch) else 0
            rows = samples(panes)
            groups = Groups(panes.ids, panes.count, [key.take(rows) for key in keys.columns])
            firsts, lasts = least(groups, firsts, LATEST), greatest(groups, lasts, EARLIEST)
        partial = self.fold.reduce(batch, groups)
        self.context.emit(scope, with_columns(partial, {TIME: firsts, LAST: lasts}))

    def _panes_of(self, times: Indices) -> Indices:
        window = self.window
        if isinstance(window, Session):
            return times // window.gap
        # A new pane begins wherever a window starts or ends.
        return window.span.first_at(times) + window.span.last_at(times)
