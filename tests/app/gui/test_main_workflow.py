"""The main workflow: open a file, draw a region, select frames, squeeze, preview and export."""

import os
import shutil
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest
import tifffile
from PySide6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QApplication, QFileDialog

from slabcut.app.main import main
from slabcut.engine import open_dataset
from support.helpers import (
    DEFLATE,
    SHUFFLE,
    assert_bitwise_equal,
    corrupt_chunk,
    create_sample,
    pack_frames,
    read_hdf5,
    write_hdf5,
)

VALUES = np.arange(12 * 40 * 60, dtype="u2").reshape(12, 1, 40, 60)
CONTROL = Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 1, 16, 16), [SHUFFLE, DEFLATE], "FCHW")


def test_open_cut_preview_and_export(driver, path, read_blocker):
    driver.open_source(path)
    assert_bitwise_equal(driver.get_image(), VALUES[0, 0])
    driver.press_keys("Right", "Right", "Right", "Left")
    assert_bitwise_equal(driver.get_image(), VALUES[2, 0])
    driver.drag_on_image((5, 10), (25, 45))
    frame_row, channel_row = driver.panel.rows[:2]
    driver.type_text(frame_row.start_field, "2")
    driver.type_text(frame_row.stop_field, "11")
    driver.type_text(frame_row.step_field, "3")
    driver.click_widget(channel_row.squeeze_checkbox)
    assert driver.panel.selection_field.text() == "F=2:11:3, C=0, H=5:25, W=10:45"
    assert driver.panel.summary_label.text() == "FHW 3x20x35 uint16, 4.2 kB"
    assert_bitwise_equal(driver.get_image("result"), VALUES[2, 0, 5:25, 10:45])
    driver.export_to("out.h5")
    assert_bitwise_equal(read_hdf5("out.h5"), VALUES[2:11:3, 0, 5:25, 10:45])
    assert driver.window.decoder_label.text().startswith("CPU")
    assert "MainThread" not in read_blocker.thread_names
    driver.click_widget(driver.window.banner.action_button)
    assert driver.document.result.shape == (3, 20, 35)


def test_image_axes_follow_typed_layout(driver, tmp_path):
    values = create_sample((9, 20, 30, 1, 1))
    driver.open_source(write_hdf5(tmp_path / "in.h5", values))
    assert_bitwise_equal(driver.get_image(), values[0, :, :, 0, 0])
    assert (driver.panel.layout_field.placeholderText(), driver.document.result.layout) == ("guess: FHW??", "")
    driver.panel.rows[0].letter_field.setFocus()
    driver.press_keys(*"TXYZC")
    assert driver.document.result.layout == "TXYZC"
    assert_bitwise_equal(driver.get_image(), values[0, :, :, 0, 0].T)
    driver.type_text(driver.panel.layout_field, "hwfzc")
    assert_bitwise_equal(driver.get_image(), values[:, :, 15, 0, 0])
    driver.select_option(driver.panel.layout_presets, "TXYZC")
    assert driver.document.result.layout == "TXYZC"


@pytest.mark.parametrize(("labels", "order"), [("", (0, 1, 2, 3)), ("FCHW", (0, 3, 1, 2))])
def test_rgb_frames_are_displayed_in_color(driver, tmp_path, labels, order):
    values = np.zeros((2, 20, 30, 3), "u1")
    values[:, :, :15], values[:, :, 15:] = (200, 30, 0), (5, 90, 250)
    driver.open_source(write_hdf5(tmp_path / "in.h5", values.transpose(order), labels=labels))
    for pane in ("source", "result"):
        assert [driver.get_pixel_color(10, column, pane) for column in (5, 25)] == [(200, 30, 0), (5, 90, 250)]


def test_demo_can_be_cut_and_exported(driver):
    driver.click_widget(driver.window.welcome_page.demo_button)
    assert driver.document.result.shape[1] == 1
    driver.drag_on_image((100, 100), (200, 300))
    driver.click_widget(driver.panel.rows[1].squeeze_checkbox)
    driver.export_to("cut.npy")
    assert np.load("cut.npy").shape == driver.document.result.shape
    assert driver.document.result.layout == "FHW"


