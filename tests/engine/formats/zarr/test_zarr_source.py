"""Zarr arrays as sources. zarr and xarray are the oracles."""

import json
import os
import shutil
import time

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr import codecs

from slabcut.engine import (
    DamagedChunkError,
    MissingDataError,
    OutsideDataError,
    SlabcutError,
    SourceChangedError,
    export_many,
    open_dataset,
    open_file,
)
from support.helpers import (
    assert_bitwise_equal,
    assert_raises_without_changes,
    capture_read_paths,
    create_sample,
    read_hdf5,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

VALUES = create_sample((5, 9, 10))
CHUNKS = (2, 4, 5)
OWN_DECODER_OPTIONS = {
    "zstd": {},
    "gzip": {"compressors": codecs.GzipCodec()},
    "blosc": {"compressors": codecs.BloscCodec(cname="zstd", shuffle="bitshuffle")},
    "uncompressed": {"compressors": None},
    "crc32c": {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "shards": {"shards": (4, 8, 10)},
    "index first": {"shards": {"shape": (4, 8, 10), "index_location": "start"}},
    "2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib(), "filters": numcodecs.Shuffle(2)},
    "2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
}
LIBRARY_OPTIONS = {
    "transpose": {"filters": codecs.TransposeCodec(order=(2, 0, 1))},
    "big-endian shards": {"serializer": codecs.BytesCodec(endian="big"), "shards": (4, 8, 10)},
    "compressed shards": {"serializer": codecs.ShardingCodec(chunk_shape=(1, 2, 5))},
    "2 fortran": {"zarr_format": 2, "order": "F"},
    "2 delta": {"zarr_format": 2, "filters": numcodecs.Delta("u2"), "compressors": numcodecs.LZMA(preset=0)},
}


def write_store(tmp_path, **options):
    # With `data=`, zarr 3.1.1 writes damaged shards.
    array = zarr.create_array(path := tmp_path / "in.zarr", shape=VALUES.shape, dtype="u2", chunks=CHUNKS, **options)
    array[...] = VALUES
    return path


def edit_document(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", [*OWN_DECODER_OPTIONS, *LIBRARY_OPTIONS])
def test_codec_is_decoded_by_the_expected_decoder(tmp_path, name):
    path = write_store(tmp_path, **(OWN_DECODER_OPTIONS | LIBRARY_OPTIONS)[name])
    with open_dataset(path) as view, capture_read_paths() as read_paths:
        assert_bitwise_equal(view.read(), VALUES)
        assert_bitwise_equal(view[3, ::-3, 2:7].read(), VALUES[3, ::-3, 2:7])
        view.export(tmp_path / "out.h5")
    assert ("format library" in read_paths) == (name in LIBRARY_OPTIONS)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES)


@pytest.mark.parametrize("name", ["zstd", "gzip", "shards", "2 lz4", "2 zlib", "transpose"])
def test_gpu_reads_stored_and_missing_chunks(gpu, tmp_path, name):
    array = zarr.open_array(write_store(tmp_path, **(OWN_DECODER_OPTIONS | LIBRARY_OPTIONS)[name]))
    array[:2, :4] = 0
    with open_dataset(tmp_path / "in.zarr", device="cuda") as view:
        assert_bitwise_equal(view[:, 1:].read(), array[:, 1:])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "values", [np.array(7.5), np.array([True, False]), np.array([1j], "c8"), np.zeros((0, 3), "i1")]
)
def test_unusual_array_equals_zarr(tmp_path, zarr_format, values):
    chunks = tuple(max(1, extent) for extent in values.shape)
    zarr.create_array(tmp_path / "in.zarr", data=values, chunks=chunks, zarr_format=zarr_format)
    with open_dataset(tmp_path / "in.zarr") as view:
        assert_bitwise_equal(view.read(), values)


@pytest.mark.parametrize("options", [{}, {"shards": (4, 8, 10)}, {"zarr_format": 2, "order": "F"}])
def test_missing_chunk_is_the_fill_value(tmp_path, options):
    array = zarr.create_array(
        tmp_path / "in.zarr", shape=(9, 9, 10), dtype="i2", chunks=CHUNKS, fill_value=-7, **options
    )
    array[1:3, :4, :5] = 3
    with open_dataset(tmp_path / "in.zarr") as view:
        assert_bitwise_equal(view.read(), array[...])
        assert_bitwise_equal(view[8].read(), array[8])


@pytest.mark.parametrize("name", ["zstd", "gzip", "blosc", "uncompressed", "crc32c", "shards", "2 lz4", "transpose"])
@pytest.mark.parametrize("removed_bytes", [3, 10**6])
def test_truncated_chunk_raises(tmp_path, name, removed_bytes):
    path = write_store(tmp_path, **(OWN_DECODER_OPTIONS | LIBRARY_OPTIONS)[name])
    chunk_path = path / ("0.0.0" if name.startswith("2") else "c/0/0/0")
    chunk_path.write_bytes(chunk_path.read_bytes()[:-removed_bytes])
    with open_dataset(path) as view:
        for cut in (view, view[0, 0, :3]):
            with pytest.raises(DamagedChunkError, match=r"in\.zarr::/: the (chunk at \(0, 0, 0\)|shard .*) is damaged"):
                cut.read()
        assert_bitwise_equal(view[4].read(), VALUES[4])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (None, "zarr.json is damaged or truncated"),
        ({"zarr_format": 4}, "format version 4"),
        ({"shape": [5, -9, 10]}, "damaged or unsupported"),
        ({"data_type": "float7"}, "damaged or unsupported.*float7"),
        ({"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [0, 4, 5]}}}, "damaged or unsupported"),
        ({"codecs": ["bytes", {"name": "brotli"}]}, "codec 'brotli' is not supported"),
    ],
)
def test_invalid_metadata_raises(tmp_path, fields, cause):
    document_path = write_store(tmp_path) / "zarr.json"
    edit_document(document_path, **fields) if fields else os.truncate(document_path, 40)
    with pytest.raises(SlabcutError, match=cause):
        open_dataset(document_path.parent)


@pytest.mark.parametrize("location", ["compressor", "filters", "shard"])
def test_pickle_codec_is_rejected(tmp_path, location):
    path = write_store(tmp_path, **({"shards": (4, 8, 10)} if location == "shard" else {"zarr_format": 2}))
    if location == "shard":
        (codec,) = json.loads((path / "zarr.json").read_text())["codecs"]
        codec["configuration"]["codecs"].append({"name": "numcodecs.pickle"})
        edit_document(path / "zarr.json", codecs=[codec])
    else:
        edit_document(
            path / ".zarray", **{location: {"id": "pickle"} if location == "compressor" else [{"id": "pickle"}]}
        )
    with pytest.raises(SlabcutError, match="codec 'pickle' is not supported, since it could run code"):
        open_dataset(path)


@pytest.mark.parametrize("key", ["c/0/0/0", "c/0"])
def test_link_out_of_the_store_needs_permission(tmp_path, key):
    path = write_store(tmp_path)
    (path / key).symlink_to((path / key).rename(tmp_path / "moved"))
    with open_dataset(path) as view, pytest.raises(OutsideDataError, match="outside the store"):
        view.read()
    with open_dataset(path, allow_outside=True) as view:
        assert_bitwise_equal(view.read(), VALUES)
    (tmp_path / "moved").rename(tmp_path / "gone")
    with open_dataset(path, allow_outside=True) as view, pytest.raises(MissingDataError, match="which is missing"):
        view.read()


def test_paths_in_metadata_stay_inside_the_store(tmp_path):
    zarr.create_array(tmp_path / "private", data=np.arange(5))
    root = zarr.open_group(tmp_path / "in.zarr")
    attributes = {"coordinates": f"../private {tmp_path}/private"}
    root.create_array("data", data=np.zeros(5), dimension_names=["../private"], attributes=attributes)
    with open_dataset(tmp_path / "in.zarr") as view:
        assert not view.coords
        assert not view.expression.source.metadata.read_auxiliary_variables()
    with pytest.raises(SlabcutError, match="There is no"):
        open_dataset(tmp_path / "in.zarr", "../private")
    for name in ("../private", str(tmp_path / "private")):
        root.attrs["multiscales"] = [{"datasets": [{"path": name}]}]
        with pytest.raises(SlabcutError, match="not inside that group"):
            open_dataset(tmp_path / "in.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_dataset_has_its_coordinates_and_physical_values(tmp_path, zarr_format):
    values = np.where(VALUES % 5, VALUES / 4, np.nan)
    coords = {
        "time": xr.date_range("2001-01-01", periods=5, calendar="noleap", use_cftime=True),
        "station": np.array(list("abcdefghé"), object),
        "lon": ("lon", np.arange(10.0), {"units": "degrees_east"}),
        "height": ("station", np.arange(9.0)),
    }
    dataset = xr.Dataset({"tas": (("time", "station", "lon"), values, {"units": "K"})}, coords)
    encoding = {"tas": {"dtype": "i4", "scale_factor": 0.25, "_FillValue": -1}}
    dataset.to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format, encoding=encoding, consolidated=False)
    with open_dataset(tmp_path / "in.zarr") as view:
        assert (view.layout, view.dims) == ("T?X", ("time", "station", "lon"))
        assert list(view.coords["station"]) == list("abcdefghé")
        assert list(view.expression.source.metadata.read_auxiliary_variables()) == ["height"]
        cut = view.select("time.value=2001-01-02:2001-01-03, lon.value=4:6").with_values("physical")
        np.testing.assert_array_equal(cut.read(), values[1:3, :, 4:7])


@pytest.mark.parametrize("suffix", ["", "/zarr.json", "/scan", "/scan/data", "/scan/data/zarr.json", "::/scan/data/"])
def test_any_path_into_the_store_opens_the_array_with_its_coordinates(tmp_path, suffix):
    dataset = xr.Dataset({"data": ("x", np.ones(3))}, {"x": [2, 4, 8]})
    dataset.to_zarr(tmp_path / "in.zarr", group="scan", consolidated=False)
    with open_dataset(f"{tmp_path}/in.zarr{suffix}") as view:
        assert view.coords["x"].tolist() == [2, 4, 8]


@pytest.mark.parametrize("max_tracked_chunk_files", [0, 1024])
def test_export_detects_a_chunk_that_is_written_meanwhile(tmp_path, set_config, max_tracked_chunk_files):
    set_config(max_tracked_chunk_files=max_tracked_chunk_files)
    path = write_store(tmp_path)
    with open_dataset(path) as view, pytest.raises(SourceChangedError):
        view.export(tmp_path / "out.npy", progress=lambda *_: shutil.copyfile(path / "c/0/0/1", path / "c/0/0/0"))
    assert not (tmp_path / "out.npy").exists()


def test_changes_after_opening_are_detected(tmp_path):
    path = write_store(tmp_path)
    with open_dataset(path) as view:
        view.read()
        (path / "c/0/0/0").unlink()
        os.utime(path / "c/0/0", ns=(0, time.time_ns()))  # the file system's clock is coarser
        with pytest.raises(SourceChangedError):
            view.export(tmp_path / "out.npy")
        shutil.rmtree(path)
        with pytest.raises(SourceChangedError, match="is missing"):
            view.read()


def test_whole_file_cut_of_a_root_array(tmp_path):
    with open_file(write_store(tmp_path)) as file:
        file.select("1:").export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES[1:])


