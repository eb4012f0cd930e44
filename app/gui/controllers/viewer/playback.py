"""Steps and plays the frames along an axis."""

from PySide6.QtCore import QObject, Qt, QTimer

from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.engine.indexing.index_list import to_ascending
from slabcut.widgets.cut_editor.cut_panel import CutPanel

FRAME_RATES = (1, 2, 5, 10, 15, 25, 30, 60)
DEFAULT_FRAME_RATE = 15
_RETRY_MILLISECONDS = 4


class PlaybackController(QObject):
    """Moves the playheads, by single steps or on a timer, and shows them in the rows of the cut panel."""

    def __init__(self, document: Document, viewer: ViewerController, panel: CutPanel) -> None:
        """Connect the play buttons of `panel` to the playheads of `document`. `viewer` supplies the stepped axes."""
        super().__init__(panel)
        self._document, self._viewer, self._panel = document, viewer, panel
        self.playing_axis: int | None = None
        self._frame_timer = QTimer(self, timerType=Qt.TimerType.PreciseTimer)
        self._frame_timer.timeout.connect(self._advance_frame)
        self.set_frame_rate(DEFAULT_FRAME_RATE)
        panel.play_toggled.connect(self.toggle)
        document.base_changed.connect(self.stop)
        viewer.refreshed.connect(self._update_rows)

    def get_axis(self, axis_index: int = 0) -> int | None:
        """Return the stepped axis at `axis_index` (0 is the frame axis), clamped to the last. None if there is none."""
        axes = self._viewer.stepped_axes
        return axes[min(axis_index, len(axes) - 1)] if axes else None

    def step_frames(self, delta: int, axis_index: int = 0) -> None:
        """Move the playhead of the axis `get_axis(axis_index)` by `delta`."""
        if (axis := self.get_axis(axis_index)) is not None:
            self._document.set_position(axis, self._document.positions[axis] + delta)

    def set_frame_rate(self, fps: int) -> None:
        """Set the playback speed to `fps` frames per second, without starting playback."""
        self._frame_milliseconds = round(1000 / fps)
        self._frame_timer.setInterval(self._frame_milliseconds)

    def toggle(self, axis: int | None = None) -> None:
        """Stop playback if it runs along `axis` (None matches any). Otherwise play `axis`, or the frame axis."""
        if self.playing_axis is not None and axis in (None, self.playing_axis):
            self.stop()
        elif (axis := self.get_axis() if axis is None else axis) is not None:
            self.playing_axis = axis
            self._frame_timer.start(self._frame_milliseconds)
        self._update_rows()

    def stop(self) -> None:
        """Stop playback, and leave the playhead at its current frame."""
        self.playing_axis = None
        self._frame_timer.stop()

    def _advance_frame(self) -> None:
        """Move to the next frame of the cut, looping at its end. Wait for a loading frame instead of skipping it."""
        state, axis = self._document.state, self.playing_axis
        if state is None or axis is None or axis not in self._viewer.stepped_axes:
            self.stop()
        elif self._viewer.is_loading_frame:
            self._frame_timer.setInterval(_RETRY_MILLISECONDS)  # a whole period would halve the rate
        else:
            if self._frame_timer.interval() != self._frame_milliseconds:
                self._frame_timer.setInterval(self._frame_milliseconds)
            full_range, position = range(state.base.shape[axis]), self._document.positions[axis]
            indices = self._document.get_kept_indices(axis) or state.cut.get_indices(axis)
            is_playable = len(indices) > 1 and indices[0] in full_range and indices[-1] in full_range
            # With repeats, the position does not identify the next element of a list.
            frames = (indices if isinstance(indices, range) else to_ascending(indices)) if is_playable else full_range
            next_index = (frames.index(position) + 1) % len(frames) if position in frames else 0
            self._document.set_position(axis, frames[next_index])

    def _update_rows(self) -> None:
        """Show each axis's playhead and playback state in its row of the cut panel."""
        if self._document.state:
            stepped_axes = self._viewer.stepped_axes
            for axis, row in enumerate(self._panel.rows):
                position = self._document.positions[axis]
                row.show_position(position, is_stepped=axis in stepped_axes, is_playing=axis == self.playing_axis)
