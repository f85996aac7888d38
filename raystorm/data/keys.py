"""The key hash, and the ranges of it that deal keys to tasks.

Stored state depends on these values, so they never change. All arithmetic is modulo 2**64, and
`mix` is the SplitMix64 finaliser.

- A whole number in [-2**63, 2**64), be it bool, int, float or Decimal, hashes to
  `mix(n + GOLDEN)`. Any other float hashes as its bits do, and any other Decimal as its nearest
  float does.
- A date is its day number; a time, timestamp or duration is its count of microseconds.
- Text is its UTF-8 bytes. Bytes are cut into little-endian 64-bit words `w[j]`, padded with
  zeros, and hash to `mix((length + 1) * GOLDEN + sum(mix(w[j]) * (2 * j + 1)))`.
- A list hashes likewise from its items' hashes, and a dict with every factor 1.
- Several fields, or a record, fold as `h = mix(h * GOLDEN + next)`, starting from the first.
- Null and NaN each hash to a constant.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.batches import Indices
from raystorm.data.codecs import ObjectType, map_entries

Hashes = npt.NDArray[np.uint64]

#: Up to this many tasks, each owns whole *key groups*, which are the shards of a user's own state.
KEY_GROUPS = 128
GROUP_SHIFT = np.uint64(57)
#: The bits of a hash that can have a say in which task owns it.
_OWNER_BITS = 16
OWNER_MASK = np.uint64(2**64 - 2 ** (64 - _OWNER_BITS))

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6A09E667F3BCC908)
_NAN = np.uint64(0xBB67AE8584CAA73B)
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_MICROSECONDS = {"s": 1_000_000, "ms": 1_000, "us": 1}
# Temporaries of this many rows stay in the processor's cache.
_BLOCK_ROWS = 1 << 14


class HashRange(NamedTuple):
    """Both ends are included."""

    low: int = 0
    high: int = 2**64 - 1

    def __str__(self) -> str:
        return f"{self.low:016x}-{self.high:016x}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*(int(end, 16) for end in text.split("-")))

    def overlaps(self, low: int, high: int) -> bool:
        return low <= self.high and self.low <= high


def hash_keys(columns: Sequence[pa.Array]) -> Hashes:
    """One hash per row. Keys that are equal in Python have the same hash."""
    hashes = _hash_column(columns[0])
    for column in columns[1:]:
        hashes = _mix(hashes * _GOLDEN + _hash_column(column))
    return hashes


def key_hashes(columns: Sequence[pa.Array], rows: int) -> Hashes:
    """`hash_keys`, where a key may have no fields."""
    return hash_keys(columns) if columns else np.zeros(rows, np.uint64)


def owners(hashes: Hashes, task_count: int) -> Indices:
    """The task that owns each hash. A task owns one range of them."""
    bits = _deciding_bits(task_count)
    return (hashes >> np.uint64(64 - bits)).view(np.int64) * task_count >> bits


def owned_hashes(task_index: int, task_count: int) -> HashRange:
    bits = _deciding_bits(task_count)
    start, stop = (-(-(index << bits) // task_count) for index in (task_index, task_index + 1))
    return HashRange(start << 64 - bits, (stop << 64 - bits) - 1)


def _deciding_bits(task_count: int) -> int:
    return 64 - int(GROUP_SHIFT) if task_count <= KEY_GROUPS else _OWNER_BITS


def key_groups(hashes: Hashes) -> Indices:
    return (hashes >> GROUP_SHIFT).astype(np.intp)


def is_hashable(kind: pa.DataType) -> bool:
    """False where the type holds `object` values, whose pickles may differ when they are equal."""
    members = (kind.field(index).type for index in range(kind.num_fields))
    return not isinstance(kind, ObjectType) and all(map(is_hashable, members))


def _mix(words: Hashes) -> Hashes:
    """Scramble in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def _hash_column(column: pa.Array) -> Hashes:
    if column.type in (pa.string_view(), pa.binary_view()):
        column = column.cast(pa.large_binary())
    if column.null_count or not len(column):
        hashes = np.full(len(column), _NULL)
        if column.null_count < len(column):
            present = column.is_valid().to_numpy(zero_copy_only=False)
            hashes[present] = _hash_column(column.drop_null())
        return hashes
    if len(column) > _BLOCK_ROWS:
        starts = range(0, len(column), _BLOCK_ROWS)
        return np.concatenate([_hash_column(column.slice(start, _BLOCK_ROWS)) for start in starts])
    return _hash_present(column)


