"""Reads the readable part of an expression that has damaged chunks or missing files, and locates the rest."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from slabcut.engine.errors import DamagedChunkError, MissingDataError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import IndexList, count_touched_chunks
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.values import UnreadableRegion
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Slices, get_subview

_MAX_BISECTIONS = 200
"""Per read, so that a wholly unreadable frame is fast too. Regions next to readable data get as many again."""


def find_unreadable_regions(
    expression: ArrayExpression, rank: int, read: Callable[[Slices], None]
) -> tuple[UnreadableRegion, ...]:
    """Return the regions of the first `rank` axes of `expression` for which `read(slices)` fails.

    `read` is called with all of those axes, and then with the halves of each region that has damaged or missing data.
    """
    pending = [tuple(slice(0, extent) for extent in expression.shape[:rank])]
    readable: list[Slices] = []
    unreadable_regions, bisection_count = [], 0
    while pending:
        failures = []
        for slices in pending:
            try:
                read(slices)
                readable.append(slices)
            except (DamagedChunkError, MissingDataError) as error:
                failures.append((slices, type(error)(str(error))))  # without the traceback, which holds the buffers
        pending = []
        for slices, reason in failures:
            max_bisections = _MAX_BISECTIONS * (2 if any(_are_adjacent(slices, other) for other in readable) else 1)
            if bisection_count < max_bisections and (halves := _bisect_region(expression, slices)):
                bisection_count += 1
                pending += halves
            else:
                ranges = tuple(range(axis_slice.start, axis_slice.stop) for axis_slice in slices)
                unreadable_regions.append(UnreadableRegion(ranges, reason))
    return tuple(unreadable_regions)


def read_partially(
    expression: ArrayExpression, cache: PreviewCache, context: ExecutionContext
) -> tuple[Array, tuple[UnreadableRegion, ...]]:
    """Return the values of `expression`, and the unreadable regions of its first two axes, which are zero-filled."""
    parts: list[tuple[Slices, Array]] = []
    unreadable_regions = find_unreadable_regions(
        expression, 2, lambda slices: parts.append((slices, cache.read(expression.crop(slices), context)))
    )
    if len(parts) == 1 and not unreadable_regions:
        return parts[0][1], ()
    values = np.zeros(expression.shape, expression.dtype)
    for slices, part in parts:
        get_subview(values, slices)[...] = part
    return values, unreadable_regions


def _bisect_region(expression: ArrayExpression, slices: Slices) -> tuple[Slices, ...]:
    """Return the halves of `slices`, split at a chunk boundary of the axis with the most, or () within one chunk."""
    chunks = expression.chunks or (1,) * expression.ndim
    axis_ranges = [
        expression.ranges[source_axis][axis_slice]
        for source_axis, axis_slice in zip(expression.axis_order, slices, strict=False)
    ]
    boundary_counts = [
        count_touched_chunks(indices, chunk_extent) - 1
        if isinstance(indices, IndexList)
        else abs(indices[-1] // chunk_extent - indices[0] // chunk_extent)
        for indices, chunk_extent in zip(axis_ranges, chunks, strict=False)
    ]
    if not any(boundary_counts):
        return ()
    axis = boundary_counts.index(max(boundary_counts))
    indices, chunk_extent, axis_slice = axis_ranges[axis], chunks[axis], slices[axis]
    if isinstance(indices, IndexList):
        boundaries = np.flatnonzero(np.diff(indices.array // chunk_extent)) + 1
        midpoint = axis_slice.start + int(boundaries[len(boundaries) // 2])
    else:
        midpoint = axis_slice.start + bisect_left(
            indices,
            (boundary_counts[axis] + 1) // 2,
            key=lambda index: abs(index // chunk_extent - indices[0] // chunk_extent),
        )
    return tuple(
        (*slices[:axis], half, *slices[axis + 1 :])
        for half in (slice(axis_slice.start, midpoint), slice(midpoint, axis_slice.stop))
    )


def _are_adjacent(slices: Slices, other: Slices) -> bool:
    """Return True if the regions `slices` and `other` touch or overlap."""
    return all(
        first.start <= second.stop and second.start <= first.stop for first, second in zip(slices, other, strict=True)
    )
