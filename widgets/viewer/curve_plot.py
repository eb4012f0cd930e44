"""A plot of many curves along the frames. This module imports pyqtgraph, so it is imported lazily."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QGraphicsItem

from slabcut.engine.preview.values import Curve
from slabcut.engine.types import Array
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.channel_plot import adapt_to_background
from slabcut.widgets.viewer.label_rendering import compute_label_colors
from slabcut.widgets.viewer.profile_plot import ProfilePlot

_MAX_RESERVED_LINE_COUNT = 12
_LANE_FILL = 0.8
_MAX_LANE_NAME_WIDTH = 110


def get_curve_color(index: int) -> QColor:
    """Return the color of the curve of the column `index` in the current theme."""
    return adapt_to_background(QColor(int(compute_label_colors(np.array([index + 1]))[0])))


class CurvePlot(ProfilePlot):
    """Curves in their own colors, with the bounds and the brush of a profile. A left drag moves the playhead."""

    _columns: Sequence[tuple[Array, int]] = ()

    def __init__(self) -> None:
        """Create a plot without curves."""
        super().__init__()
        self._lane_count = 0
        self._pan_with_other_button, self._pan_view = self._pan_view, self._scrub
        self._playhead.setZValue(10)
        self._line.setDownsampling(auto=False)
        self._line.setClipToView(False)
        for edge in self._bounds_item.lines:
            edge.setCursor(Qt.CursorShape.SizeHorCursor)

    def show_columns(self, columns: Sequence[tuple[Array, int]]) -> None:
        """Plot `columns`, each of which is a value for every frame and the index that selects its color."""
        self._columns = columns
        frames = np.arange(max((len(values) for values, _ in columns), default=0))
        old_line_count = len(self._channel_lines)
        self.show_curves(
            [Curve(frames[: len(values)], values) for values, _ in columns],
            [get_curve_color(index) for _, index in columns],
        )
        for line in self._channel_lines[old_line_count:]:
            line.setDownsampling(auto=True, method="peak")
            line.curve.setCacheMode(QGraphicsItem.CacheMode.DeviceCoordinateCache)
        if self._lane_count:
            self._plot_item.setYRange(0.5 - self._lane_count, 0.5, padding=0)

    def show_lanes(self, lanes: Sequence[tuple[str, Array]]) -> None:
        """Plot `lanes` from top to bottom. Each is a name, and curves in columns whose values are within ±0.5."""
        self._lane_count, metrics = len(lanes), self.fontMetrics()
        names = [metrics.elidedText(name, Qt.TextElideMode.ElideLeft, _MAX_LANE_NAME_WIDTH) for name, _ in lanes]
        axis = self._plot_item.getAxis("left")
        axis.setTicks([[(-position, name) for position, name in enumerate(names)]])
        borders = np.repeat(-0.5 - np.arange(len(lanes) - 1), 2)
        frame_count = max((len(values) for _, values in lanes), default=0)
        self._line.setData(np.resize([-0.5, frame_count - 0.5], len(borders)), borders, connect="pairs")
        axis.setWidth(max(map(metrics.horizontalAdvance, names), default=0) + 14)
        self._plot_item.showGrid(y=False)
        self.setMinimumHeight(metrics.height() * (2 + min(2 * len(lanes), _MAX_RESERVED_LINE_COUNT)))
        self.show_columns(
            [
                (column * _LANE_FILL - position, index)
                for position, (_, values) in enumerate(lanes)
                for index, column in enumerate(values.T)
            ]
        )

    def _scrub(self, event: Any, axis: int | None = None) -> None:
        """Emit `clicked` for the frame under a left drag `event`. Another button pans or zooms `axis`."""
        if event.button() != Qt.MouseButton.LeftButton:
            self._pan_with_other_button(event, axis)
            return
        event.accept()
        frame = round(self._plot_item.vb.mapSceneToView(event.scenePos()).x())
        self.clicked.emit(min(max(frame, 0), self.extent - 1))

    def _apply_theme_colors(self) -> None:
        """Color the plot and its curves from the current theme."""
        super()._apply_theme_colors()
        self._line.setPen(get_color("muted"))  # it draws the borders between the lanes
        if self._columns:
            self.show_columns(self._columns)
