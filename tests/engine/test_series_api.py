"""Files joined along an axis equal xarray's concatenation, and files that do not fit are refused."""

import gc
import os
import pickle
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr

from slabcut.app.main import main
from slabcut.engine import (
    Recipe,
    SlabcutError,
    SourceChangedError,
    export_many,
    from_array,
    open_dataset,
    open_file_series,
    open_series,
    series_api,
)
from support.climate_files import load_dataset, write_model_output
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5
from support.whole_files import write_eiger_run


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def months():
    """Three monthly files whose names are not in the order of their times."""
    return [write_model_output(f"{name}.nc", month) for name, month in {"jan": 1, "feb": 2, "mar": 3}.items()]


def concatenate_with_xarray(paths):
    datasets = list(map(load_dataset, paths))
    return xarray.concat(datasets, "time", data_vars="minimal", coords="minimal", compat="equals")


@pytest.mark.parametrize("output", ["out.nc", "out.zarr", "out.h5"])
def test_whole_files_get_one_continuous_axis(months, output):
    with open_file_series("???.nc", "time") as series:
        report = series.export(output, verify=True)
    actual, expected = load_dataset(output), concatenate_with_xarray(months)
    xarray.testing.assert_equal(actual, expected)
    assert actual["time"].encoding["units"] == "days since 2001-01-01"
    assert list(actual["tas"].actual_range) == [expected["tas"].min(), expected["tas"].max()]
    assert (actual.time_coverage_start, actual.title) == ("2001-01-01T00:00:00Z", "Modèle")
    assert not any("Dropped" in message for message in report.losses)


def test_climate_job_equals_xarray():
    paths = [write_model_output(f"tas_2001{month:02}.nc", month) for month in range(1, 13)]
    selection = "lat.value=30:70, lon.value=-40:40, time.value=Dec:Feb"
    command = ["export", "tas_2001*.nc", "--concat", "time", "--select", selection, "--reduce", "mean:T"]
    assert main([*command, "-o", "mean.nc", "--verify"]) == 0
    year = concatenate_with_xarray(paths)
    year = year.assign_coords(lon=(year["lon"] + 180) % 360 - 180).sortby("lon")
    winter = year.sel(lat=slice(30, 70), lon=slice(-40, 40), time=year["time"].dt.season == "DJF")
    actual = load_dataset("mean.nc")
    for name in ("tas", "pr", "ps", "o3"):
        xarray.testing.assert_allclose(actual[name].drop_vars("time"), winter[name].mean("time"), rtol=1e-6)
        assert "time: mean" in actual[name].cell_methods
    assert actual["lon_bnds"].values.tolist() == [[-45, -15], [-15, 15], [15, 45]]
    np.testing.assert_array_equal(actual["time_bnds"], np.array(["2001-01-01", "2001-12-05"], "M8[ns]"))
    assert actual["tas"].actual_range.tolist() == [actual["tas"].min(), actual["tas"].max()]
    assert (actual.geospatial_lon_min, actual.geospatial_lon_max, actual.geospatial_lat_max) == (-30, 30, 55)


def test_one_dataset_is_a_picklable_view_with_its_bounds(months):
    expected = concatenate_with_xarray(months).isel(time=slice(10, 1, -3))
    with open_series([f"{path}::/tas" for path in reversed(months)], "T") as series:
        view = series[10:1:-3]
        view.export("out.h5")
        with pickle.loads(pickle.dumps(view)) as copy:
            assert_bitwise_equal(copy.read(), expected["tas"].values)
        write_model_output("new.nc", 4)
        os.replace("new.nc", "mar.nc")
        with pytest.raises(SourceChangedError):
            view.read()
    xarray.testing.assert_equal(load_dataset("out.h5")["time_bnds"].variable, expected["time_bnds"].variable)


def test_integer_times_in_different_units_stay_exact():
    for name, units, times in (("a", "hours since 2001-01-01", [0, 6]), ("b", "days since 2001-01-02", [0, 1])):
        data = xarray.Dataset({"rain": ("time", [1.0, 2])}, {"time": ("time", np.array(times, "i4"), {"units": units})})
        data.assign_attrs(tracking_id=name).to_netcdf(f"{name}.nc")
    with open_file_series(["b.nc", "a.nc"], "time") as series:
        assert "/@tracking_id" in " ".join(series.export("out.h5").losses)
    assert_bitwise_equal(read_hdf5("out.h5", "time"), np.array([0, 6, 24, 48]))


