"""The work and memory that an export needs, measured by counting instead of timing."""

import math
import threading
import tracemalloc
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import from_array, open_dataset
from slabcut.engine.codecs import encode
from slabcut.engine.codecs.pipeline import Filter
from slabcut.engine.config import config
from slabcut.engine.execution import reader, scheduler
from slabcut.engine.execution.devices.cpu import in_place
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.runtime import budget
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import get_core_count
from support.helpers import (
    DECODE_LOOP_MODES,
    DEFLATE,
    DTYPES,
    FAST_PIPELINES,
    SHUFFLE,
    assert_bitwise_equal,
    create_filtered_dataset,
    create_index_strategy,
    create_sample,
    read_hdf5,
    use_decode_loop,
    write_hdf5,
)

MEMORY_BYTES = 300 * 10**6


@pytest.fixture
def count_chunks(monkeypatch, batched_reads):
    """A function that returns the numbers of chunks decoded and encoded so far."""
    actual, fetch, encode_chunks = {"decoded": [], "encoded": []}, Hdf5ChunkStore.fetch_chunks, encode.encode_chunks
    monkeypatch.setattr(
        Hdf5ChunkStore, "fetch_chunks", lambda *arguments: actual["decoded"].extend(arguments[1]) or fetch(*arguments)
    )
    monkeypatch.setattr(
        encode, "encode_chunks", lambda *arguments: actual["encoded"].extend(arguments[0]) or encode_chunks(*arguments)
    )
    return lambda: {key: len(chunks) for key, chunks in actual.items()}


def set_memory_budget(set_config, budget_bytes):
    """Leave `budget_bytes` for data in an export with `memory=MEMORY_BYTES`."""
    set_config(block_bytes=max(16, budget_bytes // 64), library_overhead_bytes=MEMORY_BYTES - budget_bytes)


@pytest.mark.parametrize(
    "pipeline",
    ["shuffle-gzip-fletcher32", "fletcher32-shuffle-gzip", "bitshuffle-lz4-blocks", "lz4-blocks", "blosc-lz4"],
)
def test_whole_chunks_are_decoded_and_copied(tmp_path, count_chunks, pipeline):
    values = create_sample((6, 2, 40, 50))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 1, 10, 20), FAST_PIPELINES[pipeline])) as view:
        view[::-2, 1, 10:35, :40].export(tmp_path / "out.h5")
    assert count_chunks() == {"decoded": 18, "encoded": 6}
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[::-2, 1, 10:35, :40])
    with h5py.File(tmp_path / "in.h5") as source, h5py.File(tmp_path / "out.h5") as output:
        assert output["data"].id.read_direct_chunk((1, 10, 20)) == source["data"].id.read_direct_chunk((3, 1, 20, 20))


@given(data=st.data())
def test_any_chunk_aligned_selection_round_trips(tmp_path, data):
    values, chunks = create_sample((7, 9, 11), noise=True), data.draw(st.tuples(*[st.sampled_from([1, 2, 3, 7])] * 3))
    starts = [data.draw(st.sampled_from(range(0, end, step))) for end, step in zip(values.shape, chunks, strict=True)]
    index = tuple(slice(start, start + data.draw(st.integers(1, 11))) for start in starts)
    order = data.draw(st.just([0, 1, 2]) | st.permutations(range(3)))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks, [SHUFFLE, DEFLATE])) as view:
        view[index].transpose(order)[None].export(tmp_path / "out.h5", overwrite=True, verify=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[index].transpose(order)[None])


def test_chunk_copy_leaks_no_data_from_outside_the_selection(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        data = create_filtered_dataset(file, "data", (4, 8), "u1", (1, 4), [DEFLATE], fillvalue=5)
        data[:2] = 9
        data.id.write_direct_chunk((2, 0), bytes([1, 2, 3, 4]), filter_mask=1)
    with open_dataset(tmp_path / "in.h5") as view:
        view[:, :6].export(tmp_path / "out.h5", verify=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), read_hdf5(tmp_path / "in.h5")[:, :6])
    with h5py.File(tmp_path / "out.h5") as file:
        assert zlib.decompress(file["data"].id.read_direct_chunk((0, 4))[1]) == bytes([9, 9, 0, 0])


