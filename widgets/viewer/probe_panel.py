"""A panel that plots the values along a line, or the series of a pixel."""

from functools import cached_property
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QSizePolicy, QWidget

from slabcut.widgets.controls import ElidedLabel, create_column, create_row

if TYPE_CHECKING:
    from slabcut.widgets.viewer.channel_plot import ChannelPlot


class ProbePanel(QWidget):
    """A `title` and a `caption` above a plot with a curve for each channel."""

    def __init__(self) -> None:
        """Create the hidden panel. The plot is created on first access."""
        super().__init__()
        self.title, self.caption = ElidedLabel("heading"), ElidedLabel()
        self.caption.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.title.setFixedHeight(self.fontMetrics().height() + 4)
        header = create_row(self.title, self.caption)
        header.setStretchFactor(self.caption, 1)
        self._main_layout = create_column(header, spacing=2)
        self.setLayout(self._main_layout)
        self.hide()

    @cached_property
    def plot(self) -> "ChannelPlot":
        """The plot. It is created on first access, because importing pyqtgraph is slow."""
        from slabcut.widgets.viewer.channel_plot import ChannelPlot

        plot = ChannelPlot()
        self._main_layout.addWidget(plot, 1)
        return plot
