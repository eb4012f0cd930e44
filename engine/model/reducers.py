"""Reducers, which combine the valid elements of each bin of an array into one value.

A reducer turns each block of its input into an `Accumulator`, combines those, and finalizes the result. Floats are
added only by element-wise operations in a fixed order, so that a bin's sum has the same bits in any array and on any
device. NumPy's own `sum` chooses its order by the shape and the strides.
"""

import math
import operator
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.model.masked_arrays import fill_masked, undo_broadcast
from slabcut.engine.types import Array, DType, Shape, Slices

_MAX_LOOP_FACTOR = 8
_MIN_LONG_ROW_LENGTH = 256
_LOW_BITS = 32


class Accumulator(NamedTuple):
    """The partial result of each bin. That of one block may have narrower types, and may be a view of the block."""

    valid_count: Any
    """An integer array, or an int if it is the same for all bins."""
    value: Array
    """The sum, the extremum or the mode. A sum that may exceed 64 bits has only its low 32 bits here."""
    extra: Any = None
    """The high bits of such a sum, or for "std" the sum of the squared deviations from the mean, or else None."""

    def select_bins(self, slices: Slices) -> "Accumulator":
        """Return a view of the bins at `slices`."""
        valid_count = self.valid_count if isinstance(self.valid_count, int) else self.valid_count[slices]
        return Accumulator(valid_count, self.value[slices], None if self.extra is None else self.extra[slices])


def _list_folded_axes(factors: Shape, is_ordered: bool) -> list[tuple[int, int]]:
    """Return each axis whose factor exceeds 1 with that factor, in the fastest order unless `is_ordered` is True."""
    axes = [(axis, factor) for axis, factor in enumerate(factors) if factor > 1]
    return axes[::-1] if not is_ordered and axes and axes[-1][1] >= _MIN_LONG_ROW_LENGTH else axes


def fold_bins(operation: np.ufunc, values: Array, factors: Shape, dtype: DType | None = None) -> Array:
    """Return `operation` over each bin of `values`, computed in `dtype`. `factors` is the shape of a bin.

    The result is `values` itself if all factors are 1.
    """
    dtype = dtype or values.dtype
    is_ordered = operation is np.add and dtype.kind in "fc"
    for axis, factor in _list_folded_axes(factors, is_ordered):
        shape = values.shape
        terms = values.reshape(*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :])
        # `reduce` runs one loop for each row, which is slow for the few channels of a color image.
        if factor > _MAX_LOOP_FACTOR and not (is_ordered or 1 < math.prod(shape[axis + 1 :]) <= _MAX_LOOP_FACTOR):
            values = operation.reduce(terms, axis + 1, dtype)
            continue
        terms = terms.transpose(axis + 1, *range(axis + 1), *range(axis + 2, terms.ndim))
        while len(terms) > _MAX_LOOP_FACTOR:
            half = len(terms) // 2
            sums = operation(terms[:half], terms[half : 2 * half], dtype=dtype)
            if len(terms) % 2:
                operation(sums[:1], terms[-1:], out=sums[:1])
            terms = sums
        values = operation(terms[0], terms[1], dtype=dtype)
        for term in terms[2:]:
            operation(values, term, out=values)
    return values


def _count_valid(invalid_mask: Array, factors: Shape) -> Array:
    """Return the number of False elements in each bin of `invalid_mask`, whose bins have the shape `factors`."""
    bin_size, shape = math.prod(factors), tuple(map(operator.floordiv, invalid_mask.shape, factors))
    dtype, mask = np.min_scalar_type(bin_size), undo_broadcast(invalid_mask)
    mask_factors = tuple(map(min, factors, mask.shape))
    if mask_factors == mask.shape:
        counts = np.full((1,) * mask.ndim, mask.size - np.count_nonzero(mask), dtype)
    else:
        counts = fold_bins(np.add, (~mask).view(np.uint8), mask_factors, dtype)
    repeat_count = bin_size // math.prod(mask_factors)
    return np.broadcast_to(counts * dtype.type(repeat_count) if repeat_count > 1 else counts, shape)


