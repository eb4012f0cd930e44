"""A zoomable line plot. This module imports pyqtgraph, so it is imported lazily to keep startup fast."""

import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, QPointF, Signal
from PySide6.QtGui import QColor, QFontMetrics
from PySide6.QtWidgets import QGraphicsItem, QWidget

from slabcut.engine.model.ticks import compute_ticks
from slabcut.engine.preview.values import Curve
from slabcut.resources import REGION_COLOR
from slabcut.widgets.controls import create_column
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.annotations import Ruler

_MAX_MARKER_COUNT = 100


class _CoordinateAxis(pg.AxisItem):  # type: ignore[misc]
    """A horizontal axis over indices, whose ticks show the coordinates of `ruler` if it has any."""

    ruler: Ruler | None = None

    def tickValues(self, start: float, stop: float, pixel_length: float) -> list[tuple[float, list[float]]]:
        """Return one level of tick positions for the indices `start` to `stop`, which span `pixel_length`."""
        ruler, measure_text = self.ruler, QFontMetrics(self.font()).horizontalAdvance
        coordinates, offset, step = None, 0, 1
        if ruler and ruler.has_coordinates and isinstance(ruler.indices, range):
            coordinates, offset, step = ruler.coordinates, ruler.indices.start, ruler.indices.step
        low, high = sorted(offset + step * position for position in (start, stop))
        ticks = compute_ticks(coordinates, low, high, pixel_length, measure_text)
        self._labels = {(tick.position - offset) / step: tick.label for tick in ticks}
        return [(1, list(self._labels))]

    def tickStrings(self, positions: list[float], *_: object) -> list[str]:
        """Return the label of each of `positions`, which `tickValues` returned."""
        return [self._labels[position] for position in positions]


