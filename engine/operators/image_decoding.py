"""The part of the inflate operator that decodes rows of bytes as JPEG or PNG frames."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import format_array, format_shape
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Source
from slabcut.engine.sources.images import IMAGE_SIGNATURES, ImageSequenceSource, detect_image_format
from slabcut.engine.types import Array, Shape

_MIN_ROW_BYTES = 64
_MAX_ROW_BYTES = 2**30


def decode_frames(
    expression: ArrayExpression, algorithm: str, shape: Shape | None, layout: Layout, sequence_letter: str
) -> ArrayExpression:
    """Return an expression for the images, one in each row of `expression`, in the format `algorithm`.

    `shape` and `layout` describe one frame, and are optional. `sequence_letter` labels the first axis. Raise
    SlabcutError if the rows are not such images, or `shape` or `layout` does not fit them.
    """
    if not _has_byte_rows(expression):
        raise SlabcutError(
            f"{algorithm.upper()} frames need one row of bytes each, of at most 1 GiB, but "
            f"{expression.source.metadata.name} is "
            f"{format_array('', expression.shape, expression.dtype)}."
        )
    source = ImageSequenceSource(
        expression.source,
        partial(_read_row_bytes, expression),
        expression.shape[0],
        algorithm,
        sequence_letter,
    )
    frame_shape = source.metadata.shape[1:]
    if shape not in (None, frame_shape) or len(layout) not in (0, len(frame_shape)):
        raise SlabcutError(
            f"The frames of {source.metadata.name} are {format_shape(frame_shape)}. Give no shape or layout."
        )
    if layout:
        source.metadata = replace(source.metadata, layout=Layout(sequence_letter) + layout)
    return ArrayExpression.from_source(source)


def detect_stored_format(expression: ArrayExpression) -> str | None:
    """Return "jpeg" or "png" if the first row of `expression` starts with that signature, or else None.

    The result is also None if the rows are not byte strings, are too narrow for an image, or cannot be read.
    """
    if (
        not _has_byte_rows(expression)
        or not expression.shape[0]
        or (expression.ndim == 2 and expression.shape[1] < _MIN_ROW_BYTES)
    ):
        return None
    try:
        row_start = expression.crop((slice(1), slice(_MIN_ROW_BYTES)))
        return detect_image_format(*_read_row_bytes(row_start, [0], ExecutionContext("cpu")))
    except SlabcutError:
        return None


def describe_image_rows(source: Source) -> str:
    """Return text such as "JPEG rows of 480x640x3 uint8 (--algorithm jpeg)" if `source` holds images, or else ""."""
    expression = ArrayExpression.from_source(source)
    if not (algorithm := detect_stored_format(expression)):
        return ""
    try:
        frames = decode_frames(expression, algorithm, None, Layout(), "F")
    except SlabcutError:
        return f"damaged {algorithm.upper()} rows"
    return f"{algorithm.upper()} rows of {format_array('', frames.shape[1:], frames.dtype)} (--algorithm {algorithm})"


@contextlib.contextmanager
def explain_image_rows(expression: ArrayExpression, recipe: Recipe) -> Iterator[None]:
    """Add a hint to an error in the block, if the rows of `expression` are images that `recipe` does not decode."""
    try:
        yield
    except SlabcutError as error:
        is_decoded = any(step.op == "inflate" for step in recipe.steps)
        if not (is_decoded or isinstance(error, CancelledError)) and (algorithm := detect_stored_format(expression)):
            name = expression.source.metadata.name
            error.args = (
                f"{error} The rows of {name} are {algorithm.upper()} files; --algorithm {algorithm} decodes them.",
            )
        raise


def _has_byte_rows(expression: ArrayExpression) -> bool:
    """Return True if each row of `expression` can hold one encoded image: 2-D uint8, or 1-D of byte strings."""
    if expression.ndim == 2:
        return expression.dtype == np.uint8 and 0 < expression.shape[1] <= _MAX_ROW_BYTES
    return expression.ndim == 1 and expression.dtype.kind in "OSV" and not expression.dtype.names


def read_rows(expression: ArrayExpression, row_indices: list[int], context: ExecutionContext) -> Array:
    """Return the rows `row_indices` of `expression` from one strided read, which is exact if they are evenly spaced."""
    first_index = min(row_indices)
    offsets = np.subtract(row_indices, first_index)
    step = int(np.gcd.reduce(offsets)) or 1
    rows = reader.read(expression.crop((slice(first_index, max(row_indices) + 1, step),)), context)
    return np.take(rows, offsets // step, axis=0)


def _read_row_bytes(expression: ArrayExpression, row_indices: list[int], context: ExecutionContext) -> list[bytes]:
    """Return the rows `row_indices` of `expression` as bytes. A variable-length row of another type is empty."""
    rows = read_rows(expression, row_indices, context)
    if not rows.dtype.hasobject:
        return [row.tobytes() for row in rows[:, None]]  # a string scalar would lose its trailing zero bytes
    return [bytes(row) if isinstance(row, bytes | np.ndarray) else b"" for row in rows]


def starts_with_image_decoding(recipe: Recipe) -> bool:
    """Return whether the first step of `recipe` inflates rows of JPEG or PNG files."""
    op, arguments = recipe.steps[0] if recipe.steps else ("", {})
    return op == "inflate" and str(arguments.get("algorithm")).strip().lower() in IMAGE_SIGNATURES
