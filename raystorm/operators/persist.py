"""Steps that write state. They hold a transaction's rows until it is its turn to commit."""

import copy
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.folds import Fold
from raystorm.data.keys import KEY_GROUPS, group_owners, hash_keys, key_groups
from raystorm.data.schema import Schema
from raystorm.engine.messages import Message
from raystorm.engine.transactions.protocol import Begin, Transaction
from raystorm.engine.user_code.collector import Outlets
from raystorm.engine.user_code.retry import retry
from raystorm.operators.aggregate import Folding
from raystorm.operators.aggregators import Reducer
from raystorm.operators.base import Gathering, Step, StepContext, visible
from raystorm.operators.row_folds import GroupedRows
from raystorm.operators.scopes import Scope
from raystorm.operators.stores import Delta, MapStore, SpaceStore, Store
from raystorm.space.state_layout import StateDescription, as_stored
from raystorm.state.custom import State
from raystorm.state.maps import MapState
from raystorm.topology.components import DEFAULT_STREAM
from raystorm.topology.functions import declaration_of


class Persisting(Step):
    commits = True
    #: Set by the planner if any step reads its new values.
    is_followed = False

    def description(self) -> StateDescription:
        raise NotImplementedError


@dataclass(kw_only=True)
class KeptAggregate(Persisting):
    fold: Fold
    #: None for state in the space.
    map_state: MapState | None
    cache_bytes: int

    def describe(self) -> str:
        where = "the space"
        if self.map_state is not None:
            where = f"{type(self.map_state.backing).__name__} ({self.map_state.kind})"
        return f"persist {', '.join(self.fold.measures)} in {where}"

    def description(self) -> StateDescription:
        if self.map_state is None:
            return StateDescription(as_stored(self.fold))
        return StateDescription(None, f"a {self.map_state.kind} map of {self.fold.partial}")

    def open(self, context: StepContext) -> None:
        super().open(context)
        self.store: Store
        if self.map_state is None:
            self.store = SpaceStore(context, context.name, self.fold, self.cache_bytes)
        else:
            self.store = MapStore(context, self.map_state, self.fold)

    def on_message(self, message: Message) -> None:
        if isinstance(message, Begin):
            self.store.begin(message.fence)

    def close(self) -> None:
        self.store.close()

    def _write(self, scope: Scope, keys: list[pa.Array], rows: int, delta: Delta) -> None:
        assert isinstance(scope, Transaction)
        new = self.store.update(scope.txid, keys, rows, delta, read_back=self.is_followed)
        if new is not None and self.is_followed:
            self.context.emit(scope, self.fold.finish(new))


@dataclass(kw_only=True)
class PersistPartials(KeptAggregate, Folding):
    def finish(self, scope: Scope) -> None:
        delta = self._take(scope)
        if len(delta):
            keys = [delta[name] for name in self.fold.keys.names]
            self._write(scope, keys, len(delta), lambda _: delta)
        self.context.done(scope)


@dataclass(kw_only=True)
class PersistRows(KeptAggregate, Gathering):
    """For reducers, which go on from the stored value with each row."""

    reducers: Mapping[str, Reducer]

    def complete(self, scope: Scope, *inputs: pa.RecordBatch) -> None:
        (batch,) = inputs
        if not len(batch):
            return
        groups = self.fold.groups_of(batch)
        grouped = GroupedRows(self.context.inputs[0], batch, groups)

        def delta(old: Callable[[], pa.RecordBatch]) -> pa.RecordBatch:
            reduced = {}
            for name, reducer in self.reducers.items():
                codec = self.fold.parts[part := f"{name}.0"].codec
                reduced[part] = codec.to_array(grouped.reduce(reducer, codec.to_list(old()[part])))
            return self.fold.reduce(batch, groups, given=reduced)

        self._write(scope, groups.keys, groups.count, delta)


@dataclass
class PartitionPersist(Persisting, Gathering):
    state: State
    updater: Callable[[Any, Any], Any]
    keys: tuple[str, ...]
    emits: Schema | None
    shards: dict[int, State] = field(default_factory=dict)

    @property
    def _by_key_group(self) -> bool:
        return bool(self.keys) and self.state.parallelism is None

    def describe(self) -> str:
        return f"persist in {type(self.state).__name__} ({self.state.kind})"

    def description(self) -> StateDescription:
        shards = (
            "key group" if self._by_key_group else f"each of {self.state.parallelism or 1} tasks"
        )
        return StateDescription(None, f"a state with a shard for {shards}, by {list(self.keys)}")

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        expects = declaration_of(self.updater).attributes.get("expects")
        return {*Schema.of(expects or given).names, *self.keys}

    def open(self, context: StepContext) -> None:
        super().open(context)
        user_context = context.user
        owned = [user_context.task_index]
        if self._by_key_group:
            owned = np.flatnonzero(
                group_owners(user_context.task_count) == user_context.task_index
            ).tolist()
        self.shards = {shard: copy.deepcopy(self.state) for shard in owned}
        for shard, state in self.shards.items():
            retry(
                context.task, f"open of {context.name!r}", partial(state.open, user_context, shard)
            )

    def shares(self, batch: pa.RecordBatch, keys: tuple[str, ...]) -> Iterator[tuple[State, Any]]:
        """Each shard with its rows: those that have its keys or, with no key, all of them."""
        if not (self._by_key_group and keys):
            yield from ((state, batch) for state in self.shards.values())
            return
        groups = key_groups(hash_keys([batch[key] for key in keys]))
        for group, rows in batches.split_by(groups, KEY_GROUPS):
            yield self.shards[group], batch.take(rows)

    def complete(self, scope: Scope, *inputs: pa.RecordBatch) -> None:
        assert isinstance(scope, Transaction)
        if not len(inputs[0]):
            return
        schema, takes_batches = (
            visible(self.context.inputs[0]),
            declaration_of(self.updater).batches,
        )
        new_values = []
        for state, share in self.shares(inputs[0], self.keys):
            state.begin_commit(scope.txid)
            rows = share.select(schema.names) if takes_batches else list(schema.rows(share))
            new_values += self._collect(self.updater(state, rows), takes_batches)
            state.commit(scope.txid)
        if new_values and self.emits is not None:
            self.context.emit(scope, batches.concat(new_values))

    def close(self) -> None:
        for state in self.shards.values():
            retry(self.context.task, f"close of {self.context.name!r}", state.close)

    def _collect(self, result: Any, takes_batches: bool) -> list[pa.RecordBatch]:
        streams = {} if self.emits is None else {DEFAULT_STREAM: self.emits}
        items = list(Outlets(self.context.name, streams).items_of(result))
        if self.emits is None or not items:
            return []
        if takes_batches:
            return list(map(self.emits.conform, items))
        return [self.emits.rows_to_batch(items)]
