"""Reads that decode only some blocks of a Blosc or Blosc2 chunk, checked against NumPy."""

import contextlib
from functools import partial

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, SlabcutError, open_dataset
from slabcut.engine.codecs.blosc import blosc2_frame
from slabcut.engine.formats.hdf5 import chunk_store as hdf5_chunks
from slabcut.engine.runtime import thread_pool
from support.helpers import DTYPES, assert_bitwise_equal, create_index_strategy, create_sample, read_hdf5, write_hdf5

LZ4, ZSTD, DELTA = 1, 5, 3


def create_blosc2_options(block_bytes, level=5, shuffle=1, codec=LZ4):
    return {"compression": hdf5plugin.BLOSC2_ID, "compression_opts": (0, block_bytes, 0, 0, level, shuffle, codec)}


@pytest.fixture
def minimal_thresholds(monkeypatch, set_config, batched_reads):
    """Enable partial and parallel decoding of Blosc blocks for chunks of any size."""
    set_config(min_blosc2_chunk_bytes=0, min_tiled_chunk_bytes=0, chunk_index_setup_cost=0, small_tile_bytes=0)
    set_config(min_skipped_blosc_bytes=1, min_parallel_chunk_bytes=1)
    monkeypatch.setattr(thread_pool, "_core_count", 3)


@pytest.fixture
def decoded_sizes(monkeypatch):
    """A list that collects the output size of each call to a Blosc or Blosc2 decoder."""
    sizes = []

    def decode_and_record(decode, data, out, **options):
        sizes.append(len(out))
        return decode(data, out=out, **options)

    for name in ("blosc_decode", "blosc2_decode"):
        monkeypatch.setattr(imagecodecs, name, partial(decode_and_record, getattr(imagecodecs, name)))
    return sizes


@given(data=st.data())
def test_any_selection_of_any_blosc2_tiling_matches_h5py(tmp_path, minimal_thresholds, set_config, data):
    shape = data.draw(st.lists(st.sampled_from([2, 16, 37]), min_size=1, max_size=3).map(tuple))
    extents = [data.draw(st.sampled_from([1, 8, 13, 16, 37][bool(axis) :])) for axis in range(len(shape))]
    chunks = tuple(map(min, shape, extents))
    values = create_sample(shape, dtype := data.draw(st.sampled_from(DTYPES)))
    values[:8], values[-5:] = np.zeros((), dtype), create_sample(shape, dtype, noise=True)[-5:]
    settings = st.tuples(*map(st.sampled_from, [(64, 256, 1024), (0, 1, 5), (0, 1, 2, DELTA), (0, LZ4, ZSTD)]))
    path = write_hdf5(tmp_path / "in.h5", values, chunks, **create_blosc2_options(*data.draw(settings)))
    set_config(max_tile_call_bytes=data.draw(st.sampled_from([1, 2000, 2**22])))
    set_config(tile_header_read_bytes=data.draw(st.sampled_from([250, 2048])))
    index, expected = data.draw(create_index_strategy(shape)), read_hdf5(path)
    with h5py.File(path, data.draw(st.sampled_from(["r", "r+"]))) as file:
        selected_view = open_dataset(file["data"])[index]
        order = data.draw(st.permutations(range(selected_view.ndim)))
        assert_bitwise_equal(selected_view.transpose(order).read(), expected[(*index, ...)].transpose(order))


@given(data=st.data())
def test_any_selection_of_blosc_blocks_matches_numpy(tmp_path, minimal_thresholds, data):
    values = create_sample(
        (2, data.draw(st.integers(30, 50)), 101), data.draw(st.sampled_from(["u1", "u2", ">f8", "S3"]))
    )
    settings = {
        "compressor": data.draw(st.sampled_from(["zstd", "lz4", "zlib"])),
        "shuffle": data.draw(st.integers(0, 2)),
        "blocksize": data.draw(st.sampled_from([128, 600, 2048])),
        "numthreads": data.draw(st.integers(1, 3)),  # several threads store the blocks in any order
    }
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", values.shape, values.dtype, chunks=values[:1].shape, **hdf5plugin.Blosc())
        for frame_index, frame in enumerate(values):
            chunk = imagecodecs.blosc_encode(frame.tobytes(), 5, typesize=values.itemsize, **settings)
            dataset.id.write_direct_chunk((frame_index, 0, 0), chunk)
    with open_dataset(tmp_path / "in.h5", "data") as view:
        for index in (data.draw(create_index_strategy(values.shape)), np.s_[0, -1, -1], np.s_[1, :]):
            assert_bitwise_equal(view[index].read(), values[(*index, ...)])


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize(
    ("options", "chunks", "index"),
    [
        (hdf5plugin.Blosc2(), (1, 1024, 1024), np.s_[:, :, 700]),
        (hdf5plugin.Blosc2("zstd", 1), (3, 700, 700), np.s_[:, 690:710, 690:710]),
        (hdf5plugin.Blosc2("zstd", 1), (2**20 + 3,), np.s_[2**20 - 9000 : 2**20]),
        (hdf5plugin.Blosc("zstd", 1), (1, 1024, 1024), np.s_[:, 500:600]),
    ],
    ids=["tiles", "padded tiles", "one axis", "Blosc"],
)
def test_only_blocks_that_overlap_the_selection_are_decoded(tmp_path, decoded_sizes, options, chunks, index, mode):
    values = create_sample((3, 1024, 1024)).reshape((-1,) if len(chunks) == 1 else (3, 1024, 1024))
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, chunks, **options), mode) as file:
        assert_bitwise_equal(open_dataset(file["data"])[index].read(), values[index])
    assert 0 < sum(decoded_sizes) <= values.nbytes / (4 if len(chunks) > 1 else 12)


