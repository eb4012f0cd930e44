"""Physical values equal those of the format's own reader, or are refused with the reason."""

import warnings

import h5py
import numpy as np
import pytest
import xarray

from slabcut.app.main import main
from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.model.calendar import Calendar
from support.helpers import (
    CORPUS_DIRECTORY,
    DEFLATE,
    assert_bitwise_equal,
    create_sample,
    read_hdf5,
    requires_corpus,
    write_hdf5,
)

with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cython's check of NumPy's struct sizes
    import netCDF4

COUNTS = create_sample((3, 4, 5)) + 500
GAP = 2**32 - 1


def read_with_netcdf4(variable):
    with warnings.catch_warnings(action="ignore"):  # it warns about each attribute that it does not use
        return np.ma.filled(np.ma.asarray(variable[...]).astype("f8"), np.nan)


def write_netcdf(path, dtype, values, fill_value=None, **attributes):
    """Write the variable "v", and return its values as netCDF4-python reads them."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", len(values))
        endian = "big" if dtype.startswith(">") else "native"
        variable = file.createVariable("v", dtype, ("x",), fill_value=fill_value, endian=endian)
        variable.set_auto_maskandscale(False)
        variable[:] = np.array(values, dtype)
        with warnings.catch_warnings(action="ignore"):
            variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        return read_with_netcdf4(file["v"])


def read_physical(path, name=None):
    with open_dataset(path, name) as view:
        return view.with_values("physical").read()


def read_attributes(path):
    with h5py.File(path) as file:
        return dict(file["data"].attrs)


CF_CASES = {
    "default fill, packed": ("i2", [1, -32767, 3], None, {"scale_factor": 0.5, "add_offset": 10.0}),
    "default fill, float": ("f4", [1, 9.969209968386869e36], None, {}),
    "default fill, no prefill": ("u2", [1, 65535], False, {}),
    "default fill beside missing_value": ("i4", [1, -2147483647, 5], None, {"missing_value": np.int32(5)}),
    "default fill, unsigned": ("i2", [1, -32767, -1], None, {"_Unsigned": "true"}),
    "no default fill in bytes": ("u1", [1, 255], None, {"scale_factor": 2.0}),
    "declared fill replaces the default": ("u4", [0, 1, GAP], 0, {}),
    "identity scaling": ("i2", [1, -999], -999, {"scale_factor": np.float32(1), "add_offset": np.float32(0)}),
    "several missing values": ("f8", [1, 2, 3, 4], 4, {"missing_value": [2.0, 3.0]}),
    "NaN fill": ("f4", [1, np.nan, 9.969209968386869e36], np.nan, {}),
    "valid_range": ("f4", [1, -999, 500, -1, 100], -999, {"valid_range": np.float32([0, 100])}),
    "valid_min": ("i1", [-5, 0, 5], None, {"valid_min": np.int8(0)}),
    "valid_max, big-endian": (">i2", [-5, 0, 5], None, {"valid_max": np.int16(0), "scale_factor": -2.0}),
    "float range on integers": ("i2", [-1, 50, 101], None, {"valid_range": [0.0, 100.0], "scale_factor": 0.5}),
    "range that the type cannot hold": ("i2", [-1, 50], None, {"valid_range": [0.5, 9.5], "scale_factor": 0.5}),
    "sentinel that the type cannot hold": ("i2", [1, 0, 2], None, {"missing_value": [1e20]}),
    "unsigned range": ("i1", [1, -128, -3, -2], -1, {"_Unsigned": "true", "valid_range": np.int8([0, -3])}),
    "float32 packing": ("i2", [1234, -7], -7, {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)}),
    "64 bits": ("i8", [2**40, -9223372036854775806], None, {}),
}


@pytest.mark.parametrize("case", CF_CASES)
def test_cf_values_equal_netcdf4(tmp_path, case):
    dtype, values, fill_value, attributes = CF_CASES[case]
    expected = write_netcdf(tmp_path / "in.nc", dtype, values, fill_value, **attributes)
    np.testing.assert_array_equal(read_physical(tmp_path / "in.nc", "v"), expected)


def iter_variables(group):
    yield from group.variables.values()
    for child in group.groups.values():
        yield from iter_variables(child)


@requires_corpus
def test_public_netcdf_variables_equal_netcdf4():
    paths = [
        *CORPUS_DIRECTORY.parent.glob("*/*.nc"),
        *CORPUS_DIRECTORY.parent.glob("*/*.nc4"),
        CORPUS_DIRECTORY / "h5netcdf_test.hdf5",
    ]
    compared_count = 0
    for path in paths:
        with netCDF4.Dataset(path) as file:
            expected_by_name = {
                f"{variable.group().path.rstrip('/')}/{variable.name}": read_with_netcdf4(variable)
                for variable in iter_variables(file)
                if np.dtype(variable.dtype).kind in "iuf" and variable.size
            }
        with h5py.File(path) as file:
            for name, expected in expected_by_name.items():
                # netCDF renames a variable that shares its name with a dimension, but is not its coordinate.
                renamed = "/_nc4_non_coord_".join(name.rsplit("/", 1))
                actual = read_physical(file[renamed if renamed in file else name])
                np.testing.assert_array_equal(actual, expected, err_msg=f"{path.name}::{name}")
                compared_count += 1
    assert compared_count > 30


@pytest.mark.parametrize("name", ["out.h5", "out.zarr"])
def test_a_physical_export_declares_nan_as_its_fill_value(tmp_path, name):
    attributes = {"missing_value": np.float32(-1e34), "valid_max": np.float32(9), "units": "K", "mean": -5e33}
    expected = write_netcdf(tmp_path / "in.nc", "f4", [1, -1e34, 10], -1e34, **attributes)
    assert (
        main(["export", f"{tmp_path}/in.nc::/v", "--values", "physical", "-o", str(tmp_path / name), "--verify"]) == 0
    )
    if name == "out.h5":
        with netCDF4.Dataset(tmp_path / name) as file:
            actual, attributes = read_with_netcdf4(file["data"]), file["data"].__dict__
    else:
        data = xarray.open_zarr(tmp_path / name, mask_and_scale=False)["data"]
        actual, attributes = data.values, data.attrs
    np.testing.assert_array_equal(actual, expected)
    assert np.isnan(attributes["_FillValue"])
    assert attributes["units"] == "K"
    assert not {"missing_value", "valid_max", "mean"} & set(attributes)


def test_unscaled_data_needs_no_choice_of_values(tmp_path):
    write_netcdf(tmp_path / "in.nc", "f4", [1, -999], -999)
    with open_dataset(tmp_path / "in.nc", "v") as view:
        view.export(tmp_path / "out.npy")
        assert view.with_values("physical").dtype == "f4"
    assert np.load(tmp_path / "out.npy").tolist() == [1, -999]


def test_saturated_pixels_outside_netcdf_are_not_missing(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", np.uint16([[[1, 65535]]])), "r+") as file:
        file["data"].attrs["element_size_um"] = [1, 1, 1]
    with open_dataset(tmp_path / "in.h5") as view:
        view.export(tmp_path / "out.h5")  # with dimension scales
    assert_bitwise_equal(read_physical(tmp_path / "out.h5"), np.uint16([[[1, 65535]]]))


@pytest.mark.parametrize(
    ("dtype", "values", "attributes", "reason"),
    [
        ("i2", [1], {"scale_factor": [1.0, 2.0]}, "scale_factor is not one finite number"),
        ("i2", [1], {"scale_factor": 2.0, "add_offset": np.nan}, "add_offset is not one finite number"),
        ("i2", [1], {"scale_factor": 0.01, "add_offset": 477.65, "valid_range": [150.0, 400.0]}, "in physical units"),
        ("i8", [2**53 + 1], {}, "does not hold 9007199254740993"),
    ],
)
def test_cf_values_that_cannot_be_computed_are_refused(tmp_path, dtype, values, attributes, reason):
    write_netcdf(tmp_path / "in.nc", dtype, values, **attributes)
    with open_dataset(tmp_path / "in.nc", "v") as view:
        assert view.read().tolist() == values
        with pytest.raises(SlabcutError, match=reason):
            view.with_values("physical").read()


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_cast_of_stored_values_preserves_physical_values(tmp_path, dtype):
    attributes = {"scale_factor": 0.5, "valid_max": np.int16(100)}
    expected = write_netcdf(tmp_path / "in.nc", "i2", [1, -32767, 101], **attributes)
    with open_dataset(tmp_path / "in.nc", "v") as view:
        view.astype(dtype).export(tmp_path / "out.h5")
    with netCDF4.Dataset(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(read_with_netcdf4(file["data"]), expected)
    np.testing.assert_array_equal(read_physical(tmp_path / "out.h5"), expected)


def test_a_cast_that_drops_unsigned_drops_the_scaling(tmp_path):
    write_netcdf(tmp_path / "in.nc", "i1", [-2], _Unsigned="true", scale_factor=0.5, units="m")
    with open_dataset(tmp_path / "in.nc", "v") as view:
        view.with_values("stored").astype("f4").export(tmp_path / "out.h5")
    assert not {"_Unsigned", "scale_factor", "units"} & set(read_attributes(tmp_path / "out.h5"))


def test_a_scale_cast_measures_only_valid_values(tmp_path):
    write_netcdf(tmp_path / "in.nc", "f4", [0, 10, -5, 99], -1, missing_value=np.float32(-5), valid_max=np.float32(50))
    with open_dataset(tmp_path / "in.nc", "v") as view:
        assert view.astype("u1", "scale").read()[:2].tolist() == [0, 255]


def test_packed_frames_keep_their_missing_values(tmp_path):
    expected = write_netcdf(tmp_path / "in.nc", "i2", [1, -999, 300], -999, valid_max=np.int16(299), scale_factor=0.5)
    with open_dataset(tmp_path / "in.nc", "v") as view:
        view[None].export(tmp_path / "packed.h5", packed="lz4")
    np.testing.assert_array_equal(read_physical(tmp_path / "packed.h5")[0], expected)


def test_a_stack_of_parts_with_different_missing_values_is_refused(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name, sentinel in {"a0": -1, "a1": -1, "b": -2}.items():
            file.create_dataset(name, data=np.float32([-1, -2])).attrs["missing_value"] = np.float32(sentinel)
    np.testing.assert_array_equal(read_physical(tmp_path / "in.h5", "a*"), [[np.nan, -2]] * 2)
    with pytest.raises(SlabcutError, match="different missing values"):
        read_physical(tmp_path / "in.h5", "*")


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("2000-01-01", "2000-01-01 00:00:00"),
        ("2000-1", "2000-01-01 00:00:00"),
        ("2000-01-01 12", "2000-01-01 12:00:00"),
        ("2000-01-01T12Z", "2000-01-01 12:00:00"),
        ("2000-01-01  6:3", "2000-01-01 06:03:00"),
        ("2000-01-01 12 +02", "2000-01-01 10:00:00"),
        ("2000-01-01T00:00:00+0530", "1999-12-31 18:30:00"),
        ("2000-01-01 00:00:00 -0:30", "2000-01-01 00:30:00"),
        ("2000-01-01 00:00:00 0:00", "2000-01-01 00:00:00"),
        ("2000-01-01 00:00:00.0 UTC", "2000-01-01 00:00:00"),
        ("2000-01-01 UTC", "2000-01-01 00:00:00"),
        ("20000102T030405Z", "2000-01-02 03:04:05"),
        ("1992-10-8 15:15:42.5 -6:00", "1992-10-08 21:15:42.500000"),
        ("1-1-1 00:00:0.0", "0001-01-01 00:00:00"),
        ("0000-01-01 00:00:00", "0000-01-01 00:00:00"),
        ("-4712-01-01 12:00", "-4712-01-01 12:00:00"),
        ("2000-01-01 12:00 EST", None),
        ("2000-02-30", None),
    ],
)
def test_reference_time_is_parsed_to_utc(reference, expected):
    calendar = Calendar.from_units(f"hours since {reference}", "standard")
    assert (calendar and str(calendar.epoch)) == expected


@pytest.mark.parametrize(("time_count", "expected"), [(5, [0, 1, 2]), (2, [0, 1, np.nan])])
def test_record_variables_of_different_lengths_keep_their_coordinates(tmp_path, time_count, expected):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("time", None)
        time = file.createVariable("time", "i4", ("time",))
        time.units = "days since 2000-01-01 12"
        time[:] = np.arange(time_count)
        file.createVariable("v", "f4", ("time",))[:3] = [10, 11, 12]
    with open_dataset(tmp_path / "in.nc", "v") as view:
        assert view.select("time.value=2000-01-02T12").read() == 11
        view[::-1].export(tmp_path / "out.h5")
    np.testing.assert_array_equal(read_hdf5(tmp_path / "out.h5", "time"), expected[::-1])


def write_nexus(path, data=COUNTS, axes=(".", ".", "."), **fields):
    with h5py.File(path, "w") as file:
        file.create_group("entry").attrs["NX_class"] = "NXentry"
        group = file.create_group("entry/data")
        group.attrs.update(NX_class="NXdata", signal="data", axes=list(axes))
        group.update(fields, data=data)
    return path


@pytest.mark.parametrize(
    ("field_shape", "aligned_shape"),
    [((4, 5), (4, 5)), ((3, 1), (3, 1, 1)), ((3,), (3, 1, 1)), ((3, 4, 5), (3, 4, 5)), ((1, 4, 5), (4, 5)), ((1,), ())],
)
@pytest.mark.parametrize("key", ["data_offset", "data_scaling_factor"])
def test_nexus_coefficients_follow_the_selection(tmp_path, field_shape, aligned_shape, key):
    field = np.arange(np.prod(field_shape)).reshape(field_shape) + 0.5
    terms = {"data_offset": -400.0, "data_scaling_factor": 0.25}
    path = write_nexus(tmp_path / "in.nxs", **terms | {key: field})
    terms[key] = field.reshape(aligned_shape)
    expected = (COUNTS + terms["data_offset"]) * terms["data_scaling_factor"]
    with open_dataset(path) as view:
        assert_bitwise_equal(view.with_values("physical").read(), expected)
        assert_bitwise_equal(
            view[::-2, 1, 1::3].transpose([1, 0]).with_values("physical").read(), expected[::-2, 1, 1::3].T
        )


def test_nexus_coefficients_per_pixel_need_a_choice_in_every_format(tmp_path):
    offsets = np.arange(20.0).reshape(4, 5)
    with h5py.File(write_nexus(tmp_path / "in.nxs", data_offset=offsets, data_scaling_factor=0.5), "r+") as file:
        file["entry/data/data"].attrs["units"] = "photons"
    with open_dataset(tmp_path / "in.nxs") as view:
        with pytest.raises(SlabcutError, match=r"per-element.*--values physical"):
            view.export(tmp_path / "out.h5")
        view.export(tmp_path / "stored.h5", values="stored")
        padded = view.slice(axes=0, start=-1, out_of_bounds_policy="pad")
        padded.export(tmp_path / "physical.h5", values="physical", verify=True)
    assert not {"scale_factor", "scaling_factor", "units"} & set(read_attributes(tmp_path / "stored.h5"))
    assert read_attributes(tmp_path / "physical.h5")["units"] == "photons"
    assert np.isnan(read_hdf5(tmp_path / "physical.h5")[0]).all()
    assert_bitwise_equal(read_hdf5(tmp_path / "physical.h5")[1:], (COUNTS + offsets) / 2)


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (np.ones((2, 2)), "has the shape 2x2"),
        ("12", "no real numbers"),
        (np.nan, "not finite"),
        (h5py.SoftLink("/absent"), "dangling link"),
    ],
)
def test_an_unusable_nexus_offset_is_refused(tmp_path, field, reason):
    with open_dataset(write_nexus(tmp_path / "in.nxs", data_offset=field, data_scaling_factor=0.5)) as view:
        with pytest.raises(SlabcutError, match=f"data_offset.*{reason}"):
            view.with_values("physical")
        view.export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), COUNTS)
    assert "scale_factor" not in read_attributes(tmp_path / "out.h5")


def test_contradictory_scalings_are_refused(tmp_path):
    with h5py.File(write_nexus(tmp_path / "in.nxs", data_offset=2.0, data_scaling_factor=0.5), "r+") as file:
        file["entry/data/data"].attrs.update(scale_factor=0.5, add_offset=1.0)
        assert_bitwise_equal(read_physical(file["entry/data/data"]), (COUNTS + 2) / 2)
        file["entry/data/data"].attrs["add_offset"] = 2.0
        with pytest.raises(SlabcutError, match="NeXus scaling contradicts"):
            read_physical(file["entry/data/data"])


def test_nexus_axes_are_scaled(tmp_path):
    fields = {"energy": np.arange(3), "energy_offset": 700.0, "energy_scaling_factor": 10.0}
    fields |= {"offset": np.arange(4.0), "tof": np.arange(6), "tof_scaling_factor": np.arange(6) * 2.0}
    path = write_nexus(tmp_path / "in.nxs", axes=("energy", "offset", "tof"), **fields)
    with open_dataset(path) as view:
        assert_bitwise_equal(view.select("energy.value=7010").with_values("physical").read(), COUNTS[1])
        view[..., 1:3].export(tmp_path / "out.h5")
    assert read_hdf5(tmp_path / "out.h5", "energy").tolist() == [7000, 7010, 7020]
    assert read_hdf5(tmp_path / "out.h5", "tof").tolist() == [5, 13]
    assert read_physical(path, "/entry/data/energy").tolist() == [7000, 7010, 7020]


def write_nwb(path, channel_conversion=None):
    """Write an ElectricalSeries, and return its values by the formula of pynwb's `get_data_in_units`."""
    values = np.arange(100, 120, dtype="i2").reshape(10, 2)
    with h5py.File(path, "w") as file:
        series = file.create_group("acquisition/probe")
        series.attrs.update(neurodata_type="ElectricalSeries", namespace="core")
        series.create_dataset("data", data=values).attrs.update(
            conversion=0.001, offset=-0.5, resolution=0.001, unit="volts"
        )
        if channel_conversion:
            series["channel_conversion"] = channel_conversion
    return values * (0.001 * np.array(channel_conversion or 1)) + -0.5


