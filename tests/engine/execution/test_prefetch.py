"""Prefetching and caching for reads that step along an axis, and for random reads."""

import gc
import os
import weakref
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, SlabcutError, open_dataset
from slabcut.engine.execution import prefetch
from slabcut.engine.execution.devices.cpu import backend
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import (
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    create_index_strategy,
    create_sample,
    write_hdf5,
)

GZIP = FAST_PIPELINES["gzip"]


@pytest.fixture(autouse=True)
def empty_cache():
    """The process-wide cache is created anew, with the budget that the test sets."""
    prefetch.get_cache.cache_clear()
    yield
    prefetch.get_cache.cache_clear()


@pytest.fixture
def chunk_counts(monkeypatch):
    """A list that receives the part_index of chunks in each read of the CPU backend."""
    counts, read = [], backend.read
    monkeypatch.setattr(
        backend,
        "read",
        lambda store, plan, *other_keys: counts.append(plan.chunk_count) or read(store, plan, *other_keys),
    )
    return counts


@given(data=st.data())
def test_any_loop_equals_numpy(tmp_path, set_config, data):
    set_config(max_prefetch_region_bytes=data.draw(st.sampled_from([1, 300, 2**20])))
    set_config(reads_per_speculative_read=1)
    values = create_sample((23, 17, 9), noise=True)
    chunks = data.draw(st.tuples(*(st.integers(1, extent) for extent in values.shape)))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks, GZIP)) as full_view:
        padded = full_view.slice(axes=[0], start=-2, end=25, out_of_bounds_policy="pad").astype("f4")
        pairs = [(full_view, values), (padded, np.pad(values, [(2, 2), (0, 0), (0, 0)]).astype("f4"))]
        for _ in range(3):
            view, expected = data.draw(st.sampled_from(pairs))
            order = data.draw(st.permutations(range(3)))
            view, expected = view.transpose(order), expected.transpose(order)
            other_keys = data.draw(create_index_strategy(view.shape[1:]))
            stride, length, step = (data.draw(st.integers(1, 4)) for _ in range(3))
            for index in range(len(view))[:: stride * data.draw(st.sampled_from([1, 1, -1]))]:
                key = (slice(index, index + length, step), *other_keys)
                assert_bitwise_equal(view[key].read(), expected[key])


def test_deep_chunks_are_decoded_about_once(tmp_path, chunk_counts):
    values = create_sample((64, 8, 8))
    with (
        open_dataset(write_hdf5(tmp_path / "in.h5", values, (16, 8, 4), GZIP)) as view,
        capture_read_paths() as read_paths,
    ):
        assert_bitwise_equal(np.stack([frame.read() for frame in view]), values)
    assert "cache" in read_paths
    assert sum(chunk_counts) == 8 + 2 * 2  # the loop is detected after two reads


def test_stopped_loop_has_prefetched_at_most_a_quarter_more(tmp_path, chunk_counts):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((500, 8, 8)), (1, 8, 8), GZIP)) as view:
        for index in range(100):
            view[index].read()
    assert len(chunk_counts) < 30
    assert sum(chunk_counts) <= 125


@pytest.mark.parametrize(("pipeline", "is_prefetched"), [("lz4", False), ("bitshuffle-lz4", False), ("gzip", True)])
def test_large_frames_are_prefetched_only_with_slow_codecs(tmp_path, chunk_counts, pipeline, is_prefetched):
    values = create_sample((20, 300, 300))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 300, 300), FAST_PIPELINES[pipeline])) as view:
        assert_bitwise_equal(np.stack([frame.read() for frame in view]), values)
    assert (max(chunk_counts) > 1) == is_prefetched


def test_random_reads_decode_only_requested_chunks(tmp_path, chunk_counts):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((500, 8, 8)), (1, 8, 8), GZIP)) as view:
        for index in np.random.default_rng(0).permutation(500)[:100]:
            view[index].read()
    assert chunk_counts == [1] * 100


def test_random_reads_of_deep_chunks_cache_a_small_dataset(tmp_path, chunk_counts):
    values = create_sample((160, 8, 8))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (16, 8, 8), GZIP)) as view:
        for index in np.random.default_rng(0).permutation(160):
            assert_bitwise_equal(view[index].read(), values[index])
    assert chunk_counts == [1] * 10 + [10]


