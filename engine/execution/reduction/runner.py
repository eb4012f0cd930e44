"""Runs a reduction on the CPU: reads tiles in parallel, and reduces their blocks while they are in the CPU cache.

A column is a region of the result together with the tiles that contribute to it. Its tiles are divided into runs. One
thread accumulates each run, and the runs are combined in order. If the order does not matter, they share one
accumulator instead.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.execution.reduction.inputs import ValidatedInput, create_tile_context
from slabcut.engine.execution.reduction.tiling import BLOCK_ELEMENT_COUNT, Span, Tiling
from slabcut.engine.model.reducers import Accumulator, Reducer
from slabcut.engine.runtime.blocks import count_blocks, grow_block_shape, iter_blocks
from slabcut.engine.runtime.budget import run_parallel_bounded
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.types import Array, Selection, Shape, Slices, count_indices_before

_MIN_RUN_DEPTH = 16  # the elements of each bin in one run, so that combining runs costs little


class Reduction(NamedTuple):
    """The `reducer` over the bins of the shape `factors` of `input`. A bin with no valid element gives `no_data`."""

    input: ValidatedInput
    factors: Shape
    reducer: Reducer
    no_data: Any
    tiling: Tiling

    @property
    def working_bytes(self) -> int:
        """The memory that one thread needs."""
        accumulator_bytes = self.tiling.bins_per_tile * self.reducer.accumulator_itemsize
        return self.input.compute_working_bytes(self.tiling.tile_size) + (
            1 if self.reducer.is_associative else 2
        ) * accumulator_bytes * (not self.tiling.has_whole_bins)


class _Column:
    """A region of the result, with `spans` on each axis, and its accumulator while its runs are processed."""

    def __init__(self, reduction: Reduction, spans: tuple[Span, ...], run_length: int, needs_count: bool) -> None:
        """Prepare for runs of `run_length` tiles. `needs_count` is that of `Reducer.initialize`."""
        self.bins = tuple(span.bins for span in spans)
        self.run_count = -(-math.prod(len(span.segments) for span in spans) // run_length)
        self.lock, self.finished_count = threading.Lock(), 0
        self.accumulator: Accumulator | None = None
        self._reduction, self._needs_count = reduction, needs_count
        self._pending: dict[int, Accumulator] = {}
        self._block_locks: dict[Selection, threading.Lock] = {}

    def accumulate_run(self, tiles: list[Selection], context: ExecutionContext) -> Accumulator:
        """Add `tiles` to an accumulator, and return it. It is the column's own if their order does not matter."""
        reducer, shape = self._reduction.reducer, tuple(map(len, self.bins))
        if reducer.is_associative:
            with self.lock:
                accumulator = self.accumulator = self.accumulator or reducer.initialize(shape, self._needs_count)
        else:
            accumulator = reducer.initialize(shape, self._needs_count)

        def combine_block(block_accumulator: Accumulator, block_bins: Selection) -> None:
            """Add `block_accumulator` to the `block_bins` of `accumulator`."""
            target = accumulator.select_bins(_to_relative_slices(block_bins, self.bins))
            with self._block_locks.setdefault(block_bins, threading.Lock()):
                reducer.combine(target, block_accumulator)

        for tile in tiles:
            _reduce_tile(self._reduction, self.bins, tile, context, combine_block)
        return accumulator

    def finish_run(self, run_index: int, accumulator: Accumulator) -> None:
        """Combine the `accumulator` of the run `run_index` once all earlier ones are. The caller holds `lock`."""
        self._pending[run_index] = accumulator
        while self.finished_count in self._pending:
            accumulator = self._pending.pop(self.finished_count)
            self.accumulator = self.accumulator or accumulator
            if accumulator is not self.accumulator:
                self._reduction.reducer.combine(self.accumulator, accumulator)
            self.finished_count += 1


class _Run(NamedTuple):
    """The consecutive `tiles` of `column` that one thread accumulates. Each is a range of input indices per axis."""

    column: _Column
    run_index: int
    tiles: list[Selection]


