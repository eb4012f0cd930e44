"""The writer of one dataset, with the variables that describe it, as netCDF-4."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, BlockSink, ExportOptions, Writer
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.hdf5.writer.dataset_encoder import join_sink
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.netcdf.conversion import convert_attributes, get_unsupported_reason
from slabcut.engine.formats.netcdf.existing import read_global_string, require_replaceable
from slabcut.engine.formats.netcdf.structure import NetcdfFile, create_encoder, create_netcdf_file, get_dataset
from slabcut.engine.formats.netcdf.summary import update_summary_attributes
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.variables import Variable, VariableSource
from slabcut.engine.runtime.blocks import iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array

_GLOBAL_PROVENANCE_ATTRIBUTES = ("slabcut_source", "slabcut_recipe", "slabcut_dropped", FINGERPRINT_ATTRIBUTE)
_MIN_COMPRESSED_VARIABLE_BYTES = 2**16


class NetcdfWriter(Writer):
    """Writes one variable under its source's name, with its dimensions, auxiliary variables and global attributes."""

    get_unsupported_reason = staticmethod(get_unsupported_reason)

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Choose the chunk shape and filters from `options`, or else from the source of `expression`."""
        super().__init__(expression, target, options)
        metadata = expression.source.metadata
        self._source_expression = expression
        self._unlimited_axes = {
            position
            for position, axis in enumerate(expression.axis_order)
            if axis < len(metadata.axes) and metadata.axes[axis].name in metadata.unlimited_dimensions
        }
        self._encoder = encoder = create_encoder(expression, options, is_extendable=bool(self._unlimited_axes))
        self.expression, self.block_unit = encoder.expression, encoder.block_unit
        self.summary = f"{target.format.name} ({encoder.summary})"
        source_name = posixpath.basename(metadata.name.partition("::")[2])
        self._name = source_name if re.fullmatch(r"\w[\w .+@-]*(?<! )", source_name) else "data"

    def check_existing_output(self) -> bool:
        """Return False, since the output is replaced. Raise `SlabcutError` if no export wrote it."""
        require_replaceable(self.target)
        return False

    def complete_metadata(self, output_metadata: OutputMetadata, context: ExecutionContext | None) -> OutputMetadata:
        """Return `output_metadata` with its ranges, extents and history updated, measuring only with a `context`.

        Raise `SlabcutError` if netCDF cannot hold one of its attributes.
        """
        variable_attributes = (variable.attributes for variable in output_metadata.variables.values())
        for attributes in (output_metadata.attributes, output_metadata.global_attributes, *variable_attributes):
            convert_attributes(attributes, self.expression.source.metadata.name)
        return update_summary_attributes(output_metadata, self._source_expression, context, self.options.memory)

    def estimate_stored_bytes(self, sample: Array) -> float:
        """Return the size of `sample` after the output's filters."""
        return self._encoder.estimate_stored_bytes(sample)

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Create the file with `output_metadata` at `temporary_path`, and yield the encoder for its blocks."""
        with self.open_sink(temporary_path, output_metadata) as sink:
            yield join_sink(sink)

    @contextlib.contextmanager
    def open_sink(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockSink]:
        """Create the file with `output_metadata` at `temporary_path`, and yield the sink for the variable's blocks."""
        attributes = {**output_metadata.attributes, **output_metadata.letter_attributes}
        variables = output_metadata.variables
        provenance = {key: attributes.pop(key, None) for key in _GLOBAL_PROVENANCE_ATTRIBUTES}
        unlimited_names = {output_metadata.dimensions[position] for position in self._unlimited_axes}
        while self._name in variables:
            self._name += "_data"
        with create_netcdf_file(temporary_path) as file:
            file.create_group("/", convert_attributes({**output_metadata.global_attributes, **provenance}, "/"))
            for name, variable in variables.items():
                if variable.dimensions == (name,):
                    file.create_dimension(f"/{name}", variable.shape[0], is_unlimited=name in unlimited_names)
            for name, variable in variables.items():
                if variable.read:
                    _write_variable(file, name, variable, not unlimited_names.isdisjoint(variable.dimensions))
            attributes = convert_attributes(attributes, self._name, self._source_expression.dtype)
            dataset = file.create_variable(f"/{self._name}", output_metadata.dimensions, self._encoder, attributes)
            yield self._encoder.create_sink(dataset)

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with the variable in the file `temporary_path`."""
        with h5py.File(temporary_path, "r") as file:
            yield self._encoder.create_verifier(get_dataset(file, f"/{self._name}"))

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool:
        """Return whether the existing file has `fingerprint`. Raise if it is unreadable, as a truncated one is."""
        return read_global_string(self.target.path, FINGERPRINT_ATTRIBUTE) == fingerprint

    @staticmethod
    def read_source_name(target: OutputSpec) -> str:
        """Return the global attribute `slabcut_source` of `target`, or "" if it is absent or unreadable."""
        with contextlib.suppress(SlabcutError):
            return read_global_string(target.path, "slabcut_source")
        return ""


def _write_variable(file: NetcdfFile, name: str, variable: Variable, is_extendable: bool) -> None:
    """Write `variable` as `name` into the root of `file`. It `is_extendable` if it has an unlimited dimension."""
    if variable.dtype.hasobject:
        variable = replace(variable, dtype=h5py.string_dtype())
    options = ExportOptions(compression="gzip:1" if variable.nbytes >= _MIN_COMPRESSED_VARIABLE_BYTES else None)
    expression = ArrayExpression.from_source(VariableSource(name, variable))
    if reason := get_unsupported_reason(expression):
        raise SlabcutError(f"{name}: {reason}")
    encoder = create_encoder(expression, options, is_extendable=is_extendable)
    attributes = convert_attributes(variable.attributes, name, variable.dtype)
    encode = encoder.create_encoder(file.create_variable(f"/{name}", variable.dimensions, encoder, attributes))
    for slices in iter_blocks(variable.shape, encoder.block_unit):
        if store := encode(slices, reader.read(encoder.expression.crop(slices), ExecutionContext("cpu"))):
            store()
