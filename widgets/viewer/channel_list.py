"""The list of the channels of an overlay, with the visibility and the color of each."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QColor, QIcon, QPixmap
from PySide6.QtWidgets import QCheckBox, QColorDialog, QSizePolicy, QWidget

from slabcut.widgets.controls import create_button, create_column, create_row, create_tool_button, escape_tooltip


class Channel(NamedTuple):
    """What the list displays for one channel. `color` is "#rrggbb"."""

    name: str
    color: str
    is_visible: bool


class _ChannelRow(QWidget):
    """The visibility checkbox, the color swatch and the name of a channel."""

    def __init__(self) -> None:
        """Create the controls without content."""
        super().__init__()
        self.checkbox = QCheckBox()
        self.checkbox.setToolTip("Show this channel")
        self.color_button = create_tool_button("Choose the color of this channel")
        self.color_button.setProperty("role", "")
        self.name_button = create_button("", "row")
        self.name_button.setCheckable(True)
        self.name_button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for control in (self.checkbox, self.color_button, self.name_button):
            control.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        layout = create_row(self.checkbox, self.color_button, self.name_button, spacing=2)
        layout.setStretchFactor(self.name_button, 1)
        self.setLayout(layout)

    def show_channel(self, channel: Channel, *, is_current: bool) -> None:
        """Display `channel`, with its name highlighted if `is_current`."""
        swatch = QPixmap(14, 14)
        swatch.fill(QColor(channel.color))
        self.color_button.setIcon(QIcon(swatch))
        self.checkbox.setChecked(channel.is_visible)
        self.name_button.setText(channel.name.replace("&", "&&"))
        self.name_button.setToolTip(escape_tooltip(f"Show the levels and statistics of {channel.name}"))
        self.name_button.setChecked(is_current)


class ChannelList(QWidget):
    """One row for each channel. The first argument of each signal is the index of the channel."""

    selected = Signal(int)
    visibility_changed = Signal(int, bool)
    color_selected = Signal(int, str)

    def __init__(self) -> None:
        """Create a hidden list without rows."""
        super().__init__()
        self.rows: list[_ChannelRow] = []
        self._content: tuple[Sequence[Channel], int] = (), 0
        self._main_layout = create_column(spacing=1)
        self.setLayout(self._main_layout)
        self.setProperty("role", "compact")
        self.hide()

    def show_channels(self, channels: Sequence[Channel], current_index: int = 0) -> None:
        """Display `channels`, with that at `current_index` highlighted. Without any, the list is hidden."""
        if (channels, current_index) == self._content:
            return
        self._content = channels, current_index
        for index in range(len(self.rows), len(channels)):
            self.rows.append(row := _ChannelRow())
            self._main_layout.addWidget(row)
            row.checkbox.toggled.connect(partial(self.visibility_changed.emit, index))
            row.color_button.clicked.connect(partial(self._choose_color, index))
            row.name_button.clicked.connect(partial(self._select_channel, index))
        for index, row in enumerate(self.rows):
            row.setVisible(index < len(channels))
            if index < len(channels):
                row.checkbox.blockSignals(True)
                row.show_channel(channels[index], is_current=index == current_index)
                row.checkbox.blockSignals(False)
        self.setVisible(bool(channels))

    def _select_channel(self, index: int, *_: object) -> None:
        """Emit `selected` with `index`. Its name stays highlighted if it was the current one already."""
        self.rows[index].name_button.setChecked(True)
        self.selected.emit(index)

    def _choose_color(self, index: int, *_: object) -> None:
        """Ask for the color of the channel `index`, and emit `color_selected` unless the user cancels."""
        color = QColorDialog.getColor(QColor(self._content[0][index].color), self, "Channel color")
        if color.isValid():
            self.color_selected.emit(index, color.name())
