"""The operators that convert values and check the result."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.formatting import format_dtype, format_shape
from slabcut.engine.model.casting import CAST_RULES, InexactCastError, convert_values
from slabcut.engine.operators.arguments import (
    parse_choice,
    parse_numeric_dtype,
    to_integer_list,
    to_list,
    to_number_list,
)
from slabcut.engine.operators.scaling import with_values
from slabcut.engine.types import MAX_RANK, Array, DType, Shape


def cast_exactly(value: Any, dtype: DType) -> Array | None:
    """Return `value` as a one-element array of `dtype`.

    Return None if `value` is None, `dtype` is not numeric, or the cast rule "exact" rejects the conversion.
    """
    if value is None or dtype.kind not in "biufc":
        return None
    values = np.array([value])
    try:
        return convert_values(values.astype(float) if values.dtype.hasobject else values, dtype, "exact")
    except InexactCastError:
        return None


def astype(expression: ArrayExpression, dtype: Any = None, cast: Any = "exact", range: Any = None) -> ArrayExpression:
    """Return `expression` with a lazy conversion to `dtype` by the rule `cast`: "exact", "clip" or "scale".

    `range` is the input range of "scale". The no-data value is converted too, or dropped if it cannot be. Raise
    UsageError for an invalid argument, and SlabcutError for non-numeric values, or complex ones to be scaled or made
    real.
    """
    if dtype is None:
        raise UsageError("`cast` or `range` needs a `dtype` to convert to.")
    target_dtype, rule = parse_numeric_dtype(dtype), parse_choice(cast, CAST_RULES, "cast")
    if expression.dtype.kind not in "biufc":
        raise SlabcutError(f"Values of type {format_dtype(expression.dtype)} are not numbers, and cannot be converted.")
    if expression.dtype.kind == "c" and (target_dtype.kind != "c" or rule == "scale"):
        raise SlabcutError("Complex values can only be converted to another complex type, and not scaled.")
    value_range = None
    if range is not None:
        if rule != "scale":
            raise UsageError(f"`range` is used only by the cast 'scale'; got the cast {rule!r}.")
        match to_number_list(range, "range"):
            case [low, high] if math.isfinite(low) and math.isfinite(high) and low < high:
                value_range = (float(low), float(high))
            case _:
                raise UsageError(f"`range` must be two finite numbers, the lower first; got {range}.")
    if target_dtype == expression.dtype and rule != "scale":
        return expression
    metadata = expression.source.metadata
    has_placeholders = metadata.mask and metadata.mask.is_authoritative and not expression.casts
    if has_placeholders and not metadata.scaling and target_dtype.kind == "f":  # only the mask tells what becomes NaN
        return astype(with_values(expression, "physical"), dtype, cast, range)
    gaps = _get_gaps(expression) if target_dtype.kind in "fc" else ()
    no_data = None if rule == "scale" else cast_exactly(expression.no_data, target_dtype)
    if gaps and expression.no_data in gaps:
        no_data = np.full(1, np.nan, target_dtype)
    result = replace(
        expression,
        dtype=target_dtype,
        no_data=None if no_data is None else no_data[0],
        stages=(*expression.stages, CastStage(expression, target_dtype, rule, value_range, gaps)),
    )
    is_wider = target_dtype.itemsize > expression.dtype.itemsize and np.can_cast(expression.dtype, target_dtype)
    if has_placeholders and is_wider and target_dtype.kind in "iu" and rule != "scale":
        from slabcut.engine.operators.masking import reapply_mask  # that module imports this one

        return reapply_mask(result)  # the wider type has a no-data value that no valid element can have
    return result


def _get_gaps(expression: ArrayExpression) -> tuple[int, ...]:
    """Return the source's detector gap values that no cast has changed, or none if `with_values` was applied."""
    casts = expression.casts
    if expression.has_explicit_value_mode or any(cast.rule == "scale" or cast.dtype.kind not in "iu" for cast in casts):
        return ()
    gaps = expression.source.metadata.validity.gaps
    return tuple(gap for gap in gaps if all(cast_exactly(gap, cast.dtype) is not None for cast in casts))


def expect(expression: ArrayExpression, shape: Any = None, dtype: Any = None) -> ArrayExpression:
    """Return `expression` with axes of length 1 dropped to match `shape`, in which None or -1 matches any extent.

    Raise SlabcutError if no result or several match, or if the type is not `dtype`, byte order aside. A `shape` or
    `dtype` of None is not checked.
    """
    if dtype is not None and parse_numeric_dtype(dtype).newbyteorder("=") != expression.dtype.newbyteorder("="):
        raise SlabcutError(
            f"The type is {format_dtype(expression.dtype)}, but {parse_numeric_dtype(dtype).name} was expected. "
            "Nothing is converted unless you ask for it."
        )
    if shape is None:
        return expression
    extents = [-1 if extent is None else to_integer_list(extent, "shape")[0] for extent in to_list(shape)]
    if len(extents) > MAX_RANK:
        raise UsageError(f"The expected shape has more than {MAX_RANK} axes.")
    matches = _find_shape_matches(expression.shape, tuple(extents))
    if len(matches) == 1:
        return expression.select_axes(list(*matches.values()))
    actual, expected = format_shape(expression.shape), format_shape("?" if extent < 0 else extent for extent in extents)
    if matches:
        alternatives = " or ".join(map(format_shape, matches))
        raise SlabcutError(
            f"The expected shape {expected} is ambiguous: {actual} could become {alternatives}. Give more extents."
        )
    reason = (
        "Axes are never added to fit."
        if len(extents) > expression.ndim
        else "Only axes of length 1 are dropped to fit."
    )
    raise SlabcutError(f"The shape is {actual}, but {expected} was expected. {reason}")


def _find_shape_matches(actual: Shape, expected: Shape) -> dict[Shape, tuple[int, ...]]:
    """Return up to two shapes that match `expected` and result from dropping axes of length 1 from `actual`.

    Each shape maps to the axes that it keeps. A negative extent in `expected` matches any extent.
    """

    @cache
    def match_from_axis(axis: int, matched_count: int) -> dict[Shape, tuple[int, ...]]:
        """Return the matches of `actual[axis:]` against `expected[matched_count:]`."""
        if axis == len(actual):
            return {(): ()} if matched_count == len(expected) else {}
        matches = dict(match_from_axis(axis + 1, matched_count)) if actual[axis] == 1 else {}
        if matched_count < len(expected) and (expected[matched_count] < 0 or expected[matched_count] == actual[axis]):
            for shape, remaining_axes in match_from_axis(axis + 1, matched_count + 1).items():
                matches.setdefault((actual[axis], *shape), (axis, *remaining_axes))
        return dict(list(matches.items())[:2])

    return match_from_axis(0, 0)
