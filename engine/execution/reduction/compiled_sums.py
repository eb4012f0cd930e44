"""Sums 16-bit detector frames with compiled loops, once decoding has loaded numba. It never loads numba itself."""

import math
from typing import Any

import numpy as np

from slabcut.engine.codecs.native import jit
from slabcut.engine.model.integer_deviation import IntegerDeviationReducer
from slabcut.engine.model.reducers import Accumulator, Reducer, SumReducer, create_reducer, fold_bins
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, DType, Shape

_ROW_LENGTHS = range(64, 2**16 + 1)  # shorter rows gain nothing, and the sum of a longer one may exceed uint32


class CompiledSumReducer(SumReducer):
    """The methods "sum" and "mean" for uint16. The sums are exact, so the results are those of `SumReducer`."""

    def initialize(self, shape: Shape, needs_count: bool = True) -> Accumulator:
        """Return an accumulator of `shape` with empty bins. `needs_count` is passed to the base class.

        If the sums are uint32, each is `value + extra`: the compiled loop adds frames to the uint16 array `extra`, and
        carries its overflows into `value`.
        """
        remainders = np.zeros(shape, np.uint16) if self.value_dtype == np.uint32 else None
        return super().initialize(shape, needs_count)._replace(extra=remainders)

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Return the sum of each bin of `values`, by a compiled loop for 2 x 2 blocks and for whole rows."""
        row_length, is_2x2 = values.shape[-1], factors[-2:] == (2, 2)
        is_supported = is_2x2 or (factors[-1] == row_length and row_length in _ROW_LENGTHS)
        if not (is_supported and values.flags.c_contiguous and (kernels := jit.get_kernels())):
            return super()._accumulate_valid(values, invalid_mask, valid_count, factors)
        record_read_path("compiled sum")
        if is_2x2:
            totals = np.empty((*values.shape[:-2], values.shape[-2] // 2, row_length // 2), np.uint32)
            kernels.sum_2x2_blocks(values.reshape(-1, row_length), totals.reshape(-1, row_length // 2))
        else:
            totals = np.empty((*values.shape[:-1], 1), np.uint32)
            kernels.sum_rows(values.reshape(-1, row_length), totals.reshape(-1))
        return Accumulator(valid_count, fold_bins(np.add, totals, factors[: -1 - is_2x2], self.value_dtype))

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Add the sums of `other` to those of `target`, by a compiled loop if `other` is a single frame."""
        is_supported = target.extra is not None and other.value.dtype == np.uint16
        is_contiguous = other.value.flags.c_contiguous and target.value.flags.c_contiguous
        if is_supported and is_contiguous and (kernels := jit.get_kernels()):
            record_read_path("compiled sum")
            kernels.add_values(other.value.reshape(-1), target.extra.reshape(-1), target.value.reshape(-1))
        else:
            np.add(target.value, _merge_remainders(other).value, out=target.value)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the sums or the means to `out`."""
        super()._write_result(_merge_remainders(accumulator), out)


def _merge_remainders(accumulator: Accumulator) -> Accumulator:
    """Return `accumulator` with the remainders in `extra`, if it has any, added to its sums."""
    valid_count, totals, remainders = accumulator
    return accumulator if remainders is None else Accumulator(valid_count, totals + remainders)


def create_fastest_reducer(method: str, input_dtype: DType, factors: Shape) -> Reducer:
    """Return the reducer of `method` for bins of the shape `factors` of `input_dtype`."""
    if method == "std" and IntegerDeviationReducer.supports(input_dtype, math.prod(factors)):
        return IntegerDeviationReducer(method, input_dtype, math.prod(factors))
    reducer = create_reducer(method, input_dtype, math.prod(factors))
    is_supported = isinstance(reducer, SumReducer) and reducer.input_dtype == np.uint16 and reducer.extra_dtype is None
    return CompiledSumReducer(method, input_dtype, reducer.bin_size) if is_supported else reducer
