"""A page that plots frames by values as curves, beside a legend. It imports pyqtgraph, so it is imported lazily."""

from collections.abc import Sequence

import numpy as np
from PySide6.QtCore import QEvent, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QPixmap
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from slabcut.engine.types import Array
from slabcut.widgets.controls import create_row
from slabcut.widgets.viewer.curve_plot import CurvePlot, get_curve_color

_MAX_NAME_WIDTH = 110


class CurveView(QWidget):
    """A `plot`, and a `legend` with the color, the name and the value at the playhead of each curve."""

    hidden_changed = Signal(object)
    """Argument: the indices of the curves that the user wants hidden."""

    def __init__(self) -> None:
        """Create an empty plot and legend."""
        super().__init__()
        self.plot = CurvePlot()
        self.plot.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.values: Array = np.empty((0, 0))
        self.legend = legend = QTreeWidget(columnCount=2)
        legend.setHeaderHidden(True)
        legend.setRootIsDecorated(False)
        legend.setToolTip("The values at the playhead. Untick a curve to hide it, or double-click to show it alone.")
        legend.setAccessibleName("Legend")
        legend.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        legend.setSelectionMode(QTreeWidget.SelectionMode.NoSelection)
        legend.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        legend.setStyleSheet("QTreeView::item { padding: 0; }")
        legend.header().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        legend.itemChanged.connect(self._emit_unchecked)
        legend.itemDoubleClicked.connect(self._isolate_curve)
        self._indices: list[int] = []
        self._items: list[QTreeWidgetItem] = []
        self._hidden_indices: frozenset[int] = frozenset()
        self._frame = 0
        self.setLayout(create_row(self.plot, legend, spacing=3))

    def show_values(self, values: Array, names: Sequence[tuple[int, str]]) -> None:
        """Plot the columns of `values`. `names` has the stored index and the name of each column."""
        self.values, self._indices = values, [index for index, _ in names]
        self.legend.clear()
        self._items = [QTreeWidgetItem([name]) for _, name in names]
        for item in self._items:
            item.setTextAlignment(1, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.legend.addTopLevelItems(self._items)
        measure_text = self.fontMetrics().horizontalAdvance
        name_width = min(_MAX_NAME_WIDTH, max(measure_text(name) for _, name in names)) + 46
        self.legend.setColumnWidth(0, name_width)
        self.legend.setColumnWidth(1, 0)
        self.legend.setFixedWidth(name_width + measure_text("-0.0001234") + 22)
        self.plot.set_extent(len(values), keep_zoom=True)
        self._show_curves()
        self.show_frame(self._frame)

    def set_hidden_indices(self, indices: frozenset[int]) -> None:
        """Hide the curves of the stored columns `indices`."""
        if indices != self._hidden_indices:
            self._hidden_indices = indices
            self._show_curves()

    def show_frame(self, frame: int) -> None:
        """Display the values of the row `frame` in the legend."""
        self._frame = frame
        if frame < len(self.values):
            with QSignalBlocker(self.legend):
                for item, value in zip(self._items, self.values[frame].tolist(), strict=True):
                    item.setText(1, f"{value:.4g}")

    def changeEvent(self, event: QEvent) -> None:
        """Color the legend again when the palette or the style changes."""
        if event.type() in (QEvent.Type.PaletteChange, QEvent.Type.StyleChange) and self.layout():
            self._show_curves()

    def _show_curves(self) -> None:
        """Plot the curves that are not hidden, and update the swatches and check boxes of the legend."""
        with QSignalBlocker(self.legend):
            for item, index in zip(self._items, self._indices, strict=True):
                swatch = QPixmap(12, 4)
                swatch.fill(get_curve_color(index))
                item.setIcon(0, swatch)
                is_hidden = index in self._hidden_indices
                item.setCheckState(0, Qt.CheckState.Unchecked if is_hidden else Qt.CheckState.Checked)
        columns = zip(self.values.T, self._indices, strict=True)
        self.plot.show_columns([(values, index) for values, index in columns if index not in self._hidden_indices])

    def _emit_unchecked(self, item: QTreeWidgetItem) -> None:
        """Emit `hidden_changed` after the check box of `item` changed."""
        index, is_hidden = self._indices[self._items.index(item)], item.checkState(0) == Qt.CheckState.Unchecked
        self.hidden_changed.emit(self._hidden_indices | {index} if is_hidden else self._hidden_indices - {index})

    def _isolate_curve(self, item: QTreeWidgetItem) -> None:
        """Emit `hidden_changed` with all curves but that of `item`, or with none if it is displayed alone already."""
        others = frozenset(self._indices) - {self._indices[self._items.index(item)]}
        self.hidden_changed.emit(frozenset() if others == self._hidden_indices else others)