def test_export_dialog_validates_output_overwrite_and_expectation(driver, path):
    driver.open_source(path)
    write_hdf5(path.with_name("old.h5"), VALUES[0])
    dialog = driver.open_export_dialog("in.h5")
    assert ("is a source" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    driver.type_text(dialog.output_edit, "old.h5", press_enter=False)
    assert ("exists" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    driver.click_widget(dialog.overwrite_checkbox)
    driver.type_text(dialog.expect, "?,224,224", press_enter=False)
    assert ("?x224x224 was expected" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    driver.type_text(dialog.expect, "?,40,60:uint16", press_enter=False)
    driver.select_option(dialog.compression, "zstd")
    assert "FHW 12x40x60" in dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(read_hdf5("old.h5"), VALUES[:, 0])


def start_blocked_export(driver, read_blocker):
    """Start an export to out.h5, and wait until `read_blocker` blocks its first read."""
    dialog = driver.open_export_dialog("out.h5")
    read_blocker.block_reads()
    driver.qtbot.mouseClick(dialog.confirm_button, Qt.MouseButton.LeftButton)
    driver.qtbot.waitUntil(read_blocker.read_started.is_set)


def test_window_stays_responsive_during_export_and_cancel_removes_output(driver, path, read_blocker):
    driver.open_source(path)
    start_blocked_export(driver, read_blocker)
    assert driver.window.job_bar.isVisible()
    slider = driver.panel.rows[0].slider
    driver.qtbot.mouseClick(slider, Qt.MouseButton.LeftButton, pos=QPoint(int(slider.to_pixel_x(2.5)), 11))
    driver.qtbot.waitUntil(lambda: driver.get_image()[0, 0] == VALUES[2, 0, 0, 0])  # this frame was prefetched
    driver.qtbot.mouseClick(driver.window.job_bar.cancel_button, Qt.MouseButton.LeftButton)
    assert "cancelled" in driver.window.banner.label.text()
    driver.qtbot.waitUntil(lambda: not [name for name in os.listdir() if "out.h5" in name])


def test_closing_window_during_export_removes_output_and_closes_files(driver, path, read_blocker):
    driver.open_source(path)
    start_blocked_export(driver, read_blocker)
    driver.window.close()
    assert not [name for name in os.listdir() if "out.h5" in name]
    h5py.File(path, "r+").close()  # only possible once every read handle is closed


def test_process_exits_cleanly_during_export(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (10**6, 512, 512), "u2", chunks=(1, 512, 512), compression="gzip")
    script = """
from PySide6.QtCore import QTimer
from slabcut.app.gui import main_window
from slabcut.app.main import main

class ExportingWindow(main_window.MainWindow):
    def __init__(self, settings):
        super().__init__(settings)
        self.browser.dataset_opened.connect(self.start_export)
        self.job_bar.progress_bar.valueChanged.connect(lambda: QTimer.singleShot(300, self.close))
    def start_export(self):
        self.export_controller.show_dialog()
        self.export_controller.dialog.confirm_button.click()

main_window.MainWindow = ExportingWindow
raise SystemExit(main(["in.h5"]))
"""
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, "Traceback" in process.stderr) == (0, False)
    assert sorted(os.listdir(tmp_path)) == ["config", "in.h5"]


def test_latest_frame_request_supersedes_pending_requests(driver, path, read_blocker):
    driver.open_source(path)
    displayed_frames = []
    driver.window.viewer.source.updated.connect(
        lambda: displayed_frames.extend(tile.values[0, 0] // 2400 for tile in driver.canvas.tiles)
    )
    read_blocker.block_reads()
    driver.press_keys("End", wait=False)
    driver.qtbot.waitUntil(read_blocker.read_started.is_set)
    driver.press_keys("Left", "Left", "Left", wait=False)
    read_blocker.unblocked.set()
    driver.wait_until_idle()
    assert displayed_frames[-1] == 8
    assert not {9, 10} & set(displayed_frames)


def test_result_of_superseded_task_is_discarded(driver):
    task_queue, results = driver.window.queues.frames, []
    task_queue.submit("key", lambda *_: "old", results.append)
    first_task_finished = threading.Event()
    task_queue.submit("other", lambda *_: first_task_finished.set())
    assert first_task_finished.wait(10)  # the old result is now in the event queue
    task_queue.submit("key", lambda *_: "new", results.append)
    driver.wait_until_idle()
    assert results == ["new"]


def test_switching_dataset_during_read_discards_old_frame(driver, path, read_blocker, tmp_path):
    other_path = write_hdf5(tmp_path / "other.h5", create_sample((7, 9)), (7, 9))
    driver.open_source(path)
    read_blocker.block_reads()
    driver.press_keys("End", wait=False)
    driver.qtbot.waitUntil(read_blocker.read_started.is_set)
    driver.window.browser.open_source(str(other_path))
    driver.qtbot.waitUntil(lambda: driver.document.dataset.file == other_path)
    assert not driver.canvas.tiles
    read_blocker.unblocked.set()
    driver.wait_until_idle()
    assert_bitwise_equal(driver.get_image(), create_sample((7, 9)))


def test_slow_read_displays_busy_indicator_and_escape_cancels_it(driver, path, read_blocker):
    driver.open_source(path)
    read_blocker.block_reads()
    driver.press_keys("End", wait=False)
    driver.qtbot.waitUntil(driver.viewer_area.source.busy_indicator.isVisible)
    driver.press_keys("Escape", wait=False)
    assert not driver.viewer_area.source.busy_indicator.isVisible()
    assert driver.viewer_area.source.message.text().startswith("Stopped")
    read_blocker.unblocked.set()
    driver.press_keys("Left")
    assert_bitwise_equal(driver.get_image(), VALUES[10, 0])


def test_errors_are_displayed_in_banners_as_plain_text(driver, path, tmp_path):
    corrupt_chunk(path, (1, 0, 16, 16))
    driver.open_source(path)
    driver.press_keys("Right")
    assert "(1, 0, 16, 16) is damaged" in driver.viewer_area.source.banner.label.text()
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), VALUES[2, 0])
    (tmp_path / "<b>text.h5").write_text("hello")
    driver.open_source(tmp_path / "<b>text.h5")
    assert "<b>text.h5 cannot be opened: it is not an HDF5 file" in driver.window.banner.label.text()
    assert driver.window.banner.label.textFormat() == Qt.TextFormat.PlainText


def test_packed_frames_are_inflated_cut_and_repacked(driver, tmp_path):
    frames = VALUES[:, 0]
    with h5py.File(tmp_path / "packed.h5", "w") as file:
        file["blob"], file["frame_offsets"], file["frame_sizes"] = pack_frames(frames)
    driver.open_source(tmp_path / "packed.h5")
    driver.press_keys("I", modifier=CONTROL)
    dialog = driver.window.inflate_controller.dialog
    assert (dialog.offsets.value, dialog.sizes.value) == ("frame_offsets", "frame_sizes")
    driver.type_text(dialog.shape, "40 x 60", press_enter=False)
    assert ("decompresses to 4,800 bytes" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (
        True,
        False,
    )
    driver.select_option(dialog.dtype, "uint16")
    driver.type_text(dialog.layout_edit, "hw", press_enter=False)
    assert_bitwise_equal(dialog.canvas.tiles[0].values, frames[0])
    driver.click_widget(dialog.confirm_button)
    driver.type_text(driver.panel.selection_field, "F=3:, W=:9")
    assert_bitwise_equal(driver.get_image("result"), frames[3, :, :9])
    dialog = driver.open_export_dialog("repacked.h5")
    driver.select_option(dialog.format, "HDF5, packed LZ4 frames")
    driver.click_widget(dialog.confirm_button)
    driver.open_source("repacked.h5")
    assert_bitwise_equal(driver.document.result.read(), frames[3:, :, :9])


def test_recipe_produces_same_output_in_window_cli_and_api(driver, path, monkeypatch):
    driver.open_source(path)
    driver.select_option(driver.panel.policy, "pad")
    driver.type_text(driver.panel.fill_field, "7")
    driver.type_text(driver.panel.selection_field, "F=1::4, C=0, H=-2:50%, W=50:64")
    driver.type_text(driver.panel.order_field, "NWHF")
    driver.select_option(driver.panel.dtype, "float32")
    driver.export_to("window.h5")
    padded = np.pad(VALUES[1::4, 0, :20, 50:], [(0, 0), (2, 0), (0, 4)], constant_values=7)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: ("r.json", ""))
    driver.trigger_action("Save recipe")
    assert main(["export", "in.h5", "--recipe", "r.json", "-o", "command.h5"]) == 0
    with open_dataset("in.h5") as view:
        view.apply("r.json").export("python.h5")
    for name in ("window.h5", "command.h5", "python.h5"):
        assert_bitwise_equal(read_hdf5(name), padded.T[None].astype("f4"))

    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    for action, interpreter in (("Copy as command", "sh"), ("Copy as Python", sys.executable)):
        driver.trigger_action(action)
        subprocess.run([interpreter, "-c", QApplication.clipboard().text()], check=True, capture_output=True)
        assert_bitwise_equal(read_hdf5("in_cut.h5"), read_hdf5("window.h5"))
        os.remove("in_cut.h5")

    recipe = driver.document.recipe
    driver.trigger_action("Reset the cut")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: ("r.json", ""))
    driver.trigger_action("Load recipe")
    assert (driver.document.recipe, driver.document.state.cut.extra_steps) == (recipe, ())
    assert (driver.panel.rows[2].stop_field.text(), driver.panel.order_field.text()) == ("50%", "NWHF")


