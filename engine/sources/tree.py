"""The format-neutral description of a whole file: its groups, arrays, attributes, links and declared dimensions."""

import math
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from slabcut.engine.model.attributes import extract_strings
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.sources.base import Source
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import DType, Shape


class Link(NamedTuple):
    """A link as its file stores it. `file` is set only for an external link."""

    kind: Literal["hard", "soft", "external"]
    path: str
    file: str = ""


@dataclass(eq=False)
class TreeNode:
    """One name in a file. An object has one canonical path, and each other name for it is a node of the kind "link"."""

    path: str
    kind: Literal["group", "array", "type", "link"]
    shape: Shape | None = None
    """None unless the node is an array that has a dataspace."""
    dtype: DType | None = None
    dimensions: tuple[str, ...] = ()
    """The declared dimension of each axis, or "". It is the path of the coordinate variable, which need not exist."""
    scale_paths: tuple[tuple[str, ...], ...] = ()
    """For each axis, the paths of all coordinate arrays that are attached to it, if the format allows several."""
    unlimited_axes: tuple[int, ...] = ()
    is_scale: bool = False
    """True for an array that its file marks as an HDF5 dimension scale."""
    is_dimension_only: bool = False
    """True for an array without values that only defines a netCDF dimension."""
    is_indirect: bool = False
    """True if the values are stored in other objects or files, as those of a stack or a virtual dataset are."""
    has_new_axes: bool = False
    """True for a stack that has more axes than its parts."""
    link: Link | None = None
    """For the kind "link", the link. For any other kind, the external link that leads to the object, if one does."""
    target: str = ""
    """For the kind "link", the canonical path of the object, or "" if the link is broken."""
    merged_into: str = ""
    """For a part of a stack, the path of the array that holds the whole stack."""
    error: str = ""
    """Why the object cannot be read, as a clause. Such a node has the kind "link"."""
    attribute_names: Collection[str] | None = None
    """The names of the attributes, if the tree knows them without reading their values."""

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.rpartition("/")[2]

    @property
    def nbytes(self) -> int:
        """The decoded size of an array, or 0 for any other node."""
        return 0 if self.shape is None or self.dtype is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def parent_path(self) -> str:
        """The path of the group that contains the node. The root is its own parent."""
        return self.path.rpartition("/")[0] or "/"


