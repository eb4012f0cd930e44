"""The toolbar, which repeats the most used menu actions."""

from collections.abc import Mapping

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QSizePolicy, QToolBar, QToolButton, QWidget

_LEADING_GROUPS = (
    {"Open": "Open"},
    {"Undo": "", "Redo": "", "Reset the cut": "Reset"},
    {"Start here": "Start here", "Stop here": "Stop here"},
    {
        "Fit to window": "Fit",
        "Chunk grid": "Chunks",
        "Orthogonal views": "Orthogonal",
        "Profile along frames": "Profile",
        "Line profile": "Line",
        "Series under the pointer": "Pixel",
    },
)
"""The label of each action's button, by group. A button with an empty label shows only its icon."""
_PANEL_ACTIONS = ("Files panel", "Cut panel", "Display panel")


def create_toolbar(actions: Mapping[str, QAction], frame_rate: QWidget, inflate_action: QAction) -> QToolBar:
    """Return a toolbar with some of `actions`, the selector `frame_rate` and `inflate_action`."""
    toolbar = QToolBar("Tools", movable=False, iconSize=QSize(18, 18))
    toolbar.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
    toolbar.toggleViewAction().setVisible(False)

    def add_button(action: QAction, label: str) -> None:
        """Add a button for `action` with `label`, or with only its icon if `label` is empty."""
        toolbar.addAction(action)
        if label:
            action.setIconText(label)
        elif isinstance(button := toolbar.widgetForAction(action), QToolButton):
            button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonIconOnly)
            button.setProperty("role", "icon")

    for group in _LEADING_GROUPS:
        for name, label in group.items():
            add_button(actions[name], label)
        toolbar.addSeparator()
    toolbar.addWidget(frame_rate)
    add_button(actions["Follow the file as it grows"], "Follow")
    add_button(inflate_action, inflate_action.text())
    spacer = QWidget()
    spacer.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
    toolbar.addWidget(spacer)
    for name in _PANEL_ACTIONS:
        add_button(actions[name], "")
    return toolbar
