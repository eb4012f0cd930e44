"""Resolves a selection by coordinate value or label to indices."""

import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.coordinate_search import CoordinateSearch, ValueInterval
from slabcut.engine.indexing.index_list import (
    MAX_LIST_LENGTH,
    AxisIndices,
    IndexList,
    create_indices,
    to_ascending,
    to_index_array,
)
from slabcut.engine.indexing.parser import ValueSelector
from slabcut.engine.indexing.periodic import FULL_TURN, find_longitudes, find_months
from slabcut.engine.indexing.positions import RangeSelector
from slabcut.engine.model.calendar import DATE_PATTERN, parse_month, parse_months
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.metadata import get_compass_directions
from slabcut.engine.types import IntArray

_NUMBER_PATTERN = re.compile(
    r"([+-]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(?:E[+-]?[0-9]{1,2})?)\s*°?\s*([NSEW]?)"
)
_PLAUSIBLE_YEARS = range(1600, 2401)


class ValueMatches(NamedTuple):
    """The result of a selection by value that is a list."""

    positions: IntArray
    longitude_origin: float | None = None
    """For a range across the seam of a longitude axis, the start of the 360 degrees in which it is monotonic."""


def resolve_value_selector(
    selector: ValueSelector, coordinate_index: CoordinateIndex, indices: AxisIndices
) -> RangeSelector | int | ValueMatches:
    """Return the position, range or list within `indices` whose coordinates match `selector`.

    `indices` are the source indices that are still selected on the axis that `coordinate_index` describes. Raise
    SlabcutError if the axis has no coordinates or is padded, or if `selector` is invalid, ambiguous or matches nothing.
    """
    axis_name = escape_text(selector.name)
    if not coordinate_index.has_coordinates:
        raise SlabcutError(f"The file gives {axis_name} no coordinates. Select by index, as in {axis_name}=10:50.")
    if not indices:
        raise SlabcutError(f"{selector} matches nothing: the axis is empty.")
    if not 0 <= (ascending := to_ascending(indices))[0] <= ascending[-1] < coordinate_index.extent:
        raise SlabcutError(f"The padding of {axis_name} has no coordinates. Select by value first, and then pad.")
    search = CoordinateSearch(selector, coordinate_index, indices)
    if selector.is_list:
        return ValueMatches(_find_list(search))
    if len(selector.bounds) == 1:
        positions, is_period = _find_value(search, selector.bounds[0])
        # A year keeps the axis whatever it matches, so that a short record gives a result of the same rank.
        if len(positions) == 1 and not _is_year(search, selector.bounds[0]):
            return positions[0]
        if not is_period:
            raise search.create_error(
                f"matches {len(positions):,} elements. To keep them all, write "
                f"{axis_name}.value={selector.bounds[0]}:{selector.bounds[0]}."
            )
        return _to_selector(positions)
    positions, longitude_origin = (_find_label_range(search), None) if coordinate_index.is_text else _find_range(search)
    if not positions:
        raise _create_no_match_error(search)
    return _to_selector(positions[:: selector.step], longitude_origin)


def _to_selector(positions: AxisIndices, longitude_origin: float | None = None) -> RangeSelector | ValueMatches:
    """Return the non-empty `positions` as a range, unless they are irregular or have a `longitude_origin`."""
    if isinstance(positions, IndexList) or longitude_origin is not None:
        return ValueMatches(to_index_array(positions), longitude_origin)
    stop = positions[-1] + (1 if positions.step > 0 else -1)
    return RangeSelector(positions.start, stop if stop >= 0 else None, positions.step)


def _create_no_match_error(search: CoordinateSearch) -> SlabcutError:
    """Return the error for a `search` that matches nothing, with the range of its axis."""
    label = search.coordinates.format_label(search.indices)
    return search.create_error(f"matches nothing: {search.axis_name} runs from {label}.")


