"""Notices, from another thread, that one call of users' code has run for too long."""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from raystorm.engine.operator import Input


@dataclass(slots=True, eq=False)
class Watched:
    """One call, or a series of calls on rows."""

    #: The input of a call, the name of a call that has none, or what gives a row by its index.
    subject: Input | str | Callable[[int], Input]
    #: The index of the current row.
    position: Callable[[], int] = lambda: 0
    #: It is given at least this long, however short the timeout.
    least_s: float = 0.0


class Watchdog:
    """Samples which call is running, so that a row loop need not read a clock."""

    def __init__(self, now: Callable[[], float]) -> None:
        #: Set by the thread that makes the calls.
        self.watched: Watched | None = None
        self._now = now
        self._thread = threading.get_ident()
        self._seen: tuple[Watched, int] | None = None
        self._since = 0.0
        self._reported: set[float] = set()

    def overdue(self, limit_s: float) -> Input | str | None:
        """The input or the name of a call that has passed this limit, the first time it is seen."""
        watched = self.watched
        sample = None if watched is None else (watched, watched.position())
        if sample != self._seen:
            self._seen = sample
            self.restart()
        if sample is None or limit_s in self._reported:
            return None
        watched, index = sample
        if self._now() - self._since < max(limit_s, watched.least_s):
            return None
        self._reported.add(limit_s)
        return watched.subject(index) if callable(watched.subject) else watched.subject

    def restart(self) -> None:
        """Restart the current call's timer."""
        self._since, self._reported = self._now(), set()

    def where(self) -> str:
        """The innermost frames of the stuck call."""
        frame = sys._current_frames()[self._thread]
        return "".join(traceback.format_stack(frame, limit=4)).rstrip()
