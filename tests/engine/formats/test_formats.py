"""Format-specific behavior of the writers, checked with each format's standard reader."""

import csv
import json
import subprocess
import sys

import av
import h5py
import numpy as np
import pytest
import tifffile
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from slabcut.app.main import main
from slabcut.engine import SlabcutError, UsageError, from_array, open_dataset
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.registry import estimate_output_bytes
from slabcut.engine.formats.tiff import writer as tiff
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.storage.atomic import iter_files
from support.helpers import (
    DEFLATE,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    snapshot_directory,
    write_hdf5,
)

READERS = {
    "zarr": lambda path: zarr.open_group(path, mode="r")["data"][...],
    "tif": tifffile.imread,
}


@pytest.mark.parametrize(
    ("suffix", "compression"),
    [("zarr", name) for name in (None, "none", "gzip", "lz4", "bitshuffle")]
    + [("tif", name) for name in (None, "gzip:2", "zstd")],
)
@settings(max_examples=15)
@given(data=st.data())
def test_any_selection_round_trips(tmp_path_factory, set_config, suffix, compression, data):
    set_config(block_bytes=200, min_write_bytes=8, tiff_strip_bytes=40)
    dtype = data.draw(st.sampled_from(["u1", ">i2", "<u2", "<f2", "<f4", ">f8", "<i8", "<c16"]))
    values, directory = create_sample((3, 5, 9, 11), dtype, noise=True), tmp_path_factory.mktemp("export")
    order = data.draw(st.permutations(range(4)))
    index = data.draw(create_index_strategy(values.transpose(order).shape))
    expected = values.transpose(order)[(*index, ...)]
    with open_dataset(write_hdf5(directory / "in.h5", values, (2, 3, 4, 5), [DEFLATE], "TCYX")) as view:
        result = view.transpose(order)[index]
        if suffix == "tif" and (result.ndim < 2 or not result.size):
            with pytest.raises(SlabcutError, match="rows and columns"):
                result.export(directory / "out.tif")
            return
        chunks = data.draw(st.none() | st.tuples(*[st.integers(3, 12)] * result.ndim)) if suffix == "zarr" else None
        result.export(directory / f"out.{suffix}", compression=compression, chunks=chunks, verify=True)
    if suffix == "tif" and dtype in ("u1", ">i2", "<u2", "<f4"):  # ImageJ's page order
        channel_count = result.shape[-1]
        is_rgb = (dtype == "u1" and channel_count in (3, 4)) or (result.layout == "YXC" and channel_count == 3)
        if result.layout == "CTYX":
            expected = expected.swapaxes(0, 1)
        elif result.layout in ("TYXC", "YXC") and channel_count > 1 and not is_rgb:
            expected = np.moveaxis(expected, -1, -3)
    assert_bitwise_equal(
        np.asarray(READERS[suffix](directory / f"out.{suffix}")), expected.astype(values.dtype.newbyteorder("="))
    )


@pytest.fixture
def stack(tmp_path):
    """A view and its expected values: a selection of TCZYX data with 2 x 0.5 x 0.25 um voxels and a 30 s interval."""
    values = create_sample((4, 2, 6, 20, 30))
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (1, 1, 1, 20, 30), [DEFLATE], "TCZYX"), "r+") as file:
        file["data"].attrs.update(element_size_um=np.float32([2, 0.5, 0.25]), note="<b>5 \N{MICRO SIGN}M</b> & more")
        file["time"] = np.arange(4) * 30.0
        file["time"].attrs["units"] = "seconds"
        file["time"].make_scale("time")
        file["data"].dims[0].attach_scale(file["time"])
    with open_dataset(tmp_path / "in.h5", "data") as view:
        yield view[1:, :, 1::2, 4:, 3::3], values[1:, :, 1::2, 4:, 3::3]


