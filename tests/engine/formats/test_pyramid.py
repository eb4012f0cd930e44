"""Pyramids in OME-Zarr and OME-TIFF, against NumPy and the formats' own libraries."""

import json
import threading
import warnings

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.app.main import main
from slabcut.engine import CancelledError, SlabcutError, UsageError, export_many, from_array, open_dataset
from slabcut.engine.formats.base import MismatchError
from slabcut.engine.formats.pyramid import Pyramid
from slabcut.engine.sources.base import ArrayReader

SUFFIXES = [".ome.zarr", ".ome.tif"]


def halve_plane(values, axes=(-2, -1), method="mean"):
    factors = [1] * values.ndim
    for axis in axes:
        factors[axis] = min(2, values.shape[axis])
    shape = [extent // factor for extent, factor in zip(values.shape, factors, strict=True)]
    bins = values[tuple(slice(extent * factor) for extent, factor in zip(shape, factors, strict=True))]
    bins = bins.reshape([extent for pair in zip(shape, factors, strict=True) for extent in pair])
    bins = bins.transpose(*range(0, bins.ndim, 2), *range(1, bins.ndim, 2)).reshape(*shape, -1)
    if method == "mode":
        return np.apply_along_axis(lambda items: np.bincount(items).argmax(), -1, bins).astype(values.dtype)
    with warnings.catch_warnings(action="ignore"):
        means = np.nanmean(bins.astype("f8"), -1)
    return (means if values.dtype.kind == "f" else np.rint(means)).astype(values.dtype)


def read_levels(path):
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as tiff:
            return [level.asarray() for level in tiff.series[0].levels]
    group = zarr.open_group(path, mode="r")
    datasets = group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]
    return [group[dataset["path"]][...] for dataset in datasets]


def assert_levels(path, values, level_count, **halving_options):
    levels = read_levels(path)
    assert len(levels) == level_count
    for level in levels:
        assert level.dtype == values.dtype.newbyteorder("=")
        np.testing.assert_array_equal(level.squeeze(), values.squeeze())
        values = halve_plane(values, **halving_options)


def create_values(shape, dtype="u2"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("raw", data=create_values((3, 45, 70)), chunks=(2, 8, 8))
        dataset.attrs["element_size_um"] = [2.0, 0.5, 0.25]
    with open_dataset(tmp_path / "in.h5") as view:
        yield view.with_layout("ZYX")


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(8, 40)),
    chunks=st.tuples(st.integers(1, 3), st.integers(5, 16), st.integers(5, 16)),
    dtype=st.sampled_from(["u1", ">i2", "u2", "i4", "f4"]),
    suffix=st.sampled_from(SUFFIXES),
)
def test_levels_equal_numpy(tmp_path_factory, shape, chunks, dtype, suffix):
    values, path = create_values(shape, dtype), tmp_path_factory.mktemp("pyramid") / f"out{suffix}"
    from_array(values, "ZYX").export(path, pyramid=4, verify=True, chunks=chunks if "zarr" in suffix else None)
    assert_levels(path, values, 4)


@pytest.mark.parametrize("options", [{}, {"shards": (2, 16, 32)}, {"ome_version": "0.4", "compression": "lz4"}])
@pytest.mark.parametrize("max_unit_bytes", [1, 2**25])
def test_small_blocks_and_later_passes_give_the_same_levels(source, tmp_path, set_config, options, max_unit_bytes):
    set_config(block_bytes=2048, min_block_bytes=1, max_pyramid_unit_bytes=max_unit_bytes)
    source.export(path := tmp_path / "out.ome.zarr", pyramid=3, chunks=(2, 16, 16), verify=True, **options)
    assert_levels(path, source.read(), 3)
    assert zarr.open_array(path / "0").shards == options.get("shards")
    assert zarr.open_array(path / "2").metadata.zarr_format == (2 if "ome_version" in options else 3)
    with open_dataset(path) as view:
        np.testing.assert_array_equal(view.read(), source.read())


