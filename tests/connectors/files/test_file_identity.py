"""Files that are restored, saved anew or merely alike are each counted once."""

import gzip
import os
import random
import shutil
import sys
from collections import Counter
from unittest.mock import patch

import pytest
from test_rotation import Log, counting, counts, run

import raystorm as rs
from raystorm.connectors.files import rotation

BANNER = "banner\n" * 600


pytestmark = pytest.mark.usefixtures("copies_settle_at_once")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project/logs").mkdir(parents=True)
    return tmp_path / "project/logs"


def lines(*texts):
    return Counter("".join(texts).splitlines())


def reuse_inode(old, new, text):
    """Delete `old`, and write `new` with its inode."""
    old.replace(new).write_text(text)


def restore(folder, copy=shutil.copy2):
    folder.rename(old := folder.with_name("old"))
    shutil.copytree(old, folder, copy_function=copy)
    shutil.rmtree(old)


@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.parametrize(
    "texts",
    [("", "b\n"), ("a\n", "a\nb\n"), ("a\n", "a\n"), (BANNER + "a\n", BANNER + "b\nc\n")],
    ids=["empty", "prefix", "identical", "banner"],
)
def test_a_restore_may_give_one_file_the_inode_of_another(folder, space, texts, keeps_times):
    def set_times():
        for path in folder.iterdir() if keeps_times else ():
            os.utime(path, (1, 1))

    (a := folder / "a.txt").write_text(texts[0])
    (b := folder / "b.txt").write_text(texts[1])
    set_times()
    run(rs.TextFiles(folder), space)
    b.rename(folder / ".held")
    reuse_inode(a, b, texts[1])
    a.write_text(texts[0])
    set_times()
    assert run(rs.TextFiles(folder), space) == lines(*texts)


@pytest.mark.parametrize("is_gzip", [False, True])
def test_a_new_file_with_the_head_of_a_deleted_one_is_read(folder, space, is_gzip):
    (old := folder / "export.txt").write_text(first := BANNER + "a\n")
    run(rs.TextFiles(folder), space)
    reuse_inode(old, new := folder / "export-2.txt", second := BANNER + "b\nc\n")
    if is_gzip:
        new.write_bytes(gzip.compress(second.encode()))
    assert run(rs.TextFiles(folder), space) == lines(first, second)


def test_a_copy_may_get_the_path_and_inode_of_a_log_that_had_only_a_header(folder, space):
    (log := Log(folder, "line\n")).rename()
    log.write()
    run(source := rs.CsvFiles(folder, emits={"line": str}), space)
    shutil.copyfile(log.path, folder / "app.log.1")
    log.truncate()
    log.write()
    assert run(source, space) == Counter(log.written)


@pytest.mark.parametrize("follow", [False, True])
def test_a_file_that_is_saved_by_renaming_is_read_on(folder, space, follow):
    (path := folder / "data.txt").write_text(text := "first\n")
    for number in range(3):
        assert read(path, space, follow) == lines(text)
        (folder / ".new").write_text(text := f"{text}{number}\n")
        (folder / ".new").replace(path)


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
@pytest.mark.parametrize("compresses", [False, True])
def test_a_mirror_of_rotated_logs_counts_each_line_once(folder, space, copy, compresses):
    log = Log(folder)
    for turn, count in enumerate([2, 2, 3, 0, 3, 3, 0]):
        log.write(count)
        restore(folder, copy)
        if turn >= 2:
            assert run(rs.TextFiles(folder), space) == Counter(log.written)
        log.rename()
        if compresses:
            log.compress()


def test_a_folder_that_is_moved_to_another_disk_is_not_read_again(folder, space):
    (folder / "a.txt").write_text("a\n")
    run(rs.TextFiles(folder), space)
    moved = shutil.copytree(folder, folder.with_name("moved"))
    shutil.rmtree(folder)
    assert run(rs.TextFiles(moved), space) == {"a": 1}


def test_files_that_are_copied_along_with_their_space_are_not_read_again(folder, tmp_path):
    (folder / "a.txt").write_text("a\n")
    with rs.Space(folder.parent / "space") as space:
        run(rs.TextFiles(folder), space)
    copy = shutil.copytree(folder.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "logs/a.txt").write_text("a\nb\n")
    for _ in range(2):
        with rs.Space(copy / "space") as space:
            assert run(rs.TextFiles(copy / "logs"), space) == {"a": 1, "b": 1}


