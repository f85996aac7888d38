"""What silent partitions do to the watermark."""

import pytest
from timed_rows import NOW, Simulation, Topic, at, counted

import raystorm as rs
from raystorm import trident
from raystorm.trident import Count, Tumbling


@pytest.mark.parametrize("writers", ["p", "pq", "pqr"])
def test_writers_that_flush_in_turn_lose_no_row(writers):
    topic = Topic(*writers)
    app, counts, late = counted(Tumbling(2), topic, idle_s=0.5)
    with Simulation(app, collect=[counts, late]) as sim:
        written = dict.fromkeys(writers, 0)
        for turn, writer in enumerate(writers * 3, 1):
            sim.advance(2)
            topic.rows[writer] += at(*range(written[writer], 2 * turn), key=writer)
            written[writer] = 2 * turn
        sim.advance(5)
        [waiting] = sim.waiting
    assert sim.output(late) == []
    closed = range(0, min(written.values()) - 2, 2)
    expected = [(writer, start, start + 2, 2) for writer in writers for start in closed]
    assert sorted(sim.output(counts)) == expected
    assert f"the first until 1970-01-01 00:00:{closed.stop + 2:02} UTC" in waiting
    assert waiting.endswith("the input is silent")


def test_the_slowest_partition_holds_the_watermark_until_it_is_left_behind():
    topic = Topic("busy", "slow", "silent")
    app, counts, late = counted(Tumbling(10), topic, idle_s=3.5)
    with Simulation(app, collect=[counts, late]) as sim:
        for second in range(14):
            topic.rows["busy"] += at(100 + 10 * second)
            topic.rows["slow"] += at(105, key="b") * (second < 3)
            sim.advance(1)
            # It is idle after 4 s, and the other must then go on for 4 s more.
            assert second >= 2 + 4 + 4 or not sim.output(counts), second
        assert ("b", 100, 110, 3) in sim.output(counts)
        topic.rows["slow"] += at(106, 235, key="b")
        sim.advance(1)
    assert sim.output(late) == [("b", 106)]
    assert len(sim.output(counts)) == 14


def test_a_partition_whose_rows_are_all_filtered_out_is_silent():
    topic, app = Topic("kept", "dropped"), trident.Topology("t")
    kept = app.stream(topic, name="in").filter(lambda row: row.key == "a")
    counts = kept.event_time("time", lag_s=0, idle_s=1).window(Tumbling(1)).aggregate(n=Count())
    with Simulation(app, collect=[counts]) as sim:
        for time in range(8):
            topic.rows["kept"] += at(time)
            topic.rows["dropped"] += at(time, key="b")
            sim.advance(0.5)
    assert sim.output(counts) == [(start, start + 1, 1) for start in range(7)]


def test_if_asked_the_clock_closes_a_window_with_no_transactions_meanwhile():
    topic = Topic("p")
    app, counts, _ = counted(Tumbling(10), topic, idle_s=2, close_when_idle=True)
    with Simulation(app, collect=[counts]) as sim:
        topic.rows["p"] += at(103)
        sim.advance(8)
        assert sim.output(counts) == []
        sim.advance(12)
        assert sim.output(counts) == [("a", 100, 110, 1)]
        assert sim.counters().total("commits") == 2


def test_a_pause_and_a_stop_close_nothing(tmp_path):
    topic = Topic("p")
    app, counts, _ = counted(Tumbling(10), topic, idle_s=1, close_when_idle=True)
    with Simulation(app, collect=[counts], space=tmp_path) as sim:
        topic.rows["p"] += at(101)
        sim.advance(2)
        sim.deactivate()
        sim.advance(12)
        sim.activate()
        sim.advance(1)
    assert sim.output(counts) == []
    topic.rows["p"] += at(109, 110)
    with Simulation(app, collect=[counts], space=tmp_path, start_time=NOW + 9999) as sim:
        sim.advance(0.5)
    assert sim.output(counts) == [("a", 100, 110, 2)]


def test_a_writer_that_was_left_behind_stops_the_run_until_the_lag_covers_it():
    def counts(lag_s):
        topic, app = Topic("steady", "rare"), trident.Topology("t")
        rows = app.stream(topic, name="in").event_time("time", lag_s=lag_s, idle_s=0.5)
        windows = rows.window(Tumbling(1)).aggregate(n=Count())
        with Simulation(app, collect=[windows]) as sim:
            for time in range(12):
                topic.rows["steady"] += at(time)
                if time % 6 == 5:
                    topic.rows["rare"] += at(*range(time - 5, time + 1))
                sim.advance(0.5)
        return [row.n for row in sim.output(windows)]

    with pytest.raises(rs.TopologyError, match="while its partition was silent"):
        counts(lag_s=0)
    assert counts(lag_s=6) == [2] * 5
