"""Writes one output whose regions are read and compressed by workers. Each region consists of whole output chunks."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.batch.executors.base import iter_results
from slabcut.engine.batch.rows import RowReader, StackRow, find_failing_row
from slabcut.engine.batch.state import BatchRun
from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.masks import require_unambiguous_no_data
from slabcut.engine.execution.scheduler import BlockConstraints, compute_schedule
from slabcut.engine.formats.base import BlockSink, Writer
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.runtime.blocks import compose_slices, grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.process_pool import Task, WorkerError
from slabcut.engine.storage.atomic import create_write_error
from slabcut.engine.types import Array, Shape, Slices

_MIN_REGION_COUNT = 256  # keeps a cluster busy to the end; a small output has fewer regions


class _RowFailure(NamedTuple):
    """The `error` of a task, attributed to the source at `row_index`."""

    row_index: int
    error: SlabcutError


@dataclass(frozen=True)
class ParallelOutputWriter:
    """An `OutputWriteFunction` that runs a task for each region on the executor of `run`.

    If `is_stack`, `rows` form the output's first axis. Otherwise the only row is the whole output. `on_failure`
    receives the index and error of a row that cannot be read.
    """

    run: BatchRun
    rows: Sequence[StackRow]
    row_reader: RowReader
    is_stack: bool
    on_failure: Callable[[int, SlabcutError], None]

    def __call__(
        self, writer: Writer, temporary_path: Path, output_metadata: OutputMetadata, add_progress: Callable[[int], None]
    ) -> None:
        """Write the output of `writer` with `output_metadata` to `temporary_path`, with a task for each region.

        `add_progress` receives the byte count of each finished region. The first error is raised, after it is passed to
        `on_failure` unless it is a cancellation.
        """
        run, itemsize = self.run, writer.expression.dtype.itemsize
        constraints = BlockConstraints(writer.block_unit, writer.requires_order, writer.options.memory)
        region_shape = self._compute_region_shape(writer, constraints)
        with writer.open_sink(temporary_path, output_metadata) as sink:
            tasks = (
                (slices, self._create_task(slices, sink, constraints))
                for slices in iter_blocks(writer.expression.shape, region_shape)
            )
            region_capacity = (constraints.memory_bytes - config.library_overhead_bytes) // (
                math.prod(region_shape) * itemsize
            )
            max_pending = max(2, region_capacity) if sink.store else None
            for slices, result in iter_results(
                run.executor, tasks, run.cancel, in_order=bool(sink.store), max_pending=max_pending
            ):
                if isinstance(result, SlabcutError):
                    result = self._locate_failure(slices, result)
                if isinstance(result, _RowFailure):
                    if not isinstance(result.error, CancelledError):
                        self.on_failure(*result)
                    raise result.error
                if sink.store:
                    sink.store(slices, result)
                add_progress(math.prod(axis_slice.stop - axis_slice.start for axis_slice in slices) * itemsize)

    def _locate_failure(self, slices: Slices, error: SlabcutError) -> _RowFailure:
        """Return the row that caused the `error` of the task for the region `slices`.

        If a worker died, the rows are read again one by one to find it. The default is the region's first row.
        """
        indices = range(slices[0].start, slices[0].stop) if self.is_stack else range(1)
        if isinstance(error, WorkerError) and len(indices) > 1:
            reads = ((index, self.rows[index], slices[1:]) for index in indices)
            if failure := find_failing_row(self.run.executor, self.row_reader, reads, self.run.cancel):
                return _RowFailure(*failure)
        return _RowFailure(indices[0], error)

    def _compute_region_shape(self, writer: Writer, constraints: BlockConstraints) -> Shape:
        """Return the shape of the output region that one task reads."""
        expression, itemsize = writer.expression, writer.expression.dtype.itemsize
        read_shape = compute_schedule(expression, itemsize, constraints).slab_shape
        if self.is_stack:
            return (min(writer.block_unit[0], read_shape[0]), *read_shape[1:])
        return grow_block_shape(
            read_shape, expression.shape, itemsize, min(expression.nbytes // _MIN_REGION_COUNT, config.max_block_bytes)
        )

    def _create_task(self, slices: Slices, sink: BlockSink, constraints: BlockConstraints) -> Task[Any]:
        """Return the picklable task that reads the region `slices` and passes it to `sink.encode`."""
        if self.is_stack:
            return partial(_encode_rows, self.row_reader, self.rows[slices[0]], slices, sink.encode)
        return partial(_encode_region, self.row_reader, self.rows[0], slices, sink.encode, constraints)


def _encode_rows(
    row_reader: RowReader,
    rows: Sequence[StackRow],
    slices: Slices,
    encode: Callable[[Slices, Array], Any],
    cancel: threading.Event,
) -> Any:
    """Read the region `slices` of a stack from its `rows`. Return the result of `encode`, or a `_RowFailure`."""
    values = np.empty([axis_slice.stop - axis_slice.start for axis_slice in slices], row_reader.dtype)
    for row_offset, row in enumerate(rows):
        try:
            values[row_offset, ...] = row_reader.read_row(row, slices[1:], cancel)
        except SlabcutError as error:
            return _RowFailure(slices[0].start + row_offset, error)
    with _translate_write_errors():
        return encode(slices, values)


def _encode_region(
    row_reader: RowReader,
    row: StackRow,
    slices: Slices,
    encode: Callable[[Slices, Array], Any],
    constraints: BlockConstraints,
    cancel: threading.Event,
) -> None:
    """Stream the region `slices` of the source `row` in blocks to `encode`, which must write them itself."""

    def process_block(_block_index: int, inner_slices: Slices, values: Array) -> None:
        """Encode `values` at `inner_slices`, which are relative to the region.

        Raise `SlabcutError` on a write error.
        """
        if row_reader.declares_no_data:
            require_unambiguous_no_data(region, inner_slices, values, context)
        with _translate_write_errors():
            encode(compose_slices(slices, inner_slices), values)

    context = ExecutionContext(row_reader.transform.device, cancel)
    with row_reader.transform.open_source(row.source) as source_view:
        region = row_reader.create_expression(row, source_view.expression).crop(slices)
        reader.read_blocks(region, context, process_block, constraints)


@contextlib.contextmanager
def _translate_write_errors() -> Iterator[None]:
    """Convert an `OSError` in a worker to `SlabcutError`."""
    try:
        yield
    except OSError as error:
        raise create_write_error("A region of the output", error) from None
