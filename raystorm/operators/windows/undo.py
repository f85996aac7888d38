"""Saves a key's value before a call, so that what a failed call changed in place can be undone."""

import datetime as dt
import io
import math
import pickle
from collections.abc import Callable
from decimal import Decimal
from types import FunctionType, NoneType
from typing import Any

#: Values of these types cannot change, and so need no saving.
IMMUTABLE = frozenset(
    {NoneType, bool, int, float, str, bytes, Decimal, dt.datetime, dt.date, dt.time, dt.timedelta}
)

# Copying this much takes a few percent of a core. A slow function, whose calls are the costly ones
# to repeat, never reaches it.
_BYTES_PER_S = 4e6
_BURST_S = 0.5
_BYTES_PER_COPY = 100

# The classes and functions that saved values refer to, by id.
_definitions: dict[int, Any] = {}


def _definition(key: int) -> Any:
    return _definitions[key]


class _LocalPickler(pickle.Pickler):
    """For this process only. The classes of a user's script cannot be found by name in a task."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value is not _definition:
            _definitions[id(value)] = value
            return _definition, (id(value),)
        return NotImplemented


class Saver:
    """Pickling is several times as fast as `copy.deepcopy`, and few copies are ever loaded."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._spent_until = -math.inf
        self._dumps: Callable[[Any], bytes] = pickle.dumps

    def has_budget(self) -> bool:
        return self._now() >= self._spent_until

    def save(self, value: Any) -> bytes:
        try:
            saved = self._dumps(value)
        except (pickle.PicklingError, AttributeError):
            self._dumps = _dumps_locally
            saved = _dumps_locally(value)
        # Copies that are made without budget leave no long debt.
        now, cost_s = self._now(), (len(saved) + _BYTES_PER_COPY) / _BYTES_PER_S
        self._spent_until = min(max(self._spent_until, now - _BURST_S), now) + cost_s
        return saved

    restore = staticmethod(pickle.loads)


def _dumps_locally(value: Any) -> bytes:
    _LocalPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
