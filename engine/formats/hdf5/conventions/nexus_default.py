"""NeXus: finds the default signal by following the root through an NXentry to an NXdata group."""

import h5py

from slabcut.engine.formats.hdf5.conventions.node import Node

_MAX_DEFAULT_DEPTH = 16


def find_main_paths(group: Node) -> list[str]:
    """Return the signal paths of the default NXdata group below `group`, or else of every candidate NXdata group."""
    return [signal for data_group in find_data_groups(group) for signal in _list_signal_paths(data_group)]


def find_data_groups(group: Node) -> list[Node]:
    """Return the group that the `default` attributes lead to from `group`, or else every candidate NXdata group."""
    group = _resolve_default_group(group)
    if group.get_string("NX_class") in ("", "NXroot") and not group.get_string("signal"):
        return [
            data_group
            for entry in _list_groups_by_class(group, "NXentry")
            for data_group in _list_entry_data_groups(_resolve_default_group(entry))
        ]
    return _list_entry_data_groups(group)


def _resolve_default_group(group: Node) -> Node:
    """Follow the `default` attributes from `group`, at most `_MAX_DEFAULT_DEPTH` times, and return the last group."""
    for _ in range(_MAX_DEFAULT_DEPTH):
        default = group.open_member(group.get_string("default"))
        if default is None or not default.is_group:
            break
        group = default
    return group


def _list_entry_data_groups(group: Node) -> list[Node]:
    """Return the NXdata members of `group` if it is an NXentry or NXsubentry, and otherwise `group` itself."""
    is_entry = group.get_string("NX_class") in ("NXentry", "NXsubentry")
    return _list_groups_by_class(group, "NXdata") if is_entry else [group]


def _list_groups_by_class(group: Node, nexus_class: str) -> list[Node]:
    """Return the member groups of `group` whose `NX_class` attribute is `nexus_class`."""
    return [member for member in group.open_members(h5py.h5g.GROUP) if member.get_string("NX_class") == nexus_class]


def _list_signal_paths(data_group: Node) -> list[str]:
    """Return the path in the `signal` attribute of `data_group`, or else those of its fields with `signal=1`."""
    if data_group.has_link(signal := data_group.get_string("signal")):
        return [data_group.get_member_path(signal)]
    return [field.path for field in data_group.open_members(h5py.h5g.DATASET) if field.get_string("signal") == "1"]
