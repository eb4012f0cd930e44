"""The profile: its subjects, thresholds, brush, estimate and CSV file."""

import csv
import threading

import h5py
import numpy as np
import pyqtgraph
import pytest
from PySide6.QtCore import QPointF, Qt
from PySide6.QtWidgets import QFileDialog

from slabcut.widgets.theme import get_color

VALUES = np.random.default_rng(0).integers(0, 100, (12, 20, 30)).astype("u2")
VALUES[[3, 4, 9], 5:15] += 500
KEYS = np.arange(12) % 3


@pytest.fixture
def driver(driver, tmp_path, monkeypatch):
    monkeypatch.setitem(pyqtgraph.CONFIG_OPTIONS, "mouseRateLimit", 0)  # synthetic moves arrive at once
    with h5py.File(tmp_path / "in.h5", "w") as file:
        data = file.create_dataset("data", data=VALUES, chunks=(1, 20, 30), compression="gzip")
        file["key"], file["time"] = KEYS, np.arange(12)
        file["time"].attrs["units"] = "days since 2001-01-01"
        file["time"].make_scale("time")
        data.dims[0].attach_scale(file["time"])
    driver.open_source(f"{tmp_path / 'in.h5'}::/data")
    driver.press_keys("P")
    wait_for_exact_curve(driver)
    return driver


def wait_for_exact_curve(driver):
    driver.qtbot.waitUntil(lambda: driver.window.profile.exact_curve is not None)
    driver.wait_until_idle()
    return driver.viewer_area.profile.plot.curve.y


def to_plot_point(driver, x, y):
    view = driver.viewer_area.profile.plot.view
    view.grab()  # painting applies the automatic range
    return view.mapFromScene(view.getPlotItem().vb.mapViewToScene(QPointF(x, y)))


def drag_on_plot(driver, start, end):
    viewport = driver.viewer_area.profile.plot.view.viewport()
    start, end = to_plot_point(driver, *start), to_plot_point(driver, *end)
    driver.qtbot.mouseMove(viewport, start)
    driver.drag_mouse(viewport, start, end)


def get_kept_frames(driver):
    return list(driver.document.get_kept_indices(0))


def test_subjects_are_statistics_and_per_frame_datasets(driver):
    panel = driver.viewer_area.profile
    driver.select_option(panel.subject, "max")
    np.testing.assert_array_equal(wait_for_exact_curve(driver), VALUES.max((1, 2)))
    driver.select_option(panel.subject, "/key")
    np.testing.assert_array_equal(wait_for_exact_curve(driver), KEYS)
    axis = panel.plot.view.getPlotItem().getAxis("bottom")
    ((_, positions),) = axis.tickValues(0, 11, 800)
    assert all(label.startswith("2001-01") for label in axis.tickStrings(positions))


def test_threshold_drag_is_one_undo_step_and_keys_visit_kept_frames(driver, read_blocker):
    plot = driver.viewer_area.profile.plot
    read_blocker.thread_names.clear()
    drag_on_plot(driver, (6, plot.thresholds[0]), (6, 200))
    assert driver.panel.filter_field.text().startswith("mean > ")
    assert get_kept_frames(driver) == [3, 4, 9]
    driver.viewer_area.source.setFocus()
    driver.press_keys("N", "N", "N", "N")
    assert driver.document.positions[0] == 9
    driver.press_keys("N", modifier=Qt.KeyboardModifier.ShiftModifier)
    assert driver.document.positions[0] == 4
    driver.select_option(driver.viewer_area.profile.threshold_operator, "keep below")
    assert get_kept_frames(driver) == [0, 1, 2, 5, 6, 7, 8, 10, 11]
    assert "slabcut-results" not in read_blocker.thread_names
    driver.trigger_action("Undo")
    driver.trigger_action("Undo")
    assert not driver.document.can_undo
    assert driver.document.recipe.steps == ()


def test_brush_excludes_and_includes_frames(driver):
    panel = driver.viewer_area.profile
    driver.click_widget(panel.exclude_button)
    drag_on_plot(driver, (5, 200), (7, 200))
    driver.click_widget(panel.plot.view.viewport(), to_plot_point(driver, 1, 200))
    assert driver.panel.selection_field.text().endswith("~[1,5:8]")
    driver.type_text(driver.panel.filter_field, "mean > 200")
    driver.click_widget(panel.include_button)
    driver.click_widget(panel.plot.view.viewport(), to_plot_point(driver, 6, 120))
    assert (get_kept_frames(driver), driver.panel.filter_field.text()) == ([3, 4, 6, 9], "")
    driver.viewer_area.source.setFocus()
    driver.press_keys("X")
    assert get_kept_frames(driver) == [0, 3, 4, 6, 9]
    driver.trigger_action("Undo")
    driver.trigger_action("Undo")
    assert get_kept_frames(driver) == [3, 4, 9]


