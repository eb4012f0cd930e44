"""JPEG or PNG frames, each stored as one row of bytes, as a source."""

import math
import struct
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError
from slabcut.engine.codecs.pipeline import Filter, FilterId
from slabcut.engine.errors import DamagedChunkError, SlabcutError
from slabcut.engine.formatting import format_shape
from slabcut.engine.model.layout import Layout
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import Allocator, ArrayMetadata, ChunkStore, DerivedSource, FetchedChunks, Source
from slabcut.engine.types import Array, IntArray, Shape

ReadRows: TypeAlias = Callable[[list[int], ExecutionContext], list[bytes]]
"""Returns the bytes of the frames with the given ascending, evenly spaced indices."""

IMAGE_SIGNATURES = {"jpeg": b"\xff\xd8\xff", "png": b"\x89PNG\r\n\x1a\n"}
MAX_FRAME_PIXELS = 2**28

_MAX_SAMPLE_ATTEMPTS = 8
_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def detect_image_format(row: bytes) -> str | None:
    """Return "jpeg" or "png" if `row` starts with that format's signature, or else None."""
    return next((name for name, signature in IMAGE_SIGNATURES.items() if row.startswith(signature)), None)


class ImageSequenceSource(DerivedSource, ChunkStore):
    """`frame_count` images in the format `algorithm`. `sequence_letter` labels the frame axis.

    Each frame is a chunk that `fetch_chunks` returns decoded, so the backend distributes frames over its threads.
    """

    def __init__(
        self, parent_source: Source, read_rows: ReadRows, frame_count: int, algorithm: str, sequence_letter: str
    ) -> None:
        """Decode the first valid one of `frame_count` frames to determine the shape and type, or raise SlabcutError.

        `read_rows` returns encoded frames of `parent_source` by index, `algorithm` is "jpeg" or "png", and
        `sequence_letter` labels the frame axis.
        """
        super().__init__(parent_source)
        self._read_rows, self._algorithm = read_rows, algorithm
        self._image_shape: Shape | None = None
        self._sample_index, self._sample_frame = self._decode_first_valid_frame(frame_count)
        shape = self._sample_frame.shape
        self._image_shape = shape[:2]
        self.metadata = ArrayMetadata(
            parent_source.metadata.name,
            (frame_count, *shape),
            self._sample_frame.dtype,
            Layout(sequence_letter + "HWC"[: len(shape)]),
            (1, *shape),
            (Filter(FilterId.DEFLATE, (4,)),),
        )

    def _decode_first_valid_frame(self, frame_count: int) -> tuple[int, Array]:
        """Return the index and values of the first frame that decodes, which defines the shape and type.

        If the first `_MAX_SAMPLE_ATTEMPTS` frames all fail, raise the first DamagedChunkError. Raise SlabcutError if
        `frame_count` is 0.
        """
        errors = []
        for frame_index in range(min(frame_count, _MAX_SAMPLE_ATTEMPTS)):
            try:
                return frame_index, self._decode_frame(
                    frame_index, *self._read_rows([frame_index], ExecutionContext("cpu"))
                )
            except DamagedChunkError as error:
                errors.append(error)
        raise (
            errors[0]
            if errors
            else SlabcutError(f"There is nothing to decode: {self.parent_source.metadata.name} is empty.")
        )

    @property
    def store(self) -> "ImageSequenceSource":
        """This source, which is its own chunk store."""
        return self

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Read the frames that the first column of `chunk_coords` indexes, and return them decoded.

        `allocate` is unused. Raise DamagedChunkError if a frame is invalid, or differs from the first valid one in
        shape or type.
        """
        record_read_path("image rows")
        frame_indices, sample = chunk_coords[:, 0].tolist(), self._sample_frame
        fetched, rows = FetchedChunks(), self._read_rows(frame_indices, context.create_fetch_context())
        for slot, (frame_index, row) in enumerate(zip(frame_indices, rows, strict=True)):
            context.raise_if_cancelled()
            frame = self._decode_frame(frame_index, row)
            if (frame.shape, frame.dtype) != (sample.shape, sample.dtype):
                raise self._create_mismatch_error(frame_index, f"{format_shape(frame.shape)} {frame.dtype}")
            fetched.decoded.append((np.array([slot]), frame[None]))
        return fetched

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return a DamagedChunkError that names the frame `chunk_coords[0]`, with `error` as the reason."""
        return self._create_frame_error(chunk_coords[0], str(error))

    def _decode_frame(self, frame_index: int, row: bytes) -> Array:
        """Return the image in `row`. Raise DamagedChunkError for `frame_index` if it is invalid or has another size."""
        import imagecodecs

        format_name = self._algorithm.upper()
        if (actual_format := detect_image_format(row)) != self._algorithm:
            raise self._create_frame_error(
                frame_index, f"is not {format_name}" + (f" but {actual_format.upper()}" if actual_format else "")
            )
        try:
            image_shape = (
                _parse_jpeg_shape(row) if actual_format == "jpeg" else struct.unpack_from(">II", row, 16)[::-1]
            )
        except struct.error:
            raise self._create_frame_error(frame_index, "is truncated") from None
        except ValueError as error:
            raise self._create_frame_error(frame_index, str(error)) from None
        # Check before decoding, since a header of a few bytes can declare gigabytes.
        if math.prod(image_shape) > MAX_FRAME_PIXELS:
            raise self._create_frame_error(
                frame_index, f"is {format_shape(image_shape)}; the limit is {MAX_FRAME_PIXELS:,} pixels"
            )
        if self._image_shape not in (None, image_shape):
            raise self._create_mismatch_error(frame_index, format_shape(image_shape))
        try:
            frame: Array = (imagecodecs.jpeg8_decode if actual_format == "jpeg" else imagecodecs.png_decode)(row)
        except (RuntimeError, ValueError, MemoryError):
            raise self._create_frame_error(frame_index, f"is damaged: it cannot be decoded as {format_name}") from None
        return frame

    def _create_mismatch_error(self, frame_index: int, actual: str) -> DamagedChunkError:
        """Return the error for a frame whose shape or type, given as the text `actual`, differs from the first."""
        expected = f"{format_shape(self._sample_frame.shape)} {self._sample_frame.dtype}"
        return self._create_frame_error(frame_index, f"is {actual}, but frame {self._sample_index} is {expected}")

    def _create_frame_error(self, frame_index: int, reason: str) -> DamagedChunkError:
        """Return the error for the frame `frame_index`. `reason` is a predicate, such as "is truncated"."""
        return DamagedChunkError(f"{self.parent_source.metadata.name}: frame {frame_index} {reason}.")


def _parse_jpeg_shape(row: bytes) -> Shape:
    """Return the height and width of the JPEG image in `row`. Raise ValueError or struct.error if it is invalid."""
    offset = 2
    while True:
        prefix, marker, length = struct.unpack_from(">BBH", row, offset)
        if prefix != 0xFF:
            raise ValueError("is damaged: its header is invalid")
        if marker in _START_OF_FRAME_MARKERS:
            break
        offset += 1 if marker == 0xFF else 2 + length
    height, width, channel_count = struct.unpack_from(">HHB", row, offset + 5)
    if channel_count not in (1, 3):
        raise ValueError("is neither grayscale nor RGB")
    if row.rfind(b"\xff\xd9", offset) < 0:  # no end marker: libjpeg would silently pad the image
        raise ValueError("is truncated")
    return height, width
