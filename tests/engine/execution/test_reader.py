"""Reads of HDF5 datasets, against h5py."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, SlabcutError, open_dataset
from slabcut.engine.codecs.native import compiled, decode_loop, jit
from slabcut.engine.codecs.native.bit_transpose import compile_bit_unshuffler
from slabcut.engine.config import config
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.runtime import free_memory, thread_pool
from slabcut.engine.runtime.thread_pool import mark_background_thread
from support.helpers import (
    DECODE_LOOP_MODES,
    DEFLATE,
    FAST_PIPELINES,
    NATIVE_READ_PATHS,
    SHUFFLE,
    assert_bitwise_equal,
    capture_read_paths,
    corrupt_chunk,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    use_decode_loop,
    write_hdf5,
)

pytestmark = pytest.mark.usefixtures("read_mode")


@given(data=st.data())
def test_large_frames_are_transposed_slab_by_slab(tmp_path, set_config, data):
    set_config(max_transpose_batch_bytes=data.draw(st.sampled_from([1, 400])))
    set_config(block_bytes=300)
    values = create_sample((45, 9, 10))
    chunks = data.draw(st.sampled_from([(1, 9, 10), (2, 9, 10), (1, 4, 10), (5, 9, 1)]))
    index = data.draw(st.sampled_from([np.s_[:], np.s_[::-1], np.s_[3:40:2, 1:, ::-3]]))
    order = data.draw(st.sampled_from([[1, 2, 0], [2, 1, 0], [0, 2, 1]]))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, chunks, [DEFLATE])) as view:
        assert_bitwise_equal(view[index].transpose(order).read(), values[index].transpose(order))


@pytest.mark.parametrize("mode", DECODE_LOOP_MODES)
@pytest.mark.parametrize("pipeline", ["gzip", "shuffle-gzip", "lz4", "zstd", "bitshuffle-lz4"])
def test_each_mode_uses_its_decoder(tmp_path, pipeline, mode):
    values = create_sample((40, 100, 400))
    path = write_hdf5(tmp_path / "in.h5", values, (1, 100, 400), FAST_PIPELINES[pipeline])
    uses_blosc = pipeline == "bitshuffle-lz4" and mode != "compiled"
    with open_dataset(path) as view, use_decode_loop(mode) as read_paths:
        assert_bitwise_equal(view.read(), values)
        assert_bitwise_equal(view[::2, 10:20].read(), values[::2, 10:20])
        decode_loop_name = "Blosc loop" if uses_blosc else NATIVE_READ_PATHS[mode] or "per stream"
        assert read_paths == {"B-tree listing", "stream table", decode_loop_name}
        with h5py.File(path) as file:
            address = file["data"].id.get_chunk_info(33).byte_offset
        with path.open("r+b") as file:
            file.seek(address)
            file.write(b"\x7f")
        with pytest.raises(DamagedChunkError, match=r"\(33, 0, 0\)"):
            view.read()


def test_reads_and_exports_work_without_a_private_imagecodecs_module(tmp_path):
    values = create_sample((8, 200, 400))
    paths = [
        str(write_hdf5(tmp_path / f"{pipeline}.h5", values, (1, 200, 400), FAST_PIPELINES[pipeline]))
        for pipeline in ("shuffle-gzip", "lz4", "bitshuffle-lz4")
    ]
    code = f"""import sys, imagecodecs
imagecodecs.lz4_decode, imagecodecs.lz4_encode  # still public, as if its module had been renamed
sys.modules["imagecodecs._lz4"] = sys.modules["imagecodecs._blosc2"] = None
from slabcut.engine import open_dataset
for path in {paths!r}:
    open_dataset(path)[:, 1:].export(path + ".h5", verify=True)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    for path in paths:
        assert_bitwise_equal(read_hdf5(path + ".h5"), values[:, 1:])


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_compiled_kernels_equal_the_library(tmp_path, monkeypatch, set_config, itemsize):
    blocks = create_sample(8192, "u1", noise=True).copy()
    portable = compile_bit_unshuffler(itemsize, use_gfni=False)
    for unshuffle in (compiled.BIT_UNSHUFFLERS[itemsize], decode_loop.C_FUNCTION(portable.address)):
        out = np.zeros_like(blocks)
        unshuffle(itemsize, 8192, blocks.ctypes.data, out.ctypes.data, 0, 0)
        assert out.tobytes() == imagecodecs.bitshuffle_decode(blocks.tobytes(), itemsize=itemsize)

    set_config(numba_load_bytes=0)
    monkeypatch.setattr(jit, "_kernels", None)
    monkeypatch.setattr(jit, "_load_attempt_lock", threading.Lock())
    values = create_sample((2, 50_001), f"u{itemsize}")
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 50_001), FAST_PIPELINES["bitshuffle-lz4"])) as view:
        assert_bitwise_equal(view.read(), values)
    assert jit.get_kernels() is compiled


