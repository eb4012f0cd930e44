"""Plots the values along a line across the source image, and the series of the pixel under the pointer."""

import math
from functools import partial

from PySide6.QtCore import QObject, Qt, QTimer
from PySide6.QtGui import QColor, QPainter, QPen

from slabcut.app.gui.controllers.viewer.captions import format_axis_label
from slabcut.app.gui.controllers.viewer.pane import IMAGE
from slabcut.app.gui.controllers.viewer.region import RegionSelector
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskFunction, TaskQueue
from slabcut.engine import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.coordinates import CoordinateIndex, compute_aspect_ratio
from slabcut.engine.model.metadata import Axis, Spacing
from slabcut.engine.model.ticks import get_pixel_spacing, get_tick_unit
from slabcut.engine.preview.planes import select_plane
from slabcut.engine.preview.probes import read_line_profile, read_series
from slabcut.engine.preview.values import Curve
from slabcut.engine.sources.base import Mask
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer.annotations import Ruler
from slabcut.widgets.viewer.line_tool import PROBE_COLOR, LineTool, Pixel
from slabcut.widgets.viewer.probe_panel import ProbePanel
from slabcut.widgets.viewer.rendering import RGB_TINTS
from slabcut.widgets.viewer.viewport import Viewport

_HOVER_DELAY_MILLISECONDS = 40


class _ProbeController(QObject):
    """Keeps the plot of one panel up to date with the source pane's image. Subclasses say what is read."""

    def __init__(self, document: Document, viewer: ViewerController, panel: ProbePanel, queue: TaskQueue) -> None:
        """Follow the source pane of `viewer` and the playheads of `document`, reading on `queue` for `panel`."""
        super().__init__(panel)
        self._document, self._viewer, self._panel, self._queue = document, viewer, panel, queue
        self._canvas, self._region = viewer.source.pane.canvas, RegionSelector(document, viewer)
        self._is_enabled = False
        self._image_shape = 0, 0
        """The shape of the image on which the line or the pixel was placed."""
        self._request_key: object = None
        self._curves: list[Curve] = []
        viewer.refreshed.connect(self.update_plot)
        viewer.source.updated.connect(self._update_colors)

    def set_enabled(self, enabled: bool) -> None:
        """Show or hide the plot."""
        self._is_enabled = enabled
        self.update_plot()

    def update_plot(self) -> None:
        """Show the panel and read its curves if they are outdated, or hide it if there is nothing to plot."""
        raise NotImplementedError

    @property
    def _mask(self) -> Mask | None:
        """The masked elements of the source, which are left out of the curves."""
        masked_view = self._document.resolution.masked_base
        return None if masked_view is None else masked_view.expression.source.metadata.mask

    def _get_image(self) -> ArrayExpression | None:
        """Return the source pane's image, or None if it has none, or the plot is off or waits for pyqtgraph."""
        source = self._viewer.source
        is_active = self._is_enabled and source.kind == IMAGE and self._viewer.plot_library.request_load()
        return source.expression if is_active else None

    def _deactivate(self) -> None:
        """Hide the panel, cancel its read and release its data."""
        if self._request_key is not None:
            self._queue.cancel(self)
            self._show_curves([])
            self._request_key = None
            self._panel.hide()

    def _submit_read(self, key: object, read_curves: TaskFunction, title: str, caption: str) -> None:
        """Show `title` and `caption`, and plot the result of `read_curves`, unless `key` is that of the last read."""
        self._panel.title.setText(title)
        if (key := (key, caption, self._mask)) == self._request_key:
            return
        self._request_key = key
        self._panel.show()

        def show_result(text: str, curves: list[Curve]) -> None:
            """Plot `curves`, with `text` as the caption."""
            self._panel.caption.setText(text)
            self._show_curves(curves)

        def show_error(error: SlabcutError) -> None:
            """Clear the plot, and show `error` as the caption."""
            show_result(str(error), [])

        on_partial = partial(show_result, f"reading… {caption}")
        self._queue.submit(
            self, read_curves, partial(show_result, caption), show_error, on_partial, use_grace_period=True
        )

    def cancel_read(self) -> None:
        """Stop a running read at the user's request."""
        if self._queue.is_busy(self):
            self._queue.cancel(self)
            self._panel.caption.setText("stopped")

    def _show_curves(self, curves: list[Curve]) -> None:
        """Plot `curves` in the colors of their channels. Hidden channels and alpha are left out."""
        self._curves = curves
        is_rgb = self._viewer.source.expression is not None and self._viewer.source.expression.ndim == 3
        tints = self._canvas.display_style.tints or RGB_TINTS * is_rgb
        colors = [QColor.fromRgbF(*tint) if any(tint) else None for tint in tints]
        self._panel.plot.show_curves(curves, colors or [get_color("accent")])

    def _update_colors(self) -> None:
        """Draw the curves of several channels again, since their colors may have changed."""
        if len(self._curves) > 1:
            self._show_curves(self._curves)


