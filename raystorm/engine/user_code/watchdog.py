"""Notices, from another thread, that one call of users' code has run for too long."""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from raystorm.engine.operator import Input
from raystorm.engine.user_code.collector import WHOLE_INPUT


@dataclass(slots=True, eq=False)
class Watched:
    """Calls on the rows of an input, one after another, or one call that has a name and no row."""

    subject: Input | str
    #: The index of the row in hand, or `WHOLE_INPUT`.
    position: Callable[[], int] = lambda: WHOLE_INPUT
    #: It is given at least this long, however short the timeout.
    least_s: float = 0.0


class Watchdog:
    """Samples what is in the user's hands, so that a row loop need not read a clock."""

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
        if isinstance(watched.subject, str) or index == WHOLE_INPUT:
            return watched.subject
        return watched.subject.row(index)

    def restart(self) -> None:
        """Time the call in hand afresh."""
        self._since, self._reported = self._now(), set()

    def where(self) -> str:
        """The innermost frames of the stuck call."""
        frame = sys._current_frames()[self._thread]
        return "".join(traceback.format_stack(frame, limit=4)).rstrip()
