"""Where a persistent aggregate lives: in the space, or in a backing map."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from raystorm.data import overflow
from raystorm.data.folds import Fold
from raystorm.data.groups import hashable
from raystorm.data.overflow import Merged
from raystorm.engine.user_code.retry import retry
from raystorm.operators.base import StepContext
from raystorm.space.state_reader import CommittedState
from raystorm.space.state_writer import StateWriter
from raystorm.state.maps import Key, MapState

#: The transaction's own partial results. It is given a way to read the stored ones, if it must.
Delta = Callable[[Callable[[], pa.RecordBatch]], pa.RecordBatch]


class Store(Protocol):
    def begin(self, fence: bytes) -> None:
        """A new attempt begins."""

    def update(
        self, txid: int, keys: Sequence[pa.Array], rows: int, delta: Delta, *, read_back: bool
    ) -> pa.RecordBatch | None:
        """Add to the partial results of distinct keys and, if asked, give the new ones."""

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> Merged: ...

    def close(self) -> None: ...


class SpaceStore:
    def __init__(self, context: StepContext, name: str, fold: Fold, cache_bytes: int) -> None:
        self._context, self._name, self._fold, self._cache_bytes = (
            context.user,
            name,
            fold,
            cache_bytes,
        )
        self._reader: CommittedState | None = None
        self._writer: StateWriter | None = None
        self._fence = b""

    def begin(self, fence: bytes) -> None:
        self._fence, self._writer = fence, None

    def update(
        self, txid: int, keys: Sequence[pa.Array], rows: int, delta: Delta, *, read_back: bool
    ) -> pa.RecordBatch | None:
        fold = self._fold

        @cache
        def old() -> Merged:
            return self.lookup(keys, rows)

        if self._writer is None:
            records, topology = self._context.space.records, self._context.topology
            self._writer = StateWriter(
                records, topology, self._name, self._open().fold, self._fence
            )
        written, new = delta(lambda: old().partial), None
        whole_values = [name for name, part in fold.parts.items() if part.merge == "custom"]
        if read_back or whole_values or self._writer.may_overflow(written):
            new = overflow.add_or_refuse(fold, old(), written)
            for name in whole_values:
                written = written.set_column(written.schema.get_field_index(name), name, new[name])
            new = new.filter(old().is_sound) if old().failed else new
        self._writer.write(txid, written)
        return new

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> Merged:
        stored = self._open().lookup(keys, rows)
        return stored._replace(partial=stored.partial.select(self._fold.partial.names))

    def close(self) -> None:
        pass

    def _open(self) -> CommittedState:
        if self._reader is None:
            records, topology = self._context.space.records, self._context.topology
            self._reader = CommittedState(
                records, topology, self._name, self._fold, self._cache_bytes
            )
        return self._reader


class MapStore:
    """A value is the aggregator's own where it has one part, and otherwise a list of the parts."""

    def __init__(self, context: StepContext, state: MapState, fold: Fold) -> None:
        self._context, self._state, self._fold = context, state, fold
        retry(
            context.task,
            f"prepare of {context.name!r}",
            lambda: state.backing.prepare(context.user),
        )

    def begin(self, fence: bytes) -> None:
        self._state.begin(fence)

    def update(
        self, txid: int, keys: Sequence[pa.Array], rows: int, delta: Delta, *, read_back: bool
    ) -> pa.RecordBatch | None:
        def apply(values: list[Any]) -> list[Any]:
            old = self._to_partial(keys, values)
            return self._to_values(self._fold.add(old, delta(lambda: old)))

        values = self._state.update(txid, self._to_keys(keys, rows), apply)
        return self._to_partial(keys, values) if read_back else None

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> Merged:
        values = self._state.get(self._to_keys(keys, rows))
        found = np.array([value is not None for value in values])
        return Merged(self._to_partial(keys, values), found)

    def close(self) -> None:
        retry(self._context.task, f"close of {self._context.name!r}", self._state.backing.close)

    @staticmethod
    def _to_keys(keys: Sequence[pa.Array], rows: int) -> list[Key]:
        columns = [key.to_pylist(maps_as_pydicts="strict") for key in keys]
        for index, key in enumerate(keys):
            if pa.types.is_nested(key.type) or pa.types.is_floating(key.type):
                columns[index] = list(map(hashable, columns[index]))
        return list(zip(*columns, strict=True)) if columns else [()] * rows

    def _to_values(self, partial: pa.RecordBatch) -> list[Any]:
        columns = [part.codec.to_list(partial[name]) for name, part in self._fold.parts.items()]
        return columns[0] if len(columns) == 1 else list(map(list, zip(*columns, strict=True)))

    def _to_partial(self, keys: Sequence[pa.Array], values: list[Any]) -> pa.RecordBatch:
        parts = list(self._fold.parts.values())
        columns = [values]
        if len(parts) > 1:
            columns = [[v if v is None else v[i] for v in values] for i in range(len(parts))]
        arrays = [part.codec.to_array(column) for part, column in zip(parts, columns, strict=True)]
        return pa.RecordBatch.from_arrays([*keys, *arrays], schema=self._fold.partial.arrow)
