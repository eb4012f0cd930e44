"""Divides an array's shape into blocks of bounded size."""

import math
from collections.abc import Iterator

from slabcut.engine.config import config
from slabcut.engine.types import Shape, Slices

MAX_CHUNKS_PER_LIBHDF5_READ = 2**10


def grow_block_shape(
    unit_shape: Shape, shape: Shape, itemsize: int, target_bytes: int, target_shape: Shape | None = None
) -> Shape:
    """Return the largest multiple of `unit_shape` within `target_bytes`, grown from the last axis to the first.

    An axis grows until it covers `target_shape` (by default `shape`), and is clipped to `shape`.
    """
    block_shape = [max(1, min(extent, full_extent)) for extent, full_extent in zip(unit_shape, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        required_factor = -(-min(shape[axis], (target_shape or shape)[axis]) // block_shape[axis])
        max_factor = target_bytes // max(1, math.prod(block_shape) * itemsize)
        block_shape[axis] = max(1, min(shape[axis], block_shape[axis] * max(1, min(required_factor, max_factor))))
    return tuple(block_shape)


def compute_block_shape(shape: Shape, itemsize: int, source_chunks: Shape | None, use_gpu: bool) -> Shape:
    """Return the block shape for converting an array of `shape`, covering whole `source_chunks` where they fit.

    Blocks are larger if `use_gpu` is True. Unlike `compute_schedule`, this is fast enough for every read.
    """
    unit_shape = (1,) * len(shape)
    unit_shape = grow_block_shape(unit_shape, shape, itemsize, config.max_block_bytes, source_chunks or unit_shape)
    return grow_block_shape(unit_shape, shape, itemsize, config.gpu_block_bytes if use_gpu else config.block_bytes)


def iter_libhdf5_blocks(shape: Shape, chunks: Shape | None) -> Iterator[Slices]:
    """Return blocks that tile `shape` with a bounded number of `chunks` each.

    libhdf5 allocates about 3 kB for each chunk that a read intersects.
    """
    unit_shape = tuple(map(min, chunks or shape, shape))
    return iter_blocks(
        shape, grow_block_shape(unit_shape, shape, 1, MAX_CHUNKS_PER_LIBHDF5_READ * math.prod(unit_shape))
    )


def compose_slices(outer: Slices, inner: Slices) -> Slices:
    """Return `inner`, which is relative to the start of `outer`, in the coordinates of `outer`."""
    return tuple(
        slice(outer_slice.start + inner_slice.start, outer_slice.start + inner_slice.stop)
        for outer_slice, inner_slice in zip(outer, inner, strict=True)
    )


def compute_grid_shape(shape: Shape, block_shape: Shape) -> Shape:
    """Return the number of blocks of `block_shape` along each axis of `shape`."""
    return tuple(-(-extent // step) for extent, step in zip(shape, block_shape, strict=True))


def count_blocks(shape: Shape, block_shape: Shape) -> int:
    """Return the number of blocks of `block_shape` that tile `shape`."""
    return math.prod(compute_grid_shape(shape, block_shape))


def iter_blocks(shape: Shape, block_shape: Shape) -> Iterator[Slices]:
    """Yield the slices of the blocks of `block_shape` that tile `shape`, in C order. Edge blocks are clipped."""
    block_counts = compute_grid_shape(shape, block_shape)
    for flat_index in range(math.prod(block_counts)):
        slices = []
        for count, extent, step in zip(reversed(block_counts), reversed(shape), reversed(block_shape), strict=True):
            flat_index, index = divmod(flat_index, count)
            slices.append(slice(index * step, min((index + 1) * step, extent)))
        yield tuple(reversed(slices))
