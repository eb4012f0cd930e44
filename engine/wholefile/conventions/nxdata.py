"""NeXus: the signals and axes of NXdata groups."""

import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.arrays import apply_array_steps, apply_role, create_values_expression
from slabcut.engine.wholefile.conventions.base import list_arrays, read_field
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_INDICES_SUFFIX = "_indices"
_UNNAMED_AXIS = "."


class DataGroup(NamedTuple):
    """An NXdata group whose signal is readable. `fields` are its arrays by name."""

    path: str
    signal_name: str
    fields: dict[str, TreeNode]
    axis_names: list[str]
    """The default coordinates of each axis of the signal, or "."."""
    axes_by_name: dict[str, list[int]]
    """The axes of the signal that each coordinate spans. Its field may be missing."""

    @property
    def signal(self) -> TreeNode:
        return self.fields[self.signal_name]


def get_class(tree: FileTree, path: str) -> str:
    """Return the NeXus class of the group `path`, or ""."""
    return tree.get_string(path, "NX_class")


def read_axis_names(tree: FileTree, path: str) -> list[str]:
    """Return the names in the `axes` attribute of `path`. Old files join them with colons or commas."""
    names = tree.get_strings(path, "axes")
    names = re.split("[:,]", names[0].strip("[]")) if len(names) == 1 else names
    return [name.strip() or _UNNAMED_AXIS for name in names]


def iter_data_groups(tree: FileTree) -> Iterator[DataGroup]:
    """Yield each NXdata group of `tree` that has a readable signal."""
    for node in tree.nodes.values():
        if node.kind == "group" and get_class(tree, node.path) == "NXdata":
            fields = list_arrays(tree, node.path)
            names = [tree.get_string(node.path, "signal")]
            names += (name for name, field in fields.items() if tree.get_string(field.path, "signal") == "1")
            # An Eiger's `signal` may name `data` although the group has only the parts, which the output joins.
            is_signal_absent = not names[0] or f"{node.path.rstrip('/')}/{names[0]}" not in tree.nodes
            names += (name for name, field in fields.items() if is_signal_absent and field.path == tree.main_path)
            if name := next((name for name in names if name in fields and fields[name].shape), ""):
                yield _read_data_group(tree, node.path, name, fields)


def _read_data_group(tree: FileTree, path: str, signal_name: str, fields: dict[str, TreeNode]) -> DataGroup:
    """Return the NXdata group `path`, whose arrays are `fields` and whose signal is `signal_name`."""
    shape = fields[signal_name].shape or ()
    names = read_axis_names(tree, path) or read_axis_names(tree, fields[signal_name].path)
    axes_by_name = {name: [axis] for axis, name in enumerate(names[: len(shape)]) if name != _UNNAMED_AXIS}
    for name, field in fields.items():
        # Writers count the legacy `axis` from either end, so only the length is trusted.
        if len(field.shape or ()) == 1 and tree.get_string(field.path, "axis").isdecimal() and name not in names:
            axes = [axis for axis, size in enumerate(shape) if field.shape in ((size,), (size + 1,))]
            axes_by_name |= {name: axes} if len(axes) == 1 else {}
    for attribute in tree.read_attributes(path):
        if attribute.endswith(_INDICES_SUFFIX):
            texts = [text for item in tree.get_strings(path, attribute) for text in re.findall(r"[0-9]{1,9}", item)]
            if texts and all(int(text) < len(shape) for text in texts):
                axes_by_name[attribute.removesuffix(_INDICES_SUFFIX)] = list(map(int, texts))
    if len(names) != len(shape):
        named_axes = {axes_by_name[name][0]: name for name in names if name in axes_by_name}
        names = [named_axes.get(axis, _UNNAMED_AXIS) for axis in range(len(shape))]
    return DataGroup(path, signal_name, fields, names, axes_by_name)


def link_data_groups(graph: DimensionGraph) -> None:
    """Share the axes of each signal with its coordinates, auxiliary signals, uncertainties and masks."""
    tree = graph.tree
    for group in iter_data_groups(tree):
        signal, dimensions = group.signal, graph.get_dimensions(group.signal.path)
        graph.share(signal.path, (), is_complete=False)
        for name, axes in group.axes_by_name.items():
            if (field := group.fields.get(name)) and field is not signal and len(field.shape or ()) == len(axes):
                is_edges = _has_bin_edges(group, name)
                graph.share(field.path, [dimensions[axis] for axis in axes], is_complete=is_edges)
                graph.set_role(field.path, "coordinate")
                graph.add_companion(signal.path, field.path)
        signal_names = ["errors", *tree.get_strings(group.path, "auxiliary_signals")]
        for name, field in group.fields.items():
            base_name = re.sub(r"_(errors|mask|scaling_factor|offset)$", "", name)
            base = signal if name in signal_names else group.fields.get(base_name)
            if base and base is not field and base.shape == field.shape:
                graph.share(field.path, graph.get_dimensions(base.path), is_complete=False)
                graph.add_companion(base.path, field.path)
                if name.endswith(("_scaling_factor", "_offset")):
                    graph.set_role(field.path, "coordinate")


def _has_bin_edges(group: DataGroup, name: str) -> bool:
    """Return True if the coordinate `name` of `group` is 1-D, with one more value than the axis that it spans."""
    axes, shape = group.axes_by_name[name], group.signal.shape or ()
    return name in group.fields and len(axes) == 1 and group.fields[name].shape == (shape[axes[0]] + 1,)


