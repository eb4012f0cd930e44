"""The region, the axis rows and the selection text all edit and display the same recipe."""

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt

from support.helpers import DEFLATE, assert_bitwise_equal, write_hdf5

VALUES = np.arange(12 * 40 * 60, dtype="u2").reshape(12, 40, 60)
SHIFT, CONTROL = Qt.KeyboardModifier.ShiftModifier, Qt.KeyboardModifier.ControlModifier


@pytest.fixture(autouse=True)
def opened_source(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "in.h5", VALUES, (4, 16, 16), [DEFLATE], "DHW"))
    driver.press_keys("Home")  # a volume opens at its middle slice, and takes its levels from there
    driver.press_keys("A")


def get_selection(driver):
    return driver.panel.selection_field.text()


def test_region_edits_and_undo_do_not_read_chunks(driver, read_blocker):
    driver.drag_on_image((30, 40), (10, 10))
    assert get_selection(driver) == "H=10:30, W=10:40"
    driver.drag_on_image((20, 25), (23, 59))
    assert get_selection(driver) == "H=13:33, W=30:"
    driver.drag_on_image((13, 30), (5, 35))
    driver.drag_on_image((33, 47), (20, 3))
    assert get_selection(driver) == "H=5:20, W=35:"
    assert_bitwise_equal(driver.get_image("result"), VALUES[0, 5:20, 35:])
    assert not read_blocker.thread_names
    assert (
        driver.get_pixel_color(15, 30)[0] < 0.6 * driver.get_pixel_color(15, 40)[0]
    )  # pixels outside the region are dimmed
    driver.press_keys("Z", "Z", modifier=CONTROL)
    assert get_selection(driver) == "H=13:33, W=30:"
    driver.press_keys("Y", modifier=CONTROL)
    assert get_selection(driver) == "H=5:33, W=35:"
    driver.trigger_action("Reset the cut")
    assert driver.document.result.shape == VALUES.shape


def test_arrow_keys_edit_region_and_locks_constrain_drags(driver):
    driver.drag_on_image((10, 10), (20, 30))
    driver.press_keys("Right", "Down", "Down", modifier=SHIFT)
    assert get_selection(driver) == "H=12:22, W=11:31"
    driver.press_keys("Left", modifier=SHIFT | CONTROL)
    assert get_selection(driver) == "H=12:22, W=11:30"
    driver.press_keys("Right", modifier=SHIFT | CONTROL)
    driver.select_option(driver.viewer_area.display.region_lock, "aspect")
    driver.drag_on_image((22, 31), (27, 33))
    assert get_selection(driver) == "H=12:27, W=11:41"
    driver.select_option(driver.viewer_area.display.region_lock, "size")
    driver.drag_on_image((27, 41), (30, 45))
    assert get_selection(driver) == "H=15:30, W=15:45"


