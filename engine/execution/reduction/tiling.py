"""Divides the input of a reduction into tiles, the units of reading, and those into blocks that fit the CPU cache.

The tiling fixes the order in which floats are added. It therefore depends only on the input's shape, chunks and type,
and its sizes are constants of this module instead of thresholds in `config`.
"""

import math
from typing import NamedTuple

from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.reducers import Reducer
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.types import Shape

TILE_BYTES = 2**23
BLOCK_ELEMENT_COUNT = 2**20
MAX_TILE_BYTES = 80 * 2**20
"""The size to which a tile may grow so that it holds a whole chunk."""
_MAX_ALIGNED_TILE_BYTES = 2**25
_MAX_ACCUMULATOR_BYTES = 48 * 2**20
_MAX_DECODE_FACTOR = 8  # a tile of a narrow crop decodes at most this many times `TILE_BYTES`


class Span(NamedTuple):
    """Consecutive `bins` of one axis, and the input ranges that are read for them one after the other."""

    bins: range
    segments: list[range]


class Grid(NamedTuple):
    """The division of one input axis, whose bins have `factor` elements, at `offset` plus multiples of `extent`."""

    factor: int
    extent: int
    offset: int = 0

    def split_bins(self, bins: range, limits: range | None = None) -> list[Span]:
        """Return the spans that cover `bins`, which may have a step. A span has several bins or several segments.

        `limits`, if given, are the input indices to which the segments are clipped.
        """
        factor, extent, offset = self
        spans, position = [], 0
        while position < len(bins):
            first_bin = last_bin = bins[position]
            if extent >= factor:
                bin_count = extent // factor
                remaining_count = bin_count - (first_bin - offset // factor) % bin_count
                last_bin = bins[min(len(bins) - 1, position + (remaining_count - 1) // bins.step)]
            start, stop = first_bin * factor, (last_bin + 1) * factor
            if limits:
                start, stop = max(start, limits.start), min(stop, limits.stop)
            edges = [start, *range(start + extent - (start - offset) % extent, stop, extent), stop]
            segments = [range(start, stop)] if extent >= factor else list(map(range, edges, edges[1:]))
            spans.append(Span(range(first_bin, last_bin + 1), segments))
            position += (last_bin - first_bin) // bins.step + 1
        return spans


class Tiling(NamedTuple):
    """The grids of the tiles and of the blocks, for each axis."""

    tiles: tuple[Grid, ...]
    blocks: tuple[Grid, ...]

    @property
    def tile_size(self) -> int:
        """The most input elements that a tile has."""
        return math.prod(grid.extent for grid in self.tiles)

    @property
    def bins_per_tile(self) -> int:
        """The most bins that a tile contributes to."""
        return math.prod(max(1, grid.extent // grid.factor) for grid in self.tiles)

    @property
    def has_whole_bins(self) -> bool:
        """True if no bin is divided between blocks, so that no accumulator outlives its block."""
        return all(grid.extent >= grid.factor for grid in self.blocks)


def compute_tiling(expression: ArrayExpression, factors: Shape, reducer: Reducer) -> Tiling:
    """Return the tiling for reducing bins of the shape `factors` of `expression` with `reducer`.

    A tile consists of whole chunks and whole bins as far as its size allows.
    """
    shape = tuple(max(1, extent // factor) * factor for extent, factor in zip(expression.shape, factors, strict=True))
    itemsize = max(expression.dtype.itemsize, expression.source.metadata.dtype.itemsize)
    minimum_shape = factors if reducer.requires_whole_bins else (1,) * len(shape)
    chunk_extents = compute_chunk_extents(expression)
    chunk_shape = tuple(map(min, chunk_extents or minimum_shape, shape))
    if math.prod(chunk_shape) * itemsize > MAX_TILE_BYTES:
        chunk_shape = grow_block_shape(minimum_shape, chunk_shape, itemsize, TILE_BYTES)
    unit_shape = grow_block_shape(minimum_shape, shape, itemsize, MAX_TILE_BYTES, chunk_shape)
    for axis in reversed(range(len(shape))):
        if factors[axis] <= unit_shape[axis]:  # otherwise a bin is accumulated from whole chunks
            aligned_shape = list(unit_shape)
            aligned_shape[axis] = min(shape[axis], math.lcm(unit_shape[axis], factors[axis]))
            if math.prod(aligned_shape) * itemsize <= _MAX_ALIGNED_TILE_BYTES:
                unit_shape = tuple(aligned_shape)
    decode_factor = expression.source.metadata.chunk_bytes // (math.prod(chunk_shape) * itemsize)
    tile_bytes = TILE_BYTES // max(1, decode_factor // _MAX_DECODE_FACTOR)
    tile_shape = list(_round_to_bins(grow_block_shape(unit_shape, shape, itemsize, tile_bytes), factors))
    if any(extent < factor for extent, factor in zip(tile_shape, factors, strict=True)):
        tile_bytes *= reducer.tile_size_factor
        tile_shape = list(_round_to_bins(grow_block_shape(unit_shape, shape, itemsize, tile_bytes), factors))
        _limit_accumulator(tile_shape, factors, _MAX_ACCUMULATOR_BYTES // reducer.accumulator_itemsize)

    # Small bins stay whole in a block, which is then finalized without an accumulator.
    bin_shape = tuple(map(min, factors, tile_shape))
    block_unit = bin_shape if math.prod(bin_shape) <= BLOCK_ELEMENT_COUNT // 2**8 else minimum_shape
    block_shape = grow_block_shape(block_unit, tuple(tile_shape), reducer.block_size_divisor, BLOCK_ELEMENT_COUNT)
    offsets = [_find_chunk_offset(expression, axis) if chunk_extents else 0 for axis in range(len(shape))]
    # An axis that one tile covers is not divided at a chunk boundary.
    offsets = [offset * (extent < length) for offset, extent, length in zip(offsets, tile_shape, shape, strict=True)]
    tiles = tuple(map(Grid, factors, tile_shape, offsets))
    return Tiling(tiles, tuple(map(Grid, factors, _round_to_bins(block_shape, factors), offsets)))


def _round_to_bins(shape: Shape, factors: Shape) -> Shape:
    """Round each extent of `shape` that holds a bin down to a multiple of its factor."""
    return tuple(extent - extent % factor or extent for extent, factor in zip(shape, factors, strict=True))


def _limit_accumulator(tile_shape: list[int], factors: Shape, max_bin_count: int) -> None:
    """Shorten the leading axes of `tile_shape` in place, until the tile contributes to at most `max_bin_count` bins."""
    for axis, factor in enumerate(factors):
        bin_counts = [max(1, extent // factor) for extent, factor in zip(tile_shape, factors, strict=True)]
        part_count = -(-math.prod(bin_counts) // max_bin_count)
        if bin_counts[axis] > 1:
            tile_shape[axis] = -(-bin_counts[axis] // part_count) * factor


def _find_chunk_offset(expression: ArrayExpression, axis: int) -> int:
    """Return the index on `axis` of the chunked `expression` at which a chunk starts, or 0 unless the step is 1."""
    indices, chunks = expression.ranges[expression.axis_order[axis]], expression.chunks
    return -indices.start % chunks[axis] if chunks and isinstance(indices, range) and indices.step == 1 else 0
