"""Records, as the rows of one table."""

from collections.abc import Sequence

import pyarrow as pa

from raystorm.space.postgres.connection import Connection

_BUCKET = "FROM raystorm_own.records WHERE bucket = %s"
_RANGE = "AND key >= %s AND key < %s"


def get_many(db: Connection, bucket: str, keys: Sequence[str]) -> list[bytes | None]:
    wanted = [key.encode() for key in keys]
    statement = f"SELECT key, value {_BUCKET} AND key = ANY(%b::bytea[])"
    found = dict(db.execute(statement, [bucket.encode(), wanted], binary=True).fetchall())
    return list(map(found.get, wanted))


def scan(db: Connection, bucket: str, start: str, stop: str | None) -> list[tuple[str, bytes]]:
    statement = f"SELECT key, value {_BUCKET} {_RANGE} ORDER BY key"
    found = db.execute(statement, _bounds(bucket, start, stop), binary=True).fetchall()
    return [(key.decode(), value) for key, value in found]


def sizes(db: Connection, bucket: str) -> dict[str, int]:
    found = db.execute(f"SELECT key, length(value) {_BUCKET}", [bucket.encode()])
    return {key.decode(): size for key, size in found.fetchall()}


def put(db: Connection, bucket: str, key: str, value: bytes | pa.Buffer) -> None:
    db.execute(
        "INSERT INTO raystorm_own.records VALUES (%s, %s, %b) "
        "ON CONFLICT (bucket, key) DO UPDATE SET value = excluded.value",
        [bucket.encode(), key.encode(), bytes(value)],
    )


def delete(db: Connection, bucket: str, key: str) -> None:
    db.execute(f"DELETE {_BUCKET} AND key = %s", [bucket.encode(), key.encode()])


def clear(db: Connection, bucket: str, start: str, stop: str | None) -> None:
    db.execute(f"DELETE {_BUCKET} {_RANGE}", _bounds(bucket, start, stop))


def _bounds(bucket: str, start: str, stop: str | None) -> list[bytes]:
    # No UTF-8 has a byte as high as this one.
    return [bucket.encode(), start.encode(), b"\xff" if stop is None else stop.encode()]
