"""Builds Blosc containers from a subset of a chunk's blocks, so that those are decoded without the others.

A container is a header, the offset of each block, and the blocks. Blocks are independent unless they use a delta filter
or a dictionary. Only the last block may be short, and a short block cannot be the only one.
"""

import itertools

import numpy as np

from slabcut.engine.codecs.framing import BLOSC_HEADER, BLOSC_MEMCPYED
from slabcut.engine.types import ByteArray, IntArray

BLOCK_OFFSET_BYTES = 4

_DELTA_FLAG, _DELTA_FILTER = 8, 3


def has_delta_filter(header: bytes) -> bool:
    """Return True if the Blosc or Blosc2 `header` has the delta filter, which makes blocks depend on one another."""
    return bool(header[2] & _DELTA_FLAG) or _DELTA_FILTER in header[16:22]


def compute_prefix_bytes(header: bytes, block_count: int) -> int:
    """Return the size of `header` plus the offset table for `block_count` blocks."""
    return len(header) + BLOCK_OFFSET_BYTES * block_count


def write_container_prefix(container: ByteArray, header: bytes, starts: IntArray, decompressed_bytes: int) -> None:
    """Write the header and offset table to `container`, whose blocks begin at `starts` bytes after that prefix.

    The total sizes in `header` are replaced by `decompressed_bytes` and the size of `container`.
    """
    *format_fields, _, block_bytes, _ = BLOSC_HEADER.unpack_from(header)
    prefix_bytes = compute_prefix_bytes(header, len(starts))
    container.data[: len(header)] = header
    BLOSC_HEADER.pack_into(container.data, 0, *format_fields, decompressed_bytes, block_bytes, len(container))
    container[len(header) : prefix_bytes].view("<i4")[:] = starts + prefix_bytes


def build_container(header: bytes, blocks: ByteArray, starts: IntArray, decompressed_bytes: int) -> ByteArray:
    """Return a new Blosc container of `header`, an offset table and a copy of `blocks`.

    `starts` has each block's offset in `blocks`, and `decompressed_bytes` is their total decoded size.
    """
    container = np.concatenate([np.empty(compute_prefix_bytes(header, len(starts)), np.uint8), blocks])
    write_container_prefix(container, header, starts, decompressed_bytes)
    return container


def decode_with_blosc2(container: ByteArray, out: ByteArray) -> None:
    """Decode the Blosc or Blosc2 `container` into `out`. Raise `ValueError` unless it fills `out`."""
    import imagecodecs

    if len(imagecodecs.blosc2_decode(container, out=out.data, numthreads=1)) != len(out):
        raise ValueError("the Blosc container decodes to too few bytes")


def compute_block_ends(starts: IntArray, prefix_bytes: int, sizes: IntArray) -> IntArray:
    """Return the end offset of each block, given one row of block `starts` per container and the container `sizes`.

    A multithreaded writer stores blocks in any order. Raise `ValueError` if blocks overlap one another or the first
    `prefix_bytes` bytes.
    """
    order, rows = starts.argsort(axis=1), np.arange(len(starts))[:, None]
    edges = np.column_stack([starts[rows, order], sizes])
    if edges.min() < prefix_bytes or (edges[:, 1:] <= edges[:, :-1]).any():
        raise ValueError("the blocks overlap")
    ends = np.empty_like(starts)
    ends[rows, order] = edges[:, 1:]
    return ends


def split_container(
    source: ByteArray, header: bytes, chunk_bytes: int, byte_range: range, max_part_count: int
) -> list[tuple[ByteArray, slice]]:
    """Split the container `source`, of `chunk_bytes` decoded bytes, into containers that cover `byte_range`.

    Return at most `max_part_count` pairs of a container and the slice of the chunk that it decodes to. The list is
    empty if `header` does not allow a split, or if one part would be the whole container.
    """
    *_, decompressed_bytes, block_bytes, compressed_bytes = BLOSC_HEADER.unpack_from(header)
    if (
        header[2] & BLOSC_MEMCPYED
        or has_delta_filter(header)
        or decompressed_bytes != chunk_bytes
        or not 0 < block_bytes < chunk_bytes
        or compressed_bytes > len(source)
    ):
        return []
    block_count, last_full_block = -(-chunk_bytes // block_bytes), chunk_bytes // block_bytes - 1
    first_block, stop_block = min(byte_range.start // block_bytes, last_full_block), -(-byte_range.stop // block_bytes)
    blocks_per_part = -((first_block - stop_block) // max_part_count)
    edges = [*range(first_block, min(stop_block, last_full_block + 1), blocks_per_part), stop_block]
    if edges == [0, block_count]:
        return []
    source_prefix_bytes = compute_prefix_bytes(header, block_count)
    starts = source[len(header) : source_prefix_bytes].view("<i4").astype(np.int64).reshape(1, block_count)
    ends, parts = compute_block_ends(starts, source_prefix_bytes, np.array([compressed_bytes])), []
    for begin, end in itertools.pairwise(edges):
        part_starts, out_slice = starts[0, begin:end], slice(begin * block_bytes, min(chunk_bytes, end * block_bytes))
        blocks = source[part_starts.min() : ends[0, begin:end].max()]
        container = build_container(header, blocks, part_starts - part_starts.min(), out_slice.stop - out_slice.start)
        parts.append((container, out_slice))
    return parts
