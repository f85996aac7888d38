"""Passes over a whole logical plan, for what depends on how its streams came to be used."""

from collections.abc import Collection
from dataclasses import replace

from raystorm.errors import DefinitionError
from raystorm.plan.logical import (
    Aggregate,
    LogicalPlan,
    Node,
    NodeId,
    Parallelism,
    Reply,
)
from raystorm.plan.lowering.lower import lower


def with_replies(plan: LogicalPlan) -> LogicalPlan:
    """A DRPC function that names no reply answers with its one end."""
    ends: dict[str, list[NodeId]] = {}
    for id, _ in plan.items():
        if (function := plan.function_of(id)) and _is_end(plan, id):
            ends.setdefault(function, []).append(id)
    for function, ids in ends.items():
        replies = [id for id in ids if isinstance(plan[id], Reply)]
        if len(replies) > 1:
            raise DefinitionError(f"function {function!r} has two replies; merge them into one")
        if not replies and len(ids) > 1:
            labels = ", ".join(repr(lower(plan).outputs[id].label) for id in ids)
            raise DefinitionError(
                f"function {function!r} has branches that end in {labels}; call .reply() on the "
                "one that is its answer"
            )
        if not replies:
            plan = plan.adding(Reply(inputs=(ids[0],)))
    return plan


def with_parallelism_confined(plan: LogicalPlan, collected: Collection[NodeId]) -> LogicalPlan:
    """Keep each `parallelism()` from changing its input, where that has another use."""
    changed: dict[NodeId, Node] = {}
    for id, node in plan.items():
        if not isinstance(node, Parallelism):
            continue
        is_shared = node.inputs[0] in collected or plan.readers_of(node.inputs[0]) != [id]
        if is_shared and id not in collected and not plan.readers_of(id):
            changed[id] = replace(node, tasks=None)
        elif is_shared or _is_one_row(plan[node.inputs[0]]):
            changed[id] = replace(node, moves_rows=True)
    return plan.replacing(changed)


def _is_end(plan: LogicalPlan, id: NodeId) -> bool:
    node = plan[id]
    is_discarded = isinstance(node, Parallelism) and plan.readers_of(node.inputs[0]) != [id]
    return not plan.readers_of(id) and not is_discarded


def _is_one_row(node: Node) -> bool:
    """Such an aggregate runs in one task whatever is asked, so the tasks are for what follows."""
    return isinstance(node, Aggregate) and not node.keys and not node.is_partial
