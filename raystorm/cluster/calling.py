"""Makes DRPC calls. Those that wait at the same moment share one actor call and one batch."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from raystorm.data.rows import Row
from raystorm.engine.drpc.protocol import Answers, encode_arguments, find_function, pack_arguments
from raystorm.engine.host import Handle
from raystorm.errors import CallBusyError, CallError, CallStoppedError, CallTimeoutError
from raystorm.topology.graph import Function

DEFAULT_TIMEOUT_S = 30.0
MAX_WAITING_CALLS = 10_000
# One batch travels while another is processed. More would only make the batches smaller.
_BATCHES_IN_FLIGHT = 2
_MAX_BATCH_CALLS = 1024
# A call that keeps killing its task must not be made for ever.
_MAX_INTERRUPTIONS = 3
# Threads end after this long with no call, since nobody need close a handle.
_IDLE_S = 10.0

Functions = Mapping[str, Function]


@dataclass(slots=True)
class _Call:
    arguments: Any
    deadline: float
    answer: Future[list[Row]] = field(default_factory=Future)

    def settle(self, outcome: list[Row] | Exception) -> None:
        with suppress(InvalidStateError):  # its caller has given up
            if isinstance(outcome, Exception):
                self.answer.set_exception(outcome)
            else:
                self.answer.set_result(outcome)


class Caller:
    """`locate` gives the actor that takes a function's calls, or None if there is none just now."""

    def __init__(
        self, functions: Functions | Callable[[], Functions], locate: Callable[[str], Handle | None]
    ) -> None:
        self._functions = functions
        self._locate = locate
        self._lines: dict[str, _Line] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    @cached_property
    def functions(self) -> Functions:
        """The DRPC functions, by name."""
        return self._functions() if callable(self._functions) else self._functions

    def call(
        self, function: str, /, *arguments: Any, timeout_s: float = DEFAULT_TIMEOUT_S, **named: Any
    ) -> list[Row]:
        """Call a DRPC function, and return the rows of its answer. Any thread may."""
        line, call = self._prepare(function, arguments, named, timeout_s)
        if not line.answer_if_idle(call):
            self._queue(line, call)
        try:
            return call.answer.result(max(call.deadline - time.monotonic(), 0))
        except TimeoutError:
            call.answer.cancel()
            raise _timed_out(function, timeout_s) from None

    async def call_async(
        self, function: str, /, *arguments: Any, timeout_s: float = DEFAULT_TIMEOUT_S, **named: Any
    ) -> list[Row]:
        """`call`, for asyncio."""
        line, call = self._prepare(function, arguments, named, timeout_s)
        self._queue(line, call)
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(call.answer)
        except TimeoutError:
            raise _timed_out(function, timeout_s) from None

    def close_calls(self) -> None:
        with self._lock:
            self._is_closed = True
            for line in self._lines.values():
                line.close()

    def _prepare(
        self, name: str, arguments: Any, named: Mapping[str, Any], timeout_s: float
    ) -> tuple["_Line", _Call]:
        function = find_function(self.functions, name)
        call = _Call(pack_arguments(name, function, arguments, named), time.monotonic() + timeout_s)
        with self._lock:
            if self._is_closed:
                raise CallStoppedError
            if name not in self._lines:
                self._lines[name] = _Line(name, function, self._locate)
            return self._lines[name], call

    def _queue(self, line: "_Line", call: _Call) -> None:
        with self._lock:
            if self._is_closed:
                raise CallStoppedError
            line.add(call)


class _Line:
    """The calls to one function."""

    def __init__(
        self, name: str, function: Function, locate: Callable[[str], Handle | None]
    ) -> None:
        self._name, self._function, self._locate = name, function, locate
        self._waiting: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._method: Any = None
        self._answering = threading.Lock()
        self._batches_out: set[int] = set()
        self._is_closed = False
        self._hiring = threading.Lock()
        self._threads = 0

    def answer_if_idle(self, call: _Call) -> bool:
        """With no calls to share a batch with, handing over to another thread only costs time."""
        if self._method is None or self._batches_out or not self._answering.acquire(blocking=False):
            return False
        try:
            self._answer([call])
        finally:
            self._answering.release()
        return True

    def add(self, call: _Call) -> None:
        if self._waiting.qsize() >= MAX_WAITING_CALLS:
            raise CallBusyError(
                f"{MAX_WAITING_CALLS:,} calls of {self._name!r} are already waiting"
            )
        with self._hiring:
            self._waiting.put(call)
            if self._threads < _BATCHES_IN_FLIGHT:
                name = f"drpc {self._name}"
                threading.Thread(target=self._dispatch, name=name, daemon=True).start()
                self._threads += 1

    def close(self) -> None:
        self._is_closed = True

    def _dispatch(self) -> None:
        while calls := self._take():
            self._batches_out.add(threading.get_ident())
            try:
                self._answer(calls)
            except Exception as error:
                for call in calls:
                    call.settle(error)
            self._batches_out.discard(threading.get_ident())

    def _take(self) -> list[_Call]:
        """Returns nothing when this thread should end."""
        calls: list[_Call] = []
        while not calls:
            with suppress(queue.Empty):
                calls.append(self._waiting.get(timeout=_IDLE_S))
                while len(calls) < _MAX_BATCH_CALLS:
                    calls.append(self._waiting.get_nowait())
            with self._hiring:
                if not calls and self._waiting.empty():
                    self._threads -= 1
                    break
        return calls

    def _answer(self, calls: list[_Call]) -> None:
        interruptions = 0
        while calls := [c for c in calls if not c.answer.done() and c.deadline > time.monotonic()]:
            if self._is_closed:
                raise CallStoppedError
            answers = self._ask(calls)
            if answers is None or answers.interrupted:
                interruptions += answers is not None
                if interruptions >= _MAX_INTERRUPTIONS:
                    raise CallError(f"tasks kept dying during this call of {self._name!r}")
                time.sleep(0.05)
                continue
            outcomes = answers.outcomes(self._function)
            for call, outcome in zip(calls, outcomes, strict=True):
                if outcome is not None:
                    call.settle(outcome)
            for call, outcome in zip(calls, outcomes, strict=True):
                if outcome is None:
                    self._answer([call])
            return

    def _ask(self, calls: list[_Call]) -> Answers | None:
        """None if no task takes the function's calls just now, or the time ran out."""
        payload = encode_arguments(self._function, [call.arguments for call in calls])
        method = self._method
        if method is None:
            handle = self._locate(self._name)
            if handle is None:
                return None
            method = self._method = handle.call
        left_s = max(max(call.deadline for call in calls) - time.monotonic(), 0.001)
        try:
            flat = ray.get(method.remote(self._name, payload, left_s), timeout=left_s)
        except GetTimeoutError:
            return None
        except RayError:
            self._method = None
            return Answers(interrupted=True)
        return None if flat is None else Answers.rebuild(flat)


def _timed_out(function: str, timeout_s: float) -> CallTimeoutError:
    return CallTimeoutError(f"function {function!r} did not answer in {timeout_s:g} s")
