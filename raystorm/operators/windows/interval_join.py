"""The step that joins two streams by key, within an interval around each row's own time."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices, Mask
from raystorm.data.groups import Groups
from raystorm.data.schema import Schema
from raystorm.data.sorting import ordering
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.entries import TIME, by_key, combined, numbers, with_columns
from raystorm.operators.windows.keyed import Keyed
from raystorm.operators.windows.kinds import Interval
from raystorm.operators.windows.sorted_blocks import DUE
from raystorm.operators.windows.summaries import IS_RIGHT, Pairs
from raystorm.operators.windows.times import Micros

_MATCHED = "__matched"


@dataclass(kw_only=True)
class IntervalJoin(Keyed):
    """A row is stored until no partner can come. A pair is made when its later row is reached."""

    summary: Pairs
    interval: Interval

    def describe(self) -> str:
        return f"{self.summary.how} join within {self.interval}"

    def _layout(self) -> str:
        return f"a join within {self.interval}"

    def _stored_columns(self) -> Schema:
        return combined(self.summary.payload, numbers(TIME), Schema.of({_MATCHED: bool}))

    def _process(
        self, scope: Scope, stored: pa.RecordBatch, fresh: pa.RecordBatch, watermark: int
    ) -> Generator[pa.RecordBatch, None, pa.RecordBatch]:
        fresh = with_columns(fresh, {_MATCHED: np.zeros(len(fresh), bool)})
        entries = batches.concat([stored, fresh.select(stored.schema.names)])
        keys, times = by_key(entries, self.keys.names), entries[TIME].to_numpy()
        is_right = entries[IS_RIGHT].to_numpy(zero_copy_only=False)
        is_fresh = np.arange(len(entries)) >= len(stored)
        matched = entries[_MATCHED].to_numpy(zero_copy_only=False, writable=True)
        seeks = ~is_right & self.summary.joinable(entries)
        for ours, theirs in (
            (seeks & is_fresh, is_right),
            (seeks & ~is_fresh, is_right & is_fresh),
        ):
            if ours.any() and theirs.any():
                lefts, rights, starts, counts = self._partners(keys, times, ours, theirs)
                matched[lefts[counts > 0]] = True
                edges = len(rights) + 1
                depth = np.bincount(starts, minlength=edges) - np.bincount(
                    starts + counts, None, edges
                )
                matched[rights[np.cumsum(depth[:-1]) > 0]] = True
                pairs = self.summary.paired(entries, lefts, rights, starts, counts)
                yield from self._with_keys(entries, pairs)
        dues = times + np.where(is_right, self.interval.before, self.interval.after) + 1
        is_over = dues <= watermark
        reported = np.where(
            is_right, self.summary.keeps(right=True), self.summary.keeps(right=False)
        )
        alone = self.summary.alone(entries, np.flatnonzero(is_over & ~matched & reported))
        yield from self._with_keys(entries, iter([alone]))
        return with_columns(entries, {_MATCHED: matched, DUE: dues}).filter(~is_over)

    def _partners(
        self, keys: Groups, times: Micros, ours: Mask, theirs: Mask
    ) -> tuple[Indices, Indices, Indices, Indices]:
        """Left rows, right rows, and where each left one's partners start and how many they are."""
        lefts, rights = (_in_order(np.flatnonzero(side), times) for side in (ours, theirs))
        # A right row's rank in time stands for its time, so that key and time fit one number.
        right_times, width = times[rights], len(rights)
        lows = right_times.searchsorted(times[lefts] - self.interval.before)
        highs = right_times.searchsorted(times[lefts] + self.interval.after, "right")
        ranks, _ = Groups(keys.ids[rights], keys.count, []).members()
        places = keys.ids[rights][ranks].astype(np.int64) * width + ranks
        order, _ = Groups(keys.ids[lefts], keys.count, []).members()
        bases = keys.ids[lefts][order].astype(np.int64) * width
        starts = places.searchsorted(bases + lows[order])
        return (
            lefts[order],
            rights[ranks],
            starts,
            places.searchsorted(bases + highs[order]) - starts,
        )

    def _with_keys(
        self, entries: pa.RecordBatch, results: Iterator[tuple[pa.RecordBatch, Indices]]
    ) -> Iterator[pa.RecordBatch]:
        for batch, rows in results:
            yield with_columns(batch, {key: entries[key].take(rows) for key in self.keys.names})


def _in_order(rows: Indices, times: Micros) -> Indices:
    return rows[ordering(times[rows])]
