"""The inflate operator, which presents bytes that hold separately compressed frames as a lazy sequence."""

import math
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_bytes, format_count, format_dtype, format_shape
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.arguments import parse_choice, parse_numeric_dtype, to_integer_list
from slabcut.engine.operators.image_decoding import decode_frames, read_rows
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Allocator, concatenate_chunks
from slabcut.engine.sources.images import IMAGE_SIGNATURES
from slabcut.engine.sources.packed import ALGORITHMS, PackedChunks, PackedSource, ReadChunks
from slabcut.engine.storage.byte_store import read_byte_ranges
from slabcut.engine.types import MAX_RANK, Array, IntArray

_MAX_FRAME_BYTES = 2**31 - 1  # the codecs count in 32-bit integers


def inflate(
    expression: ArrayExpression,
    shape: Any = None,
    dtype: Any = "uint8",
    layout: Any = "",
    chunk_offsets: Any = None,
    chunk_sizes: Any = None,
    algorithm: Any = "lz4",
    sequence_axis_name: Any = "F",
) -> ArrayExpression:
    """Return a lazy expression for the frames, compressed with `algorithm`, that the bytes of `expression` hold.

    `shape`, `dtype` and `layout` describe one frame, and `sequence_axis_name` labels the new first axis.
    `chunk_offsets` and `chunk_sizes`, each a list or a dataset path, locate the frames. Without them, each
    variable-length, JPEG or PNG row is a frame, or else all bytes are one frame with no new axis. Raise SlabcutError
    for invalid arguments or unsuitable data.
    """
    expression = _unwrap_self_described(expression)
    if not isinstance(sequence_axis_name, str) or len(sequence_axis_name) != 1:
        raise UsageError(f"`sequence_axis_name` must be exactly one letter; got {sequence_axis_name!r}.")
    algorithm = parse_choice(algorithm, [*ALGORITHMS, *IMAGE_SIGNATURES], "algorithm")
    if algorithm in IMAGE_SIGNATURES:
        if chunk_offsets is not None or chunk_sizes is not None:
            raise UsageError(f"Each row is one {algorithm.upper()} frame, so inflate takes no offsets or sizes.")
        expected_shape = None if shape is None else tuple(to_integer_list(shape, "shape"))
        return decode_frames(expression, algorithm, expected_shape, Layout(layout), sequence_axis_name)
    if shape is None:
        raise UsageError("inflate needs the shape of one inflated chunk.")
    frame_shape = tuple(to_integer_list(shape, "shape"))
    frame_dtype, result_layout = parse_numeric_dtype(dtype), Layout(layout)
    if min(frame_shape, default=0) < 0 or len(frame_shape) >= MAX_RANK:
        raise UsageError(
            f"`shape` must have fewer than {MAX_RANK} extents, none negative; got {format_shape(frame_shape)}."
        )
    if (frame_bytes := math.prod(filter(None, frame_shape)) * frame_dtype.itemsize) > _MAX_FRAME_BYTES:
        raise UsageError(
            f"One chunk of {format_shape(frame_shape)} would be {format_bytes(frame_bytes)}; the limit is 2 GiB."
        )
    if result_layout and len(result_layout) != len(frame_shape):
        raise UsageError(
            f"The layout {result_layout!r} does not label one chunk, which has "
            f"{format_count(len(frame_shape), 'axis', 'axes')}."
        )

    read_chunks, chunk_count = _create_chunk_reader(expression, chunk_offsets, chunk_sizes)
    if chunk_count is not None and result_layout:
        result_layout = Layout(sequence_axis_name) + result_layout
    return ArrayExpression.from_source(
        PackedSource(expression.source, read_chunks, chunk_count, frame_shape, frame_dtype, result_layout, algorithm)
    )


def _unwrap_self_described(expression: ArrayExpression) -> ArrayExpression:
    """Return the packed bytes if `expression` is all of a sequence that its attributes described, or else `expression`.

    The user's arguments to inflate then replace the file's.
    """
    source = expression.source
    if not (isinstance(source, PackedSource) and source.is_self_described):
        return expression
    is_uncut = expression.is_contiguous_selection and expression.ranges == tuple(map(range, source.metadata.shape))
    return ArrayExpression.from_source(source.parent_source) if is_uncut else expression


def _create_chunk_reader(
    expression: ArrayExpression, chunk_offsets: Any, chunk_sizes: Any
) -> tuple[ReadChunks, int | None]:
    """Return a function that reads compressed frames from the bytes of `expression`, and the frame count.

    The count is None if all the bytes are one frame, which has no sequence axis. Raise SlabcutError unless `expression`
    is 1-D bytes that contain the ranges `chunk_offsets` and `chunk_sizes`, or variable-length rows with neither given.
    """
    name, is_single_chunk = expression.source.metadata.name, chunk_offsets is None and chunk_sizes is None
    if expression.ndim != 1:
        raise SlabcutError(
            f"inflate needs bytes along one axis, but {name} has the shape {format_shape(expression.shape)}."
        )
    if expression.dtype.hasobject and not expression.dtype.names:
        if not is_single_chunk:
            raise SlabcutError(f"Each row of {name} is one chunk, so it takes no offsets or sizes.")
        return _create_row_reader(expression), expression.shape[0]
    if expression.dtype != np.uint8:
        raise SlabcutError(f"inflate needs uint8 bytes, but {name} holds {format_dtype(expression.dtype)}.")
    if not expression.shape[0]:
        raise SlabcutError(f"There is nothing to inflate: {name} is empty.")
    offsets, sizes = _resolve_chunk_ranges(
        expression.shape[0],
        _load_integer_array(expression, [0] if is_single_chunk else chunk_offsets, "chunk_offsets"),
        _load_integer_array(expression, chunk_sizes, "chunk_sizes"),
    )

    def read_chunks(chunk_indices: IntArray, allocate: Allocator, context: ExecutionContext) -> PackedChunks:
        """Read the compressed frames `chunk_indices`. Return a buffer from `allocate`, and their starts and sizes."""

        def read_range(offset: int, out: memoryview) -> None:
            """Fill `out` with the bytes of `expression` that start at `offset`."""
            reader.read_into(expression.crop((slice(offset, offset + len(out)),)), np.asarray(out), context)

        selected_sizes = sizes[chunk_indices]
        return *read_byte_ranges(read_range, offsets[chunk_indices], selected_sizes, allocate), selected_sizes

    return read_chunks, None if is_single_chunk else len(offsets)


