"""Combines the cell bounds of an axis, and longitudes that wrap around, when its elements are binned or resized."""

from collections.abc import Callable

import numpy as np

from slabcut.engine.types import Array


def bin_bounds(bounds: Array, factor: int) -> Array:
    """Return the interval that spans each complete bin of `factor` rows of `bounds`, which has two columns.

    The columns keep the order that they have in the first row.
    """
    bins = bounds[: len(bounds) - len(bounds) % factor].reshape(-1, 2 * factor)
    spans = np.stack([np.fmin.reduce(bins, axis=1), np.fmax.reduce(bins, axis=1)], axis=1)
    return spans[:, ::-1] if len(bounds) and bounds[0, 0] > bounds[0, 1] else spans


def resize_bounds(bounds: Array, extent: int) -> Array:
    """Return the bounds of `extent` cells that evenly divide the index range of `bounds`, which has two columns."""
    is_reversed = (bounds[0, 0] > bounds[0, 1]) != (bounds[0].sum() > bounds[-1].sum())
    starts, stops = (bounds[:, ::-1] if is_reversed else bounds).astype(np.promote_types(bounds.dtype, "f4")).T
    positions = np.arange(extent + 1) * len(bounds) / extent
    cells = np.minimum(positions.astype(int), len(bounds) - 1)
    edges = (starts[cells] + (positions - cells) * (stops[cells] - starts[cells])).astype(starts.dtype)
    resized = np.stack([edges[:-1], edges[1:]], axis=1)
    return resized[:, ::-1] if is_reversed else resized


def add_longitude_shifts(longitudes: Array, shifts: Array) -> Array:
    """Return the sum of `longitudes` and `shifts`, in the type of `longitudes` unless that is too narrow."""
    dtype = longitudes.dtype if longitudes.dtype.kind == "f" else np.promote_types(longitudes.dtype, np.int16)
    return np.asarray(longitudes + shifts, dtype)


def compute_unwrap_shifts(longitudes: Array) -> Array:
    """Return the multiple of 360 to add to each of the 1-D `longitudes`, so that neighbors differ by at most 180."""
    jumps = np.nan_to_num(np.diff(longitudes.astype("f8"), prepend=longitudes[:1]), posinf=0, neginf=0)
    return -360 * np.cumsum(np.round(jumps / 360)).astype(np.int64)


def unwrap_bounds(bounds: Array) -> Array:
    """Return the longitude `bounds`, which have two columns, with no jump of 360 degrees between rows."""
    return add_longitude_shifts(bounds, compute_unwrap_shifts(bounds[:, 0])[:, None])


def average_longitudes(longitudes: Array, average: Callable[[Array], Array]) -> Array:
    """Return `average` applied to `longitudes`. If neighbors lie across the seam, directions are averaged instead."""
    if not any((np.abs(np.diff(longitudes, axis=axis)) > 180).any() for axis in range(longitudes.ndim)):
        return average(longitudes)
    radians, origin = np.radians(longitudes, dtype="f8"), np.floor(np.nanmin(longitudes) / 180) * 180
    degrees = np.degrees(np.arctan2(average(np.sin(radians)), average(np.cos(radians))))
    return np.asarray((degrees - origin) % 360 + origin, np.promote_types(longitudes.dtype, "f4"))
