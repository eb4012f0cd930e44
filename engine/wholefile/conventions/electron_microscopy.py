"""Berkeley EMD, Velox EMD and HyperSpy: the calibration beside each array follows the cut."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from slabcut.engine.model.attributes import METADATA_ERRORS
from slabcut.engine.model.emd_vectors import TYPE_ATTRIBUTE, VECTOR_PATTERN, has_vectors, list_vector_names
from slabcut.engine.operators.result_axes import ResultAxis
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays
from slabcut.engine.wholefile.conventions.calibrated_axes import list_output_axes, read_output_coordinates
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_REMOVED_REASON = "the output has fewer axes"


def _find_member(tree: FileTree, group_path: str, name: str) -> TreeNode | None:
    """Return the array `name` in the group `group_path` of `tree`, or None."""
    return tree.find_array(f"{group_path}/{name}")


def _iter_berkeley_arrays(tree: FileTree) -> Iterator[tuple[TreeNode, list[TreeNode]]]:
    """Yield each array of a Berkeley EMD data group that has a vector for each axis, with those vectors."""
    for group in tree.nodes.values():
        if group.kind == "group" and has_vectors(partial(_find_member, tree, group.path)):
            fields = list_arrays(tree, group.path) if TYPE_ATTRIBUTE in tree.read_attributes(group.path) else {}
            for name, array in fields.items():
                vectors = list(map(fields.get, list_vector_names(len(array.shape or ()), fields.get)))
                if all(vectors) and not VECTOR_PATTERN.fullmatch(name):
                    yield array, list(filter(None, vectors))


def _list_members(tree: FileTree, group_path: str, name: str) -> list[TreeNode]:
    """Return the array `name` of each member of the group `group_path` that has one."""
    groups = tree.list_children(group_path) if group_path in tree.nodes else []
    return [array for group in groups if (array := _find_member(tree, group.path, name))]


def link_calibrations(graph: DimensionGraph) -> None:
    """Make each array's calibration its companion. `update_calibrations` cuts that, so it shares no dimension."""
    tree = graph.tree
    pairs = [(array, vector) for array, vectors in _iter_berkeley_arrays(tree) for vector in vectors]
    for array in (*_list_members(tree, "/Experiments", "data"), *_list_members(tree, "/Data/Image", "Data")):
        pattern = re.compile(r"/(axis-[0-9]+(/axis)?|Metadata|FrameLookupTable)")
        nodes = tree.iter_descendants(array.parent_path)
        pairs += ((array, node) for node in nodes if pattern.fullmatch(node.path.removeprefix(array.parent_path)))
    for array, node in pairs:
        graph.add_companion(array.path, node.path)
        if node.kind == "array":
            graph.share(node.path, ())


def update_calibrations(plan: FilePlan) -> None:
    """Rewrite the calibration of each array that is cut."""
    for array, vectors in _iter_berkeley_arrays(plan.tree):
        if axes := list_output_axes(plan, array.path):
            _update_vectors(plan, array, vectors, axes)
    for array in _list_members(plan.tree, "/Experiments", "data"):
        group_paths = [f"{array.parent_path}/axis-{axis}" for axis in range(len(array.shape or ()))]
        if all(map(plan.is_written, group_paths)) and (axes := list_output_axes(plan, array.path)):
            _update_axis_groups(plan, array, group_paths, axes)
    for array in _list_members(plan.tree, "/Data/Image", "Data"):
        metadata_path = f"{array.parent_path}/Metadata"
        if plan.is_written(metadata_path) and (axes := list_output_axes(plan, array.path)):
            _update_frame_metadata(plan, array, metadata_path, axes)


