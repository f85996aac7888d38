"""The sending half of a repartition whose two sides run in the same tasks.

The task's own share goes on in memory. With a keyed grouping, the key decides which rows those are.
A shuffle keeps them all, unless they are more than a moment's work and a sibling has room, as
Storm's load-aware shuffle does.

Splitting by key makes batches smaller, and a chain of repartitions would leave crumbs. So rows
are gathered before they are split, at most until their transaction ends.
"""

from collections import deque
from collections.abc import Set
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.data.schema import Schema
from raystorm.engine.host import NEVER
from raystorm.engine.transport import credit
from raystorm.engine.transport.router import Router
from raystorm.engine.transport.throughput import ThroughputEstimate
from raystorm.operators.base import Step, StepContext
from raystorm.operators.scopes import Scope
from raystorm.topology.groupings import Grouping, Shuffle

# Rows are worth a call of their own if they are more work than this, and than copying them twice.
_WORTH_A_CALL_S = 0.01
_COPY_BYTES_PER_S = 1e9
# Gathering ends at this much for each task, or for all of them, or at this much time or work.
_SHARE_BYTES, _MAX_GATHERED_BYTES = 1 << 20, 8 << 20
_GATHER_S = 0.1


@dataclass
class Exchange(Step):
    grouping: Grouping
    #: The step that receives the rows, in this task and its siblings. The stream has its name.
    receiver: str

    def describe(self) -> str:
        return "exchange"

    def reads(self, port: int, wanted: Set[str], given: Schema) -> Set[str]:
        return {*wanted, *self.grouping.keys}

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._task = task = context.task
        self._is_shuffle = isinstance(self.grouping, Shuffle)
        #: This task's rows, oldest first. None stands for the end of a scope.
        self._backlog: deque[tuple[Scope, pa.RecordBatch | None]] = deque()
        #: In the order pushed, even across scopes.
        self._gathered: list[tuple[Scope, pa.RecordBatch]] = []
        self._gathered_rows = self._gathered_bytes = 0
        self._gather_until = NEVER
        self._enough_bytes = min(_SHARE_BYTES * task.context.task_count, _MAX_GATHERED_BYTES)
        edges = task.graph.inputs_of(task.task_id.component).values()
        (edge,) = (edge for edge in edges if edge.stream == self.receiver)
        first_rows = credit.first_window_rows(edge) // 2
        self._throughput = ThroughputEstimate(task.stopwatch, first_rows, task.batch_timeout_s)

    @property
    def has_room(self) -> bool:
        return not self._backlog

    @property
    def is_behind(self) -> bool:
        # A shuffle's backlog could go to any task.
        return bool(self._backlog) and not self._is_shuffle

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        if self._is_shuffle:
            self._keep(scope, batch)
            return
        host = self._task.host
        self._gathered.append((scope, batch))
        self._gathered_rows += len(batch)
        self._gathered_bytes += batch.nbytes
        self._gather_until = min(self._gather_until, host.now() + _GATHER_S * host.patience)
        is_enough_work = self._gathered_rows >= self._throughput.batch_rows(_GATHER_S)
        if is_enough_work or self._gathered_bytes >= self._enough_bytes:
            self._split()

    def finish(self, scope: Scope) -> None:
        self._split()
        if self._backlog:
            self._backlog.append((scope, None))
        else:
            self.context.done(scope)

    def poll(self) -> float:
        now = self._task.host.now()
        if now >= self._gather_until:
            self._split()
        # After any progress the steps before this one may have room again, so they get a turn.
        return now if self._advance() else self._gather_until

    def _keep(self, scope: Scope, batch: pa.RecordBatch) -> None:
        self._backlog.append((scope, batch))
        self._advance()

    def _split(self) -> None:
        gathered, self._gathered = self._gathered, []
        self._gathered_rows = self._gathered_bytes = 0
        self._gather_until = NEVER
        router = self._task.router
        for scope, parts in groupby(gathered, itemgetter(0)):
            if not self.context.stage.is_stale(scope):
                batch = batches.concat([part for _, part in parts])
                tasks = direct_tasks(router, self.receiver, scope, len(batch))
                if (own := router.exchange(self.receiver, batch, scope, tasks)) is not None:
                    self._keep(scope, own)

    def _advance(self) -> bool:
        """Pass on one slice of the backlog, so that the task hears from its siblings in between."""
        self._stop_timing()
        if not self._backlog:
            return False
        scope, batch = self._backlog[0]
        if batch is None or self.context.stage.is_stale(scope):
            self._backlog.popleft()
            self.context.done(scope)
        elif self._can_pass_on():
            self._backlog.popleft()
            self._pass_on(scope, batch)
        else:
            return False
        return True

    def _pass_on(self, scope: Scope, batch: pa.RecordBatch) -> None:
        batch, slice_s = self._share_out(scope, batch)
        rows = self._throughput.batch_rows(slice_s)
        # A little over the limit is better than a small batch left over.
        if len(batch) > rows + rows // 4:
            self._backlog.appendleft((scope, batch.slice(rows)))
            batch = batch.slice(0, rows)
        if len(batch):
            self._throughput.start(len(batch))
            self.context.emit(scope, batch)
            self._stop_timing()

    def _share_out(self, scope: Scope, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, float]:
        """Give the siblings work before starting on a long batch.

        Returns the rows that stay, and for how long this task may work on them without a break.
        """
        task, slice_s = self._task, credit.QUEUED_WORK_S / 2
        work_s = self._throughput.own_s(len(batch)) - _WORTH_A_CALL_S
        if work_s <= 0 or work_s <= batch.nbytes / _COPY_BYTES_PER_S:
            return batch, slice_s
        if self._is_shuffle and task.router.has_idle_sibling(self.receiver):
            keeps_up = not (self.context.stage.is_behind or task.inbox.has_backlog)
            batch = batch.slice(
                task.router.offload(self.receiver, batch, scope, keeps_share=keeps_up)
            )
            # It must be back before they have finished what they were given.
            slice_s /= task.context.task_count
        task.transport.flush()
        return batch, slice_s

    def _stop_timing(self) -> None:
        if self._throughput.is_timing and self._can_pass_on():
            self._throughput.stop()

    def _can_pass_on(self) -> bool:
        return self.context.stage.is_open(self.receiver)


def direct_tasks(router: Router, stream: str, scope: Scope, rows: int) -> Indices | None:
    """For `batch_global`, whose scopes go to the tasks in turn: the task of each row."""
    task_count = router.direct_task_count(stream)
    return np.full(rows, scope.number % task_count) if task_count else None
