"""Plans a streaming read, without I/O.

A slab is the unit of reading, and is passed to the consumer in blocks. A source chunk is decoded once for each slab
that it intersects, so slabs get the shape that minimizes repeated decoding within the memory budget.
"""

import math
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution.computed import list_computed_sources
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices, IndexList, count_touched_chunks
from slabcut.engine.runtime import blocks
from slabcut.engine.runtime.budget import DEFAULT_MEMORY_BYTES
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.engine.types import Shape

_SLAB_MEMORY_FRACTION = 0.73
_COPIES_PER_BLOCK = 3  # reordered or converted, encoded, and waiting to be written
_COPIES_PER_CHUNK = 3  # encoded, decompressed and unshuffled
_COPIES_PER_LARGE_CHUNK = 2  # encoded and decompressed
_DECODE_FACTOR_TOLERANCE = 1.1  # a larger slab must reduce decoding by more than this factor
_SAMPLED_BOUNDARY_COUNT = 32
_SAMPLED_REVISIT_COUNT = 2**14
_MIN_SLABS_PER_THREAD = 4
_UPLOAD_MEMORY_BYTES = 2**31


class BlockConstraints(NamedTuple):
    """What the consumer of a streaming read requires of its blocks, and the memory budget."""

    unit_shape: Shape | None = None
    """Blocks are whole multiples of this shape, except at the upper edges."""
    is_ordered: bool = False
    """True if the blocks, in the order of their indices, must be contiguous in C order."""
    memory_bytes: int = DEFAULT_MEMORY_BYTES


class ReadSchedule(NamedTuple):
    """The slab and block shapes of a streaming read, and how many slabs and threads are active at once."""

    slab_shape: Shape
    block_shape: Shape
    concurrent_slab_count: int
    threads_per_slab: int


class _SlabCandidate(NamedTuple):
    """A possible slab shape, with the average number of times that it has each chunk decoded (`decode_factor`)."""

    element_count: int
    decode_factor: float
    extents: Shape


def compute_chunk_extents(expression: ArrayExpression) -> Shape | None:
    """Return the number of result elements per source chunk along each axis, or None for an unchunked source."""
    if not (chunks := expression.chunks):
        return chunks
    return tuple(map(_count_indices_per_chunk, map(expression.ranges.__getitem__, expression.axis_order), chunks))


