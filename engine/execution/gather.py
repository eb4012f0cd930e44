"""Reads index lists through backends and readers that take only ranges. Each touched chunk is decoded once.

A chunk store is renumbered so that the touched chunks are adjacent. If the lists then become ranges, as they do with
one frame per chunk, the backend decodes straight into the output. Otherwise blocks of whole chunks are read into a
scratch buffer, from which the listed elements are gathered.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError
from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.indexing.index_list import (
    AxisIndices,
    IndexList,
    compute_bounding_range,
    create_indices,
    to_ascending,
    to_index_array,
)
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.runtime.buffer_pool import acquire_scratch
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import Allocator, ArrayMetadata, ChunkLocations, ChunkStore, FetchedChunks
from slabcut.engine.types import Array, ByteArray, IntArray, Selection, Shape, count_indices_before

ReadSelection: TypeAlias = Callable[[Selection, Array, ExecutionContext], None]


class RenumberedChunkStore(ChunkStore):
    """The chunks of `store`, where chunk `i` along an axis in `chunk_maps` is its chunk `chunk_maps[axis][i]`."""

    def __init__(self, store: ChunkStore, chunk_maps: Mapping[int, IntArray]) -> None:
        """Wrap `store`, whose pipeline this store shares, with the chunk indices `chunk_maps` by axis."""
        self._store, self._chunk_maps, self.pipeline = store, chunk_maps, store.pipeline

    def to_source_coords(self, chunk_coords: IntArray | Shape) -> IntArray:
        """Return the wrapped store's coordinates for `chunk_coords`, which is one row or an array of rows."""
        source_coords = np.array(chunk_coords, np.int64)
        for axis, chunk_map in self._chunk_maps.items():
            source_coords[..., axis] = chunk_map[source_coords[..., axis]]
        return source_coords

    def prepare_read(self, chunk_count: int) -> None:
        """Let the wrapped store prepare for a read of `chunk_count` chunks."""
        self._store.prepare_read(chunk_count)

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch the chunk for each row of `chunk_coords` from the wrapped store, with `allocate` and `context`."""
        return self._store.fetch_chunks(self.to_source_coords(chunk_coords), allocate, context)

    def fetch_chunk(self, chunk_coords: Shape) -> ByteArray | None:
        """Return the wrapped store's encoded chunk for `chunk_coords`, or None if it has no regular one."""
        return self._store.fetch_chunk(tuple(self.to_source_coords(chunk_coords).tolist()))

    def locate_chunks(self, chunk_coords: IntArray) -> ChunkLocations | None:
        """Return the wrapped store's byte range for each row of `chunk_coords`, or None if one is unknown."""
        return self._store.locate_chunks(self.to_source_coords(chunk_coords))

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the wrapped store's error for `error`, which names the source position of `chunk_coords`."""
        return self._store.create_error(tuple(self.to_source_coords(chunk_coords).tolist()), error)


def renumber_chunks(
    store: ChunkStore, indices: Sequence[AxisIndices], chunk_shape: Shape
) -> tuple[ChunkStore, list[AxisIndices]]:
    """Return `store` without the chunks of `chunk_shape` that the lists in `indices` skip, and the indices into it."""
    chunk_maps, renumbered_indices = {}, list(indices)
    for axis, (axis_indices, chunk_extent) in enumerate(zip(indices, chunk_shape, strict=True)):
        if isinstance(axis_indices, IndexList):
            chunk_indices, offsets = np.divmod(axis_indices.array, chunk_extent)
            touched, first_positions, slots = np.unique(chunk_indices, return_index=True, return_inverse=True)
            # In the order of their first use, whole chunks become a range even if the list is shuffled.
            order = first_positions.argsort()
            renumbered = create_indices(order.argsort()[slots] * chunk_extent + offsets)
            is_direct = isinstance(renumbered, range) and renumbered.step > 0
            if is_direct or touched[-1] - touched[0] >= len(touched):
                chunk_maps[axis] = touched[order]
                renumbered_indices[axis] = renumbered if is_direct else IndexList(to_index_array(renumbered))
    # The cache of a large chunk is keyed by the store, so it is wrapped only if necessary.
    return RenumberedChunkStore(store, chunk_maps) if chunk_maps else store, renumbered_indices


class _AxisGroup(NamedTuple):
    """The part of one axis that one block of a gather covers."""

    covering_range: range
    """The indices that are read."""
    offsets: IntArray | None
    """The positions in `covering_range` that are selected, or None for each of them once."""
    out_positions: AxisIndices
    """The destination of the selected elements."""


