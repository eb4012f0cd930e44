"""Damage, faults and limits: the result or the error is the CPU's."""

import itertools
import zlib
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from slabcut.engine import DamagedChunkError, from_array, open_dataset
from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.errors import DeviceError, DeviceWarning
from slabcut.engine.execution.devices.cuda import backend, device, startup
from support.device_reads import assert_gpu_reads, read_on_device
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    assert_bitwise_equal,
    corrupt_chunk,
    create_sample,
    pack_frames,
    write_hdf5,
)

VALUES = create_sample((4, 64, 64))


@pytest.fixture
def view(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, (1, 32, 64), [DEFLATE]), device="cuda") as opened:
        yield opened


def assert_same_error(view):
    messages = set()
    for device_name, to in [("cpu", "cpu"), ("cuda", "cpu"), ("cuda", "cuda")]:
        with pytest.raises(DamagedChunkError) as exception_info:
            view.on(device_name).read(to=to)
        messages.add(str(exception_info.value))
    assert len(messages) == 1


def inject_fault(fake_cuda):
    fake_cuda.after_decompress = lambda *_: setattr(fake_cuda, "status", 700)


@pytest.mark.parametrize(
    ("pipeline", "offset"),
    [
        ("gzip", 0),
        ("gzip", 2),
        ("gzip", None),
        ("gzip", -1),
        ("fletcher32", None),
        ("shuffle-gzip-fletcher32", None),
        ("lz4", 7),
        ("bitshuffle-lz4", 12),
        ("bitshuffle-lz4", 16),
        ("zstd", 0),
        ("zstd", 5),
        ("zstd", 8),
        ("blosc-lz4", 15),
    ],
)
def test_damage_raises_the_same_error_as_on_the_cpu(gpu, tmp_path, pipeline, offset):
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 32, 64), FAST_PIPELINES[pipeline])
    corrupt_chunk(path, (2, 32, 0), offset)
    with open_dataset(path) as view:
        assert_same_error(view)
        assert_gpu_reads(view[3], VALUES[3])


