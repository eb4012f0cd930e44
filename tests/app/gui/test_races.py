"""Requests that arrive while an earlier request is still running."""

import subprocess
import sys
import textwrap

import h5py
import pytest

from slabcut.engine import Recipe
from slabcut.engine.operators.recipe import Step
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, write_hdf5

FRAMES = create_sample((3, 20, 30))


@pytest.mark.parametrize("item_path", [(), ("data",)])
@pytest.mark.parametrize("method", ["reload", "open"])
def test_tree_selection_does_not_cancel_reopen(driver, tmp_path, method, item_path):
    path = write_hdf5(tmp_path / "in.h5", FRAMES, (1, 20, 30), [DEFLATE])
    driver.open_source(path)
    browser, tree, node = driver.window.browser, driver.window.tree, driver.find_tree_item("in.h5", *item_path).node
    old_dataset = driver.document.dataset
    if method == "reload":
        browser.reload()
        tree.node_selected.emit(node)
    else:
        browser.file_opened.connect(lambda: tree.node_selected.emit(node))
        browser.open_source(str(path))
    driver.wait_until_idle()
    assert driver.document.dataset is not old_dataset
    driver.viewer_area.source.setFocus()
    driver.press_keys("End")
    assert_bitwise_equal(driver.get_image(), FRAMES[-1])


def test_recipe_loads_while_dataset_is_reopening(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", FRAMES))
    Recipe((Step.from_arguments("select", selection="1:"),)).save(tmp_path / "cut.json")
    driver.window.browser.set_open_option("allow_missing")
    driver.window.recipe_controller.load_recipe(str(tmp_path / "cut.json"))
    driver.wait_until_idle()
    assert driver.document.result.shape == (2, 20, 30)


def test_pyqtgraph_is_imported_off_main_thread(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["line"] = [3, 1, 2]
    code = """
        import sys, threading
        from PySide6.QtCore import QSettings
        from PySide6.QtWidgets import QApplication
        from slabcut.app.gui.main_window import MainWindow

        def report_import_thread(event, arguments):
            if event == "import" and arguments[0] == "pyqtgraph.functions":
                print(threading.current_thread() is threading.main_thread())

        sys.addaudithook(report_import_thread)
        application = QApplication([])
        window = MainWindow(QSettings("settings.ini", QSettings.Format.IniFormat))
        window.viewer.contrast.set_colormap("inferno")
        window.viewer.source.updated.connect(lambda: window.viewer.source.kind and application.exit())
        window.browser.open_source("in.h5")
        application.exec()
        print(window.viewer_area.source.plot.curve.y.max() == 3)
        window.close()
    """
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, capture_output=True, timeout=60
    )
    assert (process.returncode, process.stdout.split()) == (0, [b"False", b"True"]), process.stderr