@pytest.mark.parametrize("compression", ["none", "gzip", "zstd"])
def test_color_tiff_has_tiles_at_every_level(tmp_path, set_config, compression):
    set_config(block_bytes=2**18, min_block_bytes=1)
    values = create_values((2, 300, 530, 3), "u1")
    from_array(values, "FHWC").export(
        path := tmp_path / "out.ome.tif", pyramid=10, compression=compression, verify=True
    )
    assert_levels(path, values, 10, axes=(1, 2))
    with tifffile.TiffFile(path) as tiff:
        assert all(level.keyframe.is_tiled for level in tiff.series[0].levels)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_source_is_read_once(tmp_path, set_config, suffix):
    set_config(block_bytes=2**12, min_block_bytes=1, max_pyramid_unit_bytes=1)
    view, read_counts = from_array(np.ones((64, 96), "u2")), np.zeros((64, 96), int)

    def read_selection(selection, out, context):
        read_counts[np.ix_(*selection)] += 1
        out[...] = 1

    view.expression.source.store = ArrayReader("NumPy", read_selection)
    view.export(tmp_path / f"out{suffix}", pyramid=4, chunks=(16, 32) if "zarr" in suffix else None)
    assert (read_counts == 1).all()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_levels_reopen_with_their_scale_and_half_voxel_offset(source, tmp_path, suffix):
    source.select("X=10:").export(path := tmp_path / f"out{suffix}", pyramid=3)
    with open_dataset(path) as view:
        levels = view.expression.source.find_resolution_levels()
    assert [(level.factors, level.offsets) for level in levels] == [
        ((1, 2, 2), (0, 0.5, 0.5)),
        ((1, 4, 4), (0, 1.5, 1.5)),
    ]
    with open_dataset(path, levels[1].path) as view:
        coordinates = view.to_xarray().coords.values()
    assert [item.values[:2].tolist() for item in coordinates] == [[0, 2], [0.75, 2.75], [2.875, 3.875]]


@pytest.mark.parametrize(("shape", "level_count"), [((512, 512), 1), ((3, 513), 2), ((2049, 9), 3), ((2052, 9), 4)])
def test_auto_halves_until_a_plane_fits(tmp_path, shape, level_count):
    from_array(np.ones(shape, "u1")).export(path := tmp_path / "out.ome.zarr", pyramid=" Auto ")
    assert len(read_levels(path)) == level_count


@pytest.mark.parametrize(
    ("name", "option", "method"),
    [("labels", None, "mode"), ("gt", None, "mode"), ("cells", "mode", "mode"), ("labels", "mean", "mean")],
)
def test_labels_take_their_mode(tmp_path, name, option, method):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file[name] = values = create_values((12, 14)) % 3 * 50
    with open_dataset(tmp_path / "in.h5") as view:
        report = view.export(path := tmp_path / "out.ome.tif", pyramid=3, pyramid_method=option)
    assert f"3 levels by {method}" in report.format
    assert_levels(path, values, 3, method=method)


@pytest.mark.parametrize(("dtype", "invalid"), [("f4", np.nan), ("u4", 2**32 - 1)])
def test_mean_skips_invalid_values(tmp_path, dtype, invalid):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"] = np.array([[invalid, 2, invalid, invalid], [4, 6, invalid, invalid]], dtype)
    with open_dataset(tmp_path / "in.h5") as view:
        view.export(path := tmp_path / "out.ome.zarr", pyramid=2)
    np.testing.assert_array_equal(read_levels(path)[1], np.array([[4, invalid]], dtype))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_verification_covers_coarser_levels(source, tmp_path, monkeypatch, suffix):
    downsample, is_writing = Pyramid.downsample, True

    def report_progress(done_bytes, total_bytes):
        nonlocal is_writing
        is_writing = 2 * done_bytes < total_bytes

    monkeypatch.setattr(Pyramid, "downsample", lambda *args: downsample(*args) + (is_writing and args[1] == 2))
    with pytest.raises(MismatchError):
        source.export(tmp_path / f"out{suffix}", pyramid=3, verify=True, progress=report_progress)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cancel_after_the_source_is_read_leaves_nothing(source, tmp_path, set_config, suffix):
    set_config(max_pyramid_unit_bytes=1)
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        source.export(
            tmp_path / f"out{suffix}",
            pyramid=3,
            cancel=cancel,
            progress=lambda done, total: done < total or cancel.set(),
        )
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


@pytest.mark.parametrize(
    ("suffix", "options"), [(".ome.zarr", {}), (".ome.zarr", {"ome_version": "0.4"}), (".ome.tif", {})]
)
def test_batch_resumes_only_complete_pyramids(source, tmp_path, suffix, options):
    def export_once(pyramid):
        output = tmp_path / f"{{stem}}{suffix}"
        settings = {"skip_existing": True, "overwrite": True, "workers": 0, **options}
        return export_many(tmp_path / "in.h5", output, source.recipe, pyramid=pyramid, **settings).outcomes[0].status

    assert [export_once(2), export_once(2), export_once(3)] == ["written", "skipped", "written"]
    path = tmp_path / f"in{suffix}"
    if path.is_dir():
        next(file for file in (path / "2").rglob("0") if file.is_file()).unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    assert export_once(3) == "written"
    assert_levels(path, source.read(), 3)


