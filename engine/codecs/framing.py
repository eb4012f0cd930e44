"""Locates the compressed streams inside encoded chunks. Every length field in a chunk is validated."""

import itertools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.codecs.native import decode_loop, jit
from slabcut.engine.codecs.pipeline import (
    CHECKSUM_BYTES,
    Codec,
    CodecPipeline,
    Framing,
    get_default_bitshuffle_block_bytes,
)
from slabcut.engine.types import Array, ByteArray, IntArray, Shape

_STREAM_COLUMNS = "chunk_index codec encoded_offset encoded_bytes decoded_offset decoded_bytes bitshuffle_itemsize"
STREAM_DTYPE = np.dtype([(name, np.int64) for name in _STREAM_COLUMNS.split()])
"""One row of a stream table.

The `encoded_bytes` bytes at `encoded_offset` in `EncodedChunks.data` are a `codec` stream, which decompresses to the
`decoded_bytes` bytes at `decoded_offset` in the chunk `chunk_index`. If `bitshuffle_itemsize` is not 0, the result is
one bitshuffled block of elements of that size.
"""

BLOCK_HEADER = struct.Struct(">QI")
"""The header of an LZ4-filter or bitshuffle chunk: its decompressed size and its block size, in bytes."""
BLOCK_LENGTH = struct.Struct(">I")
BLOSC_HEADER = struct.Struct("<4B3i")
"""Format version, codec version, flags, and the sizes of an element, the decompressed data, a block and the container.
"""
BLOSC_MAX_ITEMSIZE = 255
BLOSC_CODECS = {1: Codec.LZ4, 3: Codec.ZLIB, 4: Codec.ZSTD}
"""The codecs by the top three bits of the flags."""
BLOSC_SHUFFLE, BLOSC_MEMCPYED, BLOSC_BITSHUFFLE, BLOSC_RESERVED, BLOSC_UNSPLIT = 1, 2, 4, 8, 16

_BLOCK_HEADER_DTYPE = np.dtype([("total", ">u8"), ("block", ">u4")])
_SIZE_PREFIX_DTYPE = np.dtype({"names": ["total", "block"], "formats": ["<u4", "<u4"], "offsets": [0, 0]})
_COLUMN_COUNT = STREAM_DTYPE.itemsize // 8


class ChunkDecodeError(Exception):
    """The chunk at `chunk_index` of an `EncodedChunks` is damaged. `reason` is a predicate, such as "holds no data"."""

    def __init__(self, chunk_index: int, reason: str) -> None:
        """Store `chunk_index`, the damaged chunk's position in its batch, and use `reason` as the message."""
        super().__init__(reason)
        self.chunk_index = chunk_index


@dataclass(frozen=True)
class EncodedChunks:
    """Encoded chunks that share one `pipeline`. Chunk i is the `sizes[i]` bytes at `starts[i]` in `data`."""

    pipeline: CodecPipeline
    data: ByteArray
    starts: IntArray
    sizes: IntArray

    def __len__(self) -> int:
        """Return the number of chunks."""
        return len(self.starts)

    def get_chunk(self, chunk_index: int) -> ByteArray:
        """Return a view of the encoded bytes of the chunk `chunk_index`."""
        return self.data[self.starts[chunk_index] : self.starts[chunk_index] + self.sizes[chunk_index]]


def format_size_mismatch(actual_bytes: int, expected_bytes: int) -> str:
    """Return the `ChunkDecodeError` reason for a chunk that decompresses to the wrong size."""
    return f"decompresses to {actual_bytes:,} bytes, not {expected_bytes:,}"


