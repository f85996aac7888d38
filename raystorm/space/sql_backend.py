"""A back end on a SQL database, made of a module for its buckets and one for its tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from raystorm.data.batches import Mask
from raystorm.space.backend import (
    Append,
    ClearTable,
    Column,
    DefineTable,
    DeleteRows,
    DropTable,
    PutRows,
    SetFormat,
    Trim,
)
from raystorm.space.records import Change, Clear, Delete, Put

Db = TypeVar("Db")
Db_contra = TypeVar("Db_contra", contravariant=True)


class Buckets(Protocol[Db_contra]):
    def get_many(self, db: Db_contra, bucket: str, keys: Sequence[str]) -> list[bytes | None]: ...
    def scan(
        self, db: Db_contra, bucket: str, start: str, stop: str | None
    ) -> list[tuple[str, bytes]]: ...
    def sizes(self, db: Db_contra, bucket: str) -> dict[str, int]: ...
    def put(self, db: Db_contra, bucket: str, key: str, value: bytes | pa.Buffer) -> None: ...
    def delete(self, db: Db_contra, bucket: str, key: str) -> None: ...
    def clear(self, db: Db_contra, bucket: str, start: str, stop: str | None) -> None: ...


class Tables(Protocol[Db_contra]):
    def lookup(
        self, db: Db_contra, table: str, keys: pa.RecordBatch, columns: pa.Schema
    ) -> tuple[Mask, list[Column]]: ...
    def scan(
        self, db: Db_contra, table: str, columns: pa.Schema, key: Sequence[str], limit: int | None
    ) -> list[list[Column]]: ...
    def count(self, db: Db_contra, table: str) -> int: ...
    def define(self, db: Db_contra, change: DefineTable) -> None: ...
    def put(self, db: Db_contra, change: PutRows) -> None: ...
    def delete(self, db: Db_contra, change: DeleteRows) -> None: ...
    def clear(self, db: Db_contra, table: str) -> None: ...
    def drop(self, db: Db_contra, table: str) -> None: ...


class SqlBackend(ABC, Generic[Db]):
    """Has the reads and changes of records and tables. Logs differ too much to share."""

    _buckets: Buckets[Db]
    _tables: Tables[Db]

    def get(self, bucket: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._reading() as db:
            return self._buckets.get_many(db, bucket, keys)

    def scan(
        self, bucket: str, start: str = "", stop: str | None = None
    ) -> list[tuple[str, bytes]]:
        with self._reading() as db:
            return self._buckets.scan(db, bucket, start, stop)

    def sizes(self, bucket: str) -> dict[str, int]:
        with self._reading() as db:
            return self._buckets.sizes(db, bucket)

    def lookup(
        self, table: str, keys: pa.RecordBatch, columns: pa.Schema
    ) -> tuple[Mask, list[Column]]:
        with self._reading_tables() as db:
            return self._tables.lookup(db, table, keys, columns)

    def table_rows(
        self, table: str, columns: pa.Schema, key: Sequence[str], limit: int | None
    ) -> list[list[Column]]:
        with self._reading_tables() as db:
            return self._tables.scan(db, table, columns, key, limit)

    def table_count(self, table: str) -> int:
        with self._reading_tables() as db:
            return self._tables.count(db, table)

    @abstractmethod
    def _reading(self) -> AbstractContextManager[Db]: ...

    def _reading_tables(self) -> AbstractContextManager[Db]:
        return self._reading()

    @abstractmethod
    def _append(self, db: Db, change: Append) -> None: ...

    @abstractmethod
    def _trim(self, db: Db, change: Trim) -> None: ...

    @abstractmethod
    def _set_format(self, db: Db, number: int) -> None: ...

    def _change(self, db: Db, change: Change) -> None:
        match change:
            case Put(bucket, key, value):
                self._buckets.put(db, bucket, key, value)
            case Delete(bucket, key):
                self._buckets.delete(db, bucket, key)
            case Clear(bucket, start, stop):
                self._buckets.clear(db, bucket, start, stop)
            case SetFormat(number):
                self._set_format(db, number)
            case Append():
                self._append(db, change)
            case Trim():
                self._trim(db, change)
            case DefineTable():
                self._tables.define(db, change)
            case PutRows():
                self._tables.put(db, change)
            case DeleteRows():
                self._tables.delete(db, change)
            case ClearTable(table):
                self._tables.clear(db, table)
            case DropTable(table):
                self._tables.drop(db, table)
            case _:
                raise TypeError(f"{change!r} is not a change")
