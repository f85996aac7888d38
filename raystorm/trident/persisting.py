"""Adding states and queries to a topology, and refusing those that cannot keep their promise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from raystorm.data.batches import converts_losslessly
from raystorm.data.nullable import nullable
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError
from raystorm.operators.base import Step
from raystorm.operators.persist import KeptAggregate, PartitionPersist
from raystorm.operators.query import (
    BatchStateFunction,
    QueryAggregate,
    QueryLookup,
    QueryState,
    StateFunction,
)
from raystorm.operators.source import Read
from raystorm.state.custom import State
from raystorm.state.lookups import Lookup
from raystorm.state.maps import Kind, check_kind
from raystorm.topology import checks
from raystorm.topology.functions import declaration_of, default_name, is_async_callable
from raystorm.topology.settings import Options
from raystorm.trident import schemas

if TYPE_CHECKING:
    from raystorm.trident.streams import Stream


class PersistKeywords(TypedDict, total=False):
    parallelism: int
    #: Pass False to accept a source and a state that together give less.
    exactly_once: bool
    #: Exceptions that mean an outage of the store. The transaction is replayed until it works.
    transient: tuple[type[BaseException], ...]


@dataclass(frozen=True)
class StateHandle:
    """A state of the topology, to pass to `state_query` or `Running.state`."""

    #: What each commit wrote: for an aggregate, the key and new values of each key it touched.
    new_values: "Stream"

    @property
    def name(self) -> str:
        return self.new_values.label


def check_guarantee(stream: "Stream", kind: Kind, *, exactly_once: bool) -> None:
    check_kind(kind)
    if stream.node.function:
        raise DefinitionError("a DRPC call is not part of a transaction, so it cannot write state")
    if not exactly_once:
        return
    accept = "or pass exactly_once=False to accept less"
    if kind == "plain":
        raise DefinitionError(
            "a plain state applies a replayed transaction twice. Make its kind 'opaque' or "
            f"'transactional', {accept}"
        )
    for node in stream.topology.nodes.upstream_of(stream.label):
        replay = node.step.source.replay if isinstance(node.step, Read) else "transactional"
        if replay == "none":
            raise DefinitionError(
                f"source {node.name!r} makes no promise about a replay. If it can, declare its "
                f"replay = 'transactional' or 'opaque', {accept}"
            )
        if replay == "opaque" and kind == "transactional":
            raise DefinitionError(
                f"source {node.name!r} may replay a txid with other rows, which a transactional "
                f"state would skip. Make the state opaque, {accept}"
            )


def keep(
    stream: "Stream",
    name: str,
    step: Step,
    keys: tuple[str, ...],
    new_values: Schema,
    parallelism: int | None,
    fixed: int | None = None,
) -> StateHandle:
    hint = parallelism and Options(parallelism=parallelism).parallelism
    keeps_keys = isinstance(step, KeptAggregate)
    return StateHandle(
        stream.keyed_by(keys).then(
            name, step, new_values, keeps_keys=keeps_keys, rename=False, hint=hint, fixed=fixed
        )
    )


def partition_persist(
    stream: "Stream",
    name: str,
    state: State,
    updater: Callable[[Any, Any], Any],
    keys: tuple[str, ...],
    emits: SchemaLike,
    options: PersistKeywords,
) -> StateHandle:
    if not isinstance(state, State):
        raise DefinitionError(f"it must be an instance of a trident.State, not {state!r}")
    for unknown in options.keys() - PersistKeywords.__annotations__.keys():
        raise DefinitionError(f"there is no option {unknown!r}")
    check_guarantee(stream, state.kind, exactly_once=options.get("exactly_once", True))
    checks.check_keys(keys, stream.schema, stream.label)
    if not keys and (state.parallelism or 1) > 1:
        raise DefinitionError(
            "with several tasks it needs a key, so that a replayed row comes to the same one; "
            "give it key=..., or call partition_by first"
        )
    emits = _declared(updater, emits, stream)
    step = PartitionPersist(state, updater, keys, emits)
    step.transient = Options(transient=options.get("transient", ())).transient
    hint = options.get("parallelism")
    return keep(stream, name, step, keys, emits or Schema({}), hint, state.parallelism)


def state_query(
    stream: "Stream",
    state: StateHandle | Lookup,
    keys: tuple[str, ...],
    function: Callable[[Any, Any], Any] | None,
    emits: SchemaLike,
) -> "Stream":
    if isinstance(state, Lookup):
        added = nullable(Schema.of(state.emits))
        schema = schemas.extended(stream.node.schema, added)
        lookup = QueryLookup(keys, state, added)
        return stream.then(default_name(state), lookup, schema, keeps_keys=True)
    if not isinstance(state, StateHandle) or state.new_values.topology is not stream.topology:
        raise DefinitionError(f"{state!r} is neither a state of this topology nor a trident.Lookup")
    owner = state.new_values.node
    given = stream.topology.nodes[owner.inputs[0]].schema
    if isinstance(owner.step, PartitionPersist):
        if keys:
            _check_key(stream, keys, given.select(owner.step.keys), state.name)
        return _query_own(stream, state.name, keys, function, emits)
    assert isinstance(owner.step, KeptAggregate)
    if function is not None:
        raise DefinitionError(f"{state.name!r} is an aggregate, and needs no function to read it")
    fold = owner.step.fold
    _check_key(stream, keys, fold.keys, state.name)
    schema = schemas.extended(stream.node.schema, nullable(fold.values))
    if owner.step.map_state is None:
        step = QueryAggregate(keys, state.name, fold, owner.step.cache_bytes)
        return stream.then("query", step, schema, keeps_keys=True)
    moved = stream.partition_by(*keys) if keys else stream.global_()
    step = QueryAggregate(keys, state.name, fold, None)
    return moved.then("query", step, schema, keeps_keys=True, beside=state.name)


def _query_own(
    stream: "Stream",
    state: str,
    keys: tuple[str, ...],
    function: Callable[[Any, Any], Any] | None,
    emits: SchemaLike,
) -> "Stream":
    added = None if function is None else _declared(function, emits, stream)
    if function is None or added is None:
        raise DefinitionError(f"to read {state!r}, give function=... and the fields that it emits")
    code = (BatchStateFunction if declaration_of(function).batches else StateFunction)(function)
    step = QueryState("each", code, Options(), added, state=state, keys=keys)
    moved = stream.partition_by(*keys) if keys else stream.broadcast()
    schema = schemas.extended(stream.node.schema, added)
    return moved.then(default_name(function), step, schema, keeps_keys=True, beside=state)


def _declared(function: Callable[..., Any], emits: SchemaLike, stream: "Stream") -> Schema | None:
    if not callable(function) or is_async_callable(function):
        raise DefinitionError(f"{function!r} must be a plain function that takes the state first")
    declared = declaration_of(function).attributes
    if "expects" in declared:
        checks.check_expected(Schema.of(declared["expects"]), stream.schema, stream.label)
    emits = emits or declared.get("emits")
    return None if emits is None else Schema.of(emits)


def _check_key(stream: "Stream", keys: tuple[str, ...], wanted: Schema, state: str) -> None:
    given = [stream.schema.fields[key].arrow for key in keys]
    if len(keys) != len(wanted.names) or not all(
        map(converts_losslessly, given, wanted.arrow.types)
    ):
        raise DefinitionError(
            f"the key of {state!r} is {wanted}, but it is queried with {stream.schema.select(keys)}"
        )