def test_stack_parts_are_decoded_partially(tmp_path, decoded_sizes):
    values = create_sample((3, 1024, 1024))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for frame_index, frame in enumerate(values):
            file.create_dataset(f"frame_{frame_index}", data=frame, chunks=frame.shape, **hdf5plugin.Blosc2())
    with open_dataset(tmp_path / "in.h5", "frame_*") as view:
        assert_bitwise_equal(view[:, 5:9, 5:9].read(), values[:, 5:9, 5:9])
    assert 0 < sum(decoded_sizes) <= values.nbytes / 8


def test_small_chunks_are_decoded_in_few_calls(tmp_path, decoded_sizes):
    values = create_sample((200, 128, 128))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 128, 128), **hdf5plugin.Blosc2("zstd", 1))) as view:
        assert_bitwise_equal(view.read(), values)
    assert sum(decoded_sizes) == values.nbytes
    assert len(decoded_sizes) < 30


def test_unallocated_chunks_read_as_fill_value(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        options = {"chunks": (1, 1024, 512), "fillvalue": 7, **hdf5plugin.Blosc2()}
        file.create_dataset("data", (3, 1024, 512), "u2", **options)[1] = create_sample((1024, 512))
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view[:, 3:9].read(), read_hdf5(tmp_path / "in.h5")[:, 3:9])


@pytest.mark.parametrize(
    "options", [hdf5plugin.Blosc("zstd", 1), hdf5plugin.Blosc2("zstd", 1)], ids=["Blosc", "Blosc2"]
)
def test_error_names_the_chunk_of_a_damaged_selected_block(tmp_path, options):
    with h5py.File(
        write_hdf5(tmp_path / "in.h5", create_sample((2, 1024, 1024)), (1, 1024, 1024), **options), "r+"
    ) as file:
        chunk = file["data"].id.read_direct_chunk((1, 0, 0))[1]
        file["data"].id.write_direct_chunk((1, 0, 0), chunk.replace(b"\x28\xb5\x2f\xfd", b"harm", 1))
    with open_dataset(tmp_path / "in.h5") as view, pytest.raises(DamagedChunkError, match=r"\(1, 0, 0\)"):
        view[:, :5, :5].read()


@given(data=st.data())
def test_mutated_header_raises_or_decodes_correctly(tmp_path, minimal_thresholds, monkeypatch, data):
    def raise_error(*_):
        raise SlabcutError("the chunk fell back to libhdf5, which does not validate it")

    monkeypatch.setattr(hdf5_chunks.Hdf5ChunkStore, "_decode_with_libhdf5", raise_error)
    values = create_sample((30, 40))
    with h5py.File(
        write_hdf5(tmp_path / "in.h5", values, values.shape, **create_blosc2_options(512, codec=ZSTD)), "r+"
    ) as file:
        frame = bytearray(file["data"].id.read_direct_chunk((0, 0))[1])
        start = blosc2_frame.parse_frame(memoryview(frame), values.nbytes).chunk_slice.start
        sizes_and_starts = [*range(start + 4, start + 16), *range(start + 32, start + 56)]
        frame[data.draw(st.integers(0, start - 1) | st.sampled_from(sizes_and_starts))] = data.draw(st.integers(0, 255))
        file["data"].id.write_direct_chunk((0, 0), frame)
    index = data.draw(create_index_strategy(values.shape))
    with open_dataset(tmp_path / "in.h5") as view, contextlib.suppress(SlabcutError):
        assert_bitwise_equal(view[index].read(), values[(*index, ...)])
