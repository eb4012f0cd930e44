"""Maps between the indices of the stored data and those of a source that is binned, resized or masked from it."""

from collections.abc import Mapping

from slabcut.engine.execution.computed import ComputedSource, find_computed_source, list_computed_sources
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.preview.planes import find_nearest_index
from slabcut.engine.sources.base import Source


def _find_input(source: Source, axis: int) -> tuple[ComputedSource, AxisIndices] | None:
    """Return the computed source under `source` and its input indices on `axis`, or None if it has no such input."""
    computed = find_computed_source(source)
    has_input = computed is not None and axis < computed.input_expression.ndim and all(computed.metadata.shape)
    return (computed, computed.input_expression.ranges[axis]) if computed and has_input else None


def _count_used_inputs(source: ComputedSource, axis: int) -> int:
    """Return how many input elements on `axis` contribute to `source`, which excludes an incomplete last bin."""
    if isinstance(source, ReducedSource):
        return source.factors[axis] * source.metadata.shape[axis]
    return source.input_expression.shape[axis]


def find_covering_index(source: Source, axis: int, stored_index: int) -> int:
    """Return the index on `axis` of `source` whose input is nearest to `stored_index` of the stored data."""
    if (found := _find_input(source, axis)) is None:
        return stored_index
    (computed, indices), extent = found, source.metadata.shape[axis]
    position = find_nearest_index(indices, find_covering_index(computed.parent_source, axis, stored_index))
    return min(extent - 1, (2 * position + 1) * extent // (2 * _count_used_inputs(computed, axis)))


def find_stored_indices(source: Source, axis: int, index: int) -> tuple[int, int]:
    """Return the first and the last index of the stored data that `index` on `axis` of `source` is computed from."""
    if (found := _find_input(source, axis)) is None:
        return index, index
    (computed, indices), extent = found, source.metadata.shape[axis]
    if not 0 <= index < extent:  # padding
        return -1, -1
    input_count = _count_used_inputs(computed, axis)
    first, last = indices[index * input_count // extent], indices[((index + 1) * input_count - 1) // extent]
    parent = computed.parent_source
    return find_stored_indices(parent, axis, first)[0], find_stored_indices(parent, axis, last)[1]


def find_stored_range(source: Source, axis: int, index: int) -> range:
    """Return the indices between those that `find_stored_indices` gives for `index` on `axis` of `source`."""
    first, last = find_stored_indices(source, axis, index)
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)


def get_stored_input(expression: ArrayExpression) -> ArrayExpression:
    """Return the input of the first computed source under `expression`, or `expression` if it only selects."""
    return next((source.input_expression for source in list_computed_sources(expression)), expression)


def map_positions(expression: ArrayExpression, positions: Mapping[int, int]) -> Mapping[int, int]:
    """Return `positions`, which map axes to indices of the stored data, as indices of the source of `expression`."""
    if find_computed_source(expression.source) is None:
        return positions
    return {axis: find_covering_index(expression.source, axis, position) for axis, position in positions.items()}


def compute_stored_step(expression: ArrayExpression, source_axis: int) -> float:
    """Return the signed distance in stored indices between neighbors on `source_axis` of `expression`.

    A list counts as a step of 1, or of -1 if it descends.
    """
    indices = expression.ranges[source_axis]
    step = indices.step if isinstance(indices, range) else -1 if indices[1] < indices[0] else 1
    if (found := _find_input(expression.source, source_axis)) is None:
        return step
    scale = _count_used_inputs(found[0], source_axis) / found[0].metadata.shape[source_axis]
    return step * scale * compute_stored_step(found[0].input_expression, source_axis)
