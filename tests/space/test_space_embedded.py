"""What is particular to a space in a folder: processes, crashes, disks and files."""

import multiprocessing
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import raystorm as rs
from raystorm.space.records import Guard, GuardError, Put
from raystorm.space.sqlite.connection import Connection
from raystorm.space.sqlite.gate import Gate

# Every third write is large enough to go to a file.
WRITER = """
stream = space.stream("s", {{"writer": int, "n": int, "pad": bytes}}, key="writer", partitions=2)
for n in range(10**9):
    stream.write([({writer}, n, bytes(10 if n % 3 else 50_000))] * 3)
    print(n)
"""


def database(space):
    return closing(sqlite3.connect(Path(space.location, "space.db"), isolation_level=None))


def files(space):
    return [path for path in Path(space.location).rglob("*") if path.is_file()]


def test_writers_that_are_killed_lose_nothing_acknowledged(embedded, spawn):
    acknowledged, read = {}, []

    def consume():
        stream = embedded.stream("s")
        for partition, offset in enumerate(stream.register("t", "in")):
            cursor = stream.cursor(partition, offset)
            end = stream.spans()[partition].end
            while (batch := cursor.read(end - cursor.offset)) is not None:
                read.extend(zip(batch["writer"].to_pylist(), batch["n"].to_pylist(), strict=True))
            stream.commit("t", "in", {partition: cursor.offset})

    for wave in ([0, 1, 2], [3, 4, 5]):
        writers = {writer: spawn(embedded, WRITER.format(writer=writer)) for writer in wave}
        for process in writers.values():
            for _ in range(10):
                assert process.stdout.readline()
            consume()
        for writer, process in writers.items():
            process.kill()
            acknowledged[writer] = 10 + process.stdout.read().count("\n")
        embedded.close()
    consume()
    for writer, count in acknowledged.items():
        stored = [n for owner, n in read if owner == writer]
        assert stored in ([n // 3 for n in range(3 * done)] for done in (count, count + 1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_write_after_its_parent_closes(embedded):
    stream = embedded.stream("s", {"n": int})
    fork = multiprocessing.get_context("fork")
    closed = fork.Event()
    child = fork.Process(target=lambda: (stream.write(1), closed.wait(), stream.write(2)))
    child.start()
    while not stream.count():
        time.sleep(0.01)
    embedded.close()
    closed.set()
    child.join()
    assert list(stream.rows()) == [(1,), (2,)]


def test_writers_wait_for_a_busy_database_and_then_share_a_commit(embedded):
    embedded.streams()

    def write(n):
        guard = Guard("b", "absent", b"") if n == 5 else None
        embedded.records.write([Put("b", str(n), b"")], guard=guard)

    with database(embedded) as db, ThreadPoolExecutor(12) as pool:
        db.execute("BEGIN IMMEDIATE")
        writes = [pool.submit(write, n) for n in range(12)]
        time.sleep(0.2)
        assert embedded.records.scan("b") == []
        db.execute("COMMIT")
        errors = [type(write.exception()) for write in writes if write.exception()]
    assert int(*embedded.records.get(":space", ["commits"])) < 7
    assert (errors, len(embedded.records.scan("b"))) == ([GuardError], 11)


def test_no_commit_or_checkpoint_runs_out_of_turn(embedded, monkeypatch):
    stream = embedded.stream("s", {"n": int})
    monkeypatch.setattr("raystorm.space.sqlite.connection.BUSY_WAIT_S", 0.02)
    folder = Path(embedded.location)
    with closing(Gate(folder)) as other, closing(Connection(folder)) as connection:
        other.enter()
        with pytest.raises(rs.TransientError, match="busy"):
            stream.write(1)
        assert not connection.empty_journal()
        assert stream.count() == 0
        other.leave()
        assert connection.empty_journal()


def test_a_database_that_stays_busy_is_an_outage(embedded, monkeypatch):
    stream = embedded.stream("s", {"n": int})
    monkeypatch.setattr("raystorm.space.sqlite.connection.BUSY_WAIT_S", 0.02)
    with database(embedded) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(rs.TransientError, match="busy"):
            stream.write(1)


@pytest.mark.parametrize("size", [60_000, 600_000])
def test_disk_is_reused(embedded, size):
    stream = embedded.stream("s", {"pad": bytes})
    stream.register("t", "in")
    for n in range(24_000_000 // size):
        stream.write(bytes(size))
        stream.commit("t", "in", {0: n})
    stream.drop()
    embedded.close()
    assert sum(path.stat().st_size for path in files(embedded)) < 500_000


@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 3", "format 3.*upgrade"), ("application_id = 0", "another program's")],
)
def test_an_unknown_format_is_refused(embedded, change, message):
    embedded.streams()
    embedded.close()
    with database(embedded) as db:
        db.execute(f"PRAGMA {change}")
    with pytest.raises(rs.SpaceError, match=message):
        embedded.streams()


def test_a_file_is_not_a_space(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rs.SpaceError, match="a space is a folder"):
        rs.Space(tmp_path / "file").streams()
