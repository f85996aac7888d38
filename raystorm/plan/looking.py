"""Cuts a plan down to what one stream needs, so that running it changes nothing outside."""

from dataclasses import replace
from typing import Any

from raystorm.errors import DefinitionError
from raystorm.plan import logical
from raystorm.plan.logical import LogicalPlan, Node, NodeId
from raystorm.space.space import Space
from raystorm.state.lookups import SpaceLookup


def read_only(plan: LogicalPlan, last: NodeId, space: Space | None) -> LogicalPlan:
    """That node, last, and those that it depends on. They read streams and tables in `space`."""
    if function := plan.function_of(last):
        raise DefinitionError(
            f"this stream is part of the DRPC function {function!r}, and has rows only in a call; "
            f"try rs.testing.Simulation(app).call({function!r}, ...)"
        )
    needed = {last}
    for id, node in reversed(list(plan.items())):
        if id in needed:
            needed.update(node.inputs, _references(node).values())
    ids = {old: NodeId(new) for new, old in enumerate(sorted(needed))}
    return LogicalPlan(plan.name, tuple(_renumbered(_harmless(plan[id], space), ids) for id in ids))


def _references(node: Node) -> dict[str, NodeId]:
    """The nodes that it names besides its inputs, by attribute."""
    match node:
        case logical.Late(of=id):
            return {"of": id}
        case logical.Query(state=int(state)):
            return {"state": state}
    return {}


def _renumbered(node: Node, ids: dict[NodeId, NodeId]) -> Node:
    references: dict[str, Any] = {name: ids[id] for name, id in _references(node).items()}
    return replace(node, inputs=tuple(ids[id] for id in node.inputs), **references)


def _harmless(node: Node, space: Space | None) -> Node:
    match node:
        case logical.Scan():
            return replace(node, source=node.source.read_only(space))
        case logical.Query(state=SpaceLookup() as lookup):
            if space is None:
                raise DefinitionError("to look at this stream, pass the space= that has its tables")
            return replace(node, state=lookup.in_space(space))
        case logical.PersistAggregate():
            return replace(node, backing=None, kind=None)
        case logical.Persist():
            raise DefinitionError(
                f"a look at this stream would update the state {node.name!r}, which is your own; "
                "look at the stream before it"
            )
    return node
