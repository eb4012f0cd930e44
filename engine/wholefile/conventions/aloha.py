"""ALOHA: one episode in each file, with raw or JPEG cameras."""

from functools import partial

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays
from slabcut.engine.wholefile.conventions.episodes import share_cameras, share_frames
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.image_rows import detect_image_rows, encode_image_rows
from slabcut.engine.wholefile.plan import FilePlan

_IMAGES_PATH, _LENGTHS_PATH = "/observations/images", "/compress_len"
_MATCHED_FRAME_COUNT = 8


def _find_actions(tree: FileTree) -> TreeNode | None:
    """Return the actions if `tree` is an ALOHA episode, or else None."""
    actions = tree.find_array("/action")
    return actions if actions and actions.shape and tree.find_array("/observations/qpos") else None


def link_episode(graph: DimensionGraph) -> None:
    """Share the frame axis among all per-frame arrays, and the image axes among the cameras."""
    tree = graph.tree
    if (actions := _find_actions(tree)) is None:
        return
    lengths = tree.find_array(_LENGTHS_PATH)
    arrays = set(share_frames(graph, actions, (node for node in tree.nodes.values() if node is not lengths)))
    if lengths:
        graph.share(lengths.path, [None, graph.get_dimensions(actions.path)[0]])
    cameras = [
        node
        for node in list_arrays(tree, _IMAGES_PATH).values()
        if node in arrays and (len(node.shape or ()) >= 3 or detect_image_rows(graph, node.path))
    ]
    leaders = share_cameras(graph, sorted(cameras, key=lambda node: -len(graph.get_shape(node.path))), {})
    if not tree.is_main_named:
        graph.main_path = next(iter(leaders), actions.path)
    if graph.main_path in (camera.path for camera in cameras):
        for path in leaders:
            if graph.get_shape(path)[1:3] != graph.get_shape(graph.main_path)[1:3]:
                graph.add_peer(path)
    for camera in cameras if lengths else ():
        graph.add_companion(camera.path, _LENGTHS_PATH)


def update_episode(plan: FilePlan) -> None:
    """Keep `compress` and `compress_len` true after JPEG cameras are decoded, encoded again or dropped."""
    if _find_actions(plan.tree) is None:
        return
    paths = [node.path for node in list_arrays(plan.tree, _IMAGES_PATH).values() if node.path in plan.graph.image_rows]
    written_paths = list(filter(plan.is_written, paths))
    lengths = plan.tree.find_array(_LENGTHS_PATH)
    decoded_paths = [path for path in written_paths if not plan.entries[path].is_selection]
    if decoded_paths and plan.jpeg_quality is None:
        _write_decoded_cameras(plan, written_paths)
    elif lengths and plan.is_written(lengths.path) and len(lengths.shape or ()) == 2 and paths:
        if not written_paths:
            plan.drop(lengths.path, "its cameras are dropped")
        elif decoded_paths or len(written_paths) < len(paths):
            _update_lengths(plan, lengths, _order_cameras(plan, lengths, paths))


def _write_decoded_cameras(plan: FilePlan, paths: list[str]) -> None:
    """Make the JPEG cameras `paths` raw, with the channel order that the episode's loader gets from OpenCV."""
    for path in paths:
        entry = plan.entries[path]
        entry.is_selection = False
        frames = plan.get_expression(path)
        if frames.layout.endswith("C"):
            frames = frames.crop([*[slice(None)] * (frames.ndim - 1), slice(None, None, -1)])
        plan.set_expression(path, frames, "decoded from JPEG, in OpenCV's channel order")
    plan.set_attribute("/", "compress", np.False_)
    if plan.is_written(_LENGTHS_PATH):
        plan.drop(_LENGTHS_PATH, "the cameras are no longer JPEG")


def _order_cameras(plan: FilePlan, lengths: TreeNode, paths: list[str]) -> list[str]:
    """Return the camera of each row of `lengths`, or "". Their order is not stored, so lengths are compared."""
    table = plan.read_source_values(lengths.path)[:, :_MATCHED_FRAME_COUNT].astype(float)
    differences = []
    for path in paths:
        expression = ArrayExpression.from_source(plan.tree.open_source(path)).crop([slice(table.shape[1])])
        rows = reader.read(expression, ExecutionContext("cpu"))
        actual = [len(bytes(row).rstrip(b"\0")) for row in rows]
        differences += [(np.abs(row - actual).sum(), row_index, path) for row_index, row in enumerate(table)]
    ordered_paths = [""] * len(table)
    for _, row_index, path in sorted(differences):
        if not ordered_paths[row_index] and path not in ordered_paths:
            ordered_paths[row_index] = path
    return ordered_paths


def _update_lengths(plan: FilePlan, lengths: TreeNode, ordered_paths: list[str]) -> None:
    """Give `lengths` a row for each written camera of `ordered_paths`, with the new lengths of re-encoded frames."""
    row_indices = [index for index, path in enumerate(ordered_paths) if not path or plan.is_written(path)]
    table = plan.read_values(lengths.path)[row_indices].astype(lengths.dtype)
    plan.set_values(lengths.path, table, "for the written cameras")
    for position, path in enumerate(ordered_paths[index] for index in row_indices):
        if path and not plan.entries[path].is_selection:
            encode_image_rows(plan, path, partial(table.__setitem__, position))
