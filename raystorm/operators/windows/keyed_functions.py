"""The step that runs a keyed function, and stores each key's value and timers."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.codecs import Codec
from raystorm.data.schema import Schema
from raystorm.engine.messages import Message
from raystorm.engine.operator import Input
from raystorm.engine.transactions.protocol import LATEST
from raystorm.errors import EmitError
from raystorm.operators.base import StepContext
from raystorm.operators.calling import Rows, StepPolicy
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.keyed import Keyed
from raystorm.operators.windows.keyed_calls import KeyedCalls, KeyedFunction, KeyState
from raystorm.operators.windows.timed import Shape
from raystorm.space.state_layout import VALUE
from raystorm.state.blocks import DUE, HASH
from raystorm.state.entries import TIME, by_key, kept_by_function, samples, with_columns
from raystorm.topology.settings import Options

# Between these, the task answers its messages.
_ROWS_AT_A_TIME = 8192


@dataclass(kw_only=True)
class Process(Keyed):
    function: KeyedFunction
    options: Options
    given: Schema
    emits: Schema
    value: Codec
    #: How long a key's value outlives its last row.
    expire: int | None
    _outlasts_the_end = True

    def describe(self) -> str:
        return "keyed function"

    def open(self, context: StepContext) -> None:
        super().open(context)
        runner = StepPolicy(context, self.options).runner
        self._calls = KeyedCalls(runner, self.function, self.emits, self.value, self.expire)
        runner.hook("prepare", partial(self.function.prepare, context.user))

    def on_message(self, message: Message) -> None:
        super().on_message(message)
        self._calls.runner.on_message(message)

    def watch(self) -> None:
        self._calls.runner.watch()

    def close(self) -> None:
        self._calls.runner.hook("close", self.function.close)

    def _layout(self) -> str:
        return f"a keyed function that keeps {self.value.label}"

    def _stored_columns(self) -> Schema:
        return kept_by_function(self.value)

    def _shape(self) -> Shape:
        return "function", Schema({VALUE: self.value}), ()

    def _process(
        self, scope: Scope, stored: pa.RecordBatch, fresh: pa.RecordBatch, watermark: int
    ) -> Generator[pa.RecordBatch, None, pa.RecordBatch]:
        identities = batches.concat([b.select([*self.keys.names, HASH]) for b in (stored, fresh)])
        groups = by_key(identities, self.keys.names)
        identities = identities.take(samples(groups))
        states = self._states_of(identities, stored, groups.ids[: len(stored)])
        owners = [states[index] for index in groups.ids[len(stored) :].tolist()]
        for start, stop in pairwise([*range(0, len(fresh), _ROWS_AT_A_TIME), len(fresh)]):
            rows = fresh[start:stop].select(self.given.names)
            given = Input(rows, self.given, Rows(scope, rows))
            times = fresh[TIME][start:stop].to_pylist()
            yield self._calls.process(given, times, owners[start:stop], is_closing=self._is_closing)
        yield self._calls.advance(states, watermark, is_closing=self._is_closing)
        kept = [i for i, state in enumerate(states) if state.value is not None or state._timers]
        return self._entries(identities.take(np.array(kept, np.intp)), [states[i] for i in kept])

    def _states_of(
        self, identities: pa.RecordBatch, stored: pa.RecordBatch, owners: batches.Indices
    ) -> list[KeyState]:
        keys = [row[0] if len(row) == 1 else tuple(row) for row in self.keys.rows(identities)]
        states = [KeyState(key, None, {}, LATEST) for key in keys]
        columns = [codec.to_list(stored[n]) for n, codec in self._stored_columns().fields.items()]
        for owner, *kept in zip(owners.tolist(), *columns, strict=True):
            states[owner] = KeyState(keys[owner], *kept)
        return states

    def _entries(self, identities: pa.RecordBatch, states: list[KeyState]) -> pa.RecordBatch:
        packed = [(state.value, state._timers, state._expiry) for state in states]
        try:
            columns = self._stored_columns().rows_to_batch(packed)
        except EmitError:
            self._calls.expect_replay()
            raise
        dues = [min([state._expiry, *state._timers.values()]) for state in states]
        named = dict(zip(columns.schema.names, columns.columns, strict=True))
        return with_columns(identities, named | {DUE: np.array(dues, np.int64)})
