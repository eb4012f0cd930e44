"""An image widget with zoom and pan. Only the visible pixels are rendered."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PySide6.QtCore import QEvent, QMarginsF, QPoint, QPointF, QRectF, QSizeF, Qt, Signal
from PySide6.QtGui import QBrush, QImage, QMouseEvent, QPainter, QPaintEvent, QPixmap, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QApplication, QWidget

from slabcut.engine.preview.downsampling import downsample_image
from slabcut.engine.preview.values import Tile
from slabcut.engine.runtime.cache import contains_selection
from slabcut.widgets.theme import get_color
from slabcut.widgets.viewer import annotations
from slabcut.widgets.viewer.annotations import Annotations, Ruler
from slabcut.widgets.viewer.label_rendering import DEFAULT_LABEL_OPACITY, paint_labels
from slabcut.widgets.viewer.rendering import DisplayStyle, render_image
from slabcut.widgets.viewer.roi import Point, Region
from slabcut.widgets.viewer.viewport import Viewport

_ZOOM_PER_NOTCH = 1.25
_MARGIN_PIXELS = 5


class ImageCanvas(QWidget):
    """Displays tiles of an image whose `extent` is `(row count, column count)`.

    The wheel zooms, a drag pans and a double click fits the image to the widget.
    """

    hovered = Signal(object)
    """Argument: the `(row, column)` under the pointer, or None outside the image."""
    clicked = Signal(object)
    """Argument: the clicked `(row, column)`."""
    viewport_changed = Signal()

    def __init__(self) -> None:
        """Create an empty canvas with square pixels that fits its image to the widget."""
        super().__init__()
        self.extent = (1, 1)
        self.tiles: list[Tile] = []
        """Tiles are painted in order, so a detail tile follows the overview."""
        self.display_style = DisplayStyle()
        self.label_opacity = DEFAULT_LABEL_OPACITY
        self.pointer: tuple[int, int] | None = None
        self.rulers: tuple[Ruler, ...] = ()
        """The row axis and the column axis, or an empty tuple for an image without ticks and scale bar."""
        self.annotations = Annotations()
        self.overlay_painters: list[Callable[[QPainter, Viewport], None]] = []
        """Functions that paint on top of the image, after `paint_overlay`."""
        self.linked_canvases: list[ImageCanvas] = []
        """The canvases that fit their images at the same scale as this one."""
        self._aspect: float | None = 1.0
        self._pixel_width = 1.0
        self._zoomed_viewport: Viewport | None = None
        self._viewport_cache: tuple[object, Viewport] | None = None
        self._pan_anchor: Point | None = None
        self._pan_start = QPointF()
        self._render_cache: tuple[Viewport, list[tuple[QRectF, QImage]]] | None = None
        self._tick_cache: tuple[object, list[tuple[QPoint, QPixmap]]] = None, []
        self.setMouseTracking(True)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setMinimumSize(40, 30)

    def show_tiles(self, extent: tuple[int, int], tiles: list[Tile]) -> None:
        """Display `tiles` of an image of shape `extent`. A changed `extent` resets the zoom."""
        if extent != self.extent:
            self._zoomed_viewport = None
        self.extent, self.tiles, self._render_cache = extent, tiles, None
        self.update()

    def set_display_style(self, style: DisplayStyle) -> None:
        """Set the levels and colors to `style`, and render the tiles again if it differs."""
        if style != self.display_style:
            self.display_style, self._render_cache = style, None
            self.update()

    def set_label_opacity(self, opacity: float) -> None:
        """Draw the labels of the tiles at `opacity`, from 0 to 1."""
        self.label_opacity, self._render_cache = opacity, None
        self.update()

    def set_aspect(self, aspect: float | None, pixel_width: float = 1.0) -> None:
        """Set the height-to-width ratio of a pixel, or None to fill the widget. A change resets the zoom.

        `pixel_width` is the width of a pixel in a unit that `linked_canvases` share.
        """
        if (aspect, pixel_width) != (self._aspect, self._pixel_width):
            self._aspect, self._pixel_width = aspect, pixel_width
            self.zoom_to_fit()

    def set_annotations(self, **changes: bool) -> None:
        """Turn the fields of `annotations` in `changes` on or off."""
        self.annotations = self.annotations._replace(**changes)
        self.update()

    @property
    def margins(self) -> QMarginsF:
        """The screen pixels around a fitted image. The left and the bottom margin hold the ticks."""
        ruler_width = annotations.get_ruler_width(self.font()) if self.annotations.ticks else _MARGIN_PIXELS
        return QMarginsF(ruler_width, _MARGIN_PIXELS, _MARGIN_PIXELS, ruler_width)

    @property
    def full_region(self) -> Region:
        """The region that covers the whole image."""
        return Region((0, self.extent[0]), (0, self.extent[1]))

    @property
    def viewport(self) -> Viewport:
        """The current mapping between image and widget coordinates. It is cached, since each frame needs it often."""
        size, upwards = (self.height(), self.width()), self.display_style.upwards
        geometry = self._aspect, self._pixel_width, self.get_fit_bounds(), self.margins.left()
        key = None if self.linked_canvases else (self._zoomed_viewport, size, upwards, geometry)
        if self._viewport_cache is None or key is None or key != self._viewport_cache[0]:
            viewport = self._zoomed_viewport or self.compute_fit_viewport()
            self._viewport_cache = key, replace(viewport, size=size, upwards=upwards)
        return self._viewport_cache[1]

    @property
    def zoom_factor(self) -> float | None:
        """The scale relative to that of the fitted image, or None unless the user zoomed or panned."""
        zoomed = self._zoomed_viewport
        return None if zoomed is None else zoomed.scale[1] / self.compute_fit_viewport().scale[1]

    def compute_fit_viewport(self) -> Viewport:
        """Return the viewport that fits the region of `get_fit_bounds`, at a scale that suits `linked_canvases` too."""
        viewport, margins = self._fit_region(), self.margins
        if self._aspect is not None:
            canvases = [canvas for canvas in (self, *self.linked_canvases) if canvas is self or canvas.tiles]
            column_scale = self._pixel_width * min(
                canvas._fit_region().scale[1] / canvas._pixel_width for canvas in canvases
            )
            viewport = replace(viewport, scale=(column_scale * self._aspect, column_scale))
        screen_center = QRectF(self.rect()).marginsRemoved(margins).center()
        return replace(viewport, upwards=self.display_style.upwards).pan_to(viewport.center, screen_center)

    def _fit_region(self) -> Viewport:
        """Return the viewport with the largest scale at which the region of `get_fit_bounds` fits this widget."""
        region, margin = self.get_fit_bounds()
        return Viewport.from_region(region, QSizeF(self.size()), self.margins + float(margin), self._aspect)

    def get_fit_bounds(self) -> tuple[Region, float]:
        """Return the region that `zoom_to_fit` displays, and an additional margin in screen pixels."""
        return self.full_region, 0

    def zoom_to_fit(self) -> None:
        """Reset the zoom and pan so that the whole image is visible, and emit `viewport_changed`."""
        self.set_viewport(None)

    def zoom(self, notches: float, anchor: QPointF | None = None) -> None:
        """Zoom in by `notches` wheel steps around the widget position `anchor` (default: the center).

        Negative `notches` zoom out. A zoom to a quarter of the fitted scale or less is ignored.
        """
        viewport = self.viewport.zoom_by(_ZOOM_PER_NOTCH**notches, anchor or QRectF(self.rect()).center())
        min_scale = self.compute_fit_viewport().scale[1] / 4
        self.set_viewport(viewport if viewport.scale[1] > min_scale else self._zoomed_viewport)

    def set_viewport(self, viewport: Viewport | None) -> None:
        """Set `viewport`, or fit the image to the widget if it is None, and emit `viewport_changed`."""
        self._zoomed_viewport = viewport
        self.update()
        self.viewport_changed.emit()

    def get_visible_ranges(self) -> tuple[range, range]:
        """Return the visible rows and columns, with the largest steps that give each screen pixel its own value."""
        viewport = self.viewport
        steps = [max(1, int(1 / (scale * self.devicePixelRatio()))) for scale in viewport.scale]
        rows, columns = (viewport.get_visible_range(axis, self.extent[axis])[:: steps[axis]] for axis in (0, 1))
        return rows, columns

    def get_screen_shape(self) -> tuple[int, int]:
        """Return the height and the width of the whole image at the current zoom, in device pixels."""
        height, width = (
            max(1, int(extent * scale * self.devicePixelRatio()))
            for extent, scale in zip(self.extent, self.viewport.scale, strict=True)
        )
        return height, width

    def get_value(self, row: int, column: int) -> Any:
        """Return the value at `row` and `column`, or None if it is unreadable or no loaded tile contains it."""
        for tile in reversed(self.tiles):
            if row in tile.rows and column in tile.columns and not tile.downsampling:
                tile_coords = tile.rows.index(row), tile.columns.index(column)
                is_unreadable = any(region.contains_index(*tile_coords) for region in tile.unreadable_regions)
                return None if is_unreadable else tile.values[tile_coords]
        return None

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the visible tiles, their unreadable regions, the overlay and the annotations. Renderings are cached."""
        viewport = self.viewport
        if self._render_cache is None or self._render_cache[0] != viewport:
            rendered_tiles = [rendered for tile in self.tiles if (rendered := self._render_tile(tile, viewport))]
            self._render_cache = viewport, rendered_tiles
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), get_color("canvas"))
            if not self.tiles:
                return
            # A zoomed image must not cover the ticks.
            content_rect = QRectF(self.rect()).marginsRemoved(self.margins if self.annotations.ticks else QMarginsF())
            image_rect = viewport.to_screen_rect(self.full_region) & content_rect
            painter.setClipRect(content_rect)
            for target_rect, image in self._render_cache[1]:
                painter.drawImage(target_rect, image)
            self._paint_pixel_values(painter, viewport)
            self._paint_unreadable_regions(painter, viewport)
            painter.setClipRect(content_rect + QMarginsF(4, 4, 4, 4))  # room for the handles of a region
            for paint_overlay in (self.paint_overlay, *self.overlay_painters):
                painter.save()
                paint_overlay(painter, viewport)
                painter.restore()
            painter.setClipping(False)
            if self.rulers and self.annotations.ticks and not image_rect.isEmpty():
                self._paint_ticks(painter, viewport, image_rect)
            if self.rulers and self.annotations.scale_bar and (spacing := self.rulers[1].spacing):
                annotations.paint_scale_bar(painter, viewport, spacing, image_rect)

    def _paint_ticks(self, painter: QPainter, viewport: Viewport, image_rect: QRectF) -> None:
        """Paint the ticks along `image_rect`. They are cached as pixmaps, since they stay from frame to frame."""
        pixel_ratio = self.devicePixelRatio()
        if (key := (viewport, self.rulers, image_rect, get_color("muted"), pixel_ratio)) != self._tick_cache[0]:
            strips = annotations.render_rulers(viewport, self.rulers, image_rect, self.font(), pixel_ratio)
            self._tick_cache = key, strips
        for position, pixmap in self._tick_cache[1]:
            painter.drawPixmap(position, pixmap)

    def _paint_pixel_values(self, painter: QPainter, viewport: Viewport) -> None:
        """Write the displayed value into each visible pixel, if the zoom leaves room and the values are loaded."""
        if not self.annotations.pixel_values or min(viewport.scale) < annotations.MIN_VALUE_CELL_PIXELS:
            return
        tile, style = self.tiles[-1], self.display_style
        rows, columns = (viewport.get_visible_range(axis, self.extent[axis]) for axis in (0, 1))
        if tile.downsampling or not (
            rows and columns and contains_selection((tile.rows, tile.columns), (rows, columns))
        ):
            return
        top, left = tile.rows.index(rows[0]), tile.columns.index(columns[0])
        visible = slice(top, top + len(rows)), slice(left, left + len(columns))
        values, mask = tile.values[visible], None if tile.full_mask is None else tile.full_mask[visible]
        texts = annotations.format_pixel_values(style.transform.to_real(values[::-1] if style.upwards else values))
        rect = viewport.to_screen_rect(Region((rows.start, rows.stop), (columns.start, columns.stop)))
        annotations.paint_pixel_values(painter, rect, texts, render_image(values, style, mask))

    def _paint_unreadable_regions(self, painter: QPainter, viewport: Viewport) -> None:
        """Hatch the regions of each tile that could not be read."""
        for tile in self.tiles:
            for region in tile.unreadable_regions:
                bounds = (
                    (indices[offsets[0]], min(extent, indices[offsets[-1]] + indices.step))
                    for indices, offsets, extent in zip(
                        (tile.rows, tile.columns), region.ranges, self.extent, strict=True
                    )
                )
                rect = viewport.to_screen_rect(Region(*bounds)) & QRectF(self.rect())
                painter.fillRect(rect, get_color("error_background"))
                painter.fillRect(rect, QBrush(get_color("error"), Qt.BrushStyle.BDiagPattern))

    def paint_overlay(self, painter: QPainter, viewport: Viewport) -> None:
        """Paint on top of the image. Subclasses override this; the default paints nothing."""

    def _render_tile(self, tile: Tile, viewport: Viewport) -> tuple[QRectF, QImage] | None:
        """Return the widget rectangle and the image of the part of `tile` inside `viewport`, or None if there is none.

        Values are downsampled to the screen resolution before they are colored.
        """
        style, values, mask = self.display_style, tile.values, tile.full_mask
        steps: list[float] = [tile.rows.step, tile.columns.step]
        needed_shape = tuple(map(min, self.get_screen_shape(), self.extent))
        for overview in tile.overviews:
            if overview.method == style.downsampling and all(map(operator.ge, overview.values.shape, needed_shape)):
                values, mask = overview.values, overview.mask
                steps = [extent / count for extent, count in zip(self.extent, values.shape, strict=False)]
        slices, bounds, shape = [], [], []
        for axis, (origin, step) in enumerate(zip((tile.rows.start, tile.columns.start), steps, strict=True)):
            visible = viewport.get_visible_range(axis, self.extent[axis])
            start = max(0, math.floor((visible.start - origin) / step))
            stop = min(values.shape[axis], math.ceil((visible.stop - origin) / step))
            if start >= stop:
                return None
            begin, end = origin + round(start * step), min(self.extent[axis], origin + round(stop * step))
            slices.append(slice(start, stop))
            bounds.append((begin, end))
            # Rounding down makes Qt repeat a row or column. Otherwise it would drop one, with the features in it.
            shape.append(max(1, int((end - begin) * viewport.scale[axis] * self.devicePixelRatio())))
        mask = None if mask is None else mask[*slices]
        values, mask = downsample_image(
            values[*slices], (shape[0], shape[1]), style.downsampling, style.transform, mask
        )
        image = render_image(values, style, mask)
        if tile.labels is not None and self.label_opacity:
            label_slices = (
                slice((begin - indices.start) // indices.step, -((indices.start - end) // indices.step))
                for (begin, end), indices in zip(bounds, (tile.rows, tile.columns), strict=True)
            )
            paint_labels(image, tile.labels[*label_slices], self.label_opacity, upwards=style.upwards)
        return viewport.to_screen_rect(Region(*bounds)), image

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Emit `viewport_changed`, since the visible part of the image depends on the widget's size."""
        self.viewport_changed.emit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Zoom around the pointer by the wheel's rotation."""
        self.zoom(event.angleDelta().y() / 120, event.position())

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Start panning from the image point under the pointer."""
        self._pan_anchor, self._pan_start = self.viewport.to_data(event.position()), event.position()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Pan during a drag. Store the pixel under the pointer (None outside) in `pointer`, and emit `hovered`."""
        if self._pan_anchor is not None:
            self.set_viewport(self.viewport.pan_to(self._pan_anchor, event.position()))
        row, column = map(math.floor, self.viewport.to_data(event.position()))
        self.pointer = (row, column) if 0 <= row < self.extent[0] and 0 <= column < self.extent[1] else None
        self.hovered.emit(self.pointer)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """Stop panning. Emit `clicked` if the left button was released over a pixel without a drag."""
        anchor, self._pan_anchor = self._pan_anchor, None
        is_still = (event.position() - self._pan_start).manhattanLength() < QApplication.startDragDistance()
        if anchor is not None and is_still and event.button() == Qt.MouseButton.LeftButton:
            row, column = map(math.floor, anchor)
            if self.tiles and 0 <= row < self.extent[0] and 0 <= column < self.extent[1]:
                self.clicked.emit((row, column))

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Fit the image to the widget."""
        self.zoom_to_fit()

    def leaveEvent(self, event: QEvent) -> None:
        """Clear `pointer`, and emit `hovered` with None."""
        self.pointer = None
        self.hovered.emit(None)