@pytest.mark.parametrize("channel_conversion", [None, [2.0, 2.0], [1.0, 4.0]])
def test_nwb_conversion_gives_physical_values(tmp_path, channel_conversion):
    expected = write_nwb(tmp_path / "in.nwb", channel_conversion)
    with open_dataset(tmp_path / "in.nwb", "/acquisition/probe/data") as view:
        with pytest.raises(SlabcutError, match="--values physical"):
            view.export(tmp_path / "out.npy")
        view[2:, 1].export(tmp_path / "physical.h5", values="physical")
        view.export(tmp_path / "stored.h5", values="stored")
    assert_bitwise_equal(read_physical(tmp_path / "physical.h5"), expected[2:, 1])
    attributes = read_attributes(tmp_path / "physical.h5")
    assert attributes["unit"] == "volts"
    assert not {"conversion", "offset", "scale_factor"} & set(attributes)
    attributes = read_attributes(tmp_path / "stored.h5")
    if channel_conversion == [1.0, 4.0]:
        assert not {"conversion", "offset", "unit"} & set(attributes)
    else:
        assert_bitwise_equal(
            read_hdf5(tmp_path / "stored.h5") * attributes["conversion"] + attributes["offset"], expected
        )
        assert_bitwise_equal(read_physical(tmp_path / "stored.h5"), expected)


