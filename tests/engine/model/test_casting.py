"""Dtype conversion, checked against Python's exact arithmetic."""

import math

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, write_hdf5

REAL_DTYPES = ["?", "i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
BOUNDARY_VALUES = [0, 1, -1, 0.5, 2.5, 255, 256, 2049, 65504, 65520]
BOUNDARY_VALUES += [2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64 - 1]


def clip_value(value, dtype):
    """Return the Python number that the "clip" rule must produce for `value` in `dtype`."""
    if dtype.kind == "f":
        max_value = float(np.finfo(dtype).max)
        saturated = min(max(value, -max_value), max_value) if math.isfinite(value) else value
        return np.array(saturated).astype(dtype).item()
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return 0 if math.isnan(value) else round(min(max(value, low), high))


def assert_casts_match_reference(values, target):
    """Assert that "clip" casts `values` to `target` as `clip_value` does, and "exact" raises on any change."""
    view, expected = from_array(values), [clip_value(value, target) for value in values.tolist()]
    np.testing.assert_array_equal(view.astype(target, "clip").read(), np.array(expected, target), strict=True)
    for index, (value, result) in enumerate(zip(values.tolist(), expected, strict=True)):
        with np.errstate(over="ignore"):
            overflows = target.kind == "f" and np.isinf(values[index].astype(target)) != math.isinf(value)
        may_round = values.dtype.kind == target.kind == "f" and not overflows
        if may_round or value == result:
            np.testing.assert_array_equal(view[index].astype(target).read(), np.array(result, target))
        else:
            with pytest.raises(SlabcutError, match="does not fit"):
                view[index].astype(target).read()


@pytest.mark.parametrize("source", REAL_DTYPES)
@pytest.mark.parametrize("target", REAL_DTYPES)
def test_boundary_values_match_reference(source, target):
    source = np.dtype(source)
    assert_casts_match_reference(
        np.array([clip_value(value, source) for value in [*BOUNDARY_VALUES, math.nan, math.inf, -math.inf]], source),
        np.dtype(target),
    )


@given(values=arrays(st.sampled_from(REAL_DTYPES), 6), target=st.sampled_from(REAL_DTYPES))
def test_arbitrary_values_match_reference(values, target):
    assert_casts_match_reference(values, np.dtype(target))


def test_complex_cast_is_exact_or_raises():
    values = np.array([1 + 2j, 1e300j])
    assert_bitwise_equal(from_array(values)[:1].astype("c8").read(), values[:1].astype("c8"))
    assert from_array([3]).astype("c8").read().tolist() == [3]
    for read_cast in (lambda: from_array(values).astype("c8").read(), lambda: from_array(values).astype("f8")):
        with pytest.raises(SlabcutError):
            read_cast()


def test_scale_maps_range_onto_target_dtype():
    view = from_array([10.0, 15.0, 20.0, math.nan, math.inf])
    assert view.astype("u1", "scale").read().tolist() == [0, 128, 255, 0, 255]
    assert view.astype("i1", "scale", (0, 10)).read().tolist() == [127, 127, 127, -128, 127]
    np.testing.assert_array_equal(view.astype("f4", "scale").read(), [0, 0.5, 1, math.nan, 1])
    assert from_array([7, 7]).astype("u1", "scale").read().tolist() == [0, 0]
    assert from_array([0, 1]).astype("u8", "scale").read().tolist() == [0, 2**64 - 1]
    assert from_array([-1e308, 0, 1e308]).astype("f4", "scale").read().tolist() == [0, 0.5, 1]


def test_scale_range_comes_from_preceding_selection_and_is_exported(tmp_path):
    scaled = from_array(np.arange(100, dtype="u2"))[10:21].astype("u1", "scale")
    assert scaled[2].read() == 51
    scaled[2:4].export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].attrs["slabcut_scale_range"].tolist() == [10, 20]


@pytest.mark.parametrize(
    "arguments", [("text",), ("U3",), ("u1", "round"), ("u1", "clip", (0, 1)), ("u1", "scale", (1, 1))]
)
def test_invalid_astype_arguments_raise(arguments):
    with pytest.raises(SlabcutError):
        from_array([1]).astype(*arguments)


@pytest.mark.parametrize(("dtype", "invalid_value"), [("f4", -1e34), ("u4", 2**32 - 1)])
def test_scale_range_excludes_fill_and_gap_values(tmp_path, dtype, invalid_value):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        values = file.create_dataset(
            "data", data=np.array([10, 15, 20, invalid_value], dtype), fillvalue=min(invalid_value, 0)
        )
        assert open_dataset(values).astype("u1", "scale").read()[:3].tolist() == [0, 128, 255]


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", ">i2", ">u2"])
@pytest.mark.parametrize("target", ["u1", ">i2", "f4"])
def test_scale_lookup_table_matches_int64_arithmetic(dtype, target):
    values = np.arange(2**16).astype(dtype).reshape(256, 256)
    scaled = (from_array(array)[:, ::2].astype(target, "scale", (-90, 700)) for array in (values, values.astype("i8")))
    np.testing.assert_array_equal(*(view.read() for view in scaled), strict=True)


@pytest.mark.usefixtures("batched_reads")
def test_chunk_is_fetched_once_when_cast_exceeds_block_size(tmp_path, monkeypatch, set_config):
    set_config(max_block_bytes=2**20, block_bytes=2**18)
    fetched_counts, fetch_chunks = [], Hdf5ChunkStore.fetch_chunks
    monkeypatch.setattr(
        Hdf5ChunkStore,
        "fetch_chunks",
        lambda *arguments: fetched_counts.append(len(arguments[1])) or fetch_chunks(*arguments),
    )
    values = create_sample((12, 256, 256), "u1")
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, values.shape, [DEFLATE])) as view:
        actual = view.transpose([2, 0, 1])[::-1].astype("f8").read()
    assert_bitwise_equal(actual, values.transpose(2, 0, 1)[::-1].astype("f8"))
    assert fetched_counts == [1]
