"""Creates the groups, dimensions, types and variables of a netCDF-4 file, and chooses each variable's storage."""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import h5netcdf
import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import FilterId
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.hdf5.writer.container import open_temporary_file
from slabcut.engine.formats.hdf5.writer.dataset_encoder import DatasetEncoder
from slabcut.engine.formats.hdf5.writer.full_disk import suspend_evictions
from slabcut.engine.formats.hdf5.writer.scale_lists import attach_scales
from slabcut.engine.formats.netcdf.conversion import choose_fill_value, convert_expression
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.references import iter_search_paths
from slabcut.engine.types import DType

NON_COORDINATE_PREFIX = "_nc4_non_coord_"
"""In HDF5, the prefix of a variable that has the name of a dimension without being its coordinates."""

_BUILT_IN_FILTER_IDS = {FilterId.SHUFFLE, FilterId.DEFLATE, FilterId.FLETCHER32}


def create_encoder(expression: ArrayExpression, options: ExportOptions, *, is_extendable: bool) -> DatasetEncoder:
    """Return the encoder for `expression` in a netCDF type. A source codec that needs a plug-in becomes gzip.

    A variable that `is_extendable` has an unlimited dimension. `options` may choose the codec and the chunks.
    """
    filter_ids = {filter_spec.id for filter_spec in expression.source.metadata.filters}
    if options.compression is None and not filter_ids <= _BUILT_IN_FILTER_IDS:
        options = replace(options, compression="gzip")
    return DatasetEncoder(convert_expression(expression), options, is_extendable=is_extendable or 0 in expression.shape)


class _Dimension(NamedTuple):
    """A dimension's `path`, its netCDF `id`, and its `max_extent`, which is None if it is unlimited."""

    path: str
    id: int
    max_extent: int | None


class NetcdfFile:
    """A new netCDF-4 file. Objects are named by absolute paths, and attributes must already have netCDF types."""

    def __init__(self, file: h5py.File, structure: h5netcdf.File) -> None:
        """Wrap the open `file`, and the `structure` that h5netcdf keeps of it."""
        self._file, self._structure = file, structure
        self._type_ids: list[h5py.h5t.TypeID] = []
        self._dimensions: dict[str, _Dimension] = {}
        self.pending_scales: dict[str, list[list[str]]] = {}
        """By the path of each variable that bypassed h5netcdf, the scale that is still to be attached to each axis."""

    def _get_group(self, path: str) -> Any:
        """Return the existing group `path`."""
        return self._structure if path == "/" else self._structure[path]

    def create_group(self, path: str, attributes: Attributes) -> None:
        """Create the group `path`, unless it is the root, and give it `attributes`."""
        if path != "/":
            self._structure.create_group(path)
        with suspend_evictions(self._file):
            self._file[path].attrs.update(attributes)

    def create_dimension(self, path: str, extent: int, *, is_unlimited: bool) -> None:
        """Create the dimension `path` of length `extent`. In netCDF, an empty dimension is always unlimited."""
        group_path, name = posixpath.split(path)
        group = self._get_group(group_path)
        group.dimensions[name] = None if is_unlimited else extent
        if is_unlimited:
            group.resize_dimension(name, extent)
            # For each new variable, h5netcdf would open all earlier ones to find this length, unless it has it cached.
            vars(group.dimensions[name])["_cached_size"] = extent
        dimension_id = int(self._file[path].attrs["_Netcdf4Dimid"])
        self._dimensions[path] = _Dimension(path, dimension_id, None if is_unlimited else extent)

    def _find_dimension(self, name: str, variable_path: str) -> _Dimension | None:
        """Return the dimension that `name` means for the variable `variable_path`, or None if there is none."""
        return next(filter(None, map(self._dimensions.get, iter_search_paths(name, variable_path))), None)

    def create_type(self, path: str, dtype: DType) -> None:
        """Define the compound, enumeration or variable-length type `dtype` at `path`."""
        self._file[path] = dtype
        self._type_ids.append(h5py.h5t.py_create(dtype, logical=True))

    def create_variable(
        self, path: str, dimension_names: Sequence[str], encoder: DatasetEncoder, attributes: Attributes
    ) -> h5py.Dataset:
        """Create the variable `path` with the storage of `encoder` and with `attributes`, and return its dataset.

        Each of `dimension_names` must be in its group or an ancestor. It may be shorter than an unlimited dimension.
        """
        expression, properties = encoder.expression, encoder.create_properties()
        group_path, name = posixpath.split(path)
        name, dtype = name.removeprefix(NON_COORDINATE_PREFIX), expression.dtype
        if _is_user_defined(dtype) and h5py.h5t.py_create(dtype, logical=True) not in self._type_ids:
            self.create_type(f"/{name}_type_{len(self._type_ids)}", dtype)
        if (fill_value := choose_fill_value(expression, attributes)) is not None:
            properties.set_fill_value(fill_value)
        path, settings = posixpath.join(group_path, name), {"chunks": encoder.chunks, "dcpl": properties}
        dimensions = [dimension for item in dimension_names if (dimension := self._find_dimension(item, path))]
        is_numeric = dtype.kind in "iuf" and not _is_user_defined(dtype)
        is_plain = is_numeric and 0 < len(dimensions) == expression.ndim and all(expression.shape)
        with suspend_evictions(self._file):
            if is_plain and not self._find_dimension(name, path):
                # h5netcdf takes 5 ms for each variable, and longer with each one that shares its dimensions.
                max_shape = tuple(dimension.max_extent for dimension in dimensions)
                settings["maxshape"] = max_shape if None in max_shape else None
                dataset = self._file.create_dataset(path, expression.shape, dtype, track_order=True, **settings)
                dataset.attrs["_Netcdf4Coordinates"] = np.array([dimension.id for dimension in dimensions], np.int32)
                self.pending_scales[path] = [[dimension.path] for dimension in dimensions]
            else:
                self._get_group(group_path).create_variable(name, tuple(dimension_names), dtype, **settings)
                dataset = get_dataset(self._file, path)
            dataset.attrs.update(attributes)
        if dataset.shape != expression.shape:
            dataset.resize(expression.shape)
        return dataset


def _is_user_defined(dtype: DType) -> bool:
    """Return whether netCDF needs a named type for `dtype`. h5netcdf defines the one for complex numbers itself."""
    return bool(dtype.names or h5py.check_enum_dtype(dtype) or (dtype.hasobject and not h5py.check_string_dtype(dtype)))


def get_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """Return the dataset of the variable `path` in `file`, whose HDF5 name may have `NON_COORDINATE_PREFIX`."""
    group_path, name = posixpath.split(path)
    prefixed_path = posixpath.join(group_path, NON_COORDINATE_PREFIX + name.removeprefix(NON_COORDINATE_PREFIX))
    return file[prefixed_path if prefixed_path in file else prefixed_path.replace(NON_COORDINATE_PREFIX, "")]


@contextlib.contextmanager
def create_netcdf_file(path: Path) -> Iterator[NetcdfFile]:
    """Yield the empty netCDF-4 file `path`, and close it afterward. A failed write is raised as `OSError`."""
    h5netcdf.File(str(path), "w", backend="h5py", libver=("v108", "latest")).close()
    # It is opened again without libhdf5's write buffers, which crash on a full disk.
    with open_temporary_file(path, None) as file, h5netcdf.File(file, "a", backend="h5py") as structure:
        yield (netcdf_file := NetcdfFile(file, structure))
        with suspend_evictions(file):
            attach_scales(file, netcdf_file.pending_scales)
