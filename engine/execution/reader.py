"""Reads an expression, whole or block by block, with the backend that suits the workload."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config
from slabcut.engine.errors import DeviceError, SlabcutError
from slabcut.engine.execution.computed import count_input_bytes, list_all_casts
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.execution.devices.cuda.errors import GpuError, UnsupportedBatchError
from slabcut.engine.execution.devices.selection import choose_backend
from slabcut.engine.execution.devices.steps import split_steps
from slabcut.engine.execution.evaluator import Backend, get_source_indices, read_block, read_on_cpu
from slabcut.engine.execution.scheduler import (
    BlockConstraints,
    ReadSchedule,
    compute_chunk_extents,
    compute_schedule,
    compute_upload_schedule,
)
from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.formatting import format_bytes
from slabcut.engine.indexing.index_list import map_covering_selections
from slabcut.engine.model.casting import convert_into
from slabcut.engine.model.validity import compute_invalid_mask
from slabcut.engine.runtime.blocks import (
    compose_slices,
    compute_block_shape,
    count_blocks,
    iter_blocks,
)
from slabcut.engine.runtime.budget import DEFAULT_MEMORY_BYTES, run_parallel_bounded
from slabcut.engine.runtime.buffer_pool import raise_mmap_threshold
from slabcut.engine.runtime.cache import ChunkCache
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.copying import copy_array, to_contiguous
from slabcut.engine.runtime.free_memory import get_available_memory
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.types import Array, Slices, get_subview

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.result import DeviceResult

_MAX_UNCHECKED_ALLOCATION_BYTES = 2**30


def validate_device_available(context: ExecutionContext) -> None:
    """Raise DeviceError if `context` names a device that cannot be used."""
    if context.device == "cuda":
        startup.require_gpu()


def validate_data_available(expression: ArrayExpression) -> None:
    """Raise SlabcutError if a file that `expression` needs is known to be missing or forbidden. No data is read."""
    if indices := get_source_indices(expression):
        map_covering_selections(expression.source.metadata.validate_before_read, indices)


def read(expression: ArrayExpression, context: ExecutionContext) -> Array:
    """Return the values of `expression` as a new C-ordered array. Raise SlabcutError if it does not fit in memory."""
    out = _allocate_result(expression)
    read_into(expression, out, context)
    return out


def read_into(expression: ArrayExpression, out: Array, context: ExecutionContext) -> None:
    """Write the values of `expression` to `out`, which has its shape and dtype, and any strides."""
    backend = choose_backend(expression, context)
    if out.size:
        _announce_workload(expression)
        measure_scale_ranges(expression, context)
        _read_with_backend(backend, expression, out, context)


def read_to_device(expression: ArrayExpression, context: ExecutionContext) -> Any:
    """Return the values of `expression` as a CuPy array in native byte order, whichever device decodes them.

    Raise DeviceError if the GPU is unusable, fails, or has too little memory.
    """
    from slabcut.engine.execution.devices.cuda.result import allocate_device_result

    gpu = startup.require_gpu()
    array, out = allocate_device_result(gpu, expression.shape, expression.dtype)
    if not array.size:
        return array
    measure_scale_ranges(expression, context)
    try:
        if not _read_on_gpu(expression, out, context):
            _read_through_host(choose_backend(expression, context), expression, out, context)
    except DeviceError:
        if gpu.failure_reason:
            # A damaged chunk can crash the GPU. If so, decoding on the CPU raises the more useful error.
            read_blocks(expression, replace(context, device="cpu"), lambda *_: None)
        raise
    return array


def read_blocks(
    expression: ArrayExpression,
    context: ExecutionContext,
    process_block: Callable[[int, Slices, Array], None],
    constraints: BlockConstraints = BlockConstraints(),  # noqa: B008
) -> None:
    """Call `process_block(block_index, slices, values)` for each block of `expression`, within `constraints`.

    The calls run on as many threads as the memory budget allows, and `values` is C-contiguous.
    """
    _announce_workload(expression)
    measure_scale_ranges(expression, context, constraints.memory_bytes)
    _read_blocks_with_backend(choose_backend(expression, context), expression, context, process_block, constraints)


def _announce_workload(expression: ArrayExpression) -> None:
    """Have numba load at the start of reading `expression`, if it would otherwise load partway through."""
    if jit.is_accelerated(expression.source.metadata.filters):
        jit.expect_work(count_input_bytes(expression))


def measure_scale_ranges(
    expression: ArrayExpression, context: ExecutionContext, memory_bytes: int = DEFAULT_MEMORY_BYTES
) -> None:
    """Set the missing `scale_range` of each "scale" cast of `expression` to the valid range of that cast's input."""
    for cast in list_all_casts(expression):
        if cast.rule == "scale" and cast.scale_range is None:
            cast.scale_range = compute_valid_range(cast.input_expression, context, memory_bytes)


