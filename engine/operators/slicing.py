"""The slice operator, which selects a block with step 1 by DALI's rules."""

from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_count
from slabcut.engine.indexing.bounds import (
    OUT_OF_BOUNDS_POLICIES,
    apply_policy,
    compute_named_bounds,
    compute_positional_bounds,
    round_to_float32,
)
from slabcut.engine.operators.arguments import parse_choice, resolve_axes, to_integer_list, to_number_list
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.types import Array

_MUTUALLY_EXCLUSIVE_ARGUMENTS = (("start", "rel_start"), ("end", "rel_end", "shape", "rel_shape"))


def apply_slice(
    expression: ArrayExpression,
    anchor: Any = None,
    anchor_shape: Any = None,
    axes: Any = None,
    axis_names: Any = None,
    normalized_anchor: Any = True,
    normalized_shape: Any = True,
    out_of_bounds_policy: Any = "error",
    fill_values: Any = None,
    **named_arguments: Any,
) -> ArrayExpression:
    """Return a block of `expression` with step 1 on `axes` (numbers) or `axis_names` (letters), by DALI's rules.

    The bounds are either `anchor` and `anchor_shape`, whose floats are fractions of the extent if their `normalized_`
    flag is True, or `named_arguments`: `start`, `end`, `shape` and their fractional `rel_` forms. Out of bounds,
    `out_of_bounds_policy` raises ("error"), clamps ("trim_to_shape") or pads with `fill_values` ("pad"). Raise
    SlabcutError for invalid or conflicting arguments.
    """
    policy = parse_choice(out_of_bounds_policy, OUT_OF_BOUNDS_POLICIES, "out_of_bounds_policy")
    axis_indices = resolve_axes(expression, axes, axis_names, "slice") or list(range(expression.ndim))
    if anchor is None and anchor_shape is None:
        requested_bounds = _resolve_named_bounds(expression, axis_indices, named_arguments)
    elif named_arguments:
        raise UsageError(
            f"slice takes a positional anchor and shape or named arguments, not both: {', '.join(named_arguments)}."
        )
    else:
        requested_bounds = _resolve_positional_bounds(
            expression, axis_indices, anchor, anchor_shape, normalized_anchor, normalized_shape
        )
    bounds = {
        axis: apply_policy(axis_bounds, expression.shape[axis], expression.format_axis_name(axis), policy)
        for axis, axis_bounds in zip(axis_indices, requested_bounds, strict=True)
    }
    return expression.pad(
        bounds, _resolve_fill_values(expression, fill_values, bounds) if policy == "pad" else np.empty(0)
    )


def _resolve_named_bounds(
    expression: ArrayExpression, axis_indices: list[int], named_arguments: dict[str, Any]
) -> list[tuple[int, int]]:
    """Return the begin and end on each of `axis_indices` from `named_arguments`, such as "start" and "rel_end".

    A single value applies to every axis. Raise SlabcutError if the arguments are absent, conflict, or have the wrong
    length.
    """
    if not named_arguments:
        raise UsageError("slice needs at least one of start, rel_start, end, rel_end, shape and rel_shape.")
    for group in _MUTUALLY_EXCLUSIVE_ARGUMENTS:
        if len(present_names := [name for name in group if name in named_arguments]) > 1:
            raise UsageError(f"slice takes only one of {' and '.join(present_names)}.")
    values_by_name = {}
    for name, value in named_arguments.items():
        values = to_number_list(value, name) if name.startswith("rel_") else to_integer_list(value, name)
        if len(values) not in (0, 1, len(axis_indices)):
            raise SlabcutError(
                f"`{name}` has {len(values)} values for {format_count(len(axis_indices), 'axis', 'axes')}."
            )
        if values:
            values_by_name[name] = values if len(values) > 1 else values * len(axis_indices)
    return [
        compute_named_bounds(
            expression.shape[axis],
            expression.format_axis_name(axis),
            {name: values[index] for name, values in values_by_name.items()},
        )
        for index, axis in enumerate(axis_indices)
    ]


def _resolve_positional_bounds(
    expression: ArrayExpression,
    axis_indices: list[int],
    anchor: Any,
    shape: Any,
    normalized_anchor: Any,
    normalized_shape: Any,
) -> list[tuple[int, int]]:
    """Return the begin and end on each of `axis_indices` from `anchor` and `shape`.

    Integers are in elements. Floats are fractions of the extent, unless their `normalized_` flag is False. Raise
    SlabcutError unless both have one value per axis, and both are integers or both floats.
    """
    anchors, sizes = to_number_list(anchor, "anchor"), to_number_list(shape, "shape")
    if not len(anchors) == len(sizes) == len(axis_indices):
        raise SlabcutError(
            f"A positional anchor and shape need one value each for {format_count(len(axis_indices), 'axis', 'axes')}, "
            f"not {len(anchors)} and {len(sizes)}."
        )
    if not isinstance(normalized_anchor, bool) or not isinstance(normalized_shape, bool):
        raise UsageError(
            "`normalized_anchor` and `normalized_shape` must be true or false; "
            f"got {normalized_anchor!r} and {normalized_shape!r}."
        )
    has_float_anchors, has_float_sizes = (
        any(isinstance(value, float) for value in values) for values in (anchors, sizes)
    )
    if has_float_anchors != has_float_sizes:
        raise UsageError("A positional anchor and shape must both be integers (elements) or both be floats.")
    if has_float_anchors:
        anchors, sizes = list(map(round_to_float32, anchors)), list(map(round_to_float32, sizes))
    relative_flags = (has_float_anchors and normalized_anchor, has_float_anchors and normalized_shape)
    return [
        compute_positional_bounds(
            expression.shape[axis], expression.format_axis_name(axis), begin, size, *relative_flags
        )
        for axis, begin, size in zip(axis_indices, anchors, sizes, strict=True)
    ]


def _resolve_fill_values(expression: ArrayExpression, fill_values: Any, bounds: dict[int, tuple[int, int]]) -> Array:
    """Return `fill_values` in the type of `expression`: one value, or one for each channel within `bounds`.

    The default is the no-data value, or else 0. Raise SlabcutError for variable-length data, the wrong number of
    values, or a value that does not fit the type.
    """
    values = to_number_list(fill_values, "fill_values")
    if expression.dtype.hasobject:
        raise SlabcutError("Values of variable length cannot be padded. Use the policy trim_to_shape.")
    if not values:
        no_data_fill = cast_exactly(expression.no_data, expression.dtype)
        return np.zeros(1, expression.dtype) if no_data_fill is None else no_data_fill
    if len(values) > 1:
        channel_axis = expression.layout.channel_index
        if channel_axis < 0:
            raise SlabcutError(f"{len(values)} fill values need a channel axis C. Give a layout, or one fill value.")
        begin, end = bounds.get(channel_axis, (0, expression.shape[channel_axis]))
        if len(values) != end - begin:
            raise SlabcutError(f"There are {len(values)} fill values for {format_count(end - begin, 'channel')}.")
    fill_arrays = []
    for value in values:
        if (fill := cast_exactly(value, expression.dtype)) is None:
            raise SlabcutError(f"The fill value {value} does not fit {expression.dtype.name}.")
        fill_arrays.append(fill)
    return np.concatenate(fill_arrays)
