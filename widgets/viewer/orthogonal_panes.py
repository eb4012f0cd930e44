"""Arranges the source pane and its two orthogonal sections, which share one scale, zoom and pan."""

from dataclasses import replace
from functools import partial

from PySide6.QtCore import QRectF, QSize, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QWidget

from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.pane import Pane

_SPACING = 5
_MIN_SECTION_WIDTH, _MIN_SECTION_HEIGHT = 72, 14
_MIN_ROW_GAIN = 1.12  # the grid aligns both sections with the source, so the row must give a clearly larger image
_VOLUME_AXES = ((0, 1), (0, 2), (2, 1))
"""The axes of the volume (0: rows, 1: columns, 2: depth) that the rows and columns of each pane display."""


class OrthogonalPanes(QWidget):
    """The `source` pane alone, or with its sections: in a grid or in a row, whichever gives the larger scale."""

    sections_toggled = Signal(bool)

    def __init__(self, source: Pane, sections: list[Pane]) -> None:
        """Adopt `source` and the hidden `sections`, which display rows by depth and depth by columns."""
        super().__init__()
        self._panes = [source, *sections]
        self._extents: tuple[float, float, float] | None = None
        self._is_synchronizing = False
        for pane in self._panes:
            pane.setParent(self)
            pane.canvas.viewport_changed.connect(partial(self._synchronize_viewports, pane.canvas))
        for pane in sections:
            pane.hide()

    def minimumSizeHint(self) -> QSize:
        """Return a size that holds the source pane's header and a small image."""
        return QSize(300, 150)

    def set_volume(self, extents: tuple[float, float, float] | None) -> None:
        """Show the sections of a volume with the (rows, columns, depth) `extents` in one unit, or hide them."""
        if extents != self._extents:
            self._extents, canvases = extents, [pane.canvas for pane in self._panes]
            for pane in self._panes[1:]:
                pane.setVisible(extents is not None)
            for canvas in canvases:
                canvas.linked_canvases = [other for other in canvases if extents and other is not canvas]
                canvas.update()
            self.sections_toggled.emit(extents is not None)
            self._arrange_panes()

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Arrange the panes in the new size."""
        self._arrange_panes()

    def _arrange_panes(self) -> None:
        """Set the geometry of the panes, so that the images are as large as one scale allows."""
        if self._extents is None:
            self._panes[0].setGeometry(self.rect())
            return
        (rows, columns, depth), padding = self._extents, self._panes[0].get_image_padding()
        widths = [self.width() - count * padding.width() - (count - 1) * _SPACING for count in (2, 3)]
        heights = [self.height() - count * padding.height() - (count - 1) * _SPACING for count in (1, 2)]
        grid_scale = min(
            _fit_scale(widths[0], columns, depth, _MIN_SECTION_WIDTH),
            _fit_scale(heights[1], rows, depth, _MIN_SECTION_HEIGHT),
        )
        row_scale = min(_fit_scale(widths[1], 2 * columns, depth, _MIN_SECTION_WIDTH), heights[0] / max(rows, depth))
        if row_scale > _MIN_ROW_GAIN * grid_scale:
            image_widths = [columns * row_scale, max(depth * row_scale, _MIN_SECTION_WIDTH), columns * row_scale]
            spans = _distribute_length(self.width(), [width + padding.width() for width in image_widths])
            rects = [QRectF(left, 0, width, self.height()) for left, width in spans]
        else:
            image_widths = [columns * grid_scale, max(depth * grid_scale, _MIN_SECTION_WIDTH)]
            image_heights = [rows * grid_scale, max(depth * grid_scale, _MIN_SECTION_HEIGHT)]
            xs = _distribute_length(self.width(), [width + padding.width() for width in image_widths])
            ys = _distribute_length(self.height(), [height + padding.height() for height in image_heights])
            rects = [QRectF(xs[x][0], ys[y][0], xs[x][1], ys[y][1]) for x, y in ((0, 0), (1, 0), (0, 1))]
        for pane, rect in zip(self._panes, rects, strict=True):
            pane.setGeometry(rect.toRect())

    def _synchronize_viewports(self, changed_canvas: ImageCanvas) -> None:
        """Give the linked canvases the zoom of `changed_canvas`, and its center on the axes that they share with it."""
        if self._is_synchronizing or not changed_canvas.linked_canvases:
            return
        axes = dict(zip((pane.canvas for pane in self._panes), _VOLUME_AXES, strict=True))
        centers = {
            axis: center
            for canvas in (*changed_canvas.linked_canvases, changed_canvas)
            for axis, center in zip(axes[canvas], canvas.viewport.center, strict=True)
        }
        self._is_synchronizing = True
        for canvas in changed_canvas.linked_canvases:
            viewport = None
            if zoom := changed_canvas.zoom_factor:
                fit_viewport, (row_axis, column_axis) = canvas.compute_fit_viewport(), axes[canvas]
                scale = fit_viewport.scale[0] * zoom, fit_viewport.scale[1] * zoom
                viewport = replace(fit_viewport, center=(centers[row_axis], centers[column_axis]), scale=scale)
            canvas.set_viewport(viewport)
        self._is_synchronizing = False


def _fit_scale(length: float, extent: float, depth: float, min_section_length: float) -> float:
    """Return the largest scale at which `extent` and `depth` fit `length`, with `min_section_length` for `depth`."""
    return max(0, min(length / (extent + depth), (length - min_section_length) / extent))


def _distribute_length(total: float, lengths: list[float]) -> list[tuple[float, float]]:
    """Return the start and the length of cells that fill `total`: `lengths`, each with an equal share of the rest."""
    share = (total - sum(lengths) - _SPACING * (len(lengths) - 1)) / len(lengths)
    return [(sum(lengths[:index]) + index * (share + _SPACING), length + share) for index, length in enumerate(lengths)]