def compute_valid_range(
    expression: ArrayExpression, context: ExecutionContext, memory_bytes: int
) -> tuple[float, float]:
    """Return the minimum and maximum valid values of `expression`, or zeros if it has none, within `memory_bytes`."""
    from slabcut.engine.execution.masks import read_mask  # it reads with this module
    from slabcut.engine.model.reducers import create_reducer

    metadata, extrema = expression.source.metadata, []
    # If the values are unsigned but stored as signed, the validity rules do not apply to the stored ones.
    validity = None if metadata.scaling and metadata.scaling.is_unsigned else expression.validity
    no_data = None if metadata.mask and metadata.mask.is_authoritative else expression.no_data

    def record_extrema(_block_index: int, slices: Slices, values: Array) -> None:
        """Append the minimum and maximum of the valid `values` at `slices`, if there are any, to `extrema`."""
        invalid_mask = compute_invalid_mask(values, no_data, validity)
        if (mask := read_mask(expression.crop(slices), context)) is not None:
            invalid_mask = np.broadcast_to(mask, values.shape) if invalid_mask is None else invalid_mask | mask
        for method in ("min", "max"):
            reducer = create_reducer(method, values.dtype, values.size)
            flat_mask = None if invalid_mask is None else invalid_mask.ravel()
            if (accumulator := reducer.accumulate(values.ravel(), flat_mask, (values.size,))).valid_count:
                extrema.append(float(accumulator.value[0]))

    read_blocks(expression, context, record_extrema, BlockConstraints(memory_bytes=memory_bytes))
    return min(extrema, default=0.0), max(extrema, default=0.0)


def _allocate_result(expression: ArrayExpression) -> Array:
    """Return an uninitialized array for the values of `expression`. Raise SlabcutError if it exceeds free memory."""
    shape = expression.shape
    size_bytes = math.prod(shape) * expression.dtype.itemsize
    if size_bytes <= _MAX_UNCHECKED_ALLOCATION_BYTES or size_bytes <= get_available_memory():
        try:
            return np.empty(shape, expression.dtype)
        except (MemoryError, ValueError):
            pass
    raise SlabcutError(
        f"{format_bytes(expression.nbytes)} does not fit in memory. Read a part of it, or use export, which streams."
    )


