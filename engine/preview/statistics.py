"""Statistics and plots of expressions of any size, computed block by block with the reducers of `bin` and `reduce`."""

import copy
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.reducers import Accumulator, create_reducer
from slabcut.engine.preview.gpu_statistics import scan_rows_on_gpu
from slabcut.engine.preview.partial_read import find_unreadable_regions
from slabcut.engine.preview.values import (
    SUMMARY_METHODS,
    Curve,
    SummaryStatistics,
    UnreadableRegion,
    ValueTransform,
    summarize_accumulators,
)
from slabcut.engine.runtime.blocks import compose_slices
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Slices, to_slice

MAX_POINT_COUNT = 4096
MAX_PROFILE_LENGTH = 2**20


class Profile(NamedTuple):
    """A statistic, by default the mean, at each index of an expression's first axis, and a summary of all values."""

    means: Curve
    summary: SummaryStatistics


class _Scan:
    """Accumulates the valid values of `expression` after `transform`, in bins of `bin_width` along its first axis."""

    def __init__(
        self, expression: ArrayExpression, transform: ValueTransform, bin_width: int, methods: tuple[str, ...]
    ) -> None:
        """Start with empty accumulators for `methods`, and for those of the summary."""
        mask = expression.source.metadata.mask
        self._transform = replace(transform, no_data=None) if mask and mask.is_authoritative else transform
        self._expression, self._bin_width, self._lock = expression, bin_width, threading.Lock()
        dtype, bin_size = transform.to_real(np.zeros(1, expression.dtype)).dtype, math.prod(expression.shape[1:])
        self.reducers = {
            method: create_reducer(method, dtype, bin_size * bin_width) for method in (*SUMMARY_METHODS, *methods)
        }
        shape = (-(-expression.shape[0] // bin_width), 1)
        self._accumulators = {method: self.reducers[method].initialize(shape) for method in methods}
        self.summary = SummaryStatistics()

    def run(self, context: ExecutionContext, report_progress: Callable[[], None]) -> tuple[UnreadableRegion, ...]:
        """Accumulate all readable data, call `report_progress` periodically, and return the unreadable regions."""
        last_report_time = time.monotonic()

        def report_if_due() -> None:
            """Call `report_progress` if the interval has elapsed."""
            nonlocal last_report_time
            with self._lock:
                if time.monotonic() - last_report_time > config.progress_interval_seconds:
                    report_progress()
                    last_report_time = time.monotonic()

        def scan_region(region_slices: Slices) -> None:
            """Accumulate the region `region_slices`. On `SlabcutError`, roll back its contribution and raise again."""
            region, first_index = self._expression.crop(region_slices), region_slices[0].start

            def add_rows(rows: slice, accumulators: dict[str, Accumulator]) -> None:
                """Add the GPU's `accumulators` of `rows` of the region."""
                element_count = (rows.stop - rows.start) * math.prod(region.shape[1:])
                with np.errstate(all="ignore"):
                    self._add_accumulators(compose_slices(region_slices, (rows,))[0], accumulators, element_count)
                report_if_due()

            def process_block(_: int, block_slices: Slices, values: Array) -> None:
                """Accumulate the block `values` at `block_slices` of the region."""
                mask = read_mask(region.crop(block_slices), context)
                with np.errstate(all="ignore"):
                    self._add_block(first_index + block_slices[0].start, values, mask)
                report_if_due()

            checkpoint = copy.deepcopy(self._accumulators), self.summary
            try:
                if self._bin_width == 1 or not self._accumulators:
                    done_count = scan_rows_on_gpu(region, self._transform, self.reducers, context, add_rows)
                    region, first_index = region.crop((slice(done_count, None),)), first_index + done_count
                if all(region.shape):
                    reader.read_blocks(region, context, process_block)
            except SlabcutError:  # the halves of this region are read next, and no block may be counted twice
                self._accumulators, self.summary = checkpoint
                raise

        return find_unreadable_regions(self._expression, 1, scan_region)

    def _add_block(self, start: int, values: Array, mask: Array | None) -> None:
        """Accumulate `values`, which begin at index `start` of the first axis, except where `mask` is True."""
        real_values, invalid_mask = self._transform.split_invalid(values, mask)
        for bins, rows in _split_rows(start, len(values), self._bin_width):
            shape = (bins.stop - bins.start, -1)
            terms, invalid_terms = real_values[rows].reshape(shape), invalid_mask
            if invalid_mask is not None:
                invalid_terms = invalid_mask[rows].reshape(shape)
            accumulators = {
                method: reducer.accumulate(terms, invalid_terms, (1, terms.shape[1]))
                for method, reducer in self.reducers.items()
                if method != "mean"
            }
            self._add_accumulators(bins, accumulators, terms.size)

    def _add_accumulators(self, bins: slice, accumulators: dict[str, Accumulator], element_count: int) -> None:
        """Add the `accumulators`, by method, of `element_count` elements of `bins`. That of "sum" serves "mean"."""
        summary = summarize_accumulators(accumulators, element_count, self._transform)
        with self._lock:
            for method, accumulator in self._accumulators.items():
                block_accumulator = accumulators["sum" if method == "mean" else method]
                self.reducers[method].combine(accumulator.select_bins((bins,)), block_accumulator)
            self.summary = self.summary.merge_with(summary)

    def compute_curve_values(self, method: str) -> Array:
        """Return the result of `method` so far as float64, with NaN for each bin that has no valid value."""
        reducer, accumulator = self.reducers[method], self._accumulators[method]
        values = np.empty(accumulator.value.shape, reducer.result_dtype)
        with np.errstate(all="ignore"):
            reducer.finalize(accumulator, values, None)
            return np.where(accumulator.valid_count, values.astype(np.float64), np.nan).ravel()


def _split_rows(start: int, row_count: int, bin_width: int) -> Iterator[tuple[slice, slice]]:
    """Yield the bins and the rows of each part of a block: an incomplete first bin, whole bins, an incomplete last.

    The block has `row_count` rows from index `start`, and a bin has `bin_width` rows.
    """
    first_edge = min(row_count, -start % bin_width)
    edges = sorted({0, first_edge, row_count - (row_count - first_edge) % bin_width, row_count})
    for first, stop in itertools.pairwise(edges):
        yield slice((start + first) // bin_width, (start + stop - 1) // bin_width + 1), slice(first, stop)


def compute_summary(
    expression: ArrayExpression, transform: ValueTransform, context: ExecutionContext
) -> SummaryStatistics:
    """Return the statistics of all values of `expression` after `transform`. An unreadable region raises."""
    scan = _Scan(expression, transform, max(1, expression.shape[0]), ())
    if unreadable_regions := scan.run(context, lambda: None):
        raise unreadable_regions[0].error
    return scan.summary


def compute_profile(
    expression: ArrayExpression,
    transform: ValueTransform,
    context: ExecutionContext,
    on_progress: Callable[[Profile], None],
    statistic: str = "mean",
) -> Profile:
    """Return the `statistic` of the valid values at each index of the first axis, and the summary of all values.

    `statistic` is a method of `reduce`, whose rounding it has. Beyond `MAX_PROFILE_LENGTH` indices, adjacent ones share
    a bin. `on_progress` is called periodically with the partial result. Damaged or missing data is skipped, and listed
    in `means.unreadable_regions`.
    """
    bin_width = max(1, -(-expression.shape[0] // MAX_PROFILE_LENGTH))
    x, scan = np.arange(0, expression.shape[0], bin_width), _Scan(expression, transform, bin_width, (statistic,))

    def create_snapshot(unreadable_regions: tuple[UnreadableRegion, ...] = ()) -> Profile:
        """Return the profile accumulated so far."""
        return Profile(Curve(x, scan.compute_curve_values(statistic), unreadable_regions), scan.summary)

    return create_snapshot(scan.run(context, lambda: on_progress(create_snapshot())))


def compute_envelope(
    line: ArrayExpression,
    indices: range,
    transform: ValueTransform,
    context: ExecutionContext,
    on_progress: Callable[[Curve], None],
) -> Curve:
    """Return the curve of the 1-D `line` at `indices`. `on_progress` is called periodically with the partial curve.

    With more than `MAX_POINT_COUNT` indices, the curve has the minimum and the maximum of each bin. Invalid values, and
    damaged or missing data, are left out. The latter are listed in `unreadable_regions`.
    """
    bin_width = max(1, -(-len(indices) // MAX_POINT_COUNT))
    methods = ("min", "max") if bin_width > 1 else ("min",)
    x = np.arange(indices.start, indices.stop, bin_width).repeat(len(methods))
    scan = _Scan(line.crop((to_slice(indices),)), transform, bin_width, methods)

    def create_snapshot(unreadable_regions: tuple[UnreadableRegion, ...] = ()) -> Curve:
        """Return the curve so far: one point per index, or a minimum and a maximum point per wider bin."""
        return Curve(x, np.stack(list(map(scan.compute_curve_values, methods)), axis=1).ravel(), unreadable_regions)

    return create_snapshot(scan.run(context, lambda: on_progress(create_snapshot())))
