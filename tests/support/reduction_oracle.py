"""NumPy oracles for `bin`, `reduce` and `resize`. Invalid elements are those that a masked array masks."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np

from slabcut.engine.execution.reduction import tiling


def use_small_tiles(monkeypatch, tile_bytes=96, block_element_count=12):
    """Make small arrays span many tiles and blocks."""
    monkeypatch.setattr(tiling, "TILE_BYTES", tile_bytes)
    monkeypatch.setattr(tiling, "BLOCK_ELEMENT_COUNT", block_element_count)


def get_expected_dtype(dtype, method, bin_size):
    if method in ("mean", "std"):
        return np.dtype("f4" if dtype.itemsize <= 2 or dtype.str[1:] == "f4" else "f8")
    if method != "sum":
        return dtype
    if dtype.kind == "f":
        return np.dtype("f8")
    kind, max_value = ("u", 1) if dtype.kind == "b" else (dtype.kind, int(np.iinfo(dtype).max))
    return np.dtype(f"{kind}4" if max_value * bin_size <= np.iinfo(f"{kind}4").max else f"{kind}8")


_FUNCTIONS = {
    "mean": lambda items: float(sum(map(Fraction, items)) / len(items)),
    "sum": sum,
    "min": min,
    "max": max,
    "std": lambda items: np.std(np.array(items, "f8")),
    "mode": lambda items: min(Counter(items).items(), key=lambda item: (-item[1], item[0]))[0],
}


def bin_masked(values, factors, method):
    """Return `method` of each bin of the masked array `values`, computed with Python numbers."""
    shape = tuple(extent // factor for extent, factor in zip(values.shape, factors, strict=True))
    result = np.ma.masked_all(shape, get_expected_dtype(values.dtype, method, math.prod(factors)))
    for index in np.ndindex(shape):
        slices = tuple(
            slice(start * factor, (start + 1) * factor) for start, factor in zip(index, factors, strict=True)
        )
        if items := values[slices].compressed().tolist():
            result[index] = _FUNCTIONS[method](items)
    return result


def _create_weights(input_extent, output_extent, method):
    weights = np.zeros((output_extent, input_extent), np.int64)
    for index in range(output_extent):
        center = Fraction(2 * index + 1, 2) * input_extent / output_extent
        if method == "nearest":
            weights[index, math.floor(center)] = 1
        elif output_extent > input_extent:
            position = min(max(center - Fraction(1, 2), 0), input_extent - 1)
            weights[index] = [max(0, 1 - abs(position - tap)) * 2 * output_extent for tap in range(input_extent)]
        else:  # repeating each element gives a length that is a whole number of outputs
            repeated = np.repeat(np.arange(input_extent), output_extent).reshape(output_extent, input_extent)
            weights[index] = np.bincount(repeated[index], minlength=input_extent)
    return weights


def resize_masked(values, shape, method):
    """Return the masked array `values` resized to `shape`, by weight matrices."""
    totals, weights = values.filled(0).astype("f8"), (~np.ma.getmaskarray(values)).astype("f8")
    for axis, extent in enumerate(shape):
        matrix = _create_weights(values.shape[axis], extent, method)
        totals, weights = (np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis) for array in (totals, weights))
    means = totals / np.where(weights, weights, 1)
    return np.ma.array((means if values.dtype.kind == "f" else np.rint(means)).astype(values.dtype), mask=weights == 0)


def assert_matches(view, expected):
    """Assert that `view` has the type and values of the masked array `expected`, and no-data where that is masked."""
    actual, is_masked = view.read(), np.ma.getmaskarray(expected)
    assert (actual.shape, actual.dtype.str[1:]) == (expected.shape, expected.dtype.str[1:])
    no_data = view.expression.no_data
    assert (np.isnan(actual[is_masked]) | (actual[is_masked] == no_data)).all()
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual[~is_masked], np.ma.getdata(expected)[~is_masked], rtol=1e-5, atol=1e-4)
    else:
        np.testing.assert_array_equal(actual[~is_masked], np.ma.getdata(expected)[~is_masked])