@pytest.mark.usefixtures("unloaded_kernels")
def test_numba_loading_can_be_restricted_to_background_threads():
    jit.restrict_loading_to_background()
    assert jit.get_kernels(config.numba_load_bytes) is None
    with ThreadPoolExecutor(1, initializer=mark_background_thread) as background:
        assert background.submit(jit.get_kernels, call_count=1000).result() is None
        assert background.submit(jit.get_kernels, call_count=200_000).result() is compiled
    assert jit.get_kernels() is compiled


@pytest.mark.parametrize("read", [lambda view: view.read(), lambda view: view.reduce("max", 0).read()])
@pytest.mark.usefixtures("unloaded_kernels")
def test_large_job_loads_numba_before_its_first_chunk(tmp_path, set_config, monkeypatch, read):
    values = create_sample((8, 50_000))
    set_config(numba_load_bytes=values.nbytes, max_batch_bytes=1, min_batch_bytes=1, max_streamed_batch_bytes=1)
    monkeypatch.setattr(thread_pool, "_core_count", 1)  # another thread would go on without numba meanwhile
    path = write_hdf5(tmp_path / "in.h5", values, (1, 50_000), FAST_PIPELINES["bitshuffle-lz4"])
    with open_dataset(path, device="cpu") as view, capture_read_paths() as read_paths:
        read(view)
    assert read_paths & {"compiled loop", "Blosc loop"} == {"compiled loop"}


def test_bitshuffle_block_with_equal_compressed_size_is_decoded(tmp_path):
    """Blosc would treat such a block as uncompressed."""
    noise = create_sample(8192, "u1", noise=True)
    candidates = (np.concatenate([np.zeros(zeros, "u1"), noise[zeros:]]) for zeros in range(100))
    block = next(block for block in candidates if len(imagecodecs.lz4_encode(block)) == 8192)
    values = np.tile(imagecodecs.bitshuffle_decode(block), 2)
    path = write_hdf5(tmp_path / "in.h5", values, values.shape, FAST_PIPELINES["bitshuffle-lz4"])
    with h5py.File(path) as file:
        assert file["data"].id.read_direct_chunk((0,))[1][12:16] == (8192).to_bytes(4, "big")
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), values)


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (2, 8, 8), "scaleoffset": 0},
        {"chunks": (2, 8, 8), **hdf5plugin.Zfp(minbits=1, maxbits=500, maxprec=20, minexp=-5)},
        {"chunks": (2, 8, 8), "filters": [DEFLATE, SHUFFLE]},
    ],
)
@given(index=create_index_strategy((5, 17, 19)))
def test_unsupported_pipelines_fall_back_to_libhdf5(tmp_path, options, index):
    values = create_sample((5, 17, 19), "i4")
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, **options)) as view:
        assert read_with_decoders(view)[1] == {"libhdf5"}
        assert_bitwise_equal(view[index].read(), read_hdf5(tmp_path / "in.h5")[index])


def test_only_intersected_chunks_are_fetched(tmp_path, monkeypatch, batched_reads):
    fetched, fetch = [], Hdf5ChunkStore.fetch_chunks
    monkeypatch.setattr(Hdf5ChunkStore, "fetch_chunks", lambda *args: fetched.extend(args[1].tolist()) or fetch(*args))
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((40, 40)), (4, 4), [DEFLATE])) as view:
        cut = view[2:][::13, 5:].transpose([1, 0])[2:4]
        assert not fetched
        cut.read()
    assert sorted(fetched) == [[row, column] for row in (0, 3, 7) for column in (1, 2)]


