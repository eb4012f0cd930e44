"""The operator `resize`."""

import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.masks import create_mask, select_mask
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.execution.reduction.resampling import ResizedSource
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.nodes import LABEL_PATH_PATTERN
from slabcut.engine.operators.arguments import parse_choice
from slabcut.engine.operators.derived_axes import derive_geometry
from slabcut.engine.operators.derived_values import choose_no_data, derive_values, prepare_input, select_result
from slabcut.engine.operators.reductions import resolve_axis_values, update_attributes
from slabcut.engine.types import Shape

RESIZE_METHODS = ("linear", "nearest", "any")
MAX_RESIZE_EXTENT = 2**30  # the product of two extents must fit in 62 bits
_LABEL_PATH_PATTERN = re.compile(r"(?i)::.*(?<![a-z])(labels?|masks?|seg|segmentations?)(?![a-z])")


def resize_axes(
    expression: ArrayExpression, axes: Any = None, shape: Any = None, method: Any = None
) -> ArrayExpression:
    """Give `axes` of `expression` the extents `shape`, in the same type.

    The default `method` is "nearest" for labels, and otherwise "linear". Raise SlabcutError for an invalid argument, or
    an axis that is empty or longer than `MAX_RESIZE_EXTENT`.
    """
    is_guessed = method is None and has_labels(expression)
    method = "nearest" if is_guessed else parse_choice("linear" if method is None else method, RESIZE_METHODS, "method")
    output_shape = list(map(len, expression.ranges))
    for axis, extent in resolve_axis_values(expression, axes, shape, "resize", "shape").items():
        if not expression.shape[axis] or max(extent, expression.shape[axis]) > MAX_RESIZE_EXTENT:
            raise SlabcutError(
                f"resize needs 1 to {MAX_RESIZE_EXTENT:,} elements; {expression.format_axis_name(axis)} has "
                f"{expression.shape[axis]:,} and would get {extent:,}."
            )
        output_shape[expression.axis_order[axis]] = extent
    input_expression = prepare_input(expression, "resize", keeps_scaling=True)
    if method == "any" and expression.dtype.kind == "c":
        raise SlabcutError('Complex values cannot be resized by the method "any".')
    shrunk_axes = [axis for axis, extent in enumerate(input_expression.shape) if output_shape[axis] < extent]
    cell_method = {"linear": "mean", "nearest": "point"}.get(method, method)
    update = partial(update_attributes, input_expression, shrunk_axes, cell_method)
    is_integer = input_expression.dtype.kind in "biu"
    operation = None if method == "linear" else np.bitwise_or if is_integer else np.maximum
    source = _resize_input(input_expression, tuple(output_shape), method, operation, update)
    if is_guessed:
        source.notes += ('The values look like labels, so resize uses the method "nearest" instead of "linear".',)
    return select_result(source, expression)


def has_labels(expression: ArrayExpression) -> bool:
    """Return True if `expression` is Boolean, an enumeration, CF flags, or integers whose path says labels or mask."""
    dtype, metadata = expression.dtype, expression.source.metadata
    is_declared = dtype.kind in "iu" and (
        metadata.validity.has_flags
        or _LABEL_PATH_PATTERN.search(metadata.name)
        or LABEL_PATH_PATTERN.search(metadata.name.partition("::")[2])
    )
    return dtype.kind == "b" or "enum" in (dtype.metadata or ()) or bool(is_declared)


def _resize_input(
    input_expression: ArrayExpression,
    shape: Shape,
    method: str,
    operation: np.ufunc | None,
    update: Callable[[dict[str, Any]], None] = lambda _: None,
) -> ResizedSource:
    """Return the source that resizes `input_expression`, which is in source order, to `shape`.

    `method` and `operation` are those of `ResizedSource`, and `update` changes the attributes in place.
    """
    validated_input, dtype = ValidatedInput.from_expression(input_expression), input_expression.dtype
    if method == "any":
        validated_input = validated_input._replace(validity=None)
    scales = [
        Fraction(before, after) if after else 1 for before, after in zip(input_expression.shape, shape, strict=True)
    ]
    no_data, is_ambiguous = choose_no_data(validated_input, dtype)
    geometry = derive_geometry(input_expression, shape, scales)
    metadata = derive_values(
        geometry, validated_input, dtype, no_data, keeps_range=True, keeps_scaling=True, update_attributes=update
    )
    if is_ambiguous and (mask := input_expression.source.metadata.mask):
        mask_input = select_mask(input_expression, mask)
        mask_shape = tuple(1 if before == 1 else after for before, after in zip(mask_input.shape, shape, strict=True))
        mask_source = _resize_input(mask_input, mask_shape, method, np.minimum)
        metadata = replace(metadata, mask=create_mask(ArrayExpression.from_source(mask_source), is_authoritative=True))
    return ResizedSource(validated_input, metadata, method, operation)
