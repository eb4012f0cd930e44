"""The Climate and Forecast (CF) conventions in HDF5 and netCDF-4 files."""

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.cf import read_cf_encoding


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the scaling, validity rules and unit that the CF attributes of `dataset` specify."""
    encoding = dataset.attribute_names and read_cf_encoding(dataset, dataset.dtype.base, lambda: _is_netcdf(dataset))
    return ConventionMetadata(**encoding._asdict()) if encoding else EMPTY_METADATA


def _is_netcdf(dataset: Node) -> bool:
    """Return True if `dataset` is a netCDF-4 variable.

    Dimension scales alone are no evidence: any HDF5 file may have them.
    """
    names = dataset.attribute_names
    if b"_Netcdf4Dimid" in names or b"_Netcdf4Coordinates" in names:
        return True
    has_dimensions = b"DIMENSION_LIST" in names or b"CLASS" in names
    return has_dimensions and bool(h5py.h5a.exists(dataset.id, b"_NCProperties", obj_name=b"/"))