def test_dropped_file_opens_reloads_and_closes(driver, path, tmp_path):
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(path))])
    driver.window.dropEvent(
        QDropEvent(
            QPointF(), Qt.DropAction.CopyAction, mime_data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
        )
    )
    driver.wait_until_idle()
    assert driver.window.recent_files == [str(path)]
    driver.press_keys("Right")
    driver.drag_on_image((5, 10), (25, 45))
    os.replace(write_hdf5(tmp_path / "new.h5", VALUES + 1, labels="FCHW"), path)
    driver.press_keys("F5")
    assert_bitwise_equal(driver.get_image("result"), VALUES[1, 0, 5:25, 10:45] + 1)
    driver.press_keys("W", modifier=CONTROL)
    assert driver.window.welcome_page.isVisible()


def test_export_fails_when_source_changed_after_preview(driver, path, tmp_path):
    driver.open_source(path)
    os.replace(write_hdf5(tmp_path / "new.h5", VALUES + 1), path)
    driver.click_widget(driver.open_export_dialog("out").confirm_button)
    assert "out.h5 was not written. in.h5 has changed" in driver.window.banner.label.text()
    assert not os.path.exists("out.h5")


@pytest.mark.parametrize("kind", ["link", "virtual"])
def test_export_requires_reload_when_linked_file_changed(driver, path, kind):
    with h5py.File("master.h5", "w") as file:
        if kind == "link":
            file["data"] = h5py.ExternalLink("in.h5", "/data")
        else:
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[...] = h5py.VirtualSource("in.h5", "data", VALUES.shape)
            file.create_virtual_dataset("data", layout)
    driver.open_source("master.h5")
    shutil.copyfile(write_hdf5("new.h5", VALUES + 1), path)
    driver.click_widget(driver.open_export_dialog("out").confirm_button)
    assert "in.h5 has changed since it was opened. Reload it (F5)" in driver.window.banner.label.text()
    assert not os.path.exists("out.h5")
    driver.trigger_action("Reload")
    driver.click_widget(driver.open_export_dialog("out").confirm_button)
    assert_bitwise_equal(read_hdf5("out.h5"), VALUES + 1)


