"""robomimic and robosuite: many episodes of unequal length in one file."""

import re

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import decode_text, escape_text, get_natural_sort_key
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays, update_number_attribute
from slabcut.engine.wholefile.conventions.episodes import share_cameras, share_frames
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_DEMO_PATTERN = re.compile(r"demo_[0-9]+")
_MAX_CHANNEL_COUNT = 4


def _find_demos(tree: FileTree) -> dict[str, TreeNode]:
    """Return, by the path of each demo group in natural order, the array that defines its length."""
    groups = (group for group in tree.list_children("/data") if _DEMO_PATTERN.fullmatch(group.name))
    paths = sorted((group.path for group in groups), key=get_natural_sort_key)
    arrays = {path: tree.find_array("actions", path) or tree.find_array("states", path) for path in paths}
    return {path: array for path, array in arrays.items() if array and array.shape}


def _is_camera(node: TreeNode) -> bool:
    """Return True if `node` is an observation with the axes FHWC."""
    return node.parent_path.endswith("obs") and len(shape := node.shape or ()) == 4 and shape[3] <= _MAX_CHANNEL_COUNT


def link_demos(graph: DimensionGraph) -> None:
    """Give each demo its own frame axis, and share the image axes among the cameras of all demos.

    The recipe is resolved on every demo, unless the user named a dataset of one, and did not ask for all.
    """
    tree, image_dimensions = graph.tree, dict[tuple[int, ...], tuple[Dimension, ...]]()
    leaders_by_demo = {}
    for demo_path, actions in _find_demos(tree).items():
        arrays = share_frames(graph, actions, tree.iter_descendants(demo_path))
        cameras = list(filter(_is_camera, arrays))
        cameras.sort(key=lambda node: (node.parent_path.endswith("next_obs"), -(node.shape or ())[-1]))
        leaders_by_demo[demo_path] = share_cameras(graph, cameras, image_dimensions) or [actions.path]
        if dones := tree.find_array("dones", demo_path):
            graph.set_role(dones.path, "mask")
    if graph.cuts_all_demos or not tree.is_main_named:
        graph.episode_paths = set(leaders_by_demo)
    if tree.is_main_named and graph.cuts_all_demos and leaders_by_demo:
        _add_counterparts(graph, leaders_by_demo)
    elif not tree.is_main_named:
        for path in (path for leaders in leaders_by_demo.values() for path in leaders):
            graph.add_peer(path)
        graph.main_path = next(iter(graph.peers)) if leaders_by_demo else graph.main_path
    elif graph.main_path and _is_camera(tree.nodes[graph.main_path]):
        main_shape = graph.get_shape(graph.main_path)
        for path in leaders_by_demo.get("/".join(graph.main_path.split("/")[:3]), ()):
            if len(shape := graph.get_shape(path)) == 4 and shape[1:3] != main_shape[1:3]:
                graph.add_peer(path)


def _add_counterparts(graph: DimensionGraph, leaders_by_demo: dict[str, list[str]]) -> None:
    """Add the main array's namesake in each demo as a peer. If it is a camera, add `leaders_by_demo` after those."""
    main = graph.tree.nodes[graph.main_path]
    relative_path = "/".join(main.path.split("/")[3:])
    for demo_path in leaders_by_demo:
        if not (relative_path and (counterpart := graph.tree.find_array(relative_path, demo_path))):
            raise SlabcutError(escape_text(f"{demo_path} has no dataset like {main.path}, so it cannot be cut alike."))
        graph.add_peer(counterpart.path)
    for path in (path for leaders in leaders_by_demo.values() for path in leaders if _is_camera(main)):
        graph.add_peer(path)


def update_demos(plan: FilePlan) -> None:
    """Update `num_samples` and `total`, and remove the dropped demos from the lists in /mask."""
    tree, total = plan.tree, 0
    if not (demos := _find_demos(tree)):
        return
    for demo_path, actions in demos.items():
        if plan.is_written(demo_path):
            entries = (plan.entries[node.path] for node in tree.iter_descendants(demo_path) if node.shape)
            frame_axis = plan.graph.get_dimensions(actions.path)[0]
            arrays = [entry for entry in entries if entry.action != "drop"]
            linked_paths = [entry.path for entry in arrays if plan.graph.get_dimensions(entry.path)[0] == frame_axis]
            mapping = plan.get_axis_cut(next(iter(linked_paths), actions.path), 0)
            update_number_attribute(plan, demo_path, "num_samples", mapping.size)
            total += mapping.size
            if not mapping.size and mapping.source_size:
                plan.notes.append(f"The cut leaves no frame of {escape_text(demo_path)}.")
    update_number_attribute(plan, "/data", "total", total)
    dropped_names = {path.rpartition("/")[2] for path in demos if not plan.is_written(path)}
    for demo_list in list_arrays(tree, "/mask").values() if dropped_names else ():
        if len(demo_list.shape or ()) == 1 and plan.is_written(demo_list.path):
            names = plan.read_source_values(demo_list.path)
            is_kept = np.array([decode_text(name) not in dropped_names for name in names], bool)
            if not is_kept.all():
                plan.set_values(demo_list.path, names[is_kept], "without the dropped demos")
