"""Describes how the axes of a linked array, such as labels or another camera, correspond to those of a main array."""

from typing import Literal, NamedTuple, TypeAlias

from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.types import Shape

LinkKind: TypeAlias = Literal["labels", "camera", "curves"]
AxisMap: TypeAlias = tuple[int | None, ...]
"""For each axis of a linked array, the axis of the main array that it follows, or None."""

MAX_CURVE_COUNT = 128
MAX_CURVE_VALUE_COUNT = 2**23


class RelatedArray(NamedTuple):
    """An array of the main array's file that can be linked as `kind`."""

    path: str
    kind: LinkKind
    axes: AxisMap
    is_default: bool
    """True if the array is linked without being asked for."""


def match_label_axes(shape: Shape, image_axes: ImageAxes, label_shape: Shape) -> AxisMap | None:
    """Return the axis of `shape` for each axis of `label_shape`, or None unless the labels cover `image_axes`.

    Axes are paired by length, in order, from the last one. The labels may lack axes, and their axes of length 1 are
    ignored. If they have fewer axes, the channel axis is left out.
    """
    is_smaller = sum(extent > 1 for extent in label_shape) < sum(extent > 1 for extent in shape)
    remaining_axes = (axis for axis in reversed(range(len(shape))) if not (is_smaller and axis == image_axes.channel))
    axes = tuple(
        None if extent == 1 else next((axis for axis in remaining_axes if shape[axis] == extent), None)
        for extent in reversed(label_shape)
    )[::-1]
    return axes if covers_image(axes, image_axes, label_shape) else None


def covers_image(axes: AxisMap, image_axes: ImageAxes, label_shape: Shape) -> bool:
    """Return True if `axes` has both `image_axes`, and an entry for each axis of `label_shape` longer than 1."""
    is_complete = all(axis is not None or extent == 1 for axis, extent in zip(axes, label_shape, strict=True))
    return is_complete and image_axes.rows is not None and set(image_axes.plane_axes) <= set(axes)


def can_plot_curves(shape: Shape) -> bool:
    """Return True if an array of `shape`, frames or frames by values, is small enough to plot as curves."""
    curve_count = shape[1] if len(shape) == 2 else 1
    return (
        len(shape) in (1, 2) and curve_count <= MAX_CURVE_COUNT and 0 < shape[0] * curve_count <= MAX_CURVE_VALUE_COUNT
    )
