"""The key hash, against its specification written out in plain Python."""

import datetime as dt
import os
import struct
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raystorm import Schema
from raystorm.data.keys import KEY_GROUPS, hash_keys, key_groups, owned_hashes, owners

GOLDEN = 0x9E3779B97F4A7C15
MICROSECOND = dt.timedelta(microseconds=1)


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def sealed(length, parts):
    return mix((length + 1) * GOLDEN + sum(part * (2 * j + 1) for j, part in enumerate(parts)))


def specified(key):
    match key:
        case None:
            return 0x6A09E667F3BCC908
        case float() if key != key:
            return 0xBB67AE8584CAA73B
        case int() | float() | Decimal():
            if -(2**63) <= key < 2**64 and key == int(key):
                return mix(int(key) + GOLDEN)
            if isinstance(key, Decimal):
                return specified(float(key))
            return mix(struct.unpack("<Q", struct.pack("<d", key))[0] + GOLDEN)
        case dt.datetime():
            return specified((key - dt.datetime(1970, 1, 1, tzinfo=dt.UTC)) // MICROSECOND)
        case dt.date():
            return specified((key - dt.date(1970, 1, 1)).days)
        case dt.timedelta():
            return specified(key // MICROSECOND)
        case str():
            return specified(key.encode())
        case bytes():
            words = (int.from_bytes(key[at : at + 8], "little") for at in range(0, len(key), 8))
            return sealed(len(key), map(mix, words))
        case list():
            return sealed(len(key), map(specified, key))
        case dict():
            return sealed(len(key), [sum(map(specified, key.items()))])
    folded = specified(key[0])
    for member in key[1:]:
        folded = mix(folded * GOLDEN + specified(member))
    return folded


def hashes(values, kind=None):
    return hash_keys([pa.array(values, kind)]).tolist()


INTEGERS = st.integers(-(2**63), 2**63 - 1)
KINDS = [
    (str, st.text(max_size=40)),
    (bytes, st.binary(max_size=40)),
    (bool, st.booleans()),
    (int, INTEGERS),
    (float, st.floats() | INTEGERS.map(float)),
    (Decimal, st.decimals(-(10**19), 10**19, places=3)),
    (dt.datetime, st.datetimes(timezones=st.just(dt.UTC))),
    (dt.date, st.dates()),
    (dt.timedelta, st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999))),
    (list[str | None], st.lists(st.none() | st.text(), max_size=4)),
    (dict[str, int], st.dictionaries(st.text(), INTEGERS, max_size=4)),
]


@pytest.mark.parametrize(("declared", "keys"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@settings(max_examples=20)
@given(data=st.data())
def test_the_hash_is_as_specified_whatever_the_batch(declared, keys, data):
    rows = data.draw(st.lists(st.tuples(st.none() | keys, INTEGERS), max_size=6))
    start = data.draw(st.integers(0, len(rows)))
    batch = Schema.of({"key": declared | None, "n": int}).rows_to_batch(rows)[start:]
    assert hash_keys([batch["key"]]).tolist() == [specified(key) for key, _ in rows[start:]]
    assert hash_keys(batch.columns).tolist() == list(map(specified, rows[start:]))


PINNED = {
    0: 0xE220A8397B1DCDAF,  # the first output of SplitMix64 from seed 0
    -1: 0xE4D971771B652C20,
    42: 0xBDD732262FEB6E95,
    2.5: 0x619D3BA34C5DA9E5,
    "": 0xE220A8397B1DCDAF,
    "nathan": 0x5DCA578592DE1374,
    "naïve and rather long": 0xCB6B066D80580A0C,
    b"\x00": 0x6E789E6AA1B965F4,
    None: 0x6A09E667F3BCC908,
}


@pytest.mark.parametrize("seed", ["1", "2"])
def test_pinned_values_hold_under_any_hash_seed(seed):
    script = (
        "import pyarrow as pa; from raystorm.data.keys import hash_keys;"
        f"print([int(hash_keys([pa.array([key])])[0]) for key in {list(PINNED)!a}])"
    )
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == str(list(PINNED.values()))


OTHER_NAN = struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000123))[0]
NOON = dt.datetime(2020, 1, 1, 12, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    "equals",
    [
        [
            (True, None),
            (1, pa.int8()),
            (1, pa.uint64()),
            (1.0, pa.float32()),
            (Decimal("1.0"), None),
        ],
        [(-42, None), (-42, pa.int16()), (-42.0, None), (Decimal(-42), None)],
        [(0.0, None), (-0.0, None), (False, None)],
        [(0.5, None), (0.5, pa.float32()), (Decimal("0.50"), None)],
        [(2**63, pa.uint64()), (2.0**63, None), (Decimal(2**63), None)],
        [(float("nan"), None), (OTHER_NAN, None), (float("nan"), pa.float32())],
        [(None, None), (None, pa.string()), (None, pa.float64())],
        [("é" * 9, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())],
        [("a", None), ("a", pa.dictionary(pa.int8(), pa.string()))],
        [(NOON, pa.timestamp(unit, "+05:30")) for unit in ("s", "ms", "us", "ns")],
        [(NOON.date(), pa.date32()), (NOON.date(), pa.date64())],
        [([1, 2], None), ([1.0, 2.0], pa.list_(pa.float32(), 2))],
    ],
)
def test_equal_keys_hash_alike_across_types_and_beside_nulls(equals):
    alone = {hashes([value], kind)[0] for value, kind in equals}
    beside_null = {hashes([None, value], kind)[1] for value, kind in equals}
    assert len(alone | beside_null) == 1


def test_a_long_column_hashes_as_its_rows_do_and_spreads_evenly():
    words = [f"word number {n}" for n in range(40_000)]
    hashed = hash_keys([pa.array(words)])
    assert hashed[::997].tolist() == list(map(specified, words[::997]))
    sizes = np.bincount(key_groups(hashed), minlength=KEY_GROUPS)
    assert 0.75 < sizes.min() / sizes.mean() < sizes.max() / sizes.mean() < 1.25


@pytest.mark.parametrize("tasks", [1, 3, 100, 128, 129, 300, 1024])
def test_each_task_owns_an_even_range_of_hashes(tasks):
    ranges = [owned_hashes(task, tasks) for task in range(tasks)]
    assert [0, *(each.high + 1 for each in ranges)] == [*(each.low for each in ranges), 2**64]
    for ends in np.array(ranges, np.uint64).T:
        assert owners(ends, tasks).tolist() == list(range(tasks))
    shares = [each.high - each.low + 1 for each in ranges]
    assert max(shares) - min(shares) <= (2**57 if tasks <= KEY_GROUPS else min(shares) / 50)
