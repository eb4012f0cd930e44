"""A cut on unlabeled axes selects the same image axes in every source, and the guessed layout follows the units."""

import shlex

import h5py
import numpy as np
import pytest
import tifffile
from PySide6.QtWidgets import QApplication, QFileDialog

from slabcut.app.main import main
from slabcut.engine import SlabcutError, open_dataset
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

SHAPES = {"label": (20, 20, 20), "raw": (2, 20, 20, 20), "rgb": (20, 20, 3), "xyz": (20, 20, 20)}


@pytest.fixture
def volumes(driver, set_config):
    """Open in.h5::/label, and draw rows 2:10 and columns 1:13 on it. Only /xyz has labels."""
    set_config(max_default_worker_count=0)
    values = {name: create_sample(shape, noise=True) for name, shape in SHAPES.items()}
    with h5py.File("in.h5", "w") as file:
        file.update(values)
        for dimension, letter in zip(file["xyz"].dims, "XYZ", strict=True):
            dimension.label = letter
    driver.open_source("in.h5::/label")
    driver.drag_on_image((2, 1), (10, 13))
    assert driver.panel.selection_field.text() == ":, 2:10, 1:13"
    return values


def open_batch_dialog(driver):
    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    driver.type_text(dialog.sources_edit, "in.h5::/*", press_enter=False)
    return dialog


def list_fitting_datasets(dialog):
    assert len(dialog.table.rows) == len(SHAPES)
    return [row.source.rpartition("/")[2] for row in dialog.table.rows if row.state == "fits"]


@pytest.mark.parametrize("policy", ["stop", "pad"])
def test_batch_crops_image_axes_and_rejects_mismatched_sources(driver, volumes, policy):
    driver.select_option(driver.panel.policy, policy)
    dialog = open_batch_dialog(driver)
    assert list_fitting_datasets(dialog) == ["label", "raw"]
    driver.click_widget(dialog.confirm_button)
    for name in ("label", "raw"):
        assert_bitwise_equal(read_hdf5(f"cuts/{name}.h5"), volumes[name][..., 2:10, 1:13])


@pytest.mark.parametrize("selection", ["3:5, 2:10, 1:13", "1:2", "H=2:10"])
def test_frame_range_or_accepted_guess_requires_matching_axes(driver, volumes, selection):
    driver.type_text(driver.panel.selection_field, selection)
    assert list_fitting_datasets(open_batch_dialog(driver)) == ["label"]


def test_recipe_command_and_python_code_preserve_image_axes(driver, volumes, monkeypatch):
    expected, output = volumes["raw"][..., 2:10, 1:13], driver.window.export_controller.suggest_output_path()
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: ("region.json", ""))
    driver.trigger_action("Save recipe")
    with open_dataset("in.h5", "raw") as raw, open_dataset("in.h5", "rgb") as rgb:
        assert_bitwise_equal(raw.apply("region.json").read(), expected)
        with pytest.raises(SlabcutError, match="image on the axes"):
            rgb.apply("region.json")

    driver.trigger_action("Copy as command")
    command = QApplication.clipboard().text()
    assert "--image-axes" in command
    assert main(shlex.split(command.replace("::/label", "::/rgb"))[1:]) == 1
    assert main(shlex.split(command.replace("::/label", "::/raw"))[1:]) == 0
    assert_bitwise_equal(read_hdf5(output), expected)
    output.unlink()

    driver.trigger_action("Copy as Python")
    code = QApplication.clipboard().text()
    with pytest.raises(SlabcutError, match="image on the axes"):
        exec(code.replace("'/label'", "'/rgb'"), {})
    exec(code.replace("'/label'", "'/raw'"), {})
    assert_bitwise_equal(read_hdf5(output), expected)

    driver.open_source("in.h5::/raw")
    driver.window.recipe_controller.load_recipe("region.json")
    driver.wait_until_idle()
    assert (driver.panel.selection_field.text(), driver.document.state.cut.extra_steps) == (":, :, 2:10, 1:13", ())


@pytest.mark.parametrize("selection", [":, 2:10", "H=2:10"])
def test_axis_in_micrometers_is_exported_as_depth(driver, selection):
    with h5py.File(write_hdf5("in.h5", create_sample((6, 20, 30))), "r+") as file:
        file["data"].attrs["element_size_um"] = np.array([0.5, 0.25, 0.25])
    driver.open_source("in.h5")
    assert driver.panel.layout_field.placeholderText() == "guess: DHW"
    driver.type_text(driver.panel.selection_field, selection)
    driver.export_to("out.tif")
    with tifffile.TiffFile("out.tif") as file:
        metadata = file.imagej_metadata
    assert (metadata["slices"], metadata.get("frames", 1), metadata["spacing"], metadata["unit"]) == (6, 1, 0.5, "um")


@pytest.mark.parametrize("shape", [(3, 10, 2, 20, 30), (10, 2, 20, 30)])
def test_voxel_depth_moves_to_the_axis_labeled_z(driver, tmp_path, shape):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("raw", data=np.ones(shape, "u1")).attrs["element_size_um"] = [1.5, 0.5, 0.5]
    driver.open_source("in.h5")
    if len(shape) == 5:
        assert "D = 5 (7.5 " in driver.viewer_area.source.caption.text()
    driver.type_text(driver.panel.layout_field, "TZCYX"[-len(shape) :])
    driver.type_text(driver.panel.selection_field, "Z.value=3:6")
    assert driver.document.result.shape[-4] == 3
    assert driver.viewer_area.source.caption.text().endswith("C = 0")
    driver.trigger_action("Orthogonal views")
    assert driver.viewer_area.canvases[1].rulers[1].coordinates.format_cached_label(2).startswith("3")
