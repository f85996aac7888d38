"""Read-only SQL over a space's tables, with results in the types that the tables declare."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raystorm.data import batches
from raystorm.data.keys import is_hashable
from raystorm.data.schema import Schema, as_table
from raystorm.errors import EmitError
from raystorm.space import catalogue, packing
from raystorm.space.backend import Backend, Query
from raystorm.space.errors import QueryError


def run(
    backend: Backend, sql: str, parameters: pa.RecordBatch, emits: Schema | None, timeout_s: float
) -> tuple[pa.RecordBatch, batches.Indices]:
    if emits is None:
        types = _likely_types(backend, sql)
    else:
        types = {field.name: field.type for field in emits.arrow}
    stored = {name: packing.stored_type(kind) for name, kind in types.items()}
    bound = packing.pack(parameters).columns
    parents, columns = backend.query(Query(sql, bound, len(parameters), stored, timeout_s))
    arrays = {n: packing.unpack(c, types.get(n)) for n, c in columns.items()}
    try:
        return (pa.record_batch(arrays) if emits is None else emits.conform(arrays)), parents
    except EmitError as error:
        raise QueryError(f"the query's result does not match {emits}: {error}") from None


def one_row(parameters: Sequence[Any]) -> pa.RecordBatch:
    if not isinstance(parameters, list | tuple):
        raise QueryError("parameters are a list, with one value for each ? in the query")
    try:
        return many_rows(list(map(_parameter, parameters)) or batches.rows_only(1))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise QueryError(f"a parameter is not a value that a table can hold: {error}") from None


def many_rows(parameters: Any) -> pa.RecordBatch:
    if isinstance(parameters, pa.RecordBatch):
        return parameters
    if isinstance(parameters, list | tuple):
        parameters = {str(index): column for index, column in enumerate(parameters)}
    table = as_table(parameters)
    return pa.record_batch(list(map(batches.as_array, table.columns)), names=table.schema.names)


def _parameter(value: Any) -> pa.Array:
    is_unsigned = type(value) is int and value >= 1 << 63
    return pa.array([value], pa.uint64() if is_unsigned else None)


def _likely_types(backend: Backend, sql: str) -> dict[str, pa.DataType]:
    """The fields of the tables that the query names, except where those disagree.

    Objects are left out: any expression can be given a field's name, and must not be unpickled.
    """
    types: dict[str, set[pa.DataType]] = {}
    for name, definition in catalogue.definitions(backend, "table").items():
        if name.lower() in sql.lower():
            for field in definition.schema.arrow:
                if is_hashable(field.type):
                    types.setdefault(field.name, set()).add(field.type)
    return {name: kinds.pop() for name, kinds in types.items() if len(kinds) == 1}