def _is_longitude(search: CoordinateSearch) -> bool:
    """Return True if the coordinates of `search` are in degrees east."""
    return get_compass_directions(search.coordinates.unit) == "EW"


def _find_list(search: CoordinateSearch) -> IntArray:
    """Return the positions that the list of `search` selects. Raise SlabcutError if an item matches nothing."""
    parts, length = [np.empty(0, np.int64)], 0
    for text in search.selector.bounds:
        positions, _ = _find_value(search, text)
        if (length := length + len(positions)) > MAX_LIST_LENGTH:
            raise search.create_error(f"matches at least {length:,} elements; the limit is {MAX_LIST_LENGTH:,}.")
        parts.append(to_index_array(positions))
    listed = np.concatenate(parts)
    if search.selector.is_complement:
        return np.delete(np.arange(len(search.indices)), listed)
    # A list of months filters every year, so the times stay in their order.
    is_months = not search.coordinates.is_text and all(map(parse_months, search.selector.bounds))
    return np.unique(listed) if is_months else listed


def _find_value(search: CoordinateSearch, text: str) -> tuple[AxisIndices, bool]:
    """Return the positions that the one coordinate `text` matches, and whether it denotes a period of time.

    Raise SlabcutError if there are none.
    """
    is_nearest, period = search.selector.kind == "nearest", FULL_TURN if _is_longitude(search) else None
    if search.coordinates.is_text:
        if is_nearest:
            raise search.create_error(f"needs numbers or dates, and {search.axis_name} has labels. Use .value.")
        return create_indices([search.find_label(text)]), False
    if search.coordinates.calendar and (months := parse_months(text)) and not is_nearest:
        if not (positions := find_months(search, months)):
            raise _create_no_match_error(search)
        return positions, True
    interval = _parse_interval(search, text, _is_year(search, text))
    if is_nearest:
        return create_indices([search.find_nearest(interval.begin, period)]), False
    if positions := search.find_in_range(interval, interval):
        return positions, interval.exclusive_end is not None
    nearest = search.find_nearest(interval.begin, period)
    if period:
        turn_count = round((Fraction(float(search.get_value(nearest))) - interval.begin) / period)
        shifted = ValueInterval(interval.begin + turn_count * period)
        if positions := search.find_in_range(shifted, shifted):
            return positions, False
    subject = f" for {text!r}" * search.selector.is_list
    label = search.coordinates.format_label(search.indices[nearest : nearest + 1])
    raise search.create_error(
        f"matches nothing{subject}. The nearest is {label}, which {search.axis_name}.nearest selects."
    )


def _get_ordered_bounds(selector: ValueSelector) -> tuple[str, ...]:
    """Return the two bounds of `selector` in the order of the axis, which a negative step reverses."""
    return selector.bounds if selector.step > 0 else selector.bounds[::-1]


def _find_label_range(search: CoordinateSearch) -> range:
    """Return the positions of the range of text labels of `search`.

    Raise SlabcutError if a label is unknown or ambiguous, or the bounds are reversed.
    """
    start, stop = _get_ordered_bounds(search.selector)
    first_position = search.find_label(start) if start else 0
    last_position = search.find_label(stop) if stop else len(search.indices) - 1
    if last_position < first_position:
        raise search.create_error("has its bounds in reverse order.")
    return range(first_position, last_position + 1)


