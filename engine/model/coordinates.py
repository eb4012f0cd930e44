"""Reads, caches and formats the coordinates along an axis."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.model.calendar import Calendar
from slabcut.engine.model.metadata import Axis, Coordinates, Spacing, get_compass_directions, to_micrometers
from slabcut.engine.types import Array, IntArray, to_slice

_SAMPLED_STEP_COUNT = 1000
_STEP_TOLERANCE = 1e-3  # as a fraction of the step
_DATE_TOLERANCE_MICROSECONDS = 10**5
_MICROSECONDS_PER_DAY = 86400 * 10**6


class _Precision(NamedTuple):
    """The estimated resolution and rounding errors of floating-point coordinates."""

    min_step: float
    """The smallest nonzero step among the first `_SAMPLED_STEP_COUNT` coordinates."""
    relative_error: float
    """The rounding error of the float type that stored the coordinates."""
    absolute_error: float
    """The allowance for rounding in the arithmetic that produced the coordinates."""


def preload_coordinates(coordinate_indexes: Sequence["CoordinateIndex"]) -> None:
    """Cache the coordinates of each axis of up to `config.max_cached_coordinates` elements, ignoring read errors."""
    for coordinate_index in coordinate_indexes:
        if coordinate_index.axis.coordinates and coordinate_index.extent <= config.max_cached_coordinates:
            with contextlib.suppress(SlabcutError):
                coordinate_index.coordinates  # noqa: B018 - the property caches its result


def compute_aspect_ratio(row_coordinates: "CoordinateIndex", column_coordinates: "CoordinateIndex") -> float | None:
    """Return a pixel's height divided by its width, or None unless both spacings are cached and in the same unit."""
    height, width = (
        _normalize_spacing(coordinate_index.spacing) if coordinate_index.is_cached else None
        for coordinate_index in (row_coordinates, column_coordinates)
    )
    return abs(height.size / width.size) if height and width and height.unit == width.unit else None


def _normalize_spacing(spacing: Spacing | None) -> Spacing | None:
    """Return `spacing` in a comparable unit: "um" for any length, and "degrees" for latitude or longitude."""
    if spacing and (size := to_micrometers(*spacing)):
        return Spacing(size, "um")
    return spacing._replace(unit="degrees") if spacing and get_compass_directions(spacing.unit) else spacing


