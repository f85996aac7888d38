"""The steps that an aggregate is made of: most combine before the shuffle, and merge after."""

from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.operators.aggregate import AggregateRows, Combine, Complete
from raystorm.operators.base import Step
from raystorm.operators.persist import KeptAggregate, PersistPartials, PersistRows
from raystorm.operators.reshape import FirstN
from raystorm.operators.windows.kinds import duration
from raystorm.plan import logical
from raystorm.plan.lowering import schemas, states
from raystorm.plan.lowering.flow import Flow
from raystorm.plan.lowering.folds import fold_of
from raystorm.state.maps import MapState, SpaceMap
from raystorm.topology.naming import blaming


def aggregate(node: logical.Aggregate, flow: Flow) -> Flow:
    keys, general = node.keys, node.aggregators.general
    with blaming("aggregate"):
        flow, fold, reducers = fold_of(flow, keys, node.aggregators)
        schema = fold.result
        for aggregator in general:
            schema = schemas.extended(schema, Schema.of(aggregator.emits))
    step: Step
    if general or reducers:
        step = AggregateRows(fold, reducers, general, is_global=not keys)
    else:
        flow = flow.then("combine", Combine(fold), fold.partial, keeps_keys=True)
        step = Complete(fold, is_global=not keys)
    flow = flow if node.is_partial else flow.keyed_by(keys)
    return flow.then("aggregate", step, schema, keeps_keys=bool(keys))


def persist_aggregate(node: logical.PersistAggregate, flow: Flow) -> Flow:
    kind, options, cache_bytes = node.kind or "opaque", node.options, node.cache_bytes
    with blaming(f"state {node.name!r}"):
        map_state = None
        if node.backing is not None or node.kind is not None:
            map_state = MapState(node.backing or SpaceMap(), kind, node.cache_keys)
        states.check_guarantee(flow, kind, exactly_once=options.get("exactly_once", True))
        flow, fold, reducers = fold_of(flow, node.keys, node.aggregators)
        expire = None if node.expire_s is None else duration("expire_s", node.expire_s)
        if expire and map_state:
            raise DefinitionError("expire_s is for state in the space, not in a backing map")
        step: KeptAggregate
        if reducers:
            step = PersistRows(
                fold=fold, map_state=map_state, cache_bytes=cache_bytes, reducers=reducers
            )
        else:
            flow = flow.then("combine", Combine(fold), fold.partial, keeps_keys=True)
            step = PersistPartials(fold=fold, map_state=map_state, cache_bytes=cache_bytes)
        step.expire = expire
        return states.keep(flow, node.name, step, node.keys, fold.result, options)


def first_n(node: logical.FirstN, flow: Flow) -> Flow:
    flow.check_fields("first_n", node.by)
    if not isinstance(node.count, int) or node.count < 1:
        raise DefinitionError(
            f"first_n: the count must be a whole number above 0, not {node.count!r}"
        )
    for name in node.by:
        if flow.schema.fields[name].mutable:
            raise DefinitionError(f"first_n: {name!r} is not a type that can be sorted")
    step = FirstN(node.count, node.by, node.reverse, flow.scope_keys + node.keys)
    local = flow.then("first_n", step, flow.node.schema, keeps_keys=True)
    return local.keyed_by(node.keys).then("first_n", step, flow.node.schema, keeps_keys=True)
