"""The chunk store of an HDF5 dataset."""

import contextlib
import math
import operator
import threading
from collections.abc import Callable

import h5py
import numpy as np

from slabcut.engine.codecs.blosc import blosc2_frame
from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.codecs.pipeline import Codec, parse_pipeline
from slabcut.engine.config import config
from slabcut.engine.errors import DamagedChunkError, SlabcutError
from slabcut.engine.formats.hdf5 import btree
from slabcut.engine.formats.hdf5.chunk_index import (
    UNREADABLE,
    UNWRITTEN,
    ChunkIndex,
    RawChunks,
    list_chunks_with_libhdf5,
)
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import TruncationDetector, is_writable
from slabcut.engine.formats.hdf5.raw_file import get_raw_file
from slabcut.engine.runtime.blocks import compute_grid_shape
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import (
    Allocator,
    ArrayMetadata,
    ChunkLocations,
    ChunkStore,
    FetchedChunks,
    concatenate_chunks,
)
from slabcut.engine.types import Array, ByteArray, IntArray, Selection, Shape

# Costs are in units of the time that libhdf5 takes to list one chunk, about a microsecond.
_LOOKUP_COST = 3
_COPY_BYTES_PER_COST_UNIT = 2**12
_MISS_COST = 100
# The listing function, its cost per chunk, and its read path.
_LISTING_STRATEGIES = ((btree.list_chunks, 0.15, "B-tree listing"), (list_chunks_with_libhdf5, 1, "libhdf5 listing"))
_MAX_INDEXED_CHUNKS = 2**22


def create_damaged_chunk_error(name: str, chunk_offset: Shape, reason: str) -> DamagedChunkError:
    """Return the error for the chunk at `chunk_offset`. `reason` is a predicate, such as "cannot be decoded"."""
    return DamagedChunkError(f"{name}: the chunk at ({', '.join(map(str, chunk_offset))}) is damaged: it {reason}.")


