"""Lists the objects in an HDF5 file, and finds its main data."""

import functools
import itertools
import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import MAX_SEARCHED_ENTRIES, create_main_data_error
from slabcut.engine.formats.hdf5.catalog.details import describe_entry
from slabcut.engine.formats.hdf5.conventions import find_declared_main_data, images, matlab, scales
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, translate_errors
from slabcut.engine.formats.hdf5.packed_attributes import is_packed
from slabcut.engine.formats.hdf5.paths import find_object
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formatting import escape_text, get_natural_sort_key
from slabcut.engine.model.nodes import MainDataset, NodeDetails, NodeInfo, choose_default_entry
from slabcut.engine.model.references import iter_search_paths, list_references

_MAX_AUXILIARY_FILTER_ENTRIES = 200


def list_member_paths(file: h5py.File, path: str) -> list[str]:
    """Return the paths of the members of the group at `path` in `file`, in natural sort order."""
    group = Node(find_object(file, path), path)
    return list(map(group.get_member_path, _list_member_names(group)))


def _list_member_names(group: Node) -> list[str]:
    """Return the member names of `group` in natural sort order. Raise `SlabcutError` if it cannot be listed."""
    with translate_errors(f"{escape_text(group.path)} cannot be listed"):
        return sorted(group.list_links(), key=get_natural_sort_key)


def read_entry(file: h5py.File, path: str) -> NodeInfo:
    """Return the entry at `path` in `file`, with `is_stack` set if a convention defines a stack for that group."""
    entry, node = _open_entry(file, path)
    if node is None or not node.is_group:
        return entry
    stacks = find_declared_main_data(node, only_stacks=True)[1]
    return replace(entry, is_stack=any(isinstance(stack, StackSpec) and stack.path == path for stack in stacks))


def get_header_entry(file: h5py.File, path: str) -> NodeInfo:
    """Return the entry at `path` without reading any attribute's value, so `is_stack` is never set."""
    return _open_entry(file, path)[0]


def _open_entry(file: h5py.File, path: str, group: Node | None = None) -> tuple[NodeInfo, Node | None]:
    """Return the entry at `path` in `file` and its node, which is None for a broken entry.

    `group` is the parent group, if it is open already.
    """
    parent_path, name = posixpath.split(path) if group is None else (group.path, path.rpartition("/")[2])
    try:
        group = group or Node(file).open_member(parent_path)
        # If `open_member` fails, `find_object` raises an error that gives the reason.
        node = (group and group.open_member(name)) or Node(find_object(file, path), path)
        if node.is_dataset:
            return NodeInfo(path, "dataset", node.stored_shape, node.dtype), node
        return NodeInfo(path, "group" if node.is_group else "type"), node
    except SlabcutError as error:
        return NodeInfo(path, "broken", note=str(error)), None
    except H5_ERRORS as error:
        return _create_broken_entry(path, error), None


def _create_broken_entry(path: str, error: Exception) -> NodeInfo:
    """Return an entry of the kind "broken" for `path`, with `error` in its note."""
    return NodeInfo(path, "broken", note=escape_text(f"It cannot be read: {error}."))


def iter_entries(file: h5py.File, path: str = "/") -> Iterator[NodeInfo]:
    """Yield the entries at and below `path`, depth first. A group that has several links is entered once."""
    return (entry for entry, _ in _iter_entries_with_nodes(file, path, include_duplicates=True))


def _iter_entries_with_nodes(
    file: h5py.File, path: str, *, include_duplicates: bool, limit: int | None = None
) -> Iterator[tuple[NodeInfo, Node | None]]:
    """Yield each entry at and below `path`, depth first, with its open node, which is None for a broken entry.

    A group with several links is entered once. Without `include_duplicates`, further links to an object are skipped.
    At most `limit` links are opened, including the skipped ones.
    """
    visited_paths: dict[tuple[bytes, object], str] = {}
    get_real_path = functools.cache(os.path.realpath)
    pending: list[tuple[str, Node | None]] = [(path, None)]
    for _ in itertools.islice(itertools.count(), limit):
        if not pending:
            return
        entry, node = _open_entry(file, *pending.pop())
        if node and (node.is_group or (node.is_dataset and not include_duplicates)):
            try:  # keyed by file name, because a linked file gets a new file number each time it is opened
                key = (get_real_path(h5py.h5f.get_name(node.id)), h5py.h5g.get_objinfo(node.id).objno)
            except H5_ERRORS as error:
                yield _create_broken_entry(entry.path, error), None
                continue
            if key in visited_paths:
                if include_duplicates:
                    yield NodeInfo(entry.path, "group", note=f"same as {escape_text(visited_paths[key])}"), node
                continue
            visited_paths[key] = entry.path
        yield entry, node
        if node and node.is_group:
            pending += ((node.get_member_path(name), node) for name in reversed(_list_member_names(node)))


