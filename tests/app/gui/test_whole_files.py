"""Whole files and series in the window: the beamline, climate and robotics jobs, and the plan's table."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from PySide6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QApplication, QFileDialog

from slabcut.app.main import main
from slabcut.widgets.dialogs.plan_table import LINK_COLUMN, OBJECT_COLUMN
from support import whole_files
from support.climate_files import load_dataset, write_model_output
from support.helpers import read_hdf5, write_hdf5

LEFT_BUTTON = Qt.MouseButton.LeftButton


def open_export_dialog(driver):
    driver.click_widget(driver.panel.export_button)
    return driver.window.export_controller.dialog


def confirm_export(driver, dialog):
    """Click Export, and return the banner's text."""
    assert dialog.confirm_button.isEnabled(), dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    driver.window.activateWindow()
    return driver.window.banner.label.text()


def get_row(dialog, path):
    (row,) = (row for row in dialog.plan_panel.table.rows if row.path == path)
    return row


def click_cell(driver, dialog, path, column):
    """Click the left end of a cell, where a check box is. Return its editor, if it has one."""
    table = dialog.plan_panel.table
    index = table.model().index(table.rows.index(get_row(dialog, path)), column)
    table.scrollTo(index)
    rect = table.visualRect(index)
    driver.click_widget(table.viewport(), QPoint(rect.left() + 9, rect.center().y()))
    return table.indexWidget(index)


def drop_files(driver, paths):
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    event = QDropEvent(QPointF(), Qt.DropAction.CopyAction, mime_data, LEFT_BUTTON, Qt.KeyboardModifier.NoModifier)
    driver.window.dropEvent(event)
    driver.wait_until_idle()


def iter_copied_outputs(driver, output):
    """Run the copied command and then the copied code, and yield `output` after each."""
    driver.trigger_action("Copy as command")
    Path(output).unlink(missing_ok=True)
    assert main(shlex.split(QApplication.clipboard().text())[1:]) == 0
    yield output
    Path(output).unlink()
    driver.trigger_action("Copy as Python")
    exec(QApplication.clipboard().text(), {})
    yield output


def test_beamline_job_keeps_hits_with_mask_angles_and_geometry(driver, tmp_path):
    path, frames = whole_files.write_eiger_run(tmp_path / "run")
    driver.open_source(path)
    driver.type_text(driver.panel.selection_field, "H=2:20, W=8:")
    driver.type_text(driver.panel.filter_field, "mean > 2")
    driver.choose_option(driver.panel.rows[0].reduction.method, "bin sum")
    driver.type_text(driver.panel.rows[0].reduction.size_field, "10")
    dialog = open_export_dialog(driver)
    assert dialog.scope.currentText() == "whole file"
    assert get_row(dialog, "/entry/sample/transformations/omega").cells[1:6] == ("cut", "30", "2", "F (NeXus)", "mean")
    assert confirm_export(driver, dialog).startswith("Exported")

    hits, detector = whole_files.HIT_INDICES, whole_files.DETECTOR
    with h5py.File(tmp_path / "run" / "run_master_cut.nxs") as file:
        is_valid = file[f"{detector}/detectorSpecific/pixel_mask"][()] == 0
        assert is_valid.sum() == 17 * 24 - 1
        expected = frames[hits, 2:20, 8:].reshape(2, 10, 18, 24).sum(1)
        np.testing.assert_array_equal(file["entry/data/data_000001"][()][:, is_valid], expected[:, is_valid])
        np.testing.assert_allclose(file["entry/sample/transformations/omega"], np.reshape(hits, (2, 10)).mean(1) / 10)
        np.testing.assert_allclose(file["entry/monitor/data"], (1000 + np.reshape(hits, (2, 10))).sum(1))
        assert [file[f"{detector}/beam_center_{letter}"][()] for letter in "xy"] == [12.25, 8.5]


