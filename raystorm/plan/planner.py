"""Plans a Trident topology down to the graph that the engine runs, in a few pure passes."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.operators.aggregate import Combine, Folding
from raystorm.operators.apply import Apply
from raystorm.operators.base import Step
from raystorm.operators.persist import Persisting
from raystorm.operators.reshape import Repartition
from raystorm.operators.scopes import CALL
from raystorm.operators.stage import Placed, StageCode
from raystorm.plan.logical import Node, Nodes
from raystorm.topology.graph import COORDINATOR, Component, Edge
from raystorm.topology.groupings import Global
from raystorm.topology.settings import Options


@dataclass(frozen=True)
class Plan:
    components: dict[str, Component]
    edges: tuple[Edge, ...]
    code: dict[str, StageCode]
    #: The stage of each node.
    stage_of: dict[str, str]


def plan(
    nodes: Nodes,
    collected: Collection[str],
    default_parallelism: int,
    overrides: Sequence[tuple[str, int]] = (),
) -> Plan:
    """Each override gives the tasks of a step's stage. A later one wins."""
    schemas = _prune(nodes, collected)
    stages, remote = _fuse(nodes, default_parallelism, overrides)
    stage_of = {name: stage for stage, (names, _) in stages.items() for name in names}
    edges = [_edge(nodes[name], nodes, schemas, stage_of) for name in remote]
    edges += [
        Edge(stage_of[name], _outlet(name), COORDINATOR.component, Global(), schemas[name], name)
        for name in collected
    ]
    placed = _place(nodes, schemas, dict(zip(remote, edges, strict=False)), collected)
    components, code = {}, {}
    for stage, (names, parallelism) in stages.items():
        streams = {edge.stream: edge.schema for edge in edges if edge.source == stage}
        entrances = {channel: name for channel, name in enumerate(remote) if name in names}
        options = _stage_options([nodes[name] for name in names], parallelism)
        components[stage] = Component(stage, options, streams, steps=tuple(names))
        code[stage] = StageCode(tuple(placed[name] for name in names), entrances)
    return Plan(components, tuple(edges), code, stage_of)


def _prune(nodes: Nodes, collected: Collection[str]) -> dict[str, Schema]:
    """Each node's fields, less those that no later step reads."""
    wanted: dict[str, set[str]] = defaultdict(set)
    wanted.update((name, set(nodes[name].schema.names)) for name in collected)
    schemas = {}
    for node in reversed(list(nodes.values())):
        schemas[node.name] = schema = _only(node.schema, {CALL, *wanted[node.name]})
        for port, name in enumerate(node.inputs):
            wanted[name] |= node.step.reads(port, set(schema.names), nodes[name].schema)
    return schemas


def _only(schema: Schema, names: Collection[str]) -> Schema:
    return schema.select(name for name in schema.names if name in names)


def _fuse(
    nodes: Nodes, default: int, overrides: Sequence[tuple[str, int]]
) -> tuple[dict[str, tuple[list[str], int]], list[str]]:
    """The nodes and parallelism of each stage, and the repartitions that really move rows."""
    together = {name: [name] for name in nodes}

    def unite(one: str, other: str) -> None:
        if together[one] is not together[other]:
            united = [name for name in nodes if name in together[one] or name in together[other]]
            together.update(dict.fromkeys(united, united))

    for node in nodes.values():
        neighbours = () if isinstance(node.step, Repartition) else node.inputs
        for name in filter(None, (*neighbours, node.beside)):
            unite(node.name, name)
    tasks = {n: _parallelism([nodes[m] for m in together[n]], default) for n in nodes}
    for name, count in overrides:
        if count != tasks[name] and any(nodes[other].fixed for other in together[name]):
            raise DefinitionError(f"the stage of {name!r} needs exactly {tasks[name]} task(s)")
        tasks.update(dict.fromkeys(together[name], count))
    needs = {n: _stage_options([nodes[m] for m in together[n]], 1).demand for n in nodes}
    remote = []
    for node in nodes.values():
        if isinstance(node.step, Repartition):
            ends = node.name, node.inputs[0]
            if all(tasks[end] == 1 and not needs[end] for end in ends):
                unite(node.name, node.inputs[0])
            else:
                remote.append(node.name)
    stages = {_stage_name(names, nodes): (names, tasks[names[0]]) for names in together.values()}
    return stages, remote


