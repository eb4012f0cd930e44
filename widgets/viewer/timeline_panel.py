"""The panel that plots linked per-frame datasets, such as states and actions, along the frame axis."""

from functools import cached_property
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSizePolicy, QWidget

from slabcut.widgets.controls import ElidedLabel, create_column, create_label, create_row, create_tool_button

if TYPE_CHECKING:
    from slabcut.widgets.viewer.curve_plot import CurvePlot


class TimelinePanel(QWidget):
    """A `caption` and a `trim_button` above a plot with a lane for each dataset."""

    def __init__(self) -> None:
        """Create the hidden panel. The plot is created on first access."""
        super().__init__()
        self.caption = ElidedLabel()
        self.caption.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.trim_button = create_tool_button("Keep the frames from the first to the last motion of these curves")
        self.trim_button.hide()
        self.setProperty("role", "compact")
        header = create_row(create_label("Timeline", "heading"), self.caption, self.trim_button)
        header.setStretchFactor(self.caption, 1)
        self._main_layout = create_column(header, spacing=2)
        self.setLayout(self._main_layout)
        self.hide()

    @cached_property
    def plot(self) -> "CurvePlot":
        """The plot. It is created on first access, because importing pyqtgraph is slow."""
        from slabcut.widgets.viewer.curve_plot import CurvePlot

        plot = CurvePlot()
        plot.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._main_layout.addWidget(plot, 1)
        return plot
