"""`View.to_xarray`, the xarray backend, and lazy arrays in `from_array`. xarray's netcdf4 engine is the oracle."""

import pickle
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import dask.array
import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray as xr
import zarr

from slabcut.engine import SlabcutError, UsageError, from_array, open_dataset
from slabcut.engine.xarray_backend import SlabcutBackendEntrypoint
from support.array_files import netCDF4, write_netcdf3
from support.helpers import (
    CORPUS_DIRECTORY,
    assert_bitwise_equal,
    capture_read_paths,
    create_sample,
    requires_corpus,
    write_hdf5,
)

VALUES = create_sample((4, 6, 8), "i2")
PUBLIC_FILES = sorted(CORPUS_DIRECTORY.parent.glob("*/*.nc")) + sorted(CORPUS_DIRECTORY.parent.glob("*/*.nc4"))


@pytest.fixture(autouse=True)
def _read_small_variables_with_slabcut(set_config):
    set_config(max_library_variable_bytes=0)


@pytest.fixture
def netcdf_path(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "in.nc", "w") as dataset:
        for name, size in {"time": None, "y": 6, "x": 8, "band": 8}.items():
            dataset.createDimension(name, size)
        dataset.createVariable("time", "f8", ["time"]).setncatts({"units": "days since 2001-01-01"})
        dataset["time"][:] = np.arange(4)
        dataset.createVariable("lat", "f4", ["y", "x"])[:] = VALUES[0]
        data = dataset.createVariable("tas", "i2", ["time", "y", "x"], zlib=True, chunksizes=(2, 3, 8), fill_value=-1)
        data[:] = VALUES
        data.setncatts({"scale_factor": np.float32(0.5), "coordinates": "lat", "units": "K"})
        dataset.createVariable("short", "f4", ["time", "x"])[:2] = VALUES[0, :2]
        dataset.createVariable("band", "f4", ["x"])[:] = np.arange(8)  # named like a dimension that it does not have
        dataset.createVariable("unwritten", "i4", ["x"], zlib=True)
        dataset.createVariable("scalar", "f8", [])[...] = 2.5
        dataset.createVariable("label", str, ["y"])[:] = np.array(list("abcdef"), object)
        dataset.createGroup("a/b").createVariable("big", ">f4", ["x"], endian="big", zlib=True)[:] = np.arange(8)
    return path


def assert_engines_agree(path, open_function=xr.open_datatree, **options):
    with (
        open_function(path, engine=SlabcutBackendEntrypoint, **options) as actual,
        open_function(path, engine="netcdf4", **options) as expected,
    ):
        xr.testing.assert_identical(actual, expected)
        for node, expected_node in zip(
            getattr(actual, "subtree", [actual]), getattr(expected, "subtree", [expected]), strict=True
        ):
            for name, variable in node.variables.items():
                expected_variable = expected_node.variables[name]
                assert variable.values.dtype == expected_variable.values.dtype
                np.testing.assert_equal(variable.encoding, expected_variable.encoding)


@pytest.mark.parametrize("options", [{}, {"decode_cf": False}, {"group": "a"}, {"drop_variables": ["lat"]}])
def test_backend_equals_the_netcdf4_engine(netcdf_path, options):
    with capture_read_paths() as read_paths:
        assert_engines_agree(netcdf_path, **options)
        assert_engines_agree(netcdf_path, xr.open_dataset, **options)
    assert "per chunk" in read_paths


def test_backend_leaves_small_variables_to_the_library(netcdf_path, set_config):
    set_config(max_library_variable_bytes=VALUES.nbytes)
    with capture_read_paths() as read_paths, xr.open_dataset(netcdf_path, engine=SlabcutBackendEntrypoint) as dataset:
        read_paths.clear()
        dataset["tas"].load()
    assert not read_paths


def test_backend_reads_a_small_variable_whose_filter_the_library_lacks(netcdf_path, set_config):
    set_config(max_library_variable_bytes=VALUES.nbytes)
    with h5py.File(netcdf_path, "r+") as file:
        file.create_dataset("lzf", data=np.zeros(8), compression="lzf").dims[0].attach_scale(file["x"])
    with xr.open_dataset(netcdf_path, engine=SlabcutBackendEntrypoint) as dataset:
        assert dataset["lzf"].values.tolist() == [0] * 8


def test_backend_reads_netcdf3(tmp_path):
    assert_engines_agree(write_netcdf3(tmp_path / "in.nc", VALUES))


@requires_corpus
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("path", PUBLIC_FILES, ids=lambda path: path.name)
def test_backend_equals_the_netcdf4_engine_on_public_files(path):
    assert_engines_agree(path, decode_times=False)


@pytest.mark.parametrize(
    "indexers",
    [
        {"time": [3, 0, 0], "y": slice(None, None, -2), "x": [1, 7]},
        {"time": -1, "x": []},
        {"y": xr.DataArray([0, 5], dims="point"), "x": xr.DataArray([7, 2], dims="point")},
    ],
)
def test_backend_supports_indexing_dask_and_pickling(netcdf_path, indexers):
    with xr.open_dataset(netcdf_path, engine="netcdf4") as dataset:
        expected = dataset["tas"].isel(indexers).load()
    for chunks in (None, {}):
        with xr.open_dataset(netcdf_path, engine=SlabcutBackendEntrypoint, chunks=chunks) as dataset:
            copy = pickle.loads(pickle.dumps(dataset))
            xr.testing.assert_identical(dataset["tas"].isel(indexers), expected)
        with copy:
            xr.testing.assert_identical(copy["tas"].isel(indexers), expected)


