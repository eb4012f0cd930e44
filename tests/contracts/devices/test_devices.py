"""What every backend must do: the CPU, the CUDA backend on the fake device, and under `-m gpu` a real GPU."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import lz4.block
import numpy as np
import pytest

from slabcut.engine import CancelledError, from_array, open_dataset
from slabcut.engine.execution.devices.cuda import startup
from support.device_reads import (
    DECODER_NAMES,
    GPU_PIPELINES,
    assert_device_reads,
    read_on_device,
)
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    SHUFFLE,
    assert_bitwise_equal,
    create_filtered_dataset,
    create_sample,
    pack_frames,
    read_hdf5,
    write_hdf5,
)


@pytest.fixture(params=["cpu", "fake", pytest.param("hardware", marks=pytest.mark.gpu)])
def device(request):
    """The name of a device that is ready for use."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(f"{request.param}_gpu")
    return "cuda"


@pytest.mark.parametrize("pipeline", GPU_PIPELINES)
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "c16", "S3"])
def test_pipeline_equals_h5py(device, tmp_path, pipeline, dtype):
    values = create_sample((3, 61, 83), dtype)
    values[1] = create_sample(values.shape[1:], dtype, noise=True)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 61, 83), FAST_PIPELINES[pipeline]), "data") as view:
        assert read_on_device(device, view)[1] == {DECODER_NAMES[device]}
        assert_device_reads(device, view, values)
        assert_device_reads(
            device, view[:, 50:58, 5:].transpose([2, 0, 1])[::-3], values[:, 50:58, 5:].transpose(2, 0, 1)[::-3]
        )