def test_ome_zarr_is_valid_and_has_scale_and_translation(stack, tmp_path):
    models = pytest.importorskip("ome_zarr_models.v05.image", reason="it lags behind the newest Python")
    stack[0].export(tmp_path / "out.ome.zarr", verify=True)
    group = zarr.open_group(tmp_path / "out.ome.zarr", mode="r")
    (image,) = models.Image.from_zarr(group).ome_attributes.multiscales
    assert [(axis.name, axis.type, axis.unit) for axis in image.axes] == [
        ("t", "time", "second"),
        ("c", "channel", None),
        *((name, "space", "micrometer") for name in "zyx"),
    ]
    scale, translation = image.datasets[0].coordinateTransformations
    assert (scale.scale, translation.translation) == ([30, 1, 4, 0.5, 0.75], [30, 0, 2, 2, 0.75])
    assert_bitwise_equal(group[image.datasets[0].path][...], stack[1])
    stack[0][0, 0].export(tmp_path / "out.ome.zarr", overwrite=True)
    assert zarr.open_array(tmp_path / "out.ome.zarr/0").attrs["time_coordinate"] == 30


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("order", "axes"), [("TCZYX", "TCZYX"), ("ZTCYX", "ZTCYX"), ("TZYXC", "TZYXS")])
def test_ome_tiff_has_axes_and_voxel_size(stack, tmp_path, compression, order, axes):
    stack[0].transpose(order).export(tmp_path / "out.ome.tif", compression=compression, verify=True)
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as file:
        assert file.series[0].axes == axes
        assert_bitwise_equal(file.asarray(), stack[1].transpose(list(map("TCZYX".index, order))))
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    pixels = image["Pixels"]
    assert [pixels[f"PhysicalSize{letter}"] for letter in "ZYX"] == [4, 0.5, 0.75]
    assert (pixels["PhysicalSizeXUnit"], pixels["TimeIncrement"]) == ("\N{MICRO SIGN}m", 30)
    description = json.loads(image["Description"])
    assert (description["attributes"]["slabcut_source"], description["axes"][order.index("Z")]["origin"]) == (
        "in.h5::/data",
        2,
    )
    assert description["attributes"]["note"] == "<b>5 \N{MICRO SIGN}M</b> & more"


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_tiff_round_trips_short_axes(tmp_path, set_config, name, compression, dtype):
    set_config(tiff_strip_bytes=20)
    shapes = [("ZYX", shape) for shape in ((5, 6, 1), (5, 1, 1), (1, 1, 1), (3, 5, 6), (5, 6, 3), (5, 1, 4))]
    shapes += [("ZYXC", (2, rows, 6, channels)) for channels in (2, 3, 4, 5) for rows in (1, 7)]
    for layout, shape in shapes:
        values = create_sample(shape, dtype)
        from_array(values, layout).export(tmp_path / name, compression=compression, overwrite=True, verify=True)
        if name == "out.tif" and layout == "ZYXC" and not (dtype == "u1" and shape[-1] in (3, 4)):
            values = np.moveaxis(values, -1, 1)
        assert_bitwise_equal(tifffile.imread(tmp_path / name).squeeze(), values.squeeze())


def test_tiff_is_an_imagej_hyperstack_if_dtype_allows(stack, tmp_path):
    stack[0].transpose("TZCYX").export(tmp_path / "imagej.tif", verify=True)
    stack[0].astype("f8").export(tmp_path / "default.tif")
    with (
        tifffile.TiffFile(tmp_path / "imagej.tif") as imagej_file,
        tifffile.TiffFile(tmp_path / "default.tif") as default_file,
    ):
        assert (imagej_file.series[0].axes, default_file.series[0].axes, imagej_file.is_bigtiff) == (
            "TZCYX",
            "TCZYX",
            False,
        )
        assert_bitwise_equal(imagej_file.asarray(), stack[1].swapaxes(1, 2))
        assert [imagej_file.imagej_metadata[key] for key in ("spacing", "unit", "finterval")] == [4, "um", 30]
        assert imagej_file.pages[0].resolution == pytest.approx((1 / 0.75, 2))
        assert default_file.pages[0].get_resolution("micrometer") == pytest.approx((1 / 0.75, 2))
        assert default_file.shaped_metadata[0]["slabcut"]["axes"][2]["spacing"] == 4


