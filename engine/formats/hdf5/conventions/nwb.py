"""Neurodata Without Borders: physical = data * conversion * channel_conversion + offset."""

from dataclasses import replace

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coefficients import (
    create_error_metadata,
    read_coefficients,
)
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.model.cf import CalibrationError, read_number
from slabcut.engine.model.metadata import Coefficients, Scaling
from slabcut.engine.types import Shape

_CHANNEL_FIELD = "channel_conversion"


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the scaling and unit if `dataset` is the data of an NWB TimeSeries, or has the attributes of one."""
    has_conversion, has_unit = (name in dataset.attribute_names for name in (b"conversion", b"unit"))
    if not (has_conversion or has_unit) or dataset.dtype.kind not in "iuf":
        return EMPTY_METADATA
    is_series_data = dataset.name == "data" and bool(dataset.group.get_string("neurodata_type"))
    if not (is_series_data or (has_conversion and has_unit and dataset.get_numbers("conversion"))):
        return EMPTY_METADATA
    has_channel_factors = is_series_data and dataset.group.has_link(_CHANNEL_FIELD)
    try:
        conversion, offset = read_number(dataset, "conversion", 1.0), read_number(dataset, "offset", 0.0)
        factor = _read_channel_factors(dataset, conversion) if has_channel_factors else conversion
    except CalibrationError as error:
        return create_error_metadata(dataset, error)
    scaling = Scaling(factor, offset)
    if scaling.is_identity and conversion == 1:
        return ConventionMetadata(unit=dataset.get_string("unit"))
    # The CF attributes are included so that xarray and netCDF readers scale an export.
    attributes = {"conversion": factor, "scale_factor": factor, "add_offset": offset} if scaling.is_uniform else {}
    field = dataset.group.open_member(_CHANNEL_FIELD) if has_channel_factors else None
    files = frozenset([get_file_path(field.h5py_object)] if field else [])
    return ConventionMetadata(
        scaling=scaling, scaling_attributes=attributes, files=files, unit=dataset.get_string("unit")
    )


def _read_channel_factors(dataset: Node, conversion: float) -> float | Coefficients:
    """Return `conversion` times the factor of each channel. The schema fixes the channel axis at 1."""

    def align_shape(field_shape: Shape) -> Shape | None:
        """Return `field_shape` on axis 1 at the dataset's rank, or None unless it has one value for each channel."""
        return (1, *field_shape, *[1] * (dataset.rank - 2)) if field_shape == dataset.shape[1:2] else None

    factors = read_coefficients(dataset.group, _CHANNEL_FIELD, dataset.shape, align_shape)
    if isinstance(factors, Coefficients):
        return replace(factors, read=lambda selection: conversion * factors.read(selection))
    return conversion * factors
