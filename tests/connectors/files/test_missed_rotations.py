"""Rotations that no listing saw whole: of a blank log, twice over, or while the log was read."""

import gzip
import os
import shutil
import time
from collections import Counter

import pytest
from test_rotation import Log, counting, counts, run

import raystorm as rs
from raystorm.testing import Simulation

pytestmark = pytest.mark.usefixtures("copies_settle_at_once")


def source_of(path, heading="", **options):
    if heading:
        return rs.CsvFiles(path, emits={"line": str}, **options)
    return rs.TextFiles(path, **options)


def an_hour_passes(folder):
    for path in folder.glob("*"):
        then = path.stat().st_mtime - 3600
        os.utime(path, (then, then))


@pytest.mark.parametrize("heading", ["", "line\n"])
@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
@pytest.mark.parametrize("compresses", [False, True])
def test_a_log_that_is_blank_at_each_run_is_read_where_it_went(
    folder, space, heading, rotate, compresses
):
    log = Log(folder, heading)
    for _ in range(3):
        an_hour_passes(folder)
        assert run(source_of(log.path, heading), space) == Counter(log.written)
        log.write()
        rotate(log)
        if compresses:
            log.compress()


@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
def test_a_followed_log_is_filled_and_rotated_between_two_looks(folder, space, rotate):
    log, topology = Log(folder), rs.Topology("tail")
    lines = topology.spout(rs.TextFiles(log.path, follow=True), parallelism=2)
    with Simulation(topology, space=space) as simulation:
        for after in 0, 3, 0:
            simulation.advance(3)
            time.sleep(0.011)  # a file's time moves in ticks
            log.write()
            rotate(log)
            log.write(after)
        simulation.advance(3)
        assert Counter(row.line for row in simulation.output(lines)) == Counter(log.written)


@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
@pytest.mark.parametrize("compresses", [False, True])
def test_logs_that_came_and_went_between_runs_are_read_but_older_ones_are_not(
    folder, space, rotate, compresses
):
    def fill_and_rotate():
        log.write()
        rotate(log)
        if compresses:
            log.compress()

    log = Log(folder)
    fill_and_rotate()
    an_hour_passes(folder)
    for _ in range(3):
        log.write()
        an_hour_passes(folder)
        assert run(rs.TextFiles(folder / "*.log"), space) == Counter(log.written[3:])
        for _ in range(3):
            fill_and_rotate()


@pytest.mark.parametrize(
    "name", ["app.log-2024032{}", "app.log.2024-03-2{}", "app-2024-03-2{}.log"]
)
def test_dated_logs_in_between_are_read_but_other_neighbours_are_not(folder, space, name):
    (log := Log(folder)).write()
    an_hour_passes(folder)
    run(rs.TextFiles(log.path), space)
    for day in range(3):
        log.path.rename(folder / name.format(day))
        log.write()
    for other in "app-2.log", "app2.log.1", "app-errors.log", "app.log.lock", "app.logs.1":
        (folder / other).write_text(f"{other}\n")
    assert run(rs.TextFiles(log.path), space) == Counter(log.written)


def test_a_copy_beside_a_rotated_log_is_not_taken_for_one_in_between(folder, space):
    (log := Log(folder)).write()
    an_hour_passes(folder)
    run(rs.TextFiles(log.path), space)
    for _ in range(2):
        log.rename()
        log.write()
    for number in 1, 2:
        half_gzipped = gzip.compress((folder / f"app.log.{number}").read_bytes())[:-12]
        (folder / f"app.log.{number}.gz").write_bytes(half_gzipped)
    shutil.copyfile(log.path, folder / "app.log-20240325")
    assert run(rs.TextFiles(log.path), space) == Counter(log.written)


def test_a_log_that_is_copied_and_deleted_is_not_read_again_in_its_copy(folder, space):
    (log := Log(folder)).write()
    an_hour_passes(folder)
    with counting(rs.TextFiles(log.path, follow=True), space) as simulation:
        for step in log.write, log.copy, log.path.unlink, log.write:
            step()
            simulation.advance(3)
    assert counts(space) == Counter(log.written)


