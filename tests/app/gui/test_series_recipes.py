"""Cuts that outlast joining files or switching variables, and recipes that are loaded on other sources."""

from pathlib import Path

import numpy as np
import pytest
import xarray
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog

from slabcut import Recipe
from slabcut.app.main import main
from support.climate_files import DAYS_PER_FILE, load_dataset, write_model_output
from support.whole_files import write_aloha_episode

SELECTION = "lat.value=30:70, lon.value=-40:40"


@pytest.fixture
def month_paths(driver, monkeypatch):
    """Two monthly files that are packed differently, which the dialogs for files and recipes return."""
    paths = [write_model_output(f"model_{name}.nc", month, month / 100) for name, month in {"feb": 2, "jan": 1}.items()]
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: (paths, ""))
    for name in ("getOpenFileName", "getSaveFileName"):
        monkeypatch.setattr(QFileDialog, name, lambda *_: ("europe.json", ""))
    return paths


def press_shortcut(driver, key):
    driver.window.activateWindow()
    driver.qtbot.waitUntil(driver.window.isActiveWindow)
    driver.qtbot.keyClick(driver.window, key, Qt.KeyboardModifier.ControlModifier)
    driver.wait_until_idle()


def test_cut_made_before_joining_is_kept_and_its_recipe_joins_the_files_again(driver, month_paths):
    press_shortcut(driver, "O")
    driver.select_item(driver.find_tree_item("model_jan.nc", "pr"))
    driver.type_text(driver.panel.selection_field, SELECTION)
    driver.click_widget(driver.window.banner.action_button)
    dialog = driver.window.series_opener.dialog
    driver.click_widget(dialog.physical)
    assert dialog.file_list.item(0).text() == "model_jan.nc"
    driver.click_widget(dialog.confirm_button)
    assert (driver.document.location.path, driver.panel.selection_field.text()) == ("/pr", SELECTION)
    driver.export_to("window.nc")
    press_shortcut(driver, "S")
    assert main(["export", "model_*.nc", "--recipe", "europe.json", "-o", "command.nc"]) == 0
    expected = load_dataset("window.nc")
    assert expected["pr"].shape == (2 * DAYS_PER_FILE, 2, 3)
    assert Recipe.from_json(expected.slabcut_recipe).concat_axis == "time"
    xarray.testing.assert_equal(load_dataset("command.nc"), expected)

    press_shortcut(driver, "W")
    press_shortcut(driver, "L")  # with no file open, it asks for the files
    assert driver.panel.selection_field.text() == SELECTION
    assert not driver.document.state.cut.extra_steps
    driver.export_to("replayed.nc")
    xarray.testing.assert_equal(load_dataset("replayed.nc"), expected)


def test_recipe_offers_to_join_the_open_files(driver, month_paths):
    options = ["--concat", "T", "--values", "physical", "--select", SELECTION, "--save-recipe", "europe.json"]
    assert main(["export", "model_*.nc::/pr", *options]) == 0
    press_shortcut(driver, "O")
    driver.select_item(driver.find_tree_item("model_jan.nc", "pr"))
    press_shortcut(driver, "L")
    driver.click_widget(driver.window.series_opener.dialog.confirm_button)
    assert driver.document.result.shape == (2 * DAYS_PER_FILE, 2, 3)


def test_cut_is_offered_to_a_variable_of_the_same_shape(driver):
    driver.open_source(write_model_output("model.nc") + "::/tas")
    driver.type_text(driver.panel.selection_field, SELECTION)
    driver.select_item(driver.find_tree_item("model.nc", "pr"))
    assert driver.panel.selection_field.text() == ""
    driver.click_widget(driver.window.banner.action_button)
    assert driver.panel.selection_field.text() == SELECTION
    driver.select_item(driver.find_tree_item("model.nc", "ps"))
    assert driver.window.banner.isVisible()
    driver.select_item(driver.find_tree_item("model.nc", "lat"))
    assert not driver.window.banner.isVisible()


def test_relative_output_is_beside_its_source_after_an_export_from_another_directory(driver):
    for directory in ("first", "second"):
        Path(directory).mkdir()
        driver.open_source(write_model_output(f"{directory}/model.nc") + "::/lat")
        driver.export_to("latitudes.npy")
        assert np.load(f"{directory}/latitudes.npy").ndim == 1


def test_recipe_of_a_jpeg_episode_loads_on_a_raw_one(driver, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: ("trim.json", ""))
    write_aloha_episode("jpeg.hdf5", is_compressed=True)
    options = ["--algorithm", "jpeg", "--select", "F=2:-2", "--whole-file", "--save-recipe", "trim.json"]
    assert main(["export", "jpeg.hdf5", *options]) == 0
    driver.open_source(write_aloha_episode("raw.hdf5", is_compressed=False))
    press_shortcut(driver, "L")
    assert driver.panel.selection_field.text() == "F=2:-2"
