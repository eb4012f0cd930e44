"""Reads a dataset through libhdf5, which is the fallback for everything that the faster paths decline."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import ClassVar

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.chunk_store import create_damaged_chunk_error
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.external import AccessPolicy, ExternalData
from slabcut.engine.formats.hdf5.files import TruncationDetector, is_writable
from slabcut.engine.formats.hdf5.properties import load_plugins, read_filters
from slabcut.engine.formats.hdf5.rewrites import RewriteDetector
from slabcut.engine.formats.hdf5.stream_validation import (
    StreamValidator,
    create_stream_validator,
    get_chunk_offsets,
    has_unchecked_codec,
)
from slabcut.engine.formats.hdf5.virtual_sources import VirtualSources
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.indexing.projection import count_intersecting_chunks
from slabcut.engine.runtime.blocks import MAX_CHUNKS_PER_LIBHDF5_READ, iter_libhdf5_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.runtime.watchdog import allow_slow_decoding
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.storage.strided import read_array
from slabcut.engine.types import MAX_RANK, Array, DType, Selection, Slices, to_slice

_MAX_COPIED_BYTES = 2**18  # h5py's indexing is set up in a fraction of the time of its `read_direct`


def _read_fill_value(properties: h5py.h5p.PropDCID, dtype: DType) -> Array:
    """Return the user-defined fill value in the creation `properties`, or zero, as a scalar array of `dtype`."""
    fill = np.zeros(1, dtype)
    if properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        properties.get_fill_value(fill)
    return fill.reshape(())


def _require_in_bounds(dataset: h5py.Dataset, name: str, selection: Selection) -> None:
    """Raise if `dataset` has shrunk so that `selection` exceeds it.

    Otherwise its last chunks would give fill values, and h5py would broadcast the remaining elements.
    """
    shape = dataset.id.shape if dataset.id.valid else ()
    if any(indices and indices[-1] >= extent for indices, extent in zip(selection, shape, strict=False)):
        raise SlabcutError(f"{name} has shrunk to {format_shape(shape)} since it was opened. Open it again.")


class Libhdf5Reader:
    """Reads `dataset` through h5py, after validating any other files that it depends on."""

    probe_values: ClassVar[Callable[[h5py.Dataset, Slices], None] | None] = None
    """Called before each read of variable-length values, where a damaged heap can hang libhdf5. It may raise."""

    def __init__(
        self, dataset: h5py.Dataset, name: str, access_policy: AccessPolicy, *, has_numpy_layout: bool
    ) -> None:
        """Read the storage metadata and fill value of `dataset`.

        Raise `SlabcutError` if it is null or has too many axes. `name` identifies it in errors, and `access_policy`
        limits the other files that it may read. `has_numpy_layout` is True if its decoded bytes need no conversion.
        """
        self._dataset, self.access_policy, self._is_closed = dataset, access_policy, False
        shape, dtype, self._truncation_detector = dataset.shape, dataset.dtype, TruncationDetector(dataset.id)
        if shape is None:
            raise SlabcutError(f"{name} holds no data: its dataspace is null.")
        # An element that is itself an array adds axes, as it does in h5py.
        if len(shape) + dtype.ndim > MAX_RANK:
            raise SlabcutError(f"{name} has more than {MAX_RANK} axes.")
        properties = dataset.id.get_create_plist()
        storage_layout = properties.get_layout()
        self.is_virtual = storage_layout == h5py.h5d.VIRTUAL
        # libhdf5 leaves the output unchanged for unwritten data if the file disables filling.
        self._may_skip_fill = (
            properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
            or properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        )
        self.fill_value = _read_fill_value(properties, dtype) if dtype.kind in "iuf" else None
        """None unless the dataset is numeric."""
        self.external_data = None
        if self.is_virtual or properties.get_external_count():
            self.external_data = ExternalData(
                dataset, properties, name, access_policy, has_numpy_layout=has_numpy_layout
            )
        can_shrink = storage_layout == h5py.h5d.CHUNKED and is_writable(dataset.id)
        self.metadata = ArrayMetadata(
            name,
            shape + dtype.shape,
            dtype.base,
            chunks=properties.get_chunk() + dtype.shape if storage_layout == h5py.h5d.CHUNKED else None,
            filters=read_filters(properties),
            validate_before_read=self.external_data.validate_selection
            if self.external_data
            else ArrayMetadata.validate_before_read,
            validate_after_read=partial(_require_in_bounds, dataset, name)
            if can_shrink
            else ArrayMetadata.validate_after_read,
        )
        self._virtual_sources: VirtualSources | None = None

    @cached_property
    def _stream_validator(self) -> StreamValidator | None:
        """The validator of the dataset's chunks, or None if its filters report damage themselves."""
        is_needed = has_unchecked_codec(self.metadata.filters)
        return create_stream_validator(self._dataset, self.metadata.name) if is_needed else None

    @property
    def is_open(self) -> bool:
        """True unless this reader or the dataset's handle has been closed."""
        return not self._is_closed and bool(self._dataset.id.valid)

    def close(self) -> None:
        """Mark the reader as closed and release its virtual sources. The dataset itself stays open."""
        self._is_closed, self._virtual_sources = True, None
        if self.external_data:
            self.external_data.release_sources()

    def read(self, selection: Selection, out: Array, *, should_validate: bool = True) -> None:
        """Read `selection` into `out`. If `out` has another numeric type, libhdf5 converts the values.

        If `should_validate` is False, chunks are not checked for the damage that their filter fails to report.
        """
        if (
            not (chunk_shape := self.metadata.chunks)
            or math.prod(map(count_intersecting_chunks, selection, chunk_shape)) <= MAX_CHUNKS_PER_LIBHDF5_READ
        ):
            self._read_block(selection, out, should_validate)
            return
        extents = tuple(-(-extent // indices.step) for extent, indices in zip(chunk_shape, selection, strict=True))
        for slices in iter_libhdf5_blocks(out.shape, extents):
            self._read_block(tuple(map(range.__getitem__, selection, slices)), out[slices], should_validate)

    def read_selection(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out`, checking for damaged chunks. `context` is unused; `ArrayReader` passes it."""
        self.read(selection, out)

    def read_validated_chunks(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection`, whose chunks are known to be intact, so that libhdf5 can serve it from its chunk cache."""
        self.read(selection, out, should_validate=False)

    def _read_block(self, selection: Selection, out: Array, should_validate: bool) -> None:
        """Read `selection` into `out` with one libhdf5 call, or by byte range from external raw storage.

        With `should_validate`, first check for chunk damage that the filter would not report. Raise `SlabcutError` if
        the data is missing, damaged, truncated or rewritten.
        """
        dataset, metadata = self._dataset, self.metadata
        metadata.validate_after_read(selection)
        if self.external_data:
            self.external_data.validate_selection(selection)
            dataset = self.external_data.open_sources()
        load_plugins(None if self.is_virtual else metadata.filters)
        rank = len(metadata.shape) - dataset.dtype.ndim
        slices = tuple(map(to_slice, selection))
        raw_storage = self.external_data.raw_storage if self.external_data else None
        use_read_direct = self._may_skip_fill or out.nbytes > _MAX_COPIED_BYTES
        if Libhdf5Reader.probe_values and metadata.dtype.hasobject:
            Libhdf5Reader.probe_values(dataset, slices[:rank])
        chunk_bytes = self.external_data.max_chunk_bytes if self.external_data else metadata.chunk_bytes
        if not raw_storage:
            record_read_path("libhdf5")
        try:
            with allow_slow_decoding(chunk_bytes):
                rewrite_detectors = self._validate_streams(dataset, selection[:rank]) if should_validate else []
                if raw_storage:
                    assert out.dtype == metadata.dtype
                    read_array(raw_storage.read_into, 0, metadata.shape, selection, out)
                elif self.is_virtual and self.fill_value is not None:
                    # Where mappings overlap, libhdf5 may treat the gaps between them as covered, and not fill them.
                    values = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
                    values[...] = self.fill_value
                    dataset.read_direct(values, slices or None)
                    if values is not out:
                        out[...] = values
                elif use_read_direct and out.flags.c_contiguous and out.dtype.kind in "iuf" and rank == out.ndim:
                    if self._may_skip_fill:
                        out.fill(0)
                    dataset.read_direct(out, slices or None)
                else:
                    typed_dataset = dataset if out.dtype == metadata.dtype else dataset.astype(out.dtype)
                    out[...] = typed_dataset[slices[:rank] or ...][(..., *slices[rank:])]
            is_truncated = self._truncation_detector.is_truncated()
        except H5_ERRORS as error:
            raise self._create_read_error(selection[:rank], error) from None
        if is_truncated:
            raise SlabcutError(f"{metadata.name} cannot be read: the file ends early.")
        for detector in rewrite_detectors:
            detector.require_valid_addresses()

    def _validate_streams(self, dataset: h5py.Dataset, selection: Selection) -> list[RewriteDetector]:
        """Raise if `selection` of `dataset` needs a damaged chunk. Return the detectors of its virtual sources."""
        if self.is_virtual and self.external_data and all(selection):
            self._virtual_sources = self._virtual_sources or VirtualSources(dataset, self.external_data.mappings)
            return self._virtual_sources.validate_selection(selection)
        if self._stream_validator:
            self._stream_validator.validate_selection(selection)
        return []

    def _create_read_error(self, selection: Selection, error: Exception) -> SlabcutError:
        """Return the user-facing error for a read of `selection` that raised `error`, with the cause if it is known."""
        metadata = self.metadata
        if not self.is_open:
            return SlabcutError(f"{metadata.name} was closed while it was being read.")
        for hdf5_filter in metadata.filters:
            if not h5py.h5z.filter_avail(hdf5_filter.id):
                return SlabcutError(f"{metadata.name} needs HDF5 filter {hdf5_filter.id}, which is not installed.")
        if metadata.chunks and isinstance(error, OSError):
            # libhdf5 does not say which chunk failed, so try one element of each.
            for chunk_offset in itertools.product(*map(get_chunk_offsets, selection, metadata.chunks)):
                try:
                    self._dataset[chunk_offset]
                except H5_ERRORS:
                    return create_damaged_chunk_error(metadata.name, chunk_offset, "cannot be decoded")
        return SlabcutError(f"{metadata.name} cannot be read: {escape_text(str(error))}.")
