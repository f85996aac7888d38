"""Looks rows up in a user's table."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.connectors.database.table import Address, CellError, Database, TableName
from raystorm.data.nullable import nullable
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import InputError
from raystorm.state.lookups import Lookup
from raystorm.topology.context import Context


class DatabaseLookup(Lookup):
    """A left join: the columns in `emits` of each row whose `key` columns match, or nulls."""

    def __init__(
        self, database: Database, table: TableName, *, key: str | Sequence[str], emits: SchemaLike
    ) -> None:
        self._address = Address.of(database, table)
        self.default_name = re.sub(r"\W", "_", table if isinstance(table, str) else table[-1])
        self.on_driver_node = self._address.is_file
        self._key = [key] if isinstance(key, str) else list(key)
        self.emits = nullable(Schema.of(emits))

    def prepare(self, context: Context) -> None:
        self._table = self._address.open()
        self._table.check([*self._key, *self.emits.names], patient=context.restarts > 0)

    def lookup(self, keys: pa.RecordBatch) -> tuple[Any, Any]:
        if keys.num_columns != len(self._key):
            raise InputError(f"the key is {self._key}, but it is queried with {keys.schema.names}")
        rows = self._table.matches(keys.rename_columns(self._key), self.emits)
        try:
            answers = self._table.to_batch(rows, self.emits, count(1))
        except CellError as error:
            [key] = keys.slice(error.row, 1).to_pylist()
            raise InputError(f"{self._address}, at {key}: {error}") from None
        return answers, np.array([row[0] for row in rows], np.intp)

    def close(self) -> None:
        self._table.close()
