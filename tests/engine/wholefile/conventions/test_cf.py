"""Bounds, longitudes, references and summaries follow a cut, in a whole file and beside one dataset."""

import netCDF4
import numpy as np
import pytest
import xarray

from slabcut.app.main import main
from slabcut.engine import open_file
from support.climate_files import add_variable, export_file, load_dataset, write_model_output, write_ocean_output

parametrize_scopes = pytest.mark.parametrize("is_whole_file", [True, False])


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_and_load(name, is_whole_file, *options):
    """Export `in.nc`, whole or only the variable `name`, with the command-line `options`, and load the output."""
    assert main(["export", f"in.nc::/{name}", *["--whole-file"] * is_whole_file, *options, "-o", "out.nc"]) == 0
    return load_dataset("out.nc", decode_times=False)


@parametrize_scopes
def test_bounds_shift_across_the_seam_and_span_each_bin(is_whole_file):
    with netCDF4.Dataset(write_model_output("in.nc"), "a") as file:
        file["lon"].valid_min = 0.0
    actual = export_and_load("o3", is_whole_file, "--select", "lon.value=-60:30, Y=::-1", "--bin", "X=2,Y=3,T=3")
    assert (actual["lon"].values.tolist(), "valid_min" in actual["lon"].attrs) == ([-45, 15], False)
    assert actual["lon_bnds"].values.tolist() == [[-75, -15], [-15, 45]]
    assert actual["lat_bnds"].values.tolist() == [[35, 85], [-65, 25]]
    assert (actual["time"].values.tolist(), actual["time_bnds"].values.tolist()) == ([1.5], [[0, 3]])
    source = load_dataset("in.nc").isel(lon=[10, 11, 0, 1], lat=slice(None, None, -1))
    np.testing.assert_allclose(actual["ps"], source["ps"].coarsen(lon=2, lat=3, time=3, boundary="trim").mean(), 1e-6)


@parametrize_scopes
def test_reduced_axis_becomes_a_scalar_coordinate_with_bounds(is_whole_file):
    write_model_output("in.nc")
    actual = export_and_load("tas", is_whole_file, "--select", "T=1:", "--reduce", "max:T")
    assert (actual["tas"]["time"].item(), actual["time_bnds"].values.tolist()) == (2.5, [1, 4])
    assert actual.time_coverage_start == "2001-01-02T00:00:00Z"


@parametrize_scopes
def test_resized_bounds_divide_the_axis(is_whole_file):
    write_model_output("in.nc")
    actual = export_and_load("tas", is_whole_file, "--select", "X=::-1", "--resize", "X=8")
    np.testing.assert_allclose(actual["lon_bnds"], actual["lon"].values[:, None] + [-22.5, 22.5])


@parametrize_scopes
def test_binned_curvilinear_grid_averages_directions_sums_areas_and_drops_vertices(is_whole_file, capsys):
    with netCDF4.Dataset(write_ocean_output("in.nc"), "a") as file:
        file["lon"][:] = np.broadcast_to([346, 352, 358, 4, 10, 16], (5, 6))
        add_variable(file, "area", ("y", "x"), np.full((5, 6), 2.0))
        file["sst"].cell_measures = "area: area"
    actual = export_and_load("sst", is_whole_file, "--bin", "2=2")
    np.testing.assert_allclose(actual["lon"][0], [349, 1, 13])
    assert (actual["area"] == 4).all()
    assert ("lat_vertices" in actual, "bounds" in actual["lat"].attrs) == (False, False)
    assert "lat_vertices" in capsys.readouterr().err


def test_only_the_extents_of_cut_axes_change():
    with netCDF4.Dataset(write_model_output("in.nc"), "a") as file:
        file.setncatts({"geospatial_lon_min": "-15", "geospatial_lat_resolution": 1.0, "geospatial_bounds": "POLYGON"})
        file["pr"].actual_range = np.array([0.0, 9.0])
    report = export_file("in.nc", "Y=1::2", "out.nc")
    actual = load_dataset("out.nc")
    assert (actual.geospatial_lat_min, actual.geospatial_lat_max, actual.geospatial_lon_min) == (-20, 80, "-15")
    assert "/@geospatial_lat_resolution, /@geospatial_bounds" in " ".join(report.messages)
    np.testing.assert_allclose(actual["pr"].actual_range, [actual["pr"].min(), actual["pr"].max()])
    assert ["slabcut export of in.nc" in line for line in actual.history.splitlines()] == [True, False]


def test_included_variable_brings_its_description_and_excluded_names_disappear():
    with open_file(write_model_output("in.nc")) as file:
        file.include("o3").export("included.nc")
        file.exclude("height", "lat_bnds").export("excluded.nc")
    xarray.testing.assert_equal(load_dataset("included.nc"), load_dataset("in.nc").drop_vars(["tas", "pr", "height"]))
    with netCDF4.Dataset("excluded.nc") as actual:
        assert not {"coordinates", "bounds"} & {*actual["tas"].ncattrs(), *actual["lat"].ncattrs()}


