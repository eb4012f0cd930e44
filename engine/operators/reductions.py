"""The operators `bin` and `reduce`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution.masks import create_mask, select_mask
from slabcut.engine.execution.reduction.compiled_sums import create_fastest_reducer
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_count
from slabcut.engine.indexing.dimensions import find_axis
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.reducers import METHODS
from slabcut.engine.operators.arguments import parse_choice, resolve_axes, to_integer_list, to_list
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.operators.derived_axes import derive_geometry
from slabcut.engine.operators.derived_values import choose_no_data, derive_values, prepare_input, select_result
from slabcut.engine.types import Shape

MAX_MODE_BIN_SIZE = 2**22
_CELL_METHODS = {"min": "minimum", "max": "maximum", "std": "standard_deviation", "any": "maximum"}
_FLAG_ATTRIBUTES = ("flag_values", "flag_masks", "flag_meanings")


def resolve_named_axes(expression: ArrayExpression, axes: Any, operator_name: str) -> list[int]:
    """Return the indices of `axes` in `expression`. Each is a number, a layout letter or the file's name of an axis.

    A string may also list several: "lat,lon" or "HW". Raise SlabcutError, naming `operator_name`, if there are none, or
    if one is repeated or does not exist.
    """
    indices: list[Any] = []
    for axis in to_list(axes):
        if not isinstance(axis, str):
            indices.append(axis)
            continue
        for name in filter(None, map(str.strip, axis.split(","))):
            indices += _find_axes(expression, name, operator_name)
    if not indices:
        raise UsageError(f"{operator_name} needs at least one axis, given by its letter, name or number.")
    return resolve_axes(expression, indices, None, operator_name)


def _find_axes(expression: ArrayExpression, name: str, operator_name: str) -> list[int]:
    """Return the axis of `expression` that is called `name`, or else the axis of each of the letters of `name`."""
    coordinate_indexes = get_result_coordinate_indexes(expression)
    try:
        return [find_axis(name, expression.layout, coordinate_indexes)[0]]
    except SlabcutError as error:
        letters = name.replace(" ", "")
        if len(letters) <= expression.ndim and set(Layout(letters).roles) <= set(expression.layout.roles):
            return list(expression.layout.dim_indices(letters))
        raise SlabcutError(str(error).replace("In the selection", f"In {operator_name}")) from None


def resolve_axis_values(
    expression: ArrayExpression, axes: Any, values: Any, operator_name: str, argument_name: str
) -> dict[int, int]:
    """Return the positive integer `values` by the index of each of `axes`. One value applies to all of them.

    Raise SlabcutError, naming `operator_name` and the `argument_name` of `values`, if they do not fit `expression`.
    """
    numbers = to_integer_list(values, argument_name)
    if not numbers:
        raise UsageError(f"{operator_name} needs `{argument_name}` for its axes, as in H=2, W=2.")
    if min(numbers) < 1:
        raise UsageError(f"`{argument_name}` of {operator_name} must be at least 1; got {min(numbers)}.")
    indices = resolve_named_axes(expression, axes, operator_name)
    if len(numbers) not in (1, len(indices)):
        axis_count = format_count(len(indices), "axis", "axes")
        raise UsageError(f"`{argument_name}` of {operator_name} has {len(numbers)} values for {axis_count}.")
    return dict(zip(indices, numbers * len(indices), strict=False))


def resolve_reduced_axes(expression: ArrayExpression, axes: Any = None, axis_names: Any = None) -> list[int]:
    """Return the indices of the axes of `expression` that a `reduce` step with `axes` or `axis_names` removes."""
    if axes is not None and axis_names is not None:
        raise UsageError("reduce takes `axes` or `axis_names`, not both.")
    return resolve_named_axes(expression, axis_names if axes is None else axes, "reduce")


def bin_axes(
    expression: ArrayExpression, axes: Any = None, factors: Any = None, method: Any = "mean"
) -> ArrayExpression:
    """Combine each block of `factors` elements along `axes` of `expression` by `method`.

    An incomplete last block is dropped. Raise SlabcutError for an invalid argument, or a factor that exceeds its axis.
    """
    method = parse_choice(method, METHODS, "method")
    factor_by_axis, notes = resolve_axis_values(expression, axes, factors, "bin", "factors"), []
    for axis, factor in factor_by_axis.items():
        extent, name = expression.shape[axis], expression.format_axis_name(axis)
        if factor > extent:
            raise SlabcutError(f"The bin factor {factor:,} exceeds the {format_count(extent, 'element')} of {name}.")
        if extent % factor:
            notes.append(
                f"Binning {name} by {factor:,} drops an incomplete last block: "
                f"{extent % factor:,} of {format_count(extent, 'element')}."
            )
    source = _create_source(expression, factor_by_axis, method, "bin")
    source.notes += tuple(notes)
    return select_result(source, expression)


def reduce_axes(
    expression: ArrayExpression, method: Any = None, axes: Any = None, axis_names: Any = None
) -> ArrayExpression:
    """Remove `axes` or `axis_names` from `expression` by combining all of their elements by `method`.

    Raise SlabcutError for an invalid argument, or an axis with no elements.
    """
    method = parse_choice(method, METHODS, "method")
    factor_by_axis = {axis: expression.shape[axis] for axis in resolve_reduced_axes(expression, axes, axis_names)}
    for axis, factor in factor_by_axis.items():
        if not factor:
            raise SlabcutError(f"reduce cannot take the {method} of {expression.format_axis_name(axis)}: it is empty.")
    result = select_result(_create_source(expression, factor_by_axis, method, "reduce"), expression)
    return result.select_axes([axis for axis in range(expression.ndim) if axis not in factor_by_axis])


def _create_source(
    expression: ArrayExpression, factor_by_axis: dict[int, int], method: str, operator_name: str
) -> ReducedSource:
    """Return the source that applies `method` to the bins that `factor_by_axis` gives on the axes of `expression`."""
    source_factors = {expression.axis_order[axis]: factor for axis, factor in factor_by_axis.items()}
    factors = tuple(source_factors.get(axis, 1) for axis in range(len(expression.ranges)))
    input_expression = prepare_input(expression, operator_name)
    if input_expression.dtype.kind == "c" and method not in ("mean", "sum"):
        raise SlabcutError(f"Complex values have a mean and a sum, but no {method}.")
    if method == "mode" and math.prod(factors) > MAX_MODE_BIN_SIZE:
        raise SlabcutError(f"The mode is limited to {MAX_MODE_BIN_SIZE:,} elements; got {math.prod(factors):,}.")
    update = partial(update_attributes, input_expression, sorted(source_factors), method)
    return _reduce_input(input_expression, factors, method, update)


def _reduce_input(
    input_expression: ArrayExpression,
    factors: Shape,
    method: str,
    update: Callable[[dict[str, Any]], None] = lambda _: None,
) -> ReducedSource:
    """Return the source that applies `method` to bins of the shape `factors` of `input_expression`, in source order.

    `update` changes the attributes in place.
    """
    validated_input = ValidatedInput.from_expression(input_expression)
    if method == "any":  # every value of a mask is a flag, even one that elsewhere marks a gap
        validated_input = validated_input._replace(validity=None)
    reducer = create_fastest_reducer(method, input_expression.dtype, factors)
    shape = tuple(extent // factor for extent, factor in zip(input_expression.shape, factors, strict=True))
    no_data, is_ambiguous = choose_no_data(validated_input, reducer.result_dtype, method == "sum")
    geometry, keeps_range = derive_geometry(input_expression, shape, factors), method not in ("mean", "sum", "std")
    metadata = derive_values(
        geometry, validated_input, reducer.result_dtype, no_data, keeps_range, update_attributes=update
    )
    if is_ambiguous and all(shape) and (mask := input_expression.source.metadata.mask):
        mask_input = select_mask(input_expression, mask)
        mask_source = _reduce_input(mask_input, tuple(map(min, factors, mask_input.shape)), "min")
        metadata = replace(metadata, mask=create_mask(ArrayExpression.from_source(mask_source), is_authoritative=True))
    return ReducedSource(validated_input, factors, reducer, metadata)


def update_attributes(
    input_expression: ArrayExpression, axes: list[int], method: str, attributes: dict[str, Any]
) -> None:
    """Append `method` to CF's `cell_methods` in `attributes`, for those of the source `axes` that the file names.

    Also drop the meanings of flag values if `method` gives other values.
    """
    if axes and method in ("mean", "sum", "std"):
        attributes |= {key: None for key in _FLAG_ATTRIBUTES if key in attributes}
    source_axes = input_expression.source.metadata.axes
    if names := [f"{source_axes[axis].name}:" for axis in axes if axis < len(source_axes) and source_axes[axis].name]:
        previous = extract_strings(attributes.get("cell_methods"))
        attributes["cell_methods"] = " ".join([*previous, *names, _CELL_METHODS.get(method, method)]).strip()
