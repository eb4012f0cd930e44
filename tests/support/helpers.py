"""Test data, Hypothesis strategies and assertions that several test modules share."""

import contextlib
import functools
import logging
from pathlib import Path

import h5py
import hdf5plugin
import lz4.block
import numpy as np
import pytest
from hypothesis import strategies as st

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import READ_PATH_LOGGER

CORPUS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "corpus"
requires_corpus = pytest.mark.skipif(not CORPUS_DIRECTORY.is_dir(), reason="the corpus of public test files is absent")

SHUFFLE, FLETCHER32, DEFLATE = (2, ()), (3, ()), (1, (4,))


def _to_filter_spec(options):
    """Return the (filter ID, values) pair for the hdf5plugin `options`."""
    return options["compression"], tuple(options["compression_opts"])


FAST_PIPELINES = {
    "none": [],
    "gzip": [DEFLATE],
    "shuffle": [SHUFFLE],
    "fletcher32": [FLETCHER32],
    "shuffle-gzip": [SHUFFLE, DEFLATE],
    "shuffle-gzip-fletcher32": [SHUFFLE, DEFLATE, FLETCHER32],
    "fletcher32-gzip": [FLETCHER32, DEFLATE],
    "fletcher32-shuffle-gzip": [FLETCHER32, SHUFFLE, DEFLATE],
    "lzf": [(32000, ())],
    "shuffle-lzf": [SHUFFLE, (32000, ())],
    "lz4": [_to_filter_spec(hdf5plugin.LZ4())],
    "lz4-blocks": [SHUFFLE, _to_filter_spec(hdf5plugin.LZ4(nbytes=100))],
    "zstd": [_to_filter_spec(hdf5plugin.Zstd())],
    "bitshuffle": [_to_filter_spec(hdf5plugin.Bitshuffle(cname="none"))],
    "bitshuffle-lz4": [_to_filter_spec(hdf5plugin.Bitshuffle())],
    "bitshuffle-lz4-blocks": [_to_filter_spec(hdf5plugin.Bitshuffle(nelems=16)), FLETCHER32],
    "bitshuffle-lz4-small-blocks": [_to_filter_spec(hdf5plugin.Bitshuffle(nelems=8))],
    "bitshuffle-zstd": [_to_filter_spec(hdf5plugin.Bitshuffle(nelems=32, cname="zstd"))],
    "blosc-lz4": [_to_filter_spec(hdf5plugin.Blosc())],
    "blosc-blosclz": [_to_filter_spec(hdf5plugin.Blosc("blosclz", shuffle=0))],
    "blosc-zlib": [_to_filter_spec(hdf5plugin.Blosc("zlib"))],
    "blosc-snappy": [_to_filter_spec(hdf5plugin.Blosc("snappy"))],
    "blosc-zstd-bits": [_to_filter_spec(hdf5plugin.Blosc("zstd", shuffle=2))],
}
DTYPES = ["u1", "<u2", ">i2", "<f4", ">f8", "<i8", "<f2", "<c16", "?", "S3"]
NATIVE_READ_PATHS = {"interpreted": "native loop", "compiled": "compiled loop", "without C functions": None}
DECODE_LOOP_MODES = list(NATIVE_READ_PATHS)


@contextlib.contextmanager
def use_decode_loop(mode):
    """Force the decode loop `mode`, yield the set of read paths used, and assert that no other loop ran.

    "interpreted" is the state of a new process, "compiled" that after numba has loaded, and "without C functions" that
    on Windows.
    """
    from slabcut.engine.codecs.native import bindings, compiled, jit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_kernels", compiled if mode == "compiled" else None)
        patch.setattr(config, "numba_load_bytes", float("inf"))
        if mode == "without C functions":
            patch.setattr(bindings, "_load_function", lambda spec: None)
            # The cache of the wrapper would still return the functions.
            patch.setattr(bindings, "_load_decode_functions", bindings._load_decode_functions.__wrapped__)
        with capture_read_paths() as read_paths:
            yield read_paths
    assert read_paths & {"native loop", "compiled loop"} <= {NATIVE_READ_PATHS[mode]}


@contextlib.contextmanager
def capture_read_paths():
    """Yield a set that collects the names of the read paths used in the block, on any thread."""
    read_paths, handler, level = set(), logging.Handler(), READ_PATH_LOGGER.level
    handler.emit = lambda record: read_paths.add(record.getMessage())
    READ_PATH_LOGGER.addHandler(handler)
    READ_PATH_LOGGER.setLevel(logging.DEBUG)
    try:
        yield read_paths
    finally:
        READ_PATH_LOGGER.setLevel(level)
        READ_PATH_LOGGER.removeHandler(handler)


