"""Draws the rows of the file tree, in which a name has priority over a shape."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, Qt
from PySide6.QtGui import QColor, QPainter
from PySide6.QtWidgets import QStyle, QStyledItemDelegate, QStyleOptionViewItem

from slabcut.resources import MUTED_COLOR

_GAP_PIXELS = 22
"""The padding around the icon and the texts."""
_MIN_DETAIL_LENGTH = 5


class NameDelegate(QStyledItemDelegate):
    """Draws the first column in full, and the text of the second at its right end, as far as it fits."""

    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        """Draw the icon and the name of the row `index` in the rectangle of `option`, and then its second column."""
        super().paint(painter, option, index)
        metrics, detail = option.fontMetrics, index.sibling(index.row(), 1).data() or ""
        name_width = option.decorationSize.width() + metrics.horizontalAdvance(index.data() or "")
        text = metrics.elidedText(detail, Qt.TextElideMode.ElideRight, option.rect.width() - name_width - _GAP_PIXELS)
        if text == detail or len(text) >= _MIN_DETAIL_LENGTH:
            painter.save()
            painter.setPen(QColor("white" if option.state & QStyle.StateFlag.State_Selected else MUTED_COLOR))
            alignment = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
            painter.drawText(option.rect.adjusted(0, 0, -4, 0), alignment, text)
            painter.restore()
