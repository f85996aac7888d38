"""Turns the aggregators that a user names into a fold."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from raystorm.data.codecs import Codec
from raystorm.data.declarations import codec_for
from raystorm.data.folds import Fold, FromRows, Measure, Part
from raystorm.data.groups import Groups
from raystorm.data.nullable import optional
from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.expressions.builder import Expr
from raystorm.operators.aggregators import Aggregator, BuiltIn, Combiner, Reducer
from raystorm.operators.row_folds import GroupedRows
from raystorm.plan.logical import Aggregators, Select
from raystorm.plan.lowering import rows, schemas
from raystorm.plan.lowering.flow import Flow


def fold_of(
    flow: Flow, keys: tuple[str, ...], aggregators: Aggregators
) -> tuple[Flow, Fold, dict[str, Reducer]]:
    """The rows to fold, with a hidden field for each expression; the fold; and its reducers."""
    general, named = aggregators.general, aggregators.named
    if not general and not named:
        raise DefinitionError("it needs an aggregator, such as count=trident.Count()")
    for aggregator in general:
        if not isinstance(aggregator, Aggregator):
            raise DefinitionError(f"give {aggregator!r} a field name, as in total=trident.Sum('x')")
    flow, measures, reducers = _with_operands(flow, named), {}, {}
    for name, aggregator in named.items():
        if isinstance(aggregator, BuiltIn):
            measures[name] = _measure(name, aggregator, flow)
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
        from_rows = FromRows(flow.schema, partial(_combined, aggregator, codec, flow.schema))
        part = Part("custom", codec, None, aggregator.combine, aggregator.zero, from_rows)
        measures[name] = Measure(codec, (part,))
    fold = Fold(flow.node.schema.select(flow.scope_keys + keys), measures)
    schemas.extended(fold.keys, fold.values)
    return flow, fold, reducers


def _with_operands(flow: Flow, named: Mapping[str, Any]) -> Flow:
    trees = {
        _operand(name): each.field.tree
        for name, each in named.items()
        if isinstance(each, BuiltIn) and isinstance(each.field, Expr)
    }
    return rows.select(Select(trees, keeps_others=True), flow) if trees else flow


def _operand(name: str) -> str:
    return f"__{name}"


def _measure(name: str, aggregator: BuiltIn, flow: Flow) -> Measure:
    if isinstance(aggregator.field, Expr):
        return aggregator.measure(flow.node.schema, _operand(name))
    flow.check_fields(name, [aggregator.field] if aggregator.field else [])
    return aggregator.measure(flow.schema, aggregator.field or "")


def _combined(
    combiner: Combiner, codec: Codec, seen: Schema, batch: pa.RecordBatch, groups: Groups
) -> list[Any]:
    return GroupedRows(seen, batch, groups).combine(combiner, codec)
