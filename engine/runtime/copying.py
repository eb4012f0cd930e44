"""Copies between strided arrays. NumPy runs one inner loop for each row of the target, so short rows are slow."""

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.types import Array

_MAX_MERGED_ROW_BYTES = 512
_MAX_SHORT_ROW_LENGTH = 8
_STRIP_WIDTH = 16


def copy_array(source: Array, target: Array) -> None:
    """Do `target[...] = source` for arrays of equal shape and dtype, faster if rows are short or transposed."""
    if target.nbytes < config.min_optimized_copy_bytes or target.dtype.hasobject or target.size == 1:
        target[...] = source
        return
    source, target = source.squeeze(), target.squeeze()
    axis_order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    source, target = source.transpose(axis_order), target.transpose(axis_order)
    while target.ndim > 1 and source.strides[-1] == target.strides[-1] == target.itemsize:
        row_bytes = target.shape[-1] * target.itemsize
        if row_bytes > _MAX_MERGED_ROW_BYTES:
            target[...] = source
            return
        row_dtype = np.dtype((np.void, row_bytes))
        source, target = source.view(row_dtype)[..., 0], target.view(row_dtype)[..., 0]

    step = row_length = target.shape[-1]
    if target.ndim > 1 and target.itemsize <= 8:
        if row_length <= _MAX_SHORT_ROW_LENGTH:
            step = 1
        elif source.strides[-1] % config.copy_aliasing_stride_bytes == 0:
            step = _STRIP_WIDTH
    for start in range(0, row_length, step):
        target[..., start : start + step] = source[..., start : start + step]


def to_contiguous(values: Array) -> Array:
    """Return `values` if it is C-contiguous, or else a C-contiguous copy."""
    if values.flags.c_contiguous:
        return values
    result = np.empty(values.shape, values.dtype)
    copy_array(values, result)
    return result


def find_transposed_inner_axis(out: Array) -> int | None:
    """Return the axis of `out` with the smallest stride, or None if it is the last. Axes of length 1 are ignored."""
    non_unit_axes = [axis for axis, extent in enumerate(out.shape) if extent > 1]
    inner_axis = min(non_unit_axes, key=lambda axis: abs(out.strides[axis]), default=None)
    return None if inner_axis in non_unit_axes[-1:] else inner_axis
