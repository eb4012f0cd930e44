"""An export of one dataset keeps the variables that describe it, shares identical ones, and reports the rest."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray

from slabcut.app.main import main
from slabcut.engine import export_many, open_dataset
from support.climate_files import load_dataset, write_model_output, write_ocean_output
from support.helpers import write_hdf5

parametrize_suffixes = pytest.mark.parametrize("suffix", [".h5", ".zarr"])


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_variable(source, selection, output, **options):
    with open_dataset(source) as view:
        return view.select(selection).export(output, **options)


@parametrize_suffixes
def test_bounds_and_formula_terms_follow_the_cut(suffix):
    write_model_output("in.nc")
    with open_dataset("in.nc::/o3") as view:
        view[1:3, 1:, ::-2, 4].transpose("YZT").export(f"out{suffix}")
    expected = load_dataset("in.nc").isel(time=slice(1, 3), lev=slice(1, None), lat=slice(None, None, -2), lon=4)
    expected = expected.drop_vars(["tas", "pr", "height"]).rename(o3="data").transpose("lat", "lev", "time", "bnds")
    actual = load_dataset(f"out{suffix}")
    xarray.testing.assert_equal(actual, expected)
    assert (actual["lat"].attrs["bounds"], actual["lev"].attrs["formula_terms"]) == ("lat_bnds", "b: b ps: ps")


@parametrize_suffixes
def test_curvilinear_coordinates_and_labels_follow_the_cut(suffix):
    report = export_variable(f"{write_ocean_output('in.nc')}::/sst", "1:, 1:4, ::2", f"out{suffix}")
    expected = load_dataset("in.nc").isel(member=slice(1, None), y=slice(1, 4), x=slice(None, None, 2))
    actual = load_dataset(f"out{suffix}")
    assert np.array(actual["code"].values.tolist(), "U5").tolist() == ["r2i10", "r3"]
    xarray.testing.assert_equal(actual.drop_vars("code"), expected.drop_vars(["quality", "code"]).rename(sst="data"))
    assert report.dropped == ("ancillary_variables", "quality")


def test_references_are_resolved_in_ancestor_groups():
    export_variable(f"{write_ocean_output('in.nc')}::/ice/thickness", "2:", "out.h5")
    np.testing.assert_array_equal(load_dataset("out.h5")["data"]["lat"], load_dataset("in.nc")["lat"][2:])


def test_bounds_of_an_unnamed_or_padded_axis_are_dropped_and_reported():
    write_model_output("in.nc")
    assert {"bounds", "lon_bnds"} <= set(export_variable("in.nc::/lon", "2:", "lon.h5").dropped)
    with open_dataset("in.nc::/tas") as view:
        report = view.slice(axes=2, start=-1, out_of_bounds_policy="pad").export("padded.h5")
    assert {"lon:bounds", "lon_bnds"} <= set(report.dropped)
    assert {"lat_bnds", "lon_bnds"} & set(load_dataset("padded.h5").variables) == {"lat_bnds"}


def test_command_reports_dropped_metadata(capsys):
    write_model_output("in.nc")
    for options in (["--dry-run"], []):
        assert main(["export", "in.nc::/tas", "--select", "1:", "-o", "out.h5", *options]) == 0
        assert "does not keep: actual_range, global attributes." in capsys.readouterr().err
    assert load_dataset("out.h5")["data"].attrs["slabcut_dropped"] == "actual_range, global attributes"
    assert {"units", "lat", "lat_bnds", "height"} <= set(export_variable("in.nc::/tas", ":", "out.npy").dropped)


@parametrize_suffixes
@pytest.mark.parametrize("is_batch", [False, True])
def test_identical_coordinates_are_shared(suffix, is_batch):
    write_model_output("in.nc")
    if is_batch:
        export_many(["in.nc::/tas", "in.nc::/pr"], f"out{suffix}::/{{dataset}}", workers=0)
    else:
        for name in ("tas", "pr"):
            export_variable(f"in.nc::/{name}", ":", f"out{suffix}::/{name}")
    expected = load_dataset("in.nc").drop_vars(["o3", "lev", "b", "ps"])
    xarray.testing.assert_equal(load_dataset(f"out{suffix}"), expected)

    export_variable("in.nc::/tas", "2:", f"out{suffix}::/tas", overwrite=True)
    export_variable("in.nc::/ps", "2:", f"out{suffix}::/ps")
    actual = load_dataset(f"out{suffix}")
    assert actual["tas"].dims == actual["ps"].dims == ("tas_time", "lat", "lon")
    np.testing.assert_array_equal(actual[actual["tas_time"].attrs["bounds"]], expected["time_bnds"][2:])
    xarray.testing.assert_equal(actual[["pr", "time_bnds"]], expected[["pr", "time_bnds"]])

    export_variable("in.nc::/pr", "2:", f"out{suffix}::/pr", overwrite=True)
    assert not {"time", "time_bnds", "pr_time"} & set(load_dataset(f"out{suffix}").variables)


@parametrize_suffixes
def test_equally_sized_crops_of_a_curvilinear_grid_do_not_share_dimensions(suffix):
    source = f"{write_ocean_output('in.nc')}::/ice/thickness"
    for name, selection in {"south": ":2", "north": "3:", "copy": ":2"}.items():
        export_variable(source, selection, f"out{suffix}::/{name}")
    actual = load_dataset(f"out{suffix}")
    assert (actual["south"].dims, actual["copy"].dims, actual["north"].dims[0]) == (("y", "x"), ("y", "x"), "north_y")
    np.testing.assert_array_equal(actual["north_lat"], load_dataset("in.nc")["lat"][3:])


@parametrize_suffixes
@pytest.mark.parametrize(("selection", "time_name"), [("1:3", "source_time"), ("2", "time")])
def test_stack_keeps_the_dates_of_each_source(suffix, selection, time_name):
    paths = [write_model_output(f"month_{month}.nc", month) for month in (1, 2, 3)]
    assert (
        main(["export", "month_*.nc::/tas", "--stack", "--select", selection, "-o", f"out{suffix}", "--workers=0"]) == 0
    )
    index = slice(1, 3) if ":" in selection else 2
    expected, actual = [load_dataset(path).isel(time=index) for path in paths], load_dataset(f"out{suffix}")
    np.testing.assert_array_equal(actual["data"][time_name], [month["time"].values for month in expected])
    np.testing.assert_array_equal(actual["time_bnds"], [month["time_bnds"] for month in expected])
    assert (actual["lat_bnds"].dims, actual["height"].dims) == (("lat", "bnds"), ())


def test_stack_reports_differing_coordinates_that_are_too_large(set_config):
    set_config(max_stacked_variable_bytes=8)
    sources = [f"{write_model_output(f'month_{month}.nc', month)}::/tas" for month in (1, 2)]
    assert "time, time_bnds" in export_many(sources, "out.h5", stack=True, workers=0).notes[0]


def test_formula_terms_are_not_main_dataset_candidates():
    export_variable(f"{write_model_output('in.nc')}::/o3", ":", "out.h5")
    with open_dataset("out.h5") as view:
        assert view.ndim == 4


def test_matrix_attribute_is_readable_by_h5py_and_does_not_break_netcdf():
    write_hdf5("in.h5", np.ones((2, 3, 4), "f4"), labels="ZYX")
    with h5py.File("in.h5", "r+") as file:
        file["data"].attrs.update(matrix=np.eye(3), element_size_um=(1.0, 2, 3))
    export_variable("in.h5", ":", "out.h5")
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["data"].attrs["matrix"], np.eye(3), strict=True)
    with netCDF4.Dataset("out.h5") as file:
        assert "slabcut_source" in file["data"].ncattrs()
