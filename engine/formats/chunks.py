"""Chunk shape selection and the splitting of blocks into chunks, for the chunked output formats."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_bytes, format_count, format_shape
from slabcut.engine.indexing.chunk_grid import ReadPlan
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.runtime.copying import copy_array
from slabcut.engine.types import MAX_CHUNK_BYTES, Array, ByteArray, Shape, Slices

_ZERO_CHECK_PREFIX_BYTES = 256


def compute_default_chunk_shape(expression: ArrayExpression) -> Shape:
    """Return a chunk shape of about `config.default_output_chunk_bytes` for `expression`."""
    return grow_block_shape(
        (1,) * expression.ndim, expression.shape, expression.dtype.itemsize, config.default_output_chunk_bytes
    )


def resolve_chunk_shape(expression: ArrayExpression, requested_shape: Shape | None) -> Shape:
    """Return the output chunk shape: `requested_shape`, or else the source's, clipped to the shape of `expression`.

    A source chunk over `config.large_chunk_bytes` is split, since each output chunk is held in memory whole. Raise
    `UsageError` if `requested_shape` is invalid, and `SlabcutError` if a chunk would exceed 4 GiB.
    """
    if requested_shape is not None and (len(requested_shape) != expression.ndim or min(requested_shape, default=1) < 1):
        raise UsageError(
            f"`chunks` must have one positive extent for each of the result's "
            f"{format_count(expression.ndim, 'axis', 'axes')} ({format_shape(expression.shape)}); "
            f"got {format_shape(requested_shape)}."
        )
    preferred_shape = requested_shape or expression.chunks or compute_default_chunk_shape(expression)
    chunk_shape = tuple(max(1, min(extents)) for extents in zip(preferred_shape, expression.shape, strict=True))
    if not requested_shape and math.prod(chunk_shape) * expression.dtype.itemsize > config.large_chunk_bytes:
        chunk_shape = grow_block_shape(
            (1,) * expression.ndim, chunk_shape, expression.dtype.itemsize, config.default_output_chunk_bytes
        )
    if (chunk_bytes := math.prod(chunk_shape) * expression.dtype.itemsize) > MAX_CHUNK_BYTES:
        raise SlabcutError(
            f"Chunks of {format_shape(chunk_shape)} would be {format_bytes(chunk_bytes)}; the limit is 4 GiB."
        )
    return chunk_shape


def iter_chunk_offsets(slices: Slices, chunk_shape: Shape) -> Iterator[Shape]:
    """Yield the output index at which each chunk of the block `slices` starts, in C order."""
    axis_pairs = zip(slices, chunk_shape, strict=True)
    return itertools.product(*(range(axis_slice.start, axis_slice.stop, step) for axis_slice, step in axis_pairs))


def split_into_chunks(values: Array, chunk_shape: Shape) -> ByteArray:
    """Return a row of bytes for each chunk of the block `values`, in C order. Partial chunks are zero-padded."""
    if not chunk_shape:
        return to_byte_array(values)[None]
    plan = ReadPlan(tuple(map(range, values.shape)), chunk_shape)
    batch, element_count = plan.to_single_batch(), plan.chunk_count * math.prod(chunk_shape)
    if element_count == values.size and batch.is_in_output_order:
        return to_byte_array(values).reshape(plan.chunk_count, -1)
    chunks = (np.empty if element_count == values.size else np.zeros)(element_count, values.dtype)
    for block_view, chunk_view in batch.iter_copy_pairs(chunks, values):
        copy_array(chunk_view, block_view)
    return chunks.view(np.uint8).reshape(plan.chunk_count, -1)


def is_all_zero(values: Array) -> bool:
    """Return whether all bytes of `values` are zero. A short prefix is tested first, which rejects most data."""
    data = to_byte_array(values)
    return not (data[:_ZERO_CHECK_PREFIX_BYTES].any() or data.max())


def to_byte_array(values: Array) -> ByteArray:
    """Return the bytes of `values` in C order as a flat uint8 array, which is a view if `values` is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
