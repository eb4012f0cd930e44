"""The CPU backend: selects a read path, and decodes batches of chunks on all usable cores."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from slabcut.engine.codecs.per_chunk import can_decode_per_chunk, decode_per_chunk
from slabcut.engine.config import config
from slabcut.engine.execution.devices.cpu.batch import CACHE_LINE_BYTES, read_batch
from slabcut.engine.execution.devices.cpu.decode import DecodeResources
from slabcut.engine.execution.devices.cpu.tile_index import TILE_ERRORS
from slabcut.engine.execution.devices.cpu.tiles import read_tiles, should_decode_tiles
from slabcut.engine.formatting import format_count
from slabcut.engine.indexing.chunk_grid import ChunkBatch, ReadPlan, find_last_split_axis
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.runtime.buffer_pool import acquire_scratch
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.copying import copy_array, find_transposed_inner_axis
from slabcut.engine.runtime.thread_pool import get_core_count, run_parallel
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkStore
from slabcut.engine.types import Array, get_subview

_MIN_ROUND_BYTES = 2**21
_MAX_ROUND_COUNT = 4
_MAX_TRANSPOSE_SLAB_BYTES = 2**29
_SCRATCH_BUDGET_BYTES = 2**30
_MAX_THREADS_SHARING_SCRATCH = 32
_TYPICAL_TILE_BYTES, _TYPICAL_TILE_COUNT = 2**17, 64
_TILE_RELATIVE_THROUGHPUT = 2


def read(store: ChunkStore, plan: ReadPlan, out: Array, context: ExecutionContext) -> None:
    """Read the selection of `plan` from `store` into `out`, which has the selection's shape and any strides.

    Use the fastest applicable read path, and add the CPU to `context.decoders`. Raise SlabcutError for a damaged chunk
    or on cancellation.
    """
    chunk_count, chunk_bytes = plan.chunk_count, math.prod(plan.chunk_shape) * out.itemsize
    store.prepare_read(chunk_count)
    context.decoders.add(_format_decoder_name(get_core_count()))
    if _try_read_per_chunk(store, plan, out):
        return
    min_batch_size = min(_count_chunks_per_cache_line(plan, out), chunk_count, _MAX_TRANSPOSE_SLAB_BYTES // chunk_bytes)
    if _try_read_tiles(store, plan, out, context, min_batch_size):
        return
    if min_batch_size > max(1, config.max_transpose_batch_bytes // chunk_bytes):
        _read_in_slabs(store, plan, out, context, min_batch_size)
        return
    throughput = store.pipeline.relative_throughput if store.pipeline else 1
    batch_size = max(_choose_batch_size(plan, chunk_bytes, throughput, out, context), min_batch_size)

    def process_batch(batch: ChunkBatch, destination: Array, thread_count: int) -> None:
        """Fetch and decode `batch` into `destination`, with pooled scratch buffers and up to `thread_count` threads."""
        with acquire_scratch() as scratch:
            resources = DecodeResources(scratch, thread_count, context.short_call_lock)
            read_batch(store, batch, destination, resources, context)

    max_thread_count = max(1, _SCRATCH_BUDGET_BYTES // (2 * batch_size * chunk_bytes))
    _run_batches(plan, out, context, batch_size, max_thread_count, process_batch)


def _try_read_per_chunk(store: ChunkStore, plan: ReadPlan, out: Array) -> bool:
    """Read the chunks of `plan` into `out` one by one and return True. For a few small chunks, that beats a batch.

    Return False, with `out` possibly partly written, if the read is too large, the pipeline is unsupported, or a chunk
    is irregular or damaged.
    """
    pipeline, chunk_count = store.pipeline, plan.chunk_count
    if not pipeline or chunk_count > config.max_per_chunk_read_count:
        return False
    if chunk_count == 1 and out.nbytes == pipeline.chunk_bytes:
        max_bytes: float = config.max_single_chunk_read_bytes
    else:
        max_bytes = config.min_batch_bytes * min(1, pipeline.relative_throughput)
    is_read = (
        chunk_count * pipeline.chunk_bytes <= max_bytes
        and can_decode_per_chunk(pipeline, chunk_count)
        and decode_per_chunk(store.fetch_chunk, pipeline, plan.chunk_shape, plan.selection, out)
    )
    if is_read:
        record_read_path("per chunk")
    return is_read


def _try_read_tiles(
    store: ChunkStore, plan: ReadPlan, out: Array, context: ExecutionContext, min_batch_size: int
) -> bool:
    """Read only the byte ranges of the selected Blosc2 tiles, in batches of at least `min_batch_size` chunks.

    Return False if whole chunks are faster, `store` cannot locate all of them, or one is irregular or damaged.
    """
    pipeline, chunk_count = store.pipeline, plan.chunk_count
    if not (
        pipeline
        and should_decode_tiles(pipeline, chunk_count, out.nbytes, context.thread_count)
        and all(store.locate_chunks(batch.compute_chunk_coords()) for batch in plan.iter_batches(chunk_count))
    ):
        return False
    # No chunk is in memory as a whole, so only its decoded tiles count toward the batch size.
    chunk_bytes = pipeline.chunk_bytes
    decoded_bytes = max(
        out.nbytes // chunk_count, min(chunk_bytes, _TYPICAL_TILE_BYTES), chunk_bytes // _TYPICAL_TILE_COUNT
    )
    batch_size = max(_choose_batch_size(plan, decoded_bytes, _TILE_RELATIVE_THROUGHPUT, out, context), min_batch_size)

    def process_batch(batch: ChunkBatch, destination: Array, thread_count: int) -> None:
        """Read only the selected tiles of `batch` into `destination`. Raise OSError if the store has been closed."""
        if not (locations := store.locate_chunks(batch.compute_chunk_coords())):
            raise OSError("the store is closed")
        read_tiles(locations, batch, destination, thread_count)

    try:
        _run_batches(plan, out, context, batch_size, chunk_count, process_batch)
    except TILE_ERRORS:
        return False
    record_read_path("tile byte ranges")
    return True


def _run_batches(
    plan: ReadPlan,
    out: Array,
    context: ExecutionContext,
    batch_size: int,
    max_thread_count: int,
    process_batch: Callable[[ChunkBatch, Array, int], None],
) -> None:
    """Split `plan` into batches of `batch_size` chunks, and process up to `max_thread_count` of them at a time.

    `process_batch` receives a batch, its region of `out`, and the number of threads that it may use itself.
    """
    thread_count = min(-(-plan.chunk_count // batch_size), max_thread_count, context.thread_count)
    batches = list(plan.iter_batches(batch_size, find_transposed_inner_axis(out)))
    # If adjacent batches share pages of `out`, threads start far apart. Otherwise each would zero the same new pages.
    step = 1 if batches[0].is_in_output_order else -(-len(batches) // thread_count)

    def run_batch(batch: ChunkBatch) -> None:
        """Call `process_batch` on `batch` with its region of `out` and its share of the threads, unless cancelled."""
        context.raise_if_cancelled()
        process_batch(batch, get_subview(out, batch.out_selection), context.thread_count // thread_count)

    run_parallel((batch for start in range(step) for batch in batches[start::step]), run_batch, thread_count)


@cache
def _format_decoder_name(thread_count: int) -> str:
    """Return the decoder name that users see, such as "CPU, 16 threads"."""
    return f"CPU, {format_count(thread_count, 'thread')}"


def _read_in_slabs(
    store: ChunkStore, plan: ReadPlan, out: Array, context: ExecutionContext, chunks_per_slab: int
) -> None:
    """Read a transposed `out` through one shared buffer of `chunks_per_slab` chunks, too large to give each thread.

    All threads decode into the buffer, and then all threads transpose it into `out`.
    """
    record_read_path("transposed slabs")
    buffer = np.empty(min(out.size, chunks_per_slab * math.prod(plan.chunk_shape)), out.dtype)
    inner_axis = find_last_split_axis(plan.grid_shape)
    for slab in plan.iter_batches(chunks_per_slab):
        destination = get_subview(out, slab.out_selection)
        values = buffer[: destination.size].reshape(destination.shape)
        read(store, ReadPlan(slab.selection, plan.chunk_shape), values, context)
        unit_shape = tuple(extent if axis == inner_axis else 1 for axis, extent in enumerate(destination.shape))
        block_shape = grow_block_shape(unit_shape, destination.shape, out.itemsize, config.block_bytes)
        pairs = ((values[slices], destination[slices]) for slices in iter_blocks(destination.shape, block_shape))
        run_parallel(pairs, lambda pair: copy_array(*pair), context.thread_count)


def _choose_batch_size(
    plan: ReadPlan, chunk_bytes: int, relative_throughput: float, out: Array, context: ExecutionContext
) -> int:
    """Return the number of chunks per batch, for chunks that cost `chunk_bytes` at `relative_throughput` each.

    A small read gets one batch per thread. A large one gets several rounds, so that the threads finish together.
    """
    weighted_bytes = plan.chunk_count * chunk_bytes / relative_throughput
    # More batches decode sooner, but their Python overhead is serial. The total is minimal near this square root.
    optimal_batch_count = max(1, int(math.sqrt(2 * weighted_bytes / config.min_batch_bytes)))
    thread_count = min(context.thread_count, optimal_batch_count)
    max_round_count = min(_MAX_ROUND_COUNT, int(weighted_bytes / thread_count / _MIN_ROUND_BYTES))
    round_count = min(max_round_count, optimal_batch_count // thread_count) if thread_count > 1 else 1
    limit_bytes = config.max_streamed_batch_bytes if context.use_small_batches else config.max_batch_bytes
    # Beyond `_MAX_THREADS_SHARING_SCRATCH` threads, smaller batches would lose more than the threads gain.
    scratch_bytes = _SCRATCH_BUDGET_BYTES // (3 * min(get_core_count(), _MAX_THREADS_SHARING_SCRATCH))
    max_batch_size = max(1, round(min(limit_bytes * min(1, relative_throughput), scratch_bytes) / chunk_bytes))
    return plan.compute_batch_size(thread_count, round_count, max_batch_size, find_transposed_inner_axis(out))


def _count_chunks_per_cache_line(plan: ReadPlan, out: Array) -> int:
    """Return the number of chunks that fill one cache line of a large, transposed `out`.

    A batch of fewer chunks would traverse all of `out` to write only a few bytes of each line. Return 1 if `out` is
    small or C-contiguous.
    """
    if out.nbytes <= config.max_transpose_batch_bytes or out.flags.c_contiguous:
        return 1
    axis = find_last_split_axis(plan.grid_shape)
    return CACHE_LINE_BYTES // max(1, abs(out.strides[axis]) * plan.chunk_shape[axis])
