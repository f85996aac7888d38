"""Values as JSON can hold them, in the forms that `decoding` reads back."""

import base64
import datetime as dt
import decimal
import json
import math
from collections.abc import Mapping
from typing import Any

from raystorm.data.record_classes import as_dict, has_instances
from raystorm.data.subsets import plain_value


def json_value(value: Any, *, allow_nan: bool = False) -> Any:
    """Standard JSON has no NaN or infinity, so without `allow_nan` they become text."""
    value = plain_value(value)
    if isinstance(value, float):
        return value if allow_nan or math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if has_instances(type(value)):
        value = as_dict(value)
    if isinstance(value, Mapping):
        return {_key(key): json_value(item, allow_nan=allow_nan) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item, allow_nan=allow_nan) for item in value]
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return format(value, "f") if isinstance(value, decimal.Decimal) else repr(value)


def _key(key: Any) -> str:
    plain = json_value(key)
    return plain if isinstance(plain, str) else json.dumps(plain)
