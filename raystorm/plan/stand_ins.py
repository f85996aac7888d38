"""Puts a test's own sources and functions in the place of a topology's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raystorm.errors import DefinitionError
from raystorm.operators.apply import Apply
from raystorm.operators.batch_spout import as_source
from raystorm.operators.persist import Persisting
from raystorm.operators.source import Read
from raystorm.plan.physical import Node, Nodes
from raystorm.topology.functions import as_bolt
from raystorm.topology.naming import blaming, look_up
from raystorm.topology.settings import Options


def with_stand_ins(nodes: Nodes, stand_ins: Mapping[str, Any]) -> Nodes:
    changed = Nodes(nodes)
    for name, code in stand_ins.items():
        with blaming(f"the stand-in for {name!r}"):
            changed[name] = _replaced(nodes, look_up(nodes, name, "step"), code)
    return changed


def _replaced(nodes: Nodes, node: Node, code: Any) -> Node:
    step = node.step
    if isinstance(step, Read):
        return replace(node, step=replace(step, source=as_source(code, step.emits)))
    if isinstance(step, Apply):
        return replace(node, step=replace(step, code=as_bolt(code)))
    if isinstance(step, Persisting) and not node.schema.names:
        watch = Apply("peek", as_bolt(code), Options(), None)
        return replace(node, step=watch, schema=nodes[node.inputs[0]].schema, options=Options())
    raise DefinitionError("only a source, a function or a sink can be replaced")
