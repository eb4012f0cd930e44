"""Copies attributes and small datasets between HDF5 files in their stored types, with h5py's low-level calls."""

import contextlib
import functools
import math
from typing import Any

import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import FilterId
from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, translate_errors
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.properties import load_plugins, read_filters
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.formats.hdf5.writer.dataset_encoder import has_references
from slabcut.engine.formats.hdf5.writer.file_scales import list_regenerated_attributes
from slabcut.engine.formats.hdf5.writer.full_disk import suspend_evictions
from slabcut.engine.formats.hdf5.writer.references import ReferenceTranslator
from slabcut.engine.formatting import escape_text
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, Shape
from slabcut.engine.wholefile.arrays import select_values
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan

# libhdf5 reports damage in these filters, and their settings do not depend on the chunk shape.
_REUSABLE_FILTER_IDS = {FilterId.SHUFFLE, FilterId.DEFLATE, FilterId.FLETCHER32}


@functools.cache
def _get_utf8_link_properties() -> h5py.h5p.PropLCID:
    """Return link creation properties that mark the name as UTF-8."""
    properties = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    properties.set_char_encoding(h5py.h5t.CSET_UTF8)
    return properties


def create_link_properties(path: str) -> h5py.h5p.PropLCID | None:
    """Return the link creation properties for `path`, or None if it is ASCII."""
    return None if path.isascii() else _get_utf8_link_properties()


def write_attribute(object_id: Any, name: str, value: Any) -> None:
    """Create the attribute `name` of the low-level `object_id` with `value`, in the type that h5py chooses."""
    h5py.AttributeManager(h5py.HLObject(object_id)).create(encode_path(name), value)


