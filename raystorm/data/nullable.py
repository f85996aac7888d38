"""The same types with None allowed, as for what a join or a lookup may not find, or without."""

import copy

from raystorm.data.codecs import Codec
from raystorm.data.schema import Schema


def optional(codec: Codec) -> Codec:
    relaxed = copy.copy(codec)
    relaxed.nullable = True
    return relaxed


def required(codec: Codec) -> Codec:
    strict = copy.copy(codec)
    strict.nullable = False
    return strict


def nullable(schema: Schema) -> Schema:
    return Schema({name: optional(codec) for name, codec in schema.fields.items()})
