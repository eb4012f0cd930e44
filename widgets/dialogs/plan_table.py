"""The table of a whole-file plan, in which objects are excluded and links are edited."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from PySide6.QtCore import QAbstractItemModel, QModelIndex, QPersistentModelIndex, Qt, Signal
from PySide6.QtGui import QIcon, QKeyEvent
from PySide6.QtWidgets import QComboBox, QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTableView, QWidget

from slabcut.engine.types import Shape
from slabcut.widgets.controls import escape_tooltip
from slabcut.widgets.dialogs.row_model import RowTableModel
from slabcut.widgets.theme import get_color, load_icon

_Index = QModelIndex | QPersistentModelIndex
_Role = Qt.ItemDataRole

COLUMN_TITLES = ("Object", "Action", "Source", "Output", "Link", "Method", "Note")
OBJECT_COLUMN, LINK_COLUMN = 0, 4
DEFAULT_LINK = "as found"
_MAX_COLUMN_WIDTH_DIGITS = (42, 8, 20, 20, 24, 10)
_MAX_LINK_CHOICES = 12


class PlanRow(NamedTuple):
    """One object of a plan. `cells` has its escaped text for each of `COLUMN_TITLES`."""

    path: str
    cells: tuple[str, ...]
    action: str
    is_excluded: bool
    linkable_shape: Shape = ()
    """The shape of an array whose link can be changed, and otherwise empty."""
    link: str = ""
    proposed_links: tuple[str, ...] = ()
    known_link: str = ""
    """The link without any proposal."""


class _PlanTableModel(RowTableModel[PlanRow]):
    """A table model over a list of `PlanRow`. It reports edits, and changes only when it is given new rows."""

    inclusion_edited = Signal(list, bool)
    link_edited = Signal(str, str)

    def __init__(self) -> None:
        """Create a model with no rows."""
        super().__init__(COLUMN_TITLES)
        self._link_icon: QIcon = load_icon("down")

    def flags(self, index: _Index) -> Qt.ItemFlag:
        """Return the flags of the cell `index`: an object is checkable, and an array's link is editable."""
        flags = super().flags(index)
        if index.column() == OBJECT_COLUMN:
            return flags | Qt.ItemFlag.ItemIsUserCheckable
        is_editable = index.column() == LINK_COLUMN and self.rows[index.row()].linkable_shape
        return flags | Qt.ItemFlag.ItemIsEditable if is_editable else flags

    def data(self, index: _Index, role: int = _Role.DisplayRole) -> Any:
        """Return the text, tooltip, color, icon or check state of the cell `index`, by `role`. Otherwise None."""
        row, column = self.rows[index.row()], index.column()
        if role == _Role.DisplayRole:
            return row.cells[column]
        if role == _Role.ToolTipRole:
            return escape_tooltip(row.cells[column])
        if role == _Role.ForegroundRole and (row.proposed_links or row.action == "drop"):
            return get_color("error" if row.proposed_links else "muted")
        if role == _Role.DecorationRole and column == LINK_COLUMN and row.linkable_shape:
            return self._link_icon
        if role == _Role.CheckStateRole and column == OBJECT_COLUMN:
            return Qt.CheckState.Unchecked if row.is_excluded else Qt.CheckState.Checked
        return None

    def setData(self, index: _Index, value: Any, role: int = _Role.EditRole) -> bool:
        """Emit the edit of the cell `index` to `value`: a toggled check box, or else a link, according to `role`."""
        row = self.rows[index.row()]
        if role == _Role.CheckStateRole:
            self.inclusion_edited.emit([row.path], row.is_excluded)
        else:
            self.link_edited.emit(row.path, "" if value.strip() == DEFAULT_LINK else value.strip())
        return True


class _LinkDelegate(QStyledItemDelegate):
    """Edits a link in a combo box that offers the links which fit the array, and accepts typed ones."""

    def __init__(self, table: "PlanTable") -> None:
        """Create the delegate for the link column of `table`."""
        super().__init__(table)
        self._table = table

    def createEditor(self, parent: QWidget, option: QStyleOptionViewItem, index: _Index) -> QWidget:
        """Return the combo box, owned by `parent`, for the cell `index`. Choosing an item commits it."""
        row, editor = self._table.rows[index.row()], QComboBox(parent, editable=True)
        links = [row.link, *row.proposed_links, *_list_fitting_links(row.linkable_shape, self._table.main_axes)]
        editor.addItems(list(dict.fromkeys(filter(None, [*links, "none", DEFAULT_LINK]))))
        editor.setCompleter(None)  # type: ignore[arg-type]
        editor.setCurrentText(row.link or "none")
        editor.setProperty("initial_text", editor.currentText())

        def commit_choice() -> None:
            """Commit the chosen item, even if it is the initial one, which confirms a proposal."""
            editor.setProperty("initial_text", None)
            self.commitData.emit(editor)
            self.closeEditor.emit(editor)

        editor.activated.connect(commit_choice)
        return editor

    def setEditorData(self, editor: QWidget, index: _Index) -> None:
        """Do nothing, so that a new plan does not replace the text that is being typed in `editor` for `index`."""

    def setModelData(self, editor: QWidget, model: QAbstractItemModel, index: _Index) -> None:
        """Pass the text of `editor` to the cell `index` of `model`, unless the editor was only opened and left."""
        assert isinstance(editor, QComboBox)
        if (text := editor.currentText()) != editor.property("initial_text"):
            editor.setProperty("initial_text", text)
            model.setData(index, text)