def test_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["xarray.backends"]["slabcut"]
    assert EntryPoint("slabcut", value, "xarray.backends").load() is SlabcutBackendEntrypoint


def test_to_xarray_is_lazy_and_equals_xarray(netcdf_path):
    with xr.open_dataset(netcdf_path, engine="netcdf4") as dataset:
        expected = dataset["tas"][1:, ::2].load()
    with open_dataset(netcdf_path, "tas") as view:
        array = view[1:, ::2].with_values("physical").to_xarray()
        assert (array.name, array.attrs["units"]) == ("tas", "K")
        xr.testing.assert_equal(array.sel(time="2001-01-03"), expected.sel(time="2001-01-03"))
        xr.testing.assert_equal(array.chunk(time=1).mean("time").compute(), expected.mean("time"))
        assert view[0, 1, 2].to_xarray().item() == VALUES[0, 1, 2]
    with pytest.raises(SlabcutError, match="closed"):
        array.load()


@pytest.mark.parametrize("library", ["zarr", "dask", "xarray"])
def test_from_array_reads_only_the_selected_chunks(tmp_path, library):
    array = zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(1, 6, 8))
    (tmp_path / "in.zarr/c/3/0/0").write_bytes(b"damaged")
    array = array if library == "zarr" else dask.array.from_array(array, chunks=array.chunks)
    view = from_array(xr.DataArray(array) if library == "xarray" else array, "FHW")
    assert view.chunks == (1, 6, 8)
    assert_bitwise_equal(view[2::-1, 1::2].read(), VALUES[2::-1, 1::2])
    assert_bitwise_equal(pickle.loads(pickle.dumps(view[1])).read(), VALUES[1])


def test_from_array_protects_the_files_of_lazy_arrays(tmp_path):
    view = from_array(zarr.create_array(tmp_path / "in.zarr", name="data", data=VALUES))
    for name in ("in.zarr", "in.zarr/out.npy"):
        with pytest.raises(SlabcutError, match="is a source"):
            view.export(tmp_path / name, overwrite=True)
    view.export(tmp_path / "out.npy")
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES)) as file:
        from_array(file["data"]).export(tmp_path / "out.h5")
        with pytest.raises(SlabcutError, match="is a source"):
            from_array(file["data"]).export(tmp_path / "in.h5", overwrite=True)


def test_from_array_rejects_an_unknown_shape():
    array = dask.array.arange(5)
    with pytest.raises(UsageError, match="known shape"):
        from_array(array[array > 2])


@pytest.mark.parametrize(
    "times",
    [
        xr.date_range("2001-01-01", periods=4, freq="6h"),
        xr.date_range("2001-02-28", periods=4, calendar="360_day", use_cftime=True),
    ],
    ids=["datetime64", "cftime"],
)
def test_from_array_keeps_the_dims_and_coords_of_a_data_array(times, tmp_path):
    coords = {"time": times, "lat": ("lat", np.arange(6) * 10.0, {"units": "degrees_north", "bounds": "lat_bounds"})}
    array = xr.DataArray(VALUES, coords, ("time", "lat", "station"))
    view = pickle.loads(pickle.dumps(from_array(array)))
    assert (view.dims, view.layout) == (array.dims, "TY?")
    result, expected = view.select("T=1:3, lat.value=10:30"), array[1:3].sel(lat=slice(10, 30))
    xr.testing.assert_equal(result.to_xarray(), expected)
    result.export(tmp_path / "out.nc")
    with xr.open_dataarray(tmp_path / "out.nc") as exported:
        xr.testing.assert_equal(exported, expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a", "b"], ["a", "b"]),
        ([True, False], ["True", "False"]),
        (np.array(["2001-01-01", "NaT"], "M8[ns]"), [0, np.nan]),
        (np.array([1, 3], "m8[h]"), [1, 3]),
    ],
)
def test_from_array_converts_coordinates_to_numbers_or_labels(values, expected):
    view = from_array(xr.DataArray([1, 2], {"key": values}, "key"))
    np.testing.assert_array_equal(view.coords["key"], expected)


def test_from_array_converts_a_multi_index_to_labels():
    view = from_array(xr.DataArray(np.ones((1, 2)), dims=("y", "x")).stack(point=("y", "x")))
    assert list(view.coords["point"]) == ["(0, 0)", "(0, 1)"]


def test_from_array_replaces_the_stale_units_of_decoded_times():
    times = xr.date_range("2001-01-01", periods=2)
    array = xr.DataArray([1, 2], {"time": ("time", times, {"units": "hours since 1900-01-01"})}, "time")
    xr.testing.assert_equal(from_array(array).to_xarray(), array)


def test_layout_argument_overrides_the_dims_of_a_data_array():
    assert from_array(xr.DataArray(VALUES, dims=("time", "y", "x")), "FHW").layout == "FHW"


def test_backend_decodes_a_small_bzip2_variable_itself(tmp_path, set_config):
    """netCDF-C's filter would never return from a truncated chunk."""
    set_config(max_library_variable_bytes=VALUES.nbytes)
    with h5py.File(tmp_path / "in.nc", "w") as file:
        file.create_dataset("data", data=VALUES, **hdf5plugin.BZip2())
    with xr.open_dataset(tmp_path / "in.nc", engine=SlabcutBackendEntrypoint) as dataset, capture_read_paths() as paths:
        assert_bitwise_equal(dataset["data"].values, VALUES)
    assert "per chunk" in paths