def test_batch_matches_stores_and_resumes_by_their_chunks(tmp_path):
    for index in (1, 2, 10):
        zarr.create_array(tmp_path / f"run_{index}.zarr", data=VALUES + index, chunks=CHUNKS)
    pattern, output = str(tmp_path / "run_*"), str(tmp_path / "out" / "{stem}.h5")
    export_many([pattern], str(tmp_path / "stack.h5"), stack=True, workers=0)
    assert_bitwise_equal(read_hdf5(tmp_path / "stack.h5"), np.stack([VALUES + index for index in (1, 2, 10)]))
    export_many([pattern], output, workers=0)
    inode = (tmp_path / "out/run_1.h5").stat().st_ino
    zarr.open_array(tmp_path / "run_2.zarr")[0] = 9
    export_many([pattern], output, workers=0, skip_existing=True, overwrite=True)
    assert (tmp_path / "out/run_1.h5").stat().st_ino == inode
    assert (read_hdf5(tmp_path / "out/run_2.h5")[0] == 9).all()
    for output, stack in (("run_2.zarr/{stem}.h5", False), ("run_2.zarr/all.h5", True)):
        with assert_raises_without_changes(tmp_path, SlabcutError, "is a source"):
            export_many([pattern], str(tmp_path / output), stack=stack, workers=0)
