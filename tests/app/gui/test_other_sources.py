"""Zarr stores and TIFF files in the window."""

import numpy as np
import pytest
import tifffile
import zarr
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QFileDialog

from support.array_files import write_labeled_image
from support.helpers import assert_bitwise_equal, create_sample

VALUES = create_sample((2, 2, 40, 50))


@pytest.fixture
def store(tmp_path):
    return write_labeled_image(tmp_path / "cells.ome.zarr", VALUES)


def test_store_opens_from_its_dialog_and_is_browsed_searched_and_reloaded(driver, store, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(store))
    driver.trigger_action("Open a Zarr store")
    assert_bitwise_equal(driver.get_image(), VALUES[:, 1].transpose(1, 2, 0))  # the middle plane, in both channels
    driver.select_item(driver.find_tree_item("cells.ome.zarr", "1"))
    assert driver.window.document.dataset.view.shape == (2, 2, 20, 25)
    zarr.open_array(store / "1")[...] = 7
    driver.press_keys("F5")
    assert (driver.get_image() == 7).all()
    driver.type_text(driver.window.tree.filter_edit, "cells/0", press_enter=False)
    driver.qtbot.waitUntil(
        lambda: (
            (item := driver.window.tree.match_list.topLevelItem(0)) is not None and item.text(0) == "/labels/cells/0"
        )
    )
    driver.select_item(driver.window.tree.match_list.topLevelItem(0))
    assert driver.window.document.dataset.path == "/labels/cells/0"


@pytest.mark.parametrize("name", ["", "zarr.json"])
def test_dropped_store_is_cut_to_a_tiff_that_opens(driver, store, tmp_path, name):
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(store / name))])
    driver.window.dropEvent(
        QDropEvent(
            QPointF(), Qt.DropAction.CopyAction, mime_data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
        )
    )
    driver.wait_until_idle()
    assert driver.window.recent_files == [str(store)]
    driver.drag_on_image((5, 10), (25, 45))
    driver.export_to(tmp_path / "cut.ome.tif")
    assert_bitwise_equal(tifffile.imread(tmp_path / "cut.ome.tif"), VALUES[..., 5:25, 10:45])
    driver.click_widget(driver.window.banner.action_button)
    view = driver.window.document.dataset.view
    assert (driver.window.document.dataset.path, view.shape) == ("/image", (2, 2, 20, 35))
    np.testing.assert_allclose(view.coords["x"][:2], [15, 15.5])
