"""The window's panels, the room that they leave for the image, the preferences and the Help menu."""

import h5py
import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt, QUrl
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QSplitter, QWidget

import slabcut
from slabcut.app.gui.main_window import MainWindow
from slabcut.app.gui.models.preferences import USABLE_CORE_COUNT, Preferences
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.widgets.theme import load_action_icon
from support.helpers import create_sample, write_hdf5

CONTROL = Qt.KeyboardModifier.ControlModifier


def get_image_rect(canvas):
    return canvas.viewport.to_screen_rect(canvas.full_region)


def open_new_window(qtbot, settings):
    window = MainWindow(settings)
    qtbot.addWidget(window)
    return window


@pytest.fixture
def volume_driver(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", create_sample((3, 20, 40, 60))))
    return driver


@pytest.mark.parametrize("depth", [6, 24, 48])
def test_image_is_large_on_small_screen(driver, tmp_path, depth):
    driver.open_source(write_hdf5(tmp_path / "in.h5", np.ones((3, depth, 2, 48, 48), "u1"), labels="TZCYX"))
    assert driver.window.size().toTuple() == (1366, 740)  # a 1366 x 768 screen, less the title bar
    assert not driver.viewer_area.result.isVisible()
    assert get_image_rect(driver.canvas).height() >= 450
    driver.trigger_action("Orthogonal views")
    driver.trigger_action("Profile along frames")
    assert driver.viewer_area.profile.isVisible()
    assert get_image_rect(driver.canvas).height() >= 280


def test_orthogonal_panes_share_scale_zoom_and_pan(volume_driver):
    volume_driver.press_keys("V")
    source, side, top = volume_driver.viewer_area.canvases
    fitted_scale = source.viewport.scale[0]
    for canvas in (source, side, top):
        assert canvas.viewport.scale == pytest.approx((fitted_scale, fitted_scale))
        assert canvas.rect().contains(get_image_rect(canvas).toRect())
    side.zoom(4, side.viewport.to_screen(5, 5))
    for canvas in (source, side, top):
        assert canvas.viewport.scale == pytest.approx((fitted_scale * 1.25**4,) * 2)
    assert (source.viewport.center[0], top.viewport.center[0]) == side.viewport.center
    volume_driver.press_keys("F")
    assert top.viewport.scale == pytest.approx((fitted_scale, fitted_scale))


def test_sections_pass_through_the_drawn_or_selected_region(volume_driver):
    def get_crosshair():
        return [volume_driver.document.positions[axis] for axis in (2, 3)]

    volume_driver.press_keys("V")
    volume_driver.drag_on_image((4, 4), (12, 16))
    assert get_crosshair() == [8, 10]
    volume_driver.press_keys("R")
    volume_driver.drag_on_image((26, 40), (36, 50))
    assert get_crosshair() == [31, 45]
    volume_driver.press_keys("R", modifier=Qt.KeyboardModifier.ShiftModifier)
    assert get_crosshair() == [8, 10]


def test_result_appears_after_drag_and_disappears_on_reset(volume_driver, qtbot):
    canvas, result = volume_driver.canvas, volume_driver.viewer_area.result
    viewport = canvas.viewport
    qtbot.mousePress(canvas, Qt.MouseButton.LeftButton, pos=viewport.to_screen(5, 10).toPoint())
    for point in ((15, 20), (30, 50)):
        qtbot.mouseMove(canvas, viewport.to_screen(*point).toPoint())
        volume_driver.wait_until_idle()
        assert (canvas.viewport, result.isVisible()) == (viewport, False)
    qtbot.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=viewport.to_screen(30, 50).toPoint())
    volume_driver.wait_until_idle()
    assert (volume_driver.get_image("result").shape, result.isVisible()) == ((25, 40), True)
    volume_driver.trigger_action("Reset the cut")
    assert (canvas.viewport, result.isVisible()) == (viewport, False)


def test_panels_resize_collapse_persist_and_reset(volume_driver, qtbot, settings):
    window, canvas = volume_driver.window, volume_driver.canvas
    default_size, tree_width = canvas.size(), window.tree.width()
    handle = window.layout_controller.splitters["files"].handle(1)
    qtbot.mousePress(handle, Qt.MouseButton.LeftButton, pos=QPoint(2, 50))
    qtbot.mouseMove(handle, QPoint(42, 50))
    qtbot.mouseRelease(handle, Qt.MouseButton.LeftButton)
    volume_driver.press_keys("2", modifier=CONTROL)
    custom_size = canvas.size()
    assert (window.tree.width(), custom_size.width()) == (tree_width + 40, default_size.width() - 40)
    assert custom_size.height() > default_size.height() + 100
    assert not window.menus.actions["Cut panel"].isChecked()

    volume_driver.press_keys("M")
    assert canvas.width() > window.width() - 30
    assert not window.menus.toolbar.isVisible()
    window.layout_controller.save_layout()  # as closing does, which must not store the image-only mode
    new_window = open_new_window(qtbot, settings)
    states = {name: splitter.state for name, splitter in new_window.layout_controller.splitters.items()}
    new_window.close()
    assert (states["files"], states["cut"].is_collapsed) == ((tree_width + 40, False), True)
    volume_driver.press_keys("M")
    assert canvas.size() == custom_size
    volume_driver.trigger_action("Reset layout")
    assert canvas.size() == default_size