def _parallelism(nodes: list[Node], default: int) -> int:
    hinted = max(nodes, key=lambda node: node.hint or 0)
    fixed = next((node for node in nodes if node.fixed), None)
    if fixed is None or fixed.fixed is None:
        return hinted.hint or (default if any(node.function is None for node in nodes) else 1)
    for node in nodes:
        if (node.fixed or fixed.fixed) != fixed.fixed or (node.hint or 0) > fixed.fixed:
            raise DefinitionError(
                f"{node.name!r} asks for {node.fixed or node.hint} task(s), but runs in one stage "
                f"with {fixed.name!r}, which needs exactly {fixed.fixed}; put a shuffle() or "
                "partition_by() between them"
            )
    return fixed.fixed


def _stage_options(nodes: list[Node], parallelism: int) -> Options:
    """Its steps take turns in one process, so it needs the most that any of them does."""
    asked = [options for node in nodes if (options := getattr(node.step, "options", None))]
    demand: dict[str, float] = {}
    for options in asked:
        demand |= {name: max(n, demand.get(name, 0)) for name, n in options.demand.items()}
    return Options(
        parallelism=parallelism,
        num_cpus=demand.pop("CPU", None),
        num_gpus=demand.pop("GPU", None),
        custom_resources=demand,
        on_driver_node=any(_needs_driver_node(node.step) for node in nodes),
    )


def _needs_driver_node(step: Step) -> bool:
    """Its options say so or, if it has none, the state, lookup or sink that it holds."""
    deciders = [step.options] if hasattr(step, "options") else vars(step).values()
    return any(getattr(each, "on_driver_node", False) for each in deciders)


def _stage_name(names: list[str], nodes: Nodes) -> str:
    """That of its first source or function, or state, or else step."""

    def rank(name: str) -> tuple[bool, ...]:
        step = nodes[name].step
        return bool(nodes[name].inputs), not step.commits, isinstance(step, Repartition)

    return min(names, key=rank)


def _edge(
    node: Node, nodes: Nodes, schemas: Mapping[str, Schema], stages: Mapping[str, str]
) -> Edge:
    assert isinstance(node.step, Repartition)
    grouping, (sender,) = node.step.grouping, node.inputs
    carried = _only(nodes[sender].schema, {*schemas[node.name].names, *grouping.keys})
    return Edge(stages[sender], node.name, stages[node.name], grouping, carried)


def _outlet(name: str) -> str:
    return f"{name} (collected)"


def _place(
    nodes: Nodes,
    schemas: Mapping[str, Schema],
    remote: Mapping[str, Edge],
    collected: Collection[str],
) -> dict[str, Placed]:
    placed: dict[str, Placed] = {}
    for name, node in nodes.items():
        readers = [(n.name, k) for n in nodes.values() for k, i in enumerate(n.inputs) if i == name]
        local = tuple(reader for reader in readers if reader[0] not in remote)
        streams = [reader for reader, _ in readers if reader in remote]
        streams += [_outlet(name)] if name in collected else []
        followers = [nodes[reader].step for reader, _ in readers] + [None] * (name in collected)
        placed[name] = Placed(
            name,
            _tuned(node, followers, _is_combined_here(node, nodes, remote)),
            (remote[name].schema,) if name in remote else tuple(schemas[i] for i in node.inputs),
            schemas[name],
            local,
            tuple(streams),
            node.function,
            runs_at_commit=node.step.commits or any(placed[i].runs_at_commit for i in node.inputs),
        )
    return placed


def _is_combined_here(node: Node, nodes: Nodes, remote: Collection[str]) -> bool:
    while len(node.inputs) == 1 and node.name not in remote:
        node = nodes[node.inputs[0]]
        if not isinstance(node.step, Repartition):
            return isinstance(node.step, Combine)
    return False


def _tuned(node: Node, followers: list[Step | None], is_combined_here: bool) -> Step:
    """A copy of the step, told what it can leave undone where it stands."""
    step = copy.copy(node.step)
    if isinstance(step, Apply) and step.mode in ("map", "flat_map") and node.function is None:
        step.keeps_encoding = all(isinstance(follower, Combine) for follower in followers)
    if isinstance(step, Folding):
        step.input_is_merged = is_combined_here
    if isinstance(step, Persisting):
        step.is_followed = bool(followers)
    return step


def explain(planned: Plan) -> str:
    lines = []
    for stage, code in planned.code.items():
        tasks = len(planned.components[stage].tasks)
        lines.append(f"stage {stage!r}, {tasks} task{'s' * (tasks > 1)}")
        senders = {name: planned.edges[channel].source for channel, name in code.entrances.items()}
        for placed in code.steps:
            if placed.name in senders:
                lines.append(f"  <- {placed.step.describe()} from {senders[placed.name]!r}")
            elif not isinstance(placed.step, Repartition):
                fields = ", ".join(name for name in placed.schema.names if name != CALL)
                lines.append(
                    f"  {placed.name}: {placed.step.describe()}" + f" -> {fields}" * bool(fields)
                )
    return "\n".join(lines)
