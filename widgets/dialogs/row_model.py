"""The base of the table models that display a list of rows."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, Qt

_Index = QModelIndex | QPersistentModelIndex
_Row = TypeVar("_Row")


class RowTableModel(QAbstractTableModel, Generic[_Row]):
    """A flat table over `rows`, with fixed column titles. A subclass implements `data`."""

    def __init__(self, column_titles: Sequence[str]) -> None:
        """Create a model with `column_titles` and no rows."""
        super().__init__()
        self.rows: list[_Row] = []
        self._column_titles = column_titles

    def rowCount(self, parent: _Index = QModelIndex()) -> int:  # noqa: B008
        """Return the number of rows, or 0 for a valid `parent`, since the table is flat."""
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: _Index = QModelIndex()) -> int:  # noqa: B008
        """Return the number of column titles, or 0 for a valid `parent`."""
        return 0 if parent.isValid() else len(self._column_titles)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        """Return the title of column `section`, or None for row headers and for roles other than display."""
        is_title = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return self._column_titles[section] if is_title else None
