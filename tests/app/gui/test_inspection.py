"""Viewing data: contrast, statistics, playback, plots, tables and the inspector."""

import h5py
import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication, QFileDialog

from slabcut.widgets.theme import get_color
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, write_hdf5

RAMP = np.arange(20 * 30, dtype="f4").reshape(20, 30)


def test_levels_ignore_invalid_values_and_persist_across_frames(driver, tmp_path):
    values = np.stack([RAMP * 0, RAMP, RAMP * 10])
    values[:, 0], values[:, 1], values[:, 2] = np.nan, np.inf, -9999
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, fillvalue=-9999))
    driver.press_keys("Right")
    ((low, high),) = levels = driver.canvas.display_style.levels
    assert (90 <= low <= 92, 597 <= high <= 599) == (True, True)
    assert driver.get_pixel_color(0, 7) == driver.get_pixel_color(2, 7) != driver.get_pixel_color(3, 2)
    assert driver.get_statistics() == ["90.0", "599.0", "344.5"]
    assert "90 values" in driver.viewer_area.display.excluded_label.text()
    driver.press_keys("Right")
    assert driver.canvas.display_style.levels == levels
    driver.press_keys("A")
    assert driver.canvas.display_style.levels[0][1] > 5900


def test_levels_ignore_detector_gaps_and_include_sparse_counts(driver, tmp_path):
    values = np.zeros((300, 300), "u4")
    values[100:120], values[7, 7] = 2**32 - 1, 40
    driver.open_source(write_hdf5(tmp_path / "in.h5", values))
    assert driver.canvas.display_style.levels == ((0, 40),)


def test_levels_log_scale_and_colormap_change_pixel_colors(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", RAMP))
    display = driver.viewer_area.display
    driver.type_text(display.low_field, "1")
    driver.type_text(display.high_field, "10000")
    assert driver.get_pixel_color(3, 10) == (3, 3, 3)
    driver.click_widget(display.log_checkbox)
    assert driver.get_pixel_color(3, 10) == (128, 128, 128)
    driver.select_option(display.colormap, "viridis")
    assert driver.get_pixel_color(3, 10)[1] > driver.get_pixel_color(3, 10)[0] + 80
    driver.type_text(display.high_field, "-5")
    assert display.high_field.property("invalid")
    histogram = display.histogram
    driver.drag_mouse(histogram, *(QPoint(round(histogram.to_pixel_x(level)), 30) for level in (10000, 5000)))
    assert driver.canvas.display_style.levels[0][1] == pytest.approx(5000, abs=100)


def test_readout_and_statistics_are_exact_for_int64(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", (RAMP.astype("i8") + 2**60).astype(">i8"), labels="YX"))
    assert driver.hover_pixel(3, 11) == f"Y = 3   X = 11   value = {2**60 + 101}"
    assert driver.get_statistics()[:2] == [str(2**60), str(2**60 + 599)]


def test_complex_part_applies_to_image_and_statistics(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", RAMP * np.where(RAMP < 300, 1j, -1)))
    assert driver.get_statistics()[1] == "599.0"
    driver.select_option(driver.viewer_area.display.complex_part, "phase")
    assert float(driver.get_statistics()[1]) == pytest.approx(np.pi)
    assert driver.get_pixel_color(15, 5) == (255, 255, 255)


def test_overlay_adds_channel_colors(driver, tmp_path):
    values = np.zeros((2, 20, 30), "u2")
    values[0, :, :20], values[1, :, 10:] = 50, 4000
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, labels="CYX"))
    driver.select_option(driver.viewer_area.display.channel_mode, "overlay")
    colors = [driver.get_pixel_color(10, column) for column in (5, 15, 25)]
    assert colors == [(0, 255, 0), (255, 255, 255), (255, 0, 255)]


def test_viewport_follows_voxel_size_zoom_and_pan(driver, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((10, 20, 30)))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["element_size_um"] = [2.0, 0.5, 0.25]
    driver.open_source(path)
    fitted_viewport = driver.canvas.viewport
    assert fitted_viewport.scale[0] == pytest.approx(2 * fitted_viewport.scale[1])
    driver.trigger_action("Zoom in")
    driver.drag_mouse(driver.canvas, QPoint(100, 100), QPoint(160, 100), Qt.MouseButton.RightButton)
    panned_viewport = driver.canvas.viewport
    assert (panned_viewport.scale > fitted_viewport.scale, panned_viewport.center[1] < fitted_viewport.center[1]) == (
        True,
        True,
    )
    driver.press_keys("F")
    assert driver.canvas.viewport == fitted_viewport
    driver.select_option(driver.viewer_area.display.pixel_mode, "square")
    assert len(set(driver.canvas.viewport.scale)) == 1


def test_playback_loops_over_selected_frames(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", create_sample((9, 8, 8))))
    driver.type_text(driver.panel.selection_field, "2:7:2")
    driver.select_option(driver.window.menus.frame_rate, "60 fps")
    driver.viewer_area.source.setFocus()
    driver.press_keys("Home")
    positions = []
    driver.document.position_changed.connect(lambda: positions.append(driver.document.positions[0]))
    driver.press_keys("Space", wait=False)
    driver.qtbot.waitUntil(lambda: len(positions) >= 5)
    driver.press_keys("Space")
    assert (positions[:5], driver.window.playback.playing_axis) == ([2, 4, 6, 2, 4], None)


def test_multi_frame_chunks_are_prefetched_and_decoded_once(driver, tmp_path, read_blocker):
    values = create_sample((64, 32, 32))
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (16, 32, 32), [DEFLATE]))
    for frame in range(1, 64):
        driver.press_keys("Right")
        assert_bitwise_equal(driver.get_image(), values[frame])
    assert read_blocker.thread_names == ["slabcut-frames"] + ["slabcut-prefetch"] * 3


