"""A slider for the selected range and the playhead of one axis."""

import math

from PySide6.QtCore import QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QSizePolicy, QWidget

from slabcut.engine.editing.index_sets import IndexSet
from slabcut.resources import REGION_COLOR
from slabcut.widgets.theme import get_color

_MARGIN = 10
_HIT_TOLERANCE_PIXELS = 7


class RangeSlider(QWidget):
    """A slider with two range handles and a playhead. Unlike QSlider, it is not limited to 32-bit positions.

    Input only emits signals. The slider changes when its owner calls `show_state`.
    """

    position_moved = Signal(object)
    """Argument: the requested playhead index."""
    bounds_dragged = Signal(object)
    """Argument: the requested half-open range, as `(begin, end)`."""
    drag_finished = Signal()
    play_pressed = Signal()

    def __init__(self) -> None:
        """Create a slider for an axis of length 1, with no playhead."""
        super().__init__()
        self.extent = 1
        self.bounds = (0, 1)
        self.position: int | None = None
        """The playhead index, or None on an image axis, where dragging inside the range moves the range."""
        self._kept_indices: IndexSet | None = None
        self._drag_state: tuple[str, float, tuple[int, int]] | None = None
        """During a drag: the dragged part, the axis coordinate of the press, and the bounds at the press."""
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMouseTracking(True)

    def minimumSizeHint(self) -> QSize:
        """Return the fixed minimum size of 80 by 18 pixels."""
        return QSize(80, 18)

    def sizeHint(self) -> QSize:
        """Return the minimum size as the preferred size."""
        return self.minimumSizeHint()

    def show_state(self, extent: int, bounds: tuple[int, int], position: int | None) -> None:
        """Display an axis of length `extent` with the range `bounds` and the playhead at `position`, if not None."""
        if (extent, bounds, position) != (self.extent, self.bounds, self.position):
            self.extent, self.bounds, self.position = extent, bounds, position
            self.setEnabled(extent > 1)
            self.setFocusPolicy(Qt.FocusPolicy.NoFocus if position is None else Qt.FocusPolicy.StrongFocus)
            self.update()

    def show_kept_indices(self, indices: IndexSet | None) -> None:
        """Highlight only `indices` on the track, or with None, the whole range between the handles."""
        if indices is not self._kept_indices:
            self._kept_indices = indices
            self.update()

    def to_pixel_x(self, coordinate: float) -> float:
        """Convert an axis `coordinate` to a widget x position, clamped to the track."""
        return _MARGIN + (self.width() - 2 * _MARGIN) * min(max(coordinate / max(1, self.extent), 0), 1)

    def _to_coordinate(self, x: float) -> float:
        """Convert the widget position `x` to an axis coordinate, without clamping."""
        return (x - _MARGIN) / (self.width() - 2 * _MARGIN) * self.extent

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the track and, on an axis longer than 1, the selected range, its handles and any playhead."""
        center_y, (left, right) = self.height() / 2, map(self.to_pixel_x, self.bounds)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(get_color("line"))
            painter.drawRoundedRect(QRectF(_MARGIN, center_y - 2, self.width() - 2 * _MARGIN, 4), 2, 2)
            if self.extent <= 1:
                return
            painter.setBrush(QColor(REGION_COLOR))
            if self._kept_indices is None:
                painter.drawRect(QRectF(left, center_y - 2, right - left, 4))
            else:
                for run in self._kept_indices.find_runs(0, self.extent, self.width() - 2 * _MARGIN):
                    run_left, run_right = map(self.to_pixel_x, run)
                    painter.drawRect(QRectF(run_left, center_y - 4, max(run_right - run_left, 1.5), 8))
            painter.setPen(QPen(QColor(REGION_COLOR).darker(150), 1))
            for x in (left - 5, right):
                painter.drawRoundedRect(QRectF(x, center_y - 8, 5, 16), 2, 2)
            if self.position is not None:
                painter.setPen(QPen(get_color("text" if self.hasFocus() else "window"), 1.5))
                painter.setBrush(get_color("accent"))
                painter.drawEllipse(QPointF(self.to_pixel_x(self.position + 0.5), center_y), 6, 6)

    def _hit_test(self, point: QPointF) -> str:
        """Return the part that a press at `point` would drag: "position", "begin", "end" or "range"."""
        x, (left, right) = point.x(), map(self.to_pixel_x, self.bounds)
        is_on_track = abs(point.y() - self.height() / 2) < 6
        if self.position is not None and is_on_track and abs(x - self.to_pixel_x(self.position + 0.5)) < 4:
            return "position"
        distance, edge = min((abs(x - left + 3), "begin"), (abs(x - right - 3), "end"))
        if distance <= _HIT_TOLERANCE_PIXELS or (self.position is None and not left < x < right):
            return edge
        return "range" if self.position is None else "position"

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """On a left press, start dragging a handle, the range or the playhead. The playhead jumps to the pointer."""
        if event.button() == Qt.MouseButton.LeftButton:
            self._drag_state = self._hit_test(event.position()), self._to_coordinate(event.position().x()), self.bounds
            if self._drag_state[0] == "position":
                self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """During a drag, emit `position_moved` or `bounds_dragged`. Otherwise show a resize cursor over a handle."""
        if self._drag_state is None:
            is_on_edge = self._hit_test(event.position()) in ("begin", "end")
            self.setCursor(Qt.CursorShape.SizeHorCursor if is_on_edge else Qt.CursorShape.ArrowCursor)
            return
        part, press_coordinate, (begin, end) = self._drag_state
        coordinate = self._to_coordinate(event.position().x())
        if part == "position":
            self.position_moved.emit(min(max(math.floor(coordinate), 0), self.extent - 1))
        elif part == "begin":
            self.bounds_dragged.emit((min(max(round(coordinate), 0), end - 1), end))
        elif part == "end":
            self.bounds_dragged.emit((begin, max(min(round(coordinate), self.extent), begin + 1)))
        else:
            offset = min(max(round(coordinate - press_coordinate), min(0, -begin)), max(0, self.extent - end))
            self.bounds_dragged.emit((begin + offset, end + offset))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """End the drag, and emit `drag_finished`."""
        self._drag_state = None
        self.drag_finished.emit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Emit `play_pressed` for Space, and `position_moved` for Left, Right, Home and End if there is a playhead."""
        steps = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1, Qt.Key.Key_Home: -self.extent, Qt.Key.Key_End: self.extent}
        step = steps.get(Qt.Key(event.key()))
        if event.key() == Qt.Key.Key_Space:
            self.play_pressed.emit()
        elif step is None or self.position is None:
            super().keyPressEvent(event)
        else:
            self.position_moved.emit(min(max(self.position + step, 0), self.extent - 1))
