"""The kinds of window. Each length is given in seconds, or as a timedelta."""

import datetime as dt
import math
from dataclasses import dataclass
from numbers import Real
from typing import get_args
from zoneinfo import ZoneInfo

from raystorm.data.spans import CalendarSpan, Span, Unit
from raystorm.engine.transactions.watermarks import MICROSECONDS
from raystorm.errors import DefinitionError

Seconds = float | dt.timedelta
#: No time is further from the epoch and no duration longer, so that their sums fit 64 bits.
TIME_LIMIT = 2**61
_LONGEST_S = 1000 * 366 * 86400


def duration(name: str, given: Seconds, *, least: int = 1, endless: bool = False) -> int:
    """In microseconds."""
    seconds = given.total_seconds() if isinstance(given, dt.timedelta) else given
    if endless and seconds == math.inf:
        return TIME_LIMIT
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not abs(seconds) <= _LONGEST_S:
        raise DefinitionError(
            f"{name} is a number of seconds or a timedelta, of up to 1000 years, not {given!r}"
        )
    if (micros := round(float(seconds) * MICROSECONDS)) < least:
        bound = "at least a microsecond" if least else "zero or more"
        raise DefinitionError(f"{name} must be {bound}, not {given!r}")
    return micros


@dataclass(init=False)
class Sliding:
    """Windows [start, start + length), which start at each multiple of the slide."""

    length: int
    slide: int

    def __init__(self, length_s: Seconds, slide_s: Seconds) -> None:
        self.length, self.slide = duration("length_s", length_s), duration("slide_s", slide_s)

    @property
    def span(self) -> Span:
        return Span(self.length, self.slide)

    def __str__(self) -> str:
        every = f" every {_text(self.slide)}" * (self.slide != self.length)
        return f"windows of {_text(self.length)}{every}"


class Tumbling(Sliding):
    """Windows that follow one another, so that each row is in one."""

    def __init__(self, length_s: Seconds) -> None:
        super().__init__(length_s, length_s)


@dataclass
class Calendar:
    """Each "day", "week" from Monday, or "month", from midnight to midnight in a time zone."""

    unit: Unit
    time_zone: str

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise DefinitionError(f"the unit is one of {get_args(Unit)}, not {self.unit!r}")
        try:
            ZoneInfo(self.time_zone)
        except (KeyError, ValueError, TypeError, OSError):
            raise DefinitionError(
                f"{self.time_zone!r} is not the name of a time zone, such as 'Europe/Paris'"
            ) from None

    @property
    def span(self) -> CalendarSpan:
        return CalendarSpan(self.unit, self.time_zone)

    def __str__(self) -> str:
        return f"calendar {self.unit}s in {self.time_zone}"


@dataclass(init=False)
class Session:
    """A key's rows while each is less than a gap after the last. It ends one gap after that."""

    gap: int

    def __init__(self, gap_s: Seconds) -> None:
        self.gap = duration("gap_s", gap_s)

    def __str__(self) -> str:
        return f"sessions with a gap of {_text(self.gap)}"


@dataclass(init=False)
class Counted:
    """A key's last `length` rows, after every `slide` rows. By default the two are the same.

    A key that has had no row for `expire_s` reports what it has not yet, and is forgotten.
    """

    length: int
    slide: int
    expire: int | None

    def __init__(
        self, length: int, slide: int | None = None, *, expire_s: Seconds | None = None
    ) -> None:
        self.length, self.slide = length, length if slide is None else slide
        for name, rows in (("length", self.length), ("slide", self.slide)):
            if type(rows) is not int or not 0 < rows < 2**53:
                raise DefinitionError(f"{name} must be a whole number above zero, not {rows!r}")
        self.expire = None if expire_s is None else duration("expire_s", expire_s)

    def __str__(self) -> str:
        return f"windows of {self.length} rows every {self.slide}"


@dataclass(init=False)
class Interval:
    """For a join: the other row is from `before_s` earlier to `after_s` later, both included."""

    before: int
    after: int

    def __init__(self, *, before_s: Seconds = 0, after_s: Seconds = 0) -> None:
        self.before = duration("before_s", before_s, least=-TIME_LIMIT)
        self.after = duration("after_s", after_s, least=-TIME_LIMIT)
        if self.before + self.after < 0:
            raise DefinitionError("this interval ends before it starts")

    def __str__(self) -> str:
        return f"an interval from {_text(-self.before)} to {_text(self.after)}"


Window = Sliding | Calendar | Session | Counted


def _text(micros: int) -> str:
    whole, fraction = divmod(abs(micros), MICROSECONDS)
    return f"{'-' * (micros < 0)}{whole}.{fraction:06}".rstrip("0").rstrip(".") + " s"
