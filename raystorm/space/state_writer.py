"""Appends one task's part of a commit to a state, and compacts its key groups as it goes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raystorm.data import batches, overflow
from raystorm.data.folds import Fold
from raystorm.data.keys import KEY_GROUPS, hash_keys, key_groups
from raystorm.space import state_layout as layout
from raystorm.space.records import Change, Delete, Guard, Put, Records
from raystorm.space.state_layout import SegmentKey

# Segments of like size are merged once there are this many, so a row is rewritten about once for
# each eightfold growth of its group.
_FAN_IN = 8
_WRITE_BYTES = 16 << 20
_SAFE_PEAK = 0.99


class StateWriter:
    """Good for one attempt. Once a later one begins, every write raises `GuardError`."""

    def __init__(
        self, records: Records, topology: str, name: str, fold: Fold, fence: bytes
    ) -> None:
        self._records = records
        self._bucket = layout.state_bucket(topology, name)
        self._fold = fold
        self._guard = Guard(layout.main_bucket(topology), layout.FENCE, fence)
        #: No key's sum takes more of its type's range.
        self._peak: float | None = None
        self._measured_peak = 0.0
        #: Each group's segments, oldest first, with their sizes.
        self._segments: dict[int, list[tuple[SegmentKey, int]]] = defaultdict(list)
        for key, size in sorted(records.sizes(self._bucket).items()):
            segment = SegmentKey.parse(key)
            self._segments[segment.group].append((segment, size))

    def may_overflow(self, partial: pa.RecordBatch) -> bool:
        """False if no key's sum can overflow when this is written. Ask before each write."""
        if not (added := overflow.peak(self._fold, partial)):
            return False
        if self._peak is None or self._peak + added >= _SAFE_PEAK > self._measured_peak:
            self._peak = self._measured_peak = max(map(self._peak_of, self._segments), default=0)
        self._peak += added
        return self._peak >= _SAFE_PEAK

    def _peak_of(self, group: int) -> float:
        found = self._records.scan(self._bucket, *layout.prefix_range(f"{group:03}/"))
        segments = [(SegmentKey.parse(key), payload) for key, payload in found]
        parts = layout.decode_segments(segments, self._fold.partial)
        return sum(overflow.peak(self._fold, part) for part in parts)

    def write(self, txid: int, partial: pa.RecordBatch) -> None:
        """`partial` has each key once. Every earlier transaction must be committed."""
        changes: list[Change] = []
        size_bytes = 0
        for group, rows in self._by_group(partial.select(self._fold.partial.names)):
            changes += self._compact(group)
            changes.append(self._put(SegmentKey(group, txid, txid, rows.num_columns), rows))
            size_bytes += sum(size for _, size in self._segments[group][-2:])
            # Nothing is visible before the commit record, so this need not be one write.
            if size_bytes > _WRITE_BYTES:
                self._records.write(changes, guard=self._guard, durable=False)
                changes, size_bytes = [], 0
        if changes:
            self._records.write(changes, guard=self._guard, durable=False)

    def _by_group(self, partial: pa.RecordBatch) -> Iterator[tuple[int, pa.RecordBatch]]:
        keys = [partial[name] for name in self._fold.keys.names]
        groups = key_groups(hash_keys(keys)) if keys else np.zeros(len(partial), np.intp)
        for group, rows in batches.split_by(groups, KEY_GROUPS):
            yield group, partial.take(rows)

    def _put(self, key: SegmentKey, rows: pa.RecordBatch) -> Put:
        payload = batches.encode(rows)
        self._segments[key.group].append((key, payload.size))
        return Put(self._bucket, str(key), payload)

    def _compact(self, group: int) -> list[Change]:
        segments = self._segments[group]
        count = worth_merging([size for _, size in segments])
        if not count:
            return []
        old = [key for key, _ in segments[-count:]]
        payloads = self._records.get(self._bucket, list(map(str, old)))
        if None in payloads:
            # Only a later attempt can have removed them, and this write will be refused.
            return []
        found = [(key, payload) for key, payload in zip(old, payloads, strict=True) if payload]
        parts = layout.decode_segments(found, self._fold.partial)
        rows = batches.concat(parts)
        merged = overflow.condense(self._fold, rows, self._fold.groups_of(rows))
        del segments[-count:]
        put = self._put(SegmentKey(group, old[-1].last, old[0].first, merged.num_columns), merged)
        return [*(Delete(self._bucket, str(key)) for key in old), put]


def worth_merging(sizes: list[int]) -> int:
    """How many of the newest segments to merge, if any."""
    count = total = 0
    for size in reversed(sizes):
        if count >= _FAN_IN and size > total // 2:
            break
        if count and size > 2 * total and len(sizes) < 4 * _FAN_IN:
            break
        count, total = count + 1, total + size
    return count if count >= _FAN_IN else 0
