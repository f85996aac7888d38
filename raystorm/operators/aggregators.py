"""Aggregators: the vectorised built-in ones, and the three kinds that users write."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raystorm.data.codecs import Codec, ListOf
from raystorm.data.declarations import codec_for
from raystorm.data.folds import Measure, Merge, Part
from raystorm.data.keys import is_hashable
from raystorm.data.nullable import optional
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError
from raystorm.expressions.builder import Expr

_COUNT = codec_for(int)


class BuiltIn(ABC):
    """It is taken of a field or an expression. Nulls are skipped, as in SQL."""

    field: str | Expr | None

    @abstractmethod
    def measure(self, given: Schema, field: str) -> Measure:
        """`field` is the one that has its values, or is empty."""

    def _refuse(self, codec: Codec) -> DefinitionError:
        return DefinitionError(
            f"{type(self).__name__} cannot be taken of {self.field!r}, which is {codec.label}"
        )


@dataclass(frozen=True)
class Count(BuiltIn):
    """The number of rows or, given a field, of its values."""

    field: str | Expr | None = None

    def measure(self, given: Schema, field: str) -> Measure:
        return Measure(_COUNT, (Part("count", optional(_COUNT), field or None),))


@dataclass(frozen=True)
class Sum(BuiltIn):
    """The sum of a field, and 0 of no values. An integer sum that overflows is an error."""

    field: str | Expr

    def measure(self, given: Schema, field: str) -> Measure:
        codec = given.fields[field]
        if pa.types.is_decimal128(codec.arrow):
            total = codec_for(pa.field("sum", pa.decimal128(38, codec.arrow.scale), nullable=False))
        elif pa.types.is_integer(codec.arrow) or pa.types.is_boolean(codec.arrow):
            total = codec_for(int)
        elif pa.types.is_floating(codec.arrow):
            total = codec_for(float)
        else:
            raise self._refuse(codec)
        return Measure(total, (Part("sum", optional(total), field),))


@dataclass(frozen=True)
class Mean(BuiltIn):
    """The mean of a field as a float, and None of no values."""

    field: str | Expr

    def measure(self, given: Schema, field: str) -> Measure:
        codec, mean = given.fields[field], codec_for(float | None)
        numbers = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if not any(is_number(codec.arrow) for is_number in numbers):
            raise self._refuse(codec)
        parts = Part("sum", mean, field), Part("count", optional(_COUNT), field)
        return Measure(mean, parts, "ratio")


class _Extreme(BuiltIn):
    field: str | Expr
    _merge: Merge

    def measure(self, given: Schema, field: str) -> Measure:
        codec = optional(given.fields[field])
        if codec.mutable:
            raise self._refuse(codec)
        return Measure(codec, (Part(self._merge, codec, field),))


@dataclass(frozen=True)
class Min(_Extreme):
    """The least value of a field, and None of no values."""

    field: str | Expr
    _merge = "min"


@dataclass(frozen=True)
class Max(_Extreme):
    """The greatest value of a field, and None of no values."""

    field: str | Expr
    _merge = "max"


@dataclass(frozen=True)
class DistinctCount(BuiltIn):
    """The exact number of different values of a field. It keeps them all."""

    field: str | Expr

    def measure(self, given: Schema, field: str) -> Measure:
        codec = given.fields[field]
        if not is_hashable(codec.arrow):
            raise self._refuse(codec)
        return Measure(_COUNT, (Part("union", ListOf(codec, nullable=True), field),), "length")


class Combiner(ABC):
    """One value from rows taken in any order and grouping, so it is applied before the shuffle."""

    #: The type of the value.
    returns: Any = object

    @abstractmethod
    def init(self, row: Any) -> Any:
        """The value of one row. None is skipped."""

    @abstractmethod
    def combine(self, left: Any, right: Any) -> Any: ...

    def zero(self) -> Any:
        """The value of no rows."""
        return None


class Reducer(ABC):
    """One value from rows taken one after another. Every row is shuffled."""

    #: The type of the value.
    returns: Any = object

    @abstractmethod
    def init(self) -> Any: ...

    @abstractmethod
    def reduce(self, value: Any, row: Any) -> Any: ...


class Aggregator(ABC):
    """Any rows from each group of one transaction. It cannot be made persistent."""

    #: The fields of those rows.
    emits: SchemaLike
    #: Have `aggregate` given Arrow batches in place of rows.
    batches = False

    @abstractmethod
    def init(self, txid: int | None) -> Any:
        """A fresh state for one group. In a DRPC stream there is no txid."""

    @abstractmethod
    def aggregate(self, state: Any, row: Any) -> Any:
        """Change the state in place, or return a new one."""

    @abstractmethod
    def complete(self, state: Any) -> Any:
        """Return a row, or yield any number."""
