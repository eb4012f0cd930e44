"""Expands a pattern such as `/frames/frame_*`, or a list such as `/a,/b`, to dataset paths."""

import fnmatch
import os
import re
from collections import deque
from collections.abc import Iterator
from functools import partial

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats import path_patterns
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, translate_errors
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import (
    encode_path,
    find_object,
    get_object_type,
    list_link_names,
)
from slabcut.engine.formats.path_patterns import RECURSIVE_WILDCARD, WILDCARD_PATTERN, validate_path_count
from slabcut.engine.formatting import escape_text, get_natural_sort_key

_MAX_OPENED_LINKED_FILES = 64


def is_pattern_or_list(file: h5py.File, path: str) -> bool:
    """Return True if `path` is a pattern or a list. A name that exists literally in `file` is neither."""
    return path_patterns.is_pattern_or_list(partial(has_link, file), path)


def normalize_dataset_path(file: h5py.File, path: str) -> str:
    """Return `path` without surrounding whitespace, unless `file` has a link with exactly that name."""
    return path_patterns.normalize_dataset_path(partial(has_link, file), path)


def find_matching_paths(file: h5py.File, text: str) -> list[str]:
    """Return the paths of the datasets that the path, pattern or list `text` names. Raise if an item names none.

    `*`, `?` and `[0-9]` work in any component, the component `**` matches zero or more groups, and matches are in
    natural order. Dangling links count, so that a missing file is not mistaken for a shorter sequence.
    """
    return path_patterns.find_matching_paths(
        partial(has_link, file), partial(expand_pattern, file), get_file_path(file).name, text
    )


def has_link(file: h5py.File, path: str) -> bool:
    """Return True if `file` has a link at `path`, or a dangling link at one of its ancestors."""
    parent_path = ""
    for name in filter(None, path.split("/")):
        try:
            if not file.id.links.exists(encode_path(f"{parent_path}/{name}")):
                return False
        except H5_ERRORS:
            return get_object_type(file.id, parent_path) is None
        parent_path += f"/{name}"
    return True


def expand_pattern(file: h5py.File, pattern: str) -> list[str]:
    """Return the paths of the datasets that match `pattern`, in natural order."""
    *group_patterns, dataset_pattern = filter(None, pattern.split("/"))
    if dataset_pattern == RECURSIVE_WILDCARD:
        group_patterns, dataset_pattern = [*group_patterns, RECURSIVE_WILDCARD], "*"
    group_paths = [""]
    for group_pattern in group_patterns:
        if group_pattern == RECURSIVE_WILDCARD:
            group_paths = _find_groups_recursively(file, group_paths, dataset_pattern)
        else:
            group_paths = [
                path
                for group_path in group_paths
                for path in _iter_matching_members(file, group_path, group_pattern, h5py.h5g.GROUP)
            ]
        validate_path_count(group_paths, pattern)
    matched_paths: list[str] = []
    for group_path in group_paths:
        matched_paths += _iter_matching_members(file, group_path, dataset_pattern, h5py.h5g.DATASET)
        validate_path_count(matched_paths, pattern)
    if RECURSIVE_WILDCARD in group_patterns:
        return sorted(set(matched_paths), key=lambda path: (list(map(get_natural_sort_key, path.split("/"))), path))
    return matched_paths


def _find_groups_recursively(file: h5py.File, roots: list[str], dataset_pattern: str) -> list[str]:
    """Return the paths of `roots` and of all groups below them. Each occurs once, by hard links if possible.

    A dangling external link counts as a group, unless its name matches `dataset_pattern` and it counts as a dataset.
    """
    paths: list[str] = []
    visited: set[object] = set()
    hard_paths, linked_paths = deque(roots), deque[str]()
    while hard_paths or linked_paths:
        path = (hard_paths or linked_paths).popleft()
        if get_object_type(file.id, path or "/") is None:
            paths.append(path)
            continue
        with translate_errors(escape_text(f"{path or '/'} in {get_file_path(file).name} cannot be listed")):
            group = find_object(file, path or "/")
            # Not libhdf5's file number, which changes each time that a linked file is reopened.
            identity = (os.path.realpath(get_file_path(group)), h5py.h5o.get_info(group.id).addr)
            if identity in visited:
                continue
            visited.add(identity)
            paths.append(path)
            for name in _list_matching_names(group.id, "*"):
                kind, link_type = get_object_type(group.id, name), group.id.links.get_info(encode_path(name)).type
                is_missing_file = kind is None and link_type == h5py.h5l.TYPE_EXTERNAL
                if kind == h5py.h5g.GROUP or (is_missing_file and not fnmatch.fnmatchcase(name, dataset_pattern)):
                    (hard_paths if link_type == h5py.h5l.TYPE_HARD else linked_paths).append(f"{path}/{name}")
        validate_path_count(paths, RECURSIVE_WILDCARD)
    return paths


def _iter_matching_members(file: h5py.File, path: str, pattern: str, object_type: int) -> Iterator[str]:
    """Yield the paths of the members of the group `path` that match `pattern` and have `object_type` or dangle."""
    try:
        group = find_object(file, path or "/").id
    except SlabcutError:
        if WILDCARD_PATTERN.search(pattern):
            raise
        yield f"{path}/{pattern}"
        return
    with translate_errors(escape_text(f"{path or '/'} in {get_file_path(file).name} cannot be listed")):
        names = [pattern] if group.links.exists(encode_path(pattern)) else _list_matching_names(group, pattern)
    for name in names:
        # With many matches, an external link is assumed to be a dataset, since checking would open its file.
        skip_type_check = (
            object_type == h5py.h5g.DATASET
            and len(names) > _MAX_OPENED_LINKED_FILES
            and group.links.get_info(encode_path(name)).type == h5py.h5l.TYPE_EXTERNAL
        )
        if skip_type_check or get_object_type(group, name) in (object_type, None):
            yield f"{path}/{name}"


def _list_matching_names(group: h5py.h5g.GroupID, pattern: str) -> list[str]:
    """Return the link names in `group` that match `pattern`, in natural order."""
    return sorted(
        filter(re.compile(fnmatch.translate(pattern)).match, list_link_names(group)), key=get_natural_sort_key
    )
