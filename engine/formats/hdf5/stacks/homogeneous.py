"""Reads a stack of small or uncompressed datasets, for which a source object per part would cost more than the read."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import h5py
import numpy as np

from slabcut.engine.config import config
from slabcut.engine.errors import MissingDataError
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.formats.hdf5.direct import get_contiguous_address
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import has_changed_since_opening, is_writable
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.properties import load_plugins, read_filters
from slabcut.engine.formats.hdf5.raw_file import get_raw_file
from slabcut.engine.formats.hdf5.rewrites import RewriteDetector
from slabcut.engine.formats.hdf5.source import Hdf5Array
from slabcut.engine.formats.hdf5.stacks.common_metadata import has_scaling_attributes
from slabcut.engine.formats.hdf5.stream_validation import has_unchecked_codec
from slabcut.engine.indexing.projection import count_intersecting_chunks
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.storage.strided import read_array
from slabcut.engine.types import Array, Selection, Shape, get_subview, to_slice

_MAX_CHUNKS_PER_PART = 128  # a batch decodes more chunks faster
_REOPEN_SIZE_FACTOR = 6  # one thread decodes this multiple of a small part in the time that opening a chunked one takes


def create_homogeneous_reader(
    file: h5py.File,
    paths: Sequence[str],
    grid_shape: Shape,
    first_part: Hdf5Array,
    open_linked_part: Callable[[int], h5py.Dataset] | None,
) -> "HomogeneousPartReader | None":
    """Return a reader for the datasets `paths` of `file`, or None unless parts like `first_part` benefit from one.

    `open_linked_part` is given if the parts are in several files. It opens a part by its index, and tracks its files.
    """
    metadata = first_part.metadata
    factor = _REOPEN_SIZE_FACTOR if metadata.chunks and len(paths) > config.max_open_parts else 1
    is_small = metadata.nbytes <= factor * config.max_small_part_bytes
    if first_part.dataset.dtype.kind not in "iuf" or (metadata.chunks and not is_small):
        return None
    if open_linked_part and not (is_small and len(paths) > config.max_open_parts):
        return None
    store = None
    # libhdf5 would not detect a chunk that decompresses to too few bytes.
    if metadata.chunks and metadata.filters and first_part.has_numpy_layout:
        from slabcut.engine.codecs.per_chunk import can_decode_per_chunk

        store = Hdf5ChunkStore(first_part.dataset, metadata, first_part.libhdf5.read)
        chunk_count = math.prod(map(count_intersecting_chunks, map(range, metadata.shape), metadata.chunks))
        if store.pipeline and (
            chunk_count > _MAX_CHUNKS_PER_PART
            or not can_decode_per_chunk(store.pipeline, 1)
            or is_writable(first_part.dataset.id)  # its chunks may need a flush
        ):
            return None
    if has_unchecked_codec(metadata.filters) and not (store and store.pipeline):
        return None  # only the general reader validates what libhdf5 decodes
    return HomogeneousPartReader(file, paths, grid_shape, first_part, store, open_linked_part, is_small=is_small)


class HomogeneousPartReader:
    """Reads the parts that are stored in the same way as `first_part`, by their low-level IDs.

    `paths` names the parts in C order over `grid_shape`. `store` is the chunk store of `first_part`, if it has filters.
    Without `open_linked_part`, which opens a part in any file by its index, they must be in the file of `first_part`.
    """

    def __init__(
        self,
        file: h5py.File,
        paths: Sequence[str],
        grid_shape: Shape,
        first_part: Hdf5Array,
        store: Hdf5ChunkStore | None,
        open_linked_part: Callable[[int], h5py.Dataset] | None,
        *,
        is_small: bool,
    ) -> None:
        """Record how `first_part` is stored, to compare the parts `paths` of `file`, in C order over `grid_shape`.

        `store` is the chunk store of `first_part`, if it has filters. `is_small` allows reading a part whole.
        `open_linked_part` opens a part by its index if the parts are in several files.
        """
        dataset, self._metadata = first_part.dataset, first_part.metadata
        self._file, self._paths, self._grid_shape, self._store = file.id, paths, grid_shape, store
        self.is_small, self._open_linked_part = is_small, open_linked_part
        self._stored_type, self._memory_type = dataset.id.get_type(), h5py.h5t.py_create(self._metadata.dtype)
        self._file_number, self._rewrite_detector = dataset.id.fileno, RewriteDetector(dataset)
        is_addressable = first_part.has_numpy_layout and not (self._metadata.chunks or open_linked_part)
        self._raw_file = get_raw_file(dataset) if is_addressable else None
        self._addresses: dict[int, int] = {}

    def close(self) -> None:
        """Drop the reference to the raw file, which ends reads by byte range."""
        self._raw_file = None

    def find_incompatible_parts(self, selection: Selection) -> list[int]:
        """Return the indices of the parts in `selection` that differ from the first part, or cannot be opened."""
        return [index for _, index in self._iter_selected_parts(selection) if self._open_if_compatible(index) is None]

    def _iter_selected_parts(self, selection: Selection) -> Iterator[tuple[Shape, int]]:
        """Yield the index in the output and the part index of each part in `selection`."""
        grid_selection = selection[: len(self._grid_shape)]
        part_indices = np.ravel_multi_index(np.ix_(*grid_selection), self._grid_shape)
        return zip(itertools.product(*map(range, part_indices.shape)), part_indices.ravel().tolist(), strict=True)

    def read(self, selection: Selection, out: Array) -> list[int]:
        """Read `selection` into `out`. Return the indices of the parts that the general reader must still read."""
        load_plugins(() if self._store and self._store.pipeline else self._metadata.filters)
        unread_indices, part_selection = [], selection[len(self._grid_shape) :]
        out = out.view(self._metadata.dtype)  # a convention may reinterpret the stored type as unsigned
        if len(part_selection) < len(self._metadata.shape):  # each part has a leading axis of length 1
            part_selection, out = (range(1), *part_selection), np.expand_dims(out, len(self._grid_shape))
        for out_index, part_index in self._iter_selected_parts(selection):
            try:
                is_read = self._try_read_part(part_index, part_selection, get_subview(out, out_index))
            except (*H5_ERRORS, MemoryError):  # the general reader reports the cause
                is_read = False
            if not is_read:
                unread_indices.append(part_index)
        if self._rewrite_detector.has_changed():
            # The general reader checks whether each part has moved or is truncated.
            return [part_index for _, part_index in self._iter_selected_parts(selection)]
        if len(unread_indices) < math.prod(out.shape[: len(self._grid_shape)]):
            record_read_path("homogeneous parts")
        return unread_indices

    def _try_read_part(self, part_index: int, selection: Selection, out: Array) -> bool:
        """Read `selection` of the part `part_index` into `out`: chunk by chunk, by byte range, or whole if it is small.

        Return True on success, and False if the general reader must read the part.
        """
        raw_file, address, dataset = self._raw_file, self._addresses.get(part_index), None
        if address is None and (dataset := self._open_if_compatible(part_index)) is not None and raw_file:
            address = get_contiguous_address(dataset, self._metadata)
        if raw_file and address is not None:
            self._addresses[part_index] = address
            read_array(raw_file.read_into, address, self._metadata.shape, selection, out)
            return True
        is_read = dataset is not None and self._try_read_dataset(dataset, selection, out)
        return is_read and not (self._open_linked_part and has_changed_since_opening(dataset))

    def _try_read_dataset(self, dataset: h5py.h5d.DatasetID, selection: Selection, out: Array) -> bool:
        """Read `selection` of the compatible `dataset` into `out`, chunk by chunk or whole. Return True on success."""
        metadata, store = self._metadata, self._store
        if store and store.pipeline and metadata.chunks:
            from slabcut.engine.codecs.per_chunk import decode_per_chunk

            fetch_chunk = partial(store.fetch_chunk, sibling=dataset)
            return decode_per_chunk(fetch_chunk, store.pipeline, metadata.chunks, selection, out)
        if not self.is_small:
            return False
        # Only libhdf5 can read it: it is compact, unwritten or in a file of its own, for example.
        values = np.zeros(metadata.shape, metadata.dtype)  # libhdf5 may leave unwritten elements unchanged
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values, self._memory_type)
        out[...] = get_subview(values, map(to_slice, selection))
        return True

    def _open_if_compatible(self, part_index: int) -> h5py.h5d.DatasetID | None:
        """Open the part, or return None if its file, shape, type or storage differs from the first, or it is scaled."""
        metadata = self._metadata
        try:
            if self._open_linked_part:
                dataset = self._open_linked_part(part_index).id
                is_usable = h5py.h5i.get_file_id(dataset).get_intent() == h5py.h5f.ACC_RDONLY
            else:
                dataset = h5py.h5d.open(self._file, encode_path(self._paths[part_index]))
                is_usable = dataset.fileno == self._file_number
            properties = dataset.get_create_plist()
            if (storage_layout := properties.get_layout()) == h5py.h5d.CHUNKED:
                has_same_chunks = properties.get_chunk() == metadata.chunks
                has_same_storage = has_same_chunks and read_filters(properties) == metadata.filters
            else:
                has_same_storage = not (
                    metadata.chunks or storage_layout == h5py.h5d.VIRTUAL or properties.get_external_count()
                )
            is_compatible = (
                has_same_storage and dataset.shape == metadata.shape and dataset.get_type().equal(self._stored_type)
            )
            return dataset if is_usable and is_compatible and not has_scaling_attributes(dataset) else None
        except (*H5_ERRORS, MissingDataError):
            return None