def test_copytruncate_is_recognised_after_the_folder_has_moved(folder, space):
    (log := Log(folder)).write()
    run(rs.TextFiles(folder), space)
    log.path = folder.rename(folder.with_name("moved")) / "app.log"
    run(rs.TextFiles(log.path.parent), space)
    log.copytruncate()
    assert run(rs.TextFiles(log.path.parent), space) == Counter(log.written)


def test_a_log_that_was_empty_at_the_last_run_is_finished_after_its_rename(folder, space):
    (log := Log(folder)).write()
    run(rs.TextFiles(log.path), space)
    for _ in range(3):
        log.write()
        log.rename()
        assert run(rs.TextFiles(log.path), space) == Counter(log.written)


@pytest.mark.parametrize("restarts", [False, True])
def test_lines_that_were_read_between_the_copy_and_the_truncation_stop_nothing(
    folder, space, restarts
):
    log, source = Log(folder), rs.TextFiles(folder / "app.log", follow=True)
    simulation = counting(source, space)
    log.write(1000)
    log.copy()
    log.write()
    simulation.advance(3)
    if restarts:
        simulation.stop()
    log.truncate()
    log.write()
    with counting(source, space) if restarts else simulation as simulation:
        simulation.advance(5)
    assert counts(space) == Counter(log.written)


@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
def test_crashes_around_rotations_and_restores_count_each_line_once(folder, space, rotate):
    log = Log(folder)
    with counting(rs.TextFiles(folder, follow=True), space) as simulation:
        for wait_s in (0.001, 0.01, 0.1, 1, 2.01):
            log.write(20)
            simulation.advance(wait_s)
            rotate(log)
            restore(folder)
            simulation.kill_coordinator()
            simulation.kill("lines")
            simulation.advance(5)
        assert counts(space) == Counter(log.written)


@pytest.mark.parametrize("name", ["day={}/part.txt", "part.{}"])
@pytest.mark.parametrize("fate", ["kept", "deleted", "gzipped", "rewritten"])
def test_the_work_of_a_listing_grows_in_step_with_the_files(tmp_path, name, fate):
    def calls(count):
        def write(number, word):
            (path := root / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{word} {number:04}\n")
            return path

        root, events = tmp_path / str(count), []
        with rs.Space(root / ".space") as space, patch.object(rotation, "COPY_S", 3600):
            old = [write(number, "old") for number in range(count)]
            (source := rs.TextFiles(root, follow=True)).use_space(space)
            source.partitions()
            for number, path in enumerate(old):
                write(count + number, "new")
                if fate == "gzipped":
                    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
                if fate == "rewritten":
                    write(number, "other")
            for path in old if fate in ("deleted", "gzipped") else ():
                path.unlink()
            sys.setprofile(lambda *_: events.append(None))
            try:
                source.partitions()
            finally:
                sys.setprofile(None)
        return len(events)

    assert calls(120) < 4.5 * calls(30)


TABLE = "".join(f"row {number:04},1,EUR\n" for number in range(600))


def read(path, space, follow):
    with counting(rs.TextFiles(path, follow=follow), space) as simulation:
        simulation.advance(3)
    return counts(space)


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(
    ("back_up", "name", "row"),
    [
        (shutil.copyfile, "sales.csv.bak", 20),
        (shutil.copyfile, "sales.csv.1", 20),
        (os.rename, "sales.csv-20240325", 20),
        (os.rename, "sales.csv.orig", 300),
        (os.rename, "sales.csv.bak", 590),
    ],
)
def test_an_edit_that_leaves_a_backup_is_refused_until_that_is_put_back(
    folder, space, follow, back_up, name, row
):
    (path := folder / "sales.csv").write_text(TABLE)
    paths = folder if follow else path
    read(paths, space, follow)
    back_up(path, folder / name)
    path.write_text(TABLE.replace(f"{row:04},1", f"{row:04},2"))
    with pytest.raises(rs.InputError, match=r"sales\.csv'.*much in common"):
        read(paths, space, follow)
    (folder / name).replace(path)
    assert read(paths, space, follow) == lines(TABLE)


PROSE = "It was the best\nof the times, and\nthe worst of them,\nsaid the author\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TABLE, TABLE.replace("EUR", "USD").encode()),
        (TABLE, ("id;n;currency\n" + TABLE.replace(",", ";")).encode()),
        (TABLE, TABLE.replace("row", "web-2 row").encode()),
        (TABLE, TABLE.encode("utf-16")),
        ("1,10\n2,25\n3,17\n", b"1,20\n2,50\n3,34\n"),
        (PROSE, PROSE.upper().encode()),
        (PROSE, PROSE.replace("\n", " too\n").encode()),
    ],
    ids=["word", "separator", "prefix", "encoding", "column", "case", "suffix"],
)
def test_an_edit_of_every_line_is_not_taken_for_a_rotation(folder, space, old, new):
    (path := folder / "app.log").write_text(old)
    run(rs.TextFiles(path), space)
    path.rename(folder / "app.log.1")
    path.write_bytes(new)
    with pytest.raises(rs.InputError, match="much in common"):
        run(rs.TextFiles(path), space)


