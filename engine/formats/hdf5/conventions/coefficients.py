"""Reads the datasets that hold the factors or offsets of another dataset."""

from collections.abc import Callable
from functools import partial

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.conventions.base import ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.formats.hdf5.stream_validation import read_validated
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.model.cf import CalibrationError
from slabcut.engine.model.metadata import Coefficients
from slabcut.engine.types import Array, Selection, Shape, to_slice

_MAX_PRELOADED_COUNT = 4096


def create_error_metadata(dataset: Node, error: CalibrationError) -> ConventionMetadata:
    """Return metadata that rejects physical values with `error`, and removes the calibration attributes of `dataset`.

    An export then does not carry an incomplete calibration.
    """
    names = ("conversion", "scaling_factor", "offset", "unit", "units")
    removed_attributes = {name: None for name in names if name.encode() in dataset.attribute_names}
    return ConventionMetadata(scaling_attributes=removed_attributes, physical_error=str(error))


def read_coefficients(
    group: Node, name: str, dataset_shape: Shape, align_shape: Callable[[Shape], Shape | None]
) -> float | Coefficients:
    """Return the field `name` of `group`: a float if it is small and constant, else a reader of its values.

    `align_shape` maps the field's shape to one that broadcasts to `dataset_shape`, or to None if there is none. Raise
    `CalibrationError` if the field is unreadable, not numeric, not finite, or does not align.
    """
    field, label = group.open_member(name), escape_text(name)
    if field is None or not is_self_contained(field.h5py_object):
        raise CalibrationError(f"{label} is a dangling link, a group, or a dataset with virtual or external storage")
    if field.dtype.kind not in "iuf" or not field.h5py_object.size:
        raise CalibrationError(f"{label} holds no real numbers")
    shape = (1,) * len(dataset_shape) if field.h5py_object.size == 1 else align_shape(field.shape)
    if shape is None:
        raise CalibrationError(
            f"{label} has the shape {format_shape(field.shape)}, which does not match "
            f"{format_shape(dataset_shape)} in exactly one way"
        )
    read_selection = partial(_read_selection, partial(find_dataset, group.h5py_object, name), label, shape)
    if field.h5py_object.size <= _MAX_PRELOADED_COUNT:
        try:
            values = np.unique(read_selection(tuple(map(range, shape))))
        except SlabcutError as error:
            raise CalibrationError(str(error).rstrip(".")) from None
        if not np.isfinite(values).any():
            raise CalibrationError(f"{label} is not finite")
        if len(values) == 1:
            return float(values[0])
    return Coefficients(shape, read_selection)


def _read_selection(find_field: Callable[[], h5py.Dataset], label: str, shape: Shape, selection: Selection) -> Array:
    """Read the coefficients for `selection` from the dataset that `find_field` opens.

    `shape` is the shape of that dataset, apart from axes of length 1. `label` names it in errors.
    """
    slices = (to_slice(indices) for indices, extent in zip(selection, shape, strict=True) if extent > 1)
    with translate_errors(f"{label} cannot be read"):
        field = find_field()
        index = tuple(next(slices) if extent > 1 else slice(1) for extent in field.shape)
        values = read_validated(field, label, index)
    result_shape = [len(indices) if extent > 1 else 1 for indices, extent in zip(selection, shape, strict=True)]
    return np.asarray(values, "f8").reshape(result_shape)