def _read_with_backend(backend: Backend, expression: ArrayExpression, out: Array, context: ExecutionContext) -> None:
    """Read `expression` into `out` with `backend`, in parallel blocks if it is large and has a cast."""
    if not expression.casts or out.size <= config.max_unsplit_cast_elements:
        read_block(expression, out, context, backend)
        return
    # A cast needs memory for its input as well, so it is done block by block.
    itemsize = max(expression.dtype.itemsize, expression.source.metadata.dtype.itemsize)
    chunks = compute_chunk_extents(expression)
    chunk_bytes = math.prod(map(min, chunks, expression.shape)) * itemsize if chunks else 0
    if (chunk_bytes > config.max_block_bytes or expression.has_lists) and isinstance(expression.stages[-1], CastStage):
        # Several blocks would decode the same chunk. Only here is a schedule worth the milliseconds that it takes.
        def copy_block(_block_index: int, slices: Slices, values: Array) -> None:
            """Copy the block `values` to `slices` of `out`."""
            copy_array(values, get_subview(out, slices))

        _read_blocks_with_backend(backend, expression, context, copy_block, BlockConstraints())
        return
    block_shape = compute_block_shape(expression.shape, itemsize, chunks, _may_use_gpu(backend, context))
    max_thread_count = 2 * config.max_block_bytes // (math.prod(block_shape) * itemsize)
    thread_count = min(count_blocks(expression.shape, block_shape), max_thread_count, context.thread_count)

    def read_output_block(slices: Slices) -> None:
        """Evaluate the block `slices` of `expression` into the same block of `out`."""
        read_block(expression.crop(slices), get_subview(out, slices), context, backend)

    run_parallel(iter_blocks(expression.shape, block_shape), read_output_block, thread_count)


def _may_use_gpu(backend: Backend, context: ExecutionContext) -> bool:
    """Return True if `backend` is the GPU's, or `context` makes a derived source read its parent on the GPU."""
    return backend is not read_on_cpu or context.device == "cuda"


def _read_on_gpu(expression: ArrayExpression, out: "DeviceResult", context: ExecutionContext) -> bool:
    """Read `expression` into `out` without passing its values through the host, or return False if that is not chosen.

    False is also returned if a kernel does not support a step, or refuses a value.
    """
    from slabcut.engine.execution.devices.cuda.slabs import SlabEvaluator, can_evaluate, can_read_directly

    stored, steps = split_steps(expression)
    is_direct = not steps and stored.dtype.isnative and can_read_directly(stored)
    if not (is_direct or can_evaluate(stored, steps)):
        return False
    if (backend := choose_backend(stored, context, to_device=True)) is read_on_cpu:
        return False
    if is_direct:
        read_block(stored, out.cast_to_ndarray(), context, backend)
        return True
    try:
        SlabEvaluator(out.gpu, backend, stored, steps).read_into(out, context)
    except (UnsupportedBatchError, GpuError):  # the path through the host reports the cause, if it persists
        return False
    return True


def _read_through_host(
    backend: Backend, expression: ArrayExpression, out: "DeviceResult", context: ExecutionContext
) -> None:
    """Read `expression` into the GPU array `out`, slab by slab through staging buffers in host memory."""
    axes = _sort_axes_by_source(expression)  # the GPU transposes much faster
    expression, out = expression.select_axes(axes), out.transpose(axes)
    schedule = compute_upload_schedule(expression, out.gpu.staging_buffer_bytes, out.gpu.staging_buffer_count)
    limited_context = replace(_create_limited_context(context, schedule, expression), use_small_batches=False)

    def read_slab(slices: Slices) -> None:
        """Read the slab `slices` of `expression` into a host buffer, and upload it to the same slab of `out`."""
        out[slices].fill_from_host(
            expression.dtype,
            lambda values: _read_with_backend(backend, expression.crop(slices), values, limited_context),
        )

    run_parallel(iter_blocks(expression.shape, schedule.slab_shape), read_slab, schedule.concurrent_slab_count)


def _sort_axes_by_source(expression: ArrayExpression) -> list[int]:
    """Return the axes of `expression` in the order that they have in its source."""
    return sorted(range(expression.ndim), key=expression.axis_order.__getitem__)


