"""Applies the cut of an expression to the variables that describe its source, such as bounds and 2-D coordinates."""

from dataclasses import replace
from typing import NamedTuple

from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import ComputedSource, find_computed_source
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.model.bounds import (
    add_longitude_shifts,
    average_longitudes,
    bin_bounds,
    resize_bounds,
    unwrap_bounds,
)
from slabcut.engine.model.cf import read_string
from slabcut.engine.model.coordinates import compute_longitude_shifts
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import ENCODING_ATTRIBUTES, get_compass_directions
from slabcut.engine.model.references import BOUNDS_ATTRIBUTES, REFERENCE_ATTRIBUTES, list_referenced_names
from slabcut.engine.operators.axis_selection import AxisSelection, apply_axis_selections
from slabcut.engine.operators.reductions import bin_axes
from slabcut.engine.operators.resizing import resize_axes
from slabcut.engine.operators.result_axes import compute_result_axes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array
from slabcut.engine.wholefile.arrays import create_values_expression
from slabcut.engine.wholefile.conventions.cf_coordinates import read_physical_values


class AuxiliaryArray(NamedTuple):
    """The values of an auxiliary variable under the cut of the array that it describes."""

    expression: ArrayExpression
    axes: tuple[int | str, ...]
    """For each axis of `expression`, its index in the described expression's `ranges`, or else its dimension name."""
    reference_key: str
    """The attribute that names the variable, such as "bounds"."""


def cut_auxiliary_sources(expression: ArrayExpression) -> dict[str, AuxiliaryArray | None]:
    """Return each auxiliary variable of the source of `expression`, by name, with the same selections and reductions.

    A variable is None if its axes cannot be identified, if one of them is padded, or if it cannot be reduced.
    """
    if computed_source := find_computed_source(expression.source):
        input_arrays = cut_auxiliary_sources(computed_source.input_expression)
        arrays = {name: array and _reduce_array(array, computed_source) for name, array in input_arrays.items()}
    else:
        arrays = _open_arrays(expression.source.metadata)
    return {name: array and _select_array(name, array, expression) for name, array in arrays.items()}


def _open_arrays(metadata: ArrayMetadata) -> dict[str, AuxiliaryArray | None]:
    """Return the whole auxiliary variables of the source with `metadata`, or None where axes cannot be identified."""
    if not (sources := metadata.read_auxiliary_variables()):
        return {}
    attribute_sets = [metadata.read_attributes(), *(source.metadata.read_attributes() for source in sources.values())]
    attribute_sets += (axis.coordinates().attributes for axis in metadata.axes if axis.coordinates)
    reference_keys = {
        name: key
        for key in reversed(REFERENCE_ATTRIBUTES)
        for attributes in attribute_sets
        for name in list_referenced_names(attributes, [key])
    }
    arrays: dict[str, AuxiliaryArray | None] = {}
    for name, source in sources.items():
        axes, whole = (
            _match_axes(source.metadata, metadata),
            replace(ArrayExpression.from_source(source), layout=Layout()),
        )
        arrays[name] = None if axes is None else AuxiliaryArray(whole, tuple(axes), reference_keys.get(name, ""))
    return arrays


def _select_array(name: str, array: AuxiliaryArray, described: ArrayExpression) -> AuxiliaryArray | None:
    """Return the selection of the variable `name`, which is `array`, that matches `described`, or None if it pads.

    Shared axes follow the order of `described`, and the variable's own axes keep their positions.
    """
    expression, axes, _ = array
    if any(isinstance(stage, PadStage) and stage.valid_ranges.keys() & axes for stage in described.stages):
        return None
    if axes and isinstance(axes[0], int) and axes[0] in described.longitude_origins and expression.ndim == 2:
        expression = _shift_bounds(name, expression, described, axes[0])
    selections = {
        position: AxisSelection(described.ranges[axis]) for position, axis in enumerate(axes) if isinstance(axis, int)
    }
    shared_order = (axes.index(axis) for axis in described.axis_order if axis in axes)
    order = [
        position if isinstance(axis, str) else next(shared_order)
        for position, axis in enumerate(axes)
        if isinstance(axis, str) or axis in described.axis_order
    ]
    selected = apply_axis_selections(expression, selections).select_axes(order)
    return array._replace(expression=selected, axes=tuple(axes[position] for position in order))


