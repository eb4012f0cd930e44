"""The writer of a whole file as netCDF-4."""

from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.base import ExportOptions, MismatchError
from slabcut.engine.formats.container import ArrayStream, ContainerWriter
from slabcut.engine.formats.dimension_table import DimensionTable
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.hdf5.writer.dataset_encoder import DatasetEncoder
from slabcut.engine.formats.netcdf.conversion import convert_attributes, get_netcdf_dtype
from slabcut.engine.formats.netcdf.existing import read_global_string, require_replaceable
from slabcut.engine.formats.netcdf.structure import create_encoder, create_netcdf_file, get_dataset
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.portable_plan import drop_unportable_objects, name_mismatches, require_types
from slabcut.engine.formatting import escape_text
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan


class NetcdfFileWriter(ContainerWriter):
    """Writes the groups, types and arrays of a plan as netCDF-4, with a dimension for every axis."""

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Drop the links from `plan`. Raise `SlabcutError` if netCDF cannot hold one of its arrays or attributes."""
        super().__init__(plan, target, options)
        drop_unportable_objects(plan, "netCDF")
        require_types(plan, "netCDF", lambda dtype: get_netcdf_dtype(dtype) is not None)
        for entry in plan.written_entries:
            if entry.path.encode("utf-8", "replace").decode() != entry.path:
                raise SlabcutError(
                    f"netCDF cannot hold {escape_text(entry.path)}: its name is not UTF-8. "
                    "Exclude it, or export to .h5."
                )
            convert_attributes(plan.get_attributes(entry.path), f"{plan.tree.name}::{entry.path}")
        self._table = DimensionTable(plan)
        self.summary = target.format.name
        if plan.main_path in self._table.names:
            self.summary += f" ({self._create_encoder(plan.entries[plan.main_path]).summary})"

    def check_existing_output(self) -> None:
        """Raise `SlabcutError` if the existing output is a netCDF file that no export wrote."""
        require_replaceable(self.target)

    def read_fingerprint(self) -> str:
        """Return the fingerprint of the existing output, or "". libhdf5 rejects a truncated file."""
        return read_global_string(self.target.path, FINGERPRINT_ATTRIBUTE)

    def _create_encoder(self, entry: PlanEntry) -> DatasetEncoder:
        """Return the encoder for the array `entry`."""
        return create_encoder(
            self.plan.get_expression(entry.path),
            self.get_array_options(entry),
            is_extendable=self._table.is_extendable(entry),
        )

    def write(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Write the groups, dimensions and types to `temporary_path`, and then each variable from `stream`."""
        plan = self.plan
        with create_netcdf_file(temporary_path) as file:
            for entry in plan.written_entries:
                if entry.node.kind == "group":
                    file.create_group(entry.path, convert_attributes(plan.get_attributes(entry.path), entry.path))
                elif entry.node.kind == "type" and entry.node.dtype is not None:
                    file.create_type(entry.path, entry.node.dtype)
            for path, (extent, is_unlimited) in self._table.dimensions.items():
                file.create_dimension(path, extent, is_unlimited=is_unlimited)
            for path, dimension_names in self._table.names.items():
                stream.advance(0)
                encoder = self._create_encoder(plan.entries[path])
                attributes = convert_attributes(plan.get_attributes(path), path, plan.get_expression(path).dtype)
                dataset = file.create_variable(path, dimension_names, encoder, attributes)
                stream.run(encoder.expression, encoder.block_unit, encoder.create_encoder(dataset))

    def verify(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Compare the shape and values of each variable in `temporary_path` with the plan, using `stream`."""
        with h5py.File(temporary_path, "r") as file:
            for path in self._table.names:
                encoder, dataset = self._create_encoder(self.plan.entries[path]), get_dataset(file, path)
                with name_mismatches(path):
                    if dataset.shape != encoder.expression.shape:
                        raise MismatchError
                    stream.run(encoder.expression, encoder.block_unit, encoder.create_verifier(dataset))
