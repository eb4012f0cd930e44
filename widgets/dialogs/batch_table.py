"""The table of a batch's sources, with the output, state and result of each."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, Qt
from PySide6.QtWidgets import QHeaderView, QTableView

from slabcut.widgets.controls import escape_tooltip
from slabcut.widgets.dialogs.row_model import RowTableModel
from slabcut.widgets.theme import get_color

_Index = QModelIndex | QPersistentModelIndex
_Role = Qt.ItemDataRole
_COLUMN_TITLES = ("Source", "Output", "State", "Result")
_MAX_NAME_WIDTH_DIGITS = 30


class BatchRow(NamedTuple):
    """The cell texts for one source. `result` describes the output, or the error if `is_error` is True."""

    source: str
    output: str
    state: str
    result: str = ""
    is_error: bool = False


class _BatchTableModel(RowTableModel[BatchRow]):
    """A read-only table model over a list of `BatchRow`."""

    def __init__(self) -> None:
        """Create a model with no rows."""
        super().__init__(_COLUMN_TITLES)

    def data(self, index: _Index, role: int = _Role.DisplayRole) -> Any:
        """Return the text or tooltip of the cell `index`, or an error row's text color, by `role`. Otherwise None."""
        row = self.rows[index.row()]
        if role == _Role.ForegroundRole and row.is_error:
            return get_color("error")
        text = str(row[index.column()])
        return text if role == _Role.DisplayRole else escape_tooltip(text) if role == _Role.ToolTipRole else None


class BatchTable(QTableView):
    """A read-only table with one `BatchRow` per source."""

    def __init__(self) -> None:
        """Create an empty table with fixed row heights and whole-row selection."""
        super().__init__(wordWrap=False, showGrid=False)
        self.setTabKeyNavigation(False)
        self._model = _BatchTableModel()
        self.setModel(self._model)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.horizontalHeader().setStretchLastSection(True)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        self.setMinimumHeight(5 * self.verticalHeader().defaultSectionSize())

    @property
    def rows(self) -> list[BatchRow]:
        """The model's list of rows, one per source. It is not a copy."""
        return self._model.rows

    def show_rows(self, rows: Iterable[BatchRow]) -> None:
        """Replace all rows with `rows` and fit the column widths to them."""
        self._model.beginResetModel()
        self._model.rows = list(rows)
        self._model.endResetModel()
        digit_width = self.fontMetrics().horizontalAdvance("0")
        for column in (0, 1):
            longest_text = max((str(row[column]) for row in self.rows), key=len, default="")
            width = max(self.fontMetrics().horizontalAdvance(longest_text), 7 * digit_width)
            self.setColumnWidth(column, min(width, _MAX_NAME_WIDTH_DIGITS * digit_width) + 2 * digit_width)
        self.setColumnWidth(2, 10 * digit_width)

    def update_rows(self, rows: Iterable[tuple[int, BatchRow]]) -> None:
        """Replace individual rows, given as `(row index, row)` pairs, preserving the scroll position."""
        for index, row in rows:
            self.rows[index] = row
        bottom_right = self._model.index(len(self.rows) - 1, len(_COLUMN_TITLES) - 1)
        self._model.dataChanged.emit(self._model.index(0, 0), bottom_right)
