"""The writer of a whole file as HDF5."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError, create_verifier, require_equal
from slabcut.engine.formats.container import ArrayStream, ContainerWriter
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.hdf5.conventions.fiji import ELEMENT_SIZE_ATTRIBUTE
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path, open_file
from slabcut.engine.formats.hdf5.paths import encode_path, resolve_linked_file
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.formats.hdf5.writer.container import Hdf5Output, open_temporary_file, translate_write_errors
from slabcut.engine.formats.hdf5.writer.dataset_encoder import DatasetEncoder, has_references
from slabcut.engine.formats.hdf5.writer.dataset_writer import Hdf5Writer
from slabcut.engine.formats.hdf5.writer.file_scales import write_scales
from slabcut.engine.formats.hdf5.writer.full_disk import suspend_evictions
from slabcut.engine.formats.hdf5.writer.metadata import write_axes
from slabcut.engine.formats.hdf5.writer.object_copier import (
    ObjectCopier,
    create_link_properties,
    read_small_selection,
    read_stored_values,
    write_attribute,
)
from slabcut.engine.formats.metadata import create_output_metadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formatting import escape_text
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.sources.tree import Link
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan

_MIN_COMPRESSED_COPY_BYTES = 2**16


class Hdf5FileWriter(ContainerWriter):
    """Writes every object of a plan at its own path. From an HDF5 source it also keeps types and references."""

    def __init__(self, plan: FilePlan, target: OutputSpec, options: ExportOptions) -> None:
        """Store the arguments. Raise `SlabcutError` if HDF5 cannot hold an array of `plan`."""
        super().__init__(plan, target, options)
        self._tree = plan.tree if isinstance(plan.tree, Hdf5Tree) else None
        self.summary = target.format.name
        if plan.is_written(plan.main_path) and self._is_streamed(main_entry := plan.entries[plan.main_path]):
            self.summary += f" ({self._create_encoder(main_entry).summary})"

    def check_existing_output(self) -> None:
        """Raise `SlabcutError` if the existing output is an HDF5 file with data that no export wrote."""
        Hdf5Output(self.target, self.options).check_existing_output()

    def read_fingerprint(self) -> str:
        """Return the fingerprint of the existing output, or "". libhdf5 rejects a truncated file."""
        with open_file(self.target.path) as file:
            return Node(file).get_string(FINGERPRINT_ATTRIBUTE)

    def _iter_objects(self, *kinds: str) -> Iterator[PlanEntry]:
        """Yield the entries of `kinds` that become objects of the output, and so do not remain external links."""
        is_linkable = self._tree is not None
        for entry in self.plan.written_entries:
            if entry.node.kind in kinds and not (entry.is_external and is_linkable):
                yield entry

    def _is_streamed(self, entry: PlanEntry) -> bool:
        """Return True if the values of the array `entry` can be read as an expression."""
        node = entry.node
        return not (node.is_dimension_only or node.shape is None or node.dtype is None or has_references(node.dtype))

    def _create_encoder(self, entry: PlanEntry) -> DatasetEncoder:
        """Return the encoder for the array `entry`. Raise `SlabcutError` if HDF5 cannot hold its values."""
        expression, options = self.plan.get_expression(entry.path), self.get_array_options(entry)
        if reason := Hdf5Writer.get_unsupported_reason(expression):
            raise SlabcutError(f"{escape_text(entry.path)}: {reason}")
        if not self._is_recompressed(entry):
            options = replace(options, compression=None)
        return DatasetEncoder(expression, options, is_extendable=None in _get_max_shape(entry))

    def _is_recompressed(self, entry: PlanEntry) -> bool:
        """Return True if the options choose the storage of the array `entry`. Small uncut ones keep their own."""
        options = self.get_array_options(entry)
        if options.compression is None and options.chunks is None:
            return False
        return entry.action == "cut" or bool(entry.link) or entry.nbytes >= _MIN_COMPRESSED_COPY_BYTES

    def write(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Write the groups, types, arrays and links, and then what refers to them, to `temporary_path`."""
        is_ordered = self._tree is None or _is_ordered_group(self._tree.open_object("/"))
        with _create_file(temporary_path, is_ordered) as file:
            copier = ObjectCopier(self.plan, self._tree, file) if self._tree else None
            for entry in self._iter_objects("group", "type"):
                stream.advance(0)
                source_id = self._open_stored_object(entry)
                self._write_attributes(entry, _create_group_or_type(file, entry, source_id), copier, source_id)
            for entry in self._iter_objects("array"):
                self._write_array(file, entry, copier, stream)
            self._write_links(file)
            self._write_stack_axes(file)
            with suspend_evictions(file):
                write_scales(self.plan, list(self._iter_objects("array")), file)
                if copier:
                    copier.write_references()

    def _write_array(self, file: h5py.File, entry: PlanEntry, copier: ObjectCopier | None, stream: ArrayStream) -> None:
        """Create the dataset of `entry` in `file`, with `copier` if that is faster or exact, or else from `stream`."""
        source_id = self._open_stored_object(entry)
        is_streamed = self._is_streamed(entry)
        keeps_storage = not (is_streamed and self._is_recompressed(entry))
        if copier and source_id and keeps_storage and (dataset_id := copier.copy_array(entry, source_id, is_streamed)):
            self._write_attributes(entry, dataset_id, copier, source_id)
            stream.advance(entry.nbytes)
            return
        if entry.node.is_dimension_only:  # `write_scales` creates it
            return
        encoder = self._create_encoder(entry)
        expression, max_shape = encoder.expression, _get_max_shape(entry)
        keeps_type = copier and source_id and source_id.dtype == expression.dtype == entry.node.dtype
        with suspend_evictions(file):
            dataset = file.create_dataset(
                encode_path(entry.path) if _has_raw_bytes(entry.path) else entry.path,
                expression.shape,
                h5py.Datatype(copier.get_output_type(source_id)) if copier and keeps_type else expression.dtype,
                chunks=encoder.chunks,
                maxshape=max_shape if None in max_shape else None,
                dcpl=encoder.create_properties(),
                fillvalue=_get_fill_value(expression),
                track_order=not source_id or bool(source_id.get_create_plist().get_attr_creation_order()),
            )
            self._write_attributes(entry, dataset.id, copier, source_id)
        stream.run(expression, encoder.block_unit, encoder.create_encoder(dataset))

    def _write_attributes(self, entry: PlanEntry, object_id: Any, copier: ObjectCopier | None, source_id: Any) -> None:
        """Give `object_id` the attributes of `entry`. `copier` copies those of `source_id`, if there is one."""
        if copier and source_id:
            copier.copy_attributes(entry, source_id, object_id)
            return
        for name, value in self.plan.get_attributes(entry.path).items():
            if value is not None:
                write_attribute(object_id, name, value)

    def _write_stack_axes(self, file: h5py.File) -> None:
        """Label the axes of a stack with new axes in `file`, and write its coordinates, which no source object has."""
        for entry in self._iter_objects("array"):
            if entry.node.has_new_axes:
                metadata = create_output_metadata(self.plan.get_expression(entry.path), self.plan.recipe)
                dataset = file[encode_path(entry.path)]
                dataset.attrs.update(
                    {name: value for name, value in metadata.attributes.items() if name == ELEMENT_SIZE_ATTRIBUTE}
                )
                write_axes(dataset, metadata)

    def _write_links(self, file: h5py.File) -> None:
        """Create the links of the plan in `file`, including the external links to objects that are not embedded."""
        entries, links = self.plan.entries, file.id.links
        for entry in self.plan.written_entries:
            node, name, properties = entry.node, encode_path(entry.path), create_link_properties(entry.path)
            is_linked_object = self._tree and entry.is_external and node.kind != "link"
            if not (node.link and (node.kind == "link" or is_linked_object)):
                continue
            if self._tree and entries[node.parent_path].is_external:
                continue
            if node.target and node.link.kind != "soft" and not entries[node.target].is_external:
                links.create_hard(name, file.id, encode_path(node.target), lcpl=properties)
            elif node.link.kind == "external":
                links.create_external(name, self._rebase_link(entry), encode_path(node.link.path), lcpl=properties)
            else:
                links.create_soft(name, encode_path(self._get_soft_link_path(entry)), lcpl=properties)

    def _get_soft_link_path(self, entry: PlanEntry) -> str:
        """Return the stored path of the link `entry` if it leads to its target in the output, or else the target's."""
        node, plan = entry.node, self.plan
        assert node.link
        path = os.path.normpath(os.path.join(node.parent_path, node.link.path)).replace(os.sep, "/")
        is_valid = plan.tree.resolve(path) is plan.tree.nodes.get(node.target) and (
            plan.is_written(path) or path not in plan.entries
        )
        return node.link.path if is_valid or not node.target else node.target

    def _rebase_link(self, entry: PlanEntry) -> bytes:
        """Return the file name of the external link `entry`, changed if necessary to be valid beside the output."""
        link: Link | None = entry.node.link
        assert link
        if self._tree and (entry.node.target or entry.node.kind != "link"):
            group_id = self._tree.open_object(entry.node.parent_path)
            linked_path = resolve_linked_file(link.file, get_file_path(h5py.Group(group_id)), "HDF5_EXT_PREFIX")
            if linked_path and linked_path != Path(link.file):
                directory = os.path.dirname(os.path.realpath(self.target.path))
                with contextlib.suppress(ValueError):  # on Windows, another drive has no relative path
                    return os.fsencode(os.path.relpath(os.path.realpath(linked_path), directory))
                return os.fsencode(linked_path)
        return os.fsencode(link.file)

    def verify(self, temporary_path: Path, stream: ArrayStream) -> None:
        """Compare the shape and values of each array in `temporary_path` with the plan, unless it holds references."""
        with h5py.File(temporary_path, "r") as file:
            for entry in self._iter_objects("array"):
                try:
                    self._verify_array(entry, file[encode_path(entry.path)], stream)
                except MismatchError as error:
                    error.args = (f"{escape_text(entry.path)}: {error}",)
                    raise

    def _verify_array(self, entry: PlanEntry, dataset: h5py.Dataset, stream: ArrayStream) -> None:
        """Raise `MismatchError` unless `dataset` has the values of `entry`, which `stream` reads if they are many."""
        source_id = self._open_stored_object(entry)
        has_source_type = source_id and dataset.id.get_type() == source_id.get_type()
        if has_source_type and (expected := read_small_selection(entry, source_id)) is not None:
            require_equal(read_stored_values(dataset.id), expected, ())
        elif self._is_streamed(entry):
            encoder = self._create_encoder(entry)
            if dataset.shape + dataset.dtype.shape != encoder.expression.shape:
                raise MismatchError
            stream.run(encoder.expression, encoder.block_unit, _create_verifier(encoder, dataset))
            return
        stream.advance(entry.nbytes)

    def _open_stored_object(self, entry: PlanEntry) -> Any:
        """Return the low-level ID of the source of `entry`, or None unless that is one HDF5 object."""
        return self._tree.open_object(entry.path) if self._tree and self._tree.is_stored(entry.path) else None