def test_profile_plots_region_mean_and_click_selects_frame(driver, tmp_path):
    values = create_sample((30, 20, 30), "f4")
    values[4, 5, 5] = np.nan
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (4, 8, 8)))
    driver.drag_on_image((2, 3), (12, 20))
    driver.press_keys("P")
    profile = driver.viewer_area.profile
    driver.qtbot.waitUntil(lambda: "over all frames" in profile.caption.text())
    np.testing.assert_allclose(profile.plot.curve.y, np.nanmean(values[:, 2:12, 3:20], axis=(1, 2), dtype=float))
    peak_index = np.nanmean(values[:, 2:12, 3:20], axis=(1, 2)).argmax()
    assert profile.caption.text().startswith(f"peak at index {peak_index};")
    view = profile.plot.view
    driver.click_widget(
        view.viewport(), view.mapFromScene(view.getPlotItem().vb.mapViewToScene(QPoint(17, 5).toPointF()))
    )
    assert driver.document.positions[0] == 17


def test_large_plane_loads_overview_incrementally_and_detail_on_zoom(driver, tmp_path, set_config):
    set_config(max_full_image_bytes=10**5, overview_extent=100, overview_band_bytes=10**6)
    values = create_sample((2000, 2000))
    heights = []
    driver.window.viewer.source.updated.connect(
        lambda: heights.extend(len(tile.rows) for tile in driver.canvas.tiles[:1])
    )
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (100, 100), [DEFLATE]))
    assert 0 < heights[0] < heights[-1] == 100
    assert_bitwise_equal(driver.canvas.tiles[0].values, values.reshape(100, 20, 100, 20).max(axis=(1, 3)))
    driver.canvas.zoom(14)
    driver.qtbot.waitUntil(lambda: driver.canvas.tiles[-1].rows.step == 1)
    driver.wait_until_idle()
    detail, rows, columns, *_ = driver.canvas.tiles[-1]
    assert_bitwise_equal(detail, values[rows.start : rows.stop, columns.start : columns.stop])
    assert detail.size < values.size / 100
    assert driver.hover_pixel(1001, 1003).endswith(f"= {values[1001, 1003]}")
    driver.click_widget(driver.viewer_area.display.measure_button)
    assert driver.get_statistics() == ["0", "11", f"{values.mean():.7g}"]


def test_downsampled_line_preserves_peaks_and_loads_detail_on_zoom(driver, tmp_path):
    values = np.zeros(1_000_000, "i4")
    values[123_457] = 9
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, (50_000,), [DEFLATE]))
    plot = driver.viewer_area.source.plot
    assert (driver.viewer_area.source.current_page, plot.curve.y.max(), len(plot.curve.x) < 10_000) == (plot, 9, True)
    plot.view.setXRange(123_450, 123_460)
    driver.qtbot.waitUntil(lambda: len(plot.curve.x) < 20)
    assert plot.curve.y.tolist() == values[plot.curve.x].tolist()


