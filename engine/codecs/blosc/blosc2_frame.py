"""Parses and decodes the frames of the Blosc2 filter: a msgpack header, one Blosc chunk and an index.

With the metalayer "b2nd", the Blosc chunk holds the array as padded blocks in C order. Frames of any other form, or
with plugin codecs or filters, are left to libhdf5.
"""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slabcut.engine.codecs.blosc.blocks import decode_with_blosc2, has_delta_filter
from slabcut.engine.codecs.framing import BLOSC_HEADER, BLOSC_MEMCPYED
from slabcut.engine.indexing.chunk_grid import ChunkBatch, ReadPlan
from slabcut.engine.runtime.blocks import compute_grid_shape
from slabcut.engine.types import ByteArray, Shape

# The magic number, the header size, the decompressed and compressed data sizes, and the element size.
_HEADER = struct.Struct(">11si15xqxqxi35x")
_MAGIC = b"\x9e\xa8b2frame\0\xd2"
_NO_METALAYER = bytes.fromhex("93cd0007de0000dc0000")
_ONLY_B2ND = bytes.fromhex("93cd0011de0001a4") + b"b2nd" + bytes.fromhex("d20000006bdc0001c6")
CHUNK_HEADER_BYTES = 32
_LAST_BUILT_IN_CODEC = _LAST_BUILT_IN_FILTER = 4
_ZERO_CHUNK_MARKER = (0x81 << 56).to_bytes(8, "little")  # in place of an offset in the index
_MAX_PADDING_FACTOR = 4


class Blosc2Frame(NamedTuple):
    """The location and block layout of the Blosc chunk in a frame."""

    chunk_slice: slice
    """The bytes of the Blosc chunk within the frame. The slice is empty if all values are zero."""
    shape: Shape
    """The shape of the array, with a last axis for the bytes of an element."""
    block_shape: Shape
    """The shape of a block, with the same last axis."""
    header: bytes
    """The header of the Blosc chunk, with its compressed size set to 0."""
    is_tiled: bool
    """True if each block of `block_shape` is one Blosc block that can be decoded independently."""


def parse_frame(data: memoryview, chunk_bytes: int, frame_bytes: int | None = None) -> Blosc2Frame | None:
    """Parse the frame in `data`. Return None unless it is one supported chunk that decodes to `chunk_bytes` bytes.

    If the frame's size is given as `frame_bytes`, `data` needs to hold only its headers.
    """
    frame_bytes = len(data) if frame_bytes is None else frame_bytes
    try:
        magic, start, decompressed_bytes, compressed_bytes, itemsize = _HEADER.unpack_from(data)
        if magic != _MAGIC or not _HEADER.size < start < 1024:
            return None
        _, _, flags, _, inner_bytes, block_bytes, inner_compressed_bytes = BLOSC_HEADER.unpack_from(data, start)
        tiling = _parse_tiling(bytes(data[_HEADER.size : start]), itemsize, chunk_bytes, decompressed_bytes)
    except struct.error:
        return None
    header = data[start : start + CHUNK_HEADER_BYTES + len(_ZERO_CHUNK_MARKER)]
    if compressed_bytes:
        is_builtin = flags >> 5 <= _LAST_BUILT_IN_CODEC and max(header[16:22], default=0) <= _LAST_BUILT_IN_FILTER
        is_valid = (
            is_builtin
            and (inner_bytes, inner_compressed_bytes) == (decompressed_bytes, compressed_bytes)
            and start + compressed_bytes <= frame_bytes
        )
        is_valid = is_valid and compressed_bytes > CHUNK_HEADER_BYTES and not header[CHUNK_HEADER_BYTES - 1]
    else:
        is_valid = inner_bytes == len(_ZERO_CHUNK_MARKER) and header[CHUNK_HEADER_BYTES:] == _ZERO_CHUNK_MARKER
    if not (tiling and is_valid):
        return None
    if not compressed_bytes:
        return Blosc2Frame(slice(start, start), *tiling, b"", is_tiled=True)
    chunk_header = bytes(header[:12]) + bytes(4) + bytes(header[16:CHUNK_HEADER_BYTES])
    is_complete = not flags & BLOSC_MEMCPYED or compressed_bytes == CHUNK_HEADER_BYTES + decompressed_bytes
    is_tiled = block_bytes == math.prod(tiling[1]) and is_complete and not has_delta_filter(chunk_header)
    return Blosc2Frame(slice(start, start + compressed_bytes), *tiling, chunk_header, is_tiled)


@lru_cache(maxsize=64)
def _parse_tiling(
    metalayers: bytes, itemsize: int, chunk_bytes: int, decompressed_bytes: int
) -> tuple[Shape, Shape] | None:
    """Return the array and block shapes that `metalayers` declare, each with a last axis of `itemsize`.

    Return None if they are unsupported, or inconsistent with `chunk_bytes` or the padded size `decompressed_bytes`.
    """
    if metalayers == _NO_METALAYER:
        return ((chunk_bytes,), (chunk_bytes,)) if decompressed_bytes == chunk_bytes else None
    if not metalayers.startswith(_ONLY_B2ND):
        return None
    (rank,) = struct.unpack_from("6xB", metalayers, len(_ONLY_B2ND))
    extents = struct.unpack_from(">7xx" + "xq" * rank + ("x" + "xi" * rank) * 2, metalayers, len(_ONLY_B2ND))
    shape, chunk_shape, block_shape = ((*extents[index * rank : (index + 1) * rank], itemsize) for index in range(3))
    if not 0 < rank <= 8 or min(*shape, *block_shape) < 1 or shape != chunk_shape or math.prod(shape) != chunk_bytes:
        return None
    padded_bytes = math.prod(compute_grid_shape(shape, block_shape) + block_shape)
    return (shape, block_shape) if decompressed_bytes == padded_bytes <= _MAX_PADDING_FACTOR * chunk_bytes else None


def decompress_frame(stream: ByteArray, out: ByteArray) -> ByteArray:
    """Decode the frame `stream` into `out` in C order, and return `out`. Raise `ValueError` if it is unsupported."""
    frame = parse_frame(stream.data, len(out))
    if frame is None:
        raise ValueError("the Blosc2 frame is damaged or unsupported")
    if not len(chunk := stream[frame.chunk_slice]):
        out[:] = 0
        return out
    if frame.block_shape == frame.shape:
        decode_with_blosc2(chunk, out)
        return out
    batch = _plan_untiling(frame.shape, frame.block_shape)
    blocks = np.empty(math.prod(batch.grid_shape + frame.block_shape), np.uint8)
    decode_with_blosc2(chunk, blocks)
    for source, target in batch.iter_copy_pairs(blocks, out.reshape(frame.shape)):
        target[...] = source
    return out


@lru_cache(maxsize=64)
def _plan_untiling(shape: Shape, block_shape: Shape) -> ChunkBatch:
    """Return the batch that copies padded blocks of `block_shape`, as if they were chunks, to an array of `shape`."""
    return ReadPlan(tuple(map(range, shape)), block_shape).to_single_batch()