class Plot(QWidget):
    """A line plot over the indices of one axis, with an optional draggable range and playhead."""

    range_changed = Signal()
    hovered = Signal(object)
    """Argument: the index under the pointer, or None outside the data."""
    clicked = Signal(object)
    """Argument: the clicked index."""
    bounds_dragged = Signal(object)
    """Argument: the requested half-open range, as `(begin, end)`."""
    drag_finished = Signal()

    def __init__(self) -> None:
        """Create an empty plot that zooms and pans horizontally, with the range and playhead markers hidden."""
        super().__init__()
        self.extent = 0
        self.curve = Curve(np.empty(0), np.empty(0))
        self._is_approximate = False
        self._x_axis = _CoordinateAxis("bottom")
        self.view = pg.PlotWidget(enableMenu=False, axisItems={"bottom": self._x_axis})
        self._plot_item = self.view.getPlotItem()
        self._plot_item.hideButtons()
        self._plot_item.showGrid(y=True, alpha=0.15)
        self._plot_item.setMouseEnabled(x=True, y=False)
        self._plot_item.vb.setAutoVisible(y=True)
        self._line = self._plot_item.plot()
        # Without the cache, a noisy curve is redrawn whenever a marker moves over it.
        self._line.curve.setCacheMode(QGraphicsItem.CacheMode.DeviceCoordinateCache)
        color = QColor(REGION_COLOR)
        self._bounds_item = pg.LinearRegionItem(pen=pg.mkPen(color, width=2), brush=(*color.getRgb()[:3], 28))  # type: ignore[index]
        self._bounds_item.setAcceptedMouseButtons(pg.QtCore.Qt.MouseButton.NoButton)
        self._bounds_item.movable = False  # only the edges are draggable, so a drag elsewhere pans
        self._playhead = pg.InfiniteLine()
        for item in (self._bounds_item, self._playhead):
            item.hide()
            self._plot_item.addItem(item, ignoreBounds=True)
        for edge in self._bounds_item.lines:
            edge.sigDragged.connect(self._emit_bounds)
            edge.sigPositionChangeFinished.connect(self.drag_finished)
        self._plot_item.sigXRangeChanged.connect(self._emit_range)
        self.view.scene().sigMouseClicked.connect(self._emit_click)
        self.view.scene().sigMouseMoved.connect(self._emit_hover)
        self.setLayout(create_column(self.view))
        self._apply_theme_colors()

    def set_extent(self, extent: int, visible_count: int | None = None, *, keep_zoom: bool = False) -> None:
        """Set the axis length to `extent`, and display the first `visible_count` indices (default: all).

        An unchanged `extent` does nothing. With `keep_zoom`, a zoomed view is preserved when the axis grows.
        """
        if extent != self.extent:
            is_zoom_preserved = keep_zoom and extent > self.extent and len(self.visible_range) < self.extent
            self.extent = extent
            self._plot_item.setLimits(xMin=-0.5 - extent / 50, xMax=extent * 1.02 - 0.5, minXRange=min(2, extent))
            if not is_zoom_preserved:
                self._plot_item.setXRange(-0.5, (visible_count or extent) - 0.5)

    def set_ruler(self, ruler: Ruler | None) -> None:
        """Label the horizontal axis with the coordinates of `ruler`, or with indices if it has none."""
        if ruler != self._x_axis.ruler:
            self._x_axis.ruler = ruler
            self._x_axis.setTicks(None)  # discards the cached drawing

    def set_approximate(self, is_approximate: bool) -> None:
        """Draw the curve in gray if `is_approximate`, and otherwise in the accent color."""
        if is_approximate != self._is_approximate:
            self._is_approximate = is_approximate
            self._apply_curve_color()

    def zoom_to_fit(self) -> None:
        """Display the whole length of the axis."""
        self._plot_item.setXRange(-0.5, self.extent - 0.5)

    @property
    def visible_range(self) -> range:
        """The indices in the visible x range, rounded outward and clamped to the axis."""
        left, right = self._plot_item.viewRange()[0]
        return range(max(0, math.floor(left)), min(self.extent, math.ceil(right) + 1))

    def show_curve(self, curve: Curve) -> None:
        """Display `curve`, with gaps at non-finite values and with point markers if it is short."""
        self.curve = curve
        finite = np.isfinite(curve.y)  # filtered here, because pyqtgraph warns about all-NaN segments
        symbol = "o" if len(curve.x) <= _MAX_MARKER_COUNT else None
        connected = np.append(finite[1:], False)[finite] if len(finite) else finite
        self._line.setData(
            curve.x[finite], curve.y[finite], connect=connected, symbol=symbol, symbolSize=5, symbolPen=None
        )

    def show_markers(self, bounds: tuple[int, int] | None, playhead: int | None = None) -> None:
        """Display the half-open range `bounds` and a line at index `playhead`. None hides either marker."""
        self._bounds_item.setVisible(bounds is not None)
        self._playhead.setVisible(playhead is not None)
        if bounds and not any(edge.moving for edge in self._bounds_item.lines):
            self._bounds_item.setRegion((bounds[0] - 0.5, bounds[1] - 0.5))
        self._playhead.setValue(playhead or 0)

    def changeEvent(self, event: QEvent) -> None:
        """Apply the theme's colors again when the palette or the style changes."""
        if event.type() in (QEvent.Type.PaletteChange, QEvent.Type.StyleChange) and self.layout():
            self._apply_theme_colors()

    def _apply_theme_colors(self) -> None:
        """Color the background, curve, playhead and axes from the current theme."""
        self.view.setBackground(get_color("base"))
        self._apply_curve_color()
        self._playhead.setPen(get_color("text"))
        for side in ("left", "bottom"):
            self._plot_item.getAxis(side).setPen(get_color("muted"))
            self._plot_item.getAxis(side).setTextPen(get_color("muted"))

    def _apply_curve_color(self) -> None:
        """Color the curve from the current theme: muted if it is approximate, and otherwise in the accent color."""
        color = get_color("muted" if self._is_approximate else "accent")
        self._line.setPen(color)
        self._line.setSymbolBrush(color)

    def _to_position(self, point: QPointF) -> int | None:
        """Return the index nearest to the scene position `point`, or None if it is out of bounds."""
        position = round(self._plot_item.vb.mapSceneToView(point).x())
        return position if 0 <= position < self.extent else None

    def _emit_range(self) -> None:
        """Emit `range_changed`, after the visible x range was zoomed or panned."""
        self.range_changed.emit()

    def leaveEvent(self, event: QEvent) -> None:
        """Emit `hovered` with None, since the pointer has left the plot."""
        self.hovered.emit(None)

    def _emit_hover(self, point: QPointF) -> None:
        """Emit `hovered` with the index nearest to the scene position `point`, or None outside the data."""
        self.hovered.emit(self._to_position(point))

    def _emit_click(self, event: Any) -> None:
        """Emit `clicked` with the index of the pyqtgraph mouse `event`, or zoom to fit on a double click."""
        if event.double():
            self.zoom_to_fit()
        elif (position := self._to_position(event.scenePos())) is not None:
            self.clicked.emit(position)

    def _emit_bounds(self) -> None:
        """Emit `bounds_dragged` with the dragged edges rounded to indices, unless the range is empty."""
        begin, end = (min(max(round(edge + 0.5), 0), self.extent) for edge in self._bounds_item.getRegion())
        if begin < end:
            self.bounds_dragged.emit((begin, end))
