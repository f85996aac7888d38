"""Runs the aggregators that users write over the groups of a batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.data.codecs import Codec
from raystorm.data.groups import Groups
from raystorm.data.rows import Row
from raystorm.data.schema import Schema
from raystorm.engine.user_code.collector import Outlets
from raystorm.engine.user_code.failures import describe_row
from raystorm.operators.aggregators import Aggregator, Combiner, Reducer
from raystorm.operators.base import RowError, visible
from raystorm.topology.components import DEFAULT_STREAM


class GroupedRows:
    """Each method gives one value, or some rows, for each group."""

    def __init__(self, schema: Schema, batch: pa.RecordBatch, groups: Groups) -> None:
        self._schema, self._groups = visible(schema), groups
        self._batch = batch.select(self._schema.names)

    def combine(self, combiner: Combiner, codec: Codec) -> list[Any]:
        totals: list[Any] = [None] * self._groups.count
        init = self._copying(combiner.init, codec) if codec.mutable else combiner.init
        combine = combiner.combine
        for group, row in self._numbered():
            try:
                if (value := init(row)) is not None:
                    total = totals[group]
                    totals[group] = value if total is None else combine(total, value)
            except Exception as error:
                raise RowError(error, describe_row(row)) from error
        return totals

    def reduce(self, reducer: Reducer, starts: Sequence[Any] | None = None) -> list[Any]:
        values = starts or [None] * self._groups.count
        return self._fold([reducer.init() if v is None else v for v in values], reducer.reduce)

    def aggregate(
        self, aggregator: Aggregator, name: str, txid: int | None
    ) -> tuple[pa.RecordBatch, Indices]:
        """Its rows, and the group of each."""

        def step(state: Any, given: Any) -> Any:
            returned = aggregator.aggregate(state, given)
            return state if returned is None else returned

        states = [aggregator.init(txid) for _ in range(self._groups.count)]
        if aggregator.batches:
            order, bounds = self._groups.members()
            ordered = batches.take(self._batch, order)
            parts = [ordered[start:stop] for start, stop in pairwise(bounds.tolist())]
            states = [step(s, p) if len(p) else s for s, p in zip(states, parts, strict=True)]
        else:
            states = self._fold(states, step)
        schema = Schema.of(aggregator.emits)
        items_of = Outlets(name, {DEFAULT_STREAM: schema}).items_of
        rows = [[schema.pack(row) for row in items_of(aggregator.complete(s))] for s in states]
        owners = np.repeat(np.arange(len(rows)), np.array(list(map(len, rows)), np.intp))
        return schema.packed_to_batch([row for group in rows for row in group]), owners

    def _copying(self, init: Callable[[Row], Any], codec: Codec) -> Callable[[Row], Any]:
        """`init` may give a value that it keeps, and `combine` may change what it is given."""
        checked: list[Any] = []
        self._fold([None] * self._groups.count, lambda _, r: checked.append(codec.check(init(r))))
        copies = iter(codec.to_list(codec.checked_to_array(checked)))
        return lambda _: next(copies)

    def _fold(self, values: list[Any], step: Callable[[Any, Any], Any]) -> list[Any]:
        for group, row in self._numbered():
            try:
                values[group] = step(values[group], row)
            except Exception as error:
                raise RowError(error, describe_row(row)) from error
        return values

    def _numbered(self) -> Iterator[tuple[int, Row]]:
        return zip(self._groups.ids.tolist(), self._schema.rows(self._batch), strict=True)
