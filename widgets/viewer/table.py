"""A table of exact values that requests the visible pages on demand."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent, QKeySequence
from PySide6.QtWidgets import QTableView, QWidget

from slabcut.engine.formatting import escape_text, format_value
from slabcut.engine.preview.values import Tile
from slabcut.engine.types import Array
from slabcut.widgets.controls import STRETCH, TextField, create_column, create_label, create_row

Index: TypeAlias = QModelIndex | QPersistentModelIndex

_MAX_MODEL_SHAPE = (100_000, 10_000)  # Qt's headers use memory and time for every row and column
_PAGE_SHAPE = (128, 32)


class _ValueTableModel(QAbstractTableModel):
    """A model of at most `_MAX_MODEL_SHAPE` elements from `origin`, in a 2-D array of shape `extent`.

    Each element has one column per compound field. Accessing a cell outside `page` emits `page_missed`.
    """

    page_missed = Signal()

    def __init__(self) -> None:
        """Create a model of an empty array, with no page loaded."""
        super().__init__()
        self.extent = (0, 0)
        self.origin = (0, 0)
        self.fields: tuple[str, ...] = ()
        self.page: Tile | None = None

    def _get_section_count(self, axis: int) -> int:
        """Return the number of array elements that the model exposes along `axis`."""
        return min(_MAX_MODEL_SHAPE[axis], self.extent[axis] - self.origin[axis])

    def extend_rows(self, row_count: int) -> None:
        """Grow the array to `row_count` rows without a model reset, which would lose the scroll position."""
        old_count, new_count = self._get_section_count(0), min(_MAX_MODEL_SHAPE[0], row_count - self.origin[0])
        if new_count > old_count:
            self.beginInsertRows(QModelIndex(), old_count, new_count - 1)
        self.extent = row_count, self.extent[1]
        if new_count > old_count:
            self.endInsertRows()

    def rowCount(self, parent: Index | None = None) -> int:
        """Return the number of array rows from `origin`, up to the limit in `_MAX_MODEL_SHAPE`."""
        return self._get_section_count(0)

    def columnCount(self, parent: Index | None = None) -> int:
        """Return the number of exposed array columns times the number of compound fields, if there are any."""
        return self._get_section_count(1) * max(1, len(self.fields))

    def get_cell_coords(self, index: Index) -> tuple[int, int]:
        """Return the array row and column of the model `index`."""
        return self.origin[0] + index.row(), self.origin[1] + index.column() // max(1, len(self.fields))

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        """Return the display text of the cell `index`, or "(unreadable)".

        Other roles give None. A cell outside the loaded page gives None and emits `page_missed`.
        """
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        row_index, column_index = self.get_cell_coords(index)
        if self.page is None or row_index not in self.page.rows or column_index not in self.page.columns:
            self.page_missed.emit()
            return None
        page_coords = self.page.rows.index(row_index), self.page.columns.index(column_index)
        if any(region.contains_index(*page_coords) for region in self.page.unreadable_regions):
            return "(unreadable)"
        value = self.page.values[page_coords]
        return format_value(value[self.fields[index.column() % len(self.fields)]] if self.fields else value)[:1000]

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        """Return the header text of `section`: the array's row index, or its column index and field name.

        A single array column is titled by its field name or "value". Roles other than display give None.
        """
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        if orientation == Qt.Orientation.Vertical:
            return str(self.origin[0] + section)
        column_index, field_index = divmod(section, max(1, len(self.fields)))
        name = escape_text(self.fields[field_index]) if self.fields else ""
        return (name or "value") if self.extent[1] == 1 else f"{self.origin[1] + column_index} {name}".strip()


class _CopyableTableView(QTableView):
    """A table view that emits `copy_requested` for the Copy shortcut."""

    copy_requested = Signal()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Emit `copy_requested` for the Copy shortcut. Other keys get the default handling."""
        if event.matches(QKeySequence.StandardKey.Copy):
            self.copy_requested.emit()
        else:
            super().keyPressEvent(event)


