"""The writer of an ordinary HDF5 dataset."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, BlockSink, ExportOptions
from slabcut.engine.formats.hdf5.writer.base import BaseHdf5Writer
from slabcut.engine.formats.hdf5.writer.dataset_encoder import DatasetEncoder, has_references, join_sink
from slabcut.engine.formats.hdf5.writer.full_disk import suspend_evictions
from slabcut.engine.formats.hdf5.writer.metadata import create_dataset, write_axes
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import format_dtype
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.types import Array


class Hdf5Writer(BaseHdf5Writer):
    """Writes one dataset, by default with the source's chunk shape and lossless filters."""

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the chunk shape and filters from `options`, or else from the source of `expression`."""
        super().__init__(expression, target, options)
        self._encoder = encoder = DatasetEncoder(expression, options)
        self.expression, self.block_unit = encoder.expression, encoder.block_unit
        self.summary = f"HDF5 ({encoder.summary})"

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why HDF5 cannot store `expression` (references, or a dtype that it lacks), or None if it can."""
        if has_references(expression.dtype):
            return "References point into their own file, and cannot be exported."
        try:
            h5py.h5t.py_create(expression.dtype, logical=True)
        except TypeError:
            return f"HDF5 has no type for {format_dtype(expression.dtype)}."
        return None

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` after the output's filters."""
        return self._encoder.estimate_stored_bytes(sample)

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the dataset with `output_metadata` in `temporary_path`, and yield the encoder for its blocks."""
        with self.open_sink(temporary_path, output_metadata) as sink:
            yield join_sink(sink)

    @contextlib.contextmanager
    def open_sink(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockSink]:
        """Create the dataset with `output_metadata` in `temporary_path`, and yield the sink for its blocks.

        The sink's `encode` is picklable unless stored chunks are copied, which no batch stack does.
        """
        expression = self.expression
        fill_value = cast_exactly(expression.no_data, expression.dtype)
        with self._output.open(temporary_path) as file:
            with suspend_evictions(file):
                dataset = create_dataset(
                    file,
                    self._output.dataset_path,
                    output_metadata.attributes,
                    shape=expression.shape,
                    dtype=expression.dtype,
                    chunks=self._encoder.chunks,
                    dcpl=self._encoder.create_properties(),
                    fillvalue=None if fill_value is None else fill_value[0],
                )
                self.write_metadata(dataset, output_metadata)
            yield self._encoder.create_sink(dataset)

    def write_metadata(self, dataset: h5py.Dataset, output_metadata: OutputMetadata) -> None:
        """Label the axes of the new `dataset`, and write the variables of `output_metadata` beside it."""
        write_axes(dataset, output_metadata)

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with the file `temporary_path`."""
        with h5py.File(temporary_path, "r") as file:
            yield self._encoder.create_verifier(file[self._output.dataset_path])
