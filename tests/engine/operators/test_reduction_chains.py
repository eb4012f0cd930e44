"""Chains that mix `bin`, `reduce`, `resize` and `mask` with the other operators agree with NumPy."""

import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut import open_dataset
from support.reduction_oracle import assert_matches, bin_masked, resize_masked, use_small_tiles

NO_DATA = 7
METHODS = st.sampled_from(["mean", "sum", "min", "max", "std", "mode"])


def write_source(data, path):
    """Write a drawn dataset or stack to `path`. Return its dataset path, and its values as a masked array."""
    shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3).map(tuple))
    dtype = np.dtype(data.draw(st.sampled_from(["u1", "i1", ">u2", "<i2", ">i4", "i8", "<f4", ">f8"])))
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    values = rng.choice([0, 1, 2, 100, 127, -128, -1], shape).astype(dtype)  # extremes overflow a narrow sum
    is_invalid, has_no_data = np.zeros(shape, bool), data.draw(st.booleans())
    for sentinel in [NO_DATA] * has_no_data + [np.nan] * (dtype.kind == "f"):
        values[selected := rng.random(shape) < data.draw(st.sampled_from([0, 0.1, 0.6]))] = sentinel
        is_invalid |= selected
    is_stack = len(shape) > 1 and data.draw(st.booleans())
    parts = {f"part_{index}": part for index, part in enumerate(values)} if is_stack else {"data": values}
    chunks = tuple(data.draw(st.integers(1, extent)) for extent in shape[is_stack:])
    options = data.draw(st.sampled_from([{}, {"chunks": chunks, "compression": "gzip"}]))
    with h5py.File(path, "w") as file:
        for name, part in parts.items():
            dataset = file.create_dataset(name, data=part, **options)
            if has_no_data:
                dataset.attrs["_FillValue"] = dtype.type(NO_DATA)
    return "/part_*" if is_stack else "/data", np.ma.array(values, mask=is_invalid)


def apply_step(data, view, expected):
    """Apply one drawn operator to `view` and to the masked array `expected`, and return both results."""
    shape, axis = expected.shape, data.draw(st.integers(0, expected.ndim - 1))
    axes = data.draw(st.lists(st.integers(0, expected.ndim - 1), min_size=1, unique=True))
    operators = [
        "bin",
        "bin",
        "reduce",
        "resize",
        "mask",
        "slice",
        "list",
        "filter",
        "pad",
        "transpose",
        "expand",
        "index",
        "cast",
    ]
    match data.draw(st.sampled_from(operators)):
        case "bin":
            factors = [data.draw(st.integers(1, shape[axis])) if axis in axes else 1 for axis in range(len(shape))]
            method = draw_method(data, expected)
            return view.bin([factors[axis] for axis in axes], axes=axes, method=method), bin_masked(
                expected, factors, method
            )
        case "reduce":
            factors, method = (
                [shape[axis] if axis in axes else 1 for axis in range(len(shape))],
                draw_method(data, expected),
            )
            return view.reduce(method, axes), bin_masked(expected, factors, method).squeeze(tuple(axes))
        case "resize":
            new_shape = [data.draw(st.integers(1, 13)) if axis in axes else shape[axis] for axis in range(len(shape))]
            method = data.draw(st.sampled_from(["linear", "nearest"]))
            result = resize_masked(expected, new_shape, method)
            if view.dtype.kind != "f" and (result == view.expression.no_data).any():
                return view, expected  # an average that equals the no-data value is invalid for later steps
            return view.resize([new_shape[axis] for axis in axes], axes=axes, method=method), result
        case "mask":
            mask = np.random.default_rng(axis).random(shape[axis:]) < 0.4
            return view.mask(mask), np.ma.array(expected.data, mask=np.ma.getmaskarray(expected) | mask)
        case "slice":
            start, step = data.draw(st.integers(0, shape[axis] - 1)), data.draw(st.sampled_from([1, 2, 3, -1, -2]))
            key = (*[slice(None)] * axis, slice(start, None, step))
            return view[key], expected[key]
        case "list":
            key = (*[slice(None)] * axis, data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=6)))
            return view[key], expected[key]
        case "filter":
            maxima = np.ma.array(np.moveaxis(expected, axis, 0).reshape(shape[axis], -1).max(axis=1), dtype="f8")
            if (is_kept := (maxima > 1.2345).filled(False)).any():
                return view.filter("max > 1.2345", axis), expected[(*[slice(None)] * axis, is_kept)]
        case "pad":
            padding = np.ma.array(
                np.zeros_like(expected.data).take([0], axis), mask=view.expression.no_data is not None
            )
            padded = view.slice(axes=axis, start=-1, end=shape[axis], out_of_bounds_policy="pad")
            return padded, np.ma.concatenate([padding, expected], axis)
        case "transpose":
            order = data.draw(st.permutations(range(len(shape))))
            return view.transpose(order), expected.transpose(order)
        case "expand":
            return view.expand_dims(axis), np.ma.expand_dims(expected, axis)
        case "index" if expected.ndim > 1:
            return view[-1], expected[-1]
        case "cast" if view.dtype.itemsize < 8 and view.dtype.kind == "f":
            return view.astype("f8"), expected.astype("f8")
        case "cast" if view.dtype.itemsize < 4:
            return view.astype("i4"), expected.astype("i4")
    return view, expected


def draw_method(data, expected):
    """Draw a method. The mode is left out for fractions, whose last bits decide which of them are equal."""
    method = data.draw(METHODS)
    return "max" if method == "mode" and (expected.filled(0).astype("f8") % 1).any() else method


@settings(max_examples=3 * settings.default.max_examples)
@given(data=st.data())
def test_chain_agrees_with_numpy(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "reduction_chain.h5"
    dataset_path, expected = write_source(data, path)
    with pytest.MonkeyPatch.context() as monkeypatch, open_dataset(path, dataset_path) as view:
        if data.draw(st.booleans()):
            use_small_tiles(monkeypatch, data.draw(st.sampled_from([64, 512])), data.draw(st.sampled_from([12, 1024])))
        for _ in range(data.draw(st.integers(1, 4))):
            view, expected = apply_step(data, view, expected)
            if not expected.ndim:
                break
        assert_matches(view, expected)
        with pickle.loads(pickle.dumps(view)) as copy:
            assert copy.read().tobytes() == view.read().tobytes()