def test_climate_job_joins_months_and_averages_a_european_winter(driver, tmp_path):
    paths = [
        write_model_output(tmp_path / f"{name}.nc", month) for name, month in {"jan": 1, "jul": 7, "dec": 12}.items()
    ]
    drop_files(driver, paths)
    driver.click_widget(driver.window.banner.action_button)
    series_dialog = driver.window.series_opener.dialog
    assert series_dialog.axis.currentText().startswith("axis 0: time")
    driver.click_widget(series_dialog.confirm_button)
    driver.select_item(driver.find_tree_item("jan.nc + 2 more", "tas"))
    assert driver.window.browser.files == [paths[0]]
    assert driver.document.state.base.shape == (12, 6, 12)

    driver.type_text(driver.panel.selection_field, "time.value=Dec:Feb, lat.value=30:70, lon.value=-30:40")
    driver.choose_option(driver.panel.rows[0].reduction.method, "project mean")
    assert confirm_export(driver, open_export_dialog(driver)).startswith("Exported")
    winter = xarray.concat([load_dataset(paths[0]), load_dataset(paths[2])], "time", data_vars="minimal")
    expected = winter[["tas", "pr", "o3"]].isel(lat=[3, 4], lon=[11, 0, 1]).mean("time")

    def check_output(path):
        actual = load_dataset(path)
        assert (actual.title, list(actual.lon)) == ("Modèle", [-30, 0, 30])
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-5)

    check_output("jan-dec_cut.nc")
    for output in iter_copied_outputs(driver, "jan-dec_cut.nc"):
        check_output(output)


def test_robotics_job_trims_and_resizes_every_episode(driver, set_config):
    set_config(max_default_worker_count=0)
    paths = [
        whole_files.write_aloha_episode(f"episode_{index}.hdf5", is_compressed=True, frame_count=10 + index)
        for index in range(3)
    ]
    driver.open_source(paths[0])
    driver.type_text(driver.panel.selection_field, "F=2:-3")
    for row in driver.panel.rows[1:3]:
        driver.choose_option(row.reduction.method, "resize")
        driver.type_text(row.reduction.size_field, "16")
    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    assert dialog.status_label.text().endswith("/compress_len.")
    driver.click_widget(dialog.plan_panel.jpeg_checkbox)
    driver.type_text(dialog.plan_panel.jpeg_quality, "100", press_enter=False)
    assert driver.document.recipe.steps[-1].arguments == {"jpeg_quality": 100}
    assert dialog.confirm_button.text() == "Export 3"
    assert confirm_export(driver, dialog).startswith("3 sources: 3 written")
    for path in paths:
        actions, positions, images = whole_files.load_aloha_episode(path)
        cut_actions, cut_positions, cut_images = whole_files.load_aloha_episode(f"cuts/{path}")
        np.testing.assert_array_equal(cut_actions, actions[2:-3])
        np.testing.assert_array_equal(cut_positions, positions[2:-3])
        assert cut_images.shape == (3, len(actions) - 5, 16, 16, 3)
        np.testing.assert_allclose(cut_images.mean((2, 3)), images[:, 2:-3].mean((2, 3)), atol=2)  # frames are 3 apart
        assert read_hdf5(f"cuts/{path}", "observations/images/cam_high").ndim == 2


@pytest.fixture
def plain_dialog(driver):
    """The export dialog for F=1:4 of a file without a convention, after "whole file" was chosen."""
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.arange(6 * 8 * 9).reshape(6, 8, 9)
        for dimension, letter in zip(file["data"].dims, "FHW", strict=True):
            dimension.label = letter
        file["speed"], file["gains"], file["matrix"] = np.arange(6), np.arange(6), np.eye(6)
        file["notes/first"], file["notes/<b>*"] = 1, 2
    driver.open_source("in.h5::/data")
    driver.type_text(driver.panel.selection_field, "F=1:4")
    dialog = open_export_dialog(driver)
    assert dialog.plan_panel.isHidden()
    driver.choose_option(dialog.scope, "whole file")
    return dialog


def test_proposals_links_and_exclusions_become_the_recipe(driver, plain_dialog, monkeypatch):
    dialog = plain_dialog
    assert not dialog.confirm_button.isEnabled()
    driver.choose_option(click_cell(driver, dialog, "/gains", LINK_COLUMN), "none")
    driver.click_widget(dialog.plan_panel.accept_button)
    assert [row.path for row in dialog.plan_panel.table.rows if row.proposed_links] == ["/matrix"]
    editor = click_cell(driver, dialog, "/matrix", LINK_COLUMN)
    editor.hidePopup()
    driver.type_text(editor.lineEdit(), "H?")
    assert "pairs 6 elements with the 8" in dialog.status_label.text()
    driver.choose_option(click_cell(driver, dialog, "/matrix", LINK_COLUMN), "?F")
    click_cell(driver, dialog, "/notes", OBJECT_COLUMN)
    assert get_row(dialog, "/notes/first").action == "drop"
    click_cell(driver, dialog, "/notes/first", OBJECT_COLUMN)
    assert "Dropped (excluded): /notes/<b>*." in confirm_export(driver, dialog)

    def check_output(path):
        with h5py.File(path) as file:
            assert [file[name].shape for name in ("speed", "gains", "matrix")] == [(3,), (6,), (6, 3)]
            assert list(file["notes"]) == ["first"]

    check_output("in_cut.h5")
    for name in ("getSaveFileName", "getOpenFileName"):
        monkeypatch.setattr(QFileDialog, name, lambda *_: ("recipe.json", ""))
    for action in ("Save recipe", "Reset the cut", "Load recipe"):
        driver.trigger_action(action)
    for output in iter_copied_outputs(driver, "in_cut.h5"):
        check_output(output)
    assert get_row(open_export_dialog(driver), "/matrix").link == "?F"


