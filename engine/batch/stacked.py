"""Runs a batch with one output: a stack of all sources, or one source whose regions a cluster writes to Zarr."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.batch.executors.base import InlineExecutor
from slabcut.engine.batch.executors.processes import ProcessExecutor
from slabcut.engine.batch.output_paths import STACK_NAME_PREFIX, BatchItem, format_target
from slabcut.engine.batch.parts import ParallelOutputWriter
from slabcut.engine.batch.report import ItemResult, ProgressListener
from slabcut.engine.batch.resume import is_output_complete
from slabcut.engine.batch.rows import RowReader, StackedRowsSource, StackRow, find_failing_row
from slabcut.engine.batch.sources import BatchSource
from slabcut.engine.batch.stacked_variables import STACK_DIMENSION, create_stacked_index_attributes
from slabcut.engine.batch.state import BatchRequest, BatchRun
from slabcut.engine.batch.validation import ValidationResult, get_row_format, validate_stack_sources
from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError, UsageError
from slabcut.engine.execution.computed import list_notes
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.export import ExportReport, OutputWriteFunction, export_expression
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.description import read_coordinates
from slabcut.engine.formats.hdf5.conventions.fiji import ELEMENT_SIZE_ATTRIBUTE
from slabcut.engine.formats.metadata import OutputMetadata, create_output_metadata
from slabcut.engine.formats.registry import resolve_format
from slabcut.engine.formats.variables import VariableSource
from slabcut.engine.formatting import format_count
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Axis, Coordinates, create_text_coordinates
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.process_pool import WorkerError, send_event
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import MAX_RANK, Slices


def export_stack(run: BatchRun) -> ExportReport | None:
    """Write the sources of `run` as one array. Return the report, or None if it was skipped or a source failed.

    Nothing is written unless every source fits and can be read, since a missing row would be mistaken for data. Raise
    `UsageError` for a rendered format on a cluster.
    """
    batch, target = run.batch, run.items[0].target
    if run.is_remote and target.format.is_rendered:
        raise UsageError("A stack of images is rendered in one process. Omit `scheduler`.")
    validation = validate_stack_sources(run)
    if len(validation.rows) < len(run.items):
        return None
    row_bytes = math.prod(validation.row_reader.shape) * validation.row_reader.dtype.itemsize
    is_small = (
        row_bytes <= config.large_source_bytes and not target.format.is_rendered and batch.transform.device != "cuda"
    )
    if isinstance(run.executor, ProcessExecutor) and not is_small and not batch.dry_run:
        return _write_stack_in_worker(run, run.executor, validation)
    return _write_stack(run, validation, use_workers=run.is_remote or (run.has_processes and is_small))


def _write_stack_in_worker(
    run: BatchRun, executor: ProcessExecutor, validation: ValidationResult
) -> ExportReport | None:
    """Write the stack in one worker on all cores. Return the report, or None if it was skipped or a source failed.

    If the worker dies, the source that it was reading is recorded as failed. Any other error is raised.
    """
    active_reads: list[tuple[int, StackRow, Slices]] = []

    def track_read(index: int, slices: Slices, is_active: bool) -> None:
        """Add the read of `slices` in the row `index` to the active reads if `is_active`, and otherwise remove it."""
        (active_reads.append if is_active else active_reads.remove)((index, validation.rows[index], slices))

    handlers: dict[str, Callable[..., None]] = {
        "progress": run.listener.on_progress,
        "outcome": run.record_result,
        "read": track_read,
    }
    task = partial(_run_stack_task, run.batch, run.items, run.temporary_token, run.item_results, validation)
    result = executor.run_exclusively(task, run.cancel, lambda name, *arguments: handlers[name](*arguments))
    if isinstance(result, WorkerError) and active_reads:
        failure: tuple[int, SlabcutError] | None = active_reads[0][0], result
        if len({index for index, _, _ in active_reads}) > 1:
            failure = find_failing_row(executor, validation.row_reader, active_reads, run.cancel)
        if failure:
            run.record_result(failure[0], replace(run.item_results[failure[0]], status="failed", error=failure[1]))
            return None
    if isinstance(result, SlabcutError):
        raise result
    run.notes += result.messages if result else ()
    return result


def _run_stack_task(
    batch: BatchRequest,
    items: list[BatchItem],
    temporary_token: str,
    item_results: dict[int, ItemResult],
    validation: ValidationResult,
    cancel: threading.Event,
) -> ExportReport | None:
    """Write the stack inside a worker process, sending progress, results and active reads to the parent as events.

    Return the report, or None if the stack was skipped or a source failed.
    """
    listener = ProgressListener(partial(send_event, "progress"), partial(send_event, "outcome"))
    run = BatchRun(batch, items, InlineExecutor(cancel), temporary_token, cancel, listener, item_results)
    return _write_stack(run, validation, use_workers=False, track_read=partial(send_event, "read"))


def _write_stack(
    run: BatchRun,
    validation: ValidationResult,
    *,
    use_workers: bool,
    track_read: Callable[[int, Slices, bool], None] = lambda *_: None,
) -> ExportReport | None:
    """Export the rows of `validation` as one array. Return the report, or None if it was skipped or a source failed.

    With `use_workers`, the executor's workers read the rows. Otherwise `track_read` receives a row's index and slices,
    with True before each read and False after it.
    """
    transform, on_failure = run.batch.transform, partial(_mark_failed, run)
    rows, row_reader = validation.rows, validation.row_reader
    with transform.open_source(rows[0].source) as source_view:
        first_expression = row_reader.create_expression(rows[0], source_view.expression)
        row_format = get_row_format(resolve_format(run.items[0].target, run.options))
        output_metadata = create_output_metadata(first_expression, transform.recipe, row_format, run.cancel)
        run.notes += list_notes(first_expression)
        labels = _get_source_labels([row.source for row in rows])
        metadata = _create_stack_metadata(first_expression, output_metadata, validation, labels)
        identity = SourceIdentity.merge_snapshots(validation.snapshots, labels)
        source = StackedRowsSource(metadata, rows, row_reader, validation.files, identity, on_failure, track_read)
        # Validation has already required a value mode where one is needed.
        expression = replace(
            ArrayExpression.from_source(source),
            has_explicit_value_mode=first_expression.has_explicit_value_mode or bool(first_expression.casts),
        )
        parallel_writer = ParallelOutputWriter(run, rows, row_reader, True, on_failure) if use_workers else None
        try:
            return _write_output(run, expression, transform.recipe, parallel_writer)
        finally:
            source.close()


def export_regions(run: BatchRun) -> None:
    """Export the only source of `run`, with a task for each region of the output."""
    source, target, transform = run.items[0].source, run.items[0].target, run.batch.transform
    with transform.open_transformed(source, run.cancel) as view:
        expression = view.expression
        run.record_result(0, ItemResult(str(source), format_target(target), "fits", expression.summary))

        def write_output(*arguments: Any) -> None:
            """Write the output region by region on the executor. `arguments` are those of an `OutputWriteFunction`."""
            # The export has measured the scale ranges by now.
            row = StackRow.from_view(source, view)
            row_reader = RowReader(transform, expression.shape, expression.dtype, target.format.declares_no_data)
            ParallelOutputWriter(run, [row], row_reader, False, partial(_mark_failed, run))(*arguments)

        _write_output(run, expression, view.recipe, write_output)


def _mark_failed(run: BatchRun, item_index: int, error: SlabcutError) -> None:
    """Set the result of `item_index` to failed with `error`, without notifying the listener."""
    run.item_results[item_index] = replace(run.item_results[item_index], status="failed", error=error)


def _write_output(
    run: BatchRun, expression: ArrayExpression, recipe: Recipe, write_output: OutputWriteFunction | None
) -> ExportReport | None:
    """Export `expression` to the single output of `run`, and update the status of every source.

    `write_output`, if given, replaces the write pass. Return the report, or None if the output is skipped as complete
    or a source failed. An error that is not attributed to a source is raised.
    """
    batch, target = run.batch, run.items[0].target
    context = ExecutionContext(batch.transform.device, run.cancel)
    if batch.skip_existing and is_output_complete(expression, recipe, target, run.options, context):
        run.set_all_statuses("skipped")
        return None
    try:
        report = export_expression(
            expression,
            recipe,
            target,
            run.options,
            context,
            run.report_total_progress,
            batch.dry_run,
            write_output if expression.nbytes else None,
        )
    except SlabcutError as error:
        failures = {index: item_result for index, item_result in run.item_results.items() if item_result.error}
        if isinstance(error, CancelledError) or not failures:
            raise
        for item_index, item_result in failures.items():
            run.record_result(item_index, item_result)
        return None
    run.notes += report.messages
    if not batch.dry_run:
        run.set_all_statuses("written")
    return replace(report, output=format_target(target))


def _create_stack_metadata(
    first_expression: ArrayExpression, output_metadata: OutputMetadata, validation: ValidationResult, labels: list[str]
) -> ArrayMetadata:
    """Return the stack's metadata: the first row's `output_metadata`, without the keys that differ in `validation`.

    `labels` are the coordinates of the first axis. Raise `SlabcutError` if the stack would exceed `MAX_RANK` axes.
    """
    if first_expression.ndim >= MAX_RANK:
        raise SlabcutError(f"A stack can have at most {MAX_RANK} axes.")
    rows, differing_keys = validation.rows, validation.differing_keys
    layout = Layout(
        (UNKNOWN_LETTER if "N" in first_expression.layout else "N")
        + (first_expression.layout or UNKNOWN_LETTER * first_expression.ndim)
    )
    stacker = validation.variable_stacker
    variables, references = stacker.stack_variables(output_metadata)
    axes = [Axis(STACK_DIMENSION, layout[0].strip(UNKNOWN_LETTER), partial(create_text_coordinates, labels))]
    for axis, coordinate_attributes in zip(output_metadata.axes, output_metadata.axis_attributes, strict=True):
        is_shared = axis.source is not None and axis.name not in stacker.differing_names
        coordinates = (
            partial(Coordinates, axis.dtype, partial(read_coordinates, axis), coordinate_attributes)
            if is_shared
            else None
        )
        axes.append(Axis(axis.long_name, axis.letter, coordinates))

    # An attribute of None is recorded as dropped.
    attributes: dict[str, Any] = {**dict.fromkeys(output_metadata.dropped), **output_metadata.attributes}
    attributes |= {key: None for kind, key in differing_keys if kind == "attribute"} | references
    attributes |= create_stacked_index_attributes(validation.kept_indices)
    global_attributes = {
        key: None if ("global", key) in differing_keys else value
        for key, value in output_metadata.global_attributes.items()
    }
    if scale_cast_indices := [index for index, cast in enumerate(first_expression.casts) if cast.rule == "scale"]:
        attributes["slabcut_scale_range"] = np.array(
            [row.cast_ranges[scale_cast_indices[-1]] or (np.nan,) * 2 for row in rows]
        )
    element_size = attributes.get(ELEMENT_SIZE_ATTRIBUTE)
    chunks = compute_chunk_extents(first_expression)
    return ArrayMetadata(
        f"{STACK_NAME_PREFIX}{format_count(len(rows), 'source')}, from {labels[0]} to {labels[-1]}",
        (len(rows), *first_expression.shape),
        first_expression.dtype,
        layout,
        None
        if chunks is None
        else (1, *(max(1, min(extents)) for extents in zip(chunks, first_expression.shape, strict=True))),
        first_expression.source.metadata.filters,
        first_expression.no_data,
        element_size=() if element_size is None else tuple(element_size.tolist()),
        axes=tuple(axes),
        scaling=first_expression.source.metadata.scaling,
        read_attributes=lambda: attributes,
        read_auxiliary_variables=lambda: {name: VariableSource(name, item) for name, item in variables.items()},
        read_global_attributes=lambda: global_attributes,
    )


def _get_source_labels(sources: list[BatchSource]) -> list[str]:
    """Return the name of each of `sources` without their common directories, which may be private."""
    paths = [Path(source.file).parts for source in sources]
    path_levels = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, path_levels)))
    return [
        str(replace(source, original_path="/".join(path[common_depth:])))
        for source, path in zip(sources, paths, strict=True)
    ]
