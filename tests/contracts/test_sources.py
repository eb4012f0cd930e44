"""The behavior that every kind of source must have, and the fast paths that the protocol alone gives a new format."""

import os
import pickle
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut.engine import CancelledError, DamagedChunkError, SlabcutError, View, from_array, open_dataset
from slabcut.engine.codecs.framing import EncodedChunks
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline, Filter, FilterId
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.sources.base import (
    ArrayMetadata,
    ChunkLocations,
    ChunkStore,
    FetchedChunks,
    Source,
    concatenate_chunks,
)
from slabcut.engine.sources.identity import SourceIdentity
from support.array_files import encode_npy, write_netcdf3
from support.helpers import (
    DEFLATE,
    assert_bitwise_equal,
    assert_raises_without_changes,
    capture_read_paths,
    create_index_strategy,
    create_sample,
    pack_frames,
    read_hdf5,
    write_hdf5,
)

VALUES = create_sample((12, 6, 8), "u1")
CHUNK_SHAPE = (2, 4, 8)
HDF5_KINDS = ["chunked", "contiguous", "libhdf5", "siblings", "stack", "virtual", "packed", "images", "physical"]
SINGLE_FILE_WRITERS = {
    "npy": lambda path: path.write_bytes(encode_npy(VALUES)),
    "netcdf3": lambda path: write_netcdf3(path, VALUES.view("i1")),
    "tiff": lambda path: tifffile.imwrite(path, VALUES),
    "tiff strips": lambda path: tifffile.imwrite(path, VALUES, compression="zlib", rowsperstrip=4),
}
ZARR_OPTIONS = {"zarr 2": {"zarr_format": 2}, "zarr shards": {"shards": (4, 8, 8)}}
FILE_KINDS = [*HDF5_KINDS, *SINGLE_FILE_WRITERS]
STORE_KINDS = [*ZARR_OPTIONS, "zarr stack"]
KINDS = ["array", "memory store", *FILE_KINDS, *STORE_KINDS]


class MemoryByteStore:
    """A `ByteStore` that counts the bytes read from it."""

    def __init__(self, content):
        self.content, self.version, self.read_bytes = content, 0, 0

    def read_into(self, offset, out):
        out[:] = self.content[offset : offset + len(out)]
        self.read_bytes += len(out)

    def get_size(self):
        return len(self.content)

    def get_version(self):
        return self.version


