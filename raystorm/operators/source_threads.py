"""Reads a Trident source on a thread of its own, so that blocking delays no transaction."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from raystorm.data.schema import Schema
from raystorm.engine.operator import TaskContext
from raystorm.engine.sources.activity import Activity, PartitionEvent
from raystorm.engine.sources.partitions import own_partitions
from raystorm.engine.sources.read_ahead import ReadAhead, SpoutBatch
from raystorm.engine.sources.reader_thread import ReaderThread
from raystorm.engine.sources.source_thread import SourceThread
from raystorm.engine.transactions.protocol import Range
from raystorm.engine.user_code.retry import retry
from raystorm.operators.batch_spout import END, BatchSpout
from raystorm.topology.settings import Options
from raystorm.topology.sources import Position


class Signal(Enum):
    """Passed through the read-ahead queue, in order with the rows."""

    CAUGHT_UP = "caught up"
    ENDED = "ended"
    JOB_DONE = "job done"


Item = SpoutBatch | Signal | PartitionEvent


@dataclass(frozen=True)
class Job:
    """Something that must be read into one transaction: a replay, or a batch spout's turn."""

    txid: int
    replay: Mapping[str, Range] | None


class TransactionalThread(ReaderThread):
    """Each attempt brings its own queue, so a read that outlasts the last one does no harm."""

    _jobs: Sequence[Iterator[Item]] = ()
    _reads_freely = False
    _activity: Activity | None = None

    def begin(
        self, read_ahead: ReadAhead, positions: Mapping[str, Position], activity: Activity | None
    ) -> None:
        self.read_ahead, self._activity, self._reads_freely = read_ahead, activity, False
        self._jobs = ()
        self.seek(positions)

    def abandon(self) -> None:
        self._callbacks.clear()
        self.post(self.close)

    def assign(self, job: Job) -> None:
        self._jobs = (*self._jobs, self._carry_out(job))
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
            self._jobs = self._jobs[1:]
        self.read_ahead.add(item)
        return True

    def _take_events(self) -> list[PartitionEvent]:
        """They are passed on after the rows that came before them."""
        return self._activity.take_events() if self._activity else []


class PartitionThread(TransactionalThread, SourceThread):
    _is_caught_up = False

    def seek(self, positions: Mapping[str, Position]) -> None:
        self._partitions.activity = self._activity
        self._partitions.rewind(positions)
        if self._activity:
            self._activity.discover(self._partitions.names)
        self._is_caught_up = False
        # A crash may have come between the last commit and the source's hearing of it.
        self.committed(0, positions)

    def committed(self, txid: int, positions: Mapping[str, Position]) -> None:
        if own := {name: positions[name] for name in own_partitions(self._task, list(positions))}:
            self.commit(own)

    def _carry_out(self, job: Job) -> Iterator[Item]:
        ranges, is_exact = job.replay or {}, self._source.replay == "transactional"
        for name in own_partitions(self._task, list(ranges)):
            end, rows = ranges[name]
            until = end if is_exact else None
            yield from self._partitions.replay(name, self._rows_wanted, until, rows)

    def _read_freely(self) -> bool:
        has_read = self._read()
        for event in self._take_events():
            self.read_ahead.add(event)
        self._reads_freely = not self._partitions.ended
        if self._partitions.ended or not (has_read or self._is_caught_up):
            self.read_ahead.add(Signal.ENDED if self._partitions.is_spent else Signal.CAUGHT_UP)
        self._is_caught_up = not has_read
        return has_read


class BatchSpoutThread(TransactionalThread):
    """A partition's position is the last txid for which it had rows."""

    def __init__(
        self, task: TaskContext, spout: BatchSpout, schema: Schema, options: Options
    ) -> None:
        super().__init__(task)
        self._spout, self._schema = spout, schema
        self._retry = partial(retry, task, options=options)
        self._names = own_partitions(task)
        self._ended: set[str] = set()

    def open(self) -> None:
        self._retry("prepare", partial(self._spout.prepare, self._task.context))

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
                    yield SpoutBatch.of_partition(name, batch, job.txid)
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
