"""The compact axis rows, the disclosure of rare controls, and Export while a field is invalid."""

import h5py
import numpy as np
import pytest
from PySide6.QtCore import Qt

from support.helpers import create_sample, write_hdf5


@pytest.fixture
def driver(driver, tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        data = file.create_dataset("data", data=np.zeros((400, 3, 2, 8, 10), "u1"))
        file["x"] = np.arange(400) * float(np.float32(0.2)) * 1000
        file["x"].attrs["units"] = "um"
        file["x"].make_scale("x")
        data.dims[0].attach_scale(file["x"])
    driver.open_source(tmp_path / "scan.h5")
    return driver


def test_rows_are_compact_and_display_whole_rounded_coordinates(driver):
    assert driver.panel.height() < 11 * driver.panel.fontMetrics().height()
    driver.type_text(driver.panel.rows[0].start_field, "101")
    label = driver.panel.rows[0].summary_label
    assert label.text() == "299  (20200.0 to 79800.0 um)"
    assert label.fontMetrics().horizontalAdvance(label.text()) <= label.width()


def test_hidden_setting_is_revealed_when_it_comes_into_use(driver):
    panel = driver.panel
    assert not panel.dtype.isVisible()
    assert not panel.rows[0].unit_button.isVisible()
    driver.select_option(panel.dtype, "uint8")
    driver.click_widget(panel.details_button)
    assert (panel.dtype.isVisible(), panel.details_button.text()) == (False, "More (1)")
    driver.trigger_action("Undo")
    driver.trigger_action("Redo")
    assert panel.dtype.isVisible()


@pytest.mark.parametrize("press_enter", [True, False])
def test_invalid_selection_disables_export(driver, press_enter):
    driver.type_text(driver.panel.selection_field, "1:x", press_enter)
    driver.click_widget(driver.panel.export_button)
    driver.press_keys("E", modifier=Qt.KeyboardModifier.ControlModifier)
    assert driver.window.export_controller.dialog is None
    assert not driver.panel.export_button.isEnabled()
    assert not driver.window.menus.actions["Export many"].isEnabled()
    driver.panel.selection_field.setFocus()
    driver.press_keys("Escape")
    assert driver.panel.export_button.isEnabled()
    assert driver.window.menus.actions["Export"].isEnabled()


def test_click_on_number_selects_it_for_typing(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", create_sample((30, 8, 8)), labels="FHW"))
    field = driver.panel.rows[0].stop_field
    driver.qtbot.mouseClick(
        driver.window.windowHandle(), Qt.MouseButton.LeftButton, pos=field.mapTo(driver.window, field.rect().center())
    )
    driver.press_keys("1", "2", "Return")
    assert driver.document.result.shape[0] == 12
