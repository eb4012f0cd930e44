"""Retains a source's stored chunks as they are read, so that an export copies whole chunks without recompressing."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.codecs.pipeline import CodecPipeline, Filter, parse_writable_pipeline
from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.compression import get_creation_values
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.formats.hdf5.stacks.concatenated import ConcatenatedSource
from slabcut.engine.indexing.index_list import AxisIndices, IndexList, to_ascending
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Allocator, ChunkStore, DerivedSource, FetchedChunks
from slabcut.engine.types import IntArray, Shape, Slices


def can_copy_chunks(expression: ArrayExpression, chunks: Shape, filters: tuple[Filter, ...]) -> bool:
    """Return whether whole output chunks of shape `chunks` with `filters` would equal stored chunks of `expression`."""
    metadata = expression.source.metadata
    filter_settings = [
        [(filter_spec.id, get_creation_values(filter_spec)) for filter_spec in filter_list]
        for filter_list in (filters, metadata.filters)
    ]
    if (
        expression.stages
        or not filters
        or filter_settings[0] != filter_settings[1]
        or metadata.chunks is None
        or chunks != expression.chunks
    ):
        return False
    non_unit_axes = [axis for axis, extent in enumerate(metadata.chunks) if extent > 1]
    return (
        [axis for axis in expression.axis_order if axis in non_unit_axes] == non_unit_axes
        and all(_has_aligned_chunks(expression.ranges[axis], metadata.chunks[axis]) for axis in non_unit_axes)
        and parse_writable_pipeline(metadata.filters, math.prod(chunks) * metadata.dtype.itemsize) is not None
        and isinstance(expression.source.store, Hdf5ChunkStore | ConcatenatedSource)
    )


def _has_aligned_chunks(indices: AxisIndices, chunk_extent: int) -> bool:
    """Return True if output chunks of `chunk_extent` elements along an axis with `indices` align with source chunks."""
    if isinstance(indices, IndexList):
        return bool((_match_listed_chunks(indices, chunk_extent) >= 0).any())
    return indices.step == 1 and indices.start % chunk_extent == 0


def _match_listed_chunks(indices: IndexList, chunk_extent: int) -> IntArray:
    """Return for each output chunk of `chunk_extent` of `indices` the index of the equal source chunk, or else -1."""
    rows = indices.array[: len(indices) // chunk_extent * chunk_extent].reshape(-1, chunk_extent)
    chunk_indices = rows[:, 0] // chunk_extent
    is_whole = (rows == (chunk_indices * chunk_extent)[:, None] + np.arange(chunk_extent)).all(axis=1)
    return np.append(np.where(is_whole, chunk_indices, -1), np.full(int(len(indices) > rows.size), -1))


def _to_chunk_keys(chunk_coords: IntArray) -> list[bytes]:
    """Return a hashable key for each row of the int64 array `chunk_coords`."""
    keys: list[bytes] = np.ascontiguousarray(chunk_coords).view(f"V{8 * chunk_coords.shape[1]}")[:, 0].tolist()
    return keys


class ChunkPassthroughSource(DerivedSource, ChunkStore):
    """Wraps the source of an `expression` that `can_copy_chunks` accepts, and retains the chunks that it fetches.

    Retained chunks are still decoded, to validate them, but their values in the resulting block are undefined,
    unless a list repeats an index.
    """

    def __init__(self, expression: ArrayExpression) -> None:
        """Wrap the chunked source of `expression`. No chunk is retained until `retained_pipeline` is set."""
        super().__init__(expression.source)
        self.metadata = expression.source.metadata
        self.retained_pipeline: CodecPipeline | None = None
        """Whole chunks with this codec pipeline are retained until `pop_chunks`. With None, no chunk is retained."""
        store = expression.source.store
        assert isinstance(store, Hdf5ChunkStore | ConcatenatedSource)
        self._expression, self._store = expression, store
        stops = (to_ascending(indices)[-1] + 1 for indices in expression.ranges)
        self._full_chunk_stops = list(map(int.__floordiv__, stops, self.metadata.chunks or ()))
        self._chunk_matches: dict[int, IntArray] = {}
        """For each source axis with a list, the source chunk that equals each output chunk, or -1."""
        self._sorted_matches: dict[int, IntArray] = {}
        for axis, (indices, extent) in enumerate(zip(expression.ranges, self.metadata.chunks or (), strict=False)):
            if isinstance(indices, IndexList):
                self._chunk_matches[axis] = _match_listed_chunks(indices, extent)
                self._sorted_matches[axis] = np.sort(self._chunk_matches[axis])
        # A repeated chunk may be needed again after it is popped, so its values must be decoded too.
        self._has_repeats = any(len(to_ascending(indices)) < len(indices) for indices in expression.ranges)
        self._retained_chunks: dict[bytes, memoryview] = {}

    def pop_chunks(self, slices: Slices) -> list[Any]:
        """Remove and return the stored bytes of each chunk of the output block `slices`, or None if not retained."""
        expression, chunks = self._expression, self.metadata.chunks or ()
        axis_pairs = zip(slices, expression.chunks or (), strict=True)
        grid = np.mgrid[tuple(slice(axis_slice.start, axis_slice.stop, step) for axis_slice, step in axis_pairs)]
        positions = np.zeros((len(expression.ranges), grid[0].size), np.int64)
        positions[list(expression.axis_order)] = grid.reshape(len(grid), -1)
        chunk_coords = np.empty((grid[0].size, len(chunks)), np.int64)
        for axis, (indices, extent) in enumerate(zip(expression.ranges, chunks, strict=False)):
            if isinstance(indices, range):
                chunk_coords[:, axis] = (indices.start + positions[axis] * indices.step) // extent
            else:
                chunk_coords[:, axis] = self._chunk_matches[axis][positions[axis] // extent]
        keys = _to_chunk_keys(chunk_coords)
        popped_chunks = {key: self._retained_chunks.pop(key, None) for key in set(keys)}
        return list(map(popped_chunks.__getitem__, keys))

    @property
    def store(self) -> "ChunkPassthroughSource":
        """This object, which is its own chunk store so that it sees every fetched chunk."""
        return self

    def prepare_read(self, chunk_count: int) -> None:
        """Let the wrapped store prepare for a read of `chunk_count` chunks."""
        self._store.prepare_read(chunk_count)

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch `chunk_coords` from the wrapped store, and retain a copy of each whole chunk with `retained_pipeline`.

        Retained chunks are returned only for validation, so their decoded values are undefined.
        """
        fetched = self._store.fetch_chunks(chunk_coords, allocate, context)
        # A partially selected chunk is never retained, since it contains data from outside the selection.
        is_full_chunk = np.asarray((chunk_coords < self._full_chunk_stops).all(axis=1))
        for axis, matches in self._sorted_matches.items():
            chunk_indices = chunk_coords[:, axis]
            is_full_chunk &= matches.take(matches.searchsorted(chunk_indices), mode="clip") == chunk_indices
        groups, retained_count = [], 0
        for slots, encoded in fetched.encoded:
            is_retained = is_full_chunk[slots] & (encoded.pipeline == self.retained_pipeline)
            if len(starts := encoded.starts[is_retained]):
                data, ends = encoded.data.copy().data, starts + encoded.sizes[is_retained]
                byte_slices = map(slice, starts.tolist(), ends.tolist())
                keys = _to_chunk_keys(chunk_coords[slots[is_retained]])
                self._retained_chunks.update(zip(keys, map(data.__getitem__, byte_slices), strict=True))
                retained_count += len(starts)
            # Unshuffling cannot fail, so validation skips it unless a checksum follows it.
            validation_pipeline = (
                encoded.pipeline
                if encoded.pipeline.has_inner_checksum
                else replace(encoded.pipeline, shuffle_itemsize=0)
            )
            for mask, pipeline in ((is_retained, validation_pipeline), (~is_retained, encoded.pipeline)):
                if mask.any():
                    subset = EncodedChunks(pipeline, encoded.data, encoded.starts[mask], encoded.sizes[mask])
                    groups.append((slots[mask], subset))
        if self._has_repeats:
            return fetched
        return FetchedChunks(groups, fetched.decoded, is_validation_only=retained_count == len(chunk_coords))

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the wrapped store's error for the chunk at `chunk_coords`, whose decoding raised `error`."""
        return self._store.create_error(chunk_coords, error)