def read_as_imagej(path):
    """Return the TZCYX values, unit and calibration of `path` as ImageJ reads them, from the last ImageDescription."""
    with tifffile.TiffFile(path) as file:
        first_page = file.pages[0]
        description = first_page.tags.getall("ImageDescription")[-1].value
        entries = dict(line.split("=") for line in description.splitlines())
        pages = np.stack([page.asarray() for page in file.pages])
        page_counts = [int(entries.get(key, 1)) for key in ("frames", "slices", "channels")]
        assert (description[:7], int(entries["images"])) == ("ImageJ=", len(pages))
        values = pages.reshape(*page_counts, first_page.imagelength, first_page.imagewidth)
        pixel_size = [1 / resolution for resolution in reversed(first_page.resolution)]
        return values, entries["unit"], [float(entries["finterval"]), float(entries["spacing"]), *pixel_size]


@pytest.mark.parametrize(("dtype", "compression"), [("u2", "none"), ("f4", "gzip"), ("u4", "none")])
@pytest.mark.parametrize("selection", ["", "T=:1", "C=:1", "Z=:1", "Y=:1", "X=:1", ":1, :1, :1, :1, :1"])
@pytest.mark.parametrize("order", ["TCZYX", "ZTCYX"])
def test_imagej_reads_the_axes_and_calibration(stack, tmp_path, order, selection, dtype, compression):
    view = stack[0].select(selection).astype(dtype)
    report = view.transpose(order).export(tmp_path / "out.tif", compression=compression, verify=True)
    expected = view.read().swapaxes(1, 2)
    values, unit, calibration = read_as_imagej(tmp_path / "out.tif")
    assert_bitwise_equal(values, expected)
    # An axis of length 1 has no step, so it has the source's spacing.
    depth, width = 4 if view.shape[2] > 1 else 2, 0.75 if view.shape[4] > 1 else 0.25
    assert (unit, calibration) == ("um", pytest.approx([30, depth, 0.5, width]))
    assert_bitwise_equal(tifffile.imread(tmp_path / "out.tif"), expected)
    assert "reordered to TZCYX" in report.format


@pytest.mark.parametrize(("dtype", "compression"), [("u2", "none"), ("f4", "gzip")])
def test_imagej_reads_a_channel_last_stack(stack, tmp_path, dtype, compression):
    view = stack[0].astype(dtype)
    view.transpose("ZTYXC").export(tmp_path / "out.tif", compression=compression, verify=True)
    values, unit, calibration = read_as_imagej(tmp_path / "out.tif")
    assert_bitwise_equal(values, view.read().swapaxes(1, 2))
    assert (unit, calibration) == ("um", pytest.approx([30, 4, 0.5, 0.75]))


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("layout", ["", "TZCYX", "TZYXC", "XYZCT"])
def test_a_tiff_of_one_pixel_verifies(tmp_path, layout, compression):
    values = np.full((1,) * 5, 7, "u2")
    assert from_array(values, layout).export(tmp_path / "out.tif", compression=compression, verify=True).verified
    assert_bitwise_equal(tifffile.imread(tmp_path / "out.tif"), values)


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
def test_large_tiff_is_bigtiff(stack, tmp_path, monkeypatch, name):
    large_view = from_array(np.broadcast_to(np.uint8(0), (4096, 1024, 1024)), "ZYX")
    assert "BigTIFF" in large_view.export(tmp_path / name, dry_run=True).format
    assert "BigTIFF" not in large_view[:4000].export(tmp_path / name, dry_run=True).format
    monkeypatch.setattr(tiff, "MAX_CLASSIC_TIFF_BYTES", 1000)
    stack[0].export(tmp_path / name)
    with tifffile.TiffFile(tmp_path / name) as file:
        assert file.is_bigtiff
        assert_bitwise_equal(file.asarray(), stack[1].swapaxes(1, 2) if name == "out.tif" else stack[1])