class CoordinateIndex:
    """The coordinates of one `axis` of length `extent`, which are read on first use.

    An axis with a `declared_spacing` but no stored coordinates has uniform ones that start at 0. Unless `is_cached` is
    True, any access may read the file.
    """

    def __init__(self, axis: Axis, extent: int, declared_spacing: Spacing | None = None) -> None:
        """Wrap `axis` of length `extent`, reading nothing. `declared_spacing` applies if it stores no coordinates."""
        self.axis, self.extent, self._declared_spacing = axis, extent, declared_spacing

    @property
    def name(self) -> str:
        """The axis's name in the file, escaped for display, or "" if it has none."""
        return escape_text(self.axis.name)

    @property
    def has_coordinates(self) -> bool:
        """True if the axis stores coordinates, or has a declared spacing with a unit."""
        return bool(self.axis.coordinates or (self._declared_spacing and self._declared_spacing.unit))

    @property
    def is_cached(self) -> bool:
        """True if the coordinates are available without reading the file."""
        return self.axis.coordinates is None or self.extent in self.axis.coordinate_cache

    @cached_property
    def coordinates(self) -> Coordinates:
        """The reader of the coordinates, served from memory up to `config.max_cached_coordinates` elements."""
        if self.axis.coordinates is None:
            assert self._declared_spacing is not None
            return create_uniform_coordinates(self._declared_spacing)
        if not self.is_cached:
            coordinates = self.axis.coordinates()
            if self.extent > config.max_cached_coordinates:
                return coordinates
            values = coordinates.read(slice(0, self.extent, 1))
            self.axis.coordinate_cache[self.extent] = replace(coordinates, read=values.__getitem__)
        return self.axis.coordinate_cache[self.extent]

    @property
    def is_text(self) -> bool:
        """True if the coordinates are text labels instead of numbers. This may read the file."""
        return self.coordinates.dtype.hasobject

    def _get_text_attribute(self, name: str) -> str:
        """Return the attribute `name` of the coordinates as escaped text, or "" if it is absent."""
        value = self.coordinates.attributes.get(name) if self.has_coordinates else None
        return "" if value is None or not np.size(value) else escape_text(decode_text(np.ravel(value)[0])).strip()

    @cached_property
    def unit(self) -> str:
        """The "units" attribute of the coordinates as escaped text, or "" if there is none."""
        return self._get_text_attribute("units")

    @cached_property
    def calendar(self) -> Calendar | None:
        """The calendar, or None unless the coordinates are times since a reference date."""
        return None if self.is_text else Calendar.from_units(self.unit, self._get_text_attribute("calendar"))

    def iter_value_blocks(self, indices: Sequence[int]) -> Iterator[Array]:
        """Yield the coordinates at `indices`, in that order, in blocks of at most `config.max_cached_coordinates`."""
        for start in range(0, len(indices), config.max_cached_coordinates):
            yield read_coordinates(self.coordinates, indices[start : start + config.max_cached_coordinates])

    def shift_longitudes(self, origin: float) -> "CoordinateIndex":
        """Return an index of these longitudes moved into the 360 degrees from `origin`. It reads them on first use."""
        axis = replace(self.axis, coordinates=lambda: shift_longitudes(self.coordinates, origin))
        if self.is_cached:
            axis.coordinate_cache[self.extent] = shift_longitudes(self.coordinates, origin)
        return CoordinateIndex(axis, self.extent)

    def get_value(self, index: int) -> Any:
        """Return the coordinate at the non-negative `index`. This may read the file."""
        return next(self.iter_value_blocks(range(index, index + 1)))[0]

    @cached_property
    def _precision(self) -> _Precision:
        """The smallest step and the rounding errors, estimated from the first `_SAMPLED_STEP_COUNT` coordinates."""
        stored = next(self.iter_value_blocks(range(min(self.extent, _SAMPLED_STEP_COUNT))))
        with np.errstate(all="ignore"):
            values = stored[np.isfinite(stored)].astype("f8")
            steps = np.abs(np.diff(values))
            is_single_precision = np.array_equal(values, values.astype("f4")) and np.any(values * 1024 % 1)
        min_step = float(steps[steps > 0].min(initial=np.inf))
        relative_error = float(np.finfo("f4").eps) / 2 if is_single_precision else 4 * float(np.finfo("f8").eps)
        absolute_error = (
            min(min_step / 1e4, _DATE_TOLERANCE_MICROSECONDS / float(self.calendar.microseconds_per_unit))
            if self.calendar
            else min_step / 1e6
        )
        return _Precision(min_step, relative_error, absolute_error if min_step < np.inf else 0)

    def compute_tolerance(self, values: Array) -> Array:
        """Return how far each of the float `values` may be from the decimal it represents, as 0.1 + 0.2 is from 0.3.

        The tolerance is at most 1% of the smallest step.
        """
        min_step, relative_error, absolute_error = self._precision
        magnitude = np.abs(np.nan_to_num(values.astype("f8"), posinf=0, neginf=0))
        return np.asarray(np.minimum(magnitude * relative_error + absolute_error, min_step / 100))

    @cached_property
    def spacing(self) -> Spacing | None:
        """The step between coordinates, negative if they descend, or None if it is unknown or not uniform."""
        if self.axis.coordinates is None or not 1 < self.extent <= config.max_cached_coordinates or self.is_text:
            return self._declared_spacing
        values = next(self.iter_value_blocks(range(self.extent)))
        size = find_uniform_step(float(values[0]), float(values[-1]), self.extent, [values])
        return None if size is None else Spacing(size, self.unit)

    def format_value(self, index: int, *, rounded: bool = False) -> str:
        """Return the shortest text that selects the element at `index` by its coordinate value.

        If `rounded`, the text is for display: a number of over six digits is rounded to about a hundredth of the step.
        """
        value = self.get_value(index)
        if self.is_text or not np.isfinite(value):
            return str(value)
        tolerance = float(self.compute_tolerance(np.array([value]))[0]) if value.dtype.kind == "f" else 0
        if self.calendar:
            with contextlib.suppress(OverflowError, ValueError):
                number = Fraction(float(value) if value.dtype.kind == "f" else int(value))
                date = self.calendar.format_date(number, Fraction(tolerance))
                step_microseconds = self._precision.min_step * float(self.calendar.microseconds_per_unit)
                return date.partition("T")[0] if _MICROSECONDS_PER_DAY <= step_microseconds < np.inf else date
        if value.dtype.kind != "f":
            return str(value)
        candidates = (float(f"{value:.{digit_count}g}") for digit_count in range(1, 18))
        shortest = next((candidate for candidate in (0.0, *candidates) if _is_close(candidate, value, tolerance)), None)
        if shortest is None:
            return str(value)
        if rounded and (six_digit_value := float(f"{shortest:.6g}")) != shortest:
            step = self._precision.min_step
            decimal_count = max(0, math.ceil(2 - math.log10(step))) if step < np.inf else None
            return str(six_digit_value if decimal_count is None else round(shortest, decimal_count) + 0.0)  # never -0.0
        return str(shortest)

    def format_label(self, indices: Sequence[int], *, rounded: bool = False) -> str:
        """Return the coordinate range of `indices`, such as "-29.0 to 29.0 degrees_north", or "" if there is none.

        Indices outside the axis are padding, which has no coordinates, so they are skipped. `rounded` is passed to
        `format_value`.
        """
        valid_indices: Sequence[int]
        if isinstance(indices, range):
            entry_bound, exit_bound = (0, self.extent) if indices.step > 0 else (self.extent - 1, -1)
            start, stop = (len(range(indices.start, bound, indices.step)) for bound in (entry_bound, exit_bound))
            valid_indices = indices[start:stop]
        else:
            listed = np.asarray(indices)
            valid_indices = listed[(listed >= 0) & (listed < self.extent)].tolist()
        if not valid_indices or not self.has_coordinates:
            return ""
        end_indices = dict.fromkeys((valid_indices[0], valid_indices[-1]))
        range_text = " to ".join(self.format_value(index, rounded=rounded) for index in end_indices)
        return range_text if self.calendar else f"{range_text} {self.unit}".rstrip()

    def format_cached_label(self, indices: Sequence[int] | int) -> str:
        """Return a short label for `indices`, such as "12.5 °N", or "" if that would require reading the file."""
        indices = range(indices, indices + 1) if isinstance(indices, int) else indices
        label = self.format_label(indices, rounded=True) if self.is_cached else ""
        directions = get_compass_directions(self.unit) if label else ""
        return f"{label.removesuffix(self.unit)}°{directions[0]}" if directions else label


