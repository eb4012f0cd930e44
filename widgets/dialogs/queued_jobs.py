"""The status bar button that lists queued exports."""

from collections.abc import Sequence

from PySide6.QtCore import Signal
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QMenu, QToolButton


class QueuedJobsButton(QToolButton):
    """A button that displays the number of queued exports, with a menu to cancel each one."""

    cancel_requested = Signal(int)
    """Argument: the job's index in the queue, where the running job has index 0."""

    def __init__(self) -> None:
        """Create the button, hidden and with an empty menu."""
        super().__init__(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setProperty("role", "switch")
        self.setStyleSheet("QToolButton::menu-indicator { image: none; }")
        self.setToolTip("Queued exports")
        self.setMenu(QMenu(self))
        self.menu().triggered.connect(self._on_action_triggered)
        self.hide()

    def show_jobs(self, names: Sequence[str]) -> None:
        """List the queued jobs by their `names`, or hide the button if there are none."""
        self.menu().clear()
        for index, name in enumerate(names, 1):
            self.menu().addAction(f"Cancel {name.replace('&', '&&')}").setData(index)
        self.setText(f"{len(names)} waiting")
        self.setVisible(bool(names))

    def _on_action_triggered(self, action: QAction) -> None:
        """Emit `cancel_requested` with the queue index of the job whose menu `action` was chosen."""
        self.cancel_requested.emit(action.data())
