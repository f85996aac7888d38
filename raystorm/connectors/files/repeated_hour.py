"""Tells the two passes through the hour that the clocks repeat in autumn, by the order of a file.

A local time in that hour has two readings. If only one choice of readings keeps the file in order
of time, forwards or backwards, that is taken. The choice rests on the file around a record, and not
on where its batch was cut or where a reader resumed.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.batches import Mask
from raystorm.data.conversion import PER_SECOND
from raystorm.data.spelling import RepeatedHour, RepeatedHourError
from raystorm.errors import InputError

#: Decodes some records, with all their times in a repeated hour in this pass, if one is given.
Decode: TypeAlias = Callable[[RepeatedHour | None], pa.RecordBatch]
#: The file before a batch, and the file from that batch on.
Surroundings: TypeAlias = tuple[Iterable[Decode], Iterable[Decode]]
#: A row for each time, with its two readings in seconds. Outside a repeated hour they are equal.
Readings: TypeAlias = npt.NDArray[np.int64]

#: The lines of a log are often a little out of order.
_DISORDER_S = 60


def _is_about_repeated_hour(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, RepeatedHourError):
        error = error.__cause__
    return error is not None


class RepeatedHours:
    """One for each reader, which decodes all its batches through it, in order."""

    def __init__(self) -> None:
        #: For each field, whether each such time that is still to come is in the second pass.
        self._ahead: dict[str, Mask] = {}

    def decoded(self, decode: Decode, surroundings: Callable[[], Surroundings]) -> pa.RecordBatch:
        try:
            return decode(None)
        except InputError as error:
            if _is_about_repeated_hour(error) and (batch := self._settled(decode, surroundings)):
                return batch
            raise

    def _settled(
        self, decode: Decode, surroundings: Callable[[], Surroundings]
    ) -> pa.RecordBatch | None:
        """The batch, or None if the order leaves it unclear."""
        batch, second = decode("first"), decode("second")
        for index, field in enumerate(batch.schema):
            if "timestamp" not in str(field.type) or batch[index].equals(second[index]):
                continue
            if not pa.types.is_timestamp(field.type):
                return None
            differs = pc.not_equal(batch[index], second[index]).fill_null(False)
            ahead = self._ahead.get(field.name)
            if ahead is None or len(ahead) < differs.true_count:
                ahead = _look_around(field.name, differs.true_count, *surroundings())
            if ahead is None:
                return None
            picks, self._ahead[field.name] = np.split(ahead, [differs.true_count])
            is_second = pc.replace_with_mask(differs, differs, pa.array(picks))
            batch = batch.set_column(
                index, field, pc.if_else(is_second, second[index], batch[index])
            )
        return batch


def _look_around(
    name: str, wanted: int, earlier: Iterable[Decode], onward: Iterable[Decode]
) -> Mask | None:
    """Which are in the second pass, of the next `wanted` repeated times or more."""
    before = np.empty((0, 2), np.int64)
    for readings in _readings(name, earlier):
        before = _last_stretch(np.concatenate([before, readings]))
    pieces, found = [before], 0
    for readings in _readings(name, onward):
        pieces.append(readings)
        found += int(_is_repeated(readings).sum())
        if found >= wanted and not _is_repeated(readings)[-1]:
            break
    times = np.concatenate(pieces)
    edges = np.flatnonzero(np.diff(_is_repeated(times), prepend=False, append=False))
    picks = np.empty(0, np.bool_)
    for start, stop in edges.reshape(-1, 2):
        if len(picks) >= wanted:
            break
        if (of_hour := _passes(times[:start, 0], times[start:stop], times[stop:, 0])) is None:
            return None
        picks = np.append(picks, of_hour[max(len(before) - start, 0) :])
    return picks if len(picks) >= wanted else None


def _readings(name: str, pieces: Iterable[Decode]) -> Iterator[Readings]:
    for decode in pieces:
        both = [decode(which)[name].drop_null() for which in ("first", "second")]
        if len(both[0]):
            counts = np.column_stack([times.view(pa.int64()) for times in both])
            yield counts // PER_SECOND[both[0].type.unit]


def _is_repeated(times: Readings) -> Mask:
    return times[:, 0] != times[:, 1]


def _last_stretch(times: Readings) -> Readings:
    """The repeated times that it ends with, and the rows of the last time before those."""
    if not len(plain := np.flatnonzero(~_is_repeated(times))):
        return times
    others = np.flatnonzero(times[: plain[-1], 0] != times[plain[-1], 0])
    return times[others[-1] + 1 if len(others) else 0 :]


def _passes(before: Readings, hour: Readings, after: Readings) -> Mask | None:
    """Whether each time of an unbroken run in a repeated hour is in the second pass."""
    first, second = hour.T
    if first.max() - _DISORDER_S <= time.time() < second.min():
        return np.zeros(len(hour), np.bool_)  # the second pass has not yet begun
    is_backwards = before[-1] > first[0] if len(before) else len(after) and after[0] < first[-1]
    shift_s = second[0] - first[0]
    if (first == first[0]).all():
        # Readings on the hour never step back, but this one has twice the rows of the one before.
        previous = second[0] + shift_s if is_backwards else first[0] - shift_s
        rows = np.argmin(np.append(before[::-1] == previous, False))
        return (np.arange(len(hour)) >= rows) != is_backwards if len(hour) == 2 * rows else None
    step = -1 if is_backwards else 1
    earliest = _earliest_in_order(hour[::step])
    # The same from the other end, with time running backwards, gives the latest.
    latest = _earliest_in_order(-hour[::-step, ::-1])
    if earliest is None or latest is None or (earliest == latest[::-1]).any():
        return None
    return earliest[::step]


def _earliest_in_order(hour: Readings) -> Mask | None:
    """Which times must take their later reading for all to be in order. None if they cannot be."""
    picks, reached = [], int(hour[0, 0])
    for earlier, later in hour.tolist():
        if later < reached - _DISORDER_S:
            return None
        picks.append(earlier < reached - _DISORDER_S)
        reached = max(reached, later if picks[-1] else earlier)
    return np.array(picks)
