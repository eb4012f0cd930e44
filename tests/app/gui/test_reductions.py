"""Index lists, filters, masks, binning, resizing and projections in the window."""

import h5py
import numpy as np
import pytest

from support.helpers import assert_bitwise_equal, read_hdf5

VALUES = np.random.default_rng(0).integers(0, 100, (12, 20, 30)).astype("u2")
VALUES[[3, 4, 9]] += 500
MASK = np.zeros((20, 30), "u1")
MASK[2:5, 3:9] = 1


@pytest.fixture
def driver(driver, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        data = file.create_dataset("data", data=VALUES, chunks=(1, 20, 30), compression="gzip")
        for dimension, letter in zip(data.dims, "FHW", strict=True):
            dimension.label = letter
        file["bad"], file["key"] = MASK, np.arange(12) % 3
    driver.open_source(f"{tmp_path / 'in.h5'}::/data")
    return driver


def choose_reduction(driver, axis, label):
    """Choose `label` in the Reduce list of `axis` as a click in its popup does, skipping the items on the way."""
    combo_box = driver.panel.rows[axis].reduction.method
    combo_box.setCurrentText(label)
    combo_box.activated.emit(combo_box.currentIndex())
    driver.wait_until_idle()


def test_list_in_selection_is_displayed_edited_and_undone(driver):
    driver.type_text(driver.panel.selection_field, "F=~[4,5], W=[7,2,2]")
    assert_bitwise_equal(driver.get_image("result"), VALUES[0][:, [7, 2, 2]])
    driver.type_text(driver.panel.rows[0].stop_field, "8")
    assert driver.panel.selection_field.text() == "F=[0:4,6,7], W=[7,2,2]"
    assert driver.panel.rows[0].summary_label.text() == "6"
    driver.trigger_action("Undo")
    assert driver.document.result.shape == (10, 20, 3)


def test_columns_that_a_list_omits_are_dimmed(driver):
    driver.type_text(driver.panel.selection_field, "F=1:")  # the result pane appears, which moves the image
    colors = [driver.get_pixel_color(10, column) for column in (3, 15)]
    driver.type_text(driver.panel.selection_field, "W=[25:30,0:6]")
    assert driver.get_pixel_color(10, 3) == colors[0]
    assert driver.get_pixel_color(10, 15) < colors[1]


def test_bin_and_resize_follow_the_playhead(driver):
    choose_reduction(driver, 0, "bin sum")
    driver.type_text(driver.panel.rows[0].reduction.size_field, "5")
    driver.type_text(driver.panel.rows[0].position_field, "7")
    assert_bitwise_equal(driver.get_image("result"), VALUES[5:10].sum(0, dtype="u4"))
    assert driver.viewer_area.result.caption.text().startswith("F = 1 of 2")
    assert driver.panel.rows[0].summary_label.text() == "12 → 2"
    choose_reduction(driver, 1, "resize")
    choose_reduction(driver, 2, "resize")
    assert_bitwise_equal(driver.get_image("result"), driver.document.result[1].read())
    assert driver.document.result.shape == (2, 224, 224)


@pytest.mark.parametrize("text", ["0", "x", "-2", "13"])
def test_invalid_bin_factor_disables_export(driver, text):
    choose_reduction(driver, 0, "bin mean")
    driver.type_text(driver.panel.rows[0].reduction.size_field, text)
    assert text in driver.panel.error_label.text()
    assert not driver.panel.export_button.isEnabled()


def test_whole_recipe_matches_numpy_in_pane_export_and_copied_code(driver, tmp_path):
    driver.type_text(driver.panel.selection_field, "F=~[4], H=:10")
    driver.type_text(driver.panel.mask_field, "/bad")
    driver.type_text(driver.panel.filter_field, " MEAN>200 ")
    choose_reduction(driver, 2, "bin max")
    choose_reduction(driver, 0, "project mean")
    masked = np.ma.array(VALUES, mask=np.broadcast_to(MASK, VALUES.shape))[[3, 9], :10]
    expected = masked.reshape(2, 10, 15, 2).max(3).mean(0).astype("f4").filled(np.nan)
    np.testing.assert_array_equal(driver.get_image("result"), expected)
    driver.export_to(tmp_path / "out.h5")
    for values in (read_hdf5(tmp_path / "out.h5"), *driver.run_copied_exports()):
        np.testing.assert_array_equal(values, expected)
    cut = driver.document.state.cut
    driver.document.recipe.save(tmp_path / "recipe.json")
    driver.trigger_action("Reset the cut")
    driver.window.recipe_controller.load_recipe(str(tmp_path / "recipe.json"))
    driver.wait_until_idle()
    assert driver.document.state.cut == cut


def test_filter_that_keeps_nothing_reports_range_and_disables_export(driver):
    driver.type_text(driver.panel.filter_field, "/key > 5")
    assert "runs from 0 to 2" in driver.viewer_area.result.message.text()
    assert not driver.panel.export_button.isEnabled()


def test_projection_does_not_block_stepping_and_stays_stopped(driver, read_blocker, set_config):
    set_config(max_cached_input_bytes=0)
    read_blocker.block_reads()
    combo_box = driver.panel.rows[0].reduction.method
    combo_box.setCurrentText("project max")
    combo_box.activated.emit(combo_box.currentIndex())
    assert read_blocker.read_started.wait(10)
    driver.viewer_area.source.setFocus()
    driver.press_keys("Right", wait=False)  # the next frame has been prefetched
    driver.qtbot.waitUntil(lambda: np.array_equal(driver.get_image(), VALUES[1]))
    driver.press_keys("Escape", wait=False)
    read_blocker.unblocked.set()
    driver.press_keys("Right")
    assert driver.viewer_area.result.message.text().startswith("Stopped")
    driver.press_keys("F5")
    assert_bitwise_equal(driver.get_image("result"), VALUES.max(0))


def test_projection_fills_in_progressively(driver, tmp_path, set_config):
    set_config(progress_interval_seconds=0)
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file.create_dataset("data", data=np.ones((160, 512, 512), "u1"), chunks=(1, 512, 512))
    driver.open_source(tmp_path / "long.h5")
    updates = []
    pane = driver.viewer_area.result
    driver.window.viewer.result.updated.connect(
        lambda: updates.extend((pane.progress_bar.value(), tile.values[0, 0]) for tile in pane.canvas.tiles)
    )
    choose_reduction(driver, 0, "project sum")
    assert any(0 < percent < 100 and total < 160 for percent, total in updates)
    assert updates[-1][1] == 160


def test_projected_detector_region_is_virtual_image(driver, tmp_path):
    values = np.random.default_rng(1).integers(0, 50, (6, 7, 20, 20)).astype("u1")
    with h5py.File(tmp_path / "stem.h5", "w") as file:
        file["data"] = values
    driver.open_source(tmp_path / "stem.h5")
    choose_reduction(driver, 2, "project sum")
    choose_reduction(driver, 3, "project sum")
    driver.drag_on_image((5, 4), (15, 12))
    expected = values[:, :, 5:15, 4:12].sum((2, 3), dtype="u4")
    assert_bitwise_equal(driver.get_image("result"), expected)
    canvas = driver.viewer_area.result.canvas
    assert expected.min() <= canvas.display_style.levels[0][0] < canvas.display_style.levels[0][1] <= expected.max()
    driver.click_widget(canvas, canvas.viewport.to_screen(4.5, 2.5).toPoint())
    assert_bitwise_equal(driver.get_image(), values[4, 2])


def test_masked_pixels_are_painted_and_left_out_of_statistics(driver):
    driver.click_widget(driver.panel.details_button)
    driver.select_option(driver.panel.mask_presets, "/bad")
    colors = [driver.get_pixel_color(3, 5, pane) for pane in ("source", "result")]
    assert colors[0] == colors[1]
    assert len(set(colors[0])) > 1  # every valid value is gray
    assert driver.hover_pixel(3, 5).endswith(f"value = {VALUES[0, 3, 5]} (masked)")
    assert driver.get_statistics()[2] == f"{VALUES[0][MASK == 0].mean():.7g}"


@pytest.mark.parametrize("max_full_image_bytes", [2**27, 100])
def test_pixel_mask_of_detector_is_painted(driver, tmp_path, set_config, max_full_image_bytes):
    set_config(max_full_image_bytes=max_full_image_bytes)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["entry/data/data_000001"] = VALUES
        file["entry/instrument/detector/detectorSpecific/pixel_mask"] = MASK.astype("u4")
    driver.open_source(tmp_path / "master.h5")
    assert [len(set(driver.get_pixel_color(row, 5))) > 1 for row in (3, 10)] == [True, False]


def test_levels_of_sum_are_edited_apart_from_those_of_source(driver):
    display = driver.viewer_area.display

    def get_levels(pane):
        return driver.get_pane(pane).canvas.display_style.levels[0]

    assert not display.levels_target.isVisible()
    choose_reduction(driver, 0, "project sum")
    driver.type_text(display.high_field, "77")
    automatic_levels = get_levels("result")
    driver.select_option(display.levels_target, "of the result")
    assert float(display.high_field.text()) == pytest.approx(automatic_levels[1], rel=1e-5)
    driver.type_text(display.high_field, "9000")
    driver.type_text(driver.panel.selection_field, "H=2:")
    driver.type_text(driver.panel.filter_field, "mean > 0")
    assert (get_levels("source")[1], get_levels("result")[1], display.high_field.text()) == (77, 9000, "9000")
    driver.click_widget(display.auto_button)
    assert get_levels("source")[1] == 77
    assert get_levels("result")[1] <= VALUES.sum(0).max()
    driver.trigger_action("Reset the cut")
    assert not display.levels_target.isVisible()
    assert display.high_field.text() == "77"


@pytest.mark.parametrize("method", ["max", "mean"])
def test_overview_of_large_plane_skips_masked_pixels(driver, tmp_path, set_config, method):
    set_config(max_full_image_bytes=1000, overview_extent=16)
    values, mask = np.ones((64, 64), "u2"), np.zeros((64, 64), "u1")
    values[9, 9], values[41, 41], mask[9, 9], mask[40, 40], mask[16:32] = 5000, 17, 1, 1, 1
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file["data"], file["bad"] = values, mask
    driver.open_source(f"{tmp_path / 'large.h5'}::/data")
    driver.type_text(driver.panel.mask_field, "/bad")
    driver.select_option(driver.viewer_area.display.downsampling, method)
    tile = driver.canvas.tiles[0]
    displayed = np.where(tile.mask, np.nan, tile.values)
    assert displayed.shape == (16, 16)
    assert np.nanmax(displayed) == displayed[10, 10] == pytest.approx(17 if method == "max" else 31 / 15)
    assert np.isnan(displayed).sum() == np.isnan(displayed[4:8]).sum() == 64
