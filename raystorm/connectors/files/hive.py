"""Folders called `field=value`, as Hive, Spark and Arrow name the parts of a partitioned table."""

from collections.abc import Sequence
from urllib.parse import quote, unquote

from raystorm.data.codecs import Codec
from raystorm.data.conversion import read_column
from raystorm.data.declarations import codec_for
from raystorm.data.record_classes import Default
from raystorm.data.schema import Schema
from raystorm.data.spelling import Spelling
from raystorm.errors import EmitError, InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAX_NAME_BYTES = 255


def folder_name(field: str, value: str | None) -> str:
    """Quoted, so that no value can lead out of the folder or be taken for a null."""
    text = _NULL if value is None else quote(value, safe="").replace(_NULL, f"%5F{_NULL[1:]}")
    name = f"{quote(field, safe='')}={text}"
    if len(name) > _MAX_NAME_BYTES:
        raise ValueError(f"a value of {field!r} is too long to name a folder: {name[:60]}...")
    return name


def disagree(path: str, other: str) -> bool:
    """Whether their folders give one field two values, so that equal bytes are different rows."""
    ours, theirs = _values_in(path), _values_in(other)
    return any(theirs.get(field, text) != text for field, text in ours.items())


def schema_in(path: str, schema: Schema, spelling: Spelling) -> Schema:
    """The schema of this file's records: the folders give the defaults of the fields they name."""
    fields = dict(schema.fields)
    for name, text in _values_in(path).items():
        if (codec := fields.get(name)) is None or (text is None and not codec.nullable):
            continue
        try:
            [value] = codec.to_list(read_column([text], codec, spelling))
        except EmitError as error:
            raise InputError(f"its folder's field {name!r} {error}") from None
        fields[name] = codec.with_default(Default(value))
    return Schema(fields)


def fields_of(paths: Sequence[str]) -> dict[str, Codec]:
    """The fields that these paths' folders name. They are text, since 01 may follow 12."""
    return {name: codec_for(str | None) for path in paths for name in _values_in(path)}


def _values_in(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(field): None if text == _NULL else unquote(text) for field, text in pairs}
