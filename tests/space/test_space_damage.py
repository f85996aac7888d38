"""A damaged space gives the right answer or a clear error. A full disk loses nothing."""

import os
import random
import resource
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.space.errors import SpaceDamagedError
from raystorm.space.records import Delete, Put
from raystorm.space.transaction_log import TopologyRecords
from raystorm.testing import Simulation

PAGE_BYTES = 16384
#: For a longer search, set it in the environment.
HARMS = int(os.environ.get("RAYSTORM_HARMS", "150"))
KEYS = [f"key {n:03}" for n in range(400)]


def counting(space):
    app = trident.Topology("t")
    words = app.stream(rs.SpaceStream("words", {"word": str}, follow=False), name="words")
    words.group_by("word").persistent_aggregate("counts", count=trident.Count())
    return Simulation(app, space=space, raise_errors=False)


def fill(space):
    space.stream("words", {"word": str}).write(list("abracadabra"))
    with counting(space) as simulation:
        simulation.drain()
    stream = space.stream("s", {"n": int, "text": str}, key="n", partitions=2)
    for rows in (1, 30, 900, 30_000, 2):
        stream.write([(n, str(n)) for n in range(rows)])
    stream.register("t", "in")
    space.records.write([Put("b", key, key.encode() * 3) for key in KEYS])


READS = [
    lambda space: space.streams(),
    lambda space: space.stream("s").spans(),
    lambda space: space.stream("s").readers(),
    lambda space: list(space.stream("s").batches()),
    lambda space: space.records.get("b", KEYS),
    lambda space: space.records.scan("b", KEYS[100], KEYS[300]),
    lambda space: list(space.records.sizes("b")),
    lambda space: space.state("t", "counts").to_dict(),
]


def flip(content, rng):
    # Most of a small database is zeros that nothing reads.
    while not content[at := rng.randrange(len(content))] and rng.random() < 0.98:
        pass
    content[at] ^= 1 << rng.randrange(8)


def flip_in_a_page_header(content, rng):
    page = rng.randrange(0, len(content), PAGE_BYTES)
    content[min(page + rng.randrange(40), len(content) - 1)] ^= 1 << rng.randrange(8)


def zero(content, rng):
    size = rng.choice([512, 4096, PAGE_BYTES])
    at = rng.randrange(0, len(content), size)
    content[at : at + size] = bytes(len(content[at : at + size]))


def cut(content, rng):
    del content[rng.randrange(len(content)) :]


@pytest.mark.timeout(0)
def test_no_damage_gives_a_wrong_answer(embedded, tmp_path):
    fill(embedded)
    right = [read(embedded) for read in READS]
    embedded.back_up(tmp_path / "harmed")
    files = {p: p.read_bytes() for p in sorted((tmp_path / "harmed").rglob("*")) if p.is_file()}
    noticed = 0
    for seed in range(HARMS):
        rng = random.Random(seed)
        [path] = rng.choices(list(files), [10 if p.suffix == ".db" else 1 for p in files])
        content = bytearray(files[path])
        rng.choice([flip, flip, flip, flip_in_a_page_header, zero, cut])(content, rng)
        path.write_bytes(content)
        errors = []
        with rs.Space(tmp_path / "harmed") as space:
            for read, answer in zip(READS, right, strict=True):
                try:
                    assert read(space) == answer, f"seed {seed}"
                except rs.SpaceError as error:
                    errors.append(error)
            if errors:
                with pytest.raises(rs.SpaceError):
                    space.check()
        assert not any(isinstance(error, rs.TransientError) for error in errors), f"seed {seed}"
        noticed += bool(errors)
        path.write_bytes(files[path])
    assert noticed > HARMS / 2


@pytest.mark.parametrize("name", ["space.db", "0" * 20])
@pytest.mark.parametrize(
    "harm",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"junk" * 999)],
)
def test_a_lost_file_is_never_taken_for_a_new_one(embedded, name, harm):
    embedded.stream("s", {"text": str}).write(["some text"] * 20_000)
    embedded.close()
    harm(next(Path(embedded.location).rglob(name)))
    assert embedded.exists()
    for use in (embedded.check, lambda: list(embedded.stream("s", {"text": str}).rows())):
        with pytest.raises(SpaceDamagedError, match="restore it from a backup"):
            use()


