"""Named regions in the window, and the microscopist's job."""

import shlex

import h5py
import numpy as np
import pytest
import zarr
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QApplication

from slabcut import Recipe, open_dataset
from slabcut.app.main import main
from slabcut.resources import get_region_color
from support.cell_files import write_cell_time_lapse
from support.helpers import create_sample, read_hdf5, write_hdf5

BOXES = {"1": ((8, 8), (56, 56)), "2": ((20, 100), (68, 148)), "3": ((70, 50), (118, 98))}
SELECTIONS = {name: f"Y={top}:{bottom}, X={left}:{right}" for name, ((top, left), (bottom, right)) in BOXES.items()}
KEYS = {name: np.s_[..., top:bottom, left:right] for name, ((top, left), (bottom, right)) in BOXES.items()}


def draw_regions(driver):
    """Draw the first of `BOXES`, name it with the key R, and draw the others."""
    for name, box in BOXES.items():
        driver.drag_on_image(*box)
        if name == "1":
            driver.press_keys("R")


@pytest.fixture
def values(driver, tmp_path):
    """The frames of the displayed dataset, on which the three regions are drawn."""
    frames = create_sample((5, 128, 160), noise=True)
    driver.open_source(write_hdf5(tmp_path / "in.h5", frames, (1, 128, 160), labels="TYX", compression="gzip"))
    draw_regions(driver)
    return frames


def test_regions_are_selected_renamed_hidden_and_deleted_with_undo(driver, values):
    document, rows = driver.document, driver.viewer_area.display.region_list.rows
    assert document.recipe.regions == SELECTIONS
    driver.drag_on_image((30, 120), (34, 122))  # selects the second region, and moves it
    assert document.recipe.regions == SELECTIONS | {"2": "Y=24:72, X=102:150"}
    np.testing.assert_array_equal(driver.get_image("result"), values[0, 24:72, 102:150])
    driver.trigger_action("Undo")

    driver.click_widget(rows[0].name_field)
    assert driver.panel.selection_field.text() == SELECTIONS["1"]
    assert not rows[0].name_field.hasFocus()
    driver.qtbot.mouseDClick(rows[0].name_field, Qt.MouseButton.LeftButton)
    assert rows[0].name_field.selectedText() == "1"
    for text, message in [("../up", "part of a file name"), ("3", "Two regions")]:
        driver.type_text(rows[0].name_field, text)
        assert message in driver.panel.error_label.text()
        assert not driver.panel.export_button.isEnabled()
    driver.type_text(rows[0].name_field, " left  cell")
    assert list(document.recipe.regions) == ["left cell", "2", "3"]
    driver.type_text(driver.panel.selection_field, "Y=7")
    assert "cannot be indexed" in driver.panel.error_label.text()
    driver.type_text(driver.panel.selection_field, "T=1:3, Y=0:9")
    assert document.recipe.split_regions()["3"].steps[-1].arguments == {"selection": "T=1:3"}

    def has_color(index):
        image, color = driver.canvas.grab().toImage(), QColor(get_region_color(index))
        corner = driver.canvas.viewport.to_screen(*BOXES[str(index + 1)][0]).toPoint()
        return image.pixelColor(corner.x() + 1, corner.y() - 5) == color

    assert has_color(1)
    driver.click_widget(rows[1].checkbox)
    assert not has_color(1)
    assert has_color(2)
    driver.click_widget(rows[0].delete_button)
    assert list(document.recipe.regions) == ["2", "3"]
    assert driver.panel.selection_field.text() == "T=1:3, " + SELECTIONS["2"]
    driver.trigger_action("Undo")
    assert document.recipe.regions == {"left cell": "Y=0:9", "2": SELECTIONS["2"], "3": SELECTIONS["3"]}


def test_regions_keep_colors_visibility_and_selection_when_dataset_is_displayed_again(driver, values, tmp_path):
    rows = driver.viewer_area.display.region_list.rows
    driver.click_widget(rows[0].delete_button)
    driver.click_widget(rows[0].checkbox)
    driver.open_source(write_hdf5(tmp_path / "other.h5", values))
    driver.select_item(driver.find_tree_item("in.h5", "data"))
    for _ in range(2):
        outlines = [(item.name, item.color, item.is_visible) for item in driver.canvas.outlines]
        assert outlines == [("2", get_region_color(1), False), ("3", get_region_color(2), True)]
        assert driver.panel.selection_field.text() == SELECTIONS["3"]
        driver.trigger_action("Reload")


def test_each_region_has_its_curve(driver, values):
    driver.trigger_action("Profile along frames")
    plot = driver.viewer_area.profile.plot
    driver.qtbot.waitUntil(lambda: len(plot.region_curves) == 2)
    assert [color for color, _ in plot.region_curves] == [get_region_color(0), get_region_color(1)]
    for curve, key in zip([*(curve for _, curve in plot.region_curves), plot.curve], KEYS.values(), strict=True):
        np.testing.assert_allclose(curve.y, values[key].mean((1, 2)), rtol=1e-6)
    driver.click_widget(driver.viewer_area.display.region_list.rows[0].checkbox)
    assert [color for color, _ in plot.region_curves] == [get_region_color(1)]


