"""Transfers what selections and filters kept on the axes of one array to the axes of another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices, to_ascending
from slabcut.engine.model.coordinates import compute_longitude_shifts
from slabcut.engine.types import Array


class AxisSelection(NamedTuple):
    """The source `indices` that remain on one axis, in order."""

    indices: AxisIndices
    is_removed: bool = False
    """True if an integer selected the one index, which removes the axis."""
    longitude_origin: float | None = None
    """After a selection across the seam of a longitude axis, the start of the 360 degrees that its coordinates use."""
    is_listed: bool = False
    """True if a list or a filter chose the indices, so that an output records them."""

    def compute_shifts(self, source_coordinates: Array) -> Array:
        """Return the multiple of 360 to add to each of `source_coordinates`, and to its bounds, as int64."""
        return compute_longitude_shifts(source_coordinates, self.longitude_origin)


def get_axis_selections(expression: ArrayExpression) -> dict[int, AxisSelection]:
    """Return the selection on each source axis that `expression` changes, by that axis's number in the source."""
    return {
        axis: AxisSelection(
            indices,
            axis not in expression.axis_order,
            expression.longitude_origins.get(axis),
            axis in expression.listed_axes,
        )
        for axis, (indices, extent) in enumerate(zip(expression.ranges, expression.source.metadata.shape, strict=False))
        if indices != range(extent) or axis not in expression.axis_order or axis in expression.listed_axes
    }


def apply_axis_selections(expression: ArrayExpression, selections: Mapping[int, AxisSelection]) -> ArrayExpression:
    """Apply `selections`, which are keyed by result axis and hold positions along it, to `expression`.

    Coordinates follow a longitude origin, but values do not. Raise SlabcutError if a position is out of bounds.
    """
    key: list[slice | int] = [slice(None)] * expression.ndim
    for axis, (indices, is_removed, longitude_origin, is_listed) in selections.items():
        extent, source_axis = expression.shape[axis], expression.axis_order[axis]
        if indices and not 0 <= (ascending := to_ascending(indices))[0] <= ascending[-1] < extent:
            raise SlabcutError(
                f"The indices {ascending[0]} to {ascending[-1]} are outside {expression.format_axis_name(axis)} of "
                f"{expression.source.metadata.name}, which has {extent:,} elements."
            )
        if not isinstance(indices, range):
            expression = expression.take(axis, indices.array)
        elif is_removed:
            key[axis] = indices[0]
        else:
            key[axis] = (
                slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step) if indices else slice(0)
            )
        if is_listed:
            expression = replace(expression, listed_axes=expression.listed_axes | {source_axis})
        if longitude_origin is not None:
            origins = {**expression.longitude_origins, source_axis: longitude_origin}
            expression = replace(expression, longitude_origins=origins)
    return expression.crop(key)