def get_value_limits(dtype: DType) -> tuple[Any, Any]:
    """Return the lowest and the highest value of the Boolean, integer or float `dtype`."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


def get_mean_dtype(dtype: DType) -> DType:
    """Return the type of a mean of values of `dtype`: float32 for up to 16 bits and for float32, or else float64."""
    return np.promote_types(dtype, "f4").newbyteorder("=")


@lru_cache(256)
def find_sum_dtype(dtype: DType, term_count: int, itemsizes: tuple[int, ...]) -> DType | None:
    """Return the first integer type of `itemsizes` that holds any sum of `term_count` values of `dtype`, or None."""
    low, high = (limit * term_count for limit in get_value_limits(dtype))
    candidates = (np.dtype(f"{'i' if low else 'u'}{itemsize}") for itemsize in itemsizes)
    return next((type_ for type_ in candidates if np.iinfo(type_).min <= low and high <= np.iinfo(type_).max), None)


def sum_integer_bins(values: Array, factors: Shape) -> Array:
    """Return the sum of each bin of the integer `values`, which must fit in 64 bits. `factors` is a bin's shape."""
    term_dtype, term_count = values.dtype, 1
    for axis, factor in _list_folded_axes(factors, is_ordered=False):
        term_count *= factor  # narrow types are faster, so each axis gets the narrowest that cannot overflow
        values = fold_bins(np.add, values, (*[1] * axis, factor), find_sum_dtype(term_dtype, term_count, (2, 4, 8)))
    return values


class Reducer(ABC):
    """One method of reducing bins of `bin_size` elements of `input_dtype`."""

    is_associative = True
    """True if the order in which accumulators are combined cannot change a bit of the result."""
    requires_whole_bins = False
    """True if accumulators cannot be combined."""
    block_size_divisor = 1
    """The factor by which blocks shrink, so that large temporary arrays stay in the CPU cache."""
    tile_size_factor = 1
    """The factor by which tiles grow if a bin spans several, because combining their accumulators is slow."""
    extra_dtype: DType | None = None
    identity: Any = 0
    """The accumulated value of a bin with no elements."""

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Store the arguments. By default, the accumulator and the result have the type of the input."""
        self.method, self.input_dtype, self.bin_size = method, input_dtype.newbyteorder("="), bin_size
        self.count_dtype = np.min_scalar_type(bin_size)
        self.value_dtype, self.result_dtype = self.input_dtype, input_dtype

    @property
    def accumulator_itemsize(self) -> int:
        """The bytes that an accumulator has for each bin."""
        dtypes = self.count_dtype, self.value_dtype, self.extra_dtype
        return sum(dtype.itemsize for dtype in dtypes if dtype is not None)

    def initialize(self, shape: Shape, needs_count: bool = True) -> Accumulator:
        """Return the accumulator of empty bins, for a result of `shape`.

        `needs_count` may be False if all elements are valid and only whole bins are finalized, which saves counting.
        """
        valid_count = np.zeros(shape, self.count_dtype) if needs_count or self.method == "std" else self.bin_size
        extra = None if self.extra_dtype is None else np.zeros(shape, self.extra_dtype)
        # Adding to untouched zero pages faults twice for each page: once to read it, and once to write it.
        value = np.full(shape, self.identity, self.value_dtype)
        return Accumulator(valid_count, value, extra)

    def accumulate(self, values: Array, invalid_mask: Array | None, factors: Shape) -> Accumulator:
        """Return the accumulator of the block `values`, whose bins have the shape `factors`.

        Elements are skipped where `invalid_mask`, which has the same shape, is True. `values` is not modified.
        """
        values, valid_count = values.astype(self.input_dtype, copy=False), math.prod(factors)
        if invalid_mask is None:
            return self._accumulate_valid(values, None, valid_count, factors)
        if self.identity == 0 and values.dtype.kind in "iu":
            values = values * (~undo_broadcast(invalid_mask)).view(np.uint8).astype(values.dtype, copy=False)
        else:
            values = values.copy()  # this is three times as fast as np.where
            fill_masked(values, invalid_mask, self.identity)
        return self._accumulate_valid(values, invalid_mask, _count_valid(invalid_mask, factors), factors)

    @abstractmethod
    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Do what `accumulate` does, for `values` that are `identity` where `invalid_mask` is True."""

    def combine(self, target: Accumulator, other: Accumulator) -> None:
        """Add the elements of `other` to `target`, which is a result of `initialize` or a view of one."""
        self._combine_values(target, other)
        if not isinstance(target.valid_count, int):
            np.add(target.valid_count, other.valid_count, out=target.valid_count, casting="unsafe")

    @abstractmethod
    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Update the fields of `target` other than its count with `other`."""

    def finalize(self, accumulator: Accumulator, out: Array, no_data: Any) -> None:
        """Write the result of each bin to `out`, with `no_data` (or zero, if that is None) where none was valid."""
        self._write_result(accumulator, out)
        if not np.all(accumulator.valid_count):
            np.copyto(out, out.dtype.type(no_data or 0), where=accumulator.valid_count == 0)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the result of each bin that has a valid element to `out`."""
        out[...] = accumulator.value


