"""Each of a space's tables is a SQLite table of the same name, with a column for each field."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raystorm.space.backend import CELLS, Column, DefineTable, DeleteRows, PutRows
from raystorm.space.errors import SpaceError
from raystorm.space.sql import CHUNK_ROWS, on_conflict, transposed
from raystorm.space.sqlite import values
from raystorm.space.sqlite.statements import values_clauses
from raystorm.space.sqlite.values import SQLITE, quoted

_listed = SQLITE.listed


def names(db: sqlite3.Connection) -> list[str]:
    # SQLite itself does not mind if damage has changed the type or case of these.
    tables = db.execute(
        "SELECT CAST(name AS TEXT) FROM main.sqlite_master WHERE lower(type) = 'table'"
    )
    return [name for (name,) in tables if not name.startswith((":", "sqlite_"))]


def define(db: sqlite3.Connection, change: DefineTable) -> None:
    table, key = quoted(change.table), _listed(change.key)
    columns = {f.name: f"{quoted(f.name)} {values.declaration(f.type)}" for f in change.columns}
    if change.table in names(db):
        present = _fields(db, change.table)
        for name, column in columns.items():
            if name not in present:
                db.execute(f"ALTER TABLE {table} ADD COLUMN {column}")
        return
    # Rows kept inside the key's tree are found in one search, but only small ones are cheap there.
    inline = "" if CELLS in change.columns.types else "WITHOUT ROWID"
    members = ", ".join(columns.values())
    db.execute(f"CREATE TABLE {table} ({members}, PRIMARY KEY ({key})) {inline}")


def put(db: sqlite3.Connection, change: PutRows) -> None:
    fields = change.rows.schema.names
    insert = f"INSERT INTO {_existing(db, change.table, fields)} ({_listed(fields)})"
    conflict = on_conflict(fields, change.key, quoted)
    for rows, bound in values_clauses(change.rows.columns, values.to_sql):
        db.execute(f"{insert} {rows} {conflict}", bound)


def delete(db: sqlite3.Connection, change: DeleteRows) -> None:
    matches = " AND ".join(f"{quoted(name)} = ?" for name in change.keys.schema.names)
    keys = zip(*map(values.to_sql, change.keys.columns), strict=True)
    db.executemany(f"DELETE FROM {quoted(change.table)} WHERE {matches}", keys)


def clear(db: sqlite3.Connection, table: str) -> None:
    db.execute(f"DELETE FROM {quoted(table)}")


def drop(db: sqlite3.Connection, table: str) -> None:
    db.execute(f"DROP TABLE {quoted(table)}")


def lookup(
    db: sqlite3.Connection, table: str, keys: pa.RecordBatch, columns: pa.Schema
) -> tuple[npt.NDArray[np.bool_], list[Column]]:
    key = keys.schema.names
    source = _existing(db, table, [*key, *columns.names])
    selected = ", ".join(f"t.{quoted(name)}" for name in (key[0], *columns.names))
    matches = " AND ".join(f"t.{quoted(name)} = k.column{n}" for n, name in enumerate(key, 1))
    rows: list[Any] = []
    for asked, bound in values_clauses(keys.columns, values.to_sql):
        # SQLite never reorders an outer join, so each key has one row, in their order.
        joined = f"({asked}) AS k LEFT JOIN {source} AS t ON {matches}"
        rows += db.execute(f"SELECT {selected} FROM {joined}", bound)
    first, *cells = transposed(rows, 1 + len(columns))
    found = np.fromiter(map(is_not, first, repeat(None)), np.bool_, len(first))
    return found, SQLITE.columns(cells, columns, table)


def scan(
    db: sqlite3.Connection, table: str, columns: pa.Schema, key: Sequence[str], limit: int | None
) -> list[list[Column]]:
    source = _existing(db, table, [*key, *columns.names])
    statement = f"SELECT {_listed(columns.names)} FROM {source} ORDER BY {_listed(key)} LIMIT ?"
    chunks = []
    # A cursor that an error left open would hold later reads to this snapshot.
    with closing(db.execute(statement, [-1 if limit is None else limit])) as found:
        while rows := found.fetchmany(CHUNK_ROWS):
            chunks.append(SQLITE.columns(transposed(rows, len(columns)), columns, table))
    return chunks


def count(db: sqlite3.Connection, table: str) -> int:
    [(rows,)] = db.execute(f"SELECT count(*) FROM {_existing(db, table, ())}")
    return int(rows)


def _fields(db: sqlite3.Connection, table: str) -> list[str]:
    return [name for _, name, *_ in db.execute(f"PRAGMA table_info({quoted(table)})")]


def _existing(db: sqlite3.Connection, table: str, fields: Sequence[str]) -> str:
    """Its name in SQL. Another process may have dropped it since the caller opened it."""
    present = _fields(db, table)
    if not present:
        raise SpaceError(f"table {table!r} was deleted")
    if not set(fields) <= set(present):
        raise SpaceError(
            f"table {table!r} now has the fields {present}; if it was deleted and made again, "
            "open it again"
        )
    return quoted(table)