def test_an_unusable_channel_conversion_leaves_no_partial_calibration(tmp_path):
    write_nwb(tmp_path / "in.nwb")
    with h5py.File(tmp_path / "in.nwb", "r+") as file:
        file["acquisition/probe/channel_conversion"] = [1.0, 2.0, 3.0]
    with open_dataset(tmp_path / "in.nwb", "/acquisition/probe/data") as view:
        with pytest.raises(SlabcutError, match="channel_conversion has the shape 3"):
            view.with_values("physical")
        view.export(tmp_path / "out.h5")
    assert not {"conversion", "offset", "unit"} & set(read_attributes(tmp_path / "out.h5"))


def test_a_stack_of_parts_with_coefficient_arrays_is_refused(tmp_path):
    write_nwb(tmp_path / "in.nwb", [1.0, 2.0])
    with h5py.File(tmp_path / "in.nwb", "r+") as file:
        file.copy("acquisition/probe", "acquisition/probe2")
    with open_dataset(tmp_path / "in.nwb", "/acquisition/*/data") as view:
        assert view.read().shape == (2, 10, 2)
        with pytest.raises(SlabcutError, match="its own array of factors"):
            view.with_values("physical")


@pytest.mark.parametrize("values", ["stored", "physical"])
def test_scale_cast_drops_calibration_attributes(tmp_path, values):
    write_nwb(tmp_path / "in.nwb")
    with h5py.File(tmp_path / "in.nwb", "r+") as file:
        file["acquisition/probe/data"].attrs.update(gain=2.0, ScaleFactor=3.0, Units="V", note="kept")
    with open_dataset(tmp_path / "in.nwb") as view:
        view.with_values(values).astype("u1", "scale").export(tmp_path / "out.h5")
    assert [key for key in read_attributes(tmp_path / "out.h5") if not key.startswith("slabcut_")] == ["note"]