@pytest.mark.parametrize("count", [3, 30, 1000])
@pytest.mark.parametrize(
    "line",
    [
        "2024-03-{day} 10:{minute:02}:00 INFO {step}",
        "Mar {day} 10:{minute:02}:00 web cron[{size}]: {step}",
        '10.0.0.{small} - [{day}/Mar/2024:10:{minute:02}:00 +0000] "GET /{small}" 200 {size}',
        '{{"time": "2024-03-{day}T10:{minute:02}:00Z", "sensor": {small}, "level": {size}}}',
    ],
    ids=["heartbeat", "syslog", "access", "json"],
)
def test_logs_that_are_alike_from_day_to_day_are_rotations(folder, space, line, count):
    chance, log, steps = random.Random(count), Log(folder), ["starting", "loading", "ready"]
    for days, day in enumerate([24, 25], 1):
        log.rename()
        with log.path.open("w") as file:
            for n in range(count):
                values = {"small": chance.randrange(8), "size": chance.randrange(5000)}
                print(line.format(day=day, minute=n, step=steps[n % 3], **values), file=file)
        assert sum(run(rs.TextFiles(log.path), space).values()) == days * count


def test_an_edit_that_leaves_a_backup_stops_a_running_topology(folder, space):
    (path := folder / "sales.csv").write_text(TABLE)
    with counting(rs.TextFiles(folder, follow=True), space) as simulation:
        simulation.advance(3)
        path.rename(folder / "sales.csv.bak")
        path.write_text(TABLE.replace("0020,1", "0020,2"))
        with pytest.raises(rs.InputError, match="much in common"):
            simulation.advance(6)
    assert counts(space) == lines(TABLE)


def test_a_gzipped_backup_does_not_make_an_edit_look_like_a_rotation(folder, space):
    (path := folder / "sales.csv").write_text(TABLE)
    run(rs.TextFiles(path), space)
    (folder / "sales.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    path.write_text(TABLE.replace("0020,1", "0020,2"))
    with pytest.raises(rs.InputError, match="much in common"):
        run(rs.TextFiles(path), space)


@pytest.mark.parametrize(
    ("rotate", "name"),
    [
        (shutil.copyfile, "app.log-20240325"),
        (shutil.copyfile, "app.log.2024-03-25_10"),
        (shutil.copyfile, "app.1.log"),
        (shutil.copyfile, "app-2024-03-25T10-00-00.000.log"),
        (shutil.copyfile, "old/app.log.1"),
        (os.rename, "app.log.old"),
    ],
)
def test_the_names_that_tools_give_are_rotations_even_beside_a_backup(folder, space, rotate, name):
    (folder / "old").mkdir()
    (log := Log(folder)).write()
    source = [log.path, folder / "old"]
    run(rs.TextFiles(*source), space)
    shutil.copyfile(log.path, folder / "app-backup.log")
    log.write()
    rotate(log.path, folder / name)
    log.truncate()
    log.write()
    assert run(rs.TextFiles(*source), space) == Counter(log.written)


def test_a_file_may_become_a_backup_when_another_known_file_takes_its_place(folder, space):
    for name in "a.txt", "b.txt":
        (folder / name).write_text(f"{name}\n")
    run(rs.TextFiles(folder), space)
    (folder / "a.txt").rename(folder / "a.txt.bak")
    (folder / "b.txt").rename(folder / "a.txt")
    assert run(rs.TextFiles(folder), space) == {"a.txt": 1, "b.txt": 1}