def test_nonexistent_dataset_path_keeps_current_dataset(driver, path):
    driver.open_source(path)
    driver.drag_on_image((5, 10), (25, 45))
    driver.open_source(f"{path}::/dta")
    assert "There is no /dta" in driver.window.banner.label.text()
    driver.press_keys("End")
    assert_bitwise_equal(driver.get_image("result"), VALUES[-1, 0, 5:25, 10:45])


def test_region_can_be_drawn_from_image_edge(driver, path):
    driver.open_source(path)
    driver.drag_on_image((8, 0.2), (15, 9))
    assert driver.panel.selection_field.text() == "H=8:15, W=:9"
    driver.trigger_action("Orthogonal views")
    assert (driver.document.positions[2], driver.document.positions[3]) == (11, 4)


def test_export_shortcut_works_while_text_field_has_focus(driver, path):
    driver.open_source(path)
    driver.type_text(driver.panel.order_field, "CFHW")
    driver.press_keys("E", modifier=CONTROL)
    assert "CFHW" in driver.window.export_controller.dialog.status_label.text()


def test_quick_fix_reorders_axes_for_ome_tiff(driver, tmp_path):
    values = create_sample((3, 12, 20, 9, 2))
    driver.open_source(write_hdf5(tmp_path / "in.h5", values))
    driver.type_text(driver.panel.layout_field, "TXYZC")
    driver.type_text(driver.panel.selection_field, "X=2:9, Z=1:5, C=1")
    dialog = driver.open_export_dialog("cells")
    driver.select_option(dialog.format, "OME-TIFF")
    assert (dialog.quick_fix_button.text(), dialog.confirm_button.isEnabled()) == ("Reorder to TZYX", False)
    driver.click_widget(dialog.quick_fix_button)
    driver.click_widget(dialog.confirm_button)
    with tifffile.TiffFile("cells.ome.tif") as file:
        assert (file.is_ome, file.series[0].axes) == (True, "TZYX")
        assert_bitwise_equal(file.asarray(), values[:, 2:9, :, 1:5, 1].transpose(0, 3, 2, 1))