def _create_row_reader(expression: ArrayExpression) -> ReadChunks:
    """Return a function that reads compressed frames from `expression`, one from each variable-length row."""

    def to_bytes(chunk_index: int, row: Any) -> bytes:
        """Return `row` as bytes. Raise SlabcutError, naming `chunk_index`, unless it is bytes or a uint8 array."""
        if isinstance(row, bytes) or (isinstance(row, np.ndarray) and row.dtype == np.uint8):
            return bytes(row)
        raise SlabcutError(
            f"inflate needs uint8 bytes, and chunk {chunk_index} of {expression.source.metadata.name} is not."
        )

    def read_chunks(chunk_indices: IntArray, allocate: Allocator, context: ExecutionContext) -> PackedChunks:
        """Read the rows `chunk_indices`. Return a buffer from `allocate`, and their starts and sizes in it."""
        row_indices = chunk_indices.tolist()
        rows = read_rows(expression, row_indices, context)
        return concatenate_chunks(list(map(to_bytes, row_indices, rows)), allocate)

    return read_chunks


def _load_integer_array(expression: ArrayExpression, value: Any, name: str) -> Array | None:
    """Return `value`, a list of integers or the path of a dataset in the file of `expression`, as an array.

    None gives None. Raise SlabcutError, naming the argument `name`, unless the values are 1-D and integral.
    """
    if value is None:
        return None
    if not isinstance(value, str):
        values = value if isinstance(value, list) and set(map(type, value)) <= {int} else to_integer_list(value, name)
        return np.array(values, np.int64 if max(map(abs, values), default=0) < 2**63 else object)
    index_expression = ArrayExpression.from_source(expression.source.open_related_dataset(value))
    if index_expression.ndim != 1 or index_expression.dtype.kind not in "iuf":
        raise SlabcutError(
            f"`{name}` must be a list of integers, but {index_expression.source.metadata.name} is "
            f"{format_shape(index_expression.shape)} {format_dtype(index_expression.dtype)}."
        )
    array = reader.read(index_expression, ExecutionContext("cpu"))
    if array.dtype.kind == "f":
        _require_for_all_chunks(array == np.floor(array), f"has {{}} in `{name}`, which is not an integer", array)
    return array


def _resolve_chunk_ranges(buffer_bytes: int, offsets: Array | None, sizes: Array | None) -> tuple[IntArray, IntArray]:
    """Return the chunks' `offsets` and `sizes` as int64. If one is None, derive it by assuming adjacent chunks.

    Raise SlabcutError if their lengths differ, or a chunk is empty or outside the buffer of `buffer_bytes`.
    """
    size_message = f"but there are {buffer_bytes:,} bytes"
    if offsets is not None and sizes is not None and len(offsets) != len(sizes):
        raise SlabcutError(f"There are {len(offsets):,} chunk offsets but {len(sizes):,} chunk sizes.")
    if offsets is not None:
        _require_for_all_chunks(offsets >= 0, "has the negative offset {}", offsets)
        _require_for_all_chunks(offsets < buffer_bytes, f"has the offset {{}}, {size_message}", offsets)
        offsets = offsets.astype(np.int64)
    if sizes is None:
        assert offsets is not None
        _require_for_all_chunks(
            np.diff(offsets, prepend=-1) > 0, "has the offset {}, but without sizes the offsets must increase", offsets
        )
        return offsets, np.diff(offsets, append=buffer_bytes)
    _require_for_all_chunks(sizes > 0, "has the size {}, and a size must be positive", sizes)
    _require_for_all_chunks(sizes <= buffer_bytes, f"has the size {{}}, {size_message}", sizes)
    sizes = sizes.astype(np.int64)
    if offsets is None:
        offsets = np.cumsum(sizes) - sizes
    _require_for_all_chunks(offsets + sizes <= buffer_bytes, f"ends at byte {{}}, {size_message}", offsets + sizes)
    return offsets, sizes


def _require_for_all_chunks(is_valid: Array, message_template: str, values: Array) -> None:
    """Raise SlabcutError for the first chunk that is not `is_valid`, with its `values` item in `message_template`."""
    if not is_valid.all():
        chunk_index = int(is_valid.argmin())
        raise SlabcutError(f"Chunk {chunk_index} {message_template.format(values[chunk_index])}.")
