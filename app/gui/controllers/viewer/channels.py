"""Connects the list of channels to the overlay that the panes display."""

from PySide6.QtCore import QObject

from slabcut.app.gui.controllers.viewer.captions import format_channel_name
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.display_settings import OVERLAY
from slabcut.app.gui.models.document import Document
from slabcut.widgets.viewer.channel_list import Channel, ChannelList


class ChannelController(QObject):
    """Lists the channels while they are overlaid. Selecting one moves the playhead of the channel axis to it."""

    def __init__(self, document: Document, viewer: ViewerController, channel_list: ChannelList) -> None:
        """Display the channels of `document` in `channel_list`, and apply its edits to the contrast of `viewer`."""
        super().__init__(channel_list)
        self._document, self._viewer, self._list = document, viewer, channel_list
        viewer.refreshed.connect(self._show_channels)
        viewer.contrast.changed.connect(self._show_channels)
        channel_list.selected.connect(self._select_channel)
        channel_list.visibility_changed.connect(viewer.contrast.set_channel_visible)
        channel_list.color_selected.connect(viewer.contrast.set_channel_color)

    def _show_channels(self) -> None:
        """List the channels of the overlay, or none if the source pane displays no overlay."""
        state, axis, contrast = self._document.state, self._document.axes.channel, self._viewer.contrast
        if state is None or axis is None or self._viewer.channel_mode != OVERLAY:
            self._list.show_channels(())
            return
        coordinates = state.cut.coordinate_indexes[axis]
        channels = [
            Channel(
                format_channel_name(coordinates, index),
                contrast.get_channel_color(index, coordinates.axis.colors),
                index not in contrast.state.hidden_channels,
            )
            for index in range(coordinates.extent)
        ]
        self._list.show_channels(channels, self._document.positions[axis])

    def _select_channel(self, index: int) -> None:
        """Move the playhead of the channel axis to `index`."""
        if (axis := self._document.axes.channel) is not None:
            self._document.set_position(axis, index)
