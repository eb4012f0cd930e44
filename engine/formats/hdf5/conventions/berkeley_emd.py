"""Berkeley EMD, as written by py4DSTEM, Prismatic, tomviz and HyperSpy: an array with one `dimN` vector per axis."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_uniform_axis
from slabcut.engine.formats.hdf5.conventions.coordinates import can_hold_coordinates, load_coordinates_in_unit
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.model.attributes import extract_numbers
from slabcut.engine.model.emd_vectors import TYPE_ATTRIBUTE, VECTOR_PATTERN, has_vectors, list_vector_names
from slabcut.engine.model.metadata import Axis, Spacing, get_layout_letter

_LABELS_NAME = "_labels_"
_MAX_SEARCHED_GROUPS = 1000


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes of `dataset` if it is the array of an EMD data group."""
    group = dataset.group
    if TYPE_ATTRIBUTE not in group or VECTOR_PATTERN.fullmatch(dataset.name):
        return EMPTY_METADATA
    names = list_vector_names(dataset.rank, group.has_link)
    return ConventionMetadata(tuple(_read_axis(group, *pair) for pair in zip(names, dataset.shape, strict=True)))


def find_main_paths(group: Node) -> list[str]:
    """Return the arrays of the data groups at or below `group`, if it is part of an EMD tree or an .emd file's root."""
    is_emd = TYPE_ATTRIBUTE in group or "version_major" in group
    if not (is_emd or (group.path == "/" and get_file_path(group.h5py_object).suffix.lower() == ".emd")):
        return []
    return [
        dataset.path
        for data_group in islice(_iter_groups(group), _MAX_SEARCHED_GROUPS)
        if TYPE_ATTRIBUTE in data_group and has_vectors(data_group.has_link)
        for dataset in data_group.open_members(h5py.h5g.DATASET)
        if not VECTOR_PATTERN.fullmatch(dataset.name)
    ]


def _iter_groups(root: Node) -> Iterator[Node]:
    """Yield `root` and each group below it once, breadth first."""
    groups, visited_ids = [root], {root.id}
    for group in groups:
        yield group
        members = [member for member in group.open_members(h5py.h5g.GROUP) if member.id not in visited_ids]
        visited_ids.update(member.id for member in members)
        groups.extend(members)


def _read_axis(group: Node, vector_name: str, extent: int) -> Axis:
    """Return the axis of length `extent` that the dataset `vector_name` of `group` describes.

    The vector has every coordinate, or the first two of a uniform axis.
    """
    vector = group.open_member(vector_name)
    if vector is None or not can_hold_coordinates(vector.h5py_object):
        return Axis()
    name, unit = vector.get_string("name").replace(_LABELS_NAME, "label"), _parse_unit(vector.get_string("units"))
    letter = get_layout_letter(name) if name.lower() in ("x", "y", "z", "t", "time") else ""
    if vector.shape == (extent,):
        open_vector = partial(find_dataset, group.h5py_object, vector_name)
        return Axis(name, letter, partial(load_coordinates_in_unit, open_vector, vector_name, extent, unit))
    if vector.shape == (2,) and (values := extract_numbers(group.read_field(vector_name))):
        return create_uniform_axis(name, letter, Spacing(float(values[1]) - float(values[0]), unit), float(values[0]))
    return Axis(name, letter)


def _parse_unit(text: str) -> str:
    """Return the unit `text` without EMD's markup: "[n_m^-1]" is "nm^-1". py4DSTEM writes angstrom as "A"."""
    unit = " ".join(factor.replace("_", "") for factor in re.findall(r"\[([^\[\]]*)\]", text)) or text
    return {"A": "angstrom", "A^-1": "angstrom^-1"}.get(unit, unit)
