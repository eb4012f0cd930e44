"""The writer of a whole file as a Zarr store, in xarray's conventions."""

from functools import partial
from pathlib import Path

import h5py
import zarr

from slabcut.engine.formats.base import DEFAULT_DATASET, ExportOptions, MismatchError, create_verifier
from slabcut.engine.formats.container import ArrayStream, ContainerWriter
from slabcut.engine.formats.description import read_variable_block
from slabcut.engine.formats.dimension_table import DimensionTable
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.metadata import to_json_value
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.portable_plan import drop_unportable_objects, name_mismatches, require_types
from slabcut.engine.formats.variables import Variable
from slabcut.engine.formats.zarr.array_encoder import ArrayEncoder, has_zarr_type, require_valid_name
from slabcut.engine.formats.zarr.container import ZarrOutput, consolidate_groups, read_zarr_metadata
from slabcut.engine.formats.zarr.variables import (
    encode_variable,
    encode_xarray_attributes,
    read_variable,
    write_variable,
)
from slabcut.engine.storage.atomic import iter_files
from slabcut.engine.wholefile.plan import FilePlan

_FILE_COUNT_ATTRIBUTE = "slabcut_file_count"
"""The number of files in the store. A chunk without a file reads as the fill value, so only this reveals a loss."""


class ZarrFileWriter(ContainerWriter):
    """Writes the groups and arrays of a plan as Zarr version 3, with a name for every dimension."""

    is_directory = True

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Drop the links and named types from `plan`. Raise `SlabcutError` if Zarr cannot hold a type or a name."""
        super().__init__(plan, target, options)
        for entry in plan.written_entries:
            if entry.node.kind == "type":
                plan.drop(entry.path, "Zarr has no named types")
        drop_unportable_objects(plan, "Zarr")
        require_types(plan, "Zarr", lambda dtype: has_zarr_type(dtype) or h5py.check_string_dtype(dtype) is not None)
        for entry in plan.written_entries[1:]:
            require_valid_name(entry.node.name)
        self._table = DimensionTable(plan)
        self.summary = target.format.name
        if plan.main_path in self._table.names and (encoder := self._create_encoder(plan.main_path)):
            self.summary += f" ({encoder.summary})"

    def check_existing_output(self) -> None:
        """Raise `SlabcutError` if the existing output is not a Zarr store, or holds data that no export wrote."""
        if not self._read_root_attribute("slabcut_recipe"):
            ZarrOutput(self.target, DEFAULT_DATASET, self.options.overwrite).check_existing_output()

    def read_fingerprint(self) -> str:
        """Return the fingerprint of the existing store, or "" if it has none or has lost a file."""
        is_complete = self._read_root_attribute(_FILE_COUNT_ATTRIBUTE) == _count_files(self.target.path)
        return str(self._read_root_attribute(FINGERPRINT_ATTRIBUTE) or "") if is_complete else ""

    def _read_root_attribute(self, name: str) -> object:
        """Return the root attribute `name` of the existing store, or None."""
        attributes = read_zarr_metadata(self.target.path / "zarr.json").get("attributes")
        return attributes.get(name) if isinstance(attributes, dict) else None

    def _create_encoder(self, path: str) -> ArrayEncoder | None:
        """Return the encoder for the array `path`, or None if it holds text."""
        expression, options = self.plan.get_expression(path), self.get_array_options(self.plan.entries[path])
        return ArrayEncoder(expression, options) if has_zarr_type(expression.dtype) else None

    def _create_text_variable(self, path: str) -> Variable:
        """Return the text array `path` as a variable of strings."""
        expression, dimensions = self.plan.get_expression(path), self._table.names[path]
        read = partial(read_variable_block, expression, None)
        variable = Variable(dimensions, expression.shape, expression.dtype, self.plan.get_attributes(path), read)
        return encode_variable(variable, has_character_axis=self._table.has_character_axis(self.plan.entries[path]))

    def write(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Write the groups to `temporary_path`, then each array from `stream`, and then consolidated metadata."""
        plan = self.plan
        for entry in plan.written_entries:
            if entry.node.kind == "group":
                attributes = to_json_value(plan.get_attributes(entry.path))
                zarr.create_group(temporary_path / entry.path[1:], attributes=attributes, zarr_format=3)
        for path, dimensions in self._table.names.items():
            stream.advance(0)
            array_path = temporary_path / path[1:]
            if encoder := self._create_encoder(path):
                attributes = encode_xarray_attributes(plan.get_attributes(path), encoder.dtype)
                if enumeration := h5py.check_enum_dtype(encoder.expression.dtype):
                    attributes.setdefault("flag_values", list(enumeration.values()))
                    attributes.setdefault("flag_meanings", " ".join(name.replace(" ", "_") for name in enumeration))
                encoder.create_array(array_path, dimensions, attributes)
                stream.run(encoder.expression, encoder.block_unit, encoder.create_encoder(array_path))
            else:
                write_variable(array_path, self._create_text_variable(path))
                stream.advance(plan.entries[path].nbytes)
        zarr.open_group(temporary_path).attrs[_FILE_COUNT_ATTRIBUTE] = _count_files(temporary_path)
        consolidate_groups([temporary_path])

    def verify(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Compare the shape and values of each array in `temporary_path` with the plan, using `stream`."""
        for path in self._table.names:
            written, encoder = read_variable(temporary_path / path[1:]), self._create_encoder(path)
            expected = encoder.expression if encoder else self._create_text_variable(path)
            with name_mismatches(path):
                if written is None or written.read is None or written.shape != expected.shape:
                    raise MismatchError
                verify_block = create_verifier(written.read)
                if encoder:
                    stream.run(encoder.expression, encoder.block_unit, verify_block)
                for slices, values in expected.iter_blocks() if isinstance(expected, Variable) else ():
                    verify_block(slices, values)


def _count_files(store_path: Path) -> int:
    """Return the number of files in the store `store_path`."""
    return sum(1 for _ in iter_files(store_path))
