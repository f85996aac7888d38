"""Folders called `field=value`, as Hive, Spark and Arrow name the parts of a partitioned table."""

from urllib.parse import quote, unquote

import pyarrow as pa

from raystorm.connectors.files.csv_cells import CellError, Spelling
from raystorm.data.codecs import Default
from raystorm.data.schema import Schema
from raystorm.errors import InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAX_NAME_BYTES = 255


def folder_name(field: str, value: str | None) -> str:
    """Quoted, so that no value can lead out of the folder or be taken for a null."""
    text = _NULL if value is None else quote(value, safe="").replace(_NULL, f"%5F{_NULL[1:]}")
    name = f"{quote(field, safe='')}={text}"
    if len(name) > _MAX_NAME_BYTES:
        raise ValueError(f"a value of {field!r} is too long to name a folder: {name[:60]}...")
    return name


def schema_in(path: str, schema: Schema) -> Schema:
    """The schema of this file's records: the folders give the defaults of the fields they name."""
    fields = dict(schema.fields)
    for name, text in _values_in(path).items():
        if (codec := fields.get(name)) is None:
            continue
        if text is None or pa.types.is_string(codec.arrow):
            value = text
        else:
            try:
                [value] = codec.to_list(Spelling(".").column(pa.array([text]), codec))
            except CellError as error:
                raise InputError(f"its folder's field {name!r} {error.problem}") from None
        if value is not None or codec.nullable:
            fields[name] = codec.with_default(Default(value))
    return Schema(fields)


def _values_in(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(field): None if text == _NULL else unquote(text) for field, text in pairs}