def test_zarr_opens_in_xarray_and_npy_can_be_memory_mapped(stack, tmp_path):
    stack[0].export(tmp_path / "out.zarr")
    data = xarray.open_zarr(tmp_path / "out.zarr")["data"]
    assert (data.dims, data["time"].values.tolist()) == (("time", "C", "Z", "Y", "X"), [30, 60, 90])
    assert (data["Z"].values.tolist(), data["Z"].attrs["units"]) == ([2, 6, 10], "um")
    stack[0].export(tmp_path / "out.npy", verify=True)
    assert_bitwise_equal(np.load(tmp_path / "out.npy", mmap_mode="r"), stack[1])


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("dtype", ["i8", "u8", "f2", "f4", ">f8", "g"])
@pytest.mark.parametrize("shape", [(), (50,), (30, 7)])
def test_csv_numbers_are_exact(tmp_path, set_config, dtype, shape):
    set_config(block_bytes=100)
    values = create_sample(shape, dtype, noise=True) if dtype != "g" else np.asarray(create_sample(shape, "g") / 7)
    from_array(values).export(tmp_path / "out.csv", verify=True)
    actual = np.array([[values.dtype.type(cell) for cell in row] for row in read_csv_rows(tmp_path / "out.csv")])
    np.testing.assert_array_equal(actual.reshape(shape), values)


def test_csv_text_is_never_a_formula(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\t=x", "'quoted", 'a,"b"\n=c', "plain"]
    dtype = [("=name", h5py.string_dtype()), ("at", [("x", "i8"), ("y", "f4", (2,))])]
    table = np.array([(text, (-(2**62) - 1, (0.1, -1))) for text in texts], dtype)
    with open_dataset(write_hdf5(tmp_path / "in.h5", table), "data") as view:
        view.export(tmp_path / "out.csv", verify=True)
        view.export(tmp_path / "out.h5", verify=True)
    header, *rows = read_csv_rows(tmp_path / "out.csv")
    assert header == ["'=name", "at.x", "at.y[0]", "at.y[1]"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts[:5]), *texts[5:]]
    assert rows[0][1:] == [str(-(2**62) - 1), "0.1", "-1.0"]


def test_png_frames_are_marked_as_rendered(tmp_path):
    values = create_sample((2, 3, 9, 12)) * 10
    report = from_array(values, "TZYX").export(tmp_path / "out.png", levels=(0, 51), verify=True)
    assert ("rendered" in report.format, len(snapshot_directory(tmp_path / "out_frames"))) == (True, 6)
    with Image.open(tmp_path / "out_frames/0001_0002.png") as image:
        assert_bitwise_equal(np.asarray(image), np.minimum(values[1, 2] * 5, 255).astype("u1"))
        assert image.text["Comment"].startswith("Rendered by slabcut for showing, with levels 0 to 51")
    with pytest.raises(SlabcutError, match="never replaced"):
        from_array(values).export(tmp_path / "out.png", overwrite=True)
    colors = create_sample((3, 9, 12), "u1", noise=True)
    with pytest.raises(SlabcutError, match="may hold colors"):
        from_array(colors.T).export(tmp_path / "one.png")
    from_array(colors, "CHW").export(tmp_path / "one.png")
    with Image.open(tmp_path / "one.png") as image:
        assert_bitwise_equal(np.asarray(image), np.moveaxis(colors, 0, -1).copy())


def test_mp4_has_frames_in_order(tmp_path, set_config):
    set_config(block_bytes=100)
    write_hdf5(tmp_path / "in.h5", np.arange(6.0)[:, None, None] * np.ones((33, 47)) + 100)
    assert main(["export", f"{tmp_path}/in.h5", "-o", f"{tmp_path}/out.mp4", "--fps", "12", "--verify"]) == 0
    with av.open(tmp_path / "out.mp4") as video:
        assert "Rendered" in video.metadata["comment"]
        assert video.streams.video[0].average_rate == 12
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert frames.shape == (6, 34, 48, 3)
    np.testing.assert_allclose(frames.mean(axis=(1, 2, 3)), np.arange(6) * 51, atol=3)