class ObjectCopier:
    """Copies from the objects of `tree` into `file`, as `plan` says. References are written last."""

    def __init__(self, plan: FilePlan, tree: Hdf5Tree, file: h5py.File) -> None:
        """Prepare to copy the objects of `plan`, whose tree is `tree`, into the open `file`."""
        self._plan, self._tree, self._file = plan, tree, file
        self._reference_attributes: list[tuple[str, str]] = []
        self._reference_arrays: list[PlanEntry] = []
        self._copy_properties = h5py.h5p.create(h5py.h5p.OBJECT_COPY)
        self._copy_properties.set_copy_object(h5py.h5o.COPY_WITHOUT_ATTR_FLAG)

    def get_output_type(self, source_id: Any) -> h5py.h5t.TypeID:
        """Return the type of the dataset or attribute `source_id`, or the output's copy of it if it is a named type."""
        type_id = source_id.get_type()
        if not type_id.committed():
            return type_id
        path = self._tree.find_object_path(type_id)
        if self._plan.is_written(path) and not self._plan.entries[path].is_external:
            with contextlib.suppress(KeyError):  # an attribute of a group may precede the type
                return h5py.h5t.open(self._file.id, encode_path(path))
        return type_id.copy()

    def copy_array(self, entry: PlanEntry, source_id: h5py.h5d.DatasetID, can_stream: bool) -> Any:
        """Create the dataset of `entry` from `source_id` without its attributes, and return its ID.

        Return None instead if `can_stream` is True and the array is large, computed, or not in a plain storage form.
        """
        node = entry.node
        has_reference_type = node.dtype is not None and has_references(node.dtype)
        is_plain = entry.is_selection and not node.is_indirect
        is_copy = is_plain and entry.action == "copy" and not (has_reference_type or source_id.get_type().committed())
        if is_copy and (not can_stream or _can_copy_at_once(entry, source_id)):
            return self._copy_object(entry, source_id)
        if node.is_dimension_only or node.shape is None:
            return self._create_like(entry, source_id, entry.shape)
        if has_reference_type and is_plain:
            self._reference_arrays.append(entry)
            return self._create_like(entry, source_id, entry.shape)
        if (values := read_small_selection(entry, source_id)) is not None:
            record_read_path("small dataset")
            dataset_id = self._create_like(entry, source_id, values.shape)
            if values.size:
                dataset_id.write(h5py.h5s.ALL, h5py.h5s.ALL, values, source_id.get_type())
            return dataset_id
        if not can_stream:
            raise SlabcutError(f"{escape_text(entry.path)} has a type that cannot be cut in this way. Exclude it.")
        return None

    def _copy_object(self, entry: PlanEntry, source_id: h5py.h5d.DatasetID) -> h5py.h5d.DatasetID:
        """Copy the stored bytes of `source_id` to the path of `entry`, and return the new dataset's ID."""
        record_read_path("object copy")
        name = encode_path(entry.path)
        has_heap_values = entry.node.dtype is not None and entry.node.dtype.hasobject
        if has_heap_values:  # libhdf5 decodes such chunks to copy them
            load_plugins(read_filters(source_id.get_create_plist()))
        with suspend_evictions(self._file) if has_heap_values else contextlib.nullcontext():
            h5py.h5o.copy(
                source_id, b".", self._file.id, name, self._copy_properties, create_link_properties(entry.path)
            )
        return h5py.h5d.open(self._file.id, name)

    def _create_like(self, entry: PlanEntry, source_id: h5py.h5d.DatasetID, shape: Shape | None) -> Any:
        """Create an unwritten dataset of `shape` for `entry`, with the type and storage settings of `source_id`."""
        properties, space = source_id.get_create_plist(), source_id.get_space()
        properties.set_obj_track_times(False)
        if shape is not None:
            is_unlimited = [axis in entry.node.unlimited_axes for axis in entry.kept_axes]
            limits = tuple(
                h5py.h5s.UNLIMITED if flag else size for flag, size in zip(is_unlimited, shape, strict=False)
            )
            space = h5py.h5s.create_simple(shape, limits) if shape else h5py.h5s.create(h5py.h5s.SCALAR)
            if properties.get_layout() == h5py.h5d.CHUNKED and shape and all(limits):
                chunks = map(properties.get_chunk().__getitem__, entry.kept_axes)
                properties.set_chunk(tuple(map(min, chunks, limits)))
            else:
                properties.set_layout(h5py.h5d.CONTIGUOUS)
                if properties.get_nfilters():
                    properties.remove_filter(h5py.h5z.FILTER_ALL)
        name, type_id = encode_path(entry.path), self.get_output_type(source_id)
        return h5py.h5d.create(self._file.id, name, type_id, space, properties, create_link_properties(entry.path))

    def copy_attributes(self, entry: PlanEntry, source_id: Any, object_id: Any) -> None:
        """Give `object_id` the attributes of `source_id`, in their order and types, with the updates of `entry`."""
        names, updates = entry.node.attribute_names or (), entry.attribute_updates
        regenerated_names = list_regenerated_attributes(entry) if names else ()
        for name in names:
            if name in regenerated_names:
                continue
            if name not in updates:
                self._copy_attribute(entry, source_id, object_id, name)
            elif (value := updates[name]) is not None:
                is_fixed_text = isinstance(value, str) and h5py.h5a.open(source_id, encode_path(name)).dtype.kind == "S"
                write_attribute(object_id, name, np.bytes_(value.encode()) if is_fixed_text else value)
        for name, value in updates.items():
            if value is not None and name not in names:
                write_attribute(object_id, name, value)

    def _copy_attribute(self, entry: PlanEntry, source_id: Any, object_id: Any, name: str) -> None:
        """Copy the attribute `name` from `source_id` to `object_id`. References stay null until `write_references`."""
        with translate_errors(escape_text(f"The attribute {name} of {self._tree.name}::{entry.path} cannot be read")):
            attribute = h5py.h5a.open(source_id, encode_path(name))
            values, memory_type = _read_attribute(attribute)
        space = attribute.get_space()
        copy = h5py.h5a.create(object_id, encode_path(name), self.get_output_type(attribute), space)
        if values is not None and values.dtype.hasobject and has_references(values.dtype):
            self._reference_attributes.append((entry.path, name))
        elif values is not None:
            with suspend_evictions(self._file) if values.dtype.hasobject else contextlib.nullcontext():
                copy.write(values, memory_type)

    def write_references(self) -> None:
        """Write the attributes and datasets that hold references, which then point into the output."""
        translator = ReferenceTranslator(self._plan, self._tree, self._file)
        for path, name in self._reference_attributes:
            source_id = self._tree.open_object(path)
            values, memory_type = _read_attribute(h5py.h5a.open(source_id, encode_path(name)))
            assert values is not None
            translator.translate_values(values, source_id, f"the attribute {name} of {path}")
            object_id = h5py.h5o.open(self._file.id, encode_path(path))
            h5py.h5a.open(object_id, encode_path(name)).write(values, memory_type)
        for entry in self._reference_arrays:
            source = Node(self._tree.open_object(entry.path)).h5py_object
            values = np.empty(source.shape, source.dtype)
            if values.size:
                source.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, memory_type := h5py.h5t.py_create(source.dtype))
                values = select_values(values, entry.steps)
                translator.translate_values(values, source.id, entry.path)
                dataset_id = h5py.h5d.open(self._file.id, encode_path(entry.path))
                dataset_id.write(h5py.h5s.ALL, h5py.h5s.ALL, values, memory_type)


