"""Stacks of several files or datasets, and the opt-ins for missing parts and external storage."""

from pathlib import Path

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
from PySide6.QtCore import Qt

from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

FRAMES = create_sample((9, 20, 30), noise=True) >> 1
CONTROL = Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def master_path(tmp_path):
    with h5py.File(tmp_path / "run_master.h5", "w") as file:
        file["entry/instrument/detector/detectorSpecific/nimages"] = len(FRAMES)
        for index, frames in enumerate(np.split(FRAMES, 3), 1):
            with h5py.File(tmp_path / f"run_data_{index:06}.h5", "w") as part:
                part.create_dataset("entry/data/data", data=frames, chunks=(1, 20, 30), **hdf5plugin.Bitshuffle())
            file[f"entry/data/data_{index:06}"] = h5py.ExternalLink(f"run_data_{index:06}.h5", "/entry/data/data")
    return tmp_path / "run_master.h5"


def assert_exports(driver, expected):
    """Assert that the dialog, the copied command and the copied Python code all export `expected`."""
    driver.export_to(Path("out.h5").absolute())
    for values in (read_hdf5("out.h5"), *driver.run_copied_exports()):
        assert_bitwise_equal(values, expected)


def test_eiger_master_opens_as_stack_and_group_item_reopens_it(driver, master_path):
    driver.open_source(master_path)
    driver.press_keys("End")
    assert_bitwise_equal(driver.get_image(), FRAMES[-1])
    assert driver.window.inspector.findItems("9x20x30", Qt.MatchFlag.MatchExactly, 1)
    assert driver.find_tree_item(master_path.name, "entry", "data").text(1) == "9x20x30"
    driver.type_text(driver.panel.selection_field, "F=2:8, H=5:9")
    driver.select_item(driver.find_tree_item(master_path.name, "entry", "data", "data_000002"))
    assert_bitwise_equal(driver.get_image(), FRAMES[3])
    driver.select_item(driver.find_tree_item(master_path.name, "entry", "data"))
    assert_exports(driver, FRAMES[2:8, 5:9])


def test_missing_part_is_reported_until_fill_values_are_enabled(driver, master_path):
    master_path.with_name("run_data_000002.h5").unlink()
    driver.open_source(master_path)
    assert driver.notice_text == ""
    driver.press_keys("Right", "Right", "Right")
    assert "run_data_000002.h5" in driver.notice_text
    dialog = driver.open_export_dialog("out.h5")
    assert ("run_data_000002.h5" in dialog.status_label.text(), dialog.confirm_button.isEnabled()) == (True, False)
    dialog.reject()
    driver.window.activateWindow()
    driver.click_widget(driver.viewer_area.source.banner.action_button)
    assert not driver.get_image().any()
    assert driver.canvas.tiles[0].unreadable_regions == ()
    assert "fill value" in driver.notice_text
    assert_exports(driver, FRAMES * np.array([1, 0, 1], "u2").repeat(3)[:, None, None])
    driver.trigger_action("Use fill values for missing parts")
    assert "run_data_000002.h5" in driver.notice_text


def test_missing_virtual_source_is_hatched(driver, tmp_path):
    layout = h5py.VirtualLayout(FRAMES.shape, "u2")
    for name, columns in (("left.h5", slice(0, 13)), ("right.h5", slice(13, 30))):
        layout[:, :, columns] = h5py.VirtualSource(name, "data", FRAMES[:, :, columns].shape)
    write_hdf5(tmp_path / "left.h5", FRAMES[:, :, :13], (1, 20, 13))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    driver.open_source(tmp_path / "in.h5")
    assert "right.h5" in driver.notice_text
    assert_bitwise_equal(driver.get_image()[:, :13], FRAMES[0, :, :13])
    assert driver.canvas.tiles[0].readable_values.size == 20 * 13


def test_export_dialog_offers_fill_values(driver, master_path):
    master_path.with_name("run_data_000003.h5").unlink()
    driver.open_source(master_path)
    dialog = driver.open_export_dialog("out.h5")
    driver.click_widget(dialog.quick_fix_button)
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(read_hdf5("out.h5"), np.concatenate([FRAMES[:6], 0 * FRAMES[6:]]))


