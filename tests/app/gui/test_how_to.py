"""The window's steps in the how-to pages. `docs/pictures/remake` runs these tests to take their screenshots."""

from pathlib import Path

import h5py
import numpy as np
import pyqtgraph
import pytest
import tifffile
import xarray
import zarr
from PySide6.QtCore import QPoint, QPointF, QUrl
from PySide6.QtWidgets import QFileDialog

from support import how_to_files
from support.climate_files import load_dataset
from support.helpers import read_hdf5
from support.whole_files import DETECTOR, load_aloha_episode


@pytest.fixture
def driver(driver, monkeypatch):
    monkeypatch.setitem(pyqtgraph.CONFIG_OPTIONS, "mouseRateLimit", 0)  # synthetic moves arrive at once
    driver.trigger_action("Dark")
    return driver


def drag_on_plot(driver, plot, start, end):
    """Drag from `start` to `end`, both `(x, y)` in the data coordinates of `plot`."""
    plot.view.grab()  # painting applies the automatic range, and requests a new width for the left axis
    driver.wait_until_idle()
    plot.view.grab()
    view_box = plot.view.getPlotItem().vb
    start, end = (plot.view.mapFromScene(view_box.mapViewToScene(QPointF(*point))) for point in (start, end))
    viewport = plot.view.viewport()
    driver.qtbot.mouseMove(viewport, start)  # an item accepts a drag only after a hover event
    driver.drag_mouse(viewport, start, end)
    driver.qtbot.mouseMove(viewport, QPoint(1, 1))  # removes the hover highlight


def confirm_dialog(driver, dialog):
    assert dialog.confirm_button.isEnabled(), dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    driver.window.activateWindow()


def test_beamline_steps_sum_the_hits(driver, save_screenshot):
    how_to_files.write_diffraction_run(Path())
    driver.open_source("thaumatin/run_master.h5")
    driver.type_text(driver.panel.selection_field, "H=14:194, W=28:208")
    driver.trigger_action("Profile along frames")
    driver.qtbot.waitUntil(lambda: driver.window.profile.exact_curve is not None, timeout=30_000)
    plot = driver.viewer_area.profile.plot
    drag_on_plot(driver, plot, (30, plot.thresholds[0]), (30, 1))
    driver.viewer_area.source.setFocus()
    driver.press_keys("N")
    driver.choose_option(driver.panel.rows[0].reduction.method, "bin sum")
    driver.press_keys("1", "0", "Return")
    driver.viewer_area.source.setFocus()
    save_screenshot("beamline")
    dialog = driver.open_export_dialog("hits.nxs")
    dialog.resize(990, dialog.height())  # the offscreen platform's screen is only 800 pixels wide
    save_screenshot("beamline-export", dialog)
    confirm_dialog(driver, dialog)

    parts = [read_hdf5(path, "entry/data/data") for path in sorted(Path("thaumatin").glob("run_data_*.h5"))]
    expected = np.concatenate(parts)[how_to_files.HIT_INDICES, 14:194, 28:208].reshape(3, 10, 180, 180).sum(1)
    with h5py.File("thaumatin/hits.nxs") as file:
        is_valid = file[f"{DETECTOR}/detectorSpecific/pixel_mask"][()] == 0
        np.testing.assert_array_equal(file["entry/data/data_000001"][()][:, is_valid], expected[:, is_valid])
        assert [file[f"{DETECTOR}/beam_center_{letter}"][()] for letter in "xy"] == [90.5, 90.5]


def test_microscopy_steps_write_pyramids_and_projections(driver, save_screenshot):
    how_to_files.write_time_lapse(Path())
    driver.open_source("embryo.h5")
    for index, (row, column) in enumerate(how_to_files.CELL_CENTERS[:3]):
        driver.drag_on_image((row - 40, column - 40), (row + 40, column + 40))
        if index == 0:
            driver.press_keys("R")
    assert driver.document.recipe.regions["3"] == "Y=40:120, X=260:340"
    save_screenshot("microscopy")
    dialog = driver.open_export_dialog("cell_{region}.ome.zarr")
    assert dialog.scope.currentText() == "whole file"
    driver.choose_option(dialog.pyramid.levels, "3 levels")
    dialog.resize(990, dialog.height())
    save_screenshot("microscopy-export", dialog)
    confirm_dialog(driver, dialog)
    driver.choose_option(driver.panel.rows[1].reduction.method, "project max")
    assert driver.viewer_area.result.caption.get_displayed_text().endswith("max along Z, labels by mode")
    driver.export_to("max_{region}.ome.tif")
    assert f"max_3.ome.tif in {Path.cwd()};" in driver.window.banner.label.text()
    driver.click_widget(driver.window.banner.action_button)

    raw, labels = (read_hdf5("embryo.h5", name)[..., 40:120, 260:340] for name in ("raw", "labels"))
    np.testing.assert_array_equal(driver.document.dataset.view.read(), raw.max(1))
    np.testing.assert_array_equal(tifffile.imread("max_3.ome.tif"), raw.max(1))
    pyramid = zarr.open_group("cell_3.ome.zarr", mode="r")
    np.testing.assert_array_equal(pyramid["0"], raw.swapaxes(1, 2))
    np.testing.assert_array_equal(pyramid["labels/labels/0"], labels)
    assert pyramid["2"].shape[-2:] == (20, 20)
    driver.open_source("cell_3.ome.zarr")
    assert driver.viewer_area.display.link_panel.labels.currentText() == "labels"
    assert driver.hover_pixel(40, 40).endswith("label = 3")


