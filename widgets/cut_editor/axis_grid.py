"""The table of axis rows, with its header and its column widths."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtWidgets import QFrame, QGridLayout, QScrollArea, QWidget

from slabcut.engine.editing.cut import Cut
from slabcut.engine.indexing.index_list import AxisIndices
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.widgets.controls import create_label
from slabcut.widgets.cut_editor.axis_row import COLUMN_HEADERS, AxisRow

_MAX_VISIBLE_ROWS = 5
_MAX_NAME_LENGTH = 11
_MAX_SUMMARY_LENGTH = 48
_SAMPLED_LABEL_COUNT = 7


class AxisGrid(QScrollArea):
    """One `AxisRow` for each axis of a cut. It scrolls if there are more than `_MAX_VISIBLE_ROWS`."""

    rows_created = Signal()

    def __init__(self) -> None:
        """Create an empty grid. `show_cut` adds the rows."""
        super().__init__(widgetResizable=True)
        self.rows: list[AxisRow] = []
        self._coordinate_indexes: tuple[CoordinateIndex, ...] | None = None
        self._summary_width = self._preferred_height = 0
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def sizeHint(self) -> QSize:
        """Return the height of the header and up to `_MAX_VISIBLE_ROWS` rows."""
        return QSize(super().sizeHint().width(), self._preferred_height)

    def minimumSizeHint(self) -> QSize:
        """Return the height of the header and one row."""
        return QSize(0, min(self._preferred_height, 2 * self.fontMetrics().height() + 8))

    def show_cut(self, cut: Cut, guessed_layout: str) -> None:
        """Update the rows from `cut`, with the letters of `guessed_layout` as placeholders.

        If the number of axes changed, recreate the rows and emit `rows_created`.
        """
        if len(cut.axes) != len(self.rows) or not self.widget():
            self._create_rows(len(cut.axes))
        if cut.coordinate_indexes is not self._coordinate_indexes:
            self._fit_columns(cut.coordinate_indexes)
        for axis, axis_row in enumerate(self.rows):
            axis_row.show_cut(cut, guessed_layout[axis : axis + 1])

    def show_kept_indices(self, cut: Cut, kept_indices: Sequence[AxisIndices | None]) -> None:
        """Display the `kept_indices` of each axis of `cut`. None marks an axis whose filter is unresolved."""
        for axis_row, indices in zip(self.rows, kept_indices, strict=True):
            axis_row.show_kept_indices(cut, indices)
        self._widen_summaries([axis_row.summary_label.text() for axis_row in self.rows])

    def _create_rows(self, row_count: int) -> None:
        """Replace the grid with a header and `row_count` axis rows, and emit `rows_created`."""
        grid, body = QGridLayout(), QWidget()
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setHorizontalSpacing(5)
        grid.setVerticalSpacing(1)
        for column_index, header in enumerate(COLUMN_HEADERS if row_count else ()):
            if header:
                is_numeric = header in ("Length", "At", "Start", "Stop", "Step")
                alignment = Qt.AlignmentFlag.AlignRight if is_numeric else Qt.AlignmentFlag.AlignLeft
                column_span = 2 if column_index == 0 else 1
                grid.addWidget(create_label(header, "muted"), 0, column_index, 1, column_span, alignment)
        body.setProperty("role", "compact")
        body.setLayout(grid)
        self.rows = [AxisRow(axis) for axis in range(row_count)]
        for axis, axis_row in enumerate(self.rows):
            axis_row.setParent(body)
            for column_index, cell in enumerate(axis_row.cells):
                grid.addWidget(cell, axis + 1, column_index)
            grid.setColumnStretch(axis_row.cells.index(axis_row.slider), 1)
            grid.setAlignment(axis_row.squeeze_checkbox, Qt.AlignmentFlag.AlignHCenter)
            axis_row.letter_field.textEdited.connect(partial(self._focus_letter_field, axis + 1))
        self.setWidget(body)
        body.show()
        hidden_row_count = max(0, row_count - _MAX_VISIBLE_ROWS)
        self._preferred_height = body.sizeHint().height() * (row_count + 1 - hidden_row_count) // (row_count + 1) + 1
        self.setMaximumHeight(body.sizeHint().height() + 1)
        self.updateGeometry()
        self.rows_created.emit()

    def _fit_columns(self, coordinate_indexes: tuple[CoordinateIndex, ...]) -> None:
        """Fit the name and summary columns to the names and to sampled labels of `coordinate_indexes`."""
        self._coordinate_indexes, self._summary_width = coordinate_indexes, 0
        measure_text = self.fontMetrics().horizontalAdvance
        names = ["channel?", *(index.name for index in coordinate_indexes)]
        name_width = min(max(map(measure_text, names)) + 2, measure_text("0" * _MAX_NAME_LENGTH))
        for axis_row in self.rows:
            axis_row.name_label.setFixedWidth(name_width)
        # Reserve the width for any range now, so that the sliders do not move under the pointer during a drag.
        summaries = ["0,000  (0000:0000)"]
        for index in coordinate_indexes:
            stops = range(index.extent, 0, -max(1, index.extent // _SAMPLED_LABEL_COUNT))
            summaries += (f"{index.extent:,}  ({index.format_cached_label(range(stop // 2, stop))})" for stop in stops)
        self._widen_summaries(summaries)

    def _widen_summaries(self, texts: list[str]) -> None:
        """Widen the summary column if one of `texts` does not fit, up to `_MAX_SUMMARY_LENGTH` digits."""
        measure_text = self.fontMetrics().horizontalAdvance
        width = min(max(map(measure_text, texts), default=0) + 2, measure_text("0" * _MAX_SUMMARY_LENGTH))
        if width > self._summary_width:
            self._summary_width = width
            for axis_row in self.rows:
                axis_row.summary_label.set_preferred_width(width)

    def _focus_letter_field(self, axis: int, text: str) -> None:
        """Focus the letter field of `axis` after `text` was typed in the previous row, so typing continues there."""
        if text and axis < len(self.rows):
            self.rows[axis].letter_field.setFocus()
            self.rows[axis].letter_field.selectAll()
