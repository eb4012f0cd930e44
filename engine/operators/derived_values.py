"""Prepares the input of a computed source, and derives the no-data value and the attributes of its result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.computed import ComputedSource, list_computed_sources
from slabcut.engine.execution.reduction.inputs import ValidatedInput
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_dtype
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import NO_DATA_ATTRIBUTES, SCALING_ATTRIBUTES, VALID_RANGE_ATTRIBUTES, Attributes
from slabcut.engine.model.validity import Validity
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.operators.scaling import PhysicalSource, get_physical_error, replace_source
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import MAX_RANK, DType

MAX_COMPUTED_STEPS = 32  # a read recurses through each


def prepare_input(expression: ArrayExpression, operator_name: str, keeps_scaling: bool = False) -> ArrayExpression:
    """Return `expression` in source order with its removed axes, and with physical values if it is scaled.

    With `keeps_scaling`, values with one factor and offset stay as stored. Raise SlabcutError, naming `operator_name`,
    for values that are not numbers, or whose scaling cannot be applied.
    """
    metadata = expression.source.metadata
    if expression.dtype.kind not in "biufc":
        raise SlabcutError(f"{operator_name} needs numbers, but the values have type {format_dtype(expression.dtype)}.")
    if len(expression.ranges) > MAX_RANK:
        raise SlabcutError(f"{operator_name} supports at most {MAX_RANK} axes, including those that were removed.")
    if len(list_computed_sources(expression)) >= MAX_COMPUTED_STEPS:
        raise SlabcutError(f"A view can have at most {MAX_COMPUTED_STEPS} mask, bin, resize and reduce steps.")
    scaling, is_rescaled = metadata.scaling, any(cast.rule == "scale" for cast in expression.casts)
    is_linear = scaling and scaling.is_uniform and not scaling.is_unsigned
    if not (expression.has_explicit_value_mode or is_rescaled or (keeps_scaling and is_linear)):
        if error := get_physical_error(metadata):
            raise SlabcutError(
                f"{operator_name} needs physical values, and {metadata.name} has none: {error}. "
                'To use the stored values, apply with_values("stored") first.'
            )
        if scaling and (scaling.is_unsigned or not scaling.is_identity):
            if any(cast.rule != "exact" for cast in expression.casts):
                raise SlabcutError(f"{operator_name} uses physical values, so it must precede a cast that clips.")
            expression = replace_source(expression, PhysicalSource(expression.source))
    letters = {**expression.removed_letters, **dict(zip(expression.axis_order, expression.layout, strict=False))}
    axis_order = tuple(range(len(expression.ranges)))
    layout = Layout("".join(letters.get(axis, UNKNOWN_LETTER) for axis in axis_order) if letters else "")
    return replace(expression, axis_order=axis_order, layout=layout, removed_letters={})


def select_result(source: ComputedSource, expression: ArrayExpression) -> ArrayExpression:
    """Return all of `source`, with the axis order and the labels of `expression`, which it is computed from."""
    return replace(
        ArrayExpression.from_source(source),
        axis_order=expression.axis_order,
        layout=expression.layout,
        removed_letters=expression.removed_letters,
        has_explicit_value_mode=expression.has_explicit_value_mode and source.metadata.scaling is not None,
    )


def choose_no_data(
    validated_input: ValidatedInput, dtype: DType, is_sum: bool = False, has_mask: bool = False
) -> tuple[Any, bool]:
    """Return the value that marks invalid results of `dtype`, or None, and whether a valid result may equal it.

    Floats use NaN. Integers use a value that is invalid in `validated_input`. If there is none, or if `is_sum` is True,
    they use the largest unsigned or the lowest signed value. `has_mask` is True if the result only masks further
    elements, so that floats keep their no-data value.
    """
    if not (validated_input.can_be_invalid or has_mask):
        return None, False
    if has_mask and dtype.kind in "fc" and validated_input.expression.no_data is not None:
        return dtype.type(validated_input.expression.no_data), False  # unmasked elements keep that value too
    if dtype.kind not in "iu":
        return (None, True) if dtype.kind == "b" else (dtype.type(np.nan), False)
    limits = np.iinfo(dtype)
    extremes = (limits.max, limits.min) if dtype.kind == "u" else (limits.min, limits.max)
    validity = validated_input.validity
    if validity and not is_sum:
        for candidate in (*validity.missing, *validity.gaps, *extremes):
            if (value := cast_exactly(candidate, dtype)) is not None and validity.find_invalid(value)[0]:
                return value[0], False
    return dtype.type(extremes[0]), not is_sum


def derive_values(
    geometry: ArrayMetadata,
    validated_input: ValidatedInput,
    dtype: DType,
    no_data: Any,
    keeps_range: bool,
    keeps_scaling: bool = False,
    update_attributes: Callable[[dict[str, Any]], None] = lambda _: None,
) -> ArrayMetadata:
    """Return `geometry` for results of `dtype` that are computed from `validated_input`, and `no_data` where invalid.

    `keeps_range` is True if the input's rules for invalid values still apply, and `keeps_scaling` if its scaling does.
    `update_attributes` makes further changes to the attributes in place.
    """
    expression = validated_input.expression
    input_metadata = expression.source.metadata
    keeps_scaling &= all(cast.rule != "scale" for cast in expression.casts)
    if validated_input.validity is None:
        validity, no_data = expression.validity, expression.no_data
    elif keeps_range:
        validity = validated_input.validity
    else:
        sentinels = (int(no_data),) if no_data is not None and dtype.kind in "iu" else ()
        # A cast to a float type turns gaps into NaN, and keeps a fill value.
        gaps = sentinels if validated_input.validity.gaps or input_metadata.mask else ()
        validity = Validity(sentinels, gaps=gaps, follows_cf=input_metadata.validity.follows_cf)
    metadata = replace(
        geometry,
        dtype=dtype,
        no_data=no_data,
        validity=validity,
        mask=None,
        scaling=input_metadata.scaling if keeps_scaling else None,
        physical_error=input_metadata.physical_error if keeps_scaling else "",
        find_late_physical_error=input_metadata.find_late_physical_error if keeps_scaling else str,
    )
    keeps_encoding = keeps_range and not expression.casts
    return replace(
        metadata, read_attributes=partial(_read_attributes, input_metadata, metadata, keeps_encoding, update_attributes)
    )


def _read_attributes(
    input_metadata: ArrayMetadata,
    metadata: ArrayMetadata,
    keeps_encoding: bool,
    update_attributes: Callable[[dict[str, Any]], None],
) -> Attributes:
    """Return the attributes of `input_metadata` for the result that `metadata` describes. Dropped ones are None."""
    attributes = dict(input_metadata.read_attributes())
    has_no_data_attribute = any(attributes.get(key) is not None for key in NO_DATA_ATTRIBUTES)
    # A float result keeps the declared fill values only if it uses the same one.
    if not (keeps_encoding and (metadata.dtype.kind in "biu" or str(metadata.no_data) == str(input_metadata.no_data))):
        attributes = {key: value for key, value in attributes.items() if key not in NO_DATA_ATTRIBUTES}
    dropped_keys = [*VALID_RANGE_ATTRIBUTES] * (not keeps_encoding)
    dropped_keys += [*SCALING_ATTRIBUTES, "units"] * bool(input_metadata.scaling and not metadata.scaling)
    if input_metadata.scaling and input_metadata.scaling.is_identity:
        dropped_keys = [key for key in dropped_keys if key != "units"]
    attributes |= {key: None for key in dropped_keys if key in attributes}
    if not keeps_encoding:  # after a cast, the rules that still hold are declared in the new type
        validity = metadata.validity
        missing_values = [value for value in validity.missing if value != metadata.no_data]
        rules = {"valid_min": [validity.minimum], "valid_max": [validity.maximum], "missing_value": missing_values}
        attributes |= {
            key: np.array(values).astype(metadata.dtype)
            for key, values in rules.items()
            if values and None not in values
        }
    is_nan = metadata.no_data is not None and np.isnan(metadata.no_data)
    needs_declaration = has_no_data_attribute or not (is_nan or metadata.dtype.kind == "b")
    if metadata.no_data is not None and needs_declaration and attributes.get("_FillValue") is None:
        attributes["_FillValue"] = metadata.no_data
    update_attributes(attributes)
    return attributes
