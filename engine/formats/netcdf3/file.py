"""A netCDF-3 file as an `ArrayFile`. netCDF4-python reads the metadata, and the values are read by offset."""

import math
import posixpath
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.formats.array_file import FileArray
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.named_dimensions import describe_variable, to_portable_attributes
from slabcut.engine.formats.netcdf3.offsets import pad_size, read_variable_offsets
from slabcut.engine.formats.single_file import SingleFile, SingleFileArray
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.nodes import NodeInfo
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import DType, Shape

_library_lock = threading.Lock()  # netCDF-C is not thread-safe


class _Variable(NamedTuple):
    """The header entry of a variable."""

    shape: Shape
    dtype: DType
    dimension_names: tuple[str, ...]
    attributes: Attributes
    address: int
    is_record_variable: bool

    @property
    def slab_bytes(self) -> int:
        """The size of the values in one record, or of all values if the variable has no record dimension."""
        return math.prod(self.shape[self.is_record_variable :]) * self.dtype.itemsize


class Netcdf3File(SingleFile):
    """A netCDF-3 file, whose variables are the members of the root group."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Read the whole header. Raise `SlabcutError` if the file is damaged or truncated."""
        import netCDF4

        super().__init__(access_policy)
        with self.translate_errors("netCDF-3"):
            with self.file_path.open("rb") as file:
                addresses = read_variable_offsets(file)  # first, since netCDF-C trusts the sizes in the header
            with _library_lock, netCDF4.Dataset(self.file_path) as dataset:
                self._unlimited_dimensions = {name for name, item in dataset.dimensions.items() if item.isunlimited()}
                self._attributes = _read_attributes(dataset)
                self._variables = {
                    f"/{name}": self._describe_variable(variable, address)
                    for (name, variable), address in zip(dataset.variables.items(), addresses, strict=True)
                }
            if len(self._variables) < len(addresses) or not all(map(posixpath.basename, self._variables)):
                raise ValueError("a variable has an empty or repeated name")
            sizes = [variable.slab_bytes for variable in self._variables.values() if variable.is_record_variable]
            self._record_bytes = sizes[0] if len(sizes) == 1 else sum(map(pad_size, sizes))
            for variable in (variable for variable in self._variables.values() if all(variable.shape)):
                record_index = variable.shape[0] - 1 if variable.is_record_variable else 0
                self.require_size(variable.address + record_index * self._record_bytes + variable.slab_bytes)

    def _describe_variable(self, variable: Any, address: int) -> _Variable:
        """Return the header entry of the netCDF4-python `variable`, whose values start at `address`."""
        is_record_variable = not self._unlimited_dimensions.isdisjoint(variable.dimensions)
        dtype, attributes = np.dtype(variable.dtype).newbyteorder("="), _read_attributes(variable)
        return _Variable(variable.shape, dtype, variable.dimensions, attributes, address, is_record_variable)

    def find_entry(self, path: str) -> NodeInfo | None:
        if variable := self._variables.get(path):
            return NodeInfo(path, "dataset", variable.shape, variable.dtype)
        return NodeInfo(path, "group") if path == "/" else None

    def list_member_names(self, path: str) -> list[str]:
        return [variable_path[1:] for variable_path in self._variables] if path == "/" else []

    def read_attributes(self, path: str) -> Attributes:
        return variable.attributes if (variable := self._variables.get(path)) else self._attributes

    def get_dimension_names(self, path: str) -> tuple[str, ...]:
        return self._variables[path].dimension_names

    def create_array(self, path: str) -> SingleFileArray:
        variable = self._variables[path]
        unlimited_names = frozenset(self._unlimited_dimensions.intersection(variable.dimension_names))
        metadata = ArrayMetadata(
            self.format_name(path), variable.shape, variable.dtype, unlimited_dimensions=unlimited_names
        )
        is_interleaved = variable.is_record_variable and variable.slab_bytes != self._record_bytes
        array_class = _RecordArray if is_interleaved else SingleFileArray
        array = array_class(self, path, metadata, variable.address, is_byte_swapped=sys.byteorder == "little")
        if isinstance(array, _RecordArray):
            array.slab_bytes, array.record_bytes = variable.slab_bytes, self._record_bytes
        return array

    def describe_array(self, array: FileArray) -> None:
        describe_variable(array, is_netcdf=True)


class _RecordArray(SingleFileArray):
    """A variable of which each record of `record_bytes` holds `slab_bytes`, between those of other variables."""

    slab_bytes = record_bytes = 0
    storage = "in records"

    def read_bytes(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `offset` within the variable's concatenated slabs."""
        record_index, slab_offset = divmod(offset, self.slab_bytes)
        while out:
            size_bytes = self.slab_bytes - slab_offset
            super().read_bytes(record_index * self.record_bytes + slab_offset, out[:size_bytes])
            record_index, slab_offset, out = record_index + 1, 0, out[size_bytes:]


def _read_attributes(holder: Any) -> Attributes:
    """Return the attributes of the netCDF4-python dataset or variable `holder`."""
    return to_portable_attributes({name: holder.getncattr(name) for name in holder.ncattrs()})
