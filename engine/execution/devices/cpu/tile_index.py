"""Locates the tiles (blocks) of Blosc2 chunks, and decodes any subset of them."""

import math

import numpy as np

from slabcut.engine.codecs.blosc import blosc2_frame
from slabcut.engine.codecs.blosc.blocks import (
    BLOCK_OFFSET_BYTES,
    compute_block_ends,
    compute_prefix_bytes,
    decode_with_blosc2,
    write_container_prefix,
)
from slabcut.engine.codecs.framing import BLOSC_MEMCPYED
from slabcut.engine.config import config
from slabcut.engine.runtime.blocks import compute_grid_shape
from slabcut.engine.runtime.buffer_pool import ScratchBuffers
from slabcut.engine.sources.base import ChunkLocations, allocate_bytes
from slabcut.engine.storage.byte_store import read_byte_ranges
from slabcut.engine.types import ByteArray, IntArray, Shape

TILE_ERRORS = (OSError, RuntimeError, ValueError)

_MAX_BLOCK_BYTES = 2**23  # each thread holds one
_MAX_AXIS_COUNT = 16  # copying to the output needs four times as many axes, and NumPy allows 64
_MAX_SMALL_BLOCK_COUNT = 64  # with more, the offset table would be large relative to the data


class TileIndex:
    """The byte range of every tile of the chunks at `locations`, which have `shape` and `itemsize`.

    The constructor raises one of `TILE_ERRORS` unless all chunks are valid and have the same tile shape.
    """

    def __init__(self, locations: ChunkLocations, shape: Shape, itemsize: int) -> None:
        """Read the headers and offset tables of the Blosc2 chunks at `locations`, to find each tile's byte range.

        `shape` and `itemsize` describe one chunk. Raise one of `TILE_ERRORS` unless all chunks are valid and have the
        same supported tile shape.
        """
        read_into, addresses, sizes = locations
        self._read_into, chunk_bytes = read_into, math.prod(shape) * itemsize
        prefixes, frames = np.zeros((len(sizes), config.tile_header_read_bytes), np.uint8), []
        for address, stored_bytes, prefix in zip(addresses.tolist(), sizes.tolist(), prefixes, strict=True):
            read_into(address, prefix.data[:stored_bytes])
            if not (frame := blosc2_frame.parse_frame(prefix.data, chunk_bytes, stored_bytes)) or not frame.is_tiled:
                raise ValueError("a frame is invalid or not tiled")
            frames.append(frame)
        ((start, declared_shape, block_shape),) = {
            (frame.chunk_slice.start, frame.shape, frame.block_shape) for frame in frames
        }
        self.block_shape = (
            shape if block_shape == declared_shape else _map_block_shape(shape, itemsize, declared_shape, block_shape)
        )
        self.grid_shape = compute_grid_shape(shape, self.block_shape)
        block_count, block_bytes = math.prod(self.grid_shape), math.prod(block_shape)
        has_many_small_blocks = block_count > _MAX_SMALL_BLOCK_COUNT and block_bytes < config.small_tile_bytes
        if has_many_small_blocks or block_bytes > _MAX_BLOCK_BYTES or len(shape) > _MAX_AXIS_COUNT:
            raise ValueError("the block shape is unsupported")

        index_by_header: dict[bytes, int] = {}
        self._header_indices = np.array(
            [index_by_header.setdefault(frame.header, len(index_by_header)) for frame in frames]
        )
        self._headers = list(index_by_header)
        header_bytes = blosc2_frame.CHUNK_HEADER_BYTES
        starts = np.tile(header_bytes + np.arange(block_count) * block_bytes, (len(frames), 1))
        self._sizes = np.full_like(starts, block_bytes)
        if len(compressed_indices := np.flatnonzero([_is_compressed(frame.header) for frame in frames])):
            table_offset, table_bytes = start + header_bytes, BLOCK_OFFSET_BYTES * block_count
            table = prefixes[compressed_indices, table_offset : table_offset + table_bytes]
            if table.shape[1] < table_bytes:
                table, _ = read_byte_ranges(
                    read_into,
                    addresses[compressed_indices] + table_offset,
                    np.full(len(compressed_indices), table_bytes),
                    allocate_bytes,
                    True,
                )
            starts[compressed_indices] = block_starts = table.view("<i4").reshape(-1, block_count)
            chunk_sizes = np.array([frames[chunk_index].chunk_slice.stop - start for chunk_index in compressed_indices])
            self._sizes[compressed_indices] = (
                compute_block_ends(block_starts, header_bytes + table_bytes, chunk_sizes) - block_starts
            )
        self._addresses = starts + (addresses + start)[:, None]

    def decode_blocks(
        self, chunk_indices: IntArray, block_coords: IntArray, out: ByteArray, scratch: ScratchBuffers
    ) -> None:
        """Decode the block at `block_coords[i]` of the chunk `chunk_indices[i]` into `out[i]`, for each i."""
        block_indices = np.ravel_multi_index(tuple(block_coords.T), self.grid_shape)
        header_indices = self._header_indices[chunk_indices]
        for header_index in set(header_indices.tolist()):
            rows = np.flatnonzero(header_indices == header_index)
            header, key = self._headers[header_index], (chunk_indices[rows], block_indices[rows])
            destination = out if len(rows) == len(out) else out[rows]
            self._decode_block_group(header, self._addresses[key], self._sizes[key], destination.reshape(-1), scratch)
            if destination is not out:
                out[rows] = destination

    def _decode_block_group(
        self, header: bytes, addresses: IntArray, sizes: IntArray, out: ByteArray, scratch: ScratchBuffers
    ) -> None:
        """Decode the blocks at `addresses`, whose chunks share `header`, into `out`. An empty header means zeros."""
        if not header:
            out[:] = 0
        elif not _is_compressed(header):
            read_byte_ranges(self._read_into, addresses, sizes, lambda _: out, packed=True)
        else:
            header_bytes, container = compute_prefix_bytes(header, len(sizes)), out

            def allocate(size: int) -> ByteArray:
                """Set `container` to a scratch buffer, and return the `size` bytes after its Blosc prefix."""
                nonlocal container
                container = scratch("stored", header_bytes + size)
                return container[header_bytes:]

            _, starts = read_byte_ranges(self._read_into, addresses, sizes, allocate)
            write_container_prefix(container, header, starts, len(out))
            decode_with_blosc2(container, out)


def _map_block_shape(shape: Shape, itemsize: int, declared_shape: Shape, block_shape: Shape) -> Shape:
    """Convert a frame's `block_shape`, whose last axis counts bytes, from `declared_shape` to the axes of `shape`.

    The shapes may differ by axes of length 1, as the chunks of a stack and of its parts do. Raise ValueError if they
    differ otherwise, or a block splits an element.
    """
    block_extents = [
        block_extent for extent, block_extent in zip(declared_shape[:-1], block_shape, strict=False) if extent > 1
    ]
    has_same_extents = [axis_extent for axis_extent in declared_shape[:-1] if axis_extent > 1] == [
        axis_extent for axis_extent in shape if axis_extent > 1
    ]
    if not has_same_extents or math.prod(block_extents) * itemsize != math.prod(block_shape):
        raise ValueError("the frames have another shape")
    return tuple(block_extents.pop(0) if extent > 1 else 1 for extent in shape)


def _is_compressed(header: bytes) -> bool:
    """Return False if the chunk `header` is empty (all values are zero) or marks uncompressed blocks."""
    return bool(header) and not header[2] & BLOSC_MEMCPYED
