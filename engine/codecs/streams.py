"""Decompresses, compresses and checksums single streams on the CPU. The codec libraries release the GIL."""

import struct
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from slabcut.engine.codecs import zfp
from slabcut.engine.codecs.blosc import blosc2_frame
from slabcut.engine.codecs.blosc.blocks import decode_with_blosc2, split_container
from slabcut.engine.codecs.framing import BLOSC_HEADER
from slabcut.engine.codecs.pipeline import CHECKSUM_BYTES, Codec
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.types import ByteArray

_MAX_MEASURED_BYTES = 2**31 - 1


class StreamError(Exception):
    """A stream is damaged, or decompresses to more bytes than its output buffer holds."""


def decompress_stream(codec: int, stream: ByteArray, out: ByteArray, settings: tuple[int, ...] = ()) -> int:
    """Decompress the `codec` `stream` into the start of `out`, and return the decompressed size in bytes.

    `settings` is `CodecPipeline.settings`. Raise `StreamError` if the stream is damaged or too large for `out`.
    """
    try:
        return len(_DECOMPRESSORS[codec](stream, out, *settings))
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise StreamError(str(error)) from None


def try_decompress_blosc_range(
    codec: int, stream: ByteArray, out: ByteArray, byte_range: range, thread_count: int
) -> bool:
    """Decompress only the blocks of the Blosc or Blosc2 `stream` that overlap `byte_range` of `out`.

    Up to `thread_count` threads share the blocks. Return False if the stream is damaged or must be decompressed whole.
    """
    header = stream[: BLOSC_HEADER.size].tobytes()
    decode: Callable[[ByteArray, ByteArray], Any] = _decompress_blosc
    if codec == Codec.BLOSC2_FRAME:
        parsed_frame = blosc2_frame.parse_frame(stream.data, len(out))
        if not (parsed_frame and parsed_frame.header and parsed_frame.block_shape == parsed_frame.shape):
            return False
        stream, decode = stream[parsed_frame.chunk_slice], decode_with_blosc2
        header = stream[: len(parsed_frame.header)].tobytes()
    try:
        parts = split_container(stream, header, len(out), byte_range, thread_count)
        run_parallel(parts, lambda part: decode(part[0], out[part[1]]), len(parts))
    except (RuntimeError, ValueError, struct.error):
        return False
    return bool(parts)


def compress_stream(codec: Codec, level: int, data: ByteArray) -> bytes:
    """Compress `data` at `level` to one Zstandard stream if `codec` is ZSTD, and otherwise to one zlib stream."""
    if level < 0:  # only Zstandard has negative levels, which imagecodecs replaces by the default
        from numcodecs import zstd

        return bytes(zstd.compress(data, level))
    return bytes((imagecodecs.zstd_encode if codec is Codec.ZSTD else imagecodecs.deflate_encode)(data, level))


def measure_decompressed_size(codec: int, stream: ByteArray) -> int | None:
    """Return the decompressed size of the `codec` `stream` by trying larger buffers in turn, or None if all fail."""
    for capacity_bytes in (2**16, 2**21, 2**26, _MAX_MEASURED_BYTES):
        try:
            return decompress_stream(codec, stream, np.empty(capacity_bytes, np.uint8))
        except StreamError:
            continue
    return None


def compute_fletcher32(data: ByteArray | bytes) -> bytes:
    """Return the four checksum bytes that HDF5's Fletcher32 filter appends to `data`."""
    return int(imagecodecs.h5checksum_fletcher32(data)).to_bytes(CHECKSUM_BYTES, "little")


def has_valid_checksum(data: ByteArray) -> bool:
    """Return True if `data` ends with its Fletcher32 checksum, in the current or the legacy byte order of libhdf5."""
    checksum = compute_fletcher32(data[:-CHECKSUM_BYTES])
    legacy_checksum = bytes((checksum[1], checksum[0], checksum[3], checksum[2]))
    return data[-CHECKSUM_BYTES:].tobytes() in (checksum, legacy_checksum)


def _copy_stream(stream: ByteArray, out: ByteArray) -> ByteArray:
    """Copy `stream` to the start of `out`, and return `stream`. Raise ValueError if it does not fit."""
    out[: len(stream)] = stream
    return stream


def _decompress_blosc(stream: ByteArray, out: ByteArray) -> Any:
    """Decompress the Blosc container `stream` into `out`, and return the decompressed data.

    Raise ValueError if it is truncated.
    """
    # The library does not validate the stream size in the header.
    if len(stream) < 16 or int.from_bytes(stream[12:16].data, "little") > len(stream):
        raise ValueError("the Blosc stream is truncated")
    return imagecodecs.blosc_decode(stream, out=out.data, numthreads=1)


def _decompress_lz4_frame(stream: ByteArray, out: ByteArray) -> ByteArray:
    """Decompress the LZ4 frame `stream` into the start of `out`, and return the decompressed data.

    Raise ValueError if it is truncated or too long for `out`.
    """
    import lz4.frame  # imagecodecs does not detect a frame that is truncated or too long

    context = lz4.frame.create_decompression_context()
    max_bytes = min(len(out) + 1, _MAX_MEASURED_BYTES)
    data, _, is_complete = lz4.frame.decompress_chunk(context, stream, max_length=max_bytes)
    if not is_complete:
        raise ValueError("the LZ4 frame is truncated or too long")
    return _copy_stream(np.frombuffer(data, np.uint8), out)


def _decompress_bzip2(stream: ByteArray, out: ByteArray) -> ByteArray:
    """Decompress the bzip2 `stream` into the start of `out`, and return the decompressed data.

    Raise ValueError if it is truncated or too long for `out`.
    """
    import bz2  # imagecodecs does not report whether it reached the checksum at the end of the stream

    decompressor = bz2.BZ2Decompressor()
    data = decompressor.decompress(stream.data, len(out) + 1)
    if not decompressor.eof:
        raise ValueError("the bzip2 stream is truncated or too long")
    return _copy_stream(np.frombuffer(data, np.uint8), out)


def _decompress_szip(stream: ByteArray, out: ByteArray, *settings: int) -> Any:
    """Decompress the szip `stream`, which libhdf5 prefixes with its decompressed size, into `out`.

    `settings` are the filter's values. Return the decompressed data. Raise ValueError if the prefix is not the size of
    `out`.
    """
    if len(stream) <= 4 or int.from_bytes(stream[:4].data, "little") != len(out):
        raise ValueError("the szip stream declares the wrong size")
    return imagecodecs.szip_decode(stream[4:], *settings, out=out)


# Lambdas, because imagecodecs loads a codec on first attribute access.
_DECOMPRESSORS: dict[int, Any] = {
    Codec.STORED: _copy_stream,
    Codec.LZ4: lambda stream, out: imagecodecs.lz4_decode(stream, out=out),
    Codec.ZLIB: lambda stream, out: imagecodecs.deflate_decode(stream, out=out),
    Codec.GZIP: lambda stream, out: imagecodecs.gzip_decode(stream, out=out),
    Codec.ZSTD: lambda stream, out: imagecodecs.zstd_decode(stream, out=out),
    Codec.LZF: lambda stream, out: imagecodecs.lzf_decode(stream, out=out),
    Codec.BLOSC: _decompress_blosc,
    Codec.LZ4_FRAME: _decompress_lz4_frame,
    Codec.BLOSC2_FRAME: blosc2_frame.decompress_frame,
    Codec.BZIP2: _decompress_bzip2,
    Codec.SZIP: _decompress_szip,
    Codec.ZFP: zfp.decompress_stream,
}
