"""Each line counts once however its file is rotated, and files that are only alike stay apart."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.connectors.files import rotation, tracker
from raystorm.connectors.files.fingerprint import MovedError, Sample
from raystorm.space.transaction_log import TopologyRecords
from raystorm.testing import Simulation

COMPRESS = {
    ".gz": gzip.compress,
    ".xz": partial(lzma.compress, preset=0),
    ".bz2": bz2.compress,
    ".zst": partial(pa.compress, codec="zstd", asbytes=True),
}


class Log:
    """Writes and rotates `app.log` as a program and logrotate do."""

    def __init__(self, folder, heading=""):
        self.path, self._heading, self.written = folder / "app.log", heading, []
        self.path.write_text(heading)

    def write(self, count=3, suffix=""):
        lines = [f"line {len(self.written) + n}" for n in range(count)]
        with open(f"{self.path}{suffix}", "a") as file:
            file.writelines(f"{line}\n" for line in lines)
        self.written += lines

    def rename(self):
        self.path.rename(self._make_room())
        self.path.write_text(self._heading)

    def copy(self):
        shutil.copyfile(self.path, self._make_room())

    def truncate(self):
        self.path.write_text(self._heading)

    def copytruncate(self):
        self.copy()
        self.truncate()

    def compress(self, ending=".gz"):
        for old in self.path.parent.glob("app.log.*[0-9]"):
            Path(f"{old}{ending}").write_bytes(COMPRESS[ending](old.read_bytes()))
            old.unlink()

    def _make_room(self):
        for number in range(20, 0, -1):
            for end in ("", *COMPRESS):
                if os.path.exists(old := f"{self.path}.{number}{end}"):
                    os.rename(old, f"{self.path}.{number + 1}{end}")
        return f"{self.path}.1"


def counting(source, space, name="t"):
    app = trident.Topology(name, parallelism=2)
    lines = app.stream(source, name="lines")
    lines.group_by("line").persistent_aggregate("counts", count=trident.Count())
    return Simulation(app, space=space)


def counts(space, name="t"):
    return space.state(name, "counts").to_dict()


def run(source, space, name="t"):
    with counting(source, space, name) as simulation:
        simulation.drain()
    return counts(space, name)


@pytest.mark.parametrize("pattern", ["", "app.log*", "*.log", "app.log"])
@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
@pytest.mark.parametrize("compresses", [False, True])
def test_reruns_count_each_line_once(folder, space, pattern, rotate, compresses):
    log = Log(folder)
    for _ in range(3):
        log.write()
        assert run(rs.TextFiles(folder / pattern), space) == Counter(log.written)
        log.write()
        rotate(log)
        if compresses:
            log.compress()


def test_a_plain_topology_reads_what_is_still_written_to_a_renamed_file(folder, space):
    log, topology = Log(folder), rs.Topology("tail")
    lines = topology.spout(rs.TextFiles(log.path, follow=True), parallelism=2)
    log.write()
    with Simulation(topology, space=space) as simulation:
        simulation.advance(1)
        log.rename()
        for suffix in (".1", "", ".1"):
            log.write(suffix=suffix)
            simulation.advance(3)
        assert sorted(row.line for row in simulation.output(lines)) == sorted(log.written)


def test_a_copy_is_not_read_while_rotation_may_yet_empty_its_original(folder, space):
    log = Log(folder)
    log.write()
    with (
        patch.object(rotation, "COPY_S", 3600),
        counting(rs.TextFiles(folder, follow=True), space) as simulation,
    ):
        for step in (log.write, log.copy, log.truncate, log.write):
            step()
            simulation.advance(3)
            assert counts(space) == Counter(log.written)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_run_that_starts_in_the_middle_of_a_rotation_waits_for_it(folder, space, is_first):
    log = Log(folder)
    log.write()
    if not is_first:
        run(rs.TextFiles(folder), space)
    log.write()
    log.copy()
    with (
        patch.object(rotation, "COPY_S", 3600),
        patch.object(tracker, "time", wraps=tracker.time) as clock,
    ):
        clock.sleep = lambda _: log.truncate()
        assert run(rs.TextFiles(folder), space) == Counter(log.written)


@pytest.mark.parametrize("duplicate", [shutil.copyfile, os.link])
@pytest.mark.parametrize("name", ["app.log.1", "other.log"])
def test_copies_and_hard_links_are_each_read(folder, space, duplicate, name):
    (folder / "app.log").write_text("same\n")
    duplicate(folder / "app.log", folder / "twin.log")
    assert run(rs.TextFiles(folder), space) == {"same": 2}
    duplicate(folder / "app.log", folder / name)
    os.utime(folder / name, (0, 0))
    assert run(rs.TextFiles(folder), space) == {"same": 3}
    (folder / "twin.log").rename(folder / "moved.log")
    assert run(rs.TextFiles(folder), space) == {"same": 3}


@pytest.mark.parametrize("ending", COMPRESS)
def test_a_log_that_is_compressed_while_its_follower_is_down_loses_no_line(folder, space, ending):
    (log := Log(folder)).write(1000)
    for _ in range(2):
        with counting(rs.TextFiles(folder / "*.log", follow=True), space) as simulation:
            simulation.advance(1)
        assert counts(space) == Counter(log.written)
        log.write(500)
        log.rename()
        log.compress(ending)
        log.write(100)


@pytest.mark.parametrize(("second", "times"), [("elsewhere/x.gz", 1), ("day=2/part", 2)])
def test_a_file_that_goes_on_from_one_that_is_gone_is_that_file(folder, space, second, times):
    for name in "day=1/part", second:
        shutil.rmtree(folder)
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(gzip.compress(b"a\nb\n") if name == second else b"a\n")
        run(rs.TextFiles(folder), space)
    assert counts(space) == {"a": times, "b": 1}


def test_a_copy_of_a_file_that_other_paths_named_is_read(folder, space):
    for times, name in enumerate("ab", 1):
        (folder / name).write_text("same\n")
        assert run(rs.TextFiles(folder / name), space) == {"same": times}


def test_a_new_log_that_repeats_the_old_one_is_read(folder, space):
    log = Log(folder, "started\n")
    for times in (1, 2, 3):
        assert run(rs.TextFiles(log.path), space) == {"started": times}
        log.rename()


@pytest.mark.parametrize("pattern", ["", "app.log"])
def test_a_rotated_log_may_be_deleted_before_the_next_one_has_a_line(folder, space, pattern):
    log = Log(folder)
    for step in log.write, log.rename:
        step()
        run(rs.TextFiles(folder / pattern), space)
    (folder / "app.log.1").unlink()
    log.write()
    assert run(rs.TextFiles(folder / pattern), space) == Counter(log.written)


def test_a_follower_stops_if_no_listing_holds_for_a_minute(folder, space):
    with counting(rs.TextFiles(folder, follow=True), space) as simulation:
        Log(folder).write()
        with (
            patch.object(Sample, "at", side_effect=MovedError("app.log")),
            patch.object(tracker, "_PATIENCE_S", 1),
            pytest.raises(rs.InputError, match=r"files have moved.*app\.log"),
        ):
            simulation.advance(3)


def test_a_file_restored_to_its_path_is_not_read_again(folder, space):
    log = Log(folder)
    log.write()
    run(rs.TextFiles(folder), space)
    os.replace(shutil.copyfile(log.path, folder / "restored"), log.path)
    log.write()
    assert run(rs.TextFiles(folder), space) == Counter(log.written)


def test_an_edited_file_is_refused_until_it_is_put_back(folder, space):
    (path := folder / "book.txt").write_text("one\n")
    run(rs.TextFiles(path), space)
    path.write_text("two\n")
    with pytest.raises(rs.InputError, match=r"book\.txt.*truncated or changed"):
        run(rs.TextFiles(path), space)
    path.write_text("one\n")
    with counting(rs.TextFiles(path, follow=True), space) as simulation:
        simulation.advance(3)
    assert counts(space) == {"one": 1}


def test_a_replaced_file_is_a_new_one_if_the_source_says_so(folder, space):
    (path := folder / "app.log").write_text("one\n")
    with counting(rs.TextFiles(path, follow=True, if_replaced="new"), space) as simulation:
        simulation.advance(1)
        path.write_text("two\n")
        simulation.advance(3)
    assert counts(space) == {"one": 1, "two": 1}


def test_what_has_left_the_paths_is_not_read_by_a_source_that_never_began_it(folder, space):
    (path := folder / "data.txt").write_text("old\n")
    run(rs.TextFiles(path), space)
    path.rename(folder / "data.txt.bak")
    path.write_text("new\n")
    assert run(rs.TextFiles(path), space, "another") == {"new": 1}
    TopologyRecords(space.records, "t").reset(["counts"], ["lines"])
    assert run(rs.TextFiles(path), space) == {"new": 1}


@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate])
def test_a_reader_goes_on_and_replays_in_a_file_that_is_rotated_under_it(folder, space, rotate):
    log, source = Log(folder), rs.TextFiles(folder / "app.log")
    log.write(2000)
    source.use_space(space)
    [name] = source.partitions()
    source = pickle.loads(pickle.dumps(source))
    reader = source.open(name, None)
    found, until = reader.read(5)["line"].to_pylist(), reader.position
    for step in (rotate, Log.compress):
        step(log)
        assert source.open(name, None).read(9, until)["line"].to_pylist() == log.written[:5]
        found += reader.read(900)["line"].to_pylist()
    while batch := reader.read(900):
        found += batch["line"].to_pylist()
    assert found == log.written


@pytest.mark.parametrize("kind", [rs.JsonLinesFiles, rs.ParquetFiles])
def test_a_renamed_file_of_records_is_not_read_again(folder, space, kind):
    if kind is rs.ParquetFiles:
        pq.write_table(pa.table({"line": ["one"]}), folder / "first")
    else:
        (folder / "first").write_text(json.dumps({"line": "one"}))
    run(kind(folder, emits={"line": str}), space)
    (folder / "done").mkdir()
    (folder / "first").rename(folder / "done/second")
    assert run(kind(folder, emits={"line": str}), space) == {"one": 1}