def _create_limited_context(
    context: ExecutionContext, schedule: ReadSchedule, expression: ArrayExpression
) -> ExecutionContext:
    """Return a copy of `context` with the limits of `schedule`, for reading one slab of `expression`.

    It uses small batches, and a sequential read of several slabs gets a cache for the last large chunk.
    """
    is_sequential = schedule.concurrent_slab_count == schedule.threads_per_slab == 1
    # With a budget of 0, the cache retains only the last large chunk, which each slab would otherwise decode again.
    chunk_cache = ChunkCache[object](0) if is_sequential and schedule.slab_shape != expression.shape else None
    thread_count = min(context.thread_count, schedule.threads_per_slab)
    return replace(context, thread_count=thread_count, use_small_batches=True, chunk_cache=chunk_cache)


def _read_blocks_with_backend(
    backend: Backend,
    expression: ArrayExpression,
    context: ExecutionContext,
    process_block: Callable[[int, Slices, Array], None],
    constraints: BlockConstraints,
) -> None:
    """Read `expression` slab by slab with `backend`, and call `process_block(block_index, slices, values)` per block.

    The calls run in parallel within `constraints`, and `values` is C-contiguous. The scale ranges of `expression` must
    already be measured.
    """
    if not all(expression.shape):
        return
    raise_mmap_threshold()
    uncast_expression, casts = _split_trailing_casts(expression)
    # A GPU needs many streams at once, so its slabs are large regardless of the chunk size.
    min_slab_bytes = config.max_block_bytes if _may_use_gpu(backend, context) else 0
    schedule = compute_schedule(uncast_expression, expression.dtype.itemsize, constraints, min_slab_bytes)
    limited_context = _create_limited_context(context, schedule, expression)

    def enumerate_slabs() -> Iterator[tuple[int, Slices]]:
        """Yield the index of each slab's first block, and the slab's slices."""
        first_block_index = 0
        for slab_slices in iter_blocks(expression.shape, schedule.slab_shape):
            yield first_block_index, slab_slices
            slab_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in slab_slices)
            first_block_index += count_blocks(slab_shape, schedule.block_shape)

    def read_slab(entry: tuple[int, Slices]) -> None:
        """Read the slab `entry` (its first block's index and its slices), and process its blocks in parallel."""
        first_block_index, slab_slices = entry
        slab = uncast_expression.crop(slab_slices)
        # The slab is stored in source order: transposing one block stays in the CPU cache, and a slab would not.
        axes = _sort_axes_by_source(slab)
        values = _allocate_result(slab.select_axes(axes)).transpose(sorted(range(slab.ndim), key=axes.__getitem__))
        _read_with_backend(backend, slab, values, limited_context)

        def dispatch_block(indexed_block: tuple[int, Slices]) -> None:
            """Cast one block (its index and slices in the slab), and pass it to `process_block` unless cancelled."""
            context.raise_if_cancelled()
            block_index, block_slices = indexed_block
            block_values = _apply_casts(to_contiguous(get_subview(values, block_slices)), casts)
            process_block(block_index, compose_slices(slab_slices, block_slices), block_values)

        indexed_blocks = enumerate(iter_blocks(slab.shape, schedule.block_shape), first_block_index)
        thread_count = min(count_blocks(slab.shape, schedule.block_shape), schedule.threads_per_slab)
        run_parallel_bounded(indexed_blocks, dispatch_block, thread_count)

    run_parallel_bounded(enumerate_slabs(), read_slab, schedule.concurrent_slab_count)


def _split_trailing_casts(expression: ArrayExpression) -> tuple[ArrayExpression, list[CastStage]]:
    """Return `expression` without the casts that end its stages, and those casts in order."""
    casts: list[CastStage] = []
    while expression.stages and isinstance(cast := expression.stages[-1], CastStage):
        expression = replace(expression, stages=expression.stages[:-1], dtype=cast.input_expression.dtype)
        casts.insert(0, cast)
    return expression, casts


def _apply_casts(values: Array, casts: list[CastStage]) -> Array:
    """Return `values` converted by each of `casts` in order."""
    for cast in casts:
        input_values, values = values, np.empty(values.shape, cast.dtype)
        convert_into(input_values, values, cast.rule, cast.scale_range, cast.gaps)
    return values
