"""Statistics, levels and the profile use physical units and name the indices that they cover."""

import h5py
import imagecodecs
import numpy as np
import pytest

from support.helpers import assert_bitwise_equal, read_hdf5, write_hdf5

RAMP = np.arange(600).reshape(20, 30)


def write_with_attributes(path, values, labels="", **attributes):
    with h5py.File(write_hdf5(path, values, labels=labels), "r+") as file:
        file["data"].attrs.update(attributes)
    return path


def show_profile(driver):
    """Open the profile, and return its caption once it is complete."""
    driver.press_keys("P")
    driver.qtbot.waitUntil(lambda: "mean" in driver.viewer_area.profile.caption.text())
    return driver.viewer_area.profile.caption.text()


def get_numeric_statistics(driver):
    return [float(text) for text in driver.get_statistics()]


@pytest.mark.parametrize("factor", [0.01, -0.01])
def test_packed_temperature_is_displayed_in_kelvin(driver, tmp_path, factor):
    packed = np.stack([RAMP - 1500, RAMP - 1000]).astype("i2")
    packed[:, 0], packed[:, 1] = -32767, 30000
    kelvin = packed[:, 2:] * factor + 290
    attributes = {"scale_factor": factor, "add_offset": 290.0, "valid_max": np.int16(20000), "units": "K"}
    driver.open_source(write_with_attributes(tmp_path / "in.h5", packed, **attributes))
    assert get_numeric_statistics(driver) == pytest.approx([kelvin[0].min(), kelvin[0].max(), kelvin[0].mean()])
    assert driver.viewer_area.display.coverage.text() == "F = 0, in K"
    assert driver.viewer_area.display.excluded_label.text().startswith("Without 60 values")
    assert driver.canvas.display_style.levels[0] == pytest.approx((kelvin[0].min(), kelvin[0].max()), abs=0.02)
    assert (driver.get_pixel_color(18, 5) > driver.get_pixel_color(4, 5)) == (factor > 0)
    assert driver.get_pixel_color(0, 5) == driver.get_pixel_color(1, 5) == (0x3B, 0x4A, 0x63)
    assert show_profile(driver).endswith(f"mean {kelvin.mean():.7g}")
    assert driver.viewer_area.profile.plot.curve.y == pytest.approx(kelvin.mean(axis=(1, 2)))
    driver.type_text(driver.viewer_area.display.low_field, f"{kelvin[0].mean():.6g}")
    cold_row = 4 if factor > 0 else 18
    assert driver.get_pixel_color(cold_row, 5) == driver.get_pixel_color(cold_row, 5, "result") == (0, 0, 0)


def test_per_pixel_offsets_apply_to_image_statistics_and_png(driver, tmp_path):
    counts = np.full((2, 20, 30), 1000, "u2")
    with h5py.File(tmp_path / "in.nxs", "w") as file:
        group = file.create_group("data")
        group.attrs.update(NX_class="NXdata", signal="data")
        group.update(data=counts, data_offset=RAMP - 1000.0, data_scaling_factor=0.5)
    driver.open_source(f"{tmp_path}/in.nxs::/data/data")
    assert_bitwise_equal(driver.get_image(), RAMP / 2)
    assert get_numeric_statistics(driver) == [0, 299.5, 149.75]
    assert driver.hover_pixel(1, 0).endswith("value = 15.0 (physical)")
    assert show_profile(driver).endswith("mean 149.75")
    driver.export_to("out.png")
    pixels = imagecodecs.png_decode((tmp_path / "out_frames" / "0000.png").read_bytes())
    assert (pixels[0, 0, 0], pixels[-1, -1, 0]) == (0, 255)


def test_statistics_are_labeled_as_stored_when_scaling_is_invalid(driver, tmp_path):
    driver.open_source(write_with_attributes(tmp_path / "in.h5", RAMP, scale_factor=[1.0, 2.0], units="K"))
    assert get_numeric_statistics(driver) == [0, 599, 299.5]
    assert driver.viewer_area.display.coverage.text() == "in stored values"


def test_export_dialog_offers_nan_for_unscaled_missing_values(driver, tmp_path):
    driver.open_source(write_with_attributes(tmp_path / "in.h5", RAMP.astype("f4"), missing_value=np.float32(7)))
    dialog = driver.open_export_dialog("out.h5")
    assert dialog.values.isVisible()
    driver.select_option(dialog.values, "physical, with NaN for missing")
    driver.click_widget(dialog.confirm_button)
    np.testing.assert_array_equal(read_hdf5("out.h5"), np.where(RAMP == 7, np.nan, RAMP))


def test_profile_of_volume_series_names_depth_index(driver, tmp_path):
    values = RAMP + 1000 * np.arange(6).reshape(2, 3, 1, 1)
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, labels="TZYX"))
    driver.document.set_position(1, 2)
    caption = show_profile(driver)
    assert caption.endswith(f"over all T for Z = 2: min 2000, max 5599, mean {values[:, 2].mean():.7g}")
    assert driver.viewer_area.display.coverage.text() == "T = 0, Z = 2"


def test_overlay_statistics_cover_current_channel(driver, tmp_path):
    values = RAMP + 1000 * np.arange(3).reshape(3, 1, 1)
    driver.open_source(write_hdf5(tmp_path / "in.h5", values, labels="CYX"))
    display = driver.viewer_area.display
    driver.select_option(display.channel_mode, "overlay")
    for channel in (0, 2):
        driver.document.set_position(0, channel)
        driver.wait_until_idle()
        assert get_numeric_statistics(driver) == [values[channel].min(), values[channel].max(), values[channel].mean()]
        assert (display.title.text(), display.coverage.text()) == (f"Levels, C {channel}", f"C = {channel}")
    driver.select_option(display.channel_mode, "RGB")
    assert get_numeric_statistics(driver) == [0, 2599, values.mean()]
    assert display.coverage.text() == "all channels"
