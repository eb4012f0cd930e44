"""The export dialog's options, rendered exports and the export queue."""

import os

import h5py
import numpy as np
import pytest
import tifffile
import xarray
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtGui import QDesktopServices

from slabcut.engine import open_dataset
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

VALUES = create_sample((5, 2, 40, 60))


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 1, 40, 60), [DEFLATE], "TCYX")


@pytest.fixture
def opened_paths(monkeypatch):
    """A list that collects the paths passed to `QDesktopServices.openUrl`."""
    paths = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: paths.append(url.toLocalFile()))
    return paths


def get_item_texts(combo_box, enabled=True):
    model = combo_box.model()
    return [model.item(index).text() for index in range(combo_box.count()) if model.item(index).isEnabled() == enabled]


def test_suggested_output_name_is_unused(driver, path, tmp_path):
    driver.open_source(path)
    for frame, name in enumerate(("in_cut.h5", "in_cut_2.h5", "in_cut_3.h5")):
        driver.type_text(driver.panel.selection_field, f"T={frame}")
        driver.click_widget(driver.panel.export_button)
        driver.click_widget(driver.window.export_controller.dialog.confirm_button)
        assert_bitwise_equal(read_hdf5(tmp_path / name), VALUES[frame])


def test_dialog_enables_only_applicable_formats_and_options(driver, path, tmp_path, opened_paths, read_blocker):
    driver.open_source(path)
    driver.type_text(driver.panel.order_field, "CTYX")
    dialog = driver.open_export_dialog("out.h5::/cut")
    assert get_item_texts(dialog.format, enabled=False) == ["CSV"]  # for OME-Zarr the dialog offers to reorder
    assert "at most two axes" in dialog.format.model().item(dialog.format.findText("CSV")).toolTip()
    assert "CTYX 2x5x40x60 uint16, 48 kB" in dialog.status_label.text()
    assert [field.isVisible() for field in (dialog.chunks, dialog.values, dialog.fps)] == [True, False, False]
    driver.select_option(dialog.compression, "lz4")
    driver.select_option(dialog.format, "OME-TIFF")
    assert (dialog.output_edit.text(), dialog.chunks.isVisible()) == ("out.ome.tif", False)
    assert get_item_texts(dialog.compression) == ["none", "gzip", "zstd"]
    assert dialog.estimate_label.text() == "Estimated size: 48 kB"
    driver.type_text(dialog.output_edit, "out.csv", press_enter=False)
    assert ("at most two axes" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    driver.type_text(dialog.output_edit, "out.ome.tif", press_enter=False)
    driver.click_widget(dialog.verify)
    driver.click_widget(dialog.confirm_button)
    assert "written and verified" in driver.window.banner.label.text()
    assert_bitwise_equal(tifffile.imread("out.ome.tif"), VALUES.swapaxes(0, 1))
    driver.click_widget(driver.window.banner.action_button)
    assert (driver.window.document.dataset.file, opened_paths) == (tmp_path / "out.ome.tif", [])
    assert "MainThread" not in read_blocker.thread_names


def test_scaled_data_requires_value_mode_only_if_format_cannot_store_scaling(driver, path):
    with h5py.File(path, "r+") as file:
        file["data"].attrs["scale_factor"] = 0.25
    driver.open_source(path)
    driver.export_to("out.zarr")
    assert_bitwise_equal(xarray.open_zarr("out.zarr")["data"].values, VALUES / 4)
    dialog = driver.open_export_dialog("out.npy")
    assert ("Choose the values" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    driver.select_option(dialog.values, "physical, with NaN for missing")
    assert "float64" in dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(np.load("out.npy"), VALUES / 4)


def test_recipe_with_physical_values_loads_and_exports(driver, path, monkeypatch):
    with h5py.File(path, "r+") as file:
        file["data"].attrs["scale_factor"] = 0.25
    with open_dataset(path) as view:
        view[1:].with_values("physical").astype("f4").recipe.save("recipe.json")
    driver.open_source(path)
    monkeypatch.setattr("PySide6.QtWidgets.QFileDialog.getOpenFileName", lambda *_: ("recipe.json", ""))
    driver.trigger_action("Load recipe")
    assert_bitwise_equal(driver.get_image("result"), (VALUES[1, 0] / 4).astype("f4"))
    driver.export_to("out.npy")
    assert_bitwise_equal(np.load("out.npy"), (VALUES[1:] / 4).astype("f4"))


@pytest.mark.parametrize("channels", ["one at a time", "overlay"])
def test_png_export_matches_displayed_colors(driver, path, tmp_path, opened_paths, channels):
    driver.open_source(path)
    display = driver.viewer_area.display
    driver.select_option(display.colormap, "viridis")
    driver.select_option(display.channel_mode, channels)
    driver.document.set_position(1, 1)
    driver.wait_until_idle()
    driver.type_text(display.high_field, "7")
    dialog = driver.open_export_dialog("out.png")
    assert all(text in dialog.status_label.text() for text in ("rendered", "0 to 7", "5 frames", "out_frames"))
    driver.click_widget(dialog.confirm_button)
    with Image.open("out_frames/0000.png") as image:
        assert ("viridis" in image.text["Comment"]) == (channels != "overlay")
        for row, column in ((3, 4), (20, 31), (38, 57)):
            assert image.getpixel((column, row)) == driver.get_pixel_color(row, column)
    driver.click_widget(driver.window.banner.action_button)
    assert opened_paths == [str(tmp_path / "out_frames")]
    driver.export_to("out.mp4")


def test_color_bar_of_overlay_has_each_visible_channel(driver, path):
    driver.open_source(path)
    display = driver.viewer_area.display
    driver.select_option(display.channel_mode, "overlay")
    driver.click_widget(display.channel_list.rows[0].checkbox)
    dialog = driver.open_export_dialog("out.png")
    driver.click_widget(dialog.annotation_checkboxes["scale-bar"])
    assert "A scale bar needs" in dialog.status_label.text()
    for name in ("scale-bar", "color-bar"):
        driver.click_widget(dialog.annotation_checkboxes[name])
    driver.click_widget(dialog.confirm_button)
    with Image.open("out_frames/0000.png") as image:
        red, green, _ = np.asarray(image, int)[VALUES.shape[2] :].T
    assert ((red - green).max() > 250, (green - red).max()) == (True, 0)  # magenta, and no green


def test_queued_export_can_be_canceled(driver, path, read_blocker):
    driver.open_source(path)
    controller = driver.window.export_controller
    read_blocker.block_reads()
    for name in ("first.h5", "second.h5", "third.h5"):
        driver.qtbot.mouseClick(driver.panel.export_button, Qt.MouseButton.LeftButton)
        driver.qtbot.keyClicks(controller.dialog.output_edit, name)
        driver.qtbot.waitUntil(controller.dialog.confirm_button.isEnabled)
        driver.qtbot.mouseClick(controller.dialog.confirm_button, Qt.MouseButton.LeftButton)
        driver.qtbot.waitUntil(lambda: controller.dialog is None)
    button = controller.job_queue.queued_jobs_button
    menu = button.menu()
    assert (button.text(), driver.window.job_bar.label.text()[:8]) == ("2 waiting", "first.h5")
    menu.popup(button.pos())
    driver.qtbot.mouseClick(menu, Qt.MouseButton.LeftButton, pos=menu.actionGeometry(menu.actions()[0]).center())
    driver.qtbot.waitUntil(lambda: [action.text() for action in menu.actions()] == ["Cancel third.h5"])
    read_blocker.unblocked.set()
    driver.wait_until_idle()
    assert sorted(name for name in os.listdir() if ".h5" in name) == ["first.h5", "in.h5", "third.h5"]
    assert_bitwise_equal(read_hdf5("third.h5"), VALUES)
    assert not driver.window.job_bar.isVisible()


def test_csv_can_have_a_header_and_coordinates(driver, path, tmp_path):
    driver.open_source(path)
    driver.type_text(driver.panel.selection_field, "T=3:, C=0, Y=1, X=2")
    driver.click_widget(driver.panel.export_button)
    dialog = driver.window.export_controller.dialog
    assert not dialog.header.isVisible()
    driver.type_text(dialog.output_edit, str(tmp_path / "series.csv"), press_enter=False)
    driver.click_widget(dialog.header)
    driver.click_widget(dialog.confirm_button)
    expected = ["T,data", f"3,{VALUES[3, 0, 1, 2]}", f"4,{VALUES[4, 0, 1, 2]}"]
    assert (tmp_path / "series.csv").read_text().split() == expected
