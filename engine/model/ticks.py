"""Places the labeled ticks of an axis and sizes scale bars, in the file's coordinates. Nothing here reads a file."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.calendar import DATE_PATTERN, Calendar
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.metadata import Axis, Spacing, get_compass_directions, to_micrometers

_MIN_TICK_SPACING_PIXELS = 48
_LABEL_GAP_PIXELS = 14
_SAMPLE_COUNT = 512
_MAX_LABEL_LENGTH = 24
_SECONDS_PER_MONTH = 2_629_800
_SECOND_STEPS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800)
_LENGTH_UNITS = {"km": 1e9, "m": 1e6, "mm": 1e3, "µm": 1.0, "nm": 1e-3, "pm": 1e-6}


class Tick(NamedTuple):
    """A `label` at the fractional index `position`. Element i is centered on position i."""

    position: float
    label: str


class ScaleBar(NamedTuple):
    """A bar that is `length` image pixels long, which `label` gives in physical units."""

    length: float
    label: str


def has_tick_coordinates(coordinates: CoordinateIndex | None) -> bool:
    """Return True if the ticks of `coordinates` show coordinates, and False if they show indices."""
    return coordinates is not None and coordinates.has_coordinates and coordinates.is_cached


def get_tick_unit(coordinates: CoordinateIndex | None) -> str:
    """Return the unit of the tick labels of `coordinates`, such as "µm" or "°N". Indices and dates have none."""
    if coordinates is None or not has_tick_coordinates(coordinates) or coordinates.calendar:
        return ""
    directions = get_compass_directions(coordinates.unit)
    return f"°{directions[0]}" if directions else {"um": "µm"}.get(coordinates.unit, coordinates.unit)


def select_coordinates(coordinates: CoordinateIndex, indices: Sequence[int]) -> CoordinateIndex | None:
    """Return a cached index of the cached `coordinates` at the list `indices`, or None if it includes padding."""
    listed = np.asarray(indices)
    if not listed.size or listed.min() < 0 or listed.max() >= coordinates.extent:
        return None
    values = np.concatenate(list(coordinates.iter_value_blocks(indices)))
    selected = replace(coordinates.coordinates, read=values.__getitem__)
    axis = Axis(coordinates.axis.name, coordinates=lambda: selected)
    axis.coordinate_cache[len(values)] = selected
    return CoordinateIndex(axis, len(values))


def compute_ticks(
    coordinates: CoordinateIndex | None,
    start: float,
    stop: float,
    pixel_length: float,
    measure_text: Callable[[str], float],
) -> list[Tick]:
    """Return ascending ticks for the fractional indices `start` to `stop`, which span `pixel_length` screen pixels.

    The labels are round values, dates or text from `coordinates`, or indices if it has no cached coordinates. They do
    not overlap if `measure_text` returns the length of a label in screen pixels.
    """
    last_index = math.inf if coordinates is None else coordinates.extent - 1
    indices = range(max(0, math.ceil(start)), int(min(math.floor(stop), last_index)) + 1)
    if not indices or pixel_length <= 0 or stop <= start:
        return []
    scale = pixel_length / (stop - start)
    max_count = max(1.0, len(indices) * scale / _MIN_TICK_SPACING_PIXELS)

    def is_clear(first: Tick, second: Tick) -> bool:
        """Return True if the labels of `first` and of the later tick `second` are far enough apart."""
        half_lengths = (measure_text(first.label) + measure_text(second.label)) / 2
        return (second.position - first.position) * scale >= half_lengths + _LABEL_GAP_PIXELS

    for ticks in _iter_tick_candidates(coordinates, indices, max_count):
        if all(itertools.starmap(is_clear, itertools.pairwise(ticks))):
            return ticks
    return []


def _iter_tick_candidates(
    coordinates: CoordinateIndex | None, indices: range, max_count: float
) -> Iterator[list[Tick]]:
    """Yield ever sparser lists of at most about `max_count` ticks for `indices`, with round labels if possible."""
    if coordinates is None or not has_tick_coordinates(coordinates):
        yield from _iter_element_ticks(indices, max_count, str)
        return
    if not coordinates.is_text and len(indices) > max(2, max_count):
        sampled = indices[:: -(-len(indices) // _SAMPLE_COUNT)]
        positions = np.array(sorted({*sampled, indices[-1]}))
        values = np.append(next(coordinates.iter_value_blocks(sampled)), coordinates.get_value(indices[-1]))
        values = values[: len(positions)].astype("f8")
        if values[0] > values[-1]:
            positions, values = positions[::-1], values[::-1]
        if np.all(np.abs(values) < 1e300) and np.all(np.diff(values) > 0):
            low, high, calendar = float(values[0]), float(values[-1]), coordinates.calendar
            candidates = (
                _iter_round_dates(calendar, low, high, max_count)
                if calendar
                else _iter_round_numbers(low, high, max_count)
            )
            with contextlib.suppress(OverflowError, ValueError, SlabcutError):  # dates that the calendar lacks
                for labels in itertools.takewhile(lambda labels: len(labels) > 1, candidates):
                    yield sorted(Tick(float(np.interp(value, values, positions)), text) for value, text in labels)
    yield from _iter_element_ticks(indices, max_count, partial(coordinates.format_value, rounded=True))


def _iter_element_ticks(indices: range, max_count: float, format_index: Callable[[int], str]) -> Iterator[list[Tick]]:
    """Yield ever sparser ticks on the multiples of a round step in `indices`, labeled by `format_index`."""
    for step in map(round, _iter_round_steps(max(1.0, len(indices) / max_count))):
        multiples = indices[-indices.start % step :: step] or indices[:1]
        yield [Tick(index, format_index(index)[:_MAX_LABEL_LENGTH]) for index in multiples]


def _iter_round_steps(minimum: float) -> Iterator[float]:
    """Yield the numbers 1, 2 and 5 times a power of ten in ascending order, from the positive `minimum`."""
    for exponent in itertools.count(math.floor(math.log10(minimum))):
        yield from (step for digit in (1, 2, 5) if (step := float(f"{digit}e{exponent}")) >= minimum)


def _iter_round_numbers(low: float, high: float, max_count: float) -> Iterator[list[tuple[float, str]]]:
    """Yield ever sparser lists of the round values from `low` to `high`, each with its label."""
    for step in _iter_round_steps((high - low) / max_count):
        multiples = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
        yield [(multiple * step, f"{multiple * step:.12g}") for multiple in multiples]


def _iter_round_dates(
    calendar: Calendar, low: float, high: float, max_count: float
) -> Iterator[list[tuple[float, str]]]:
    """Yield ever sparser lists of the round dates of `calendar` from the value `low` to `high`, with their labels."""
    units_per_second = 10**6 / calendar.microseconds_per_unit
    min_seconds = (high - low) / max_count / units_per_second
    first_day = calendar.format_date(Fraction(low), Fraction(0)).partition("T")[0]
    year = int(first_day[:-6])
    if min_seconds <= _SECOND_STEPS[-1]:
        midnight = _parse_period_start(calendar, first_day)
        for step in (seconds * units_per_second for seconds in _SECOND_STEPS if seconds >= min_seconds):
            multiples = range(math.ceil((low - midnight) / step), math.floor((high - midnight) / step) + 1)
            values = [midnight + multiple * step for multiple in multiples]
            dates = [calendar.format_date(value, Fraction(0)) for value in values]
            # The first label has the date, and the later ones only at midnight.
            texts = [date.replace("T", " ") for date in dates[:1]] + [date.rpartition("T")[2] for date in dates[1:]]
            yield list(zip(map(float, values), texts, strict=True))
    for month_step in itertools.chain((1, 2, 3, 6), (12 * round(step) for step in _iter_round_steps(1))):
        if month_step * _SECONDS_PER_MONTH >= min_seconds:
            labels = []
            for month in itertools.count(-(-12 * year // month_step) * month_step, month_step):
                text = f"{month // 12:04}-{month % 12 + 1:02}"
                if (value := float(_parse_period_start(calendar, text))) > high:
                    break
                if value >= low:
                    labels.append((value, text if month_step < 12 else text[:-3]))
            yield labels


def _parse_period_start(calendar: Calendar, text: str) -> Fraction:
    """Return the value at which the date `text` starts in `calendar`. Raise ValueError unless its year is 0 to 9999."""
    if not DATE_PATTERN.fullmatch(text):
        raise ValueError(f"The year of {text!r} is outside 0 to 9999.")
    return calendar.parse_period(text)[0]


def get_pixel_spacing(coordinates: CoordinateIndex | None, step: int = 1) -> Spacing | None:
    """Return the distance between elements `step` apart, or None unless `coordinates` are uniform and have a unit.

    Dates have no such distance. Neither have latitude and longitude, since a degree varies in length across a map.
    """
    if coordinates is None or not has_tick_coordinates(coordinates) or coordinates.calendar:
        return None
    spacing = coordinates.spacing
    if spacing is None or not spacing.unit or get_compass_directions(spacing.unit):
        return None
    return Spacing(abs(spacing.size * step), spacing.unit)


def compute_scale_bar(spacing: Spacing, max_length: float) -> ScaleBar:
    """Return the longest bar of a round length that covers at most `max_length` image pixels of size `spacing`."""
    size, unit = spacing
    if micrometers := to_micrometers(size, unit):
        unit = next((name for name, factor in _LENGTH_UNITS.items() if micrometers * max_length >= factor), "pm")
        size = micrometers / _LENGTH_UNITS[unit]
    limit = size * max_length
    length = max(itertools.takewhile(lambda step: step <= limit, _iter_round_steps(limit / 3)))
    return ScaleBar(length / size, f"{length:g} {unit}")