def test_external_storage_opt_in_applies_to_one_dataset_until_reload(driver, tmp_path):
    FRAMES.tofile(tmp_path / "private.raw")
    (tmp_path / "shared").mkdir()
    with h5py.File(tmp_path / "shared" / "in.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, FRAMES.shape, "u2", external=[(tmp_path / "private.raw", 0, FRAMES.nbytes)])
    driver.open_source(f"{tmp_path}/shared/in.h5::/a")
    assert ("private.raw" in driver.notice_text, driver.canvas.tiles) == (True, [])
    driver.click_widget(driver.viewer_area.source.banner.action_button)
    assert_bitwise_equal(driver.get_image(), FRAMES[0])
    assert_exports(driver, FRAMES)
    driver.select_item(driver.find_tree_item("in.h5", "b"))
    assert ("private.raw" in driver.notice_text, driver.canvas.tiles) == (True, [])
    driver.select_item(driver.find_tree_item("in.h5", "a"))
    assert_bitwise_equal(driver.get_image(), FRAMES[0])
    driver.press_keys("F5")
    assert ("private.raw" in driver.notice_text, driver.canvas.tiles) == (True, [])


@pytest.fixture
def siblings_path(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, frame in enumerate(FRAMES, 5):
            file[f"frames/frame_{index}"] = file[f"runs/t{index}/cam1"] = file[f"masked/f{index}"] = frame
            file[f"runs/t{index}/cam2"] = file[f"masked/f{index}_mask"] = frame[:2]
        file["frames/dark"], file["colors/blue"], file["colors/red"], file["single/frame"] = FRAMES[:4]
    return tmp_path / "in.h5"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["frames"], FRAMES),
        (["frames/frame_7"], FRAMES),
        (["frames/frame_12", "frames/frame_6"], FRAMES[[1, 7]]),
        (["runs"], FRAMES),
        (["masked/f6"], FRAMES),
        (["colors"], FRAMES[1:3]),
    ],
    ids=lambda rows: "+".join(rows) if isinstance(rows, list) else "",
)
def test_sibling_datasets_open_as_stack(driver, siblings_path, rows, expected):
    driver.open_source(siblings_path)
    driver.select_item(driver.find_tree_item("in.h5", *rows[0].split("/")))
    for row in rows[1:]:
        driver.select_item(driver.find_tree_item("in.h5", *row.split("/")), CONTROL)
    driver.trigger_action("Open as a stack")
    driver.press_keys("End")
    assert_bitwise_equal(driver.get_image(), expected[-1])
    assert_exports(driver, expected)


def test_pattern_opens_as_stack_with_tree_item(driver, siblings_path):
    driver.open_source(f"{siblings_path}::frames/frame_*")
    driver.drag_on_image((2, 3), (12, 20))
    driver.press_keys("Right", "F5")
    assert_bitwise_equal(driver.get_image("result"), FRAMES[1, 2:12, 3:20])
    driver.select_item(driver.find_tree_item("in.h5", "single", "frame"))
    driver.trigger_action("Open as a stack")
    assert "No datasets at /single/frame" in driver.window.banner.label.text()
    driver.select_item(driver.find_tree_item("/frames/frame_*"))
    assert driver.document.result.shape == (9, 10, 17)
    driver.trigger_action("Close file")
    assert driver.window.tree.tree.topLevelItemCount() == 0


def test_imaris_opens_without_padding(driver, tmp_path):
    volumes = create_sample((2, 3, 4, 16, 16))
    with h5py.File(tmp_path / "in.ims", "w") as file:
        for time, channel in np.ndindex(2, 3):
            group = file.create_group(f"DataSet/ResolutionLevel 0/TimePoint {time}/Channel {channel}")
            group["Data"] = volumes[time, channel]
            for letter, size in zip("ZYX", (3, 10, 13), strict=True):
                group.attrs[f"ImageSize{letter}"] = np.frombuffer(str(size).encode(), "S1")
    driver.open_source(tmp_path / "in.ims")
    assert driver.document.result.layout == "TCZYX"
    assert_exports(driver, volumes[..., :3, :10, :13])


def test_bigdataviewer_opens_as_unsigned_stack_from_file_item(driver, tmp_path):
    volumes = create_sample((2, 1, 4, 16, 16), noise=True)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["s00/resolutions"] = file["s00/subdivisions"] = np.ones((1, 3))
        for time in range(2):
            file[f"t{time:05}/s00/0/cells"] = volumes[time, 0].view("i2")
    driver.open_source(f"{tmp_path}/in.h5::/s00/resolutions")
    driver.select_item(driver.find_tree_item("in.h5"))
    assert_bitwise_equal(driver.get_image(), volumes[0, 0, 2])
    assert_exports(driver, volumes)


@pytest.mark.parametrize("codec", ["png", "jpeg"])
def test_encoded_image_rows_open_as_frames(driver, tmp_path, codec):
    rows = [getattr(imagecodecs, f"{codec}_encode")(frame) for frame in create_sample((3, 16, 24, 3), "u1", noise=True)]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        camera = file.create_dataset("camera", (3,), h5py.vlen_dtype("u1"))
        for index, row in enumerate(rows):
            camera[index] = np.frombuffer(row, "u1")
    frames = np.stack([getattr(imagecodecs, f"{codec}_decode")(row) for row in rows])
    driver.open_source(f"{tmp_path}/in.h5")
    driver.press_keys("Right")
    assert_bitwise_equal(driver.get_image(), frames[1])
    assert_exports(driver, frames)
