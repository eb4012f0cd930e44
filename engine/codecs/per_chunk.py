"""Decodes chunks one at a time without a stream table, which is faster for a few small chunks."""

import struct
from collections.abc import Callable

import numpy as np

from slabcut.engine.codecs.framing import BLOCK_HEADER, BLOCK_LENGTH
from slabcut.engine.codecs.pipeline import CHECKSUM_BYTES, Codec, CodecPipeline, Framing
from slabcut.engine.codecs.shuffle import unshuffle_bits, unshuffle_bytes
from slabcut.engine.codecs.streams import StreamError, decompress_stream, has_valid_checksum
from slabcut.engine.indexing.projection import iter_chunk_projections
from slabcut.engine.runtime.copying import copy_array
from slabcut.engine.types import Array, ByteArray, Selection, Shape

_MAX_BLOCK_COUNT = 32


def can_decode_per_chunk(pipeline: CodecPipeline, chunk_count: int) -> bool:
    """Return True if `decode_per_chunk` supports `chunk_count` chunks of `pipeline`."""
    if not pipeline.bitshuffle_itemsize:
        return not pipeline.has_inner_checksum
    has_few_blocks = chunk_count * pipeline.chunk_bytes <= _MAX_BLOCK_COUNT * pipeline.bitshuffle_block_bytes
    return has_few_blocks and pipeline.codec is not Codec.STORED and not pipeline.has_inner_checksum


def decode_per_chunk(
    fetch_chunk: Callable[[Shape], ByteArray | None],
    pipeline: CodecPipeline,
    chunk_shape: Shape,
    selection: Selection,
    out: Array,
) -> bool:
    """Decode the chunks of `chunk_shape` that `selection` touches, and write the selected elements to `out`.

    `fetch_chunk` returns the encoded chunk at given chunk coordinates. `pipeline` must satisfy `can_decode_per_chunk`.
    Return False, with `out` partly written, if a chunk is damaged or unsupported or `fetch_chunk` returns None.
    """
    chunk_bytes, scratch = pipeline.chunk_bytes, np.empty(pipeline.chunk_bytes, np.uint8)
    for chunk_coords, chunk_selection, out_selection in iter_chunk_projections(selection, chunk_shape):
        destination = out[out_selection]
        is_whole_chunk = destination.nbytes == chunk_bytes and destination.flags.c_contiguous
        buffer = destination.ravel().view(np.uint8) if is_whole_chunk else scratch
        if (encoded := fetch_chunk(chunk_coords)) is None:
            return False
        try:
            decoded = _decode_chunk(pipeline, encoded, buffer)
        except (StreamError, struct.error):
            return False
        if decoded is scratch or decoded is not buffer:
            copy_array(np.ndarray(chunk_shape, out.dtype, decoded)[chunk_selection], destination)
    return True


def _decode_chunk(pipeline: CodecPipeline, encoded: ByteArray, buffer: ByteArray) -> ByteArray:
    """Return the decoded bytes of the chunk `encoded`: `buffer`, or a view of `encoded` if it is stored raw.

    Raise `StreamError` or `struct.error` if the chunk is damaged or unsupported.
    """
    if pipeline.has_outer_checksum:
        if len(encoded) <= CHECKSUM_BYTES or not has_valid_checksum(encoded):
            raise StreamError
        encoded = encoded[:-CHECKSUM_BYTES]
    decompress_buffer = np.empty_like(buffer) if pipeline.shuffle_itemsize else buffer
    decoded = (
        _decompress_checked(pipeline.codec, encoded, decompress_buffer, pipeline.settings)
        if pipeline.framing is Framing.NONE
        else _decode_framed_blocks(pipeline, encoded, decompress_buffer)
    )
    if not pipeline.shuffle_itemsize:
        return decoded
    unshuffle_bytes(decoded[None], pipeline.shuffle_itemsize, buffer[None])
    return buffer


def _decode_framed_blocks(pipeline: CodecPipeline, encoded: ByteArray, out: ByteArray) -> ByteArray:
    """Decode the LZ4-filter or bitshuffle chunk `encoded`. Return `out`, or a view of `encoded` if it is stored raw.

    Raise `StreamError` or `struct.error` if it is damaged, has too many blocks, or has an unexpected block size.
    """
    chunk_bytes, block_bytes = BLOCK_HEADER.unpack_from(encoded.data)
    cursor, itemsize = BLOCK_HEADER.size, pipeline.bitshuffle_itemsize
    if (
        chunk_bytes != pipeline.chunk_bytes
        or block_bytes * _MAX_BLOCK_COUNT < chunk_bytes
        or (itemsize and block_bytes != pipeline.bitshuffle_block_bytes)
    ):
        raise StreamError
    framed_bytes, buffer = chunk_bytes - chunk_bytes % (8 * itemsize or 1), np.empty_like(out) if itemsize else out
    for offset in range(0, framed_bytes, block_bytes):
        (length,), cursor = BLOCK_LENGTH.unpack_from(encoded.data, cursor), cursor + BLOCK_LENGTH.size
        stream = encoded[cursor : (cursor := cursor + length)]
        destination = buffer[offset : min(offset + block_bytes, framed_bytes)]
        if cursor > len(encoded):
            raise StreamError
        if itemsize or length != len(destination):
            _decompress_checked(pipeline.codec, stream, destination)
        elif length == chunk_bytes:
            return stream
        else:
            destination[:] = stream
    if itemsize:
        tail = encoded[cursor : cursor + chunk_bytes - framed_bytes]
        buffer[framed_bytes:] = _decompress_checked(Codec.STORED, tail, buffer[framed_bytes:])
        unshuffle_bits(buffer, itemsize, out, block_bytes)
    return out


def _decompress_checked(
    codec: Codec, stream: ByteArray, buffer: ByteArray, settings: tuple[int, ...] = ()
) -> ByteArray:
    """Return `buffer` filled with the decompressed `stream`, or `stream` itself if `codec` is STORED.

    Raise `StreamError` unless the result has the size of `buffer`.
    """
    if (len(stream) if codec is Codec.STORED else decompress_stream(codec, stream, buffer, settings)) != len(buffer):
        raise StreamError
    return stream if codec is Codec.STORED else buffer