@contextlib.contextmanager
def _create_file(path: Path, is_ordered: bool) -> Iterator[h5py.File]:
    """Yield the empty file `path`, open for writing. With `is_ordered`, its root records the creation order.

    It has the format of HDF5 1.8, the first in which an object can have many attributes, or large ones.
    """
    with translate_write_errors():
        h5py.File(path, "w", track_order=is_ordered, libver=("v108", "latest")).close()
    with open_temporary_file(path, None) as file:  # libhdf5 adopts the format of the existing superblock
        yield file


def _create_verifier(encoder: DatasetEncoder, dataset: h5py.Dataset) -> BlockEncoder:
    """Return the function that compares blocks with `dataset`. h5py cannot index the axes of an array type."""
    if not dataset.dtype.shape:
        return encoder.create_verifier(dataset)
    rank = dataset.ndim
    return create_verifier(lambda slices: dataset[slices[:rank]][(..., *slices[rank:])])


def _get_max_shape(entry: PlanEntry) -> tuple[int | None, ...]:
    """Return the output shape of `entry`, with None for each axis that is unlimited in the source."""
    shape = entry.shape or ()
    if len(shape) != len(entry.kept_axes):  # a convention has replaced the values
        return shape
    axis_pairs = zip(entry.kept_axes, shape, strict=True)
    return tuple(None if axis in entry.node.unlimited_axes else size for axis, size in axis_pairs)