def test_differently_packed_files_need_physical_values(capsys):
    paths = [write_model_output(f"month_{month}.nc", month, scale_factor=month / 100) for month in (1, 2)]
    command = ["export", "month_*.nc", "--concat", "time", "-o", "month_all.nc", "--overwrite"]
    assert main(command) == 1
    assert "/pr is packed differently in month_1.nc and month_2.nc" in capsys.readouterr().err
    with open_file_series(paths, "time") as series:
        series.exclude("pr").export("month_all.nc")
    assert main([*command, "--values", "physical"]) == 0  # the pattern now matches the output too
    xarray.testing.assert_equal(load_dataset("month_all.nc"), concatenate_with_xarray(paths))
    with open_file_series(paths, "time", values="physical") as series:
        np.testing.assert_array_equal(series["/pr"].read(), concatenate_with_xarray(paths)["pr"])
    assert main([*command, "--values", "physical", "--skip-existing"]) == 0
    assert "skipped as done" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file["time"].setncattr("units", "days since 2001-01-04"), "jan.nc and feb.nc overlap in time"),
        (lambda file: file["time"].setncattr("calendar", "360_day"), "time has the calendar"),
        (lambda file: file["time"].__setitem__(2, 0), "time in feb.nc are not strictly ascending"),
        (lambda file: file["lat"].__setitem__(0, -61), "/lat differs between jan.nc and feb.nc"),
        (lambda file: file["b"].__setitem__(0, 0.7), "/b differs between jan.nc and feb.nc"),
        (lambda file: file["tas"].setncattr("units", "degC"), "/tas has the units 'K' in jan.nc and 'degC'"),
        (lambda file: file.createVariable("hus", "f4", ["time"]), "jan.nc lacks /hus"),
    ],
)
def test_files_that_disagree_are_refused(edit, message):
    paths = [write_model_output("jan.nc", 1), write_model_output("feb.nc", 2)]
    with netCDF4.Dataset("feb.nc", "a") as file:
        edit(file)
    with pytest.raises(SlabcutError, match=message), open_file_series(paths, "time") as series:
        series.export("out.nc")


def test_axis_without_coordinates_keeps_the_order_of_the_sources(capsys):
    parts = [create_sample((2, extent, 4), seed=extent) for extent in (1, 3, 2)]
    for number, values in zip((1, 2, 10), parts, strict=True):
        write_hdf5(f"run_{number}.h5", values)
    assert main(["export", "run_*.h5", "--layout", "FHW", "--concat", "H", "-o", "all.npy"]) == 0
    assert_bitwise_equal(np.load("all.npy"), np.concatenate(parts, axis=1))
    assert main(["export", "run_*.h5", "--concat", "0", "-o", "bad.npy"]) == 1
    assert "/data is 2x3x4 in run_2.h5; to be joined it must be 2x1x4" in capsys.readouterr().err
    assert main(["export", "run_*.h5", "--concat", "0", "--stack", "-o", "bad.npy"]) == 2


@pytest.mark.parametrize("open_function", [open_series, open_file_series])
def test_saved_recipe_joins_the_files_again(open_function, capsys):
    paths = [write_model_output(f"month_{month}.nc", month, scale_factor=month / 100) for month in (2, 1)]
    with open_function("month_?.nc::/pr", "time", values="physical") as series:
        series.reduce("mean", axis_names="T").recipe.save("mean.json")
    expected = concatenate_with_xarray(paths)["pr"].mean("time")
    assert main(["export", "month_?.nc::/pr", "--recipe", "mean.json", "-o", "command.nc"]) == 0
    for status in ("written", "skipped"):
        report = export_many("month_?.nc::/pr", "python.nc", "mean.json", skip_existing=True)
        assert [outcome.status for outcome in report.outcomes] == [status] * 2
    for output in ("command.nc", "python.nc"):
        np.testing.assert_allclose(load_dataset(output)["pr"], expected, rtol=1e-6)
    with pytest.raises(SlabcutError, match="concat writes one output"):
        export_many("month_?.nc::/pr", "{stem}_mean.nc", "mean.json")


def test_concat_option_is_saved_and_replaces_the_step_of_a_recipe():
    for number in (1, 2):
        write_hdf5(f"run_{number}.h5", np.full((2, 3), number))
    assert main(["export", "run_*.h5", "--concat", "0", "--save-recipe", "rows.json"]) == 0
    assert Recipe.load("rows.json").concat_axis == 0
    assert main(["export", "run_*.h5", "--recipe", "rows.json", "--concat", "1", "-o", "columns.npy"]) == 0
    assert np.load("columns.npy").tolist() == [[1, 1, 1, 2, 2, 2]] * 2
    for arguments in ("", ', "axis": " "', ', "axis": -1', ', "axis": [0]'):
        with pytest.raises(SlabcutError, match="along which to join"):
            Recipe.from_json(f'{{"slabcut_recipe": 1, "steps": [{{"op": "concat"{arguments}}}]}}')


