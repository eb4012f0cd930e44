"""HDF-EOS5 grids, whose dimensions and corners are in the file's structural metadata."""

from dataclasses import replace

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_uniform_axis
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model import cf
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.hdfeos_grids import AXIS_NAMES, FIELD_PATTERN, Grid, list_structure_parts, parse_grids
from slabcut.engine.model.metadata import Axis, Spacing


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the dimension names and the coordinates of `dataset` if it is a data field of a grid."""
    if not (path_match := FIELD_PATTERN.fullmatch(dataset.path)):
        return EMPTY_METADATA
    parts = list_structure_parts(lambda path: extract_strings(dataset.group.read_field(path)) or None)
    grid = parse_grids("".join(texts[0] for texts in parts)).get(path_match["grid"])
    if grid is None or len(names := grid.list_dimensions(path_match["field"])) != dataset.rank:
        return EMPTY_METADATA
    return ConventionMetadata(tuple(_create_axis(grid, *pair) for pair in zip(names, dataset.shape, strict=True)))


def _create_axis(grid: Grid, name: str, extent: int) -> Axis:
    """Return the axis for the dimension `name` of `grid`. It has coordinates only if the grid gives it `extent`."""
    letter, grid_axis = name[0] if name in AXIS_NAMES else "", grid.compute_axis(name)
    if grid_axis is None or grid_axis.extent != extent:
        return Axis(name, letter)
    axis = create_uniform_axis(name, letter, Spacing(grid_axis.spacing, grid_axis.unit), grid_axis.origin)
    return replace(axis, aliases=cf.create_axis({"units": grid_axis.unit}, name).aliases)
