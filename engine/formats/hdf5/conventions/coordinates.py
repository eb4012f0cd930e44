"""Reads the coordinate datasets that a convention identifies, and attributes that can be copied to another file."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.conventions import cf
from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.formats.hdf5.properties import read_attribute
from slabcut.engine.formats.hdf5.stream_validation import read_validated
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.model.cf import CoordinateVariable, decode_coordinates
from slabcut.engine.model.metadata import (
    Axis,
    Coordinates,
    Scaling,
    get_layout_letter,
)
from slabcut.engine.types import Array


def can_hold_coordinates(h5py_object: object) -> TypeGuard[h5py.Dataset]:
    """Return True if `h5py_object` is a self-contained 1-D dataset of real numbers or strings."""
    if not is_self_contained(h5py_object) or h5py_object.ndim != 1:
        return False
    return h5py_object.dtype.kind in "iuf" or h5py.check_string_dtype(h5py_object.dtype) is not None


def matches_extent(field: h5py.Dataset, extent: int) -> bool:
    """Return True if `field` has `extent` values, or `extent + 1` numbers that are bin edges."""
    return field.shape[0] - extent in (0, int(field.dtype.kind in "iuf"))


def read_axes_from_fields(
    dataset: Node, names: list[str], read_scaling: Callable[[Node, str], ConventionMetadata] | None = None
) -> ConventionMetadata:
    """Return axes with the given `names`, whose coordinates are the same-named datasets in the group of `dataset`.

    The name "." leaves an axis unnamed. `read_scaling` receives each coordinate dataset and its name; if the scaling
    cannot be applied, that axis has no coordinates.
    """
    axes, files, group = [], set(), dataset.group
    for name, extent in zip(names, dataset.shape, strict=True):
        field, load = None if name == "." else group.open_member(name), None
        if field and can_hold_coordinates(field.h5py_object) and matches_extent(field.h5py_object, extent):
            field_metadata = read_scaling(field, name) if read_scaling else EMPTY_METADATA
            if not field_metadata.physical_error:
                open_dataset = partial(find_dataset, group.h5py_object, name)
                has_bin_edges = field.shape[0] > extent
                load = partial(load_coordinates, open_dataset, name, extent, has_bin_edges, field_metadata.scaling)
            files |= {get_file_path(field.h5py_object), *field_metadata.files}
        axes.append(Axis() if name == "." else Axis(name, get_layout_letter(name), load))
    return ConventionMetadata(tuple(axes), files=frozenset(files))


def load_coordinates(
    open_dataset: Callable[[], h5py.Dataset],
    name: str,
    extent: int,
    has_bin_edges: bool = False,
    scaling: Scaling | None = None,
) -> Coordinates:
    """Return the coordinates for an axis of length `extent`, in physical units and NaN where they are missing.

    `open_dataset` opens the coordinate dataset, and `name` identifies it in errors. If `has_bin_edges` is True, it
    holds bin edges and the coordinates are the bin centers. `scaling` applies unless it has CF scaling attributes.
    """
    error_prefix = f"The coordinates of {escape_text(name)} cannot be read"

    def read_stored(index_slice: slice) -> Array:
        """Read the stored values of the coordinate dataset at `index_slice`."""
        with translate_errors(error_prefix):
            return read_validated(open_dataset(), escape_text(name), (index_slice,))

    with translate_errors(error_prefix):
        dataset = open_dataset()
        attributes, cf_metadata = read_portable_attributes(dataset), cf.read_metadata(Node(dataset))
        scaling, validity = cf_metadata.scaling or scaling, cf_metadata.validity
        variable = CoordinateVariable(read_stored, dataset.dtype, dataset.shape[0], attributes, scaling, validity)
    return decode_coordinates(variable, extent, has_bin_edges)


def load_coordinates_in_unit(
    open_dataset: Callable[[], h5py.Dataset], name: str, extent: int, unit: str
) -> Coordinates:
    """Return `load_coordinates` of the same arguments, with `unit` in place of the dataset's attributes."""
    return replace(load_coordinates(open_dataset, name, extent), attributes={"units": unit} if unit else {})


def read_portable_attributes(h5py_object: h5py.HLObject, skipped_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the attributes of `h5py_object` but `skipped_names`, with None for references and unreadable ones."""
    if not h5py.h5a.get_num_attrs(h5py_object.id):  # much faster than an empty listing
        return {}
    names = (name for name in map(decode_text, h5py_object.attrs) if name not in skipped_names)
    return {escape_text(name): _to_portable_value(read_attribute(h5py_object, name)) for name in names}


def _to_portable_value(value: Any) -> Any:
    """Return the attribute `value` in a form that h5py can write to any file, or None if it holds non-text objects."""
    if isinstance(value, h5py.Empty) or value is None:
        return value
    array = np.asarray(value)
    if not array.dtype.hasobject and array.dtype.kind != "U":
        return value
    if not all(isinstance(item, str) for item in array.flat):
        return None
    # HDF5 accepts only valid UTF-8.
    texts = [item.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace") for item in array.flat]
    return np.array(texts, h5py.string_dtype()).reshape(array.shape) if array.ndim else texts[0]
