"""Draws labels in color over a rendered image."""

import colorsys
from functools import cache

import numpy as np
from PySide6.QtGui import QImage, QPainter

from slabcut.engine.types import Array

DEFAULT_LABEL_OPACITY = 0.4
_COLOR_COUNT = 1021  # a prime, so that labels that are multiples of 100 or 256 differ too
_GOLDEN_RATIO = 0.618033988749895
_SHADES = ((0.85, 1.0), (1.0, 0.8), (0.55, 1.0))


@cache
def _create_color_table() -> Array:
    """Return `_COLOR_COUNT` opaque ARGB colors. Consecutive ones differ widely in hue, and in saturation or value."""
    colors = [
        colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, *_SHADES[index % len(_SHADES)]) for index in range(_COLOR_COUNT)
    ]
    table: Array = 0xFF000000 + np.rint(np.array(colors) * 255).astype(np.int64) @ (65536, 256, 1)
    return table.astype(np.uint32)


def compute_label_colors(labels: Array) -> Array:
    """Return the ARGB color of each of the integer or Boolean `labels`. It is fixed, and transparent for 0."""
    colors: Array = _create_color_table()[labels.astype(np.int64, order="C") % _COLOR_COUNT]
    colors[labels == 0] = 0
    return colors


def paint_labels(image: QImage, labels: Array, opacity: float, *, upwards: bool) -> None:
    """Blend the colors of `labels` into `image` at `opacity`, with the nearest label for each pixel of `image`.

    Both cover the same area. If `upwards`, the first row of `labels` is the last one of `image`.
    """
    height, width = image.height(), image.width()
    for axis, size in enumerate((height, width)):
        if size != labels.shape[axis]:
            labels = labels.take((2 * np.arange(size) + 1) * labels.shape[axis] // (2 * size), axis)
    colors = compute_label_colors(labels[:: -1 if upwards else 1])
    with QPainter(image) as painter:
        painter.setOpacity(opacity)
        painter.drawImage(
            0, 0, QImage(colors.data, width, height, 4 * width, QImage.Format.Format_ARGB32_Premultiplied)
        )
