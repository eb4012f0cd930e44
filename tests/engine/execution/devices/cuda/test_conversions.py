"""Casts, physical values, byte order and index lists of a result that stays on the device, against the CPU."""

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, open_dataset
from slabcut.engine.execution.devices.cuda.value_kernels import INPUT_TYPES, OUTPUT_TYPES
from support.device_reads import assert_gpu_reads
from support.helpers import DEFLATE, assert_bitwise_equal, capture_read_paths, create_sample, write_hdf5

LIMITS = [0, 1, 127, 128, 255, 256, 2**15, 2**16, 2**24 + 1, 2**31, 2**32, 2**63, 2**64]
FRACTIONS = [0.5, 1.5, 2.5, 254.5, 255.5, 0.1, 1e-40, 7e-46, 1e-45, 1e-310, 3.4028235e38, 3.5e38, 1e300, np.inf]


def create_extreme_values(dtype):
    """Return values of `dtype` at and around the limits of every type."""
    integers = [sign * limit + offset for limit in LIMITS for sign in (1, -1) for offset in (-1, 0)]
    if np.dtype(dtype).kind != "f":
        return np.array([value for value in integers if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max], dtype)
    with np.errstate(over="ignore"):
        return np.array([*map(float, integers), *FRACTIONS, *np.negative(FRACTIONS), np.nan, -0.0]).astype(dtype)


def assert_device_converts(view):
    with capture_read_paths() as read_paths:
        actual = view.on("cuda").read(to="cuda").get()
    assert "CUDA conversion" in read_paths
    assert_bitwise_equal(actual, view.on("cpu").read())


@pytest.mark.parametrize("source_type", INPUT_TYPES)
def test_casts_equal_the_cpu(gpu, tmp_path, source_type):
    values = create_extreme_values(source_type)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (len(values),), [DEFLATE])) as view:
        for target_type in set(OUTPUT_TYPES) - {source_type}:
            assert_device_converts(view.astype(target_type, "clip"))
            assert_device_converts(view.astype(target_type, "scale"))
            assert_device_converts(view.astype(target_type, "scale", range=(-3, 1000.5)))


@pytest.mark.parametrize(
    ("source_type", "target_type", "accepted", "refused"),
    [
        ("i2", "u1", 255, -1),
        ("u4", "i4", 2**31 - 1, 2**31),
        ("i4", "f4", 2**24, 2**24 + 1),
        ("f4", "i2", -32768, 0.5),
        ("f4", "u1", 0, np.nan),
        ("f8", "i8", -(2.0**63), 2.0**63),
        ("f8", "f4", 0.1, 1e39),
    ],
)
def test_an_inexact_cast_raises_the_error_of_the_cpu(gpu, tmp_path, source_type, target_type, accepted, refused):
    values = np.array([accepted, 1, refused], source_type)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (3,), [DEFLATE]), device="cuda") as view:
        assert_device_converts(view[:2].astype(target_type))
        with pytest.raises(SlabcutError, match=r"does not fit .* exactly"):
            view.astype(target_type).read(to="cuda")


@pytest.mark.parametrize(
    "attributes",
    [
        {"scale_factor": np.float32(0.013), "add_offset": np.float32(273.15), "_FillValue": np.int16(-1)},
        {"scale_factor": -0.1, "valid_range": np.array([-200, 256], "i2")},
        {"scale_factor": np.float32(1e-42), "_Unsigned": "true"},
    ],
)
@pytest.mark.parametrize("dtype", ["<i2", ">i2"])
def test_physical_values_equal_the_cpu(gpu, tmp_path, attributes, dtype):
    values = create_extreme_values(dtype)
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (4,), [DEFLATE]), "r+") as file:
        file["data"].attrs.update(attributes)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_device_converts(view.with_values("physical")[::-1])
        assert_device_converts(view.with_values("physical").astype("u1", "clip"))


def test_a_cast_of_many_slabs_uploads_only_compressed_data(fake_cuda, fake_gpu, tmp_path):
    values, fake_gpu.slab_bytes = create_sample((5, 256, 256)), 2**19
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (1, 256, 256), [DEFLATE])) as view:
        assert_device_converts(view[:, ::-1].transpose((0, 2, 1)).astype("f4"))
    assert fake_cuda.copied_bytes["pinned"] < 2**12
    assert fake_cuda.copied_bytes["device"] < (tmp_path / "in.h5").stat().st_size + 2**13


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4", "c16"])
def test_index_lists_are_gathered_on_the_device(gpu, tmp_path, dtype):
    values, frames, columns = create_sample((9, 20, 30), dtype, noise=True), [8, 1, 1, 4], [29, 0, 3, 4, 17]
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (2, 8, 16), [DEFLATE])) as view:
        assert_gpu_reads(view[frames][:, ::-3][..., columns], values[frames][:, ::-3][..., columns])
