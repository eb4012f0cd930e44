"""Reads and exports on the GPU, against h5py and NumPy."""

import threading

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.errors import DeviceWarning
from slabcut.engine.execution.devices.cuda import device, self_check, startup
from slabcut.engine.runtime.thread_pool import get_core_count
from support.device_reads import CPU_PIPELINES, assert_gpu_reads, read_on_device
from support.helpers import (
    CORPUS_DIRECTORY,
    DEFLATE,
    FAST_PIPELINES,
    SHUFFLE,
    assert_bitwise_equal,
    create_sample,
    read_hdf5,
    requires_corpus,
    write_hdf5,
)


def test_every_codec_passes_the_self_check(gpu):
    self_check.run_self_check(gpu)
    assert gpu.failed_codecs == {}


@pytest.mark.parametrize("pipeline", CPU_PIPELINES)
def test_unsupported_codec_falls_back_with_a_warning(gpu, tmp_path, pipeline):
    values = np.arange(24_000, dtype="u2").reshape(4, -1) // 50
    with open_dataset(
        write_hdf5(tmp_path / "in.h5", values, (1, 6000), FAST_PIPELINES[pipeline]), device="cuda"
    ) as view:
        assert read_on_device("cuda", view)[1] == {"CPU"}
        with pytest.warns(DeviceWarning, match="The GPU does not decode .*, so the CPU decoded them"):
            assert_bitwise_equal(view[::-1, 5:].read(to="cuda").get(), values[::-1, 5:])


def test_host_only_sources_are_uploaded(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "batch_bytes", 1000)
    values = create_sample((5, 17, 19), "i4")
    for options in ({}, {"chunks": (2, 8, 8), "scaleoffset": 0}):
        with open_dataset(write_hdf5(tmp_path / "in.h5", values, **options)) as view:
            assert_bitwise_equal(view.transpose([2, 0, 1]).read(to="cuda").get(), values.transpose(2, 0, 1))
    assert_bitwise_equal(from_array(np.float32(1e-40)).read(to="cuda").get(), np.float32(1e-40))
    with pytest.raises(SlabcutError, match="CuPy has no arrays of"):
        from_array(np.array([b"text"])).read(to="cuda")


@pytest.mark.parametrize("dtype", ["u2", ">u2"])
@pytest.mark.parametrize("chunks", [(1, 40, 50), (3, 16, 16), (12, 40, 50), None])
def test_cpu_decoded_values_are_uploaded_in_slabs(gpu, tmp_path, monkeypatch, dtype, chunks):
    monkeypatch.setattr(gpu, "staging_buffer_bytes", 2**13)
    monkeypatch.setattr(gpu, "_idle_staging_buffers", device._create_lazy_pool(gpu.staging_buffer_count))
    values = create_sample((12, 40, 50), dtype)
    with open_dataset(
        write_hdf5(tmp_path / "in.h5", values, chunks, compression=chunks and "gzip"), device="cpu"
    ) as view:
        transposed, expected = view.transpose([2, 0, 1])[::-2, 1:], values.transpose(2, 0, 1)[::-2, 1:]
        assert_bitwise_equal(view.read(to="cuda").get(), values.astype("u2"))
        assert_bitwise_equal(transposed.read(to="cuda").get(), expected.astype("u2"))
        assert_bitwise_equal(transposed.astype("f4").read(to="cuda").get(), expected.astype("f4"))
        assert_bitwise_equal(view[3, 4, 5].read(to="cuda").get(), values[3, 4, 5])
        assert view[:, 5:5].read(to="cuda").shape == (12, 0, 50)


@pytest.mark.parametrize("output", ["out.npy", "out.h5"])
def test_multi_slab_export_equals_numpy(gpu, tmp_path, set_config, output):
    set_config(block_bytes=2**11)
    set_config(max_block_bytes=2**14)
    values = create_sample((11, 70, 50))
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (2, 8, 16), [SHUFFLE, DEFLATE])) as view:
        report = view[:, 3:].on("cuda").export(tmp_path / output)
    assert (report.decoders, report.notes) == ((f"GPU, {gpu.name}",), ())
    assert_bitwise_equal((np.load if output.endswith(".npy") else read_hdf5)(tmp_path / output), values[:, 3:])


def test_export_batches_many_blocks_into_one_nvcomp_call(fake_cuda, fake_gpu, tmp_path, set_config):
    set_config(block_bytes=2**11)
    with open_dataset(
        write_hdf5(tmp_path / "in.h5", create_sample((200, 1024)), (1, 1024), [DEFLATE]), device="cuda"
    ) as view:
        view.export(tmp_path / "out.npy")
    assert fake_cuda.decompress_calls == [("Deflate", 200)]


@pytest.mark.skipif(get_core_count() < 2, reason="each CUDA stream takes a thread")
def test_batches_run_concurrently(fake_cuda, fake_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(fake_gpu, "batch_bytes", 2**12)
    barrier, values = threading.Barrier(2), create_sample((2, 1024))
    fake_cuda.after_decompress = lambda *_: barrier.wait(60)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 1024), [DEFLATE])) as view:
        assert_gpu_reads(view, values)


@requires_corpus
@pytest.mark.filterwarnings("ignore::slabcut.engine.errors.DeviceWarning")
@pytest.mark.parametrize(
    "name",
    ["bitshuffle_datasets.hdf5", "blosc.h5", "detector_frame_bitshuffle.h5", "h5ex_d_zstd.h5", "lz4_datasets.hdf5"],
)
def test_corpus_files_equal_h5py(gpu, name, request):
    if "fake_cuda" in request.fixturenames:  # enough memory for a real detector frame
        fake_cuda = request.getfixturevalue("fake_cuda")
        fake_cuda.free_bytes = 2**33
        startup._state.gpu = device.Gpu(fake_cuda.cupy, fake_cuda.nvcomp)
    with h5py.File(CORPUS_DIRECTORY / name) as file:
        datasets, decoders = [], set()
        file.visititems(lambda _, item: datasets.append(item) if getattr(item, "chunks", None) else None)
        for dataset in datasets:
            actual, used_decoders, _ = read_on_device("cuda", open_dataset(dataset))
            assert_bitwise_equal(actual, dataset[...])
            decoders |= used_decoders
    assert ("GPU" in decoders) == (name != "blosc.h5")  # that one is BloscLZ, which nvCOMP lacks