class ValueTable(QWidget):
    """A table of a 2-D array that emits `page_requested` for values and receives them in `show_page`."""

    page_requested = Signal(object, object)
    """Arguments: the ranges of rows and columns to read."""
    copy_requested = Signal(object, object, object)
    """Arguments: the selected ranges of rows and columns, and the selected slice of each row's flattened fields."""

    def __init__(self) -> None:
        """Create an empty table, with fields for the first row and column of an array that exceeds the model."""
        super().__init__()
        self.model = _ValueTableModel()
        self.view = _CopyableTableView(wordWrap=False)
        self.view.setModel(self.model)
        self.view.horizontalHeader().setResizeContentsPrecision(0)
        self.view.setSelectionMode(QTableView.SelectionMode.ContiguousSelection)
        self.view.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.origin_fields = [TextField("The first row", digit_count=12), TextField("The first column", digit_count=12)]
        self._origin_bar = QWidget()
        self._origin_bar.setLayout(
            create_row(
                create_label("From row"), self.origin_fields[0], create_label("column"), self.origin_fields[1], STRETCH
            )
        )
        self.setLayout(create_column(self._origin_bar, self.view))
        self._request_timer = QTimer(self, singleShot=True, interval=0)
        self._request_timer.timeout.connect(self._request_page)
        self._requested_page: tuple[range, range] | None = None
        self.model.page_missed.connect(self._request_timer.start)
        self.view.copy_requested.connect(self._request_copy)
        for field in self.origin_fields:
            field.committed.connect(self._on_origin_committed)

    def set_shape(self, extent: tuple[int, int], fields: tuple[str, ...], *, is_wide: bool, keep_scroll: bool) -> None:
        """Discard the loaded page, and set the array's `extent` and compound `fields`.

        `is_wide` doubles the column width. The scroll position is preserved if the shape is unchanged, or if
        `keep_scroll` is True and rows were appended.
        """
        model = self.model
        model.page = self._requested_page = None
        if keep_scroll and extent[0] > model.extent[0] and (extent[1], fields) == (model.extent[1], model.fields):
            model.extend_rows(extent[0])
        elif (extent, fields) != (model.extent, model.fields):
            model.beginResetModel()
            model.extent, model.fields, model.origin = extent, fields, (0, 0)
            model.endResetModel()
            for field in self.origin_fields:
                field.show_text("0")
        self._origin_bar.setVisible(
            any(count > max_count for count, max_count in zip(extent, _MAX_MODEL_SHAPE, strict=True))
        )
        header = self.view.horizontalHeader()
        header.setDefaultSectionSize(self.fontMetrics().horizontalAdvance("0" * (22 if is_wide else 11)))
        header.setStretchLastSection(model.columnCount() == 1)
        self.view.viewport().update()

    def show_page(self, page: Tile) -> None:
        """Display the values of `page`, replacing the previous page."""
        is_first, self.model.page = self.model.page is None, page
        if is_first and self.model.fields and self.model.extent[1] == 1:
            self.view.resizeColumnsToContents()
        self.view.viewport().update()

    def _on_origin_committed(self) -> None:
        """Move the model's origin to the row and column in the origin fields, clamped to the array."""
        model = self.model
        model.beginResetModel()
        first_row, first_column = (
            min(int(text), extent - 1) if (text := field.text().strip()[:20]).isdecimal() else 0
            for field, extent in zip(self.origin_fields, model.extent, strict=True)
        )
        model.origin = first_row, first_column
        model.endResetModel()
        self.view.scrollToTop()
        for field, index in zip(self.origin_fields, model.origin, strict=True):
            field.show_text(str(index))

    def _request_page(self) -> None:
        """Emit `page_requested` for the pages around the top-left visible cell, unless already requested."""
        first_visible_index = self.model.index(max(0, self.view.rowAt(0)), max(0, self.view.columnAt(0)))
        top_left = self.model.get_cell_coords(first_visible_index)
        rows, columns = (
            range(max(0, (index // page_size - 1) * page_size), min(extent, (index // page_size + 3) * page_size))
            for index, page_size, extent in zip(top_left, _PAGE_SHAPE, self.model.extent, strict=True)
        )
        if self._requested_page != (rows, columns):
            self._requested_page = rows, columns
            self.page_requested.emit(rows, columns)

    def _request_copy(self) -> None:
        """Emit `copy_requested` for the selected cells, if any."""
        selection = self.view.selectionModel().selection()
        if not selection.isEmpty():
            first_index, last_index = selection.first().topLeft(), selection.first().bottomRight()
            (top, left), (bottom, right) = map(self.model.get_cell_coords, (first_index, last_index))
            field_offset = first_index.column() % max(1, len(self.model.fields))
            field_slice = slice(field_offset, field_offset + selection.first().width())
            self.copy_requested.emit(range(top, bottom + 1), range(left, right + 1), field_slice)


def format_tsv(values: Array, field_slice: slice) -> str:
    """Format the 2-D `values` as tab-separated text, keeping `field_slice` of each row's flattened fields.

    Text that a spreadsheet would interpret as a formula gets a leading apostrophe.
    """

    def iter_cells(row_values: Array) -> Iterator[str]:
        """Yield the text of each value or compound field in `row_values`, with an apostrophe before formulas."""
        for value in row_values:
            for item in (value[name] for name in values.dtype.names) if values.dtype.names else (value,):
                text = format_value(item, show_all=True)
                is_text = isinstance(item, str | bytes)
                yield f"'{text}" if is_text and text.lstrip().startswith(("=", "+", "-", "@", '"')) else text

    return "".join("\t".join(list(iter_cells(row_values))[field_slice]) + "\n" for row_values in values)
