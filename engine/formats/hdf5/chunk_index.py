"""The file address, size and filter mask of each chunk of a dataset."""

import contextlib
import struct
from typing import NamedTuple

import h5py
import numpy as np

from slabcut.engine.sources.base import Allocator
from slabcut.engine.storage.byte_store import ByteStore, read_byte_ranges
from slabcut.engine.types import ByteArray, IntArray, Shape

UNWRITTEN = -1
UNREADABLE = -2


class RawChunks(NamedTuple):
    """Stored chunks in one buffer. Chunk i is the `sizes[i]` bytes at `starts[i]` of `data`."""

    data: ByteArray
    starts: IntArray
    sizes: IntArray
    masks: IntArray
    """Each chunk's filter mask, or `UNWRITTEN` or `UNREADABLE`."""


class ChunkIndex:
    """A table of all chunks of a dataset, through which any thread reads them from `file` without h5py's lock."""

    def __init__(self, file: ByteStore, chunk_table: IntArray, chunk_shape: Shape, grid_shape: Shape) -> None:
        """Index the chunks of `chunk_shape` in `file` by their coordinates in a grid of `grid_shape`.

        Each row of `chunk_table` has a chunk's offset on each axis, address, size and filter mask. A chunk outside the
        file is marked `UNREADABLE`. Raise ValueError if the offsets are misaligned or out of order.
        """
        self.file = file
        self._entries = np.zeros((*grid_shape, 3), np.int64)
        self._entries[..., 2] = UNWRITTEN
        self._grid_strides = np.array(self._entries.strides[:-1]) // self._entries.strides[-2]
        offsets, sizes, masks = chunk_table[:, -3:].T
        is_outside_file = (offsets < 0) | (sizes < 0) | (sizes > file.get_size() - offsets)
        masks[is_outside_file], sizes[is_outside_file] = UNREADABLE, 0
        flat_indices, is_in_grid = np.zeros(len(chunk_table), np.int64), np.ones(len(chunk_table), bool)
        # One column at a time, since NumPy is slow on short rows.
        for chunk_offsets, extent, chunk_count in zip(chunk_table.T, chunk_shape, grid_shape, strict=False):
            chunk_coords = chunk_offsets // extent
            if (chunk_coords * extent != chunk_offsets).any():
                raise ValueError("a chunk offset is not a multiple of the chunk shape")
            is_in_grid &= (chunk_coords >= 0) & (chunk_coords < chunk_count)
            flat_indices = flat_indices * chunk_count + chunk_coords
        flat_indices = flat_indices[is_in_grid]
        if (flat_indices[:-1] >= flat_indices[1:]).any():
            raise ValueError("the index is out of order, so libhdf5's search may find other chunks")
        for column, values in zip(self._entries.reshape(-1, 3).T, (offsets, sizes, masks), strict=True):
            column[flat_indices] = values[is_in_grid]

    def get_entry(self, chunk_coords: Shape) -> list[int]:
        """Return the address, size and filter mask of the chunk at `chunk_coords`."""
        entry: list[int] = self._entries[chunk_coords].tolist()
        return entry

    def read_chunk(self, chunk_coords: Shape) -> ByteArray | None:
        """Return the encoded chunk at `chunk_coords`, or None if it is unwritten, unreadable or skipped a filter."""
        offset, size, mask = self.get_entry(chunk_coords)
        if mask:
            return None
        self.file.read_into(offset, (chunk := np.empty(size, np.uint8)).data)
        return chunk

    def get_entries(self, chunk_coords: IntArray) -> IntArray:
        """Return three rows for the chunks at `chunk_coords`: their addresses, sizes and filter masks."""
        entries: IntArray = self._entries.reshape(-1, 3).take(chunk_coords.dot(self._grid_strides), axis=0)
        return entries.T

    def read_chunks(self, chunk_coords: IntArray, allocate: Allocator, packed: bool) -> RawChunks:
        """Read the chunks at `chunk_coords` into one buffer. If `packed` is True, they are in order, with no gaps.

        The buffer comes from `allocate`. After an I/O error, all the chunks are marked `UNREADABLE`.
        """
        offsets, sizes, masks = self.get_entries(chunk_coords)
        try:
            data, starts = read_byte_ranges(self.file.read_into, offsets, sizes, allocate, packed)
        except OSError:  # the file was truncated after the listing, and libhdf5 will identify the chunk
            return RawChunks(np.empty(0, np.uint8), offsets, sizes, np.full_like(masks, UNREADABLE))
        return RawChunks(data, starts, sizes, masks)


def list_chunks_with_libhdf5(file: ByteStore, dataset: h5py.Dataset) -> IntArray:
    """Return a row for each written chunk of `dataset`: its offset on each axis, address, size and filter mask.

    This works for any kind of chunk index. Raise ValueError if libhdf5's listing cannot be trusted.
    """
    unlimited_axes = [axis for axis, limit in enumerate(dataset.maxshape) if limit is None]
    if len(unlimited_axes) == 1 and unlimited_axes[0]:
        raise ValueError("libhdf5 lists chunks at wrong coordinates if the only unlimited axis is not the first")
    table_bytes, column_count = bytearray(), len(dataset.chunks) + 3
    pack = struct.Struct(f"{column_count}Q").pack
    dataset.id.chunk_iter(lambda info: table_bytes.extend(pack(*info[0], info[2], info[3], info[1])))
    chunk_table = np.frombuffer(table_bytes, np.int64).reshape(-1, column_count)
    if len(chunk_table):
        chunk_table[:, -3] += _find_base_address(file, dataset, chunk_table[chunk_table[:, -2].argmin()].tolist())
    return chunk_table


def _find_base_address(file: ByteStore, dataset: h5py.Dataset, entry: list[int]) -> int:
    """Return the offset to add to libhdf5's listed addresses, found by reading the chunk in the table row `entry`.

    Whether those addresses include the user block depends on the version of libhdf5. Raise ValueError unless exactly
    one of 0 and the user block's size gives the chunk's bytes.
    """
    *chunk_offset, offset, size, _ = entry
    if not (user_block_bytes := dataset.file.userblock_size):
        return 0
    expected, actual = dataset.id.read_direct_chunk(tuple(chunk_offset))[1], bytearray(size)
    matching_addresses = []
    for base_address in (0, int(user_block_bytes)):
        with contextlib.suppress(OSError):
            file.read_into(offset + base_address, memoryview(actual))
            matching_addresses += [base_address] * (actual == expected)
    (base_address,) = matching_addresses
    return base_address
