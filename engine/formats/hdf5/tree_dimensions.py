"""Reads the dimensions that the scales of an HDF5 or netCDF-4 file declare."""

import contextlib
from collections.abc import Callable
from typing import Any

import h5py

from slabcut.engine.formats.hdf5.conventions import scales
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.sources.tree import FileTree, TreeNode

STRUCTURE_ATTRIBUTES = (
    *("DIMENSION_LIST", "REFERENCE_LIST"),
    *("_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"),
)
"""The attributes in which libhdf5 and netCDF's library store a file's structure."""
SCALE_ATTRIBUTES = ("CLASS", "NAME")
"""The attributes that make a dataset a dimension scale."""


def read_dimensions(
    tree: FileTree, find_referenced_path: Callable[[h5py.Reference, Any], str], open_object: Callable[[str], Any]
) -> None:
    """Set the `dimensions`, `scale_paths`, `is_scale` and `is_dimension_only` of each array node of `tree`.

    `find_referenced_path` resolves a reference that an object holds, and `open_object` opens a path.
    """
    paths_by_netcdf_id: dict[int, str] = {}
    netcdf_ids: dict[TreeNode, list[Any]] = {}
    for node in tree.nodes.values():
        if node.shape and {"CLASS", "DIMENSION_LIST"}.intersection(node.attribute_names or ()):
            dataset = Node(open_object(node.path))
            node.is_scale = scales.is_scale(dataset)
            node.is_dimension_only = dataset.get_string("NAME").startswith(scales.NETCDF_DIMENSION_ONLY_NAME)
            if node.is_scale:
                paths_by_netcdf_id |= dict.fromkeys(map(int, dataset.get_numbers("_Netcdf4Dimid")), node.path)
                netcdf_ids[node] = dataset.get_numbers("_Netcdf4Coordinates")
            with contextlib.suppress(TypeError):  # the attribute is absent or malformed
                node.scale_paths = tuple(
                    tuple(filter(None, (find_referenced_path(reference, dataset.id) for reference in references)))
                    for references in dataset.get("DIMENSION_LIST")[: len(node.shape)]
                )
    _assign_dimensions(tree)
    for node, ids in netcdf_ids.items():
        if len(ids) == len(node.shape or ()) > 1:  # a coordinate variable with further dimensions
            node.dimensions = tuple(paths_by_netcdf_id.get(int(netcdf_id), "") for netcdf_id in ids)


def _assign_dimensions(tree: FileTree) -> None:
    """Set the `dimensions` of the scales in `tree`, and of the arrays that they are attached to.

    The scales of one axis are one dimension, which has the path of the first.
    """
    first_paths: dict[str, str] = {}
    nodes = [node for node in tree.nodes.values() if node.scale_paths or node.is_scale]
    fitting_paths = {
        node: [
            [path for path in paths if _fits_axis(tree.nodes[path], node, axis)]
            for axis, paths in enumerate(node.scale_paths or [(node.path,)])
        ]
        for node in nodes
    }
    for node in sorted(nodes, key=lambda node: node.is_scale):
        for paths in filter(None, fitting_paths[node]):
            first_path = next((first_paths[path] for path in paths if path in first_paths), paths[0])
            first_paths |= {path: first_path for path in paths if path not in first_paths}
    for node in nodes:
        dimensions = [first_paths[paths[0]] if paths else "" for paths in fitting_paths[node]]
        node.dimensions = (*dimensions, *[""] * (len(node.shape or ()) - len(dimensions)))


def _fits_axis(scale: TreeNode, node: TreeNode, axis: int) -> bool:
    """Return True if `scale` has the length of `axis` of `node`, or if netCDF may have extended them separately."""
    if not (scale.shape and node.shape):
        return False
    return scale.shape[0] == node.shape[axis] or (0 in scale.unlimited_axes and axis in node.unlimited_axes)