def test_randomly_read_datasets_do_not_evict_each_other(tmp_path, set_config, chunk_counts):
    values = create_sample((160, 8, 8))
    set_config(prefetch_cache_bytes=2 * values.nbytes)
    path = write_hdf5(tmp_path / "in.h5", values, (16, 8, 8), GZIP)
    views = [open_dataset(path) for _ in range(5)]
    for index in np.random.default_rng(0).permutation(160):
        for view in views:
            assert_bitwise_equal(view[index].read(), values[index])
    assert chunk_counts.count(10) == 2


def test_closing_a_view_frees_the_regions_of_its_derived_sources(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP), "r+") as file:
        file["data"].attrs["scale_factor"] = 0.5
    with open_dataset(tmp_path / "in.h5") as view:
        physical = view.with_values("physical")
        for index in range(4):
            physical[index].read()
        assert prefetch.get_cache().nbytes
    assert prefetch.get_cache().nbytes == 0


def test_result_does_not_alias_the_cache(tmp_path):
    values = create_sample((16, 8, 8))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (16, 8, 8), GZIP)) as view:
        for frame in view:
            frame.read().fill(99)
        assert_bitwise_equal(view[5:].read(), values[5:])


def open_stack(directory, values, kind, chunks):
    """Write `values` as two parts in separate files, and open them as a stack of `kind`: siblings, raw or virtual."""
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    with h5py.File(directory / "in.h5", "w") as file:
        for part_index, part in enumerate(values):
            name = write_hdf5(directory / f"{part_index}.h5", part, chunks, GZIP if kind != "raw" else []).name
            layout[part_index] = h5py.VirtualSource(name, "data", part.shape)
            file[f"part_{part_index}"] = h5py.ExternalLink(name, "data")
        file.create_virtual_dataset("virtual", layout)
    return open_dataset(directory / "in.h5", "virtual" if kind == "virtual" else "part_*")


@pytest.mark.parametrize("kind", ["siblings", "virtual"])
def test_deep_chunks_of_a_stack_are_decoded_about_once(tmp_path, chunk_counts, kind):
    values = create_sample((2, 64, 32, 32))
    with open_stack(tmp_path, values, kind, (16, 32, 32)) as view:
        assert_bitwise_equal(np.stack([view[:, index].read() for index in range(64)], 1), values)
    assert sum(chunk_counts) == 8 + 2 * 2


def test_external_write_to_a_part_invalidates_the_cache(tmp_path):
    values = create_sample((2, 16, 64, 64))
    with open_stack(tmp_path, values, "raw", (16, 64, 64)) as view:
        os.utime(path := tmp_path / "1.h5", (0, 0))
        for index in range(4):
            view[:, index].read()
        assert prefetch.get_cache().nbytes
        with open(path, "r+b") as file:
            file.seek(path.read_bytes().index(values[1].tobytes()))
            file.write((values[1] + 1).tobytes())
        assert_bitwise_equal(view[:, 4].read(), np.stack([values[0, 4], values[1, 4] + 1]))


def test_loop_in_writable_file_uses_libhdf5_chunk_cache(tmp_path, chunk_counts):
    values = create_sample((64, 8, 8))
    path = write_hdf5(tmp_path / "in.h5", values, (16, 8, 8), GZIP)
    with h5py.File(path, "r+") as file, capture_read_paths() as read_paths:
        frames = [frame[::-1].astype("f4").read() for frame in open_dataset(file["data"])]
    assert "library cache" in read_paths
    assert "cache" not in read_paths
    assert_bitwise_equal(np.stack(frames), values[:, ::-1].astype("f4"))
    assert sum(chunk_counts) <= 2 + 2 * 4  # before the loop is detected, and at the ends of each chunk


def test_write_by_this_process_is_visible_immediately(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        data = file.create_dataset("data", (16, 4), "u2", chunks=(16, 4), compression="gzip")
        for index, frame in enumerate(open_dataset(data)):
            data[index] = index + 1
            assert (frame.read() == index + 1).all()


def test_damaged_chunk_fails_only_its_frame(tmp_path):
    values = create_sample((60, 8, 8))
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (1, 8, 8), GZIP), "r+") as file:
        file["data"].id.write_direct_chunk((40, 0, 0), b"damaged")
    with open_dataset(tmp_path / "in.h5") as view:
        for index in range(60):
            if index == 40:
                with pytest.raises(DamagedChunkError, match=r"\(40, 0, 0\)"):
                    view[index].read()
            else:
                assert_bitwise_equal(view[index].read(), values[index])


