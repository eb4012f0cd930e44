"""Blosc2 frames, checked against h5py."""

import contextlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import open_dataset
from slabcut.engine.codecs import streams
from slabcut.engine.codecs.blosc import blosc2_frame
from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import (
    DTYPES,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    write_hdf5,
)

BLOSC2_OPTIONS = st.builds(
    hdf5plugin.Blosc2, st.sampled_from(["blosclz", "lz4", "zlib", "zstd"]), st.integers(0, 5), st.integers(0, 3)
)


@pytest.fixture(autouse=True)
def no_minimum_chunk_size(set_config, read_mode):
    set_config(min_blosc2_chunk_bytes=0, min_tiled_chunk_bytes=0)


@given(options=BLOSC2_OPTIONS, data=st.data())
def test_frames_equal_h5py(tmp_path, options, data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 14, 41]), min_size=1, max_size=3).map(tuple))
    chunks = data.draw(st.tuples(*(st.integers(max(1, extent // 4), extent) for extent in shape)))
    values = create_sample(shape, data.draw(st.sampled_from(DTYPES)), noise=data.draw(st.booleans()))
    path, index = write_hdf5(tmp_path / "in.h5", values, chunks, **options), data.draw(create_index_strategy(shape))
    with open_dataset(path, "data") as view:
        assert read_with_decoders(view)[1] == {"CPU"}
        assert_bitwise_equal(view[index].read(), read_hdf5(path)[(*index, ...)])


@pytest.mark.parametrize("chunks", [(1, 700, 1000), (3, 350, 512), (2, 512, 512), (2_100_000,)])
def test_large_multi_block_frames_are_decoded_without_libhdf5(tmp_path, monkeypatch, chunks):
    values = create_sample((9, 700, 1000))
    values[3:6] = 0
    values = values.reshape(-1) if len(chunks) == 1 else values
    path = write_hdf5(tmp_path / "in.h5", values, chunks, **hdf5plugin.Blosc2())
    monkeypatch.delattr(Hdf5ChunkStore, "_decode_with_libhdf5")
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), values)


def test_unsupported_frames_fall_back_to_libhdf5(tmp_path, monkeypatch):
    values = create_sample((4, 30, 40))
    monkeypatch.setattr(blosc2_frame, "_LAST_BUILT_IN_CODEC", -1)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 30, 40), **hdf5plugin.Blosc2())) as view:
        assert_bitwise_equal(view.read(), values)


@given(data=st.data())
def test_mutated_header_raises_or_decodes_correctly(data):
    values, out = create_sample((30, 40)), np.empty(2400, "u1")
    with h5py.File.in_memory() as file:
        dataset = file.create_dataset("data", data=values, chunks=values.shape, **hdf5plugin.Blosc2())
        frame = np.frombuffer(dataset.id.read_direct_chunk((0, 0))[1], "u1").copy()
    header_bytes = blosc2_frame.parse_frame(frame.data, len(out)).chunk_slice.start
    frame[data.draw(st.integers(0, header_bytes - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(streams.StreamError):
        streams.decompress_stream(Codec.BLOSC2_FRAME, frame[: data.draw(st.none() | st.integers(0, len(frame)))], out)
        assert out.tobytes() == values.tobytes()