def create_sample(shape, dtype="u2", seed=0, noise=False):
    """Return reproducible random values. They are compressible unless `noise` is True and `dtype` is real."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if noise and dtype.kind in "iuf":
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    return rng.integers(0, 2 if dtype.kind == "b" else 12, shape).astype(dtype)


def create_filtered_dataset(group, name, shape, dtype, chunks, filters=(), **options):
    """Create the dataset `name` in `group` with exactly the (ID, values) pairs in `filters`, in that order."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for filter_id, values in filters:
        properties.set_filter(filter_id, int(filter_id != 3), values)
    return group.create_dataset(name, shape, dtype, chunks=chunks, dcpl=properties, **options)


def write_hdf5(path, values, chunks=None, filters=(), labels="", **options):
    """Write `values` to /data in a new file at `path`, with the dimension `labels`, and return `path`."""
    with h5py.File(path, "w") as file:
        dataset = create_filtered_dataset(file, "data", values.shape, values.dtype, chunks, filters, **options)
        dataset[...] = values
        for axis, label in zip(dataset.dims, labels, strict=False):
            axis.label = label
    return path


def read_hdf5(path, name="data"):
    with h5py.File(path) as file:
        return file[name][()]


def pack_frames(frames, compress=lambda data: lz4.block.compress(data, store_size=False)):
    """Return the blob, offsets and sizes of a packed sequence of `frames`, each encoded by `compress`."""
    chunks = [compress(frame.tobytes()) for frame in frames]
    sizes = np.array([len(chunk) for chunk in chunks])
    return np.frombuffer(b"".join(chunks), "u1"), np.cumsum(sizes) - sizes, sizes


def corrupt_chunk(path, chunk_offset, byte_index=None):
    """Invert four bytes in the middle of the chunk of /data at `chunk_offset`, or only the one at `byte_index`."""
    with h5py.File(path) as file:
        info = file["data"].id.get_chunk_info_by_coord(chunk_offset)
    data = np.memmap(path, "u1", "r+")
    start = info.byte_offset + (info.size // 2 if byte_index is None else byte_index % info.size)
    data[start : start + (4 if byte_index is None else 1)] ^= 0xFF
    data.flush()


def read_with_decoders(view):
    """Read `view` on the CPU. Return the values and the set of decoders used, such as {"CPU"}."""
    context = ExecutionContext("cpu")
    return reader.read(view.expression, context), {name.split(",")[0] for name in context.decoders}


def assert_bitwise_equal(actual, expected):
    """Assert equal shape, dtype and bytes, which distinguishes NaN payloads and signed zeros."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.hasobject or actual.dtype.names or actual.dtype.char in "gG":  # these have pointers or padding
        np.testing.assert_equal(actual.tolist(), expected.tolist())
    else:
        assert actual.tobytes() == expected.tobytes()


@functools.cache  # building and validating a strategy takes longer than most examples
def create_slice_strategy(extent):
    """Return a strategy for slices of an axis of length `extent`, including reversed and out-of-range ones."""
    bounds = st.none() | st.integers(-extent - 2, extent + 2)
    return st.just(slice(None)) | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 1, 2, 3, 7, -1, -2]))


@functools.cache
def _create_indexer_strategy(extent):
    """Return a strategy for a slice or an integer on an axis of length `extent`."""
    slices = create_slice_strategy(extent)
    # Hypothesis merges identical alternatives, and the copy doubles the share of slices.
    return slices | create_slice_strategy.__wrapped__(extent) | st.integers(-extent, extent - 1) if extent else slices


def create_index_strategy(shape):
    """Return a strategy for tuples with a slice or an integer for each axis of `shape`."""
    return st.tuples(*map(_create_indexer_strategy, shape))


def snapshot_directory(directory):
    """Return the bytes of each file, and False for each subdirectory, below `directory` by relative path."""
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@contextlib.contextmanager
def assert_raises_without_changes(directory, error_type, match=None):
    """Assert that the block raises `error_type` with a message like `match`, and changes nothing below `directory`."""
    expected = snapshot_directory(directory)
    with pytest.raises(error_type, match=match):
        yield
    assert snapshot_directory(directory) == expected


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: within the block, a write beyond `max_bytes` of any file fails."""
    import resource  # Windows lacks this module

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
