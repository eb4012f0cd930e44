"""Reads the values along a line across an image, and the series of one pixel along another axis."""

import math
from collections.abc import Callable

import numpy as np

from slabcut.engine.execution.evaluator import get_source_indices
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import count_touched_chunks
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.plane_masks import PlaneMaskReader
from slabcut.engine.preview.statistics import MAX_POINT_COUNT, compute_envelope
from slabcut.engine.preview.values import Curve, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Mask
from slabcut.engine.types import Array, to_slice

_SEGMENT_LENGTH = 512


def read_line_profile(
    image: ArrayExpression,
    start: tuple[int, int],
    stop: tuple[int, int],
    transform: ValueTransform,
    mask: Mask | None,
    cache: PreviewCache,
    context: ExecutionContext,
) -> list[Curve]:
    """Return a curve for each channel of `image`, with the pixels nearest to the line from `start` to `stop`.

    Both are (row, column), and are included. Values are in the units of `transform`, and NaN if invalid, unreadable or
    in `mask`. A curve of over `MAX_POINT_COUNT` pixels has the minimum and the maximum of each bin.
    """
    count = max(abs(last - first) for first, last in zip(start, stop, strict=True)) + 1
    bin_width = -(-count // MAX_POINT_COUNT)
    segment_length, segments = max(1, _SEGMENT_LENGTH // bin_width) * bin_width, []
    for offset in range(0, count, segment_length):  # the bounding box of a whole diagonal may be huge
        fractions = np.arange(offset, min(count, offset + segment_length)) / max(1, count - 1)
        rows, columns = (
            np.rint(first + (last - first) * fractions).astype(int) for first, last in zip(start, stop, strict=True)
        )
        box = image.crop(tuple(slice(int(indices.min()), int(indices.max()) + 1) for indices in (rows, columns)))
        values = _read_floats(box, transform, mask, cache, context, (rows - rows.min(), columns - columns.min()))
        if bin_width > 1:
            starts = np.arange(0, len(values), bin_width)
            extrema = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
            values = np.stack(extrema, axis=1).reshape(2 * len(starts), -1)
        segments.append(values)
    x = np.arange(0, count, bin_width).repeat(2 if bin_width > 1 else 1)
    return [Curve(x, y) for y in np.concatenate(segments).reshape(len(x), -1).T]


def read_series(
    series: ArrayExpression,
    transform: ValueTransform,
    mask: Mask | None,
    cache: PreviewCache,
    context: ExecutionContext,
    on_progress: Callable[[list[Curve]], None],
) -> list[Curve]:
    """Return a curve for each channel of `series`, which has the shape (frames, channels) or (frames,).

    Chunks that fit are kept in `cache`, so that a neighboring pixel costs nothing. Otherwise the chunks are streamed,
    and `on_progress` is called periodically with the curves so far. The values are as in `read_line_profile`.
    """
    metadata, indices = series.source.metadata, get_source_indices(series) or ()
    decoded_bytes = math.prod(map(count_touched_chunks, indices, metadata.chunks or ())) * metadata.chunk_bytes
    if series.shape[0] <= MAX_POINT_COUNT and decoded_bytes <= cache.budget_bytes // 4:
        values = _read_floats(series, transform, mask, cache, context, ())
        return [Curve(np.arange(len(y)), y) for y in values.reshape(len(values), -1).T]
    curves: list[Curve] = []
    frames = range(series.shape[0])
    for channel in range(math.prod(series.shape[1:])):
        line = series.crop((slice(None), slice(channel, channel + 1))[: series.ndim]).select_axes([0])
        curves.append(compute_envelope(line, frames, transform, context, lambda curve: on_progress([*curves, curve])))
    if (is_masked := PlaneMaskReader().read_mask(series, mask, context)) is not None:
        for curve, masked_frames in zip(
            curves, np.broadcast_to(is_masked, series.shape).reshape(len(frames), -1).T, strict=True
        ):
            curve.y[masked_frames[curve.x]] = np.nan
    return curves


def _read_floats(
    expression: ArrayExpression,
    transform: ValueTransform,
    mask: Mask | None,
    cache: PreviewCache,
    context: ExecutionContext,
    index: tuple[Array, ...],
) -> Array:
    """Return the elements of `expression` at `index` as floats under `transform`, with NaN as in the curves."""
    stored, unreadable_regions = read_partially(expression, cache, context)
    values, is_unreadable = transform.to_float(stored[index]), np.zeros(stored.shape[:2], bool)
    for region in unreadable_regions:
        is_unreadable[tuple(map(to_slice, region.ranges))] = True
    values[is_unreadable[index]] = np.nan
    if (is_masked := PlaneMaskReader().read_mask(expression, mask, context)) is not None:
        values[np.broadcast_to(is_masked, stored.shape)[index]] = np.nan
    return values
