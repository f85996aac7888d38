"""Takes `emits` from a function's return annotation."""

import collections.abc as abc
import inspect
import types
import typing
from functools import partial
from typing import Any

from raystorm.data.record_classes import is_record_class
from raystorm.data.schema import SchemaLike
from raystorm.topology.functions import Wrapped

_ITERATORS = (
    *(abc.Iterator, abc.Iterable, abc.Generator),
    *(abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator),
)
#: Where a component's class makes its rows.
_METHODS = ("execute", "next_tuple", "process")


def annotated_rows(code: Any) -> SchemaLike:
    """The record class that it returns, yields or lists, or None if its annotation names none."""
    kind = _without_none(annotated_value(code))
    if typing.get_origin(kind) is list:
        kind = typing.get_args(kind)[0]
    return kind if is_record_class(kind) else None


def annotated_value(code: Any) -> Any:
    """The type that it returns or yields, or None if that is not said or cannot be looked up."""
    code = code.function if isinstance(code, Wrapped) else code
    function = next((getattr(code, name) for name in _METHODS if hasattr(code, name)), code)
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    function = inspect.unwrap(function)
    # Only this one is evaluated, since the arguments' types are often imported just for checkers.
    returned = {"return": getattr(function, "__annotations__", {}).get("return")}
    try:
        (kind,) = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=returned),
            getattr(function, "__globals__", {}),
            include_extras=True,
        ).values()
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None
    if typing.get_origin(kind) in _ITERATORS:
        kind = next(iter(typing.get_args(kind)), None)
    return None if kind is type(None) else kind


def _without_none(kind: Any) -> Any:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    others = [each for each in typing.get_args(kind) if each is not type(None)]
    return others[0] if is_union and len(others) == 1 else kind