def test_unwritten_chunks_cause_few_libhdf5_reads(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (100, 100), "u1", chunks=(1, 1), fillvalue=7)[0, 0] = 1
    calls, decode = [], Hdf5ChunkStore._decode_with_libhdf5
    monkeypatch.setattr(Hdf5ChunkStore, "_decode_with_libhdf5", lambda *args: calls.append(args) or decode(*args))
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(np.stack([row.read() for row in view[:20]]), read_hdf5(tmp_path / "in.h5")[:20])
    assert len(calls) <= 200


def test_filter_masks_are_honored(tmp_path):
    values = create_sample((4, 64))
    path = write_hdf5(tmp_path / "in.h5", values, (1, 64), [SHUFFLE, DEFLATE])
    with h5py.File(path, "r+") as file:
        chunks = file["data"].id
        chunks.write_direct_chunk((1, 0), values[1].tobytes(), 0b11)
        chunks.write_direct_chunk((2, 0), imagecodecs.zlib_encode(values[2].tobytes()), 0b01)
        chunks.write_direct_chunk((3, 0), values[3].view("u1").reshape(-1, 2).T.tobytes(), 0b10)
    with open_dataset(path) as view:
        assert_bitwise_equal(view.read(), values)


@pytest.mark.parametrize("fill_time", ["ifset", "never"])
@pytest.mark.parametrize("chunks", [None, (2, 2), (6, 6)])
def test_unwritten_dataset_equals_h5py(tmp_path, fill_time, chunks):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (6, 6), "i2", chunks=chunks, fillvalue=-7, fill_time=fill_time)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view.read(), read_hdf5(tmp_path / "in.h5"))


@pytest.mark.parametrize(
    ("pipeline", "byte_index", "reason"),
    [
        ("shuffle-gzip", None, "cannot be decoded"),
        ("gzip", -1, "cannot be decoded"),  # only the Adler-32 sum is wrong
        ("fletcher32", None, "Fletcher32"),
        ("shuffle-gzip-fletcher32", -1, "Fletcher32"),
        ("lz4", 7, "decompresses to"),
        ("bitshuffle-lz4", 12, "truncated"),
        ("zstd", 0, "cannot be decoded"),
        ("blosc-lz4", 15, "cannot be decoded"),
    ],
)
def test_damaged_chunk_error_names_dataset_and_chunk(tmp_path, pipeline, byte_index, reason):
    values = create_sample((4, 64, 64))
    path = write_hdf5(tmp_path / "in.h5", values, (1, 32, 64), FAST_PIPELINES[pipeline])
    corrupt_chunk(path, (2, 32, 0), byte_index)
    with open_dataset(path) as view:
        with pytest.raises(DamagedChunkError, match=rf"in\.h5::/data: the chunk at \(2, 32, 0\) is damaged.*{reason}"):
            view.read()
        assert_bitwise_equal(view[3].read(), values[3])


def test_wrong_inner_checksum_is_detected(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((2, 8)), (1, 8), FAST_PIPELINES["fletcher32-gzip"])
    with h5py.File(path, "r+") as file:
        file["data"].id.write_direct_chunk((1, 0), imagecodecs.zlib_encode(bytes(range(20))))
    with open_dataset(path) as view, pytest.raises(DamagedChunkError, match=r"\(1, 0\).*Fletcher32"):
        view.read()


def test_damage_is_located_when_libhdf5_decodes(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((4, 64, 64)), (1, 32, 64), [DEFLATE, SHUFFLE])
    corrupt_chunk(path, (2, 32, 0))
    with open_dataset(path) as view, pytest.raises(DamagedChunkError, match=r"\(2, 32, 0\)"):
        view[:, 5:].read()