def run_reduction(
    reduction: Reduction,
    selection: Selection,
    out: Array,
    context: ExecutionContext,
    is_update_due: Callable[[], bool] | None = None,
) -> None:
    """Compute `selection` of the result of `reduction` into `out`.

    If `is_update_due` is given, then whenever it returns True, an unfinished region of `out` gets its partial result.
    """
    tiles, reducer = reduction.tiling.tiles, reduction.reducer
    spans_by_axis = [grid.split_bins(bins) for grid, bins in zip(tiles, selection, strict=True)]
    tile_count = math.prod(sum(len(span.segments) for span in spans) for spans in spans_by_axis)
    tile_depth = math.prod(min(grid.extent, grid.factor) for grid in tiles)
    run_length = 1 if reducer.is_associative else -(-_MIN_RUN_DEPTH // tile_depth)
    run_count = max(math.prod(map(len, spans_by_axis)), -(-tile_count // run_length))
    thread_count, tile_context = create_tile_context(context, reduction.input, reduction.working_bytes, run_count)
    needs_count = reduction.input.can_be_invalid or is_update_due is not None

    def iter_runs() -> Iterator[_Run]:
        """Yield the runs of each column in order."""
        for spans in itertools.product(*spans_by_axis):
            column = _Column(reduction, spans, run_length, needs_count)
            column_tiles = itertools.product(*(span.segments for span in spans))
            for run_index in range(column.run_count):
                yield _Run(column, run_index, list(itertools.islice(column_tiles, run_length)))

    def write_bins(accumulator: Accumulator, bins: Selection) -> None:
        """Finalize those of `bins` that are in `selection` from their `accumulator` into `out`."""
        slice_pairs = list(map(_intersect_bins, bins, selection))
        accumulator_slices, out_slices = (tuple(slices) for slices in zip(*slice_pairs, strict=True))
        accumulator, target = accumulator.select_bins(accumulator_slices), out[out_slices]

        def finalize_block(slices: Slices) -> None:
            """Finalize the part `slices` of `target`."""
            with np.errstate(all="ignore"):
                reducer.finalize(accumulator.select_bins(slices), target[slices], reduction.no_data)

        block_shape = grow_block_shape((1,) * target.ndim, target.shape, 1, BLOCK_ELEMENT_COUNT)
        block_count = count_blocks(target.shape, block_shape)
        run_parallel(iter_blocks(target.shape, block_shape), finalize_block, min(block_count, context.thread_count))

    def process_run(run: _Run) -> None:
        """Accumulate the tiles of `run`, and write its column's result if this run completes it."""
        column = run.column
        with np.errstate(all="ignore"):
            if reduction.tiling.has_whole_bins:
                _reduce_tile(reduction, column.bins, run.tiles[0], tile_context, write_bins)
                return
            accumulator = column.accumulate_run(run.tiles, tile_context)
            with column.lock:
                column.finish_run(run.run_index, accumulator)
                is_complete = column.finished_count == column.run_count
                if column.accumulator and (is_complete or (is_update_due and is_update_due())):
                    write_bins(column.accumulator, column.bins)

    # Only runs that must be combined in order hold memory while they wait for an earlier one.
    (run_parallel if reducer.is_associative else run_parallel_bounded)(iter_runs(), process_run, thread_count)


def _reduce_tile(
    reduction: Reduction,
    bins: Selection,
    tile: Selection,
    context: ExecutionContext,
    process_block: Callable[[Accumulator, Selection], None],
) -> None:
    """Read `tile`, which lies within `bins`, and call `process_block` with the accumulator and bins of each block."""
    blocks_by_axis = [
        [(span.bins, segment) for span in grid.split_bins(axis_bins, limits) for segment in span.segments]
        for grid, axis_bins, limits in zip(reduction.tiling.blocks, bins, tile, strict=True)
    ]
    with reduction.input.read_tile(tile, context) as values:
        for block in itertools.product(*blocks_by_axis):
            block_bins, segments = zip(*block, strict=True)
            factors = tuple(len(segment) // len(axis_bins) for axis_bins, segment in block)
            block_values, invalid_mask = values.get_block(_to_relative_slices(segments, tile))
            process_block(reduction.reducer.accumulate(block_values, invalid_mask, factors), block_bins)


def _to_relative_slices(inner: Selection, outer: Selection) -> Slices:
    """Return the slices that select the ranges `inner` from an array that holds the ranges `outer`."""
    return tuple(
        slice(indices.start - outer_indices.start, indices.stop - outer_indices.start)
        for indices, outer_indices in zip(inner, outer, strict=True)
    )


def _intersect_bins(bins: range, selected: range) -> tuple[slice, slice]:
    """Return the slices of the consecutive `bins` and of `selected` that hold the indices which both have."""
    start, stop = count_indices_before(selected, bins.start), count_indices_before(selected, bins.stop)
    common = selected[start:stop]
    bin_slice = slice(common[0] - bins.start, common[-1] + 1 - bins.start, common.step) if common else slice(0)
    return bin_slice, slice(start, stop)