def iter_details(file: h5py.File, path: str, *, detailed: bool) -> Iterator[NodeDetails]:
    """Yield the details of each entry at and below `path`, with attributes and coordinates if `detailed` is True."""
    return (
        describe_entry(entry, node, detailed=detailed)
        for entry, node in _iter_entries_with_nodes(file, path, include_duplicates=True)
    )


def read_details(file: h5py.File, entry: NodeInfo) -> NodeDetails:
    """Return all details of `entry`. For a group, they include the main dataset that a convention declares."""
    details = describe_entry(entry, _open_entry(file, entry.path)[1], detailed=True)
    if entry.kind != "group":
        return details
    return replace(details, main_dataset=describe_main_data(file, entry.path, search=False))


def _find_numeric_candidates(file: h5py.File, path: str, limit: int | None, max_count: int) -> list[NodeInfo]:
    """Return up to `max_count` numeric datasets below `path` that could be its main dataset, largest first.

    Only the first `limit` entries are searched, or all if `limit` is None. Auxiliary datasets, such as coordinates or
    the size tables of a packed sequence, are left out of short lists.
    """
    entries = (entry for entry, _ in _iter_entries_with_nodes(file, path, include_duplicates=False, limit=limit))
    numeric_entries = list(itertools.islice((entry for entry in entries if entry.is_numeric), max_count))
    byte_entries = (entry for entry in numeric_entries if entry.dtype == np.uint8)
    if len(numeric_entries) <= 3:
        packed_entries = [entry for entry in byte_entries if is_packed(find_object(file, entry.path))]
        if len(packed_entries) == 1:
            return packed_entries  # the other datasets are its offsets and sizes
    # This lets an export or a netCDF file be opened without a dataset path.
    if 1 < len(numeric_entries) <= _MAX_AUXILIARY_FILTER_ENTRIES:
        numeric_entries = _exclude_auxiliary_entries(file, numeric_entries) or numeric_entries
    return sorted(numeric_entries, key=lambda entry: -entry.nbytes)


def _exclude_auxiliary_entries(file: h5py.File, entries: list[NodeInfo]) -> list[NodeInfo]:
    """Return `entries` without coordinates, palettes and other datasets that only describe other data."""
    auxiliary_paths = set()
    try:
        for node in filter(None, (Node(file).open_member(entry.path) for entry in entries)):
            for reference in list_references(node):
                auxiliary_paths |= set(iter_search_paths(reference, node.path)) - {node.path}
            if scales.is_scale(node) or images.is_palette(node) or matlab.is_internal_dataset(node):
                auxiliary_paths.add(node.path)
    except H5_ERRORS:
        return entries
    return [entry for entry in entries if entry.path not in auxiliary_paths]


def _find_main_candidates(
    file: h5py.File, path: str, limit: int | None = None, max_count: int = MAX_SEARCHED_ENTRIES
) -> tuple[str, list[NodeInfo] | list[StackSpec]]:
    """Return the convention that declares the main data of the group `path`, or "", and the candidates.

    Datasets are sorted largest first. Without a convention, at most `limit` entries are searched, for at most
    `max_count` candidates.
    """
    convention, declared_candidates = find_declared_main_data(Node(find_object(file, path), path))
    if stacks := [candidate for candidate in declared_candidates if isinstance(candidate, StackSpec)]:
        return convention, stacks
    # A broken link remains a candidate, so that the error names its missing file and no other dataset is chosen.
    entries = [_open_entry(file, candidate)[0] for candidate in declared_candidates if isinstance(candidate, str)]
    if usable_entries := [entry for entry in entries if entry.is_numeric or entry.kind == "broken"]:
        return convention, sorted(usable_entries, key=lambda entry: -entry.nbytes)
    return "", _find_numeric_candidates(file, path, limit, max_count)


