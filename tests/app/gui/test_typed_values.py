"""The axis rows, the selection text and the inspector, for axes with names and coordinates."""

import threading

import h5py
import numpy as np
import pytest
import xarray

from slabcut.engine import Recipe, open_dataset
from slabcut.engine.operators.recipe import Step
from support.helpers import assert_bitwise_equal, read_hdf5

VALUES = np.arange(12 * 9 * 20, dtype="f4").reshape(12, 9, 20)
TROPICAL_SUMMER = "time.value=Jun:Aug, lat.value=-30:30"


@pytest.fixture
def climate_path(tmp_path):
    coordinates = {"time": np.arange(12) * 30 + 15, "lat": np.arange(80.0, -81, -20), "lon": np.arange(20.0)}
    data = xarray.Dataset({"sst": (list(coordinates), VALUES, {"units": "K"})}, coordinates)
    data["time"].attrs["units"], data["lat"].attrs["units"] = "days since 2001-01-01", "degrees_north"
    data.to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    return tmp_path / "in.nc"


@pytest.fixture
def reader_threads(monkeypatch):
    """A set that collects the threads that read values through h5py."""
    threads, original_getitem = set(), h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda *args: threads.add(threading.current_thread()) or original_getitem(*args)
    )
    return threads


def test_selection_by_coordinate_updates_rows_and_exports(driver, climate_path, reader_threads, tmp_path):
    driver.open_source(climate_path)
    time, lat, lon = driver.panel.rows
    assert [row.name_label.text() for row in (time, lat, lon)] == ["time", "lat", "lon"]
    driver.type_text(driver.panel.selection_field, "lat=-30:30")
    assert "lat.value=-30:30" in driver.panel.error_label.text()
    driver.type_text(driver.panel.selection_field, TROPICAL_SUMMER)
    assert (lat.start_field.text(), lat.stop_field.text()) == ("3", "6")
    assert lat.summary_label.text() == "3  (20.0 to -20.0 °N)"
    assert time.summary_label.text() == "3  (2001-06-15 to 2001-08-14)"
    driver.type_text(lon.start_field, "5")
    assert driver.document.recipe == Recipe((Step.from_arguments("select", selection=f"{TROPICAL_SUMMER}, X=5:"),))
    driver.type_text(lat.stop_field, "7")
    assert driver.panel.selection_field.text() == "time.value=Jun:Aug, Y=3:7, X=5:"
    driver.type_text(driver.panel.layout_field, "")
    assert driver.panel.selection_field.text() == ":, 3:7, 5:, time.value=Jun:Aug"
    driver.export_to(tmp_path / "out.h5")
    driver.document.reset_cut()
    driver.type_text(driver.panel.selection_field, "lat.value=0")
    assert (driver.document.result.shape, driver.document.result.layout) == ((12, 20), "")
    assert reader_threads
    assert threading.main_thread() not in reader_threads
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "sst"), VALUES[5:8, 3:7, 5:])


def test_selection_by_letter_keeps_indices_when_layout_changes(driver, climate_path):
    driver.open_source(climate_path)
    driver.type_text(driver.panel.selection_field, "Y.value=0:20")
    driver.type_text(driver.panel.layout_field, "TXY")
    assert (driver.panel.selection_field.text(), driver.document.result.shape) == ("X=3:5", (12, 2, 20))


@pytest.mark.parametrize("max_cached_count", [100, 10])
def test_loaded_recipe_keeps_coordinate_selection_if_coordinates_are_cached(
    driver, climate_path, tmp_path, set_config, max_cached_count
):
    with open_dataset(climate_path) as view:
        view.select(TROPICAL_SUMMER).recipe.save(tmp_path / "r.json")
    set_config(max_cached_coordinates=max_cached_count)
    driver.open_source(climate_path)
    driver.window.recipe_controller.load_recipe(str(tmp_path / "r.json"))
    driver.wait_until_idle()
    if max_cached_count == 100:
        assert (driver.panel.selection_field.text(), driver.document.state.cut.extra_steps) == (TROPICAL_SUMMER, ())
    else:
        assert "Select by index" in driver.window.banner.label.text()
        driver.type_text(driver.panel.selection_field, TROPICAL_SUMMER)
        assert "Select by index" in driver.panel.error_label.text()


def test_inspector_displays_layout_origin_and_coordinates(driver, climate_path):
    driver.open_source(climate_path)
    inspector = driver.window.inspector
    items = map(inspector.topLevelItem, range(inspector.topLevelItemCount()))
    rows = {item.text(0): item.text(1) for item in items}
    assert (rows["layout"], rows["units"]) == ("TYX, from dimension scales", "K")
    assert rows["axis 1 (Y)"] == "lat, 80.0 to -80.0 degrees_north, step -20 degrees_north"


def test_centered_crop_stays_relative_until_edited(driver, climate_path):
    driver.open_source(climate_path)
    driver.type_text(driver.panel.selection_field, "y=centre:4, x=center:50%")
    assert driver.document.recipe == Recipe((Step.from_arguments("select", selection="Y=center:4, X=center:50%"),))
    assert_bitwise_equal(driver.document.result.read(), VALUES[:, 2:6, 5:15])
    driver.type_text(driver.panel.rows[1].start_field, "1")
    assert driver.panel.selection_field.text() == "Y=1:6, X=center:50%"
