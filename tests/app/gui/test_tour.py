"""The steps of docs/tour.md. `docs/pictures/remake` runs this test to take the manual's screenshots."""

import pytest
from PySide6.QtCore import QPointF
from PySide6.QtWidgets import QApplication

from support.helpers import assert_bitwise_equal, read_hdf5


def test_tour_steps_produce_documented_results(driver, save_screenshot):
    window, panel = driver.window, driver.panel
    driver.trigger_action("Dark")
    driver.click_widget(window.welcome_page.demo_button)
    demo_values = read_hdf5(driver.document.dataset.file)
    driver.press_keys(*["Right"] * 5)
    assert_bitwise_equal(driver.get_image(), demo_values[5, 0])
    save_screenshot("opened")

    driver.drag_on_image((80, 130), (304, 386))
    assert driver.get_image("result").shape == pytest.approx((224, 256), abs=4)
    driver.type_text(panel.selection_field, "H=80:304, W=130:386")
    assert_bitwise_equal(driver.get_image("result"), demo_values[5, 0, 80:304, 130:386])
    window.banner.hide()
    save_screenshot("region")

    driver.trigger_action("Profile along frames")
    plot = driver.viewer_area.profile.plot
    driver.qtbot.waitUntil(lambda: "over all frames" in driver.viewer_area.profile.caption.text(), timeout=30_000)
    plot.grab()  # painting finalizes the plot's axis ranges
    for frame, key in ((18, "BracketLeft"), (40, "BracketRight"), (28, None)):
        point = plot.view.getPlotItem().vb.mapViewToScene(QPointF(frame, plot.curve.y.mean()))
        driver.click_widget(plot.view.viewport(), plot.view.mapFromScene(point))
        if key:
            driver.press_keys(key)
    driver.type_text(panel.rows[0].step_field, "2")
    driver.click_widget(panel.rows[1].squeeze_checkbox)
    assert panel.selection_field.text() == "F=18:41:2, C=0, H=80:304, W=130:386"
    assert panel.summary_label.text().startswith("FHW 12x224x256 uint16")
    driver.viewer_area.source.setFocus()
    save_screenshot("window")

    dialog = driver.open_export_dialog("cells.h5")
    save_screenshot("export", dialog)
    driver.click_widget(dialog.confirm_button)
    assert_bitwise_equal(read_hdf5("cells.h5"), demo_values[18:41:2, 0, 80:304, 130:386])

    driver.trigger_action("Copy as command")
    assert "F=18:41:2" in QApplication.clipboard().text()