class SumReducer(Reducer):
    """The methods "sum" and "mean". Integers are summed exactly, and floats in at least double precision."""

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Choose the narrowest accumulator that cannot overflow."""
        super().__init__(method, input_dtype, bin_size)
        if input_dtype.kind in "fc":
            self.is_associative = False
            self.value_dtype = self.result_dtype = np.promote_types(self.input_dtype, "f8")
        elif (sum_dtype := find_sum_dtype(self.input_dtype, bin_size, (4, 8))) is not None:
            self.value_dtype = self.result_dtype = sum_dtype
        else:
            self.value_dtype = self.result_dtype = self.extra_dtype = np.dtype(
                "i8" if input_dtype.kind == "i" else "u8"
            )
        if method == "mean":
            self.result_dtype = get_mean_dtype(input_dtype)

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Return the sum of each bin of `values`."""
        if not self.is_associative:
            return Accumulator(valid_count, fold_bins(np.add, values, factors, self.value_dtype))
        if self.extra_dtype is not None:
            values = values.astype(self.value_dtype, copy=False)
            parts = values & (2**_LOW_BITS - 1), values >> _LOW_BITS
            return Accumulator(valid_count, *(fold_bins(np.add, part, factors) for part in parts))
        return Accumulator(valid_count, sum_integer_bins(values, factors))

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Add the sums of `other` to those of `target`."""
        np.add(target.value, other.value, out=target.value)
        if target.extra is not None:
            np.add(target.extra, other.extra + (target.value >> _LOW_BITS), out=target.extra)
            np.bitwise_and(target.value, 2**_LOW_BITS - 1, out=target.value)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the sums or the means to `out`. Raise SlabcutError if an integer sum exceeds 64 bits."""
        valid_count, total, high_bits = accumulator
        if high_bits is not None:
            high_bits, low_bits = high_bits + (total >> _LOW_BITS), total & (2**_LOW_BITS - 1)
            if self.method == "mean":
                total = high_bits * float(2**_LOW_BITS) + low_bits
            elif ((total := (high_bits << _LOW_BITS) | low_bits) >> _LOW_BITS != high_bits).any():
                raise SlabcutError(
                    f"A sum exceeds the range of {self.result_dtype.name}. Take the mean, or convert to float64 first."
                )
        if self.method == "sum":
            out[...] = total
        elif self.is_associative and self.bin_size * 256**self.input_dtype.itemsize <= 2**24:
            np.divide(total, valid_count, out=out, dtype="f4")  # float32 holds the sum, so this rounds as float64 does
        else:
            np.divide(total, valid_count, out=out, dtype=np.promote_types(total.dtype, "f8"))


class DeviationReducer(Reducer):
    """The method "std": the population standard deviation, by the pairwise update of Chan, Golub and LeVeque."""

    is_associative = False
    block_size_divisor, tile_size_factor = 8, 3

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Accumulate in at least double precision."""
        super().__init__(method, input_dtype, bin_size)
        self.value_dtype = self.extra_dtype = np.promote_types(self.input_dtype, "f8")
        self.result_dtype = get_mean_dtype(input_dtype)

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Return the sum of each bin of `values`, and that of its squared deviations from its mean."""
        values = values.astype(self.value_dtype)
        total = fold_bins(np.add, values, factors)
        means = total / valid_count
        for axis, factor in enumerate(factors):
            if factor > 1 and means.shape[axis] > 1:
                means = means.repeat(factor, axis)
        deviations = np.subtract(values, means, out=None if total is values else values)
        if invalid_mask is not None:
            fill_masked(deviations, invalid_mask, 0)
        return Accumulator(valid_count, total, fold_bins(np.add, np.square(deviations, out=deviations), factors))

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Add the sums and the squared deviations of `other` to `target`, with the term for their different means."""
        target_count, other_count = map(self._convert_count, (target.valid_count, other.valid_count))
        weight = target_count * other_count / (target_count + other_count)
        correction = target.value / target_count
        correction -= other.value / other_count
        correction *= correction
        correction *= weight
        if not np.all(weight > 0):
            np.copyto(correction, 0, where=~(weight > 0))
        correction += other.extra
        np.add(target.extra, correction, out=target.extra)
        np.add(target.value, other.value, out=target.value)

    def _convert_count(self, valid_count: Any) -> Any:
        """Return `valid_count` in `value_dtype`, as a scalar if all bins have the same count, which is faster."""
        valid_count = np.asarray(valid_count)
        is_uniform = valid_count.size and valid_count.min() == valid_count.max()
        return (valid_count.flat[0] if is_uniform else valid_count).astype(self.value_dtype)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the root of each mean squared deviation to `out`."""
        np.sqrt(accumulator.extra / accumulator.valid_count, out=out)


