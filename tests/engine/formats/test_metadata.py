"""Attributes, coordinates and scaling in an export match its selection."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import xarray
from hypothesis import given
from hypothesis import strategies as st

from slabcut.app.main import main
from slabcut.engine import Recipe, SlabcutError, open_dataset
from support.helpers import (
    CORPUS_DIRECTORY,
    DEFLATE,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    requires_corpus,
    snapshot_directory,
    write_hdf5,
)

STORED_VALUES = create_sample((4, 6, 8), "i2")
COORDINATES = {"time": np.arange(4) * 6, "lat": np.array([-50, -20, -5, 0, 10, 45.5]), "lon": np.arange(8.0) * 2.5}


def load_with_xarray(path):
    return xarray.open_zarr(path).load() if path.suffix == ".zarr" else xarray.load_dataset(path, engine="h5netcdf")


@pytest.fixture
def climate(tmp_path):
    """A view of netCDF-4 data as xarray writes it, with scaled integers and the fill value 7."""
    attributes = {"units": "K", "scale_factor": 0.5, "add_offset": 270.0, "_FillValue": np.int16(7), "note": "kept"}
    attributes |= {"actual_range": [270, 276], "ancillary_variables": "quality", "grid_mapping": "crs"}
    data = xarray.Dataset(
        {"t2m": (list(COORDINATES), STORED_VALUES, attributes), "crs": ((), 0, {"radius": 6371})}, COORDINATES
    )
    data["time"].attrs["units"] = "hours since 2020-01-01"
    data["lat"].attrs.update(units="degrees_north", bounds="lat_bounds")
    data.to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    with open_dataset(tmp_path / "in.nc", "t2m") as view:
        yield view


@pytest.mark.parametrize("name", ["out.h5", "out.zarr"])
def test_export_equals_same_selection_in_xarray(climate, tmp_path, name):
    assert climate.layout == "TYX"
    result_view = climate[1:, ::-2, 2:7].transpose("XTY")
    result_view.export(tmp_path / name)
    expected = load_with_xarray(tmp_path / "in.nc")["t2m"][1:, ::-2, 2:7].transpose("lon", "time", "lat")
    result = load_with_xarray(tmp_path / name)
    xarray.testing.assert_equal(result["data"], expected)
    attributes = result["data"].attrs
    assert (attributes["units"], attributes["note"], attributes["slabcut_source"]) == ("K", "kept", "in.nc::/t2m")
    assert Recipe.from_json(attributes["slabcut_recipe"]) == result_view.recipe
    assert set(attributes["slabcut_dropped"].split(", ")) == {"actual_range", "ancillary_variables", "lat:bounds"}
    assert not {"actual_range", "ancillary_variables", "bounds"} & {*attributes, *result["lat"].attrs}
    assert result[attributes["grid_mapping"]].attrs["radius"] == 6371
    climate[0].export(tmp_path / name, overwrite=True)
    assert set(load_with_xarray(tmp_path / name).variables) == {"data", "time", "lat", "lon", "crs"}


@given(data=st.data())
def test_coordinates_match_any_selection(climate, tmp_path, data):
    order = data.draw(st.permutations(range(3)))
    index = data.draw(create_index_strategy(STORED_VALUES.transpose(order).shape))
    climate.transpose(order)[index].export(tmp_path / "out.h5", overwrite=True, verify=True)
    with h5py.File(tmp_path / "out.h5") as file:
        dimensions = iter(file["data"].dims)
        for name, axis_index in zip(np.array(list(COORDINATES))[order], index, strict=True):
            actual = (
                next(dimensions)[name][...]
                if isinstance(axis_index, slice)
                else file["data"].attrs[f"{name}_coordinate"]
            )
            assert_bitwise_equal(actual, COORDINATES[name][axis_index])


def test_padding_extrapolates_only_uniform_coordinates(climate, tmp_path):
    climate.slice(axes=[0, 1, 2], start=-1, end=[5, 7, 9], out_of_bounds_policy="pad").export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "time"), np.arange(-1, 5) * 6)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "lon"), np.arange(-1, 9) * 2.5)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5", "lat"), np.pad(COORDINATES["lat"], 1, constant_values=np.nan))
    assert load_with_xarray(tmp_path / "out.h5")["data"][0].isnull().all()


@pytest.mark.parametrize("name", ["out.h5", "out.zarr"])
def test_added_dataset_gets_separate_coordinates(climate, tmp_path, name):
    climate[:2].export(tmp_path / name)
    climate[1:].export(f"{tmp_path / name}::/late")
    climate[3:].export(f"{tmp_path / name}::/late", overwrite=True)
    result = load_with_xarray(tmp_path / name)
    assert [result[key][result[key].dims[0]].dt.hour.values.tolist() for key in ("data", "late")] == [[0, 6], [18]]
    assert set(result.variables) == {"data", "late", "time", "late_time", "lat", "lon", "crs"}
    with pytest.raises(SlabcutError, match="holds other data"):
        climate.export(tmp_path / name, overwrite=True)


@pytest.mark.parametrize(("name", "load"), [("out.npy", np.load), ("out.tif", tifffile.imread)])
def test_format_without_scaling_requires_value_mode(climate, tmp_path, capsys, name, load):
    command = ["export", f"{tmp_path}/in.nc::/t2m", "-o", str(tmp_path / name), "--overwrite", "--verify"]
    assert main(command) == 1
    assert "--values stored" in capsys.readouterr().err
    assert list(snapshot_directory(tmp_path)) == ["in.nc"]
    assert main([*command, "--values", "stored"]) == 0
    assert_bitwise_equal(load(tmp_path / name), STORED_VALUES)
    assert main([*command, "--values", "physical", "--dtype", "float32"]) == 0
    np.testing.assert_array_equal(
        load(tmp_path / name), np.where(STORED_VALUES == 7, np.nan, STORED_VALUES / 2 + 270).astype("f4"), strict=True
    )


def test_physical_values_are_not_scaled_twice(climate, tmp_path):
    padded = climate[:, ::-2].slice(axes=2, start=-1, out_of_bounds_policy="pad")
    padded.export(tmp_path / "physical.h5", values="physical")
    padded.export(tmp_path / "stored.h5")
    assert read_hdf5(tmp_path / "physical.h5").dtype == "f8"
    xarray.testing.assert_equal(load_with_xarray(tmp_path / "physical.h5"), load_with_xarray(tmp_path / "stored.h5"))
    with pytest.raises(SlabcutError, match="before the type"):
        climate.astype("f4").with_values("physical")


def test_unsigned_data_applies_valid_range_and_requires_value_mode(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", np.int8([1, -128, -3, -2, -1])), "r+") as file:
        file["data"].attrs.update(_Unsigned="true", valid_range=np.int8([0, -3]), _FillValue=np.int8(-1))
    with open_dataset(tmp_path / "in.h5") as view:
        np.testing.assert_array_equal(view.with_values("physical").read(), [1, 128, 253, np.nan, np.nan])
        with pytest.raises(SlabcutError, match="a change of type would lose"):
            view.astype("f4").export(tmp_path / "out.h5")
        with pytest.raises(SlabcutError, match="stored with a sign"):
            view[None].slice(axes=0, end=2, out_of_bounds_policy="pad").export(tmp_path / "out.png")


def test_nexus_metadata_is_exported_through_external_link(tmp_path):
    write_hdf5(tmp_path / "frames.h5", STORED_VALUES, (1, 6, 8), [DEFLATE])
    with h5py.File(tmp_path / "master.nxs", "w") as file:
        group = file.create_group("entry/data")
        group.attrs.update(NX_class="NXdata", signal="counts", axes=["angle", ".", "tof"])
        group["counts"] = h5py.ExternalLink("frames.h5", "/data")
        group.update(angle=[1.0, 2, 4, 8], tof=np.arange(9) * 10, counts_scaling_factor=2.0, counts_offset=3.0)
        group["angle"].attrs["units"] = "deg"
    with open_dataset(tmp_path / "master.nxs", "entry/data/counts") as view:
        assert_bitwise_equal(view.with_values("physical").read(), (STORED_VALUES + 3.0) * 2)
        view[2, :, 1::3].export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), STORED_VALUES[2, :, 1::3])
    data = load_with_xarray(tmp_path / "out.h5")["data"]
    assert_bitwise_equal(data.values, (STORED_VALUES[2, :, 1::3] + 3.0) * 2)
    assert data["tof"].values.tolist() == [15, 45, 75]
    assert [data.attrs[f"angle_{key}"] for key in ("index", "coordinate", "units")] == [2, 4, "deg"]


@pytest.mark.parametrize("layout", ["", "ZYX"])
def test_voxel_size_and_origin_survive_two_exports(tmp_path, layout):
    with h5py.File(write_hdf5(tmp_path / "in.h5", STORED_VALUES), "r+") as file:
        file["data"].attrs["element_size_um"] = [2, 0.5, 0.25]
    with open_dataset(tmp_path / "in.h5", layout=layout) as view:
        view[1:, ::3, 2::4].transpose([2, 1, 0]).export(tmp_path / "first.h5")
    with open_dataset(tmp_path / "first.h5", "data") as view:
        assert view.expression.source.metadata.element_size == (1, 1.5, 2)
        view[1, :, 1:].export(tmp_path / "second.h5")
    with h5py.File(tmp_path / "first.h5") as first_file, h5py.File(tmp_path / "second.h5") as second_file:
        assert first_file["data"].attrs["element_size_um"].tolist() == [1, 1.5, 2]
        assert [axis[0][...].tolist() for axis in second_file["data"].dims] == [[0, 1.5], [4, 6]]
        assert second_file["data"].attrs["X_coordinate" if layout else "x_coordinate"] == 1.5


@pytest.mark.parametrize("name", ["out.h5", "out.zarr", "out.tif"])
def test_unusual_attributes_and_scales_are_exported(tmp_path, name):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        data = file.create_dataset("data", data=STORED_VALUES[0])
        data.attrs.update(
            link=file.ref, table=np.arange(20_000), nothing=h5py.Empty("f4"), gap=np.nan, names=["a", "b"]
        )
        data.attrs.create("latin", b"\xb5m", dtype=h5py.string_dtype())
        data.attrs["record"] = np.array((1, 2.5), "i4,f8")
        for axis, values in enumerate([list("abcdef"), np.arange(3)]):
            file[f"scale{axis}"] = values
            file[f"scale{axis}"].make_scale("../data")
            data.dims[axis].attach_scale(file[f"scale{axis}"])
    with open_dataset(tmp_path / "in.h5", "data") as view:
        view[1::2].export(tmp_path / name, verify=True)
    if name == "out.tif":
        with tifffile.TiffFile(tmp_path / name) as file:
            description = json.loads(file.imagej_metadata["Info"])
        attributes, labels = description["attributes"], description["axes"][0]["coordinates"]
    elif name == "out.zarr":
        data = load_with_xarray(tmp_path / name)["data"]
        attributes, labels = data.attrs, data[data.dims[0]].values.tolist()
    else:
        with h5py.File(tmp_path / name) as file:
            attributes, labels = dict(file["data"].attrs), file["data"].dims[0][0].asstr()[...].tolist()
    assert (labels, attributes["slabcut_dropped"], attributes["latin"]) == (["b", "d", "f"], "link", r"\xb5m")
    assert (list(attributes["names"]), len(attributes["table"])) == (["a", "b"], 20_000)


def test_malformed_conventions_do_not_prevent_export(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", STORED_VALUES), "r+") as file:
        file["data"].attrs.update(DIMENSION_LIST=[1, 2, 3], axes=5, scale_factor="big", element_size_um=[0, 1, 1])
    with open_dataset(tmp_path / "in.h5") as view:
        view[1].export(tmp_path / "out.npy")
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), STORED_VALUES[1])


def test_coordinates_are_read_only_when_needed(climate, tmp_path, monkeypatch, capsys):
    assert main(["export", f"{tmp_path}/in.nc::/t2m", "--select", "T=2, Y=1:4", "--dry-run"]) == 0
    assert "giving 3; lat -20.0 to 0.0 degrees_north" in capsys.readouterr().out
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    with open_dataset(tmp_path / "in.nc", "t2m") as view:
        assert view.layout == "TYX"


@requires_corpus
def test_satellite_product_decodes_as_in_xarray(tmp_path):
    path = CORPUS_DIRECTORY / "20171025_2056.Cloud_Top_Height.nc"
    with open_dataset(path, "HT") as view:
        view[100:200:3, 50:].export(tmp_path / "out.zarr")
        view[100:200:3, 50:].export(tmp_path / "out.h5", values="physical")
    with xarray.open_dataset(path, engine="h5netcdf") as original:
        expected = original["HT"][100:200:3, 50:].drop_vars(["x_image", "y_image"]).load()  # HT does not name those
    for name in ("out.zarr", "out.h5"):
        xarray.testing.assert_allclose(load_with_xarray(tmp_path / name)["data"], expected, atol=1e-7)
