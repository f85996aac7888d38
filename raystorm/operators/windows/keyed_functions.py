"""Functions of the user's own that keep a value and timers for each key."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.codecs import Codec
from raystorm.data.declarations import codec_for
from raystorm.data.schema import Schema, SchemaLike
from raystorm.engine.transactions.protocol import LATEST, DeadLetters, Transaction
from raystorm.engine.transactions.watermarks import MICROSECONDS
from raystorm.engine.user_code import dead_letters
from raystorm.engine.user_code.collector import Outlets
from raystorm.engine.user_code.failures import describe_row
from raystorm.engine.user_code.retry import Attempts, retry
from raystorm.operators.base import RowError, StepContext
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.entries import TIME, by_key, samples, with_columns
from raystorm.operators.windows.keyed import Keyed
from raystorm.operators.windows.kinds import Seconds, duration
from raystorm.operators.windows.sorted_blocks import DUE, HASH
from raystorm.topology.components import DEFAULT_STREAM
from raystorm.topology.context import Context
from raystorm.topology.settings import Options

_VALUE, _TIMERS, _EXPIRY = "__value", "__timers", "__expiry"
_TIMER_MAP = codec_for(dict[str, int])
# Between these, the task answers its messages.
_ROWS_AT_A_TIME = 8192


class KeyState:
    """What a keyed function has for one key. It is committed with the source positions."""

    __slots__ = ("_expiry", "_is_frozen", "_now", "_timers", "key", "value")

    def __init__(self, key: Any, value: Any, timers: dict[str, int], expiry: int) -> None:
        #: A key of several fields is a tuple.
        self.key = key
        #: Set it, or change it in place. A key with no value and no timer takes no room.
        self.value = value
        self._timers, self._expiry = timers, expiry
        self._now = 0
        self._is_frozen = False

    @property
    def time(self) -> float:
        """That of the row or the timer in hand, in seconds since the epoch."""
        return self._now / MICROSECONDS

    def set_timer(self, after_s: Seconds, name: str = "timer") -> None:
        """Have `on_timer` called that long after `time`. It replaces a timer of the same name."""
        if not isinstance(name, str):
            raise TypeError(f"a timer's name is text, not {name!r}")
        due = self._now + duration("after_s", after_s)
        if not self._is_frozen:
            self._timers[name] = due

    def cancel_timer(self, name: str = "timer") -> None:
        self._timers.pop(name, None)

    def clear(self) -> None:
        """Drop the value and every timer."""
        self.value = None
        self._timers.clear()


class KeyedFunction(ABC):
    """Each key's rows and timers come in order of time. Keep nothing but in the `KeyState`."""

    #: The fields of what `process` and `on_timer` return or yield.
    emits: SchemaLike
    #: The type of a key's value.
    keeps: Any = object

    def prepare(self, user_context: Context) -> None:  # noqa: B027 - optional
        """Called in each task, before anything else."""

    @abstractmethod
    def process(self, row: Any, state: KeyState, /) -> Any: ...

    def on_timer(self, name: str, state: KeyState, /) -> Any:  # noqa: B027 - optional
        """Called before any row of the timer's own time."""

    def close(self) -> None:  # noqa: B027 - optional
        """Called on an orderly stop."""


class PlainKeyedFunction(KeyedFunction):
    def __init__(self, function: Callable[[Any, KeyState], Any]) -> None:
        self._function = function

    def process(self, row: Any, state: KeyState, /) -> Any:
        return self._function(row, state)