def _list_fitting_links(shape: Shape, main_axes: Sequence[tuple[str, int]]) -> list[str]:
    """Return links that pair axes of `shape` with those of `main_axes` (label, length) that have equal lengths."""
    choices = [[*(label for label, length in main_axes if length == size), "?"] for size in shape]
    links = []
    for labels in itertools.islice(itertools.product(*choices), 100 * _MAX_LINK_CHOICES):
        if (named := [label for label in labels if label != "?"]) and len(set(named)) == len(named):
            is_compact = all(len(label) == 1 and not label.isdecimal() for label in labels)
            links.append(("" if is_compact else ",").join(labels))
    return links[:_MAX_LINK_CHOICES]


class PlanTable(QTableView):
    """A table with one `PlanRow` per object. Space toggles the selected rows, and a click or F2 edits a link."""

    inclusion_edited = Signal(list, bool)
    """Arguments: the paths of objects, and True to include them or False to exclude them."""
    link_edited = Signal(str, str)
    """Arguments: the path of an array, and its link, or "" for the one that the file implies."""

    def __init__(self) -> None:
        """Create an empty table with fixed row heights and whole-row selection."""
        super().__init__(wordWrap=False, showGrid=False)
        self.main_axes: Sequence[tuple[str, int]] = ()
        """The label and the length of each axis of the main dataset."""
        self._model = _PlanTableModel()
        self.setModel(self._model)
        self.setAccessibleName("The plan for each object")
        self.setItemDelegateForColumn(LINK_COLUMN, _LinkDelegate(self))
        self.setEditTriggers(QTableView.EditTrigger.NoEditTriggers)
        self.setTabKeyNavigation(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.horizontalHeader().setStretchLastSection(True)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        self.setMinimumHeight(5 * self.verticalHeader().defaultSectionSize())
        self._model.inclusion_edited.connect(self.inclusion_edited)
        self._model.link_edited.connect(self.link_edited)
        self.clicked.connect(self._edit_link)

    @property
    def rows(self) -> list[PlanRow]:
        """The displayed rows. The list is not a copy."""
        return self._model.rows

    def show_rows(self, rows: Iterable[PlanRow]) -> None:
        """Replace all rows with `rows`, and fit the columns. The selection is kept if the objects are the same."""
        rows = list(rows)
        if [row.path for row in rows] == [row.path for row in self.rows]:
            self._model.rows = rows
            self.viewport().update()
        else:
            self._model.beginResetModel()
            self._model.rows = rows
            self._model.endResetModel()
        metrics = self.fontMetrics()
        for column, max_digits in enumerate(_MAX_COLUMN_WIDTH_DIGITS):
            longest_text = max([COLUMN_TITLES[column], *(row.cells[column] for row in rows)], key=len)
            width = min(metrics.horizontalAdvance(longest_text), metrics.horizontalAdvance("0" * max_digits))
            padding = "0" * (6 if column in (OBJECT_COLUMN, LINK_COLUMN) else 2)  # for the check box or the arrow
            self.setColumnWidth(column, width + metrics.horizontalAdvance(padding))

    def _edit_link(self, index: QModelIndex) -> None:
        """Open the list of links if the cell `index` is editable."""
        if index.flags() & Qt.ItemFlag.ItemIsEditable:
            self.edit(index)
            if isinstance(editor := self.indexWidget(index), QComboBox):
                editor.showPopup()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Emit `inclusion_edited` for the selected rows if `event` is Space, and edit the current row's link if F2.

        The signal requests one state for all selected rows: the inverse of the first one's.
        """
        selected_rows = [self.rows[index.row()] for index in self.selectionModel().selectedRows()]
        if event.key() == Qt.Key.Key_Space and selected_rows:
            self.inclusion_edited.emit([row.path for row in selected_rows], selected_rows[0].is_excluded)
        elif event.key() == Qt.Key.Key_F2 and self.currentIndex().isValid():
            self._edit_link(self.currentIndex().siblingAtColumn(LINK_COLUMN))
        else:
            super().keyPressEvent(event)
