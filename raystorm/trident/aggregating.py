"""Grouped streams, and the steps that an aggregate is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError
from raystorm.operators.aggregate import AggregateRows, Combine, Complete
from raystorm.operators.base import Step
from raystorm.operators.persist import PersistPartials, PersistRows
from raystorm.operators.reshape import FirstN
from raystorm.operators.windows.kinds import Seconds, Window
from raystorm.state.blocks import DEFAULT_CACHE_BYTES
from raystorm.state.maps import BackingMap, Kind, MapState, SpaceMap
from raystorm.topology.functions import default_name
from raystorm.topology.naming import blaming
from raystorm.topology.settings import OnError, Options
from raystorm.trident import persisting, schemas, windowing
from raystorm.trident.lowering import lowered
from raystorm.trident.persisting import StateHandle
from raystorm.trident.windowing import TimedKeywords, WindowedStream

if TYPE_CHECKING:
    from raystorm.trident.streams import Stream


@dataclass(frozen=True)
class GroupedStream:
    stream: "Stream"
    keys: tuple[str, ...]

    def aggregate(self, *general: Any, **named: Any) -> "Stream":
        """The key and the results, for each group of each transaction or call."""
        return aggregate(self.stream, self.keys, general, named, moves_rows=True)

    def window(
        self, window: Window, *, early_s: Seconds | None = None, **options: Unpack[TimedKeywords]
    ) -> WindowedStream:
        """Windows of each key's rows, across transactions. Call `aggregate` on the result.

        With `early_s`, open windows are reported that often too, and results have a field `final`.
        """
        return WindowedStream(self.stream, self.keys, window, early_s, options)

    def process(
        self,
        function: Any,
        *,
        emits: SchemaLike = None,
        keeps: Any = None,
        expire_s: Seconds | None = None,
        on_error: OnError = "stop",
        transient: tuple[type[BaseException], ...] = (),
        timeout_s: float | None = None,
        **options: Unpack[TimedKeywords],
    ) -> "Stream":
        """What a `KeyedFunction`, or a plain `function(row, state)`, makes of each key's rows.

        `keeps` is the type of a key's value, which is forgotten `expire_s` after its last row.
        """
        name = options.get("name") or default_name(function)
        with blaming(f"process({name})"):
            calls = Options(on_error=on_error, transient=transient, timeout_s=timeout_s)
            return windowing.process(
                self.stream, self.keys, function, name, (emits, keeps), expire_s, calls, options
            )

    def first_n(
        self, count: int, by: str | Sequence[str] = (), *, reverse: bool = False
    ) -> "Stream":
        """The first rows of each group, in ascending order of `by`; nulls last."""
        stream, fields = self.stream, schemas.names(by)
        stream.check_fields("first_n", fields)
        if not isinstance(count, int) or count < 1:
            raise DefinitionError(
                f"first_n: the count must be a whole number above 0, not {count!r}"
            )
        for name in fields:
            if stream.schema.fields[name].mutable:
                raise DefinitionError(f"first_n: {name!r} is not a type that can be sorted")
        step = FirstN(count, fields, reverse, stream.scope_keys + self.keys)
        local = stream.then("first_n", step, stream.node.schema, keeps_keys=True)
        return local.keyed_by(self.keys).then("first_n", step, stream.node.schema, keeps_keys=True)

    def persistent_aggregate(
        self,
        name: str,
        /,
        *,
        backing: BackingMap | None = None,
        kind: Kind | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_keys: int = 100_000,
        parallelism: int | None = None,
        exactly_once: bool = True,
        transient: tuple[type[BaseException], ...] = (),
        **named: Any,
    ) -> StateHandle:
        """Keep a running aggregate for each key, as the state `name`, given as `field=aggregator`.

        It lives in the space, behind a cache of `cache_bytes` for each task that reads it. Given a
        `backing` map or a `kind`, it lives there, by Storm's rules, behind `cache_keys` entries.
        """
        with blaming(f"state {name!r}"):
            map_state = None
            if backing is not None or kind is not None:
                map_state = MapState(backing or SpaceMap(), kind or "opaque", cache_keys)
            persisting.check_guarantee(self.stream, kind or "opaque", exactly_once=exactly_once)
            stream = self.stream
            fold, reducers = lowered(stream, self.keys, (), named)
            step: Step
            if reducers:
                step = PersistRows(
                    fold=fold, map_state=map_state, cache_bytes=cache_bytes, reducers=reducers
                )
            else:
                stream = stream.then("combine", Combine(fold), fold.partial, keeps_keys=True)
                step = PersistPartials(fold=fold, map_state=map_state, cache_bytes=cache_bytes)
            step.transient = Options(transient=transient).transient
            return persisting.keep(stream, name, step, self.keys, fold.result, parallelism)


def aggregate(
    stream: "Stream",
    keys: tuple[str, ...],
    general: Sequence[Any],
    named: Mapping[str, Any],
    *,
    moves_rows: bool,
) -> "Stream":
    with blaming("aggregate"):
        fold, reducers = lowered(stream, keys, general, named)
        schema = fold.result
        for aggregator in general:
            schema = schemas.extended(schema, Schema.of(aggregator.emits))
    step: Step
    if general or reducers:
        step = AggregateRows(fold, reducers, general, is_global=not keys)
    else:
        stream = stream.then("combine", Combine(fold), fold.partial, keeps_keys=True)
        step = Complete(fold, is_global=not keys)
    stream = stream.keyed_by(keys) if moves_rows else stream
    return stream.then("aggregate", step, schema, keeps_keys=bool(keys))
