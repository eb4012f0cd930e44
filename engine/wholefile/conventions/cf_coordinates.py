"""Computes the longitudes and cell bounds of a whole-file cut, which selecting or averaging alone would get wrong."""

from dataclasses import replace

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.bounds import (
    add_longitude_shifts,
    average_longitudes,
    bin_bounds,
    resize_bounds,
    unwrap_bounds,
)
from slabcut.engine.model.coordinates import compute_longitude_shifts
from slabcut.engine.model.metadata import (
    NO_DATA_ATTRIBUTES,
    SCALING_ATTRIBUTES,
    VALID_RANGE_ATTRIBUTES,
    Axis,
    Coordinates,
    get_compass_directions,
)
from slabcut.engine.operators.result_axes import compute_result_axes
from slabcut.engine.operators.scaling import with_values
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array
from slabcut.engine.wholefile.arrays import apply_array_steps, create_values_expression, select_values
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.steps import ArrayStep


def update_coordinates(plan: FilePlan, entry: PlanEntry) -> None:
    """Compute the cut coordinates `entry` if they cross the seam, are resized, or are longitudes that combine."""
    path, steps = entry.path, [step for step in entry.steps if step.arguments]

    def average(values: Array) -> Array:
        """Return the source-shaped `values` after the steps of `entry` that change the shape."""
        return reader.read(apply_array_steps(create_values_expression(values), steps), ExecutionContext("cpu"))

    shifts, is_resized = _compute_shifts(plan, path), any(step.op == "resize" for step in steps)
    units, is_axis = plan.tree.get_string(path, "units"), entry.node.dimensions == (path,)
    combines_longitudes = not entry.is_selection and get_compass_directions(units) == "EW"
    if shifts is not None or (is_axis and (is_resized or combines_longitudes)):
        values = _read_source_values(plan, path)
        _set_physical_values(
            plan, entry, _cut_axis(values if shifts is None else add_longitude_shifts(values, shifts), units, steps)
        )
    elif combines_longitudes:
        _set_physical_values(plan, entry, average_longitudes(_read_source_values(plan, path), average))


def _cut_axis(coordinates: Array, units: str, steps: list[ArrayStep]) -> Array:
    """Return an axis's `coordinates` in `units` after `steps`. Unlike resized values, they stay evenly spaced."""
    expression = create_values_expression(coordinates)
    axis = Axis(coordinates=lambda: Coordinates(coordinates.dtype, coordinates.__getitem__, {"units": units}))
    expression.source.metadata = replace(expression.source.metadata, axes=(axis,))
    result = apply_array_steps(expression, steps)
    blocks = (values for _, values in compute_result_axes(result)[0].iter_coordinate_blocks())
    return np.concatenate([coordinates[:0], *blocks]).reshape(result.shape)


def update_bounds(plan: FilePlan, entry: PlanEntry, owner_path: str) -> None:
    """Make the cut bounds `entry` of the coordinates `owner_path` follow the seam, and span each bin.

    The vertices of cells that have several axes cannot be combined, so they are dropped under a reduction.
    """
    shifts, steps = _compute_shifts(plan, owner_path), [step for step in entry.steps if step.arguments]
    is_selection = all(step.op == "select" for step in steps)
    if is_selection and shifts is None:
        return
    shape = entry.node.shape or ()
    is_interval = shape[1:] == (2,) and shape[:1] == plan.graph.get_shape(owner_path)
    if not is_interval or any(1 in step.arguments for step in steps):
        plan.drop(entry.path, "the vertices of its cells cannot be combined")
        return
    bounds = _read_source_values(plan, entry.path)
    bounds = bounds if shifts is None else add_longitude_shifts(bounds, shifts[:, None])
    is_longitude = get_compass_directions(plan.tree.get_string(owner_path, "units")) == "EW"
    for step in steps:
        if is_longitude and step.op != "select":
            bounds = unwrap_bounds(bounds)
        if step.op == "select":
            bounds = select_values(bounds, [step])
        elif step.op == "resize":
            bounds = resize_bounds(bounds, step.arguments[0])
        else:
            bounds = bin_bounds(bounds, step.arguments[0]) if step.op == "bin" else bin_bounds(bounds, len(bounds))[0]
    entry.method = entry.method and "span"
    _set_physical_values(plan, entry, bounds)


def _compute_shifts(plan: FilePlan, path: str) -> Array | None:
    """Return the multiple of 360 to add to each source value of `path`, or None unless it is cut across the seam."""
    dimensions, node = plan.graph.get_dimensions(path), plan.entries[path].node
    origin = plan.longitude_origins.get(dimensions[0]) if node.dimensions == (path,) else None
    return None if origin is None else compute_longitude_shifts(_read_source_values(plan, path), origin)


def _read_source_values(plan: FilePlan, path: str) -> Array:
    """Return the result of `read_physical_values` for the whole source array `path` of `plan`."""
    return read_physical_values(ArrayExpression.from_source(plan.tree.open_source(path)))


def read_physical_values(expression: ArrayExpression) -> Array:
    """Return the values of `expression`: scaled, and with NaN for invalid ones, unless they are plain integers."""
    if expression.source.metadata.scaling or expression.dtype.kind == "f":
        expression = with_values(expression, "physical")
    return reader.read(expression, ExecutionContext("cpu"))


def _set_physical_values(plan: FilePlan, entry: PlanEntry, values: Array) -> None:
    """Make `values` the output of `entry`, and delete the attributes that describe the stored values of its source."""
    plan.set_values(entry.path, values)
    for name in plan.tree.read_attributes(entry.path):
        if name in (*SCALING_ATTRIBUTES, *NO_DATA_ATTRIBUTES):
            has_nan = name == "_FillValue" and values.dtype.kind == "f"
            plan.set_attribute(entry.path, name, values.dtype.type(np.nan) if has_nan else None)
        elif name in VALID_RANGE_ATTRIBUTES:
            plan.drop_attribute(entry.path, name)
