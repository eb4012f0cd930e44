"""The cache of compressed chunks in device memory."""

import gc
import os

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, open_dataset
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import FAST_PIPELINES, assert_bitwise_equal, create_sample, write_hdf5

VALUES = create_sample((8, 130, 127))


@pytest.fixture
def fetched_counts(monkeypatch):
    """The number of chunks of each fetch from a file."""
    counts, fetch_chunks = [], Hdf5ChunkStore.fetch_chunks
    monkeypatch.setattr(
        Hdf5ChunkStore,
        "fetch_chunks",
        lambda self, coords, *rest: counts.append(len(coords)) or fetch_chunks(self, coords, *rest),
    )
    return counts


def open_sample(path, pipeline="bitshuffle-lz4", chunks=(1, 130, 127)):
    return open_dataset(write_hdf5(path, VALUES, chunks, FAST_PIPELINES[pipeline]), device="cuda")


def assert_projection(view, index=np.s_[:], values=VALUES):
    assert_bitwise_equal(view[index].reduce("sum", axes=[0]).read(), values[index].sum(axis=0, dtype="u4"))


@pytest.mark.parametrize("pipeline", ["bitshuffle-lz4", "shuffle-gzip-fletcher32", "blosc-lz4", "zstd"])
@pytest.mark.parametrize(("chunks", "chunk_count"), [((1, 130, 127), 8), ((3, 50, 64), 18)])
def test_each_chunk_is_fetched_once_while_the_region_moves(
    gpu, tmp_path, fetched_counts, pipeline, chunks, chunk_count
):
    with open_sample(tmp_path / "in.h5", pipeline, chunks) as view:
        for index in (np.s_[:, :9, :9], np.s_[[7, 0, 4], 60:100], np.s_[1::3, 120:], np.s_[:], np.s_[:, 33:70, 5:]):
            assert_projection(view, index)
    assert sum(fetched_counts) == chunk_count


def test_a_second_scan_uploads_only_tables(fake_cuda, fake_gpu, tmp_path):
    with open_sample(tmp_path / "in.h5") as view:
        assert_projection(view)
        first_bytes = fake_cuda.copied_bytes.pop("device")
        assert_projection(view)
    with h5py.File(tmp_path / "in.h5") as file:
        assert fake_cuda.copied_bytes["device"] <= first_bytes - file["data"].id.get_storage_size()


def test_a_modified_file_is_read_again(gpu, tmp_path):
    with open_sample(path := tmp_path / "in.h5", "fletcher32") as view:
        assert_projection(view)
        other_path = write_hdf5(tmp_path / "other.h5", VALUES + 1, (1, 130, 127), FAST_PIPELINES["fletcher32"])
        with open(path, "r+b") as file:
            file.write(other_path.read_bytes())
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
        assert_projection(view, values=VALUES + 1)


def test_the_memory_is_freed_with_the_source(fake_cuda, fake_gpu, tmp_path):
    with open_sample(tmp_path / "in.h5") as view:
        projection = view.reduce("max", axes=[0])
        projection.read()
        assert 0 < fake_gpu.resident_cache.nbytes < fake_cuda.get_allocated_bytes("device") < VALUES.nbytes / 2
    assert fake_cuda.get_allocated_bytes("device") == 0
    with pytest.raises(SlabcutError, match="closed"):
        projection.read()
    assert_projection(open_sample(tmp_path / "unclosed.h5"))
    gc.collect()
    assert fake_cuda.get_allocated_bytes("device") == 0


def test_a_source_over_the_budget_keeps_a_part_and_evicts_older_sources(fake_gpu, tmp_path, fetched_counts):
    cache, fake_gpu.slab_bytes = fake_gpu.resident_cache, VALUES[0].nbytes
    with open_sample(tmp_path / "first.h5") as first, open_sample(tmp_path / "second.h5") as second:
        assert_projection(first)
        cache.budget_bytes = cache.nbytes * 7 // 16
        for view, expected_count in [(second, 8), (second, 5), (second, 5), (first, 8)]:
            fetched_counts.clear()
            assert_projection(view)
            assert sum(fetched_counts) == expected_count
            assert 0 < cache.nbytes <= cache.budget_bytes


def test_a_plain_read_retains_nothing(fake_cuda, fake_gpu, tmp_path):
    with open_sample(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view.read(), VALUES)
        assert fake_cuda.get_allocated_bytes("device") == 0