def test_member_cache_is_used_until_a_file_changes(months, monkeypatch):
    paths = tuple(Path(path).absolute() for path in months)
    request = series_api.SeriesRequest(paths, "/tas", "time", False, None, False, False, member_cache={})
    request.open_file("cpu").close()
    with monkeypatch.context() as patch:
        patch.delattr(series_api, "summarize_member")
        view = request.open_dataset("cpu")
    with view:
        assert view.shape == concatenate_with_xarray(months)["tas"].shape
        with netCDF4.Dataset("mar.nc", "a") as file:
            file["lat"][0] += 1
        with pytest.raises(SourceChangedError):
            view.export("out.npy")
    with pytest.raises(SlabcutError, match="lat differs"):
        request.open_file("cpu")


@pytest.mark.parametrize("is_virtual", [False, True])
def test_eiger_runs_are_joined_with_all_of_their_parts(tmp_path, is_virtual):
    runs = [write_eiger_run(tmp_path / name, is_virtual=is_virtual) for name in ("first", "second")]
    paths, expected = [path for path, _ in runs], np.concatenate([frames for _, frames in runs])
    with h5py.File(paths[1], "r+") as file:
        file["/entry/sample/transformations/omega"][:] += 90
    with open_series(paths, "F") as view:
        assert_bitwise_equal(view.read(), expected)
    with open_file_series(paths, "F") as series:
        series.export("out.nxs", verify=True)
    with open_dataset("out.nxs") as view:
        assert_bitwise_equal(view.read(), expected)
    assert len(read_hdf5("out.nxs", "/entry/monitor/data")) == len(expected)


def test_series_keeps_few_virtual_datasets_open():
    paths, values = [f"run_{index}.h5" for index in range(12)], create_sample((2, 5))
    for path in paths:
        layout = h5py.VirtualLayout(values.shape, values.dtype)
        layout[:] = h5py.VirtualSource(write_hdf5(Path(f"frames_{path}"), values), "data", values.shape)
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("data", layout)
    with open_series(paths, 0) as view:
        gc.collect()
        initial_count = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET)
        assert_bitwise_equal(view.read(), np.concatenate([values] * len(paths)))
        gc.collect()
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET) - initial_count < len(paths)


def create_ragged_array(*rows):
    return np.array([np.array(row, "i4") for row in rows], h5py.vlen_dtype("i4"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (create_ragged_array([1, 2], [3, 4, 5]), create_ragged_array([1, 2], [3, 4, 6])),
        (np.array([(1, np.nan)] * 3, [("a", "i4"), ("b", "f4")]), np.zeros(3, [("a", "i4"), ("c", "f4")])),
        (np.zeros(3, "f4"), np.zeros(3, [("a", "f4")])),
        (np.void(b"abc"), np.void(b"abcd")),
    ],
    ids=["variable-length", "other fields", "number and compound", "opaque"],
)
def test_arrays_without_the_joined_axis_are_compared_in_any_dtype(first, second):
    frames = create_sample((2, 8, 9))
    for name, values in {"a.h5": first, "b.h5": first, "c.h5": second}.items():
        with h5py.File(name, "w") as file:
            file.update({"data": frames, "settings": values})
    with open_series("?.h5", 0, "/data") as view:
        assert_bitwise_equal(view.read(), np.concatenate([frames] * 3))
    with open_file_series("[ab].h5", 0, "/data") as file:
        assert file["/settings"].shape == first.shape
    with open_file_series("?.h5", 0, "/data") as file, pytest.raises(SlabcutError, match="/settings differs"):
        file.export("joined.h5")


def test_series_of_zarr_stores_whose_root_is_an_array():
    values = create_sample((4, 5))
    for index in range(2):
        zarr.create_array(f"{index}.zarr", data=values[2 * index : 2 * index + 2])
    with open_series("?.zarr", 0) as view:
        assert_bitwise_equal(view.read(), values)


def test_file_series_joins_the_coordinates_in_ome_metadata():
    times = ("time", np.arange(4.0), {"units": "s"})
    array = xarray.DataArray(create_sample((4, 5, 6)), {"time": times}, ("time", "y", "x"))
    for index in range(2):
        from_array(array[2 * index : 2 * index + 2]).export(f"{index}.ome.tif")
    with open_file_series("?.ome.tif", "time") as file:
        np.testing.assert_array_equal(file["/time"].read(), array.time)


def test_series_of_matlab_pairs_is_complex_as_each_file_is():
    values = np.arange(12.0).reshape(4, 3) * (1 + 2j)
    for index in range(2):
        write_hdf5(Path(f"{index}.h5"), values[2 * index : 2 * index + 2].view([("real", "f8"), ("imag", "f8")]))
    with open_series("?.h5", 0) as view:
        assert_bitwise_equal(view.read(), values)


def test_series_of_packed_frames_is_refused():
    for index in range(2):
        from_array(create_sample((2, 5, 6)), "FHW").export(f"{index}.h5", packed="lz4")
    with pytest.raises(SlabcutError, match=r"0\.h5 has packed frames"):
        open_series("?.h5", 0)