def gather(
    read: ReadSelection,
    metadata: ArrayMetadata,
    indices: Sequence[AxisIndices],
    out: Array,
    context: ExecutionContext,
    block_bytes: int,
) -> None:
    """Fill `out` with the outer product of `indices`, whose ranges ascend, by calling `read` on range selections.

    `metadata` describes the source of `read`. A selection has about `block_bytes`, or one chunk if that is more.
    """
    ranges = tuple(axis_indices for axis_indices in indices if isinstance(axis_indices, range))
    if len(ranges) == len(indices):
        record_read_path("listed chunks")
        read(ranges, out, context)
        return
    record_read_path("gather")
    unit_shape = metadata.chunks or (1,) * out.ndim
    spans = tuple(
        (ascending[-1] // extent - ascending[0] // extent + 1) * extent
        for ascending, extent in zip(map(to_ascending, indices), unit_shape, strict=True)
    )
    block_shape = grow_block_shape(unit_shape, spans, out.itemsize, block_bytes)
    groups_by_axis = [
        _split_range(axis_indices, unit_shape[axis], block_shape[axis])
        if isinstance(axis_indices, range)
        else _split_list(axis_indices, unit_shape[axis], block_shape[axis], _get_max_unit_step(metadata, axis))
        for axis, axis_indices in enumerate(indices)
    ]
    max_thread_count = max(1, config.max_block_bytes // (math.prod(block_shape) * out.itemsize))
    thread_count = min(math.prod(map(len, groups_by_axis)), max_thread_count, context.thread_count)
    block_context = replace(context, thread_count=context.thread_count // thread_count)

    def read_groups(groups: tuple[_AxisGroup, ...]) -> None:
        """Read the block that `groups` describes, one for each axis, into its elements of `out`, unless cancelled."""
        context.raise_if_cancelled()
        _gather_block(read, groups, out, block_context)

    run_parallel(itertools.product(*groups_by_axis), read_groups, thread_count)


def _get_max_unit_step(metadata: ArrayMetadata, axis: int) -> int:
    """Return the longest step along `axis` that one read may span, in chunks of `metadata`, or else in elements."""
    stride_bytes = math.prod(metadata.shape[axis + 1 :]) * metadata.dtype.itemsize
    return 1 if metadata.chunks else 1 + config.max_gathered_gap_bytes // max(1, stride_bytes)


def _split_range(indices: range, unit_extent: int, block_extent: int) -> list[_AxisGroup]:
    """Split the ascending `indices` into groups within `block_extent` elements, at multiples of `unit_extent`."""
    groups, start = [], 0
    while start < len(indices):
        stop = count_indices_before(indices, indices[start] // unit_extent * unit_extent + block_extent)
        groups.append(_AxisGroup(compute_bounding_range(indices[start:stop]), None, range(start, stop)))
        start = stop
    return groups


def _split_list(indices: IndexList, unit_extent: int, block_extent: int, max_unit_step: int) -> list[_AxisGroup]:
    """Sort `indices`, and split them into groups within `block_extent` elements, at multiples of `unit_extent`.

    A group also ends where the next index is more than `max_unit_step` units away.
    """
    order = indices.array.argsort(kind="stable")
    ascending = indices.array[order]
    units = ascending // unit_extent
    is_boundary = (np.diff((units - units[0]) // (block_extent // unit_extent)) > 0) | (np.diff(units) > max_unit_step)
    groups = []
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(ascending)]):
        members, out_positions = create_indices(ascending[start:stop]), create_indices(order[start:stop])
        covering_range = compute_bounding_range(members)
        offsets = None if isinstance(members, range) else (members.array - covering_range.start) // covering_range.step
        groups.append(_AxisGroup(covering_range, offsets, out_positions))
    return groups


def _gather_block(read: ReadSelection, groups: Sequence[_AxisGroup], out: Array, context: ExecutionContext) -> None:
    """Read the covering ranges of `groups`, one for each axis, with `read`, and copy the selected elements to `out`."""
    selection = tuple(group.covering_range for group in groups)
    out_positions = [group.out_positions for group in groups]
    is_strided = all(isinstance(positions, range) for positions in out_positions)
    if is_strided and all(group.offsets is None for group in groups):
        read(selection, out[to_outer_key(out_positions)], context)
        return
    shape = tuple(map(len, selection))
    if not isinstance(out, np.ndarray):
        axes = zip(groups, shape, strict=True)
        offsets = [np.arange(extent) if group.offsets is None else group.offsets for group, extent in axes]
        positions = list(map(to_index_array, out_positions))
        out.gather_from(shape, lambda values: read(selection, values, context), offsets, positions)
        return
    with acquire_scratch() as scratch:
        if out.dtype.hasobject:
            values = np.empty(shape, out.dtype)
        else:
            values = scratch("gathered", math.prod(shape) * out.itemsize).view(out.dtype).reshape(shape)
        read(selection, values, context)
        for axis, group in enumerate(groups):
            values = values if group.offsets is None else values.take(group.offsets, axis)
        out[to_outer_key(out_positions)] = values


def to_outer_key(positions: Sequence[AxisIndices]) -> Any:
    """Return the NumPy key for the outer product of the non-negative `positions`. Ranges alone give only slices."""
    if sum(isinstance(axis_positions, IndexList) for axis_positions in positions) > 1:
        return np.ix_(*map(to_index_array, positions))
    return tuple(
        axis_positions.array
        if isinstance(axis_positions, IndexList)
        else slice(axis_positions.start, axis_positions.stop if axis_positions.stop >= 0 else None, axis_positions.step)
        for axis_positions in positions
    )
