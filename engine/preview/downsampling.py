"""Reduces an image to the pixels of the screen, and chooses a method that suits the data.

Unlike binning, it takes any output shape, drops no row or column, and is used only for display.
"""

from typing import Any

import numpy as np

from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.types import Array

MAX, MEAN, NEAREST = METHODS = ("max", "mean", "nearest")
_SAMPLED_ROW_COUNT = 64
_SAMPLED_COLUMN_COUNT = 512
_MIN_LABEL_REPEAT_FRACTION = 0.8
_MIN_NOISE_FRACTION = 0.8
_MAX_DARK_BACKGROUND_LEVEL = 0.6
_LEVELS_EXTENT = 512
_BAND_BYTES = 2**20  # small enough for the CPU cache, and large enough that few calls wait for the GIL


def downsample_image(
    values: Array, shape: tuple[int, int], method: str, transform: ValueTransform, mask: Array | None = None
) -> tuple[Array, Array | None]:
    """Return the stored image `values` reduced by `method` to at most `shape` (rows, columns), and its mask.

    Each output pixel combines a window of the input, and the windows cover all of it. "max" and "mean" skip the values
    that are invalid under `transform`, or set in `mask`, which has the shape of `values`. `transform` applies to the
    result too, although a mean is a float, and complex values are replaced by their displayed part.
    """
    shape = min(shape[0], values.shape[0]), min(shape[1], values.shape[1])
    if shape == values.shape[:2]:
        return values, mask
    if method == NEAREST:
        return _select_nearest(values, shape), None if mask is None else _select_nearest(mask, shape)
    stored = transform.to_unscaled(values)
    is_descending = transform.scaling is not None and transform.scaling.factor < 0  # type: ignore[operator]
    # The functions that skip NaN are not vectorized for integers.
    select_brighter = ((np.maximum, np.minimum), (np.fmax, np.fmin))[stored.dtype.kind == "f"][is_descending]
    if method == MAX and mask is None:
        result = _combine_windows(stored, shape, select_brighter)
        if transform.find_invalid_stored(result) is None:
            return result, None
    invalid = transform.find_invalid_stored(stored)
    if mask is not None:
        invalid = mask if invalid is None else invalid | mask
    if method == MEAN:
        return _average_windows(stored, shape, invalid), None
    assert invalid is not None
    limits: Any = np.finfo(stored.dtype) if stored.dtype.kind == "f" else np.iinfo(stored.dtype)
    darkest = stored.dtype.type(limits.max if is_descending else limits.min)
    result = _combine_windows(np.where(invalid, darkest, stored), shape, select_brighter)
    is_empty = _combine_windows(invalid, shape, np.logical_and)
    return np.where(is_empty, _select_nearest(stored, shape), result), None if mask is None else is_empty


def _select_nearest(values: Array, shape: tuple[int, int]) -> Array:
    """Return the elements of `values` that are nearest to the centers of the pixels of `shape`."""
    for axis, count in enumerate(shape):
        values = values.take(((np.arange(count) + 0.5) * (values.shape[axis] / count)).astype(int), axis)
    return values


