"""The axes of electron microscopy, NWB, HDF-EOS5 and multi-channel Eiger files, also after a whole-file cut."""

import contextlib
import json

import h5py
import numpy as np
import pytest

from slabcut import open_dataset, open_file
from support.helpers import CORPUS_DIRECTORY, assert_bitwise_equal, create_sample

SAMPLES_DIRECTORY = CORPUS_DIRECTORY.parent / "samples"
VALUES = create_sample((6, 8, 10))
GRID_STRUCTURE = """GROUP=GridStructure
\tGROUP=GRID_1
\t\tGridName="ozone"
\t\tXDim=10
\t\tYDim=8
\t\tUpperLeftPointMtrs=(-10030000.000000,50000000.000000)
\t\tLowerRightMtrs=(9030000.000000,46000000.000000)
\t\tProjection=HE5_GCTP_GEO
\t\t\t\tDimensionName="level"
\t\t\t\tSize=6
\t\t\t\tDataFieldName="column"
\t\t\t\tDimList=("level","YDim","XDim")
\t\t\t\tDataFieldName="height"
\t\t\t\tDimList=("YDim","XDim")
\tEND_GROUP=GRID_1
END_GROUP=GridStructure
"""
GRID_PATH = "/HDFEOS/GRIDS/ozone/Data Fields"


def write_berkeley_emd(file, first_number=1):
    group = file.create_group("data/volume")
    group.attrs["emd_group_type"] = 1 if first_number else "array"
    group["data"] = VALUES
    vectors = {"z": [0.0, 1, 2, 4, 8, 16], "y": [3.0, 3.5], "x": 0.25 * np.arange(10)}
    for number, (name, vector) in enumerate(vectors.items(), first_number):
        group.create_dataset(f"dim{number}", data=vector).attrs.update(name=name, units="[n_m]")
    return "/data/volume/data"


def write_hyperspy(file):
    group = file.create_group("Experiments/scan")
    group["data"], group["metadata/exposure"] = VALUES, np.ones(3)
    group.create_group("axis-0").attrs.update(name="time", navigate=True, units="s", _type="DataAxis")
    group["axis-0/axis"] = [0.0, 1, 2, 4, 8, 16]
    for axis, name in ((1, "y"), (2, "x")):
        group.create_group(f"axis-{axis}").attrs.update(
            name=name, navigate=False, units="nm", size=VALUES.shape[axis], scale=0.25, offset=10.0 * axis
        )
    return "/Experiments/scan/data"


def write_velox(file):
    grid = {"PixelSize": {"width": "2e-10", "height": "1e-10"}, "Offset": {"x": "-1e-9", "y": "0"}}
    document = {"BinaryResult": grid | {"PixelUnitX": "m", "PixelUnitY": "m"}}
    texts = [json.dumps(document | {"Frame": frame}).encode().ljust(500, b"\0") for frame in range(10)]
    file["Data/Image/ab/Data"] = VALUES
    file["Data/Image/ab/Metadata"] = np.frombuffer(b"".join(texts), "u1").reshape(10, 500).T
    return "/Data/Image/ab/Data"


def write_nwb(file, has_timestamps=False):
    file.attrs["neurodata_type"] = "NWBFile"
    series = file.create_group("acquisition/movie")
    series.attrs["neurodata_type"] = "TwoPhotonSeries"
    series["data"] = VALUES
    file.create_dataset("general/plane/grid_spacing", data=np.float32([0.15, 0.3])).attrs["unit"] = "micrometers"
    series["imaging_plane"] = h5py.SoftLink("/general/plane")
    if has_timestamps:
        series["timestamps"] = [0.0, 1, 2, 4, 8, 16]
    else:
        series.create_dataset("starting_time", data=5.0).attrs["rate"] = np.float32(4)
    return "/acquisition/movie/data"


def write_hdfeos(file, structure=GRID_STRUCTURE):
    file["HDFEOS INFORMATION/StructMetadata.0"] = np.bytes_(structure[:100])
    file["HDFEOS INFORMATION/StructMetadata.1"] = np.bytes_(structure[100:])
    file[f"{GRID_PATH}/column"], file[f"{GRID_PATH}/height"] = VALUES, VALUES[0]
    return f"{GRID_PATH}/column"


