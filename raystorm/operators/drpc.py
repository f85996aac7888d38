"""Where DRPC calls enter a stage, and where their answers are gathered."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.schema import Schema
from raystorm.engine.drpc.protocol import Answers, Request
from raystorm.engine.host import NEVER
from raystorm.engine.messages import Message, RoutingTable
from raystorm.engine.transactions.protocol import Begin
from raystorm.operators.base import Gathering, Step, StepContext, joined
from raystorm.operators.scopes import CALL, Calls, Scope


@dataclass
class Entry(Step):
    function: str
    arguments: Schema

    def describe(self) -> str:
        return f"drpc {self.arguments}"

    def open(self, context: StepContext) -> None:
        super().open(context)
        self._queue: deque[Request] = deque()
        self._epoch = self._count = 0
        self._is_ready = False
        self.waiting: dict[Scope, Request] = {}

    def on_message(self, message: Message) -> None:
        match message:
            case Request() if message.function == self.function:
                self._queue.append(message)
            case RoutingTable():
                self._epoch, self._is_ready = message.epoch, False
                while self.waiting:
                    self.waiting.popitem()[1].reply(Answers(interrupted=True))
            case Begin():
                # Every task has the new routing table, and the states are described in the space.
                self._is_ready = True

    def poll(self) -> float:
        context = self.context
        while self._queue and self._queue[0].deadline < context.task.host.now():
            self._queue.popleft().reply(Answers(interrupted=True))
        if not (self._queue and self._is_ready and context.stage.is_open(context.name)):
            return self._queue[0].deadline + 0.001 if self._queue else NEVER
        request = self._queue.popleft()
        arguments = batches.decode(request.payload, self.arguments.arrow)
        self._count += 1
        scope = Calls(self.function, self._epoch, self._count, len(arguments))
        self.waiting[scope] = request
        calls = pa.record_batch([np.arange(len(arguments))], names=[CALL])
        context.task.counts["calls"] += len(arguments)
        context.emit(scope, joined(calls, arguments))
        context.done(scope)
        return context.task.host.now() if self._queue else NEVER


@dataclass
class Reply(Gathering):
    entry: str

    def describe(self) -> str:
        return "reply"

    def complete(self, scope: Scope, *inputs: pa.RecordBatch) -> None:
        entry = self.context.stage.step(self.entry)
        assert isinstance(entry, Entry)
        assert isinstance(scope, Calls)
        (rows,) = inputs
        calls = rows[CALL].to_numpy()
        rows = rows.drop_columns([CALL])
        if scope.size > 1:
            rows = batches.take(rows, np.argsort(calls, kind="stable"))
        bounds = [0, *np.cumsum(np.bincount(calls, minlength=scope.size)).tolist()]
        errors = self.context.stage.take_failures(scope)
        entry.waiting.pop(scope).reply(Answers(batches.encode(rows).to_pybytes(), bounds, errors))
