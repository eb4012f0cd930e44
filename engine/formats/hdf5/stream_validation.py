"""Validates chunks before libhdf5 decodes them with a filter that does not report damage."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import Codec, Filter, FilterId
from slabcut.engine.formats.hdf5.chunk_store import create_damaged_chunk_error
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.properties import load_plugins, read_dataset_filters
from slabcut.engine.runtime.watchdog import allow_slow_decoding
from slabcut.engine.types import Array, IntArray, Shape

AxisIndices: TypeAlias = Sequence[range | IntArray]
"""The selected indices of each axis, in ascending order."""

_UNCHECKED_CODECS: dict[int, Codec] = {FilterId.ZSTD: Codec.ZSTD, FilterId.LZF: Codec.LZF}
_FILTER_OVERHEAD_BYTES = 4096


def has_unchecked_codec(filters: tuple[Filter, ...]) -> bool:
    """Return True if the last of `filters` can return garbage for a damaged chunk."""
    return bool(filters) and filters[-1].id in _UNCHECKED_CODECS


def create_stream_validator(dataset: h5py.Dataset, name: str) -> "StreamValidator | None":
    """Return a validator for `dataset`, or None if its filters report damage. `name` identifies it in errors."""
    filters = read_dataset_filters(dataset)
    return StreamValidator(dataset, name, filters) if has_unchecked_codec(filters) and dataset.chunks else None


def read_validated(dataset: h5py.Dataset, name: str, index: tuple[slice, ...] = ()) -> Array:
    """Return `dataset[index]`, or raise DamagedChunkError if it would be garbage. `name` identifies it in the error."""
    load_plugins(read_dataset_filters(dataset))
    if validator := create_stream_validator(dataset, name):
        axes = zip(dataset.shape, index or [slice(None)] * dataset.ndim, strict=True)
        validator.validate_selection([range(extent)[axis_slice] for extent, axis_slice in axes])
    return np.asarray(dataset[index])


def get_chunk_offsets(indices: range | IntArray, extent: int) -> Iterable[int]:
    """Return the offsets, on one axis, of the chunks of length `extent` that contain `indices`."""
    if not isinstance(indices, range):
        return list(map(int, np.unique(indices // extent * extent)))
    if indices and indices.step <= extent:
        return range(indices[0] // extent * extent, indices[-1] + 1, extent)
    return [index // extent * extent for index in indices]


class StreamValidator:
    """Decompresses chunks of `dataset` with the last of its `filters`: once each, unless the file is being written."""

    def __init__(self, dataset: h5py.Dataset, name: str, filters: tuple[Filter, ...]) -> None:
        """Prepare to check the chunks of `dataset` against the last of its `filters`.

        `name` identifies it in errors.
        """
        self._dataset, self._name, self._filters, self._chunk_shape = dataset, name, filters, dataset.chunks
        self._chunk_bytes = math.prod(self._chunk_shape) * dataset.id.get_type().get_size()
        # Other filters change the size, and variable-length values are stored as references of up to twice the size.
        self._is_size_known = not dataset.dtype.hasobject and all(
            hdf5_filter.id in (FilterId.SHUFFLE, FilterId.FLETCHER32) for hdf5_filter in filters[:-1]
        )
        self._intent = h5py.h5i.get_file_id(dataset.id).get_intent()
        self._valid_offsets: set[Shape] = set()

    def validate_selection(self, selection: AxisIndices) -> None:
        """Raise DamagedChunkError if a chunk that `selection` intersects is damaged."""
        for offset in itertools.product(*map(get_chunk_offsets, selection, self._chunk_shape)):
            if offset not in self._valid_offsets:
                with allow_slow_decoding(self._chunk_bytes):
                    if not self._is_chunk_valid(offset):
                        raise create_damaged_chunk_error(self._name, offset, "cannot be decoded")
                if self._intent == h5py.h5f.ACC_RDONLY:
                    self._valid_offsets.add(offset)

    def _is_chunk_valid(self, offset: Shape) -> bool:
        """Return False if the chunk at `offset` fails to decompress, or is too short afterward.

        A chunk that cannot be fetched, or that may have skipped the filter, counts as valid.
        """
        from slabcut.engine.codecs.streams import StreamError, decompress_stream

        dataset = self._dataset
        try:
            if self._intent & h5py.h5f.ACC_RDWR and not any(offset):
                dataset.id.flush()  # libhdf5 crashes if a dataset's only chunk is in its cache alone
            filter_mask, chunk = dataset.id.read_direct_chunk(offset)
        except (*H5_ERRORS, MemoryError):  # it is unwritten, or libhdf5 reports the error
            return True
        # A partial edge chunk may be unfiltered without a mask.
        may_be_unfiltered = len(chunk) == self._chunk_bytes and any(np.add(offset, self._chunk_shape) > dataset.shape)
        if may_be_unfiltered or filter_mask >> (len(self._filters) - 1) & 1:
            return True
        codec = _UNCHECKED_CODECS[self._filters[-1].id]
        buffer = np.empty(2 * self._chunk_bytes + _FILTER_OVERHEAD_BYTES, np.uint8)
        try:
            decoded_bytes = decompress_stream(codec, np.frombuffer(chunk, np.uint8), buffer)
        except StreamError:
            return False
        return decoded_bytes >= self._chunk_bytes or not self._is_size_known