IRREGULAR = [0, 1, 2, 4, 8, 16]
EMD_AXES = {"z": (IRREGULAR, "nm"), "y": (3 + 0.5 * np.arange(8), "nm"), "x": (0.25 * np.arange(10), "nm")}
NWB_AXES = {"X": (0.15 * np.arange(8), "micrometers"), "Y": (0.3 * np.arange(10), "micrometers")}
FORMATS = {
    "EMD 0.2": (write_berkeley_emd, "ZYX", EMD_AXES),
    "EMD 1.0": (lambda file: write_berkeley_emd(file, 0), "ZYX", EMD_AXES),
    "HyperSpy": (
        write_hyperspy,
        "TYX",
        {"time": (IRREGULAR, "s"), "y": (10 + 0.25 * np.arange(8), "nm"), "x": (20 + 0.25 * np.arange(10), "nm")},
    ),
    "Velox": (write_velox, "YXF", {"Y": (0.1 * np.arange(6), "nm"), "X": (0.2 * np.arange(8) - 1, "nm")}),
    "NWB rate": (write_nwb, "TXY", {"time": (5 + np.arange(6) / 4, "s"), **NWB_AXES}),
    "NWB timestamps": (lambda file: write_nwb(file, True), "TXY", {"time": (IRREGULAR, "s"), **NWB_AXES}),
    "HDF-EOS5": (
        write_hdfeos,
        "?YX",
        {"YDim": (49.75 - 0.5 * np.arange(8), "degrees_north"), "XDim": (2.0 * np.arange(10) - 9.5, "degrees_east")},
    ),
}


@pytest.fixture
def write_source(tmp_path):
    """A function that calls `write` on a new file, and returns the paths of the file and of its main dataset."""

    def write_file(write):
        with h5py.File(tmp_path / "in.emd", "w") as file:
            return tmp_path / "in.emd", write(file)

    return write_file


@pytest.mark.parametrize("name", FORMATS)
def test_main_dataset_opens_with_calibrated_axes(write_source, name):
    write, layout, expected_axes = FORMATS[name]
    path, dataset_path = write_source(write)
    with open_dataset(path, dataset_path if name == "HDF-EOS5" else None) as view:
        assert (view.layout, list(view.coords)) == (layout, list(expected_axes))
        assert_bitwise_equal(view.read(), VALUES)
        for axis_name, (values, unit) in expected_axes.items():
            np.testing.assert_allclose(view.coords[axis_name], values, atol=1e-12)
            assert view.coord_attrs[axis_name]["units"] == unit


CUTS = {
    "crop": lambda item: item.select("1:5, 2:8:2, 3:"),
    "bin": lambda item: item.select("2:, :, :").bin([2, 2], axes=[1, 2]),
    "list": lambda item: item.select("[0,1,3], [1,2,7], :"),
    "index": lambda item: item.select("2, :, 1:"),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", FORMATS)
def test_whole_file_cut_never_leaves_a_false_calibration(write_source, tmp_path, name, cut):
    path, dataset_path = write_source(FORMATS[name][0])
    with open_dataset(path, dataset_path) as source, contextlib.ExitStack() as stack:
        expected = CUTS[cut](source)
        with open_file(f"{path}::{dataset_path}") as file_view:
            file_view.apply(expected.recipe).export(tmp_path / "out.h5", verify=True)
        actual = stack.enter_context(open_dataset(tmp_path / "out.h5", dataset_path))
        assert_bitwise_equal(actual.read(), expected.read())
        can_express = cut in ("crop", "bin") or name.startswith(("EMD", "HyperSpy"))
        assert set(actual.coords) == set(expected.coords) if can_express else set(actual.coords) <= set(expected.coords)
        for axis_name, values in actual.coords.items():
            # NWB's pixel grid has no origin.
            offset = expected.coords[axis_name][0] * (name.startswith("NWB") and axis_name != "time")
            np.testing.assert_allclose(values + offset, expected.coords[axis_name], atol=1e-6)


def test_whole_file_cut_keeps_velox_frame_metadata_and_other_grid_fields_in_step(write_source, tmp_path):
    with open_file(write_source(write_velox)[0]) as file_view:
        file_view.select("F=[7,2]").export(tmp_path / "velox.h5")
    with open_file("{}::{}".format(*write_source(write_hdfeos))) as file_view:
        file_view.select("lat.value=47:49").export(tmp_path / "grid.h5")
    with h5py.File(tmp_path / "velox.h5") as velox, h5py.File(tmp_path / "grid.h5") as grid:
        columns = velox["Data/Image/ab/Metadata"][()].T
        assert [json.loads(column.tobytes().rstrip(b"\0"))["Frame"] for column in columns] == [7, 2]
        assert_bitwise_equal(grid[f"{GRID_PATH}/height"][()], VALUES[0, 2:6])


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("Projection", "PixelRegistration=HE5_HDFE_CORNER\nProjection", -10.5),
        ("HE5_GCTP_GEO", "HE5_GCTP_SNSOID", -10_030_000 + 953_000),
        ("Projection", "GridOrigin=HE5_HDFE_GD_LL\nProjection", None),
        ("XDim=10", "XDim=20", None),
        ("XDim=10", "XDim=ten", None),
    ],
)
def test_hdfeos_first_column_coordinate(write_source, old_text, new_text, expected):
    with open_dataset(
        *write_source(lambda file: write_hdfeos(file, GRID_STRUCTURE.replace(old_text, new_text)))
    ) as view:
        assert view.coords.get("XDim", [None])[0] == expected


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b'{"BinaryResult": 1}', b"[" * 5000])
def test_velox_image_with_malformed_metadata_opens(tmp_path, text):
    with h5py.File(tmp_path / "in.emd", "w") as file:
        file["Data/Image/ab/Data"] = VALUES
        file["Data/Image/ab/Metadata"] = np.frombuffer(text + b"\0", "u1").reshape(-1, 1)
    with open_dataset(tmp_path / "in.emd") as view:
        assert (view.shape, view.coords) == (VALUES.shape, {})


