"""The reader threads of spout classes and generators."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from raystorm.engine.operator import TaskContext
from raystorm.engine.sources.read_ahead import SpoutBatch, SpoutRow
from raystorm.engine.sources.reader_thread import ReaderThread
from raystorm.engine.user_code.collector import Outlets
from raystorm.engine.user_code.retry import retry
from raystorm.errors import EmitError
from raystorm.topology.components import DEFAULT_STREAM, Emit, Spout
from raystorm.topology.functions import GeneratorSpout

_ROWS_PER_PULL = 1024
_new_tuple = tuple.__new__


class _SpoutCodeThread(ReaderThread):
    """What spout classes and generators share: both emit by yielding."""

    def __init__(self, task: TaskContext) -> None:
        super().__init__(task)
        name, streams = task.task_id.component, task.component.streams
        self.outlets = Outlets(name, streams, task.router.direct_task_count)
        self._yields_batches = self._added_batch = False
        self._emits = 0

    def add_values(self, values: tuple[Any, ...], id: Any, anchors: Iterable[Any] | None) -> None:
        # The hot path of spout classes, so `ReadAhead.add` and a constructor are spelt out.
        read_ahead, row = self.read_ahead, self.outlets.packed_values(values)
        if len(read_ahead.items) >= read_ahead.allowance:
            self._hold_back()
        read_ahead.items.append(_new_tuple(SpoutRow, (DEFAULT_STREAM, row, id, None)))
        self._emits += 1
        if read_ahead.task_sleeps:
            read_ahead.rouse()

    def add_row(self, emit: Emit) -> None:
        self._hand_over(SpoutRow(emit.stream, self.outlets.packed(emit), emit.id, emit.task))

    def add_batch(self, emit: Emit) -> None:
        batch, tasks = self.outlets.batch(emit)
        ids = [emit.id] if emit.id is not None else None if emit.ids is None else list(emit.ids)
        if emit.ids is not None and (emit.id is not None or len(emit.ids) != len(batch)):
            problem = f"give either one id, or ids with one for each of the {len(batch)} rows"
            raise self.outlets.blamed(emit.stream, EmitError(problem))
        self._hand_over(SpoutBatch(emit.stream, batch, tasks, ids))
        self._added_batch = True

    def _hand_over(self, item: SpoutRow | SpoutBatch) -> None:
        self._hold_back()
        self.read_ahead.add(item)
        self._emits += 1

    def _hold_back(self) -> None:
        """Wait for room, if that is the only way to slow the code."""

    def _pull(self, items: Iterator[Any]) -> bool:
        """Take from an iterator while there is room. False once it is exhausted."""
        read_ahead = self.read_ahead
        packed_type = None if self._yields_batches else self.outlets.packed_type
        packers, waiting, count = self.outlets.packers, read_ahead.items, 0
        for item in islice(items, _ROWS_PER_PULL):
            count += 1
            if type(item) is packed_type:
                waiting.append(item)
            elif pack := packers.get(type(item)):
                try:
                    waiting.append(pack(item))
                except EmitError as error:
                    raise self.outlets.blamed(DEFAULT_STREAM, error) from None
            else:
                self._add(item)
                if self._recalled_at is not None or not read_ahead.room:
                    break
            if read_ahead.task_sleeps:
                read_ahead.rouse()
            if len(waiting) >= read_ahead.allowance or self._recalled_at is not None:
                break
        else:
            self._emits += count
            return count == _ROWS_PER_PULL
        self._emits += count
        return True

    def _add(self, item: Any) -> None:
        emit = item if type(item) is Emit else Emit(item)
        if self._yields_batches:
            self.add_batch(emit)
        else:
            self.add_row(emit)
            self.outlets.learn(item)


class SpoutThread(_SpoutCodeThread):
    def __init__(self, task: TaskContext, spout: Spout) -> None:
        super().__init__(task)
        self._spout = spout
        self._rest: Iterator[Any] | None = None
        self._has_ended = False
        #: A fail has been heard since the current call of `next_tuple` began.
        self._may_replay = False
        self._emits_before_call = 0
        #: Replays may be to come until there have been this many emits, or it has been asked in
        #: vain for this long. Time in which it is not asked, as in a pause, does not count.
        self._owed_emits, self._patience_s = 0, 0.0
        self.lends_callbacks = not spout.single_threaded
        spout.context, spout._collector = task.context, self

    def open(self) -> None:
        retry(self._task, "open", partial(self._spout.open, self._task.context))

    def set_active(self, active: bool) -> None:
        callback = self._spout.activate if active else self._spout.deactivate
        retry(self._task, callback.__name__, callback)

    def settle(self, ids: Sequence[Any], acked: bool) -> None:
        callback, index = self._spout.ack if acked else self._spout.fail, 0

        def call_each() -> None:
            nonlocal index
            for index in range(index, len(ids)):  # noqa: B020 - a retry goes on from here
                callback(ids[index])

        if not acked:
            self._owed_emits = max(self._owed_emits, self._emits) + len(ids)
            self._patience_s = self._task.graph.settings.timeout_s
        retry(self._task, "ack" if acked else "fail", call_each)
        if not acked:
            self._may_replay = True
            self.ended = False

    def close(self) -> None:
        retry(self._task, "close", self._spout.close)

    def _fetch(self) -> bool:
        # One try: a second call would go on to the next row, and the one that raised would be lost.
        return retry(self._task, "next_tuple", self._next)

    def _next(self) -> bool:
        asked_at = self._task.host.now()
        rest, self._rest = self._rest, None
        if rest is None and (result := self._call_while_emitting()) is not None:
            rest = iter(self.outlets.items_of(result))
        if rest is not None and self._pull(rest):
            self._rest = rest
            return True
        emitted = self._emits > self._emits_before_call
        said_end, self._spout._ended = self._spout._ended, False
        self._has_ended |= said_end
        # A fail reopens a spout that has ended. It need not say `end` again, but its silence is not
        # believed while it may be waiting to replay.
        if not emitted:
            self._patience_s -= self._idle_s + self._task.host.now() - asked_at
        owes = self._emits < self._owed_emits and self._patience_s > 0
        if said_end or (self._has_ended and not emitted and not owes):
            with self._callback_lock:
                self.ended = not self._may_replay
        return emitted

    def _call_while_emitting(self) -> Any:
        """Call `next_tuple` while it only emits rows, and give what the last call returned."""
        spout, next_tuple, read_ahead = self._spout, self._spout.next_tuple, self.read_ahead
        self._may_replay = self._added_batch = False
        for _ in range(_ROWS_PER_PULL):
            before = self._emits
            result = next_tuple()
            if (
                result is not None
                or self._emits == before
                or len(read_ahead.items) >= read_ahead.allowance
                or self._recalled_at is not None
                or self._added_batch
                or spout._ended
            ):
                break
        self._emits_before_call = before
        return result

    def _hold_back(self) -> None:
        # Before the row is added, so that its own ack cannot come while its `emit` waits.
        read_ahead = self.read_ahead
        while not read_ahead.room and (read_ahead.is_overfull or self.is_blocked):
            if self._callback_thread == threading.get_ident() or not self.worker.wait():
                return
            if not self.lends_callbacks:
                self.run_callbacks()


class GeneratorThread(_SpoutCodeThread):
    def __init__(self, task: TaskContext, spout: GeneratorSpout) -> None:
        super().__init__(task)
        self._spout = spout
        self._yields_batches = spout.batches
        self._items: Iterator[Any] | None = None

    def close(self) -> None:
        retry(self._task, "close", getattr(self._items, "close", lambda: None))

    def _fetch(self) -> bool:
        # A generator that has raised is finished, so there is no second try.
        if self._items is None:
            self._items = iter(self._spout.start(self._task.context))
        self.ended = not self._pull(self._items)
        return True

    def _add(self, item: Any) -> None:
        if type(item) is Emit and (item.id is not None or item.ids is not None):
            raise EmitError("a generator cannot hear acks, so it gives no ids; use an rs.Spout")
        super()._add(item)
