"""The per-stream loops, written so that they run as plain Python and also compile under numba."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from slabcut.engine.codecs.pipeline import DEFAULT_BITSHUFFLE_BLOCK_BYTES, Codec

NativeFunction: TypeAlias = Callable[[int, int, int, int, int, int], int]
C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_ssize_t] * 6)
"""The one prototype for all C functions. A function with fewer parameters ignores the extra arguments."""

unpack_length = struct.Struct(">I").unpack_from

_STORED, _ZLIB, _ZSTD = map(int, (Codec.STORED, Codec.ZLIB, Codec.ZSTD))


def find_block_edges(data: memoryview, ends: Sequence[int], edges: memoryview) -> int:
    """Fill `edges` with the offsets in `data` of consecutive blocks that each have a big-endian length prefix.

    `edges` is a flattened array with one row per chunk, whose first element is already set. `ends` has the end offset
    of each chunk. Return the index of the first truncated chunk, or the chunk count if there is none.
    """
    row_length = len(edges) // len(ends)
    for chunk_index, end in enumerate(ends):
        offset = edges[chunk_index * row_length]
        for index in range(chunk_index * row_length + 1, (chunk_index + 1) * row_length):
            if offset + 4 > end:
                return chunk_index
            offset += 4 + unpack_length(data, offset)[0]
            edges[index] = offset
        if offset > end:
            return chunk_index
    return len(ends)


def decode_streams(
    streams: Iterable[Sequence[int]],
    data_address: int,
    out_address: int,
    pitch: int,
    range_start: int,
    range_stop: int,
    shuffle_itemsize: int,
    scratch_address: int,
    codec_context: int,
    decompress: NativeFunction,
    memmove: NativeFunction,
    unshuffle: NativeFunction,
    unshuffle_full_block: NativeFunction,
) -> bool:
    """Decode the rows of a stream table from `data_address` into chunk rows `pitch` bytes apart at `out_address`.

    Only the bytes from `range_start` to `range_stop` of each row are required. A shuffled stream is decompressed into
    `scratch_address`, which stays in the CPU cache, and unshuffled from there. `unshuffle_full_block` is used for
    blocks of the default bitshuffle size. Return False at the first damaged stream.

    Every stream is decompressed to its end: LZ4 has no checksum, and its final size is often the only sign of damage.
    """
    for chunk_index, codec, encoded_offset, encoded_bytes, decoded_offset, decoded_bytes, bit_itemsize in streams:
        source, target = data_address + encoded_offset, out_address + chunk_index * pitch + decoded_offset
        itemsize = bit_itemsize or shuffle_itemsize
        decoded = scratch_address if itemsize else target
        if codec == _STORED:
            is_valid, decoded = encoded_bytes == decoded_bytes, source
        elif codec == _ZLIB:
            is_valid = decompress(codec_context, source, encoded_bytes, decoded, decoded_bytes, 0) == 0
        elif codec == _ZSTD:
            is_valid = decompress(codec_context, decoded, decoded_bytes, source, encoded_bytes, 0) == decoded_bytes
        else:
            is_valid = decompress(source, decoded, encoded_bytes, decoded_bytes, 0, 0) == decoded_bytes
        if not is_valid:
            return False
        if shuffle_itemsize and range_stop - range_start < decoded_bytes:
            # Gather the required part of each byte plane.
            first, count = range_start // shuffle_itemsize, (range_stop - range_start) // shuffle_itemsize
            for plane in range(shuffle_itemsize):
                plane_address = decoded + plane * (decoded_bytes // shuffle_itemsize)
                memmove(scratch_address + plane * count, plane_address + first, count, 0, 0, 0)
            unshuffle(shuffle_itemsize, range_stop - range_start, scratch_address, target + range_start, 0, 0)
        elif itemsize and decoded_bytes == DEFAULT_BITSHUFFLE_BLOCK_BYTES:
            unshuffle_full_block(itemsize, decoded_bytes, decoded, target, 0, 0)
        elif itemsize:
            unshuffle(itemsize, decoded_bytes, decoded, target, 0, 0)
        elif codec == _STORED:
            first, last = max(0, range_start - decoded_offset), min(decoded_bytes, range_stop - decoded_offset)
            memmove(target + first, source + first, max(0, last - first), 0, 0, 0)
    return True
