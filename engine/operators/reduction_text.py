"""Parses and formats the arguments of `bin`, `resize`, `reduce` and `mask` as users type them. It needs no NumPy."""

import os
import re
from collections.abc import Mapping
from typing import Any

from slabcut.engine.errors import UsageError
from slabcut.engine.indexing.text_input import normalize_text, strip_delimiters

_AXIS_NUMBER_PATTERN = re.compile(r"[-+]?[0-9]{1,9}")


def _parse_axis(text: str) -> int | str:
    """Return the stripped `text` as an axis number, or else as a letter or name."""
    return int(text) if _AXIS_NUMBER_PATTERN.fullmatch(text := text.strip()) else text


def parse_axis_values(text: str, example: str) -> tuple[list[int | str], list[int]]:
    """Return the axes and the integers of `text` such as "H=2, W=2" or "1=2 2=2".

    Raise UsageError, which shows the `example`, for any other text.
    """
    text = strip_delimiters(text)
    # Names may contain spaces, so a space separates only after a value.
    terms = re.split(r"[,;]|(?<==)(\s*[0-9]+)\s+(?=[^\s,;])", text)
    terms = [term + (value or "") for term, value in zip(terms[::2], [*terms[1::2], None], strict=True)]
    axes, values = [], []
    for term in filter(str.strip, terms):
        axis, _, value = map(str.strip, term.partition("="))
        if not axis or not _AXIS_NUMBER_PATTERN.fullmatch(value):
            raise UsageError(f"{term.strip()[:80]!r} is not an axis with an integer, as in {example}.")
        axes.append(_parse_axis(axis))
        values.append(int(value))
    if not axes:
        raise UsageError(f"needs axes with integers, as in {example}.")
    return axes, values


def format_axis_values(axes: Any, values: Any) -> str:
    """Return the text for `parse_axis_values`, or "" unless `axes` and `values` are lists."""
    if not (isinstance(axes, list) and isinstance(values, list)):
        return ""
    return ",".join(f"{axis}={value}" for axis, value in zip(axes, values, strict=False))


def merge_axis_values(axes: Any, values: Any, values_by_axis: Mapping[str, int]) -> tuple[Any, Any]:
    """Return the keys and the values of `values_by_axis` as lists, or `axes` and `values` if it is empty.

    Raise UsageError if both forms are given.
    """
    if not values_by_axis:
        return axes, values
    if axes is not None or values is not None:
        raise UsageError(f"Give `axes` with their values, or keywords such as {next(iter(values_by_axis))}=, not both.")
    return list(values_by_axis), list(values_by_axis.values())


def parse_reduction(text: str) -> dict[str, Any]:
    """Return the arguments of `reduce` for `text` such as "max:Z", "mean:lat,lon" or "sum:1,2"."""
    method, _, axes_text = map(str.strip, normalize_text(text).strip("\"'").partition(":"))
    if not method or not (axes_text := strip_delimiters(axes_text)):
        raise UsageError(f"needs a method and axes, as in max:Z or mean:H,W; got {text[:80]!r}.")
    axes = [_parse_axis(axis) for axis in axes_text.split(",") if axis.strip()]
    has_numbers = any(isinstance(axis, int) for axis in axes)
    return {"method": method, "axes": axes} if has_numbers else {"method": method, "axis_names": axes_text}


def parse_mask(text: str) -> str:
    """Return the mask `text` with an absolute FILE, so that other processes find it. A bare file gets "::"."""
    file, separator, path = text.strip().partition("::")
    if file and (separator or (os.path.splitext(file)[1] and os.path.exists(file))):
        return f"{os.path.abspath(os.path.expanduser(file.strip()))}::{path.strip()}"
    return path if separator else file
