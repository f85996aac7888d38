"""Holds the input of batch code until there is enough for a call, or it has waited long enough."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from raystorm.engine.host import NEVER
from raystorm.engine.operator import Input
from raystorm.engine.transport.coalescing import can_join, join
from raystorm.topology.settings import Options


class _Waiting(NamedTuple):
    given: Input
    since: float
    on_taken: Callable[[], None]


class MinBatch:
    """Rows keep their order, so those that cannot share a batch with the next go as they are."""

    def __init__(self, options: Options, now: Callable[[], float]) -> None:
        self._min_rows, self._max_rows = options.min_batch_rows or 1, options.batch_rows
        self._wait_s, self._now = options.batch_wait_s, now
        #: Each list can be joined into one batch.
        self._queue: deque[list[_Waiting]] = deque()
        self._first_rows = 0

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def due(self) -> float:
        """When `take` will give something."""
        if not self._queue:
            return NEVER
        since = self._queue[0][0].since
        is_ready = len(self._queue) > 1 or self._first_rows >= self._min_rows
        return since if is_ready else since + self._wait_s

    def add(self, given: Input, on_taken: Callable[[], None] = lambda: None) -> None:
        """`on_taken` is called when the last of these rows is taken."""
        if not (self._queue and _can_share(self._queue[-1][0].given, given)):
            self._queue.append([])
        self._queue[-1].append(_Waiting(given, self._now(), on_taken))
        self._first_rows += len(given) if len(self._queue) == 1 else 0

    def take(self, *, at_once: bool = False) -> Input | None:
        """The next batch, if it is due. It has the origin of its first row."""
        if not self._queue or not (at_once or self.due <= self._now()):
            return None
        parts = self._queue.popleft()
        last = parts[-1]
        # After the full batches, a rest that is too small for a call waits for more rows.
        rest = self._first_rows % self._max_rows if self._max_rows else 0
        if not (at_once or self._queue) and 0 < rest < min(self._min_rows, len(last.given)):
            cut = len(last.given) - rest
            self._queue.append([last._replace(given=last.given.take(slice(cut, None)))])
            parts[-1] = _Waiting(last.given.take(slice(cut)), last.since, lambda: None)
        self._first_rows = sum(len(each.given) for each in self._queue[0]) if self._queue else 0
        for part in parts:
            part.on_taken()
        batch, tag = join([(part.given.batch, part.given.tag) for part in parts])
        return replace(parts[0].given, batch=batch, tag=tag)


def _can_share(one: Input, other: Input) -> bool:
    streams = {each.origin and (each.origin.component, each.origin.stream) for each in (one, other)}
    return len(streams) == 1 and can_join(one.tag, other.tag)
