"""The block store against a dict, with pages and blocks so small that every path is taken."""

import random
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

import raystorm as rs
from raystorm.data.keys import HashRange, hash_keys, owned_hashes, owners
from raystorm.data.schema import Schema
from raystorm.state import blocks, bloom
from raystorm.state.blocks import HASH, HASHES, BlockWriter
from raystorm.state.runs import EFFECTS, Runs
from raystorm.state.store import Store, blocks_of, read_manifest

SCHEMA = Schema(Schema.of({"n": int}).fields | HASHES.fields | EFFECTS.fields)


class Counting:
    """Records that count the pages read, and the bytes written."""

    def __init__(self, records):
        self.scan, self.sizes, self._records = records.scan, records.sizes, records
        self.pages = self.written_bytes = 0

    def get(self, bucket, keys):
        self.pages += sum(key[-1].isdigit() for key in keys)
        return self._records.get(bucket, keys)

    def write(self, changes):
        self.written_bytes += sum(len(getattr(change, "value", b"")) for change in changes)
        self._records.write(changes, durable=False)


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "PAGE_BYTES", 400)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    with rs.Space(tmp_path) as space:
        yield Counting(space.records)


def load(records, name, hashes=None, cache_bytes=3000, schema=SCHEMA):
    store = Store(BlockWriter(records, "b", cache_bytes, records.write), hashes or HashRange())
    store.writer.prefix = f"blocks/{name}-"
    return store, Runs(store.writer, schema, "part", store.load(read_manifest(records, "b")))


def commit(records, *tasks):
    for _, runs in tasks:
        list(runs.compact())
    records.write([change for store, runs in tasks for change in store.save(runs.parts)])


def hashes_of(keys):
    return hash_keys([pa.array(keys, pa.int64())])


def rows_of(hashes, numbers):
    return pa.record_batch({"n": pa.array(numbers, pa.int64()), HASH: hashes})


def by_hash(rows):
    found = defaultdict(list)
    for hash_, number in zip(rows[HASH].to_pylist(), rows["n"].to_pylist(), strict=True):
        found[hash_].append(number)
    return found


@pytest.mark.parametrize("seed", range(3))
def test_rows_survive_merges_restarts_and_rescaling_and_leave_nothing_behind(records, seed):
    chance, model, numbers = random.Random(seed), defaultdict(list), iter(range(10**9))
    for txid in range(40):
        if not txid or chance.random() < 0.15:
            count = chance.randint(1, 3)
            tasks = [load(records, f"{txid}-{n}", owned_hashes(n, count)) for n in range(count)]
        # Key 0 is a busy one, whose rows span pages and blocks.
        keys = [chance.randrange(1500) for _ in range(chance.choice([3, 40, 600]))]
        added = hashes_of(keys + [0] * chance.choice([0, 150]))
        erased = np.unique(hashes_of([chance.randrange(1500) for _ in range(len(keys) // 2)]))
        for n, (_, runs) in enumerate(tasks):
            own, gone = (each[owners(each, count) == n] for each in (added, erased))
            expected = {hash_: model[hash_] for hash_ in gone.tolist() if model[hash_]}
            assert by_hash(runs.reader.get(gone)) == expected
            dead = sum(len(model.pop(hash_)) for hash_ in gone.tolist())
            runs.add(rows := rows_of(own, [next(numbers) for _ in own]), gone, dead)
            for hash_, new in by_hash(rows).items():
                model[hash_] += new
        commit(records, *tasks)
    stored = {key.rpartition("/")[0] for key in records.sizes("b") if key.startswith("blocks/")}
    assert stored == blocks_of(read_manifest(records, "b").values()).keys()
    _, runs = task = load(records, "last")
    rows = runs.reader.scan(HashRange())
    assert by_hash(rows) == model
    runs.add(rows[:0], np.unique(rows[HASH].to_numpy()), len(rows))
    commit(records, task)
    assert not records.sizes("b")


def test_cost_follows_the_keys_touched(records):
    task, costs = load(records, "first"), []
    for start in range(0, 50_000, 500):
        before = records.written_bytes
        task[1].add(rows_of(hashes_of(range(start, start + 500)), range(500)))
        commit(records, task)
        costs.append(records.written_bytes - before)
    assert max(costs) < 12 * min(costs) < sum(records.sizes("b").values()) / 5
    for keys, most_pages in (range(0, 50_000, 500), 140), (range(-100, 0), 40):
        _, runs = load(records, "reader", cache_bytes=200_000)
        records.pages = 0
        assert len(runs.reader.get(np.sort(hashes_of(keys)))) == sum(key >= 0 for key in keys)
        assert records.pages < most_pages


def test_merges_finish_when_every_commit_follows_a_restart(records):
    for start in range(0, 30_000, 500):
        task = load(records, start)
        task[1].add(rows_of(hashes_of(range(start, start + 500)), range(500)))
        commit(records, task)
    assert len(read_manifest(records, "b")) < 25


def test_older_rows_are_read_in_the_present_schema(records):
    old = Schema.of({"n": pa.field("n", pa.int32()), "dropped": str, HASH: pa.uint64()})
    task = load(records, "old", schema=old)
    task[1].add(old.rows_to_batch([(7, "x", 1)]))
    commit(records, task)
    new = Schema.of({"added": str | None, "n": int, HASH: pa.uint64()})
    _, runs = load(records, "new", schema=new)
    runs.add(new.rows_to_batch([("y", 2**40, 1)]))
    assert list(new.rows(runs.reader.get(np.ones(1, np.uint64)))) == [(None, 7, 1), ("y", 2**40, 1)]


def test_a_filter_passes_its_own_hashes_and_few_others():
    own, others = np.split(np.sort(hashes_of(range(40_000))).reshape(-1, 2).T.ravel() >> 10, 2)
    words = bloom.build(own)
    assert bloom.may_have(words, *bloom.probes(own)).all()
    assert bloom.may_have(words, *bloom.probes(others)).mean() < 0.03