@pytest.mark.parametrize("name", ["out.h5", "out.npy", "out.tif"])
def test_unaligned_crop_decodes_each_chunk_once(tmp_path, set_config, count_chunks, name):
    set_config(block_bytes=2**12)
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((32, 128, 128)), (16, 16, 16), [DEFLATE])) as view:
        view[:, 5:69, 7:71].export(tmp_path / name)
    assert count_chunks()["decoded"] == 2 * 5 * 5


@pytest.mark.parametrize(("budget_fraction", "pass_count"), [(2, 1), (0.7, 2), (0.35, 4)])
def test_transpose_makes_fewest_passes_that_memory_allows(
    tmp_path, set_config, count_chunks, budget_fraction, pass_count
):
    values = create_sample((100, 64, 64))
    set_memory_budget(set_config, int(budget_fraction * values.nbytes))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 64, 64), [DEFLATE])) as view:
        view.transpose([1, 2, 0]).export(tmp_path / "out.h5", chunks=(4, 4, 100), memory=MEMORY_BYTES)
    assert count_chunks()["decoded"] == 100 * pass_count
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values.transpose(1, 2, 0).copy())


@given(data=st.data())
def test_blocks_cover_any_selection_once_and_in_order(tmp_path, set_config, data):
    set_memory_budget(set_config, data.draw(st.sampled_from([100, 1000, 10_000])))
    values = np.arange(9 * 10 * 11, dtype="u2").reshape(9, 10, 11)
    chunks, index = data.draw(st.tuples(*[st.integers(1, 9)] * 3)), data.draw(create_index_strategy(values.shape))
    expected, actual = values[(*index, ...)].T, {}
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks, [DEFLATE])) as view:
        result = view[index].transpose(list(range(expected.ndim))[::-1]) if expected.ndim else view[index]
        constraints = scheduler.BlockConstraints(is_ordered=True, memory_bytes=MEMORY_BYTES)
        reader.read_blocks(
            result.astype("i4").expression,
            ExecutionContext("cpu"),
            lambda block_index, _, block: actual.update({block_index: block}),
            constraints,
        )
    assert [
        value for block_index in range(len(actual)) for value in actual[block_index].flat
    ] == expected.ravel().tolist()


@pytest.mark.parametrize("core_count", [2, 64])
@pytest.mark.parametrize("frame_count", [60, 600, 60_000])
def test_schedule_fits_memory_for_any_core_count(tmp_path, monkeypatch, core_count, frame_count):
    monkeypatch.setattr(scheduler, "get_core_count", lambda: core_count)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        view = open_dataset(file.create_dataset("data", (frame_count, 2048, 2048), "u2", chunks=(1, 2048, 2048)))
        for unit in ((1, 2048, 2048), (frame_count, 4, 4)):
            schedule = scheduler.compute_schedule(view.expression, 2, scheduler.BlockConstraints(unit))
            bytes_per_slab = (
                2 * math.prod(schedule.slab_shape)
                + min(schedule.threads_per_slab, core_count // schedule.concurrent_slab_count) * 3 * 2**23
            )
            assert (
                schedule.concurrent_slab_count * bytes_per_slab
                < budget.DEFAULT_MEMORY_BYTES - config.library_overhead_bytes
            )


@given(data=st.data())
def test_large_chunks_are_unshuffled_in_place_and_split(tmp_path, set_config, batched_reads, data):
    set_config(large_chunk_bytes=1, max_streamed_batch_bytes=1, default_output_chunk_bytes=64)
    set_memory_budget(set_config, data.draw(st.sampled_from([2**9, 2**20])))
    values = create_sample((7, 9, 11), data.draw(st.sampled_from(DTYPES)), noise=True)
    pipeline = data.draw(st.sampled_from(list(FAST_PIPELINES)))
    index = data.draw(create_index_strategy(values.T.shape))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (4, 9, 6), FAST_PIPELINES[pipeline]), "data") as view:
        view.transpose([2, 1, 0])[index].export(tmp_path / "out.h5", overwrite=True, memory=MEMORY_BYTES)
    with h5py.File(tmp_path / "out.h5") as file:
        assert_bitwise_equal(file["data"][...], values.T[(*index, ...)])
        assert math.prod(file["data"].chunks or ()) * values.itemsize <= 64


