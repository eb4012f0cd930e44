"""The panel that lists the storage details and attributes of the object selected in the tree."""

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QColor, QKeyEvent, QKeySequence, QResizeEvent
from PySide6.QtWidgets import QApplication, QTreeWidget, QTreeWidgetItem

from slabcut.engine.formatting import escape_text
from slabcut.engine.model.nodes import NodeDetails
from slabcut.resources import MUTED_COLOR
from slabcut.widgets.controls import escape_tooltip

_MAX_ATTRIBUTES = 500
_MAX_LINES = 3
_MAX_MEASURED_LENGTH = 300
_MARGIN_PIXELS = 10


class Inspector(QTreeWidget):
    """A two-column list of names and values. Ctrl+C copies the current value."""

    def __init__(self) -> None:
        """Create an empty two-column list with word wrap and no header."""
        super().__init__(columnCount=2)
        self.setHeaderHidden(True)
        self.setRootIsDecorated(False)
        self.setWordWrap(True)

    def show_details(self, details: NodeDetails) -> None:
        """Replace the rows with the path, the fields and the first `_MAX_ATTRIBUTES` attributes of `details`."""
        self.clear()
        rows = [("path", escape_text(details.node.path)), *details.format_fields().items()]
        rows += [(f"@{name}", text) for name, text in list(details.attributes.items())[:_MAX_ATTRIBUTES]]
        if len(details.attributes) > _MAX_ATTRIBUTES:
            rows.append(("…", f"{len(details.attributes) - _MAX_ATTRIBUTES:,} more attributes"))
        for name, text in rows:
            item = QTreeWidgetItem(self, [name, text])
            item.setForeground(0, QColor(MUTED_COLOR))
            for column in (0, 1):
                item.setTextAlignment(column, Qt.AlignmentFlag.AlignTop)
                item.setToolTip(column, escape_tooltip(f"{name}: {text}"))
        self.setColumnWidth(0, min(self.sizeHintForColumn(0) + 8, self.width() * 2 // 5))
        self._update_row_heights()

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Refit the row heights to the text as it wraps at the new width."""
        super().resizeEvent(event)
        self._update_row_heights()

    def _update_row_heights(self) -> None:
        """Fit each row to its wrapped text, up to `_MAX_LINES` lines. QTreeWidget wraps but does not resize."""
        metrics, available_width = self.fontMetrics(), self.viewport().width() - self.columnWidth(0) - _MARGIN_PIXELS
        for index in range(self.topLevelItemCount()):
            if item := self.topLevelItem(index):
                text = item.text(1)[:_MAX_MEASURED_LENGTH]
                text_rect = metrics.boundingRect(0, 0, available_width, 0, Qt.TextFlag.TextWordWrap, text)
                item.setSizeHint(1, QSize(0, min(text_rect.height(), _MAX_LINES * metrics.lineSpacing()) + 3))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Copy the current row's value to the clipboard on the Copy shortcut. Other keys get the default handling."""
        if event.matches(QKeySequence.StandardKey.Copy) and (item := self.currentItem()):
            QApplication.clipboard().setText(item.text(1))
        else:
            super().keyPressEvent(event)
