"""What the space holds on files that are gone is bounded, and a file that may return is kept."""

import os
import shutil
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_rotation import Log, counts

import raystorm as rs
from raystorm import trident
from raystorm.connectors.files import file_source, progress, tracker
from raystorm.connectors.files.catalog import Catalog
from raystorm.connectors.files.segments import SegmentReader
from raystorm.testing import Simulation

DAY_S = 86_400
BUCKETS = ":trident/t/positions", ":trident/t/times"


@pytest.fixture(autouse=True)
def few_are_remembered(copies_settle_at_once):
    with patch.object(progress, "REMEMBERED_FILES", 1):
        yield


def counting(source, space, day=0):
    app = trident.Topology("t")
    lines = app.stream(source, name="lines")
    lines.group_by("line").persistent_aggregate("counts", count=trident.Count())
    return Simulation(app, space=space, start_time=1e9 + day * DAY_S)


@contextmanager
def days_later(days):
    clock = SimpleNamespace(**{**vars(time), "time": lambda: time.time() + days * DAY_S})
    with patch.object(tracker, "time", clock), patch.object(file_source, "time", clock):
        yield


def run_on(day, source, space):
    with days_later(day), counting(source, space, day) as simulation:
        simulation.drain()
    return counts(space)


def stored(space, source="lines"):
    (catalog := Catalog(space.records, ":trident/t/files", f"{source}/")).catch_up()
    return [len(catalog.by_name), *(len(space.records.sizes(bucket)) for bucket in BUCKETS)]


def test_dated_folders_that_come_and_go_leave_nothing(folder, space):
    sizes = []
    for month in range(8):
        shutil.rmtree(folder / str(month - 1), ignore_errors=True)
        (folder / str(month)).mkdir()
        (folder / f"{month}/_SUCCESS").touch()
        pq.write_table(pa.table({"line": [str(month)]}), folder / f"{month}/part")
        run_on(31 * month, rs.ParquetFiles(folder, emits={"line": str}), space)
        sizes.append(stored(space))
    assert counts(space) == dict.fromkeys("01234567", 1)
    assert sizes[-1] == sizes[-3]


def test_a_followed_folder_stays_flat(folder, space):
    sizes = []
    with (
        patch.object(progress, "REMEMBERED_S", 0),
        patch.object(file_source, "_TIDYING_S", 1),
        counting(rs.TextFiles(folder, follow=True), space) as simulation,
    ):
        for number in range(8):
            (folder / f"{number}.txt").write_text(f"{number}\n")
            simulation.advance(4.2)
            (folder / f"{number}.txt").unlink()
            sizes.append(stored(space))
    assert counts(space) == dict.fromkeys("01234567", 1)
    assert sizes[-1] == sizes[-3]


def test_a_file_is_not_polled_while_it_is_gone(folder, space):
    (log := Log(folder)).write()
    with counting(rs.TextFiles(folder, follow=True), space) as simulation:
        simulation.advance(1)
        away = log.path.rename(folder.with_name("away"))
        simulation.advance(3)
        with patch.object(SegmentReader, "read", side_effect=AssertionError):
            simulation.advance(3)
        away.rename(log.path)
        log.write()
        simulation.advance(3)
    assert counts(space) == dict.fromkeys(log.written, 1)


def test_logs_that_rotation_drops_leave_no_position(folder, space):
    log, sizes = Log(folder), []
    for _ in range(7):
        log.write()
        log.rename()
        (folder / "app.log.3").unlink(missing_ok=True)
        assert run_on(0, rs.TextFiles(folder), space) == dict.fromkeys(log.written, 1)
        sizes.append(stored(space))
    assert sizes[-1] == sizes[-3]


def test_event_times_go_too(folder, space):
    sizes, fields = [], {"at": float}
    for month in range(8):
        (path := folder / f"{month}.json").write_text(f'{{"at": {10 * month}}}\n' * 2)
        app = trident.Topology("t")
        rows = app.stream(rs.JsonLinesFiles(folder, emits=fields), name="rows").event_time(
            "at", lag_s=0
        )
        windows = rows.window(trident.Tumbling(10)).aggregate(count=trident.Count())
        start_time = 1e9 + 31 * month * DAY_S
        with (
            days_later(31 * month),
            Simulation(app, space=space, collect=[windows], start_time=start_time) as simulation,
        ):
            simulation.drain()
            assert [row.count for row in simulation.output(windows)] == [2]
        path.unlink()
        sizes.append(stored(space, "rows"))
    assert sizes[-1] == sizes[-3]
    assert all(sizes[-1])


@pytest.mark.parametrize(
    ("is_mount", "remembered", "days"),
    [(True, 0, [1, 100, 200]), (False, 0, [1, 2, 30]), (False, 3, [1, 100, 200])],
    ids=["unmounted", "under a month", "few"],
)
def test_files_that_return_are_not_read_again(folder, space, is_mount, remembered, days):
    (disk := folder / "disk").mkdir()
    away, source = folder.with_name("away"), rs.TextFiles(folder)
    for name in "abc":
        (disk / name).write_text(f"{name}\n")

    def ismount(path):
        return is_mount and path == str(disk) and not away.exists()

    with (
        patch.object(progress, "REMEMBERED_FILES", remembered),
        patch.object(os.path, "ismount", ismount),
    ):
        # Each absence is timed from its own start.
        for year in 0, 365:
            assert run_on(year, source, space) == dict.fromkeys("abc", 1)
            disk.rename(away)
            disk.mkdir()
            for day in days:
                run_on(year + day, source, space)
            away.replace(disk)
        assert run_on(730, source, space) == dict.fromkeys("abc", 1)
