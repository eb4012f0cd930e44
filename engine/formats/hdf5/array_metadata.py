"""Combines the storage properties of a dataset with the metadata that conventions give it."""

import contextlib
from dataclasses import replace
from functools import partial

import h5py

from slabcut.engine.formats.hdf5.conventions.base import ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coordinates import read_portable_attributes
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, translate_errors
from slabcut.engine.model.attributes import build_default_validity, get_default_fill_value
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.validity import Validity, add_implicit_gaps
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array


def apply_convention_metadata(
    storage_metadata: ArrayMetadata, dataset: h5py.Dataset, fill: Array | None, convention_metadata: ConventionMetadata
) -> ArrayMetadata:
    """Return `storage_metadata` completed by `convention_metadata`. `fill` is the fill value of `dataset`."""
    declared_fill = fill[()] if fill is not None and fill else None  # many writers set 0 by default
    layout = convention_metadata.get_layout(dataset.dtype.ndim)
    validity = convention_metadata.validity or Validity()
    # netCDF-C makes its default the storage's fill value, which identifies variables that have no other sign of it.
    is_default_fill = declared_fill is not None and declared_fill == get_default_fill_value(storage_metadata.dtype)
    if is_default_fill and not validity.follows_cf:
        validity = replace(validity, missing=build_default_validity(storage_metadata.dtype).missing)
    return replace(
        storage_metadata,
        layout=layout,
        no_data=declared_fill if convention_metadata.no_data is None else convention_metadata.no_data,
        element_size=convention_metadata.element_size,
        axes=convention_metadata.axes,
        scaling=convention_metadata.scaling if storage_metadata.dtype.kind in "iuf" else None,
        validity=add_implicit_gaps(validity, storage_metadata.dtype, len(storage_metadata.shape), declared_fill),
        mask=None if dataset.dtype.shape else convention_metadata.mask,
        physical_error=convention_metadata.physical_error,
        unit=convention_metadata.unit,
        read_attributes=lambda: {
            **read_dataset_attributes(dataset, storage_metadata.name),
            **convention_metadata.scaling_attributes,
        },
        read_global_attributes=partial(_read_root_attributes, dataset),
        unlimited_dimensions=frozenset(
            axis.name
            for index, axis in enumerate(convention_metadata.axes)
            if axis.name and dataset.maxshape[index] is None
        ),
    )


def read_dataset_attributes(dataset: h5py.Dataset, name: str) -> Attributes:
    """Return the portable attributes of `dataset`. `name` identifies it in errors."""
    with translate_errors(f"The attributes of {name} cannot be read"):
        return read_portable_attributes(dataset)


def _read_root_attributes(dataset: h5py.Dataset) -> Attributes:
    """Return the portable attributes of the root group above `dataset`, or none if they cannot be listed."""
    with contextlib.suppress(*H5_ERRORS):
        return read_portable_attributes(h5py.Group(h5py.h5g.open(dataset.id, b"/")))
    return {}