@pytest.mark.parametrize(
    ("values", "layout", "name", "message"),
    [
        (
            create_sample((2, 3, 4)),
            "",
            "out.csv",
            r"at most two axes.*can hold it: \.h5, \.nxs, \.nc, \.zarr, \.tif, \.npy, \.png, \.mp4\.",
        ),
        (create_sample(5), "", "out.tif", r"rows and columns.*can hold it: \.h5, \.nxs, \.nc, \.zarr, \.npy, \.csv\."),
        (
            create_sample((2, 3), "S3"),
            "",
            "out.zarr",
            r"no standard type for text.*can hold it: \.h5, \.nc, \.npy, \.csv\.",
        ),
        (create_sample((2, 3), "i8"), "YX", "out.ome.tif", "no type for int64"),
        (create_sample((2, 3), "c8"), "", "out.png", "real numbers"),
        (create_sample((2, 3, 4)), "", "out.ome.zarr", "Give a layout"),
        (create_sample((2, 3, 4)), "NHW", "out.ome.tif", "the result has NHW"),
        (create_sample((2, 3, 4)), "HWC", "out.ome.zarr", "in the order CHW"),
        (create_sample((2, 3, 4)), "XYZ", "out.ome.tif", "in the order ZYX"),
    ],
)
def test_unsupported_result_is_rejected_with_alternatives(tmp_path, values, layout, name, message):
    with pytest.raises(SlabcutError, match=message):
        from_array(values, layout).export(tmp_path / name)
    assert not snapshot_directory(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.tif", {"compression": "lz4"}),
        ("out.tif", {"chunks": (2, 2)}),
        ("out.ome.zarr::/x", {}),
        ("out.zarr::/../x", {}),
        ("out.zarr::/zarr.json", {}),
        ("out.h5", {"levels": (0, 1)}),
        ("out.png", {"levels": (1, 0)}),
        ("out.png", {"fps": 3}),
        ("out.mp4", {"fps": 0}),
        ("out.h5", {"memory": "lots"}),
        ("out.h5", {"values": "real"}),
    ],
)
def test_invalid_or_unsupported_option_is_rejected(tmp_path, name, options):
    with pytest.raises(UsageError):
        from_array(create_sample((4, 4))).export(f"{tmp_path}/{name}", **options)


@pytest.mark.parametrize("name", ["out.h5", "out.zarr", "out.tif", "out.npy", "out.csv", "out.png"])
def test_size_estimate_is_within_20_percent(tmp_path, name):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((600, 500)), (100, 500), [DEFLATE])) as view:
        result = view.astype("u2", "scale")
        estimate = estimate_output_bytes(result.expression, tmp_path / name, ExportOptions(), ExecutionContext("cpu"))
        assert result.expression.casts[0].scale_range is None
        result.export(tmp_path / name)
    assert estimate == pytest.approx(sum(file.stat().st_size for file in iter_files(tmp_path / name)), rel=0.2)


def test_format_libraries_are_imported_lazily(tmp_path):
    write_hdf5(tmp_path / "in.h5", create_sample((4, 4)))
    code = "import sys; from slabcut.app.main import main; main('export in.h5 -o o.npy'.split()); print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "h5py" in loaded_modules
    assert not {"zarr", "tifffile", "av", "isal", "imagecodecs"} & set(loaded_modules)


@pytest.mark.parametrize(("fill_value", "file_count"), [(None, 2), (7, 4)])
def test_zarr_omits_zero_chunks_if_fill_value_is_zero(tmp_path, fill_value, file_count):
    values = np.zeros((4, 500), "f4")
    values[1, -1], values[2, 0] = 1, -0.0
    with h5py.File.in_memory() as file:
        view = open_dataset(file.create_dataset("data", data=values, chunks=(1, 500), fillvalue=fill_value))
        view.export(tmp_path / "out.zarr", verify=True)
    assert len(list((tmp_path / "out.zarr/data/c").glob("*/*"))) == file_count
    assert zarr.open_array(tmp_path / "out.zarr/data")[...].tobytes() == values.tobytes()
