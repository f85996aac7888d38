"""Where rows enter and leave a topology: sources, sinks, and DRPC calls and replies."""

from dataclasses import replace

from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.operators.drpc import Entry, Reply
from raystorm.operators.persist import Persisting
from raystorm.operators.reshape import Repartition
from raystorm.operators.scopes import CALL
from raystorm.operators.sinks import Checked, WriteWithBolt
from raystorm.operators.source import Read
from raystorm.plan import logical
from raystorm.plan.lowering import rows, states
from raystorm.plan.lowering.flow import Flow
from raystorm.plan.physical import Node, Nodes
from raystorm.topology.components import DEFAULT_STREAM, BatchBolt
from raystorm.topology.declaring import asked_parallelism, options_of, streams_of
from raystorm.topology.groupings import Global, Shuffle
from raystorm.topology.naming import blaming
from raystorm.topology.settings import Options


def scan(node: logical.Scan, topology: str, nodes: Nodes) -> Flow:
    with blaming(f"source {node.name!r}"):
        if (emits := streams_of(node.source, node.emits).get(DEFAULT_STREAM)) is None:
            raise DefinitionError("it declares no fields; give it emits={'name': type, ...}")
        Options(batch_rows=node.transaction_rows)
        options = options_of(node.source, node.options)
        step = Read(node.source, emits, options, node.transaction_rows)
        hint = asked_parallelism(node.source, node.options)
        name = nodes.add(Node(node.name, step, (), emits, hint=hint, options=options))
        return Flow(topology, nodes, name)


def calls(node: logical.Calls, topology: str, nodes: Nodes) -> Flow:
    function = node.function
    with blaming(f"function {function!r}"):
        tagged = Schema(Schema.of({CALL: int}).fields | node.arguments.fields)
        step = Entry(function, node.arguments)
        name = nodes.add(Node(_entry_name(function), step, (), tagged, function, fixed=1))
        return Flow(topology, nodes, name).repartition(Shuffle())


def reply(_: logical.Reply, answer: Flow) -> Flow:
    if (function := answer.node.function) is None:
        raise DefinitionError(f"reply: {answer.label!r} is not part of a DRPC function")
    entry, schema = _entry_name(function), answer.node.schema
    back = answer.then(f"{function} answers", Repartition(Global(), "answers"), schema, rename=True)
    return back.then(f"{function} reply", Reply(entry), schema, rename=True, beside=entry)


def write(node: logical.Write, flow: Flow) -> Flow:
    # Not at the top, or every task would load the sinks' libraries.
    from raystorm.connectors.database.upsert import Upsert
    from raystorm.connectors.files.sink import FileSink
    from raystorm.operators.file_sink import WriteFiles

    name, sink = node.name, node.sink
    with blaming(f"sink {name!r}"):
        sets_aside = Options(on_error=node.on_error).on_error == "dead_letter"
    if isinstance(sink, Upsert):
        options = logical.PersistKeywords(exactly_once=node.exactly_once)
        persist = logical.Persist(name, sink.state(), sink.update, sink.key, None, options)
        written = states.persist(persist, flow.with_reentry(name) if sets_aside else flow)
        if sets_aside:
            flow.nodes[name] = _setting_aside(written.node, sink)
        return written
    with blaming(f"sink {name!r}"):
        if not isinstance(sink, FileSink):
            raise DefinitionError(
                f"it is an rs.FileSink or an rs.Upsert, not {type(sink).__name__}. To write "
                "elsewhere, at least once, call the client in peek; for exactly once, give "
                "partition_persist a trident.State"
            )
        states.check_guarantee(flow, "opaque", exactly_once=node.exactly_once)
        sink.writer.check_fields(flow.schema.arrow)
        if sets_aside:
            check, calls = Checked(sink.writer.check_rows), {"on_error": node.on_error}
            flow = rows.apply(logical.Apply("filter", check, None, f"{name} check", calls), flow)
        step, needs = (
            WriteFiles(sink, flow.schema.names),
            Options(on_driver_node=sink.on_driver_node),
        )
        return flow.then(name, step, Schema({}), rename=False, options=needs)


def _setting_aside(node: Node, sink: BatchBolt) -> Node:
    """It is stored as the same state, so a topology that a row has stopped can go on this way."""
    assert isinstance(node.step, Persisting)
    options = replace(node.options, on_error="dead_letter")
    step = WriteWithBolt(sink=sink, options=options, stored_as=node.step.description())
    return replace(node, step=step, options=options)


def _entry_name(function: str) -> str:
    """Apart from other names, so that a function can be called what its state is."""
    return f"{function}()"
