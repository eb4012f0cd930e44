"""A typed layout that moves the image does not replace the labels of another source."""

import shlex

import h5py
from PySide6.QtWidgets import QApplication

from slabcut.app.main import main
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5


def test_export_many_excludes_a_source_with_contradicting_labels(driver, set_config):
    set_config(max_default_worker_count=0)
    values = create_sample((20, 20, 20), noise=True)
    with h5py.File("in.h5", "w") as file:
        for name, layout in {"unlabeled": "", "yxz": "YXZ", "zyx": "ZYX"}.items():
            file[name] = values
            for dimension, letter in zip(file[name].dims, layout, strict=False):
                dimension.label = letter
    driver.open_source("in.h5::/unlabeled")
    driver.type_text(driver.panel.layout_field, "HWF")
    driver.drag_on_image((2, 1), (10, 13))
    driver.trigger_action("Copy as command")
    command = QApplication.clipboard().text()
    assert "--source-layouts HWF" in command
    assert main(shlex.split(command.replace("::/unlabeled", "::/zyx"))[1:]) == 1

    driver.trigger_action("Export many")
    dialog = driver.window.batch_controller.dialog
    driver.type_text(dialog.sources_edit, "in.h5::/*", press_enter=False)
    assert [row.source.rpartition("/")[2] for row in dialog.table.rows if row.state == "fits"] == ["unlabeled", "yxz"]
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(read_hdf5("cuts/yxz.h5"), values[2:10, 1:13])
