"""What sessions, counted windows, interval joins and keyed functions share: state by key."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from raystorm.data.keys import Hashes
from raystorm.data.schema import Schema
from raystorm.data.sorting import changes, ordering
from raystorm.engine.transactions.protocol import LATEST
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.entries import TIME, combined, key_hashes, numbers, with_columns
from raystorm.operators.windows.sorted_blocks import DUE, HASH, NOTHING_DUE, KeyedRows, Timeline
from raystorm.operators.windows.timed import Results, Timed
from raystorm.operators.windows.times import Micros
from raystorm.space.shelf import Block, Shelf

_HASHES = Schema.of({HASH: pa.field(HASH, pa.uint64(), nullable=False)})
_ALARMS = combined(_HASHES, numbers(DUE))


@dataclass(kw_only=True)
class Keyed(Timed):
    """Entries wait for the watermark, and then meet what is stored for their key, in time order.

    Each stored entry says when it is due. Its hash has an alarm for then, or for some earlier time,
    so a key whose time keeps moving back costs no writes to the alarms.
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

    def _schemas(self) -> dict[str, Schema]:
        waiting = combined(self.keys, self.summary.payload, numbers(TIME), self._waiting_columns())
        stored = combined(self.keys, self._stored_columns(), _ALARMS)
        return {"waiting": combined(waiting, _ALARMS), "stored": stored, "alarms": _ALARMS}

    def _mount(self, shelf: Shelf, parts: Mapping[str, list[Block]]) -> None:
        schemas = self._schemas()
        self._stored_names = schemas["stored"].names
        self._waiting = Timeline(shelf, schemas["waiting"], parts["waiting"])
        self._stored = KeyedRows(shelf, schemas["stored"], parts["stored"])
        self._ringing = Timeline(shelf, _ALARMS, parts["alarms"])
        self._is_closing = False

    def _parts(self) -> dict[str, list[Block]]:
        parts = {"waiting": self._waiting, "stored": self._stored, "alarms": self._ringing}
        return {name: part.blocks for name, part in parts.items()}

    def _admit(self, entries: pa.RecordBatch, given: pa.RecordBatch) -> None:
        # Rows of the watermark's own time may still come.
        dues, hashes = entries[TIME].to_numpy() + 1, key_hashes(entries, self.keys.names)
        self._waiting.put(with_columns(entries, {HASH: hashes, DUE: dues}))

    def _advance(self, scope: Scope, watermark: int) -> Results:
        while self._next_due() <= watermark:
            until = min(self._waiting.reach(watermark), self._ringing.reach(watermark))
            yield from self._step(
                scope, self._waiting.take(until), self._ringing.take(until), until
            )

    def _close(self, scope: Scope) -> Results:
        self._is_closing, waiting = True, self._waiting
        while waiting.blocks:
            yield from self._advance(scope, max(block.high for block in waiting.blocks))
        # Each alarm rings once. Any that is set meanwhile is for a later run.
        assert self._shelf is not None
        ringing, self._ringing = self._ringing, Timeline(self._shelf, _ALARMS, [])
        while ringing.blocks:
            rung = ringing.take(ringing.reach(LATEST))
            yield from self._step(scope, waiting.take(LATEST), rung, LATEST)
        self._is_closing = False

    def _tidy(self) -> None:
        self._waiting.tidy()
        self._ringing.tidy()

    def _next_due(self) -> int:
        return min(self._waiting.next_due, self._ringing.next_due)

    def _step(
        self, scope: Scope, fresh: pa.RecordBatch, rung: pa.RecordBatch, watermark: int
    ) -> Results:
        hashes = np.sort(np.concatenate([fresh[HASH].to_numpy(), rung[HASH].to_numpy()]))
        hashes = hashes[changes(hashes)]
        stored = self._stored.get(hashes)
        if not len(stored) and not len(fresh):
            return
        dues = fresh[DUE].to_numpy()
        if (dues[1:] < dues[:-1]).any():
            fresh = fresh.take(ordering(dues))
        kept = (yield from self._process(scope, stored, fresh, watermark)).select(
            self._stored_names
        )
        kept = kept.take(ordering(kept[HASH].to_numpy()))
        was_due, is_due = _earliest(hashes, stored), _earliest(hashes, kept)
        emptied = hashes[(was_due != NOTHING_DUE) & (is_due == NOTHING_DUE)]
        self._stored.put(kept, emptied, len(stored))
        was_due[hashes.searchsorted(np.sort(rung[HASH].to_numpy()))] = NOTHING_DUE
        # An alarm cannot be taken back, so one that no watermark reaches would outlive its key.
        sooner = (is_due < was_due) & (self._closes_every_key | (is_due < LATEST))
        self._ringing.put(pa.record_batch({HASH: hashes[sooner], DUE: is_due[sooner]}))


def _earliest(hashes: Hashes, entries: pa.RecordBatch) -> Micros:
    """For each of these sorted hashes, when its first entry is due. Quick if they come in runs."""
    dues = np.full(len(hashes), NOTHING_DUE)
    np.minimum.at(dues, hashes.searchsorted(entries[HASH].to_numpy()), entries[DUE].to_numpy())
    return dues
