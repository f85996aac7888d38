"""Runs `async def` code, many calls at a time.

The event loop turns only inside `poll`, on the task's own thread. So coroutines never run at the
same moment as a tick or a flush, and user code needs no locks.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from raystorm.engine.host import NEVER
from raystorm.engine.operator import Input
from raystorm.engine.user_code.collector import WHOLE_INPUT, Collector
from raystorm.engine.user_code.invoker import Invoker
from raystorm.topology.components import Emit

_TURN_S = 0.005


class CallTimeoutError(Exception):
    """One call took longer than `timeout_s`."""


@dataclass(slots=True)
class _Job:
    given: Input
    arguments: Iterator[tuple[int, Any]]
    unstarted: int
    unfinished: int
    on_done: Callable[[], None]


@dataclass(slots=True)
class _Call:
    job: _Job
    index: int
    out: Collector
    error: Exception | None = None

    @property
    def given(self) -> Input:
        return self.job.given if self.index == WHOLE_INPUT else self.job.given.row(self.index)


class AsyncCalls:
    def __init__(self, invoker: Invoker, timeout_s: float | None) -> None:
        self._invoker = invoker
        self._timeout_s = timeout_s
        self._loop = asyncio.new_event_loop()
        self._queued: deque[_Job] = deque()
        self._in_flight: set[asyncio.Task[_Call]] = set()
        self._out: ContextVar[Collector] = ContextVar("out", default=invoker.out)
        rate = invoker.options.rate_per_s
        self._interval_s = invoker.task.context.task_count / rate if rate else 0.0
        self._next_start = -NEVER
        self._fed = False
        invoker.code._collector = self

    def add_values(self, values: tuple[Any, ...], id: Any, anchors: Iterable[Any] | None) -> None:
        self._out.get().add_values(values, id, anchors)

    def add_row(self, emit: Emit) -> None:
        self._out.get().add_row(emit)

    def add_batch(self, emit: Emit) -> None:
        self._out.get().add_batch(emit)

    @property
    def has_room(self) -> bool:
        return not self._queued and len(self._in_flight) < self._invoker.options.max_in_flight

    @property
    def is_idle(self) -> bool:
        return not self._queued and not self._in_flight

    def add(self, given: Input, on_done: Callable[[], None]) -> None:
        arguments: Iterator[tuple[int, Any]]
        if self._invoker.takes_batches:
            arguments, calls = iter([(WHOLE_INPUT, self._invoker.argument(given))]), 1
        else:
            arguments, calls = enumerate(given.schema.rows(given.batch, given.origin)), len(given)
        self._queued.append(_Job(given, arguments, calls, calls, on_done))
        self._fed = True

    def poll(self, *, may_start: bool = True) -> float:
        """Start calls, let them run briefly, deliver those that ended, and say when to go on."""
        now = self._invoker.task.host.now()
        if may_start:
            self._start_calls(now)
        if not self._in_flight:
            return self._next_start if self._queued and may_start else NEVER
        # After new input there may be more queued, so do not wait.
        turn_s, self._fed = 0 if self._fed else _TURN_S, False
        turn = asyncio.wait(self._in_flight, timeout=turn_s, return_when=asyncio.FIRST_COMPLETED)
        ended, self._in_flight = self.run(turn)
        self._deliver([task_id.result() for task_id in ended])
        return now

    def run(self, awaitable: Awaitable[Any]) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # A simulation in a notebook, whose thread already has a loop.
            with ThreadPoolExecutor(1) as other:
                return other.submit(self._loop.run_until_complete, awaitable).result()
        return self._loop.run_until_complete(awaitable)

    async def collect(self, result: Any, out: Collector) -> None:
        if inspect.isasyncgen(result):
            async for item in result:
                out.add(item, is_batch=self._invoker.takes_batches)
        else:
            self._invoker.collect(await result if inspect.isawaitable(result) else result, out)

    def close(self) -> None:
        self.run(self._loop.shutdown_asyncgens())
        self._loop.close()

    def _start_calls(self, now: float) -> None:
        # Starts missed within one turn are made up, but idle time earns no burst.
        slack_s = 2 * _TURN_S if self._interval_s < 4 * _TURN_S else 0.0
        self._next_start = max(self._next_start, now - slack_s)
        while self._queued and len(self._in_flight) < self._invoker.options.max_in_flight:
            if self._next_start > now:
                return
            self._next_start += self._interval_s
            job = self._queued[0]
            self._in_flight.add(self._loop.create_task(self._call(job, *next(job.arguments))))
            job.unstarted -= 1
            if not job.unstarted:
                self._queued.popleft()

    async def _call(self, job: _Job, index: int, argument: Any) -> _Call:
        invoker, attempts = self._invoker, None
        call = _Call(job, index, Collector(invoker.out.outlets))
        call.out.parent, call.out.input_rows = index, len(job.given)
        self._out.set(call.out)
        while True:
            limit = asyncio.timeout(self._timeout_s)
            try:
                async with limit:
                    await self._execute(argument, call.out)
            except Exception as error:
                call.out.discard_current()
                if limit.expired():
                    call.error = CallTimeoutError(f"the call took over {self._timeout_s} s")
                    return call
                attempts = attempts or invoker.attempts(invoker.error_policy.tries(call.given))
                delay = attempts.delay_after(error)
                if delay is None:
                    call.error = error
                    return call
                await asyncio.sleep(max(delay, self._interval_s))
            else:
                return call

    async def _execute(self, argument: Any, out: Collector) -> None:
        try:
            await self.collect(self._invoker.code.execute(argument), out)
        except asyncio.CancelledError as error:
            task_id = asyncio.current_task()
            if task_id is not None and task_id.cancelling():
                raise
            raise RuntimeError("something that the call awaited was cancelled") from error

    def _deliver(self, calls: list[_Call]) -> None:
        invoker = self._invoker
        by_job: dict[int, list[_Call]] = {}
        for call in calls:
            by_job.setdefault(id(call.job), []).append(call)
        for together in by_job.values():
            job = together[0].job
            for call in sorted(together, key=lambda call: call.index):
                invoker.out.absorb(call.out)
                if call.error is not None:
                    invoker.settle(call.given, call.error)
            invoker.deliver(job.given)
            job.unfinished -= len(together)
            if not job.unfinished:
                job.on_done()
