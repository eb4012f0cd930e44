"""An HDF5 file as a `FileTree`."""

import posixpath
import threading
import weakref
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.conventions import find_declared_main_data
from slabcut.engine.formats.hdf5.conventions.coordinates import read_portable_attributes
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import get_file_path, open_file
from slabcut.engine.formats.hdf5.paths import encode_path, find_dataset, find_object, iter_linked_files
from slabcut.engine.formats.hdf5.resolver import open_source
from slabcut.engine.formats.hdf5.source import Hdf5Array, Hdf5Source
from slabcut.engine.formats.hdf5.stacks.parts import ReadValues
from slabcut.engine.formats.hdf5.stacks.patterns import find_matching_paths, is_pattern_or_list, normalize_dataset_path
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formats.hdf5.tracking import track_file, track_paths
from slabcut.engine.formats.hdf5.tree_dimensions import SCALE_ATTRIBUTES, STRUCTURE_ATTRIBUTES, read_dimensions
from slabcut.engine.formats.hdf5.tree_listing import TreeLister
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.sources.base import ArrayReader, Source
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.types import MAX_CHUNK_BYTES

_MAX_LINK_COUNT = 16  # as in libhdf5
_MAX_RECENT_SOURCES = 256


class Hdf5Tree(FileTree):
    """The objects of an HDF5 file and of the files that it links to. A stack appears as one array."""

    def __init__(
        self,
        file: h5py.File,
        path: str,
        access_policy: AccessPolicy,
        read_values: ReadValues,
        listed_paths: Collection[str] | None = None,
    ) -> None:
        """List `file`, which the tree then owns. `path` names the main array, or a group in which to look for it.

        `access_policy` and `read_values` are those with which sources are opened. Only `listed_paths` become nodes,
        unless that is None. Raise `SlabcutError` if `path` is missing or the file cannot be listed.
        """
        self.file, self._access_policy, self._read_values = file, access_policy, read_values
        self.name, self.identity = escape_text(get_file_path(file).name), access_policy.identity
        self.identity.label = path
        self._sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
        self._recent_sources: deque[Source] = deque(maxlen=_MAX_RECENT_SOURCES)
        """These stay open while unused, since planning and writing open an array several times."""
        self._attributes: dict[str, Attributes] = {}
        self._lock, self._shares_file_handle = threading.Lock(), False
        track_file(self.identity, file)
        path = normalize_dataset_path(file, path)
        self.is_main_named = path != "/"
        with translate_errors(f"{self.name} cannot be listed"):
            main = self._find_main_data(path)
            stack = self._find_stack(main)
            self._lister = TreeLister(file, set(stack.part_paths if stack else ()), listed_paths)
            self.nodes = self._lister.list_nodes()
            self._stack_path = self._add_stack(stack) if stack else ""
            for node in self.nodes.values():
                if node.link and node.link.kind == "soft" and not node.target:
                    node.target = self._resolve_soft_link(node)
            read_dimensions(self, self._lister.find_referenced_path, self.open_object)
        self._shares_file_handle = not file.swmr_mode
        self._linked_files = self._lister.linked_files | set(iter_linked_files(file, stack.part_paths if stack else ()))
        track_paths(self.identity, self._linked_files)
        main_node = self.resolve(main) if isinstance(main, str) else self.nodes[self._stack_path]
        if main_node is None or (main_node.kind != "group" and main_node.shape is None):
            raise SlabcutError(f"{escape_text(path)} in {self.name} is not a dataset that has values.")
        self.main_path = self.find_largest_array(main_node.path) if main_node.kind == "group" else main_node.path

    def _find_main_data(self, path: str) -> str | StackSpec:
        """Return the stack or dataset `path`. For a group, return its declared main data if that is readable."""
        if is_pattern_or_list(self.file, path):
            part_paths = tuple(find_matching_paths(self.file, path))
            return StackSpec(path, part_paths, (len(part_paths),))
        if not isinstance(find_object(self.file, path), h5py.Group):
            return path
        group = Node(find_object(self.file, path), path)
        for candidate in find_declared_main_data(group)[1]:
            if isinstance(candidate, StackSpec) or ((member := group.open_member(candidate)) and member.rank):
                return candidate
        return path

    def _find_stack(self, main: str | StackSpec) -> StackSpec | None:
        """Return `main` if it is a stack, or else the file's sequence of parts unless `main` is one of them."""
        if isinstance(main, StackSpec):
            return main
        stacks = find_declared_main_data(Node(self.file, "/"), only_stacks=True)[1]
        sequences = (stack for stack in stacks if isinstance(stack, StackSpec) and stack.grid_shape is None)
        return next((stack for stack in sequences if main not in stack.part_paths), None)

    def _add_stack(self, stack: StackSpec) -> str:
        """Add the array node for `stack`, mark its parts as merged into it, and return its path.

        Concatenated parts take the path of the first one. A stack with new axes is "stack" in the parts' common group.
        """
        path = stack.part_paths[0]
        if stack.grid_shape is not None or path not in self.nodes:
            group = self.resolve(posixpath.commonpath(list(map(posixpath.dirname, stack.part_paths))))
            path = posixpath.join(group.path if group else "/", "stack")
            while path in self.nodes:
                path += "_"
        for node in filter(None, map(self.nodes.get, stack.part_paths)):
            node.merged_into = path
        self._sources[path] = self._stack_source = self._open_source(stack.path)
        metadata = self._stack_source.metadata
        self.nodes[path] = TreeNode(
            path, "array", metadata.shape, metadata.dtype, is_indirect=True, has_new_axes=stack.grid_shape is not None
        )
        return path

    def _resolve_soft_link(self, node: TreeNode) -> str:
        """Return the canonical path to which the soft link `node` leads, or "" if it is broken or forms a cycle."""
        assert node.link
        names, current, link_count = node.link.path.split("/")[::-1], self.nodes[node.parent_path], 0
        names += ["/"] * node.link.path.startswith("/")
        while names and link_count <= _MAX_LINK_COUNT:
            if (name := names.pop()) in ("", "."):
                continue
            if (member := self.nodes.get(posixpath.join(current.path, name))) is None:
                return ""
            if member.link and member.link.kind == "soft" and not member.target:
                names += [*member.link.path.split("/")[::-1], *["/"] * member.link.path.startswith("/")]
                link_count += 1
            elif member.kind == "link" and not member.target:
                return member.merged_into
            else:
                current = self.nodes[member.target or member.path]
        return "" if names else current.path

    def is_stored(self, path: str) -> bool:
        """Return True unless `path` is a stack, which no single HDF5 object holds."""
        return path != self._stack_path

    def open_object(self, path: str) -> Any:
        """Return the low-level h5py ID of the stored object `path`."""
        if path in self._lister.external_paths:
            return find_object(self.file, path).id
        return h5py.h5o.open(self.file.id, encode_path(path))

    def find_object_path(self, object_id: Any) -> str:
        """Return the canonical path of the low-level `object_id`, or "" if it has none in this tree."""
        return self._lister.find_object_path(object_id)

    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes of the object `path`, without those of dimension scales and of netCDF's library."""
        if path not in self._attributes:
            node = self.resolve(path) or self.nodes[path]
            hidden_names = (*STRUCTURE_ATTRIBUTES, *(SCALE_ATTRIBUTES if node.is_scale else ()))
            if not self.is_stored(node.path):
                attributes = dict(self._stack_source.metadata.read_attributes())
            elif not node.attribute_names:
                return {}
            else:
                with translate_errors(f"The attributes of {escape_text(path)} in {self.name} cannot be read"):
                    attributes = read_portable_attributes(Node(self.open_object(node.path)).h5py_object, hidden_names)
            self._attributes[path] = {name: value for name, value in attributes.items() if name not in hidden_names}
        return self._attributes[path]

    def open_source(self, path: str) -> Source:
        """Return the array `path` as a source. It stays open while it is in use, and until the tree is closed."""
        with self._lock:
            if not self.file.id.valid:
                raise SlabcutError(f"{self.name} is closed. Read it before its file is closed.")
            if (source := self._sources.get(path)) is None:
                self._sources[path] = source = self._open_source(path)
                if self._is_lightweight(path, source):
                    self._recent_sources.append(source)
            return source

    def can_retain_source(self, path: str) -> bool:
        """Return whether the source of the array `path` holds no file descriptor or chunk cache of its own."""
        return self._is_lightweight(path, self.open_source(path))

    def _is_lightweight(self, path: str, source: Source) -> bool:
        """Return whether `source`, the array `path`, shares this tree's file handle and bypasses libhdf5's cache."""
        if not self._can_share_file_handle(path) or source.metadata.chunk_bytes > MAX_CHUNK_BYTES:
            return False
        return not source.metadata.chunks or not isinstance(store := source.store, ArrayReader) or store.is_direct

    def _can_share_file_handle(self, path: str) -> bool:
        """Return whether `path` is a dataset whose metadata and values are both in this file."""
        node = self.nodes.get(path) if self._shares_file_handle else None
        return bool(node and node.kind == "array" and not node.is_indirect and path not in self._lister.external_paths)

    def open_values(self, path: str) -> Source:
        """Return the stored values of the array `path` as a source, without reading its conventions if possible."""
        if self.nodes[path].is_indirect:
            return self.open_source(path)
        dataset = h5py.Dataset(self.open_object(path), readonly=True)
        return Hdf5Array(dataset, f"{self.name}::{escape_text(path)}", self._access_policy)

    def _open_source(self, path: str) -> Source:
        """Open the dataset or stack `path`. Unless it is a plain dataset of this file, it gets its own file handle."""
        if self._can_share_file_handle(path):
            # With thousands of handles, libhdf5 takes quadratic time to find and close them.
            return Hdf5Source(find_dataset(self.file, path), self._access_policy, self.file, path)
        file = open_file(self._access_policy.root_file)
        try:
            return open_source(file, path, self._access_policy, self._read_values)[0]
        except BaseException:
            file.close()
            raise

    def get_files(self) -> set[Path]:
        """Return this file, the files that it links to, and those that hold the values of its indirect arrays."""
        files = {self._access_policy.root_file, *self._linked_files}
        for node in self.nodes.values():
            if node.is_indirect:
                files |= self.open_source(node.path).get_files()
        return files.union(*(source.get_files() for source in list(self._sources.values())))

    def close(self) -> None:
        """Close the file and all of its sources."""
        for source in list(self._sources.values()):
            source.close()
        self._sources.clear()
        self._recent_sources.clear()
        self.file.close()
