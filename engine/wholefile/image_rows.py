"""Arrays of a whole file that hold one JPEG or PNG image in each row: detecting them, and encoding them again."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.scheduler import BlockConstraints
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.image_decoding import decode_frames, detect_stored_format
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Array, DType, IntArray, Selection, Slices, to_slice
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_MAX_SPOOLED_MEMORY_BYTES = 2**24


def detect_image_rows(graph: DimensionGraph, path: str) -> bool:
    """Return True if the rows of the array `path` are images, and then give it their axes in `graph`."""
    if path not in graph.image_rows:
        expression = ArrayExpression.from_source(graph.tree.open_source(path))
        if image_format := detect_stored_format(expression):
            frames = decode_frames(expression, image_format, None, Layout(), "F")
            graph.add_image_rows(path, image_format, frames)
    return path in graph.image_rows


def update_image_rows(plan: FilePlan) -> None:
    """Say how each array of decoded image rows is written, and have it encoded if `plan` has a JPEG quality."""
    for path in plan.graph.image_rows:
        entry = plan.entries[path]
        if entry.action != "drop" and not entry.is_selection and not entry.reason:
            entry.reason = f"decoded from {plan.graph.image_rows[path].upper()}"
            if plan.jpeg_quality is not None:
                encode_image_rows(plan, path)


def encode_image_rows(plan: FilePlan, path: str, on_lengths: Callable[[IntArray], None] | None = None) -> None:
    """Have the decoded frames of the array `path` written as JPEG rows. `on_lengths` receives their byte counts.

    The width of the rows is known only once all frames are encoded, so that is a preparation of `plan`.
    """
    frames, entry = plan.get_expression(path), plan.entries[path]
    is_image = entry.kept_axes[:3] == (0, 1, 2) and frames.shape[3:] in ((), (1,), (3,)) and all(frames.shape[1:])
    if not is_image or frames.dtype != np.uint8:
        raise SlabcutError(
            f"JPEG holds frames of uint8 with 1 or 3 channels, but {escape_text(path)} would be {frames.summary}. "
            "Convert it with --dtype uint8 --cast clip, or give no JPEG quality."
        )
    entry.reason = f"encoded as JPEG rows of quality {plan.jpeg_quality}"

    def encode_frames(context: ExecutionContext, memory: int) -> None:
        """Encode all frames in `context` within `memory` bytes, and make them the values of the entry."""
        assert plan.jpeg_quality
        source = _EncodedRows(frames, np.dtype(entry.node.dtype), plan.jpeg_quality, context, memory)
        entry.kept_axes, entry.dimensions = tuple(range(len(source.metadata.shape))), ()
        plan.set_expression(path, ArrayExpression.from_source(source))
        if on_lengths:
            on_lengths(source.lengths)

    plan.preparations.append(encode_frames)


class _EncodedRows(Source):
    """JPEG images in a temporary file, as zero-padded rows of uint8, or as variable-length rows."""

    def __init__(
        self, frames: ArrayExpression, stored_dtype: DType, quality: int, context: ExecutionContext, memory: int
    ) -> None:
        """Encode `frames` at `quality` in `context`, within `memory` bytes. `stored_dtype` is that of the old rows."""
        import imagecodecs

        self.identity, self._lock = SourceIdentity(), threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_MAX_SPOOLED_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self.lengths = np.zeros((2, frames.shape[0]), np.int64)

        def encode_block(_block_index: int, slices: Slices, values: Array) -> None:
            """Encode the frames `values`, which are at `slices`, and append them to the file."""
            for index, frame in enumerate(values, slices[0].start):
                data = imagecodecs.jpeg8_encode(np.ascontiguousarray(frame), level=quality)
                with self._lock:
                    self._offsets[index], self.lengths[index] = self._file.tell(), self._file.write(data)

        reader.measure_scale_ranges(frames, context, memory)
        reader.read_blocks(frames, context, encode_block, BlockConstraints((1, *frames.shape[1:]), False, memory))
        is_variable = stored_dtype.hasobject
        row_shape = () if is_variable else (int(self.lengths.max(initial=1)),)
        self.metadata = ArrayMetadata(
            frames.source.metadata.name,
            (frames.shape[0], *row_shape),
            np.dtype("O", metadata={"vlen": np.dtype("u1")}) if is_variable else np.dtype("u1"),
            chunks=None if is_variable else (1, *row_shape),
        )

    @cached_property
    def store(self) -> ArrayReader:
        """A reader that copies rows from the temporary file."""
        return ArrayReader("CPU", self._read)

    def _read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Copy `selection` of the rows to `out`. `context` is unused."""
        for position, index in enumerate(selection[0]):
            with self._lock:
                self._file.seek(self._offsets[index])
                row = np.frombuffer(self._file.read(self.lengths[index]), np.uint8)
            if len(selection) == 2:
                row = np.pad(row, (0, self.metadata.shape[1] - len(row)))[to_slice(selection[1])]
            out[position] = row

    def get_files(self) -> set[Path]:
        """Return an empty set, since the temporary file has no name."""
        return set()
