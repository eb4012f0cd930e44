"""Converts between dates and time coordinates, such as "days since 1850-01-01", in any CF calendar."""

import math
import re
import warnings
from datetime import timedelta
from fractions import Fraction
from typing import Any, NamedTuple

from slabcut.engine.errors import SlabcutError

# A colon also separates the ends of a range, so minutes and seconds must not be the start of another date.
DATE_PATTERN = re.compile(
    r"([0-9]{4})-([0-9]{1,2})(?:-([0-9]{1,2})"
    r"(?:[Tt ]([0-9]{1,2})(?::([0-9]{2})(?![0-9])(?::([0-9]{2})(?![0-9])(?:\.([0-9]{1,6}))?)?)?[Zz]?)?)?"
)
# The reference times of UDUNITS: fields may be omitted from the right, or written without separators.
_REFERENCE_TIME = re.compile(
    r"""(?:(?P<packed_date>[0-9]{8})|(?P<date>[+-]?[0-9]{1,6}(?:-[0-9]{1,2}){0,2}))
    (?:(?:[T_]|\s+)(?:(?P<packed_time>[0-9]{4}(?:[0-9]{2})?)|(?P<time>[0-9]{1,2}(?::[0-9]{1,2}){0,2}))
       (?P<fraction>\.[0-9]*)?)?
    (?:\s*\(?(?:Z|UTC|GMT)\)?)?
    (?:(?:\s*(?P<sign>[+-])|\s+)(?P<zone_hours>[01]?[0-9]|2[0-3])(?::?(?P<zone_minutes>[0-5][0-9]))?)?
    (?:\s*(?:UTC|GMT))?""",
    re.IGNORECASE | re.VERBOSE,
)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MAX_LISTED_DAYS = 25_000 * 366
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_PER_UNIT = {
    name: microseconds
    for names, microseconds in {
        "nanosecond ns": Fraction(1, 1000),
        "microsecond us": Fraction(1),
        "millisecond msec ms": Fraction(10**3),
        "second sec s": Fraction(10**6),
        "minute min": Fraction(60 * 10**6),
        "hour hr h": Fraction(3600 * 10**6),
        "day d": Fraction(86400 * 10**6),
    }.items()
    for name in names.split()
}


def parse_month(text: str) -> int | None:
    """Return the month (1 to 12) that `text` names by three or more letters, such as "Jun" or "june", or None."""
    prefix = text.lower()
    return next(
        (month for month, name in enumerate(_MONTH_NAMES, 1) if len(prefix) > 2 and name.startswith(prefix)), None
    )


def parse_months(text: str) -> list[int]:
    """Return the month that `text` names, or the months of a season of 3 to 12 initials such as "DJF", or else none."""
    if month := parse_month(text):
        return [month]
    offset = ("".join(name[0] for name in _MONTH_NAMES) * 2).find(text.lower()) if 3 <= len(text) <= 12 else -1
    return [(offset + index) % 12 + 1 for index in range(len(text))] if offset >= 0 else []


def _parse_reference_time(text: str) -> tuple[str, timedelta] | None:
    """Return the date and time in `text` to the second, and the interval to add to reach the exact UTC time.

    Return None if `text` is malformed. It is parsed here because cftime ignores the parts of a reference time that it
    does not recognize, such as an hour without minutes.
    """
    match = _REFERENCE_TIME.fullmatch(text)
    if not match:
        return None
    packed = match["packed_date"]
    date = [packed[:4], packed[4:6], packed[6:]] if packed else re.split(r"(?<=[0-9])-", match["date"])
    time = re.findall("[0-9]{1,2}", match["packed_time"] or match["time"] or "")
    year, month, day = map(int, (*date, 1, 1)[:3])
    hour, minute, second = map(int, (*time, 0, 0, 0)[:3])
    fraction = float(f"0{match['fraction'] or ''}") * 60 ** (3 - len(time))  # it belongs to the last field
    zone = timedelta(hours=int(match["zone_hours"] or 0), minutes=int(match["zone_minutes"] or 0))
    shift = timedelta(seconds=fraction) + (zone if match["sign"] == "-" else -zone)
    return f"{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}", shift


