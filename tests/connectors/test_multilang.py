import datetime as dt
import json
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import psutil
import pytest
from servers import program

import raystorm as rs
from raystorm.testing import Simulation

EXAMPLES = Path(__file__).parents[2] / "examples"


def pystorm(name):
    return [sys.executable, Path(__file__).with_name("pystorm_components.py"), name]


def frail(rows, hang_s=30, **options):
    topology = rs.Topology("t", max_tries=3)
    bolt = rs.ShellBolt(
        pystorm("Frail"), emits={"done": str}, hang_s=hang_s, max_message_bytes=50_000
    )
    return topology, topology.spout(rows, emits={"do": str}).bolt(bolt, **options)


def test_a_pystorm_bolt_is_anchored_and_leaves_no_process():
    before = set(psutil.Process().children())
    failed = []

    @rs.bolt()
    def picky(row):
        if row.word == "é7" and not failed:
            failed.append(row)
            raise rs.Fail

    topology = rs.Topology("t")
    sentences = topology.spout([f"a é{n}" for n in range(300)], emits={"sentence": str})
    words = sentences.bolt(rs.ShellBolt(pystorm("Split"), emits={"word": str}, inputs=[sentences]))
    words.bolt(picky)
    with Simulation(topology) as simulation:
        simulation.drain()
    counts = Counter(row.word for row in simulation.output(words))
    assert (len(counts), counts["é7"]) == (301, 2)
    assert set(psutil.Process().children()) <= before


def test_values_streams_direct_emits_config_and_metrics():
    emits = {"at": dt.datetime, "price": Decimal, "raw": bytes, "xs": list[float], "no": int | None}
    row = dt.datetime(2024, 1, 2, tzinfo=dt.UTC), Decimal("0.1"), b"\xff", [1.5], None
    topology = rs.Topology("t", config={"greeting": "hi", "odd": object})
    shell = rs.ShellBolt(pystorm("Echo"), emits=emits, streams={"side": {"a": str, "b": str}})
    echoed = topology.spout([row], emits=emits, name="z").bolt(shell, name="a")
    got = []
    echoed.stream("side").direct().bolt(
        lambda row, context: got.append((*row, context.task_index)), name="b", parallelism=2
    )
    with Simulation(topology) as simulation:
        simulation.drain()
    assert (simulation.output(echoed), got) == ([row], [("hi", "z", 1)])
    assert simulation.counters()["a"]["echoes"] == 1


def test_a_batching_bolt_works_on_tick_tuples():
    topology = rs.Topology("t")
    shell = rs.ShellBolt(pystorm("Tally"), emits={"rows": int}, tick_tuple_s=2)
    tallies = topology.spout(range(7), emits={"n": int}).bolt(shell)
    with Simulation(topology) as simulation:
        simulation.drain()
    assert simulation.output(tallies) == [(7,)]


def test_an_anchor_that_was_already_acked_stops_the_topology():
    topology = rs.Topology("t")
    topology.spout([1], emits={"n": int}).bolt(rs.ShellBolt(pystorm("AcksFirst"), emits={"n": int}))
    with pytest.raises(rs.RaystormError, match="emit before the ack"):
        Simulation(topology).drain()


def test_a_child_that_goes_wrong_is_reported_and_replaced(tmp_path, caplog):
    troubles = {
        "raise": "ValueError: a bad row",
        "die": "exited with status 3",
        "hang": "said nothing for 3 s",
        "babble": "printed 'hello there",
        "flood": "more than 50,000 bytes",
        "mistype": "field 'done' is declared str",
    }
    topology, done = frail([], hang_s=3)
    with Simulation(topology, feed="rows", raise_errors=False) as simulation:
        for action in troubles:
            simulation.feed("rows", [f"{action} {tmp_path / action}", "rest"])
            simulation.advance(1)
        simulation.drain()
    assert {row.done for row in simulation.output(done)} == {*troubles, "rest"}
    reports = [text for text in caplog.messages if "Starting it again" in text]
    for (action, words), report in zip(troubles.items(), reports, strict=True):
        assert words in report
        assert f"about to {action}" in report
    assert not any("\x1b" in text for text in caplog.messages)


@pytest.mark.parametrize(
    ("action", "parallelism", "cause"),
    [
        ("raise", 1, "ValueError: a bad row"),
        ("raise_slowly", 1, "ValueError: a bad row"),
        ("die", 3, "exited with status 3"),
    ],
)
def test_a_row_that_always_kills_the_child_stops_the_topology(action, parallelism, cause):
    topology, _ = frail(["rest", action, "rest"], parallelism=parallelism)
    with pytest.raises(rs.TopologyError, match=cause) as stop:
        Simulation(topology, raise_errors=False).drain()
    assert stop.value.row == f"Row(do={action!r})"


@pytest.mark.parametrize(("action", "parallelism"), [("raise", 1), ("die", 3)])
def test_such_a_row_can_be_a_dead_letter(action, parallelism):
    topology, done = frail(["a", action, "b"], on_error="dead_letter", parallelism=parallelism)
    with Simulation(topology, raise_errors=False) as simulation:
        simulation.drain()
        [letters] = map(simulation.space.stream, simulation.space.streams())
        assert [letter.do for letter in letters.rows()] == [action]
    assert sorted(simulation.output(done)) == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("command", "message"),
    [("no-such-program", "cannot start"), ("sh -c 'echo oops >&2; exit 2'", "(?s)status 2.*oops")],
)
def test_a_command_that_cannot_start_is_an_error(command, message):
    topology = rs.Topology("t")
    topology.spout([1], emits={"n": int}).bolt(rs.ShellBolt(command))
    with pytest.raises(rs.RaystormError, match=message):
        Simulation(topology).drain()


def test_a_pystorm_spout_hears_acks_and_fails_and_is_restarted(tmp_path, caplog):
    seen = []

    @rs.bolt()
    def fail_one(row):
        seen.append(row.n)
        if row.n == 3 and seen.count(3) == 1:
            raise rs.Fail

    topology = rs.Topology("t", config={"marker": str(tmp_path / "died")})
    topology.spout(rs.ShellSpout(pystorm("Numbers"), emits={"n": int})).bolt(fail_one)
    with Simulation(topology) as simulation:
        simulation.advance(3)
    assert Counter(seen) == {0: 2, 1: 2, 2: 2, 3: 3, 4: 2}
    assert any("all were acked" in text and "again" in text for text in caplog.messages)


def test_the_example_counts_with_the_javascript_bolt(tmp_path):
    text = 'to be,\u00a0or "not"\n\nend\nto \U0001f600 be\n' * 500
    (path := tmp_path / "in.txt").write_text(text)
    node = program("node", "nodejs"), "split_sentence.js"
    command = [sys.executable, "multilang.py", path, "--", *node]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, check=False)
    assert json.loads(done.stdout or "{}") == Counter(text.split()), done.stderr
