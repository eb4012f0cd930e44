"""Fixtures for testing single widgets, without a main window."""

import pytest
from PySide6.QtCore import Qt


@pytest.fixture
def show_widget(qtbot):
    """A function that displays a widget as the active window, with the given size, and returns it."""

    def show_and_activate(widget, width, height):
        qtbot.addWidget(widget)
        widget.resize(width, height)
        with qtbot.waitActive(widget):
            widget.show()
            widget.activateWindow()
        return widget

    return show_and_activate


@pytest.fixture
def drag_mouse(qtbot):
    """A function that drags the mouse on a widget from `start` to `end`, both widget positions."""

    def press_move_release(
        widget, start, end, button=Qt.MouseButton.LeftButton, modifier=Qt.KeyboardModifier.NoModifier
    ):
        qtbot.mousePress(widget, button, modifier, start)
        for point in ((start + end) / 2, end):
            qtbot.mouseMove(widget, point)
        qtbot.mouseRelease(widget, button, modifier, end)

    return press_move_release
