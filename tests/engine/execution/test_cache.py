"""Eviction, invalidation and concurrent loading in `ChunkCache`, and its use for large chunks."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slabcut.engine import CancelledError, from_array, open_dataset
from slabcut.engine.execution import reader
from slabcut.engine.execution.scheduler import ReadSchedule
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.runtime.cache import ChunkCache
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import FAST_PIPELINES, assert_bitwise_equal, capture_read_paths, create_sample, write_hdf5


@pytest.fixture
def source():
    return from_array(np.arange(100)).expression.source


def store_value(cache, source, indices, value):
    with cache.reserve_entry(source, (indices,), len(indices)) as entry:
        entry.value = value


def find_value(cache, source, indices, cancel=None):
    return cache.find_value(source, (indices,), ExecutionContext(cancel=cancel).raise_if_cancelled)


@pytest.mark.parametrize(
    ("indices", "is_hit"),
    [
        (range(4, 20, 4), True),
        (range(6, 7), True),
        (range(5, 6), False),
        (range(4, 11, 3), False),
        (range(4, 24, 4), False),
    ],
)
def test_lookup_hits_only_subsets_of_the_selection(source, indices, is_hit):
    cache = ChunkCache(100)
    store_value(cache, source, range(2, 20, 2), "value")
    with capture_read_paths() as read_paths:
        assert find_value(cache, source, indices) == ("value" if is_hit else None)
    assert read_paths == ({"cache"} if is_hit else set())


def test_least_recently_used_entry_is_evicted(source):
    cache = ChunkCache(20)
    store_value(cache, source, range(10), "first")
    store_value(cache, source, range(10, 20), "second")
    find_value(cache, source, range(1))
    store_value(cache, source, range(20, 30), "third")
    assert [find_value(cache, source, range(start, start + 1)) for start in (0, 10, 20)] == ["first", None, "third"]
    assert cache.nbytes == 20


def test_entry_count_is_bounded(source):
    cache = ChunkCache(10**6)
    for index in range(300):
        store_value(cache, source, range(index, index + 1), "value")
    assert cache.nbytes == 256


def test_entries_are_freed_with_their_source():
    cache, view = ChunkCache(100), from_array(np.arange(100))
    store_value(cache, view.expression.source, range(10), "value")
    assert cache.nbytes == 10
    del view
    gc.collect()
    assert cache.nbytes == 0


@pytest.mark.parametrize("value", ["value", None], ids=["loaded", "failed"])
def test_lookup_waits_for_a_load_on_another_thread(source, value):
    cache, cancel = ChunkCache(100), threading.Event()
    cancel.set()
    with ThreadPoolExecutor(1) as executor:
        with cache.reserve_entry(source, (range(10),), 10) as entry:
            lookup = executor.submit(find_value, cache, source, range(5))
            with pytest.raises(CancelledError):
                find_value(cache, source, range(5), cancel)
            assert not lookup.done()
            entry.value = value
        assert lookup.result(10) == value
    assert cache.nbytes == (10 if value else 0)


def test_preview_entry_expires_when_the_file_changes(tmp_path):
    path, cache = write_hdf5(tmp_path / "in.h5", values := create_sample((16, 4)), (16, 4)), PreviewCache()
    os.utime(path, (0, 0))
    with open_dataset(path) as view:
        cache.read(view[0].expression, ExecutionContext())
        with capture_read_paths() as read_paths:
            assert_bitwise_equal(cache.read(view[1].expression, ExecutionContext()), values[1])
        assert read_paths == {"cache"}
        with open(path, "r+b") as file:
            file.seek(path.read_bytes().index(values.tobytes()))
            file.write((values + 1).tobytes())
        assert_bitwise_equal(cache.read(view[2].expression, ExecutionContext()), values[2] + 1)


@pytest.mark.parametrize("pipeline", ["gzip", "shuffle-gzip", "bitshuffle-lz4"])
def test_large_chunk_is_fetched_once_for_all_slabs(tmp_path, monkeypatch, set_config, batched_reads, pipeline):
    set_config(large_chunk_bytes=100)
    monkeypatch.setattr(reader, "compute_schedule", lambda *_: ReadSchedule((2, 64), (2, 64), 1, 1))
    values, blocks = create_sample((16, 64)), []
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (8, 64), FAST_PIPELINES[pipeline])) as view:
        store, fetches = view.expression.source.store, []
        fetch = store.fetch_chunks
        monkeypatch.setattr(store, "fetch_chunks", lambda *args: fetches.append(args[0].tolist()) or fetch(*args))
        with capture_read_paths() as read_paths:
            reader.read_blocks(view.expression, ExecutionContext("cpu"), lambda *args: blocks.append(args[2]))
    assert_bitwise_equal(np.concatenate(blocks), values)
    assert fetches == [[[0, 0]], [[1, 0]]]
    assert "cache" in read_paths
