"""Records, each with a checksum.

A checksum cannot show that a record has gone, as it seems to when a byte of the index is wrong.
So there are two indexes, and whatever one says is absent must be absent from the other too.
"""

import sqlite3
from collections.abc import Sequence

import pyarrow as pa

from raystorm.space.sqlite.checksums import checksum, is_intact
from raystorm.space.sqlite.failures import Damage

LAYOUT = (
    'CREATE TABLE ":records" (bucket TEXT, key TEXT, checksum BLOB, value BLOB)',
    'CREATE UNIQUE INDEX ":keys" ON ":records" (bucket, key)',
    'CREATE INDEX ":keys again" ON ":records" (bucket, key)',
)
_FIRST = 'FROM ":records" INDEXED BY ":keys" WHERE bucket = ?'
_SECOND = 'FROM ":records" INDEXED BY ":keys again" WHERE bucket = ?'
_RANGE = "AND key >= ? AND key < ? ORDER BY key"
# In SQLite's order every text is below every blob.
_END = b""
_KEYS_AT_A_TIME = 256


def get(db: sqlite3.Connection, bucket: str, key: str) -> bytes | None:
    place = bucket, key
    if found := db.execute(f"SELECT checksum, value {_FIRST} AND key = ?", place).fetchone():
        return _checked(bucket, key, *found)
    if db.execute(f"SELECT 1 {_SECOND} AND key = ?", place).fetchone():
        raise Damage(f"record {key!r} of {bucket!r} cannot be found")
    return None


def get_many(db: sqlite3.Connection, bucket: str, keys: Sequence[str]) -> list[bytes | None]:
    found = {}
    for start in range(0, len(keys), _KEYS_AT_A_TIME):
        some = keys[start : start + _KEYS_AT_A_TIME]
        statement = f"SELECT key, checksum, value {_FIRST} AND key IN ({','.join('?' * len(some))})"
        for key, *rest in db.execute(statement, (bucket, *some)):
            found[key] = _checked(bucket, key, *rest)
    return [found[key] if key in found else get(db, bucket, key) for key in keys]


def scan(
    db: sqlite3.Connection, bucket: str, start: str = "", stop: str | None = None
) -> list[tuple[str, bytes]]:
    bounds = bucket, start, _END if stop is None else stop
    found = db.execute(f"SELECT key, checksum, value {_FIRST} {_RANGE}", bounds).fetchall()
    records = [(key, _checked(bucket, key, *rest)) for key, *rest in found]
    _check_complete(db, [key for key, _ in records], bounds)
    return records


def sizes(db: sqlite3.Connection, bucket: str) -> dict[str, int]:
    bounds = bucket, "", _END
    found = dict(db.execute(f"SELECT key, length(value) {_FIRST} {_RANGE}", bounds))
    _check_complete(db, list(found), bounds)
    return found


def put(db: sqlite3.Connection, bucket: str, key: str, value: bytes | pa.Buffer) -> None:
    # An empty buffer has no address, and would be stored as NULL.
    value = value or b""
    db.execute(
        'INSERT INTO ":records" VALUES (?, ?, ?, ?) ON CONFLICT (bucket, key) '
        "DO UPDATE SET checksum = excluded.checksum, value = excluded.value",
        (bucket, key, checksum(value, bucket, key), value),
    )


def delete(db: sqlite3.Connection, bucket: str, key: str) -> None:
    db.execute(f"DELETE {_FIRST} AND key = ?", (bucket, key))


def clear(db: sqlite3.Connection, bucket: str, start: str, stop: str | None) -> None:
    bounds = bucket, start, _END if stop is None else stop
    db.execute(f"DELETE {_FIRST} AND key >= ? AND key < ?", bounds)


def check_all(db: sqlite3.Connection) -> None:
    for record in db.execute('SELECT bucket, key, checksum, value FROM ":records"'):
        _checked(*record)


def _checked(bucket: str, key: str, stored: bytes, value: bytes) -> bytes:
    if not is_intact(stored, value, bucket, key):
        raise Damage(f"record {key!r} of {bucket!r} fails its checksum")
    return value


def _check_complete(db: sqlite3.Connection, keys: list[str], bounds: tuple[object, ...]) -> None:
    if keys != [key for (key,) in db.execute(f"SELECT key {_SECOND} {_RANGE}", bounds)]:
        raise Damage(f"some records of {bounds[0]!r} cannot be found")
