"""HDF-EOS5: the data fields of a grid share its dimensions, and the structural metadata follows the cut."""

from collections.abc import Iterator

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.hdfeos_grids import AXIS_NAMES, FIELD_PATTERN, GridAxis, list_structure_parts, parse_grids
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.calibrated_axes import list_output_axes
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan


def _list_structure_parts(tree: FileTree) -> list[TreeNode]:
    """Return the fixed-length strings that together hold the structural metadata of `tree`."""
    nodes = list_structure_parts(tree.find_array)
    return [node for node in nodes if node.shape == () and node.dtype is not None and node.dtype.kind == "S"]


def _read_structure(tree: FileTree) -> str:
    """Return the structural metadata of `tree`, or "" if it has none."""
    expressions = (ArrayExpression.from_source(tree.open_source(part.path)) for part in _list_structure_parts(tree))
    return "".join(extract_strings(reader.read(item, ExecutionContext("cpu")))[0] for item in expressions)


def _iter_fields(tree: FileTree, structure: str) -> Iterator[tuple[TreeNode, str, list[str]]]:
    """Yield each data field that `structure` describes, with the name of its grid and those of its dimensions."""
    grids = parse_grids(structure)
    for node in tree.nodes.values() if grids else ():
        if node.kind == "array" and (path_match := FIELD_PATTERN.fullmatch(node.path)):
            grid = grids.get(path_match["grid"])
            if grid and len(names := grid.list_dimensions(path_match["field"])) == len(node.shape or ()):
                yield node, path_match["grid"], names


def link_grids(graph: DimensionGraph) -> None:
    """Share each named dimension among the data fields of its grid."""
    dimensions: dict[tuple[str, str], Dimension] = {}
    for field, grid_name, names in _iter_fields(graph.tree, _read_structure(graph.tree)):
        named_dimensions = zip(names, graph.get_dimensions(field.path), strict=True)
        graph.share(field.path, [dimensions.setdefault((grid_name, name), key) for name, key in named_dimensions])
        if field.name in ("Latitude", "Longitude"):
            graph.set_role(field.path, "coordinate")


def update_grids(plan: FilePlan) -> None:
    """Write the new extents and corners into the structural metadata, or drop that if it cannot express them."""
    structure = source_structure = _read_structure(plan.tree)
    grids, updated_dimensions, is_expressible = parse_grids(structure), set(), True
    for field, grid_name, names in _iter_fields(plan.tree, source_structure):
        for index, (name, axis) in enumerate(zip(names, list_output_axes(plan, field.path) or (), strict=False)):
            mapping = plan.get_axis_cut(field.path, index)
            if not mapping.is_changed or (grid_name, name) in updated_dimensions:
                continue
            updated_dimensions.add((grid_name, name))
            grid = grids[grid_name]
            if mapping.is_removed or (name in AXIS_NAMES and not axis.grid):
                is_expressible = False
            elif name in AXIS_NAMES and axis.grid:
                grids[grid_name] = grid.with_axis(name, GridAxis(mapping.size, *axis.grid))
            else:
                grids[grid_name] = grid.with_extent(name, mapping.size)
            structure = structure.replace(grid.text, grids[grid_name].text)
    parts, text = _list_structure_parts(plan.tree) if updated_dimensions else [], structure.encode()
    for part in parts:
        if not is_expressible:
            plan.drop(part.path, "it cannot describe the output's grid")
            continue
        size = np.dtype(part.dtype).itemsize
        size = max(size, len(text)) if part is parts[-1] else size
        plan.set_values(part.path, np.array(text[:size], f"S{size}"), "extents and corners")
        text = text[size:]
