"""Reads and prefetches the planes that the viewer displays. A large plane is read as a subsampled overview."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices, IndexList
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.values import Tile, UnreadableRegion
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import get_core_count, run_parallel
from slabcut.engine.types import Shape, to_slice

_MAX_PREFETCH_REGIONS = 4
_MAX_SEQUENTIAL_STEP = 10  # a longer step is a seek, which is unlikely to be repeated


def find_nearest_index(indices: AxisIndices, coordinate: int) -> int:
    """Return the position in `indices` of the value that is nearest to `coordinate`."""
    if isinstance(indices, IndexList):
        return int(np.abs(indices.array - coordinate).argmin())
    return min(
        max(0, (2 * (coordinate - indices.start) + indices.step) // (2 * indices.step)), max(0, len(indices) - 1)
    )


def select_plane(
    expression: ArrayExpression, displayed_axes: Sequence[int], coordinates: Mapping[int, int]
) -> ArrayExpression:
    """Return `expression` reduced to `displayed_axes`, in that order.

    Each other axis is fixed at the element nearest to its source index in `coordinates`, which is keyed by source axis.
    """
    slices = []
    for axis, source_axis in enumerate(expression.axis_order):
        index = find_nearest_index(expression.ranges[source_axis], coordinates.get(source_axis, 0))
        slices.append(slice(None) if axis in displayed_axes else slice(index, index + 1))
    return expression.crop(tuple(slices)).select_axes(list(displayed_axes))


def is_large_image(image: ArrayExpression) -> bool:
    """Return True if `image` is too large to read whole, so that it is displayed as an overview."""
    return image.nbytes > config.max_full_image_bytes


def compute_overview_ranges(shape: Shape) -> tuple[range, range]:
    """Return the rows and columns that subsample an image of `shape` to at most `config.overview_extent` a side."""
    rows, columns = (range(0, extent, -(-extent // config.overview_extent)) for extent in shape[:2])
    return rows, columns


def read_full_image(image: ArrayExpression, cache: PreviewCache, context: ExecutionContext) -> Tile:
    """Return all of `image` as one tile, with zeros in its unreadable regions."""
    values, unreadable_regions = read_partially(image, cache, context)
    return Tile(values, range(image.shape[0]), range(image.shape[1]), unreadable_regions)


def read_in_bands(
    image: ArrayExpression,
    rows: range,
    columns: range,
    cache: PreviewCache,
    context: ExecutionContext,
    on_progress: Callable[[Tile], None],
    *,
    allow_unreadable: bool = False,
) -> Tile:
    """Return the `rows` and `columns` of `image` as a tile, reading horizontal bands of whole chunks.

    `on_progress` is called with the rows read so far after each band but the last. An unreadable region raises its
    error, unless `allow_unreadable` is True.
    """
    sampled = image.crop((to_slice(rows), to_slice(columns)))
    values = np.empty(sampled.shape, sampled.dtype)
    chunk_height = (image.chunks or (1,))[0]
    row_bytes = sampled.nbytes // len(rows) * columns.step * min(rows.step, chunk_height)
    band_height = max(1, config.overview_band_bytes // row_bytes) * rows.step
    band_height = -(-band_height // chunk_height) * chunk_height
    start_row = 0
    unreadable_regions: tuple[UnreadableRegion, ...] = ()
    while start_row < len(rows):
        stop_row = len(range(rows.start, min(rows.stop, (rows[start_row] // band_height + 1) * band_height), rows.step))
        band = slice(start_row, stop_row)
        values[band], band_regions = read_partially(sampled.crop((band,)), cache, context)
        if band_regions and not allow_unreadable:
            raise band_regions[0].error
        unreadable_regions += tuple(
            UnreadableRegion((range(start_row, stop_row)[to_slice(ranges[0])], ranges[1]), error)
            for ranges, error in band_regions
        )
        start_row = stop_row
        if start_row < len(rows):
            on_progress(Tile(values[:start_row], rows[:start_row], columns, unreadable_regions))
    return Tile(values, rows, columns, unreadable_regions)


def prefetch_planes(
    expression: ArrayExpression,
    displayed_axes: Sequence[int],
    coordinates: Mapping[int, int],
    axis: int,
    step: int,
    cache: PreviewCache,
    context: ExecutionContext,
) -> None:
    """Load into `cache` the regions that follow the plane at `coordinates` along `axis`, in the direction of `step`.

    `expression` selects all of its source. The index wraps around, as it does in playback.
    """
    image = select_plane(expression, displayed_axes, coordinates)
    region_bytes = cache.compute_region_bytes(image)
    if is_large_image(image) or not region_bytes:
        return
    planes_per_region = max(1, min((expression.chunks or expression.shape)[axis], region_bytes // image.nbytes))
    region_count = min(_MAX_PREFETCH_REGIONS if planes_per_region == 1 else 2, cache.budget_bytes // region_bytes - 2)
    stride = max(planes_per_region, abs(step) if abs(step) <= _MAX_SEQUENTIAL_STEP else 1) * (1 if step > 0 else -1)
    prefetch_coordinates = [
        (coordinates[axis] + stride * distance) % expression.shape[axis] for distance in range(1, region_count + 1)
    ]

    def load_plane(coordinate: int) -> None:
        """Load the region that holds the plane at index `coordinate` of `axis` into the cache."""
        cache.load_region(select_plane(expression, displayed_axes, {**coordinates, axis: coordinate}), context)

    run_parallel(prefetch_coordinates, load_plane, get_core_count() // 2 if planes_per_region == 1 else 1)