def _update_vectors(plan: FilePlan, array: TreeNode, vectors: list[TreeNode], axes: list[ResultAxis]) -> None:
    """Give the leading `vectors` the coordinates of the `axes` that the Berkeley EMD `array` keeps. Drop the rest."""
    kept_axes = plan.entries[array.path].kept_axes
    for vector, axis in zip(vectors, kept_axes, strict=False):
        if vector is vectors[axis] and not plan.get_axis_cut(array.path, axis).is_changed:
            continue
        if axes[axis].source is None:
            plan.drop(vector.path, "it does not match its axis")
            continue
        plan.set_values(vector.path, read_output_coordinates(axes[axis]), "coordinates")
        for name in ("name", "units"):
            plan.set_attribute(vector.path, name, plan.tree.get_attribute(vectors[axis].path, name))
    for vector in vectors[len(kept_axes) :]:
        plan.drop(vector.path, _REMOVED_REASON)


def _update_axis_groups(plan: FilePlan, array: TreeNode, group_paths: list[str], axes: list[ResultAxis]) -> None:
    """Make the leading `group_paths` describe the `axes` that the HyperSpy signal `array` keeps. Drop the rest."""
    kept_axes = plan.entries[array.path].kept_axes
    for path, axis_number in zip(group_paths, kept_axes, strict=False):
        if path == group_paths[axis_number] and not plan.get_axis_cut(array.path, axis_number).is_changed:
            continue
        axis, old_attributes = axes[axis_number], plan.tree.read_attributes(group_paths[axis_number])
        attributes = {name: old_attributes.get(name) for name in ("name", "navigate", "is_binned")}
        attributes["units"] = old_attributes.get("units") if axis.source else None
        for node in plan.tree.list_children(path):
            plan.drop(node.path, "the attributes of its group replace it")
        if axis.source and not axis.grid:
            attributes |= {"_type": "DataAxis", "axis": read_output_coordinates(axis)}
        else:
            offset, scale = axis.grid or (0.0, 1.0)
            attributes |= {"_type": "UniformDataAxis", "size": len(axis.indices), "offset": offset, "scale": scale}
        attributes["_type"] = attributes["_type"] if "_type" in old_attributes or "axis" in attributes else None
        for name, value in (dict.fromkeys(plan.tree.read_attributes(path)) | attributes).items():
            plan.set_attribute(path, name, value)
    for path in group_paths[len(kept_axes) :]:
        plan.drop(path, _REMOVED_REASON)


def _update_frame_metadata(plan: FilePlan, array: TreeNode, path: str, axes: list[ResultAxis]) -> None:
    """Keep the columns of JSON in `path` for the frames that the Velox image `array` keeps, with the new pixel grid."""
    try:
        columns, mapping = plan.read_source_values(path), plan.get_axis_cut(array.path, 2)
        first_frames: Sequence[int] = axes[2].indices
        if mapping.block_size != 1:
            first_frames = [int(mapping.origin + (mapping.scale or 0) * index) for index in range(mapping.size)]
        values = np.zeros((len(columns), len(first_frames)), np.uint8)
        for output_index, frame in enumerate(first_frames):
            document = json.loads(columns[:, min(frame, columns.shape[1] - 1)].tobytes().rstrip(b"\0"))
            _update_pixel_grid(document.get("BinaryResult", {}), axes[0], axes[1])
            text = json.dumps(document, separators=(",", ":")).encode()
            values[: len(text), output_index] = np.frombuffer(text, np.uint8)
    except METADATA_ERRORS:
        plan.drop(path, "it is malformed, so it cannot follow the cut")
    else:
        plan.set_values(path, values, "pixel size and offset")


def _update_pixel_grid(binary_result: dict[str, Any], rows: ResultAxis, columns: ResultAxis) -> None:
    """Write the grid of `rows` and `columns` into Velox's `binary_result`, or remove its own if they have none."""
    if not (rows.grid and columns.grid):
        for key in ("PixelSize", "Offset", "PixelUnitX", "PixelUnitY"):
            binary_result.pop(key, None)
        return
    factor = 1e-9 if binary_result.get("PixelUnitX") == "m" else 1  # the coordinates are then in nanometers
    (y, height), (x, width) = (np.multiply(axis.grid or (), factor) for axis in (rows, columns))
    binary_result |= {"PixelSize": {"width": str(width), "height": str(height)}, "Offset": {"x": str(x), "y": str(y)}}
