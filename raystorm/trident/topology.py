"""The builder for Trident topologies."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Any, Self, Unpack, get_args

from raystorm.data.schema import Schema, SchemaLike
from raystorm.engine.transactions.watermarks import AtEnd
from raystorm.errors import DefinitionError
from raystorm.operators.apply import Apply
from raystorm.operators.base import visible
from raystorm.operators.batch_spout import BatchSpout
from raystorm.operators.drpc import Entry, Reply
from raystorm.operators.persist import KeptAggregate, Persisting
from raystorm.operators.reshape import Repartition
from raystorm.operators.scopes import CALL
from raystorm.operators.source import Read
from raystorm.operators.windows.keyed_functions import Process
from raystorm.operators.windows.stamping import Stamp
from raystorm.plan import planner, whole_input
from raystorm.plan.clocks import timing_of, with_gates_set
from raystorm.plan.coordination import CoordinatorCode
from raystorm.plan.logical import Node, Nodes
from raystorm.plan.replanning import Replanner, roles_of
from raystorm.space import dead_letters
from raystorm.space.defaults import temporary_space
from raystorm.space.space import Space
from raystorm.space.transaction_log import TopologyRecords
from raystorm.topology.declaring import as_spout, options_of
from raystorm.topology.functions import as_bolt, default_name
from raystorm.topology.graph import COORDINATOR, Function, Graph, survey
from raystorm.topology.groupings import Global
from raystorm.topology.naming import blaming, check_name, look_up
from raystorm.topology.pickling import pickled
from raystorm.topology.settings import (
    OptionKeywords,
    Options,
    SettingKeywords,
    Settings,
    from_keywords,
)
from raystorm.topology.sources import Source
from raystorm.trident.streams import Stream


class Topology:
    """Streams that are processed in transactions, exactly once, and functions that query them.

    `parallelism` is the number of tasks of each transactional stage that asks for no other.
    `max_pending` is the number of transactions that may be under way at once.

    `at_end` is what the end of the input does to open windows: `"close_all"`, `"close_past"` or
    `"keep_open"`. By default it closes all, unless a later run can go on from the space; then it
    closes those that lie in the past.
    """

    def __init__(
        self,
        name: str,
        *,
        parallelism: int = 1,
        at_end: AtEnd | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        check_name(name, "topology")
        self.name = name
        with blaming(f"topology {name!r}"):
            self.settings = from_keywords(Settings, settings)
            self._parallelism = options_of(None, {"parallelism": parallelism}).parallelism
            if not self.settings.acking:
                raise DefinitionError("Trident has transactions in place of acks; drop acking=")
            if at_end not in (None, *get_args(AtEnd)):
                raise DefinitionError(f"at_end is one of {get_args(AtEnd)}, not {at_end!r}")
        self._at_end = at_end
        #: The stream whose rows must not depend on where transactions are cut.
        self._whole: str | None = None
        self.nodes = Nodes()
        #: The streams that go to sinks.
        self.written: set[str] = set()

    def stream(
        self,
        source: Any,
        *,
        name: str | None = None,
        emits: SchemaLike = None,
        transaction_rows: int | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Stream:
        """Read an `rs.Source`, a `BatchSpout`, or a list, table or frame of rows.

        Its positions are stored under `name`. `transaction_rows` is the most that each of its
        tasks puts into one transaction.
        """
        with blaming(f"source {name or default_name(source)!r}"):
            code = _as_source(source, emits)
            if (emits := emits or getattr(code, "emits", None)) is None:
                raise DefinitionError("it declares no fields; give it emits={'name': type, ...}")
            options_of(None, {"batch_rows": transaction_rows})
            step = Read(code, Schema.of(emits), options_of(code, options), transaction_rows)
            hint = options.get("parallelism", getattr(code, "parallelism", None))
            node = Node(name or default_name(code), step, (), step.emits, hint=hint)
            return Stream(self, self.nodes.add(node))

    def drpc(self, function: str, /, **arguments: Any) -> Stream:
        """A stream with one row for each call: these typed arguments, or a text named `args`.

        The rows of the last step defined on it are the answer.
        """
        with blaming(f"function {function!r}"):
            check_name(function, "function")
            schema = Schema.of(arguments or {"args": str})
            tagged = Schema(Schema.of({CALL: int}).fields | schema.fields)
            entry = Node(
                _entry_name(function), Entry(function, schema), (), tagged, function, fixed=1
            )
            return Stream(self, self.nodes.add(entry)).shuffle()

    def explain(self) -> str:
        """Print the stages that the steps are fused into, and return the same text."""
        text = planner.explain(
            planner.plan(with_gates_set(self._completed({}), ()), (), self._parallelism)
        )
        print(text)
        return text

    def schema_of(self, name: str) -> Schema:
        return visible(look_up(self.nodes, name, "step").schema)

    @property
    def dead_letters(self) -> bool:
        """Whether a step asks for them. Late rows are kept unasked."""
        return any(not isinstance(self.nodes[n].step, Stamp) for n in self._letters(self.nodes))

    def for_whole_input(self, stream: Stream) -> Self:
        """For `rs.collect`: a copy in which this stream does not depend on transactions' bounds."""
        whole = copy.copy(self)
        whole._whole = stream.label
        return whole

    def build(
        self,
        *,
        space: Space | None = None,
        collect: tuple[Any, ...] = (),
        replace: Mapping[str, Any] | None = None,
        on_cluster: bool = False,
    ) -> Graph:
        started_at = time.time()
        nodes, space = self._completed(replace or {}), space or temporary_space()
        collected = list(dict.fromkeys(map(self._collectable, collect)))
        nodes = with_gates_set(nodes, collected)
        planned = planner.plan(nodes, collected, self._parallelism, on_cluster=on_cluster)
        pickled(self.settings.config, "the config")
        steps = {name: node.step for name, node in nodes.items()}
        sources = {name: step.source for name, step in steps.items() if isinstance(step, Read)}
        states = {
            n: step.description() for n, step in steps.items() if isinstance(step, Persisting)
        }
        if sources:
            TopologyRecords(space.records, self.name).continued(states, sources, space.location)
        coordinator = CoordinatorCode(
            roles_of(planned, sources),
            {name: description.encode() for name, description in states.items()},
            frozenset(name for name, each in sources.items() if getattr(each, "bounded", True)),
            self._letters(nodes),
            timing_of(nodes, self._at_end),
            whole_input.is_needed(self.nodes, self._whole, self.written),
        )
        return Graph(
            self.name,
            self.settings,
            planned.components,
            planned.edges,
            {**planned.code, COORDINATOR.component: coordinator},
            space,
            survey(sources, space),
            sources,
            is_transactional=True,
            replan=Replanner.of(nodes, collected, self._parallelism, on_cluster),
            started_at=started_at,
            functions={
                str(nodes[name].function): Function(
                    planned.stage_of[name],
                    visible(nodes[step.entry].schema),
                    visible(nodes[name].schema),
                )
                for name, step in steps.items()
                if isinstance(step, Reply)
            },
            states={n: step.fold for n, step in steps.items() if isinstance(step, KeptAggregate)},
        )

    def _completed(self, stand_ins: Mapping[str, Any]) -> Nodes:
        if not self.nodes:
            raise DefinitionError(f"topology {self.name!r} is empty; add a .stream() or a .drpc()")
        nodes = Nodes(self.nodes)
        for name, code in stand_ins.items():
            with blaming(f"the stand-in for {name!r}"):
                nodes[name] = _replaced(nodes, look_up(nodes, name, "step"), code)
        last = {node.function: node for node in nodes.values() if node.function}
        for function, node in last.items():
            back = Repartition(Global(), "answers")
            gathered = Node(f"{function} answers", back, (node.name,), node.schema, function)
            name = nodes.add(gathered, rename=True)
            reply = Node(
                f"{function} reply", Reply(_entry_name(function)), (name,), node.schema, function
            )
            nodes.add(dataclasses.replace(reply, beside=_entry_name(function)), rename=True)
        return nodes

    def _collectable(self, stream: Any) -> str:
        if isinstance(stream, Stream) and stream.topology.nodes is not self.nodes:
            raise DefinitionError(f"{stream.label!r} is not a stream of topology {self.name!r}")
        node: Node = look_up(self.nodes, getattr(stream, "label", stream), "step")
        if node.function:
            raise DefinitionError(f"{node.name!r} is part of a DRPC function; call that instead")
        return node.name

    @staticmethod
    def _letters(nodes: Nodes) -> dict[str, Schema]:
        return {
            name: dead_letters.with_notes(nodes[node.inputs[0]].schema)
            for name, node in nodes.items()
            if isinstance(node.step, Stamp)
            or (
                isinstance(node.step, Apply | Process)
                and node.step.options.on_error == "dead_letter"
            )
        }


def _entry_name(function: str) -> str:
    """Apart from other names, so that a function can be called what its state is."""
    return f"{function}()"


def _as_source(source: Any, emits: SchemaLike) -> Source | BatchSpout:
    code = source if isinstance(source, BatchSpout) else as_spout(source, emits)
    if not isinstance(code, Source | BatchSpout):
        raise DefinitionError(
            "a generator or an rs.Spout cannot go back to a position, as a transaction needs. "
            "Write its rows to a stream in the space, or make it an rs.Source or a BatchSpout"
        )
    return code


def _replaced(nodes: Nodes, node: Node, code: Any) -> Node:
    step = node.step
    if isinstance(step, Read):
        return dataclasses.replace(
            node, step=dataclasses.replace(step, source=_as_source(code, step.emits))
        )
    if isinstance(step, Apply):
        return dataclasses.replace(node, step=dataclasses.replace(step, code=as_bolt(code)))
    if isinstance(step, Persisting) and not node.schema.names:
        watch = Apply("peek", as_bolt(code), Options(), None)
        return dataclasses.replace(node, step=watch, schema=nodes[node.inputs[0]].schema)
    raise DefinitionError("only a source, a function or a sink can be replaced")
