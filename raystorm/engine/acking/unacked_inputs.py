"""Inputs that a bolt keeps past their call, to ack or fail later.

Timeouts are kept here, in the task that holds the row, which is why time in a queue never counts.
The clock is the bolt's own: it stands still while the bolt waits for credit.
"""

import reprlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.data.rows import Row
from raystorm.engine.acking.ack_buffer import AckBuffer
from raystorm.engine.acking.lineage import NO_TREES, Lineage, Trees, as_numbers
from raystorm.engine.host import NEVER
from raystorm.engine.messages import Cause
from raystorm.engine.user_code.collector import WHOLE_INPUT
from raystorm.errors import EmitError


@dataclass(slots=True, eq=False)
class _Held:
    """One input, some of whose rows may be held."""

    lineage: Lineage
    #: When each row times out, or NaN if it is not held.
    deadlines: npt.NDArray[np.float64]
    #: The trees that the coordinator has been told are held.
    reported: Trees = NO_TREES
    #: Rows given to row code, and rows that it acked, which `deadlines` does not yet show.
    given: list[int] = field(default_factory=list)
    acked: list[int] = field(default_factory=list)
    #: The `id` of each row that row code was given, or of each batch.
    keys: list[int] = field(default_factory=list)

    def catch_up(self) -> None:
        self.deadlines[self.given] = NEVER
        self.deadlines[self.acked] = np.nan
        self.given.clear()
        self.acked.clear()


class UnackedInputs:
    """An input stays known until the `report` after its release, so an emit may follow its ack."""

    def __init__(self, ack_buffer: AckBuffer, timeout_s: float) -> None:
        self._ack_buffer = ack_buffer
        self._timeout_s = timeout_s
        # Dicts serve as ordered sets, so that acks come in a fixed order.
        self._inputs: dict[_Held, None] = {}
        self._changed: dict[_Held, None] = {}
        #: What the user was given, by `id`, with its row index. Keeping it keeps the `id` unique.
        self._owners: dict[int, tuple[_Held, int, Any]] = {}
        self._newest: _Held | None = None
        self.clock = 0.0
        #: No row times out before this, on `clock`.
        self.next_deadline = NEVER

    def begin(self, lineage: Lineage, rows: int) -> None:
        self._newest = _Held(lineage.take(slice(rows)), np.full(rows, np.nan))
        self._inputs[self._newest] = self._changed[self._newest] = None

    def add(self, given: Any, index: int) -> None:
        """Hold a row of the newest input, or all of it. Its time starts at the next `report`."""
        held, key = self._newest, id(given)
        assert held is not None
        self._owners[key] = held, index, given
        held.keys.append(key)
        if index == WHOLE_INPUT:
            held.deadlines[:] = NEVER
        else:
            held.given.append(index)

    def anchor(self, given: Any) -> tuple[Lineage, Trees] | None:
        held, index, _ = self._owners.get(id(given)) or _unknown(given)
        if held is None:
            return None
        lineage = held.lineage
        return lineage, lineage.trees() if index == WHOLE_INPUT else lineage.trees_of(index)

    def release(self, given: Any, rows: Any = None, cause: Cause | None = None) -> int:
        """Ack or fail, and say how many rows that was. What timed out already is ignored."""
        held, index, _ = self._owners.get(id(given)) or _unknown(given)
        if held is None:
            return 0
        if index == WHOLE_INPUT:
            return self._release(held, slice(None) if rows is None else rows, cause)
        if cause is not None:
            return self._release(held, [index], cause)
        held.acked.append(index)
        self._changed[held] = None
        return 1

    def drop_newest(self, index: int) -> None:
        """The call on this row of the newest input raised, and has been dealt with."""
        assert self._newest is not None
        self._release(self._newest, slice(None) if index == WHOLE_INPUT else [index], None)

    def extend(self, given: Any) -> None:
        held, index, _ = self._owners.get(id(given)) or _unknown(given)
        if held is not None:
            rows = slice(None) if index == WHOLE_INPUT else slice(index, index + 1)
            held.deadlines[rows] += NEVER  # leaves NaN as it is
            self._changed[held] = None

    def expire(self) -> int:
        """Fail the rows whose time is up, and say how many."""
        if self.clock < self.next_deadline:
            return 0
        expired = 0
        self.next_deadline = NEVER
        self._changed |= self._inputs
        for held in self._inputs:
            if len(late := np.flatnonzero(held.deadlines <= self.clock)):
                expired += self._release(held, late, "timeout")
        return expired

    def report(self) -> None:
        """Update the ack buffer. Must precede closing the edge of a held input."""
        for held in self._changed:
            held.catch_up()
            held.deadlines[held.deadlines == NEVER] = self.clock + self._timeout_s
            rows = np.flatnonzero(~np.isnan(held.deadlines))
            # The trees of a whole input are often a range, which costs nothing.
            part = held.lineage if len(rows) == len(held.deadlines) else held.lineage.take(rows)
            self._report_change(held, part.trees() if len(rows) else NO_TREES)
            if len(rows):
                self.next_deadline = min(self.next_deadline, float(held.deadlines[rows].min()))
            else:
                self._inputs.pop(held, None)
            self._forget_released(held, len(rows))
        self._changed.clear()

    def _forget_released(self, held: _Held, still_held: int) -> None:
        owners, kept = self._owners, []
        if still_held >= len(held.keys):
            return
        released = np.isnan(held.deadlines).tolist() if still_held else None
        for key in held.keys:
            index = owners[key][1]
            if released is None or (index != WHOLE_INPUT and released[index]):
                del owners[key]
            else:
                kept.append(key)
        held.keys = kept

    def _report_change(self, held: _Held, trees: Trees) -> None:
        before, held.reported = held.reported, trees
        urgent = held.lineage.urgent
        if not len(before):
            self._ack_buffer.hold(trees, +1, urgent=urgent)
        elif trees is not before:
            released = np.setdiff1d(as_numbers(before), as_numbers(trees)) if len(trees) else before
            self._ack_buffer.hold(released, -1, urgent=urgent)

    def _release(self, held: _Held, rows: Any, cause: Cause | None) -> int:
        held.catch_up()
        chosen = chosen_rows(len(held.deadlines), rows)
        chosen = chosen[~np.isnan(held.deadlines[chosen])]
        held.deadlines[chosen] = np.nan
        self._changed[held] = None
        if cause is not None and len(chosen):
            self._ack_buffer.fail(held.lineage.take(chosen).trees(), cause)
        return len(chosen)


def chosen_rows(count: int, rows: Any) -> Indices:
    """Row indices from a slice, a mask, one index or several."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count))
    chosen = np.atleast_1d(rows)
    return np.arange(count)[chosen if len(chosen) else slice(0)]


def _unknown(given: Any) -> tuple[None, int, None]:
    """An input that is no longer held is ignored, but anything else is the user's mistake."""
    if not isinstance(given, Row | pa.RecordBatch):
        raise EmitError(
            f"only the very row or batch that `execute` was given can be acked, failed or "
            f"anchored to, not {reprlib.repr(given)}"
        )
    return None, 0, None
