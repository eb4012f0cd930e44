"""The line profile and the series under the pointer."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from PySide6.QtCore import Qt

from support.helpers import DEFLATE, create_sample, write_hdf5

VALUES = create_sample((6, 2, 40, 60), noise=True)


@pytest.fixture(autouse=True)
def opened_source(driver, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES, (1, 1, 16, 16), [DEFLATE], "TCYX"), "a") as file:
        file["data"].attrs["element_size_um"] = [1, 2, 0.5]
    driver.open_source(tmp_path / "in.h5")


def get_curves(panel):
    return [curve.y.tolist() for curve in panel.plot.curves]


def test_line_follows_drags_frames_and_channels_without_editing_cut(driver, qtbot):
    panel, canvas = driver.viewer_area.line_profile, driver.canvas
    driver.press_keys("K")
    assert get_curves(panel) == [VALUES[0, 0, 20, 6:54].tolist()]
    assert panel.caption.text() == "(20, 6) to (20, 53), 23.5 µm"
    driver.drag_on_image((20.5, 53.5), (30.5, 16.5))
    driver.press_keys("Right")
    assert get_curves(panel) == [VALUES[1, 0, range(20, 31), range(6, 17)].tolist()]
    assert panel.caption.text().endswith(f"{np.hypot(20, 5):.4g} µm")

    start, stop = (canvas.viewport.to_screen(row, 3.5).toPoint() for row in (9.5, -5))
    qtbot.mousePress(canvas, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.ControlModifier, start)
    qtbot.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=stop)
    driver.select_option(driver.viewer_area.display.channel_mode, "overlay")
    assert get_curves(panel) == VALUES[1, :, 9::-1, 3].tolist()
    driver.click_widget(driver.viewer_area.display.channel_list.rows[0].checkbox)
    assert get_curves(panel) == VALUES[1, 1:, 9::-1, 3].tolist()
    assert not driver.document.can_undo
    driver.trigger_action("Line profile")
    assert not driver.viewer_area.plots.isVisible()


@pytest.mark.parametrize("cache_bytes", [2**20, 1000], ids=["cached", "streamed"])
def test_series_follows_pointer(driver, qtbot, cache_bytes):
    driver.window.viewer.cache.budget_bytes = cache_bytes
    panel = driver.viewer_area.series
    driver.select_option(driver.viewer_area.display.channel_mode, "overlay")
    driver.press_keys("S")
    assert get_curves(panel) == VALUES[:, :, 20, 30].T.tolist()
    driver.hover_pixel(7, 41)
    qtbot.waitUntil(lambda: panel.caption.text() == "Y = 7, X = 41")
    assert get_curves(panel) == VALUES[:, :, 7, 41].T.tolist()


@pytest.mark.parametrize("cache_bytes", [2**20, 1000], ids=["cached", "streamed"])
def test_masked_pixels_leave_gaps(driver, tmp_path, cache_bytes):
    with h5py.File(write_hdf5(tmp_path / "masked.h5", VALUES[:, 0], (1, 16, 16), [DEFLATE]), "a") as file:
        file["mask"] = np.arange(40 * 60).reshape(40, 60) == 20 * 60 + 30
    driver.open_source(tmp_path / "masked.h5")
    driver.window.viewer.cache.budget_bytes = cache_bytes
    driver.window.cut_controller.apply_edit(lambda cut: replace(cut, mask="/mask"))
    driver.press_keys("K", "S")
    assert np.flatnonzero(np.isnan(get_curves(driver.viewer_area.line_profile))).tolist() == [30 - 6]
    assert np.isnan(get_curves(driver.viewer_area.series)).tolist() == [[True] * 6]