class MemorySource(Source, ChunkStore):
    """A format that the engine has never seen: `chunks`, encoded with `codec`, divide the first axis of `values`."""

    def __init__(self, values, chunks, codec):
        chunk_shape, self.identity = (len(values) // len(chunks), *values.shape[1:]), SourceIdentity()
        filters = (Filter(FilterId.DEFLATE, (4,)),)
        self.metadata = ArrayMetadata("memory", values.shape, values.dtype, chunks=chunk_shape, filters=filters)
        self.pipeline = CodecPipeline(values.nbytes // len(chunks), codec=codec)
        self.byte_store = MemoryByteStore(b"")
        self.write_chunks(chunks)

    @property
    def store(self):
        return self

    def write_chunks(self, chunks):
        self._sizes = np.array(list(map(len, chunks)))
        self._offsets = self._sizes.cumsum() - self._sizes
        self.byte_store.content = b"".join(chunks)
        self.byte_store.version += 1

    def get_files(self):
        return set()

    def get_byte_stores(self, selection):
        return {self.byte_store}

    def fetch_chunk(self, chunk_coords):
        chunk = np.empty(self._sizes[chunk_coords[0]], "u1")
        self.byte_store.read_into(self._offsets[chunk_coords[0]], chunk.data)
        return chunk

    def fetch_chunks(self, chunk_coords, allocate, context):
        chunks = [self.fetch_chunk(coords).tobytes() for coords in chunk_coords]
        encoded = EncodedChunks(self.pipeline, *concatenate_chunks(chunks, allocate))
        return FetchedChunks([(np.arange(len(chunks)), encoded)])

    def locate_chunks(self, chunk_coords):
        indices = chunk_coords[:, 0]
        return ChunkLocations(self.byte_store.read_into, self._offsets[indices], self._sizes[indices])

    def create_error(self, chunk_coords, error):
        return DamagedChunkError(f"memory chunk {chunk_coords[0]} {error}")


def compress_chunks(values, chunk_count):
    return [zlib.compress(chunk.tobytes()) for chunk in np.split(values, chunk_count)]


def create_view(source):
    return View(ArrayExpression.from_source(source), "cpu")


def open_kind(kind, directory):
    """Return a view of a source of `kind`. Its files are in `directory`, and named relative to it."""
    if kind == "array":
        return from_array(VALUES)
    if kind == "memory store":
        return create_view(MemorySource(VALUES, compress_chunks(VALUES, 3), Codec.ZLIB))
    if kind not in HDF5_KINDS:
        if kind in SINGLE_FILE_WRITERS:
            SINGLE_FILE_WRITERS[kind](directory / "in.h5")  # the content identifies the format, and not the suffix
        elif kind in ZARR_OPTIONS:
            options = {"shape": VALUES.shape, "dtype": VALUES.dtype, "chunks": CHUNK_SHAPE, **ZARR_OPTIONS[kind]}
            zarr.create_array(directory / "in.h5", **options)[...] = VALUES
        else:
            for index, frame in enumerate(VALUES):
                zarr.create_array(directory / "in.h5", name=f"frame_{index}", data=frame, chunks=CHUNK_SHAPE[1:])
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            return open_dataset("in.h5", "frame_*" if kind == "zarr stack" else None)
    with h5py.File(directory / "in.h5", "w") as file:
        match kind:
            case "chunked" | "physical":
                file.create_dataset("data", data=VALUES, chunks=CHUNK_SHAPE, compression="gzip")
                file["data"].attrs.update({"scale_factor": 0.5} if kind == "physical" else {})
            case "contiguous":
                file["data"] = VALUES
            case "libhdf5":
                file.create_dataset("data", data=VALUES, chunks=CHUNK_SHAPE, scaleoffset=0)
            case "siblings":
                file.update({f"frame_{index}": frame for index, frame in enumerate(VALUES)})
            case "packed":
                file["data"], _, file["sizes"] = pack_frames(VALUES)
            case "images":
                file["data"] = np.array([bytes(imagecodecs.png_encode(frame)) for frame in VALUES])
            case "stack" | "virtual":
                layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
                for index, part in enumerate(np.split(VALUES, 3)):
                    name = write_hdf5(directory / f"part_{index}.h5", part, CHUNK_SHAPE, [DEFLATE]).name
                    layout[4 * index : 4 * index + 4] = h5py.VirtualSource(name, "data", part.shape)
                    file[f"entry/data/data_00000{index + 1}"] = h5py.ExternalLink(name, "/data")
                file.create_virtual_dataset("data", layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        view = open_dataset("in.h5", {"siblings": "frame_*", "stack": "entry/data"}.get(kind, "data"))
    match kind:
        case "packed":
            return view.inflate(VALUES.shape[1:], VALUES.dtype, chunk_sizes="sizes")
        case "images":
            return view.inflate(algorithm="png")
    return view.with_values("physical") if kind == "physical" else view


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def view(kind, tmp_path):
    with open_kind(kind, tmp_path) as view:
        yield view


@pytest.fixture
def expected(kind):
    return {"physical": VALUES / 2, "netcdf3": VALUES.view("i1")}.get(kind, VALUES)


def test_metadata_describes_the_values(view, expected):
    source = view.expression.source
    assert (source.metadata.shape, source.metadata.dtype) == (expected.shape, expected.dtype)
    assert not isinstance(source.store, ChunkStore) or len(source.metadata.chunks) == expected.ndim


@settings(max_examples=15)
@given(data=st.data())
def test_any_selection_equals_numpy(view, expected, set_config, data):
    set_config(max_per_chunk_read_count=data.draw(st.sampled_from([0, 16])))
    index = data.draw(create_index_strategy(expected.shape))
    selected = expected[(*index, ...)]
    order = data.draw(st.permutations(range(selected.ndim)))
    assert_bitwise_equal(view[index].transpose(order).read(), selected.transpose(order))


def test_frame_loop_equals_numpy(view, expected):
    assert_bitwise_equal(np.stack([frame.read() for frame in view]), expected)


def test_threads_share_a_view(view, expected):
    with ThreadPoolExecutor(4) as pool:
        assert_bitwise_equal(np.stack(list(pool.map(lambda frame: frame.read(), view))), expected)


def test_export_equals_numpy(view, expected, tmp_path):
    view[1:, ::2].export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), expected[1:, ::2])


def test_cancelled_read_raises(view):
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(CancelledError):
        view.read(cancel=cancel)


def test_unknown_related_dataset_raises(view):
    with pytest.raises(SlabcutError, match="absent"):
        view.expression.source.open_related_dataset("/absent")


@pytest.mark.parametrize("kind", ["array", "memory store", *FILE_KINDS])
def test_source_lists_all_its_files(view, tmp_path):
    source = view.expression.source
    assert source.get_files() == set(tmp_path.iterdir())
    assert source.get_selected_files((range(1), range(6), range(8))) <= source.get_files()


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_export_never_replaces_a_source_file(view, tmp_path):
    for path in sorted(tmp_path.iterdir()):
        with pytest.raises(SlabcutError, match="is a source"):
            view[0].export(path, overwrite=True)


@pytest.mark.parametrize("kind", STORE_KINDS)
def test_export_never_writes_inside_a_source_store(view, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "in.h5")
    for output in ("in.h5/out.npy", "in.h5/out.zarr", "link/out.h5::/data"):
        with assert_raises_without_changes(tmp_path, SlabcutError, "is a source"):
            view[0].export(tmp_path / output, overwrite=True)


@pytest.mark.parametrize("kind", ["array", *FILE_KINDS, *STORE_KINDS])
def test_pickled_view_reopens_its_source_from_another_directory(view, expected):
    with pickle.loads(pickle.dumps(view[::5])) as copy:
        assert_bitwise_equal(copy.read(), expected[::5])


@pytest.mark.parametrize("kind", [*FILE_KINDS, *ZARR_OPTIONS])
def test_byte_store_version_changes_with_the_file(view, tmp_path):
    byte_stores = view.expression.source.get_byte_stores((range(1), range(6), range(8)))
    versions = [byte_store.get_version() for byte_store in byte_stores]
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    assert [byte_store.get_version() for byte_store in byte_stores] != versions


@pytest.mark.parametrize("kind", [*FILE_KINDS, *STORE_KINDS])
def test_close_releases_every_file(kind, tmp_path, set_config):
    set_config(chunk_index_setup_cost=0)  # an index opens the file a second time
    with open_kind(kind, tmp_path) as view:
        view.read()
    view.close()
    assert not [file for file in psutil.Process().open_files() if Path(file.path).is_relative_to(tmp_path)]
    for operation in (view.read, view.expression.source.require_open):
        with pytest.raises(SlabcutError, match="closed"):
            operation()


def test_new_chunk_store_gets_the_per_chunk_path():
    view = create_view(MemorySource(VALUES, compress_chunks(VALUES, 3), Codec.ZLIB))
    with capture_read_paths() as read_paths:
        assert_bitwise_equal(view[5].read(), VALUES[5])
    assert read_paths == {"per chunk"}


def test_new_chunk_store_names_its_damaged_chunk():
    chunks = compress_chunks(VALUES, 3)
    view = create_view(MemorySource(VALUES, [chunks[0], chunks[1][:-9], chunks[2]], Codec.ZLIB))
    with pytest.raises(DamagedChunkError, match="memory chunk 1 cannot be decoded"):
        view.read()


@pytest.mark.parametrize("can_locate_chunks", [True, False])
def test_new_chunk_store_gets_blosc2_tiles(tmp_path, monkeypatch, can_locate_chunks):
    values = create_sample((2, 1024, 1024))
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (1, 1024, 1024), **hdf5plugin.Blosc2())) as file:
        chunks = [file["data"].id.read_direct_chunk((index, 0, 0))[1] for index in range(len(values))]
    if not can_locate_chunks:
        monkeypatch.delattr(MemorySource, "locate_chunks")
    source = MemorySource(values, chunks, Codec.BLOSC2_FRAME)
    with capture_read_paths() as read_paths:
        assert_bitwise_equal(create_view(source)[:, 5:9, 5:9].read(), values[:, 5:9, 5:9])
    assert read_paths == ({"tiles", "tile byte ranges"} if can_locate_chunks else {"tiles"})
    assert (source.byte_store.read_bytes < source.byte_store.get_size() / 4) == can_locate_chunks


def test_new_chunk_store_gets_prefetching_until_its_version_changes():
    source = MemorySource(VALUES, compress_chunks(VALUES, 1), Codec.ZLIB)
    view = create_view(source)
    with capture_read_paths() as read_paths:
        assert_bitwise_equal(np.stack([frame.read() for frame in view[:10]]), VALUES[:10])
    assert "cache" in read_paths
    assert source.byte_store.read_bytes == 3 * source.byte_store.get_size()  # the third read detects the loop
    source.write_chunks(compress_chunks(~VALUES, 1))
    assert_bitwise_equal(view[10].read(), ~VALUES[10])
