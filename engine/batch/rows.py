"""Presents the results of several sources as the rows of one source, opening each only when it is read."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from slabcut.engine.batch.executors.base import TaskExecutor, iter_results
from slabcut.engine.batch.sources import BatchSource, SourceTransform
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.masks import require_unambiguous_no_data
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.reopening import SourceReference
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, DType, Selection, Shape, Slices, to_slice
from slabcut.engine.view import View


class StackRow(NamedTuple):
    """The source of one index of a stack's first axis."""

    source: BatchSource
    cast_ranges: tuple[tuple[float, float] | None, ...]
    """The scale range of each cast, as measured during validation, so that it is measured only once."""
    recipe: Recipe
    """The batch's recipe with this source's kept frames in place of each filter, so that it is evaluated only once."""

    @classmethod
    def from_view(cls, source: BatchSource, view: View) -> "StackRow":
        """Return the row of `source`, with what has been measured so far for its result `view`."""
        return cls(source, tuple(cast.scale_range for cast in view.expression.casts), view.resolved_recipe)


@dataclass(frozen=True)
class RowReader:
    """Applies `transform` to sources whose results were validated to have this `shape` and `dtype`. Picklable."""

    transform: SourceTransform
    shape: Shape
    dtype: DType
    declares_no_data: bool = False
    """True if the output records the no-data value, so that no valid element may have it."""

    def read_values(self, expression: ArrayExpression, slices: Slices, context: ExecutionContext) -> Array:
        """Return the region `slices` of `expression`, the result of a row, read in `context`."""
        values = reader.read(expression.crop(slices), context)
        if self.declares_no_data:
            require_unambiguous_no_data(expression, slices, values, context)
        return values

    def create_expression(self, row: StackRow, source_expression: ArrayExpression) -> ArrayExpression:
        """Apply the recipe and the cast ranges of `row` to `source_expression`. Raise if its shape or dtype changed."""
        expression = View(source_expression).apply(row.recipe).expression
        if (expression.shape, expression.dtype.newbyteorder("=")) != (self.shape, self.dtype.newbyteorder("=")):
            raise SlabcutError(
                f"The source has changed since it was validated: its result is now {expression.summary}."
            )
        for cast, cast_range in zip(expression.casts, row.cast_ranges, strict=True):
            cast.scale_range = cast_range
        return expression

    def read_row(self, row: StackRow, slices: Slices, cancel: threading.Event) -> Array:
        """Open the source of `row`, and return the region `slices` of its result."""
        with self.transform.open_source(row.source) as source_view:
            expression = self.create_expression(row, source_view.expression)
            return self.read_values(expression, slices, ExecutionContext(self.transform.device, cancel))


def find_failing_row(
    executor: TaskExecutor,
    row_reader: RowReader,
    reads: Iterable[tuple[int, StackRow, Slices]],
    cancel: threading.Event,
) -> tuple[int, SlabcutError] | None:
    """Repeat each of `reads`, the (index, row, slices) of a worker that died, in a task of its own.

    Return the index and error of the first that fails, or None.
    """
    tasks = ((index, partial(_check_row, row_reader, row, slices)) for index, row, slices in reads)
    task_results = iter_results(executor, tasks, cancel, max_pending=1)
    return next(((index, error) for index, error in task_results if error), None)


def _check_row(row_reader: RowReader, row: StackRow, slices: Slices, cancel: threading.Event) -> None:
    """Read the region `slices` of `row` and discard the values, so that only an error is sent back."""
    row_reader.read_row(row, slices, cancel)


class StackedRowsSource(Source):
    """A source whose first axis indexes `rows`.

    `on_failure` receives the index and error of a row that cannot be read. `track_read` receives a row's index and
    slices, with True before each read and False after it.
    """

    def __init__(
        self,
        metadata: ArrayMetadata,
        rows: Sequence[StackRow],
        row_reader: RowReader,
        files: set[Path],
        identity: SourceIdentity,
        on_failure: Callable[[int, SlabcutError], None],
        track_read: Callable[[int, Slices, bool], None],
    ) -> None:
        """Present `rows`, read by `row_reader`, as one array with `metadata`, stored in `files` with `identity`.

        `on_failure` receives the index and error of an unreadable row. `track_read` receives a row's index and slices,
        with True before each read and False after it succeeds.
        """
        self.metadata, self.identity = metadata, identity
        self._rows, self._row_reader, self._files = rows, row_reader, files
        self._on_failure, self._track_read = on_failure, track_read
        self._token = os.urandom(8)

    @property
    def store(self) -> ArrayReader:
        """A reader that reads each selected row from the source of that row."""
        return ArrayReader("", self._read_selection)

    def _get_source_reference(self, row_index: int) -> SourceReference:
        """Return a reference to the source at `row_index`. Recent ones stay open, as a large row takes many reads."""
        return SourceReference(
            partial(self._row_reader.transform.open_source, self._rows[row_index].source),
            self._token + row_index.to_bytes(8),
        )

    def _read_selection(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` row by row, reporting each read to `track_read`.

        A row's error is raised, after it is passed to `on_failure` unless it is a cancellation.
        """
        slices = tuple(map(to_slice, selection[1:]))
        for out_index, row_index in enumerate(selection[0]):
            reference = self._get_source_reference(row_index)
            self._track_read(row_index, slices, True)
            try:
                expression = self._row_reader.create_expression(self._rows[row_index], reference.get_expression())
                out[out_index, ...] = self._row_reader.read_values(expression, slices, context)
            except SlabcutError as error:
                if not isinstance(error, CancelledError):
                    self._on_failure(row_index, error)
                raise
            self._track_read(row_index, slices, False)

    def get_files(self) -> set[Path]:
        """Return the files of all rows, as given to the constructor."""
        return self._files

    def close(self) -> None:
        """Close the sources of the rows that are still open."""
        for row_index in range(len(self._rows)):
            self._get_source_reference(row_index).close()