@pytest.mark.parametrize("harm", [cut, flip, lambda content, _: content.clear()])
def test_commits_that_went_with_the_log_of_a_crash_are_missed(embedded, tmp_path, spawn, harm):
    embedded.stream("s", {"n": int})
    embedded.close()
    code = "import os\nfor n in range(20): space.stream('s').write(n)\nos._exit(0)"
    spawn(embedded, code).wait()
    shutil.copytree(embedded.location, tmp_path / "whole")
    assert rs.Space(tmp_path / "whole").stream("s").count() == 20
    log = Path(embedded.location, "space.db-wal")
    harm(content := bytearray(log.read_bytes()), random.Random(0))
    log.write_bytes(content)
    with pytest.raises(SpaceDamagedError, match=r"only \d+ of the 22 commits"):
        embedded.stream("s")


def test_a_state_that_has_lost_a_block_is_refused(embedded):
    stream = embedded.stream("words", {"word": str})
    for _ in range(10):
        stream.write(["same"])
        with counting(embedded) as simulation:
            simulation.drain()
    bucket = TopologyRecords(embedded.records, "t").blocks_bucket("counts")
    embedded.records.write([Delete(bucket, min(embedded.records.sizes(bucket)))])
    with pytest.raises(SpaceDamagedError, match="is gone; restore"):
        embedded.state("t", "counts").to_dict()


def test_a_record_that_an_index_has_lost_is_not_taken_for_absent(embedded):
    embedded.records.write([Put("bucket", "needle", b"value")])
    embedded.close()
    path = Path(embedded.location, "space.db")
    content = path.read_bytes()
    # In the table, and then in the first of its indexes.
    at = content.index(b"bucketneedle", content.index(b"bucketneedle") + 1)
    path.write_bytes(content[:at] + b"c" + content[at + 1 :])
    records = embedded.records
    for read in (records.scan, records.sizes, lambda bucket: records.get(bucket, ["needle"])):
        with pytest.raises(SpaceDamagedError, match="cannot be found"):
            read("bucket")


def test_check_finds_a_row_that_its_tables_index_has_lost(embedded):
    embedded.table("t", {"k": str, "v": list[str]}, key="k").put(("needle", []))
    embedded.close()
    path = Path(embedded.location, "space.db")
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.raises(SpaceDamagedError):
        embedded.check()


def test_a_damaged_list_in_a_table_is_an_error(embedded):
    table = embedded.table("t", {"k": int, "v": list[str]}, key="k")
    table.put((1, ["needle"]))
    embedded.close()
    path = Path(embedded.location, "space.db")
    path.write_bytes(path.read_bytes().replace(b"needle", b"n\xffedle"))
    with pytest.raises(rs.SpaceError, match="cannot be read as"):
        table.get(1)


@contextmanager
def no_file_beyond(size_bytes):
    """Python ignores SIGXFSZ, so a write past the limit fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [30_000, 300_000])
def test_a_full_disk_is_an_outage_that_loses_nothing(embedded, size):
    stream, written = embedded.stream("s", {"pad": bytes}), []

    def write_for_ever():
        while True:
            stream.write(b"a" * size)
            written.append((b"a" * size,))

    with no_file_beyond(1_000_000), pytest.raises(rs.TransientError, match="is full"):
        write_for_ever()
    stream.write(b"b" * size)
    embedded.close()
    assert list(stream.rows()) == [*written, (b"b" * size,)]
    embedded.check()


@pytest.mark.parametrize("room", [0, 30_000, 150_000])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_an_exactly_once_job_goes_on_once_there_is_room(embedded, room, is_restarted):
    words = [str(n % 9000) for n in range(20_000)]
    embedded.stream("words", {"word": str}).write(words)
    simulation = counting(embedded)
    with no_file_beyond(Path(embedded.location, "space.db-wal").stat().st_size + room):
        simulation.advance(2)
    assert any("is full" in notice for notice in simulation.notices)
    if is_restarted:
        simulation = counting(embedded)
    simulation.drain()
    assert embedded.state("t", "counts").to_dict() == Counter(words)
