"""Reads a selection of an uncompressed C-order array in a file, fetching little more than the selected bytes.

The file is not memory-mapped, since an access after another program truncated it would crash the process.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.runtime.blocks import iter_blocks
from slabcut.engine.runtime.copying import copy_array
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.storage.byte_store import ReadInto
from slabcut.engine.types import Array, Selection, Shape, get_subview

_MAX_BLOCK_BYTES = 2**23


class _SpanLayout(NamedTuple):
    """A selection as contiguous byte spans of the array, one for each index of the first `outer_axis_count` axes."""

    start: int
    """The byte offset of the first selected element within the array."""
    strides: Shape
    """The distance in bytes between selected elements along each axis."""
    outer_axis_count: int

    def fit_block(self, shape: Shape, itemsize: int, capacity_bytes: int) -> tuple[Shape, Shape, int]:
        """Find the largest block of the selected `shape` whose concatenated spans fit in `capacity_bytes`.

        Return the block's shape, its strides within that buffer, and the size of the buffer.
        """
        block_shape, strides, block_bytes = [1] * len(shape), [0] * len(shape), itemsize
        for axis in reversed(range(len(shape))):
            strides[axis] = self.strides[axis] if axis >= self.outer_axis_count else block_bytes
            block_shape[axis] = min(shape[axis], max(0, capacity_bytes - block_bytes) // strides[axis] + 1)
            block_bytes += (block_shape[axis] - 1) * strides[axis]
            if block_shape[axis] < shape[axis]:
                break
        return tuple(block_shape), tuple(strides), block_bytes

    def compute_span_bytes(self, shape: Shape, itemsize: int) -> int:
        """Return the size of one span, including its gaps, for a block of `shape` with elements of `itemsize` bytes."""
        inner_axes = zip(shape[self.outer_axis_count :], self.strides[self.outer_axis_count :], strict=True)
        return itemsize + sum((extent - 1) * stride for extent, stride in inner_axes)


def _compute_span_layout(selection: Selection, shape: Shape, itemsize: int) -> _SpanLayout:
    """Return the spans of `selection` in an array of `shape`. Gaps over `config.strided_max_gap_bytes` split spans."""
    start, strides, outer_axis_count = 0, [0] * len(shape), 0
    stride = span_bytes = itemsize
    for axis in reversed(range(len(shape))):
        indices = selection[axis]
        start, strides[axis] = start + indices.start * stride, indices.step * stride
        if not outer_axis_count and len(indices) > 1 and strides[axis] - span_bytes > config.strided_max_gap_bytes:
            outer_axis_count = axis + 1
        span_bytes += (len(indices) - 1) * strides[axis]
        stride *= shape[axis]
    return _SpanLayout(start, tuple(strides), outer_axis_count)


def compute_read_block_shape(selection: Selection, shape: Shape, itemsize: int) -> Shape:
    """Return the shape of the blocks into which to split a read of `selection` from `shape` among threads.

    Blocks are sized by the bytes that they read, including gaps, not by the bytes selected.
    """
    spans, selected_shape = _compute_span_layout(selection, shape, itemsize), tuple(map(len, selection))
    span_count = math.prod(selected_shape[: spans.outer_axis_count])
    bytes_per_thread = span_count * spans.compute_span_bytes(selected_shape, itemsize) // get_core_count()
    capacity_bytes = max(bytes_per_thread + bytes_per_thread // 16, config.strided_min_block_bytes)
    return spans.fit_block(selected_shape, itemsize, min(capacity_bytes, _MAX_BLOCK_BYTES))[0]


def read_array(read_into: ReadInto, address: int, shape: Shape, selection: Selection, out: Array) -> None:
    """Read `selection` into `out` from the array of `shape` and `out.dtype` at the byte offset `address`.

    `read_into` fills a buffer with the bytes at an offset.
    """
    record_read_path("strided byte ranges")
    if shape and out.shape[1:] == shape[1:] and selection[0].step == 1 and out.flags.c_contiguous:  # whole frames
        read_into(address + selection[0].start * (out.nbytes // len(out)), out.ravel().view(np.uint8).data)
        return
    spans = _compute_span_layout(selection, shape, out.itemsize)
    selected_bytes_per_span = math.prod(out.shape[spans.outer_axis_count :]) * out.itemsize
    if selected_bytes_per_span == spans.compute_span_bytes(out.shape, out.itemsize) and out.flags.c_contiguous:
        _read_spans(read_into, address + spans.start, spans, out, out.reshape(-1).view(np.uint8).data)
        return
    block_shape, strides, buffer_bytes = spans.fit_block(out.shape, out.itemsize, config.strided_buffer_bytes)
    buffer = np.empty(buffer_bytes, np.uint8)
    for slices in iter_blocks(out.shape, block_shape):
        destination = get_subview(out, slices)
        offset = sum(axis_slice.start * stride for axis_slice, stride in zip(slices, spans.strides, strict=True))
        _read_spans(read_into, address + spans.start + offset, spans, destination, buffer.data)
        copy_array(np.ndarray(destination.shape, out.dtype, buffer, strides=strides), destination)


def _read_spans(read_into: ReadInto, start: int, spans: _SpanLayout, destination: Array, buffer: memoryview) -> None:
    """Read the `spans` of a block shaped like `destination`, from the offset `start`, consecutively into `buffer`."""
    span_bytes = spans.compute_span_bytes(destination.shape, destination.itemsize)
    offsets_by_axis = (
        range(0, extent * stride, stride)
        for extent, stride in zip(destination.shape[: spans.outer_axis_count], spans.strides, strict=False)
    )
    for buffer_offset, offset in zip(itertools.count(0, span_bytes), map(sum, itertools.product(*offsets_by_axis))):
        read_into(start + offset, buffer[buffer_offset : buffer_offset + span_bytes])
