"""Reads a field's declared type, in Python's notation or Arrow's, and picks its codec."""

import datetime as dt
import decimal
import enum
import types
import typing
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import pyarrow as pa

from raystorm.data import codecs
from raystorm.data.codecs import Codec
from raystorm.data.record_classes import Member, is_record_class, is_typed_dict, members_of
from raystorm.data.subsets import Choice, Uuid, plain_value
from raystorm.errors import DefinitionError

#: Declares a field of datetimes that have no time zone. Plain `datetime` declares aware ones.
NaiveDatetime = Annotated[dt.datetime, pa.timestamp("us")]

_SCALARS: dict[Any, pa.DataType] = {
    str: pa.string(),
    bytes: pa.binary(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    dt.datetime: pa.timestamp("us", "UTC"),
    dt.date: pa.date32(),
    dt.time: pa.time64("us"),
    dt.timedelta: pa.duration("us"),
}
_LABELS = {arrow: python.__name__ for python, arrow in _SCALARS.items()}
_ROUND_TRIPS: list[tuple[Callable[[pa.DataType], bool], tuple[type, ...]]] = [
    (pa.types.is_floating, (float, int)),
    (pa.types.is_binary, (bytes,)),
    (pa.types.is_large_binary, (bytes,)),
    (pa.types.is_fixed_size_binary, (bytes,)),
    (pa.types.is_decimal, (decimal.Decimal, int)),
    (pa.types.is_date, (dt.date,)),
    (pa.types.is_time, (dt.time,)),
    (pa.types.is_duration, (dt.timedelta,)),
    (pa.types.is_null, ()),
]


def record_codecs(declared: Any, within: tuple[type, ...] = ()) -> dict[str, Codec]:
    """The codec of each field of a dict, a class or an Arrow schema, inside these classes."""
    members: list[tuple[Any, Member]]
    if isinstance(declared, pa.Schema | pa.StructType):
        members = [(field.name, Member(field)) for field in declared]
    elif is_record_class(declared):
        if declared in within:
            raise DefinitionError(f"{declared.__name__} contains itself; declare this as object")
        members, within = list(members_of(declared).items()), (*within, declared)
    elif isinstance(declared, Mapping):
        members = [(name, Member(annotation)) for name, annotation in declared.items()]
    else:
        raise DefinitionError(
            "a schema is a dict such as {'word': str}, a dataclass, a pydantic model, a TypedDict, "
            f"a NamedTuple or an Arrow schema, not {declared!r}"
        )
    fields: dict[str, Codec] = {}
    for name, (annotation, default) in members:
        if not isinstance(name, str) or name in fields:
            raise DefinitionError(f"field names must be distinct strings, and {name!r} is not")
        try:
            fields[name] = codec_for(annotation, within=within)
        except DefinitionError as error:
            raise DefinitionError(f"field {name!r}: {error}") from None
        if default:
            fields[name] = fields[name].with_default(default)
    return fields


def codec_for(declared: Any, nullable: bool = False, within: tuple[type, ...] = ()) -> Codec:
    inner = partial(codec_for, within=within)
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if isinstance(declared, Codec):
        return declared
    if isinstance(declared, pa.Field):
        return _arrow_codec(declared.type, declared.nullable)
    if isinstance(declared, pa.DataType):
        return _chosen_codec(declared, nullable=True)
    if origin is Annotated:
        arrow = [note for note in arguments[1:] if isinstance(note, pa.DataType)]
        pick = _arrow_codec if declared == NaiveDatetime else _chosen_codec
        return pick(arrow[0], nullable) if arrow else inner(arguments[0], nullable)
    if (
        origin in (typing.Union, types.UnionType)
        and arguments[2:] == ()
        and type(None) in arguments
    ):
        return inner(next(a for a in arguments if a is not type(None)), nullable=True)
    if origin is list and arguments:
        return codecs.ListOf(inner(arguments[0]), nullable)
    if origin is dict and arguments:
        return codecs.MapOf(inner(arguments[0]), inner(arguments[1]), nullable)
    if (isinstance(declared, Mapping) and declared) or is_record_class(declared):
        return _record_codec(declared, nullable, within)
    if isinstance(declared, typing.NewType):
        return inner(declared.__supertype__, nullable)
    if origin is typing.Literal:
        return _choice_codec(f"Literal{list(arguments)}", arguments, nullable)
    if isinstance(declared, enum.EnumType) and enum.Flag not in declared.__mro__:
        return _choice_codec(declared.__name__, list(declared), nullable)
    if declared is uuid.UUID:
        return Uuid(codec_for(str, nullable), "UUID")
    if declared is object or declared is Any:
        return codecs.Pickled()
    if declared is decimal.Decimal:
        return codecs.PlainDecimal(nullable)
    if isinstance(declared, type) and declared in _SCALARS:
        return _arrow_codec(_SCALARS[declared], nullable)
    raise DefinitionError(
        f"{declared!r} is not a field type. Use str, bytes, bool, int, float, Decimal, datetime, "
        "date, time, timedelta, UUID, an Enum, a Literal, list[T], dict[K, V], T | None, a class "
        "with typed fields, an Arrow type, or object for anything picklable"
    )


def _record_codec(declared: Any, nullable: bool, within: tuple[type, ...]) -> Codec:
    fields = record_codecs(declared, within)
    if is_typed_dict(declared):
        optional = frozenset(name for name, codec in fields.items() if codec.nullable)
        return codecs.Record(fields, nullable, may_lack=optional)
    return codecs.Record(fields, nullable, None if isinstance(declared, Mapping) else declared)


def _choice_codec(label: str, choices: Sequence[Any], nullable: bool) -> Codec:
    present = [choice for choice in choices if choice is not None]
    kinds = {type(plain_value(choice)) for choice in present}
    if len(kinds) != 1 or not kinds <= {str, int, bool}:
        raise DefinitionError(f"the values of {label} must be all str or all int; or use object")
    return Choice(codec_for(kinds.pop(), nullable or len(present) < len(choices)), label, present)


def _chosen_codec(arrow: pa.DataType, nullable: bool) -> Codec:
    """For a type that the user wrote out. In an Arrow schema, microseconds may be our default."""
    codec = _arrow_codec(arrow, nullable)
    if isinstance(codec, codecs.Timestamp):
        codec.names_unit = True
    return codec


def _arrow_codec(arrow: pa.DataType, nullable: bool) -> Codec:
    if isinstance(arrow, codecs.ObjectType):
        return codecs.Pickled()
    if isinstance(arrow, pa.BaseExtensionType):
        return _arrow_codec(arrow.storage_type, nullable)
    # Encodings that Arrow's kernels support poorly travel in their plain form.
    if pa.types.is_dictionary(arrow):
        return _arrow_codec(arrow.value_type, nullable)
    if pa.types.is_string(arrow) or pa.types.is_large_string(arrow) or arrow == pa.string_view():
        return codecs.Text(pa.string(), "str", nullable)
    if pa.types.is_binary_view(arrow):
        return _arrow_codec(pa.binary(), nullable)
    if pa.types.is_map(arrow):
        return codecs.MapOf(codec_for(arrow.key_field), codec_for(arrow.item_field), nullable)
    if pa.types.is_list(arrow) or pa.types.is_large_list(arrow):
        return codecs.ListOf(codec_for(arrow.value_field), nullable)
    if pa.types.is_fixed_size_list(arrow):
        return codecs.ListOf(codec_for(arrow.value_field), nullable, arrow.list_size)
    if pa.types.is_struct(arrow):
        return codecs.Record(record_codecs(arrow), nullable)
    label = _LABELS.get(arrow, str(arrow))
    if pa.types.is_boolean(arrow):
        return codecs.Boolean(arrow, label, nullable)
    if pa.types.is_integer(arrow):
        return codecs.Integer(arrow, label, nullable)
    if pa.types.is_float64(arrow):
        return codecs.Double(arrow, label, nullable)
    if pa.types.is_timestamp(arrow):
        return codecs.Timestamp(arrow, label, nullable)
    if arrow == codecs.DECIMAL:
        return codecs.PlainDecimal(nullable)
    for matches, accepts in _ROUND_TRIPS:
        if matches(arrow):
            return codecs.RoundTrip(arrow, label, nullable, *accepts)
    raise DefinitionError(f"the Arrow type {arrow} is not supported; cast it to a plain type")
