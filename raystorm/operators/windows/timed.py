"""What every step that waits for time does in a commit.

It puts the transaction's entries on a timeline, takes all that the watermark has reached, and
saves what is left. Results are made a chunk at a time, and only while the next stage has room.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.data.keys import key_groups, owned_groups
from raystorm.data.schema import Schema
from raystorm.engine.host import NEVER
from raystorm.engine.messages import Message
from raystorm.engine.transactions.protocol import (
    LATEST,
    PROCESSING,
    Begin,
    Saved,
    TimeSnapshot,
    Transaction,
)
from raystorm.engine.transactions.watermarks import Span, time_text
from raystorm.errors import TopologyError
from raystorm.operators.base import Gathering, StepContext
from raystorm.operators.persist import Persisting
from raystorm.operators.scopes import Scope
from raystorm.operators.windows.entries import TIME, key_hashes, with_columns
from raystorm.operators.windows.sorted_blocks import BLOCK_BYTES, HASH, NOTHING_DUE
from raystorm.operators.windows.summaries import Summary
from raystorm.operators.windows.times import TimeField
from raystorm.space.shelf import Block, Shelf
from raystorm.space.state_layout import StateDescription
from raystorm.state.blocks import DEFAULT_CACHE_BYTES

FINAL = "final"

Results = Iterator[pa.RecordBatch]


@dataclass(kw_only=True)
class Timed(Persisting, Gathering):
    keys: Schema
    summary: Summary
    #: For each input, where its rows have their time. Empty for processing time.
    times: tuple[TimeField, ...]
    #: The sources that its rows come from.
    sources: frozenset[str]
    #: The event time of its results, if they have one.
    result_time: TimeField | None = None
    #: How often open windows are reported.
    early: int | None = None
    cache_bytes: int = DEFAULT_CACHE_BYTES
    #: Set if it closes stretches of event time, which no row may then reach.
    span: Span | None = None

    def description(self) -> StateDescription:
        clock = "event time" if self.times else "processing time"
        layout = f"{self._layout()} in {clock}, by {self.keys}, of {self.summary.describe()}"
        return StateDescription(None, layout, is_shelved=True)

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return set(given.names)

    def open(self, context: StepContext) -> None:
        super().open(context)
        self.summary.open(context, self.keys)
        self._fence = b""
        self._shelf: Shelf | None = None
        self._work: tuple[Transaction, Results] | None = None

    def on_message(self, message: Message) -> None:
        if isinstance(message, Begin):
            self._fence, self._shelf, self._work = message.fence, None, None

    def finish(self, scope: Scope) -> None:
        assert isinstance(scope, Transaction)
        self._work = scope, self._commit(scope, self.scopes.pop(scope, []))
        self.context.task.host.wake()

    def poll(self) -> float:
        context = self.context
        if self._work is None or not context.stage.is_open(context.name):
            return NEVER
        (scope, results), self._work = self._work, None
        try:
            context.enter(scope)
            if not context.stage.is_stale(scope) and (batch := next(results, None)) is not None:
                context.emit(scope, batch)
                self._work = scope, results
            else:
                context.done(scope)
        except TopologyError:
            raise
        except Exception as error:
            context.stage.fail(context.name, scope, None, error)
        return context.task.host.now()

    # What each kind of step fills in

    def _layout(self) -> str:
        raise NotImplementedError

    def _schemas(self) -> dict[str, Schema]:
        """The entries of each part of its state."""
        raise NotImplementedError

    def _mount(self, shelf: Shelf, parts: Mapping[str, list[Block]]) -> None:
        raise NotImplementedError

    def _parts(self) -> dict[str, list[Block]]:
        raise NotImplementedError

    def _admit(self, entries: pa.RecordBatch, given: pa.RecordBatch) -> None:
        """Put the entries that were made of these rows on its timeline."""
        raise NotImplementedError

    def _advance(self, scope: Scope, watermark: int) -> Results:
        raise NotImplementedError

    def _close(self, scope: Scope) -> Results:
        """The input has ended."""
        return self._advance(scope, LATEST)

    def _tidy(self) -> None:
        raise NotImplementedError

    def _next_due(self) -> int:
        raise NotImplementedError

    # The commit

    @property
    def _delay(self) -> int:
        return max((time.delay for time in self.times), default=0)

    def _commit(self, scope: Transaction, held: list[list[pa.RecordBatch]]) -> Results:
        before, snapshot = self.context.stage.snapshots
        shelf, has_rows = self._shelf_for(scope.txid), any(held)
        for port, given in enumerate(held):
            for piece in _pieces(given):
                self._add(port, self.context.inputs[port].concat(piece), before, snapshot)
        yield from self._marked(self._advance(scope, self._watermark(snapshot)), final=True)
        if self.sources <= snapshot.ended and (has_rows or not self.sources <= before.ended):
            yield from self._marked(self._close(scope), final=True)
        self._tidy()
        if self.early and snapshot.now // self.early > before.now // self.early:
            # What the end of the input would give, from a copy of the state that is then dropped.
            shelf.write()
            parts = self._parts()
            self._mount(shelf, parts)
            yield from self._marked(self._close(scope), final=False)
            self._mount(shelf, parts)
        unused = shelf.save(self._parts())
        next_timers = self._next_timers(snapshot)
        self.context.task.tell_coordinator(Saved(scope, unused, next_timers))

    def _add(
        self, port: int, batch: pa.RecordBatch, before: TimeSnapshot, snapshot: TimeSnapshot
    ) -> None:
        columns = {key: batch[key] for key in self.keys.names}
        columns |= self.summary.payload_of(port, batch)
        if TIME in batch.schema.names:
            times = batch[TIME]
        else:
            times = self.times[port].of(batch) if self.times else np.full(len(batch), snapshot.now)
        if self.times and self.span:
            self._check_open(int(np.min(times)), self.span.open_from(self._watermark(before)))
        self._admit(pa.record_batch(columns | {TIME: times}), batch)

    def _check_open(self, time: int, open_from: int) -> None:
        if time < open_from:
            raise TopologyError(
                f"{self.context.name!r} was given a row of {time_text(time)}, but has reported all "
                f"before {time_text(open_from)}. A step has moved the row's time back since "
                "event_time read it; work the time out before event_time, or use a new field",
                component=self.context.name,
            )

    def _watermark(self, snapshot: TimeSnapshot) -> int:
        if not self.times:
            # The next transaction's time is later than this one's.
            return snapshot.now + 1
        return min(map(snapshot.time_of, self.sources)) - self._delay

    def _next_timers(self, snapshot: TimeSnapshot) -> dict[str, int]:
        due, next_timers = self._next_due(), {}
        if due != NOTHING_DUE:
            next_timers[min(self.sources) if self.times else PROCESSING] = due + self._delay
        if self.early and due != NOTHING_DUE:
            report_at = (snapshot.now // self.early + 1) * self.early
            next_timers[PROCESSING] = min(report_at, next_timers.get(PROCESSING, LATEST))
        return next_timers

    def _marked(self, results: Results, *, final: bool) -> Results:
        for batch in results:
            yield with_columns(batch, {FINAL: np.full(len(batch), final)}) if self.early else batch

    def _shelf_for(self, txid: int) -> Shelf:
        if self._shelf is None:
            user_context = self.context.user
            groups = owned_groups(user_context.task_index, user_context.task_count)
            place = user_context.space.records, user_context.topology, self.context.name
            self._shelf = Shelf(*place, groups, self._fence, self.cache_bytes)
            groups_of: Callable[[pa.RecordBatch], Indices] = partial(_groups_of, self.keys.names)
            parts = {name: (schema.arrow, groups_of) for name, schema in self._schemas().items()}
            self._mount(self._shelf, self._shelf.load(txid, parts))
        else:
            self._shelf.begin(txid)
        return self._shelf


def _pieces(given: list[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Empty the list, about a block at a time: sorting is quicker within the cache."""
    given.reverse()
    while given:
        piece, size_bytes = [], 0
        while given and size_bytes < BLOCK_BYTES:
            piece.append(given.pop())
            size_bytes += piece[-1].nbytes
        yield piece


def _groups_of(keys: tuple[str, ...], entries: pa.RecordBatch) -> Indices:
    has_hashes = HASH in entries.schema.names
    return key_groups(entries[HASH].to_numpy() if has_hashes else key_hashes(entries, keys))
