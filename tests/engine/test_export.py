"""Exports to HDF5 and NumPy: codecs, attributes, and the protection of existing data."""

import os
import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.formats.hdf5.writer import dataset_encoder
from slabcut.engine.runtime.thread_pool import get_core_count
from support.helpers import (
    DEFLATE,
    DTYPES,
    FAST_PIPELINES,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    snapshot_directory,
    write_hdf5,
)

VALUES = create_sample((6, 20, 30))


@pytest.fixture
def source(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, (1, 16, 16), [DEFLATE], "FHW")) as view:
        yield view


@pytest.fixture
def small_blocks(set_config):
    set_config(block_bytes=200, min_write_bytes=8)


def read_filters(path):
    """Return the ID and values of each filter of /data in the file `path`."""
    with h5py.File(path) as file:
        properties = file["data"].id.get_create_plist()
        return [properties.get_filter(index)[::2] for index in range(properties.get_nfilters())]


@pytest.mark.parametrize("pipeline", FAST_PIPELINES)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_source_codec_is_inherited_and_runs_outside_libhdf5(tmp_path, monkeypatch, pipeline, dtype):
    values = create_sample((3, 101, 203), dtype)
    values[1] = create_sample(values.shape[1:], dtype, noise=True)
    path = write_hdf5(tmp_path / "in.h5", values, (1, 101, 203), FAST_PIPELINES[pipeline])
    monkeypatch.delattr(dataset_encoder, "_store_with_libhdf5")
    with open_dataset(path) as view:
        view.export(tmp_path / "out.h5")
        view[:, 1:].export(tmp_path / "crop.h5")
        view[0, 0, :3].export(tmp_path / "tiny.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values)
    assert_bitwise_equal(read_hdf5(tmp_path / "crop.h5"), values[:, 1:])
    assert_bitwise_equal(read_hdf5(tmp_path / "tiny.h5"), values[0, 0, :3])
    assert read_filters(tmp_path / "out.h5") == read_filters(path)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("compression", [None, "none", "gzip:1", "lz4", " ZSTD : 5", "bitshuffle", "npy"])
@given(data=st.data())
def test_any_selection_round_trips(tmp_path, compression, data):
    values = create_sample((7, 9, 11), data.draw(st.sampled_from(DTYPES)), noise=data.draw(st.booleans()))
    order = data.draw(st.permutations(range(3)))
    index = data.draw(create_index_strategy(values.transpose(order).shape))
    expected = values.transpose(order)[(*index, ...)]
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (3, 4, 5), [DEFLATE]), "data") as view:
        result = view.transpose(order)[index]
        if compression == "npy":
            result.export(tmp_path / "out.npy", overwrite=True)
            assert_bitwise_equal(np.load(tmp_path / "out.npy"), expected)
            return
        chunks = data.draw(st.none() | st.tuples(*[st.integers(1, 12)] * result.ndim))
        result.export(tmp_path / "out.h5", compression=compression, chunks=chunks, overwrite=True)
    with h5py.File(tmp_path / "out.h5") as file:
        assert_bitwise_equal(file["data"][...], expected)


@pytest.mark.parametrize(
    ("options", "expected_filter_ids"),
    [
        (hdf5plugin.BZip2(), [307]),
        (hdf5plugin.Blosc2(), [32026]),
        (hdf5plugin.Zfp(rate=4), [2, 1]),
        ({"scaleoffset": 1}, [2, 1]),
    ],
)
def test_only_lossless_codecs_are_inherited(tmp_path, options, expected_filter_ids):
    path = write_hdf5(tmp_path / "in.h5", np.random.default_rng(0).random((8, 16, 16), "f4"), (4, 8, 8), **options)
    with open_dataset(path) as view:
        view[1:, 3].export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), read_hdf5(path)[1:, 3])
    assert [entry[0] for entry in read_filters(tmp_path / "out.h5")] == expected_filter_ids


def test_chunks_labels_and_provenance_follow_the_operators(source, tmp_path):
    report = source[:, :5].transpose("WFH").export(tmp_path / "out.h5")
    assert report.decoders[0].startswith("CPU")
    with h5py.File(tmp_path / "out.h5") as file:
        data = file["data"]
        assert (data.chunks, [axis.label for axis in data.dims]) == ((16, 1, 5), ["W", "F", "H"])
        assert data.attrs["slabcut_source"] == "in.h5::/data"
        assert '"transpose"' in data.attrs["slabcut_recipe"]


def test_quantity_attributes_are_dropped_only_by_a_scale_cast(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES), "r+") as file:
        file["data"].attrs.update(units="K", scale_factor=0.5, _FillValue=np.uint16(9))
    with open_dataset(tmp_path / "in.h5") as view:
        view.astype("f4").export(tmp_path / "converted.h5")
        view.astype("u1", "scale").export(tmp_path / "scaled.h5")
    with h5py.File(tmp_path / "converted.h5") as converted, h5py.File(tmp_path / "scaled.h5") as scaled:
        attributes = converted["data"].attrs
        assert (attributes["units"], attributes["scale_factor"], attributes["_FillValue"].dtype) == ("K", 0.5, "f4")
        assert "scale_factor" not in scaled["data"].attrs


