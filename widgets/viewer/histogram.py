"""A histogram with draggable display levels."""

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF
from PySide6.QtWidgets import QWidget

from slabcut.engine.types import Array
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.rendering import DisplayStyle, render_image

_BIN_COUNT = 64
_MARGIN = 5
_BAR_HEIGHT = 10


class Histogram(QWidget):
    """A log-count histogram with a color bar and a draggable line for each of the two display levels."""

    levels_dragged = Signal(object)
    """Argument: the requested levels, as `(low, high)`."""

    def __init__(self) -> None:
        """Create an empty histogram of fixed height."""
        super().__init__()
        self._values: Array = np.empty(0)
        self._display_style = DisplayStyle()
        self._axis_range = (0.0, 1.0)
        self._dragged_index: int | None = None
        self.setFixedHeight(104)
        self.setCursor(Qt.CursorShape.SizeHorCursor)
        self.setToolTip("The values in this frame, counts on a log scale. Drag a line to set a level.")

    def show_values(self, values: Array, style: DisplayStyle) -> None:
        """Display the histogram of `values` with the levels and colormap of `style`, which has one level pair."""
        self._values, self._display_style = values, style
        if self._dragged_index is None:
            # Add a margin for dragging outward, but limit it so that one outlier cannot compress the histogram.
            low, high = style.levels[0]
            minimum, maximum = (values.min(), values.max()) if values.size else (low, high)
            level_span = high - low
            self._axis_range = (
                max(min(minimum, low - level_span / 20), low - level_span),
                min(max(maximum, high + level_span / 20), high + level_span),
            )
        self.update()

    def to_pixel_x(self, value: float) -> float:
        """Convert a data `value` to a widget x position."""
        axis_min, axis_max = self._axis_range
        return _MARGIN + (value - axis_min) / (axis_max - axis_min) * (self.width() - 2 * _MARGIN)

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the histogram with logarithmic counts, the color bar below it, and a line at each level."""
        baseline_y = self.height() - _BAR_HEIGHT - 2
        axis_min, axis_max = self._axis_range
        # Integer data needs an integer bin width, or some bins would always be empty.
        is_integer = bool(self._values.size) and bool(np.all(self._values[:64] % 1 == 0))
        bin_width = (axis_max - axis_min) / _BIN_COUNT
        if is_integer:
            bin_width = float(np.ceil(bin_width))
        edges = (np.floor(axis_min) - 0.5 if is_integer else axis_min) + bin_width * np.arange(_BIN_COUNT + 2)
        bins = ((self._values - edges[0]) / bin_width).clip(-1, _BIN_COUNT + 1)
        counts = np.log1p(np.bincount((bins + 1).astype(int), minlength=_BIN_COUNT + 3)[1:-1])
        tops = baseline_y - counts / (counts.max() or 1) * (baseline_y - 6)
        xs = np.linspace(self.to_pixel_x(edges[0]), self.to_pixel_x(edges[-1]), len(edges)).tolist()
        outline = [QPointF(x, top) for index, top in enumerate(tops.tolist()) for x in xs[index : index + 2]]
        with QPainter(self) as painter:
            painter.fillRect(QRectF(0, 0, self.width(), baseline_y), get_color("base"))
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(get_color("muted"))
            painter.drawPolygon(QPolygonF([QPointF(xs[0], baseline_y), *outline, QPointF(xs[-1], baseline_y)]))
            colorbar = render_image(np.linspace(axis_min, axis_max, 128)[None], self._display_style)
            painter.drawImage(QRectF(_MARGIN, baseline_y + 2, self.width() - 2 * _MARGIN, _BAR_HEIGHT), colorbar)
            painter.setPen(QPen(get_color("accent"), 2))
            for level in self._display_style.levels[0]:
                painter.drawLine(QPointF(self.to_pixel_x(level), 0), QPointF(self.to_pixel_x(level), baseline_y))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Start dragging the level line that is nearest to the pointer."""
        low_distance, high_distance = (
            abs(self.to_pixel_x(level) - event.position().x()) for level in self._display_style.levels[0]
        )
        self._dragged_index = int(high_distance < low_distance)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """During a drag, emit `levels_dragged` with that level at the pointer, keeping low below high."""
        if self._dragged_index is not None:
            (axis_min, axis_max), (low, high) = self._axis_range, self._display_style.levels[0]
            value = axis_min + (event.position().x() - _MARGIN) / (self.width() - 2 * _MARGIN) * (axis_max - axis_min)
            min_gap = (axis_max - axis_min) / 500
            self.levels_dragged.emit(
                (low, max(value, low + min_gap)) if self._dragged_index else (min(value, high - min_gap), high)
            )

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """End the drag, and refit the value axis to the new levels."""
        self._dragged_index = None
        self.show_values(self._values, self._display_style)
