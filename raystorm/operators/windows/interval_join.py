"""The step that joins two streams by key, within an interval around each row's own time.

Each side's rows are stored until no partner can come, and a pair is made when its later row is
reached. A row looks only at the other side's stored rows, and is never written again, so a busy key
costs as much as its rows and its pairs.

An outer join also keeps each row that has no partner yet on a timeline, until its interval ends. It
has found one by then if the other side's latest row for its key is within the interval.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices, Mask
from raystorm.data.groups import Groups
from raystorm.data.keys import Hashes
from raystorm.data.sorting import distinct, ordering
from raystorm.operators.persist import Work
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.kinds import Interval
from raystorm.operators.windows.summaries import IS_RIGHT, Pairs
from raystorm.operators.windows.timed import Part, Shape, Timed
from raystorm.operators.windows.times import Micros
from raystorm.space import schemas
from raystorm.state.blocks import DUE, HASH, BlockWriter, sorted_by
from raystorm.state.entries import (
    HASH_AND_DUE,
    TIME,
    by_key,
    combined,
    greatest,
    numbers,
    with_columns,
)
from raystorm.state.runs import Parts, Runs
from raystorm.state.timeline import Timeline, in_chunks

#: Left rows, right rows, and where each left one's partners start and how many they are.
_Partners = tuple[Indices, Indices, Indices, Indices]


@dataclass(kw_only=True)
class IntervalJoin(Timed):
    summary: Pairs
    interval: Interval

    def describe(self) -> str:
        return f"{self.summary.how} join within {self.interval}"

    def _layout(self) -> str:
        return f"a join within {self.interval}"

    def _shape(self) -> Shape:
        return "interval", numbers(), ()

    def _mount(self, writer: BlockWriter, saved: Parts) -> list[Part]:
        entry = combined(self.keys, self.summary.payload, numbers(TIME), HASH_AND_DUE)
        brief = entry.select([*self.keys.names, IS_RIGHT, TIME, HASH, DUE])
        self._waiting = Timeline(writer, entry, "waiting", saved)
        self._unmatched = Timeline(writer, entry, "unmatched", saved)
        self._lefts = Runs(writer, entry, "lefts", saved)
        self._rights = Runs(writer, entry, "rights", saved)
        self._latest = Runs(writer, brief, "latest", saved, self._latest_of)
        return [self._waiting, self._unmatched, self._lefts, self._rights, self._latest]

    def _admit(self, entries: pa.RecordBatch, given: pa.RecordBatch) -> None:
        # Rows of the watermark's own time may still come.
        self._waiting.add(with_columns(entries, {DUE: entries[TIME].to_numpy() + 1}))

    def _advance(self, scope: Scope, watermark: int) -> Work:
        timelines = self._waiting, self._unmatched
        while self._next_due() <= watermark:
            until = min(timeline.reach(watermark) for timeline in timelines)
            for fresh, unmatched in in_chunks(*(timeline.take(until) for timeline in timelines)):
                yield from self._step(sorted_by(fresh, DUE), unmatched, until)
            yield from self._expire(until)
        yield from self._expire(watermark)

    def _expire(self, watermark: int) -> Work:
        for runs in (self._lefts, self._rights, self._latest):
            yield from runs.compact(expired_until=watermark)

    def _next_due(self) -> int:
        return min(self._waiting.next_due, self._unmatched.next_due)

    def _step(self, fresh: pa.RecordBatch, unmatched: pa.RecordBatch, watermark: int) -> Work:
        """Join fresh rows, and report the rows whose interval has ended with no partner."""
        before, after = self.interval.before, self.interval.after
        is_right, times = _is_right(fresh), fresh[TIME].to_numpy()
        dues = times + np.where(is_right, before, after) + 1
        fresh, is_over = with_columns(fresh, {DUE: dues}), dues <= watermark
        is_lonely = ~(yield from self._pair(fresh)) & self._is_reported(is_right)
        ended = [self._still_unmatched(unmatched, fresh), fresh.filter(is_lonely & is_over)]
        for rows in filter(len, ended):
            yield from self._with_keys(rows, iter([self.summary.alone(rows, np.arange(len(rows)))]))
        self._unmatched.add(fresh.filter(is_lonely & ~is_over))
        is_joinable = self.summary.joinable(fresh)
        self._lefts.add(fresh.filter(is_joinable & ~is_over & ~is_right))
        self._rights.add(fresh.filter(is_joinable & ~is_over & is_right))
        # Until the last of the rows that it could be a partner of is due.
        dues = times + before + after + 1
        is_wanted = is_joinable & self._is_reported(~is_right) & (dues > watermark)
        latest = with_columns(fresh, {DUE: dues}).select(self._latest.schema.names)
        self._latest.add(self._latest_of(latest.filter(is_wanted)))

    def _pair(self, fresh: pa.RecordBatch) -> Generator[pa.RecordBatch, None, Mask]:
        """Yield the pairs that have a fresh row, and return which fresh rows are in any."""
        is_right = _is_right(fresh)
        lefts = self._stored_partners(self._lefts, fresh, is_right)
        rights = self._stored_partners(self._rights, fresh, ~is_right)
        entries = batches.concat([lefts, rights, schemas.project(fresh, lefts.schema)])
        keys, times = by_key(entries, self.keys.names), entries[TIME].to_numpy()
        is_right, is_fresh = _is_right(entries), np.arange(len(entries)) >= len(lefts) + len(rights)
        seeks, matched = ~is_right & self.summary.joinable(entries), np.zeros(len(entries), bool)
        for ours, theirs in (
            (seeks & is_fresh, is_right),
            (seeks & ~is_fresh, is_right & is_fresh),
        ):
            if ours.any() and theirs.any():
                partners = self._partners(keys, times, ours, theirs)
                matched[_paired_rows(partners)] = True
                yield from self._with_keys(entries, self.summary.paired(entries, *partners))
        return matched[is_fresh]

    def _stored_partners(self, side: Runs, fresh: pa.RecordBatch, seeks: Mask) -> pa.RecordBatch:
        """At least those of the side's stored rows that are within a seeking row's interval."""
        if not seeks.any():
            return side.schema.empty()
        times, width = fresh[TIME].to_numpy()[seeks], self.interval.before + self.interval.after
        # A partner is due once the seeking row's time has passed, and at most so long after.
        return side.reader.get(_hashes(fresh, seeks), (times[0] + 1, times[-1] + width + 1))

    def _still_unmatched(self, unmatched: pa.RecordBatch, fresh: pa.RecordBatch) -> pa.RecordBatch:
        if not len(unmatched):
            return unmatched
        latest = self._latest.reader.get(_hashes(unmatched, np.ones(len(unmatched), bool)))
        entries = batches.concat(
            [schemas.project(b, latest.schema) for b in (unmatched, fresh, latest)]
        )
        keys, is_right = by_key(entries, self.keys.names), _is_right(entries)
        seeks, matched = ~is_right & self.summary.joinable(entries), np.zeros(len(entries), bool)
        if seeks.any() and is_right.any():
            partners = self._partners(keys, entries[TIME].to_numpy(), seeks, is_right)
            matched[_paired_rows(partners)] = True
        return unmatched.filter((~matched & self._is_reported(is_right))[: len(unmatched)])

    def _latest_of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """The last row for each key and side."""
        groups = by_key(rows, [*self.keys.names, IS_RIGHT])
        return rows.take(greatest(groups, np.arange(len(rows)), 0))

    def _is_reported(self, is_right: Mask) -> Mask:
        """Whether a row of each of these sides is a result if it finds no partner."""
        return np.where(is_right, self.summary.keeps(right=True), self.summary.keeps(right=False))

    def _partners(self, keys: Groups, times: Micros, ours: Mask, theirs: Mask) -> _Partners:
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


def _paired_rows(partners: _Partners) -> Indices:
    """The rows of either side that have a partner."""
    lefts, rights, starts, counts = partners
    edges = len(rights) + 1
    depth = np.bincount(starts, minlength=edges) - np.bincount(starts + counts, minlength=edges)
    return np.concatenate([lefts[counts > 0], rights[np.cumsum(depth[:-1]) > 0]])


def _is_right(entries: pa.RecordBatch) -> Mask:
    return entries[IS_RIGHT].to_numpy(zero_copy_only=False)


def _hashes(entries: pa.RecordBatch, chosen: Mask) -> Hashes:
    return distinct(entries[HASH].to_numpy()[chosen])