def update_data_groups(plan: FilePlan) -> None:
    """Cut bin edges, drop reduced uncertainties, and make each NXdata group's attributes describe the output."""
    for group in iter_data_groups(plan.tree):
        if not plan.is_written(group.path):
            continue
        for name, field in group.fields.items():
            is_uncertainty = name == "errors" or name.endswith("_errors")
            if is_uncertainty and plan.entries[field.path].method and field.path != plan.main_path:
                plan.drop(field.path, "uncertainties cannot be reduced like their values")
            elif name in group.axes_by_name and _has_bin_edges(group, name) and plan.is_written(group.signal.path):
                _cut_bin_edges(plan, group, name)
        _update_group_attributes(plan, group)
    for entry in plan.written_entries:
        if len(entry.kept_axes) < len(entry.node.shape or ()):
            names, rank = read_axis_names(plan.tree, entry.path), len(entry.node.shape or ())
            if len(names) == rank:
                plan.set_attribute(entry.path, "axes", ":".join(names[axis] for axis in entry.kept_axes) or None)
            if plan.tree.get_string(entry.path, "interpretation") and entry.kept_axes[-2:] != (rank - 2, rank - 1):
                plan.drop_attribute(entry.path, "interpretation")


def _cut_bin_edges(plan: FilePlan, group: DataGroup, name: str) -> None:
    """Give the bin edges `name` of `group` the edges of the output's bins, or their centers if there are gaps."""
    field = group.fields[name]
    mapping = plan.get_axis_cut(group.signal.path, group.axes_by_name[name][0])
    if (
        not mapping.is_changed
        or plan.entries[field.path].action != "copy"
        or (edges := read_field(plan, field)) is None
    ):
        return
    steps = [step._replace(arguments={0: step.arguments[group.axes_by_name[name][0]]}) for step in mapping.steps]
    has_gaps = any(step.op == "select" and getattr(step.arguments[0], "step", 0) not in (1, -1) for step in steps)
    if mapping.scale is None or has_gaps or mapping.is_removed:
        centers = create_values_expression((edges[:-1] + edges[1:]) / 2)
        plan.set_expression(field.path, apply_array_steps(centers, apply_role(steps, "coordinate")), "bin centers")
    else:
        positions = mapping.origin + mapping.scale * np.arange(mapping.size + 1)
        values = np.interp(positions, np.arange(len(edges)), edges)
        is_exact = np.array_equal(positions, positions.round())
        plan.set_values(field.path, values.astype(field.dtype) if is_exact else values, "bin edges")


def _update_group_attributes(plan: FilePlan, group: DataGroup) -> None:
    """Update the attributes of `group` that name its fields or number the axes of its signal."""
    tree, path, signal_entry = plan.tree, group.path, plan.entries[group.signal.path]

    def is_dropped(name: str) -> bool:
        """Return True if the group's member `name` is readable in the source, and absent from the output."""
        field = group.fields.get(name)
        return bool(field and not (plan.is_written(field.path) and plan.is_written(f"{path.rstrip('/')}/{name}")))

    kept_axes = list(signal_entry.kept_axes)
    for name, axes in group.axes_by_name.items():
        if (attribute := name + _INDICES_SUFFIX) in tree.read_attributes(path):
            new_axes = [kept_axes.index(axis) for axis in axes if axis in kept_axes and not is_dropped(name)]
            if new_axes != axes:
                plan.set_attribute(path, attribute, np.array(new_axes, np.int32) if new_axes else None)
    # Readers fail on a default axis that is a broken link, so another coordinate of that axis takes its position.
    usable_names = [name for name in group.axes_by_name if name in group.fields and not is_dropped(name)]
    names = [
        next((name for name in usable_names if group.axes_by_name[name] == [axis]), _UNNAMED_AXIS)
        if group.axis_names[axis] not in usable_names
        else group.axis_names[axis]
        for axis in kept_axes
    ]
    old_names = read_axis_names(tree, path)
    if old_names and names != old_names and (signal_entry.action == "cut" or any(map(is_dropped, old_names))):
        plan.set_attribute(path, "axes", _to_text_array(names))
    if any(map(is_dropped, auxiliary_names := tree.get_strings(path, "auxiliary_signals"))):
        plan.set_attribute(path, "auxiliary_signals", _to_text_array([*filterfalse(is_dropped, auxiliary_names)]))
    if is_dropped(group.signal_name):
        if tree.get_string(path, "signal"):
            plan.drop_attribute(path, "signal")
    elif group.signal.path == plan.main_path:
        _declare_default_plot(plan, group)


def _to_text_array(texts: list[str]) -> Any:
    """Return `texts` as an attribute value, or None if there are none."""
    return np.array(texts, np.dtype("O", metadata={"vlen": str})) if texts else None


def _declare_default_plot(plan: FilePlan, group: DataGroup) -> None:
    """Add the `signal` and `default` attributes that lead from the root to `group`, wherever the source has none.

    A `signal` that names no member of the group is replaced, and so is a `default` that leads to a broken signal.
    """
    tree, node = plan.tree, plan.tree.nodes[group.path]
    if tree.get_string(group.path, "signal") != group.signal_name and not tree.get_string(group.signal.path, "signal"):
        plan.set_attribute(group.path, "signal", group.signal_name)
    while node.path != "/" and (node.parent_path == "/" or get_class(tree, node.parent_path) == "NXentry"):
        name = tree.get_string(node.parent_path, "default")
        default = tree.resolve(name, node.parent_path) if name else None
        signal_name = tree.get_string(default.path, "signal") if default else ""
        if not (default and plan.is_written(default.path) and tree.resolve(signal_name, default.path)):
            plan.set_attribute(node.parent_path, "default", node.name)
        node = tree.nodes[node.parent_path]
