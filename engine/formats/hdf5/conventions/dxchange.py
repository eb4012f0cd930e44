"""Scientific Data Exchange (DXchange), the format of tomography beamlines."""

import re
from dataclasses import replace

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coordinates import read_axes_from_fields
from slabcut.engine.formats.hdf5.conventions.nexus import read_axis_names
from slabcut.engine.formats.hdf5.conventions.node import Node

_DATASET_PATTERN = re.compile(r"/exchange(?:_[0-9]+)?/data(|_dark|_white)")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes of a projection, dark-field or white-field `dataset`. The theta axis gets the letter F."""
    if dataset.rank != 3 or not (path_match := _DATASET_PATTERN.fullmatch(dataset.path)):
        return EMPTY_METADATA
    metadata = read_axes_from_fields(dataset, read_axis_names(dataset) or [f"theta{path_match[1]}", "y", "x"])
    axes = (replace(axis, letter="F") if axis.name.startswith("theta") else axis for axis in metadata.axes)
    return replace(metadata, axes=tuple(axes))


def find_main_paths(group: Node) -> list[str]:
    """Return the path of the projections if `group` is the root or an exchange group that has them."""
    name = "exchange/data" if group.path == "/" else "data"
    path = group.get_member_path(name)
    return [path] if _DATASET_PATTERN.fullmatch(path) and group.has_link(name) else []