def test_estimate_follows_drag_and_is_not_used_by_filter(driver, read_blocker, set_config):
    set_config(max_summary_cells=12 * 6, max_live_scan_seconds=0)
    driver.press_keys("F5")
    driver.type_text(driver.panel.filter_field, "mean > 500")
    wait_for_exact_curve(driver)
    panel, exact = driver.viewer_area.profile, VALUES[:, 5:15, 3:20].mean((1, 2))
    read_blocker.block_reads()
    driver.window.cut_controller.apply_edit(lambda cut: cut.with_bounds(1, 5, 15).with_bounds(2, 3, 20))
    assert panel.caption.text().startswith("approximate")
    assert panel.plot.curve.y.max() < 500 < exact.max()
    assert driver.document.result is None
    assert not panel.save_button.isEnabled()
    read_blocker.unblocked.set()
    np.testing.assert_allclose(wait_for_exact_curve(driver), exact, rtol=1e-6)
    assert get_kept_frames(driver) == [3, 4, 9]


def test_summary_scan_is_canceled_during_an_export_and_restarted(driver, qtbot, set_config):
    set_config(max_live_scan_seconds=0)
    queues, summary_unblocked, export_unblocked = driver.window.queues, threading.Event(), threading.Event()
    queues.summaries.submit("earlier task", lambda *_: summary_unblocked.wait(10))
    driver.window.cut_controller.apply_edit(lambda cut: cut.with_bounds(1, 5, 15))
    qtbot.waitUntil(lambda: queues.summaries.is_busy(driver.window.profile))
    queues.exports.submit("export", lambda *_: export_unblocked.wait(10))
    assert not queues.summaries.is_busy(driver.window.profile)
    export_unblocked.set()
    qtbot.waitUntil(lambda: queues.summaries.is_busy(driver.window.profile))
    summary_unblocked.set()


def test_fast_scan_follows_drag_without_estimate(driver, set_config):
    set_config(max_live_scan_seconds=60)
    driver.drag_on_image((5, 3), (15, 20))
    assert "approximate" not in driver.viewer_area.profile.caption.text()
    np.testing.assert_allclose(driver.window.profile.exact_curve.y, VALUES[:, 5:15, 3:20].mean((1, 2)), rtol=1e-6)


def test_filter_on_volume_series_covers_all_of_the_cut(driver, tmp_path):
    values = VALUES.reshape(4, 3, 20, 30)
    with h5py.File(tmp_path / "volumes.h5", "w") as file:
        file["data"] = values
    driver.open_source(tmp_path / "volumes.h5")
    wait_for_exact_curve(driver)
    assert driver.viewer_area.profile.plot.thresholds == []
    driver.type_text(driver.panel.filter_field, "mean > 150")
    np.testing.assert_allclose(wait_for_exact_curve(driver), values.mean((1, 2, 3)), rtol=1e-6)
    assert (get_kept_frames(driver), driver.viewer_area.profile.plot.thresholds) == ([1], [150])


def test_csv_has_dates_values_and_kept_frames(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "profile.csv"), ""))
    driver.type_text(driver.panel.filter_field, "mean > 200")
    wait_for_exact_curve(driver)
    driver.click_widget(driver.viewer_area.profile.save_button)
    rows = list(csv.DictReader((tmp_path / "profile.csv").read_text().splitlines()))
    assert [row["time"] for row in rows if row["kept"] == "1"] == ["2001-01-04", "2001-01-05", "2001-01-10"]
    np.testing.assert_allclose([float(row["mean"]) for row in rows], VALUES.mean((1, 2)), rtol=1e-6)


def test_profile_of_filtered_pilatus_frames_has_values_of_filter(driver, tmp_path):
    values = VALUES.astype("i4")
    values[:, 16:] = -1
    with h5py.File(tmp_path / "pilatus.h5", "w") as file:
        file["data"] = values
    driver.open_source(tmp_path / "pilatus.h5")
    np.testing.assert_allclose(wait_for_exact_curve(driver), values[:, :16].mean((1, 2)))
    driver.type_text(driver.panel.filter_field, "mean > 100")
    np.testing.assert_allclose(wait_for_exact_curve(driver), values.mean((1, 2)))


def test_profile_of_filtered_padded_region_has_values_of_filter(driver):
    driver.select_option(driver.panel.policy, "pad")
    driver.type_text(driver.panel.selection_field, "2:, -20:20")
    driver.type_text(driver.panel.filter_field, "mean > 100")
    np.testing.assert_allclose(wait_for_exact_curve(driver), VALUES.mean((1, 2)) / 2, rtol=1e-6)
    assert get_kept_frames(driver) == [3, 4, 9]


def test_threshold_follows_a_change_of_theme(driver):
    driver.window.preferences.set_value("theme", "light")
    driver.type_text(driver.panel.filter_field, "mean > 100")
    driver.window.preferences.set_value("theme", "dark")
    driver.wait_until_idle()
    items = driver.viewer_area.profile.plot.view.getPlotItem().items
    (line,) = (item for item in items if isinstance(item, pyqtgraph.InfiniteLine) and item.angle == 0)
    assert line.pen.color() == line.label.color == get_color("error")
