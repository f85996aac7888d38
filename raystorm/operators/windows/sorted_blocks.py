"""Two ways to keep rows on a shelf: by the time when they are due, and by the hash of their key.

In both, a commit's work follows what it adds or takes. Merging adds a logarithmic factor.
"""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.keys import Hashes
from raystorm.data.schema import Schema
from raystorm.data.sorting import changes, ordering
from raystorm.engine.transactions.protocol import LATEST
from raystorm.space.shelf import Block, Shelf

DUE, HASH = "__due", "__hash"
#: When an empty timeline is due: after everything else.
NOTHING_DUE = LATEST + 1

BLOCK_BYTES = 2 << 20
#: About as much as is worked on at a time.
CHUNK_BYTES = 16 << 20
_MAX_MERGED_BYTES = 128 << 20
# A run is merged with the newer ones once its rows are at most this many times their weight.
_RUN_RATIO = 3
_FAN_IN = 8


class _SortedBlocks:
    _column: str

    def __init__(self, shelf: Shelf, schema: Schema, blocks: list[Block]) -> None:
        self._shelf, self._schema = shelf, schema
        #: Oldest first.
        self.blocks = list(blocks)

    def _read(self, block: Block) -> pa.RecordBatch:
        return self._shelf.read(block, self._schema.arrow)

    def _shelve(self, batch: pa.RecordBatch, run: str | None = None) -> list[Block]:
        """Sort it, keeping the order of equal values, and cut it only between different ones."""
        values = batch[self._column].to_numpy()
        if (values[1:] < values[:-1]).any():
            order = ordering(values)
            batch, values = batch.take(order), values[order]
        stride = max(len(batch) * BLOCK_BYTES // max(batch.nbytes, 1), 1)
        samples = values[stride::stride]
        # A value that fills a block gets one to itself.
        cuts = [values.searchsorted(samples), values.searchsorted(_repeated(samples), "right")]
        blocks = []
        for start, stop in pairwise(sorted({0, *np.concatenate(cuts).tolist(), len(batch)})):
            low, high = int(values[start]), int(values[stop - 1])
            blocks.append(self._shelf.add(batch[start:stop], low, high, run))
            run = blocks[-1].run
        return blocks


class Timeline(_SortedBlocks):
    """Rows that wait for their time. Of those due together, the first in is the first out."""

    _column = DUE

    @property
    def next_due(self) -> int:
        return min((block.low for block in self.blocks), default=NOTHING_DUE)

    def put(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self.blocks += self._shelve(batch.select(self._schema.names))

    def reach(self, until: int, chunks: float = 1) -> int:
        """The furthest time, up to `until`, to which it can be taken in one go."""
        size_bytes = 0
        for block in sorted(self.blocks, key=attrgetter("high")):
            size_bytes += block.size_bytes
            if size_bytes >= chunks * CHUNK_BYTES or block.high >= until:
                return min(block.high, until)
        return until

    def take(self, until: int) -> pa.RecordBatch:
        """Remove the rows that are due at `until` or before."""
        taken, kept = [], []
        for block in self.blocks:
            if block.low > until:
                kept.append(block)
                continue
            dues = (batch := self._read(block))[DUE].to_numpy()
            count = int(dues.searchsorted(until, "right"))
            taken.append(batch.slice(0, count))
            if count < len(batch):
                kept.append(block._replace(low=int(dues[count]), skip=block.skip + count))
            else:
                self._shelf.release(block)
        self.blocks = kept
        return self._schema.concat(taken)

    def tidy(self, condense: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None) -> None:
        """Merge the newest small blocks and, if that condenses them, those due at one time."""
        large = [i for i, block in enumerate(self.blocks) if block.size_bytes > BLOCK_BYTES // 2]
        self._merge(self.blocks[large[-1] + 1 if large else 0 :], condense)
        if condense is not None:
            single = [b for b in self.blocks if b.low == b.high and b.size_bytes > BLOCK_BYTES // 2]
            for _, blocks in groupby(sorted(single, key=attrgetter("low")), attrgetter("low")):
                self._merge(list(blocks), condense)

    def _merge(
        self, blocks: list[Block], condense: Callable[[pa.RecordBatch], pa.RecordBatch] | None
    ) -> None:
        count = worth_merging([block.size_bytes for block in blocks])
        merged = blocks[len(blocks) - count :]
        if merged and sum(block.size_bytes for block in merged) <= _MAX_MERGED_BYTES:
            batch = batches.concat(list(map(self._read, merged)))
            self.blocks = [block for block in self.blocks if block not in merged]
            for block in merged:
                self._shelf.release(block)
            self.put(condense(batch) if condense else batch)


class KeyedRows(_SortedBlocks):
    """For each hash, the rows last stored. Keys that share a hash are read and written together.

    The newest run that has a hash has all of its rows, or one that is due never to say it has none.
    """

    _column = HASH

    def get(self, hashes: Hashes) -> pa.RecordBatch:
        """The rows for some hashes, which are sorted and distinct."""
        found, missing = [], hashes
        for run in reversed(self._runs()):
            is_missing = np.ones(len(missing), bool)
            for block in run:
                first = int(missing.searchsorted(np.uint64(block.low)))
                wanted = missing[first : missing.searchsorted(np.uint64(block.high), "right")]
                if len(wanted):
                    stored = (batch := self._read(block))[HASH].to_numpy()
                    starts = stored.searchsorted(wanted)
                    counts = stored.searchsorted(wanted, "right") - starts
                    is_missing[first : first + len(wanted)] = counts == 0
                    found.append(batch.take(batches.runs(starts, counts)))
            missing = missing[is_missing]
        return _living(self._schema.concat(found))

    def put(self, rows: pa.RecordBatch, emptied: Hashes, replaces: int) -> None:
        """These hashes, which had so many rows, now have these rows or none."""
        if len(emptied):
            given = {HASH: pa.array(emptied), DUE: pa.array(np.full(len(emptied), NOTHING_DUE))}
            fields = self._schema.arrow
            columns = [given.get(f.name) or pa.nulls(len(emptied), f.type) for f in fields]
            rows = batches.concat([rows, pa.RecordBatch.from_arrays(columns, schema=fields)])
        if len(rows):
            self.blocks += [block._replace(replaces=replaces) for block in self._shelve(rows)]
            self._tidy()

    def _runs(self) -> list[list[Block]]:
        return [list(blocks) for _, blocks in groupby(self.blocks, attrgetter("run"))]

    def _tidy(self) -> None:
        runs = self._runs()
        merged = [runs.pop()]
        while runs and _rows_in(runs[-1]) <= _RUN_RATIO * sum(map(_weight_of, merged)):
            merged.append(runs.pop())
        if len(merged) == 1:
            return
        blocks: list[Block] = []
        for batch in self._newest(merged):
            # With nothing older left, there is no need to remember what was emptied.
            if len(kept := batch if runs else _living(batch)):
                blocks += self._shelve(kept, blocks[0].run if blocks else None)
        for block in (block for run in merged for block in run):
            self._shelf.release(block)
        dropped = sum(map(_rows_in, merged)) - _rows_in(blocks)
        replaces = max(sum(run[0].replaces for run in merged) - dropped, 0) if runs else 0
        self.blocks = [block for run in runs for block in run]
        self.blocks += [block._replace(replaces=replaces) for block in blocks]

    def _newest(self, runs: list[list[Block]]) -> Iterator[pa.RecordBatch]:
        """Each hash's rows in the first run that has it, in order, a chunk at a time."""
        ranked = [(rank, block) for rank, run in enumerate(runs) for block in run]
        highs = sorted(block.high for _, block in ranked)
        stride, low = CHUNK_BYTES // BLOCK_BYTES, 0
        for high in sorted({*highs[stride::stride], highs[-1]}):
            parts = [
                (rank, _between(self._read(block), low, high))
                for rank, block in ranked
                if block.low <= high and block.high >= low
            ]
            batch = batches.concat([part for _, part in parts])
            order = np.argsort(hashes := batch[HASH].to_numpy(), kind="stable")
            ranks = np.repeat([rank for rank, _ in parts], [len(p) for _, p in parts])[order]
            is_first = changes(hashes[order])
            yield batch.take(order[ranks == ranks[is_first][np.cumsum(is_first) - 1]])
            low = high + 1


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


def _repeated(values: batches.Indices) -> batches.Indices:
    return values[~changes(values)]


def _between(batch: pa.RecordBatch, low: int, high: int) -> pa.RecordBatch:
    hashes = batch[HASH].to_numpy()
    return batch[
        hashes.searchsorted(np.uint64(low)) : hashes.searchsorted(np.uint64(high), "right")
    ]


def _living(batch: pa.RecordBatch) -> pa.RecordBatch:
    is_alive = batch[DUE].to_numpy() != NOTHING_DUE
    return batch if is_alive.all() else batch.filter(is_alive)


def _rows_in(run: list[Block]) -> int:
    return sum(block.rows for block in run)


def _weight_of(run: list[Block]) -> int:
    return max(_rows_in(run), run[0].replaces)