def test_wrong_inner_checksum_is_reported(gpu, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", create_sample((2, 8)), (1, 8), FAST_PIPELINES["fletcher32-gzip"])
    with h5py.File(path, "r+") as file:
        file["data"].id.write_direct_chunk((1, 0), zlib.compress(bytes(range(20))))
    with open_dataset(path) as view:
        assert_same_error(view)


@pytest.mark.parametrize("width", [63, 65])
def test_wrong_frame_size_is_reported(gpu, width):
    blob, _, sizes = pack_frames(VALUES)
    assert_same_error(from_array(blob).inflate((64, width), "u2", chunk_sizes=sizes))


def test_an_oversized_lz4_stream_never_reaches_nvcomp(fake_cuda, fake_gpu):
    blob, _, sizes = pack_frames([*VALUES, np.zeros(2**20, "u2")])
    assert_same_error(from_array(blob).inflate((64, 64), "u2", chunk_sizes=sizes))
    assert fake_cuda.decompress_calls == []


def create_oversized_zstd_frame(declared_bytes):
    """Return a frame of eight RLE blocks of 128 KiB, whose header declares `declared_bytes`."""
    blocks = [(2**20 | 2 | (index == 7)).to_bytes(3, "little") + b"\xff" for index in range(8)]
    return b"".join([b"\x28\xb5\x2f\xfd\x80\x50", declared_bytes.to_bytes(4, "little"), *blocks])


@pytest.mark.parametrize("pipeline", ["gzip", "zstd"])
def test_an_oversized_stream_changes_no_other_device_array(gpu, request, tmp_path, view, pipeline):
    path = write_hdf5(tmp_path / "oversized.h5", VALUES, (1, 64, 64), FAST_PIPELINES[pipeline])
    chunk = zlib.compress(b"\xff" * 2**20) if pipeline == "gzip" else create_oversized_zstd_frame(VALUES[0].nbytes)
    with h5py.File(path, "r+") as file:
        file["data"].id.write_direct_chunk((1, 0, 0), chunk)
    other_array = view.read(to="cuda")
    with open_dataset(path) as oversized:
        assert_same_error(oversized)
    assert_bitwise_equal(other_array.get(), VALUES)
    if "fake_cuda" in request.fixturenames:
        assert len(request.getfixturevalue("fake_cuda").decompress_calls) == 1


def test_fletcher32_is_verified_before_decompression(fake_cuda, fake_gpu, tmp_path):
    path = write_hdf5(tmp_path / "in.h5", VALUES, VALUES.shape, FAST_PIPELINES["shuffle-gzip-fletcher32"])
    corrupt_chunk(path, (0, 0, 0))
    with open_dataset(path) as view:
        assert_same_error(view)
    assert fake_cuda.decompress_calls == []


@pytest.mark.parametrize(
    "corrupt_result",
    [
        lambda name, outputs, sizes, statuses: statuses[-1:].fill(12),
        lambda name, outputs, sizes, statuses: sizes[-1:].fill(1),
        lambda name, outputs, sizes, statuses: outputs[-1][9:10].fill(99),
    ],
    ids=["status", "size", "value"],
)
def test_failed_verification_falls_back_to_the_cpu(fake_cuda, fake_gpu, view, corrupt_result):
    fake_cuda.after_decompress = corrupt_result
    with pytest.warns(DeviceWarning, match="could not verify some chunks, so the CPU decoded them"):
        assert_bitwise_equal(view.read(to="cuda").get(), VALUES)


@pytest.mark.parametrize(("status", "cause"), [(700, "failed .cudaErrorIllegalAddress"), (600, "did not answer")])
def test_fault_or_hang_falls_back_to_the_cpu(fake_cuda, fake_gpu, view, tmp_path, monkeypatch, status, cause):
    monkeypatch.setattr(fake_gpu, "batch_bytes", 2**13)
    monkeypatch.setattr(backend, "get_core_count", lambda: 1)
    monkeypatch.setattr(device, "time", SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None))

    def fail_in_the_third_batch(*_):
        if len(fake_cuda.decompress_calls) == 3:
            fake_cuda.status = status

    fake_cuda.after_decompress = fail_in_the_third_batch
    with pytest.warns(DeviceWarning, match=f"The GPU {cause}.*, so the CPU finished the job"):
        report = view.export(tmp_path / "out.npy")
    assert_bitwise_equal(np.load(report.output), VALUES)
    assert [name[:3] for name in report.decoders] == ["CPU", "GPU"]
    assert len(report.notes) == 1
    assert len(fake_cuda.decompress_calls) == 3
    assert_bitwise_equal(view.on("auto").read(), VALUES)
    with pytest.raises(DeviceError, match=f"The GPU cannot be used. The GPU {cause}"):
        view.read()


def test_fault_during_the_scale_range_scan_falls_back_to_the_cpu(fake_cuda, fake_gpu, view, tmp_path):
    inject_fault(fake_cuda)
    with pytest.warns(DeviceWarning, match="the CPU finished the job"):
        view.astype("f8", "scale").export(tmp_path / "out.npy")
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), VALUES / 11)


def test_fault_fails_a_read_to_the_device(fake_cuda, fake_gpu, view):
    inject_fault(fake_cuda)
    with pytest.raises(DeviceError, match=r"The GPU failed .* Read it without to='cuda'"):
        view.read(to="cuda")


@pytest.mark.parametrize("to", ["cpu", "cuda"])
def test_damaged_chunk_is_reported_after_a_fault(fake_cuda, fake_gpu, tmp_path, monkeypatch, to):
    monkeypatch.setattr(fake_gpu, "batch_bytes", 2**13)
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 32, 64), [DEFLATE])
    corrupt_chunk(path, (2, 32, 0))
    inject_fault(fake_cuda)
    with open_dataset(path, device="cuda") as view, pytest.raises(DamagedChunkError, match=r"\(2, 32, 0\)"):
        view.read(to=to)


def test_out_of_memory_affects_only_one_read(fake_cuda, fake_gpu, view):
    fake_cuda.capacity_bytes = fake_gpu.batch_bytes * 2
    values, decoders, notes = read_on_device("cuda", view)
    assert_bitwise_equal(values, VALUES)
    assert (decoders, notes) == ({"CPU"}, ["The GPU ran out of memory, so the CPU finished the job."])
    with pytest.warns(DeviceWarning, match="ran out of memory"):
        assert_bitwise_equal(view.read(to="cuda").get(), VALUES)
    fake_cuda.capacity_bytes = 100
    with pytest.raises(DeviceError, match="4x64x64 uint16 does not fit in the GPU's free memory"):
        view.read(to="cuda")
    fake_cuda.capacity_bytes = 2**40
    assert_gpu_reads(view, VALUES)


