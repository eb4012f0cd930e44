"""Converts values to another dtype by one of three rules: exact, clip or scale."""

from functools import lru_cache
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.types import Array, DType, get_subview

CAST_RULES = ("exact", "clip", "scale")

_BLOCK_BYTES = 2**19  # the temporary arrays of a block fit in the CPU cache


class InexactCastError(SlabcutError):
    """The "exact" rule met a `value` that the target dtype cannot represent."""

    def __init__(self, value: Any, dtype: DType) -> None:
        """Build the message that `value` does not fit `dtype` and suggests "clip" or "scale", and store `value`."""
        super().__init__(
            f"The value {value} does not fit {dtype.name} exactly. Cast with 'clip' to round and saturate, "
            "or with 'scale' to map the range."
        )
        self.value = value


_REAL_FIELD_NAMES = ("real", "realFloat", "realFloatHalfEven", "realFloatHalfOdd")


def convert_into(
    values: Array, out: Array, rule: str, scale_range: tuple[float, float] | None = None, gaps: tuple[int, ...] = ()
) -> None:
    """Write `values` to `out`, converted to its dtype by `rule`.

    "exact" raises `InexactCastError` for a value that does not fit, "clip" rounds and saturates, and "scale" maps
    `scale_range` onto the range of an integer type, or onto 0 to 1. Elements that equal one of `gaps` become NaN, which
    requires a floating-point `out`. Large inputs are converted block by block, since the temporary arrays are many
    times the size of the input.
    """
    if rule != "scale" and not gaps and _is_lossless_cast(values.dtype, out.dtype):
        with np.errstate(all="ignore"):
            out[...] = values
    elif values.nbytes > _BLOCK_BYTES:
        block_shape = grow_block_shape((1,) * values.ndim, values.shape, values.itemsize, _BLOCK_BYTES)
        for slices in iter_blocks(values.shape, block_shape):
            convert_into(get_subview(values, slices), get_subview(out, slices), rule, scale_range, gaps)
    elif gaps and (is_gap := Validity(gaps=gaps).find_invalid(values)).any():
        # The gap value itself need not fit the target type, so it is kept out of the exactness check.
        out[...] = convert_values(np.where(is_gap, 0, values), out.dtype, rule, scale_range)
        out[is_gap] = np.nan
    else:
        out[...] = convert_values(values, out.dtype, rule, scale_range)


def convert_values(values: Array, dtype: DType, rule: str, scale_range: tuple[float, float] | None = None) -> Array:
    """Return `values` converted to `dtype` by `rule`.

    "exact" raises `InexactCastError` if a value would change, apart from rounding between float types. "clip" rounds
    and saturates. "scale" maps `scale_range` onto the range of an integer `dtype`, or onto 0 to 1 for a float one.
    """
    with np.errstate(all="ignore"):
        if rule == "scale":
            assert scale_range is not None
            if values.dtype.kind in "iu" and values.itemsize <= 2 and values.size >= 2**14:
                table = _create_scale_table(values.dtype, dtype, *scale_range)
                return table.take(values.view(f"u{values.itemsize}"), mode="wrap")
            return _scale_values(values, dtype, *scale_range)
        if _is_lossless_cast(values.dtype, dtype):
            return values.astype(dtype)
        if dtype.kind == "c" and values.dtype.kind == "c":
            component_dtype = np.finfo(dtype).dtype
            result = convert_values(values.real, component_dtype, rule).astype(dtype)
            result.imag = convert_values(values.imag, component_dtype, rule)
            return result
        if _is_in_integer_range(values, dtype):
            if values.dtype.kind != "f":
                return values.astype(dtype)
            rounded = np.rint(values)
            if rule == "clip" or (rounded == values).all():
                return np.asarray(rounded, dtype)
        result = _clip_values(values, dtype)
        if rule == "exact":
            changed_mask = _compute_changed_mask(values, result)
            if changed_mask.any():
                raise InexactCastError(values[changed_mask].flat[0], dtype)
        return result


@lru_cache(maxsize=64)
def _is_lossless_cast(source: DType, target: DType) -> bool:
    """Return True if `target` represents every value of `source` exactly."""
    # NumPy calls int64 to float64 safe, although it rounds above 2**53.
    if source.kind in "iu" and target.kind in "fc":
        return 8 * source.itemsize <= np.finfo(target).nmant + 1
    return bool(np.can_cast(source, target, "safe"))


