"""Saves a key's value before a call, so that what a failed call changed in place can be undone."""

import datetime as dt
import io
import pickle
from collections.abc import Callable
from decimal import Decimal
from types import FunctionType, NoneType
from typing import Any

#: Values of these types cannot change, and so need no saving.
IMMUTABLE = frozenset(
    {NoneType, bool, int, float, str, bytes, Decimal, dt.datetime, dt.date, dt.time, dt.timedelta}
)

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

    def __init__(self) -> None:
        self._dumps: Callable[[Any], bytes] = pickle.dumps

    def save(self, value: Any) -> bytes:
        try:
            return self._dumps(value)
        except (pickle.PicklingError, AttributeError):
            self._dumps = _dumps_locally
            return _dumps_locally(value)

    restore = staticmethod(pickle.loads)


def _dumps_locally(value: Any) -> bytes:
    _LocalPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
