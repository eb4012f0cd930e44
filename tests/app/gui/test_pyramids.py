"""Pyramids in the export dialog, and a source's own levels in the viewer."""

import h5py
import numpy as np
import pytest
import zarr

from slabcut.engine import from_array
from support.cell_files import write_cell_time_lapse
from support.helpers import create_sample, write_hdf5

VALUES = create_sample((803, 801), noise=True)


@pytest.fixture
def pyramid_path(tmp_path, set_config):
    set_config(max_full_image_bytes=10**5, overview_extent=100)
    from_array(VALUES, "YX").export(path := tmp_path / "in.ome.zarr", pyramid=4, chunks=(256, 256))
    return path


@pytest.mark.parametrize("is_whole_file", [False, True])
def test_dialog_writes_a_pyramid(driver, tmp_path, is_whole_file):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"], file["label"] = VALUES[:40, :60], np.ones((40, 60), "u1")
    driver.open_source(tmp_path / "in.h5")
    dialog = driver.open_export_dialog("out.h5")
    controls = dialog.pyramid
    assert not any(widget.isVisible() for widget in controls.tab_order)
    driver.type_text(dialog.output_edit, "out.ome.zarr", press_enter=False)
    assert all(widget.isVisible() for widget in controls.tab_order)
    driver.select_option(dialog.scope, dialog.scope.itemText(is_whole_file))
    driver.select_option(controls.levels, "3 levels")
    driver.select_option(controls.version, "0.4 (Zarr 2, without shards)")
    assert "3 levels by mean" in dialog.status_label.text()
    driver.click_widget(dialog.confirm_button)
    group = zarr.open_group(tmp_path / "out.ome.zarr", zarr_format=2)
    assert (group["2"].shape, "labels/label/2" in group) == ((10, 15), is_whole_file)


def test_overview_comes_from_a_level_and_everything_else_is_exact(driver, pyramid_path):
    driver.open_source(pyramid_path)
    np.testing.assert_array_equal(driver.canvas.tiles[0].values, zarr.open_array(pyramid_path / "3"))
    assert driver.canvas.tiles[0].rows == range(0, 800, 8)
    driver.click_widget(driver.viewer_area.display.measure_button)
    assert driver.get_statistics()[:2] == [str(VALUES.min()), str(VALUES.max())]
    driver.canvas.zoom(14)
    driver.qtbot.waitUntil(lambda: driver.canvas.tiles[-1].rows.step == 1)
    assert driver.hover_pixel(400, 400).endswith(f"= {VALUES[400, 400]}")


def test_result_pane_reads_the_full_resolution(driver, tmp_path, set_config):
    set_config(max_full_image_bytes=10**5, overview_extent=100)
    from_array(np.stack([VALUES] * 2), "ZYX").export(path := tmp_path / "in.ome.zarr", pyramid=4)
    driver.open_source(path)
    driver.type_text(driver.panel.selection_field, "Z=0")
    panes = driver.viewer_area.source, driver.viewer_area.result
    assert [pane.canvas.tiles[0].downsampling == "level" for pane in panes] == [True, False]


def test_choosing_max_reads_the_full_resolution(driver, pyramid_path):
    driver.open_source(pyramid_path)
    assert driver.viewer_area.display.downsampling.value == "mean"
    driver.select_option(driver.viewer_area.display.downsampling, "max")
    assert driver.canvas.tiles[0].values.max() == VALUES.max()


def test_labels_are_exported_after_reordering_for_one_dataset(driver, tmp_path):
    write_cell_time_lapse(tmp_path / "cells.h5", frame_count=1)
    driver.open_source("cells.h5")
    dialog = driver.open_export_dialog("out.ome.zarr")
    assert dialog.scope.currentText() == "whole file"
    driver.select_option(dialog.scope, "this dataset")
    driver.click_widget(dialog.quick_fix_button)
    assert "Without the labels" in dialog.status_label.text()
    driver.select_option(dialog.scope, "whole file")
    assert dialog.quick_fix_button.text() == "Keep the source's axis order"
    driver.click_widget(dialog.quick_fix_button)
    assert dialog.confirm_button.isEnabled()
    assert "1 label image, reordered to TCZYX" in dialog.status_label.text()
    dialog.reject()


def test_dialog_says_where_to_label_the_axes(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", np.ones((2, 6, 2, 8, 8), "u1")))
    dialog = driver.open_export_dialog("out.ome.tif")
    assert "such as TZCYX." in dialog.status_label.text()
    assert "Axis column" in dialog.status_label.text()
    dialog.reject()
