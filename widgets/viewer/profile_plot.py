"""The profile's plot, on which frames are kept by a threshold or a brush. This module imports pyqtgraph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF, Qt, Signal
from PySide6.QtGui import QColor, QPainter

from slabcut.engine.editing.index_sets import IndexSet
from slabcut.engine.indexing.conditions import Condition
from slabcut.engine.preview.values import Curve
from slabcut.resources import REGION_COLOR
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.channel_plot import ChannelPlot

_BRUSH_MODIFIERS = {Qt.KeyboardModifier.ShiftModifier: True, Qt.KeyboardModifier.ControlModifier: False}


class _KeptFramesItem(pg.GraphicsObject):  # type: ignore[misc]
    """Shades the columns of the kept frames. Each is at least one screen pixel wide, so that sparse ones show."""

    def __init__(self) -> None:
        """Create an item that shades nothing."""
        super().__init__()
        self.indices = IndexSet(range(0))

    def viewTransformChanged(self) -> None:
        """Follow the visible range, which the item always covers."""
        self.prepareGeometryChange()
        super().viewTransformChanged()

    def boundingRect(self) -> QRectF:
        """Return the visible range, in data coordinates."""
        return QRectF(self.viewRect() or QRectF()).normalized()

    def paint(self, painter: QPainter, *_: object) -> None:
        """Fill the visible runs of `indices`."""
        rect, pixel_width, color = self.boundingRect(), self.pixelWidth(), QColor(REGION_COLOR)
        if pixel_width > 0:
            color.setAlpha(70)
            runs = self.indices.find_runs(rect.left(), rect.right() + 1, round(rect.width() / pixel_width))
            for begin, end in runs:
                painter.fillRect(QRectF(begin - 0.5, rect.top(), max(end - begin, pixel_width), rect.height()), color)


class ProfilePlot(ChannelPlot):
    """A `Plot` that shades the kept frames, and has draggable thresholds and a brush."""

    threshold_dragged = Signal(int, float)
    """Arguments: the index of the condition, which is 0 for the handle of a new one, and the requested threshold."""
    brushed = Signal(object, bool)
    """Arguments: the range of frames, and True to include them or False to exclude them."""

    def __init__(self) -> None:
        """Create a plot with no threshold, whose brush is off."""
        self._threshold_lines: list[Any] = []
        self._has_conditions = False
        self._own_color: str | None = None
        super().__init__()
        self.region_curves: Sequence[tuple[str, Curve]] = []
        """The color and the curve of each inactive named region."""
        self._region_lines: list[Any] = []
        self.brush_mode: bool | None = None
        """True if a plain click or drag includes frames, False if it excludes them, and None if it navigates."""
        # A profile can have a million points. Each screen column needs only its extremes.
        self._line.setDownsampling(auto=True, method="peak")
        self._line.setClipToView(True)
        self._kept_item = _KeptFramesItem()
        self._kept_item.setZValue(-10)
        self._stroke_item = pg.LinearRegionItem(movable=False, pen=pg.mkPen(None))
        self._stroke_item.hide()
        self._bounds_item.setBrush(pg.mkBrush(None))
        for item in (self._kept_item, self._stroke_item):
            self._plot_item.addItem(item, ignoreBounds=True)
        self._pan_view = self._plot_item.vb.mouseDragEvent
        self._plot_item.vb.mouseDragEvent = self._on_drag

    def show_kept_frames(self, indices: IndexSet) -> None:
        """Shade the frames `indices`."""
        self._kept_item.indices = indices
        self._kept_item.update()

    def show_region_curves(
        self, own_color: str | None, curves: Sequence[tuple[str, Curve]], *, is_own_visible: bool = True
    ) -> None:
        """Plot `curves`, each in its color, and the plot's own curve in `own_color` if `is_own_visible`.

        None is the theme's color.
        """
        self._line.setVisible(is_own_visible)
        if own_color != self._own_color:
            self._own_color = own_color
            self._apply_curve_color()
        if [(color, id(curve)) for color, curve in curves] == [
            (color, id(curve)) for color, curve in self.region_curves
        ]:
            return
        self.region_curves = curves
        for line in self._region_lines:
            self._plot_item.removeItem(line)
        self._region_lines = []
        for color, curve in curves:
            self._region_lines.append(line := self._plot_item.plot(pen=color))
            line.setZValue(-1)
            line.setDownsampling(auto=True, method="peak")
            line.curve.setCacheMode(self._line.curve.cacheMode())
            finite = np.isfinite(curve.y)
            line.setData(curve.x[finite], curve.y[finite], connect=np.append(finite[1:], False)[: len(finite)][finite])

    def _apply_curve_color(self) -> None:
        """Color the exact curve like its named region, if it has one."""
        super()._apply_curve_color()
        if self._own_color and not self._is_approximate:
            self._line.setPen(self._own_color)
            self._line.setSymbolBrush(self._own_color)

    def show_thresholds(self, conditions: Sequence[Condition], *, has_handle: bool) -> None:
        """Draw a draggable line for each of `conditions`.

        Without conditions, and if `has_handle`, a line below the curve lets the user drag a new threshold.
        """
        labeled_values = [(f"{item.operator} {item.threshold:.7g}", item.threshold) for item in conditions]
        finite_values = self.curve.y[np.isfinite(self.curve.y)]
        if has_handle and not conditions and finite_values.size:
            low, high = float(finite_values.min()), float(finite_values.max())
            labeled_values = [("drag up to filter", low - (high / 10 - low / 10))]
        while len(self._threshold_lines) < len(labeled_values):
            self._add_threshold_line()
        for index, line in enumerate(self._threshold_lines):
            line.setVisible(index < len(labeled_values))
            if index < len(labeled_values):
                line.label.setFormat(labeled_values[index][0])
                if not line.moving:
                    line.setValue(float(labeled_values[index][1]))
        self._has_conditions = bool(conditions)
        self._apply_threshold_colors()

    def compute_middle_value(self) -> float:
        """Return a round value near the middle between the curve's minimum and maximum, or 0 if it has no values."""
        finite_values = self.curve.y[np.isfinite(self.curve.y)]
        low, high = (float(finite_values.min()), float(finite_values.max())) if finite_values.size else (0, 0)
        return round(low / 2 + high / 2, 2 - math.floor(math.log10(high / 2 - low / 2 or 1)))

    @property
    def thresholds(self) -> list[float]:
        """The values of the displayed threshold lines."""
        return [line.value() for line in self._threshold_lines if line.isVisible()]

    def _add_threshold_line(self) -> None:
        """Add a horizontal line that emits `threshold_dragged` while it is dragged."""
        index = len(self._threshold_lines)
        label_options = {"position": 0.97, "anchors": [(1, 0), (1, 1)], "fill": self._get_label_fill()}
        line = pg.InfiniteLine(angle=0, movable=True, label="", labelOpts=label_options)
        line.setHoverPen(pg.mkPen(REGION_COLOR, width=3))
        line.setCursor(Qt.CursorShape.SizeVerCursor)
        line.setZValue(20)
        line.sigDragged.connect(lambda: self._on_threshold_dragged(index))
        line.sigPositionChangeFinished.connect(self._on_threshold_released)
        self._plot_item.addItem(line)
        self._threshold_lines.append(line)

    def _on_threshold_dragged(self, index: int) -> None:
        """Emit `threshold_dragged` with the value of line `index`, rounded to the digits that a pixel resolves."""
        view_box, line = self._plot_item.vb, self._threshold_lines[index]
        view_box.disableAutoRange(axis="y")  # the range includes the line, so it would move under the pointer
        low, high = view_box.viewRange()[1]
        decimal_count = -math.floor(math.log10(abs(view_box.viewPixelSize()[1]) or 1))
        self.threshold_dragged.emit(index, round(min(max(line.value(), low), high), decimal_count))

    def _on_threshold_released(self) -> None:
        """Fit the vertical range again, and emit `drag_finished`."""
        self._plot_item.vb.enableAutoRange(axis="y")
        self.drag_finished.emit()

    def _get_brush_mode(self, event: Any) -> bool | None:
        """Return whether the pyqtgraph mouse `event` includes (True) or excludes (False) frames, or else None."""
        is_left_button = event.button() == Qt.MouseButton.LeftButton
        return _BRUSH_MODIFIERS.get(event.modifiers(), self.brush_mode) if is_left_button else None

    def _emit_click(self, event: Any) -> None:
        """Emit `brushed` for the frame under the click `event` if it uses the brush, and otherwise `clicked`."""
        if (is_included := self._get_brush_mode(event)) is None:
            super()._emit_click(event)
        elif (position := self._to_position(event.scenePos())) is not None:
            self.brushed.emit(range(position, position + 1), is_included)

    def _on_drag(self, event: Any, axis: int | None = None) -> None:
        """Draw the brush stroke of the drag `event`, and emit `brushed` at its end. Without the brush, pan `axis`."""
        if event.isStart():
            self._stroke_mode = self._get_brush_mode(event)
        if self._stroke_mode is None:
            self._pan_view(event, axis)
            return
        event.accept()
        points = (event.buttonDownScenePos(), event.scenePos())
        first, last = sorted(round(self._plot_item.vb.mapSceneToView(point).x()) for point in points)
        color = get_color("accent" if self._stroke_mode else "error")
        color.setAlpha(70)
        self._stroke_item.setBrush(color)
        self._stroke_item.setRegion((first - 0.5, last + 0.5))
        self._stroke_item.setVisible(not event.isFinish())
        if event.isFinish() and (frames := range(max(first, 0), min(last + 1, self.extent))):
            self.brushed.emit(frames, self._stroke_mode)

    def _get_label_fill(self) -> QColor:
        """Return the translucent background color of the threshold labels."""
        color = get_color("base")
        color.setAlpha(190)
        return color

    def _apply_theme_colors(self) -> None:
        """Color the plot and the thresholds from the current theme."""
        super()._apply_theme_colors()
        self._apply_threshold_colors()

    def _apply_threshold_colors(self) -> None:
        """Color the threshold lines and their labels from the current theme."""
        color = get_color("error" if self._has_conditions else "muted")
        for line in self._threshold_lines:
            line.setPen(color, style=Qt.PenStyle.DashLine)
            line.label.setColor(color)
            line.label.fill = pg.mkBrush(self._get_label_fill())
