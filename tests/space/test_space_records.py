import copy
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import raystorm as rs
from raystorm.space.errors import LockHeldError
from raystorm.space.records import Clear, Delete, Guard, GuardError, Put


def test_changes_apply_in_order(space):
    records = space.records
    records.write([Put("b", "old", b"1"), Put("other", "old", b"2")], durable=False)
    records.write(
        [
            Clear("b"),
            Put("b", "x", pa.py_buffer(b"abc")),
            Put("b", "empty", b""),
            Put("b", "y", b"4"),
            Delete("b", "y"),
        ]
    )
    assert records.get("b", ["old", "x", "empty", "y"]) == [None, b"abc", b"", None]
    assert records.sizes("b") == {"x": 3, "empty": 0}
    assert records.scan("other") == [("old", b"2")]


def test_a_range_of_keys_is_cleared(space):
    space.records.write([Put(bucket, key, b"") for bucket in "ab" for key in "vwxyz"])
    space.records.write([Clear("b", "w", "y"), Clear("b", "z")])
    assert [key for key, _ in space.records.scan("b")] == sorted(space.records.sizes("b"))
    assert space.records.sizes("b").keys() == {"v", "y"}
    assert len(space.records.scan("a")) == 5


def test_scan_is_in_code_point_order(space):
    keys = ["", "10", "9", "B", "a", "a\0b", "é", "\uffff", "😀"]
    space.records.write([Put("b", key, b"") for key in reversed(keys)])
    assert [key for key, _ in space.records.scan("b")] == keys
    assert [key for key, _ in space.records.scan("b", "9", "é")] == keys[2:6]


def test_a_failed_guard_writes_nothing(space):
    stream, table = space.stream("s", {"n": int}), space.table("t", {"n": int}, key="n")
    changes = [Put("b", "owner", b"me"), *stream.changes([1, 2]), *table.changes([3])]
    with pytest.raises(GuardError):
        space.records.write(changes, guard=Guard("b", "owner", b"me"))
    assert (space.records.scan("b"), stream.count(), table.count()) == ([], 0, 0)
    space.records.write(changes, guard=Guard("b", "owner", None))
    assert (stream.count(), table.count()) == (2, 1)


def test_a_full_stream_undoes_the_rest_of_its_write(space):
    stream = space.stream("s", {"n": int}, max_bytes=1000)
    stream.write(range(80))
    with pytest.raises(rs.StreamFullError):
        space.records.write([Put("b", "k", b""), *stream.changes(range(80))])
    assert space.records.scan("b") == []


def test_guards_serialise_threads(space):
    def add_one(_):
        while True:
            [seen] = space.records.get("b", ["n"])
            try:
                bumped = Put("b", "n", b"%d" % (int(seen or 0) + 1))
                return space.records.write([bumped], guard=Guard("b", "n", seen), durable=False)
            except GuardError:
                pass

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(120)))
    assert space.records.get("b", ["n"]) == [b"120"]


def test_a_lock_has_one_holder(space):
    with space.lock("../a"), space.lock("b"):
        space.close()
        with pytest.raises(LockHeldError, match=r"'\.\./a' is in use"):
            copy.deepcopy(space).lock("../a")
    lock = space.lock("../a")
    lock.release()
    lock.release()


def test_a_lock_is_free_once_its_holder_is_killed(space, spawn):
    holder = spawn(space, "import time; space.lock('run'); print(); time.sleep(60)")
    holder.stdout.readline()
    with pytest.raises(LockHeldError):
        space.lock("run")
    holder.kill()
    holder.wait()
    space.lock("run").release()


def test_a_space_is_made_on_first_use(space):
    assert not space.exists()
    assert (space.streams(), space.tables()) == ([], [])
    assert space.exists()


def test_a_location_is_absolute_and_has_no_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert copy.deepcopy(rs.Space("data")).location == str(tmp_path / "data")
    with pytest.raises(rs.SpaceError, match="no space for nope://") as refusal:
        rs.Space("nope://me:secret@localhost/0")
    assert "secret" not in str(refusal.value)
    monkeypatch.setattr("raystorm.space.space._backend_for", lambda _: str)
    assert repr(rs.Space("db://me:se/c@ret@h/0?password=secret&a=1")) == (
        "Space('db://me:***@h/0?password=***&a=1')"
    )