def _count_indices_per_chunk(indices: AxisIndices, chunk_extent: int) -> int:
    """Return how many of `indices` a chunk of `chunk_extent` elements holds: at most, or for a list on average."""
    if isinstance(indices, IndexList):
        return -(-len(indices.distinct) // count_touched_chunks(indices, chunk_extent))
    return -(-chunk_extent // abs(indices.step))


def compute_schedule(
    expression: ArrayExpression, result_itemsize: int, constraints: BlockConstraints, min_slab_bytes: int = 0
) -> ReadSchedule:
    """Return the schedule for streaming the non-empty `expression` under `constraints`.

    Blocks are converted to `result_itemsize` bytes per element. Slabs are grown to `min_slab_bytes` where they can be.
    """
    shape, itemsize = expression.shape, expression.dtype.itemsize
    if expression.dtype.hasobject:
        itemsize = max(itemsize, 256)  # an estimate of the size of each referenced object
    max_itemsize, core_count = max(itemsize, result_itemsize), get_core_count()
    unit_shape = tuple(map(min, constraints.unit_shape or (1,) * expression.ndim, shape))
    chunk_bytes = expression.source.metadata.chunk_bytes
    is_large_chunk = chunk_bytes > config.large_chunk_bytes
    copy_count = _COPIES_PER_LARGE_CHUNK if is_large_chunk else _COPIES_PER_CHUNK
    decode_bytes = chunk_bytes * copy_count
    if (working_bytes := expression.source.working_bytes) and (sources := list_computed_sources(expression)):
        # The chunks of a computed source are never cached. Only a stored chunk that no tile can hold is.
        is_large_chunk = sources[0].parent_source.metadata.chunk_bytes > config.max_block_bytes
        decode_bytes = working_bytes
    usable_bytes = constraints.memory_bytes - config.library_overhead_bytes

    # Smaller blocks give each core a share of a small read, and let many threads fit in the memory budget.
    bytes_per_core = min(math.prod(shape) * max_itemsize, usable_bytes // (2 + _COPIES_PER_BLOCK)) // core_count
    block_bytes = min(config.block_bytes, max(config.min_block_bytes, bytes_per_core + bytes_per_core // 16))
    if math.prod(shape) * max_itemsize <= block_bytes and decode_bytes <= usable_bytes // core_count:
        return ReadSchedule(shape, shape, 1, core_count)

    max_slab_bytes = min(_SLAB_MEMORY_FRACTION * usable_bytes, max(usable_bytes - decode_bytes, usable_bytes / 4))
    # A large chunk that fits no slab stays cached, which helps if each slab continues where the previous one ended.
    reuses_last_chunk = is_large_chunk and chunk_bytes > max_slab_bytes and _is_single_chunk_wide(expression)
    max_element_count = int((block_bytes if reuses_last_chunk else max_slab_bytes) // itemsize)
    slab_shape = _choose_slab_shape(
        expression, unit_shape, constraints.is_ordered or reuses_last_chunk, max_element_count
    )
    slab_shape = blocks.grow_block_shape(slab_shape, shape, max_itemsize, max(block_bytes, min_slab_bytes))
    slab_bytes = math.prod(slab_shape) * itemsize
    # With a large slab, smaller blocks leave memory for more threads.
    block_shape = blocks.grow_block_shape(
        unit_shape, slab_shape, max_itemsize, block_bytes // (2 if slab_bytes > usable_bytes / 2 else 1)
    )

    bytes_per_thread = _COPIES_PER_BLOCK * math.prod(block_shape) * max_itemsize + decode_bytes
    slab_count = blocks.count_blocks(shape, slab_shape)
    concurrency = min(usable_bytes // (slab_bytes + bytes_per_thread), core_count, slab_count)
    # The blocks of a later slab would have to wait for all blocks of the earlier one.
    concurrency = 1 if constraints.is_ordered and slab_shape != block_shape else max(1, concurrency)
    if concurrency == core_count and slab_shape == block_shape and slab_count >= _MIN_SLABS_PER_THREAD * concurrency:
        # Every core is busy, so sharing a slab between threads would only add batches.
        return ReadSchedule(slab_shape, block_shape, concurrency, 1)
    thread_count = max(1, (usable_bytes - concurrency * slab_bytes) // bytes_per_thread)
    threads_per_slab = core_count if thread_count >= core_count else max(1, thread_count // concurrency)
    return ReadSchedule(slab_shape, block_shape, concurrency, threads_per_slab)


def compute_upload_schedule(
    expression: ArrayExpression, staging_buffer_bytes: int, staging_buffer_count: int
) -> ReadSchedule:
    """Return the schedule for uploading `expression` to the GPU through `staging_buffer_count` pinned buffers.

    Each slab costs a millisecond of Python, so slabs are between half of `staging_buffer_bytes` and all of it.
    """
    thread_count = min(get_core_count(), staging_buffer_count)
    round_count = -(-expression.nbytes // (thread_count * staging_buffer_bytes))
    bytes_per_slab = expression.nbytes // (thread_count * round_count)
    min_slab_bytes = min(staging_buffer_bytes, max(staging_buffer_bytes // 2, bytes_per_slab + bytes_per_slab // 16))
    schedule = compute_schedule(
        expression, expression.dtype.itemsize, BlockConstraints(memory_bytes=_UPLOAD_MEMORY_BYTES), min_slab_bytes
    )
    concurrency = min(thread_count, schedule.concurrent_slab_count)
    return schedule._replace(
        concurrent_slab_count=concurrency,
        threads_per_slab=min(schedule.threads_per_slab, -(-get_core_count() // concurrency)),
    )


def _is_single_chunk_wide(expression: ArrayExpression) -> bool:
    """Return True if `expression` lies within one chunk along every axis but its first."""
    axes = zip(expression.axis_order[1:], (expression.chunks or ())[1:], strict=False)
    return all(count_touched_chunks(expression.ranges[axis], chunk_extent) == 1 for axis, chunk_extent in axes)


def _choose_slab_shape(
    expression: ArrayExpression, unit_shape: Shape, is_ordered: bool, max_element_count: int
) -> Shape:
    """Return the smallest multiple of `unit_shape` that decodes about as little as any within `max_element_count`.

    If `is_ordered` is True, only shapes whose slabs are contiguous in C order are considered.
    """
    chunks = expression.chunks
    if not chunks:
        return unit_shape
    candidates_by_axis = [
        _list_axis_candidates(expression.ranges[axis], *extents)
        for axis, *extents in zip(expression.axis_order, chunks, unit_shape, strict=True)
    ]
    if is_ordered:
        candidates = [
            _combine_candidates(
                *(before[0] for before in candidates_by_axis[:axis]),
                candidate,
                *(after[-1] for after in candidates_by_axis[axis + 1 :]),
            )
            for axis, axis_candidates in enumerate(candidates_by_axis)
            for candidate in axis_candidates
        ]
    else:
        candidates = [_combine_candidates()]
        for axis_candidates in map(_filter_pareto_optimal, reversed(candidates_by_axis)):
            candidates = _filter_pareto_optimal(
                [_combine_candidates(candidate, rest) for candidate in axis_candidates for rest in candidates]
            )
    candidates = _filter_pareto_optimal(candidates)
    feasible = [candidate for candidate in candidates if candidate.element_count <= max_element_count] or candidates[:1]
    return next(
        candidate.extents
        for candidate in feasible
        if candidate.decode_factor <= _DECODE_FACTOR_TOLERANCE * feasible[-1].decode_factor
    )


def _combine_candidates(*candidates: _SlabCandidate) -> _SlabCandidate:
    """Return the candidate whose axes are those of `candidates`, concatenated."""
    extents = tuple(extent for candidate in candidates for extent in candidate.extents)
    return _SlabCandidate(math.prod(extents), math.prod(candidate.decode_factor for candidate in candidates), extents)


def _filter_pareto_optimal(candidates: list[_SlabCandidate]) -> list[_SlabCandidate]:
    """Return `candidates` sorted by size, without those that decode no less than 98% of what a smaller one does."""
    frontier: list[_SlabCandidate] = []
    for candidate in sorted(candidates):
        if not frontier or candidate.decode_factor < 0.98 * frontier[-1].decode_factor:
            frontier.append(candidate)
    return frontier


def _list_axis_candidates(indices: AxisIndices, chunk_extent: int, unit_extent: int) -> list[_SlabCandidate]:
    """Return 1-D candidates for the axis that selects `indices`, in multiples of `unit_extent` up to its length."""
    length, chunk_count = len(indices), count_touched_chunks(indices, chunk_extent)
    doubled_extents = (
        start << exponent
        for start in (unit_extent, math.lcm(unit_extent, _count_indices_per_chunk(indices, chunk_extent)))
        for exponent in range(32)
    )
    even_extents = (-(-length // (split_count * unit_extent)) * unit_extent for split_count in range(1, 33))
    extents = sorted({min(extent, length) for extent in (*doubled_extents, *even_extents)})
    if isinstance(indices, IndexList):
        return _list_candidates_for_list(indices, chunk_extent, extents)
    candidates = []
    for extent in extents:
        boundaries = range(extent, length, extent)
        sampled_boundaries = boundaries[:_SAMPLED_BOUNDARY_COUNT]
        split_fraction = sum(
            indices[boundary - 1] // chunk_extent == indices[boundary] // chunk_extent
            for boundary in sampled_boundaries
        ) / max(1, len(sampled_boundaries))
        candidates.append(_SlabCandidate(extent, 1 + split_fraction * len(boundaries) / chunk_count, (extent,)))
    return candidates


def _list_candidates_for_list(indices: IndexList, chunk_extent: int, extents: list[int]) -> list[_SlabCandidate]:
    """Return a 1-D candidate for each slab extent in `extents`, for `indices` into chunks of `chunk_extent` elements.

    A chunk is decoded again whenever the list revisits it in another slab.
    """
    chunk_indices = indices.array // chunk_extent
    order = chunk_indices.argsort(kind="stable")
    revisits = np.flatnonzero(np.diff(chunk_indices[order]) == 0)
    revisits_per_chunk = len(revisits) / (len(indices) - len(revisits))
    if len(revisits) > _SAMPLED_REVISIT_COUNT:
        revisits = np.random.default_rng(0).choice(revisits, _SAMPLED_REVISIT_COUNT)
    earlier, later = order[revisits], order[revisits + 1]
    split_counts = (int(np.count_nonzero(earlier // extent != later // extent)) for extent in extents)
    return [
        _SlabCandidate(extent, 1 + revisits_per_chunk * split_count / max(1, len(revisits)), (extent,))
        for extent, split_count in zip(extents, split_counts, strict=True)
    ]
