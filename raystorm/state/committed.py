"""Reads a Trident state as of its last commit, from any process, behind a bounded cache."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from raystorm.data import overflow
from raystorm.data.batches import Mask
from raystorm.data.folds import Fold
from raystorm.data.groups import hashable
from raystorm.data.keys import HashRange
from raystorm.data.rows import Row
from raystorm.errors import unknown_name
from raystorm.space import state_layout as layout
from raystorm.space.errors import SpaceDamagedError, SpaceError
from raystorm.space.records import Records
from raystorm.space.state_layout import StateDescription
from raystorm.state.aggregates import VALUES, by_key, counting, look_up, stored_schema
from raystorm.state.blocks import DEFAULT_CACHE_BYTES, BlockGoneError, BlockReader, hash_ranges
from raystorm.state.runs import Run, RunReader
from raystorm.state.store import blocks_of, read_manifest

_BATCH_BYTES = 8 << 20

Result = TypeVar("Result")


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
        cache_bytes: float = DEFAULT_CACHE_BYTES,
    ) -> None:
        """`declared` gives values the user's own classes; without it records come as dicts."""
        self.topology, self.name = topology, name
        self._records = records
        self._declared = declared and layout.as_stored(declared)
        self._cache_bytes = cache_bytes
        self._lock = threading.Lock()
        self._description: bytes | None = None
        #: The txid for which the manifest was last read.
        self._txid: int | None = None
        self._runs: list[Run] = []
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
            self._stored = counting(self.fold)
            bucket = layout.blocks_bucket(self.topology, described.id)
            self._blocks = BlockReader(self._records, bucket, self._cache_bytes)
            self._description, self._txid = description, None
        return int(committed or 0)

    def get(self, key: Any = ()) -> Row | None:
        """The key's row, or None. A key of several fields is a tuple."""
        return self.get_many([key])[0]

    def get_many(self, keys: Iterable[Any]) -> list[Row | None]:
        batch = self.fold.keys.rows_to_batch(keys)
        results, found = self.lookup(batch.columns, batch.num_rows)
        rows = self.fold.result.rows(results)
        return [row if present else None for row, present in zip(rows, found, strict=True)]

    def table(self) -> pa.Table:
        """Every key and its values, all as of one commit."""
        # It keeps all that it reads, so after a compaction it has only the new blocks to fetch.
        whole = CommittedState(self._records, self.topology, self.name, self._declared, math.inf)
        parts, self.fold = whole._consistently(whole._everything), whole.fold
        return pa.Table.from_batches(parts, self.fold.result.arrow)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """`table` in little memory: each batch is of one commit, but not all of the same one."""
        for hashes in self._consistently(lambda runs: hash_ranges(runs.blocks, _BATCH_BYTES)):
            if len(batch := self._consistently(partial(self._results, hashes))):
                yield batch

    def rows(self) -> list[Row]:
        return [row for part in self.table().to_batches() for row in self.fold.result.rows(part)]

    def to_dict(self) -> dict[Any, Any]:
        """Key to value. Where either has one field, it is bare and not a tuple."""
        width = len(self.fold.keys.names)
        return {hashable(_bare(row[:width])): _bare(row[width:]) for row in self.rows()}

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> tuple[pa.RecordBatch, Mask]:
        """The results for each of `rows` keys, and which of them have any."""
        merged = self._consistently(lambda runs: look_up(runs, self._stored, keys, rows))
        return merged.results(self._stored), merged.found

    def _consistently(self, read: Callable[[RunReader], Result]) -> Result:
        """Read the last commit, and start again if a later one deletes a block meanwhile."""
        with self._lock:
            failure, failed_at = None, None
            while (version := (self.refresh(), self._description)) != failed_at:
                if version[0] != self._txid:
                    self._read_manifest()
                    self._txid = version[0]
                try:
                    return read(self._reader)
                except BlockGoneError as error:
                    failure, failed_at = error, version
        raise SpaceDamagedError(
            f"state {self.name!r} of {self.topology!r} is damaged: {failure}; restore the whole "
            "space from one backup"
        )

    def _read_manifest(self) -> None:
        manifest = read_manifest(self._records, self._blocks.bucket, self._runs)
        runs = [run for key, run in manifest.items() if key.part == VALUES]
        kept = blocks_of(set(runs) - set(self._runs))
        dropped = blocks_of(set(self._runs) - set(runs))
        self._blocks.forget(block for name, block in dropped.items() if name not in kept)
        self._runs, self._reader = runs, RunReader(self._blocks, stored_schema(self._stored), runs)

    def _everything(self, runs: RunReader) -> list[pa.RecordBatch]:
        # The newest blocks are the first to be deleted, so they are the first to be fetched.
        for block in sorted(runs.blocks, reverse=True):
            self._blocks.read([block], stored_schema(self._stored), HashRange())
        return [self._results(hashes, runs) for hashes in hash_ranges(runs.blocks, _BATCH_BYTES)]

    def _results(self, hashes: HashRange, runs: RunReader) -> pa.RecordBatch:
        fold, rows = self._stored, runs.scan(hashes)
        return overflow.merge_each(fold, rows, by_key(rows, fold.keys.names)).results(fold)


def _bare(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values
