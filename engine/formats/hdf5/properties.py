"""The filters and attributes of an HDF5 object."""

import functools
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import Filter
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.types import DType

_MAX_BUILT_IN_FILTER_ID = 255


def _remove_netcdf_plugin_paths() -> None:
    """Remove netCDF4-python's filters from the search path of h5py's libhdf5, which this also initializes.

    Importing netCDF4 puts them in HDF5_PLUGIN_PATH. They would take the place of hdf5plugin's filters, and fail when a
    dataset is created, since they call netCDF4's own copy of libhdf5.
    """
    for index in reversed(range(h5py.h5pl.size())):
        if Path(os.fsdecode(h5py.h5pl.get(index))).parts[-2:] == ("netCDF4", "plugins"):
            h5py.h5pl.remove(index)


_remove_netcdf_plugin_paths()


def read_dataset_filters(dataset: h5py.Dataset) -> tuple[Filter, ...]:
    """Return the filter pipeline of `dataset`, in encoding order."""
    return read_filters(dataset.id.get_create_plist())


def read_filters(properties: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    """Return the filter pipeline in the dataset creation `properties`, in encoding order."""
    entries = (properties.get_filter(index) for index in range(properties.get_nfilters()))
    return tuple(Filter(entry[0], tuple(entry[2])) for entry in entries)


def load_plugins(filters: tuple[Filter, ...] | None) -> None:
    """Register hdf5plugin's filters if `filters` needs one, or is None (unknown).

    The import takes longer than a small read.
    """
    if filters is None or any(hdf5_filter.id > _MAX_BUILT_IN_FILTER_ID for hdf5_filter in filters):
        import hdf5plugin  # noqa: F401


def read_attribute(h5py_object: Any, name: str) -> Any:
    """Return the attribute `name` of `h5py_object`, or None if it is absent or h5py cannot read it."""
    try:
        exists = h5py.h5a.exists(h5py_object.id, encoded_name := name.encode("utf-8", "surrogateescape"))
        return read_existing_attribute(h5py_object.id, encoded_name) if exists else None
    except H5_ERRORS:
        return None


def read_existing_attribute(object_id: Any, name: bytes) -> Any:
    """Return `attrs[name]` of the low-level `object_id` as h5py does, in a third of its time. Raise its errors."""
    attribute = h5py.h5a.open(object_id, name)
    shape, types = attribute.shape, _convert_plain_type(attribute.get_type().encode())
    if shape is None or types is None:
        return h5py.AttributeManager(h5py.HLObject(object_id))[name]
    values = np.zeros(shape, types[0])
    attribute.read(values, types[1])
    return values if shape else values[()]


@functools.lru_cache(maxsize=256)
def _convert_plain_type(encoded_type: bytes) -> tuple[DType, h5py.h5t.TypeID] | None:
    """Return the dtype and the memory type for `encoded_type`, or None unless it is a number or fixed-length text."""
    type_id = h5py.h5t.decode(encoded_type)
    if type_id.get_class() not in (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING) or type_id.dtype.hasobject:
        return None
    return type_id.dtype, h5py.h5t.py_create(type_id.dtype)