class LineProfileController(_ProbeController):
    """Plots the pixels along a line that the user drags on the source image."""

    def __init__(self, document: Document, viewer: ViewerController, panel: ProbePanel, queue: TaskQueue) -> None:
        """Add the line tool to the source pane of `viewer`. The other arguments are those of the base class."""
        super().__init__(document, viewer, panel, queue)
        self.tool = LineTool(self._canvas)
        self.tool.moved.connect(self.update_plot)

    def update_plot(self) -> None:
        """Read the pixels along the line, which starts across the middle of the image."""
        image, state = self._get_image(), self._document.state
        if image is None or state is None:
            if self.tool.line:
                self.tool.set_line(None)
            self._deactivate()
            return
        height, width = image.shape[:2]
        line = self.tool.line
        if line is None or (height, width) != self._image_shape:
            self._image_shape = height, width
            self.tool.set_line(line := ((height // 2, width // 10), (height // 2, width - 1 - width // 10)))
        coordinates = _create_distance_coordinates(
            line, *(state.cut.coordinate_indexes[axis] for axis in image.axis_order[:2])
        )
        plot, transform = self._panel.plot, self._viewer.contrast.get_value_transform(image)
        plot.set_ruler(Ruler(coordinates, range(coordinates.extent)))
        plot.set_extent(coordinates.extent)
        distance = float(f"{coordinates.get_value(coordinates.extent - 1):.4g}")
        length = f"{distance:g} {get_tick_unit(coordinates)}"  # 61720 instead of 6.172e+04
        caption = ", ".join(filter(None, (f"{line[0]} to {line[1]}", length, self._region.describe_unit())))
        read_curves = partial(read_line_profile, image, *line, transform, self._mask, self._viewer.cache)
        key = self._region.get_request_key(image)
        self._submit_read(key, lambda context, _: read_curves(context), "Line", caption)


def _create_distance_coordinates(
    line: tuple[Pixel, Pixel], rows: CoordinateIndex, columns: CoordinateIndex
) -> CoordinateIndex:
    """Return the distances of the pixels along `line`: in the unit of `rows` and `columns`, or else in pixels."""
    row_count, column_count = (abs(last - first) for first, last in zip(*line, strict=True))
    aspect, spacing = compute_aspect_ratio(rows, columns), get_pixel_spacing(columns)
    if not (aspect and spacing):
        aspect, spacing = 1.0, Spacing(1, "pixels")
    step_count = max(row_count, column_count)
    step = math.hypot(row_count * aspect, column_count) / step_count if step_count else 1
    return CoordinateIndex(Axis(), step_count + 1, Spacing(step * spacing.size, spacing.unit))


class SeriesController(_ProbeController):
    """Plots the pixel under the pointer along the frame axis. It stays on the last pixel when the pointer leaves."""

    def __init__(self, document: Document, viewer: ViewerController, panel: ProbePanel, queue: TaskQueue) -> None:
        """Follow the pointer over the source pane of `viewer`. The other arguments are those of the base class."""
        super().__init__(document, viewer, panel, queue)
        self._pixel: Pixel | None = None
        self._is_plot_connected = False
        self._hover_timer = QTimer(self, singleShot=True, interval=_HOVER_DELAY_MILLISECONDS)
        self._hover_timer.timeout.connect(self.update_plot)
        self._canvas.hovered.connect(self._on_hovered)
        self._canvas.overlay_painters.append(self._paint_marker)

    def _on_hovered(self, pixel: Pixel | None) -> None:
        """Plot the series of `pixel` shortly, if the plot is displayed and the pointer is over the image."""
        if pixel and self._request_key is not None and self._canvas.extent == self._image_shape:
            self._pixel = pixel
            if not self._hover_timer.isActive():
                self._hover_timer.start()

    def update_plot(self) -> None:
        """Read the series of the last pixel under the pointer, which is at first the center of the image."""
        image, state = self._get_image(), self._document.state
        axis = self._region.frame_axis if image else None
        if image is None or state is None or axis is None:
            if self._pixel:
                self._pixel = None
                self._canvas.update()
            self._deactivate()
            return
        height, width = image.shape[:2]
        if self._pixel is None or (height, width) != self._image_shape:
            self._pixel, self._image_shape = (height // 2, width // 2), (height, width)
        pixel_positions = dict(zip(image.axis_order, self._pixel, strict=False))
        base = self._viewer.apply_coefficients(state.base.expression)
        series = select_plane(base, [axis, *image.axis_order[2:]], self._document.positions | pixel_positions)
        plot = self._panel.plot
        if not self._is_plot_connected:
            self._is_plot_connected = True
            plot.clicked.connect(self._move_playhead)
        plot.set_ruler(Ruler.from_indices(state.cut.coordinate_indexes[axis], range(series.shape[0])))
        plot.set_extent(series.shape[0])
        plot.show_markers(None, self._document.positions[axis])
        labels = [f"{format_axis_label(state.cut, axis)} = {index}" for axis, index in pixel_positions.items()]
        self._submit_read(
            self._region.get_request_key(series),
            partial(read_series, series, self._region.get_value_transform(series), self._mask, self._viewer.cache),
            f"Pixel along {format_axis_label(state.cut, axis)}",
            ", ".join(filter(None, (*labels, self._region.describe_unit()))),
        )
        self._canvas.update()

    def _move_playhead(self, position: int) -> None:
        """Move the playhead of the plotted axis to `position`."""
        if (axis := self._region.frame_axis) is not None:
            self._document.set_position(axis, position)

    def _paint_marker(self, painter: QPainter, viewport: Viewport) -> None:
        """Circle the plotted pixel."""
        if self._pixel:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(PROBE_COLOR), 1.5))
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.drawEllipse(viewport.to_screen(self._pixel[0] + 0.5, self._pixel[1] + 0.5), 5, 5)
