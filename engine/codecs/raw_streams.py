"""Splits chunks into raw LZ4, deflate and Zstandard streams for the GPU decoder, which does not validate its input.

The CPU libraries parse Blosc containers and zlib and Zstandard headers themselves. This module validates those for the
GPU, and leaves irregular chunks to the CPU libraries, which decode them or report the damage.
"""

import struct
from typing import NamedTuple

import numpy as np

from slabcut.engine.codecs.framing import (
    BLOSC_BITSHUFFLE,
    BLOSC_CODECS,
    BLOSC_HEADER,
    BLOSC_MEMCPYED,
    BLOSC_RESERVED,
    BLOSC_SHUFFLE,
    BLOSC_UNSPLIT,
    STREAM_DTYPE,
    ChunkDecodeError,
    EncodedChunks,
    list_streams,
)
from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.types import Array, ByteArray

ZLIB_HEADER_BYTES = 2
CODEC_NAMES = {Codec.STORED: "uncompressed", Codec.LZ4: "LZ4", Codec.ZLIB: "deflate", Codec.ZSTD: "Zstandard"}

_SHUFFLE_BLOCK_COLUMNS = ("chunk_index", "decoded_offset", "decoded_bytes", "itemsize", "is_bitwise")
SHUFFLE_BLOCK_DTYPE = np.dtype([(name, np.int64) for name in _SHUFFLE_BLOCK_COLUMNS])
"""One shuffled block: the `decoded_bytes` bytes at `decoded_offset` in the chunk `chunk_index`.

Its elements of `itemsize` bytes are bitshuffled if `is_bitwise` is set, and otherwise byte-shuffled. A byte shuffle of
1-byte elements changes nothing.
"""

_BLOSC_INTEGER = struct.Struct("<i")
_ZSTD_MAGIC = (0x28, 0xB5, 0x2F, 0xFD)
_IRREGULAR_HEADER_MESSAGE = "chunks with irregular headers"


class UnsupportedStreamError(Exception):
    """The chunks cannot be split into raw streams. The message names their kind, such as "lzf chunks"."""


class RawStreams(NamedTuple):
    """The work that decodes a batch of chunks: streams to decompress, then blocks to unshuffle."""

    streams: Array
    """A stream table with only the codecs in `CODEC_NAMES`. `blocks` supersedes its column `bitshuffle_itemsize`."""
    blocks: Array | None
    """Rows of `SHUFFLE_BLOCK_DTYPE` that cover all streams, to be reversed before the pipeline's shuffle, or None."""


def split_raw_streams(encoded: EncodedChunks, byte_range: range) -> RawStreams:
    """Return the validated raw streams that cover `byte_range` of each chunk of `encoded`.

    Raise `UnsupportedStreamError` if the codec is unsupported or a header is irregular.
    """
    codec = encoded.pipeline.codec
    if codec not in CODEC_NAMES and codec is not Codec.BLOSC:
        raise UnsupportedStreamError(f"{codec.name.replace('_', ' ').lower()} chunks")
    try:
        streams = list_streams(encoded, byte_range)
        if codec is Codec.BLOSC:
            streams, blocks = _split_blosc_containers(encoded.data, streams)
        else:
            blocks = _list_shuffle_blocks(streams)
    except (ChunkDecodeError, struct.error):
        raise UnsupportedStreamError(_IRREGULAR_HEADER_MESSAGE) from None
    codecs = streams["codec"]
    _validate_headers(streams["encoded_bytes"] > 0)
    _validate_headers((streams["encoded_bytes"] == streams["decoded_bytes"]) | (codecs != Codec.STORED))
    for wrapped_codec, validate in ((Codec.ZLIB, _validate_zlib_headers), (Codec.ZSTD, _validate_zstd_headers)):
        if (mask := codecs == wrapped_codec).any():
            validate(encoded.data, streams[mask])
    return RawStreams(streams, blocks if (blocks["is_bitwise"] | (blocks["itemsize"] > 1)).any() else None)


def _validate_headers(condition: Array | bool) -> None:
    """Raise `UnsupportedStreamError` unless all elements of `condition` are true."""
    if not np.all(condition):
        raise UnsupportedStreamError(_IRREGULAR_HEADER_MESSAGE)


def _list_shuffle_blocks(streams: Array) -> Array:
    """Return a row of `SHUFFLE_BLOCK_DTYPE` for each row of the stream table `streams`."""
    itemsizes, columns = streams["bitshuffle_itemsize"], [streams[name] for name in _SHUFFLE_BLOCK_COLUMNS[:3]]
    columns += [np.maximum(itemsizes, 1), itemsizes > 0]
    return np.stack(columns, axis=1).view(SHUFFLE_BLOCK_DTYPE)[:, 0]