@pytest.mark.parametrize("pipeline", ["bitshuffle-zstd", "shuffle-gzip"])
def test_memory_stays_within_the_budget(fake_cuda, tmp_path, pipeline):
    fake_cuda.free_bytes = 2**28
    gpu, values = startup.require_gpu(), create_sample((384, 256, 128), noise=True) >> 1
    filters = [(32008, (0, 3, 1))] if pipeline == "bitshuffle-zstd" else [(2, ()), (1, (1,))]
    fake_cuda.copied_bytes.clear()
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 256, 128), filters)) as view:
        actual, decoders, _ = read_on_device("cuda", view[:, :, ::8])
    assert_bitwise_equal(actual, values[:, :, ::8])
    assert decoders == {"GPU"}
    assert fake_cuda.peak_bytes["device"] <= gpu.device_budget_bytes
    assert fake_cuda.peak_bytes["pinned"] <= gpu.pinned_budget_bytes < values.nbytes
    assert fake_cuda.get_allocated_bytes("device") == 0
    assert actual.nbytes < fake_cuda.copied_bytes["pinned"] < 1.1 * actual.nbytes


def test_chunk_over_the_budget_falls_back_to_the_cpu(fake_gpu, view, monkeypatch):
    monkeypatch.setattr(fake_gpu, "batch_bytes", 1000)
    with pytest.warns(DeviceWarning, match="too large for the GPU's memory budget"):
        assert_bitwise_equal(view.read(to="cuda").get(), VALUES)


def test_tables_over_the_budget_fall_back_to_the_cpu(fake_cuda, tmp_path):
    fake_cuda.free_bytes = 2**28
    values = create_sample(500_000, "u1")
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, values.shape, [(32008, (8, 2))])) as view:
        actual, _, notes = read_on_device("cuda", view)
    assert_bitwise_equal(actual, values)
    assert notes == ["Some chunks do not fit the GPU's memory budget, so the CPU decoded them."]


def test_a_codec_that_fails_the_self_check_stays_on_the_cpu(fake_cuda, view, tmp_path):
    fake_cuda.after_decompress = lambda name, outputs, *_: name == "LZ4" and outputs[0].fill(1)
    assert startup.require_gpu().failed_codecs == {Codec.LZ4: "The GPU's values differ from the CPU's."}
    assert_gpu_reads(view, VALUES)
    blob, _, sizes = pack_frames(VALUES)
    with pytest.warns(DeviceWarning, match="failed its self-check on LZ4 chunks"):
        assert_bitwise_equal(from_array(blob, device="cuda").inflate((64, 64), "u2", chunk_sizes=sizes).read(), VALUES)


def test_a_validator_that_accepts_everything_fails_the_self_check(fake_cuda, monkeypatch):
    launch_kernel = fake_cuda.kernels.launch_kernel
    monkeypatch.setattr(
        fake_cuda.kernels, "launch_kernel", lambda name, *rest: name == "validate_zstd" or launch_kernel(name, *rest)
    )
    assert startup.require_gpu().failed_codecs == {Codec.ZSTD: "The GPU accepts an oversized stream."}


@pytest.mark.parametrize(
    "part", ["nvcomp", "copy_strided", "copy_indexed", "fill_masked", "convert_values", "finalize_bins"]
)
def test_a_gpu_that_fails_the_self_check_is_not_used(fake_cuda, view, monkeypatch, part):
    launch_kernel = fake_cuda.kernels.launch_kernel
    monkeypatch.setattr(
        fake_cuda.kernels, "launch_kernel", lambda name, *rest: name == part or launch_kernel(name, *rest)
    )
    if part == "nvcomp":
        inject_fault(fake_cuda)
    with pytest.raises(DeviceError, match=r"The GPU cannot be used.*self-check"):
        view.read()
    assert_bitwise_equal(view.on("auto").read(), VALUES)