@dataclass(kw_only=True)
class Process(Keyed):
    function: KeyedFunction
    options: Options
    given: Schema
    emits: Schema
    value: Codec
    #: How long a key's value outlives its last row.
    expire: int | None

    def describe(self) -> str:
        return "keyed function"

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._items_of = Outlets(context.name, {DEFAULT_STREAM: self.emits}).items_of
        self._emitted: list[Any] = []
        self._retry("prepare", partial(self.function.prepare, context.user))

    def close(self) -> None:
        self._retry("close", self.function.close)

    def _retry(self, what: str, call: Callable[[], None]) -> None:
        retry(self.context.task, f"{what} of {self.context.name!r}", call, options=self.options)

    def _layout(self) -> str:
        return f"a keyed function that keeps {self.value.label}"

    def _stored_columns(self) -> Schema:
        return Schema({_VALUE: self.value, _TIMERS: _TIMER_MAP, _EXPIRY: codec_for(int)})

    def _process(
        self, scope: Scope, stored: pa.RecordBatch, fresh: pa.RecordBatch, watermark: int
    ) -> Generator[pa.RecordBatch, None, pa.RecordBatch]:
        identities = batches.concat([b.select([*self.keys.names, HASH]) for b in (stored, fresh)])
        groups = by_key(identities, self.keys.names)
        identities = identities.take(samples(groups))
        states = self._states_of(identities, stored, groups.ids[: len(stored)])
        owners = [states[index] for index in groups.ids[len(stored) :].tolist()]
        for start, stop in pairwise([*range(0, len(fresh), _ROWS_AT_A_TIME), len(fresh)]):
            self._run(scope, fresh[start:stop], owners[start:stop])
            yield self._take_emitted()
        for state in states:
            self._catch_up(state, watermark)
        yield self._take_emitted()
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
        columns = self._stored_columns().rows_to_batch(packed)
        dues = [min([state._expiry, *state._timers.values()]) for state in states]
        named = dict(zip(columns.schema.names, columns.columns, strict=True))
        return with_columns(identities, named | {DUE: np.array(dues, np.int64)})

    def _run(self, scope: Scope, fresh: pa.RecordBatch, states: list[KeyState]) -> None:
        process, is_guarded = self.function.process, self.options.on_error == "dead_letter"
        rows, times = self.given.rows(fresh), fresh[TIME].to_pylist()
        for index, (row, time, state) in enumerate(zip(rows, times, states, strict=True)):
            if state._timers or state._expiry <= time:
                self._catch_up(state, time)
            state._now = time
            if is_guarded:
                self._try(scope, row, state, fresh.slice(index, 1))
            else:
                try:
                    self._collect(process(row, state))
                except Exception as error:
                    raise RowError(error, describe_row(row)) from error
            state._expiry = LATEST if self.expire is None else time + self.expire

    def _try(self, scope: Scope, row: Any, state: KeyState, entry: pa.RecordBatch) -> None:
        """A call that raises leaves nothing behind, and its row is set aside in the end."""
        assert isinstance(scope, Transaction)
        task, name, emitted = self.context.task, self.context.name, len(self._emitted)
        attempts = Attempts(task, self.options, task.graph.settings.max_tries)
        while True:
            before = copy.deepcopy(state.value), dict(state._timers)
            try:
                self._collect(self.function.process(row, state))
                self.value.check(state.value)
                return
            except Exception as error:
                state.value, state._timers = before
                del self._emitted[emitted:]
                if (delay := attempts.delay_after(error)) is None:
                    letters = dead_letters.make(task, name, entry.select(self.given.names), error)
                    task.tell_coordinator(DeadLetters(scope, name, batches.encode(letters)))
                    return
            task.host.pause(delay)

    def _catch_up(self, state: KeyState, time: int) -> None:
        """Fire the timers that are due, and let the value expire, each in its turn."""
        # Or a timer that sets itself again would keep the input from ever ending.
        state._is_frozen = self._is_closing
        while state._timers:
            due, name = min((due, name) for name, due in state._timers.items())
            if due > time:
                break
            if state._expiry < due:
                state.value, state._expiry = None, LATEST
            del state._timers[name]
            state._now = due
            try:
                self._collect(self.function.on_timer(name, state))
            except Exception as error:
                raise RowError(error, f"timer {name!r} of key {state.key!r:.200}") from error
            if self.expire is not None and state._expiry == LATEST and state.value is not None:
                state._expiry = due + self.expire
        state._is_frozen = False
        # The end of the input is no reason to forget: a later run may have more.
        if state._expiry <= time < LATEST:
            state.value, state._expiry = None, LATEST

    def _collect(self, result: Any) -> None:
        for row in self._items_of(result):
            self._emitted.append(self.emits.pack(row, check_all=True))

    def _take_emitted(self) -> pa.RecordBatch:
        emitted, self._emitted = self._emitted, []
        return self.emits.packed_to_batch(emitted)
