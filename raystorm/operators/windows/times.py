"""Between a time field, as users have it, and whole microseconds since the epoch."""

import datetime as dt
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.codecs import Codec
from raystorm.data.declarations import codec_for
from raystorm.engine.transactions.protocol import TimeSnapshot
from raystorm.engine.transactions.watermarks import MICROSECONDS
from raystorm.operators.windows.kinds import TIME_LIMIT

Micros = npt.NDArray[np.int64]

_types = pa.types
_UTC = pa.timestamp("us", "UTC")
_PER_UNIT = {"s": MICROSECONDS, "ms": 1000, "us": 1}


class BadTimeError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(frozen=True)
class TimeField:
    """Where a stream's rows have their event time."""

    name: str
    #: The sources whose watermark applies.
    sources: frozenset[str]
    #: -1 for a window's end, which is just outside the window.
    offset: int = 0
    #: How far its rows may trail the watermark, having been held by a join.
    delay: int = 0

    def of(self, batch: pa.RecordBatch) -> Micros:
        micros = to_micros(batch[self.name])
        return micros + self.offset if self.offset else micros

    def watermark(self, snapshot: TimeSnapshot) -> int:
        return min(map(snapshot.time_of, self.sources)) - self.delay


def can_be_time(kind: pa.DataType) -> bool:
    return _is_number(kind) or _types.is_timestamp(kind) or kind in (pa.string(), pa.date32())


def to_micros(column: pa.Array) -> Micros:
    """A number is seconds, and text is ISO 8601. What is out of range comes to `TIME_LIMIT`."""
    kind = column.type
    if column.null_count:
        raise BadTimeError(pc.index(column.is_null(), True).as_py(), "its time is missing")
    if _types.is_string(kind):
        return to_micros(_parsed(column))
    if _types.is_date(kind):
        return _scaled(column.view(pa.int32()), 86400 * MICROSECONDS)
    if _types.is_timestamp(kind):
        counts = column.view(pa.int64())
        if kind.unit == "ns":
            return counts.to_numpy() // 1000
        return _scaled(counts, _PER_UNIT[kind.unit])
    if _types.is_signed_integer(kind):
        return _scaled(column, MICROSECONDS)
    seconds = column.cast(pa.float64(), safe=False).to_numpy()
    if not (finite := np.isfinite(seconds)).all():
        raise BadTimeError(int(finite.argmin()), f"its time is {seconds[finite.argmin()]}")
    limit = TIME_LIMIT / MICROSECONDS
    return np.rint(seconds.clip(-limit, limit) * MICROSECONDS).astype(np.int64)


def bounds_codec(time: pa.DataType | None, *lengths: int) -> Codec:
    """The type of a window's start and end: as near to that of the time field as is exact."""
    if time is not None and _is_number(time):
        is_whole = _types.is_integer(time) and not any(each % MICROSECONDS for each in lengths)
        return codec_for(int if is_whole else float)
    zone = time.tz if time is not None and _types.is_timestamp(time) else "UTC"
    return codec_for(pa.field("bound", pa.timestamp("us", zone), nullable=False))


def _is_number(kind: pa.DataType) -> bool:
    return bool(_types.is_integer(kind) or _types.is_floating(kind) or _types.is_decimal(kind))


def _scaled(counts: pa.Array, factor: int) -> Micros:
    limit = -(-TIME_LIMIT // factor)
    return counts.to_numpy().astype(np.int64, copy=False).clip(-limit, limit) * factor


def _parsed(texts: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return texts.cast(_UTC)
    # Python reads more forms than Arrow does, and can say which row is bad.
    times = []
    for row, text in enumerate(texts.to_pylist()):
        try:
            times.append(time := dt.datetime.fromisoformat(text))
        except ValueError:
            raise BadTimeError(row, f"its time {text!r:.80} is not in ISO 8601 form") from None
        if time.tzinfo is None:
            raise BadTimeError(row, f"its time {text!r} needs a zone, such as Z or +02:00")
    return pa.array(times, _UTC)
