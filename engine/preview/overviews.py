"""Reads the downsampled overviews of planes that are too large to reduce on each repaint, or to hold at all."""

import contextlib
import itertools
import math
from collections.abc import Callable

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.masks import select_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.downsampling import NEAREST, downsample_image
from slabcut.engine.preview.partial_read import read_partially
from slabcut.engine.preview.planes import compute_overview_ranges, read_in_bands
from slabcut.engine.preview.values import Overview, Tile, UnreadableRegion, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Mask
from slabcut.engine.types import Array, to_slice

_MAX_CACHED_OVERVIEWS = 4
_MAX_SCANNED_FULL_IMAGES = 32


def is_too_large_to_scan(image: ArrayExpression) -> bool:
    """Return True if reading all of `image` would take minutes, whereas a subsample skips most of its bytes."""
    return image.nbytes > _MAX_SCANNED_FULL_IMAGES * config.max_full_image_bytes and not image.source.metadata.filters


def add_overview(
    tile: Tile, method: str, transform: ValueTransform, screen_shape: tuple[int, int] | None = None
) -> Tile:
    """Return the full-resolution `tile` with `overviews` by `method` under `transform`, to spare the GUI thread.

    A large tile gets one that speeds up zooming. Another has the `screen_shape` at which the tile will be drawn.
    """
    shapes = [screen_shape] if screen_shape else []
    if tile.values.nbytes > 4 * config.overview_extent**2:  # the size of a float32 overview
        rows, columns = map(len, compute_overview_ranges(tile.values.shape))
        shapes = [(rows, columns), *(shape for shape in shapes if shape[0] <= rows and shape[1] <= columns)]
    values, mask, overviews = tile.values, tile.full_mask, []
    for shape in shapes if method != NEAREST else ():
        values, mask = downsample_image(values, shape, method, transform, mask)
        overviews.append(Overview(values, mask, method))
    return tile._replace(overviews=tuple(overviews))


def read_overview(
    image: ArrayExpression,
    rows: range,
    columns: range,
    method: str,
    transform: ValueTransform,
    cache: PreviewCache,
    context: ExecutionContext,
    on_progress: Callable[[Tile], None],
    mask: Mask | None = None,
) -> Tile:
    """Return a tile of `image` with a pixel for each of `rows` and `columns`, which stands for those up to the next.

    `method` combines them under `transform`, without the elements in `mask`, which describes the source of `image`.
    The tile has a mask only if elements were combined. `on_progress` is called with the unfinished tile.
    """
    if method == NEAREST or rows.step == columns.step == 1:
        return read_in_bands(image, rows, columns, cache, context, on_progress, allow_unreadable=True)
    key = image.source, image.ranges, image.axis_order, image.stages, rows, columns, method, transform, mask
    with contextlib.suppress(StopIteration):
        return next(tile for cached_key, tile in cache.overviews if cached_key == key)
    preview = None
    if not image.source.metadata.filters:  # a subsample then costs a fraction of the whole plane
        preview = read_in_bands(image, rows, columns, cache, context, on_progress, allow_unreadable=True)
        on_progress(preview)
    tile = _reduce_blocks(
        image, Tile(np.empty(0), rows, columns, downsampling=method), preview, transform, mask, context, on_progress
    )
    cache.overviews = [(key, tile), *cache.overviews[: _MAX_CACHED_OVERVIEWS - 1]]
    return tile


def _reduce_blocks(
    image: ArrayExpression,
    tile: Tile,
    preview: Tile | None,
    transform: ValueTransform,
    mask: Mask | None,
    context: ExecutionContext,
    on_progress: Callable[[Tile], None],
) -> Tile:
    """Return `tile` with its values computed from blocks of whole chunks of `image`, each of which is decoded once.

    The elements that are invalid under `transform` or set in `mask` are skipped.
    After each row of blocks, `on_progress` receives the rows so far, followed by the rest of `preview` if there is one.
    """
    rows, columns = tile.rows, tile.columns
    chunk_height, chunk_width = (image.chunks or (1, 1))[:2]
    pixel_count = config.overview_band_bytes // (math.prod(image.shape[2:]) * image.dtype.itemsize)
    row_blocks = _split_axis(rows, image.shape[0], pixel_count // (len(columns) * columns.step), chunk_height)
    block_height = max(len(source_rows) for source_rows, _ in row_blocks)
    column_blocks = _split_axis(columns, image.shape[1], pixel_count // block_height, chunk_width)
    bands: list[Array] = []
    tile_mask = None if mask is None else np.zeros((len(rows), len(columns), *image.shape[2:]), bool)
    for source_rows, tile_rows in row_blocks:
        blocks = []
        for source_columns, tile_columns in column_blocks:
            block = image.crop(tuple(slice(indices.start, indices.stop) for indices in (source_rows, source_columns)))
            values, regions = read_partially(block, PreviewCache(0), context)
            block_mask = None
            if mask is not None:
                block_mask = reader.read(select_mask(block, mask), context.create_fetch_context())
                block_mask = np.broadcast_to(block_mask, values.shape)
            shape = len(tile_rows), len(tile_columns)
            reduced, reduced_mask = downsample_image(values, shape, tile.downsampling, transform, block_mask)
            blocks.append(reduced)
            if tile_mask is not None and reduced_mask is not None:
                tile_mask[to_slice(tile_rows), to_slice(tile_columns)] = reduced_mask
            scaled_regions = (
                UnreadableRegion(tuple(map(_scale_range, ranges, values.shape, (tile_rows, tile_columns))), error)
                for ranges, error in regions
            )
            tile = tile._replace(unreadable_regions=(*tile.unreadable_regions, *scaled_regions))
        bands.append(np.concatenate(blocks, axis=1))
        if tile_rows.stop < len(rows) and preview:
            remainder = transform.to_unscaled(preview.values[tile_rows.stop :])
            on_progress(tile._replace(values=np.concatenate([*bands, remainder])))
        elif tile_rows.stop < len(rows):
            on_progress(tile._replace(values=np.concatenate(bands), rows=rows[: tile_rows.stop]))
    return tile._replace(values=np.concatenate(bands), mask=tile_mask)


def _split_axis(samples: range, extent: int, block_length: int, chunk_length: int) -> list[tuple[range, range]]:
    """Split the indices that `samples` stand for, on an axis of `extent`, at chunk borders about `block_length` apart.

    Return the source indices of each block, and the positions in `samples` of those inside it. Neither is empty.
    """
    block_length = max(1, block_length // chunk_length, -(-samples.step // chunk_length)) * chunk_length
    borders = range((samples.start // block_length + 1) * block_length, samples[-1] + 1, block_length)
    bounds = [samples.start, *borders, min(extent, samples[-1] + samples.step)]
    positions = [len(range(samples.start, bound, samples.step)) for bound in bounds]
    return [
        (range(*source), range(*output))
        for source, output in zip(itertools.pairwise(bounds), itertools.pairwise(positions), strict=True)
    ]


def _scale_range(indices: range, extent: int, positions: range) -> range:
    """Return the part of `positions` that covers `indices`, if all of `positions` cover an axis of `extent`."""
    return positions[indices.start * len(positions) // extent : -(-indices.stop * len(positions) // extent)]
