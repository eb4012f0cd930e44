"""Describes one object of an HDF5 file: its storage, its attributes and its convention metadata."""

import contextlib
import math

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.conventions import read_node_conventions
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.packed_attributes import read_inflate_arguments
from slabcut.engine.formats.hdf5.properties import read_filters
from slabcut.engine.formats.summaries import create_summary, format_attribute_value
from slabcut.engine.formatting import decode_text, escape_text, format_shape
from slabcut.engine.model.nodes import DatasetSummary, NodeDetails, NodeInfo
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Shape

_MIN_IMAGE_BYTES = 64
_MAX_PROBED_CHUNK_BYTES = 2**24


def describe_entry(entry: NodeInfo, node: Node | None, *, detailed: bool) -> NodeDetails:
    """Return the details of `entry`, whose open object is `node`, or None for a broken link.

    Attributes and coordinates are read only if `detailed` is True. A read error is reported in the `storage` field.
    """
    if node is None:
        return NodeDetails(entry)
    try:
        names = map(decode_text, node.h5py_object.attrs) if detailed and node.attribute_names else ()
        attribute_texts = {escape_text(name): _format_attribute(node, name) for name in names}
        if entry.kind != "dataset":
            return NodeDetails(entry, attributes=attribute_texts)
        properties = node.id.get_create_plist()
        storage_layout = properties.get_layout()
        chunks = properties.get_chunk() if storage_layout == h5py.h5d.CHUNKED else None
        filters = tuple(map(str, read_filters(properties))) if chunks else ()
        if node.attribute_names and (packed_arguments := read_inflate_arguments(node.h5py_object)):
            frame_description = f"{format_shape(np.ravel(packed_arguments['shape']))} {packed_arguments.get('dtype')}"
            storage = escape_text(f"packed {packed_arguments.get('algorithm')} frames of {frame_description}")
        elif storage_layout == h5py.h5d.VIRTUAL:
            storage = "virtual"
        else:
            storage = "" if chunks else "external" if properties.get_external_count() else "contiguous"
        storage = _describe_image_rows(node, chunks) or storage
        summary = _summarize_dataset(node, detailed=detailed)
        return NodeDetails(entry, summary, chunks, filters, node.id.get_storage_size(), storage, attribute_texts)
    except (*H5_ERRORS, SlabcutError) as error:
        return NodeDetails(entry, storage=escape_text(f"unreadable: {error}"))


def _describe_image_rows(dataset: Node, chunks: Shape | None) -> str:
    """Return the format and frame shape of `dataset` if its rows are JPEG or PNG images, or else "".

    This decodes the first row, unless the `chunks` are so large that reading it would delay a listing.
    """
    dtype = dataset.dtype
    is_padded = dataset.rank == 2 and dtype == np.uint8
    is_variable = dataset.rank == 1 and h5py.check_vlen_dtype(dtype) == np.uint8
    is_fixed = dataset.rank == 1 and dtype.kind in "SV" and dtype.itemsize >= _MIN_IMAGE_BYTES
    if not (is_padded or is_variable or is_fixed) or math.prod(chunks or ()) * dtype.itemsize > _MAX_PROBED_CHUNK_BYTES:
        return ""
    from slabcut.engine.formats.hdf5.source import Hdf5Array  # imported here, since most listings need no reader
    from slabcut.engine.operators.image_decoding import describe_image_rows

    if not is_self_contained(h5py_dataset := dataset.h5py_object):
        return ""
    access_policy = AccessPolicy(get_file_path(h5py_dataset), SourceIdentity())
    with contextlib.closing(Hdf5Array(h5py_dataset, dataset.path, access_policy)) as source:
        return describe_image_rows(source)


def _summarize_dataset(dataset: Node, *, detailed: bool) -> DatasetSummary:
    """Return the summary of `dataset`. It has only the layout unless `detailed` is True, which reads coordinates."""
    conventions = read_node_conventions(dataset)
    layout = conventions.get_layout(dataset.dtype.ndim)
    if not detailed:
        return DatasetSummary(escape_text(layout), conventions.layout_conventions)
    metadata = ArrayMetadata(
        dataset.path,
        dataset.shape + dataset.dtype.shape,
        dataset.dtype.base,
        layout,
        no_data=conventions.no_data,
        element_size=conventions.element_size,
        axes=conventions.axes,
    )
    return create_summary(metadata, conventions.layout_conventions, dataset.get_string("units") or conventions.unit)


def _format_attribute(node: Node, name: str) -> str:
    """Return the attribute `name` of `node` as truncated display text, or "(unreadable)"."""
    value = node.get(name)
    return "(unreadable)" if value is None else format_attribute_value(value)
