"""Persistent state: its kinds, its promises, and what a rerun finds."""

import copy
from collections import Counter

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.data.keys import HashRange
from raystorm.space import dead_letters
from raystorm.space.errors import SpaceError
from raystorm.space.records import GuardError
from raystorm.space.transaction_log import LogWriter, TopologyRecords
from raystorm.state.aggregates import Aggregates
from raystorm.state.maps import MapState
from raystorm.state.store import TransactionalStore
from raystorm.testing import Simulation
from raystorm.trident import Count, DistinctCount, Max, Mean, Sum

SENTENCES = [
    "the cow jumped over the moon",
    "the man went to the store and bought some candy",
    "four score and seven years ago",
    "how many apples can you eat",
    "to be or not to be the person",
]


@rs.bolt(emits={"word": str})
def split(row):
    yield from row.sentence.split()


class DictMap(trident.BackingMap):
    def __init__(self, stored=()):
        self.stored = dict(stored)

    def __deepcopy__(self, memo):
        return self

    def get_many(self, keys):
        return copy.deepcopy([self.stored.get(key) for key in keys])

    def put_many(self, keys, values):
        self.stored.update(zip(keys, copy.deepcopy(values), strict=True))


@pytest.mark.parametrize("kind", [None, "plain", "transactional", "opaque"])
def test_five_sentences(kind):
    app = trident.Topology("five")
    words = app.stream(SENTENCES, emits={"sentence": str}, transaction_rows=3).flat_map(split)
    counts = words.group_by("word").persistent_aggregate(
        "counts", count=Count(), kind=kind, exactly_once=kind != "plain", parallelism=2
    )
    found = app.drpc("words", sentence=str).flat_map(split).state_query(counts, "word")
    found.filter(lambda row: row.count is not None).aggregate(total=Sum("count"))
    with Simulation(app, collect=[counts.new_values]) as sim:
        sim.drain()
        assert sim.call("words", "cat the dog jumped") == [(6,)]
        assert [row.count for row in sim.output("counts") if row.word == "the"] == [4, 5]
        assert sim.counters()["__coordinator"]["txid"] == 2
        if kind is None:
            assert sim.state(counts).to_dict() == Counter(" ".join(SENTENCES).split())


def test_transactional_update():
    backing = DictMap({"man": [1, 3], "dog": [3, 4], "apple": [2, 10]})
    add = lambda old: [value + more for value, more in zip(old, [2, 1], strict=True)]  # noqa: E731
    assert MapState(backing, "transactional").update(3, ["man", "dog"], add) == [5, 4]
    assert backing.stored == {"man": [3, 5], "dog": [3, 4], "apple": [2, 10]}


@pytest.mark.parametrize(("txid", "after"), [(3, [3, 6, 4]), (2, [2, 3, 1])])
def test_opaque_update(txid, after):
    backing = DictMap({"k": [2, 4, 1]})
    state = MapState(backing, "opaque")
    assert state.get(["k", "other"]) == [4, None]
    state.update(txid, ["k"], lambda old: [old[0] + 2])
    assert backing.stored == {"k": after}
    with pytest.raises(rs.RaystormError, match="only 1"):
        state.update(1, ["k"], lambda old: old)


def test_the_cache_of_a_map_is_bounded():
    state = MapState(DictMap(), cache_keys=10)
    state.update(1, list(range(100)), lambda old: [1] * len(old))
    assert len(state._cache) == 10
    assert state.get(list(range(100))) == [1] * 100


class Nothing(trident.BatchSpout):
    emits = {"k": int}

    def __init__(self, replay):
        self.replay = replay

    def emit(self, txid, partition):
        return trident.END


@pytest.mark.parametrize("replay", ["none", "transactional", "opaque"])
@pytest.mark.parametrize("kind", [None, "plain", "transactional", "opaque"])
def test_a_pairing_that_is_not_exactly_once_must_be_asked_for(replay, kind):
    stream = trident.Topology("t").stream(Nothing(replay))
    stream.persistent_aggregate("less", n=Count(), kind=kind, exactly_once=False)
    if replay != "none" and (kind in (None, "opaque") or kind == replay):
        assert stream.persistent_aggregate("exact", n=Count(), kind=kind).name == "exact"
    else:
        with pytest.raises(rs.DefinitionError, match="exactly_once=False"):
            stream.persistent_aggregate("exact", n=Count(), kind=kind)


class Longest(trident.Combiner):
    def init(self, row):
        return {"digits": len(str(row.v))}

    def combine(self, left, right):
        return max(left, right, key=lambda value: value["digits"])


class History(trident.Reducer):
    returns = list[int]

    def init(self):
        return []

    def reduce(self, value, row):
        value.append(row.v)
        return value


def numbers(name="numbers", tasks=1, **aggregators):
    app = trident.Topology("t", parallelism=tasks)
    stream = app.stream([], name=name, emits={"k": int, "v": int})
    return app, stream.group_by("k").persistent_aggregate("state", **aggregators)