@pytest.mark.parametrize("loop_mode", DECODE_LOOP_MODES)
@pytest.mark.parametrize("pipeline", ["gzip", "shuffle-gzip", "lz4", "lz4-blocks", "zstd"])
def test_large_chunk_is_decompressed_in_place(tmp_path, monkeypatch, set_config, pipeline, loop_mode):
    """This is the worst case: the start of the chunk compresses well, and its end is incompressible."""
    set_config(large_chunk_bytes=1)
    values = create_sample((2**11, 2**10), noise=True).copy()
    values[:200] = 0
    filters = FAST_PIPELINES[pipeline] if pipeline != "lz4-blocks" else [(32004, (2**16,))]
    sizes, allocate = [], in_place.allocate_bytes
    monkeypatch.setattr(in_place, "allocate_bytes", lambda size: sizes.append(size) or allocate(size))
    with (
        open_dataset(write_hdf5(tmp_path / "in.h5", values, values.shape, filters)) as view,
        use_decode_loop(loop_mode),
    ):
        assert_bitwise_equal(view[1:, 1:].read(), values[1:, 1:])
    assert len(sizes) == 1


def test_short_lz4_blocks_are_decompressed_out_of_place(tmp_path, set_config):
    """The block length fields exceed the in-place margin, and the value 80 is a valid LZ4 token."""
    set_config(large_chunk_bytes=1, in_place_margin_bytes=0)
    values, noise_bytes = np.full(2**20, 80, "u1"), 64 * (2**12 + 8)
    values[-noise_bytes:] = create_sample(noise_bytes, "u1", noise=True)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, values.shape, [(32004, (64,))])) as view:
        assert_bitwise_equal(view[1:].read(), values[1:])


def test_stream_whose_output_overruns_its_input_is_decompressed_out_of_place(tmp_path, set_config):
    set_config(large_chunk_bytes=1)
    values, deflate = create_sample((2**11, 2**10)), zlib.compressobj()
    stream = deflate.compress(values.tobytes()) + deflate.flush(zlib.Z_FULL_FLUSH)
    stream += b"\0\0\0\xff\xff" * 2**19 + deflate.flush()  # empty blocks
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, values.shape, [DEFLATE]), "r+") as file:
        file["data"].id.write_direct_chunk((0, 0), stream)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view[1:].read(), values[1:])


@pytest.mark.parametrize("pipeline", ["gzip", "shuffle-gzip-fletcher32", "lz4", "bitshuffle-lz4"])
def test_chunk_larger_than_memory_budget_is_decoded_once(tmp_path, set_config, count_chunks, pipeline):
    set_config(large_chunk_bytes=1, max_streamed_batch_bytes=1, min_block_bytes=1, min_write_bytes=128)
    set_memory_budget(set_config, 2**17)
    values = create_sample((100, 64, 64))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (40, 64, 64), FAST_PIPELINES[pipeline])) as view:
        view[3:, 1:].export(tmp_path / "out.npy", memory=MEMORY_BYTES)
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), values[3:, 1:])
    assert count_chunks()["decoded"] == 3


def test_cast_has_bounded_memory(tmp_path):
    view = from_array(np.broadcast_to(np.uint8(3), (4, 2**23)))
    tracemalloc.start()
    try:
        view.astype("i1", "scale", (0, 9)).export(tmp_path / "out.npy")
        assert tracemalloc.get_traced_memory()[1] < 3 * view.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(get_core_count() < 2, reason="needs a second thread")
def test_threads_advance_boundedly_past_a_stalled_item():
    completed, ran_too_far = [], threading.Event()

    def run_item(index):
        if index == 0:
            ran_too_far.wait(0.2)
        elif index > 2:
            ran_too_far.set()
        completed.append(index)

    budget.run_parallel_bounded(range(50), run_item, 2)
    assert (completed.index(0) <= 2, sorted(completed)) == (True, list(range(50)))