def test_scope_follows_the_output_and_a_whole_file_export_is_cancelable(driver, plain_dialog):
    dialog = plain_dialog
    driver.click_widget(dialog.plan_panel.reject_button)
    for output, is_whole_file in {"a.npy": False, "a.zarr": True, "a.h5::/b": False, "a.nxs": False}.items():
        driver.type_text(dialog.output_edit, output, press_enter=False)
        assert dialog.scope.value == dialog.plan_panel.isVisible() == is_whole_file
        assert dialog.confirm_button.isEnabled()
    driver.choose_option(dialog.scope, "whole file")
    assert dialog.output_edit.text() == "a.h5"

    driver.window.queues.exports.submit("earlier job", lambda context, _: context.cancel.wait())
    driver.qtbot.mouseClick(dialog.confirm_button, LEFT_BUTTON)
    driver.qtbot.waitUntil(driver.window.job_bar.isVisible)
    driver.qtbot.mouseClick(driver.window.job_bar.cancel_button, LEFT_BUTTON)
    driver.window.queues.exports.cancel("earlier job")
    driver.wait_until_idle()
    assert driver.window.banner.label.text() == "The export of a.h5 was cancelled."
    assert not Path("a.h5").exists()


def test_robomimic_cut_applies_to_one_demo_or_to_all(driver):
    driver.open_source(f"{whole_files.write_robomimic_demos('demos.hdf5')}::/data/demo_1/obs/front_image")
    driver.type_text(driver.panel.selection_field, "F=1:-2")
    dialog = open_export_dialog(driver)
    assert [get_row(dialog, f"/data/demo_{index}/rewards").cells[3] for index in range(3)] == ["8", "9", "7"]
    driver.click_widget(dialog.plan_panel.all_demos)
    click_cell(driver, dialog, "/data/demo_0", OBJECT_COLUMN)
    confirm_export(driver, dialog)
    for output in iter_copied_outputs(driver, "demos_cut.hdf5"):
        demos = whole_files.load_robomimic_demos(output)
        assert {name: len(demo["actions"]) for name, demo in demos.items()} == {"demo_1": 9, "demo_2": 4}


def test_series_that_is_packed_differently_is_joined_as_physical_values(driver):
    paths = [write_model_output(f"month_{month}.nc", month, scale_factor=month / 100) for month in (1, 2)]
    driver.window.series_opener.open_series(["month_*.nc::/pr"], " Time")
    driver.wait_until_idle()
    dialog = driver.window.series_opener.dialog
    assert "packed differently" in dialog.status_label.text()
    driver.click_widget(dialog.physical)
    driver.click_widget(dialog.confirm_button)
    driver.trigger_action("Reload")
    driver.export_to("joined.npy")
    expected = np.concatenate([load_dataset(path).pr for path in paths])
    np.testing.assert_allclose(np.load("joined.npy"), expected, rtol=1e-6)

    driver.select_item(driver.find_tree_item("month_1.nc + 1 more", "lat"))
    assert "/lat lacks the joined axis, time" in open_export_dialog(driver).status_label.text()


def test_files_that_are_selected_in_the_tree_are_joined_in_natural_order(driver):
    values = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    for number, part in ((10, values[3:]), (2, values[:3])):
        driver.open_source(write_hdf5(f"part_{number}.h5", part))
    driver.select_item(driver.find_tree_item("part_10.h5"))
    driver.select_item(driver.find_tree_item("part_2.h5"), Qt.KeyboardModifier.ControlModifier)
    driver.trigger_action("Open as a series")
    driver.click_widget(driver.window.series_opener.dialog.confirm_button)
    for output_values in driver.run_copied_exports():
        np.testing.assert_array_equal(output_values, values)
