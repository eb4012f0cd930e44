"""The attributes that record which source indices a list or a filter kept."""

from collections.abc import Sequence

import numpy as np

from slabcut.engine.execution.computed import ComputedSource, list_computed_sources
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.indexing.index_list import MAX_LIST_LENGTH, to_index_array
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.types import IntArray

_MAX_ARRAY_ATTRIBUTE_LENGTH = 4096  # an HDF5 object header holds attributes of up to 64 KiB
_PADDING_INDEX = -1


def find_kept_indices(expression: ArrayExpression) -> dict[int, IntArray]:
    """Return the stored indices that `expression` is made from, for each source axis that a list or filter selected.

    Padding has the index -1. An axis is omitted if its indices would exceed `MAX_LIST_LENGTH`.
    """
    sources = list_computed_sources(expression)
    inputs = [source.input_expression for source in sources]
    rank = len((inputs or [expression])[0].source.metadata.shape)
    listed_axes = sorted({axis for stage in (*inputs, expression) for axis in stage.listed_axes if axis < rank})
    traced_indices = {axis: _trace_indices(expression, sources, axis) for axis in listed_axes}
    return {axis: indices for axis, indices in traced_indices.items() if indices is not None}


def create_kept_index_attributes(expression: ArrayExpression, axis_names: Sequence[str]) -> Attributes:
    """Return the attribute "slabcut_indices_NAME" for each listed axis of `expression`, named as in `axis_names`."""
    return {
        f"slabcut_indices_{axis_names[axis]}": indices
        if len(indices) <= _MAX_ARRAY_ATTRIBUTE_LENGTH
        else str(ListSelector.from_indices(indices))
        for axis, indices in find_kept_indices(expression).items()
        if len(indices)
    }


def _trace_indices(expression: ArrayExpression, sources: list[ComputedSource], axis: int) -> IntArray | None:
    """Follow the source `axis` of `expression` through its computed `sources`. Return None for too many indices."""
    from slabcut.engine.execution.reduction.source import ReducedSource

    if len(expression.ranges[axis]) > MAX_LIST_LENGTH:
        return None
    indices = _map_positions(expression, axis, np.arange(len(expression.ranges[axis])))
    for source in reversed(sources):
        if axis in source.changed_axes:
            is_binned, input_length = isinstance(source, ReducedSource), len(source.input_expression.ranges[axis])
            factor = source.factors[axis] if isinstance(source, ReducedSource) else input_length
            bins = indices[indices >= 0] if is_binned else np.zeros(1, np.int64)
            if len(bins) * factor > MAX_LIST_LENGTH:
                return None
            indices = (bins[:, None] * factor + np.arange(factor)).ravel()
        indices = _map_positions(source.input_expression, axis, indices)
    return indices


def _map_positions(expression: ArrayExpression, axis: int, positions: IntArray) -> IntArray:
    """Return the source indices at `positions` on the source `axis` of `expression`. Padding, or -1, gives -1."""
    axis_indices, is_data = expression.ranges[axis], positions >= 0
    if isinstance(axis_indices, range):
        indices = axis_indices.start + axis_indices.step * positions
    else:
        indices = to_index_array(axis_indices)[positions]
    for stage in expression.stages:
        if isinstance(stage, PadStage) and (valid_range := stage.valid_ranges.get(axis)) is not None:
            lowest, highest = sorted((valid_range[0], valid_range[-1])) if valid_range else (0, -1)
            is_data &= (indices >= lowest) & (indices <= highest)
    return np.where(is_data, indices, _PADDING_INDEX)
