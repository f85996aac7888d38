"""The PostgreSQL back end. A read is one statement, and a write is one transaction.

Every write is durable, asked or not: a topology outlives a crash of the server, and would go on
from writes that the crash had undone.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from raystorm.data.batches import Indices
from raystorm.space.backend import Append, Column, Lock, Query, Segment, Span, Trim
from raystorm.space.postgres import buckets, locks, logs, tables
from raystorm.space.postgres.connection import Connection, Database
from raystorm.space.postgres.select import select
from raystorm.space.records import Change, Guard
from raystorm.space.session_lock import SessionLock
from raystorm.space.sql_backend import SqlBackend


class PostgresBackend(SqlBackend[Connection]):
    _buckets, _tables = buckets, tables

    def __init__(self, location: str) -> None:
        self._database = Database(location)

    def exists(self) -> bool:
        return self._database.exists()

    def stored_format(self) -> int:
        with self._database.connection() as db:
            [(version,)] = db.execute("SELECT version FROM raystorm_own.format")
            return int(version)

    def spans(self, log: str) -> dict[int, Span]:
        with self._database.connection() as db:
            return logs.spans(db, log)

    def segments(
        self, log: str, partition: int, offset: int, max_rows: int, max_bytes: int
    ) -> tuple[Span, int, list[Segment]]:
        with self._database.connection() as db:
            return logs.segments(db, log, partition, offset, max_rows, max_bytes)

    def query(self, query: Query) -> tuple[Indices, dict[str, Column]]:
        with self._reading_tables() as db:
            return select(db, query)

    def write(
        self, changes: Sequence[Change], *, guard: Guard | None = None, durable: bool = True
    ) -> None:
        with self._database.transaction(writes=True) as db, db.pipeline():
            locks.wait_for_turn(db, changes, guard)
            if guard is not None and buckets.get_many(db, guard.bucket, [guard.key]) != [
                guard.value
            ]:
                raise guard.refusal()
            for change in changes:
                self._change(db, change)

    def lock(self, name: str) -> Lock:
        return SessionLock(name, self._database.location, partial(locks.take, self._database, name))

    def close(self) -> None:
        self._database.close()

    def _reading(self) -> AbstractContextManager[Connection]:
        """Records and logs are bytes and integers, which no setting affects."""
        return self._database.connection()

    def _reading_tables(self) -> AbstractContextManager[Connection]:
        return self._database.transaction(writes=False)

    def _set_format(self, db: Connection, number: int) -> None:
        db.execute("UPDATE raystorm_own.format SET version = %s", [number])

    def _append(self, db: Connection, change: Append) -> None:
        logs.append(db, change)

    def _trim(self, db: Connection, change: Trim) -> None:
        logs.trim(db, change)