def _hash_present(column: pa.Array) -> Hashes:
    kind, types = column.type, pa.types
    if types.is_string(kind) or types.is_binary(kind):
        return _hash_bytes(column, np.int32)
    if types.is_integer(kind) or types.is_boolean(kind):
        return _hash_integers(column.to_numpy(zero_copy_only=False))
    if types.is_floating(kind):
        return _hash_floats(column.to_numpy().astype(np.float64))
    if types.is_temporal(kind):
        return _hash_integers(_clock_counts(column))
    if types.is_decimal(kind):
        encoded = column.dictionary_encode()
        distinct = np.concatenate(list(map(_hash_decimal, encoded.dictionary.to_pylist())))
        return distinct[encoded.indices.to_numpy()]
    if types.is_dictionary(kind):
        return _hash_column(column.dictionary_decode())
    if types.is_struct(kind):
        return hash_keys(column.flatten())
    if types.is_map(kind):
        entries = map_entries(column)
        lengths = pc.list_value_length(entries).to_numpy()
        return _seal(_sums(_hash_column(entries.flatten()), lengths, ordered=False), lengths)
    if types.is_nested(kind):
        lengths = pc.list_value_length(column).to_numpy()
        return _seal(_sums(_hash_column(column.flatten()), lengths, ordered=True), lengths)
    return _hash_bytes(column.cast(pa.large_binary()), np.int64)


def _hash_integers(values: npt.NDArray[Any]) -> Hashes:
    return _mix(values.astype(np.uint64) + _GOLDEN)


def _hash_floats(values: npt.NDArray[np.float64]) -> Hashes:
    words = values.view(np.uint64).copy()
    with np.errstate(invalid="ignore"):
        whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    magnitudes = np.abs(values[whole]).astype(np.uint64)
    words[whole] = np.where(values[whole] < 0, -magnitudes, magnitudes)
    hashes = _hash_integers(words)
    hashes[np.isnan(values)] = _NAN
    return hashes


def _hash_decimal(value: Decimal) -> Hashes:
    if value == value.to_integral_value() and -(2**63) <= value < 2**64:
        return _hash_integers(np.array([int(value) % 2**64], np.uint64))
    return _hash_floats(np.array([float(value)]))


def _clock_counts(column: pa.Array) -> npt.NDArray[np.int64]:
    kind = column.type
    raw = column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    counts: npt.NDArray[np.int64] = raw.to_numpy().astype(np.int64)
    if pa.types.is_date(kind):
        return counts // 86_400_000 if pa.types.is_date64(kind) else counts
    return counts // 1_000 if kind.unit == "ns" else counts * _MICROSECONDS[kind.unit]


def _hash_bytes(column: pa.Array, offset_type: type[np.integer[Any]]) -> Hashes:
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(offset_buffer, offset_type, column.offset + len(column) + 1)
    offsets = offsets[column.offset :].astype(np.intp)
    size = int(offsets[-1] - offsets[0])
    padded = np.zeros(size + 8, np.uint8)
    if size:
        padded[:size] = np.frombuffer(data, np.uint8, size, int(offsets[0]))
    # Entry i of this view is the word that starts at byte i.
    word_at = np.ndarray((size + 1,), "<u8", padded, strides=(1,))
    starts, lengths = offsets[:-1] - offsets[0], offsets[1:] - offsets[:-1]

    sums = _mix(word_at[starts] & _BYTE_MASKS.take(lengths, mode="clip"))
    if len(long := np.flatnonzero(lengths > 8)):
        counts = (lengths[long] - 1) >> 3
        firsts = np.cumsum(counts) - counts
        position = np.arange(1, firsts[-1] + counts[-1] + 1) - np.repeat(firsts, counts)
        words = word_at[np.repeat(starts[long], counts) + 8 * position]
        words[firsts + counts - 1] &= _BYTE_MASKS[lengths[long] - 8 * counts]
        sums[long] += np.add.reduceat(_mix(words) * (2 * position + 1).view(np.uint64), firsts)
    return _seal(sums, lengths)


def _sums(items: Hashes, lengths: Indices, *, ordered: bool) -> Hashes:
    ends = np.cumsum(lengths)
    if ordered:
        position = np.arange(len(items)) - np.repeat(ends - lengths, lengths)
        items = items * (2 * position + 1).astype(np.uint64)
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items, dtype=np.uint64)])
    return running[ends] - running[ends - lengths]


def _seal(sums: Hashes, lengths: Indices) -> Hashes:
    return _mix((lengths + 1).astype(np.uint64) * _GOLDEN + sums)
