"""The step that writes a stream to a `FileSink`, exactly once."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from raystorm.connectors.files.journal import Journal
from raystorm.connectors.files.sink import FileSink
from raystorm.connectors.files.writing import Draft
from raystorm.engine.host import NEVER
from raystorm.engine.messages import Barrier, Message
from raystorm.engine.transactions.protocol import Begin, Transaction
from raystorm.engine.user_code.retry import retry
from raystorm.operators.base import StepContext
from raystorm.operators.persist import Persisting
from raystorm.operators.scopes import Scope
from raystorm.space.state_layout import StateDescription

# How soon to look again for the commit of rows that are due.
_RECHECK_S = 0.05
# A transaction with this share of a full file gets its own, which spares writing its rows twice.
_WORTH_A_FILE = 0.25


class _Staged(NamedTuple):
    txid: int
    due: float
    size_bytes: int


@dataclass
class _Gathered:
    """What a transaction has brought so far."""

    drafts: list[Draft] = field(default_factory=list)
    batches: list[pa.RecordBatch] = field(default_factory=list)
    size_bytes: int = 0


@dataclass
class WriteFiles(Persisting):
    """Not a `State`, which is told neither its attempt's fence nor that time has passed."""

    sink: FileSink
    fields: tuple[str, ...]

    def describe(self) -> str:
        return "write files"

    def description(self) -> StateDescription:
        return StateDescription(None, "rows on their way to files")

    @property
    def file_output(self) -> tuple[str, str]:
        return self.sink.file_output

    def open(self, context: StepContext) -> None:
        super().open(context)
        retry(context.task, f"open of {context.name!r}", self.sink.writer.check_folder)
        self._journal = Journal(context.user, self.sink.writer)
        self._fence = b""
        self._staged: deque[_Staged] = deque()
        self._staged_bytes = 0
        self._not_before = -NEVER
        self._may_inherit = True

    def on_message(self, message: Message) -> None:
        if isinstance(message, Begin):
            self._fence = message.fence
        # Only now is it settled what an earlier task or run committed, and a barrier is an end.
        if isinstance(message, Barrier) or (isinstance(message, Begin) and self._may_inherit):
            self._may_inherit = False
            self._publish()

    def push(self, scope: Scope, port: int, batch: pa.RecordBatch) -> None:
        assert isinstance(scope, Transaction)
        if not len(batch):
            return
        batch = batch.select(self.fields)
        self.sink.writer.check_rows(batch)
        gathered: _Gathered = self.scopes.setdefault(scope, _Gathered())
        gathered.batches.append(batch)
        gathered.size_bytes += batch.nbytes
        self.context.stage.hold(scope, batch.nbytes)
        if gathered.size_bytes >= self.sink.file_bytes:
            self._draft(scope, gathered)

    def finish(self, scope: Scope) -> None:
        assert isinstance(scope, Transaction)
        if (gathered := self.scopes.pop(scope, None)) is not None:
            self.context.enter(scope)
            self._stage(scope, gathered)
        self.context.done(scope)

    def _stage(self, scope: Transaction, gathered: _Gathered) -> None:
        if gathered.drafts or gathered.size_bytes >= _WORTH_A_FILE * self.sink.file_bytes:
            self._draft(scope, gathered)
            self._journal.stage_drafts(scope.txid, gathered.drafts, self._fence)
            size_bytes = self.sink.file_bytes  # so that they are published once committed
        else:
            self._journal.stage(scope.txid, pa.Table.from_batches(gathered.batches), self._fence)
            size_bytes = gathered.size_bytes
        due = self.context.task.host.now() + self.sink.interval_s
        self._staged.append(_Staged(scope.txid, due, size_bytes))
        self._staged_bytes += size_bytes

    def _draft(self, scope: Transaction, gathered: _Gathered) -> None:
        if gathered.batches:
            write = partial(
                self._journal.draft, scope.txid, pa.Table.from_batches(gathered.batches)
            )
            gathered.drafts += retry(self.context.task, f"writing {self.context.name!r}", write)
            self.context.stage.hold(scope, -gathered.size_bytes)
            gathered.batches, gathered.size_bytes = [], 0

    def poll(self) -> float:
        now = self.context.task.host.now()
        if now >= self._due():
            self._publish()
            self._not_before = now + _RECHECK_S
        return self._due()

    def _due(self) -> float:
        if not self._staged:
            return NEVER
        is_full = self._staged_bytes >= self.sink.file_bytes
        return max(self._not_before, -NEVER if is_full else self._staged[0].due)

    def _publish(self) -> None:
        context = self.context
        committed = retry(context.task, f"writing {context.name!r}", self._journal.publish)
        while self._staged and self._staged[0].txid <= committed:
            self._staged_bytes -= self._staged.popleft().size_bytes
