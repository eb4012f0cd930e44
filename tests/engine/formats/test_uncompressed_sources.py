"""netCDF-3 and .npy files as sources. netCDF4-python and NumPy are the oracles."""

import os
import subprocess
import sys

import hdf5plugin
import numpy as np
import pytest

from slabcut.engine import SlabcutError, SourceChangedError, open_dataset, open_file
from support.array_files import netCDF4, write_netcdf3
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

VALUES = create_sample((4, 3, 5), "i2")


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_netcdf3_variables_equal_the_library(tmp_path, file_format):
    path = write_netcdf3(tmp_path / "in.nc", VALUES, file_format)
    with netCDF4.Dataset(path, "a") as dataset:
        dataset["data"].setncatts({"scale_factor": np.float32(0.5), "missing_value": VALUES[0, 0, 1], "units": "K"})
        dataset.createVariable("flag", "S1", ["time", "lat"])[:] = np.full((4, 3), b"x")
        dataset.createVariable("level", "f8", [])[...] = 2.5
        expected = dataset["data"][:].filled(np.nan)
        dataset.set_auto_maskandscale(False)
        stored = {name: variable[...] for name, variable in dataset.variables.items()}
    for name, values in stored.items():
        with open_dataset(path, name) as view:
            assert_bitwise_equal(view.read(), np.asarray(values))
    with open_dataset(path, "data") as view:
        assert (view.layout, view.dims, view.attrs["units"]) == ("TYX", ("time", "lat", "lon"), "K")
        assert_bitwise_equal(view.with_values("physical").read(), expected)
        assert_bitwise_equal(view.select("time.value=2001-01-03, lat.value=10:20").read(), VALUES[2, 1:])
    with open_file(path) as file:
        file.select("T=1:3").export(tmp_path / "out.h5")
    for name in ("data", "time", "flag"):
        assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", name), stored[name][1:3])


def test_importing_netcdf4_does_not_break_blosc_outputs(tmp_path):
    write_hdf5(tmp_path / "in.h5", VALUES, VALUES.shape, **hdf5plugin.Blosc())
    code = "import netCDF4, slabcut; slabcut.open_dataset('in.h5')[1:].export('out.h5', verify=True)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES[1:])


def test_only_record_variable_has_no_padding(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w", format="NETCDF3_CLASSIC") as dataset:
        dimensions = [dataset.createDimension(name, size) for name, size in (("time", None), ("x", 5))]
        dataset.createVariable("data", "i2", dimensions)[:] = VALUES[0]
    with open_dataset(tmp_path / "in.nc") as view:
        assert_bitwise_equal(view.read(), VALUES[0])


@pytest.mark.parametrize(
    "values",
    [np.asfortranarray(VALUES), VALUES.astype(">f8"), np.array(3.5), np.zeros((0, 2)), np.ones(3, "i2,f4")],
    ids=["fortran", "big-endian", "scalar", "empty", "compound"],
)
def test_npy_equals_numpy(tmp_path, values):
    np.save(tmp_path / "in.npy", values)
    with open_dataset(tmp_path / "in.npy") as view:
        assert_bitwise_equal(view.read(), values)
        if values.ndim == 3:
            assert_bitwise_equal(view[1::2, ::-1, 3].read(), values[1::2, ::-1, 3])


def test_npy_with_objects_is_rejected(tmp_path):
    np.save(tmp_path / "in.npy", np.array([{}], object))
    with pytest.raises(SlabcutError, match="pickled Python objects"):
        open_dataset(tmp_path / "in.npy")


def write_source(path, values):
    np.save(path, values) if path.suffix == ".npy" else write_netcdf3(path, values)
    return path


@pytest.mark.parametrize("name", ["in.npy", "in.nc"])
def test_truncated_file_raises(tmp_path, name):
    path = write_source(tmp_path / name, VALUES)
    for size in (path.stat().st_size - 3, 60, 9):
        os.truncate(path, size)
        with pytest.raises(SlabcutError, match=f"{name} cannot be opened: it is (truncated|a damaged)"):
            open_dataset(path)


@pytest.mark.parametrize("name", ["in.npy", "in.nc"])
def test_read_detects_a_rewritten_file(tmp_path, name):
    with open_dataset(write_source(tmp_path / name, VALUES)) as view:
        write_source(tmp_path / name, VALUES.astype("f8"))
        with pytest.raises(SourceChangedError):
            view.read()
