"""Consecutive row functions, which pass their rows on as Python values.

The planner links them; see `plan/chains.py`. Only the first of a chain reads Arrow, and only the
last writes it. Each is still a step, with its own counts, timeout and tries.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from operator import add, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.data.rows import row_class
from raystorm.data.schema import Schema
from raystorm.engine.operator import Input
from raystorm.engine.user_code.value_calls import ValueCalls
from raystorm.operators.apply import Apply
from raystorm.operators.base import StepContext, joined, visible
from raystorm.operators.calling import Rows
from raystorm.operators.scopes import Scope

# Few enough to stay in the processor's cache from one function to the next.
_ROWS_AT_A_TIME = 8192


@dataclass(frozen=True, slots=True)
class Values:
    #: The fields of `rows`, which are those that the next function sees.
    schema: Schema
    rows: list[tuple[Any, ...]]
    #: The same rows' hidden fields, and those that came in as Arrow and so need no converting back.
    carried: pa.RecordBatch

    def __getitem__(self, rows: slice) -> "Values":
        return Values(self.schema, self.rows[rows], self.carried[rows])

    def take(self, rows: Indices) -> "Values":
        chosen = list(map(self.rows.__getitem__, rows.tolist()))
        return Values(self.schema, chosen, batches.take(self.carried, rows))

    def to_batch(self, names: Iterable[str]) -> pa.RecordBatch:
        names, batch = list(names), self.carried
        if missing := [name for name in names if name not in batch.schema.names]:
            packed = list(map(itemgetter(*map(self.schema.names.index, missing)), self.rows))
            batch = joined(batch, self.schema.select(missing).packed_to_batch(packed))
        return batch.select(names)


@dataclass
class ChainedApply(Apply):
    #: The next function of the chain, unless this is the last.
    follower: str | None = None

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._seen, self._shown = visible(context.inputs[0]), visible(context.schema)
        self._calls = ValueCalls(self._caller.runner, self.code.execute, self._caller.outlets)

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        for start in range(0, len(batch), _ROWS_AT_A_TIME):
            part = batch.slice(start, _ROWS_AT_A_TIME)
            self.push_values(scope, Values(self._seen, self._seen.tuples(part), part))

    def push_values(self, scope: Scope, given: Values) -> None:
        if self._caller.runner.is_tracing:  # it knows rows by their form in Arrow
            super().push(scope, 0, given.to_batch(self.context.inputs[0].names))
            return
        kind = row_class(self._seen.names)
        while not self.context.stage.is_stale(scope):
            self.context.enter(scope)
            as_input = partial(self._as_input, scope, given)
            done, packed, parents = self._calls.run(given.rows, kind, as_input)
            if done == len(given.rows):
                self._pass_on(scope, given, packed, parents)
                return
            self._pass_on(scope, given[:done], packed, parents)
            given = given[done:]

    def _as_input(self, scope: Scope, given: Values, index: int) -> Input:
        whole = given[index : index + 1].to_batch(self.context.inputs[0].names)
        return Input(whole.select(self._seen.names), self._seen, Rows(scope, whole))

    def _pass_on(
        self, scope: Scope, given: Values, packed: list[Any], parents: Indices | None
    ) -> None:
        context, emits = self.context, self.emits
        if not packed:
            return
        if emits is None:
            kept = np.flatnonzero(packed)
            output = given.take(kept if parents is None else parents[kept])
        elif self.follower is None:
            names = [name for name in context.schema.names if name not in emits.fields]
            self._receive(scope, given.to_batch(names), emits.packed_to_batch(packed), parents)
            return
        else:
            made = list(zip(packed)) if len(emits.names) == 1 else packed
            output = self._output(given, made, parents)
        if self.follower is None:
            context.emit(scope, output.to_batch(context.schema.names))
        elif output.rows:
            follower = context.stage.step(self.follower)
            assert isinstance(follower, ChainedApply)
            push = partial(follower.push_values, scope, output)
            context.stage.hand_over(context.name, self.follower, scope, len(output.rows), push)

    def _output(
        self, given: Values, made: list[tuple[Any, ...]], parents: Indices | None
    ) -> Values:
        if self.mode == "each":
            given = given if parents is None else given.take(parents)
            return Values(self._shown, list(map(add, given.rows, made)), given.carried)
        hidden = [name for name in self.context.schema.names if name not in self._shown.fields]
        carried = given.carried.select(hidden)
        return Values(
            self._shown, made, carried if parents is None else batches.take(carried, parents)
        )
