"""Arranges the source and the panes of linked cameras in a grid."""

import math

from PySide6.QtCore import QRectF, QSize, Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from slabcut.widgets.viewer.image_canvas import ImageCanvas
from slabcut.widgets.viewer.pane import Pane

_SPACING = 5
_MIN_COLUMN_WIDTH = 200


class CameraGrid(QWidget):
    """The `main_widget` alone or, with cameras, in the grid that gives their images the largest scale."""

    cameras_toggled = Signal()

    def __init__(self, main_widget: QWidget, source: Pane) -> None:
        """Adopt `main_widget`, which contains the pane `source`. That pane gets the focus of the cameras."""
        super().__init__()
        self.panes: list[Pane] = []
        """The camera panes that have been created. Those that are not in use are hidden."""
        self._main_widget, self._source = main_widget, source
        self._aspects: list[float] = []
        self._is_main_wide = False
        main_widget.setParent(self)

    def minimumSizeHint(self) -> QSize:
        """Return the minimum size of the main widget."""
        return self._main_widget.minimumSizeHint()

    def add_pane(self) -> Pane:
        """Create and return another hidden camera pane."""
        pane = Pane("", ImageCanvas())
        pane.setParent(self)
        pane.setFocusProxy(self._source)
        pane.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        pane.title.setSizePolicy(QSizePolicy.Policy.Maximum, QSizePolicy.Policy.Preferred)
        pane.canvas.set_annotations(ticks=False, scale_bar=False)
        pane.hide()
        self.panes.append(pane)
        return pane

    def set_cameras(self, aspects: list[float], *, is_main_wide: bool) -> None:
        """Show one pane for each height-to-width ratio in `aspects`. If `is_main_wide`, the source has its own row."""
        if (aspects, is_main_wide) != (self._aspects, self._is_main_wide):
            self._aspects, self._is_main_wide = aspects, is_main_wide
            self._arrange_panes()
            for index, pane in enumerate(self.panes):
                pane.setVisible(index < len(aspects))
            self.cameras_toggled.emit()

    @property
    def has_cameras(self) -> bool:
        """Whether any camera pane is displayed."""
        return bool(self._aspects)

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Arrange the panes in the new size."""
        self._arrange_panes()

    def _arrange_panes(self) -> None:
        """Set the geometry of the main widget and of the camera panes."""
        rect, widgets = QRectF(self.rect()), list[QWidget](self.panes[: len(self._aspects)])
        if not widgets:
            self._main_widget.setGeometry(self.rect())
            return
        padding, aspect = self.panes[0].get_image_padding(), max(self._aspects)
        if self._is_main_wide:
            row_height = (rect.width() / len(widgets) - padding.width()) * aspect + padding.height()
            rect.setHeight(min(row_height, 0.45 * rect.height()))
            self._main_widget.setGeometry(self.rect().adjusted(0, round(rect.height()) + _SPACING, 0, 0))
        else:
            widgets.insert(0, self._main_widget)

        def compute_image_width(column_count: int) -> float:
            """Return the width of an image in a grid with `column_count` columns."""
            cell_height = rect.height() / math.ceil(len(widgets) / column_count)
            return min(rect.width() / column_count - padding.width(), (cell_height - padding.height()) / aspect)

        max_count = len(widgets) if self._is_main_wide else max(2, int(rect.width() // _MIN_COLUMN_WIDTH))
        column_count = max(range(1, min(len(widgets), max_count) + 1), key=compute_image_width)
        width = (rect.width() + _SPACING) / column_count
        height = (rect.height() + _SPACING) / math.ceil(len(widgets) / column_count)
        for index, widget in enumerate(widgets):
            row, column = divmod(index, column_count)
            widget.setGeometry(QRectF(column * width, row * height, width - _SPACING, height - _SPACING).toRect())