def test_regions_are_saved_loaded_and_exported_with_their_own_filter_results(driver, values, tmp_path):
    threshold = round(float(values.mean()))
    driver.type_text(driver.panel.filter_field, f"mean > {threshold}")
    (recipe := driver.document.recipe).save("regions.json")
    driver.trigger_action("Reset the cut")
    assert driver.document.recipe == Recipe()
    driver.window.recipe_controller.load_recipe("regions.json")
    driver.wait_until_idle()
    assert driver.document.recipe == recipe

    dialog = driver.open_export_dialog(tmp_path / "one.h5")
    assert "needs {region}" in dialog.status_label.text()
    driver.type_text(dialog.output_edit, str(tmp_path / "{region}.h5"), press_enter=False)
    assert "3 regions in one pass: 1.h5, 2.h5, 3.h5" in dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    driver.trigger_action("Copy as command")
    assert main(shlex.split(QApplication.clipboard().text())[1:]) == 0
    for name, key in KEYS.items():
        expected = values[key][values[key].mean((1, 2)) > threshold]
        np.testing.assert_array_equal(read_hdf5(f"{name}.h5"), expected)
        np.testing.assert_array_equal(read_hdf5(f"in_{name}.h5"), expected)


def test_batch_dialog_writes_each_region_of_each_file(driver, values, set_config):
    set_config(max_default_worker_count=0)
    write_hdf5("other.h5", values[::-1], (1, 128, 160), labels="TYX", compression="gzip")
    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    driver.type_text(dialog.sources_edit, "*.h5", press_enter=False)
    assert dialog.confirm_button.text() == "Export 6"
    driver.click_widget(dialog.confirm_button)
    np.testing.assert_array_equal(read_hdf5("cuts/other_2.h5"), values[::-1][KEYS["2"]])


def test_microscopist_job_in_the_window_and_as_one_command(driver, tmp_path):
    raw, label = write_cell_time_lapse(tmp_path / "cells.h5", frame_count=2)
    driver.open_source(tmp_path / "cells.h5")
    draw_regions(driver)
    driver.select_option(driver.panel.rows[1].reduction.method, "project max")
    for suffix in (".h5", ".ome.zarr"):
        dialog = driver.open_export_dialog(tmp_path / f"cell_{{region}}{suffix}")
        driver.select_option(dialog.scope, "whole file")
        if suffix == ".ome.zarr":
            driver.select_option(dialog.pyramid.levels, "2 levels")
        driver.click_widget(dialog.confirm_button)
        driver.window.activateWindow()
        assert driver.window.banner.label.text().startswith("Exported 3 regions")
        driver.click_widget(driver.window.banner.action_button)
        np.testing.assert_array_equal(driver.document.dataset.view.read(), raw[KEYS["3"]].max(1))
        driver.open_source(tmp_path / "cells.h5")

    options = [token for name, text in SELECTIONS.items() for token in ("--region", f"{name}={text}")]
    options += ["--whole-file", "--reduce", "max:Z", "--pyramid", "2"]
    assert main(["export", "cells.h5::/raw", *options, "-o", "command_{region}.ome.zarr"]) == 0
    for name, key in KEYS.items():
        expected_labels = (label[key] > 0).sum(1) > 2  # the mode along Z
        with h5py.File(f"cell_{name}.h5") as file:
            np.testing.assert_array_equal(file["raw"], raw[key].max(1))
            np.testing.assert_array_equal(file["label"], expected_labels * int(name))
        for store in (f"cell_{name}.ome.zarr", f"command_{name}.ome.zarr"):
            np.testing.assert_array_equal(zarr.open_array(f"{store}/0", mode="r")[...], raw[key].max(1))
            assert zarr.open_array(f"{store}/1", mode="r").shape == (2, 2, 24, 24)
            with open_dataset(store, "labels/label") as labels:
                np.testing.assert_array_equal(labels.read(), expected_labels * int(name))


@pytest.mark.parametrize(
    ("layout", "shared_text", "region_text"),
    [("", "", "..., 2:9, 25%:"), ("", "1", "1, ::-2, [3,1,4]"), ("TYX", "T=1:", "T=1:, Y=center:4")],
)
def test_recipe_equals_each_displayed_region_and_survives_a_reload(driver, layout, shared_text, region_text):
    values = create_sample((4, 12, 14), noise=True)
    driver.open_source(write_hdf5("in.h5", values, labels=layout))
    driver.type_text(driver.panel.selection_field, shared_text)
    results = [driver.document.result.read()]
    for _ in range(2):
        driver.click_widget(driver.viewer_area.display.region_list.add_button)
    driver.type_text(driver.panel.selection_field, region_text)
    results.append(driver.document.result.read())
    assert results[0].size > results[1].size
    for _ in range(2):
        views = driver.document.dataset.view.apply(driver.document.recipe).split_regions()
        for view, expected in zip(views.values(), results, strict=True):
            np.testing.assert_array_equal(view.read(), expected)
        driver.trigger_action("Reload")