@pytest.mark.parametrize("names", [("real", "imag"), ("realFloat", "imagFloat")])
@pytest.mark.parametrize(("dtype", "options"), [("<c16", {}), (">c8", {"chunks": (2, 3, 4), "compression": "gzip"})])
def test_pairs_of_floats_open_as_complex_numbers(tmp_path, names, dtype, options):
    expected = (VALUES + 1j * VALUES[::-1]).astype(dtype)
    with h5py.File(tmp_path / "in.mat", "w") as file:
        file.create_dataset("field", data=expected.view([(name, expected.real.dtype) for name in names]), **options)
    with open_dataset(tmp_path / "in.mat") as view:
        assert_bitwise_equal(view[1:, ::-2].transpose([2, 0, 1]).read(), expected[1:, ::-2].transpose(2, 0, 1))


def test_eiger_channels_have_their_layout_gaps_and_masks(tmp_path):
    frames = np.ones((3, 2, 4, 5), "u2")
    frames[..., 3, :] = 65535
    frames[:, 0, 0, 0] = frames[:, 1, 1, 1] = 1000
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["entry/definition"], file["entry/data/data"], file["entry/data/channel"] = "NXmx", frames, ["a", "b"]
        file["entry/instrument/detector/pixel_mask_applied"] = True
        for index, name in enumerate("ab"):
            file[f"entry/instrument/detector/{name}_channel/pixel_mask"] = np.uint32(frames[0, index] == 1000)
    with open_dataset(tmp_path / "master.h5", "entry/data/data") as view:
        assert view.layout == "FCHW"
        assert view.reduce("sum", axis_names="HW").read().tolist() == [[14, 14]] * 3


@pytest.mark.parametrize(
    ("shape", "attributes", "expected"),
    [
        ((6, 8), {"element_size_um": [0.25, 0.5]}, [(0.25, "um"), (0.5, "um")]),
        ((6, 8, 3), {"element_size_um": [0.25, 0.5]}, [(0.25, "um"), (0.5, "um")]),
        ((6, 8), {"axis_units": '{"y": "nm", "x": "cm"}'}, [(1, "nm"), (1, "cm")]),
        ((6, 8), {"axis_units": "[1]"}, []),
    ],
)
def test_fiji_and_ilastik_pixel_sizes(tmp_path, shape, attributes, expected):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", shape, "u1")
        dataset.attrs.update(attributes)
        if "axis_units" in attributes:
            dataset.attrs["axistags"] = json.dumps({"axes": [{"key": key, "resolution": 1} for key in "yx"]})
    with open_dataset(tmp_path / "in.h5") as view:
        assert list(view.coords) == list(view.dims[: len(expected)])
        assert [(values[1], view.coord_attrs[name]["units"]) for name, values in view.coords.items()] == expected


@pytest.mark.skipif(not SAMPLES_DIRECTORY.is_dir(), reason="the public sample files are absent")
def test_public_files_open_with_their_axes():
    with open_dataset(SAMPLES_DIRECTORY / "example2_v3.1.hspy") as view:
        assert view.coords["x"][0] == pytest.approx(137.10422703623772)
    with open_dataset(SAMPLES_DIRECTORY / "prismatic_Si100_3D.emd") as view:
        assert [item["units"] for item in view.coord_attrs.values()] == ["nm", "nm", "mrad"]
    with open_dataset(SAMPLES_DIRECTORY / "fei_example_tem_stack.emd") as view:
        assert (view.layout, np.diff(view.coords["X"])[0]) == ("YXF", pytest.approx(8.17288e-3))
    fields_path = "/HDFEOS/GRIDS/OMI Total Column Amount SO2/Data Fields"
    with open_dataset(SAMPLES_DIRECTORY / "OMI_L3_OMSO2e.he5", f"{fields_path}/Latitude") as view:
        np.testing.assert_array_equal(view.coords["YDim"], view[:, 0].read())
