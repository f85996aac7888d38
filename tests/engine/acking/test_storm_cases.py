"""Cases that Apache Storm's own tests assert. Each runs in process, and again on Ray."""

from collections import Counter

import pytest

import raystorm as rs


class Scripted(rs.Spout):
    """Emits the lines of a file as they are added, and tells on a stream what became of each."""

    emits = {"id": str}
    streams = {"heard": {"news": str, "id": str}}

    def __init__(self, path):
        self.path = path
        self.read = 0
        path.touch()

    def add(self, *ids):
        with self.path.open("a") as file:
            file.write("".join(f"{id}\n" for id in ids))

    def next_tuple(self):
        self.context.count("calls", int(not self.read))
        for id in self.path.read_text().split("\n")[self.read : -1]:
            self.read += 1
            self.emit(id, id=id)

    def ack(self, id):
        self.emit("ack", id, stream="heard")

    def fail(self, id):
        self.emit("fail", id, stream="heard")


class RunningCount(rs.Bolt):
    emits = {"key": object, "count": int}

    def __init__(self, per_key=True):
        self.per_key = per_key
        self.counts = Counter()

    def execute(self, row):
        key = row[0] if self.per_key else None
        self.counts[key] += 1
        return key, self.counts[key]


@rs.bolt(emits={"task": int, "value": object})
def task_index(row, context):
    return context.task_index, row[0]


def test_word_count_global_total_and_all_grouping(runner):
    topology = rs.Topology("words")
    words = topology.spout(["nathan", "bob", "joey", "nathan"], emits={"word": str})
    counts = words.fields("word").bolt(RunningCount(), parallelism=4)
    total = words.global_().bolt(RunningCount(per_key=False), name="total", parallelism=2)
    copies = words.all().bolt(task_index, parallelism=3)
    runner.start(topology, counts, total, copies)
    runner.drain()
    assert sorted(runner.rows(counts)) == [("bob", 1), ("joey", 1), ("nathan", 1), ("nathan", 2)]
    assert [row.count for row in runner.rows(total)] == [1, 2, 3, 4]
    assert sorted(row.task for row in runner.rows(copies) if row.value == "bob") == [0, 1, 2]


def test_even_shuffle_and_bytes_grouped_by_content(runner):
    @rs.batch_bolt()
    def shuffled(batch):
        pass

    topology = rs.Topology("even")
    numbers = topology.spout(range(100_000), emits={"n": int})
    numbers.shuffle(load_aware=False).bolt(shuffled, parallelism=2)
    letters = topology.spout(lambda context: [b"a", b"b"] * 12, emits={"key": bytes}, parallelism=2)
    counts = letters.fields("key").bolt(RunningCount(), parallelism=3)
    handle = runner.start(topology, counts)
    runner.drain()
    assert 49_000 <= handle.counters().tasks["shuffled", 0]["executed"] <= 51_000
    assert handle.counters()["shuffled"]["executed"] == 100_000
    assert sorted(runner.rows(counts)) == [(key, n) for key in (b"a", b"b") for n in range(1, 25)]


def test_custom_and_partial_key_groupings(runner):
    topology = rs.Topology("chosen")
    letters = topology.spout(["a", "b"], emits={"key": str})
    custom = letters.custom(lambda row, tasks: [0, 2]).bolt(task_index, parallelism=3)
    keys = topology.spout([("key1", n) for n in range(3)], name="k", emits={"key": str, "n": int})
    partial = keys.partial_key("key").bolt(
        lambda row, context: (row.n, context.task_index),
        emits={"n": int, "task": int},
        parallelism=3,
    )
    runner.start(topology, custom, partial)
    runner.drain()
    assert sorted(runner.rows(custom)) == [(0, "a"), (0, "b"), (2, "a"), (2, "b")]
    first, second, third = (row.task for row in sorted(runner.rows(partial)))
    assert first == third != second


