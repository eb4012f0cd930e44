"""What the conventions for robot episodes share: one frame axis, and cameras that are cut alike."""

from collections.abc import Iterable

from slabcut.engine.sources.tree import TreeNode
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph


def share_frames(graph: DimensionGraph, actions: TreeNode, nodes: Iterable[TreeNode]) -> list[TreeNode]:
    """Share the first axis of `actions` with each array of `nodes` whose first axis is as long. Return those arrays."""
    frame_dimension = graph.get_dimensions(actions.path)[0]
    arrays = dict.fromkeys(filter(None, (graph.tree.find_array(node.path) for node in nodes)))
    return [node for node in arrays if node.shape and not graph.share(node.path, [frame_dimension])]


def share_cameras(
    graph: DimensionGraph, cameras: list[TreeNode], image_dimensions: dict[tuple[int, ...], tuple[Dimension, ...]]
) -> list[str]:
    """Share the rows and columns of the `cameras` of equal size, and their channels if those are equal too.

    `image_dimensions` collects the dimensions by size, across calls. Return the first camera of each size.
    """
    leaders: dict[tuple[int, ...], str] = {}
    for camera in cameras:
        shape, dimensions = graph.get_shape(camera.path), graph.get_dimensions(camera.path)
        leaders.setdefault(shape[1:3], camera.path)
        for size in (shape[1:3], shape[1:]):
            graph.share(camera.path, [None, *image_dimensions.setdefault(size, dimensions[1 : 1 + len(size)])])
    return list(leaders.values())