def _find_range(search: CoordinateSearch) -> tuple[AxisIndices, float | None]:
    """Return the positions of the range of numbers, dates or months of `search`, and a longitude origin or None.

    Raise SlabcutError if the range is invalid, or is not of months and the coordinates are not monotonic.
    """
    selector = search.selector
    given_bounds = [text for text in selector.bounds if text]
    if search.coordinates.calendar and given_bounds and all(map(parse_month, given_bounds)):
        start, stop = _get_ordered_bounds(selector)
        first_month, last_month = parse_month(start) or 1, parse_month(stop) or 12
        month_count = (last_month - first_month) % 12 + 1
        return find_months(search, [(first_month + offset - 1) % 12 + 1 for offset in range(month_count)]), None
    if (order := search.monotonic_order) is None:
        raise search.create_error(
            f"needs monotonic coordinates, and those of {search.axis_name} are not, or some are "
            f"missing. Select by index, as in {search.axis_name}.index=10:50."
        )
    # Beside a plain number, four digits are a number too.
    has_years = all(_is_year(search, text) or not _NUMBER_PATTERN.fullmatch(text.upper()) for text in given_bounds)
    low, high = (_parse_interval(search, text, has_years) if text else None for text in selector.bounds)
    if not (low and high):
        return search.find_in_range(low, high), None
    is_reversed = low.begin >= high.exclusive_end if high.exclusive_end is not None else low.begin > high.begin
    if is_reversed and (order.is_descending or selector.step < 0):
        low, high = high, low
    elif is_reversed and not _is_longitude(search):
        raise search.create_error("has its bounds in reverse order. A range runs from low to high, and does not wrap.")
    if _is_longitude(search):
        return find_longitudes(search, low.begin, high.begin)
    return search.find_in_range(low, high), None


def _get_end_years(search: CoordinateSearch) -> list[int]:
    """Return the years of the first and last coordinates of `search`, ascending, without those that are not dates."""
    date_matches = (DATE_PATTERN.match(search.coordinates.format_value(search.indices[index])) for index in (0, -1))
    return sorted(int(date_match[1]) for date_match in date_matches if date_match)


def _is_year(search: CoordinateSearch, text: str) -> bool:
    """Return True if `search` is on a time axis and `text` is four digits: a plausible year, or one of the axis."""
    if not (re.fullmatch("[0-9]{4}", text) and search.coordinates.calendar):
        return False
    if int(text) in _PLAUSIBLE_YEARS or text.startswith("0"):
        return True
    years = _get_end_years(search)
    return bool(years) and years[0] <= int(text) <= years[-1]


def _parse_interval(search: CoordinateSearch, text: str, accepts_year: bool) -> ValueInterval:
    """Parse the bound `text` of `search` as a date, or as a number with an optional compass direction.

    A date gives its whole period, and so does a year if `accepts_year`. S or W negates a number. Raise SlabcutError if
    `text` is none of these, or is a date on an axis without a calendar.
    """
    coordinates, number_match = search.coordinates, _NUMBER_PATTERN.fullmatch(text.upper())
    if calendar := coordinates.calendar:
        if accepts_year and _is_year(search, text):
            return ValueInterval(calendar.parse_period(f"{text}-01")[0], calendar.parse_period(f"{text}-12")[1])
        if month := parse_month(text):
            if len(set(years := _get_end_years(search))) != 1:
                raise search.create_error(
                    f"needs a year, since {search.axis_name} has several. Write it as "
                    f"{max(years, default=2001):04}-{month:02}."
                )
            text = f"{years[0]:04}-{month:02}"
        if DATE_PATTERN.fullmatch(text):
            return ValueInterval(*calendar.parse_period(text))
    if (
        number_match
        and number_match[2] in get_compass_directions(coordinates.unit)
        and not (number_match[2] and text[0] in "+-")
    ):
        return ValueInterval(Fraction(number_match[1]) * (-1 if number_match[2] in ("S", "W") else 1))
    example = coordinates.format_value(search.indices[0])
    if DATE_PATTERN.fullmatch(text) or parse_month(text):
        units = f"its units are {coordinates.unit!r}" if coordinates.unit else "it has no units"
        raise search.create_error(
            f"takes no dates: {units}, in no calendar that slabcut reads. Give a number such as {example}."
        )
    raise search.create_error(
        f"has {text!r}, which is not a coordinate. Write the bounds like {example}, with a colon between."
        + " Dec:Feb or DJF selects those months of every year." * bool(coordinates.calendar)
    )
