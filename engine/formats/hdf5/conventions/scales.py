"""HDF5's dimension scales, which are also netCDF-4's dimensions."""

from dataclasses import replace
from functools import partial

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coordinates import can_hold_coordinates, load_coordinates
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formatting import decode_text
from slabcut.engine.model import cf
from slabcut.engine.model.metadata import Axis

NETCDF_DIMENSION_ONLY_NAME = "This is a netCDF dimension but not a netCDF variable."


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes that the dimension scales attached to `dataset` describe."""
    # h5py's `dims` is avoided, since libhdf5's scale functions do not validate the attribute's shape and type.
    dimension_list = dataset.get("DIMENSION_LIST")
    if dimension_list is None:
        return EMPTY_METADATA
    axes = (_read_axis(dataset.h5py_object, *entry) for entry in zip(dimension_list, dataset.shape, strict=False))
    return ConventionMetadata(cf.apply_recorded_letters(axes, dataset))


def is_scale(dataset: Node) -> bool:
    """Return True if the `CLASS` attribute of `dataset` marks it as a dimension scale."""
    return dataset.get_string("CLASS") == "DIMENSION_SCALE"


def _read_axis(dataset: h5py.Dataset, references: list[h5py.Reference], extent: int) -> Axis:
    """Return the axis of length `extent` that the first of the scale `references` of `dataset` describes."""

    def open_scale() -> h5py.Dataset:
        """Open the axis's first dimension scale, read-only, by its object reference."""
        return h5py.Dataset(h5py.h5r.dereference(references[0], dataset.id), readonly=True)

    try:
        scale = Node(h5py.h5r.dereference(references[0], dataset.id))
    except (*H5_ERRORS, IndexError):
        return Axis()
    name = scale.get_string("NAME")
    is_dimension_only = name.startswith(NETCDF_DIMENSION_ONLY_NAME)
    if is_dimension_only or not name:  # a last resort: libhdf5 searches the file for the path of a reference
        name = decode_text(scale.h5py_object.name or "").rpartition("/")[2]
    has_coordinates = not is_dimension_only and can_hold_coordinates(scale.h5py_object)
    # netCDF extends each variable separately, so along an unlimited dimension their lengths may differ.
    has_coordinates = has_coordinates and (
        scale.shape == (extent,) or (None in dataset.maxshape and scale.h5py_object.maxshape == (None,))
    )
    load = partial(load_coordinates, open_scale, name, extent) if has_coordinates else None
    return replace(cf.create_axis(scale, name), coordinates=load)