@pytest.mark.parametrize("kind", [None, "opaque"])
@pytest.mark.parametrize("history", [{}, {"history": History()}])
def test_every_kind_of_aggregator_persists_through_compactions(kind, history):
    built_in = {"mean": Mean("v"), "top": Max("v"), "kinds": DistinctCount("v")}
    app, state = numbers(
        tasks=2, kind=kind, cache_bytes=500, longest=Longest(), **built_in, **history
    )
    app.drpc("get", k=int).state_query(state, "k")
    seen = {0: [], 1: [], 2: []}
    with Simulation(app, feed="numbers") as sim:
        for step in range(40):
            key, value = step % 3 and 1 + step % 2, step * 7 % 23
            sim.feed("numbers", [(key, value)])
            values = seen[key]
            values.append(value)
            digits = {"digits": len(str(max(values)))}
            expected = key, digits, sum(values) / len(values), max(values), len(set(values))
            assert sim.call("get", key) == [(*expected, *[values] * len(history))]
        if kind is None:
            bucket = TopologyRecords(sim.space.records, "t").blocks_bucket("state")
            assert 0 < len(sim.space.records.sizes(bucket)) < 100


def test_a_global_aggregate_is_read_by_another_process(tmp_path):
    app = trident.Topology("t", parallelism=3)
    total = app.stream(list(range(100)), emits={"v": int}).persistent_aggregate(
        "total", total=Sum("v")
    )
    app.drpc("total").state_query(total)
    with Simulation(app, space=tmp_path) as sim:
        sim.drain()
        assert sim.call("total", "") == [("", 4950)]
    assert rs.Space(tmp_path).state("t", "total").get() == (4950,)


def run(app, space, rows):
    with Simulation(app, space=space, replace={"numbers": rows}) as sim:
        sim.drain()
        return sim.state("state").to_dict()


def test_a_rerun_adds_only_new_input_at_any_parallelism(tmp_path):
    rows = [(k % 50, 1) for k in range(500)]
    for tasks in (2, 3, 1):
        assert run(numbers(tasks=tasks, n=Count())[0], tmp_path, rows) == dict.fromkeys(
            range(50), 10
        )
    assert run(numbers(n=Count())[0], tmp_path, [*rows, (0, 1)])[0] == 11


def test_state_can_gain_a_field(tmp_path):
    run(numbers(n=Count())[0], tmp_path, [(1, 5), (2, 5)])
    grown = run(numbers(total=Sum("v"), n=Count())[0], tmp_path, [(1, 5), (2, 5), (1, 7)])
    assert grown == {1: (2, 7), 2: (1, 0)}


@pytest.mark.parametrize(
    ("changed", "reason", "reset"),
    [
        (lambda: numbers(n=Sum("v")), "another aggregator", (["state"], [])),
        (lambda: numbers(n=Count("v")), "input field", (["state"], [])),
        (lambda: numbers(total=Count()), "would be dropped", (["state"], [])),
        (lambda: numbers(n=Count(), kind="opaque"), "kept in the space", (["state"], [])),
        (lambda: numbers("renamed", n=Count()), "--source numbers", ([], ["numbers"])),
    ],
)
def test_code_that_would_misread_or_orphan_state_is_refused(tmp_path, changed, reason, reset):
    run(numbers(n=Count())[0], tmp_path, [(1, 5)])
    with pytest.raises(SpaceError, match=reason):
        Simulation(changed()[0], space=tmp_path)
    TopologyRecords(rs.Space(tmp_path).records, "t").reset(*reset)
    Simulation(changed()[0], space=tmp_path).stop()


def test_an_unfinished_commit_is_unseen_undone_and_fenced(tmp_path):
    app, _ = numbers(n=Count())
    assert run(app, tmp_path, [(1, 0)]) == {1: 1}
    space = rs.Space(tmp_path)
    log, state = LogWriter(space, "t", "an earlier run"), space.state("t", "state")
    log.begin_attempt(log.states(), {"numbers": None})
    zombie = TransactionalStore(space.records, "t", "state", HashRange(), log.fence, 1000)
    zombie.begin(2)
    fold = log.states()["state"].fold
    unseen = Aggregates(zombie.writer, fold, zombie.load(zombie.manifest()))
    committed = space.records.sizes(zombie.writer.bucket)
    unseen.add(partial := fold.partial.rows_to_batch([(1, 100), (99, 100)]))
    zombie.save(unseen.parts)
    assert state.get_many([1, 99]) == [(1, 1), None]
    assert space.records.sizes(zombie.writer.bucket) != committed
    log.begin_attempt(log.states(), {"numbers": None})
    assert space.records.sizes(zombie.writer.bucket) == committed
    assert run(app, tmp_path, [(1, 0), (1, 1)]) == state.to_dict() == {1: 2}
    unseen.add(partial)
    with pytest.raises(GuardError):
        zombie.save(unseen.parts)
    with pytest.raises(GuardError):
        log.commit(3, {}, [])
    with pytest.raises(GuardError, match="taken over"):
        log.begin_attempt(log.states(), {"numbers": None})


