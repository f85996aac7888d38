"""The plainest part of a back end: ordered buckets of bytes, written atomically.

Trident's state and its transaction log need nothing more.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from raystorm.errors import RaystormError


class Change:
    """One part of an atomic write."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Put(Change):
    bucket: str
    key: str
    value: bytes | pa.Buffer


@dataclass(frozen=True, slots=True)
class Delete(Change):
    bucket: str
    key: str


@dataclass(frozen=True, slots=True)
class Clear(Change):
    """Delete the records with `start <= key < stop`."""

    bucket: str
    start: str = ""
    stop: str | None = None


@dataclass(frozen=True, slots=True)
class Guard:
    """A write goes ahead only if this record has this value. None means that it is absent."""

    bucket: str
    key: str
    value: bytes | None

    def refusal(self) -> "GuardError":
        return GuardError(f"record {self.key!r} of {self.bucket!r} has changed")


class GuardError(RaystormError):
    """The guard did not hold, and nothing was written."""


class Records(Protocol):
    """Any thread may call these. An outage raises `TransientError`, even if a write landed."""

    def get(self, bucket: str, keys: Sequence[str]) -> list[bytes | None]:
        """The values at one moment."""

    def scan(
        self, bucket: str, start: str = "", stop: str | None = None
    ) -> list[tuple[str, bytes]]:
        """The records with `start <= key < stop` at one moment, in code point order."""

    def sizes(self, bucket: str) -> dict[str, int]:
        """The length of each value, without reading it."""

    def write(
        self, changes: Sequence[Change], *, guard: Guard | None = None, durable: bool = True
    ) -> None:
        """Apply all, in order, or none.

        Without `durable` a power cut may undo it, but only until a later durable write returns,
        whichever process makes that.
        """
