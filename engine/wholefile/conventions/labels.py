"""HDF5's dimension labels, and images with their segmentations."""

import re

import numpy as np

from slabcut.engine.formatting import escape_text
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.nodes import LABEL_PATH_PATTERN
from slabcut.engine.sources.tree import TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_LABELS_ATTRIBUTE = "DIMENSION_LABELS"
_MASK_PATTERN = re.compile(r"(?i)(?:^|[/_])masks?(?:$|[/_0-9])")


def link_labeled_axes(graph: DimensionGraph) -> None:
    """Share the axes that have the same dimension label and length, unless a scale declares their dimension."""
    first_axes: dict[tuple[str, int], Dimension] = {}
    for node in graph.tree.nodes.values():
        labels = graph.tree.get_strings(node.path, _LABELS_ATTRIBUTE) if node.shape else []
        for axis, (label, size) in enumerate(zip(labels, node.shape or (), strict=False)):
            if label and labels.count(label) == 1:
                dimension = first_axes.setdefault((label, size), (node.path, axis))
                if (node.path, axis) not in graph.known_axes:
                    graph.share(node.path, [*[None] * axis, dimension], is_complete=False)


def update_axis_labels(plan: FilePlan) -> None:
    """Remove the dimension labels of the axes that the cut removes, and record a layout that only the recipe has."""
    _record_layout(plan)
    for entry in plan.written_entries:
        if len(entry.kept_axes) < len(entry.node.shape or ()):
            labels = plan.tree.get_attribute(entry.path, _LABELS_ATTRIBUTE)
            if getattr(labels, "shape", None) == (len(entry.node.shape or ()),):
                plan.set_attribute(
                    entry.path, _LABELS_ATTRIBUTE, labels[list(entry.kept_axes)] if entry.shape else None
                )


def _record_layout(plan: FilePlan) -> None:
    """Label the axes of the main array of `plan` with the recipe's layout, unless the source names any of them."""
    path, layout = plan.main_path, plan.get_main_layout()
    if not layout:
        return
    entry, metadata = plan.entries[path], plan.tree.open_source(path).metadata
    is_named = metadata.layout or entry.dimensions or _LABELS_ATTRIBUTE in plan.tree.read_attributes(path)
    if not is_named:
        labels = [letter.strip(UNKNOWN_LETTER) for letter in layout]
        plan.set_attribute(path, _LABELS_ATTRIBUTE, np.array(labels, np.dtype("O", metadata={"vlen": str})))


def link_segmentations(graph: DimensionGraph) -> None:
    """Give integer arrays the role that their names suggest, and share the axes of each "raw" with its labels."""
    tree = graph.tree
    for node in tree.nodes.values():
        if node.shape and node.dtype is not None and node.dtype.kind in "iu" and node.path not in graph.roles:
            if LABEL_PATH_PATTERN.search(node.path):
                graph.set_role(node.path, "label")
            elif _MASK_PATTERN.search(node.path):
                graph.set_role(node.path, "mask")
    for raw in tree.nodes.values():
        if raw.name == "raw" and len(raw.shape or ()) >= 2:
            arrays = list(list_arrays(tree, raw.parent_path).values())
            for group in tree.list_children(raw.parent_path):
                arrays += list_arrays(tree, group.path).values() if LABEL_PATH_PATTERN.search(group.name) else ()
            for array in arrays:
                is_linked = array is not raw and _is_annotation(array) and _share_image_axes(graph, raw, array)
                if is_linked and graph.main_path == array.path and not tree.is_main_named:
                    graph.main_path = raw.path


def report_projected_labels(plan: FilePlan) -> None:
    """Explain in `plan` that the mode of a projected label image can lose labels."""
    for entry in plan.written_entries:
        is_projected = any((step.op, step.method) == ("reduce", "mode") for step in entry.steps)
        if is_projected and plan.graph.roles.get(entry.path) == "label" and len(entry.shape or ()) >= 2:
            entry.reason = entry.reason or "the most frequent label, which may be the background"
            plan.notes.append(
                f"The labels {escape_text(entry.path)} are projected by their mode, so an object disappears where the "
                "background is more frequent. To keep it, export the labels alone, projected by their maximum."
            )


def _is_annotation(node: TreeNode) -> bool:
    """Return True if the path of `node` suggests labels or a mask."""
    return bool(LABEL_PATH_PATTERN.search(node.path) or _MASK_PATTERN.search(node.path))


def _share_image_axes(graph: DimensionGraph, raw: TreeNode, labels: TreeNode) -> bool:
    """Share the axes of `labels` with `raw`, and return True, if their shapes agree but for one axis of channels.

    If several axes could be that one, the layout of `raw` must name it.
    """
    assert raw.shape
    shape, dimensions, rank = labels.shape or (), graph.get_dimensions(raw.path), len(raw.shape)
    channel_axes = {
        axis for axis in (0, 1, max(0, rank - 3), rank - 1) if shape == raw.shape[:axis] + raw.shape[axis + 1 :]
    }
    if len(channel_axes) > 1:
        channel_axes &= {graph.tree.open_source(raw.path).metadata.layout.channel_index}
    if len(shape) < 2 or not (channel_axes or shape == raw.shape):
        return False
    graph.share(raw.path, (), is_complete=False)
    graph.share(labels.path, [dimension for axis, dimension in enumerate(dimensions) if axis not in channel_axes])
    return True
