"""Types that are some of the values of a plain one: enums, literals and UUIDs.

Their columns are of the plain type, so expressions, keys and sinks need no rule for them.
"""

import enum
import reprlib
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.codecs import Codec
from raystorm.errors import EmitError

_CANONICAL_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


class Subset(Codec):
    def __init__(self, plain: Codec, label: str) -> None:
        super().__init__(plain.arrow, label, plain.nullable)
        self.plain = plain

    def holds(self, array: pa.Array) -> bool:
        """Whether every value of a column of the plain type is one of its own."""
        raise NotImplementedError

    def check_column(self, array: pa.Array) -> None:
        super().check_column(array)
        if not self.holds(array):
            for value in array.drop_null().unique().to_pylist():
                if (held := self._check(value)) != value:
                    raise self._refusal(value, f"write it as {held!r}")


class Choice(Subset):
    """An `Enum` or a `Literal`. It takes a member, or a member's value."""

    def __init__(self, plain: Codec, label: str, choices: Sequence[Any]) -> None:
        super().__init__(plain, label)
        self._by_value = {plain_value(choice): choice for choice in choices}
        self.restores = any(isinstance(choice, enum.Enum) for choice in choices)

    def holds(self, array: pa.Array) -> bool:
        values = pa.array([*self._by_value, None], self.arrow)
        return not pc.is_in(array, values).false_count

    def restore(self, value: Any) -> Any:
        if value not in self._by_value:
            raise EmitError(f"{value!r} was stored, and is no longer a {self.label}; add it back")
        return self._by_value[value]

    def _check(self, value: Any) -> Any:
        try:
            held = self.plain.check(plain_value(value))
        except EmitError:
            held = None
        is_foreign = isinstance(value, enum.Enum) and self._by_value.get(held) != value
        if held not in self._by_value or is_foreign:
            raise self._refusal(value, f"its values are {reprlib.repr(list(self._by_value))}")
        return held


class Uuid(Subset):
    """Held as text in lower case, with hyphens."""

    restores = True

    def holds(self, array: pa.Array) -> bool:
        return not pc.match_substring_regex(array, _CANONICAL_UUID).false_count

    def restore(self, value: str) -> uuid.UUID:
        return uuid.UUID(value)

    def _check(self, value: Any) -> str:
        try:
            if isinstance(value, bytes):
                return str(uuid.UUID(bytes=value))
            if isinstance(value, uuid.UUID | str):
                return str(uuid.UUID(value) if isinstance(value, str) else value)
        except ValueError:
            pass
        raise self._refusal(value)


def plain_value(value: Any) -> Any:
    """What a column holds for a member of an enum, or for a UUID. Other values stay as they are."""
    if isinstance(value, enum.Enum):
        return value.value
    return str(value) if isinstance(value, uuid.UUID) else value