@pytest.mark.parametrize("rule", ["exact", "clip", "scale"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_detector_gaps_become_nan_in_a_float_cast(tmp_path, dtype, rule):
    frames = create_sample((2, 400, 400), "u4") % 2  # large enough to be converted in blocks
    frames[:, 200] = GAP
    expected = np.where(frames == GAP, np.nan, frames).astype(dtype)
    with open_dataset(write_hdf5(tmp_path / "in.h5", frames, (1, 400, 400), [DEFLATE])) as view:
        assert_bitwise_equal(view.astype(dtype, rule).read(), expected)
        assert_bitwise_equal(view[0, 199:202].astype("i8").astype(dtype, rule).read(), expected[0, 199:202])
        view.astype(dtype, rule).export(tmp_path / "out.npy", verify=True)
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), expected)


def test_the_largest_uint32_is_a_gap_only_in_images_and_unless_stored_values_are_chosen(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "image.h5", np.uint32([[GAP]]))) as view:
        assert view.with_values("stored").astype("f8").read() == GAP
        assert np.isnan(view.with_values("physical").read())
    with open_dataset(write_hdf5(tmp_path / "counter.h5", np.uint32([GAP]))) as view:
        assert view.astype("f8").read() == GAP
    assert from_array(np.uint32([[GAP]])).astype("f8").read() == GAP


