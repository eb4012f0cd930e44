"""Selects the store that reads a dataset without libhdf5, and reads uncompressed datasets by byte range."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import h5py
import numpy as np

from slabcut.engine.codecs.pipeline import Codec, parse_pipeline
from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.chunk_index import UNWRITTEN, ChunkIndex
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.raw_file import get_raw_file
from slabcut.engine.indexing.projection import count_intersecting_chunks, iter_chunk_projections
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader
from slabcut.engine.storage.byte_store import ReadInto
from slabcut.engine.storage.strided import read_array
from slabcut.engine.types import Array, Selection, Shape, get_subview

ReadFallback: TypeAlias = Callable[[Selection, Array], None]


def create_direct_store(
    dataset: h5py.Dataset, metadata: ArrayMetadata, read_fallback: ReadFallback
) -> Hdf5ChunkStore | ArrayReader | None:
    """Return the store for a `dataset` whose decoded bytes need no conversion, or None if libhdf5 should read it.

    `read_fallback` reads a selection through libhdf5.
    """
    reader: _ContiguousReader | _ChunkedReader
    if not metadata.chunks:
        reader = _ContiguousReader(dataset, metadata, read_fallback)
    else:
        chunk_bytes = metadata.chunk_bytes
        if metadata.filters or chunk_bytes < config.min_partial_read_chunk_bytes:
            pipeline = parse_pipeline(metadata.filters, chunk_bytes)
            min_chunk_bytes = (
                config.min_tiled_chunk_bytes if pipeline and pipeline.may_be_tiled else config.min_blosc2_chunk_bytes
            )
            if not pipeline or (pipeline.codec is Codec.BLOSC2_FRAME and chunk_bytes < min_chunk_bytes):
                return None
            return Hdf5ChunkStore(dataset, metadata, read_fallback)
        reader = _ChunkedReader(dataset, metadata, read_fallback)
    return ArrayReader("CPU", reader.read, is_direct=True, close=reader.close)


def get_contiguous_address(dataset: h5py.h5d.DatasetID, metadata: ArrayMetadata) -> int | None:
    """Return the file address of the contiguous `dataset`, or None if it is unwritten.

    With a user block, libhdf5 reports an address even for an unwritten dataset.
    """
    is_written = dataset.get_storage_size() == metadata.nbytes
    return dataset.get_offset() if is_written else None


def _read_selection(
    read_into: ReadInto, address: int, shape: Shape, selection: Selection, out: Array, metadata: ArrayMetadata
) -> None:
    """Read `selection` into `out` with `read_into`, from the C-order array of `shape` at the byte `address`.

    An OSError is raised as a `SlabcutError` that names the dataset of `metadata`.
    """
    try:
        read_array(read_into, address, shape, selection, out)
    except OSError as error:
        raise SlabcutError(f"{metadata.name} cannot be read: {error.strerror or error}.") from None


class _ContiguousReader:
    """Reads a contiguous dataset by byte range, or with `read_fallback` if its address is unknown."""

    def __init__(self, dataset: h5py.Dataset, metadata: ArrayMetadata, read_fallback: ReadFallback) -> None:
        """Look up the raw file and address of `dataset`. If either is unavailable, reads use `read_fallback`."""
        self._metadata, self._read_fallback = metadata, read_fallback
        self._file, self._address = None, None
        with contextlib.suppress(*H5_ERRORS):
            self._file, self._address = get_raw_file(dataset), get_contiguous_address(dataset.id, metadata)

    def read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` by byte range, or through libhdf5 if the file or address is unavailable."""
        if (file := self._file) and self._address is not None:
            _read_selection(file.read_into, self._address, self._metadata.shape, selection, out, self._metadata)
        else:
            self._read_fallback(selection, out)

    def close(self) -> None:
        """Drop the reference to the raw file, so that later reads go through libhdf5."""
        self._file = None


class _ChunkedReader:
    """Reads only the selected byte ranges of large, unfiltered chunks."""

    def __init__(self, dataset: h5py.Dataset, metadata: ArrayMetadata, read_fallback: ReadFallback) -> None:
        """Create the chunk store that locates the unfiltered chunks of `dataset`. `read_fallback` uses libhdf5."""
        assert metadata.chunks
        self._metadata, self._read_fallback, self._chunk_shape = metadata, read_fallback, metadata.chunks
        self._chunk_store = Hdf5ChunkStore(dataset, metadata, read_fallback)
        self.close = self._chunk_store.close

    def read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out` by byte range, or through libhdf5 without an index or for irregular chunks."""
        self._chunk_store.prepare_read(math.prod(map(count_intersecting_chunks, selection, self._chunk_shape)))
        if not (index := self._chunk_store.index):
            self._read_fallback(selection, out)
            return
        column_shape = (self._metadata.shape[0], *self._chunk_shape[1:])
        for chunk_coords, column_slices, out_selection in iter_chunk_projections(selection, column_shape):
            column_selection = tuple(map(range.__getitem__, map(range, column_shape), column_slices))
            column = _ChunkColumn(
                self._chunk_store, index, chunk_coords[1:], math.prod(self._chunk_shape) * out.itemsize
            )
            try:
                _read_selection(
                    column.read_into, 0, column_shape, column_selection, get_subview(out, out_selection), self._metadata
                )
            except _IrregularChunkError:
                self._read_fallback(
                    tuple(map(range.__getitem__, selection, out_selection)), get_subview(out, out_selection)
                )


class _IrregularChunkError(Exception):
    """A chunk is unreadable or has the wrong size, so libhdf5 must read it or report the cause."""


class _ChunkColumn(NamedTuple):
    """Presents the chunks at `trailing_coords` along the first axis as one contiguous array.

    A few rows of many frames then need one strided read, not one for each chunk.
    """

    store: Hdf5ChunkStore
    chunk_index: ChunkIndex
    trailing_coords: Shape
    chunk_bytes: int

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `offset` of the concatenated chunks.

        An unwritten chunk gives the fill value. Raise `_IrregularChunkError` for one that is unreadable or has the
        wrong size.
        """
        while out:
            row_index, offset_in_chunk = divmod(offset, self.chunk_bytes)
            destination, chunk_coords = out[: self.chunk_bytes - offset_in_chunk], (row_index, *self.trailing_coords)
            address, size, mask = self.chunk_index.get_entry(chunk_coords)
            if mask == UNWRITTEN:
                fill = self.store.read_fill_value(chunk_coords)
                np.frombuffer(destination, fill.dtype)[:] = fill.ravel()
            elif mask < 0 or size != self.chunk_bytes:
                raise _IrregularChunkError
            else:
                self.chunk_index.file.read_into(address + offset_in_chunk, destination)
            offset, out = offset + len(destination), out[len(destination) :]
