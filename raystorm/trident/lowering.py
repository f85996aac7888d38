"""Turns the aggregators that a user names into a fold."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raystorm.data.codecs import Codec
from raystorm.data.declarations import codec_for
from raystorm.data.folds import Fold, FromRows, Measure, Part
from raystorm.data.groups import Groups
from raystorm.data.nullable import optional
from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.operators.aggregators import Aggregator, BuiltIn, Combiner, Reducer
from raystorm.operators.row_folds import GroupedRows
from raystorm.trident import schemas

if TYPE_CHECKING:
    from raystorm.trident.streams import Stream


def lowered(
    stream: "Stream", keys: tuple[str, ...], general: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Fold, dict[str, Reducer]]:
    if not general and not named:
        raise DefinitionError("it needs an aggregator, such as count=trident.Count()")
    for aggregator in general:
        if not isinstance(aggregator, Aggregator):
            raise DefinitionError(f"give {aggregator!r} a field name, as in total=trident.Sum('x')")
    measures, reducers = {}, {}
    for name, aggregator in named.items():
        if isinstance(aggregator, BuiltIn):
            stream.check_fields(name, [aggregator.field] if aggregator.field else [])
            measures[name] = aggregator.measure(stream.schema)
            continue
        if not isinstance(aggregator, Combiner | Reducer):
            raise DefinitionError(
                f"{name}={aggregator!r} is not an instance of a built-in aggregator, a Combiner or "
                "a Reducer. A general Aggregator is passed without a name, and is not persistent"
            )
        codec = optional(codec_for(aggregator.returns))
        if isinstance(aggregator, Reducer):
            reducers[name] = aggregator
            measures[name] = Measure(codec, (Part("last", codec),))
            continue
        from_rows = FromRows(stream.schema, partial(_combined, aggregator, codec, stream.schema))
        part = Part("custom", codec, None, aggregator.combine, aggregator.zero, from_rows)
        measures[name] = Measure(codec, (part,))
    fold = Fold(stream.node.schema.select(stream.scope_keys + keys), measures)
    schemas.extended(fold.keys, fold.values)
    return fold, reducers


def _combined(
    combiner: Combiner, codec: Codec, seen: Schema, batch: pa.RecordBatch, groups: Groups
) -> list[Any]:
    return GroupedRows(seen, batch, groups).combine(combiner, codec)
