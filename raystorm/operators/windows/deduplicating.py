"""The step that drops repeated rows. It waits for no watermark, which only lets it forget keys."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches, sorting
from raystorm.data.batches import Indices, Mask
from raystorm.data.groups import Groups
from raystorm.data.schema import Schema
from raystorm.operators.persist import Work
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.kinds import TIME_LIMIT
from raystorm.operators.windows.timed import Part, Shape, Timed
from raystorm.state.blocks import DUE, HASH, BlockWriter
from raystorm.state.entries import (
    HASH_AND_DUE,
    TIME,
    by_key,
    combined,
    least,
    numbers,
    with_columns,
)
from raystorm.state.runs import Parts, Runs
from raystorm.state.timeline import NOTHING_DUE

#: No two times are this far apart.
FOR_EVER = 2 * TIME_LIMIT


@dataclass(kw_only=True)
class Distinct(Timed):
    """It stores the key and time of each row that it passes on, until no row can be that near."""

    within: int
    _outlasts_the_end = True

    def describe(self) -> str:
        return "distinct rows" + f" within {self.within / 1e6} s" * (self.within != FOR_EVER)

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, *self.keys.names, *(time.name for time in self.times)}

    def _layout(self) -> str:
        return self.describe()

    def _shape(self) -> Shape:
        return "distinct", Schema({}), ()

    def _mount(self, writer: BlockWriter, saved: Parts) -> list[Part]:
        self._seen = Runs(writer, combined(self.keys, numbers(TIME), HASH_AND_DUE), "seen", saved)
        self._fresh: list[tuple[pa.RecordBatch, pa.RecordBatch]] = []
        return [self._seen]

    def _admit(self, entries: pa.RecordBatch, given: pa.RecordBatch) -> None:
        entries = with_columns(entries, {DUE: entries[TIME].to_numpy() + self.within})
        self._fresh.append((entries.select(self._seen.schema.names), given))

    def _advance(self, scope: Scope, watermark: int) -> Work:
        while self._fresh:
            entries, given = self._fresh.pop(0)
            stored = self._seen.reader.get(sorting.distinct(entries[HASH].to_numpy()))
            both = batches.concat([stored, entries.cast(stored.schema)])
            keys = by_key(both, self.keys.names)
            is_new = _spaced(keys, both[TIME].to_numpy(), self.within)[len(stored) :]
            self._seen.add(entries.filter(is_new))
            yield given.filter(is_new)
            yield from self._seen.compact()
        yield from self._seen.compact(watermark)

    def _close(self, scope: Scope) -> Work:
        return iter(())

    def _next_due(self) -> int:
        return NOTHING_DUE


def _spaced(keys: Groups, times: Indices, within: int) -> Mask:
    """Which rows, taken in order, are at least `within` from each earlier such row of their key."""
    firsts = least(keys, np.arange(len(times)), len(times))
    passes = np.zeros(len(times), bool)
    passes[firsts] = True
    # Each of the rest depends on which others have passed. At most one does in a slot of time.
    rest = np.flatnonzero(np.abs(times - times[firsts][keys.ids]) >= within)
    passed: dict[tuple[int, int], int] = {}
    for row, key, time in np.column_stack([rest, keys.ids[rest], times[rest]]).tolist():
        slot = time // within
        if (
            (key, slot) not in passed
            and passed.get((key, slot - 1), time - within) <= time - within
            and passed.get((key, slot + 1), time + within) >= time + within
        ):
            passed[key, slot], passes[row] = time, True
    return passes
