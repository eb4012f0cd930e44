"""Stores, restores and resets the sizes of the window's panels."""

import contextlib
import struct
from collections.abc import Mapping

from PySide6.QtCore import QByteArray, QSettings

from slabcut.widgets.panel_splitter import PanelSplitter, PanelState

_MAX_PANEL_SIZE = 10_000


class LayoutController:
    """Manages the `splitters` of the window, by the name of their panel."""

    def __init__(self, splitters: Mapping[str, PanelSplitter], settings: QSettings) -> None:
        """Restore the panels of `splitters` from `settings`. One without a valid entry keeps its default."""
        self.splitters, self._settings = splitters, settings
        self._states_before_image_only: dict[str, PanelState] | None = None
        self._import_splitter_states()
        for name, splitter in splitters.items():
            with contextlib.suppress(ValueError):
                size, is_collapsed = str(settings.value(f"panels/{name}", "")).split()
                if 0 <= float(size) <= _MAX_PANEL_SIZE:
                    splitter.set_state(PanelState(float(size), is_collapsed == "collapsed"))

    def _import_splitter_states(self) -> None:
        """Apply the results of `QSplitter.saveState` that slabcut 0.2 stored for the sidebar and the inspector."""
        for key, name in (("workspace", "files"), ("side", "inspector")):
            if isinstance(value := self._settings.value(key), QByteArray) and value.size() >= 20:
                first, second = struct.unpack_from(">12xii", value.data())  # after a marker, a version and the count
                size = first if name == "files" else second / max(1, first + second + 1)
                splitter = self.splitters[name]
                splitter.set_state(PanelState(size if size > 0 else splitter.state.size, is_collapsed=not size))

    def _get_states(self) -> dict[str, PanelState]:
        """Return the state of each panel, as it is outside the image-only mode."""
        return self._states_before_image_only or {name: splitter.state for name, splitter in self.splitters.items()}

    def save_layout(self) -> None:
        """Store the state of each panel in the settings."""
        for name, (size, is_collapsed) in self._get_states().items():
            self._settings.setValue(f"panels/{name}", f"{size:g} {'collapsed' if is_collapsed else 'expanded'}")

    def reset_layout(self) -> None:
        """Expand every panel to its default size."""
        self._states_before_image_only = None
        for splitter in self.splitters.values():
            splitter.set_state(splitter.default_state)

    def set_image_only(self, enabled: bool) -> None:
        """Collapse all panels if `enabled`, and otherwise return them to the states that they had before."""
        states = self._get_states()
        self._states_before_image_only = states if enabled else None
        for name, splitter in self.splitters.items():
            # The inspector is inside the files panel, and should reappear with it.
            is_collapsed = states[name].is_collapsed or (enabled and name != "inspector")
            splitter.set_state(states[name]._replace(is_collapsed=is_collapsed))
