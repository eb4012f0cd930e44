"""One dataset as netCDF-4 has its name and all that describes it, in types that netCDF has."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray

from slabcut.app.main import main
from slabcut.engine import SlabcutError, from_array, open_dataset
from support.climate_files import load_dataset, requires_nco, run_nco, write_model_output, write_ocean_output
from support.helpers import assert_raises_without_changes, write_hdf5


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_named_variable_keeps_its_description_and_updates_summaries():
    with open_dataset(write_model_output("in.nc"), "tas") as view:
        report = view.select("T=1:3, Y=2:5").export("out.nc", verify=True)
    expected = load_dataset("in.nc").isel(time=slice(1, 3), lat=slice(2, 5)).drop_vars(["o3", "pr", "ps", "b", "lev"])
    actual = load_dataset("out.nc")
    xarray.testing.assert_equal(actual, expected)
    assert (report.dropped, actual.encoding["unlimited_dims"], actual.title) == ((), {"time"}, "Modèle")
    assert actual["tas"].actual_range.tolist() == [expected["tas"].min(), expected["tas"].max()]
    assert actual["lat"].actual_range.tolist() == [actual.geospatial_lat_min, actual.geospatial_lat_max] == [20, 55]
    assert actual.time_coverage_start == "2001-01-02T00:00:00Z"
    assert ["slabcut export of in.nc::/tas" in line for line in actual.history.splitlines()] == [True, False]


def test_ancillary_variables_and_labels_are_kept():
    assert main(["export", f"{write_ocean_output('in.nc')}::/sst", "--select", "1:, 2", "-o", "out.nc"]) == 0
    xarray.testing.assert_equal(load_dataset("out.nc"), load_dataset("in.nc").isel(member=slice(1, None), y=2))


@requires_nco
def test_nco_averages_a_named_variable():
    assert main(["export", f"{write_model_output('in.nc')}::/o3", "--select", "T=1:", "-o", "out.nc"]) == 0
    run_nco("ncra", "out.nc", "mean.nc")
    np.testing.assert_allclose(load_dataset("mean.nc")["o3"][0], load_dataset("in.nc")["o3"][1:].mean("time"), 1e-6)


@pytest.mark.parametrize(
    ("values", "expected_dtype"),
    [
        (np.array([0.1, np.inf], "f2"), "f4"),
        (np.array([True, False]), "?"),
        (np.array([0, 255], "u1"), "u1"),
        (np.array([1, -2], ">i4"), "i4"),
        (np.array([1 + 2j]), "c16"),
        (np.array(2.5), "f8"),
        (np.zeros((0, 3), "i2"), "i2"),
    ],
)
def test_values_are_converted_without_loss(values, expected_dtype):
    from_array(values).export("out.nc", verify=True)
    actual = load_dataset("out.nc", auto_complex=True)["data"].values
    np.testing.assert_array_equal(actual, values.astype(expected_dtype), strict=True)


def test_attributes_are_converted_without_loss():
    write_hdf5("in.h5", np.ones(3, "f2"))
    with h5py.File("in.h5", "r+") as file:
        file["data"].attrs.update(matrix=np.eye(2), flag=True, half=np.float16(0.1), empty="", names=["a", "é"])
        file["data"].attrs["_FillValue"] = -9999.9
    assert main(["export", "in.h5", "-o", "out.nc"]) == 0
    with netCDF4.Dataset("out.nc") as file:
        variable = file["data"]
        np.testing.assert_array_equal(variable.matrix.reshape(variable.matrix_shape), np.eye(2))
        assert (variable.flag, variable.half, variable.empty, variable.names) == (1, np.float16(0.1), "", ["a", "é"])
        assert (variable._FillValue, variable._FillValue.dtype) == (np.float16(-9999.9), np.float32)


def test_values_and_attributes_without_a_netcdf_type_are_refused(tmp_path):
    write_hdf5("in.h5", np.ones(3))
    with h5py.File("in.h5", "r+") as file:
        file["data"].attrs["gain"] = 1j
    with open_dataset("in.h5") as view, assert_raises_without_changes(tmp_path, SlabcutError, "attribute gain"):
        view.export("out.nc", dry_run=True)
    for values, message in ((np.ones(2, np.longdouble), "no type for"), (np.array([b"a\0b"]), "null byte")):
        with assert_raises_without_changes(tmp_path, SlabcutError, message):
            from_array(values).export("out.nc")
