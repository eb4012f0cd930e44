"""A whole file as netCDF-4 equals xarray's selection of the source, and netCDF-C and NCO can extend it."""

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.app.main import main
from slabcut.engine import SlabcutError, open_file
from support.climate_files import (
    SAMPLES_DIRECTORY,
    add_variable,
    export_file,
    load_dataset,
    requires_nco,
    run_nco,
    write_model_output,
    write_ocean_output,
)
from support.helpers import CORPUS_DIRECTORY, assert_raises_without_changes, requires_corpus


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_indexer_strategy(extent):
    slices = st.builds(slice, st.integers(0, extent - 1), st.none(), st.sampled_from([1, 2, -1]))
    return slices | st.integers(0, extent - 1) | st.lists(st.integers(0, extent - 1), min_size=1, unique=True)


@settings(max_examples=6)
@given(data=st.data())
def test_cut_equals_isel(data):
    source = load_dataset(write_model_output("in.nc"))
    indexers = {name: data.draw(create_indexer_strategy(source.sizes[name])) for name in ("time", "lat", "lon")}
    with open_file("in.nc") as file:
        cut = file.select(T=indexers["time"], Y=indexers["lat"], X=indexers["lon"])
        cut.export("out.nc", overwrite=True, verify=True)
    xarray.testing.assert_equal(load_dataset("out.nc"), source.isel(indexers))


def test_bare_file_keeps_names_attributes_storage_and_unlimited_dimensions():
    assert main(["export", write_model_output("in.nc"), "--select", "T=1:, Y=3:", "-o", "out.nc4"]) == 0
    with netCDF4.Dataset("in.nc") as source, netCDF4.Dataset("out.nc4") as actual:
        assert (list(actual.variables), set(actual.dimensions)) == (list(source.variables), set(source.dimensions))
        assert [name for name, dimension in actual.dimensions.items() if dimension.isunlimited()] == ["time"]
        assert (actual.title, actual.realization, actual.Conventions) == ("Modèle", 1, "CF-1.8")
        assert (actual["pr"].dtype, actual["pr"].scale_factor, actual["pr"]._FillValue) == (np.int16, 0.01, -1)
        assert (actual["tas"].filters(), actual["tas"].chunking()) == (source["tas"].filters(), [1, 3, 4])
    with h5py.File("in.nc") as source, h5py.File("out.nc4") as actual:
        assert actual["tas"].id.read_direct_chunk((0, 0, 0)) == source["tas"].id.read_direct_chunk((1, 3, 0))
        assert actual["tas"].attrs.get_id("units").dtype == "S1"  # char, which every netCDF program reads


def test_groups_text_and_curvilinear_coordinates_equal_isel():
    export_file(write_ocean_output("in.nc"), "[2,0], 1:4, ::2", "out.nc", verify=True)
    indexers = {"member": [2, 0], "y": slice(1, 4), "x": slice(None, None, 2)}
    xarray.testing.assert_equal(load_dataset("out.nc"), load_dataset("in.nc").isel(indexers))
    expected = load_dataset("in.nc", group="ice").isel(indexers, missing_dims="ignore")
    xarray.testing.assert_identical(load_dataset("out.nc", group="ice"), expected)
    with netCDF4.Dataset("out.nc") as file:
        assert not file["ice"].dimensions


def test_user_defined_types_and_unusual_variables_are_kept():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        add_variable(file, "data", ("time", "x"), np.arange(8.0).reshape(4, 2))
        add_variable(file, "x", ["time"], np.arange(4))  # it is not the coordinate of its dimension
        kind = file.createEnumType("u1", "kind", {"land": 0, "sea": 1, "missing": 255})
        file.createVariable("surface", kind, ["time"], fill_value=255)[:] = np.array([0, 1, 1, 0], "u1")
        record = file.createCompoundType(np.dtype([("count", "i2"), ("mean", "f8")]), "record")
        file.createVariable("records", record, ["time"])[:] = np.array(
            [(index, 0.5) for index in range(4)], record.dtype
        )
        ragged = file.createVariable("ragged", file.createVLType("i4", "row"), ["time"])
        for index in range(4):
            ragged[index] = np.arange(index + 1, dtype="i4")
    export_file("in.nc::/data", "1:", "out.nc", verify=True)
    with netCDF4.Dataset("in.nc") as source, netCDF4.Dataset("out.nc") as actual:
        for name, variable in source.variables.items():
            assert (actual[name].dimensions, actual[name].datatype.name) == (
                variable.dimensions,
                variable.datatype.name,
            )
            assert repr(actual[name][:]) == repr(variable[1:])
        assert actual["surface"].datatype.enum_dict == kind.enum_dict


def test_object_lookups_grow_linearly_with_the_variable_count(monkeypatch):
    get_item, lookup_counts = h5py.Group.__getitem__, []

    def count_lookup(*arguments):
        lookup_counts[-1] += 1
        return get_item(*arguments)

    monkeypatch.setattr(h5py.Group, "__getitem__", count_lookup)
    for variable_count in (10, 30):
        variables = {f"v{index}": ("time", [1, 2]) for index in range(variable_count)}
        xarray.Dataset(variables).to_netcdf("in.nc", unlimited_dims=["time"])
        lookup_counts.append(0)
        export_file("in.nc", "1:", "out.nc", overwrite=True)
    assert lookup_counts[1] <= 3 * lookup_counts[0]


