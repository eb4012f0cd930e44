"""The writer of one array in Zarr version 3, in xarray's conventions."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import (
    DEFAULT_DATASET,
    AddDataset,
    BlockEncoder,
    BlockSink,
    ExportOptions,
    Writer,
    create_verifier,
)
from slabcut.engine.formats.chunks import (
    is_all_zero,
)
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.variables import VariableGroup
from slabcut.engine.formats.zarr.array_encoder import ArrayEncoder, has_zarr_type, require_valid_name
from slabcut.engine.formats.zarr.container import (
    ZarrOutput,
    consolidate_groups,
    find_groups_to_consolidate,
    read_zarr_metadata,
    translate_metadata_errors,
)
from slabcut.engine.formats.zarr.variables import encode_variable, encode_xarray_attributes, write_variables
from slabcut.engine.formatting import format_dtype
from slabcut.engine.runtime.blocks import iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array


class ZarrWriter(Writer):
    """Writes an array and its coordinate variables into a Zarr group that xarray can open."""

    is_directory = True

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the codec (zstd by default), fill value and chunk shape, merging many tiny source chunks.

        Raise `UsageError` if the dataset path of `target` is not valid in a Zarr store.
        """
        super().__init__(expression, target, options)
        self._output = ZarrOutput(target, target.dataset_path or DEFAULT_DATASET, options.overwrite)
        for name in self._output.dataset_path.split("/"):
            require_valid_name(name)
        self._encoder = ArrayEncoder(expression, options)
        self.block_unit, self.summary = self._encoder.block_unit, f"{target.format.name} ({self._encoder.summary})"

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return a message if Zarr has no standard type for the dtype of `expression`, and otherwise None."""
        if not has_zarr_type(expression.dtype):
            return f"Zarr has no standard type for {format_dtype(expression.dtype)}."
        return None

    def check_existing_output(self) -> bool:
        """Return True if the export adds to the existing store, and False if it replaces the store.

        Raise `SlabcutError` if the output is not a Zarr store, or must not be modified.
        """
        return self._output.check_existing_output()

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` compressed as one chunk with the output's codec."""
        return self._encoder.estimate_stored_bytes(sample)

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the array with `output_metadata` in `temporary_path`, and yield an encoder that writes chunk files.

        For an update, the existing store is copied there first. Chunks of zeros get no file if the fill value is zero.
        """
        variable_group = self._output.prepare_staging_copy(temporary_path)
        groups_to_consolidate = find_groups_to_consolidate(temporary_path, self._output.dataset_path)
        with translate_metadata_errors(self.target):
            self._create_array(temporary_path, output_metadata, variable_group)
            consolidate_groups(groups_to_consolidate)
        yield self._encoder.create_encoder(temporary_path / self._output.dataset_path)

    @contextlib.contextmanager
    def open_sink(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockSink]:
        """Create the array in `temporary_path`, and yield a sink with which workers write chunk files themselves."""
        with self.open(temporary_path, output_metadata) as encode:
            yield BlockSink(encode, None)

    def _create_array(
        self, temporary_path: Path, output_metadata: OutputMetadata, variable_group: VariableGroup
    ) -> None:
        """Create the empty array, its parent groups and its axis metadata in the store at `temporary_path`."""
        import zarr

        parent, array_path = self._output.dataset_path.rpartition("/")[0], temporary_path / self._output.dataset_path
        root = zarr.open_group(temporary_path, mode="a", zarr_format=3, use_consolidated=False)
        group = root.require_group(parent) if parent else root
        self._encoder.create_array(array_path, *self._write_axes(group, output_metadata, variable_group, array_path))

    def _write_axes(
        self, group: Any, output_metadata: OutputMetadata, variable_group: VariableGroup, array_path: Path
    ) -> tuple[Sequence[str], dict[str, Any]]:
        """Write the axis metadata into `group`, and return the array's dimension names and attributes.

        `variable_group` has the members of `group`, and `array_path` is the directory that the array will have.
        """
        dimensions = output_metadata.dimensions
        variables = {
            name: encode_variable(variable, set(variable.dimensions[-1:]).isdisjoint(dimensions))
            for name, variable in output_metadata.variables.items()
        }
        used_names = {name for variable in variables.values() if variable.read for name in variable.dimensions}
        variables = {name: item for name, item in variables.items() if item.read or name in {*used_names, *dimensions}}
        attributes = encode_xarray_attributes(output_metadata.attributes, self._encoder.dtype)
        attributes |= output_metadata.letter_attributes
        return write_variables(array_path, dimensions, attributes, variables, variable_group)

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares each block with the zarr library's read of the array in `temporary_path`."""
        import zarr

        yield create_verifier(zarr.open_array(temporary_path / self._output.dataset_path, mode="r").__getitem__)

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing array has `fingerprint`, the expected shape, and all its chunks."""
        directory = self.target.path / self._output.dataset_path
        array = read_zarr_metadata(directory / "zarr.json")
        recorded = tuple(array["shape"]), array["attributes"].get(FINGERPRINT_ATTRIBUTE)
        return recorded == (self.expression.shape, fingerprint) and has_all_chunks(self._encoder, directory, context)

    @staticmethod
    def open_container(
        path: Path, temporary_path: Path, planned_names: dict[str, list[str]], options: ExportOptions
    ) -> contextlib.AbstractContextManager[AddDataset]:
        """Copy the store `path`, if any, to `temporary_path`, and yield a function that moves staged arrays into it.

        `planned_names` maps each group path to the array names that auxiliary variables must not use.
        """
        from slabcut.engine.formats.zarr.merge import open_container

        return open_container(path, temporary_path, planned_names, options)


def has_all_chunks(encoder: ArrayEncoder, directory: Path, context: ExecutionContext) -> bool:
    """Return whether the array in `directory` has every chunk file that `encoder` writes.

    The source is read in `context` for each chunk that has no file, since such a chunk is either all zeros or lost.
    """
    expression, files = encoder.expression, encoder.files
    for slices in iter_blocks(expression.shape, encoder.block_unit) if expression.nbytes else ():
        context.raise_if_cancelled()
        key = files.get_key(tuple(axis_slice.start for axis_slice in slices))
        try:
            is_complete = os.path.getsize(os.path.join(directory, *key)) > 0
        except FileNotFoundError:
            is_complete = files.skip_zero_chunks and is_all_zero(reader.read(expression.crop(slices), context))
        if not is_complete:
            return False
    return True