def list_streams(encoded: EncodedChunks, byte_range: range | None = None) -> Array:
    """Return the stream table of `encoded` in chunk order, or raise `ChunkDecodeError` if the framing is damaged.

    The table covers at least the bytes `byte_range` of each decoded chunk, or all of them if it is None.
    """
    pipeline, codec, starts = encoded.pipeline, encoded.pipeline.codec, encoded.starts
    sizes = encoded.sizes - CHECKSUM_BYTES * pipeline.has_outer_checksum
    if (invalid_index := _find_first_nonzero(sizes <= 0)) is not None:
        raise ChunkDecodeError(invalid_index, "holds no data")
    chunk_indices, total_bytes = np.arange(len(encoded)), pipeline.decompressed_bytes
    if pipeline.framing is Framing.NONE:
        return _to_records(_create_table(sizes.shape, chunk_indices, codec, starts, sizes, 0, total_bytes))
    ends, block_sizes = starts + sizes, _read_block_sizes(encoded, sizes)
    if pipeline.framing is Framing.SIZE_PREFIX:
        return _to_records(_create_table(sizes.shape, chunk_indices, codec, starts + 4, sizes - 4, 0, total_bytes))
    if byte_range is None or pipeline.shuffle_itemsize or pipeline.has_inner_checksum:
        byte_range = range(total_bytes)
    # Chunks with equal block sizes share a table, since a table per chunk would take longer than LZ4 decoding.
    tables, offset = [], 0
    for block_bytes, group in itertools.groupby(block_sizes.tolist()):
        group_slice = slice(offset, offset := offset + len(list(group)))
        chunks = _ChunkGroup(chunk_indices[group_slice], starts[group_slice], ends[group_slice], block_bytes)
        tables.append(_list_blocks(encoded.data.data, pipeline, chunks, byte_range))
    return _to_records(tables[0] if len(tables) == 1 else np.concatenate(tables))


class _ChunkGroup(NamedTuple):
    """Consecutive chunks that have the same block size. `starts` and `ends` are offsets in the encoded data."""

    chunk_indices: IntArray
    starts: IntArray
    ends: IntArray
    block_bytes: int


def _get_block_codecs(pipeline: CodecPipeline, sizes: IntArray, lengths: IntArray | int) -> Any:
    """Return the codec of each block from its encoded `sizes` and decoded `lengths`.

    The LZ4 filter stores an incompressible block raw, which equal sizes indicate.
    """
    return pipeline.codec * (sizes != lengths) if pipeline.framing is Framing.LZ4_FILTER else pipeline.codec


def _create_table(shape: Shape, *columns: Any) -> IntArray:
    """Return a stream table of `shape` rows from the leading `columns`, which are broadcast. The others are 0.

    It is a plain integer array, because NumPy copies structured arrays field by field.
    """
    table = np.zeros((*shape, _COLUMN_COUNT), np.int64)
    for index, column in enumerate(columns):
        table[..., index] = column
    return table


def _to_records(table: IntArray) -> Array:
    """Return the integer `table` as a 1-D view of `STREAM_DTYPE`."""
    return table.reshape(-1).view(STREAM_DTYPE)


def _read_block_sizes(encoded: EncodedChunks, sizes: IntArray) -> IntArray:
    """Validate the header of each chunk of `encoded`, and return the block sizes in bytes.

    `sizes` are the encoded sizes without the checksum. Raise `ChunkDecodeError` for a truncated header, or a wrong
    total or block size.
    """
    pipeline = encoded.pipeline
    if pipeline.codec is Codec.STORED:
        return np.full(len(encoded), pipeline.bitshuffle_block_bytes)
    header_dtype = _SIZE_PREFIX_DTYPE if pipeline.framing is Framing.SIZE_PREFIX else _BLOCK_HEADER_DTYPE
    if (invalid_index := _find_first_nonzero(sizes < header_dtype.itemsize)) is not None:
        raise ChunkDecodeError(invalid_index, "is truncated")
    headers = encoded.data[encoded.starts[:, None] + np.arange(header_dtype.itemsize)].view(header_dtype)[:, 0]
    block_sizes: IntArray = headers["block"].astype(np.int64)
    if (invalid_index := _find_first_nonzero(headers["total"] != pipeline.decompressed_bytes)) is not None:
        declared_bytes = int(headers["total"][invalid_index])
        raise ChunkDecodeError(invalid_index, format_size_mismatch(declared_bytes, pipeline.decompressed_bytes))
    if pipeline.bitshuffle_itemsize:  # 0 means the filter's default, regardless of the dataset's block size
        block_sizes[block_sizes == 0] = get_default_bitshuffle_block_bytes(pipeline.bitshuffle_itemsize)
    if (invalid_index := _find_first_nonzero(block_sizes == 0)) is not None:
        raise ChunkDecodeError(invalid_index, "has a block size of 0")
    if (invalid_index := _find_first_nonzero(block_sizes % (8 * pipeline.bitshuffle_itemsize or 1))) is not None:
        reason = f"has a block size of {block_sizes[invalid_index]:,} bytes, which is not a multiple of 8 elements"
        raise ChunkDecodeError(invalid_index, reason)
    return block_sizes


