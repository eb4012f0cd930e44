"""The file tree: multiple selection, the context menu, paging and filtering."""

import h5py
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QContextMenuEvent
from PySide6.QtWidgets import QApplication

from support.helpers import create_sample, write_hdf5

CONTROL, SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier


@pytest.fixture
def scans_path(tmp_path):
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        for number in (1, 2, 3, 10):
            file[f"scan{number}"] = create_sample((20, 30), seed=number)
    return tmp_path / "scans.h5"


def test_extending_selection_keeps_current_dataset(driver, scans_path, tmp_path):
    other_path = write_hdf5(tmp_path / "other.h5", create_sample((5, 5)))
    driver.open_source(other_path)
    driver.open_source(f"{scans_path}::/scan3")
    driver.drag_on_image((2, 3), (12, 20))
    driver.select_item(driver.find_tree_item("scans.h5", "scan1"), CONTROL)
    driver.select_item(driver.find_tree_item("other.h5"), CONTROL)
    assert driver.window.browser.selected_sources == [str(other_path), f"{scans_path}::/scan1", f"{scans_path}::/scan3"]
    assert (driver.document.dataset.path, driver.document.result.shape) == ("/scan3", (10, 17))


def test_context_menu_copies_selected_paths(driver, scans_path):
    driver.open_source(scans_path)
    driver.select_item(driver.find_tree_item("scans.h5", "scan10"))
    driver.select_item(driver.find_tree_item("scans.h5", "scan2"), SHIFT)
    tree, menus = driver.window.tree.tree, driver.window.menus
    point = tree.visualItemRect(driver.find_tree_item("scans.h5", "scan3")).center()
    event = QContextMenuEvent(QContextMenuEvent.Reason.Mouse, point, tree.viewport().mapToGlobal(point))
    QApplication.sendEvent(tree.viewport(), event)
    assert menus.tree_menu.isVisible()
    driver.click_widget(menus.tree_menu, menus.tree_menu.actionGeometry(menus.actions["Copy the path"]).center())
    assert QApplication.clipboard().text().splitlines() == [f"{scans_path}::/scan{number}" for number in (2, 3, 10)]


@pytest.fixture
def large_group_path(tmp_path):
    with h5py.File(tmp_path / "many.h5", "w") as file:
        file["run0/image"] = create_sample((20, 30))
        for number in range(1, 450):
            file[f"run{number}"] = file["run0"]
    return tmp_path / "many.h5"


def get_child_names(item):
    return [item.child(index).text(0) for index in range(item.childCount())]


def test_dataset_beyond_first_page_is_selected_and_stays_in_order(driver, large_group_path):
    driver.open_source(f"{large_group_path}::/run430/image")
    assert driver.window.browser.selected_sources == [f"{large_group_path}::/run430/image"]
    root = driver.find_tree_item("many.h5")
    assert get_child_names(root)[199:] == ["run199", "250 more…", "run430"]
    driver.window.tree.reveal_path(large_group_path, "/run300")
    driver.wait_until_idle()
    assert get_child_names(root)[200:] == ["250 more…", "run300", "run430"]
    driver.select_item(root.child(200))
    assert get_child_names(root)[399:] == ["run399", "50 more…", "run430"]
    driver.select_item(root.child(400))
    assert get_child_names(root) == [f"run{number}" for number in range(450)]
    assert driver.document.dataset.path == "/run430/image"


def test_filter_match_stays_selected_after_filter_is_cleared(driver, scans_path):
    driver.open_source(scans_path)
    tree = driver.window.tree
    driver.type_text(tree.filter_edit, "scan10", press_enter=False)
    driver.qtbot.waitUntil(lambda: get_child_names(tree.match_list.invisibleRootItem()) == ["/scan10"])
    driver.select_item(tree.match_list.topLevelItem(0))
    driver.type_text(tree.filter_edit, "", press_enter=False)
    driver.qtbot.waitUntil(tree.tree.isVisible)
    assert driver.window.browser.selected_sources == [f"{scans_path}::/scan10"]