def test_settings_of_released_version_load_and_invalid_ones_are_ignored(qtbot, settings):
    for key, sizes in (("workspace", [333, 900]), ("side", [300, 900])):
        splitter = QSplitter()
        for _ in sizes:
            splitter.addWidget(QWidget())
        splitter.setSizes(sizes)
        settings.setValue(key, splitter.saveState())
    stored_values = {
        "theme": "dark",
        "recent": ["a.h5"],
        "device": "tpu",
        "cache_mebibytes": "x",
        "panels/cut": "nan x",
    }
    for key, value in stored_values.items():
        settings.setValue(key, value)
    window = open_new_window(qtbot, settings)
    window.close()
    sizes = [window.layout_controller.splitters[name].state.size for name in ("files", "inspector", "cut")]
    assert sizes == pytest.approx([333, 0.75, 0], abs=0.01)
    assert (window.preferences.values, window.recent_files) == (Preferences(theme="dark"), ["a.h5"])


def test_preferences_apply_and_persist(driver, settings):
    window = driver.window
    driver.trigger_action("Preferences")
    dialog = window.preferences.dialog
    dialog.activateWindow()
    driver.qtbot.waitUntil(dialog.isActiveWindow)
    try:
        driver.type_text(dialog.cache_size, "300")
        driver.type_text(dialog.thread_count, "1")
        driver.select_option(dialog.device, "CPU")
        assert (window.viewer.cache.budget_bytes, get_core_count()) == (300 * 2**20, 1)
        assert (window.queues.frames.device, window.menus.actions["CPU"].isChecked()) == ("cpu", True)
        assert Preferences.from_settings(settings) == Preferences("system", "cpu", 300, 1)
    finally:
        driver.click_widget(dialog.defaults_button)
    assert (dialog.cache_size.value(), get_core_count()) == (1024, USABLE_CORE_COUNT)


def test_help_shows_shortcuts_manual_and_version(driver):
    controller = driver.window.help_controller
    driver.trigger_action("Keyboard shortcuts")
    assert "Image only\nM, F11" in controller.dialog.browser.toPlainText()
    driver.trigger_action("Manual")
    browser = controller.dialog.browser
    assert browser.toPlainText().startswith("The window")
    browser.anchorClicked.emit(QUrl("formats.md#png-and-mp4"))
    assert browser.textCursor().block().text() == "PNG and MP4"
    driver.trigger_action("About slabcut")
    assert f"slabcut {slabcut.__version__}" in [child.property("text") for child in controller.dialog.children()]


def test_disabled_icon_is_fainter_than_enabled_one(qapp):
    icon = load_action_icon("redo")
    enabled, disabled = (icon.pixmap(36, 36, mode).toImage() for mode in (icon.Mode.Normal, icon.Mode.Disabled))
    assert disabled.pixelColor(18, 15).alpha() < enabled.pixelColor(18, 15).alpha() / 2


def test_main_image_stays_large_beside_result_and_sections(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", np.ones((3, 12, 2, 48, 48), "u1"), labels="TZCYX"))
    driver.press_keys("V", "P")
    driver.type_text(driver.panel.selection_field, "Y=5:30")
    assert driver.viewer_area.result.isVisible()
    assert get_image_rect(driver.canvas).height() >= 280


def test_hidden_annotations_are_remembered(volume_driver, qtbot, settings):
    volume_driver.trigger_action("Axis ticks")
    volume_driver.trigger_action("Pixel values")
    window = open_new_window(qtbot, settings)
    annotations = window.viewer_area.result.canvas.annotations
    assert (annotations.ticks, annotations.scale_bar, annotations.pixel_values) == (False, True, False)
    assert [action.isChecked() for action in window.findChildren(QAction) if action.text() == "A&xis ticks"] == [False]


def test_display_controls_are_hidden_until_dataset_is_open(driver):
    area = driver.viewer_area
    assert not area.display.isVisibleTo(area)
    assert not area.row_axis.isVisibleTo(area)


def test_captions_are_shortened_instead_of_cut_off(driver, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", np.ones((3, 20, 2, 60, 72), "u1"), labels="TZCYX"), "a") as file:
        file["data"].attrs["element_size_um"] = [0.25, 0.325, 0.325]
    driver.open_source("in.h5")
    driver.press_keys("V", "P")
    area = driver.viewer_area
    for selection in ("...", "X=5:30"):
        driver.type_text(driver.panel.selection_field, selection)
        driver.qtbot.waitUntil(lambda: "peak" in area.profile.caption.text())
        panes = [pane for pane in (area.source, *area.sections, area.result, area.profile) if pane.isVisible()]
        texts = [pane.caption.get_displayed_text().replace(" ", "") for pane in panes]
        assert not any("…" in text for text in texts)
        assert ("Z=10" in texts[0], "X=36" in texts[1], "Z=10" in texts[-1]) == (True,) * 3


def test_result_is_not_blank_while_drag_covers_whole_image(volume_driver, qtbot):
    volume_driver.type_text(volume_driver.panel.selection_field, ":, :, :30, :")
    canvas, result = volume_driver.canvas, volume_driver.viewer_area.result
    qtbot.mousePress(canvas, Qt.MouseButton.LeftButton, pos=canvas.viewport.to_screen(30, 30).toPoint())
    for row in (35, 40):
        qtbot.mouseMove(canvas, end := canvas.viewport.to_screen(row, 30).toPoint())
        volume_driver.wait_until_idle()
        assert result.isVisible()
        assert result.canvas.tiles[0].values.shape == (row, 60)
    qtbot.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=end)
    assert not result.isVisible()


def test_drag_ends_when_key_hides_the_image(volume_driver, qtbot):
    canvas = volume_driver.canvas
    qtbot.mousePress(canvas, Qt.MouseButton.LeftButton, pos=canvas.viewport.to_screen(5, 10).toPoint())
    qtbot.mouseMove(canvas, canvas.viewport.to_screen(30, 50).toPoint())
    volume_driver.trigger_action("Table")
    is_result_visible = volume_driver.viewer_area.result.isVisible()
    qtbot.mouseRelease(volume_driver.viewer_area.source.table, Qt.MouseButton.LeftButton)
    assert is_result_visible
