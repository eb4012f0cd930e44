"""The writer of a packed sequence in HDF5, in the form that DALI's inflate operator accepts."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import h5py
import imagecodecs
import numpy as np

from slabcut.engine.errors import UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, StoreCallback, create_verifier
from slabcut.engine.formats.chunks import to_byte_array
from slabcut.engine.formats.hdf5.packed_attributes import write_packed_attributes
from slabcut.engine.formats.hdf5.writer.base import BaseHdf5Writer
from slabcut.engine.formats.hdf5.writer.full_disk import suspend_evictions
from slabcut.engine.formats.hdf5.writer.metadata import create_dataset
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import format_dtype, format_shape
from slabcut.engine.types import Array, Slices

_MAX_FRAME_BYTES = 0x7E000000  # LZ4_MAX_INPUT_SIZE
_BLOB_CHUNK_BYTES = 2**18


class PackedWriter(BaseHdf5Writer):
    """Writes each frame as a raw LZ4 block into one uint8 dataset, with datasets of the offsets and sizes."""

    summary = "HDF5 (packed LZ4 frames)"
    requires_order = True

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Set up blocks of whole frames. Raise `UsageError` unless `options.packed` is "lz4"."""
        super().__init__(expression, target, options)
        if str(options.packed).strip().lower() != "lz4":
            raise UsageError(f"`packed` must be 'lz4'; got {options.packed!r}.")
        self.block_unit = (1, *expression.shape[1:])

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why `expression` cannot be packed (no numeric frames, or frames too large for LZ4), or None."""
        if expression.dtype.kind not in "biufc" or not expression.ndim or not expression.nbytes:
            return (
                f"A packed sequence needs frames of numbers, not {format_shape(expression.shape)} "
                f"{format_dtype(expression.dtype)}."
            )
        if expression.nbytes // expression.shape[0] > _MAX_FRAME_BYTES:
            return f"A frame of {format_shape(expression.shape[1:])} exceeds LZ4's limit of 2 GB."
        return None

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the LZ4-compressed size of `sample`."""
        return len(imagecodecs.lz4_encode(to_byte_array(sample)))

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the uint8 dataset in `temporary_path`, and yield an encoder that appends LZ4 frames to it.

        On success, write the datasets of offsets and sizes, and the attributes that describe the sequence.
        """
        expression = self.expression
        sizes = np.zeros(expression.shape[0], np.int64)

        def encode(slices: Slices, values: Array) -> StoreCallback:
            """Compress each frame of `values`, record its size, and return the callback that appends the bytes."""
            frames = values.astype(values.dtype.newbyteorder("<"), copy=False).reshape(len(values), -1).view(np.uint8)
            blocks = [imagecodecs.lz4_encode(frame) for frame in frames]
            sizes[slices[0]] = [len(block) for block in blocks]
            data = np.frombuffer(b"".join(blocks), np.uint8)

            def store() -> None:
                """Append the block's compressed frames to the uint8 dataset."""
                start = len(blob)
                blob.resize((start + len(data),))
                blob[start:] = data

            return store

        with self._output.open(temporary_path) as file:
            # The dataset is chunked, since its length is not known until the end.
            chunks = (min(_BLOB_CHUNK_BYTES, max(64, expression.nbytes // 16)),)
            attributes = {**output_metadata.attributes, "slabcut_axes": json.dumps(output_metadata.serialize_axes())}
            settings = {"shape": (0,), "dtype": np.uint8, "maxshape": (None,), "chunks": chunks}
            with suspend_evictions(file):
                blob = create_dataset(file, self._output.dataset_path, attributes, **settings)
            yield encode
            paths = self._output.index_dataset_paths
            file[paths[0]], file[paths[1]] = np.cumsum(sizes) - sizes, sizes
            names = (path.rpartition("/")[2] for path in paths)
            write_packed_attributes(blob, expression.shape, expression.dtype, expression.layout, *names)

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares each block with the frames that it decompresses from `temporary_path`."""
        import lz4.block

        with h5py.File(temporary_path, "r") as file:
            blob, dtype = file[self._output.dataset_path], self.expression.dtype.newbyteorder("<")
            offsets, sizes = (file[path][()] for path in self._output.index_dataset_paths)
            frame_bytes = self.expression.nbytes // len(sizes)

            def read_block(slices: Slices) -> Array:
                """Read and decompress the whole frames that `slices[0]` selects."""
                blocks = (
                    blob[offset : offset + size]
                    for offset, size in zip(offsets[slices[0]], sizes[slices[0]], strict=True)
                )
                frames = b"".join(lz4.block.decompress(block, frame_bytes) for block in blocks)
                return np.frombuffer(frames, dtype).reshape(-1, *self.block_unit[1:])

            yield create_verifier(read_block)
