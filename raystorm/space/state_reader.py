"""Reads a Trident state as of its last commit, from any process, behind a bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches, overflow
from raystorm.data.folds import Fold
from raystorm.data.groups import hashable
from raystorm.data.keys import KEY_GROUPS, Hashes, hash_keys, key_groups
from raystorm.data.overflow import Merged
from raystorm.data.rows import Row
from raystorm.errors import unknown_name
from raystorm.space import state_layout as layout
from raystorm.space.errors import SpaceDamagedError, SpaceError
from raystorm.space.records import Records
from raystorm.space.state_layout import SegmentKey, StateDescription

DEFAULT_CACHE_BYTES = 64 << 20
_MAX_RUNS = 4


class _OvertakenError(Exception):
    """Segments were compacted across the txid being read, so it is out of date."""


@dataclass(slots=True)
class _Run:
    """Cached rows of one key group, from one run of txids, in order of hash."""

    last: int
    batch: pa.RecordBatch
    hashes: Hashes

    @property
    def size_bytes(self) -> int:
        return int(self.batch.nbytes + self.hashes.nbytes)

    def matching(self, hashes: Hashes) -> pa.RecordBatch | None:
        starts = self.hashes.searchsorted(hashes)
        counts = self.hashes.searchsorted(hashes, "right") - starts
        if not counts.any():
            return None
        return self.batch.take(batches.runs(starts, counts))


def state_names(records: Records, topology: str) -> list[str]:
    found = records.scan(layout.main_bucket(topology), *layout.prefix_range(layout.STATES))
    return [key.removeprefix(layout.STATES) for key, _ in found]


class CommittedState:
    """Get one from `Space.state` or `Running.state`. Any thread may use it."""

    def __init__(
        self,
        records: Records,
        topology: str,
        name: str,
        declared: Fold | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        """`declared` gives values the user's own classes; without it records come as dicts."""
        self.topology, self.name = topology, name
        self._records = records
        self._bucket = layout.state_bucket(topology, name)
        self._declared = declared and layout.as_stored(declared)
        self._cache_bytes = cache_bytes
        self._lock = threading.Lock()
        self._description: bytes | None = None
        #: For each cached group: the txid that it is complete up to, and its runs.
        self._cache: OrderedDict[int, tuple[int, list[_Run]]] = OrderedDict()
        self._cached_bytes = 0
        self.fold: Fold
        self.refresh()

    def __repr__(self) -> str:
        return f"<state {self.name!r} of {self.topology!r} {self.fold.result}>"

    def refresh(self) -> int:
        """The txid of the last commit."""
        keys = [layout.COMMITTED, layout.STATES + self.name]
        committed, description = self._records.get(layout.main_bucket(self.topology), keys)
        if description is None:
            known = unknown_name(self.name, state_names(self._records, self.topology))
            raise SpaceError(f"topology {self.topology!r} has no state {self.name!r}, but: {known}")
        if description != self._description:
            described = StateDescription.decode(description)
            if described.is_shelved:
                raise SpaceError(f"state {self.name!r} is the working state of {described.layout}")
            stored = described.fold
            if stored is None:
                raise SpaceError(f"state {self.name!r} is kept outside the space; query it by DRPC")
            self.fold = layout.in_stored_order(self._declared or stored, stored)
            self._description, self._cached_bytes = description, 0
            self._cache.clear()
        return int(committed or 0)

    def get(self, key: Any = ()) -> Row | None:
        """The key's row, or None. A key of several fields is a tuple."""
        return self.get_many([key])[0]

    def get_many(self, keys: Iterable[Any]) -> list[Row | None]:
        batch = self.fold.keys.rows_to_batch(keys)
        stored = self.lookup(batch.columns, batch.num_rows)
        rows, found = self.fold.result.rows(stored.results(self.fold)), stored.found
        return [row if present else None for row, present in zip(rows, found, strict=True)]

    def table(self) -> pa.Table:
        """Every key and its values, all as of one commit."""
        parts = self._consistently(partial(self._finished, "", None))
        return pa.Table.from_batches(parts, self.fold.result.arrow)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """`table` in little memory: each batch is of one commit, but not all of the same one."""
        for group in range(KEY_GROUPS):
            span = layout.prefix_range(f"{group:03}/")
            yield from self._consistently(partial(self._finished, *span))

    def rows(self) -> list[Row]:
        return [row for part in self.table().to_batches() for row in self.fold.result.rows(part)]

    def to_dict(self) -> dict[Any, Any]:
        """Key to value. Where either has one field, it is bare and not a tuple."""
        width = len(self.fold.keys.names)
        return {hashable(_bare(row[:width])): _bare(row[width:]) for row in self.rows()}

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> Merged:
        """The stored partial result for each of `rows` keys, and which of them have one."""
        hashes = hash_keys(keys) if keys else np.zeros(1, np.uint64)
        hashes = np.unique(hashes) if rows > 1 else hashes
        matches = self._consistently(partial(self._matching, hashes))
        return overflow.merge_for(self.fold, keys, rows, self.fold.partial.concat(matches))

    def _consistently(
        self, read: Callable[[int], Iterator[pa.RecordBatch]]
    ) -> list[pa.RecordBatch]:
        with self._lock:
            overtaken_at = None
            while (txid := self.refresh()) != overtaken_at:
                try:
                    return list(read(txid))
                except _OvertakenError:
                    overtaken_at = txid
        # Only committed transactions are compacted, so there had to be a later commit.
        raise SpaceDamagedError(
            f"state {self.name!r} of {self.topology!r} is ahead of its last commit, {txid}; "
            "restore the whole space from one backup"
        )

    def _scan(self, txid: int, start: str, stop: str | None) -> list[tuple[SegmentKey, bytes]]:
        found = [(SegmentKey.parse(k), v) for k, v in self._records.scan(self._bucket, start, stop)]
        if any(key.first <= txid < key.last for key, _ in found):
            raise _OvertakenError
        return [(key, payload) for key, payload in found if key.last <= txid]

    def _finished(self, start: str, stop: str | None, txid: int) -> Iterator[pa.RecordBatch]:
        for _, segments in groupby(self._scan(txid, start, stop), lambda found: found[0].group):
            rows = batches.concat(layout.decode_segments(segments, self.fold.partial))
            yield overflow.merge_each(self.fold, rows, self.fold.groups_of(rows)).results(self.fold)

    def _merged(self, parts: list[pa.RecordBatch]) -> pa.RecordBatch:
        if len(parts) == 1:
            return parts[0]
        rows = batches.concat(parts)
        return overflow.condense(self.fold, rows, self.fold.groups_of(rows))

    def _matching(self, hashes: Hashes, txid: int) -> Iterator[pa.RecordBatch]:
        """Rows with these hashes, oldest first. They are sorted, and so come group by group."""
        groups = key_groups(hashes)
        bounds = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(hashes)]
        for start, stop in pairwise(bounds):
            for run in self._runs(int(groups[start]), txid) if start < stop else ():
                if (match := run.matching(hashes[start:stop])) is not None:
                    yield match

    def _runs(self, group: int, txid: int) -> list[_Run]:
        seen, runs = self._cache.get(group, (0, []))
        if seen < txid:
            _, stop = layout.prefix_range(f"{group:03}/")
            since, kept = seen, list(runs)
            fresh = self._scan(txid, f"{group:03}/{since + 1:016}", stop)
            while fresh and fresh[0][0].first <= since:
                # A compaction, which overlaps what is cached. Read that part again too.
                while kept and kept[-1].last >= fresh[0][0].first:
                    kept.pop()
                since = kept[-1].last if kept else 0
                fresh = self._scan(txid, f"{group:03}/{since + 1:016}", stop)
            updated = self._extended(kept, fresh)
            self._cached_bytes += sum(r.size_bytes for r in updated) - sum(
                r.size_bytes for r in runs
            )
            self._cache[group] = txid, (runs := updated)
        if group in self._cache:
            self._cache.move_to_end(group)
        while self._cached_bytes > self._cache_bytes:
            _, (_, evicted) = self._cache.popitem(last=False)
            self._cached_bytes -= sum(run.size_bytes for run in evicted)
        return runs

    def _extended(self, runs: list[_Run], fresh: list[tuple[SegmentKey, bytes]]) -> list[_Run]:
        if not fresh:
            return runs
        parts = layout.decode_segments(fresh, self.fold.partial)
        runs = list(runs)
        # Take in each earlier run that is not much larger, which keeps their number logarithmic.
        while runs and (len(runs) >= _MAX_RUNS or len(runs[-1].batch) <= 4 * sum(map(len, parts))):
            parts.insert(0, runs.pop().batch)
        batch = self._merged(parts)
        keys = [batch[name] for name in self.fold.keys.names]
        hashes = hash_keys(keys) if keys else np.zeros(len(batch), np.uint64)
        order = np.argsort(hashes, kind="stable")
        return [*runs, _Run(fresh[-1][0].last, batch.take(order), hashes[order])]


def _bare(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values
