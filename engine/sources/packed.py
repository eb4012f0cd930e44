"""A sequence of separately compressed frames as a source."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks, format_size_mismatch
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline, Filter, FilterId, Framing
from slabcut.engine.errors import DamagedChunkError, SlabcutError
from slabcut.engine.formatting import format_shape
from slabcut.engine.model.attributes import read_no_data_value, read_validity
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.validity import Validity, add_implicit_gaps
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import (
    Allocator,
    ArrayMetadata,
    ChunkStore,
    DerivedSource,
    FetchedChunks,
    Source,
    allocate_bytes,
)
from slabcut.engine.types import ByteArray, DType, IntArray, Shape

PackedChunks: TypeAlias = tuple[ByteArray, IntArray, IntArray]
"""A buffer, and the start and size of each chunk in it."""
ReadChunks: TypeAlias = Callable[[IntArray, Allocator, ExecutionContext], PackedChunks]
"""Reads the chunks with the given indices."""


class Algorithm(NamedTuple):
    """The codec and framing of a packed frame."""

    codec: Codec
    hdf5_filter: Filter
    """The filter that an export to HDF5 uses by default."""
    framing: Framing = Framing.NONE


ALGORITHMS = {
    "lz4": Algorithm(Codec.LZ4, Filter(FilterId.LZ4)),
    "lz4-frame": Algorithm(Codec.LZ4_FRAME, Filter(FilterId.LZ4)),
    "lz4-sized": Algorithm(Codec.LZ4, Filter(FilterId.LZ4), Framing.SIZE_PREFIX),
    "zlib": Algorithm(Codec.ZLIB, Filter(FilterId.DEFLATE, (4,))),
    "gzip": Algorithm(Codec.GZIP, Filter(FilterId.DEFLATE, (4,))),
    "zstd": Algorithm(Codec.ZSTD, Filter(FilterId.ZSTD, (3,))),
}


class PackedSource(DerivedSource, ChunkStore):
    """A sequence of `frame_count` frames of `shape` and `dtype`. `read_chunks` returns them compressed by `algorithm`.

    `frame_count` is None for a single frame, which has no sequence axis.
    """

    is_self_described = False
    """True if the dataset's attributes described the frames, so that the user's `inflate` replaces that description."""

    def __init__(
        self,
        parent_source: Source,
        read_chunks: ReadChunks,
        frame_count: int | None,
        shape: Shape,
        dtype: DType,
        layout: Layout,
        algorithm: str,
    ) -> None:
        """Build the metadata for `frame_count` frames of `shape` and `dtype`, reading the parent's attributes.

        `read_chunks` returns frames compressed by `algorithm`, a key of `ALGORITHMS`. `layout` labels all axes of the
        result. `frame_count` is None for a single frame, which has no sequence axis.
        """
        super().__init__(parent_source)
        self._read_chunks = read_chunks
        self._is_sequence = frame_count is not None
        self._frame_shape = shape
        self._algorithm = algorithm
        algorithm_spec = ALGORITHMS[algorithm]
        self._pipeline = CodecPipeline(
            math.prod(shape) * dtype.itemsize, codec=algorithm_spec.codec, framing=algorithm_spec.framing
        )
        full_shape, chunk_shape = (shape, shape) if frame_count is None else ((frame_count, *shape), (1, *shape))
        attributes = parent_source.metadata.read_attributes()
        validity = read_validity(attributes, dtype) or Validity()
        self.metadata = ArrayMetadata(
            parent_source.metadata.name,
            full_shape,
            dtype,
            layout,
            chunk_shape,
            (algorithm_spec.hdf5_filter,),
            no_data=read_no_data_value(attributes, dtype),  # the byte array's fill value does not apply to frames
            element_size=parent_source.metadata.element_size,
            scaling=parent_source.metadata.scaling,
            validity=add_implicit_gaps(validity, dtype, len(full_shape)),
            physical_error=parent_source.metadata.physical_error,
            unit=parent_source.metadata.unit,
            read_attributes=parent_source.metadata.read_attributes,
        )

    @property
    def store(self) -> "PackedSource":
        """This source, which is its own chunk store."""
        return self

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Return the still compressed frames at `chunk_coords`, one per chunk, in one buffer from `allocate`."""
        frame_indices = chunk_coords[:, 0] if self._is_sequence else np.zeros(1, np.int64)
        encoded = self._read_chunks(frame_indices, allocate, context.create_fetch_context())
        return FetchedChunks([(np.arange(len(frame_indices)), EncodedChunks(self._pipeline, *encoded))])

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the error for a frame that cannot be decoded, suggesting another shape or algorithm if one fits.

        The frame at `chunk_coords` is read again and tried with each algorithm; `error` is unused.
        """
        frame_index = chunk_coords[0] if self._is_sequence else 0
        data, starts, sizes = self._read_chunks(np.array([frame_index]), allocate_bytes, ExecutionContext("cpu"))
        chunk = data[starts[0] : starts[0] + sizes[0]]
        location, expected_bytes = f"{self.metadata.name}: frame {frame_index}", self._pipeline.chunk_bytes
        expected_frame = f"{format_shape(self._frame_shape)} {self.metadata.dtype.name}"
        actual_bytes = _measure_decompressed_size(self._algorithm, chunk)
        if actual_bytes is not None and actual_bytes != expected_bytes:
            return DamagedChunkError(
                f"{location} {format_size_mismatch(actual_bytes, expected_bytes)} as {expected_frame} needs. Check "
                "the shape and type."
            )
        matching_algorithm = next((name for name in ALGORITHMS if _measure_decompressed_size(name, chunk)), None)
        hint = (
            f"It does as {matching_algorithm}: choose that algorithm."
            if matching_algorithm
            else "It is damaged, or an offset is wrong."
        )
        return DamagedChunkError(
            f"{location} ({len(chunk):,} bytes) does not inflate as {self._algorithm} to the {expected_bytes:,} bytes "
            f"of {expected_frame}. {hint}"
        )


def _measure_decompressed_size(algorithm: str, chunk: ByteArray) -> int | None:
    """Return the size to which `chunk` decompresses with `algorithm`, or None if that fails."""
    from slabcut.engine.codecs.streams import measure_decompressed_size

    algorithm_spec = ALGORITHMS[algorithm]
    if algorithm_spec.framing is Framing.NONE:
        return measure_decompressed_size(algorithm_spec.codec, chunk)
    size = measure_decompressed_size(algorithm_spec.codec, chunk[4:])
    return size if size == int.from_bytes(chunk[:4].data, "little") else None