def _get_fill_value(expression: ArrayExpression) -> Any:
    """Return the no-data value of `expression` in its type, or None if it has none that fits."""
    fill_value = cast_exactly(expression.no_data, expression.dtype)
    return None if fill_value is None else fill_value[0]


def _has_raw_bytes(path: str) -> bool:
    """Return True if `path` stands for bytes that are not valid UTF-8."""
    return any("\udc80" <= character <= "\udcff" for character in path)


def _is_ordered_group(group_id: h5py.h5g.GroupID) -> bool:
    """Return True if `group_id` records the creation order of its members, as netCDF-4 requires."""
    return bool(group_id.get_create_plist().get_link_creation_order())


def _create_group_or_type(file: h5py.File, entry: PlanEntry, source_id: Any) -> Any:
    """Create the group or named type of `entry` in `file`, like `source_id` if that is given, and return its ID."""
    name, link_properties = encode_path(entry.path), create_link_properties(entry.path)
    if entry.path == "/":
        return h5py.h5g.open(file.id, name)
    if entry.node.kind == "type":
        type_id = source_id.copy() if source_id else h5py.h5t.py_create(entry.node.dtype, logical=True).copy()
        type_id.commit(file.id, name, lcpl=link_properties)
        return type_id
    properties = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)  # so that equal exports give equal bytes
    if not source_id or _is_ordered_group(source_id):
        flags = h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED
        properties.set_link_creation_order(flags)
        properties.set_attr_creation_order(flags)
    return h5py.h5g.create(file.id, name, lcpl=link_properties, gcpl=properties)
