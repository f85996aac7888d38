"""Expressions as batch code, so that a row that fails is found and handled as any other is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.expressions.binding import bind
from raystorm.expressions.builder import Expr, named_trees
from raystorm.expressions.functions.signature import BOOLEAN
from raystorm.expressions.selection import Selection
from raystorm.expressions.tree import Tree
from raystorm.topology.components import BatchBolt, Emit


class ExpressionBolt(BatchBolt):
    stateless = True


class SelectionBolt(ExpressionBolt):
    def __init__(self, selection: Selection, *, gives_parents: bool = False) -> None:
        self._selection, self._gives_parents = selection, gives_parents
        self.expects, self.emits = selection.reads, selection.schema

    def __str__(self) -> str:
        return f"compute {self._selection}"

    def execute(self, batch: pa.RecordBatch, /) -> Any:
        columns, parents = self._selection.evaluate(batch)
        return Emit(columns, parents=parents()) if parents and self._gives_parents else columns


class ConditionBolt(ExpressionBolt):
    """Gives, for each row, whether the condition holds."""

    def __init__(self, condition: Tree, given: Schema) -> None:
        self._condition, self._bound = condition, bind(condition, given)
        if not BOOLEAN.has(self._bound.codec.arrow):
            raise DefinitionError(f"{condition} is {self._bound.codec.label}, not a condition")
        self.expects = given.select(name for name in given.names if name in self._bound.reads)

    def __str__(self) -> str:
        return f"filter {self._condition}"

    def execute(self, batch: pa.RecordBatch, /) -> Any:
        return self._bound.column(batch).cast(pa.bool_()).fill_null(False)


class FilterBolt(ConditionBolt):
    """Gives the rows for which the condition holds."""

    def __init__(self, condition: Tree, given: Schema) -> None:
        super().__init__(condition, given)
        self.expects = self.emits = given

    def execute(self, batch: pa.RecordBatch, /) -> Any:
        kept = super().execute(batch)
        return Emit(batch.filter(kept), parents=np.flatnonzero(kept))


def expression_bolt(code: Expr | Mapping[str, Any], given: Schema) -> ExpressionBolt:
    """A bolt of a plain topology: a condition filters, and a dict gives the fields to emit."""
    if isinstance(code, Mapping):
        return SelectionBolt(Selection(named_trees((), code, given.names), given))
    return FilterBolt(code.tree, given)
