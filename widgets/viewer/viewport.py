"""The mapping between image coordinates and widget coordinates."""

import math
from dataclasses import dataclass, replace

from PySide6.QtCore import QMarginsF, QPointF, QRectF, QSizeF

from slabcut.widgets.viewer.roi import Point, Region

_MAX_SCALE = 400


@dataclass(frozen=True)
class Viewport:
    """An immutable zoom and pan state: the image point `center` is at the middle of a widget of `size`.

    All pairs are in (row, column) order, so `size` is (height, width).
    """

    center: Point
    scale: Point
    """Screen pixels per row and per column."""
    size: Point
    upwards: bool = False
    """Whether row 0 is at the bottom."""

    @classmethod
    def from_region(cls, region: Region, size: QSizeF, margins: QMarginsF, aspect: float | None) -> "Viewport":
        """Return a viewport that fits `region` into a widget of `size`, within `margins` in screen pixels.

        `aspect` is the height-to-width ratio of an image pixel. None stretches the region to fill the widget.
        """
        (top, bottom), (left, right) = region
        available_size = size.shrunkBy(margins)
        row_scale = max(1.0, available_size.height()) / max(1, bottom - top)
        column_scale = max(1.0, available_size.width()) / max(1, right - left)
        if aspect is not None:
            column_scale = min(column_scale, row_scale / aspect)
            row_scale = column_scale * aspect
        return cls(((top + bottom) / 2, (left + right) / 2), (row_scale, column_scale), (size.height(), size.width()))

    @property
    def _row_height(self) -> float:
        """Screen pixels per row, negative if row 0 is at the bottom."""
        return -self.scale[0] if self.upwards else self.scale[0]

    def to_screen(self, row: float, column: float) -> QPointF:
        """Convert the image coordinates `row` and `column` to a widget position."""
        return QPointF(
            (column - self.center[1]) * self.scale[1] + self.size[1] / 2,
            (row - self.center[0]) * self._row_height + self.size[0] / 2,
        )

    def to_data(self, point: QPointF) -> Point:
        """Convert the widget position `point` to fractional `(row, column)` image coordinates."""
        return (
            (point.y() - self.size[0] / 2) / self._row_height + self.center[0],
            (point.x() - self.size[1] / 2) / self.scale[1] + self.center[1],
        )

    def to_screen_rect(self, region: Region) -> QRectF:
        """Convert `region` from image coordinates to a rectangle in widget coordinates."""
        top, bottom = region.rows[:: -1 if self.upwards else 1]
        return QRectF(self.to_screen(top, region.columns[0]), self.to_screen(bottom, region.columns[1]))

    def get_visible_range(self, axis: int, extent: int) -> range:
        """Return the indices below `extent` that are at least partly visible on `axis` (0: rows, 1: columns)."""
        half_span = self.size[axis] / 2 / self.scale[axis]
        return range(
            max(0, math.floor(self.center[axis] - half_span)), min(extent, math.ceil(self.center[axis] + half_span))
        )

    def pan_to(self, anchor: Point, screen_point: QPointF) -> "Viewport":
        """Return a viewport panned so that the image point `anchor` is at `screen_point`."""
        data_point = self.to_data(screen_point)
        return replace(
            self, center=(self.center[0] + anchor[0] - data_point[0], self.center[1] + anchor[1] - data_point[1])
        )

    def zoom_by(self, factor: float, screen_point: QPointF) -> "Viewport":
        """Return a viewport zoomed by `factor` around `screen_point`, limited by `_MAX_SCALE`."""
        factor = min(factor, max(1.0, _MAX_SCALE / min(self.scale)))
        zoomed = replace(self, scale=(self.scale[0] * factor, self.scale[1] * factor))
        return zoomed.pan_to(self.to_data(screen_point), screen_point)
