"""Supplies the result pane, whose planes may be binned, resized or projected from much more data."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPainter, QPen

from slabcut.app.gui.controllers.viewer.contrast import ColorSpec, ContrastController
from slabcut.app.gui.controllers.viewer.pane import CURVES, PaneController
from slabcut.app.gui.controllers.viewer.resolver import BackgroundResolver
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.task_queue import TaskQueue, TaskQueues
from slabcut.engine import SlabcutError
from slabcut.engine.config import config
from slabcut.engine.execution.computed import find_computed_source, list_computed_sources
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.coordinates import preload_coordinates
from slabcut.engine.preview import overviews, planes
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.computed_planes import is_quickly_computed, read_computed_plane
from slabcut.engine.preview.label_planes import add_labels
from slabcut.engine.preview.result_indices import find_stored_indices, map_positions
from slabcut.engine.preview.statistics import MAX_POINT_COUNT
from slabcut.engine.preview.values import Curve, Tile, ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array
from slabcut.resources import REGION_COLOR
from slabcut.widgets.viewer.pane import Pane
from slabcut.widgets.viewer.rendering import DisplayStyle
from slabcut.widgets.viewer.viewport import Viewport

_FILTER_MESSAGE = "Evaluating the filter…"


class ResultPaneController(PaneController):
    """A `PaneController` that reads computed planes on their own queue, and displays them as they fill in."""

    _uses_stored_levels = False  # the result is what an export writes

    def __init__(
        self, pane: Pane, document: Document, queues: TaskQueues, cache: PreviewCache, contrast: ContrastController
    ) -> None:
        """Supply `pane` with the result of `document`, read on `queues` through `cache` and styled by `contrast`."""
        super().__init__(pane, queues.frames, queues, cache, contrast)
        self._document, self._computation_queue = document, queues.results
        self._own_levels: tuple[object, tuple[tuple[float, float], ...]] = None, ()
        self._computation_seconds = math.inf
        """How long the last computed plane took, or infinity if it is slow enough to report its progress."""
        self._resolver = BackgroundResolver(document, queues.results, self)
        pane.canvas.overlay_painters.append(self._paint_playhead)
        document.position_changed.connect(self._update_playhead)
        self._resolver.progressed.connect(pane.show_progress)
        contrast.levels_discarded.connect(self._discard_levels)
        pane.canvas.clicked.connect(self.seek_source)
        pane.plot_created.connect(lambda: pane.plot.clicked.connect(lambda index: self.seek_source((index,))))

    def show_missing_result(self) -> None:
        """Display why the document has no result. While only a mask is being applied, the last plane stays."""
        state, resolution = self._document.state, self._document.resolution
        if not resolution.is_pending:
            self.show_message(resolution.error_message, "error")
        elif state and state.cut.frame_filter and resolution.filtered_indices is None:
            if self.pane.message.text() != _FILTER_MESSAGE or self.kind:
                self.show_message(_FILTER_MESSAGE)
                self.pane.set_busy(True)
        else:
            return
        self.pane.caption.setText("")

    def seek_source(self, indices: tuple[int, ...]) -> None:
        """Move the playheads to the element at `indices` of the displayed plane, as for a click on a virtual image."""
        if (plane := self.expression) is None:
            return
        for axis, index in zip(plane.axis_order, indices, strict=False):
            is_displayed = axis in self._document.axes.plane_axes and self.kind != CURVES
            is_stepped = axis in self._document.positions and not is_displayed
            if is_stepped and index < len(plane.ranges[axis]):
                self._document.set_position(axis, find_stored_indices(plane.source, axis, plane.ranges[axis][index])[0])

    def _find_playhead_pixel(self) -> tuple[int, int] | None:
        """Return the pixel that the source pane displays the input of, or None unless the image is a virtual one."""
        image, document = self._displayed_image, self._document
        axes = image.axis_order[:2] if image else ()
        if image is None or not set(axes) <= set(document.positions) - set(document.axes.plane_axes):
            return None
        positions = map_positions(image, document.positions)
        row, column = (planes.find_nearest_index(image.ranges[axis], positions[axis]) for axis in axes)
        return row, column

    def _update_playhead(self) -> None:
        """Repaint the image if it has a marker for the playheads."""
        if self._find_playhead_pixel():
            self.pane.canvas.update()

    def _paint_playhead(self, painter: QPainter, viewport: Viewport) -> None:
        """Circle the pixel at the playheads of a virtual image, with `painter` in `viewport`."""
        if pixel := self._find_playhead_pixel():
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(REGION_COLOR), 2))
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.drawEllipse(viewport.to_screen(pixel[0] + 0.5, pixel[1] + 0.5), 6, 6)

    def get_reduction_key(self) -> object:
        """Return a key for the reductions of the displayed image, or None if the source's levels suit that image.

        A sum, a standard deviation and a virtual image are on another scale. Another projection has its own automatic
        levels, but follows the source's if the user set only those.
        """
        if self._displayed_image is None or self.color_spec.fixed_levels:
            return None
        state = self._contrast.state
        sources = [item for item in list_computed_sources(self._displayed_image) if isinstance(item, ReducedSource)]
        key = tuple((source.reducer.method, frozenset(source.changed_axes)) for source in sources)
        for source in sources:
            projected_axes = {axis for axis in source.changed_axes if source.metadata.shape[axis] == 1}
            if (
                source.reducer.method in ("sum", "std")
                or projected_axes & set(self._document.axes.plane_axes)
                or (projected_axes and (key in state.result_levels or not state.manual_keys))
            ):
                return key
        return None

    def _compute_style(self, tile: Tile, transform: ValueTransform) -> DisplayStyle:
        """Return the style of `tile` under `transform`, with levels from the result's first plane if it needs those."""
        style, image = super()._compute_style(tile, transform), self._displayed_image
        if image is None or (reduction_key := self.get_reduction_key()) is None:
            return style
        key, levels = self._own_levels
        if key != (new_key := (image.source, image.axis_order, self.color_spec.channels, transform)):
            # The levels of a partial plane are replaced soon, so its small overview is sufficient.
            sample = tile
            if tile.overviews and not self._is_complete:
                sample = tile._replace(values=tile.overviews[0].values, mask=tile.overviews[0].mask)
            levels = self._contrast.compute_levels(self.color_spec, sample, transform)
            self._own_levels = new_key if self._is_complete else None, levels
        levels = self._contrast.apply_result_levels(self.color_spec, reduction_key, levels)
        return replace(style, levels=levels[: len(style.levels)])

    def _discard_levels(self) -> None:
        """Forget the result's own levels, so that they are computed again."""
        self._own_levels = None, ()

    @property
    def _is_computed(self) -> bool:
        """True if the requested expression is binned, resized, projected or masked."""
        return self.expression is not None and find_computed_source(self.expression.source) is not None

    def cancel_read(self) -> None:
        """Stop a running read at the user's request. A stopped computation is not restarted by stepping."""
        self._resolver.cancel_resolution()
        if self.is_loading and self._is_computed:
            self._show_final_message("Stopped. Edit the cut, or reload, to compute the result again.")
        else:
            super().cancel_read()

    def _on_read_failed(self, error: SlabcutError) -> None:
        """Display `error`, unless a newer read is pending. A failed computation is not restarted by stepping."""
        if self._is_computed and not self.is_loading:
            self._show_final_message(str(error), "error", error)
        else:
            super()._on_read_failed(error)

    def _show_final_message(self, text: str, role: str = "muted", error: SlabcutError | None = None) -> None:
        """Call `show_message` with the arguments, and keep the message until another plane is requested."""
        request_key = self._request_key
        self.show_message(text, role, error)
        self._request_key = request_key

    def _choose_queue(self, *, slow: bool) -> tuple[TaskQueue, bool]:
        """Return the queue for a read that is `slow` or not, and whether the previous read may finish first."""
        if self.expression is None or not self._is_computed:
            return super()._choose_queue(slow=slow)
        is_fast = self._computation_seconds < config.max_live_scan_seconds  # as with the data on a GPU
        return self._computation_queue, is_fast or is_quickly_computed(self.expression, self._cache)

    def _read_image(self, image: ArrayExpression, color_spec: ColorSpec) -> None:
        """Start reading `image`, progressively if it is computed and fits in memory, and show it with `color_spec`."""
        if not self._is_computed or planes.is_large_image(image):
            super()._read_image(image, color_spec)
            return
        rows, columns = map(range, image.shape[:2])
        method, transform = self._contrast.get_downsampling(color_spec), self._contrast.get_value_transform(image)

        def create_tile(values: Array, context: ExecutionContext, *, is_complete: bool) -> Tile:
            """Return the tile of `values` with its overview, mask and, if `is_complete`, labels. `context` reads."""
            mask = self._mask_reader.read_mask(image, color_spec.mask, context)
            labels = color_spec.labels if is_complete else None  # they take a reduction of their own
            tile = add_labels(Tile(values, rows, columns, mask=mask), image, labels, self._cache, context)
            return overviews.add_overview(tile, method, transform)

        self._compute_plane(image, create_tile, partial(self._show_tile, image, color_spec, []))

    def _read_line(self, line: ArrayExpression) -> None:
        """Start reading the curve of `line`, progressively if it is computed and has a point for each element."""
        if not self._is_computed or line.shape[0] > MAX_POINT_COUNT:
            super()._read_line(line)
            return
        transform = self._contrast.get_value_transform(line)

        def create_curve(values: Array, context: ExecutionContext, **_: bool) -> Curve:
            """Return the curve of `values`, with NaN where they are invalid or the mask that `context` reads is set."""
            mask, y = read_mask(line, context), transform.to_float(values)
            return Curve(np.arange(len(y)), y if mask is None else np.where(mask, np.nan, y))

        self._compute_plane(line, create_curve, self._show_curve)

    def _compute_plane(self, plane: ArrayExpression, convert: Callable[..., Any], show: Callable[..., None]) -> None:
        """Read the computed `plane`, and call `show` with `convert` of its partial and its final values."""

        def read_plane(context: ExecutionContext, send_partial: Callable[[Any], None]) -> tuple[Any, float | None]:
            """Return the converted plane and None, and pass each partial one with its progress to `send_partial`."""

            def on_progress(values: Array, fraction: float) -> None:
                """Send the converted partial `values` with `fraction`."""
                self._computation_seconds = math.inf
                send_partial((convert(values, context, is_complete=False), fraction))

            preload_coordinates(plane.source.metadata.create_coordinate_indexes())  # for the ticks
            start_time = time.monotonic()
            values = read_computed_plane(plane, self._cache, context, on_progress)
            self._computation_seconds = time.monotonic() - start_time
            return convert(values, context, is_complete=True), None

        def on_result(update: tuple[Any, float | None], complete: bool = True) -> None:
            """Display the plane and the progress in `update`. `complete` is False for a partial plane."""
            self.pane.show_progress(update[1])
            show(update[0], complete=complete)

        self.pane.show_progress(None)
        self._submit_read(read_plane, on_result)