def _is_in_integer_range(values: Array, dtype: DType) -> bool:
    """Return True if `dtype` is an integer type whose range contains all `values`.

    NaN is outside every range. Empty, complex, float16 and long double `values` always give False.
    """
    if dtype.kind not in "iu" or values.dtype.char in "egG" or values.dtype.kind == "c" or not values.size:
        return False
    low, high = _get_integer_limits(dtype)
    return bool(low <= values.min().item() and values.max().item() <= high)


def _get_integer_limits(dtype: DType) -> tuple[int, int]:
    """Return the minimum and maximum of the integer `dtype`, or (0, 1) for bool."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _clip_values(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype`, rounded and saturated to its range. For an integer `dtype`, NaN becomes 0."""
    if dtype.kind in "fc":
        result = values.astype(dtype)
        overflow_mask = np.isinf(result) & np.isfinite(values)
        if overflow_mask.any():
            result[overflow_mask] = np.where(values[overflow_mask] > 0, np.finfo(dtype).max, np.finfo(dtype).min)
        return result
    low, high = _get_integer_limits(dtype)
    if values.dtype.kind != "f":
        source_low, source_high = _get_integer_limits(values.dtype)
        return np.asarray(np.clip(values, max(low, source_low), min(high, source_high))).astype(dtype)
    rounded = np.asarray(np.rint(values, dtype=np.result_type(values.dtype, np.float32)))
    # `high + 1` is a power of two, so a float holds it exactly; `high` itself may round up and out of range.
    above_range_mask = rounded >= float(high + 1)
    rounded[above_range_mask | np.isnan(rounded)] = 0
    result = np.asarray(np.maximum(rounded, float(low))).astype(dtype)
    result[above_range_mask] = high
    return result


def _compute_changed_mask(values: Array, result: Array) -> Array:
    """Return a mask of the elements where the cast `result` differs from `values`.

    Between float types, only overflow counts as a change.
    """
    result = result.real
    if values.dtype.kind == "f" and result.dtype.kind == "f":
        changed_mask = np.isfinite(values) & np.isinf(values.astype(result.dtype))
    elif values.dtype.kind == "f":
        promoted = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        changed_mask = (result != promoted) | (promoted >= float(_get_integer_limits(result.dtype)[1] + 1))
    elif result.dtype.kind == "f":
        round_trip = _clip_values(result, values.dtype)
        changed_mask = (round_trip != values) | _compute_changed_mask(result, round_trip)
    else:
        changed_mask = result != values
    return np.asarray(changed_mask)


@lru_cache(maxsize=8)
def _create_scale_table(source: DType, target: DType, low: float, high: float) -> Array:
    """Return a lookup table that scales `low` to `high` onto the range of `target`, or 0 to 1 for a float type.

    It is indexed by the unsigned bit pattern of a value of the 8-bit or 16-bit integer type `source`.
    """
    return _scale_values(np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source), target, low, high)


def _scale_values(values: Array, dtype: DType, low: float, high: float) -> Array:
    """Map `low` to `high` linearly onto the range of an integer `dtype`, or 0 to 1 for a float one, and clip."""
    promoted = np.asarray(values, np.result_type(values.dtype, np.float64))
    # The terms are halved because `high - low` can overflow float64.
    fraction = np.asarray(np.clip((promoted / 2 - low / 2) / ((high / 2 - low / 2) or np.inf), 0, 1))
    if dtype.kind in "fc":
        return fraction.astype(dtype)
    target_low, target_high = _get_integer_limits(dtype)
    scaled = np.nan_to_num(fraction) * float(target_high - target_low) + float(target_low)
    return _clip_values(np.asarray(scaled), dtype)


def find_complex_dtype(dtype: DType) -> DType | None:
    """Return the complex type with the bytes of `dtype`, or None unless it is MATLAB's or Velox's pair of floats."""
    names = dtype.names or ()
    if len(names) != 2 or names[0] not in _REAL_FIELD_NAMES or names[1] != names[0].replace("real", "imag"):
        return None
    part_dtype = dtype[0]
    is_packed_pair = dtype == np.dtype([(name, part_dtype) for name in names])
    is_complex = is_packed_pair and part_dtype.kind == "f" and part_dtype.itemsize in (4, 8)
    return np.dtype(f"{part_dtype.byteorder}c{dtype.itemsize}") if is_complex else None
