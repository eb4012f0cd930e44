"""Reads the tiles of an expression together with the positions of their invalid elements."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import find_computed_source
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.execution.reduction import tiling
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.buffer_pool import acquire_scratch, raise_mmap_threshold, tile_pool
from slabcut.engine.runtime.cache import ChunkCache
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Selection, Slices, to_slice

_BLOCK_TEMPORARY_BYTES = 16  # for each element of a block


class InputTile(NamedTuple):
    """The `values` of a tile, the `validity` that rejects some of them, and a `mask` of the same shape, or None."""

    values: Array
    validity: Validity | None
    mask: Array | None

    def get_block(self, slices: Slices) -> tuple[Array, Array | None]:
        """Return the values at `slices`, and the mask of the invalid ones, or None if all are valid."""
        values = self.values[slices]
        if self.validity is None:
            return values, None
        masks = []
        if not (self.validity.has_rules and self.validity.accepts_range_of(values)):
            masks += [np.isnan(values)] if values.dtype.kind in "fc" else []
            masks += [self.validity.find_invalid(values)] if self.validity.has_rules else []
        masks += [] if self.mask is None else [self.mask[slices]]
        invalid_mask = None
        for mask in masks:
            if mask.any():
                invalid_mask = mask if invalid_mask is None else invalid_mask | mask
        return values, invalid_mask


class ValidatedInput(NamedTuple):
    """An `expression` whose elements are invalid if they are NaN, masked in its source, or rejected by `validity`."""

    expression: ArrayExpression
    validity: Validity | None
    """None if every element counts, even NaN and masked ones."""

    @classmethod
    def from_expression(cls, expression: ArrayExpression) -> "ValidatedInput":
        """Return `expression` with the validity of its source, to which its no-data value is added."""
        metadata, validity, no_data = expression.source.metadata, expression.validity, expression.no_data
        if metadata.scaling and metadata.scaling.is_unsigned:
            validity = Validity()  # its rules are for the unsigned values
        # netCDF gives bytes a storage fill value that does not mean missing.
        is_storage_fill = validity.follows_cf and metadata.dtype.itemsize == 1
        is_placeholder = metadata.mask and metadata.mask.is_authoritative
        if no_data is not None and not (np.isnan(no_data) or is_storage_fill or is_placeholder):
            validity = replace(validity, missing=tuple(dict.fromkeys((no_data, *validity.missing))))
        return cls(expression, validity)

    @property
    def can_be_invalid(self) -> bool:
        """False if every element is valid, whatever its value."""
        has_mask = self.expression.source.metadata.mask is not None
        return bool(self.validity and (self.validity.has_rules or has_mask or self.expression.dtype.kind in "fc"))

    def compute_working_bytes(self, tile_size: int) -> int:
        """Return the memory that one thread needs to decode a tile of `tile_size` elements and process its blocks."""
        source = self.expression.source
        itemsize = self.expression.dtype.itemsize + (source.metadata.mask is not None)
        decode_bytes = source.working_bytes or 2 * source.metadata.chunk_bytes
        block_bytes = min(tile_size, tiling.BLOCK_ELEMENT_COUNT) * _BLOCK_TEMPORARY_BYTES
        return tile_size * itemsize + decode_bytes + block_bytes

    @contextlib.contextmanager
    def read_tile(self, tile: Selection, context: ExecutionContext) -> Iterator[InputTile]:
        """Read the ranges `tile` into a scratch buffer, which is valid in the block, and report the progress."""
        expression = self.expression.crop(map(to_slice, tile))
        shape, dtype = expression.shape, expression.dtype
        with acquire_scratch(tile_pool) as scratch:
            values = scratch("tile", math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            reader.read_into(expression, values, context)
            mask = read_mask(expression, context) if self.validity else None
            yield InputTile(values, self.validity, None if mask is None else np.broadcast_to(mask, shape))
        if context.on_input_read and not find_computed_source(expression.source):
            context.on_input_read(values.nbytes)


def create_tile_context(
    context: ExecutionContext, tile_input: ValidatedInput, working_bytes: int, tile_count: int
) -> tuple[int, ExecutionContext]:
    """Return how many of `tile_count` tiles to process at once, and the context for reading one of `tile_input`.

    Each tile needs `working_bytes`. Threads that get no tile of their own help to decode the others.
    """
    raise_mmap_threshold()
    reader.measure_scale_ranges(tile_input.expression, context)
    thread_count = max(1, min(context.thread_count, tile_count, config.max_computation_bytes // working_bytes))
    context = replace(context, thread_count=context.thread_count // thread_count, use_small_batches=True)
    if tile_input.expression.source.metadata.chunk_bytes > tiling.MAX_TILE_BYTES:
        # With a budget of 0, the cache retains only the last large chunk, which each tile would otherwise decode again.
        return 1, replace(context, thread_count=1, chunk_cache=context.chunk_cache or ChunkCache[object](0))
    return thread_count, replace(context, chunk_cache=None) if thread_count > 1 else context
