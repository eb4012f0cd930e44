"""Checks, before any values are stacked, that all sources' results agree, and finds the metadata that they share."""

import threading
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slabcut.engine.batch.executors.base import iter_results
from slabcut.engine.batch.output_paths import format_target
from slabcut.engine.batch.report import ItemResult
from slabcut.engine.batch.rows import RowReader, StackRow
from slabcut.engine.batch.sources import BatchSource, SourceTransform
from slabcut.engine.batch.stacked_variables import VariableStacker, VariableSummary, hash_value, summarize_variables
from slabcut.engine.batch.state import BatchRun
from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.formats.fingerprint import create_source_snapshot
from slabcut.engine.formats.metadata import OutputMetadata, create_output_metadata
from slabcut.engine.formats.output_spec import OutputFormat
from slabcut.engine.formats.registry import resolve_format, validate_value_mode
from slabcut.engine.formatting import format_array, format_value
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import DType, Shape


class _SourceSummary(NamedTuple):
    """The picklable description of one source's result. `scaling` and `no_data` are text, for comparison."""

    row: StackRow
    summary: str
    shape: Shape
    dtype: DType
    layout: Layout
    scaling: str
    no_data: str
    digests: dict[tuple[str, Any], bytes]
    """A digest of each attribute and of each global attribute."""
    variables: dict[str, VariableSummary]
    kept_indices: Attributes
    files: set[Path]
    snapshot: SourceIdentity


@dataclass
class ValidationResult:
    """The rows, files and snapshots of the sources that fit in a stack, and the reader of those rows."""

    rows: list[StackRow] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)
    snapshots: list[SourceIdentity] = field(default_factory=list)
    row_reader: RowReader = field(init=False)
    """Set only if there is a row."""
    differing_keys: set[tuple[str, Any]] = field(default_factory=set)
    """The keys ("attribute", name) and ("global", name) on which the sources disagree."""
    variable_stacker: VariableStacker = field(default_factory=VariableStacker)
    kept_indices: list[Attributes] = field(default_factory=list)
    """For each row, the attributes that record what its lists and filters kept."""


def validate_stack_sources(run: BatchRun) -> ValidationResult:
    """Compare each source of `run` with the first valid one, and record its result as "fits" or "failed".

    Return the rows, files and snapshots of the sources that fit, and the metadata keys on which they differ.
    """
    batch, validation, first_summary = run.batch, ValidationResult(), None
    format = resolve_format(run.items[0].target, batch.options)
    summarize = partial(_summarize_source, batch.transform, format, not batch.dry_run)
    tasks = ((item_index, partial(summarize, item.source)) for item_index, item in enumerate(run.items))
    for item_index, source_summary in iter_results(run.executor, tasks, run.cancel, in_order=True):
        item = run.items[item_index]
        source, output = str(item.source), f"{format_target(item.target)}[{item_index}]"
        if not isinstance(source_summary, SlabcutError):
            first_summary = first_summary or source_summary
            source_summary = _find_mismatch(source_summary, first_summary) or source_summary
        if isinstance(source_summary, SlabcutError):
            run.record_result(item_index, ItemResult(source, output, "failed", error=source_summary))
            continue
        assert first_summary is not None
        validation.row_reader = RowReader(
            batch.transform, first_summary.shape, first_summary.dtype, format.declares_no_data
        )
        validation.kept_indices.append(source_summary.kept_indices)
        validation.rows.append(source_summary.row)
        validation.snapshots.append(source_summary.snapshot)
        validation.files |= source_summary.files
        validation.differing_keys |= {key for key, _ in source_summary.digests.items() ^ first_summary.digests.items()}
        validation.variable_stacker.add_source(source_summary.variables)
        run.record_result(item_index, ItemResult(source, output, "fits", source_summary.summary))
    return validation


def _summarize_source(
    transform: SourceTransform, format: OutputFormat, measure_ranges: bool, source: BatchSource, cancel: threading.Event
) -> _SourceSummary:
    """Open `source` and describe its result for an output in `format`. With `measure_ranges`, measure scale casts.

    Raise `SlabcutError` if its data is unavailable, or `format` would lose its scaling.
    """
    with transform.open_transformed(source, cancel) as view:
        expression = view.expression
        validate_value_mode(expression, format)
        reader.validate_data_available(expression)
        snapshot = create_source_snapshot(expression)
        if measure_ranges:
            reader.measure_scale_ranges(expression, ExecutionContext(transform.device, cancel))
        metadata = expression.source.metadata
        output_metadata = create_output_metadata(expression, view.recipe, get_row_format(format), cancel)
        keeps_scaling = all(cast.rule != "scale" for cast in expression.casts)
        return _SourceSummary(
            StackRow.from_view(source, view),
            expression.summary,
            expression.shape,
            expression.dtype,
            expression.layout,
            repr((metadata.scaling, metadata.validity) if metadata.scaling and keeps_scaling else None),
            "nothing" if expression.no_data is None else format_value(expression.no_data),
            _compute_digests(output_metadata),
            summarize_variables(output_metadata.variables),
            {key: value for key, value in output_metadata.attributes.items() if key.startswith("slabcut_indices_")},
            expression.source.get_files(),
            snapshot,
        )


def get_row_format(format: OutputFormat) -> OutputFormat:
    """Return the format for the metadata of one row of a stack in `format`. The stack reports what it cannot store."""
    return replace(format, keeps_global_attributes=True, stores_metadata=True)


def _compute_digests(output_metadata: OutputMetadata) -> dict[tuple[str, Any], bytes]:
    """Return a digest of each attribute of `output_metadata`, keyed as in `ValidationResult.differing_keys`."""
    attribute_sets = {"attribute": output_metadata.attributes, "global": output_metadata.global_attributes}
    return {
        (kind, key): hash_value(value).digest()
        for kind, attributes in attribute_sets.items()
        for key, value in attributes.items()
    }


def _find_mismatch(current: _SourceSummary, first: _SourceSummary) -> SlabcutError | None:
    """Return the error that says why `current` cannot be stacked with `first`, or None if it can."""
    first_source = first.row.source
    axes_differ = current.layout and first.layout and current.layout.roles != first.layout.roles
    if current.shape != first.shape or current.dtype.newbyteorder("=") != first.dtype.newbyteorder("=") or axes_differ:
        actual, expected = (format_array(summary.layout, summary.shape, summary.dtype) for summary in (current, first))
        return SlabcutError(
            f"Its result is {actual}, but that of {first_source} is {expected}. In a stack they must agree."
        )
    if current.scaling != first.scaling:
        return SlabcutError(
            f"Its numbers are scaled differently from those of {first_source}. Stack them with --values physical."
        )
    if current.no_data != first.no_data:
        return SlabcutError(
            f"It marks missing values by {current.no_data}, and {first_source} by {first.no_data}. A stack has only "
            "one no-data value."
        )
    return None