def test_append_mode_adds_records_and_variables():
    export_file(write_model_output("in.nc"), "T=:2", "out.nc")
    with netCDF4.Dataset("out.nc", "a") as file:
        file["time"][2], file["tas"][2] = 9.5, 1
        file.createVariable("extra", "f4", ["time"])[:] = 7
        file.comment = "appended"
    with netCDF4.Dataset("out.nc") as file:
        assert (file["tas"][2] == 1).all()
        assert file["o3"][2].mask.all()
        assert (file["extra"][:].tolist(), file.comment) == ([7, 7, 7], "appended")


@requires_nco
def test_nco_averages_concatenates_and_edits_outputs():
    source = load_dataset(write_model_output("in.nc"))
    export_file("in.nc", "T=:2", "first.nc")
    export_file("in.nc", "T=2:", "second.nc")
    run_nco("ncrcat", "first.nc", "second.nc", "joined.nc")
    xarray.testing.assert_equal(load_dataset("joined.nc"), source)
    run_nco("ncra", "first.nc", "mean.nc")
    np.testing.assert_allclose(load_dataset("mean.nc")["tas"][0], source["tas"][:2].mean("time"), 1e-6)
    run_nco("ncatted", "-a", "units,tas,o,c,kelvin", "first.nc")
    assert load_dataset("first.nc")["tas"].attrs["units"] == "kelvin"


def test_plain_hdf5_gets_dimensions_and_a_codec_without_plugins(capsys):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("run/frames", data=np.ones((4, 3), "f2"), **hdf5plugin.LZ4())
        file["run/is_valid"], file["names"] = [True, False, True, True], np.array([b"a", b"bc"])
        file["alias"] = h5py.SoftLink("/run/frames")
    assert main(["export", "in.h5", "--whole-file", "--link", "auto", "--select", "1:", "-o", "out.nc"]) == 0
    assert "Dropped (netCDF has no links): /alias" in capsys.readouterr().err
    run = load_dataset("out.nc", group="run")
    assert (run["frames"].dtype, run["frames"].encoding["zlib"]) == (np.float32, True)
    assert (run["is_valid"].values.tolist(), run["is_valid"].dims[0]) == ([False, True, True], run["frames"].dims[0])
    assert load_dataset("out.nc")["names"].values.tolist() == ["a", "bc"]


def test_unsupported_type_and_foreign_output_are_refused(tmp_path):
    with h5py.File("in.h5", "w") as file:
        file["data"], file["wide"] = np.ones(9), np.ones(2, np.longdouble)
    write_model_output("foreign.nc")
    with open_file("in.h5") as file:
        with assert_raises_without_changes(tmp_path, SlabcutError, "netCDF cannot hold /wide"):
            file.export("out.nc")
        with assert_raises_without_changes(tmp_path, SlabcutError, "holds other data"):
            file.exclude("wide").export("foreign.nc", overwrite=True)


@requires_corpus
@pytest.mark.parametrize(
    ("path", "group", "indexers"),
    [
        (CORPUS_DIRECTORY / "20171025_2056.Cloud_Top_Height.nc", None, {"y": slice(9, 99, 2), "x": slice(250, 300)}),
        (CORPUS_DIRECTORY / "coads_climatology.nc4", None, {"TIME": slice(2, 5), "COADSY": slice(30, 60)}),
        (SAMPLES_DIRECTORY / "GPM_3IMERGHH_bounds.nc4", "Grid", {"lon": slice(5, 50), "lat": slice(9, 12)}),
        (SAMPLES_DIRECTORY / "cmip6_noy.nc", None, {"time": slice(1, 4), "plev": slice(3, 20, 4)}),
        (SAMPLES_DIRECTORY / "o3_MPI_hybrid_levels.nc", None, {"lev": slice(1, 3), "lon": slice(9, 20)}),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_public_file_equals_isel(path, group, indexers):
    selection = ", ".join(f"{name}.index={key.start}:{key.stop}:{key.step or 1}" for name, key in indexers.items())
    export_file(path, selection, "out.nc")
    expected = load_dataset(path, group=group, decode_times=False).isel(indexers)
    xarray.testing.assert_equal(load_dataset("out.nc", group=group, decode_times=False), expected)


def test_scales_list_the_variables_of_both_ways_of_creating_them():
    with netCDF4.Dataset(write_model_output("in.nc", 1), "a") as file:
        file.createVariable("label", str, ["lat"])[:] = np.full(len(file["lat"]), "text", object)
        file.createGroup("inner").createVariable("zonal", "f4", ["time", "lat"])[:] = file["tas"][:, :, 0]
    with open_file("in.nc") as view:
        view.export("out.nc", verify=True)
    with h5py.File("out.nc") as file:
        for path, axis in {"tas": 1, "label": 0, "inner/zonal": 1}.items():
            assert h5py.h5ds.is_attached(file[path].id, file["lat"].id, axis)
    with netCDF4.Dataset("out.nc") as file:
        assert file["inner/zonal"].dimensions == ("time", "lat")


def test_name_that_is_not_utf8_is_refused(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.update({"data": np.zeros((2, 3)), b"0\xb0C": np.zeros(5)})
    with open_file(tmp_path / "in.h5") as file, pytest.raises(SlabcutError, match="its name is not UTF-8"):
        file.export(tmp_path / "out.nc")