@pytest.mark.parametrize(
    ("source_chunks", "chunks"),
    [((2, 4, 64, 64), (1, 4, 64, 64)), ((1, 1, 1, 1100), (1, 1, 512, 512)), ((1, 16, 1100, 1100), (1, 4, 512, 512))],
)
def test_default_chunks_are_tiles_of_one_channel(tmp_path, source_chunks, chunks):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (2, 16, 1100, 1100), "u2", chunks=source_chunks)
    with open_dataset(tmp_path / "in.h5") as view:
        report = view.with_layout("CZYX").export(tmp_path / "out.ome.zarr", pyramid=2, dry_run=True)
    assert f"chunks {'x'.join(map(str, chunks))}," in report.format


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_levels_reopen_with_their_axes_of_length_one(tmp_path, suffix):
    values = create_values((1, 2, 1, 8, 12))
    from_array(values, "TCZYX").export(path := tmp_path / f"out{suffix}", pyramid=2)
    with open_dataset(path) as view:
        (level,) = view.expression.source.find_resolution_levels()
    with open_dataset(path, level.path) as view:
        assert view.layout == "TCZYX"
        np.testing.assert_array_equal(view.read(), halve_plane(values), strict=True)


def test_overwrite_keeps_labels_that_another_program_added(source, tmp_path):
    source.export(path := tmp_path / "out.ome.zarr", pyramid=2)
    zarr.open_group(path).create_group("labels").create_array("cells", shape=(2,), dtype="u1")
    with pytest.raises(SlabcutError, match="holds other data"):
        source.export(path, overwrite=True)


def test_command_line_options(source, tmp_path):
    arguments = ["export", str(tmp_path / "in.h5"), "--layout", "ZYX", "-o", str(path := tmp_path / "out.ome.zarr")]
    assert main([*arguments, "--pyramid", "2", "--pyramid-method", "Mode", "--shards", "2, 45, 70"]) == 0
    assert_levels(path, source.read(), 2, method="mode")
    assert main([*arguments, "--ome-version", "0.4", "--overwrite"]) == 0
    assert json.loads((path / ".zattrs").read_text())["multiscales"][0]["version"] == "0.4"


@pytest.mark.parametrize("shards", ["auto", (2, 16, 70)])
def test_plain_zarr_has_shards(source, tmp_path, shards):
    source.export(path := tmp_path / "out.zarr", shards=shards, verify=True)
    array = zarr.open_array(path / "data")
    assert (array.chunks, array.shards) == ((2, 8, 8), (4, 48, 72) if shards == "auto" else (2, 16, 72))


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (".h5", {"pyramid": 2}, "takes no pyramid"),
        (".ome.tif", {"shards": "auto", "ome_version": "0.4"}, "no shards and no OME-Zarr version"),
        *((".ome.tif", {"pyramid": value}, "auto or a number") for value in (0, -1, 2.5, True, "many", "")),
        (".ome.tif", {"pyramid": 8}, "45x70 has at most 7 levels"),
        (".ome.tif", {"pyramid_method": "mode"}, "needs `pyramid`"),
        (".ome.tif", {"pyramid": 2, "pyramid_method": "max"}, "mean or mode"),
        (".ome.zarr", {"ome_version": "0.3"}, "0.5 or 0.4"),
        (".ome.zarr", {"ome_version": 0.4, "shards": "auto"}, "has no `shards`"),
        (".zarr", {"shards": (2, 12, 16)}, "multiple of the chunk shape 2x8x8"),
        (".zarr", {"shards": (16, 16)}, "3 axes"),
        (".zarr", {"shards": "2,0,8"}, "positive extent"),
    ],
)
def test_invalid_options(source, tmp_path, suffix, options, message):
    with pytest.raises(SlabcutError, match=message):
        source.export(tmp_path / f"out{suffix}", **options)


def test_shard_must_fit_in_memory(tmp_path):
    view = from_array(np.broadcast_to(np.uint8(0), (2**14, 2**14)))
    with pytest.raises(UsageError, match="Raise `memory`"):
        view.export(tmp_path / "out.zarr", shards=view.shape, dry_run=True)