def _split_blosc_containers(data: ByteArray, containers: Array) -> tuple[Array, Array]:
    """Return the stream table and the shuffle blocks inside the Blosc streams `containers` of `data`.

    Raise `UnsupportedStreamError` for an irregular header or an unsupported codec, and `struct.error` if a container is
    truncated.
    """
    streams: list[tuple[int, ...]] = []
    blocks: list[tuple[int, ...]] = []
    header_bytes = BLOSC_HEADER.size
    for chunk_index, _, start, size, _, total_bytes, _ in containers.tolist():
        container = data.data[start : start + size]
        version, codec_version, flags, itemsize, declared_bytes, block_bytes, compressed_bytes = (
            BLOSC_HEADER.unpack_from(container)
        )
        is_supported = (version, codec_version, flags & BLOSC_RESERVED) == (2, 1, 0)
        has_valid_sizes = 0 < block_bytes <= total_bytes == declared_bytes and header_bytes < compressed_bytes <= size
        if not (is_supported and itemsize and has_valid_sizes):
            raise UnsupportedStreamError(_IRREGULAR_HEADER_MESSAGE)
        if flags & BLOSC_MEMCPYED:
            stored_bytes = compressed_bytes - header_bytes
            streams.append((chunk_index, Codec.STORED, start + header_bytes, stored_bytes, 0, total_bytes, 0))
            blocks.append((chunk_index, 0, total_bytes, 1, False))
            continue
        if (codec := BLOSC_CODECS.get(flags >> 5)) is None:
            raise UnsupportedStreamError("Blosc chunks that hold BloscLZ or Snappy")
        is_split = not flags & BLOSC_UNSPLIT and itemsize <= 16 and block_bytes // itemsize >= 128
        for block_index, offset in enumerate(range(0, total_bytes, block_bytes)):
            length = min(block_bytes, total_bytes - offset)
            blocks.append((chunk_index, offset, length, *_get_blosc_shuffle(flags, itemsize, length)))
            split_count = itemsize if is_split and length == block_bytes else 1
            (cursor,) = _BLOSC_INTEGER.unpack_from(container, header_bytes + _BLOSC_INTEGER.size * block_index)
            if cursor < header_bytes or length % split_count:
                raise UnsupportedStreamError(_IRREGULAR_HEADER_MESSAGE)
            split_bytes = length // split_count
            for split_offset in range(offset, offset + length, split_bytes):
                (stream_bytes,) = _BLOSC_INTEGER.unpack_from(container, cursor)
                cursor += _BLOSC_INTEGER.size
                if not 0 < stream_bytes <= compressed_bytes - cursor:
                    raise UnsupportedStreamError(_IRREGULAR_HEADER_MESSAGE)
                stream_codec = Codec.STORED if stream_bytes == split_bytes else codec
                streams.append((chunk_index, stream_codec, start + cursor, stream_bytes, split_offset, split_bytes, 0))
                cursor += stream_bytes
    return np.array(streams, STREAM_DTYPE), np.array(blocks, SHUFFLE_BLOCK_DTYPE)


def _get_blosc_shuffle(flags: int, itemsize: int, length: int) -> tuple[int, bool]:
    """Return the element size and whether the shuffle is bitwise, for a Blosc block of `length` bytes with `flags`."""
    if flags & BLOSC_SHUFFLE and itemsize > 1:
        return itemsize, False
    if flags & BLOSC_BITSHUFFLE and length // itemsize % 8 == 0:
        return itemsize, True
    return 1, False


def _read_stream_headers(data: ByteArray, streams: Array, header_bytes: int) -> Array:
    """Return the first `header_bytes` bytes in `data` of each of `streams`, as rows of int64."""
    return np.asarray(data.take(streams["encoded_offset"][:, None] + np.arange(header_bytes), mode="clip"), np.int64)


def _validate_zlib_headers(data: ByteArray, streams: Array) -> None:
    """Raise `UnsupportedStreamError` unless each of `streams` has a valid zlib header without a preset dictionary."""
    method, flags = _read_stream_headers(data, streams, ZLIB_HEADER_BYTES).T
    is_deflate, has_dictionary = (method & 0x8F) == 8, (flags & 0x20) > 0
    has_valid_check_bits = (method * 256 + flags) % 31 == 0
    _validate_headers((streams["encoded_bytes"] >= 8) & is_deflate & ~has_dictionary & has_valid_check_bits)


def _validate_zstd_headers(data: ByteArray, streams: Array) -> None:
    """Raise `UnsupportedStreamError` unless each of `streams` is a Zstandard frame without a dictionary or checksum.

    A content size in the frame header must equal the stream's decoded size.
    """
    headers = _read_stream_headers(data, streams, 14)
    descriptor, has_magic = headers[:, 4], (headers[:, :4] == _ZSTD_MAGIC).all(axis=1)
    _validate_headers((streams["encoded_bytes"] >= 9) & has_magic & ((descriptor & 0x0B) == 0))
    if (descriptor & 0x04).any():
        raise UnsupportedStreamError("Zstandard frames that have a checksum")
    has_no_window = descriptor >> 5 & 1
    size_field_bytes = np.where(descriptor >> 6, 1 << (descriptor >> 6), has_no_window)
    size_field = np.where(has_no_window[:, None], headers[:, 5:13], headers[:, 6:14]) * (
        np.arange(8) < size_field_bytes[:, None]
    )
    declared_sizes = (size_field << 8 * np.arange(8)).sum(axis=1) + 256 * (size_field_bytes == 2)
    _validate_headers((size_field_bytes == 0) | (declared_sizes == streams["decoded_bytes"]))
