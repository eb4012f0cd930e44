"""The filter operator, which keeps the frames that pass conditions on statistics or on per-frame datasets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import list_computed_sources
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.indexing.conditions import (
    STATISTICS,
    Condition,
    find_frame_axis,
    format_conditions,
    parse_conditions,
)
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.parser import join_selection_parts
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.axes import select, squeeze_all
from slabcut.engine.operators.axis_selection import AxisSelection, apply_axis_selections
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.reductions import reduce_axes, resolve_named_axes
from slabcut.engine.operators.scaling import with_values
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array


def apply_filter(expression: ArrayExpression, condition: Any = None, axis: Any = None) -> ArrayExpression:
    """Return the frames of `expression` along `axis` that pass the filter text `condition`. This reads the values."""
    return select(expression, **resolve_filter(expression, ExecutionContext(), condition, axis).arguments)


def validate_filter(expression: ArrayExpression, condition: Any = None, axis: Any = None) -> None:
    """Raise SlabcutError if the filter text `condition` along `axis` cannot apply to `expression`. Read no values."""
    conditions, frame_axis = parse_conditions(condition), resolve_frame_axis(expression, axis)
    for subject in dict.fromkeys(condition.subject for condition in conditions):
        _create_frame_expression(expression, subject, frame_axis)


def resolve_filter(
    expression: ArrayExpression, context: ExecutionContext, condition: Any = None, axis: Any = None
) -> Step:
    """Return the `select` step for the frames of `expression` along `axis` that pass the filter text `condition`.

    The values are read with `context`. Raise SlabcutError if the filter is invalid or keeps nothing.
    """
    validate_filter(expression, condition, axis)
    conditions, frame_axis = parse_conditions(condition), resolve_frame_axis(expression, axis)
    is_kept, remaining = np.ones(expression.shape[frame_axis], bool), expression
    # Datasets are cheap to read, and each later statistic reads only the frames that are still kept.
    for subject in sorted(dict.fromkeys(item.subject for item in conditions), key=STATISTICS.__contains__):
        if not is_kept.all():
            remaining = expression.take(frame_axis, np.flatnonzero(is_kept))
        values = compute_frame_values(remaining, subject, frame_axis, context)
        passes = _evaluate_conditions([item for item in conditions if item.subject == subject], {subject: values})
        if not passes.any():
            raise _create_empty_error(conditions, {subject: values}, is_partial=not is_kept.all())
        is_kept[is_kept.copy()] = passes
    parts = [*[":"] * frame_axis, str(ListSelector.from_indices(is_kept))]
    return Step("select", {"selection": join_selection_parts(parts)})


def resolve_frame_axis(expression: ArrayExpression, axis: Any = None) -> int:
    """Return the index in `expression` of `axis`, a number, letter or name, or by default that of its frames."""
    if not expression.ndim:
        raise SlabcutError("A scalar has no frames to filter.")
    if axis is None:
        return find_frame_axis(expression.layout)
    if len(axes := resolve_named_axes(expression, axis, "filter")) != 1:
        raise UsageError(f"filter takes one `axis`; got {repr(axis)[:80]}.")
    return axes[0]


def compute_kept_mask(conditions: Sequence[Condition], values_by_subject: Mapping[str, Array]) -> Array:
    """Return the mask of the frames that pass all `conditions`, given each frame's value in `values_by_subject`.

    Raise SlabcutError, with the range of each subject, if no frame passes.
    """
    if not (is_kept := _evaluate_conditions(conditions, values_by_subject)).any():
        raise _create_empty_error(conditions, values_by_subject, is_partial=False)
    return is_kept


def compute_frame_values(expression: ArrayExpression, subject: str, axis: int, context: ExecutionContext) -> Array:
    """Read the statistic or dataset `subject` for each frame of `expression` along `axis`, with `context`.

    A frame with no valid value gets NaN. Raise SlabcutError if `subject` does not fit `expression`.
    """
    frame_expression = _create_frame_expression(expression, subject, axis)
    values = reader.read(frame_expression, context)
    if subject in STATISTICS:
        validity, mask = ValidatedInput.from_expression(frame_expression).validity, read_mask(frame_expression, context)
    else:  # a dataset's storage fill value, often 0, is a value like any other
        validity, mask = frame_expression.validity, None
    is_invalid = validity.find_invalid(values) if validity and validity.has_rules else np.zeros(len(values), bool)
    if mask is not None:
        is_invalid |= mask
    return np.where(is_invalid, np.nan, values) if is_invalid.any() else values


def _evaluate_conditions(conditions: Iterable[Condition], values_by_subject: Mapping[str, Array]) -> Array:
    """Return the mask of the frames whose `values_by_subject` pass all of the one or more `conditions`."""
    return np.asarray(np.all([item.evaluate(values_by_subject[item.subject]) for item in conditions], axis=0))


def _create_empty_error(
    conditions: Sequence[Condition], values_by_subject: Mapping[str, Array], is_partial: bool
) -> SlabcutError:
    """Return the error for `conditions` that keep no frame, with the range of each of `values_by_subject`.

    `is_partial` is True if those values are only of the frames that pass the other conditions.
    """
    descriptions = []
    for subject, values in values_by_subject.items():
        valid = values[~np.isnan(values)]
        extent = f"runs from {valid.min()!s} to {valid.max()!s}" if valid.size else "has no valid value"
        descriptions.append(f"{escape_text(subject)} {extent} in {format_count(len(values), 'frame')}")
    return SlabcutError(
        f'The filter "{escape_text(format_conditions(conditions))}" keeps no frame: '
        f"{'after the other conditions, ' * is_partial}{', and '.join(descriptions)}."
    )


def _create_frame_expression(expression: ArrayExpression, subject: str, axis: int) -> ArrayExpression:
    """Return the 1-D expression of the statistic or dataset `subject` for the frames of `expression` along `axis`."""
    if subject not in STATISTICS:
        return _open_frame_dataset(expression, subject, axis)
    if expression.dtype.kind not in "biuf":
        raise SlabcutError(f"A filter on {subject} needs real numbers, but the values are {expression.summary}.")
    if expression.ndim == 1:  # each element is a frame
        expression = expression.insert_axes([1], Layout())
    return reduce_axes(expression, subject, [other for other in range(expression.ndim) if other != axis])


def _open_frame_dataset(expression: ArrayExpression, path: str, axis: int) -> ArrayExpression:
    """Return the values of the dataset `path`, which has one for each stored frame, at the frames of `expression`.

    Raise SlabcutError if it does not exist or fit, or if the frames along `axis` are no longer stored ones.
    """
    name, axis_name, source_axis = escape_text(path), expression.format_axis_name(axis), expression.axis_order[axis]
    computed_sources = list_computed_sources(expression)
    stages = [*(source.input_expression for source in computed_sources), expression]
    stored_shape = stages[0].source.metadata.shape
    pads = [pad for stage in stages for pad in stage.stages if isinstance(pad, PadStage)]
    if (
        source_axis >= len(stored_shape)
        or any(source_axis in source.changed_axes for source in computed_sources)
        or any(source_axis in pad.valid_ranges for pad in pads)
    ):
        raise SlabcutError(
            f"{name} describes the stored frames, but {axis_name} was inserted, padded, binned or resized. "
            "Apply the filter before that step."
        )
    try:
        source = expression.source.open_related_dataset(path)
    except SlabcutError as error:
        error.args = (f"A filter compares {', '.join(STATISTICS)} or a dataset, and {name!r} is neither: {error}",)
        raise
    values = ArrayExpression.from_source(source)
    values = values if values.ndim == 1 else squeeze_all(values)
    if values.shape != (stored_shape[source_axis],) or values.dtype.kind not in "biuf":
        raise SlabcutError(
            f"A filter on {name} needs one number for each of the {stored_shape[source_axis]:,} stored elements of "
            f"{axis_name}, but it is {ArrayExpression.from_source(source).summary}."
        )
    stored_names = [stored_axis.name for stored_axis in stages[0].source.metadata.axes]
    own_names = [
        own_axis.name for own_axis in source.metadata.axes if own_axis.name and len(source.metadata.shape) == 1
    ]
    dimension = own_names[0] if own_names else path.rpartition("/")[2]  # a coordinate variable has that name
    if dimension in stored_names and stored_names[source_axis : source_axis + 1] != [dimension]:
        raise SlabcutError(
            f"{name} has a value for each {escape_text(dimension)}, but the filter is along {axis_name}. "
            f"Give the axis, as in --filter-axis {escape_text(dimension)}."
        )
    for stage in stages:
        values = apply_axis_selections(values, {0: AxisSelection(stage.ranges[source_axis])})
    return with_values(values, "physical") if source.metadata.scaling else values