def _combine_windows(values: Array, shape: tuple[int, int], combine: np.ufunc, dtype: Any = None) -> Array:
    """Return `values` reduced to `shape` by applying `combine` over each window, with an accumulator of `dtype`.

    All windows have one size, so some overlap. With unequal sizes, noise would show a grid.
    """
    (row_starts, height), (column_starts, width) = (
        (np.arange(count) * extent // count, -(-extent // count))
        for count, extent in zip(shape, values.shape, strict=False)
    )
    result = np.empty((*shape, *values.shape[2:]), dtype or values.dtype)
    band_height = max(1, _BAND_BYTES // (values[0].size * result.itemsize))
    for top in range(0, shape[0], band_height):
        starts, out = row_starts[top : top + band_height], result[top : top + band_height]
        band = values[starts].astype(result.dtype, copy=False)
        for offset in range(1, height):
            combine(band, values[starts + offset], out=band)
        # Gathering columns is slow. Unless overlaps count twice, shifted slices first fill a window at every column.
        covered = 1
        while combine is not np.add and (shift := min(covered, width - covered)):
            band, covered = combine(band[:, :-shift], band[:, shift:]), covered + shift
        out[...] = band.take(column_starts, 1)
        for offset in range(covered, width):
            combine(out, band.take(column_starts + offset, 1), out=out)
    return result


def _average_windows(values: Array, shape: tuple[int, int], invalid: Array | None) -> Array:
    """Return the mean of the `values` that are not `invalid` in each window of `shape`, or NaN if there are none."""
    dtype = np.float32 if values.itemsize <= 2 else np.float64
    window_size = -(-values.shape[0] // shape[0]) * -(-values.shape[1] // shape[1])
    is_photograph = values.ndim == 3 and values.dtype == np.uint8  # its alpha channel is recognized by the type
    if is_photograph and invalid is None:  # three times faster than with floats
        totals = _combine_windows(values, shape, np.add, np.min_scalar_type(256 * window_size))
        return np.asarray((totals + window_size // 2) // window_size, np.uint8)
    with np.errstate(all="ignore"):
        if invalid is not None:
            totals = _combine_windows(np.where(invalid, 0, values), shape, np.add, dtype)
            return np.asarray(totals / _combine_windows(~invalid, shape, np.add, np.float32))
        means = _combine_windows(values, shape, np.add, dtype)
        means /= window_size
    return means


def choose_method(image: Array, transform: ValueTransform, levels: tuple[float, float]) -> str:
    """Return the method that suits the single-channel `image`, whose automatic display levels are `levels`.

    Labels get "nearest". Counts on a dark background get "max", since any frame may have small bright features, and so
    does an image with values far above `levels`. Other images get "mean".
    """
    low, high = levels
    if image.dtype.kind in "biu" and transform.scaling is None:
        left, right = _sample_neighbors(image, transform)
        is_foreground = left > low
        if is_foreground.any() and np.mean((left == right)[is_foreground]) > _MIN_LABEL_REPEAT_FRACTION:
            return NEAREST if high - low > 1 else MAX
        if 2 * np.count_nonzero(left < low + _MAX_DARK_BACKGROUND_LEVEL * (high - low)) >= left.size:
            return MAX
    peaks = _sample_peaks(image, transform)
    return MAX if peaks.size and float(peaks.max()) > high + (high - low) / 2 else MEAN


def widen_levels_for_max(image: Array, transform: ValueTransform, levels: tuple[float, float]) -> tuple[float, float]:
    """Return the automatic `levels` of `image` with an upper level that suits its maxima, if it will be downsampled.

    The maxima of noise exceed the percentiles of single pixels, and would look like the features that they surround.
    """
    if max(image.shape[:2]) <= _LEVELS_EXTENT:
        return levels
    (low, high), peaks = levels, _sample_peaks(image, transform)
    if image.dtype.str[1:] == "u2":
        peaks = peaks[peaks != transform.to_real(np.array([65535], "u2"))[0]]  # saturated, or a detector gap
    if not peaks.size:
        return levels
    common_peak, rare_peak = map(float, np.percentile(peaks, (99, 99.99), method="nearest"))
    return low, max(high, min(rare_peak, low + 3 * (common_peak - low)))


def _sample_peaks(image: Array, transform: ValueTransform) -> Array:
    """Return the valid maxima of the windows that reduce `image` to `_LEVELS_EXTENT` pixels a side, as a 1-D array."""
    maxima, _ = downsample_image(image, (_LEVELS_EXTENT, _LEVELS_EXTENT), MAX, transform)
    return transform.select_valid_values(maxima).ravel()


def is_noise(image: Array, transform: ValueTransform) -> bool:
    """Return True if neighboring pixels of `image` are nearly independent, as in an empty slice or a dark frame."""
    left, right = _sample_neighbors(image, transform)
    with np.errstate(all="ignore"):
        return bool(left.size and np.var(left - right) / 2 >= _MIN_NOISE_FRACTION * np.var(left))


def _sample_neighbors(image: Array, transform: ValueTransform) -> tuple[Array, Array]:
    """Return valid values from a few rows of `image` as float64, and the value to the right of each."""
    rows = image[:: -(-len(image) // _SAMPLED_ROW_COUNT)]
    step = 1 + rows.shape[1] // _SAMPLED_COLUMN_COUNT
    left, right = (transform.to_float(pixels[:, ::step]) for pixels in (rows[:, :-1], rows[:, 1:]))
    is_valid = np.isfinite(left) & np.isfinite(right)
    return left[is_valid], right[is_valid]
