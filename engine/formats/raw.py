"""Block-wise access, in any order, to an uncompressed C-order array in a file."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import StoreCallback, require_equal
from slabcut.engine.formats.chunks import to_byte_array
from slabcut.engine.runtime.blocks import grow_block_shape
from slabcut.engine.types import Array, DType, Shape, Slices, get_subview


def compute_raw_block_unit(expression: ArrayExpression) -> Shape:
    """Return the block unit for `expression` that makes each contiguous write about `config.min_write_bytes` long."""
    return grow_block_shape((1,) * expression.ndim, expression.shape, expression.dtype.itemsize, config.min_write_bytes)


class RawArrayFile:
    """An array of `shape` and `dtype` at `data_offset` in `file`. Only one thread may use it at a time.

    The file is not memory-mapped: a full disk would then raise SIGBUS, and the pages would count as resident memory.
    """

    def __init__(self, file: IO[bytes], data_offset: int, shape: Shape, dtype: DType) -> None:
        """Describe the C-order array of `shape` and `dtype` at the byte `data_offset` of the open `file`."""
        self._file, self._data_offset, self._shape, self._dtype = file, data_offset, shape, dtype

    def encode_block(self, slices: Slices, values: Array) -> StoreCallback:
        """Convert `values` to the file's dtype, and return a callback that writes them at `slices`."""
        return partial(self._write_block, slices, values.astype(self._dtype, copy=False))

    def verify_block(self, slices: Slices, values: Array) -> StoreCallback:
        """Return a callback that raises `MismatchError` unless the file has `values` at `slices`."""
        return partial(self._compare_block, slices, values)

    def read_block(self, slices: Slices) -> Array:
        """Return the values at `slices`."""
        values = np.empty([axis_slice.stop - axis_slice.start for axis_slice in slices], self._dtype)
        for segment in self._iter_segments(slices, values):
            segment[...] = np.frombuffer(self._file.read(segment.nbytes), self._dtype).reshape(segment.shape)
        return values

    def _write_block(self, slices: Slices, values: Array) -> None:
        """Write `values` at `slices` of the array in the file, one contiguous segment at a time."""
        for segment in self._iter_segments(slices, values):
            self._file.write(to_byte_array(segment).data)

    def _compare_block(self, slices: Slices, values: Array) -> None:
        """Raise `MismatchError` unless the array in the file has `values` at `slices`."""
        for segment in self._iter_segments(slices, values):
            actual = np.frombuffer(self._file.read(segment.nbytes), self._dtype)
            require_equal(actual, segment.reshape(-1), slices)

    def _iter_segments(self, slices: Slices, values: Array) -> Iterator[Array]:
        """Yield each part of the block `values` at `slices` that is contiguous in the file, after seeking to it."""
        outer_axis_count = max(
            (axis for axis, extent in enumerate(self._shape) if values.shape[axis] != extent), default=0
        )
        for index in itertools.product(*map(range, values.shape[:outer_axis_count])):
            element_offset = 0
            for axis_slice, axis_index, extent in itertools.zip_longest(slices, index, self._shape):
                element_offset = element_offset * extent + axis_slice.start + (axis_index or 0)
            self._file.seek(self._data_offset + element_offset * self._dtype.itemsize)
            yield get_subview(values, index)
