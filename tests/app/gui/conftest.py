"""Fixtures that create a real main window and operate it with mouse and key events."""

import os
import shlex
import threading
import time
from pathlib import Path

import hypothesis
import pytest
from PIL import Image, ImageQt
from PySide6.QtCore import QEvent, QPoint, QSettings, Qt
from PySide6.QtWidgets import QApplication, QMenu

from slabcut.app.gui.main_window import MainWindow
from slabcut.app.main import main
from slabcut.engine.execution.devices.cpu import backend
from support.helpers import read_hdf5

LEFT_BUTTON = Qt.MouseButton.LeftButton


class GuiDriver:
    """Operates `window` through mouse and key events. Most methods wait until the window is idle again."""

    def __init__(self, qtbot, window):
        self.qtbot, self.window = qtbot, window
        self.document, self.viewer_area, self.panel = window.document, window.viewer_area, window.cut_panel
        self.canvas = window.viewer_area.source.canvas

    def wait_until_idle(self):
        """Process events until no background task is running. Fail after 30 seconds."""

        def is_idle():
            QApplication.processEvents()
            viewer = self.window.viewer
            is_loading = viewer.plot_library.is_loading or viewer.after_paint_timer.isActive()
            return not is_loading and not any(task_queue.is_busy() for task_queue in self.window.queues.all)

        deadline = time.monotonic() + 30
        while not is_idle():  # `waitUntil` polls only every 10 ms, which would slow the suite
            assert time.monotonic() < deadline, "the window is still busy"
            time.sleep(0.001)

    def open_source(self, source):
        self.window.browser.open_source(str(source))
        self.wait_until_idle()

    def reveal_control(self, widget):
        """Click the cut panel's disclosure button if `widget` is one of the controls that it hides."""
        if not widget.isVisible() and self.panel.isAncestorOf(widget) and not self.panel.details_button.isChecked():
            self.qtbot.mouseClick(self.panel.details_button, LEFT_BUTTON)
            QApplication.processEvents()

    def click_widget(self, widget, position=None):
        """Click `widget` at `position`. The default is near the left edge, so that it hits a check box."""
        self.reveal_control(widget)
        self.qtbot.mouseClick(
            widget, LEFT_BUTTON, pos=position or QPoint(min(8, widget.width() // 2), widget.height() // 2)
        )
        self.wait_until_idle()

    def find_tree_item(self, *names):
        """Return the tree item at the path `names`, which starts with a file name. Its ancestors are expanded."""
        item = self.window.tree.tree.invisibleRootItem()
        for name in names:
            item.setExpanded(True)
            self.wait_until_idle()
            (item,) = (child for child in map(item.child, range(item.childCount())) if child.text(0) == name)
        return item

    def select_item(self, item, modifier=Qt.KeyboardModifier.NoModifier):
        tree = item.treeWidget()
        tree.scrollToItem(item)
        self.qtbot.mouseClick(tree.viewport(), LEFT_BUTTON, modifier, tree.visualItemRect(item).center())
        self.wait_until_idle()

    def press_keys(self, *keys, modifier=Qt.KeyboardModifier.NoModifier, wait=True):
        """Send `keys` (`Qt.Key` names without `Key_`) to the focused widget. If `wait`, wait until idle."""
        for key in keys:
            self.qtbot.keyClick(QApplication.focusWidget(), getattr(Qt.Key, f"Key_{key}"), modifier)
        if wait:
            self.wait_until_idle()

    def type_text(self, field, text, press_enter=True):
        """Replace the contents of `field` by typing `text`."""
        self.reveal_control(field)
        field.setFocus()
        field.selectAll()
        self.qtbot.keyClick(field, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(field, text)
        if press_enter:
            self.qtbot.keyClick(field, Qt.Key.Key_Return)
        self.wait_until_idle()

    def select_option(self, combo_box, text):
        """Select the item `text` of `combo_box` with the arrow keys, then restore the focus."""
        self.reveal_control(combo_box)
        target_index = combo_box.findText(text)
        assert target_index >= 0
        focus_widget = QApplication.focusWidget()
        combo_box.setFocus()
        while combo_box.currentIndex() != target_index:
            previous_index = combo_box.currentIndex()
            self.qtbot.keyClick(combo_box, Qt.Key.Key_Down if previous_index < target_index else Qt.Key.Key_Up)
            assert combo_box.currentIndex() != previous_index
        focus_widget.setFocus()
        self.wait_until_idle()

    def choose_option(self, combo_box, text):
        """Choose `text` as a click in the popup of `combo_box` does, without selecting the items before it."""
        assert combo_box.findText(text) >= 0
        combo_box.setCurrentIndex(combo_box.findText(text))
        combo_box.activated.emit(combo_box.currentIndex())
        self.wait_until_idle()

    def trigger_action(self, name):
        action = self.window.menus.actions[name]
        assert action.isEnabled()
        action.trigger()
        self.wait_until_idle()

    def drag_mouse(self, widget, start, end, button=LEFT_BUTTON):
        self.qtbot.mousePress(widget, button, pos=start)
        for point in ((start + end) / 2, end):
            self.qtbot.mouseMove(widget, point)
        self.qtbot.mouseRelease(widget, button, pos=end)
        self.wait_until_idle()

    def drag_on_image(self, start, end, canvas=None):
        """Drag from `start` to `end`, both `(row, column)` image coordinates, on `canvas` (default: the source)."""
        canvas = canvas or self.canvas
        self.drag_mouse(canvas, *(canvas.viewport.to_screen(*point).toPoint() for point in (start, end)))

    def get_pane(self, name):
        """Return the pane "source" or "result". The source pane displays a result that does not differ from it."""
        return self.window.viewer.get_result_controller().pane if name == "result" else self.viewer_area.source

    def get_image(self, pane="source"):
        """Return the values of the topmost tile in `pane` ("source" or "result"), which must display an image."""
        pane = self.get_pane(pane)
        assert pane.current_page is pane.canvas, pane.message.text()
        return pane.canvas.tiles[-1].values

    def get_pixel_color(self, row, column, pane="source"):
        """Return the RGB color that `pane` paints for the image pixel at `row` and `column`."""
        canvas = self.get_pane(pane).canvas
        point = canvas.viewport.to_screen(row + 0.5, column + 0.5).toPoint()
        return canvas.grab().toImage().pixelColor(point).getRgb()[:3]

    def hover_pixel(self, row, column):
        """Move the pointer over a pixel of the source image, and return the status bar's readout."""
        point = self.canvas.viewport.to_screen(row + 0.5, column + 0.5).toPoint()
        for position in (QPoint(1, 1), point):  # Qt sends no move event if the pointer is already at `point`
            self.qtbot.mouseMove(self.canvas, position)
        self.wait_until_idle()
        return self.window.readout_label.text()

    def get_statistics(self):
        """Wait until the region's statistics are computed, and return the minimum, maximum and mean as text."""
        labels = self.viewer_area.display.statistics.values()
        self.qtbot.waitUntil(lambda: all(label.text()[:1] not in ("", "r") for label in labels))
        return [label.text() for label in labels]

    def get_cell_text(self, row, column):
        """Wait until a cell of the source pane's table is loaded, and return its text."""
        index = self.viewer_area.source.table.model.index(row, column)
        self.qtbot.waitUntil(lambda: index.data() is not None)
        return index.data()

    @property
    def notice_text(self):
        """The text of the source pane's banner, or "" if the banner is hidden."""
        notice = self.viewer_area.source.banner
        return notice.label.text() if notice.isVisible() else ""

    def run_copied_exports(self):
        """Run the text of "Copy as command" and of "Copy as Python", and return the array that each wrote."""
        output_path = self.window.export_controller.suggest_output_path()
        self.trigger_action("Copy as command")
        assert main(shlex.split(QApplication.clipboard().text())[1:]) == 0
        command_values = read_hdf5(output_path)
        output_path.unlink()
        self.trigger_action("Copy as Python")
        exec(QApplication.clipboard().text(), {})
        return command_values, read_hdf5(output_path)

    def open_export_dialog(self, output):
        self.click_widget(self.panel.export_button)
        dialog = self.window.export_controller.dialog
        self.type_text(dialog.output_edit, str(output), press_enter=False)
        return dialog

    def export_to(self, output):
        """Export the result to `output` through the dialog, and assert that the export succeeded."""
        self.click_widget(self.open_export_dialog(output).confirm_button)
        self.window.activateWindow()
        assert self.window.banner.label.text().startswith("Exported")


@pytest.fixture
def settings(tmp_path):
    return QSettings(str(tmp_path / "settings.ini"), QSettings.Format.IniFormat)


def delete_closed_widgets():
    """Delete the widgets of earlier tests, which each change of the style sheet would otherwise restyle."""
    for widget in QApplication.topLevelWidgets():
        if isinstance(widget, QMenu) and widget.parent() is None:  # pyqtgraph creates several for each plot
            widget.deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)  # `processEvents` does not deliver these


@pytest.fixture
def driver(qtbot, settings, tmp_path, monkeypatch):
    """A `GuiDriver` for a new main window, with `tmp_path` as the working directory.

    Teardown checks for leaked threads.
    """
    monkeypatch.chdir(tmp_path)
    delete_closed_widgets()
    QApplication.instance().setStyleSheet("")  # as at a launch; building under a style sheet is slower
    window = MainWindow(settings)
    qtbot.addWidget(window)
    window.setWindowState(Qt.WindowState.WindowNoState)
    window.resize(1366, 740)
    with qtbot.waitActive(window):
        window.show()
        window.activateWindow()
    yield GuiDriver(qtbot, window)
    window.close()
    thread_names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in thread_names if name.startswith("slabcut-") and "core" not in name]


@pytest.fixture
def save_screenshot(driver):
    """A function that paints a widget, and saves it as `<name>.png` in `$SLABCUT_PICTURES` if that is set."""
    directory = os.environ.get("SLABCUT_PICTURES")

    def save_widget(name, widget=driver.window):
        driver.wait_until_idle()
        widget.grab()
        if directory:
            driver.qtbot.wait(500)  # some widgets repaint on a timer
            driver.wait_until_idle()
            image = ImageQt.fromqpixmap(widget.grab()).convert("RGB")
            image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=2, dither=Image.Dither.NONE).save(
                Path(directory, f"{name}.png"), optimize=True
            )

    return save_widget


class ReadBlocker:
    """Records the thread of each CPU chunk read.

    After `block_reads`, reads wait until `unblocked` is set or they are canceled.
    """

    def __init__(self):
        self.unblocked, self.read_started = threading.Event(), threading.Event()
        self.unblocked.set()
        self.thread_names = []

    def block_reads(self):
        self.unblocked.clear()
        self.read_started.clear()


@pytest.fixture
def read_blocker(monkeypatch):
    blocker, original_read = ReadBlocker(), backend.read

    def read_when_unblocked(store, plan, out, context):
        blocker.thread_names.append(threading.current_thread().name)
        blocker.read_started.set()
        while not blocker.unblocked.wait(0.005):
            context.raise_if_cancelled()
        original_read(store, plan, out, context)

    monkeypatch.setattr(backend, "read", read_when_unblocked)
    yield blocker
    blocker.unblocked.set()


@pytest.fixture
def thorough_mode():
    """True if `--hypothesis-profile thorough` was passed, which enables the long test variants."""
    return hypothesis.settings.get_current_profile_name() == "thorough"