class FileTree(ABC):
    """An open file. A subclass sets the annotated fields in its constructor, and they do not change afterward."""

    name: str
    """The file's name in messages."""
    identity: SourceIdentity
    """The states of the files, which all sources of the tree share."""
    nodes: dict[str, TreeNode]
    """The nodes by absolute path, "/" included. A group precedes its members, which are in the file's order."""
    main_path: str
    """The canonical path of the array to which axis letters refer, or "" if the file has no numeric array."""
    is_main_named: bool = False
    """True if the user named the main array, and False if the tree chose it."""

    @abstractmethod
    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes of the object at `path`, without those that encode `TreeNode.dimensions`.

        An attribute that only the file's own format can hold, such as a reference, has the value None.
        """

    @abstractmethod
    def open_source(self, path: str) -> Source:
        """Return the array at `path` as a source, which the tree owns. Raise `SlabcutError` if it is unreadable."""

    @abstractmethod
    def get_files(self) -> set[Path]:
        """Return every file that the tree refers to, missing ones included. An export must not replace them."""

    @abstractmethod
    def close(self) -> None:
        """Close the file and all of its sources. Repeated calls have no effect."""

    def open_values(self, path: str) -> Source:
        """Return the array at `path` as `open_source` does, but perhaps sooner and with only its storage metadata."""
        return self.open_source(path)

    def can_retain_source(self, path: str) -> bool:
        """Return whether the source of the array `path` holds no file descriptor or chunk cache of its own.

        Only such sources may stay referenced for each of many arrays.
        """
        return True

    @property
    def nbytes(self) -> int:
        """The decoded size of all arrays."""
        return sum(node.nbytes for node in self.nodes.values())

    def resolve(self, path: str, group_path: str = "/") -> TreeNode | None:
        """Return the object that `path` leads to through any links, or None if it is absent or a link is broken.

        A relative `path` starts at `group_path`.
        """
        path = posixpath.join(group_path, path)
        if (node := self.nodes.get(path)) is None:
            node = self.nodes["/"]
            for name in (name for name in path.split("/") if name not in ("", ".")):
                node = self.nodes.get(posixpath.join(node.path, name))
                if node is None or (node.kind == "link" and (node := self.nodes.get(node.target)) is None):
                    return None
        return self.nodes.get(node.target) if node.kind == "link" else node

    def find_array(self, path: str, group_path: str = "/") -> TreeNode | None:
        """Return the result of `resolve` for `path` and `group_path` if it is an array with a shape, or else None."""
        node = self.resolve(path, group_path)
        return node if node and node.shape is not None else None

    def list_children(self, path: str) -> list[TreeNode]:
        """Return the members of the group whose canonical path is `path`. Links are not resolved."""
        return self._children_by_path.get(path, [])

    @cached_property
    def _children_by_path(self) -> dict[str, list[TreeNode]]:
        """The members of each group that has any, by its canonical path."""
        children: dict[str, list[TreeNode]] = {}
        for node in self.nodes.values():
            if node.path != "/":
                children.setdefault(node.parent_path, []).append(node)
        return children

    def iter_descendants(self, path: str) -> Iterator[TreeNode]:
        """Yield every node below the canonical path `path`, each group before its members. Links are not followed."""
        pending = self.list_children(path)[::-1]
        while pending:
            yield (node := pending.pop())
            pending += reversed(self.list_children(node.path))

    def find_largest_array(self, group_path: str = "/") -> str:
        """Return the path of the largest numeric array below `group_path`, or "". Coordinates are the last choice."""
        nodes = [
            node
            for node in self.iter_descendants(group_path)
            if node.shape and node.dtype is not None and node.dtype.kind in "biufc" and not node.is_dimension_only
        ]
        auxiliary_nodes = {
            self.resolve(name, node.parent_path)
            for node in nodes
            for attribute in ("bounds", "coordinates")
            for name in self.get_string(node.path, attribute).split()
        }

        def get_rank(node: TreeNode) -> tuple[bool, int]:
            """Return whether `node` is data, and its size in bytes."""
            is_coordinate = node.is_scale or node.path in node.dimensions or node in auxiliary_nodes
            return not is_coordinate, node.nbytes

        return max(nodes, key=get_rank).path if nodes else ""

    def list_lost_attributes(self) -> list[tuple[str, str]]:
        """Return the path and name of each attribute that the files behind this tree have, and that it lacks."""
        return []

    def follows_convention(self, name: str) -> bool:
        """Return True if `name` is "netCDF" and the file declares dimensions, or "NeXus" and it has an NXentry."""
        if name == "NeXus":
            return any(self.get_string(node.path, "NX_class") == "NXentry" for node in self.list_children("/"))
        return name == "netCDF" and any(any(node.dimensions) for node in self.nodes.values())

    def get_attribute(self, path: str, name: str) -> Any:
        """Return the attribute `name` of the object at `path`, or None if either is absent."""
        node = self.resolve(path)
        if node is None or (node.attribute_names is not None and name not in node.attribute_names):
            return None
        return self.read_attributes(node.path).get(name)

    def get_strings(self, path: str, name: str) -> list[str]:
        """Return the elements of the attribute `name` of `path` as stripped strings, or an empty list."""
        return [text.strip() for text in extract_strings(self.get_attribute(path, name))]

    def get_string(self, path: str, name: str) -> str:
        """Return the first element of the attribute `name` of `path` as a stripped string, or "" if it is absent."""
        return next(iter(self.get_strings(path, name)), "")
