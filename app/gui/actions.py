"""The menus, the toolbar and their keyboard shortcuts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QApplication, QMainWindow, QMenu, QWidget

from slabcut.app.gui.controllers.browser.browser import BrowserController
from slabcut.app.gui.controllers.browser.swmr_polling import GrowthMonitor
from slabcut.app.gui.controllers.cut.editor import CutController
from slabcut.app.gui.controllers.cut.frames import FrameSelectionController
from slabcut.app.gui.controllers.cut.inflate import InflateController
from slabcut.app.gui.controllers.cut.named_regions import NamedRegionController
from slabcut.app.gui.controllers.cut.recipes import RecipeController
from slabcut.app.gui.controllers.export.profile_csv import ProfileSaver
from slabcut.app.gui.controllers.help import HelpController
from slabcut.app.gui.controllers.layout import LayoutController
from slabcut.app.gui.controllers.linked.links import LinkController
from slabcut.app.gui.controllers.preferences import PreferencesController
from slabcut.app.gui.controllers.viewer.playback import DEFAULT_FRAME_RATE, FRAME_RATES, PlaybackController
from slabcut.app.gui.controllers.viewer.probes import LineProfileController, SeriesController
from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.controllers.viewer.read_errors import ALLOW_MISSING
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.layout_actions import LayoutActions
from slabcut.app.gui.models.document import Document, NodeLocation
from slabcut.app.gui.models.links import Link
from slabcut.app.gui.models.preferences import DEVICE_OPTIONS, THEME_OPTIONS
from slabcut.app.gui.toolbar import create_toolbar
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.links import LinkKind
from slabcut.widgets.controls import ValueComboBox
from slabcut.widgets.cut_editor.cut_panel import CutPanel
from slabcut.widgets.file_tree import FileTree
from slabcut.widgets.theme import load_action_icon
from slabcut.widgets.viewer.viewer_area import ViewerArea

_Key = QKeySequence.StandardKey
_RECIPE_ACTION_NAMES = ("Export", "Export many", "Save recipe", "Copy as command", "Copy as Python")
_LINK_ACTIONS: dict[str, LinkKind] = {
    "Overlay as labels": "labels",
    "Show beside the image": "camera",
    "Plot on the timeline": "curves",
}
_ARROW_KEY_OFFSETS = {"Left": (0, -1), "Right": (0, 1), "Up": (-1, 0), "Down": (1, 0)}


class ActionTargets(NamedTuple):
    """The model, widgets and controllers that the actions operate on."""

    document: Document
    tree: FileTree
    viewer_area: ViewerArea
    cut_panel: CutPanel
    browser: BrowserController
    growth_monitor: GrowthMonitor
    viewer: ViewerController
    playback: PlaybackController
    links: LinkController
    profile: ProfileController
    line_profile: LineProfileController
    series: SeriesController
    profile_saver: ProfileSaver
    frame_selection: FrameSelectionController
    cut_controller: CutController
    named_regions: NamedRegionController
    inflate_controller: InflateController
    recipe_controller: RecipeController
    layout_controller: LayoutController
    preferences: PreferencesController
    help_controller: HelpController


class Menus(QObject):
    """Adds the menus and the toolbar to `window`. An action calls one of `targets`, or emits a signal for `window`."""

    open_requested = Signal()
    open_store_requested = Signal()
    series_requested = Signal()
    demo_requested = Signal()
    export_requested = Signal()
    batch_requested = Signal()
    save_view_requested = Signal()
    cancel_requested = Signal()
    quit_requested = Signal()

    def __init__(self, window: QMainWindow, targets: ActionTargets, get_recent_files: Callable[[], list[str]]) -> None:
        """Add the menus and the toolbar to `window`, with actions that operate on `targets`.

        `get_recent_files` returns the paths for the recent files menu.
        """
        super().__init__(window)
        self._window, self._targets, self._get_recent_files = window, targets, get_recent_files
        self.actions: dict[str, QAction] = {}
        """The actions by their menu text, without "&" and a trailing ellipsis."""
        self._dataset_actions: list[QAction] = []
        self.frame_rate = ValueComboBox("Frames per second in playback", {f"{rate} fps": rate for rate in FRAME_RATES})
        menu_bar = window.menuBar()
        self._populate_file_menu(menu_bar.addMenu("&File"))
        self._populate_edit_menu(menu_bar.addMenu("&Edit"))
        self._populate_view_menu(menu_bar.addMenu("&View"))
        self._populate_go_menu(menu_bar.addMenu("&Go"))
        self._add_preference_actions(menu_bar.addMenu("&Device"), "device", DEVICE_OPTIONS)
        self._populate_help_menu(menu_bar.addMenu("&Help"))
        self._add_toolbar()
        self._create_tree_menu(window)
        targets.document.changed.connect(self.update_actions)
        targets.document.input_rejected.connect(self.update_actions)
        targets.links.changed.connect(self.update_actions)
        targets.tree.selection_changed.connect(self.update_actions)
        self.update_actions()

    def update_actions(self) -> None:
        """Enable, show and check the actions according to the document and the tree selection."""
        targets = self._targets
        for action in self._dataset_actions:
            action.setEnabled(targets.document.state is not None)
        enabled_by_name = {
            "Undo": targets.document.can_undo,
            "Redo": targets.document.can_redo,
            "Inflate as sequence": targets.inflate_controller.is_available,
            "Orthogonal views": targets.viewer.depth_axis is not None,
            "Open as a stack": targets.browser.can_stack,
            "Show or hide labels": targets.links.has_labels,
            **dict.fromkeys(_LINK_ACTIONS, bool(self._get_linkable_locations())),
        }
        if targets.document.has_invalid_input:
            enabled_by_name |= dict.fromkeys(_RECIPE_ACTION_NAMES, False)
        for name, is_enabled in enabled_by_name.items():
            self.actions[name].setEnabled(is_enabled)
        self._inflate_button.setVisible(targets.inflate_controller.is_available)
        self.actions["Follow the file as it grows"].setVisible(targets.growth_monitor.is_available)
        dataset = targets.document.dataset
        self.actions["Use fill values for missing parts"].setChecked(bool(dataset and ALLOW_MISSING in dataset.options))

    def _add_action(
        self,
        menu: QMenu,
        text: str,
        callback: Callable[..., object],
        *keys: str | QKeySequence.StandardKey,
        icon_name: str = "",
        always_enabled: bool = False,
        checkable: bool = False,
        checked: bool = False,
        pane_shortcut: bool = False,
    ) -> QAction:
        """Add an action with the shortcuts `keys` to `menu`, register it in `actions` and return it.

        The action is disabled while no dataset is open, unless `always_enabled`. If `checkable`, `callback` receives
        the checked state, which starts as `checked`. If `pane_shortcut`, `keys` apply only while a pane has the focus,
        so other controls can use them.
        """
        action = self.actions[text.replace("&", "").rstrip("…")] = menu.addAction(text)
        sequences = [
            binding
            for key in keys
            for binding in ([QKeySequence(key)] if isinstance(key, str) else QKeySequence.keyBindings(key))
        ]
        action.setShortcuts(list({sequence.toString(): sequence for sequence in sequences}.values()))
        if sequences:
            action.setToolTip(f"{action.toolTip()} ({sequences[0].toString(QKeySequence.SequenceFormat.NativeText)})")
        if icon_name:
            action.setIcon(load_action_icon(icon_name))
            action.setIconVisibleInMenu(False)
        if checkable:
            action.setCheckable(True)
            action.setChecked(checked)
            action.toggled.connect(callback)
        else:
            action.triggered.connect(lambda: callback())
        if pane_shortcut:
            for controller in self._targets.viewer.pane_controllers:
                controller.pane.add_shortcut(action)
        if not always_enabled:
            self._dataset_actions.append(action)
        return action

    def _add_preference_actions(self, menu: QMenu, name: str, options: dict[str, str]) -> None:
        """Add a radio action for each text and value in `options`, which sets and follows the preference `name`."""
        preferences, group = self._targets.preferences, QActionGroup(menu)
        actions = {}
        for text, value in options.items():
            set_value = partial(preferences.set_value, name, value)
            actions[value] = group.addAction(self._add_action(menu, text, set_value, always_enabled=True))
            actions[value].setCheckable(True)

        def check_current_action() -> None:
            """Check the action of the preference's value."""
            actions[getattr(preferences.values, name)].setChecked(True)

        check_current_action()
        preferences.changed.connect(check_current_action)

    def _populate_file_menu(self, menu: QMenu) -> None:
        """Add the actions that open, reload and close files, load and save recipes, export and quit to `menu`."""
        targets, add = self._targets, partial(self._add_action, menu)
        add("&Open…", self.open_requested.emit, _Key.Open, icon_name="open", always_enabled=True)
        add("Open a &Zarr store…", self.open_store_requested.emit, always_enabled=True)
        add("Open &as a series…", self.series_requested.emit, "Ctrl+Shift+O", always_enabled=True)
        self.recent_menu = menu.addMenu("Open re&cent")
        self.recent_menu.aboutToShow.connect(self._populate_recent_menu)
        add("Open the &demo", self.demo_requested.emit, always_enabled=True)
        add("&Reload", targets.browser.reload, "F5", "Ctrl+R", always_enabled=True)
        add("Close &file", targets.browser.close_file, "Ctrl+W", always_enabled=True)
        menu.addSeparator()
        add("Open as a s&tack", targets.browser.open_as_stack, "Ctrl+K", always_enabled=True)
        add("Follo&w the file as it grows", targets.growth_monitor.set_enabled, icon_name="play", checkable=True)
        self.actions["Follow the file as it grows"].setChecked(True)
        add("Use fill values for &missing parts", self._toggle_allow_missing)
        self.actions["Use fill values for missing parts"].setCheckable(True)
        add("&Inflate as sequence…", targets.inflate_controller.show_dialog, "Ctrl+I")
        add("&Load recipe…", targets.recipe_controller.show_load_dialog, "Ctrl+L", always_enabled=True)
        add("&Save recipe…", targets.recipe_controller.show_save_dialog, _Key.Save)
        menu.addSeparator()
        add("&Export…", self.export_requested.emit, "Ctrl+E")
        add("Export &many…", self.batch_requested.emit, "Ctrl+Shift+E")
        add("Save the view as &PNG…", self.save_view_requested.emit, "Ctrl+Shift+S")
        add("Save the profile as CS&V…", targets.profile_saver.show_dialog)
        menu.addSeparator()
        add("&Quit", self.quit_requested.emit, "Ctrl+Q", always_enabled=True)

    def _toggle_allow_missing(self) -> None:
        """Reopen the displayed dataset with `allow_missing` set to the checked state of its action."""
        is_checked = self.actions["Use fill values for missing parts"].isChecked()
        self._targets.browser.set_open_option(ALLOW_MISSING, is_checked)

    def _populate_recent_menu(self) -> None:
        """Rebuild the recent files menu, with an action that opens each file, or a disabled placeholder."""
        self.recent_menu.clear()
        for path in self._get_recent_files():
            text = escape_text(path).replace("&", "&&")
            self.recent_menu.addAction(text, partial(self._targets.browser.open_source, path))
        if self.recent_menu.isEmpty():
            self.recent_menu.addAction("No recent files").setEnabled(False)

    def _populate_edit_menu(self, menu: QMenu) -> None:
        """Add the actions that undo, redo, reset and adjust the cut, and that copy it as code, to `menu`."""
        targets, add = self._targets, partial(self._add_action, menu)
        add("&Undo", targets.document.undo, _Key.Undo, icon_name="undo")
        add("&Redo", targets.document.redo, _Key.Redo, "Ctrl+Y", "Ctrl+Shift+Z", icon_name="redo")
        add("Reset the &cut", targets.document.reset_cut, "Ctrl+Shift+A", icon_name="reset")
        menu.addSeparator()
        add("St&art here", partial(self._set_bound_at_playhead, start=True), "[", "I")
        add("St&op here", partial(self._set_bound_at_playhead, start=False), "]", "O")
        add("&Include or exclude the frame", targets.frame_selection.toggle_frame, "X")
        add("Add a &named region", targets.named_regions.add_region, "R")
        add("Select the ne&xt region", targets.named_regions.select_next_region, "Shift+R")
        add("&Snap to chunks", targets.cut_controller.set_snap_to_chunks, checkable=True)
        self._populate_nudge_menu(menu.addMenu("&Move the region"), "Shift", resize=False)
        self._populate_nudge_menu(menu.addMenu("Resi&ze the region"), "Ctrl+Shift", resize=True)
        menu.addSeparator()
        add("Copy as comman&d", targets.recipe_controller.copy_as_command, "Ctrl+Shift+C")
        add("Copy as &Python", targets.recipe_controller.copy_as_python, "Ctrl+Shift+P")
        menu.addSeparator()
        add("Pre&ferences…", targets.preferences.show_dialog, "Ctrl+,", always_enabled=True)

    def _populate_nudge_menu(self, menu: QMenu, modifiers: str, *, resize: bool) -> None:
        """Add an action for each arrow key with `modifiers`, which moves the region or, if `resize`, resizes it."""
        for key, offset in _ARROW_KEY_OFFSETS.items():
            text = f"{'Resize' if resize else 'Move'} {key.lower()}"
            nudge = partial(self._targets.cut_controller.nudge_region, *offset, resize=resize)
            self._add_action(menu, text, nudge, f"{modifiers}+{key}", pane_shortcut=True)

    def _set_bound_at_playhead(self, *, start: bool) -> None:
        """Move the start (if `start`) or stop to the playhead, on the focused slider's axis or else the frame axis."""
        sliders = enumerate(row.slider for row in self._targets.cut_panel.rows)
        focused_axes = (axis for axis, slider in sliders if slider.hasFocus() and slider.position is not None)
        if (axis := next(focused_axes, self._targets.playback.get_axis())) is not None:
            self._targets.cut_controller.set_bound_at_playhead(axis, start=start)

    def _populate_view_menu(self, menu: QMenu) -> None:
        """Add the zoom, levels, table, chunk grid, orthogonal view, profile and layout actions to `menu`."""
        targets, add, area = self._targets, partial(self._add_action, menu), self._targets.viewer_area
        add("&Fit to window", area.zoom_to_fit, "Ctrl+0", "F", icon_name="fit")
        add("Zoom &in", partial(area.zoom, 2), _Key.ZoomIn, "Ctrl+=")
        add("Zoom &out", partial(area.zoom, -2), _Key.ZoomOut)
        menu.addSeparator()
        add("&Auto levels", targets.viewer.contrast.fit_panel_levels, "A")
        add("&Log scale", area.display.log_checkbox.toggle, "L")
        add("Show or hide labels", targets.links.toggle_labels, "B")
        add("&Table", area.table_button.toggle, "T")
        menu.addSeparator()
        add("Chunk &grid", targets.cut_controller.set_grid_visible, "G", icon_name="grid", checkable=True)
        add("O&rthogonal views", targets.viewer.set_orthogonal, "V", icon_name="ortho", checkable=True)
        add("&Profile along frames", targets.profile.set_enabled, "P", icon_name="line", checkable=True)
        add("Lin&e profile", targets.line_profile.set_enabled, "K", icon_name="segment", checkable=True)
        add("Series &under the pointer", targets.series.set_enabled, "S", icon_name="pixel", checkable=True)
        menu.addSeparator()
        for text, name in (("A&xis ticks", "ticks"), ("Scale &bar", "scale_bar"), ("Pixel &values", "pixel_values")):
            is_visible = targets.preferences.is_annotation_visible(name)
            area.set_annotation_visible(name, is_visible)
            action = add(text, partial(area.set_annotation_visible, name), checkable=True, checked=is_visible)
            action.toggled.connect(partial(targets.preferences.save_annotation_visible, name))
        menu.addSeparator()
        self._layout_actions = LayoutActions(self._window, targets.layout_controller, menu, self._add_action)
        self._add_preference_actions(menu.addMenu("T&heme"), "theme", THEME_OPTIONS)
        for name in ("Profile along frames", "Line profile", "Series under the pointer"):
            self.actions[name].toggled.connect(self._layout_actions.expand_plots)
        self.actions["Image only"].toggled.connect(lambda: area.source.setFocus())

    def _populate_go_menu(self, menu: QMenu) -> None:
        """Add the actions that play, step through frames and stop reading to `menu`."""
        playback = self._targets.playback
        add, step = partial(self._add_action, menu, pane_shortcut=True), playback.step_frames
        add("&Play or pause", playback.toggle, "Space")
        add("&Next frame", partial(step, 1), "Right")
        add("Pre&vious frame", partial(step, -1), "Left")
        add("Ten frames forward", partial(step, 10), "PgDown")
        add("Ten frames back", partial(step, -10), "PgUp")
        add("&First frame", partial(step, -(2**63)), "Home")
        add("&Last frame", partial(step, 2**63), "End")
        seek_kept_frame = self._targets.frame_selection.seek_kept_frame
        self._add_action(menu, "Next &kept frame", partial(seek_kept_frame, 1), "N")
        self._add_action(menu, "Previous k&ept frame", partial(seek_kept_frame, -1), "Shift+N")
        menu.addSeparator()
        add("Next on the second axis", partial(step, 1, 1), "Up")
        add("Previous on the second axis", partial(step, -1, 1), "Down")
        menu.addSeparator()
        self._add_action(menu, "&Stop reading", self.cancel_requested.emit, "Esc")

    def _populate_help_menu(self, menu: QMenu) -> None:
        """Add the actions that show the shortcuts, the manual and the version to `menu`."""
        help_controller, add = self._targets.help_controller, partial(self._add_action, menu, always_enabled=True)
        add("&Keyboard shortcuts", help_controller.show_shortcuts, "?", "Ctrl+/")
        add("&Manual", help_controller.show_manual, "F1")
        menu.addSeparator()
        add("&About slabcut", help_controller.show_about)

    def _create_tree_menu(self, parent: QWidget) -> None:
        """Create `tree_menu`, owned by `parent`, and show it when the file tree requests a context menu."""
        self.tree_menu = menu = QMenu(parent)
        menu.addActions([self.actions[name] for name in ("Open as a stack", "Open as a series")])
        self._add_action(menu, "Copy the &path", self._copy_sources, always_enabled=True)
        menu.addAction(self.actions["Export many"])
        menu.addSeparator()
        for text, kind in _LINK_ACTIONS.items():
            self._add_action(menu, text, partial(self._link_selection, kind))
        menu.addSeparator()
        menu.addActions([self.actions[name] for name in ("Reload", "Close file")])
        self._targets.tree.menu_requested.connect(menu.popup)

    def _get_linkable_locations(self) -> list[NodeLocation]:
        """Return the datasets and stacks that are selected in the tree, other than the displayed one, if any."""
        nodes, displayed = self._targets.tree.selected_nodes, self._targets.document.location
        locations = (
            NodeLocation(file, entry.path) for file, entry in nodes if entry.kind == "dataset" or entry.is_stack
        )
        return [location for location in locations if displayed and location != displayed]

    def _link_selection(self, kind: LinkKind) -> None:
        """Link the datasets that are selected in the tree to the displayed one, as `kind`."""
        for location in self._get_linkable_locations():
            self._targets.links.set_linked(Link(location, kind))

    def _copy_sources(self) -> None:
        """Copy the tree selection to the clipboard in command-line syntax, one source per line."""
        QApplication.clipboard().setText("\n".join(self._targets.browser.selected_sources))

    def _add_toolbar(self) -> None:
        """Add `toolbar` to the window, with the most used menu actions and the frame rate selector."""
        self.frame_rate.show_value(DEFAULT_FRAME_RATE)
        self.frame_rate.value_selected.connect(self._targets.playback.set_frame_rate)
        self._inflate_button = QAction(load_action_icon("image"), "Inflate as sequence…", self)
        self._inflate_button.triggered.connect(lambda: self._targets.inflate_controller.show_dialog())
        self.toolbar = create_toolbar(self.actions, self.frame_rate, self._inflate_button)
        self._window.addToolBar(self.toolbar)