def test_cached_read_fails_after_close(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP)) as file:
        view = open_dataset(file["data"])
        for index in range(4):
            view[index].read()
    with pytest.raises(SlabcutError, match="closed"):
        view[4].read()


def test_cached_physical_read_fails_after_close(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP), "r+") as file:
        file["data"].attrs["scale_factor"] = 0.5
    with open_dataset(tmp_path / "in.h5") as view:
        physical = view.with_values("physical")
        for index in range(4):
            physical[index].read()
    with pytest.raises(SlabcutError, match="closed"):
        physical[4].read()


def test_external_write_invalidates_the_cache(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", values := create_sample((16, 4)), (16, 4))
    os.utime(path, (0, 0))  # some file systems store times with a resolution of one second
    with open_dataset(path) as view:
        for index in range(4):
            view[index].read()
        with open(path, "r+b") as file:
            file.seek(path.read_bytes().index(values.tobytes()))
            file.write((values + 1).tobytes())
        assert_bitwise_equal(view[4].read(), values[4] + 1)


def test_write_to_a_virtual_source_is_visible_immediately(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as part:
        data, layout = (
            part.create_dataset("data", data=np.zeros((16, 4), "u2"), chunks=(8, 4)),
            h5py.VirtualLayout((16, 4), "u2"),
        )
        layout[:] = h5py.VirtualSource(data)
        with h5py.File(tmp_path / "in.h5", "w") as file:
            file.create_virtual_dataset("data", layout)
        with open_dataset(tmp_path / "in.h5") as view:
            for index, frame in enumerate(view):
                data[index] = index + 1
                part.flush()
                assert (frame.read() == index + 1).all()


def test_all_views_share_one_cache_budget(tmp_path, set_config):
    set_config(prefetch_cache_bytes=4 * 14 * 8)
    path, regions = write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP), []
    views = [open_dataset(path) for _ in range(10)]
    for view in views:
        for index in range(4):
            view[index].read()
        last_row = (range(15, 16), range(4))
        regions.append(
            weakref.ref(prefetch.get_cache().find_value(view.expression.source, last_row, ExecutionContext()))
        )
    views.pop().close()
    del views[-1]
    gc.collect()
    assert [bool(region()) for region in regions] == [False] * 6 + [True] * 2 + [False] * 2


def test_interleaved_loops_over_budget_decode_little_twice(tmp_path, set_config, chunk_counts):
    set_config(prefetch_cache_bytes=20 * 8)
    set_config(max_speculative_bytes=8 * 8)
    path = write_hdf5(tmp_path / "in.h5", create_sample((300, 4)), (1, 4), GZIP)
    views = [open_dataset(path) for _ in range(8)]
    for index in range(300):
        for view in views:
            view[index].read()
    assert sum(chunk_counts) < 1.15 * 8 * 300


def test_batches_bypass_the_cache(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP)) as view:
        assert len(list(view.batches(1))) == 16
        assert view.expression.source not in prefetch._access_patterns
        assert prefetch.get_cache().nbytes == 0


def test_loop_through_libhdf5_fails_after_close(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP), "r+") as file:
        view = open_dataset(file["data"])
        for index in range(4):
            view[index].read()
    with pytest.raises(SlabcutError, match="closed"):
        view[4].read()


def test_loop_through_libhdf5_detects_a_short_chunk(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", create_sample((32, 4)), (16, 4), GZIP), "r+") as file:
        file["data"].id.write_direct_chunk((16, 0), zlib.compress(bytes(9)))
        frames = [frame.read for frame in open_dataset(file["data"])]
        for read in frames[:16]:
            read()
        for read in frames[16:]:
            with pytest.raises(DamagedChunkError):
                read()


def test_loop_in_a_renamed_file_is_not_cached(tmp_path, chunk_counts):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((16, 4)), (16, 4), GZIP)) as view:
        (tmp_path / "in.h5").rename(tmp_path / "other.h5")
        for frame in view:
            frame.read()
    assert sum(chunk_counts) == 16
