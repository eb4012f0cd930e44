"""Reductions on the GPU, against the CPU: integer results are equal, and floats agree to rounding."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from slabcut.engine import DamagedChunkError, SlabcutError, open_dataset
from slabcut.engine.errors import DeviceWarning
from slabcut.engine.execution.devices import selection
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.execution.devices.cuda.value_kernels import INPUT_TYPES
from slabcut.engine.execution.devices.steps import GPU_METHODS
from slabcut.engine.execution.reduction.progressive import read_progressively
from slabcut.engine.preview import statistics
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    corrupt_chunk,
    create_sample,
    write_hdf5,
)

VALUES = create_sample((6, 40, 64))


@pytest.fixture
def view(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 40, 64), FAST_PIPELINES["bitshuffle-lz4"])
    with open_dataset(path, device="cuda") as opened:
        yield opened


def assert_gpu_reduces(view):
    with capture_read_paths() as read_paths:
        actual = view.on("cuda").read()
    assert "CUDA reduction" in read_paths
    assert "reduction" not in read_paths
    expected = view.on("cpu").read()
    if expected.dtype.kind != "f":
        assert_bitwise_equal(actual, expected)
        return
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=2e-7 if expected.itemsize == 4 else 1e-11, atol=1e-50)


@pytest.mark.parametrize("dtype", [*INPUT_TYPES, ">u2", ">f4"])
def test_each_method_and_type_equals_the_cpu(gpu, tmp_path, dtype):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        values = random.normal(1000, 1, VALUES.shape).astype(dtype)
        values[1, 2:4], values[:, 5, 5], values[:, 6, :3], values[2, 7, 7] = np.nan, np.nan, 1e-41, np.inf
    else:
        values = create_sample(VALUES.shape, dtype, noise=True).copy()
    values[:, 0, 0] = values[4] = values[2, 30:] = 7
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (2, 16, 64), [DEFLATE]), "r+") as file:
        file["data"].attrs["missing_value"] = values.dtype.type(7)
    with open_dataset(tmp_path / "in.h5") as view:
        for method in GPU_METHODS:
            assert_gpu_reduces(view.reduce(method, axes=[0]))
            assert_gpu_reduces(view.reduce(method, axes=[1, 2]))


@pytest.mark.parametrize("seed", range(40))
def test_any_cut_and_slab_size_equals_the_cpu(gpu, tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(3, [(600,), (9, 80), (9, 12, 40), (5, 5, 6, 7)][seed % 4]).tolist())
    values = create_sample(shape, random.choice(["u1", "i2", "u4", "f4"]), seed)
    monkeypatch.setattr(gpu, "slab_bytes", values.nbytes // int(random.choice([1, 3, 8])) + 8)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, tuple(random.integers(2, shape)), [DEFLATE])) as view:
        for axis, extent in enumerate(shape):
            key = [slice(None), slice(1, None), slice(None, None, -2), random.integers(extent, size=5)]
            view = view[(*[slice(None)] * axis, key[random.integers(4)])]
        view = view.transpose(random.permutation(len(shape)).tolist())
        if random.random() < 0.5:
            view = view.mask(random.random(view.shape[random.integers(len(shape)) :]) < 0.3)
        if random.random() < 0.3:
            view = view.astype("f8")
        factors = [int(random.choice([1, 2, extent])) for extent in view.shape[:-1]] + [2]
        result = view.bin(factors, axes=range(len(shape)), method=GPU_METHODS[seed % 5])
        assert_gpu_reduces(result)
        assert_gpu_reduces(result[..., -1:])


def test_packed_integers_are_reduced_as_physical_values(gpu, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "in.h5", VALUES.astype("i2"), (2, 16, 64), [DEFLATE]), "r+") as file:
        file["data"].attrs.update(scale_factor=np.float32(-0.1), add_offset=np.float32(273.15), _FillValue=np.int16(3))
    with open_dataset(tmp_path / "in.h5") as view:
        assert_gpu_reduces(view.reduce("max", axes=[0]))


def test_only_the_result_is_downloaded(fake_cuda, fake_gpu, view):
    assert_bitwise_equal(view.reduce("max", axes=[1, 2]).read(), VALUES.max(axis=(1, 2)))
    assert fake_cuda.copied_bytes["pinned"] < 500


@pytest.mark.parametrize(("dtype", "method"), [("u8", "sum"), ("f2", "max"), ("u2", "mode")])
def test_what_the_kernels_lack_is_reduced_on_the_cpu(gpu, tmp_path, dtype, method):
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES.astype(dtype), (2, 16, 64), [DEFLATE])) as view:
        result = view.reduce(method, axes=[0])
        assert_bitwise_equal(result.on("cuda").read(), result.on("cpu").read())


def test_damage_and_inexact_casts_raise_the_errors_of_the_cpu(gpu, tmp_path):
    corrupt_chunk(write_hdf5(tmp_path / "in.h5", VALUES * 100, (2, 16, 64), [DEFLATE]), (4, 16, 0))
    with open_dataset(tmp_path / "in.h5", device="cuda") as view:
        with pytest.raises(DamagedChunkError, match=r"\(4, 16, 0\)"):
            view.reduce("sum", axes=[0]).read()
        with pytest.raises(SlabcutError, match="does not fit uint8 exactly"):
            view[:4].astype("u1").reduce("sum", axes=[0]).read()


@pytest.mark.parametrize("cause", ["ran out of memory", "failed"])
def test_the_cpu_finishes_after_a_gpu_error(fake_cuda, fake_gpu, view, cause):
    if cause == "failed":
        fake_cuda.after_decompress = lambda *_: setattr(fake_cuda, "status", 700)
    else:
        fake_cuda.capacity_bytes = 1000
    with pytest.warns(DeviceWarning, match=f"^The GPU {cause}.*, so the CPU finished the job.$"):
        assert_bitwise_equal(view.reduce("max", axes=[0]).read(), VALUES.max(axis=0))


def assert_profiles_agree(view, transform, statistic):
    with capture_read_paths() as read_paths:
        actual, expected = (
            statistics.compute_profile(view.expression, transform, ExecutionContext(device), lambda _: None, statistic)
            for device in ("cuda", "cpu")
        )
    assert "CUDA reduction" in read_paths
    np.testing.assert_allclose(actual.means.y, expected.means.y, rtol=2e-7)
    assert [region.ranges for region in actual.means.unreadable_regions] == [
        region.ranges for region in expected.means.unreadable_regions
    ]
    assert actual.summary._replace(total=0) == expected.summary._replace(total=0)
    assert actual.summary.minimum.dtype == expected.summary.minimum.dtype
    total = expected.summary.total
    assert actual.summary.total == (total if isinstance(total, int) else pytest.approx(total, rel=1e-12))


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("u4", {}),
        ("i4", {"valid_max": 9}),
        (">f4", {"missing_value": 3.0}),
        ("i2", {"scale_factor": -0.1, "_FillValue": np.int16(-2), "_Unsigned": "true"}),
    ],
)
def test_profiles_equal_the_cpu(gpu, tmp_path, monkeypatch, dtype, attributes):
    values = VALUES.astype(dtype)
    values[3], values[1, :4], values[4, 9] = np.array([np.inf if dtype == ">f4" else -1, -2, 100]).astype(dtype)
    monkeypatch.setattr(gpu, "slab_bytes", values[:2].nbytes)
    with h5py.File(write_hdf5(tmp_path / "in.h5", values, (1, 16, 64), [DEFLATE]), "r+") as file:
        file["data"].attrs.update(attributes)
    with open_dataset(tmp_path / "in.h5") as view:
        transform = replace(ValueTransform.from_expression(view.expression), masks_negative_gaps=dtype == "i4")
        for statistic in GPU_METHODS:
            assert_profiles_agree(view[:, 2:, ::2], transform, statistic)
        assert_profiles_agree(view.mask(VALUES[0] > 8)[::-1, [9, 1, 30]], transform, "mean")
        summaries = [
            statistics.compute_summary(view.expression, transform, ExecutionContext(device))._replace(total=0)
            for device in ("cuda", "cpu")
        ]
        assert summaries[0] == summaries[1]


def test_a_profile_skips_a_damaged_frame(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "slab_bytes", VALUES[:2].nbytes)
    corrupt_chunk(write_hdf5(tmp_path / "in.h5", VALUES, (1, 16, 64), [DEFLATE]), (4, 16, 0))
    with open_dataset(tmp_path / "in.h5") as view:
        assert_profiles_agree(view, ValueTransform(), "max")


def test_a_profile_continues_on_the_cpu_after_a_fault(fake_cuda, fake_gpu, view):
    fake_gpu.slab_bytes = VALUES[:2].nbytes
    fake_cuda.after_decompress = lambda *_: setattr(fake_cuda, "status", 700 * (len(fake_cuda.decompress_calls) == 2))
    assert_profiles_agree(view, ValueTransform(), "sum")
    assert fake_gpu.failure_reason


def test_a_projection_reports_its_partial_results(gpu, view, monkeypatch, set_config):
    monkeypatch.setattr(gpu, "slab_bytes", VALUES[:2].nbytes)
    set_config(progress_interval_seconds=0)
    reports, expression = [], view.reduce("sum", axes=[0]).expression
    read_progressively(expression, ExecutionContext("cuda"), lambda *report: reports.append(report))
    assert [round(3 * fraction, 6) for _, fraction in reports] == [1, 2, 3]
    assert_bitwise_equal(reports[1][0], VALUES[:4].sum(axis=0, dtype="u4"))


def test_auto_keeps_float_sums_on_the_cpu_if_cuda_starts_after_their_first_read(
    fake_cuda, view, monkeypatch, set_config
):
    set_config(min_gpu_workload_bytes=1)
    monkeypatch.setattr(selection, "estimate_seconds_saved", lambda *_: 0.01)
    sums = view.on("auto").astype("f8").reduce("sum", axes=[0])
    sums.read()
    startup.require_gpu()
    for result, is_on_gpu in [(sums, False), (view.on("auto").astype("f8").reduce("sum", axes=[0]), True)]:
        with capture_read_paths() as read_paths:
            result.read()
        assert ("CUDA reduction" in read_paths) == is_on_gpu


def test_an_export_of_float_sums_verifies(gpu, tmp_path):
    values = np.random.default_rng(0).normal(size=VALUES.shape)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (2, 16, 64), [DEFLATE]), device="cuda") as view:
        report = view.reduce("sum", axes=[1, 2]).export(tmp_path / "out.npy", verify=True)
    np.testing.assert_allclose(np.load(report.output), values.sum(axis=(1, 2)), rtol=1e-11)
    assert [decoder[:3] for decoder in report.decoders] == ["GPU"]
