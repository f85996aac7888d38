"""Gives each source that inferred its fields those that it had when it first read."""

from dataclasses import replace

from raystorm.errors import DefinitionError
from raystorm.plan import logical
from raystorm.plan.logical import LogicalPlan
from raystorm.plan.lowering.lower import lower
from raystorm.space.inferred import InferredSchemas
from raystorm.space.space import Space
from raystorm.topology.sources import Source


def with_stored_schemas(plan: LogicalPlan, space: Space) -> LogicalPlan:
    stored = InferredSchemas(space, plan.name)
    for id, node in plan.items():
        if not (isinstance(node, logical.Scan) and isinstance(node.source, Source)):
            continue
        inferred = node.source.inferred
        if inferred and (earlier := stored.other_than(node.name, inferred)):
            plan = plan.replacing({id: replace(node, source=node.source.with_inferred(earlier))})
            try:
                lower(plan)
            except DefinitionError as error:
                raise stored.refusal(node.name, earlier, f"with those, {error}") from None
    return plan
