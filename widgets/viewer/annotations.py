"""Paints what explains an image: the ticks of its axes, a scale bar and the values of its pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QLineF, QPoint, QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QFont, QFontMetricsF, QImage, QPainter, QPixmap

from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.metadata import Spacing
from slabcut.engine.model.ticks import (
    Tick,
    compute_scale_bar,
    compute_ticks,
    get_pixel_spacing,
    get_tick_unit,
    has_tick_coordinates,
    select_coordinates,
)
from slabcut.engine.types import Array
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.viewport import Viewport

MIN_VALUE_CELL_PIXELS = 22
_TICK_LENGTH = 4
_MIN_SCALE_BAR_IMAGE_PIXELS = 120
_BACKDROP_COLOR = QColor(0, 0, 0, 140)


class Annotations(NamedTuple):
    """Which annotations a canvas paints."""

    ticks: bool = True
    scale_bar: bool = True
    pixel_values: bool = True


class Ruler(NamedTuple):
    """One axis of an image: the `coordinates` of the source axis, and the source `indices` that the image displays."""

    coordinates: CoordinateIndex | None
    """None if the ticks show the indices of the image."""
    indices: range

    @classmethod
    def from_indices(cls, coordinates: CoordinateIndex, indices: Sequence[int]) -> "Ruler":
        """Return the ruler for a range or a list of `indices` of an axis with `coordinates`. Nothing is read."""
        image_indices = range(len(indices))
        if not has_tick_coordinates(coordinates):
            return cls(None, image_indices)
        if isinstance(indices, range):
            return cls(coordinates, indices)
        return cls(select_coordinates(coordinates, indices), image_indices)

    @property
    def has_coordinates(self) -> bool:
        """True if the ticks show coordinates, and False if they show the indices of the image."""
        return has_tick_coordinates(self.coordinates)

    @property
    def spacing(self) -> Spacing | None:
        """The distance between the image's pixels along this axis, or None if it is unknown or not uniform."""
        return get_pixel_spacing(self.coordinates, self.indices.step)


def get_small_font(font: QFont) -> QFont:
    """Return `font` at the size of tick labels and pixel values."""
    small_font = QFont(font)
    small_font.setPointSizeF(max(6, font.pointSizeF() * 0.85))
    return small_font


def get_ruler_width(font: QFont) -> int:
    """Return the room that the ticks and labels of one axis need beside the image, in a widget with `font`."""
    return round(QFontMetricsF(get_small_font(font)).height()) + _TICK_LENGTH + 1


def _compute_ruler_ticks(ruler: Ruler, start: float, stop: float, pixel_length: float, font: QFont) -> list[Tick]:
    """Return the ticks of `ruler` for the image coordinates `start` to `stop`, in which pixel i spans i to i + 1.

    `pixel_length` is that span on the screen. The last label, which is `font` text, ends with the unit.
    """
    measure_text = QFontMetricsF(font).horizontalAdvance
    coordinates, first, step = ruler.coordinates, ruler.indices.start, ruler.indices.step
    low, high = sorted(first + (bound - 0.5) * step for bound in (start, stop))
    ticks = compute_ticks(coordinates, low, high, pixel_length, measure_text)
    if ticks and (unit := get_tick_unit(coordinates)):
        ticks[-1] = ticks[-1]._replace(label=f"{ticks[-1].label} {unit}")
    return [Tick((position - first) / step + 0.5, label) for position, label in ticks]


def compute_visible_ticks(
    viewport: Viewport, rulers: Sequence[Ruler], image_rect: QRectF, font: QFont
) -> list[list[Tick]]:
    """Return the ticks of each of `rulers` along `image_rect`, the visible image in a widget with `font`."""
    corners = viewport.to_data(image_rect.topLeft()), viewport.to_data(image_rect.bottomRight())
    bounds = map(sorted, zip(*corners, strict=True))
    return [
        _compute_ruler_ticks(ruler, start, stop, (stop - start) * scale, get_small_font(font))
        for ruler, (start, stop), scale in zip(rulers, bounds, viewport.scale, strict=False)
    ]


