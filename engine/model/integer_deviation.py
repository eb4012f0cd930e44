"""The standard deviation of 8-bit and 16-bit integers, from exact sums. It is several times faster than in floats."""

import numpy as np

from slabcut.engine.model.reducers import Accumulator, Reducer, find_sum_dtype, get_mean_dtype, sum_integer_bins
from slabcut.engine.types import Array, DType, Shape

_MAX_BIN_SIZE = 2**31  # a sum of squares then fits in int64


class IntegerDeviationReducer(Reducer):
    """The method "std". The accumulator has the sum of the values, and in `extra` the sum of their squares."""

    block_size_divisor = 2

    @staticmethod
    def supports(input_dtype: DType, bin_size: int) -> bool:
        """Return True if the sums of `bin_size` values of `input_dtype` and of their squares cannot overflow."""
        return input_dtype.kind in "iu" and input_dtype.itemsize <= 2 and bin_size <= _MAX_BIN_SIZE

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Choose the narrowest accumulators that cannot overflow."""
        super().__init__(method, input_dtype, bin_size)
        self._square_dtype = np.dtype(f"{input_dtype.kind}{2 * input_dtype.itemsize}")
        self.value_dtype = find_sum_dtype(self.input_dtype, bin_size, (4, 8)) or self.value_dtype
        self.extra_dtype = find_sum_dtype(self._square_dtype, bin_size, (4, 8))
        self.result_dtype = get_mean_dtype(input_dtype)

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: int | Array, factors: Shape
    ) -> Accumulator:
        """Return the sum of each bin of `values`, and that of its squares."""
        squares = np.square(values, dtype=self._square_dtype)
        return Accumulator(valid_count, sum_integer_bins(values, factors), sum_integer_bins(squares, factors))

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Add both sums of `other` to those of `target`."""
        np.add(target.value, other.value, out=target.value)
        np.add(target.extra, other.extra, out=target.extra)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the standard deviations to `out`."""
        count, total, squares = (np.asarray(field, np.int64) for field in accumulator)
        # The squared deviations from the integer nearest to the mean are summed exactly, so no digits cancel.
        center = np.rint(total / count).astype(np.int64)
        remainder = total - center * count
        deviations = squares - center * (total + remainder)
        np.sqrt((deviations - remainder * (remainder / count)) / count, out=out)
