"""DRPC as a caller sees it: what is asked of a task, what comes back, and what can go wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from raystorm.data import batches
from raystorm.data.rows import Row
from raystorm.engine.messages import Message
from raystorm.errors import ArgumentError, CallError, EmitError, UnknownFunctionError, unknown_name
from raystorm.topology.graph import Function


@dataclass(frozen=True)
class Answers:
    """The answers to a batch of calls. Call `i` has rows `bounds[i]` to `bounds[i + 1]`."""

    payload: bytes = b""
    bounds: list[int] = field(default_factory=list)
    #: For each failed call its error, or None if it only shared a batch with the culprit.
    errors: Mapping[int, str | None] = field(default_factory=dict)
    #: A task died, or their time ran out, and none of them was answered.
    interrupted: bool = False

    def flatten(self) -> list[Any]:
        """Lists of plain values, which Ray sends without pickling."""
        return [self.payload, self.bounds, list(map(list, self.errors.items())), self.interrupted]

    @classmethod
    def rebuild(cls, flat: list[Any]) -> "Answers":
        payload, bounds, errors, interrupted = flat
        return cls(payload, bounds, dict(errors), interrupted)

    def outcomes(self, function: Function) -> list[list[Row] | CallError | None]:
        """For each call its rows, its error, or None if it should be made again on its own."""
        rows = list(function.results.rows(batches.decode(self.payload, function.results.arrow)))
        outcomes: list[list[Row] | CallError | None]
        outcomes = [rows[start:stop] for start, stop in pairwise(self.bounds)]
        for call, text in self.errors.items():
            outcomes[call] = None if text is None else CallError(text)
        return outcomes


@dataclass(slots=True)
class Request(Message):
    """Given to a task by its host, not by another task."""

    function: str
    payload: bytes
    #: On the host's clock. A request that is still queued then is dropped.
    deadline: float
    reply: Callable[[Answers], None]


def find_function(functions: Mapping[str, Function], name: str) -> Function:
    if name not in functions:
        raise UnknownFunctionError(
            f"no function {name!r}; there are: {unknown_name(name, functions)}"
        )
    return functions[name]


def pack_arguments(
    name: str, function: Function, positional: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """One call's arguments as a checked, packed row."""
    schema = function.arguments
    given = dict(zip(schema.names, positional, strict=False))
    try:
        if len(positional) > len(schema.names) or given.keys() & named.keys():
            raise EmitError("got too many arguments")
        given |= named
        if schema.names == ("args",) and schema.packed_type is str:
            given.setdefault("args", "")  # as in Storm, where a call need not have any
        for unknown in given.keys() - schema.fields.keys():
            raise EmitError(f"there is no argument {unknown!r}")
        values = tuple(map(given.get, schema.names))
        return schema.pack(values[0] if len(values) == 1 else values, check_all=True)
    except EmitError as error:
        raise ArgumentError(f"function {name!r} takes {schema}: {error}") from None


def encode_arguments(function: Function, packed: Sequence[Any]) -> bytes:
    return batches.encode(function.arguments.packed_to_batch(packed)).to_pybytes()