class SelectionReducer(Reducer):
    """The methods "min", "max" and "any", which keep the type. "any" is the bitwise OR, or for floats the logical."""

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Choose the operation and its identity."""
        super().__init__(method, input_dtype, bin_size)
        low, high = get_value_limits(input_dtype)
        self._operation: np.ufunc = np.bitwise_or if input_dtype.kind in "biu" else np.maximum
        if method != "any":
            self._operation, self.identity = (np.minimum, high) if method == "min" else (np.maximum, low)

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Return the operation over each bin of `values`."""
        if self.method == "any" and values.dtype.kind == "f":
            values = (values != 0).astype(values.dtype)
        return Accumulator(valid_count, fold_bins(self._operation, values, factors))

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Apply the operation to the values of `target` and `other`."""
        self._operation(target.value, other.value, out=target.value)

    def _write_result(self, accumulator: Accumulator, out: Array) -> None:
        """Write the values to `out`. A negative zero loses its sign, since either zero may win a comparison."""
        out[...] = accumulator.value + 0 if out.dtype.kind == "f" else accumulator.value


class ModeReducer(Reducer):
    """The method "mode": the most frequent value, and of equally frequent ones the lowest."""

    requires_whole_bins = True

    def __init__(self, method: str, input_dtype: DType, bin_size: int) -> None:
        """Make invalid elements sort last."""
        super().__init__(method, input_dtype, bin_size)
        self.identity = get_value_limits(input_dtype)[1]

    def _accumulate_valid(
        self, values: Array, invalid_mask: Array | None, valid_count: Any, factors: Shape
    ) -> Accumulator:
        """Return the mode of each bin of `values`, as the value at the end of the longest run of its sorted values."""
        shape = tuple(extent // factor for extent, factor in zip(values.shape, factors, strict=True))
        bins = values.reshape([extent for pair in zip(shape, factors, strict=True) for extent in pair])
        bins = bins.transpose(*range(1, bins.ndim, 2), *range(0, bins.ndim, 2)).reshape(math.prod(factors), -1)
        bins = np.sort(bins, axis=0)
        indices = np.arange(len(bins), dtype=self.count_dtype)[:, None]
        run_starts = np.zeros(bins.shape, self.count_dtype)
        np.multiply(bins[1:] != bins[:-1], indices[1:], out=run_starts[1:])
        run_lengths = (indices - np.maximum.accumulate(run_starts)) * (indices < np.reshape(valid_count, -1))
        modes = np.take_along_axis(bins, run_lengths.argmax(axis=0)[None], axis=0).reshape(shape)
        return Accumulator(valid_count, modes + 0 if modes.dtype.kind == "f" else modes)

    def _combine_values(self, target: Accumulator, other: Accumulator) -> None:
        """Copy the modes of `other` to `target`, whose bins must be empty."""
        target.value[...] = other.value


def compute_total(sums: Accumulator) -> Any:
    """Return the sum over all bins of the accumulator `sums`: an exact int, or a float of at least double precision."""
    if sums.value.dtype.kind == "f":
        return sums.value.sum(dtype=np.promote_types(sums.value.dtype, "f8").type)
    values = sums.value.astype(f"{sums.value.dtype.kind}8")
    total = (int((values >> _LOW_BITS).sum()) << _LOW_BITS) + int((values & (2**_LOW_BITS - 1)).sum())
    return total if sums.extra is None else total + (compute_total(Accumulator(0, sums.extra)) << _LOW_BITS)


_REDUCER_CLASSES: dict[str, type[Reducer]] = {
    "mean": SumReducer,
    "sum": SumReducer,
    "min": SelectionReducer,
    "max": SelectionReducer,
    "std": DeviationReducer,
    "mode": ModeReducer,
    "any": SelectionReducer,
}
METHODS = tuple(_REDUCER_CLASSES)


def create_reducer(method: str, input_dtype: DType, bin_size: int) -> Reducer:
    """Return the reducer of `method`, one of `METHODS`, for bins of `bin_size` elements of `input_dtype`.

    Its methods must run under `np.errstate(all="ignore")`, since empty bins divide by zero.
    """
    return _REDUCER_CLASSES[method](method, input_dtype, bin_size)