@pytest.mark.parametrize("pattern", ["", "app.log"])
@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(("more", "compresses"), [(3, False), (1000, True)])
def test_a_short_log_that_is_read_between_the_copy_and_the_truncation_counts_once(
    folder, space, pattern, follow, more, compresses
):
    log = Log(folder)
    log.write()
    shutil.copyfile(log.path, folder / ".copy")
    log.write(more)
    with counting(rs.TextFiles(folder / pattern, follow=follow), space) as simulation:
        simulation.advance(3)
        (folder / ".copy").rename(folder / "app.log.1")
        log.truncate()
        log.write()
        if compresses:
            log.compress()
        simulation.advance(3)
    with counting(rs.TextFiles(folder / pattern, follow=follow), space) as simulation:
        simulation.advance(3)
    assert counts(space) == Counter(log.written)


def test_an_old_start_of_a_file_does_not_make_an_edit_look_like_a_rotation(folder, space):
    (folder / "book-draft.txt").write_text("one\n")
    an_hour_passes(folder)
    (path := folder / "book.txt").write_text("one\ntwo\n")
    run(rs.TextFiles(path), space)
    path.write_text("ONE\ntwo\n")
    with pytest.raises(rs.InputError, match="truncated or changed"):
        run(rs.TextFiles(path), space)


@pytest.mark.parametrize(
    ("name", "row"), [("sales_sample.csv", "0,1,EUR,ann\n"), ("sales-returns.csv", "x,9,USD,bob\n")]
)
def test_a_small_table_beside_an_edited_one_is_not_taken_for_its_copy(folder, space, name, row):
    heading = "line,amount,currency,customer_name\n"
    text = heading + "".join(f"{number},1,EUR,ann\n" for number in range(30))
    (path := folder / "sales.csv").write_text(text)
    (folder / name).write_text(heading + row)
    run(source_of(path, heading), space)
    path.write_text(text.replace("20,1", "20,2"))
    with pytest.raises(rs.InputError, match="truncated or changed"):
        run(source_of(path, heading), space)


def test_a_log_from_before_the_first_run_is_left_though_it_was_written_last(folder, space):
    (log := Log(folder)).rename()
    an_hour_passes(folder)
    log.write(suffix=".1")  # the program has not yet reopened its log
    assert run(rs.TextFiles(log.path), space) == {}
    log.write()
    assert run(rs.TextFiles(log.path), space) == Counter(log.written[3:])


def test_a_numbered_neighbour_from_before_the_first_run_is_left(folder, space):
    (path := folder / "data.txt").write_text("a\nb\n")
    an_hour_passes(folder)
    (folder / "data-2.txt").write_text("never named\n")
    run(rs.TextFiles(path), space)
    path.rename(folder / "data-1.txt")
    path.write_text("c\n")
    assert run(rs.TextFiles(path), space) == Counter("abc")


@pytest.mark.parametrize("lines", [0, 3])
def test_a_topology_that_begins_later_never_reads_the_logs_in_between(folder, space, lines):
    (log := Log(folder)).write(lines)
    an_hour_passes(folder)
    run(rs.TextFiles(log.path), space)
    for _ in range(3):
        log.write()
        log.copytruncate()
    log.write()
    assert run(rs.TextFiles(log.path), space) == Counter(log.written)
    for _ in range(2):
        assert run(rs.TextFiles(log.path), space, "later") == Counter(log.written[-3:])


@pytest.mark.parametrize("lines", [0, 3])
@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
@pytest.mark.parametrize("compresses", [False, True])
def test_the_logs_in_between_are_read_though_a_reader_of_the_folder_saw_them_first(
    folder, space, lines, rotate, compresses
):
    (log := Log(folder)).write(lines)
    an_hour_passes(folder)
    run(rs.TextFiles(log.path), space)
    for _ in range(2):
        for _ in range(3):
            log.write()
            rotate(log)
        if compresses:
            log.compress()
        log.write()
        assert run(rs.TextFiles(folder), space, "folder") == Counter(log.written)
        assert run(rs.TextFiles(log.path), space) == Counter(log.written)
        time.sleep(0.011)  # a file's time moves in ticks