@pytest.mark.parametrize(("dtype", "gaps"), [("u2", [65535, 65535]), ("u4", [65535, GAP]), ("i2", [-1, -2])])
def test_declared_detector_gaps_become_nan(tmp_path, dtype, gaps):
    frames, offsets = COUNTS.astype(dtype), np.arange(20.0).reshape(4, 5)
    frames[:, 1, :2] = gaps
    expected = np.where(np.isin(frames, gaps), np.nan, frames)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["entry/instrument/detector/bit_depth_image"] = 16
        file.create_group("entry/data").update(data_000001=frames[:2], data_000002=frames[2:], data_offset=offsets)
    with open_dataset(tmp_path / "master.h5") as view:
        np.testing.assert_array_equal(view.astype("f4").read(), expected)
        assert np.isnan(view.astype("f4").expression.no_data)
        np.testing.assert_array_equal(view.with_values("physical").read(), expected + offsets)


def test_gaps_of_uint32_frames_become_nan_in_a_64_bit_nxmx_dataset(tmp_path):
    with h5py.File(tmp_path / "in.nxs", "w") as file:
        file.create_group("entry/instrument/detector")
        file.update({"entry/definition": "NXmx", "entry/data/data": np.int64([[[7, GAP]]])})
    with open_dataset(tmp_path / "in.nxs", "/entry/data/data") as view:
        assert_bitwise_equal(view.astype("f4").read(), np.float32([[[7, np.nan]]]))