def _shift_bounds(name: str, bounds: ArrayExpression, described: ArrayExpression, axis: int) -> ArrayExpression:
    """Return `bounds`, the variable `name`, moved across the seam if it bounds `axis` of `described`."""
    open_coordinates = described.source.metadata.axes[axis].coordinates
    assert open_coordinates
    if name not in list_referenced_names((coordinates := open_coordinates()).attributes, BOUNDS_ATTRIBUTES):
        return bounds
    shifts = compute_longitude_shifts(coordinates.read(slice(0, bounds.shape[0], 1)), described.longitude_origins[axis])
    return _replace_values(bounds, add_longitude_shifts(read_physical_values(bounds), shifts[:, None]))


def _reduce_array(array: AuxiliaryArray, source: ComputedSource) -> AuxiliaryArray | None:
    """Return `array`, which describes the input of `source`, for its result, or None if it has no meaning there.

    Coordinates and formula terms take their mean, cell measures their sum, and bounds span each cell.
    """
    expression, axes, key = array
    positions = [position for position, axis in enumerate(axes) if axis in source.changed_axes]
    if not positions:
        return array
    is_binned = isinstance(source, ReducedSource)
    all_sizes = source.factors if isinstance(source, ReducedSource) else source.metadata.shape
    sizes = [all_sizes[int(axes[position])] for position in positions]
    has_own_axes = any(isinstance(axis, str) for axis in axes)
    if key in BOUNDS_ATTRIBUTES and positions == [0] and expression.shape[1:] == (2,):
        bounds = read_physical_values(expression)
        if get_compass_directions(compute_result_axes(source.input_expression)[int(axes[0])].unit) == "EW":
            bounds = unwrap_bounds(bounds)
        bounds = (bin_bounds if is_binned else resize_bounds)(bounds, sizes[0])
        return array._replace(expression=_replace_values(expression, bounds))
    is_measure = key == "cell_measures"
    if (
        has_own_axes
        or key == "ancillary_variables"
        or expression.dtype.kind not in "iuf"
        or (is_measure and not is_binned)
    ):
        return None

    def combine(values: ArrayExpression) -> ArrayExpression:
        """Return `values`, which have the shape of the variable, binned or resized as `source` is."""
        if is_binned:
            return bin_axes(values, positions, sizes, "sum" if is_measure else "mean")
        return resize_axes(values, positions, sizes, "linear")

    def average(values: Array) -> Array:
        """Return the result of `combine` for the in-memory `values`."""
        return reader.read(combine(create_values_expression(values)), ExecutionContext("cpu"))

    if get_compass_directions(read_string(expression.source.metadata.read_attributes(), "units")) == "EW":
        longitudes = average_longitudes(read_physical_values(expression), average)
        return array._replace(expression=_replace_values(expression, longitudes))
    return array._replace(expression=combine(expression))


def _replace_values(expression: ArrayExpression, physical_values: Array) -> ArrayExpression:
    """Return `physical_values` with the attributes of `expression`, except those that describe its stored values."""
    metadata = expression.source.metadata
    attributes = {key: value for key, value in metadata.read_attributes().items() if key not in ENCODING_ATTRIBUTES}
    result = create_values_expression(physical_values, metadata.name)
    result.source.metadata = replace(result.source.metadata, read_attributes=lambda: attributes)
    return result


def _match_axes(variable: ArrayMetadata, described: ArrayMetadata) -> list[int | str] | None:
    """Return, for each axis of `variable`, the axis of `described` with its name, or else that name.

    Return None if a name is missing or ambiguous, if extents disagree, or if an axis could be an unnamed one of
    `described`.
    """
    names, described_names = _get_axis_names(variable), _get_axis_names(described)
    described_axes = list(zip(described_names, described.shape, strict=True))
    axes: list[int | str] = []
    for name, extent in zip(names, variable.shape, strict=True):
        if not name or names.count(name) > 1 or described_names.count(name) > 1:
            return None
        if (name, extent) in described_axes:
            axes.append(described_names.index(name))
        elif name in described_names or ("", extent) in described_axes:
            return None
        else:
            axes.append(name)
    return axes


def _get_axis_names(metadata: ArrayMetadata) -> list[str]:
    """Return the name of each axis of `metadata`, or "" for one that has none."""
    return [axis.name for axis in metadata.axes] + [""] * (len(metadata.shape) - len(metadata.axes))
