"""Many datasets as one source. If they share a chunk grid, a backend decodes their chunks as those of one dataset."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.codecs.pipeline import CodecPipeline
from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.source import Hdf5Source
from slabcut.engine.formats.hdf5.stacks.levels import StackLevels
from slabcut.engine.formats.hdf5.stacks.part_reader import MIN_PARALLEL_PART_BYTES, PartReader, StackParts
from slabcut.engine.formats.hdf5.stacks.parts import Part, ReadValues
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import (
    Allocator,
    ArrayMetadata,
    ArrayReader,
    ChunkStore,
    DerivedSource,
    FetchedChunks,
    ResolutionLevel,
    Source,
    allocate_bytes,
)
from slabcut.engine.storage.byte_store import ByteStore
from slabcut.engine.types import Array, IntArray, Selection, Shape, get_subview


class ConcatenatedSource(DerivedSource, ChunkStore):
    """A stack of `parts`. `sample_part` gives its chunk shape and filters, and `parent_source` holds its file open."""

    parent_source: Hdf5Source
    has_parts = True

    def __init__(
        self,
        parent_source: Hdf5Source,
        metadata: ArrayMetadata,
        parts: StackParts,
        sample_part: Part | None,
        read_values: ReadValues,
        levels: StackLevels | None = None,
    ) -> None:
        """Present `parts` as one array with `metadata`, and with the chunk shape and filters of any `sample_part`.

        `parent_source` holds the file open. `read_values` reads the parts whose chunks cannot be fetched directly.
        `levels` are the coarser levels of the stack's pyramid.
        """
        super().__init__(parent_source)
        self._levels = levels
        self._parts, self._part_grid = parts, parts.part_grid
        self._reader = PartReader(parent_source, metadata, parts, read_values)
        chunk_shape = sample_part.get_chunk_shape(len(metadata.shape)) if sample_part else None
        filters = sample_part.array.metadata.filters if sample_part else ()
        self.metadata = replace(
            metadata,
            chunks=chunk_shape,
            filters=filters,
            validate_before_read=self._reader.get_selected_files,
            validate_after_read=self._reader.validate_after_read,
        )
        self._chunk_shape = chunk_shape or ()
        store = None if parts.homogeneous_reader else _get_store_or_none(sample_part)
        has_large_parts = metadata.nbytes >= len(self._part_grid.starts) * MIN_PARALLEL_PART_BYTES
        self._is_direct = (
            not parts.homogeneous_reader.is_small
            if parts.homogeneous_reader
            else has_large_parts and isinstance(store, ArrayReader) and store.is_direct
        )
        # A backend that decodes the parts reports its own name.
        self._decoder_name = "" if isinstance(store, ChunkStore) else "CPU"
        self._is_chunk_store = bool(
            sample_part
            and chunk_shape
            and isinstance(store, ChunkStore)
            and self._part_grid.is_chunk_aligned(chunk_shape)
            and sample_part.has_matching_chunks(chunk_shape, metadata.dtype)
        )

    @property
    def store(self) -> ChunkStore | ArrayReader:
        """This source as a chunk store if the parts align with its chunk grid, or else a part-by-part reader."""
        self.parent_source.require_open()
        if self._is_chunk_store:
            return self
        return ArrayReader(self._decoder_name, self._reader.read, self._is_direct)

    def get_files(self) -> set[Path]:
        """Return the files of the parent source and of all parts, which may open every part."""
        return self.parent_source.get_files() | self._parts.get_files()

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files that contain or describe `selection`. Unlike `get_files`, this does not open every part."""
        return self.parent_source.get_metadata_files() | self._reader.get_selected_files(selection)

    def get_byte_stores(self, selection: Selection) -> set[ByteStore]:
        """Return the byte stores of the parts in `selection`, or none if a part has none or too many are needed."""
        self.require_open()
        return self._reader.get_byte_stores(selection)

    def find_resolution_levels(self) -> tuple[ResolutionLevel, ...]:
        """Return the coarser levels of the stack, finest first."""
        self.require_open()
        return self._levels.find_levels() if self._levels else ()

    def open_related_dataset(self, path: str) -> Source:
        """Open the level `path` of `find_resolution_levels` as a stack, or else the dataset `path` of the file."""
        self.require_open()
        return (self._levels and self._levels.open_level(path)) or super().open_related_dataset(path)

    def close(self) -> None:
        """Close the open levels and parts, and the parent source."""
        if self._levels:
            self._levels.close()
        self._reader.close()
        self.parent_source.close()

    def _get_part_store(self, part: Part) -> ChunkStore | None:
        """Return the chunk store of `part`, or None unless it has one whose chunks are chunks of the stack."""
        if part.is_truncated or not part.has_matching_chunks(self._chunk_shape, self.metadata.dtype):
            return None
        return None if isinstance(store := part.array.store, ArrayReader) else store

    def _to_part_chunk_coords(self, part_index: int, part: Part, chunk_offsets: IntArray) -> IntArray:
        """Convert rows of `chunk_offsets` in the stack to coordinates in the chunk grid of the part's dataset."""
        region_offsets = self._part_grid.to_part_coordinates(part_index, chunk_offsets)
        return part.to_dataset_chunk_coords(region_offsets // self._chunk_shape)

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch the stack's chunk at each row of `chunk_coords` from its part, into one buffer from `allocate`.

        Chunks of a part with another chunk grid or type are returned decoded, and absent ones as the fill value.
        """
        chunk_offsets = chunk_coords * self._chunk_shape
        part_indices = self._part_grid.get_part_indices(chunk_offsets)
        if part_indices[0] == part_indices[-1] and (part_indices == part_indices[0]).all():
            return self._fetch_part_chunks(int(part_indices[0]), chunk_offsets, allocate, context)
        order = part_indices.argsort(kind="stable")
        slots_by_part = np.split(order, np.flatnonzero(np.diff(part_indices[order])) + 1)
        part_results = [
            (slots, self._fetch_part_chunks(int(part_indices[slots[0]]), chunk_offsets[slots], allocate_bytes, context))
            for slots in slots_by_part
        ]
        return _merge_fetched_chunks(part_results, allocate)

    def _fetch_part_chunks(
        self, part_index: int, chunk_offsets: IntArray, allocate: Allocator, context: ExecutionContext
    ) -> FetchedChunks:
        """Fetch the stack's chunks at the rows of `chunk_offsets`, which all lie in the part `part_index`.

        They are returned as the fill value if the part is absent, and decoded if it has another chunk grid or type.
        """
        part, fill = self._reader.get_part_if_present(part_index), self._reader.fill_value
        if part is None:
            return FetchedChunks(decoded=[(np.arange(len(chunk_offsets)), fill)])
        if (store := self._get_part_store(part)) is None:
            chunks = self._read_decoded_chunks(part_index, chunk_offsets, context.create_fetch_context())
            return FetchedChunks(decoded=list(zip(np.arange(len(chunks))[:, None], chunks, strict=True)))
        store.prepare_read(len(chunk_offsets))
        fetched = store.fetch_chunks(self._to_part_chunk_coords(part_index, part, chunk_offsets), allocate, context)
        part.array.require_valid_addresses()
        decoded_chunks = [
            (slots, values.view(self.metadata.dtype).reshape(fill.shape if values.size == 1 else self._chunk_shape))
            for slots, values in fetched.decoded
        ]
        return FetchedChunks(fetched.encoded, decoded_chunks)

    def _read_decoded_chunks(self, part_index: int, chunk_offsets: IntArray, context: ExecutionContext) -> list[Array]:
        """Return the values of the stack's chunks at `chunk_offsets`, from a part with another chunk grid or type.

        Chunks that are close together are read at once, so that the part decodes fewer chunks twice.
        """
        start, stop = chunk_offsets.min(axis=0), chunk_offsets.max(axis=0) + self._chunk_shape
        if math.prod(((stop - start) // self._chunk_shape).tolist()) > 2 * len(chunk_offsets):
            return [self._read_decoded_chunks(part_index, offset, context)[0] for offset in chunk_offsets[:, None]]
        values = np.zeros(stop - start, self.metadata.dtype)
        selection = tuple(map(range, start.tolist(), np.minimum(stop, self.metadata.shape).tolist()))
        self._reader.read_part(part_index, selection, values, context, defer_validation=True)
        return [
            get_subview(values, map(slice, offset, offset + self._chunk_shape)).copy()
            for offset in chunk_offsets - start
        ]

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the error for the stack's chunk `chunk_coords`, whose decoding raised `error`, naming its part."""
        chunk_offsets = np.array([chunk_coords]) * self._chunk_shape
        (part_index,) = self._part_grid.get_part_indices(chunk_offsets).tolist()
        part = self._reader.get_part_if_present(part_index)
        assert part is not None
        store = self._get_part_store(part)
        assert store is not None
        (part_chunk_coords,) = self._to_part_chunk_coords(part_index, part, chunk_offsets).tolist()
        return store.create_error(tuple(part_chunk_coords), error)


def _get_store_or_none(part: Part | None) -> ChunkStore | ArrayReader | None:
    """Return the store of `part`, or None if there is no part or its store cannot be created."""
    try:
        return part.array.store if part else None
    except SlabcutError:  # reading that part reports the error
        return None


def _merge_fetched_chunks(part_results: list[tuple[IntArray, FetchedChunks]], allocate: Allocator) -> FetchedChunks:
    """Merge the slots and chunks of all parts into one buffer from `allocate` and one group per pipeline."""
    decoded_chunks = [
        (slots[part_slots], values) for slots, fetched in part_results for part_slots, values in fetched.decoded
    ]
    part_results = [(slots, fetched) for slots, fetched in part_results if fetched.encoded]
    buffers = [fetched.encoded[0][1].data for _, fetched in part_results]
    if not buffers:
        return FetchedChunks(decoded=decoded_chunks)
    data = np.concatenate(buffers, out=allocate(sum(map(len, buffers))))
    groups: dict[CodecPipeline, list[tuple[IntArray, IntArray, IntArray]]] = {}
    offset = 0
    for (slots, fetched), buffer in zip(part_results, buffers, strict=True):
        for part_slots, encoded_chunks in fetched.encoded:
            groups.setdefault(encoded_chunks.pipeline, []).append(
                (slots[part_slots], encoded_chunks.starts + offset, encoded_chunks.sizes)
            )
        offset += len(buffer)
    merged_groups = []
    for pipeline, rows in groups.items():
        slots, starts, sizes = map(np.concatenate, zip(*rows, strict=True))
        order = slots.argsort()
        merged_groups.append((slots[order], EncodedChunks(pipeline, data, starts[order], sizes[order])))
    return FetchedChunks(merged_groups, decoded_chunks)