def test_climate_steps_average_the_winter(driver, save_screenshot, monkeypatch):
    how_to_files.write_monthly_files(Path())
    paths = sorted(map(str, Path("daily").resolve().iterdir()))
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: (paths, ""))
    driver.trigger_action("Open")
    driver.click_widget(driver.window.banner.action_button)
    confirm_dialog(driver, driver.window.series_opener.dialog)
    driver.select_item(driver.find_tree_item("day_200101.nc + 11 more", "tas"))
    driver.type_text(driver.panel.selection_field, "time.value=Dec:Feb, lat.value=30:70, lon.value=-10:40")
    driver.choose_option(driver.panel.rows[0].reduction.method, "project mean")
    driver.choose_option(driver.viewer_area.display.colormap, "viridis")
    save_screenshot("climate")
    dialog = driver.open_export_dialog("winter.nc")
    save_screenshot("climate-export", dialog)
    confirm_dialog(driver, dialog)

    winter = xarray.concat([load_dataset(paths[month]) for month in (0, 1, 11)], "time")
    expected = winter.assign_coords(lon=(winter.lon + 180) % 360 - 180).sortby("lon")
    expected = expected.sel(lat=slice(30, 70), lon=slice(-10, 40)).mean("time")
    xarray.testing.assert_allclose(load_dataset("daily/winter.nc").drop_vars("time"), expected)


def test_robotics_steps_trim_and_resize_every_episode(driver, save_screenshot, set_config):
    set_config(max_default_worker_count=0)
    how_to_files.write_robot_episodes(Path())
    driver.open_source("pick/episode_0.hdf5")
    plot = driver.viewer_area.timeline.plot
    driver.window.grab()  # painting applies the timeline's layout and range
    height = np.mean(plot.view.getPlotItem().vb.viewRange()[1])
    driver.click_widget(driver.viewer_area.timeline.trim_button)
    assert driver.panel.selection_field.text() == "F=6:24"
    driver.trigger_action("Undo")
    for start, end in ((-0.5, 5.5), (29.5, 23.5)):
        drag_on_plot(driver, plot, (start, height), (end, height))
    assert driver.panel.selection_field.text() == "F=6:24"
    driver.type_text(driver.panel.selection_field, "F=6:-6")
    for row in driver.panel.rows[1:3]:
        driver.choose_option(row.reduction.method, "resize")
    driver.viewer_area.source.setFocus()
    driver.press_keys("PageDown", "PageDown")
    save_screenshot("robotics")
    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    driver.click_widget(dialog.plan_panel.jpeg_checkbox)
    driver.type_text(dialog.output_edit, "small/{stem}.hdf5", press_enter=False)
    driver.qtbot.waitUntil(dialog.confirm_button.isEnabled)
    save_screenshot("robotics-export", dialog)
    row = dialog.table.rows[1]
    assert (Path(row.output), row.result) == (Path("small/episode_1.hdf5"), "cam_high 19x224x224x3; 6 datasets cut")
    confirm_dialog(driver, dialog)

    for episode in range(3):
        actions, _, images = load_aloha_episode(f"pick/small/episode_{episode}.hdf5", ("cam_high", "cam_wrist"))
        np.testing.assert_array_equal(actions, read_hdf5(f"pick/episode_{episode}.hdf5", "action")[6:-6])
        assert images.shape == (2, 18 + episode, 224, 224, 3)


def test_screenshots_fit_the_manual_dialog(driver):
    driver.trigger_action("Manual")
    browser = driver.window.help_controller.dialog.browser
    browser.anchorClicked.emit(QUrl("tour.md"))
    browser.grab()  # painting lays out the screenshots
    assert browser.document().size().height() > 2000
    assert browser.horizontalScrollBar().maximum() == 0
