"""NeXus: physical = (stored + offset) * scaling_factor, for the signals and axes of an NXdata group."""

import math
from collections.abc import Collection
from functools import partial
from pathlib import Path

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coefficients import (
    create_error_metadata,
    read_coefficients,
)
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.model.cf import CalibrationError
from slabcut.engine.model.metadata import Coefficients, Scaling
from slabcut.engine.types import Shape


def read_scaling(
    field: Node, name: str, *, is_signal: bool = False, axis_names: Collection[str] = ()
) -> ConventionMetadata:
    """Return the scaling that `field` has under `name` in its group.

    A signal may also use the deprecated unprefixed fields, or attributes. Fields in `axis_names` are coordinates, even
    if one is called "offset". A malformed factor or offset sets `physical_error` in the result, and is not raised.
    """
    group, files = field.group, set[Path]()

    def read_term(key: str, default: float) -> float | Coefficients:
        """Return the term `key` from a sibling field, whose file is recorded, a signal's attribute, or `default`.

        Raise `CalibrationError` if it is malformed, except that a malformed `offset` attribute is ignored.
        """
        for candidate in (f"{name}_{key}", *[key] * is_signal):
            if candidate not in (name, *axis_names) and group.has_link(candidate):
                term = read_coefficients(group, candidate, field.shape, partial(_align_shape, field.shape))
                files.add(get_file_path(find_dataset(group.h5py_object, candidate)))
                return term
        numbers = field.get_numbers(key) if is_signal else []
        if len(numbers) == 1 and math.isfinite(numbers[0]):
            return float(numbers[0])
        if numbers and key != "offset":  # the @offset of a transformation is a vector
            raise CalibrationError(f"its attribute {key} is not one finite number")
        return default

    try:
        factor, offset = read_term("scaling_factor", 1.0), read_term("offset", 0.0)
    except CalibrationError as error:
        return create_error_metadata(field, error)
    scaling, attributes = Scaling(factor, pre_offset=offset), {}
    if scaling.is_identity:
        return EMPTY_METADATA
    if isinstance(factor, float) and isinstance(offset, float):
        # The CF attributes are included because other readers apply only those.
        attributes = {"scaling_factor": factor, "offset": offset, "scale_factor": factor, "add_offset": offset * factor}
    return ConventionMetadata(
        scaling=scaling, scaling_attributes=attributes, files=frozenset(files), unit=field.get_string("units")
    )


def _align_shape(dataset_shape: Shape, field_shape: Shape) -> Shape | None:
    """Return `field_shape` at the dataset's rank, or None unless exactly one alignment fits.

    NXmx allows a value per pixel (i, j), per frame (nP, 1) and per element (nP, i, j).
    """
    padding = (1,) * (len(dataset_shape) - len(field_shape))
    if not padding:
        is_broadcastable = len(field_shape) == len(dataset_shape) and all(
            extent in (1, expected) for extent, expected in zip(field_shape, dataset_shape, strict=True)
        )
        return field_shape if is_broadcastable else None
    candidates = set()
    if field_shape == dataset_shape[len(padding) :]:
        candidates.add(padding + field_shape)
    if field_shape[0] == dataset_shape[0] == math.prod(field_shape):
        candidates.add(field_shape + padding)
    return candidates.pop() if len(candidates) == 1 else None
