"""The axis letters, calibration and channels of an image in the Open Microscopy Environment (OME)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.metadata import find_spatial_axes
from slabcut.engine.model.units import Unit, parse_length_unit, parse_time_unit
from slabcut.engine.operators.result_axes import ResultAxis, UniformGrid, compute_result_axes
from slabcut.engine.types import Array

_OME_LETTER_TABLE = str.maketrans("FDHW", "TZYX")
_MAX_INTERVAL_JITTER = 0.1  # as a fraction of the mean interval


class Channel(NamedTuple):
    """The `name` of a channel and its `color` as "#rrggbb". Either is "" if it is unknown."""

    name: str
    color: str


def get_ome_letters(expression: ArrayExpression) -> str:
    """Return the layout of `expression` with F, D, H and W replaced by T, Z, Y and X. Two unlabeled axes are YX."""
    return expression.layout.roles.translate(_OME_LETTER_TABLE) or "YX" * (expression.ndim == 2)


def parse_ome_unit(text: str, letter: str) -> Unit | None:
    """Return the unit that `text` names, or None if it is unknown or invalid for the OME axis `letter`."""
    return parse_time_unit(text) if letter == "T" else None if letter == "C" else parse_length_unit(text)


def find_ome_grid(axis: ResultAxis, letter: str) -> UniformGrid | None:
    """Return the grid of `axis` as the OME axis `letter`, or None. Time stamps that jitter have their mean interval."""
    if letter == "C":
        return None
    if axis.grid or letter != "T" or axis.source is None or axis.dtype.kind not in "iuf" or not axis.indices:
        return axis.grid
    return find_mean_grid(np.concatenate([values for _, values in axis.iter_coordinate_blocks()]))


def find_mean_grid(times: Sequence[float] | Array) -> UniformGrid | None:
    """Return the first of `times` and their mean interval, or None unless every interval is close to that."""
    with np.errstate(all="ignore"):
        intervals = np.diff(np.asarray(times, "f8"))
        interval = float(f"{intervals.mean():.12g}") if intervals.size else 0
        is_regular = interval and np.all(np.abs(intervals - interval) <= _MAX_INTERVAL_JITTER * abs(interval))
    return UniformGrid(float(times[0]), interval) if is_regular else None


def list_channels(expression: ArrayExpression) -> list[Channel]:
    """Return the channels of `expression`, or [] if none has a name or a color. A squeezed channel axis gives one."""
    axes, source_axes = compute_result_axes(expression), expression.source.metadata.axes
    squeezed_axes = (index for index in range(len(axes)) if index not in expression.axis_order)
    axis_index = next((index for index in (*expression.axis_order, *squeezed_axes) if axes[index].letter == "C"), None)
    if axis_index is None:
        return []
    axis, colors = axes[axis_index], dict(enumerate(source_axes[axis_index].colors if source_axes[axis_index:] else ()))
    has_names = axis.source is not None and axis.dtype.hasobject
    names = (str(name) for _, values in axis.iter_coordinate_blocks() for name in values)
    pairs = zip(names if has_names else itertools.repeat(""), axis.indices if has_names or colors else (), strict=False)
    channels = [Channel(name, colors.get(index, "")) for name, index in pairs]
    return channels if any(map(any, channels)) else []


def get_unsupported_layout_reason(expression: ArrayExpression, format_name: str) -> str | None:
    """Return why the axes of `expression`, in any order, are not those of an OME image, or None if they are."""
    letters = get_ome_letters(expression)
    if not letters and 2 < expression.ndim <= 5:
        example = "TZCYX" if find_spatial_axes("", expression.shape) == [1, 3, 4] else "TCZYX"[-expression.ndim :]
        return f"{format_name} needs to know what each axis is. Give a layout, such as {example}."
    if not {*"YX"} <= set(letters) <= {*"TCZYX"} or len(set(letters)) < len(letters):
        actual_layout = escape_text(expression.layout) or f"{expression.ndim} unlabeled"
        return (
            f"{format_name} needs the axes Y and X, and no others but one each of T, C and Z; the result has "
            f"{actual_layout}."
        )
    return None


def format_axis_order_error(expression: ArrayExpression, format_name: str, order: str) -> str:
    """Return the message that `format_name` needs the axes of `expression` in the OME letter order `order`."""
    letters = get_ome_letters(expression)
    expected_layout = "".join(expression.layout[letters.index(letter)] for letter in order if letter in letters)
    return f"{format_name} needs the axes in the order {expected_layout}, not {expression.layout}. Transpose them."
