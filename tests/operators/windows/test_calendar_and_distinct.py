"""Calendar windows against `zoneinfo`, and `distinct` against a loop."""

import datetime as dt
import random
from collections import Counter
from zoneinfo import ZoneInfo

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

ROW = {"key": str, "time": int}
FIRST_DAY = {
    "day": lambda day: day,
    "week": lambda day: day - dt.timedelta(day.weekday()),
    "month": lambda day: day.replace(day=1),
}


@pytest.mark.parametrize(
    ("unit", "zone"),
    [
        ("day", "America/Havana"),  # skips one midnight, and repeats another
        ("day", "Pacific/Apia"),  # had no 30 December
        ("week", "Australia/Lord_Howe"),
        ("month", "Europe/Berlin"),
    ],
)
def test_a_calendar_window_has_the_rows_of_its_local_dates(unit, zone):
    times = range(1_293_840_000, 1_326_000_000, 1800)
    app = trident.Topology("t")
    rows = app.stream(times, emits={"time": int}).event_time("time", lag_s=0)
    counts = rows.window(trident.Calendar(unit, zone)).aggregate(n=trident.Count())
    with Simulation(app, collect=[counts]) as simulation:
        simulation.drain()
        got = [(row.start.date(), row.n) for row in simulation.output(counts)]
    days = (dt.datetime.fromtimestamp(time, ZoneInfo(zone)).date() for time in times)
    assert sorted(got) == sorted(Counter(map(FIRST_DAY[unit], days)).items())


def test_a_day_closes_at_local_midnight_and_can_be_read_before():
    midnight = int(dt.datetime(2023, 3, 27, tzinfo=ZoneInfo("Europe/Berlin")).timestamp())
    app = trident.Topology("t")
    rows = app.stream([], name="in", emits=ROW).event_time("time", lag_s=0)
    window = trident.Calendar("day", "Europe/Berlin")
    days = rows.group_by("key").window(window).aggregate(n=trident.Count())
    app.drpc("today", key=str).state_query(days, "key")
    with Simulation(app, feed="in", collect=[days]) as simulation:
        simulation.feed("in", [("a", midnight - 2), ("a", midnight - 1)])
        simulation.advance(1)
        assert (simulation.output(days), simulation.call("today", "a")) == ([], [("a", 2)])
        simulation.feed("in", [("a", midnight)])
        simulation.advance(1)
        [day] = simulation.output(days)
    assert (day.start.timestamp(), day.end.timestamp()) == (midnight - 23 * 3600, midnight)


def test_a_date_is_not_moved_into_another_zone():
    rows = trident.Topology("t").stream([], emits={"on": dt.date}).event_time("on", lag_s=0)
    with pytest.raises(rs.DefinitionError, match="has no time zone"):
        rows.window(trident.Calendar("day", "America/Lima")).aggregate(n=trident.Count())


@pytest.mark.parametrize("within_s", [None, 7])
def test_distinct_emits_at_once_through_a_crash_and_keeps_event_time(within_s):
    choose = random.Random(0).choice
    given = [(choose("abc"), at // 2 + choose(range(10))) for at in range(150)]
    app = trident.Topology("t", parallelism=2)
    rows = app.stream([], name="in", emits=ROW).event_time("time", lag_s=10)
    firsts = rows.distinct("key", within_s=within_s)
    counts = firsts.window(trident.Tumbling(20)).aggregate(n=trident.Count())
    wanted = []
    with Simulation(app, feed="in", collect=[firsts, counts]) as simulation:
        for start in range(0, len(given), 30):
            simulation.feed("in", part := given[start : start + 30])
            if start == 60:
                simulation.kill_coordinator()
            simulation.advance(5)
            for key, time in part:
                if not any(k == key and abs(t - time) < (within_s or 999) for k, t in wanted):
                    wanted.append((key, time))
            assert sorted(simulation.output(firsts)) == sorted(wanted)
        simulation.drain()
        got = {row.start: row.n for row in simulation.output(counts)}
    assert got == Counter(time // 20 * 20 for _, time in wanted)


def test_distinct_goes_by_the_clock_and_outlasts_a_run(tmp_path):
    def run(rows, at):
        app = trident.Topology("t")
        firsts = app.stream(rows, emits={"n": int | None}).distinct(within_s=60)
        app.drpc("once", n=list[int]).explode("n").distinct()
        with Simulation(app, collect=[firsts], space=tmp_path, start_time=at) as simulation:
            simulation.drain()
            assert sorted(simulation.call("once", [2, 1, 2])) == [(1,), (2,)]
            return [row.n for row in simulation.output(firsts)]

    assert run([1, None, 1, None], 1000) == [1, None]
    assert run([1, None, 1, None, 1, 2], 1030) == [2]
    assert run([1, None, 1, None, 1, 2, 1, 2], 1070) == [1]