@pytest.mark.parametrize("kind", ["noisy", "smooth", "sparse"])
def test_gzip_is_deterministic_and_within_5_percent_of_zlib(kind):
    rng, ramp = np.random.default_rng(0), np.linspace(0, 60, 2**20)
    signal = {"noisy": rng.poisson(400, 2**20), "smooth": 3000 * np.sin(ramp), "sparse": rng.poisson(0.02, 2**20)}
    chunks = list(signal[kind].astype("i2").view("u1").reshape(4, -1))
    filters = [Filter(SHUFFLE[0], (2,)), Filter(*DEFLATE)]
    first, second = (list(map(bytes, encode.encode_chunks(chunks, filters))) for _ in range(2))
    shuffled = [chunk.reshape(-1, 2).T.tobytes() for chunk in chunks]
    assert (first, list(map(zlib.decompress, first))) == (second, shuffled)
    assert sum(map(len, first)) <= 1.05 * sum(len(zlib.compress(chunk, 4)) for chunk in shuffled)


@pytest.mark.parametrize(("dtype", "chunk"), [([("time", "f8"), ("name", "S8")], 8), ("u1", 1)])
def test_whole_chunks_of_records_and_single_bytes_are_copied(tmp_path, dtype, chunk):
    values = np.arange(64).astype(dtype)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (chunk,), FAST_PIPELINES["gzip"]), "data") as view:
        assert "whole chunks copied" in view.export(tmp_path / "out.h5").format
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["data"][...], values)


def test_h5py_can_overwrite_lzf_chunks_that_compress_to_their_own_size(tmp_path):
    values = create_sample((40, 32), "u1", noise=True).copy()
    for row_index, row in enumerate(values):
        row[: row_index % 20] = 0
    assert any(len(imagecodecs.lzf_encode(row)) == 32 for row in values)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (2, 32), FAST_PIPELINES["lzf"])) as view:
        view.export(tmp_path / "out.h5", chunks=(1, 32))
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        assert_bitwise_equal(file["data"][...], values)
        file["data"][...] = noise = create_sample((40, 32), "u1", seed=1, noise=True)
    with h5py.File(tmp_path / "out.h5") as file:
        assert_bitwise_equal(file["data"][...], noise)


def test_libhdf5_reads_a_bounded_number_of_chunks_per_call(tmp_path, monkeypatch):
    values, sizes = create_sample((5000, 2), "i4"), []
    path = write_hdf5(tmp_path / "in.h5", values, (1, 2), scaleoffset=0)
    get_item = h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda self, index: sizes.append(len(result := get_item(self, index))) or result
    )
    with open_dataset(path) as view:
        view.export(tmp_path / "out.h5", verify=True)
    assert (max(sizes), sum(sizes)) == (1024, 3 * 5000)  # the source twice, and the output
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values)


@pytest.mark.parametrize("pipeline", ["none", "gzip", "lz4", "bitshuffle-lz4", "shuffle-gzip-fletcher32"])
@pytest.mark.parametrize("start", [0, 1])
def test_blocks_of_zeros_are_encoded_once(tmp_path, monkeypatch, set_config, pipeline, start):
    values, chunk_counts, encode_chunks = np.zeros((40, 50, 60), "u2"), [], encode.encode_chunks
    values[21, -1, -1] = 1
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = create_filtered_dataset(file, "data", values.shape, "u2", (4, 16, 16), FAST_PIPELINES[pipeline])
        dataset[21] = values[21]
    set_config(block_bytes=4 * 64 * 64 * 2)
    monkeypatch.setattr(
        encode,
        "encode_chunks",
        lambda rows, *arguments: chunk_counts.append(len(rows)) or encode_chunks(rows, *arguments),
    )
    with open_dataset(tmp_path / "in.h5") as view:
        view[:, :, start:].export(tmp_path / "out.h5", verify=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), values[:, :, start:])
    assert sum(chunk_counts) <= 9 + 16  # one for each block of zeros, and the 16 chunks of the nonzero block
