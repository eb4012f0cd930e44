"""A line on an image canvas that the user moves by its ends, or draws anew."""

import math
from typing import TypeAlias

from PySide6.QtCore import QEvent, QLineF, QObject, QPointF, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPen

from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.viewport import Viewport

Pixel: TypeAlias = tuple[int, int]
"""The row and the column of a pixel."""

PROBE_COLOR = "#ff5c8a"
_HANDLE_RADIUS = 4.5
_GRAB_TOLERANCE_PIXELS = 7
_MOUSE_EVENTS = (QEvent.Type.MouseButtonPress, QEvent.Type.MouseMove, QEvent.Type.MouseButtonRelease)


class LineTool(QObject):
    """Paints `line` on a canvas, and takes the drags that start on it. Ctrl+drag draws a new line."""

    moved = Signal()

    def __init__(self, canvas: ImageCanvas) -> None:
        """Attach to `canvas`, without a line."""
        super().__init__(canvas)
        self.line: tuple[Pixel, Pixel] | None = None
        self._canvas = canvas
        self._drag: tuple[tuple[Pixel, Pixel], Pixel, tuple[int, ...]] | None = None
        """The line and the pixel under the pointer at the press, and the indices of the ends that move."""
        canvas.overlay_painters.append(self._paint_line)

    def set_line(self, line: tuple[Pixel, Pixel] | None) -> None:
        """Display `line`, from one pixel to another. With None, the tool is off and handles no events."""
        if (line is None) != (self.line is None):
            self._drag = None
            (self._canvas.installEventFilter if line else self._canvas.removeEventFilter)(self)
        self.line = line
        self._canvas.update()

    def _get_screen_line(self, line: tuple[Pixel, Pixel], viewport: Viewport) -> QLineF:
        """Return `line`, between the centers of its pixels, in the widget coordinates of `viewport`."""
        return QLineF(*(viewport.to_screen(row + 0.5, column + 0.5) for row, column in line))

    def _paint_line(self, painter: QPainter, viewport: Viewport) -> None:
        """Paint the line with a handle at each end. That of the start is filled."""
        if self.line:
            line = self._get_screen_line(self.line, viewport)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(PROBE_COLOR), 1.5))
            painter.drawLine(line)
            for point, fill in ((line.p1(), PROBE_COLOR), (line.p2(), "white")):
                painter.setBrush(QColor(fill))
                painter.drawEllipse(point, _HANDLE_RADIUS, _HANDLE_RADIUS)

    def _find_grabbed_ends(self, line: QLineF, point: QPointF) -> tuple[int, ...]:
        """Return the indices of the ends of `line` that a drag from `point` moves: one, both or none."""
        distances = [QLineF(end, point).length() for end in (line.p1(), line.p2())]
        if min(distances) <= _GRAB_TOLERANCE_PIXELS:
            return (int(distances[1] <= distances[0]),)
        direction = line.p2() - line.p1()
        fraction = QPointF.dotProduct(point - line.p1(), direction) / (line.length() ** 2 or 1)
        is_on_line = QLineF(line.pointAt(min(max(fraction, 0), 1)), point).length() <= _GRAB_TOLERANCE_PIXELS / 2
        return (0, 1) if is_on_line else ()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Start, continue or end a drag of the line. Return True if `event` belongs to one, or hovers over the line."""
        if event.type() not in _MOUSE_EVENTS or not isinstance(event, QMouseEvent) or self.line is None:
            return False
        viewport = self._canvas.viewport
        row, column = map(math.floor, viewport.to_data(event.position()))
        if self._drag:
            self._move_ends((row, column))
            self._drag = None if event.type() == QEvent.Type.MouseButtonRelease else self._drag
            return True
        ends = self._find_grabbed_ends(self._get_screen_line(self.line, viewport), event.position())
        if event.type() == QEvent.Type.MouseButtonPress and event.button() == Qt.MouseButton.LeftButton:
            if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
                start = min(max(row, 0), self._canvas.extent[0] - 1), min(max(column, 0), self._canvas.extent[1] - 1)
                self._drag = (start, start), start, (1,)
            elif ends:
                self._drag = self.line, (row, column), ends
            return self._drag is not None
        if ends and event.type() == QEvent.Type.MouseMove and not event.buttons():
            self._canvas.setCursor(Qt.CursorShape.OpenHandCursor)
            return True
        return False

    def _move_ends(self, pixel: Pixel) -> None:
        """Move the dragged ends as far as the pointer has moved to `pixel`, within the image, and emit `moved`."""
        assert self._drag is not None
        line, press_pixel, ends = self._drag
        row_delta, column_delta = (
            min(
                max(pixel[axis] - press_pixel[axis], -min(line[end][axis] for end in ends)),
                extent - 1 - max(line[end][axis] for end in ends),
            )
            for axis, extent in enumerate(self._canvas.extent)
        )
        start, stop = (
            (row + row_delta, column + column_delta) if end in ends else (row, column)
            for end, (row, column) in enumerate(line)
        )
        self.set_line((start, stop))
        self.moved.emit()
