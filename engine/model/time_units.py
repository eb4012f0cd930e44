"""Converts CF time coordinates between units, such as from "hours since 2001-02-01" to "days since 2001-01-01"."""

import warnings
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from slabcut.engine.model.attributes import AttributeLookup, extract_strings
from slabcut.engine.model.calendar import Calendar
from slabcut.engine.types import Array, DType

_CALENDAR_ALIASES = {"": "standard", "gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


class TimeUnits(NamedTuple):
    """The CF attributes `units` and `calendar` of a coordinate. `calendar` is the canonical name."""

    units: str
    calendar: str

    @classmethod
    def from_attributes(cls, attributes: AttributeLookup) -> "TimeUnits":
        """Return the units and calendar in `attributes`, which need not be those of a time."""
        units, calendar = (" ".join(extract_strings(attributes.get(key))).strip() for key in ("units", "calendar"))
        return cls(units, _CALENDAR_ALIASES.get(calendar.lower(), calendar.lower()))


def rebase_times(values: Array, source_units: TimeUnits, target_units: TimeUnits) -> Array | None:
    """Return `values` in `target_units`, or None unless both units are equal or are times in one calendar.

    The result is `values` itself if the units are equal, int64 if integers stay integers, and otherwise float64.
    """
    if source_units == target_units:
        return values
    source, target = Calendar.from_units(*source_units), Calendar.from_units(*target_units)
    if not source or not target or source_units.calendar != target_units.calendar or values.dtype.kind not in "iuf":
        return None
    if source.epoch.has_year_zero != target.epoch.has_year_zero:
        return None
    factor = source.microseconds_per_unit / target.microseconds_per_unit
    offset = Fraction((source.epoch - target.epoch) // timedelta(microseconds=1)) / target.microseconds_per_unit
    if values.dtype.kind in "iu":
        exact_values = [value * factor + offset for value in values.ravel().tolist()]
        is_integral = all(value.denominator == 1 and abs(value) < 2**63 for value in exact_values)
        convert, dtype = (int, "i8") if is_integral else (float, "f8")
        return np.array(list(map(convert, exact_values)), dtype).reshape(values.shape)
    return np.asarray(values.astype("f8") * factor.numerator / factor.denominator + float(offset))


def format_timestamp(calendar: Calendar, value: float) -> str:
    """Return the time `value` of `calendar` in ISO 8601, to the millisecond, or "" if it is NaN or out of range."""
    try:
        milliseconds = round(Fraction(value) * calendar.microseconds_per_unit / 1000)
        with warnings.catch_warnings(action="ignore"):  # cftime warns about years before 1
            return str((calendar.epoch + timedelta(milliseconds=milliseconds)).isoformat())
    except (OverflowError, ValueError):
        return ""


def narrow_if_exact(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype` if that changes none of them, and otherwise unchanged."""
    with np.errstate(all="ignore"):
        narrowed = values.astype(dtype)
    return narrowed if np.array_equal(narrowed, values, equal_nan=values.dtype.kind == "f") else values