class Calendar(NamedTuple):
    """The mapping between the numeric values of a time coordinate and dates."""

    epoch: Any
    """The cftime date of the value 0. It also identifies the CF calendar."""
    microseconds_per_unit: Fraction

    @classmethod
    def from_units(cls, units: str, calendar: str) -> "Calendar | None":
        """Create a calendar from the CF attributes `units` and `calendar`.

        Return None unless `units` counts days, or a shorter unit, from a date that exists in `calendar`.
        """
        match = re.fullmatch(r"(\w+)\s+since\s+(.+)", units.strip(), re.IGNORECASE)
        unit = match[1].lower() if match else ""
        unit_microseconds = _MICROSECONDS_PER_UNIT.get(unit) or _MICROSECONDS_PER_UNIT.get(unit.removesuffix("s"))
        if not match or not unit_microseconds or not (reference := _parse_reference_time(match[2])):
            return None
        import cftime

        # Old climatologies count from a year 0, which CF's standard calendar no longer has.
        local_time, shift = reference
        calendar_name, has_year_zero = calendar.strip().lower() or "standard", local_time.startswith("0000-") or None
        try:
            with _suppress_cf_warnings():
                origin = cftime.num2date(0, f"seconds since {local_time}", calendar_name, has_year_zero=has_year_zero)
                return cls(origin + shift, unit_microseconds)
        except (ValueError, TypeError, OverflowError):
            return None

    def format_date(self, value: Fraction, precision: Fraction) -> str:
        """Return the date of `value` in ISO 8601 form, as selections accept it, without trailing zeros.

        The date is rounded to the coarsest of a minute, a second and a millisecond that moves it by at most
        `precision`, which is in the unit of `value`.
        """
        exact, tolerance = value * self.microseconds_per_unit, precision * self.microseconds_per_unit
        candidates = (round(exact / step) * step for step in (60 * 10**6, 10**6, 10**3))
        offset = next((candidate for candidate in candidates if abs(candidate - exact) <= tolerance), round(exact))
        with _suppress_cf_warnings():
            text: str = (self.epoch + _MICROSECOND * offset).isoformat()
        return text.removesuffix("T00:00:00") if text.endswith("T00:00:00") else re.sub(r":00$", "", text)

    def parse_period(self, text: str) -> tuple[Fraction, Fraction]:
        """Return the start and exclusive end, as coordinate values, of the period that the date `text` names.

        `text` must match `DATE_PATTERN`. Its last field sets the length of the period: "2001-02" is a month. Raise
        `SlabcutError` if this calendar has no such date.
        """
        match = DATE_PATTERN.fullmatch(text)
        assert match
        fields = [int(field) for field in match.groups()[:6] if field]
        keys = ("year", "month", "day", "hour", "minute", "second")
        components = dict.fromkeys(keys, 0) | {"day": 1} | dict(zip(keys, fields, strict=False))
        decimals = match[7] or ""
        try:
            if components["year"] == 0 and not self.epoch.has_year_zero:
                raise ValueError
            with _suppress_cf_warnings():
                start = self.epoch.replace(**components, microsecond=int(decimals.ljust(6, "0")))
                if len(fields) == 2:
                    end = start.replace(year=start.year + start.month // 12, month=start.month % 12 + 1)
                else:
                    seconds = (86400, 3600, 60, 1)[len(fields) - 3]
                    end = start + _MICROSECOND * (seconds * 10 ** (6 - len(decimals)))
                start_value, end_value = (
                    (date - self.epoch) // _MICROSECOND / self.microseconds_per_unit for date in (start, end)
                )
        except ValueError:
            raise SlabcutError(f"There is no {text} in the file's calendar, {self.epoch.calendar}.") from None
        return start_value, end_value

    def list_month_starts(self, low: Fraction, high: Fraction) -> list[tuple[Fraction, int]]:
        """Return the first value and the number (1 to 12) of each month, from that of `low` to the one after `high`.

        Raise OverflowError if the values are beyond the calendar's range, or span over `_MAX_LISTED_DAYS`.
        """
        if (high - low) * self.microseconds_per_unit > _MAX_LISTED_DAYS * _MICROSECONDS_PER_UNIT["day"]:
            raise OverflowError
        starts: list[tuple[Fraction, int]] = []
        with _suppress_cf_warnings():
            date = self.epoch + _MICROSECOND * math.floor(low * self.microseconds_per_unit)
            while not starts or starts[-1][0] <= high:
                date = date.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
                starts.append(((date - self.epoch) // _MICROSECOND / self.microseconds_per_unit, date.month))
                date += timedelta(days=31)
        return starts


def _suppress_cf_warnings() -> warnings.catch_warnings:
    """Return a context manager that ignores `cftime.CFWarning`."""
    import cftime

    return warnings.catch_warnings(action="ignore", category=cftime.CFWarning)
