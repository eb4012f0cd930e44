"""Evaluates one block of an expression: reads its selection with a backend, then applies its padding and casts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, cast

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution.gather import gather, renumber_chunks, to_outer_key
from slabcut.engine.expression import ArrayExpression, CastStage, PadStage
from slabcut.engine.indexing.chunk_grid import ReadPlan
from slabcut.engine.indexing.index_list import (
    AxisIndices,
    IndexList,
    compute_bounding_range,
    create_indices,
    map_covering_selections,
    take_indices,
    to_ascending,
)
from slabcut.engine.model.casting import convert_into
from slabcut.engine.runtime.blocks import compute_block_shape, count_blocks, grow_block_shape, iter_blocks
from slabcut.engine.runtime.buffer_pool import acquire_scratch
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.copying import copy_array, find_transposed_inner_axis
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.runtime.watchdog import allow_slow_decoding
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, ChunkStore, Source
from slabcut.engine.storage.strided import compute_read_block_shape
from slabcut.engine.types import Array, Selection, Slices, count_indices_before, get_subview

_REORDERED_RUN_BYTES = 512

Backend: TypeAlias = Callable[[ChunkStore, ReadPlan, Array, ExecutionContext], None]
"""Decodes the selection of a plan from a store into an array of that shape, which may have any strides."""


def read_on_cpu(store: ChunkStore, plan: ReadPlan, out: Array, context: ExecutionContext) -> None:
    """Read `plan` from `store` into `out` with the CPU backend, whose codec libraries are imported on first use."""
    from slabcut.engine.execution.devices.cpu import backend

    backend.read(store, plan, out, context)


def get_source_indices(expression: ArrayExpression) -> tuple[AxisIndices, ...] | None:
    """Return the ascending, distinct indices that `expression` reads on each source axis, or None if it reads none."""
    if expression.is_contiguous_selection:
        return expression.ranges if all(expression.ranges) else None
    ranges = list(expression.ranges)
    for stage in expression.stages:
        if isinstance(stage, PadStage):
            for axis, valid_range in stage.valid_ranges.items():
                if isinstance(indices := ranges[axis], range):
                    ranges[axis] = indices[_find_valid_slice(indices, valid_range)]
                else:
                    ranges[axis] = create_indices(indices.array[_compute_valid_mask(indices, valid_range)])
    return tuple(map(to_ascending, ranges[: len(expression.source.metadata.shape)])) if all(ranges) else None


def get_source_selection(expression: ArrayExpression) -> Selection | None:
    """Return the selection that `expression` reads from its source, or None if it is empty or all padding.

    For a list, it is the bounding range, which also has indices that are not read.
    """
    indices = get_source_indices(expression)
    if indices and expression.has_lists:
        return tuple(map(compute_bounding_range, indices))
    return cast("Selection | None", indices)


def read_block(expression: ArrayExpression, out: Array, context: ExecutionContext, backend: Backend) -> None:
    """Evaluate the non-empty `expression` into `out`, which has its shape and dtype, decoding with `backend`."""
    context.raise_if_cancelled()
    if expression.is_contiguous_selection:
        out = out.reshape(tuple(map(len, expression.ranges)))  # adding or removing axes of length 1 never copies
        _read_selection(expression.source, cast("Selection", expression.ranges), out, context, backend)
        return
    removed_axes = [axis for axis in range(len(expression.ranges)) if axis not in expression.axis_order]
    axes = [*expression.axis_order, *removed_axes]
    source_order_out = out[(..., *[None] * len(removed_axes))].transpose(sorted(range(len(axes)), key=axes.__getitem__))
    _evaluate_stages(expression.source, list(expression.ranges), expression.stages, source_order_out, context, backend)


def _evaluate_stages(
    source: Source,
    ranges: list[AxisIndices],
    stages: tuple[PadStage | CastStage, ...],
    out: Array,
    context: ExecutionContext,
    backend: Backend,
) -> None:
    """Read `ranges` of `source` into `out`, which has one axis for each range, and apply `stages`.

    The stages are visited from last to first, because each determines what is needed from the earlier ones.
    """
    for stage_index in reversed(range(len(stages))):
        stage = stages[stage_index]
        if isinstance(stage, CastStage):
            input_dtype = stage.input_expression.dtype
            with acquire_scratch() as scratch:
                values = scratch("uncast", out.size * input_dtype.itemsize).view(input_dtype).reshape(out.shape)
                _evaluate_stages(source, list(ranges), stages[:stage_index], values, context, backend)
                convert_into(values, out, stage.rule, stage.scale_range, stage.gaps)
            return
        for axis, valid_range in stage.valid_ranges.items():
            if isinstance(indices := ranges[axis], range):
                valid_slice = _find_valid_slice(indices, valid_range)
            else:
                positions = np.flatnonzero(_compute_valid_mask(indices, valid_range))
                valid_slice = slice(int(positions[0]), int(positions[-1]) + 1) if positions.size else slice(0, 0)
                if valid_slice.stop - valid_slice.start > len(positions):  # the list interleaves padding and data
                    _fill_padding(stage, ranges, axis, slice(None), out)
                    ranges[axis] = take_indices(indices, positions)
                    values = np.empty(tuple(map(len, ranges)), out.dtype)
                    _evaluate_stages(source, list(ranges), stages[: stage_index + 1], values, context, backend)
                    out[to_outer_key([*map(range, out.shape[:axis]), IndexList(positions)])] = values
                    return
            for pad_slice in (slice(valid_slice.start), slice(valid_slice.stop, None)):
                _fill_padding(stage, ranges, axis, pad_slice, out)
            if valid_slice.start == valid_slice.stop:
                return
            ranges[axis], out = ranges[axis][valid_slice], out[(slice(None),) * axis + (valid_slice,)]

    rank = len(source.metadata.shape)
    if IndexList in map(type, ranges[rank:]):  # a list repeats an inserted axis
        values = np.empty(out.shape[:rank] + (1,) * (len(ranges) - rank), out.dtype)
        _evaluate_stages(source, [*ranges[:rank], *[range(1)] * (len(ranges) - rank)], (), values, context, backend)
        out[...] = values
        return
    flips = (slice(None, None, -1 if type(indices) is range and indices.step < 0 else 1) for indices in ranges[:rank])
    out = get_subview(out, (*flips, *[0] * (len(ranges) - rank)))
    selection = tuple(to_ascending(indices) if type(indices) is range else indices for indices in ranges[:rank])
    if IndexList in map(type, selection):
        _read_lists(source, selection, out, context, backend)
    else:
        _read_selection(source, cast("Selection", selection), out, context, backend)


def _read_lists(
    source: Source, indices: Sequence[AxisIndices], out: Array, context: ExecutionContext, backend: Backend
) -> None:
    """Read the outer product of `indices` of `source`, whose ranges ascend, into `out`, decoding with `backend`."""
    if context.read_spooled and context.read_spooled(source, indices, out, context):
        return
    store, metadata = source.store, source.metadata
    block_bytes = config.block_bytes if backend is read_on_cpu else config.gpu_block_bytes
    if isinstance(store, ArrayReader):
        gather(partial(_read_selection, source, backend=backend), metadata, indices, out, context, block_bytes)
        return
    chunk_shape = metadata.chunks or ()
    renumbered_store, renumbered_indices = renumber_chunks(store, indices, chunk_shape)

    def read_chunks(selection: Selection, values: Array, block_context: ExecutionContext) -> None:
        """Read `selection` of the renumbered store into `values` with `block_context`."""
        backend(renumbered_store, ReadPlan(selection, chunk_shape), values, block_context)

    with allow_slow_decoding(metadata.chunk_bytes if metadata.filters else 0):
        gather(read_chunks, metadata, renumbered_indices, out, context, block_bytes)
        map_covering_selections(metadata.validate_after_read, indices)


def _read_selection(
    source: Source, selection: Selection, out: Array, context: ExecutionContext, backend: Backend
) -> None:
    """Read `selection` of `source` into `out`, with `backend` unless the source decodes its own data."""
    if context.read_spooled and context.read_spooled(source, selection, out, context):
        return
    store, metadata = source.store, source.metadata
    # Another thread may meanwhile wait for the disk inside libhdf5, which stops the watchdog's heartbeats.
    with allow_slow_decoding(metadata.chunk_bytes if metadata.filters else 0):
        if isinstance(store, ArrayReader):
            _read_with_array_reader(store, metadata, selection, out, context)
        else:
            assert metadata.chunks is not None
            backend(store, ReadPlan(selection, metadata.chunks), out, context)
            metadata.validate_after_read(selection)


def _compute_valid_mask(indices: IndexList, valid_range: range) -> Array:
    """Return the mask of the `indices` that lie between the first and the last of `valid_range`."""
    lowest, highest = sorted((valid_range[0], valid_range[-1])) if valid_range else (0, -1)
    return (indices.array >= lowest) & (indices.array <= highest)


def _find_valid_slice(indices: range, valid_range: range) -> slice:
    """Return the slice of `indices` whose values lie between the first and the last of `valid_range`."""
    if not valid_range:
        return slice(0, 0)
    entry_index, exit_index = sorted((valid_range[0], valid_range[-1]), reverse=indices.step < 0)
    start = count_indices_before(indices, entry_index)
    return slice(start, max(start, min(len(indices), (exit_index - indices.start) // indices.step + 1)))


def _fill_padding(stage: PadStage, ranges: list[AxisIndices], axis: int, pad_slice: slice, out: Array) -> None:
    """Write the fill values of `stage` to `pad_slice` along `axis` of `out`, whose source indices are `ranges`."""
    fill_values = stage.fill_values
    if stage.channel_indices is not None:
        channel_indices = ranges[axis][pad_slice] if axis == stage.channel_axis else ranges[stage.channel_axis]
        fill_values = fill_values[[stage.channel_indices.index(channel) for channel in channel_indices]]
        fill_values = fill_values.reshape(len(channel_indices), *[1] * (out.ndim - stage.channel_axis - 1))
    out[(slice(None),) * axis + (pad_slice,)] = fill_values


def _read_with_array_reader(
    reader: ArrayReader, metadata: ArrayMetadata, selection: Selection, out: Array, context: ExecutionContext
) -> None:
    """Read `selection` into `out` with `reader`, in blocks between which it can be cancelled and h5py is unlocked."""
    if reader.name:
        context.decoders.add(reader.name)
    row_count = selection[0].stop - selection[0].start if selection else 1
    if reader.splits_reads or row_count * math.prod(metadata.shape[1:]) * out.itemsize <= config.max_unsplit_read_bytes:
        reader.read(selection, out, context)
        return
    read, thread_count = reader.read, context.thread_count
    if not reader.is_direct:
        use_gpu = context.device == "cuda" and not reader.name
        block_shape, thread_count = compute_block_shape(out.shape, out.itemsize, metadata.chunks, use_gpu), 1
    elif (inner_axis := find_transposed_inner_axis(out)) is None:
        block_shape = compute_read_block_shape(selection, metadata.shape, out.itemsize)
    else:  # a block must fill whole cache lines of the output
        run_length = _REORDERED_RUN_BYTES // out.itemsize
        unit_shape = tuple(run_length if axis == inner_axis else 1 for axis in range(out.ndim))
        block_shape = grow_block_shape(unit_shape, out.shape, out.itemsize, config.block_bytes)
        read = partial(_read_and_reorder, reader)

    def read_output_block(slices: Slices) -> None:
        """Read the part of `selection` that belongs at `slices` of `out`. Raise CancelledError if cancelled."""
        context.raise_if_cancelled()
        read(tuple(map(range.__getitem__, selection, slices)), get_subview(out, slices), context)

    thread_count = min(count_blocks(out.shape, block_shape), thread_count)
    run_parallel(iter_blocks(out.shape, block_shape), read_output_block, thread_count)


def _read_and_reorder(reader: ArrayReader, selection: Selection, out: Array, context: ExecutionContext) -> None:
    """Read `selection` into a contiguous scratch buffer, and copy that to the transposed array `out`."""
    with acquire_scratch() as scratch:
        values = scratch("reordered", out.nbytes).view(out.dtype).reshape(out.shape)
        reader.read(selection, values, context)
        copy_array(values, out)
