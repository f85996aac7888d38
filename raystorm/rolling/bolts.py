"""Rolling counts in a topology: each task counts its share, and one task adds the shares up.

Windows end on multiples of the period, so every task reports the same ones. A task's share of a
window is a single row, which cannot arrive in pieces. Counts are in memory: a task that dies
starts again from zero.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.rows import Row, origin
from raystorm.errors import DefinitionError
from raystorm.rolling.counting import SlidingCounter, as_counts, sum_by_key
from raystorm.rolling.rankings import highest
from raystorm.topology.components import BatchBolt, Bolt
from raystorm.topology.context import Context

_TICKS_PER_PERIOD = 10
_MOST_OPEN_WINDOWS = 16


class RollingCount(BatchBolt):
    """Counts the field `key` over `window_s`, and emits `end`, `keys` and `counts` each period.

    A row counts when it arrives, or at the seconds since the epoch in the field `time`. It counts
    once, or as often as the field `count` says. A window is emitted `grace_s` after its end, and a
    row that misses it still counts in the next ones. With `top`, only that many keys are emitted,
    which is exact if the input is grouped by the key.
    """

    def __init__(
        self,
        key: str,
        key_type: Any = str,
        *,
        window_s: float,
        period_s: float = 1.0,
        grace_s: float = 0.0,
        time: str | None = None,
        count: str | None = None,
        top: int | None = None,
    ) -> None:
        slots = round(window_s / period_s)
        if abs(slots * period_s - window_s) > 1e-9:
            raise DefinitionError(f"window_s={window_s} is no multiple of period_s={period_s}")
        self._counter = SlidingCounter(slots)
        self._key, self._time, self._count, self._top = key, time, count, top
        self._period_s, self._grace_s = period_s, grace_s
        self.tick_s = period_s / _TICKS_PER_PERIOD
        self.emits = {"end": float, "keys": list[key_type], "counts": list[int]}

    def prepare(self, context: Context) -> None:
        self._counter.move_to(self._last_ended())

    def keys_of(self, batch: pa.RecordBatch) -> pa.Array:
        """Override it to count something that is derived from the rows."""
        return batch[self._key]

    def summarise(self, totals: pa.RecordBatch) -> pa.RecordBatch:
        """What to emit of a window's `key` and `count`."""
        return totals if self._top is None else highest(totals, self._top)

    def execute(self, batch: pa.RecordBatch) -> None:
        now = self.context.now()
        times = np.asarray(batch[self._time]) if self._time else np.full(len(batch), now)
        # Rows from a wrong clock count now, and are not held until their day comes.
        is_due = times <= now + self._counter.slots * self._period_s
        if not is_due.all():
            self.context.count("mistimed", int((~is_due).sum()))
            times = np.where(is_due, times, now)
        counts = batch[self._count] if self._count else None
        self._counter.add(self.keys_of(batch), counts, slots=np.floor(times / self._period_s))

    def tick(self) -> None:
        if (slot := self._last_ended()) != self._counter.slot:
            self._counter.move_to(slot)
            keys, counts = self.summarise(self._counter.totals()).to_pydict().values()
            self.emit(float((slot + 1) * self._period_s), keys, counts)

    def _last_ended(self) -> int:
        return int((self.context.now() - self._grace_s) // self._period_s) - 1


class WindowMerger(Bolt):
    """Adds up the shares of the `RollingCount` components that it is given the names of.

    Subscribe it to each with `global_()`, and define `merged`. A window that some task never
    reported, because it was down, is skipped.
    """

    def __init__(self, *components: str) -> None:
        self._components = components
        self._shares: defaultdict[float, dict[tuple[str, int], pa.RecordBatch]] = defaultdict(dict)

    def merged(self, end: float, totals: dict[str, pa.RecordBatch]) -> Any:
        """Called with each component's `key` and `count`. It emits as `execute` does."""
        raise NotImplementedError

    def execute(self, row: Row) -> Any:
        sender, shares = origin(row), self._shares[row.end]
        shares[sender.component, sender.task] = as_counts(row["keys"], row["counts"])
        if len(shares) < sum(self.context.task_counts[name] for name in self._components):
            if len(self._shares) > _MOST_OPEN_WINDOWS:
                del self._shares[next(iter(self._shares))]
            return None
        del self._shares[row.end]
        totals = {
            name: sum_by_key(share for (owner, _), share in shares.items() if owner == name)
            for name in self._components
        }
        return self.merged(row.end, totals)