def test_slider_and_bracket_keys_set_frame_range(driver):
    slider = driver.panel.rows[0].slider

    def get_point(coordinate, pixel_offset=0):
        return QPoint(round(slider.to_pixel_x(coordinate)) + pixel_offset, slider.height() // 2)

    driver.drag_mouse(slider, get_point(12, 2), get_point(9))
    driver.drag_mouse(slider, get_point(0, -2), get_point(2))
    driver.click_widget(slider, get_point(5.5))
    assert (get_selection(driver), driver.document.positions[0]) == ("D=2:9", 5)
    driver.press_keys("BracketLeft", "Right", "Right", "BracketRight")
    assert get_selection(driver) == "D=5:8"
    driver.press_keys("Right")
    assert "not in the cut" in driver.viewer_area.source.caption.text()
    assert_bitwise_equal(driver.get_image("result"), VALUES[7])


def test_typed_range_moves_playhead_to_selected_frame(driver):
    driver.type_text(driver.panel.selection_field, "D=4:9")
    assert driver.viewer_area.source.caption.text() == "D = 4"
    assert driver.viewer_area.result.caption.text() == "D = 0 of 5"
    assert_bitwise_equal(driver.get_image(), VALUES[4])
    driver.viewer_area.source.setFocus()
    driver.press_keys("End")
    driver.type_text(driver.panel.rows[1].start_field, "3")  # another axis, so the playhead does not move
    assert driver.viewer_area.source.caption.text() == "not in the cut: D = 11"


def test_typed_selection_updates_controls_and_reports_errors(driver):
    driver.type_text(driver.panel.selection_field, " h = -10: , W=25%:75%:2 ")
    assert driver.canvas.region == ((30, 40), (15, 45))
    assert driver.panel.rows[2].start_field.text() == "25%"
    assert driver.panel.rows[2].summary_label.text() == "15  (15:45)"
    assert_bitwise_equal(driver.get_image("result"), VALUES[0, 30:, 15:45:2])
    driver.type_text(driver.panel.selection_field, "H=1:x")
    assert ("'x'" in driver.panel.error_label.text(), driver.panel.selection_field.property("invalid")) == (True, True)
    assert driver.document.result.shape == (12, 10, 15)
    driver.press_keys("Escape")
    assert (get_selection(driver), driver.panel.error_label.isVisible()) == ("H=-10:, W=25%:75%:2", False)
    driver.type_text(driver.panel.rows[1].stop_field, "20")
    assert "would be empty" in driver.panel.error_label.text()


def test_percent_and_size_modes_are_stored_in_recipe(driver):
    driver.drag_on_image((10, 15), (30, 45))
    row = driver.panel.rows[1]
    driver.click_widget(row.unit_button)
    assert (row.start_field.text(), row.stop_field.text(), row.summary_label.text()) == ("25%", "75%", "20  (10:30)")
    driver.click_widget(row.mode_button)
    assert (row.start_field.text(), row.stop_field.text()) == ("25%", "50%")
    driver.type_text(row.stop_field, "8")
    driver.drag_on_image((14, 30), (18, 30))
    assert dict(driver.document.recipe.steps[-1].arguments) == {"axis_names": "H", "rel_start": [0.35], "shape": [8]}
    assert_bitwise_equal(driver.get_image("result"), VALUES[0, 14:22, 15:45])


def test_pad_policy_allows_out_of_bounds_region(driver):
    driver.select_option(driver.panel.policy, "pad")
    driver.type_text(driver.panel.fill_field, "9")
    driver.drag_on_image((-4, -3), (10, 20))
    assert_bitwise_equal(driver.get_image("result"), np.pad(VALUES[0, :10, :20], [(4, 0), (3, 0)], constant_values=9))
    driver.type_text(driver.panel.fill_field, "-1")
    assert "does not fit uint16" in driver.panel.error_label.text()
    driver.select_option(driver.panel.policy, "stop")
    assert get_selection(driver) == "H=:10, W=:20"


def test_squeeze_keeps_displayed_index(driver):
    driver.type_text(driver.panel.selection_field, "D=2:9")
    driver.type_text(driver.panel.rows[0].position_field, "4")
    driver.click_widget(driver.panel.rows[0].squeeze_checkbox)
    assert (get_selection(driver), driver.document.result.layout) == ("D=4", "HW")
    driver.click_widget(driver.panel.rows[0].squeeze_checkbox)
    assert get_selection(driver) == "D=2:9"
    driver.click_widget(driver.canvas, driver.canvas.viewport.to_screen(7.5, 3.5).toPoint())
    driver.click_widget(driver.panel.rows[1].squeeze_checkbox)
    assert_bitwise_equal(driver.get_image("result"), VALUES[2:9, 7])


def test_cast_applies_to_result_preview(driver):
    driver.select_option(driver.panel.dtype, "uint8")
    assert "does not fit uint8" in driver.viewer_area.result.message.text()
    driver.select_option(driver.panel.cast, "scale")
    driver.qtbot.waitUntil(lambda: "provisional" not in driver.viewer_area.result.caption.text())
    driver.wait_until_idle()
    assert_bitwise_equal(driver.get_image("result"), np.rint(VALUES[0] / VALUES.max() * 255).astype("u1"))
    driver.type_text(driver.panel.range_field, "0, 255")
    assert_bitwise_equal(driver.get_image("result"), np.minimum(VALUES[0], 255).astype("u1"))


def test_snap_aligns_region_to_chunks(driver):
    driver.drag_on_image((18, 3), (20, 20))
    assert driver.window.cost_label.text() == "The cut decodes 6 chunks, 12.3 kB"
    driver.trigger_action("Snap to chunks")
    assert get_selection(driver) == "H=16:32, W=:32"
    driver.drag_on_image((32, 32), (39, 45))
    assert get_selection(driver) == "H=16:, W=:48"


def test_orthogonal_views_edit_cut_and_image_axes_are_selectable(driver):
    driver.press_keys("V")
    side, front = driver.viewer_area.sections
    assert_bitwise_equal(side.canvas.tiles[0].values, VALUES[:, :, 30].T)
    driver.drag_on_image((2, 10), (9, 50), front.canvas)
    driver.drag_on_image((40, 5.5), (25, 5.5), side.canvas)
    assert get_selection(driver) == "D=2:9, H=:25, W=10:50"
    driver.click_widget(side.canvas, side.canvas.viewport.to_screen(11.5, 6.5).toPoint())
    assert_bitwise_equal(driver.get_image(), VALUES[6])
    assert_bitwise_equal(front.canvas.tiles[0].values, VALUES[:, 11])
    driver.select_option(driver.viewer_area.row_axis, "0: D")
    assert_bitwise_equal(driver.get_image(), VALUES[:, 11])


def test_cut_is_preserved_when_switching_datasets(driver, tmp_path):
    driver.drag_on_image((10, 15), (30, 45))
    driver.open_source(write_hdf5(tmp_path / "other.h5", VALUES[0]))
    assert get_selection(driver) == ""
    driver.open_source(tmp_path / "in.h5")
    assert get_selection(driver) == "H=10:30, W=15:45"


def test_start_here_applies_to_focused_slider(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "other.h5", VALUES.reshape(3, 4, 40, 60), labels="TZYX"))
    slider = driver.panel.rows[1].slider
    driver.click_widget(slider, QPoint(round(slider.to_pixel_x(2.5)), slider.height() // 2))
    driver.press_keys("I")
    assert get_selection(driver) == "Z=2:"


def test_scale_range_scan_does_not_block_stepping_or_dragging(driver, read_blocker):
    driver.select_option(driver.panel.dtype, "uint8")
    read_blocker.block_reads()
    driver.select_option(driver.panel.cast, "scale")
    driver.drag_on_image((10, 15), (30, 45))
    driver.qtbot.waitUntil(read_blocker.read_started.is_set)
    driver.press_keys("Right", wait=False)
    driver.qtbot.waitUntil(lambda: driver.get_image()[0, 0] == VALUES[1, 0, 0])
    assert driver.get_image("result").shape == (20, 30)
    assert "provisional" in driver.viewer_area.result.caption.text()
    assert set(read_blocker.thread_names) == {"slabcut-scans"}


def test_shortcuts_work_after_typing_and_clicking(driver):
    row = driver.panel.rows[1]
    driver.type_text(row.stop_field, "20")
    driver.press_keys("Z", modifier=CONTROL)
    assert (row.stop_field.text(), get_selection(driver)) == ("40", "")
    driver.type_text(driver.panel.selection_field, "H=2:9")
    driver.click_widget(row.squeeze_checkbox)
    assert get_selection(driver) == "H=5"
    driver.press_keys("Space")
    assert (get_selection(driver), driver.window.playback.playing_axis) == ("H=5", 0)


def test_trim_policy_displays_trimmed_selection(driver):
    driver.select_option(driver.panel.policy, "trim")
    driver.type_text(driver.panel.rows[1].start_field, "-5")
    assert get_selection(driver) == "H=0:40"


def test_selection_with_guessed_letters_accepts_guessed_layout(driver, tmp_path):
    driver.open_source(write_hdf5(tmp_path / "other.h5", VALUES))
    driver.type_text(driver.panel.selection_field, "H=1:3")
    assert driver.panel.summary_label.text().startswith("FHW 12x2x60")