@pytest.mark.parametrize("limit", [None, 2**30])
def test_read_larger_than_memory_suggests_export(tmp_path, monkeypatch, limit):
    """With `limit`, the data exceeds only the memory limit of a cgroup."""
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "member": "0::/job/step",
        "job/memory.max": limit or "max",
        "job/step/memory.max": "max",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(free_memory, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(free_memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "member")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", ((limit or free_memory.get_available_memory()) + 2**28,), "u1", chunks=(2**20,))
    with open_dataset(tmp_path / "in.h5") as view, pytest.raises(SlabcutError, match=r"does not fit.*export"):
        view.read()


def test_missing_filter_error_names_the_filter(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", (4,), "u1", chunks=(4,), compression=4711, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abcd")
    with open_dataset(tmp_path / "in.h5") as view, pytest.raises(SlabcutError, match="filter 4711"):
        view.read()


def test_missing_virtual_source_raises(tmp_path):
    layout = h5py.VirtualLayout((2, 5), "u2")
    for index, name in enumerate(["present.h5", "missing.h5"]):
        layout[index] = h5py.VirtualSource(name, "data", (5,))
    write_hdf5(tmp_path / "present.h5", create_sample(5))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view[0].read(), create_sample(5))
        with pytest.raises(SlabcutError, match=r"missing\.h5 is missing"):
            view.read()
        with pytest.raises(SlabcutError, match=r"missing\.h5 is missing"):
            view.export(tmp_path / "out.h5", dry_run=True)
        with pytest.raises(SlabcutError, match="is a source"):
            view[0].export(tmp_path / "present.h5", overwrite=True)


def test_raw_storage_outside_the_directory_is_refused(tmp_path):
    (tmp_path / "shared").mkdir()
    for name in ("private", "shared/raw"):
        (tmp_path / name).write_bytes(b"abcd")
    with h5py.File(tmp_path / "shared/in.h5", "w") as file:
        file.create_dataset("inside", (4,), "u1", external=[(tmp_path / "shared/raw", 0, 4)])
        file.create_dataset("outside", (4,), "u1", external=[(tmp_path / "private", 0, 4)])
    with open_dataset(tmp_path / "shared/in.h5", "inside") as view:
        assert view.read().tobytes() == b"abcd"
    with (
        open_dataset(tmp_path / "shared/in.h5", "outside") as view,
        pytest.raises(SlabcutError, match="outside the directory"),
    ):
        view.read()


def _compute_sum(path):
    with open_dataset(path) as view:
        return view.read().sum()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_read_works_after_fork(tmp_path):
    values = create_sample((24, 128, 128))
    path = write_hdf5(tmp_path / "in.h5", values, (2, 32, 32), [DEFLATE])
    assert _compute_sum(path) == values.sum()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(_compute_sum(path) != values.sum()))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_close_does_not_take_the_store_lock(tmp_path):
    view = open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((4, 4)), (2, 2), [DEFLATE]))
    with ThreadPoolExecutor(1) as thread, view.expression.source.store._lock:
        assert thread.submit(view.close).result(10) is None


@pytest.mark.parametrize(("pipeline", "is_attempted"), [("gzip", True), ("lzf", False)])
def test_numba_import_is_attempted_only_if_useful_and_may_fail(tmp_path, pipeline, is_attempted):
    values = create_sample((40, 8192)) // 6
    path = write_hdf5(tmp_path / "in.h5", values, (1, 8192), FAST_PIPELINES[pipeline])
    code = f"""import sys; from slabcut.engine import open_dataset; from slabcut.engine.codecs.native import jit
from slabcut.engine.config import config
config.numba_load_bytes, sys.modules["numba"] = 1, None
print(open_dataset({str(path)!r}).read().sum(), jit._load_attempt_lock.locked())"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
        == f"{values.sum()} {is_attempted}\n"
    )


def test_small_read_imports_no_heavy_library(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((4, 8192)), (1, 8192), FAST_PIPELINES["bitshuffle-lz4"])
    code = f"""import sys; from slabcut.engine import open_dataset
open_dataset({str(path)!r}).read()
print({{"numba", "PySide6", "hdf5plugin"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).strip() == "set()"


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_single_unflushed_chunk_is_readable(tmp_path, compression):
    values = create_sample((64, 256), noise=True)
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        data = file.create_dataset("data", values.shape, values.dtype, chunks=values.shape, compression=compression)
        view = open_dataset(data)
        assert not view.read().any()
        data[3:9] = values[3:9]
        assert_bitwise_equal(view[3:9].read(), values[3:9])
