"""A wrong graph is refused before anything starts, naming the component and the fix."""

import threading

import pytest

import raystorm as rs
from raystorm.cluster import embedded
from raystorm.testing import Simulation


def sink(row):
    pass


class Idle(rs.Bolt):
    def execute(self, row):
        pass


class Ticking(Idle):
    def tick(self):
        pass


class AsyncPrepare(Idle):
    async def prepare(self, context):
        pass


class AsyncSpout(rs.Spout):
    async def next_tuple(self):
        pass


class Locked(Idle):
    def __init__(self):
        self.lock = threading.Lock()


def cycle(topology, words):
    first = words.bolt(sink, name="first", emits={"word": str})
    first.subscribe(first.bolt(sink, name="second", emits={"word": str}))


def keys_that_never_meet(topology, words):
    numbers = topology.spout([1], name="numbers", emits={"word": int})
    topology.bolt(sink, words.fields("word"), numbers.fields("word"))


def expecting(**fields):
    return rs.bolt(expects=fields)(lambda row: None)


MISTAKES = {
    r"bolt 'sink'.*groups on 'wrod'.*Did you mean 'word'": lambda t, s: s.fields("wrod").bolt(sink),
    r"'words' has no stream 'od'.*Did you mean 'odd'": lambda t, s: s.stream("od"),
    r"bolt 'words'.*taken.*name=": lambda t, s: s.bolt(sink, name="words"),
    r"expects 'word' to be int, but 'words' emits str": lambda t, s: s.bolt(expecting(word=int)),
    r"expects 'any' to be bytes, but 'words' emits object": lambda t, s: s.bolt(
        expecting(any=bytes)
    ),
    r"expects 'nope'": lambda t, s: s.bolt(expecting(nope=int)),
    r"str from 'words' but int from 'numbers'": keys_that_never_meet,
    r"cycle \((first|second) -> ": cycle,
    r"'locked' cannot be sent.*`prepare`": lambda t, s: s.bolt(Locked()),
    r"groups on 'any'.*no stable hash": lambda t, s: s.partial_key("any").bolt(sink),
    r"'sink' declares no output": lambda t, s: s.bolt(sink).bolt(sink, name="next"),
    r"'sink' has no input": lambda t, s: t.bolt(sink),
    r"subscribes to 'words' twice": lambda t, s: t.bolt(sink, s, s.all()),
    r"only one of them directly": lambda t, s: (s.direct().bolt(sink), s.bolt(Idle())),
    r"field 'x'.*not a field type": lambda t, s: s.bolt(sink, emits={"x": set}),
    r"Did you mean 'parallelism'": lambda t, s: s.bolt(sink, paralelism=2),
    r"parallelism must be a whole number above zero": lambda t, s: s.bolt(sink, parallelism=0),
    r"pass an instance, Idle\(\)": lambda t, s: s.bolt(Idle),
    r"must define execute": lambda t, s: s.bolt(rs.Bolt()),
    r"must define next_tuple": lambda t, s: t.spout(rs.Spout()),
    r"defines tick, but has no tick_s": lambda t, s: s.bolt(Ticking()),
    r"has tick_s, but no tick": lambda t, s: s.bolt(sink, tick_s=1),
    r"make it `async def`": lambda t, s: s.bolt(sink, rate_per_s=1),
    r"its prepare is async": lambda t, s: s.bolt(AsyncPrepare()),
    r"a spout cannot be async": lambda t, s: t.spout(AsyncSpout()),
    r"without calling it": lambda t, s: t.spout(n for n in [1]),
    r"declares no fields": lambda t, s: t.spout(lambda: [1]),
    r"field 'n' is declared int but got float": lambda t, s: t.spout([1.5], emits={"n": int}),
    r"cannot name a component": lambda t, s: s.bolt(sink, name="a.b"),
}


@pytest.mark.parametrize("start", [rs.run, Simulation])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_before_ray_is_needed(message, start, monkeypatch):
    monkeypatch.setattr(embedded, "ensure_ray", lambda *_: pytest.fail("Ray was started"))

    @rs.spout(emits={"word": str, "any": object}, streams={"odd": {"n": int}})
    def words():
        yield "a", 1

    topology = rs.Topology("wrong")
    with pytest.raises(rs.DefinitionError, match=message):  # noqa: PT012 - either step may refuse
        MISTAKES[message](topology, topology.spout(words))
        start(topology)


def test_a_topology_needs_a_spout():
    with pytest.raises(rs.DefinitionError, match="has no spout"):
        Simulation(rs.Topology("empty"))


def test_a_class_is_named_in_snake_case():
    class HTTPFetch2Times(Idle):
        pass

    stream = rs.Topology("t").spout([{"n": 1}]).bolt(HTTPFetch2Times())
    assert stream.component == "http_fetch2_times"


def test_a_generator_that_cannot_share_out_its_rows_has_one_task():
    def graph(generator, tasks):
        topology = rs.Topology("t")
        topology.spout(generator, name="in", emits={"n": int}, parallelism=tasks)
        return topology.build()

    with pytest.raises(rs.DefinitionError, match="would emit all of its rows"):
        graph(lambda: [1], 2)
    with pytest.raises(rs.DefinitionError, match="would emit all of its rows"):
        graph(lambda: [1], 1).rebalanced({"in": 2})
    assert len(graph(lambda context: [context.task_index], 2).tasks) == 2
