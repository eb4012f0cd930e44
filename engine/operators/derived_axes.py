"""The axes and the voxel size of a computed source, derived from those of its input without reading the file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial

import numpy as np

from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import get_step
from slabcut.engine.model.bounds import add_longitude_shifts, compute_unwrap_shifts
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import (
    NO_DATA_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Axis,
    Coordinates,
    get_compass_directions,
)
from slabcut.engine.operators.result_axes import ResultAxis, compute_result_axes, find_voxel_axes
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array, Shape, to_slice


def derive_geometry(input_expression: ArrayExpression, shape: Shape, scales: Sequence[int | Fraction]) -> ArrayMetadata:
    """Return the metadata of an array of `shape` whose elements each span `scales` elements of `input_expression`.

    It has the name, layout, chunks, filters, axes and voxel size. `input_expression` is in source order.
    """
    metadata, layout = input_expression.source.metadata, input_expression.layout
    get_input_axes = cache(partial(compute_result_axes, input_expression))
    steps = [
        float(scale * (get_step(indices) or 1)) for scale, indices in zip(scales, input_expression.ranges, strict=True)
    ]
    voxel_axes = find_voxel_axes(input_expression)
    element_size = list(metadata.element_size)
    for size_index, axis_index in enumerate(voxel_axes, len(element_size) - len(voxel_axes)):
        element_size[size_index] *= abs(steps[axis_index])
    if voxel_axes:  # the voxel size belongs to the axes that are labeled as spatial, so exactly these must be
        letters = dict(zip(reversed(voxel_axes), "XYZ", strict=False))
        layout = Layout("".join(letters.get(axis_index, "N") for axis_index in range(len(shape))))

    axes = []
    for axis_index, (indices, scale) in enumerate(zip(input_expression.ranges, scales, strict=True)):
        axis = metadata.axes[axis_index] if axis_index < len(metadata.axes) else Axis()
        is_changed = scale != 1 or axis_index in input_expression.longitude_origins
        if axis_index < len(metadata.shape) and (is_changed or indices != range(metadata.shape[axis_index])):
            has_coordinates = axis.coordinates or axis.spacing or axis_index in voxel_axes
            has_colors = axis.colors and scale == 1
            axis = replace(
                axis,
                coordinates=partial(_derive_coordinates, get_input_axes, axis_index, scale)
                if has_coordinates
                else None,
                spacing=axis.spacing and axis.spacing._replace(size=axis.spacing.size * steps[axis_index]),
                colors=tuple(dict(enumerate(axis.colors)).get(index, "") for index in indices) if has_colors else (),
            )
        axes.append(axis)
    input_chunks = compute_chunk_extents(input_expression)
    chunks = input_chunks and tuple(
        max(1, min(extent, int(-(-chunk_extent // scale))))
        for extent, chunk_extent, scale in zip(shape, input_chunks, scales, strict=True)
    )
    return replace(
        metadata,
        shape=shape,
        layout=layout,
        chunks=chunks,
        element_size=tuple(element_size) if voxel_axes else (),
        axes=tuple(axes),
        validate_after_read=lambda _: None,
        read_auxiliary_variables=dict,
    )


def _derive_coordinates(
    get_input_axes: Callable[[], list[ResultAxis]], axis_index: int, scale: int | Fraction
) -> Coordinates:
    """Return the coordinates of the centers of elements that each span `scale` elements of the input's `axis_index`."""
    axis = get_input_axes()[axis_index]
    if scale != 1 and axis.indices and get_compass_directions(axis.unit) == "EW":
        axis = _unwrap_longitudes(axis)
    assert axis.source is not None
    dtype = axis.dtype if scale == 1 or axis.dtype.kind in "fO" else np.dtype("f8")
    dropped_keys = NO_DATA_ATTRIBUTES * (dtype != axis.source.dtype)
    attributes = {key: value for key, value in axis.source.attributes.items() if key not in dropped_keys}

    def read_centers(index_slice: slice) -> Array:
        """Return the coordinates at the ascending `index_slice`."""
        indices = range(index_slice.start, index_slice.stop, index_slice.step or 1)
        if not indices:
            return np.empty(0, dtype)
        if scale == 1:
            return _read_coordinates(axis, indices)
        if isinstance(scale, int):
            return _compute_bin_centers(axis, range(indices[0], indices[-1] + 1), scale)[:: indices.step].astype(dtype)
        return _interpolate_coordinates(axis, (np.array(indices) + 0.5) * float(scale) - 0.5).astype(dtype)

    return Coordinates(dtype, read_centers, attributes)


def _unwrap_longitudes(axis: ResultAxis) -> ResultAxis:
    """Return the longitude `axis` without jumps of 360 degrees, so that 350 and 10 have their center at 360."""
    assert axis.source is not None
    longitudes = _read_coordinates(axis, range(len(axis.indices)))
    if longitudes.dtype.hasobject or not (shifts := compute_unwrap_shifts(longitudes)).any():
        return axis
    values = add_longitude_shifts(longitudes, shifts)
    attributes = {key: value for key, value in axis.source.attributes.items() if key not in VALID_RANGE_ATTRIBUTES}
    source = Coordinates(values.dtype, values.__getitem__, attributes)
    return replace(axis, source=source, indices=range(len(values)), extent=len(values))


def _read_coordinates(axis: ResultAxis, positions: range) -> Array:
    """Return the coordinates of `axis` at the non-empty, ascending `positions` among its selected indices."""
    selected_axis = replace(axis, indices=axis.indices[to_slice(positions)])
    return np.concatenate([values for _, values in selected_axis.iter_coordinate_blocks()]).astype(axis.dtype)


def _compute_bin_centers(axis: ResultAxis, bins: range, factor: int) -> Array:
    """Return the mean coordinate of each of the consecutive `bins` of `axis`, or for text its first and last label."""
    start, stop = bins.start * factor, bins.stop * factor
    first_values = _read_coordinates(axis, range(start, stop, factor))
    if axis.dtype.hasobject:
        return first_values + ".." + _read_coordinates(axis, range(start + factor - 1, stop, factor))
    # Differences from the first coordinate are summed, since they are small, and exact for a regular grid.
    first_values, totals = first_values.astype("f8"), np.zeros(len(bins))
    for block_slice, values in replace(axis, indices=axis.indices[start:stop]).iter_coordinate_blocks():
        bin_indices = np.arange(block_slice.start, block_slice.stop) // factor
        np.add.at(totals, bin_indices, values - first_values[bin_indices])
    return first_values + totals / factor


def _interpolate_coordinates(axis: ResultAxis, positions: Array) -> Array:
    """Return the coordinates of `axis` at the ascending, fractional `positions`: linear, or for text the nearest."""
    lower = np.clip(np.floor(positions).astype(int), 0, max(0, len(axis.indices) - 2))
    upper = np.minimum(lower + 1, len(axis.indices) - 1)
    values = _read_coordinates(axis, range(lower[0], upper[-1] + 1))
    if axis.dtype.hasobject:
        return values[np.where(positions - lower < 0.5, lower, upper) - lower[0]]  # type: ignore[no-any-return]
    lower_values, upper_values = (values[indices - lower[0]].astype("f8") for indices in (lower, upper))
    steps = upper_values - lower_values if len(axis.indices) > 1 else axis.grid.spacing if axis.grid else 0
    return lower_values + steps * (positions - lower)  # type: ignore[no-any-return]
