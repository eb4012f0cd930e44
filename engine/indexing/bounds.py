"""Computes the bounds of the slice operator exactly as DALI does, including its floating-point precision."""

import math

import numpy as np

from slabcut.engine.errors import SlabcutError

OUT_OF_BOUNDS_POLICIES = ("error", "trim_to_shape", "pad")


def round_to_float32(value: float) -> float:
    """Return `value` rounded to float32. An overflow gives infinity."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _multiply_float32(fraction: float, extent: int) -> float:
    """Return `fraction * extent` as float32 arithmetic computes it."""
    # The float64 product of two float32 values is exact, so it is rounded only once.
    return round_to_float32(round_to_float32(fraction) * round_to_float32(extent))


def compute_named_bounds(extent: int, axis_name: str, arguments: dict[str, float]) -> tuple[int, int]:
    """Return the begin and end of a slice on an axis of `extent` elements. They may be out of bounds.

    `arguments` has at most one of "start" and "rel_start", and at most one of "end", "rel_end", "shape" and
    "rel_shape". `axis_name` is for error messages. A "rel_" value is a fraction of `extent`. Raise SlabcutError for a
    negative size, or bounds that are reversed or overflow int64.
    """
    for name in ("shape", "rel_shape"):
        if arguments.get(name, 0) < 0:
            raise SlabcutError(f"{name} is {arguments[name]} on {axis_name}, and cannot be negative.")
    begin = _multiply_float32(arguments["rel_start"], extent) if "rel_start" in arguments else arguments.get("start", 0)
    if "rel_end" in arguments:
        end = _multiply_float32(arguments["rel_end"], extent)
    elif "shape" in arguments:
        end = begin + arguments["shape"]
    elif "rel_shape" in arguments and "rel_start" in arguments:
        end = (round_to_float32(arguments["rel_start"]) + round_to_float32(arguments["rel_shape"])) * extent
    elif "rel_shape" in arguments:
        end = begin + _multiply_float32(arguments["rel_shape"], extent)
    else:
        end = arguments.get("end", extent)
    return _round_bounds(begin, end, axis_name)


def compute_positional_bounds(
    extent: int, axis_name: str, anchor: float, size: float, is_anchor_relative: bool, is_size_relative: bool
) -> tuple[int, int]:
    """Return the begin and end of a slice from `anchor` and `size`. A relative one is a fraction of `extent`.

    Both are rounded. Raise SlabcutError, naming `axis_name`, if they are reversed or overflow int64.
    """
    begin = anchor * extent if is_anchor_relative else anchor
    if is_anchor_relative and is_size_relative:
        return _round_bounds(begin, (anchor + size) * extent, axis_name)
    return _round_bounds(begin, begin + (size * extent if is_size_relative else size), axis_name)


def _round_bounds(begin: float, end: float, axis_name: str) -> tuple[int, int]:
    """Return `begin` and `end` rounded half away from zero.

    Raise SlabcutError, naming `axis_name`, if they are reversed or overflow int64.
    """
    if not all(-(2**63) <= value < 2**63 for value in (begin, end)):
        raise SlabcutError(f"The slice of {axis_name} runs from {begin} to {end}, which 64-bit integers cannot hold.")
    if end < begin:
        raise SlabcutError(f"The slice of {axis_name} ends at {end:.10g}, before its start at {begin:.10g}.")
    return _round_half_away_from_zero(begin), _round_half_away_from_zero(end)


def _round_half_away_from_zero(value: float) -> int:
    integer_part = math.trunc(value)
    return integer_part + (value - integer_part >= 0.5) - (value - integer_part <= -0.5)


def apply_policy(bounds: tuple[int, int], extent: int, axis_name: str, policy: str) -> tuple[int, int]:
    """Return `bounds`, a begin and an end, under the out-of-bounds `policy` for an axis of `extent` elements.

    "trim_to_shape" clamps them and "pad" keeps them. "error" raises SlabcutError, naming `axis_name`, if they exceed
    the axis.
    """
    begin, end = bounds
    if policy == "trim_to_shape":
        return min(max(begin, 0), extent), min(max(end, 0), extent)
    if policy == "error" and (begin < 0 or end > extent):
        raise SlabcutError(
            f"The slice {begin}:{end} is outside {axis_name}, which has {extent:,} elements. "
            "Move it, or set the out-of-bounds policy to pad or trim_to_shape."
        )
    return bounds