def _can_copy_at_once(entry: PlanEntry, source_id: h5py.h5d.DatasetID) -> bool:
    """Return True if `source_id`, the array of `entry`, is small enough for one call that cannot be interrupted."""
    if entry.node.dtype is not None and entry.node.dtype.hasobject:  # the storage size omits variable-length values
        return math.prod(entry.node.shape or ()) <= config.max_copied_heap_values
    return bool(source_id.get_storage_size() <= config.max_copied_dataset_bytes)


def read_small_selection(entry: PlanEntry, source_id: h5py.h5d.DatasetID) -> Array | None:
    """Return the selection of `entry` from `source_id` as stored bytes, or None unless that is small and readable.

    All of the dataset is read, so damage gives None even if it is outside the selection.
    """
    with contextlib.suppress(*H5_ERRORS):
        if _is_small_selection(entry, source_id):
            return select_values(read_stored_values(source_id), entry.steps)
    return None


def _is_small_selection(entry: PlanEntry, source_id: h5py.h5d.DatasetID) -> bool:
    """Return True if `entry` selects from a small dataset `source_id` whose stored elements can be moved as bytes."""
    node = entry.node
    if node.shape is None or node.is_indirect or node.is_dimension_only or not entry.is_selection:
        return False
    if node.shape != source_id.shape or (node.dtype is not None and node.dtype.hasobject):
        return False
    size_bytes = math.prod(node.shape) * source_id.get_type().get_size()
    return size_bytes <= config.max_small_dataset_bytes and _has_reusable_filters(source_id)


def read_stored_values(dataset_id: h5py.h5d.DatasetID) -> Array:
    """Return all elements of `dataset_id` as opaque bytes, without converting their type."""
    type_id = dataset_id.get_type()
    values = np.zeros(dataset_id.shape, f"V{type_id.get_size()}")
    dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, type_id)
    return values


def _has_reusable_filters(dataset_id: h5py.h5d.DatasetID) -> bool:
    """Return True if the filters of `dataset_id` can be applied as they are to a dataset of another shape."""
    if dataset_id.get_offset() is not None:  # contiguous
        return True
    return all(hdf5_filter.id in _REUSABLE_FILTER_IDS for hdf5_filter in read_filters(dataset_id.get_create_plist()))


def _read_attribute(attribute: h5py.h5a.AttrID) -> tuple[Array | None, h5py.h5t.TypeID]:
    """Return the values of `attribute` and their memory type. The values are None if it has no elements.

    They are the stored bytes, unless the type has variable-length values or references.
    """
    type_id, shape = attribute.get_type(), attribute.shape
    if shape is None or not math.prod(shape):
        return None, type_id
    dtype = np.dtype(f"V{type_id.get_size()}")
    if type_id.get_class() not in (h5py.h5t.INTEGER, h5py.h5t.FLOAT):
        with contextlib.suppress(TypeError):
            if attribute.dtype.hasobject:
                dtype = attribute.dtype
                type_id = h5py.h5t.py_create(dtype)
    values = np.zeros(shape, dtype)
    attribute.read(values, type_id)
    return values, type_id