def render_rulers(
    viewport: Viewport, rulers: Sequence[Ruler], image_rect: QRectF, font: QFont, pixel_ratio: float
) -> list[tuple[QPoint, QPixmap]]:
    """Return the widget position and the pixmap of the row and column `rulers`, left of and below `image_rect`.

    `image_rect` is the visible image, in a widget with `font` and the device `pixel_ratio`.
    """
    width, metrics, strips = get_ruler_width(font), QFontMetricsF(get_small_font(font)), []
    for axis, ticks in enumerate(compute_visible_ticks(viewport, rulers, image_rect, font)):
        length = round(viewport.size[axis])
        pixmap = QPixmap((QSize(length, width) if axis else QSize(width, length)) * pixel_ratio)
        pixmap.setDevicePixelRatio(pixel_ratio)
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            painter.setFont(get_small_font(font))
            painter.setPen(get_color("muted"))
            # Both rulers run along the painter's x axis. That of the rows is rotated, with its labels above the ticks.
            tick_end, baseline = _TICK_LENGTH, _TICK_LENGTH + metrics.ascent()
            if axis == 0:
                painter.translate(width, length)
                painter.rotate(-90)
                tick_end, baseline = -_TICK_LENGTH, -_TICK_LENGTH - metrics.descent()
            previous_rect = QRectF()
            for position, label in reversed(ticks):
                point = viewport.to_screen(position, position)
                x, label_width = point.x() if axis else length - point.y(), metrics.horizontalAdvance(label)
                painter.drawLine(QLineF(x, 0, x, tick_end))
                label_rect = QRectF(max(0, min(x - label_width / 2, length - label_width)), 0, label_width + 4, 1)
                if not label_rect.intersects(previous_rect):  # the unit and the widget's edge can displace a label
                    painter.drawText(QPointF(label_rect.left(), baseline), label)
                    previous_rect = label_rect
        corner = QPoint(0, round(image_rect.bottom()) + 1) if axis else QPoint(round(image_rect.left()) - width - 1, 0)
        strips.append((corner, pixmap))
    return strips


def paint_scale_bar(painter: QPainter, viewport: Viewport, spacing: Spacing, image_rect: QRectF) -> None:
    """Paint a scale bar for columns that are `spacing` apart, in the lower right corner of `image_rect`."""
    if image_rect.width() < _MIN_SCALE_BAR_IMAGE_PIXELS or image_rect.height() < _MIN_SCALE_BAR_IMAGE_PIXELS / 2:
        return
    length, label = compute_scale_bar(spacing, min(160, image_rect.width() / 4) / viewport.scale[1])
    bar_width, metrics = length * viewport.scale[1], painter.fontMetrics()
    box = QRectF(0, 0, max(bar_width, metrics.horizontalAdvance(label)) + 12, metrics.height() + 12)
    box.moveBottomRight(image_rect.bottomRight() - QPointF(8, 8))
    painter.fillRect(box, _BACKDROP_COLOR)
    painter.fillRect(QRectF(box.center().x() - bar_width / 2, box.bottom() - 8, bar_width, 3), QColor("white"))
    painter.setPen(QColor("white"))
    painter.drawText(box.adjusted(0, 2, 0, 0), Qt.AlignmentFlag.AlignHCenter, label)


def format_pixel_values(values: Array) -> list[list[str]]:
    """Return the text of each pixel of the real image `values`: integers exactly, and a line for each channel."""
    format_number = "{:.5g}".format if values.dtype.kind == "f" else str
    return [["\n".join(map(format_number, pixel)) for pixel in row] for row in np.atleast_3d(values).tolist()]


def paint_pixel_values(painter: QPainter, rect: QRectF, texts: list[list[str]], image: QImage) -> None:
    """Paint `texts` in the cells of `image`, which is drawn in `rect`, unless the longest text overflows a cell."""
    font = get_small_font(painter.font())
    width, height = rect.width() / image.width(), rect.height() / image.height()
    lines = [line for row in texts for text in row for line in text.split("\n")]
    metrics, line_count = QFontMetricsF(font), texts[0][0].count("\n") + 1
    if metrics.horizontalAdvance(max(lines, key=len)) + 4 > width or metrics.height() * line_count > height:
        return
    painter.save()
    painter.setFont(font)
    for row, row_texts in enumerate(texts):
        for column, text in enumerate(row_texts):
            color = image.pixelColor(column, row)
            is_light = 0.3 * color.redF() + 0.59 * color.greenF() + 0.11 * color.blueF() > 0.5
            painter.setPen(QColor("black" if is_light else "white"))
            cell = QRectF(rect.left() + column * width, rect.top() + row * height, width, height)
            painter.drawText(cell, Qt.AlignmentFlag.AlignCenter, text)
    painter.restore()