def find_main_data(file: h5py.File, path: str = "/") -> str | StackSpec:
    """Return the dataset path or stack that a convention declares for the group `path`, else its only numeric dataset.

    Raise `SlabcutError`, listing the candidates, unless there is exactly one.
    """
    candidates = _find_main_candidates(file, path)[1]
    if len(candidates) == 1:
        return candidates[0] if isinstance(candidates[0], StackSpec) else candidates[0].path
    summaries = [(item.path, item.summary if isinstance(item, NodeInfo) else "stack") for item in candidates]
    raise create_main_data_error(Path(file.filename).name, path, summaries)


def resolve_group_path(file: h5py.File, path: str) -> str | None:
    """Return the path of the main dataset of the group `path`, `path` if that is a stack, or None for a non-group.

    Raise `SlabcutError` if `path` is missing, or the group does not have exactly one candidate.
    """
    if not isinstance(find_object(file, path), h5py.Group):
        return None
    main_data = find_main_data(file, path)
    return main_data if isinstance(main_data, str) else path


def find_default_entry(file: h5py.File, path: str = "/") -> NodeInfo:
    """Return the entry to display first for `path`: the entry itself, unless it is a group.

    For a group it is the first that exists of its main data, its largest numeric dataset, a dataset of variable-length
    byte rows, and the group itself. Images precede their labels, and a readable signal precedes a broken default.
    """
    entry = read_entry(file, path)
    if entry.kind != "group":
        return entry
    if candidates := _find_main_candidates(file, path, MAX_SEARCHED_ENTRIES)[1]:
        entries = [candidate for candidate in candidates if isinstance(candidate, NodeInfo)]
        if entries and entries[0].kind == "broken":
            entries = _find_sibling_signals(file, entries[0].path, path) or entries
        return read_entry(file, choose_default_entry(entries).path if entries else candidates[0].path)
    return next(filter(_may_contain_images, itertools.islice(iter_entries(file, path), MAX_SEARCHED_ENTRIES)), entry)


def _find_sibling_signals(file: h5py.File, signal_path: str, root_path: str) -> list[NodeInfo]:
    """Return the readable main datasets of the groups beside that of `signal_path` below `root_path`, largest first."""
    parent_path = posixpath.dirname(posixpath.dirname(signal_path))
    if len(parent_path) < len(root_path):
        return []
    groups = itertools.islice(
        Node(find_object(file, parent_path), parent_path).open_members(h5py.h5g.GROUP), MAX_SEARCHED_ENTRIES
    )
    paths = (path for group in groups for path in find_declared_main_data(group)[1] if isinstance(path, str))
    entries = (_open_entry(file, path)[0] for path in paths)
    return sorted((entry for entry in entries if entry.is_numeric), key=lambda entry: -entry.nbytes)


def _may_contain_images(entry: NodeInfo) -> bool:
    """Return True if `entry` is a 1-D dataset of variable-length byte rows, which may be JPEG or PNG files."""
    return entry.dtype is not None and len(entry.shape or ()) == 1 and h5py.check_vlen_dtype(entry.dtype) == np.uint8


def describe_main_data(file: h5py.File, path: str, *, search: bool) -> MainDataset | None:
    """Return the main dataset of the group `path`, or None unless there is exactly one candidate.

    If `search` is False, a convention must declare it.
    """
    if not search and not find_declared_main_data(Node(find_object(file, path), path))[1]:
        return None
    # A longer list is never filtered down to one candidate.
    convention, candidates = _find_main_candidates(file, path, max_count=_MAX_AUXILIARY_FILTER_ENTRIES + 1)
    if len(candidates) != 1:
        return None
    return MainDataset(candidates[0].path, convention or "the only data", isinstance(candidates[0], StackSpec))