@pytest.mark.parametrize("codec", ["lz4", "lz4hc", "zlib", "zstd"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("level", [0, 1])
def test_multi_block_blosc_chunks_equal_h5py(device, tmp_path, codec, shuffle, level):
    values = create_sample((2, 150_001), "u4")
    values[:, 40_000:90_000] = create_sample((2, 50_000), "u4", noise=True)
    with open_dataset(
        write_hdf5(tmp_path / "in.h5", values, (1, 150_001), **hdf5plugin.Blosc(codec, level, shuffle))
    ) as view:
        assert_device_reads(device, view, values)


def test_edge_chunks_steps_and_unwritten_chunks_equal_h5py(device, tmp_path, monkeypatch, set_config):
    set_config(min_batch_bytes=2**10, max_batch_bytes=2**15)
    if device == "cuda":
        monkeypatch.setattr(startup.require_gpu(), "batch_bytes", 2**15)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = create_filtered_dataset(
            file, "data", (9, 50, 45), "f4", (2, 8, 16), [SHUFFLE, DEFLATE], fillvalue=-1.5
        )
        dataset[1:7, 10:, :40] = create_sample((6, 40, 40), "f4")
    values = read_hdf5(tmp_path / "in.h5")
    with open_dataset(tmp_path / "in.h5") as view:
        for index in [(), np.s_[::-1, 3::3, ::20], np.s_[4, 17, 30], np.s_[:, 5:5], np.s_[2:5, None, :, 44]]:
            assert_device_reads(device, view[index], values[index])


def test_filter_masks_are_honored(device, tmp_path):
    values = create_sample((3, 64))
    path = write_hdf5(tmp_path / "in.h5", values, (1, 64), [SHUFFLE, DEFLATE])
    with h5py.File(path, "r+") as file:
        file["data"].id.write_direct_chunk((1, 0), values[1].tobytes(), 0b11)
        file["data"].id.write_direct_chunk((2, 0), zlib.compress(values[2].tobytes()), 0b01)
    with open_dataset(path) as view:
        assert_device_reads(device, view, values)


def test_padding_squeeze_and_cast_equal_numpy(device, tmp_path):
    values = create_sample((4, 1, 20, 30, 3), "u1")
    expected = np.empty((4, 26, 30, 3), "u1")
    expected[...] = [7, 8, 9]
    expected[:, 2:22, :25] = values[:, 0, :, 5:]
    path = write_hdf5(tmp_path / "in.h5", values, (1, 1, 8, 30, 3), FAST_PIPELINES["lz4"], "FDHWC")
    with open_dataset(path) as view:
        slice_arguments = {"axis_names": "HW", "start": (-2, 5), "shape": (26, 30)}
        cut = view.slice(**slice_arguments, out_of_bounds_policy="pad", fill_values=[7, 8, 9]).squeeze("D")
        assert_device_reads(device, cut.transpose("FCHW")[:, ::-1], expected.transpose(0, 3, 1, 2)[:, ::-1])
        assert_device_reads(device, cut[:, :2], expected[:, :2])
        assert_device_reads(device, cut.astype("f4"), expected.astype("f4"))
        assert_device_reads(device, cut.astype("f8", "scale"), expected / 11)


@pytest.mark.parametrize(
    ("algorithm", "compress"),
    [
        ("lz4", lambda data: lz4.block.compress(data, store_size=False)),
        ("lz4-sized", lz4.block.compress),
        ("zlib", zlib.compress),
    ],
)
def test_packed_sequences_equal_numpy(device, algorithm, compress):
    frames = create_sample((7, 33, 41))
    blob, _, sizes = pack_frames(frames, compress)
    view = from_array(blob).inflate((33, 41), "u2", chunk_sizes=sizes, algorithm=algorithm)
    assert_device_reads(device, view[::-2, 3:], frames[::-2, 3:])


def test_concurrent_reads_share_a_view(device, tmp_path):
    values = create_sample((24, 64, 64))
    path = write_hdf5(tmp_path / "in.h5", values, (2, 32, 32), [DEFLATE])
    with open_dataset(path, device=device) as view, ThreadPoolExecutor(12) as pool:
        assert_bitwise_equal(np.stack(list(pool.map(lambda frame: frame.read(), view))), values)


def test_cancelled_read_leaves_the_view_usable(device, tmp_path):
    cancel = threading.Event()
    cancel.set()
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_sample((4, 4)), (2, 2)), device=device) as view:
        with pytest.raises(CancelledError):
            view.read(to=device, cancel=cancel)
        assert_device_reads(device, view, create_sample((4, 4)))


def test_stack_with_mixed_codecs_and_a_missing_part_equals_numpy(device, tmp_path):
    values = create_sample((6, 150, 140))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for part_index, pipeline in enumerate(["gzip", "bitshuffle-lz4", "gzip", "zstd", "gzip"]):
            chunks = (50, 70) if part_index == 4 else (64, 140)
            create_filtered_dataset(file, f"f{part_index}", (150, 140), "u2", chunks, FAST_PIPELINES[pipeline])[...] = (
                values[part_index]
            )
        file["f5"], values[5] = h5py.ExternalLink("gone.h5", "/data"), 0
    with open_dataset(tmp_path / "in.h5", "f*", allow_missing=True) as view:
        assert read_on_device(device, view)[1] == {DECODER_NAMES[device]}
        assert_device_reads(device, view, values)
        assert_device_reads(device, view[::-2, 60:70], values[::-2, 60:70])


def test_virtual_dataset_with_a_gap_equals_numpy(device, tmp_path):
    values, layout = create_sample((7, 32, 32)), h5py.VirtualLayout((7, 32, 32), "u2")
    values[3] = 5
    for name, frames in (("a.h5", slice(0, 3)), ("b.h5", slice(4, 7))):
        write_hdf5(tmp_path / name, values[frames], (1, 32, 32), [DEFLATE])
        layout[frames] = h5py.VirtualSource(name, "data", (3, 32, 32))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=5)
    with open_dataset(tmp_path / "in.h5") as view:
        assert read_on_device(device, view)[1] == {DECODER_NAMES[device]}
        assert_device_reads(device, view, values)
