"""Finds, in a dimension graph, the labels, cameras and per-frame arrays that can be displayed with one array."""

import posixpath

from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.model.links import AxisMap, RelatedArray, can_plot_curves, covers_image, match_label_axes
from slabcut.engine.sources.tree import TreeNode
from slabcut.engine.wholefile.dimensions import DimensionGraph

_EPISODE_CONVENTIONS = ("ALOHA", "robomimic")
_DEFAULT_CURVE_NAMES = ("action", "actions", "qpos", "states")
_MAX_DEFAULT_CAMERA_COUNT = 5
_MIN_CAMERA_EXTENT = 5


def find_related_arrays(
    graph: DimensionGraph, path: str, image_axes: ImageAxes, frame_axis: int | None
) -> list[RelatedArray]:
    """Return the arrays of `graph` that can be linked to the array `path`, the nearest in the hierarchy first.

    `image_axes` and `frame_axis` are axes of `path`. The defaults are the nearest labels and, in a robot episode, the
    cameras of one group, the actions and the states.
    """
    nodes = [
        node
        for node in graph.tree.nodes.values()
        if node.shape and node.path != path and node.dtype is not None and graph.roles.get(node.path) != "coordinate"
    ]
    nodes.sort(key=lambda node: -len(posixpath.commonpath([path, node.path])))
    related = _find_labels(graph, path, image_axes, nodes)
    if frame_axis is not None and graph.origins.get(path) in _EPISODE_CONVENTIONS:
        frames = graph.get_dimensions(path)[frame_axis]
        nodes = [node for node in nodes if graph.get_dimensions(node.path)[0] == frames]
        related += _find_cameras(graph, path, frame_axis, nodes) + _find_curves(graph, frame_axis, nodes)
    return related


def _find_labels(graph: DimensionGraph, path: str, image_axes: ImageAxes, nodes: list[TreeNode]) -> list[RelatedArray]:
    """Return those of `nodes` that are labels or masks for `image_axes` of the array `path`."""
    dimensions, shape, labels = graph.get_dimensions(path), graph.get_shape(path), list[RelatedArray]()
    needs_default = graph.roles.get(path) not in ("label", "mask")
    for node in nodes:
        if (role := graph.roles.get(node.path)) not in ("label", "mask"):
            continue
        label_shape = graph.get_shape(node.path)
        shared_axes = tuple(
            dimensions.index(dimension) if dimension in dimensions else None
            for dimension in graph.get_dimensions(node.path)
        )
        is_shared = covers_image(shared_axes, image_axes, label_shape)
        if axes := shared_axes if is_shared else match_label_axes(shape, image_axes, label_shape):
            # Equal shapes in different groups may be different samples.
            is_default = (
                needs_default and role == "label" and (is_shared or node.parent_path == posixpath.dirname(path))
            )
            labels.append(RelatedArray(node.path, "labels", axes, is_default))
            needs_default &= not is_default
    return labels


def _map_first_axis(graph: DimensionGraph, node: TreeNode, frame_axis: int) -> AxisMap:
    """Return the axis map in which only the first axis of `node` in `graph` follows an axis, namely `frame_axis`."""
    return frame_axis, *[None] * (len(graph.get_shape(node.path)) - 1)


def _is_camera(graph: DimensionGraph, path: str) -> bool:
    """Return True if each frame of the array `path` in `graph` is an image, and not a small matrix such as a pose."""
    shape = graph.get_shape(path)
    return len(shape) in (3, 4) and min(shape[1:3]) >= _MIN_CAMERA_EXTENT


def _find_cameras(graph: DimensionGraph, path: str, frame_axis: int, nodes: list[TreeNode]) -> list[RelatedArray]:
    """Return the cameras among `nodes`, which share `frame_axis` of the array `path`."""
    cameras = [node for node in nodes if _is_camera(graph, node.path)]
    groups = sorted((node.parent_path for node in cameras), key=lambda group: group.endswith("next_obs"))
    group_path = posixpath.dirname(path) if _is_camera(graph, path) else next(iter(groups), "")
    defaults = [node for node in cameras if node.parent_path == group_path][:_MAX_DEFAULT_CAMERA_COUNT]
    return [
        RelatedArray(node.path, "camera", _map_first_axis(graph, node, frame_axis), node in defaults)
        for node in cameras
    ]


def _find_curves(graph: DimensionGraph, frame_axis: int, nodes: list[TreeNode]) -> list[RelatedArray]:
    """Return those of `nodes` that have a few real numbers for each index on `frame_axis`, by name."""
    return [
        RelatedArray(node.path, "curves", _map_first_axis(graph, node, frame_axis), node.name in _DEFAULT_CURVE_NAMES)
        for node in sorted(nodes, key=lambda node: (node.name not in _DEFAULT_CURVE_NAMES, node.path))
        if node.dtype is not None and node.dtype.kind in "biuf" and can_plot_curves(graph.get_shape(node.path))
    ]