class Hdf5ChunkStore(ChunkStore):
    """Fetches chunks through libhdf5, until enough are requested to justify an `index` that needs no lock.

    `read_fallback` reads a selection through libhdf5. It serves the chunks that no backend can decode.
    """

    def __init__(
        self, dataset: h5py.Dataset, metadata: ArrayMetadata, read_fallback: Callable[[Selection, Array], None]
    ) -> None:
        """Set up the store of the chunked `dataset`, which `metadata` describes, without an index yet.

        `read_fallback` reads a selection into an array through libhdf5, for chunks that no backend can decode.
        """
        assert metadata.chunks is not None
        self._dataset, self._truncation_detector = dataset, TruncationDetector(dataset.id)
        self._metadata = metadata
        self._read_fallback = read_fallback
        self._chunk_shape = metadata.chunks
        self._chunk_bytes = metadata.chunk_bytes
        self.pipeline = parse_pipeline(metadata.filters, self._chunk_bytes)
        self._grid_shape = compute_grid_shape(metadata.shape, metadata.chunks)
        self._full_chunk_counts = np.array(metadata.shape) // metadata.chunks
        self._lock = threading.RLock()
        self._lookup_cost = 0
        self._pending_strategies = (
            list(_LISTING_STRATEGIES) if math.prod(self._grid_shape) <= _MAX_INDEXED_CHUNKS else []
        )
        self._is_closed = False
        # libhdf5 crashes if it is asked for a dataset's only chunk while that exists only in its cache.
        self._needs_flush = math.prod(self._grid_shape) == 1 and is_writable(dataset.id)
        self.index: ChunkIndex | None = None
        self._fill_value: Array | None = None

    def prepare_read(self, chunk_count: int) -> None:
        """Count the cost of looking up `chunk_count` chunks, which builds the chunk index once that is cheaper.

        A writable dataset of one chunk is flushed first.
        """
        if self._needs_flush:
            with contextlib.suppress(*H5_ERRORS):  # the dataset is closed, which the read reports
                self._dataset.id.flush()
        if self._pending_strategies:
            self._add_lookup_cost(chunk_count * (_LOOKUP_COST + self._chunk_bytes // _COPY_BYTES_PER_COST_UNIT))

    def _add_lookup_cost(self, cost: int) -> None:
        """Add `cost` to that of the lookups so far, and build the index once listing the chunks costs less."""
        with self._lock:
            self._lookup_cost += cost
            while (
                self._pending_strategies
                and self._lookup_cost
                >= config.chunk_index_setup_cost + self._pending_strategies[0][1] * math.prod(self._grid_shape)
            ):
                list_chunks, _, read_path = self._pending_strategies.pop(0)
                with contextlib.suppress(*H5_ERRORS):  # single lookups still work, and identify any damage
                    if not self._is_closed and (file := get_raw_file(self._dataset)):
                        self.index = ChunkIndex(
                            file, list_chunks(file, self._dataset), self._chunk_shape, self._grid_shape
                        )
                        record_read_path(read_path)
                    self._pending_strategies = []

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch the chunk at each row of `chunk_coords` into a buffer from `allocate`, grouped by codec pipeline.

        Unwritten chunks are returned as the fill value, and those that no backend can decode are decoded by libhdf5.
        """
        index = self.index
        data, starts, sizes, masks = (
            index.read_chunks(chunk_coords, allocate, not self._metadata.filters)
            if index
            else self._read_unindexed_chunks(chunk_coords, allocate)
        )
        if self._metadata.filters and self._chunk_bytes in sizes.tolist():
            # A partial edge chunk may be stored unfiltered without a filter mask, which only libhdf5 can tell.
            masks[(sizes == self._chunk_bytes) & (chunk_coords >= self._full_chunk_counts).any(axis=1)] = UNREADABLE
        if self.pipeline and self.pipeline.codec is Codec.BLOSC2_FRAME:
            decompressed_bytes, view = self.pipeline.decompressed_bytes, data.data
            for slot, (start, end) in enumerate(zip(starts.tolist(), (starts + sizes).tolist(), strict=True)):
                if masks[slot] >= 0 and not blosc2_frame.parse_frame(view[start:end], decompressed_bytes):
                    masks[slot] = UNREADABLE
        if self.pipeline and not np.count_nonzero(masks):
            return FetchedChunks([(np.arange(len(masks)), EncodedChunks(self.pipeline, data, starts, sizes))])
        fetched = FetchedChunks()
        for mask in set(masks.tolist()):
            slots = np.flatnonzero(masks == mask)
            pipeline = parse_pipeline(self._metadata.filters, self._chunk_bytes, mask) if mask >= 0 else None
            if pipeline:
                fetched.encoded.append((slots, EncodedChunks(pipeline, data, starts[slots], sizes[slots])))
            elif mask == UNWRITTEN:
                fetched.decoded.append((slots, self.read_fill_value(chunk_coords[slots[0]])))
            else:
                fetched.decoded.extend(
                    (slot, self._decode_with_libhdf5(chunk_coords[slot[0]])) for slot in slots[:, None]
                )
        return fetched

    def fetch_chunk(self, chunk_coords: Shape, sibling: h5py.h5d.DatasetID | None = None) -> ByteArray | None:
        """Return the chunk at `chunk_coords` if `pipeline` decodes it, or else None.

        If `sibling` is given, fetch it from that dataset, which must have the same chunk shape, type and filters.
        """
        try:
            if sibling is None and (index := self.index):
                encoded_chunk = index.read_chunk(chunk_coords)
            else:
                mask, chunk = self._read_direct_chunk(
                    tuple(map(operator.mul, chunk_coords, self._chunk_shape)), sibling
                )
                encoded_chunk = None if mask else np.frombuffer(chunk, np.uint8)
        except (*H5_ERRORS, MemoryError):
            return None
        may_be_unfiltered = (
            encoded_chunk is not None and self._metadata.filters and len(encoded_chunk) == self._chunk_bytes
        )
        return None if may_be_unfiltered else encoded_chunk

    def locate_chunks(self, chunk_coords: IntArray) -> ChunkLocations | None:
        """Return the byte range of each chunk at `chunk_coords`.

        Return None if there is no index yet, or if a chunk is unwritten, unreadable or skipped a filter.
        """
        if not (index := self.index):
            return None
        offsets, sizes, masks = index.get_entries(chunk_coords)
        return None if masks.any() else ChunkLocations(index.file.read_into, offsets, sizes)

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return a `DamagedChunkError` with the dataset's name, the offset of the chunk `chunk_coords`, and `error`."""
        return create_damaged_chunk_error(self._metadata.name, self._get_chunk_offset(chunk_coords), str(error))

    def close(self) -> None:
        """Drop the chunk index and prevent its rebuilding. The dataset stays open."""
        self._is_closed, self.index = True, None  # without the lock, which may be held forever in a forked child

    def _get_chunk_offset(self, chunk_coords: IntArray | Shape) -> Shape:
        """Return the dataset coordinates of the first element of the chunk at `chunk_coords`."""
        return tuple(np.multiply(chunk_coords, self._chunk_shape).tolist())

    def _read_direct_chunk(self, chunk_offset: Shape, sibling: h5py.h5d.DatasetID | None = None) -> tuple[int, bytes]:
        """Return the filter mask and the stored bytes of the chunk at `chunk_offset`, in `sibling` if that is given.

        Raise OSError if truncation of the file may have cut the chunk short.
        """
        mask, chunk = (self._dataset.id if sibling is None else sibling).read_direct_chunk(chunk_offset)
        if chunk[-1:] == b"\0" and self._truncation_detector.is_truncated():
            raise OSError("the file ends early")
        return mask, chunk

    def _read_unindexed_chunks(self, chunk_coords: IntArray, allocate: Allocator) -> RawChunks:
        """Read the chunks at `chunk_coords` through libhdf5. One that it cannot return is marked `UNREADABLE`.

        Each miss counts toward building the index. Once that exists, all the chunks are read through it instead.
        """
        masks, chunks = [], []
        with self._lock:  # otherwise two threads would contend for h5py's lock at each chunk
            for chunk_offset in (chunk_coords * self._chunk_shape).tolist():
                try:
                    mask, chunk = self._read_direct_chunk(tuple(chunk_offset))
                except (*H5_ERRORS, MemoryError):  # unwritten or unreadable: libhdf5 fills it or reports it
                    mask, chunk = UNREADABLE, b""
                    self._add_lookup_cost(_MISS_COST)
                    if index := self.index:  # the index identifies unwritten chunks
                        return index.read_chunks(chunk_coords, allocate, not self._metadata.filters)
                masks.append(mask)
                chunks.append(chunk)
        return RawChunks(*concatenate_chunks(chunks, allocate), np.array(masks, np.int64))

    def read_fill_value(self, unwritten_coords: IntArray | Shape) -> Array:
        """Return the value of an unwritten chunk, such as the one at `unwritten_coords`, as a one-element array."""
        # The properties do not give it: if the fill time is "never", h5py gives zeros whatever the fill value.
        if self._fill_value is None:
            fill = np.empty((1,) * len(self._grid_shape), self._metadata.dtype)
            self._read_fallback(
                tuple(range(offset, offset + 1) for offset in self._get_chunk_offset(unwritten_coords)), fill
            )
            self._fill_value = fill
        return self._fill_value

    def _decode_with_libhdf5(self, chunk_coords: IntArray) -> Array:
        """Return the values of the chunk at `chunk_coords`. Elements beyond the dataset's end are uninitialized."""
        bounds = zip(self._get_chunk_offset(chunk_coords), self._chunk_shape, self._metadata.shape, strict=True)
        selection = tuple(range(start, min(start + extent, end)) for start, extent, end in bounds)
        chunk = np.empty(self._chunk_shape, self._metadata.dtype)
        self._read_fallback(selection, chunk[tuple(slice(len(indices)) for indices in selection)])
        return chunk
