"""SQLite notices damage to the structure of its pages, but not to what they hold."""

import pyarrow as pa
from xxhash import xxh3_64_digest, xxh3_64_intdigest


def checksum(content: bytes | pa.Buffer, *place: str | int) -> bytes:
    """Of content and of where it belongs, so that a right value in a wrong place fails too."""
    return xxh3_64_digest(content, xxh3_64_intdigest("\0".join(map(str, place)).encode()))


def is_intact(stored: object, content: object, *place: str | int) -> bool:
    """Damage can change a column's type as well as its value."""
    return isinstance(content, bytes | pa.Buffer) and stored == checksum(content, *place)
