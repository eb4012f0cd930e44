"""The actions of the View menu that collapse, expand and reset the panels."""

from collections.abc import Callable
from functools import partial

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QMainWindow, QMenu, QToolBar

from slabcut.app.gui.controllers.layout import LayoutController

_HINT_MILLISECONDS = 3000
_PANELS = (
    ("files", "&Files panel", "panel_left"),
    ("cut", "&Cut panel", "panel_bottom"),
    ("display", "&Display panel", "panel_right"),
    ("result", "&Result pane", ""),
    ("plots", "&Plots", ""),
    ("inspector", "&Inspector", ""),
)
"""The name of each panel's splitter, with the text and the icon of its action."""


class LayoutActions:
    """An action for each panel, which follows the panel's state, and the actions Image only and Reset layout."""

    def __init__(
        self, window: QMainWindow, controller: LayoutController, menu: QMenu, add_action: Callable[..., QAction]
    ) -> None:
        """Add the actions for the panels of `controller` in `window` to `menu`. `add_action` creates each."""
        self._window, self._controller = window, controller
        add, panel_menu = partial(add_action, always_enabled=True, checkable=True), menu.addMenu("Pa&nels")
        for number, (name, text, icon_name) in enumerate(_PANELS, 1):
            splitter = controller.splitters[name]
            is_expanded = not splitter.state.is_collapsed
            action = add(
                panel_menu, text, splitter.set_expanded, f"Ctrl+{number}", icon_name=icon_name, checked=is_expanded
            )
            splitter.expanded_changed.connect(action.setChecked)
        self._image_only_action = add(menu, "I&mage only", self._set_image_only, "M", "F11")
        add(menu, "Re&set layout", self._reset_layout, checkable=False)

    def expand_plots(self, is_plot_enabled: bool) -> None:
        """Expand the panel of the plots if `is_plot_enabled`, so that a plot that is turned on can be seen."""
        if is_plot_enabled:
            self._controller.splitters["plots"].set_expanded(True)

    def _set_image_only(self, enabled: bool) -> None:
        """Hide the panels and the toolbar if `enabled`, and otherwise bring them back."""
        self._controller.set_image_only(enabled)
        for toolbar in self._window.findChildren(QToolBar):
            toolbar.setVisible(not enabled)
        self._window.statusBar().showMessage("Press M to bring the panels back." * enabled, _HINT_MILLISECONDS)

    def _reset_layout(self) -> None:
        """Leave the image-only mode, and give every panel its default size."""
        self._image_only_action.setChecked(False)
        self._controller.reset_layout()
