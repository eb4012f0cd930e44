"""Resizes one axis of an array.

Each output element is computed from a few input elements, its taps. Their weights are integers, so that integer data
is summed exactly and rounded once.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.model.reducers import fold_bins
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, DType, IntArray

_MAX_SHORT_ROW_LENGTH = 16
_BAND_LENGTH = 8  # more outputs in one matrix would multiply more zeros
_MAX_BAND_TAP_COUNT = 64
_MAX_INTERLEAVED_ROW_LENGTH = 4


class Taps(NamedTuple):
    """The input `indices` of some output elements and their `weights`, with one column for each element."""

    indices: IntArray
    weights: IntArray


class Kernel(NamedTuple):
    """The mapping of an axis of `input_extent` elements onto `output_extent`, by the `method` of `ResizedSource`."""

    input_extent: int
    output_extent: int
    method: str

    @property
    def is_identity(self) -> bool:
        return self.input_extent == self.output_extent

    @property
    def ratio(self) -> tuple[int, int]:
        """The input and the output extent, divided by their greatest common divisor."""
        divisor = math.gcd(self.input_extent, self.output_extent) or 1
        return self.input_extent // divisor, self.output_extent // divisor

    @property
    def interpolates(self) -> bool:
        return self.method == "linear" and self.output_extent > self.input_extent

    @property
    def tap_count(self) -> int:
        """The most input elements that an output element is computed from."""
        if self.is_identity or self.method == "nearest":
            return 1
        input_length, output_length = self.ratio
        return 2 if self.interpolates else (input_length + output_length - 2) // output_length + 1

    @property
    def total_weight(self) -> int:
        """The sum of the weights of each output element."""
        return 1 if self.is_identity else 2 * self.ratio[1] if self.interpolates else self.ratio[0]

    def compute_taps(self, outputs: range, taps: range) -> Taps:
        """Return the `taps` of the elements `outputs`. A tap that an element lacks repeats its last with weight 0."""
        input_length, output_length = self.ratio
        output_indices = np.arange(outputs.start, outputs.stop, outputs.step)
        tap_numbers = np.arange(taps.start, taps.stop)[:, None]
        centers = (2 * output_indices + 1) * input_length  # in units of 1 / (2 * output_length) input elements
        if self.is_identity or self.method == "nearest":
            return Taps(centers[None] // (2 * output_length), np.ones((1, len(outputs)), np.int64))
        if self.interpolates:
            clipped = np.clip(centers - output_length, 0, (self.input_extent - 1) * 2 * output_length)
            first, fraction = np.divmod(clipped, 2 * output_length)
            weights = np.where(tap_numbers, fraction, 2 * output_length - fraction)
            return Taps(first + tap_numbers * (fraction > 0), weights)
        start, stop = output_indices * input_length, (output_indices + 1) * input_length
        indices = start // output_length + tap_numbers
        overlaps = np.minimum(stop, (indices + 1) * output_length) - np.maximum(start, indices * output_length)
        return Taps(np.minimum(indices, (stop - 1) // output_length), np.maximum(overlaps, 0))

    def find_input_range(self, outputs: range, taps: range) -> range:
        """Return the input indices from the first to the last of the `taps` of `outputs`."""
        return range(_find_tap(self, outputs[0], taps[0]), _find_tap(self, outputs[-1], taps[-1]) + 1)


@functools.lru_cache(maxsize=1024)
def _find_tap(kernel: Kernel, output: int, tap: int) -> int:
    """Return the input index of the `tap` of the element `output` of `kernel`."""
    return int(kernel.compute_taps(range(output, output + 1), range(tap, tap + 1)).indices.item())


def apply_taps(values: Array, axis: int, taps: Taps, dtype: DType, operation: np.ufunc | None) -> Array:
    """Return `values` resized along `axis` in `dtype`: by `operation` over `taps`, or by default their weighted sum.

    `values` starts at the first of `taps`.
    """
    terms, row_shape = values.take(taps.indices - taps.indices[0, 0], axis), values.shape[axis + 1 :]
    if operation is None:
        weights = taps.weights.astype(dtype).reshape(*taps.weights.shape, *[1] * len(row_shape))
        if math.prod(row_shape) <= _MAX_SHORT_ROW_LENGTH:  # NumPy would run one loop for each row
            weights = np.broadcast_to(weights, taps.weights.shape + row_shape).copy()
        terms = np.multiply(terms, weights, dtype=dtype)
        if values.dtype.kind in "fc":  # an infinity with weight 0 gives NaN
            terms[(*[slice(None)] * axis, taps.weights == 0)] = 0
    return fold_bins(operation or np.add, terms, (*[1] * axis, len(taps.indices)), dtype).squeeze(axis)


def can_multiply_bands(values: Array, axis: int, outputs: range, taps: range) -> bool:
    """Return whether `multiply_bands` is faster than `apply_taps` for `outputs` and `taps` on `axis` of `values`."""
    line_count = values.size // values.shape[axis]
    return line_count >= config.min_matrix_resize_lines and outputs.step == 1 and len(taps) <= _MAX_BAND_TAP_COUNT


def multiply_bands(values: Array, axis: int, kernel: Kernel, outputs: range, taps: range, dtype: DType) -> Array:
    """Return the weighted sums of `outputs` over `taps` of `kernel` in `dtype`, by a matrix product for each band.

    `values` has the input range of `outputs` on `axis`. The sums must be exact, since BLAS adds in any order.
    """
    record_read_path("matrix resize")
    sums = np.empty((*values.shape[:axis], len(outputs), *values.shape[axis + 1 :]), dtype)
    line_count, row_length = math.prod(values.shape[:axis]), math.prod(values.shape[axis + 1 :])
    if row_length <= _MAX_INTERLEAVED_ROW_LENGTH:
        lines, sum_lines = values.reshape(line_count, -1), sums.reshape(line_count, -1)
        for input_slice, output_slice, matrix in _create_bands(kernel, outputs, taps, row_length, dtype):
            np.matmul(lines[:, input_slice].astype(dtype, copy=False), matrix, out=sum_lines[:, output_slice])
    else:
        factor, product = values.reshape(line_count, -1, row_length), sums.reshape(line_count, -1, row_length)
        for input_slice, output_slice, matrix in _create_bands(kernel, outputs, taps, 1, dtype):
            np.matmul(matrix.T, factor[:, input_slice].astype(dtype, copy=False), out=product[:, output_slice])
    return sums


@functools.lru_cache(maxsize=16)
def _create_bands(
    kernel: Kernel, outputs: range, taps: range, channel_count: int, dtype: DType
) -> list[tuple[slice, slice, Array]]:
    """Return the input and output positions of each band of `outputs`, and the matrix of `dtype` that sums its `taps`.

    Inputs count from the first tap of `kernel`. Each element has `channel_count` interleaved positions.
    """
    all_indices, weights = kernel.compute_taps(outputs, taps)
    bands = []
    for start in range(0, len(outputs), _BAND_LENGTH):
        indices = all_indices[:, start : start + _BAND_LENGTH] - all_indices[0, 0]
        first, length = int(indices[0, 0]), indices.shape[1]
        matrix = np.zeros((indices[-1, -1] + 1 - first, length), dtype)
        np.add.at(matrix, (indices - first, np.arange(length)), weights[:, start : start + length])
        input_slice = slice(first * channel_count, (first + len(matrix)) * channel_count)
        output_slice = slice(start * channel_count, (start + length) * channel_count)
        bands.append((input_slice, output_slice, np.kron(matrix, np.eye(channel_count, dtype=dtype))))
    return bands
