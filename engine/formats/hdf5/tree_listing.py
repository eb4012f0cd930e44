"""Lists every name in an HDF5 file and in the groups that it links to, with h5py's cheap low-level calls."""

import contextlib
import functools
import os
import posixpath
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, TooManyFilesError
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import find_linking_files, find_object
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.sources.tree import Link, TreeNode

MAX_NODE_COUNT = 1_000_000
MAX_DEPTH = 256


class TreeLister:
    """Creates the nodes of `file`. An object's canonical path is its first hard link, or else an external one."""

    def __init__(self, file: h5py.File, skipped_paths: set[str], listed_paths: Collection[str] | None = None) -> None:
        """Prepare to list `file`. `skipped_paths` are the parts of a stack, which become links and are not opened.

        Objects outside `listed_paths` are left out, unless that is None.
        """
        self._file, self._skipped_paths = file, skipped_paths
        self._listed_paths = listed_paths
        self._nodes: dict[str, TreeNode] = {}
        self._paths_by_key: dict[tuple[bytes, object], str] = {}
        self._pending_links: deque[TreeNode] = deque()
        self._get_real_path = functools.cache(os.path.realpath)
        self.external_paths: set[str] = set()
        """The canonical paths of the objects that are in other files."""
        self.linked_files: set[Path] = set()
        """The files that external links name, with every candidate for a missing one."""

    def list_nodes(self) -> dict[str, TreeNode]:
        """Return the nodes by path. The targets of the root file's soft links are left empty."""
        self._add_objects(h5py.h5g.open(self._file.id, b"/"), "/", None)
        while self._pending_links:  # last, since a link may lead back to an object that has a hard link
            node = self._pending_links.popleft()
            self.linked_files |= find_linking_files(self._file, node.path) - {get_file_path(self._file)}
            try:
                object_id = find_object(self._file, node.path).id
            except TooManyFilesError:
                raise
            except SlabcutError:
                continue
            self._add_objects(object_id, node.path, node.link)
        return self._nodes

    def _get_key(self, object_id: Any) -> tuple[bytes, object]:
        """Return the file and address of `object_id`. A linked file gets a new file number each time it is opened."""
        return self._get_real_path(h5py.h5f.get_name(object_id)), h5py.h5g.get_objinfo(object_id).objno

    def find_object_path(self, object_id: Any) -> str:
        """Return the canonical path of the low-level `object_id`, or "" if it was not listed."""
        return self._paths_by_key.get(self._get_key(object_id), "")

    def find_referenced_path(self, reference: h5py.Reference, owner_id: Any) -> str:
        """Return the canonical path for a `reference` that `owner_id` holds, or "" if it is null or dangling."""
        with contextlib.suppress(*H5_ERRORS):
            if reference and (object_id := h5py.h5r.dereference(reference, owner_id)):
                return self.find_object_path(object_id)
        return ""

    def _add_objects(self, first_id: Any, first_path: str, link: Link | None) -> None:
        """Add `first_id`, which `link` leads to at `first_path`, and all that its hard links reach, depth first."""
        is_external = link is not None
        pending = self._add_object(first_id, first_path, link, is_external)
        while pending:
            group_id, name, link_type, path = pending.pop()
            if self._listed_paths is not None and path not in self._listed_paths:
                continue
            if len(self._nodes) >= MAX_NODE_COUNT or path.count("/") > MAX_DEPTH:
                raise SlabcutError(
                    f"A whole file can have at most {MAX_NODE_COUNT:,} objects, nested {MAX_DEPTH} deep. "
                    f"{escape_text(get_file_path(self._file).name)} has more."
                )
            if path in self._skipped_paths:
                self._nodes[path] = TreeNode(path, "link")
            elif link_type == h5py.h5l.TYPE_HARD:
                try:
                    pending += self._add_object(h5py.h5o.open(group_id, name), path, None, is_external)
                except H5_ERRORS as error:
                    self._nodes[path] = TreeNode(path, "link", error=f"it cannot be read: {error}")
            elif link_type in (h5py.h5l.TYPE_SOFT, h5py.h5l.TYPE_EXTERNAL):
                self._nodes[path] = node = TreeNode(path, "link", link=_read_link(group_id, name, link_type))
                if is_external or link_type == h5py.h5l.TYPE_EXTERNAL:
                    self._pending_links.append(node)
            else:
                self._nodes[path] = TreeNode(path, "link")  # a user-defined link

    def _add_object(
        self, object_id: Any, path: str, link: Link | None, is_external: bool
    ) -> list[tuple[Any, bytes, int, str]]:
        """Add the node of `object_id` at `path`, or a link to its canonical path if it has been listed.

        For a new group, return its ID with the name, link type and path of each member, in reverse order.
        """
        if (canonical_path := self._paths_by_key.setdefault(self._get_key(object_id), path)) != path:
            self._nodes[path] = TreeNode(path, "link", link=link or Link("hard", canonical_path), target=canonical_path)
            return []
        if is_external:
            self.external_paths.add(path)
        names: list[bytes] = []
        if h5py.h5a.get_num_attrs(object_id):
            h5py.h5a.iterate(object_id, names.append, index_type=h5py.h5.INDEX_CRT_ORDER)
        self._nodes[path] = node = TreeNode(path, "type", link=link, attribute_names=list(map(decode_text, names)))
        if isinstance(object_id, h5py.h5d.DatasetID):
            _describe_array(node, object_id)
        elif isinstance(object_id, h5py.h5t.TypeID):
            with contextlib.suppress(*H5_ERRORS):  # NumPy lacks some types
                node.dtype = object_id.dtype
        elif isinstance(object_id, h5py.h5g.GroupID):
            node.kind = "group"
            members = reversed(_list_members(object_id))
            return [(object_id, name, kind, posixpath.join(path, decode_text(name))) for name, kind in members]
        return []


def _list_members(group_id: h5py.h5g.GroupID) -> list[tuple[bytes, int]]:
    """Return the name and link type of each member of `group_id`, in creation order if the group records that."""
    members: list[tuple[bytes, int]] = []
    is_ordered = group_id.get_create_plist().get_link_creation_order()
    index_type = h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME
    group_id.links.iterate(lambda name, info: members.append((name, info.type)), info=True, idx_type=index_type)
    return members


def _read_link(group_id: h5py.h5g.GroupID, name: bytes, link_type: int) -> Link:
    """Return the soft or external link `name` of `group_id`."""
    value = group_id.links.get_val(name)
    if link_type == h5py.h5l.TYPE_SOFT:
        return Link("soft", decode_text(value))
    return Link("external", decode_text(value[1]), os.fsdecode(value[0]))


def _describe_array(node: TreeNode, dataset_id: h5py.h5d.DatasetID) -> None:
    """Set the shape, type and storage fields of `node` from `dataset_id`. An array type adds axes, as in a source."""
    space = dataset_id.get_space()
    node.kind = "array"
    if dataset_id.get_offset() is None:  # not contiguous in this file
        properties = dataset_id.get_create_plist()
        node.is_indirect = properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count() > 0
    if space.get_simple_extent_type() != h5py.h5s.NULL:
        node.shape = space.shape
        limits = space.get_simple_extent_dims(True)
        node.unlimited_axes = tuple(axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED)
    with contextlib.suppress(TypeError, ValueError):  # NumPy has no equivalent, so libhdf5 alone can copy it
        dtype = dataset_id.dtype
        node.dtype, node.shape = dtype.base, None if node.shape is None else node.shape + dtype.shape
