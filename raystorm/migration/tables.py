"""Removes the checksum column and the second index that format 1 gave each table in a folder."""

from collections.abc import Callable, Sequence

from raystorm.space import catalogue
from raystorm.space.backend import Backend
from raystorm.space.records import Change
from raystorm.space.sqlite.backend import SqliteBackend
from raystorm.space.sqlite.values import quoted


def migrate(backend: Backend, _write: Callable[[Sequence[Change]], None]) -> None:
    if not isinstance(backend, SqliteBackend):
        return
    for table in catalogue.names(backend, "table"):
        index = f":keys of {table}"
        with backend.transaction() as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [index]).fetchall():
                db.execute(f"DROP INDEX {quoted(index)}")
                db.execute(f"ALTER TABLE {quoted(table)} DROP COLUMN `:checksum`")