def test_bounds_are_not_the_main_dataset():
    with open_file(write_ocean_output("in.nc")) as file:
        assert file.plan().main_path == "/sst"


def test_variable_with_fewer_records_than_its_dimension_has_fill_values():
    with netCDF4.Dataset(write_model_output("in.nc"), "a") as file:
        file.createVariable("late", "f4", ["time", "lat"], fill_value=-1)[:2] = 5
    export_file("in.nc", "T=1:", "out.nc", verify=True)
    xarray.testing.assert_equal(load_dataset("out.nc"), load_dataset("in.nc").isel(time=slice(1, None)))


def write_strip(longitudes):
    """Write `in.nc` with the packed `tas` on two levels and the unpacked `ps`, both along `longitudes`."""
    with netCDF4.Dataset("in.nc", "w") as file:
        for name, size in {"lev": 2, "lat": 2, "lon": len(longitudes), "nv": 2}.items():
            file.createDimension(name, size)
        add_variable(file, "lon", ["lon"], longitudes, {"units": "degrees_east", "bounds": "lon_bnds"})
        add_variable(file, "lon_bnds", ["lon", "nv"], np.add.outer(longitudes, [-5, 5]))
        values = np.arange(4 * len(longitudes), dtype="i2").reshape(2, 2, -1)
        add_variable(file, "tas", ["lev", "lat", "lon"], values, {"scale_factor": 0.5})
        add_variable(file, "ps", ["lat", "lon"], values[0] * 1.0)
        add_variable(file, "land", ["lat", "lon"], (values[0] == 0).astype("i1"))


@parametrize_scopes
def test_stored_longitudes_that_wrap_are_binned_as_directions(is_whole_file):
    write_strip([330.0, 340, 350, 0, 10, 20])
    actual = export_and_load("tas", is_whole_file, "--bin", "lon=2")
    assert actual.lon.values.tolist() == [335, 355, 375]
    assert actual.lon_bnds.values.tolist() == [[325, 345], [345, 365], [365, 385]]


@parametrize_scopes
def test_stored_values_are_reduced_if_they_are_requested(is_whole_file):
    write_strip([0.0, 10])
    actual = export_and_load("tas", is_whole_file, "--reduce", "max:lev,lat", "--values", "stored")
    assert actual.tas.values.tolist() == [6, 7]


def test_mask_applies_to_every_variable_on_its_grid():
    write_strip([0.0, 10])
    actual = export_and_load("tas", True, "--mask", "/land", "--reduce", "mean:lat,lon")
    assert (actual.tas.values.tolist(), actual.ps.item(), actual.land.item()) == ([1, 3], 2, 0.25)


def test_mask_follows_its_dimension_names_and_declares_the_fill_value():
    write_strip([0.0, 10])
    with netCDF4.Dataset("in.nc", "a") as file:
        add_variable(file, "transposed", ["lon", "lat"], np.int8([[0, 1], [0, 0]]))
    np.testing.assert_array_equal(export_and_load("ps", False, "--mask", "/transposed").ps, [[0, 1], [np.nan, 3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--filter", "/lon > 5"], "--filter-axis lon"),
        (["--include", "ps", "--dtype", "float32"], "astype follows the main dataset /tas"),
    ],
)
def test_step_that_would_miss_its_target_is_refused(options, message, capsys):
    write_strip([0.0, 10])
    assert main(["export", "in.nc::/tas", *options, "-o", "out.nc"]) == 1
    assert message in capsys.readouterr().err


def test_flags_are_resized_by_their_nearest_value():
    write_strip([0.0, 10])
    with netCDF4.Dataset("in.nc", "a") as file:
        add_variable(file, "cover", ["lon"], np.int8([1, 9]), {"flag_values": np.int8([1, 9]), "flag_meanings": "a b"})
    actual = export_and_load("cover", False, "--resize", "lon=4").cover
    assert (actual.values.tolist(), actual.flag_meanings) == ([1, 1, 9, 9], "a b")


def test_mask_with_a_leading_axis_skips_variables_of_lower_rank():
    write_strip([0.0, 10])
    with netCDF4.Dataset("in.nc", "a") as file:
        file.createDimension("record", 1)
        add_variable(file, "sea", ["record", "lat", "lon"], np.int8([[[1, 0], [0, 0]]]))
    actual = export_and_load("tas", True, "--mask", "/sea")
    assert (int(actual.tas.isnull().sum()), int(actual.ps.isnull().sum())) == (2, 0)
