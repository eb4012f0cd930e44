"""Axis coordinates in the readout, the captions, and the image's aspect ratio and orientation."""

import h5py
import imagecodecs
import numpy as np
import pytest
import xarray
from PySide6.QtCore import Qt

RAMP = np.arange(20 * 30, dtype="f4").reshape(20, 30)


@pytest.fixture
def climate_path(tmp_path):
    scales = {
        "time": (np.arange(2.0), "days since 2001-06-14"),
        "lat": (np.arange(20.0) * 4 - 40, "degrees_north"),
        "lon": (np.arange(30.0) * 2, "degrees_east"),
    }
    with h5py.File(tmp_path / "in.nc", "w") as file:
        file["temperature"] = [RAMP, RAMP]
        for axis, (name, (values, units)) in zip(file["temperature"].dims, scales.items(), strict=True):
            file[name] = values
            file[name].attrs["units"] = units
            file[name].make_scale(name)
            axis.attach_scale(file[name])
    return tmp_path / "in.nc"


def test_coordinate_in_start_field_suggests_valid_selection(driver, climate_path):
    driver.open_source(climate_path)
    driver.type_text(driver.panel.rows[1].start_field, "30S")
    example = driver.panel.error_label.text().partition("Enter coordinates in Selection, as in ")[2].rstrip(".")
    driver.type_text(driver.panel.selection_field, example)
    assert driver.document.result.shape == (2, 11, 30)


def test_readout_and_caption_include_coordinates(driver, climate_path):
    driver.open_source(climate_path)
    driver.press_keys("Right")
    assert driver.viewer_area.source.caption.text() == "T = 1 (2001-06-15)"
    assert driver.hover_pixel(3, 11) == "Y = 3 (-28.0 °N)   X = 11 (22.0 °E)   value = 101.0"
    driver.type_text(driver.panel.selection_field, "Y=5:, X=10::2")
    assert driver.viewer_area.result.caption.text() == "T = 1 of 2 (2001-06-15)"
    result_canvas = driver.viewer_area.result.canvas
    driver.qtbot.mouseMove(result_canvas, result_canvas.viewport.to_screen(0.5, 1.5).toPoint())
    assert driver.window.readout_label.text() == "Y = 0 (-20.0 °N)   X = 1 (24.0 °E)   value = 162.0"
    scales = [canvas.viewport.scale for canvas in (driver.canvas, result_canvas)]
    assert [height / width for height, width in scales] == pytest.approx([2, 1])


def is_brighter_at_top(canvas):
    image, middle = canvas.grab().toImage(), canvas.rect().center()
    upper, lower = (image.pixelColor(middle.x(), middle.y() + shift).lightness() for shift in (-40, 40))
    return upper > lower


def test_map_is_displayed_cut_and_rendered_with_north_at_top(driver, climate_path):
    driver.open_source(climate_path)
    assert is_brighter_at_top(driver.canvas)
    driver.drag_on_image((5, 3), (12, 20))
    driver.drag_on_image((12, 10), (15, 10))
    driver.press_keys("Up", modifier=Qt.KeyboardModifier.ShiftModifier)
    assert driver.panel.selection_field.text() == "Y=6:16, X=3:20"
    driver.type_text(driver.panel.selection_field, "T=0")
    driver.export_to("map.png")
    image = imagecodecs.imread("map.png")
    assert image[0].min() > image[-1].max()
    driver.type_text(driver.panel.selection_field, "Y=::-1")
    assert is_brighter_at_top(driver.viewer_area.result.canvas)
    driver.select_option(driver.viewer_area.display.row_direction, "downwards")
    assert not is_brighter_at_top(driver.canvas)


def test_keeps_has_the_coordinates_of_the_result_without_float_noise(driver):
    latitudes = np.linspace(-88.57216851400727, 88.57216851400727, 96)
    coordinates = {
        "time": ("time", np.arange(365), {"units": "days since 2019-01-01"}),
        "lat": ("lat", latitudes, {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0, 360, 9.375)[:38], {"units": "degrees_east"}),
    }
    values = np.broadcast_to(latitudes[:, None], (365, 96, 38))
    xarray.Dataset({"tas": (tuple(coordinates), values)}, coordinates).to_netcdf("year.nc")
    driver.open_source("year.nc")
    driver.type_text(driver.panel.selection_field, "time.value=Dec:Feb, lat.value=30:70, lon.value=-20:40")
    assert [row.summary_label.text() for row in driver.panel.rows] == [
        "90  (2019-01-01 to 2019-12-31, with gaps)",
        "22  (30.77 to 69.93 °N)",
        "6  (-13.125 to 37.5 °E)",
    ]
