"""Which numbered windows a time is in. Times are in microseconds, alone or in arrays."""

import datetime as dt
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from raystorm.data.sorting import distinct

Unit = Literal["day", "week", "month"]

_DAY = 86_400_000_000
_EPOCH = dt.datetime(1970, 1, 1)
# 1970 began on a Thursday.
_DAYS_AFTER_MONDAY = 3
# The days that a datetime can hold, counted from the epoch.
_FIRST_DAY, _LAST_DAY = -719_160, 2_932_890


class Span(NamedTuple):
    """Window n starts at n slides, and has `length`."""

    length: int
    slide: int = 1

    def first_at(self, time: Any) -> Any:
        """The first window that ends after this time."""
        return (time - self.length) // self.slide + 1

    def last_at(self, time: Any) -> Any:
        """The last window that has started by this time."""
        return time // self.slide

    def start_of(self, window: Any) -> Any:
        return window * self.slide

    def end_of(self, window: Any) -> Any:
        return window * self.slide + self.length


class CalendarSpan(NamedTuple):
    """Window n is the nth day, week or month since 1970, from local midnight to local midnight."""

    unit: Unit
    zone: str

    def first_at(self, time: Any) -> Any:
        # A local date is within a day of the date in UTC.
        days = distinct(np.ravel(time // _DAY))
        near = distinct(self._window_of(np.concatenate([days - 1, days, days + 1])))
        return near[self.start_of(near).searchsorted(time, side="right") - 1]

    def last_at(self, time: Any) -> Any:
        return self.first_at(time)

    def start_of(self, window: Any) -> Any:
        windows = distinct(np.ravel(window))
        starts = [_midnight(day, self.zone) for day in self._first_day_of(windows).tolist()]
        return np.array(starts, np.int64)[windows.searchsorted(window)]

    def end_of(self, window: Any) -> Any:
        return self.start_of(window + 1)

    def _window_of(self, days: Any) -> Any:
        if self.unit == "month":
            return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        return days if self.unit == "day" else (days + _DAYS_AFTER_MONDAY) // 7

    def _first_day_of(self, windows: Any) -> Any:
        if self.unit == "month":
            return windows.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        return windows if self.unit == "day" else windows * 7 - _DAYS_AFTER_MONDAY


AnySpan = Span | CalendarSpan


def span_of(fields: tuple[Any, ...]) -> AnySpan:
    """From its fields, as they are stored."""
    return CalendarSpan(*fields) if isinstance(fields[0], str) else Span(*fields)


def last_end(span: AnySpan, time: int) -> int:
    """Where the last window ends that a row of this time is in."""
    return int(span.end_of(span.last_at(time)))


def open_from(span: AnySpan, watermark: int) -> int:
    """The end of the last closed window: a row from then on is only in open ones."""
    return int(span.end_of(span.first_at(watermark) - 1))


@lru_cache(maxsize=1 << 14)
def _midnight(day: int, zone: str) -> int:
    """Where the clocks skip midnight or repeat it, this is still the day's first instant."""
    local = _EPOCH + dt.timedelta(days=min(max(day, _FIRST_DAY), _LAST_DAY))
    offset = ZoneInfo(zone).utcoffset(local)
    assert offset is not None
    return day * _DAY - offset // dt.timedelta(microseconds=1)
