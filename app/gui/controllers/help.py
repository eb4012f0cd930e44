"""Opens the dialogs of the Help menu. They are imported on first use, to keep the launch fast."""

import platform

import h5py
import numpy as np
from PySide6.QtCore import qVersion
from PySide6.QtWidgets import QDialog, QMainWindow

import slabcut
from slabcut.resources import MANUAL_DIRECTORY


class HelpController:
    """Shows one help dialog at a time, beside the window, which stays usable."""

    def __init__(self, window: QMainWindow) -> None:
        """Prepare to show dialogs that `window` owns."""
        self._window = window
        self.dialog: QDialog | None = None

    def show_shortcuts(self) -> None:
        """Show the shortcuts of the window's menus."""
        from slabcut.widgets.dialogs.help_dialogs import ShortcutsDialog

        self._replace_dialog(ShortcutsDialog(self._window, self._window.menuBar()))

    def show_manual(self) -> None:
        """Show the installed manual, at the page about the window."""
        from slabcut.widgets.dialogs.help_dialogs import ManualDialog

        self._replace_dialog(ManualDialog(self._window, MANUAL_DIRECTORY, "window.md"))

    def show_about(self) -> None:
        """Show the versions of slabcut and of its main libraries."""
        from slabcut.widgets.dialogs.help_dialogs import AboutDialog

        versions = {
            "Python": platform.python_version(),
            "NumPy": np.__version__,
            "h5py": h5py.__version__,
            "HDF5": h5py.version.hdf5_version,
            "Qt": str(qVersion()),
        }
        self._replace_dialog(AboutDialog(self._window, slabcut.__version__, versions))

    def _replace_dialog(self, dialog: QDialog) -> None:
        """Delete the previous help dialog, and show `dialog`."""
        if self.dialog:
            self.dialog.deleteLater()
        self.dialog = dialog
        dialog.show()
