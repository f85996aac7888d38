"""Fits a graph to what earlier runs left in its space, or refuses it."""

from dataclasses import replace

from raystorm.errors import DefinitionError
from raystorm.space import collected, dead_letters
from raystorm.space.errors import SpaceError
from raystorm.space.inferred import InferredSchemas
from raystorm.space.state_layout import reset_command
from raystorm.space.transaction_log import TopologyRecords
from raystorm.topology.functions import GeneratorSpout
from raystorm.topology.graph import Graph, stream_label
from raystorm.topology.reentry import Reentry
from raystorm.topology.sources import Position, Source
from raystorm.topology.table_source import TableSource


def resumed(graph: Graph) -> Graph:
    """The graph, going on from where earlier runs on its space stopped."""
    for name, source in graph.sources.items():
        if inferred := getattr(source, "inferred", None):
            InferredSchemas(graph.space, graph.name).store(name, inferred)
    if not graph.space.exists():
        return graph
    stored = TopologyRecords(graph.space.records, graph.name)
    if not graph.is_transactional:
        # Trident makes this check as it is built.
        stored.continued({}, graph.sources, graph.space.location, graph.stateful_bolts)
    _check_no_letter_is_stranded(graph)
    begun = stored.progress(
        {
            name: None if isinstance(source, TableSource) else graph.partitions[name]
            for name, source in graph.sources.items()
        }
    ).begun()
    for name in graph.sources.keys() & begun.keys():
        if isinstance(source := graph.sources[name], Source):
            source.check_resumable(begun[name])
    return replace(graph, partitions={**graph.partitions, **_table_partitions(graph, begun)})


def afresh(graph: Graph) -> Graph:
    """The graph, reading all of its input whatever earlier runs did. Hold the topology's lock."""
    _check_no_letter_is_stranded(graph)
    if space := graph.separate_letter_space:
        for name in dead_letters.streams_of(space, graph.name):
            if not space.stream(name).count():
                dead_letters.remove(space, name)  # so that its fields bind nothing
        for source in reentries(graph):
            source.use_space(space)
        return graph
    graph = replace(graph, resumes=False)
    graph.stored_positions.clear()
    return graph


def convert_letters(graph: Graph) -> None:
    """Give stored dead letters the fields that their steps now have. Hold the topology's lock."""
    space = graph.letter_space
    for source in reentries(graph):
        if space.exists() and source.stream_name in space.streams():
            dead_letters.convert(space, source.stream_name, source.emits)


def has_letters(graph: Graph) -> bool:
    space = graph.letter_space
    return space.exists() and bool(dead_letters.streams_of(space, graph.name))


def with_backlogs(graph: Graph) -> Graph:
    """Keep the collected rows that a later run would not make again."""
    if not graph.collected:
        return graph
    components = graph.components.values()
    labels = [step for each in components for step in each.steps]
    labels += [stream_label(each.name, stream) for each in components for stream in each.streams]
    collected.check_none_is_stranded(graph.space, graph.name, labels)
    backlogged = (
        edge.collected_as
        for edge in graph.edges
        if edge.collected_as and edge.schema.names and not _starts_again(graph, edge.source)
    )
    return replace(graph, backlogged=frozenset(backlogged))


def check_needs_no_backlog(graph: Graph) -> None:
    """With no space to keep them in, collected rows must be ones that a later run makes again."""
    for edge in graph.edges:
        for name in sorted(graph.upstream_of(edge.source)) if edge.collected_as else ():
            for step in graph.components[name].steps or [name]:
                if getattr(graph.sources.get(step) or graph.code[name], "consumes_input", False):
                    raise DefinitionError(
                        f"{step!r} never reads a row twice, so rows of {edge.collected_as!r} "
                        "would be lost if this program failed before it took them. Pass space= a "
                        "folder, which keeps them for the next run"
                    )


def _starts_again(graph: Graph, component: str) -> bool:
    """Whether all of its input comes from generators, which have no position."""
    spouts = [name for name in graph.upstream_of(component) if graph.components[name].is_spout]
    return bool(spouts) and all(isinstance(graph.code[name], GeneratorSpout) for name in spouts)


def _check_no_letter_is_stranded(graph: Graph) -> None:
    space = graph.letter_space
    if not space.exists():
        return
    read = sorted(source.stream_name for source in reentries(graph))
    for name in dead_letters.streams_of(space, graph.name):
        if name not in read and (count := space.stream(name).count()):
            if read:
                new = read[0] if len(read) == 1 else "NEW"
                move = dead_letters.command("move", space, name, new)
                way_on = f"To give them to a renamed step, one of {', '.join(read)}: {move}"
            else:
                way_on = "To replay them, give their step on_error='dead_letter' again."
            raise SpaceError(
                f"{name!r} holds {count:,} dead letter(s) that no step would take back.\n{way_on}\n"
                f"To discard them: {dead_letters.command('discard', space, name)}"
            )


def reentries(graph: Graph) -> list[Reentry]:
    return [source for source in graph.sources.values() if isinstance(source, Reentry)]


def _table_partitions(
    graph: Graph, begun: dict[str, dict[str, Position]]
) -> dict[str, tuple[str, ...]]:
    tables = {name: each for name, each in graph.sources.items() if isinstance(each, TableSource)}
    partitions = {}
    for name in tables.keys() & begun.keys():
        try:
            partitions[name] = tuple(tables[name].partitions_after(begun[name]))
        except DefinitionError as error:
            reset = reset_command(graph.space.location, graph.name, "source", name)
            raise SpaceError(
                f"source {name!r} of topology {graph.name!r} cannot resume: {error}. Only rows "
                "added at the end can be told from those already counted, so write input that is "
                "new each time to a stream in the space. To count all of these rows as new ones, "
                f"on top of any state that you do not also name with --state: {reset}"
            ) from None
    return partitions
