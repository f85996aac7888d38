"""Notices, from another thread, that one call of user code has run for too long."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raystorm.engine.host import NEVER
from raystorm.engine.operator import Input
from raystorm.engine.user_code.collector import WHOLE_INPUT
from raystorm.engine.user_code.invoker import Invoker


@dataclass(slots=True)
class _Hook:
    name: str
    since: float


class Watchdog:
    """Samples what is in the user's hands, so that the row loop need not read a clock."""

    def __init__(self, invoker: Invoker) -> None:
        self._invoker = invoker
        self._thread = threading.get_ident()
        self._seen: Any = None
        self._retries = 0
        self._since = 0.0
        self._raised: set[float] = set()
        self._hook: _Hook | None = None

    def overdue(self, limit_s: float) -> Input | None:
        """The input of a call that has passed this limit, the first time that is seen."""
        invoker = self._invoker
        current, given, index = invoker.current, invoker.given, invoker.out.parent
        now = invoker.task.host.now()
        if current is not self._seen or invoker.retries != self._retries:
            self._seen, self._retries = current, invoker.retries
            self._since, self._raised = now, set()
        if current is None or given is None or now - self._since < limit_s:
            return None
        if limit_s in self._raised or invoker.current is not current:
            return None
        self._raised.add(limit_s)
        return given if index == WHOLE_INPUT else given.row(index)

    def overdue_hook(self, limit_s: float) -> str | None:
        """The name of a hook that has passed this limit, the first time that is seen."""
        hook = self._hook
        if hook is None or self._invoker.task.host.now() - hook.since < limit_s:
            return None
        hook.since = NEVER
        return hook.name

    @contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        self._hook = _Hook(hook, self._invoker.task.host.now())
        try:
            yield
        finally:
            self._hook = None

    def extend(self, held: Any) -> None:
        """The user has asked for more time for this input."""
        now = self._invoker.task.host.now()
        if held is self._invoker.current:
            self._since = now
        if self._hook:
            self._hook.since = now

    def where(self) -> str:
        """The innermost frames of the stuck call."""
        frame = sys._current_frames()[self._thread]
        return "".join(traceback.format_stack(frame, limit=4)).rstrip()
