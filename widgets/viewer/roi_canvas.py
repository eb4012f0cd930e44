"""An image canvas with an editable region of interest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import QEvent, QLineF, QMarginsF, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPainterPath, QPen

from slabcut.engine.editing.index_sets import IndexSet
from slabcut.resources import REGION_COLOR
from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.roi import BEGIN, END, MIDDLE, DragConstraints, Region, RegionDrag
from slabcut.widgets.viewer.viewport import Viewport

_HANDLE_TOLERANCE_PIXELS = 6
_DRAG_THRESHOLD_PIXELS = 3
_MIN_GRID_SPACING_PIXELS = 4
_MASK_COLOR = QColor(10, 12, 18, 130)
_Cursor = Qt.CursorShape


class RegionOutline(NamedTuple):
    """What the canvas displays for a named region. `color` is "#rrggbb"."""

    name: str
    color: str
    region: Region
    is_visible: bool


class RegionCanvas(ImageCanvas):
    """An `ImageCanvas` on which the left button draws, moves and resizes `region`, and other buttons pan.

    A drag only emits `region_dragged`. The owner updates `region`.
    """

    region_dragged = Signal(object)
    """Argument: the requested `Region`."""
    drag_finished = Signal()
    outline_pressed = Signal(int)
    """Argument: the index of an inactive outline. The owner makes it `region`, which the same press then drags."""
    new_region_started = Signal()
    """Emitted before the first `region_dragged` of a drag that draws outside all the outlines, if there are any."""

    def __init__(self) -> None:
        """Create a canvas whose region is the whole image, with no drag constraints, grid or crosshair."""
        super().__init__()
        self.region = self.full_region
        self.listed_indices: tuple[IndexSet | None, ...] = ()
        """For the rows and the columns, the indices of `region` that a list selects, or None for all of them."""
        self.constraints = DragConstraints()
        self.grid_spacing: tuple[int, int] | None = None
        self.crosshair: tuple[int, int] | None = None
        self.outlines: Sequence[RegionOutline] = ()
        self._active_index = 0
        self._is_adding_region = False
        self._drag: RegionDrag | None = None
        self._press_position: QPointF | None = None
        """The position of the press, or None once the pointer has moved beyond the drag threshold."""

    def show_outlines(self, outlines: Sequence[RegionOutline], active_index: int) -> None:
        """Display the `outlines` of named regions. That at `active_index` gives `region` its name and color."""
        if (outlines, active_index) != (self.outlines, self._active_index):
            self.outlines, self._active_index = outlines, active_index
            self.update()

    def get_fit_bounds(self) -> tuple[Region, float]:
        """Return the region that `zoom_to_fit` displays, and an additional margin in screen pixels.

        If out-of-bounds regions are allowed, it covers both the image and `region`, with a margin to drag into.
        """
        if not self.constraints.allow_out_of_bounds:
            return super().get_fit_bounds()
        # Fit to the region at the start of the drag, so that the image does not move under the pointer.
        region = self._drag.region if self._drag else self.region
        rows, columns = (
            (min(0, begin), max(end, extent)) for (begin, end), extent in zip(region, self.extent, strict=True)
        )
        return Region(rows, columns), min(self.width(), self.height()) / 12

    def paint_overlay(self, painter: QPainter, viewport: Viewport) -> None:
        """Dim the image outside the region, and paint the guides and the region's outline and handles."""
        clip_rect = QRectF(self.rect()).marginsAdded(QMarginsF(9, 9, 9, 9))
        image_rect = viewport.to_screen_rect(self.full_region) & clip_rect
        region_rect = viewport.to_screen_rect(self.region)
        mask_path = QPainterPath()
        mask_path.addRect(image_rect)
        mask_path.addRect(region_rect & image_rect)
        for outline in self.outlines:
            if outline.is_visible:
                outline_path = QPainterPath()
                outline_path.addRect(viewport.to_screen_rect(outline.region) & image_rect)
                mask_path -= outline_path
        painter.fillPath(mask_path, _MASK_COLOR)
        self._dim_list_gaps(painter, viewport, image_rect)
        self._paint_guides(painter, viewport, image_rect)

        for outline in self.outlines:
            if outline.is_visible:
                self._paint_outline(painter, outline, viewport.to_screen_rect(outline.region) & clip_rect)
        if self.outlines and not self.outlines[self._active_index].is_visible:
            return
        color = QColor(self.outlines[self._active_index].color if self.outlines else REGION_COLOR)
        painter.setPen(QPen(color, 1.5, j=Qt.PenJoinStyle.MiterJoin))
        painter.drawRect(region_rect & clip_rect if region_rect.isValid() else region_rect)
        painter.setPen(QColor("black"))
        painter.setBrush(color)
        for handle_point in filter(clip_rect.contains, _get_handle_points(region_rect)):
            painter.drawRect(QRectF(handle_point.x() - 3, handle_point.y() - 3, 6, 6))

    def _paint_outline(self, painter: QPainter, outline: RegionOutline, rect: QRectF) -> None:
        """Paint the border of `outline` at `rect`, and its name above that, or inside it at the top of the canvas."""
        if rect.isEmpty():
            return
        painter.setPen(QPen(QColor(outline.color), 1.5, j=Qt.PenJoinStyle.MiterJoin))
        painter.drawRect(rect)
        metrics = painter.fontMetrics()
        text = metrics.elidedText(outline.name, Qt.TextElideMode.ElideRight, max(80, int(rect.width())))
        top = rect.top() - metrics.height() if rect.top() >= metrics.height() else max(0.0, rect.top())
        label_rect = QRectF(max(0.0, rect.left() - 1), top, metrics.horizontalAdvance(text) + 10, metrics.height())
        painter.fillRect(label_rect, QColor(outline.color))
        painter.setPen(QColor("black"))
        painter.drawText(label_rect, Qt.AlignmentFlag.AlignCenter, text)

    def _find_outline(self, point: QPointF) -> int | None:
        """Return the index of the smallest visible outline that contains the widget position `point`, or None."""
        rects = {
            index: rect
            for index, outline in enumerate(self.outlines)
            if outline.is_visible and (rect := self.viewport.to_screen_rect(outline.region)).contains(point)
        }
        return min(
            rects,
            key=lambda index: (rects[index].width() * rects[index].height(), index != self._active_index),
            default=None,
        )

    def _dim_list_gaps(self, painter: QPainter, viewport: Viewport, image_rect: QRectF) -> None:
        """Dim the rows and columns of the region that `listed_indices` omits, within `image_rect` of `viewport`."""
        for axis, indices in enumerate(self.listed_indices):
            visible, (begin, end) = viewport.get_visible_range(axis, self.extent[axis]), self.region[axis]
            start, stop = max(begin, visible.start), min(end, visible.stop)
            if indices is not None and start < stop:
                runs = indices.find_runs(start, stop, round((stop - start) * viewport.scale[axis]))
                edges = [start, *itertools.chain(*runs), stop]
                for gap in zip(edges[::2], edges[1::2], strict=True):
                    region = Region(self.region[0], gap) if axis else Region(gap, self.region[1])
                    painter.fillRect(viewport.to_screen_rect(region) & image_rect, _MASK_COLOR)

    def _paint_guides(self, painter: QPainter, viewport: Viewport, image_rect: QRectF) -> None:
        """Paint the chunk grid and the crosshair across `image_rect`. Grid lines that are too dense are omitted."""

        def create_line(axis: int, coordinate: float) -> QLineF:
            """Return the line across `image_rect` at `coordinate`: horizontal for `axis` 0, vertical for 1."""
            point = viewport.to_screen(coordinate, coordinate)
            if axis == 0:
                return QLineF(image_rect.left(), point.y(), image_rect.right(), point.y())
            return QLineF(point.x(), image_rect.top(), point.x(), image_rect.bottom())

        painter.setPen(QColor(90, 200, 255, 140))
        for axis, spacing in enumerate(self.grid_spacing or ()):
            if spacing * viewport.scale[axis] >= _MIN_GRID_SPACING_PIXELS:
                visible = viewport.get_visible_range(axis, self.extent[axis])
                for coordinate in range(-(-visible.start // spacing) * spacing, visible.stop, spacing):
                    painter.drawLine(create_line(axis, coordinate))
        painter.setPen(QPen(QColor(110, 255, 170, 200), 1, Qt.PenStyle.DashLine))
        for axis, coordinate in enumerate(self.crosshair or ()):
            painter.drawLine(create_line(axis, coordinate + 0.5))

    def _find_handle(self, point: QPointF) -> tuple[int, int] | None:
        """Return the `RegionDrag.handle` at the widget position `point`, or None if a drag there draws a region."""
        region_rect = self.viewport.to_screen_rect(self.region)
        if not region_rect.marginsAdded(QMarginsF(*[_HANDLE_TOLERANCE_PIXELS] * 4)).contains(point):
            return None

        def classify_position(position: float, begin: float, end: float) -> int:
            """Return `BEGIN` or `END` if `position` is near or beyond that edge, and `MIDDLE` otherwise."""
            inset = min(_HANDLE_TOLERANCE_PIXELS, (end - begin) / 4)
            return BEGIN if position < begin + inset else END if position > end - inset else MIDDLE

        vertical = classify_position(point.y(), region_rect.top(), region_rect.bottom())
        horizontal = classify_position(point.x(), region_rect.left(), region_rect.right())
        handle = self._flip_handle((vertical, horizontal))
        # A full-image region is dragged only by its handles, so that a new region can start at the image's edge.
        offsets = (point - handle_point for handle_point in _get_handle_points(region_rect))
        is_on_handle = any(max(abs(offset.x()), abs(offset.y())) <= _HANDLE_TOLERANCE_PIXELS for offset in offsets)
        return handle if is_on_handle or self.region != self.full_region else None

    def _flip_handle(self, handle: tuple[int, int]) -> tuple[int, int]:
        """Convert `handle` between screen and data orientation, which differ if row 0 is at the bottom."""
        return (-handle[0] if self.display_style.upwards else handle[0]), handle[1]

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """On a left press, start moving, resizing or drawing the region. Shift always draws; other buttons pan."""
        if event.button() != Qt.MouseButton.LeftButton or not self.tiles:
            super().mousePressEvent(event)
            return
        is_new_region = event.modifiers() & Qt.KeyboardModifier.ShiftModifier
        handle = None if is_new_region else self._find_handle(event.position())
        index = None if is_new_region else self._find_outline(event.position())
        if index is not None and index != self._active_index and handle in (None, (MIDDLE, MIDDLE)):
            self.outline_pressed.emit(index)
            handle = self._find_handle(event.position())
        self._is_adding_region = bool(self.outlines) and not (
            handle or is_new_region or self.region == self.full_region
        )
        self._drag = RegionDrag(
            self.region, handle, self.viewport.to_data(event.position()), self.extent, self.constraints
        )
        self._press_position = event.position()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Emit `region_dragged` once a drag passes the threshold, or else update the cursor for the handle there.

        Panning and `hovered` work as in `ImageCanvas`.
        """
        super().mouseMoveEvent(event)
        if self._drag is None:
            handle = self._find_handle(event.position())
            if handle is None and self._find_outline(event.position()) not in (None, self._active_index):
                handle = MIDDLE, MIDDLE
            self.setCursor(_get_cursor_shape(handle and self._flip_handle(handle)))
        elif (
            self._press_position is None
            or (event.position() - self._press_position).manhattanLength() > _DRAG_THRESHOLD_PIXELS
        ):
            self._press_position = None
            if self._is_adding_region:
                self._is_adding_region = False
                self.new_region_started.emit()
            self.region_dragged.emit(self._drag.compute_region(self.viewport.to_data(event.position())))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """Stop panning. On a left release, emit `drag_finished` after a drag, or `clicked` for a click on a pixel."""
        super().mouseReleaseEvent(event)
        if self._drag is None or event.button() != Qt.MouseButton.LeftButton:
            return
        drag, self._drag = self._drag, None
        if self._press_position is None:
            self.drag_finished.emit()
        elif all(0 <= coordinate < extent for coordinate, extent in zip(drag.press_point, self.extent, strict=True)):
            self.clicked.emit(tuple(map(int, drag.press_point)))
        self.update()

    def event(self, event: QEvent) -> bool:
        """End a drag if `event` hides the canvas or deactivates its window, since no release may follow."""
        if event.type() in (QEvent.Type.Hide, QEvent.Type.WindowDeactivate) and self._drag is not None:
            self._drag = None
            self.drag_finished.emit()
        return super().event(event)


def _get_handle_points(rect: QRectF) -> list[QPointF]:
    """Return the four corners and the four edge midpoints of `rect`."""
    xs, ys = (rect.left(), rect.center().x(), rect.right()), (rect.top(), rect.center().y(), rect.bottom())
    return [QPointF(x, y) for x in xs for y in ys if QPointF(x, y) != rect.center()]


def _get_cursor_shape(handle: tuple[int, int] | None) -> Qt.CursorShape:
    """Return the cursor for `handle`, in screen orientation. None gives the cursor for drawing."""
    if handle is None:
        return _Cursor.CrossCursor
    vertical, horizontal = handle
    if vertical and horizontal:
        return _Cursor.SizeFDiagCursor if vertical == horizontal else _Cursor.SizeBDiagCursor
    return _Cursor.SizeVerCursor if vertical else _Cursor.SizeHorCursor if horizontal else _Cursor.SizeAllCursor
