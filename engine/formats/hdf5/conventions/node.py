"""Fast access to the attributes and members of HDF5 objects.

Attribute names are listed once per object, since one h5py lookup of an absent attribute costs as much as that listing.
"""

import contextlib
import posixpath
from functools import cached_property
from typing import Any, TypeGuard

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import (
    encode_path,
    find_object,
    get_object_type,
    is_external_link,
    is_in_same_file,
    list_link_names,
)
from slabcut.engine.formats.hdf5.properties import read_existing_attribute
from slabcut.engine.formats.hdf5.stream_validation import read_validated
from slabcut.engine.model.attributes import extract_numbers, extract_strings
from slabcut.engine.types import Array, DType, Shape

_MAX_FIELD_SIZE = 1000
_MAX_SEARCHED_MEMBERS = 1000


def is_self_contained(h5py_object: object) -> TypeGuard[h5py.Dataset]:
    """Return True if `h5py_object` is a dataset with neither external storage nor virtual mappings.

    libhdf5 would follow either into any file, and silently substitute fill values for missing data.
    """
    return isinstance(h5py_object, h5py.Dataset) and not (h5py_object.external or h5py_object.is_virtual)


class Node:
    """An HDF5 group, dataset or named datatype, with the path by which it was reached."""

    def __init__(self, h5py_object: Any, path: str = "", group: "Node | None" = None) -> None:
        """Wrap `h5py_object`, a high-level h5py object or its much cheaper low-level ID, found at `path` in `group`."""
        self.id = h5py_object.id if isinstance(h5py_object, h5py.HLObject) else h5py_object
        self.path = path
        self.name = path.rpartition("/")[2]
        self.is_group = isinstance(self.id, h5py.h5g.GroupID)
        self.is_dataset = isinstance(self.id, h5py.h5d.DatasetID)
        self.stored_shape: Shape | None = self.id.shape if self.is_dataset else None
        self.shape: Shape = self.stored_shape or ()
        self.rank = len(self.shape)
        self._group = group
        self._attribute_cache: dict[str, Any] = {}
        self.attribute_names: set[bytes] = set()
        with contextlib.suppress(*H5_ERRORS):
            if h5py.h5a.get_num_attrs(self.id):
                h5py.h5a.iterate(self.id, self.attribute_names.add, order=h5py.h5.ITER_NATIVE)

    @cached_property
    def h5py_object(self) -> Any:
        """The high-level h5py object, which is created on first use."""
        return (h5py.Group if self.is_group else h5py.Dataset if self.is_dataset else h5py.Datatype)(self.id)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of this dataset or named datatype."""
        dtype: DType = self.id.dtype  # h5py caches it
        return dtype

    @property
    def group(self) -> "Node":
        """The group through which this node was reached. Behind an external link, that is not its HDF5 parent."""
        if self._group is None:
            self._group = Node(self.h5py_object.parent, posixpath.dirname(self.path))
        return self._group

    def __contains__(self, name: str) -> bool:
        """Return True if this node has the attribute `name`, even an unreadable one."""
        return encode_path(name) in self.attribute_names

    def get(self, name: str) -> Any:
        """Return the value of the attribute `name`, or None if it is absent or h5py cannot read it."""
        if self.attribute_names and name not in self._attribute_cache and encode_path(name) in self.attribute_names:
            try:
                self._attribute_cache[name] = read_existing_attribute(self.id, encode_path(name))
            except H5_ERRORS:
                return None
        return self._attribute_cache.get(name)

    def get_strings(self, name: str) -> list[str]:
        """Return the elements of the attribute `name` as strings, or an empty list if it is absent."""
        return extract_strings(self.get(name))

    def get_string(self, name: str) -> str:
        """Return the first element of the attribute `name` as a stripped string, or "" if it is absent."""
        return "" if self.get(name) is None else next(iter(self.get_strings(name)), "").strip()

    def get_numbers(self, name: str) -> list[Any]:
        """Return the numbers in the attribute `name`, or an empty list if it is absent or not real-valued."""
        return extract_numbers(self.get(name))

    def list_links(self) -> list[str]:
        """Return the member names of this group without opening the members. A dataset has none."""
        return list_link_names(self.id) if self.is_group else []

    def has_link(self, name: str) -> bool:
        """Return True if this group has a link `name`, even a dangling one."""
        try:
            return bool(name) and self.is_group and bool(self.id.links.exists(encode_path(name)))
        except H5_ERRORS:  # an intermediate group is missing
            return False

    def get_member_path(self, name: str) -> str:
        """Return the absolute path for `name`, which is relative to this group unless it starts with "/"."""
        return name if name.startswith("/") else f"{self.path.rstrip('/')}/{name}"

    def open_member(self, name: str) -> "Node | None":
        """Return the node at `name`, a path from this group or from its file's root, or None if it cannot be opened."""
        if not name:
            return None
        try:
            is_external = self.is_group and is_external_link(self.id, name)
            object_id = None if is_external else h5py.h5o.open(self.id, encode_path(name))
        except H5_ERRORS:
            if not self.has_link(name):
                return None
            object_id = None
        try:
            # External links are resolved by `find_object`, since libhdf5's own lookup is not trusted.
            if object_id is None or not is_in_same_file(object_id, self.id):
                object_id = find_object(self.h5py_object, name)
            return Node(object_id, self.get_member_path(name), None if "/" in name else self)
        except (*H5_ERRORS, SlabcutError):
            return None

    def open_members(self, object_type: int) -> list["Node"]:
        """Return the members of `object_type`, such as `h5py.h5g.DATASET`.

        A group with more than `_MAX_SEARCHED_MEMBERS` members is not searched, and yields an empty list.
        """
        names = self.list_links() if self.is_group and len(self.id) <= _MAX_SEARCHED_MEMBERS else ()
        nodes = (self.open_member(name) for name in names if get_object_type(self.id, name) == object_type)
        return list(filter(None, nodes))

    def read_field(self, name: str) -> Array:
        """Return the values of the self-contained dataset `name`, or an empty array if it is absent or too large."""
        member = self.open_member(name)
        if member and is_self_contained(member.h5py_object) and 0 < (member.h5py_object.size or 0) <= _MAX_FIELD_SIZE:
            return read_validated(member.h5py_object, name)
        return np.empty(0)

    def read_scalar_field(self, name: str) -> float | None:
        """Return the value of the dataset `name`, or None unless it holds exactly one finite number."""
        values = extract_numbers(self.read_field(name))
        return float(values[0]) if len(values) == 1 and np.isfinite(values[0]) else None
