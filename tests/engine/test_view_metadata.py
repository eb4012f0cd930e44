"""`View.dims`, `coords`, `coord_attrs` and `attrs` follow the cut and agree with an export."""

import h5py
import numpy as np
import pytest
import xarray

from slabcut import SlabcutError, from_array, open_dataset
from support.helpers import assert_bitwise_equal, create_sample, write_hdf5

CUTS = {
    "whole": lambda view: view,
    "by value": lambda view: view.select("lat.value=-20:40, time.value=2001-02:2001-04"),
    "reversed and transposed": lambda view: view[::-2, 1:].transpose([2, 0, 1]),
    "indexed": lambda view: view[3],
    "padded": lambda view: view.slice(axes=[0, 1], start=-2, out_of_bounds_policy="pad"),
    "new axis": lambda view: view[None, :2],
    "empty": lambda view: view[:0],
    "physical": lambda view: view.with_values("physical"),
    "scaled": lambda view: view.with_values("stored").astype("u1", "scale"),
}


@pytest.fixture
def climate_path(tmp_path):
    attributes = {"units": "K", "scale_factor": 0.5, "actual_range": [0.0, 54.0], "levels": [1, 2]}
    coordinates = {
        "time": ("time", np.arange(6) * 30 + 15, {"units": "days since 2001-01-01"}),
        "lat": ("lat", np.arange(60, -41, -20, "f4"), {"units": "degrees_north"}),
        "site": ["Oslo", "Paris", "Rome"],
    }
    values = np.arange(108, dtype="i2").reshape(6, 6, 3)
    dataset = xarray.Dataset({"t": (list(coordinates), values, attributes)}, coordinates)
    dataset.to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    return tmp_path / "in.nc"


def create_data_array(view):
    array = xarray.DataArray(view.read(), dims=view.dims, coords=view.coords, attrs=view.attrs)
    for name, attributes in view.coord_attrs.items():
        array[name].attrs = attributes
    return array


@pytest.mark.parametrize("cut", CUTS)
def test_data_array_equals_the_export(climate_path, tmp_path, cut):
    with open_dataset(climate_path) as source:
        actual = create_data_array(CUTS[cut](source))
        CUTS[cut](source).export(tmp_path / "out.h5")
    with xarray.open_dataset(tmp_path / "out.h5", engine="h5netcdf", decode_cf=False) as output:
        expected = output["data"].load().rename(None)
    for key in ("slabcut_fingerprint", "slabcut_companions", "DIMENSION_LABELS"):  # these describe the output file
        del expected.attrs[key]
    xarray.testing.assert_identical(actual, expected)


def test_metadata_follows_the_cut_as_in_xarray(climate_path):
    with open_dataset(climate_path) as source, xarray.open_dataset(climate_path, engine="h5netcdf") as dataset:
        view = source[1::2, ::-1, 0]
        assert view.dims == ("time", "lat")
        assert_bitwise_equal(view.coords["lat"], np.arange(-40, 61, 20, "f4"))
        assert (view.attrs["units"], view.attrs["site_coordinate"]) == ("K", "Oslo")
        assert set(source.attrs) - set(view.attrs) == {"actual_range"}
        actual = xarray.decode_cf(create_data_array(view).to_dataset(name="t"))["t"]
        xarray.testing.assert_equal(actual, dataset["t"][1::2, ::-1, 0].drop_vars("site"))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("", ("dim_0", "dim_1", "dim_2")), ("FHW", ("F", "H", "W")), ("?XX", ("dim_0", "X", "X_2"))],
)
def test_axes_without_names_get_unique_dims_and_no_coords(layout, expected):
    view = from_array(create_sample((2, 3, 4)), layout)
    assert (create_data_array(view).dims, view.coords, view.coord_attrs) == (expected, {}, {})


def test_attrs_are_decoded_copies(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((2, 3))), "r+") as file:
        file["data"].attrs.update(note=np.bytes_(b"caf\xc3\xa9"), blank=h5py.Empty("S1"), gain=[2.0], pair=[1, 2])
    with open_dataset(tmp_path / "in.h5") as view:
        view.attrs["pair"][0] = 9
        attributes = view.attrs
    assert (attributes["note"], attributes["blank"], attributes["pair"].tolist()) == ("café", "", [1, 2])
    assert isinstance(attributes["gain"], float)


def test_modifying_coords_does_not_change_the_view(climate_path):
    with open_dataset(climate_path) as view:
        view.coords["lat"][:] = 0
        assert view.coords["lat"][0] == 60


@pytest.mark.parametrize("name", ["dims", "coords", "coord_attrs", "attrs"])
def test_metadata_of_a_closed_view_is_an_error(climate_path, name):
    view = open_dataset(climate_path)
    view.close()
    with pytest.raises(SlabcutError, match="closed"):
        getattr(view, name)
