"""Selections on periodic coordinates: ranges of longitude across the seam, and months of every year."""

import math
from collections.abc import Collection
from fractions import Fraction

import numpy as np

from slabcut.engine.indexing.coordinate_search import CoordinateSearch, ValueInterval
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, to_index_array
from slabcut.engine.types import Array

FULL_TURN = 360

_LONGITUDE_TOLERANCE = Fraction(1, 1000)  # in degrees; a grid may store a meridian twice, as 0 and 360


def find_longitudes(search: CoordinateSearch, west: Fraction, east: Fraction) -> tuple[AxisIndices, float | None]:
    """Return the positions of the longitudes from `west` eastward to `east`, on the monotonic axis of `search`.

    Also return the start of the 360 degrees in which they are monotonic, or None if the stored coordinates are. Raise
    SlabcutError if `west` exceeds `east` and the range would join the two ends of a regional grid.
    """
    lowest, highest = sorted(float(search.get_value(position)) for position in (0, -1))
    if not highest - lowest <= 2 * FULL_TURN:  # unwrapped angles, as along a track
        return search.find_in_range(ValueInterval(west), ValueInterval(east)), None
    if east - west > FULL_TURN:
        return range(len(search.indices)), None
    if is_reversed := west > east:
        east = west + (east - west) % FULL_TURN
        if east >= FULL_TURN and west >= FULL_TURN // 2:  # 350:40 gives -10 to 40
            west, east = west - FULL_TURN, east - FULL_TURN
    pieces = _find_pieces(search, west, east, Fraction(lowest), Fraction(highest))
    if len(pieces) <= 1:
        return next(iter(pieces.values()), range(0)), None
    widest_gap = 1.5 * (highest - lowest) / (len(search.indices) - 1)
    if is_reversed and lowest + FULL_TURN - highest > widest_gap:
        raise search.create_error(
            f"has its bounds in reverse order, and {search.axis_name} does not circle the globe: it runs from "
            f"{search.coordinates.format_label(search.indices)}."
        )
    origin = min(
        float(search.get_value(piece[end])) - shift for shift, piece in pieces.items() for end in (0, -1)
    ) - float(_LONGITUDE_TOLERANCE / 2)
    is_descending = search.monotonic_order is not None and search.monotonic_order.is_descending
    shifts = sorted(pieces, reverse=not is_descending)
    return create_indices(np.concatenate([to_index_array(pieces[shift]) for shift in shifts])), origin


def _find_pieces(
    search: CoordinateSearch, west: Fraction, east: Fraction, lowest: Fraction, highest: Fraction
) -> dict[int, AxisIndices]:
    """Return the positions that `search` finds from `west` to `east` plus each multiple of 360, by that shift.

    The axis spans `lowest` to `highest`. Each meridian is taken once, by the smallest shift that has it, unless the
    unshifted range has it twice.
    """
    turn_counts = range(math.floor((lowest - east) / FULL_TURN), math.ceil((highest - west) / FULL_TURN) + 1)
    pieces: dict[int, AxisIndices] = {}
    covered: list[Fraction] = []
    for shift in sorted((turn_count * FULL_TURN for turn_count in turn_counts), key=abs):
        low, high = west, east
        if covered:
            # A piece extends the others on one side, and stops before it would repeat their far end.
            first, last = min(covered), max(covered)
            if shift > max(pieces):
                low, high = max(west, last - FULL_TURN + _LONGITUDE_TOLERANCE), first - _LONGITUDE_TOLERANCE
            else:
                low, high = last + _LONGITUDE_TOLERANCE, min(east, first + FULL_TURN - _LONGITUDE_TOLERANCE)
        if piece := search.find_in_range(ValueInterval(low + shift), ValueInterval(high + shift)):
            pieces[shift] = piece
            covered += [Fraction(float(search.get_value(piece[end]))) - shift for end in (0, -1)]
    return pieces


def find_months(search: CoordinateSearch, months: Collection[int]) -> AxisIndices:
    """Return the ascending positions of the times of `search` that fall in `months` (1 to 12) of any year.

    Raise SlabcutError if the times are beyond the range of their calendar.
    """
    coordinates = search.coordinates

    def is_in_months(values: Array) -> Array:
        """Return the mask of the times `values` that are in one of `months`."""
        assert coordinates.calendar
        is_finite, is_float = np.isfinite(values), values.dtype.kind == "f"
        if not (finite := values[is_finite]).size:
            return is_finite
        low, high = (Fraction(float(end) if is_float else int(end)) for end in (finite.min(), finite.max()))
        try:
            starts, month_numbers = zip(*coordinates.calendar.list_month_starts(low, high), strict=True)
        except (OverflowError, ValueError):
            raise search.create_error(
                f"needs dates, and the values {float(low):g} to {float(high):g} are beyond the calendar's range."
            ) from None
        if is_float:  # as in a range of dates, a time within rounding error of a month's start belongs to that month
            exact_starts = np.array(starts, "f8")
            start_counts = np.maximum(
                exact_starts.astype(values.dtype).searchsorted(values, "right"),
                exact_starts.searchsorted(values + coordinates.compute_tolerance(values), "right"),
            )
        else:
            start_counts = np.array(list(map(math.ceil, starts))).searchsorted(values.astype("i8"), "right")
        return np.asarray(np.isin(month_numbers, list(months))[start_counts - 1] & is_finite)

    return create_indices(search.find_matches(is_in_months))