def test_trees_shared_between_spouts(runner, tmp_path):
    @rs.bolt(emits={"id": str})
    def branch(row):
        return [row.id] * {"a": 2, "b": 4, "c": 1}[row.id[0]]

    class Threes(rs.Bolt):
        emits = {"size": int}
        auto_ack = False
        held = ()

        def execute(self, row):
            self.held += (row,)
            if len(self.held) == 3:
                self.emit(3, anchors=self.held)
                for each in self.held:
                    self.ack(each)
                self.held = ()

    topology = rs.Topology("shared")
    spouts = {name: Scripted(tmp_path / name) for name in "abc"}
    streams = [topology.spout(spout, name=name) for name, spout in spouts.items()]
    topology.bolt(branch, *streams).bolt(Threes()).bolt(lambda row: None)
    heard = [stream.stream("heard") for stream in streams]
    handle = runner.start(topology, *heard)

    def acked():
        return [row.id for stream in heard for row in runner.rows(stream) if row.news == "ack"]

    executed = 0
    for id, rows, expected in [
        ("a1", 2, []),
        ("b1", 4, ["a1", "b1"]),
        ("a2", 2, ["a1", "b1"]),
        ("a3", 2, ["a1", "a2", "b1"]),
        ("c1", 1, ["a1", "a2", "b1"]),
        ("c2", 1, ["a1", "a2", "a3", "b1", "c1", "c2"]),
    ]:
        spouts[id[0]].add(id)
        executed += rows
        runner.until(lambda n=executed: handle.counters()["threes"]["executed"] == n)
        runner.until(lambda ids=expected: len(acked()) >= len(ids))
        runner.advance(2)
        assert sorted(acked()) == expected


class Choosy(rs.Bolt):
    """Ignores row 2, and holds on to row 'kept' until it sees 'release'."""

    auto_ack = False
    kept = None

    def execute(self, row):
        if row.id == "kept":
            self.kept = row
        elif row.id != "2":
            self.ack(row)
        if row.id == "release":
            self.ack(self.kept)

    def tick(self):
        if self.kept:
            self.reset_timeout(self.kept)


def test_timeout_and_its_reset(runner, tmp_path):
    topology = rs.Topology("timeouts", timeout_s=10 * runner.second)
    spout = Scripted(tmp_path / "ids")
    ids = topology.spout(spout)
    ids.bolt(Choosy(), tick_s=4 * runner.second)
    heard = ids.stream("heard")
    runner.start(topology, heard)
    spout.add("kept", "1", "2", "3")
    runner.until(lambda: len(runner.rows(heard)) >= 2)
    assert sorted(runner.rows(heard)[:2]) == [("ack", "1"), ("ack", "3")]
    runner.advance(2)
    # Only virtual time can show that it is not early.
    assert len(runner.rows(heard)) == 2 or runner.second < 1
    runner.advance(19)
    runner.until(lambda: len(runner.rows(heard)) > 2)
    assert runner.rows(heard)[2:] == [("fail", "2")]
    spout.add("release")
    runner.until(lambda: len(runner.rows(heard)) == 5)
    assert sorted(runner.rows(heard)[3:]) == [("ack", "kept"), ("ack", "release")]


def test_inactive_submit(runner, tmp_path):
    topology = rs.Topology("inactive")
    spout = Scripted(tmp_path / "ids")
    ids = topology.spout(spout)
    ids.bolt(lambda row: None, name="sink")
    handle = runner.start(topology, ids.stream("heard"), active=False)
    spout.add("1")
    runner.advance(9)
    assert handle.counters().total("calls") == handle.counters().total("executed") == 0
    handle.activate()
    runner.until(lambda: runner.rows(ids.stream("heard")) == [("ack", "1")])


@pytest.mark.parametrize(
    "subscribe",
    [
        lambda topology: topology["nowhere"],
        lambda topology: topology["rows"].stream("nowhere"),
        lambda topology: topology["rows"].fields("nowhere").bolt(print),
    ],
    ids=["component", "stream", "field"],
)
def test_a_subscription_to_nothing_is_refused(subscribe):
    topology = rs.Topology("invalid")
    topology.spout([{"word": "a"}])
    with pytest.raises(rs.DefinitionError, match="'nowhere'"):
        subscribe(topology)
