"""The window with files on which libhdf5 hangs or crashes."""

import sys

import h5py
import numpy as np
import pytest

from slabcut.app.gui.probing import worker_pool
from support.damaged_files import damage_attribute_type, damage_heap, write_source
from support.helpers import assert_bitwise_equal, create_sample

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a watchdog")

IMAGE = create_sample((12, 14))


@pytest.fixture(autouse=True)
def short_timeout(set_config):
    worker_pool.close()
    set_config(hang_timeout_seconds=0.2)
    yield
    worker_pool.close()


@pytest.mark.parametrize(("damage", "cause"), [(damage_heap, "libhdf5 hung"), (damage_attribute_type, "SIGSEGV")])
def test_intact_nodes_of_damaged_file_remain_usable(driver, damage, cause):
    with h5py.File(write_source("in.h5", create_sample((3, 12, 14))), "r+") as file:
        file["intact"] = IMAGE
    damage("in.h5")
    driver.open_source("in.h5")
    assert cause in driver.viewer_area.source.message.text()
    driver.select_item(driver.find_tree_item("in.h5", "intact"))
    assert_bitwise_equal(driver.get_image(), IMAGE)
    driver.select_item(driver.find_tree_item("in.h5", "data"))
    assert "in.h5::/data" in driver.viewer_area.source.message.text()


def test_group_is_listed_when_its_attribute_crashes_libhdf5(driver):
    with h5py.File("in.h5", "w") as file:
        file["entry/intact"] = IMAGE
        file["entry"].attrs["signal"] = file.attrs["default"] = "entry"
    damage_attribute_type("in.h5", "default")
    driver.open_source("in.h5")
    assert "SIGSEGV" in driver.viewer_area.source.message.text()
    driver.select_item(driver.find_tree_item("in.h5", "entry", "intact"))
    assert driver.document.location.path == "/entry/intact"


def test_hang_while_reading_strings_is_reported(driver):
    with h5py.File("in.h5", "w") as file:
        file["intact"], file["text"] = IMAGE, [["a", "b"], ["c", "d"]]
    damage_heap("in.h5")
    driver.open_source("in.h5")
    driver.select_item(driver.find_tree_item("in.h5", "text"))
    driver.qtbot.waitUntil(
        lambda: "libhdf5 hung" in driver.notice_text + driver.viewer_area.source.message.text(), timeout=30_000
    )
    driver.select_item(driver.find_tree_item("in.h5", "intact"))
    assert_bitwise_equal(driver.get_image(), IMAGE)


def test_batch_excludes_source_that_crashes_libhdf5(driver):
    write_source("run_1.h5", IMAGE)
    with h5py.File(write_source("run_2.h5", IMAGE), "r+") as file:
        file["data"].attrs["axes"] = "y:x"
    damage_attribute_type("run_2.h5", "axes")
    driver.open_source("run_1.h5")
    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    assert dialog.confirm_button.text() == "Export 1 of 2"
    assert "run_2.h5" in dialog.status_label.text()


def test_export_of_stack_with_damaged_part_fails(driver):
    with h5py.File("in.h5", "w") as file:
        for index in range(3):
            file[f"frame_{index}"] = IMAGE
            file[f"frame_{index}"].attrs["gain"] = 2
        file["frame_1"].attrs["note"] = "text"
    damage_attribute_type("in.h5", "note")
    driver.open_source("in.h5::/frame_*")
    dialog = driver.open_export_dialog("out.h5")
    assert "SIGSEGV" in dialog.status_label.text()
    assert not dialog.confirm_button.isEnabled()


@pytest.mark.parametrize(("damage", "cause"), [(damage_heap, "libhdf5 hung"), (damage_attribute_type, "SIGSEGV")])
def test_plan_and_series_report_damage_in_another_dataset(driver, damage, cause):
    for name in ("a.h5", "b.h5"):
        with h5py.File(write_source(name, IMAGE), "r+") as file:
            file["intact"] = IMAGE
    damage("b.h5")
    driver.window.series_opener.open_series(["a.h5::/intact", "b.h5"], "0")
    driver.wait_until_idle()
    assert cause in driver.window.series_opener.dialog.status_label.text()
    driver.window.series_opener.dialog.reject()

    driver.open_source("b.h5::/intact")
    dialog = driver.open_export_dialog("out.h5")
    driver.select_option(dialog.scope, "whole file")
    assert cause in dialog.status_label.text()


def test_crash_in_the_search_for_labels_leaves_the_image(driver):
    with h5py.File("in.h5", "w") as file:
        file["raw"], file["label"] = IMAGE, np.ones(IMAGE.shape, "u1")
        file["label"].attrs["bounds"] = "y"
    damage_attribute_type("in.h5", "bounds")
    driver.open_source("in.h5::/raw")
    driver.trigger_action("Reload")
    assert_bitwise_equal(driver.get_image(), IMAGE)
    assert driver.canvas.tiles[0].labels is None
