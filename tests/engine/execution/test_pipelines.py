"""Reads through each filter pipeline that slabcut decodes, per chunk and in batches, against h5py."""

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import open_dataset
from slabcut.engine.config import config
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import (
    DECODE_LOOP_MODES,
    DTYPES,
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    create_filtered_dataset,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    use_decode_loop,
    write_hdf5,
)

PER_CHUNK_READ_COUNTS = (config.max_per_chunk_read_count, 0)
"""The default threshold, and the one that forces batched decoding."""


@pytest.mark.parametrize("pipeline", FAST_PIPELINES)
@given(data=st.data())
def test_fast_path_equals_h5py(tmp_path, set_config, pipeline, data):
    shape = data.draw(st.lists(st.integers(1, 14), min_size=1, max_size=4).map(tuple))
    chunks = data.draw(st.tuples(*(st.integers(1, extent) for extent in shape)))
    values = create_sample(shape, data.draw(st.sampled_from(DTYPES)), noise=data.draw(st.booleans()))
    maxshape = data.draw(st.tuples(*(st.sampled_from([extent, extent, extent + 9, None]) for extent in shape)))
    written = data.draw(st.just(...) | st.tuples(*(st.builds(slice, st.integers(0, extent)) for extent in shape)))
    set_config(min_batch_bytes=data.draw(st.sampled_from([1, 300, 2**17])))
    set_config(chunk_index_setup_cost=data.draw(st.sampled_from([0, 100])))
    set_config(min_skipped_unshuffle_bytes=data.draw(st.sampled_from([0, 1, 2**15])))
    file_options = {"libver": data.draw(st.sampled_from(["earliest", "latest"]))}
    file_options["userblock_size"] = data.draw(st.sampled_from([0, 512]))
    with h5py.File(tmp_path / "in.h5", "w", **file_options) as file:
        fill = {} if values.dtype.kind == "S" else {"fillvalue": values.dtype.type(1)}
        dataset = create_filtered_dataset(
            file, "data", shape, values.dtype, chunks, FAST_PIPELINES[pipeline], maxshape=maxshape, **fill
        )
        dataset[written] = values[written]
    expected = read_hdf5(tmp_path / "in.h5")
    mode = data.draw(st.sampled_from(DECODE_LOOP_MODES))
    indices = data.draw(create_index_strategy(shape)), (), data.draw(create_index_strategy(shape))
    for read_count in PER_CHUNK_READ_COUNTS:
        set_config(max_per_chunk_read_count=read_count)
        with open_dataset(tmp_path / "in.h5", "data") as view, use_decode_loop(mode) as read_paths:
            for index in indices:
                actual, decoders = read_with_decoders(view[index])
                assert_bitwise_equal(actual, expected[(*index, ...)])
                assert decoders == ({"CPU"} if actual.size else set())
        if "per chunk" not in read_paths:  # the reads were batched already
            break


@pytest.mark.parametrize("pipeline", FAST_PIPELINES)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_large_chunks_are_decoded_without_libhdf5(tmp_path, monkeypatch, set_config, pipeline, dtype):
    values = create_sample((3, 301, 403), dtype)
    values[1] = create_sample(values.shape[1:], dtype, noise=True)
    write_hdf5(tmp_path / "in.h5", values, (1, 301, 403), FAST_PIPELINES[pipeline])
    monkeypatch.delattr(Hdf5ChunkStore, "_decode_with_libhdf5")
    set_config(min_skipped_unshuffle_bytes=1000)
    for mode in DECODE_LOOP_MODES:
        with open_dataset(tmp_path / "in.h5") as view, use_decode_loop(mode):
            cases = [
                (view, values),
                (view[1], values[1]),
                (view[:, 150:170, 5:], values[:, 150:170, 5:]),
                (view.transpose([2, 0, 1])[::-3], values.transpose(2, 0, 1)[::-3]),
            ]
            for result, expected in cases:
                for read_count in PER_CHUNK_READ_COUNTS:
                    set_config(max_per_chunk_read_count=read_count)
                    with capture_read_paths() as read_paths:
                        assert_bitwise_equal(result.read(), expected)
                    if "per chunk" not in read_paths:  # the read was batched already
                        break