def _find_first_nonzero(flags: Array) -> int | None:
    """Return the index of the first nonzero element of `flags`, or None if there is none."""
    indices = flags.nonzero()[0]
    return int(indices[0]) if len(indices) else None


def _list_blocks(data: memoryview, pipeline: CodecPipeline, chunks: _ChunkGroup, byte_range: range) -> IntArray:
    """Return the integer stream table of the blocks of `chunks` in `data` that overlap the decoded `byte_range`.

    Raise `ChunkDecodeError` if a chunk is truncated.
    """
    block_bytes, chunk_indices = chunks.block_bytes, chunks.chunk_indices[:, None]
    # Bitshuffle leaves the last few elements neither shuffled nor compressed.
    tail_bytes = pipeline.decompressed_bytes % (8 * pipeline.bitshuffle_itemsize or 1)
    total_bytes = pipeline.decompressed_bytes - tail_bytes
    block_count = -(-min(total_bytes, byte_range.stop) // block_bytes)
    first_block = min(block_count, byte_range.start // block_bytes)
    if pipeline.codec is Codec.STORED:
        prefix_bytes = 0
        edges = chunks.starts[:, None] + np.minimum(np.arange(block_count + 1) * block_bytes, total_bytes)
        _validate_chunk_bounds(chunks, chunks.starts + total_bytes)
    else:
        prefix_bytes = BLOCK_LENGTH.size
        # A damaged length in a skipped block could point to another valid block, so all blocks are scanned then.
        edges = _scan_block_edges(data, chunks, -(-total_bytes // block_bytes) if first_block else block_count)
        if first_block and (edges[:, -1] + tail_bytes != chunks.ends).any():
            return _list_blocks(data, pipeline, chunks, range(pipeline.decompressed_bytes))
        edges = edges[:, : block_count + 1]
    starts, offsets = edges[:, first_block:-1] + prefix_bytes, np.arange(first_block, block_count) * block_bytes
    sizes, lengths = edges[:, first_block + 1 :] - starts, np.minimum(block_bytes, total_bytes - offsets)
    codecs = _get_block_codecs(pipeline, sizes, lengths)
    table = _create_table(
        starts.shape, chunk_indices, codecs, starts, sizes, offsets, lengths, pipeline.bitshuffle_itemsize
    )
    if byte_range.stop > total_bytes:
        _validate_chunk_bounds(chunks, edges[:, -1] + tail_bytes)
        tail_rows = _create_table(
            chunk_indices.shape, chunk_indices, Codec.STORED, edges[:, -1:], tail_bytes, total_bytes, tail_bytes
        )
        table = np.concatenate([table, tail_rows], axis=1)
    return table.reshape(-1, _COLUMN_COUNT)


def _scan_block_edges(data: memoryview, chunks: _ChunkGroup, block_count: int) -> IntArray:
    """Return, per chunk, the offsets in `data` of the first `block_count` blocks and of the end of the last one.

    Raise `ChunkDecodeError` if a chunk is truncated.
    """
    _validate_chunk_bounds(chunks, chunks.starts + block_count * BLOCK_LENGTH.size)
    edges = np.empty((len(chunks.starts), block_count + 1), np.int64)
    edges[:, 0] = chunks.starts + BLOCK_HEADER.size
    loops = jit.get_kernels() or decode_loop
    valid_count = loops.find_block_edges(data.toreadonly(), chunks.ends.data, edges.reshape(-1).data)
    if valid_count < len(edges):
        raise ChunkDecodeError(int(chunks.chunk_indices[valid_count]), "is truncated")
    return edges


def _validate_chunk_bounds(chunks: _ChunkGroup, ends: IntArray) -> None:
    """Raise `ChunkDecodeError` if one of the offsets `ends` lies beyond the end of its chunk in `chunks`."""
    if (invalid_index := _find_first_nonzero(ends > chunks.ends)) is not None:
        raise ChunkDecodeError(int(chunks.chunk_indices[invalid_index]), "is truncated")