def read_coordinates(coordinates: Coordinates, indices: Sequence[int]) -> Array:
    """Return the values of `coordinates` at the non-empty `indices`, a range or a list within the axis."""
    if isinstance(indices, range):
        values = coordinates.read(to_slice(indices if indices.step > 0 else indices[::-1]))
        return values if indices.step > 0 else values[::-1]
    listed = np.asarray(indices)
    values, block_numbers = np.empty(len(listed), coordinates.dtype), listed // config.max_cached_coordinates
    for block_number in np.unique(block_numbers):
        members = listed[is_member := block_numbers == block_number]
        first_index, last_index = int(members.min()), int(members.max())
        values[is_member] = coordinates.read(slice(first_index, last_index + 1, 1))[members - first_index]
    return values


def compute_longitude_shifts(longitudes: Array, origin: float | None) -> IntArray:
    """Return the multiple of 360 that moves each of `longitudes` into the 360 degrees from `origin`; zeros if None."""
    if origin is None:
        return np.zeros(np.shape(longitudes), np.int64)
    turn_counts = np.nan_to_num(np.floor((np.asarray(longitudes, "f8") - origin) / 360), posinf=0, neginf=0)
    return np.asarray(-360 * turn_counts, np.int64)


def shift_longitudes(coordinates: Coordinates, origin: float) -> Coordinates:
    """Return `coordinates` moved into the 360 degrees from `origin`. Unsigned and 8-bit integers get a wider type."""
    dtype = coordinates.dtype if coordinates.dtype.kind == "f" else np.promote_types(coordinates.dtype, np.int16)

    def read_shifted(index_slice: slice) -> Array:
        """Return the shifted coordinates at the ascending `index_slice`."""
        values = coordinates.read(index_slice)
        return np.asarray(values + compute_longitude_shifts(values, origin), dtype)

    return replace(coordinates, dtype=dtype, read=read_shifted)


def _is_close(candidate: float, value: Any, tolerance: float) -> bool:
    """Return True if `candidate` rounds to `value` in the dtype of `value`, or is within `tolerance` of it."""
    with np.errstate(over="ignore"):
        return bool(value.dtype.type(candidate) == value or abs(candidate - float(value)) <= tolerance)


def find_uniform_step(first: float, last: float, count: int, blocks: Iterable[Array]) -> float | None:
    """Return the step of `count` (at least 2) coordinates from `first` to `last`, or None if it is not uniform.

    `blocks` yields the coordinates in order.
    """
    step, offset = float(f"{(last - first) / (count - 1):.12g}"), 0  # 12 digits drop the rounding noise
    for values in blocks:
        rounding_error = (
            2 * float(np.finfo(values.dtype).eps) * max(abs(first), abs(last)) if values.dtype.kind == "f" else 0
        )
        with np.errstate(all="ignore"):
            error = np.abs(values - (first + step * np.arange(offset, offset := offset + len(values))))
        if not step or not np.all(error <= _STEP_TOLERANCE * abs(step) + rounding_error):
            return None
    return step


def create_uniform_coordinates(spacing: Spacing, origin: float = 0.0) -> Coordinates:
    """Return coordinates that start at `origin` and increase by `spacing`."""
    return Coordinates(
        np.dtype("f8"),
        lambda index_slice: origin + spacing.size * np.arange(index_slice.start, index_slice.stop, index_slice.step),
        {"units": spacing.unit},
    )
