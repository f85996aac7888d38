"""Reads the classes that declare a record: dataclasses, pydantic models and typed tuples and dicts.

A model is recognised by its attributes, so pydantic is never imported.
"""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from raystorm.errors import DefinitionError


@dataclasses.dataclass(frozen=True)
class Default:
    """What a decoded record that lacks a field has for it."""

    value: Any = None
    factory: Callable[[], Any] | None = None

    def make(self) -> Any:
        return self.factory() if self.factory else self.value


class Member(NamedTuple):
    annotation: Any
    default: Default | None = None


def is_record_class(kind: Any) -> bool:
    return has_instances(kind) or is_typed_dict(kind)


def has_instances(kind: Any) -> bool:
    """True of every record class but a `TypedDict`, whose values are plain dicts."""
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or _is_model(kind) or _is_named_tuple(kind)
    )


def is_typed_dict(kind: Any) -> bool:
    # `typing.is_typeddict` misses the one in typing_extensions, which pydantic asks for.
    return isinstance(kind, type) and hasattr(kind, "__optional_keys__")


def members_of(kind: Any) -> dict[str, Member]:
    if _is_model(kind):
        return {
            name: _model_member(kind.model_fields[attribute])
            for name, attribute in attributes_of(kind).items()
        }
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise DefinitionError(f"the annotations of {kind.__name__} fail: {error}") from None
    if is_typed_dict(kind):
        return {
            key: _dict_member(hint, key in kind.__optional_keys__) for key, hint in hints.items()
        }
    if _is_named_tuple(kind):
        defaults = kind._field_defaults
        return {name: Member(hints[name], _default(defaults.get(name))) for name in kind._fields}
    return {
        field.name: Member(hints[field.name], _default(field.default, field.default_factory))
        for field in dataclasses.fields(kind)
    }


@lru_cache(maxsize=256)
def attributes_of(kind: Any) -> Mapping[str, str]:
    """The attribute that holds each field. A model's field goes by its alias, as in its JSON."""
    if _is_model(kind):
        return {field.alias or name: name for name, field in kind.model_fields.items()}
    if _is_named_tuple(kind):
        return {name: name for name in kind._fields}
    return {field.name: field.name for field in dataclasses.fields(kind)}


def as_dict(record: Any) -> dict[str, Any]:
    kind: Any = type(record)
    return {name: getattr(record, attribute) for name, attribute in attributes_of(kind).items()}


def builder_of(kind: Any) -> Callable[[dict[str, Any]], Any]:
    """Makes instances without validators or `__post_init__`, which could change a value twice."""
    if _is_model(kind):
        return partial(_by_keyword, kind.model_construct)
    return partial(_by_keyword if _is_named_tuple(kind) else _by_attribute, kind)


def _by_keyword(make: Callable[..., Any], values: dict[str, Any]) -> Any:
    return make(**values)


def _by_attribute(kind: type, values: dict[str, Any]) -> Any:
    record: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def _is_model(kind: type) -> bool:
    return hasattr(kind, "model_construct")


def _is_named_tuple(kind: type) -> bool:
    """Only a `NamedTuple`: a `namedtuple` has no types."""
    is_typed = any(getattr(base, "__annotations__", None) for base in kind.__mro__)
    return hasattr(kind, "_field_defaults") and is_typed


def _model_member(field: Any) -> Member:
    default = None if field.is_required() else _default(field.default, field.default_factory)
    return Member(field.rebuild_annotation(), default)


def _dict_member(hint: Any, is_optional: bool) -> Member:
    # Where annotations are strings, the class itself does not see these marks.
    if (mark := typing.get_origin(hint)) in (typing.Required, typing.NotRequired):
        hint, is_optional = typing.get_args(hint)[0], mark is typing.NotRequired
    return Member(typing.Optional[hint] if is_optional else hint)  # noqa: UP045 - for any object


def _default(value: Any, factory: Any = None) -> Default | None:
    if factory not in (None, dataclasses.MISSING):
        return Default(factory=factory)
    # An optional field that is missing is null in any case.
    return None if value is None or value is dataclasses.MISSING else Default(value)
