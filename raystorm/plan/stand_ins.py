"""Puts a test's own sources, functions and lookups in the place of a topology's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raystorm.errors import DefinitionError
from raystorm.operators.apply import Apply
from raystorm.operators.batch_spout import as_source
from raystorm.operators.persist import Persisting
from raystorm.operators.query import QueryLookup
from raystorm.operators.source import Read
from raystorm.plan.physical import Node, Nodes
from raystorm.state.lookups import RowsLookup
from raystorm.topology.functions import as_bolt, default_name
from raystorm.topology.naming import blaming, look_up
from raystorm.topology.settings import Options


def with_stand_ins(nodes: Nodes, stand_ins: Mapping[str, Any]) -> Nodes:
    changed, named = Nodes(nodes), {name: [node] for name, node in nodes.items()}
    for node in nodes.values():
        # Rows stand in for a table at every step that looks it up.
        if isinstance(node.step, QueryLookup) and default_name(node.step.lookup) not in nodes:
            named.setdefault(default_name(node.step.lookup), []).append(node)
    for name, code in stand_ins.items():
        with blaming(f"the stand-in for {name!r}"):
            for node in look_up(named, name, "step or lookup"):
                changed[node.name] = _replaced(nodes, node, code)
    return changed


def _replaced(nodes: Nodes, node: Node, code: Any) -> Node:
    step = node.step
    if isinstance(step, Read):
        return replace(node, step=replace(step, source=as_source(code, step.emits)))
    if isinstance(step, Apply):
        return replace(node, step=replace(step, code=as_bolt(code)))
    if isinstance(step, QueryLookup):
        keys = nodes[node.inputs[0]].schema.select(step.keys)
        rows = RowsLookup(code, keys, step.emits, keeps_misses=step.lookup.keeps_misses)
        return replace(node, step=replace(step, lookup=rows), options=Options())
    if isinstance(step, Persisting) and not node.schema.names:
        watch = Apply("peek", as_bolt(code), Options(), None)
        return replace(node, step=watch, schema=nodes[node.inputs[0]].schema, options=Options())
    raise DefinitionError("only a source, a function, a lookup or a sink can be replaced")
