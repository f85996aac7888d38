"""Reads a Trident source on a thread of its own, so that blocking delays no transaction."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.engine.sources.activity import Activity, PartitionEvent
from raystorm.engine.sources.partitions import Partitions, own_partitions
from raystorm.engine.sources.read_ahead import Place, ReadAhead, SpoutBatch
from raystorm.engine.sources.reader_thread import ReaderThread
from raystorm.engine.transactions.protocol import Range
from raystorm.engine.user_code.retry import retry
from raystorm.operators.base import StepContext
from raystorm.operators.batch_spout import END, BatchSpout
from raystorm.topology.components import DEFAULT_STREAM
from raystorm.topology.settings import Options
from raystorm.topology.sources import Position, Source

Chunk = tuple[str, pa.RecordBatch, Position]


class Signal(Enum):
    """Passed through the intake, in order with the rows."""

    CAUGHT_UP = "caught up"
    ENDED = "ended"
    JOB_DONE = "job done"


Item = Chunk | Signal | PartitionEvent


@dataclass(frozen=True)
class Job:
    """Something that must be read into one transaction: a replay, or a batch spout's turn."""

    txid: int
    replay: Mapping[str, Range] | None


class TransactionalThread(ReaderThread):
    """Each attempt brings its own intake, so a read that outlasts the last one does no harm."""

    def __init__(self, context: StepContext) -> None:
        super().__init__(context.task)
        self._jobs: deque[Iterator[Item]] = deque()
        self._reads_freely = False
        self._activity: Activity | None = None

    def begin(
        self, read_ahead: ReadAhead, positions: Mapping[str, Position], activity: Activity | None
    ) -> None:
        self.read_ahead, self._activity, self._reads_freely = read_ahead, activity, False
        self._jobs.clear()
        self.seek(positions)

    def abandon(self) -> None:
        self._callbacks.clear()
        self.post(self.close)

    def assign(self, job: Job) -> None:
        self._jobs.append(self._carry_out(job))
        self.ended = False

    def read_freely(self) -> None:
        self._reads_freely, self.ended = True, False

    def seek(self, positions: Mapping[str, Position]) -> None:
        raise NotImplementedError

    def committed(self, txid: int, positions: Mapping[str, Position]) -> None:
        raise NotImplementedError

    def _carry_out(self, job: Job) -> Iterator[Item]:
        raise NotImplementedError

    def _read_freely(self) -> bool:
        self.ended = True
        return False

    def _fetch(self) -> bool:
        if not self._jobs:
            self.ended = not self._reads_freely
            return self._reads_freely and self._read_freely()
        item = next(self._jobs[0], Signal.JOB_DONE)
        if item is Signal.JOB_DONE:
            self._jobs.popleft()
        self._add(item)
        return True

    def _take_events(self) -> list[PartitionEvent]:
        """Passed on after the rows that came before it."""
        return self._activity.take_events() if self._activity else []

    def _add(self, item: Item) -> None:
        if isinstance(item, Signal | PartitionEvent):
            self.read_ahead.add(item)
        else:
            partition, batch, position = item
            self.read_ahead.add(
                SpoutBatch(DEFAULT_STREAM, batch, place=Place(partition, position, 0))
            )


class PartitionThread(TransactionalThread):
    def __init__(
        self, context: StepContext, source: Source, schema: Schema, options: Options
    ) -> None:
        super().__init__(context)
        self._is_exact = source.replay == "transactional"
        self._partitions = Partitions(context.task, context.user, source, schema, options)
        self._is_caught_up = False

    def open(self) -> None:
        self._partitions.prepare()

    def seek(self, positions: Mapping[str, Position]) -> None:
        self._partitions.activity = self._activity
        self._partitions.rewind(positions)
        if self._activity:
            self._activity.discover(self._partitions.names)
        self._is_caught_up = False
        # A crash may have come between the last commit and the source's hearing of it.
        self.committed(0, positions)

    def committed(self, txid: int, positions: Mapping[str, Position]) -> None:
        if own := {name: positions[name] for name in self._partitions.own(list(positions))}:
            self._partitions.commit(own)

    def close(self) -> None:
        self._partitions.close()

    def _carry_out(self, job: Job) -> Iterator[Item]:
        partitions, ranges = self._partitions, job.replay or {}
        for name in partitions.own(list(ranges)):
            end, rows = ranges[name]
            yield from partitions.replay(
                name, lambda: max(self.read_ahead.room, 1), end if self._is_exact else None, rows
            )

    def _read_freely(self) -> bool:
        chunk = self._partitions.read(max(self.read_ahead.room, 1))
        if chunk is not None:
            self._add(chunk)
        for events in self._take_events():
            self._add(events)
        self._reads_freely = not self._partitions.ended
        if self._partitions.ended or (chunk is None and not self._is_caught_up):
            self._add(Signal.ENDED if self._partitions.is_spent else Signal.CAUGHT_UP)
        self._is_caught_up = chunk is None
        return chunk is not None


class BatchSpoutThread(TransactionalThread):
    """A partition's position is the last txid for which it had rows."""

    def __init__(
        self, context: StepContext, spout: BatchSpout, schema: Schema, options: Options
    ) -> None:
        super().__init__(context)
        self._spout, self._schema, self._context = spout, schema, context.user
        self._retry = partial(retry, context.task, options=options)
        first = context.task.graph.partitions[context.name]
        self._names = own_partitions(first, first, context.user.task_index, context.user.task_count)
        self._ended: set[str] = set()

    def open(self) -> None:
        self._retry("prepare", partial(self._spout.prepare, self._context))

    def seek(self, positions: Mapping[str, Position]) -> None:
        self._ended.clear()

    def committed(self, txid: int, positions: Mapping[str, Position]) -> None:
        if not positions.keys().isdisjoint(self._names):
            self._retry("ack", partial(self._spout.ack, txid))

    def close(self) -> None:
        self._retry("close", self._spout.close)

    def _carry_out(self, job: Job) -> Iterator[Item]:
        tries = self._task.graph.settings.max_tries
        for name in self._names:
            if name not in self._ended and (job.replay is None or name in job.replay):
                batch = self._retry("emit", partial(self._emit, job.txid, name), tries=tries)
                if batch is not None:
                    yield name, batch, job.txid
                if self._activity:
                    moved = batch is not None and len(batch) > 0
                    self._activity.note(name, moved=moved, ended=name in self._ended)
        yield from self._take_events()
        if len(self._ended) == len(self._names):
            yield Signal.ENDED

    def _emit(self, txid: int, name: str) -> Any:
        rows = self._spout.emit(txid, name)
        if rows is END:
            self._ended.add(name)
        return None if rows is None or rows is END else self._schema.to_batch(rows)
