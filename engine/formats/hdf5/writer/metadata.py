"""Writes attributes, labels, dimension scales and auxiliary variables into HDF5."""

import contextlib
import posixpath
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.conventions.coordinates import read_portable_attributes
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.conventions.scales import NETCDF_DIMENSION_ONLY_NAME, is_scale
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.properties import read_attribute
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.variables import AUXILIARY_VARIABLES_ATTRIBUTE, Variable, VariableGroup, decode_strings
from slabcut.engine.model.metadata import Attributes, get_layout_letter
from slabcut.engine.types import Array, Slices

_MAX_COMPACT_ATTRIBUTE_BYTES = 30_000  # the limit is 64 KiB, and a string reference is twice a pointer
_MAX_COMPACT_ATTRIBUTE_COUNT = 500
_MIN_COMPRESSED_VARIABLE_BYTES = 2**16
_SCALE_ATTRIBUTES = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST")


def create_dataset(group: h5py.Group, name: str, attributes: Attributes, **settings: Any) -> h5py.Dataset:
    """Create and return the dataset `name` in `group` with `attributes`. `settings` are passed to h5py."""
    # `track_order` enables dense attribute storage, which has no size limit and stays fast with many attributes.
    arrays = (np.asarray(value) for value in attributes.values() if isinstance(value, np.ndarray | np.generic))
    has_large_attribute = any(array.nbytes > _MAX_COMPACT_ATTRIBUTE_BYTES for array in arrays)
    settings.setdefault("track_order", has_large_attribute or len(attributes) > _MAX_COMPACT_ATTRIBUTE_COUNT or None)
    dataset = group.create_dataset(name, **settings)
    dataset.attrs.update(attributes)
    return dataset


def write_axes(dataset: h5py.Dataset, output_metadata: OutputMetadata) -> None:
    """Label the dimensions of `dataset`, and write the variables of `output_metadata` beside it."""
    for index, axis in enumerate(output_metadata.axes):
        is_name_a_label = axis.long_name and get_layout_letter(axis.long_name) == axis.letter
        if label := axis.long_name if is_name_a_label else axis.letter:
            dataset.dims[index].label = label
    variables, dimensions = output_metadata.variables, output_metadata.dimensions
    # netCDF readers require a scale on every axis or on none.
    if not any(variable.read and variable.shape for variable in variables.values()):
        variables, dimensions = {name: variables[name] for name in variables if name not in dimensions}, ()
    if variables:
        _hide_matrix_attributes(dataset, output_metadata.attributes)
        variable_group = create_variable_group(dataset.parent, [posixpath.basename(dataset.name)])
        write_variables(dataset, dimensions, variables, variable_group)


def _hide_matrix_attributes(dataset: h5py.Dataset, attributes: Attributes) -> None:
    """Rewrite each numeric one of the `attributes` of `dataset` that has several axes as one element of an array type.

    h5py reads the same array. netCDF-C skips such an attribute, instead of failing on all attributes of the dataset.
    """
    for key, value in attributes.items():
        if isinstance(value, np.ndarray) and value.ndim > 1 and value.size and value.dtype.kind in "iuf":
            dataset.attrs.create(key, value, dtype=np.dtype((value.dtype, value.shape)))


def write_variables(
    dataset: h5py.Dataset, dimensions: tuple[str, ...], variables: Mapping[str, Variable], variable_group: VariableGroup
) -> None:
    """Describe `dataset` by `variables`, writing those that its group, which is `variable_group`, lacks.

    `dimensions` names the scale of each axis, and is empty if the axes get none.
    """
    group = dataset.parent
    added = variable_group.add_dataset(posixpath.basename(dataset.name), dimensions, Node(dataset), variables)
    for name, variable in added.variables.items():
        member = _write_variable(group, name, variable)
        if variable.dimensions == (name,):
            scale_name = added.requested_names[name]
            member.make_scale(scale_name if variable.read else f"{NETCDF_DIMENSION_ONLY_NAME}{variable.shape[0]:10}")
    for name, variable in added.variables.items():
        if variable.dimensions != (name,):
            _attach_scales(group[name], group, variable.dimensions)
    _attach_scales(dataset, group, added.dimensions)
    dataset.attrs.update(added.attributes)


def _write_variable(group: h5py.Group, name: str, variable: Variable) -> h5py.Dataset:
    """Create the dataset `name` in `group` with the attributes and values of `variable`, and return it."""
    settings: dict[str, Any] = {"dtype": h5py.string_dtype() if variable.dtype.hasobject else variable.dtype}
    if variable.dimensions == (name,):
        settings["track_order"] = True  # a shared scale has an attribute that lists all of its datasets
    elif variable.shape and variable.nbytes >= _MIN_COMPRESSED_VARIABLE_BYTES and not variable.dtype.hasobject:
        settings |= {"chunks": variable.block_shape, "shuffle": True, "compression": "gzip", "compression_opts": 1}
    dataset = create_dataset(group, name, variable.attributes, shape=variable.shape, **settings)
    for slices, values in variable.iter_blocks():
        dataset[slices] = values
    return dataset


def _attach_scales(dataset: h5py.Dataset, group: h5py.Group, scale_names: tuple[str, ...]) -> None:
    """Attach the scales `scale_names` of `group` to the leading axes of `dataset`."""
    for dimension, scale_name in zip(dataset.dims, scale_names, strict=False):
        dimension.attach_scale(group[scale_name])


def create_variable_group(group: h5py.Group, reserved_names: Iterable[str]) -> VariableGroup:
    """Return the members of `group`, where `reserved_names` are the datasets that are or may be added."""
    return VariableGroup(
        map(str, group), reserved_names, partial(read_variable, group), partial(read_companions, group)
    )


def read_companions(group: h5py.Group, name: str) -> list[str]:
    """Return the names of the auxiliary variables that the member `name` of `group` lists."""
    member = Node(group).open_member(name)
    return (
        [item for item in member.get_string(AUXILIARY_VARIABLES_ATTRIBUTE).split() if "/" not in item] if member else []
    )


def list_scale_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    """Return the name of the first scale of each axis of `dataset` that has one."""
    return tuple(posixpath.basename(dimension[0].name) for dimension in dataset.dims if len(dimension))


def count_scale_users(dataset: h5py.Dataset) -> int:
    """Return the number of axes to which `dataset` is attached as a scale."""
    references = read_attribute(dataset, "REFERENCE_LIST")
    return 0 if references is None else int(np.size(references))


def read_variable(group: h5py.Group, name: str) -> Variable | None:
    """Return the member `name` of `group` as a variable, or None unless it is a dataset with named dimensions."""

    def read_block(slices: Slices) -> Array:
        """Return the member's values at `slices`, with variable-length text as `str`."""
        values = np.asarray(dataset[slices])
        return decode_strings(values) if dataset.dtype.hasobject else values

    with contextlib.suppress(*H5_ERRORS, SlabcutError):
        if isinstance(group.get(name, getlink=True), h5py.HardLink) and is_self_contained(dataset := group[name]):
            node = Node(dataset)
            dimensions = (name,) if is_scale(node) else list_scale_names(dataset)
            attributes = {
                key: value for key, value in read_portable_attributes(dataset).items() if key not in _SCALE_ATTRIBUTES
            }
            has_values = not node.get_string("NAME").startswith(NETCDF_DIMENSION_ONLY_NAME)
            if dataset.shape is not None and len(dimensions) == dataset.ndim:
                return Variable(
                    dimensions, dataset.shape, dataset.dtype, attributes, read_block if has_values else None
                )
    return None
