"""Validates and converts the JSON arguments that several operators share."""

from collections.abc import Collection
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.layout import Layout
from slabcut.engine.types import DType


def to_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, an empty list if it is None, or else `[value]`."""
    return [] if value is None else value if isinstance(value, list) else [value]


def to_number_list(value: Any, name: str) -> list[int | float]:
    """Return `value` (None, a scalar or a list) as a list of numbers, converting "nan", "inf" and "-inf".

    Raise UsageError, naming the argument `name`, for any other item.
    """
    items = [float(item) if item in ("nan", "inf", "-inf") else item for item in to_list(value)]
    for item in items:
        if not isinstance(item, int | float) or (isinstance(item, int) and abs(item) >= 2**1000):
            raise UsageError(f"`{name}` must be numbers; got {repr(item)[:80]}.")
    return items


def to_integer_list(value: Any, name: str) -> list[int]:
    """Return `value` (None, a scalar or a list) as a list of ints, accepting floats such as 2.0.

    Raise UsageError, naming the argument `name`, for any other item, including a bool.
    """
    items = to_number_list(value, name)
    for item in items:
        if isinstance(item, bool) or (isinstance(item, float) and not item.is_integer()):
            raise UsageError(f"`{name}` must be integers; got {item}.")
    return [int(item) for item in items]


def parse_choice(value: Any, choices: Collection[str], name: str) -> str:
    """Return `value` stripped and in lowercase. Raise UsageError, naming the argument `name`, if not in `choices`."""
    normalized_value = value.strip().lower() if isinstance(value, str) else None
    if normalized_value not in choices:
        raise UsageError(f"`{name}` must be one of {', '.join(choices)}; got {value!r}.")
    return str(normalized_value)


def parse_numeric_dtype(value: Any) -> DType:
    """Return the numeric dtype for `value`: a type, or a NumPy name such as "uint16", "UINT16" or "<u2".

    Raise UsageError unless it is a Boolean, integer, float or complex type.
    """
    if isinstance(value, str):
        value = value.strip()
        value = value.lower() if sum(map(str.isalpha, value)) > 2 else value  # type codes are case-sensitive
    try:
        dtype: DType | None = None if value is None or isinstance(value, list) else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "biufc":
        raise UsageError(f"`dtype` must be a numeric type, such as uint8, int32 or float32; got {value!r}.")
    return dtype


def resolve_axes(expression: ArrayExpression, axes: Any, axis_names: Any, operator_name: str) -> list[int]:
    """Return the non-negative indices of `axes` (numbers) or `axis_names` (layout letters), in the given order.

    Raise UsageError, naming `operator_name`, unless exactly one of the two is given, and SlabcutError for an axis that
    is repeated or that `expression` lacks.
    """
    if axes is not None and axis_names is not None:
        raise UsageError(f"{operator_name} takes `axes` or `axis_names`, not both.")
    if axes is None and axis_names is None:
        raise UsageError(
            f"{operator_name} needs to know which axes: give `axes` (numbers) or `axis_names` (layout letters)."
        )
    if axes is None:
        axis_indices = list(expression.layout.dim_indices(Layout(axis_names)))
    else:
        axis_indices = to_integer_list(axes, "axes")
        for axis in axis_indices:
            if not -expression.ndim <= axis < expression.ndim:
                raise SlabcutError(f"There is no axis {axis}: the data has {expression.ndim} axes.")
        axis_indices = [axis % expression.ndim for axis in axis_indices]
    for index, axis in enumerate(axis_indices):
        if axis in axis_indices[:index]:
            raise SlabcutError(f"{operator_name} is given {expression.format_axis_name(axis)} twice.")
    return axis_indices
