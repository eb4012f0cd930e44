"""Reads an array of frames by a few values as curves, and scales such curves to share one plot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.image_axes import ImageAxes, get_roles
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.links import can_plot_curves
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Shape, to_slice

_MAX_UNLABELED_CURVE_COUNT = 32
_MIN_FRAMES_PER_CURVE = 16
_IDLE_FRACTION = 0.005


class CurveTable(NamedTuple):
    """Physical `values` with a row for each frame and a column for each curve. Invalid and unreadable ones are NaN."""

    values: Array
    error: SlabcutError | None = None
    """The reason why some values could not be read."""


def prefers_curves(shape: Shape, layout: Layout, axes: ImageAxes) -> bool:
    """Return True if `axes` of an array with `shape` and `layout` are frames by a few values, and not an image.

    Unless the rows are labeled as frames, the plane must be very narrow, and be all of the array.
    """
    if axes.rows is None or axes.columns is None or not can_plot_curves((shape[axes.rows], shape[axes.columns])):
        return False
    roles = get_roles(shape, layout)
    if {roles[axes.rows], roles[axes.columns]} & set("DHW") or sum(extent > 1 for extent in shape) > 2:
        return False
    frame_count, curve_count = shape[axes.rows], shape[axes.columns]
    is_narrow = curve_count <= _MAX_UNLABELED_CURVE_COUNT and frame_count > _MIN_FRAMES_PER_CURVE * curve_count
    return roles[axes.rows] == "F" or is_narrow


def read_curves(
    expression: ArrayExpression, transform: ValueTransform, cache: PreviewCache, context: ExecutionContext
) -> CurveTable:
    """Return `expression`, whose axes are frames and optionally curves, under `transform`, read through `cache`."""
    stored, regions = read_partially(expression, cache, context)
    values = transform.to_float(stored)
    for region in regions:
        values[tuple(map(to_slice, region.ranges))] = np.nan
    if (mask := read_mask(expression, context)) is not None:
        values = np.where(mask, np.nan, values)
    return CurveTable(values.reshape(len(values), -1), regions[0].error if regions else None)


def normalize_curves(values: Array) -> Array:
    """Return each column of `values` centered on 0 and scaled to span at most 1.

    A column that varies less than the median one keeps that one's scale, so that the noise of a still joint stays flat.
    """
    low, high = np.fmin.reduce(values, axis=0) / 2, np.fmax.reduce(values, axis=0) / 2  # halved against overflow
    half_spans = high - low
    varying_spans = half_spans[half_spans > 0]
    scales = np.fmax(half_spans, np.median(varying_spans) if varying_spans.size else 1)
    normalized: Array = (values / 2 - (low + high) / 2) / scales
    return normalized


def find_motion_bounds(tables: Sequence[Array]) -> tuple[int, int] | None:
    """Return the half-open range of frames between the idle ones at both ends of `tables`, which are frames by curves.

    A frame is idle while no curve has left its value at that end by `_IDLE_FRACTION` of its table's widest range. The
    range includes the last idle frame before the motion and the first one after it. Return None if nothing moves.
    """
    bounds = []
    with np.errstate(all="ignore"):
        for values in filter(np.size, tables):
            tolerance = _IDLE_FRACTION * np.fmax.reduce(np.fmax.reduce(values) - np.fmin.reduce(values))
            after_start, before_end = (
                np.flatnonzero((abs(values - values[end]) > tolerance).any(1)) for end in (0, -1)
            )
            if after_start.size and before_end.size:
                bounds.append((int(after_start[0]) - 1, int(before_end[-1]) + 2))
    return (min(begin for begin, _ in bounds), max(end for _, end in bounds)) if bounds else None
