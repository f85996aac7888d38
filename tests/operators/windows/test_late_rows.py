"""A late row is kept, and never gives a closed window a second result."""

import pytest
from timed_rows import NOW, ROW, Simulation, at, counted, drained

import raystorm as rs
from raystorm import trident
from raystorm.space import dead_letters
from raystorm.trident import Count, Tumbling

LATE = "t.in late.dead"


def waiting(space, stream):
    return dead_letters.waiting(space, stream) if stream in space.streams() else 0


def test_late_rows_that_nothing_reads_are_dead_letters():
    app, counts, _ = counted(Tumbling(10))
    with Simulation(app, feed=["in"], collect=[counts]) as sim:
        sim.feed("in", at(1, 15, 2, 14, NOW * 1000))
        assert sorted(row[:2] for row in sim.space.stream(LATE).rows()) == at(2, 14, NOW * 1000)
        dead_letters.release(sim.space, LATE)
        sim.advance(2)
        sim.drain()
        assert waiting(sim.space, LATE) == 2
    assert sim.output(counts) == [("a", 0, 10, 1), ("a", 10, 20, 2)]


def test_late_rows_that_are_read_are_not(tmp_path):
    assert drained(*counted(Tumbling(10), at(15, 2)), space=tmp_path)[1] == at(2)
    assert waiting(rs.Space(tmp_path), LATE) == 0


def test_a_released_dead_letter_stays_one_if_its_window_has_closed():
    refused = {2, 12}

    def picky(row):
        if row.time in refused:
            raise ValueError("not yet")
        return row

    app = trident.Topology("t")
    rows = app.stream([], name="in", emits=ROW).event_time("time", lag_s=0)
    counts = rows.map(picky, on_error="dead_letter").window(Tumbling(10)).aggregate(n=Count())
    with Simulation(app, feed=["in"], collect=[counts], raise_errors=False) as sim:
        sim.feed("in", at(1, 2, 11, 12))
        sim.advance(2)
        refused.clear()
        assert dead_letters.release(sim.space, "t.picky.dead") == 2
        sim.advance(2)
        sim.drain()
        assert waiting(sim.space, "t.picky.dead") == 1
    assert sim.output(counts) == [(0, 10, 1), (10, 20, 2)]


def test_a_step_that_moves_a_row_into_a_closed_window_is_an_error():
    app = trident.Topology("t")
    rows = app.stream([], name="in", emits=ROW).event_time("time", lag_s=0)
    rows.map(lambda row: (row.key, row.time % 20)).window(Tumbling(10)).aggregate(n=Count())
    sim = Simulation(app, feed=["in"])
    sim.feed("in", at(1, 11))
    with pytest.raises(rs.TopologyError, match="moved the row's time back"):
        sim.feed("in", at(21))
