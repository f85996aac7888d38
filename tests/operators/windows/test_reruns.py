"""What the end of one run leaves for the next."""

import datetime as dt

import pytest
from timed_rows import NOW, Simulation, Topic, at, counted, drained

import raystorm as rs
from raystorm import testing, trident
from raystorm.space.transaction_log import TopologyRecords
from raystorm.trident import Count, Counted, Interval, Session, Sliding, Tumbling

HOUR, DAY = 3600, 86_400
TODAY = NOW // DAY * DAY
CLOSED = "an earlier run closed"


@pytest.fixture
def rerun(tmp_path):
    """Runs a topology to its end on one space, with the rows of these times added to its input."""
    topic = Topic("p")
    topic.bounded = True

    def run(build, *times, now=NOW):
        topic.rows["p"] += at(*times)
        app, *streams = build(topic)
        with Simulation(app, collect=streams, space=tmp_path, start_time=now) as sim:
            sim.drain()
        run.notices = sim.notices
        return [sorted(sim.output(stream)) for stream in streams]

    return run


def counting(window, **options):
    return lambda source: counted(window, source, **options)


def test_a_daily_total_that_is_run_hourly_has_every_row(rerun):
    days = counting(Tumbling(DAY), lag_s=5)
    for start in range(TODAY, TODAY + 3 * HOUR, HOUR):
        assert rerun(days, *range(start, start + HOUR), now=start + HOUR) == [[], []]
        [notice] = rerun.notices
        assert "stay open, the first until 2023-11-15 00:00:00 UTC" in notice
    assert rerun(days, now=TODAY + DAY + 4) == [[], []]
    assert rerun(days, now=TODAY + DAY + 5) == [[("a", TODAY, TODAY + DAY, 10_800)], []]
    assert rerun.notices == []
    assert rerun(days, now=TODAY + 2 * DAY) == [[], []]


def test_with_no_space_named_the_end_closes_todays_window_too():
    days = counted(Tumbling(DAY), at(NOW - 1))
    assert drained(*days) == [[("a", TODAY, TODAY + DAY, 1)], []]


def test_a_backfill_keeps_its_windows_open_until_its_last_run(rerun):
    for time in 1, 2:
        assert rerun(counting(Tumbling(10), at_end="keep_open"), time) == [[], []]
    last = rerun(counting(Tumbling(10), at_end="close_all"), 3, NOW + 1)
    assert last == [[("a", 0, 10, 3), ("a", NOW, NOW + 10, 1)], []]


@pytest.mark.parametrize("at_end", [None, "close_all"])
@pytest.mark.parametrize(
    ("window", "first_open"), [(Tumbling(10), 20), (Sliding(10, 5), 20), (Session(10), 22)], ids=str
)
def test_a_row_of_a_window_that_an_end_closed_stops_the_next_run(
    window, first_open, at_end, rerun, tmp_path
):
    build = counting(window, lag_s=60, at_end=at_end)
    reported, _ = rerun(build, 1, 12)
    log = TopologyRecords(rs.Space(tmp_path).records, "t")
    before = log.progress().positions
    with pytest.raises(rs.TopologyError, match=f"(?s){CLOSED}.*on_error=.*keep_open"):
        rerun(build, first_open - 1, first_open)
    assert log.progress().positions == before
    more, late = rerun(counting(window, lag_s=60, at_end=at_end, on_error="dead_letter"))
    assert late == at(first_open - 1)
    assert min(row.end for row in more) > max(row.end for row in reported)
    log.reset(["window"], ["in"])
    assert rerun(build)[1] == []


@pytest.mark.parametrize("inner", [Tumbling(10), Sliding(10, 5), Session(5)], ids=str)
def test_a_window_of_windows_has_one_result_whatever_later_runs_find(inner, rerun):
    def build(source):
        app, counts, _ = counted(inner, source)
        hundreds = counts.project("n", last="end").window(Tumbling(100), name="hundreds")
        return app, hundreds.aggregate(n=trident.Sum("n"))

    copies = 2 if inner == Sliding(10, 5) else 1
    assert rerun(build, 1, 12, now=40) == [[]]
    assert rerun(build, 41, 55, now=200) == [[(0, 100, 4 * copies)]]
    assert rerun(build, 101, now=300) == [[(100, 200, copies)]]
    with pytest.raises(rs.TopologyError, match=CLOSED):
        rerun(build, 150, now=400)


def test_a_pair_whose_rows_come_in_two_runs_is_joined(rerun):
    def build(source):
        app = trident.Topology("t")
        rows = app.stream(source, name="in").event_time("time", lag_s=0)
        orders = rows.filter(lambda row: row.time % 2 == 0)
        payments = rows.filter(lambda row: row.time % 2 == 1).project("key", paid="time")
        return app, orders.join(payments, "key", how="left", within=Interval(after_s=60))

    assert rerun(build, 10, now=20) == [[]]
    assert rerun(build, 21, 100, now=200) == [[("a", 10, 21), ("a", 100, None)]]


def test_a_count_window_goes_on_in_the_next_run(rerun):
    assert rerun(counting(Counted(3)), 1, 2, 3, 4) == [[("a", 0, 3, 3)], []]
    assert rerun(counting(Counted(3)), 4, 6) == [[("a", 3, 6, 3)], []]


def test_a_window_in_processing_time_goes_on_in_the_next_run(rerun):
    def build(source):
        app = trident.Topology("t")
        days = app.stream(source, name="in").window(Tumbling(DAY), clock="processing")
        return app, days.aggregate(n=Count()).project("n")

    assert rerun(build, 0, now=TODAY + HOUR) == rerun(build, 0, now=TODAY + 2 * HOUR) == [[]]
    assert rerun(build, 0, now=TODAY + DAY + HOUR) == [[(2,)]]


def test_windows_stay_closed_though_an_endless_source_holds_their_watermark(tmp_path):
    def run(*times):
        app, counts, late = counted(Tumbling(10), topic, lag_s=60, on_error="dead_letter")
        endless = app.stream(Topic("p"), name="endless").event_time("time", lag_s=0)
        others = endless.project("key", other="time")
        counts.project("key", last="end").join(others, "key", within=Interval())
        topic.rows["p"] += at(*times)
        with Simulation(app, collect=[counts, late], space=tmp_path) as sim:
            sim.advance(1)
        return sim.output(counts), sim.output(late)

    topic = Topic("p")
    topic.bounded = True
    assert run(1, 2) == ([("a", 0, 10, 2)], [])
    assert run(9, 10) == ([("a", 10, 20, 1)], at(9))


def test_the_end_closes_for_good_what_a_stopped_run_left_open(rerun, tmp_path):
    topic = Topic("gone")
    topic.rows["gone"] += at(51, 52)
    with Simulation(counted(Tumbling(10), topic, lag_s=60)[0], space=tmp_path) as sim:
        sim.advance(1)
    build = counting(Tumbling(10), lag_s=60)
    assert rerun(build, 1, 2)[0] == [("a", 0, 10, 2), ("a", 50, 60, 2)]
    with pytest.raises(rs.TopologyError, match=CLOSED):
        rerun(build, 53)


def test_a_simulation_starts_at_the_present():
    app = trident.Topology("t")
    rows = app.stream([(dt.datetime.now(dt.UTC),)], emits={"time": dt.datetime})
    minutes = rows.event_time("time", lag_s=0).window(Tumbling(60)).aggregate(n=Count())
    with testing.Simulation(app, collect=[minutes]) as sim:
        sim.drain()
    assert [row.n for row in sim.output(minutes)] == [1]
