"""A partition is `FILE#PIECE`.

A file in S3, or read without a space, is named by its path. One on disk is `ORIGIN@SERIAL`, after
where the space first saw it, and keeps that name when it is renamed or rotated.
"""

from typing import NamedTuple, Self

from raystorm.connectors.files.file_bytes import quoted, unquoted


class KnownName(NamedTuple):
    origin: str
    serial: int

    @classmethod
    def of(cls, name: str) -> Self | None:
        """None for a file that is named by its path, in which any `@` is quoted."""
        origin, _, serial = name.rpartition("@")
        return cls(unquoted(origin), int(serial)) if origin else None

    def __str__(self) -> str:
        return f"{quoted(self.origin)}@{self.serial}"


def partition_of(name: str, piece: int) -> str:
    return f"{name}#{piece}"


def place_of(partition: str) -> tuple[str, int]:
    name, _, piece = partition.rpartition("#")
    return (name, int(piece)) if name else (partition, 0)
