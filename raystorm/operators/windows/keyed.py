"""What sessions, counted windows and keyed functions share: state by key."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from raystorm.data.keys import Hashes
from raystorm.data.schema import Schema
from raystorm.data.sorting import distinct
from raystorm.engine.transactions.protocol import LATEST
from raystorm.operators.persist import Work
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.timed import Part, Timed
from raystorm.operators.windows.times import Micros
from raystorm.state.blocks import DUE, HASH, BlockWriter, sorted_by
from raystorm.state.entries import HASH_AND_DUE, TIME, combined, numbers, with_columns
from raystorm.state.runs import EFFECT, EFFECTS, Parts, Runs
from raystorm.state.timeline import NOTHING_DUE, Timeline, in_chunks


@dataclass(kw_only=True)
class Keyed(Timed):
    """Entries wait for the watermark, and then meet what is stored for their key, in time order.

    Each stored entry says when it is due. Its hash has an alarm for then, or for some earlier time,
    so a key whose time keeps being put off costs no writes to the alarms. Keys that share a hash
    are read and written together.
    """

    #: Whether a key that waits for no time has work to do at the end of the input.
    _closes_every_key: ClassVar[bool] = False

    def _waiting_columns(self) -> Schema:
        return numbers()

    def _stored_columns(self) -> Schema:
        """Those beside the key."""
        raise NotImplementedError

    def _process(
        self, scope: Scope, stored: pa.RecordBatch, fresh: pa.RecordBatch, watermark: int
    ) -> Generator[pa.RecordBatch, None, pa.RecordBatch]:
        """Yield results, and return all that is to be stored for these keys."""
        raise NotImplementedError

    def _mount(self, writer: BlockWriter, saved: Parts) -> list[Part]:
        waiting = combined(self.keys, self.summary.payload, numbers(TIME), self._waiting_columns())
        stored = combined(self.keys, self._stored_columns(), HASH_AND_DUE, EFFECTS)
        self._waiting = Timeline(writer, combined(waiting, HASH_AND_DUE), "waiting", saved)
        self._stored = Runs(writer, stored, "stored", saved)
        self._alarms = Timeline(writer, HASH_AND_DUE, "alarms", saved)
        self._is_closing = False
        return [self._waiting, self._stored, self._alarms]

    def _admit(self, entries: pa.RecordBatch, given: pa.RecordBatch) -> None:
        # Rows of the watermark's own time may still come.
        self._waiting.add(with_columns(entries, {DUE: entries[TIME].to_numpy() + 1}))

    def _advance(self, scope: Scope, watermark: int) -> Work:
        while self._next_due() <= watermark:
            until = min(self._waiting.reach(watermark), self._alarms.reach(watermark))
            yield from self._steps(scope, until)

    def _close(self, scope: Scope) -> Work:
        self._is_closing = True
        while self._waiting.next_due != NOTHING_DUE:
            yield from self._advance(scope, self._waiting.last_due)
        # Each alarm rings once. Any that is set meanwhile is for a later run.
        yield from self._steps(scope, LATEST)
        self._is_closing = False

    def _next_due(self) -> int:
        return min(self._waiting.next_due, self._alarms.next_due)

    def _steps(self, scope: Scope, until: int) -> Work:
        for fresh, rung in in_chunks(self._waiting.take(until), self._alarms.take(until)):
            yield from self._step(scope, sorted_by(fresh, DUE), rung[HASH].to_numpy(), until)
            yield from self._stored.compact()

    def _step(self, scope: Scope, fresh: pa.RecordBatch, rung: Hashes, watermark: int) -> Work:
        hashes = distinct(np.concatenate([fresh[HASH].to_numpy(), rung]))
        stored = self._stored.reader.get(hashes).drop_columns([EFFECT])
        if not len(stored) and not len(fresh):
            return
        kept = sorted_by((yield from self._process(scope, stored, fresh, watermark)), HASH)
        was_due, is_due = _earliest(hashes, stored), _earliest(hashes, kept)
        self._stored.add(kept, hashes[was_due != NOTHING_DUE], len(stored))
        was_due[hashes.searchsorted(np.sort(rung))] = NOTHING_DUE
        # An alarm cannot be taken back, so one that no watermark reaches would outlive its key.
        sooner = (is_due < was_due) & (self._closes_every_key | (is_due < LATEST))
        self._alarms.add(pa.record_batch({HASH: hashes[sooner], DUE: is_due[sooner]}))


def _earliest(hashes: Hashes, entries: pa.RecordBatch) -> Micros:
    """For each of these sorted hashes, when its first entry is due. Quick if they come in runs."""
    dues = np.full(len(hashes), NOTHING_DUE)
    np.minimum.at(dues, hashes.searchsorted(entries[HASH].to_numpy()), entries[DUE].to_numpy())
    return dues