def test_source_is_never_modified(source, tmp_path):
    (tmp_path / "soft.h5").symlink_to("in.h5")
    os.link(tmp_path / "in.h5", tmp_path / "hard.npy")
    np.save(tmp_path / "mapped.npy", VALUES)
    before = snapshot_directory(tmp_path)
    for name in ("in.h5", "in.h5::/new", "soft.h5", "hard.npy"):
        with pytest.raises(SlabcutError, match="is a source"):
            source.export(f"{tmp_path}/{name}", overwrite=True)
    with pytest.raises(SlabcutError, match="is a source"):
        from_array(np.load(tmp_path / "mapped.npy", mmap_mode="r")[1:]).export(tmp_path / "mapped.npy", overwrite=True)
    assert snapshot_directory(tmp_path) == before


def test_unrelated_data_is_never_replaced(source, tmp_path):
    path = write_hdf5(tmp_path / "other.h5", VALUES[0])
    with h5py.File(path, "r+") as file:
        file["group/unrelated"] = [1, 2]
    before = snapshot_directory(tmp_path)
    for name, message in {"": "other data", "::/group": "has a group", "::/data/x": "has a dataset"}.items():
        with pytest.raises(SlabcutError, match=message):
            source.export(f"{path}{name}", overwrite=True)
    with h5py.File(path, "r+"), pytest.raises(SlabcutError, match="open for writing"):
        source.export(f"{path}::/new")
    assert snapshot_directory(tmp_path) == before
    source.export(f"{path}::/group/new")
    source[1].export(f"{path}::/data", overwrite=True)
    assert read_hdf5(path, "group/unrelated").tolist() == [1, 2]
    assert_bitwise_equal(read_hdf5(path, "group/new"), VALUES)
    assert_bitwise_equal(read_hdf5(path), VALUES[1])


def test_output_created_concurrently_is_not_replaced(source, tmp_path):
    with pytest.raises(SlabcutError, match="Another program"):
        source.export(tmp_path / "out.h5", progress=lambda *_: (tmp_path / "out.h5").write_text("other content"))
    assert (tmp_path / "out.h5").read_text() == "other content"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.txt", {}, "suffix"),
        ("absent/out.h5", {}, "does not exist"),
        ("out.h5", {"compression": "rar"}, "`compression` must be"),
        ("out.h5", {"compression": "gzip:12"}, "from 0 to 9"),
        ("out.h5", {"chunks": (1, 2)}, "3 axes"),
        ("out.h5", {"chunks": (1, 0, 2)}, "positive"),
        ("out.h5", {"packed": "lz4", "compression": "gzip"}, "no compression"),
        ("out.npy", {"compression": "gzip"}, "no compression"),
        ("out.npy", {"packed": "lz4"}, "no packing"),
    ],
)
def test_invalid_request_writes_nothing(source, tmp_path, name, options, message):
    with pytest.raises(SlabcutError, match=message):
        source.export(tmp_path / name, **options)
    assert list(snapshot_directory(tmp_path)) == ["in.h5"]


def test_default_thresholds_bound_memory_of_1_gib_export(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (1024, 1024, 1024), "u1", chunks=(1, 1024, 1024), **hdf5plugin.LZ4())
    tracemalloc.start()
    try:
        with open_dataset(tmp_path / "in.h5") as view:
            view.export(tmp_path / "out.h5")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < min(2**29, get_core_count() * 2**25)


def test_group_attributes_count_as_unrelated_data(source, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "out.h5", VALUES), "r+") as file:
        file.create_group("notes").attrs["sample"] = "quartz"
    with pytest.raises(SlabcutError, match="attributes of /notes"):
        source.export(tmp_path / "out.h5", overwrite=True)


@pytest.mark.parametrize("options", [{}, {"packed": "lz4"}])
def test_export_reopens_by_file_name_with_its_no_data_value(tmp_path, options):
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES), "r+") as file:
        file["data"].attrs.update(_FillValue=np.uint16(999), element_size_um=[1.0, 2.0, 3.0])
    with open_dataset(tmp_path / "in.h5") as view:
        view.export(tmp_path / "out.h5", **options)
    with open_dataset(tmp_path / "out.h5") as view:
        assert view.slice(axes=0, start=-1, out_of_bounds_policy="pad")[0, 0, 0].read() == 999


def test_tiny_source_chunks_are_merged_for_zarr(tmp_path):
    import zarr

    values = create_sample((20, 10, 10))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 1, 1))) as view:
        view.export(tmp_path / "out.zarr")
    actual = zarr.open_array(tmp_path / "out.zarr/data")
    assert actual.chunks == values.shape
    assert_bitwise_equal(actual[...], values)
