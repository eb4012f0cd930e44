"""Views as training input: in batches, in other processes, and in Dask arrays."""

import copy
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import dask.array
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, SlabcutError, UsageError, from_array, open_dataset, reopening
from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.devices.cpu import backend
from support.helpers import (
    assert_bitwise_equal,
    corrupt_chunk,
    create_sample,
    create_slice_strategy,
    pack_frames,
    write_hdf5,
)

VALUES = create_sample((50, 6, 8), noise=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_hdf5(
        tmp_path_factory.mktemp("training") / "a.h5", VALUES, (10, 6, 8), labels="FHW", compression="gzip"
    )


@pytest.fixture
def small_slabs(set_config):
    """Slabs are minimal, so that small data is read in several."""
    set_config(block_bytes=1)


def find_read_ahead_threads():
    return [thread for thread in threading.enumerate() if "read-ahead" in thread.name]


@given(create_slice_strategy(50), st.integers(1, 60), st.booleans(), st.integers(0, 3), st.sampled_from([1, 2**23]))
def test_batches_equal_numpy_slices(path, rows, size, drop_last, read_ahead, slab_bytes):
    expected = [VALUES[rows, 1:][start : start + size] for start in range(0, len(VALUES[rows]), size)]
    with open_dataset(path) as view, pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "block_bytes", slab_bytes)
        actual = list(view[rows, 1:].batches(size, drop_last=drop_last, read_ahead=read_ahead))
    for batch, expected_batch in zip(
        actual,
        [expected_batch for expected_batch in expected if len(expected_batch) == size or not drop_last],
        strict=True,
    ):
        assert_bitwise_equal(batch, expected_batch)
        assert batch.flags.c_contiguous


@pytest.mark.parametrize("size", [1, 3, 4, 10])
def test_small_batches_decode_each_chunk_once(path, small_slabs, monkeypatch, size):
    counts, read = [], backend.read
    monkeypatch.setattr(
        backend,
        "read",
        lambda store, plan, *arguments: (counts.append(plan.chunk_count), read(store, plan, *arguments)),
    )
    with open_dataset(path) as view:
        assert_bitwise_equal(np.concatenate(list(view.batches(size))), VALUES)
    assert sum(counts) == 5
    assert len(counts) > 1


def test_read_ahead_is_bounded_and_stops_with_the_loop(path, small_slabs, monkeypatch):
    slabs, read, has_read_ahead = [], reader.read, threading.Event()

    def record_read(expression, context):
        slabs.append(expression)
        if len(slabs) == 3:
            has_read_ahead.set()
        return read(expression, context)

    monkeypatch.setattr(reader, "read", record_read)
    with open_dataset(path) as view:
        for _ in view.batches(10, read_ahead=2):
            assert has_read_ahead.wait(30)
            assert find_read_ahead_threads()
            break
    assert len(slabs) == 3
    assert not find_read_ahead_threads()


def test_damaged_chunk_raises_at_its_batch(tmp_path, small_slabs):
    corrupt_chunk(write_hdf5(tmp_path / "a.h5", create_sample((50, 6, 8)), (10, 6, 8), compression="gzip"), (20, 0, 0))
    with open_dataset(tmp_path / "a.h5") as view:
        batches = view.batches(10)
        next(batches), next(batches)
        with pytest.raises(DamagedChunkError):
            next(batches)
    assert not find_read_ahead_threads()


def test_invalid_arguments_are_rejected_before_iteration():
    view = from_array(VALUES)
    for size, options in ((0, {}), (2.5, {}), (2, {"read_ahead": -1}), (2, {"to": "gpu"})):
        with pytest.raises(UsageError):
            view.batches(size, **options)
    with pytest.raises(SlabcutError, match="scalar"):
        view[0, 0, 0].batches(2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [name for name in ("spawn", "fork") if name in multiprocessing.get_all_start_methods()]
)
def test_views_work_in_process_pools(path, method, monkeypatch, tmp_path):
    monkeypatch.chdir(path.parent)
    blob, _, sizes = pack_frames(VALUES)
    inflated = from_array(blob).inflate((6, 8), "u2", chunk_sizes=sizes)
    with open_dataset(path.name) as view:
        view.read()  # so that a fork inherits an index and a pool of threads
        monkeypatch.chdir(tmp_path)
        views = [*view.select(H=slice(2, 4)), inflated[3], view.astype("f8")]
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
            actual = list(pool.map(np.asarray, views))
    for actual_values, expected in zip(actual, [*VALUES[:, 2:4], VALUES[3], VALUES.astype("f8")], strict=True):
        assert_bitwise_equal(actual_values, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_forked_process_reads_inherited_view(path):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with open_dataset(path) as view:
        result_view = view[::2]
        batches = result_view.batches(5)
        next(batches)
        child = context.Process(target=lambda: results.put(result_view[3].read()))
        child.start()
        assert_bitwise_equal(results.get(), VALUES[6])
        child.join()
        assert_bitwise_equal(next(batches), VALUES[10:20:2])
        batches.close()


def test_unpickled_views_open_file_lazily_and_once(tmp_path, monkeypatch):
    path, opened, create_handle = write_hdf5(tmp_path / "a.h5", VALUES), [], reopening._SourceHandle
    monkeypatch.setattr(reopening, "_SourceHandle", lambda expression: opened.append(1) or create_handle(expression))
    with open_dataset(path) as view:
        pickles = [pickle.dumps(frame) for frame in view]
    assert max(map(len, pickles)) < 1000
    unused = pickle.loads(pickle.dumps(pickle.loads(pickles[0])))
    assert not opened
    for pickled_view, expected in zip(pickles, VALUES, strict=True):
        assert_bitwise_equal(pickle.loads(pickled_view).read(), expected)
    assert len(opened) == 1
    unused.close()
    write_hdf5(path, VALUES[:, :3])  # libhdf5 would reject this if the file were still open
    with pickle.loads(pickles[0]) as stale, pytest.raises(SlabcutError, match="has changed"):
        stale.read()


def test_copied_view_keeps_measured_scale_range(path, monkeypatch):
    with open_dataset(path) as view:
        scaled = view.astype("u1", "scale")
        copied_view, expected = copy.deepcopy(scaled[:2]), scaled.read()[:2]
        monkeypatch.delattr(reader, "compute_valid_range")
        assert_bitwise_equal(copied_view.read(), expected)


def test_view_of_in_memory_file_cannot_be_pickled():
    with h5py.File.in_memory() as file, pytest.raises(SlabcutError, match="cannot be pickled"):
        pickle.dumps(open_dataset(file.create_dataset("a", data=VALUES)))


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_dask_arrays_compute_to_numpy_arrays(path, scheduler):
    with open_dataset(path) as view:
        array, expected = dask.array.from_array(view[:, 1:], chunks=(10, 3, 8)), VALUES[:, 1:]
        assert dask.array.from_array(view, chunks="2kB").chunksize[0] % 10 == 0
        assert dask.array.from_array(view[1:]).name != dask.array.from_array(view[:-1]).name
        operations = [
            lambda data: data,
            lambda data: data[[7, 3, 40]],
            lambda data: data[4, ::-1],
            lambda data: data.max(0),
            lambda data: data.T + 1,
        ]
        actual = dask.compute(*(operation(array) for operation in operations), scheduler=scheduler, num_workers=2)
    for actual_values, operation in zip(actual, operations, strict=True):
        assert type(actual_values) is np.ndarray
        assert_bitwise_equal(actual_values, operation(expected))
