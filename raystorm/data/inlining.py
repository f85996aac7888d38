"""Compiles the checks of a row's values, as dataclasses compile their methods.

A call for each value would be most of what an emit costs. No user's text enters the source.
"""

import datetime as dt
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

_NAMES = {"datetime": dt.datetime, "date": dt.date, "ZONES": (dt.timezone, ZoneInfo)}


@lru_cache(maxsize=1024)
def compiled(source: str) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(source, dict(_NAMES))
    return function


def defined(source: str) -> Callable[..., Any]:
    """The function that one `def` makes. Each is new, so Python tunes it to its own use."""
    made: dict[str, Callable[..., Any]] = {}
    exec(source, dict(_NAMES), made)
    [function] = made.values()
    return function
