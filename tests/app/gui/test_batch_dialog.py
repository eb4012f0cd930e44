"""The batch dialog, which applies the current cut to many sources."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog

from slabcut.engine import export_many
from support.helpers import assert_bitwise_equal, create_sample, pack_frames, read_hdf5, write_hdf5

CONTROL = Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def runs(driver, set_config):
    """Write three runs, open and cut run_1.h5, and return the expected results by run number.

    Batches run in-process.
    """
    set_config(max_default_worker_count=0)
    values = {run_number: create_sample((4, 12, 14), seed=run_number) for run_number in (1, 2, 10)}
    for run_number, array in values.items():
        write_hdf5(f"run_{run_number}.h5", array, (1, 12, 14), labels="FHW", compression="gzip")
    driver.open_source("run_1.h5")
    driver.type_text(driver.panel.selection_field, "H=2:10")
    return {run_number: array[:, 2:10] for run_number, array in values.items()}


def open_batch_dialog(driver):
    driver.trigger_action("Export many")
    return driver.window.batch_controller.dialog


def get_source_states(dialog):
    return [(row.source.partition("::")[0], row.state) for row in dialog.table.rows]


def test_batch_inflates_crops_and_validates_packed_episodes_in_workers(driver):
    frames = {run_number: create_sample((2 + run_number, 12, 16, 3), "u1", run_number) for run_number in range(3)}
    for run_number, array in frames.items():
        with h5py.File(f"episode_{run_number}.h5", "w") as file:
            file["obs/blob"], _, file["obs/sizes"] = pack_frames(array)
    driver.open_source("episode_0.h5")
    driver.trigger_action("Inflate as sequence")
    driver.type_text(driver.window.inflate_controller.dialog.shape, "12,16,3", press_enter=False)
    driver.click_widget(driver.window.inflate_controller.dialog.confirm_button)
    driver.type_text(driver.panel.selection_field, ":, 2:10, 4:12")
    dialog = open_batch_dialog(driver)
    assert dialog.sources_edit.text() == "episode_*.h5"
    driver.type_text(dialog.expect, "?,8,8,3:uint8", press_enter=False)
    assert dialog.confirm_button.text() == "Export 3"
    driver.click_widget(dialog.confirm_button)
    assert driver.window.banner.label.text().startswith("3 sources: 3 written")
    assert [state for _, state in get_source_states(dialog)] == ["written"] * 3
    for run_number, array in frames.items():
        assert_bitwise_equal(read_hdf5(f"cuts/episode_{run_number}.h5"), array[:, 2:10, 4:12])


def test_validation_reports_mismatched_sources_and_updates_with_cut(driver, runs):
    write_hdf5("run_3.h5", create_sample((4, 6, 14)), labels="FHW")
    dialog = open_batch_dialog(driver)
    driver.type_text(dialog.expect, "4,?,14", press_enter=False)
    assert dialog.confirm_button.text() == "Export 4"
    driver.select_option(dialog.output_mode, "one stack, with a new first axis N")
    assert get_source_states(dialog) == [("run_3.h5", "invalid"), *((f"run_{index}.h5", "fits") for index in runs)]
    assert "FHW 4x4x14 uint16, but that of run_1.h5::/data is FHW 4x8x14" in dialog.table.rows[0].result
    driver.type_text(driver.panel.selection_field, "H=2:6")
    assert dialog.confirm_button.text() == "Stack 4"
    driver.type_text(driver.panel.selection_field, "H=2:10")
    assert dialog.confirm_button.text() == "Stack 3 of 4"
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(read_hdf5("cuts/stack.h5"), np.stack(list(runs.values())))
    assert driver.window.banner.label.text().endswith("1 of the 4 excluded")


def test_selected_groups_resolve_to_dataset_at_same_relative_path(driver, runs):
    with h5py.File("robot.h5", "w") as file:
        for run_number in range(3):
            file[f"demo_{run_number}/obs/cam"], file[f"demo_{run_number}/action"] = (
                create_sample((3, 4, 5), seed=run_number),
                [0.0],
            )
    driver.open_source("robot.h5::/demo_0/obs/cam")
    driver.select_item(driver.find_tree_item("robot.h5", "demo_2"), CONTROL)
    dialog = open_batch_dialog(driver)
    driver.click_widget(dialog.confirm_button)
    assert sorted(os.listdir("cuts")) == ["demo_0_obs_cam.h5", "demo_2_obs_cam.h5"]
    assert_bitwise_equal(read_hdf5("cuts/demo_2_obs_cam.h5"), create_sample((3, 4, 5), seed=2))


def test_file_chooser_sets_sources_and_invalid_patterns_disable_export(driver, runs, monkeypatch):
    selected_paths = [os.path.abspath(name) for name in ("run_10.h5", "run_2.h5")]
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: (selected_paths, ""))
    dialog = open_batch_dialog(driver)
    driver.click_widget(dialog.choose_button)
    assert get_source_states(dialog) == [("run_2.h5", "fits"), ("run_10.h5", "fits")]
    for field, text, expected_message in (
        (dialog.output_edit, "same.h5", "would get the same name"),
        (dialog.output_edit, "{stem}.h5", "a source is never changed"),
        (dialog.sources_edit, "scan_*.h5", "No file matches"),
    ):
        driver.type_text(field, text, press_enter=False)
        assert expected_message in dialog.status_label.text()
        assert not dialog.confirm_button.isEnabled()


def test_batch_can_be_stopped_and_resumed(driver, runs, read_blocker):
    dialog = open_batch_dialog(driver)
    driver.type_text(dialog.output_edit, "results/{stem}.npy", press_enter=False)
    read_blocker.block_reads()
    driver.qtbot.mouseClick(dialog.confirm_button, Qt.MouseButton.LeftButton)
    driver.qtbot.waitUntil(lambda: read_blocker.read_started.is_set() and dialog.stop_button.isVisible())
    assert driver.window.job_bar.label.text().startswith("3 sources")
    driver.click_widget(dialog.stop_button)
    assert {state for _, state in get_source_states(dialog)} == {"stopped"}
    assert not driver.window.job_bar.isVisible()
    driver.qtbot.waitUntil(lambda: not list(Path("results").glob("*")))
    read_blocker.unblocked.set()

    export_many("run_1.h5", "results/{stem}.npy", driver.window.document.recipe, workers=0)
    dialog = open_batch_dialog(driver)
    assert get_source_states(dialog)[0] == ("run_1.h5", "exists")
    driver.click_widget(dialog.skip_checkbox)
    driver.click_widget(dialog.confirm_button)
    assert [state for _, state in get_source_states(dialog)] == ["skipped", "written", "written"]
    assert_bitwise_equal(np.load("results/run_10.npy"), runs[10])


def test_output_of_changed_source_is_not_skipped(driver, runs):
    export_many("run_*.h5", "cuts/{stem}.h5", driver.window.document.recipe, workers=0)
    expected = create_sample((4, 12, 14), seed=7)
    write_hdf5("run_2.h5", expected, labels="FHW")
    dialog = open_batch_dialog(driver)
    driver.click_widget(dialog.skip_checkbox)
    assert [state for _, state in get_source_states(dialog)] == ["exists", "skipped", "skipped"]
    assert get_source_states(dialog)[0][0] == "run_2.h5"
    driver.click_widget(dialog.overwrite_checkbox)
    driver.click_widget(dialog.confirm_button)
    assert [state for _, state in get_source_states(dialog)] == ["skipped", "written", "skipped"]
    assert_bitwise_equal(read_hdf5("cuts/run_2.h5"), expected[:, 2:10])


def test_confirming_does_not_repeat_a_dry_run_without_failures(driver, runs, monkeypatch):
    dialog = open_batch_dialog(driver)
    monkeypatch.delattr("slabcut.app.gui.controllers.export.batch_export.run_batch")
    Path("run_2.h5").write_bytes(b"damaged after the dry run")
    driver.click_widget(dialog.confirm_button)
    assert get_source_states(dialog) == [("run_2.h5", "failed"), ("run_1.h5", "written"), ("run_10.h5", "written")]