def test_table_loads_lazily_and_copies_exact_values(driver, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        table = file.create_dataset("table", (10**9,), [("id", "i8"), ("x", "f4"), ("name", "S9")], chunks=(100,))
        table[500_000_001] = (2**60 + 1, 0.1, b"=1+1")
    driver.open_source(f"{tmp_path}/in.h5::/table")
    table = driver.viewer_area.source.table
    driver.type_text(table.origin_fields[0], "500000000")
    cells = [table.model.index(1, column) for column in range(3)]
    driver.qtbot.waitUntil(lambda: cells[0].data() is not None)
    assert [cell.data() for cell in cells] == [str(2**60 + 1), "0.1", "=1+1"]
    driver.drag_mouse(table.view.viewport(), *(table.view.visualRect(cell).center() for cell in cells[:2]))
    driver.qtbot.keyClick(table.view, Qt.Key.Key_Right, Qt.KeyboardModifier.ShiftModifier)
    driver.qtbot.keyClick(table.view, Qt.Key.Key_C, Qt.KeyboardModifier.ControlModifier)
    driver.wait_until_idle()
    assert QApplication.clipboard().text() == f"{2**60 + 1}\t0.1\t'=1+1\n"


def test_table_updates_when_frame_changes(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", np.stack([RAMP, -RAMP])))
    driver.press_keys("T", "Right")
    driver.qtbot.waitUntil(lambda: driver.viewer_area.source.table.model.index(1, 2).data() == "-32.0")


def test_tree_pages_and_filters_nodes_and_inspector_escapes_text(driver, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index in range(250):
            file[f"scans/scan{index}"] = index
        file["note"] = "<b>first</b>\nsecond"
        file["note"].attrs["<i>who"] = b"caf\xe9"
        file["broken"] = h5py.SoftLink("/nowhere")
        file["ramp"] = RAMP
    driver.open_source(write_hdf5(tmp_path / "first.h5", RAMP))
    driver.open_source(tmp_path / "in.h5")
    tree, inspector = driver.window.tree.tree, driver.window.inspector

    def click_item(tree, item):
        tree.scrollToItem(item)
        driver.click_widget(tree.viewport(), tree.visualItemRect(item).center())

    broken_link, note, image, scans = (tree.topLevelItem(1).child(index) for index in range(4))
    assert (tree.currentItem(), scans.childCount()) == (image, 0)
    click_item(tree, note)
    assert driver.viewer_area.source.message.text() == "<b>first</b>\nsecond"
    last_item = inspector.topLevelItem(inspector.topLevelItemCount() - 1)
    assert (last_item.text(0), last_item.text(1), "&lt;i&gt;" in last_item.toolTip(0)) == ("@<i>who", r"caf\xe9", True)
    click_item(tree, broken_link)
    assert "link to /nowhere" in driver.viewer_area.source.message.text()
    click_item(tree, scans)
    driver.press_keys("Right")
    click_item(tree, scans.child(200))
    assert [scans.child(index).text(0) for index in range(scans.childCount())] == [f"scan{i}" for i in range(250)]

    matches = driver.window.tree.match_list
    driver.type_text(driver.window.tree.filter_edit, "SCAN24", press_enter=False)
    driver.qtbot.waitUntil(lambda: matches.topLevelItemCount() == 11)
    click_item(matches, matches.topLevelItem(10))
    assert driver.viewer_area.source.message.text() == "249"


def test_view_saves_as_png_and_theme_and_geometry_persist(driver, tmp_path, settings, monkeypatch):
    driver.open_source(write_hdf5(tmp_path / "in.h5", RAMP))
    driver.trigger_action("Dark")
    assert get_color("window").lightness() < 80
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: ("view.png", ""))
    expected_image = driver.canvas.grab().toImage()
    driver.trigger_action("Save the view as PNG")
    assert QImage("view.png") == expected_image
    assert driver.window.minimumSizeHint().width() <= 1366
    driver.window.resize(790, 700)
    driver.window.close()
    new_window = type(driver.window)(settings)
    driver.qtbot.addWidget(new_window)
    assert (new_window.preferences.values.theme, new_window.height()) == ("dark", 700)
    new_window.close()


def test_saturated_pixels_affect_statistics_but_not_levels(driver, tmp_path):
    values = RAMP.astype("u2")
    values[:10] = 65535
    driver.open_source(write_hdf5(tmp_path / "in.h5", values))
    assert (driver.get_statistics()[1], driver.canvas.display_style.levels[0][1] < 600) == ("65535", True)


def test_reopening_changed_file_displays_new_values(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", create_sample((3, 80, 80))))
    (tmp_path / "in.h5").write_bytes(write_hdf5(tmp_path / "new.h5", RAMP).read_bytes())
    driver.open_source(tmp_path / "in.h5")
    assert_bitwise_equal(driver.get_image(), RAMP)
