"""A plot of several curves in their own colors. This module imports pyqtgraph, so it is imported lazily."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from PySide6.QtGui import QColor

from slabcut.engine.preview.values import Curve
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.plot import Plot

_MAX_MARKER_COUNT = 100
_MAX_TOTAL_MARKER_COUNT = 400  # markers are painted again whenever the playhead moves


class ChannelPlot(Plot):
    """A `Plot` with a curve for each channel of an image."""

    def __init__(self) -> None:
        """Create a plot without curves."""
        super().__init__()
        self.curves: list[Curve] = []
        self._channel_lines: list[pg.PlotDataItem] = []

    def show_curves(self, curves: Sequence[Curve], colors: Sequence[QColor | None]) -> None:
        """Display each of `curves` in its entry of `colors`, or not at all if that is None."""
        shown = [(curve, color) for curve, color in zip(curves, colors, strict=False) if color is not None]
        self.curves = [curve for curve, _ in shown]
        while len(self._channel_lines) < len(shown):
            self._channel_lines.append(self._plot_item.plot())
        for line in self._channel_lines[len(shown) :]:
            line.setData([], [])
        point_count = sum(len(curve.x) for curve in curves)
        for line, (curve, color) in zip(self._channel_lines, shown, strict=False):
            finite, pen_color = np.isfinite(curve.y), adapt_to_background(color)
            line.setData(
                curve.x[finite],
                curve.y[finite],
                connect=np.append(finite[1:], False)[finite],
                pen=pen_color,
                symbol="o" if len(curve.x) <= _MAX_MARKER_COUNT and point_count <= _MAX_TOTAL_MARKER_COUNT else None,
                symbolSize=4,
                symbolPen=None,
                symbolBrush=pen_color,
            )
        values = np.concatenate([np.empty(0), *(curve.y[np.isfinite(curve.y)] for curve in self.curves)])
        if values.size and values.min() == values.max():  # pyqtgraph would keep the span of the previous curve
            self._plot_item.setYRange(values[0] - 1, values[0] + 1)
        else:
            self._plot_item.enableAutoRange(y=True)


def adapt_to_background(color: QColor) -> QColor:
    """Return `color` darker on a light plot and lighter on a dark one, where pure yellow or blue would vanish."""
    hue, saturation, lightness = color.hslHueF(), color.hslSaturationF(), color.lightnessF()
    is_light = get_color("base").lightnessF() > 0.5
    return QColor.fromHslF(hue, saturation, min(lightness, 0.4) if is_light else max(lightness, 0.62))