def inverse(row):
    return 100 // row.v


def test_a_poison_row_stops_the_topology_before_itself(tmp_path):
    app = trident.Topology("t")
    stream = app.stream([5, 4, 0, 2], name="numbers", emits={"v": int}, transaction_rows=2)
    stream.map(inverse).persistent_aggregate("state", total=Sum("v"))
    with pytest.raises(rs.TopologyError) as failure:
        Simulation(app, space=tmp_path, raise_errors=False).drain()
    assert (failure.value.component, failure.value.row) == ("inverse", "Row(v=0)")
    assert "100 // row.v" in failure.value.traceback
    with Simulation(
        app, space=tmp_path, replace={"inverse": lambda row: row.v and 100 // row.v}
    ) as sim:
        sim.drain()
        assert sim.state("state").to_dict() == {(): 95}


@pytest.mark.parametrize("batches", [False, True])
def test_dead_letters_commit_with_their_transaction_and_re_enter(batches):
    offset = [0]

    def divide(row):
        return 100 // (row.v + offset[0])

    @rs.batch_bolt()
    def divide_all(batch):
        return {"v": [100 // (v + offset[0]) for v in batch["v"].to_pylist()]}

    app = trident.Topology("t", parallelism=2)
    stream = app.stream([], name="numbers", emits={"v": int})
    divided = stream.map(divide_all if batches else divide, name="divide", on_error="dead_letter")
    total = divided.persistent_aggregate("state", total=Sum("v"))
    with Simulation(app, feed="numbers") as sim:
        sim.feed("numbers", [5, 0, 4, 0, 2])
        assert sim.state(total).to_dict() == {(): 95}
        letters = sim.space.stream("t.divide.dead")
        assert [(row.v, row["error.message"][:17]) for row in letters.rows()] == [
            (0, "ZeroDivisionError")
        ] * 2
        offset[0] = 1
        assert dead_letters.release(sim.space, "t.divide.dead") == 2
        sim.drain()
        sim.advance(1)
        assert sim.state(total).to_dict() == {(): 295}
        assert letters.count() == 0


def test_dead_letters_in_a_plain_topology():
    offset, inputs = [0], []

    def divide(row):
        inputs.append(rs.origin(row).component)
        return 100 // (row.v + offset[0])

    topology = rs.Topology("t")
    numbers = topology.spout([5, 0, 4], name="numbers", emits={"v": int})
    numbers.bolt(divide, emits={"v": int}, on_error="dead_letter")
    with Simulation(topology) as sim:
        sim.drain()
        assert sim.output("divide") == [(20,), (25,)]
        (stream,) = dead_letters.streams_of(sim.space, "t", "divide")
        offset[0] = 1
        assert dead_letters.release(sim.space, stream) == 1
        sim.advance(1)
        assert sim.output("divide")[2:] == [(100,)]
        assert set(inputs) == {"numbers"}


class Ledger(trident.State):
    kind = "transactional"
    calls: list

    def __deepcopy__(self, memo):
        return copy.copy(self)

    def open(self, context, shard):
        self.shard, self.totals = shard, Counter()

    def begin_commit(self, txid):
        self.calls.append((self.shard, "begin", txid))

    def commit(self, txid):
        self.calls.append((self.shard, "commit", txid))


@pytest.mark.parametrize("fixed", [None, 2])
def test_a_state_of_ones_own(fixed):
    def add(state, rows):
        for row in rows:
            state.totals[row.k] += row.v
            yield row.k, state.totals[row.k]

    ledger = Ledger()
    ledger.calls, ledger.parallelism = [], fixed
    app = trident.Topology("t", parallelism=3)
    stream = app.stream([], name="numbers", emits={"k": int, "v": int}).partition_by("k")
    state = stream.partition_persist("ledger", ledger, add, emits={"k": int, "total": int})
    app.drpc("get", k=int).state_query(
        state, "k", function=lambda s, row: s.totals[row.k], emits={"v": int}
    )
    sizes = app.drpc("size").state_query(
        state, function=lambda s, _: len(s.totals), emits={"n": int}
    )
    sizes.aggregate(n=Sum("n"))
    with Simulation(app, feed="numbers", collect=["ledger"]) as sim:
        sim.feed("numbers", [(k, 1) for k in range(7)])
        sim.feed("numbers", [(3, 5)])
        assert sim.call_together("get", [3, 4, 99]) == [[(3, 6)], [(4, 1)], [(99, 0)]]
        assert sim.call("size", "") == [(7,)]
        assert sim.output("ledger")[-1] == (3, 6)
    shard = ledger.calls[-1][0]
    assert [call[1:] for call in ledger.calls if call[0] == shard] == [
        ("begin", 1), ("commit", 1), ("begin", 2), ("commit", 2),
    ]  # fmt: skip
    assert len({call[0] for call in ledger.calls}) in ([2] if fixed else range(3, 8))
