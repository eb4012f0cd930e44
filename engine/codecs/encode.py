"""Encodes chunks as an HDF5 filter list would, without libhdf5."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import imagecodecs
import numpy as np

from slabcut.engine.codecs.framing import BLOCK_HEADER, BLOCK_LENGTH, EncodedChunks, list_streams
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline, Filter, FilterId, Framing, parse_pipeline
from slabcut.engine.codecs.shuffle import shuffle_bytes
from slabcut.engine.codecs.streams import compress_stream, compute_fletcher32
from slabcut.engine.types import ByteArray

EncodeStep: TypeAlias = Callable[[Any], Any]
"""Maps chunks to chunks, given as the rows of an array or a list of byte arrays. A codec may return `bytes`."""

_GROUP_BYTES = 2**20  # small chunks pass through each step together, while they are in the CPU cache
_SAMPLE_BYTES = 2**16  # a smaller sample is not representative of its chunk
_MIN_SAMPLES_PER_BLOCK = 16  # otherwise compressing the samples with zlib costs more time than it saves
_MIN_TWO_SAMPLE_BYTES = 2**20
_MIN_SPLIT_CHUNK_BYTES = 2**15  # for a smaller chunk, starting two encoders costs what the faster one saves
_MAX_FAST_DEFLATE_LEVEL = 6  # a higher level requests the smallest file
_MAX_SIZE_RATIO = 1.04
_MAX_CONCATENATED_CHUNK_BYTES = 2**15  # each is copied under the GIL
_MAX_LZF_LITERAL_BYTES = 32


def encode_chunks(input_chunks: Sequence[ByteArray] | ByteArray, filters: Sequence[Filter]) -> list[Any]:
    """Return each of the equally sized `input_chunks` encoded by the `filters` of the output dataset.

    `parse_writable_pipeline` must accept `filters`.
    """
    chunks = np.asarray(input_chunks)
    steps: list[EncodeStep] = []
    for filter_spec in filters:
        match filter_spec:
            case Filter(FilterId.SHUFFLE, (itemsize,)):
                steps += [partial(shuffle_bytes, itemsize=itemsize)] * (itemsize > 1)
            case Filter(FilterId.BITSHUFFLE):
                steps.append(partial(_encode_bitshuffle, filter_spec))
            case Filter(FilterId.LZ4, values):
                steps.append(partial(_encode_lz4_filter, values[0] if values else 0))
            case Filter(FilterId.DEFLATE, (level,)):
                steps.append(partial(_encode_each_chunk, _choose_deflate_encoder(chunks, steps, level)))
            case _:
                steps.append(partial(_encode_each_chunk, _create_encoder(filter_spec)))
    group_size = max(1, _GROUP_BYTES // chunks.shape[1])
    return [
        chunk
        for start in range(0, len(chunks), group_size)
        for chunk in _apply_steps(steps, chunks[start : start + group_size])
    ]


def _apply_steps(steps: Sequence[EncodeStep], chunks: Any) -> Any:
    """Return `chunks` after passing them through each of the encoding `steps` in order."""
    for step in steps:
        chunks = step(chunks)
    return chunks


def _encode_each_chunk(encode: Callable[[ByteArray], Any], chunks: Sequence[ByteArray]) -> list[Any]:
    """Return the result of `encode` for each of `chunks`."""
    return list(map(encode, chunks))


def _choose_deflate_encoder(
    chunks: ByteArray, preceding_steps: Sequence[EncodeStep], level: int
) -> Callable[[ByteArray], Any]:
    """Return the fastest deflate encoder whose output is within `_MAX_SIZE_RATIO` of that of zlib at `level`.

    The encoders are compared on a sample of `chunks` after `preceding_steps`. ISA-L is several times faster than
    libdeflate. It matches zlib on noisy data, but compresses smooth data much worse, unless its memory level is so low
    that it rebuilds its Huffman tables often.
    """
    default_encoder, sample_bytes = partial(compress_stream, Codec.ZLIB, level), min(chunks.shape[1], _SAMPLE_BYTES)
    if not 0 < level <= _MAX_FAST_DEFLATE_LEVEL or chunks.size < _MIN_SAMPLES_PER_BLOCK * sample_bytes:
        return default_encoder
    from isal import igzip_lib

    samples = []
    for quarter in (1, 3) if chunks.size >= _MIN_TWO_SAMPLE_BYTES else (2,):
        start = (chunks.shape[1] - sample_bytes) * quarter // 4 // 48 * 48  # a multiple of every common element size
        first_chunk = quarter * len(chunks) // 4
        chunk_count = max(1, min(_SAMPLE_BYTES // sample_bytes, len(chunks) // 64))
        sampled_chunks = chunks[first_chunk : first_chunk + chunk_count, start : start + sample_bytes]
        samples += list(_apply_steps(preceding_steps, sampled_chunks))
    max_bytes = _MAX_SIZE_RATIO * sum(len(zlib.compress(sample.data, level)) for sample in samples)
    isal = partial(igzip_lib.compress, level=2, flag=igzip_lib.COMP_ZLIB)
    can_split = preceding_steps and chunks.shape[1] >= _MIN_SPLIT_CHUNK_BYTES
    fast_encoders: list[Callable[[Any], Any]] = [
        isal,
        *([partial(_deflate_shuffled_halves, min(level, 2))] if can_split else []),
        partial(isal, mem_level=igzip_lib.MEM_LEVEL_MIN),
        partial(compress_stream, Codec.ZLIB, min(level, 2)),
    ]
    return next(
        (encoder for encoder in fast_encoders if sum(len(encoder(sample)) for sample in samples) <= max_bytes),
        default_encoder,
    )


def _deflate_shuffled_halves(level: int, data: ByteArray) -> bytes:
    """Return one zlib stream of the shuffled `data`: its first half by ISA-L, and its second by libdeflate at `level`.

    The first half has the low bytes of little-endian values. They are mostly noise, on which libdeflate gains nothing.
    """
    from isal import isal_zlib

    compressor, middle = isal_zlib.compressobj(2), len(data) // 2
    # A sync flush ends at a byte boundary without ending the stream, so raw deflate blocks can follow it.
    head = compressor.compress(data[:middle].data) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    tail = imagecodecs.deflate_encode(data[middle:], level, raw=True)
    return b"".join((head, tail, isal_zlib.adler32(data.data).to_bytes(4, "big")))


def _create_encoder(filter_spec: Filter) -> Callable[[ByteArray], Any]:
    """Return a function that applies the Fletcher32, Zstandard, bzip2, LZF or Blosc `filter_spec` to one chunk."""
    match filter_spec:
        case Filter(FilterId.FLETCHER32):
            return _append_checksum
        case Filter(FilterId.ZSTD, values):
            return partial(compress_stream, Codec.ZSTD, _to_signed_int32(values[0]) if values else 3)
        case Filter(FilterId.BZIP2, values):
            return lambda data: imagecodecs.bz2_encode(data, values[0] if values else 9, out=_allocate_output(data))
        case Filter(FilterId.LZF):
            return _encode_lzf
        case Filter(FilterId.BLOSC, (_, _, itemsize, _, *options)):
            level, shuffle_mode, compressor = (*options, *(5, 1, 0)[len(options) :])[:3]
            return lambda data: imagecodecs.blosc_encode(
                data.data, level, compressor=compressor, shuffle=shuffle_mode, typesize=itemsize, numthreads=1
            )
    raise AssertionError(f"{filter_spec} has no encoder")


def _encode_lzf(data: ByteArray) -> Any:
    """Return an LZF stream of `data` whose size differs from that of `data`."""
    stream = imagecodecs.lzf_encode(data, out=_allocate_output(data))
    if len(stream) != len(data):
        return stream
    # If h5py later rewrote this chunk raw, libhdf5 would see an unchanged size and keep the stale filter mask.
    # Literal runs make the stream longer.
    runs = (
        data[offset : offset + _MAX_LZF_LITERAL_BYTES].tobytes()
        for offset in range(0, len(data), _MAX_LZF_LITERAL_BYTES)
    )
    return b"".join(bytes([len(run) - 1]) + run for run in runs)


def _append_checksum(data: Any) -> ByteArray:
    """Return a copy of `data` followed by its 4-byte HDF5 Fletcher32 checksum."""
    return np.frombuffer(b"".join((data, compute_fletcher32(data))), np.uint8)


def _encode_lz4_filter(block_bytes: int, input_chunks: Sequence[ByteArray]) -> list[Any]:
    """Encode `input_chunks` as the LZ4 filter does, in blocks of `block_bytes`, or one block per chunk if it is 0."""
    chunks = np.asarray(input_chunks)
    chunk_count, chunk_bytes = chunks.shape
    block_bytes = min(chunk_bytes, block_bytes or chunk_bytes)
    if chunk_count == 1 or block_bytes < chunk_bytes or chunk_bytes > _MAX_CONCATENATED_CHUNK_BYTES:
        return [_encode_lz4_blocks(chunk, block_bytes) for chunk in chunks]
    # Small chunks are compressed in one call, as the blocks of one large chunk.
    framed = _encode_lz4_blocks(chunks.reshape(-1), chunk_bytes).data
    header, end = BLOCK_HEADER.pack(chunk_bytes, chunk_bytes), BLOCK_HEADER.size
    return [
        header + framed[end : (end := end + BLOCK_LENGTH.size + BLOCK_LENGTH.unpack_from(framed, end)[0])]
        for _ in range(chunk_count)
    ]


def _encode_lz4_blocks(data: ByteArray, block_bytes: int) -> Any:
    """Return `data` as one chunk of the LZ4 filter: a header, then length-prefixed blocks of `block_bytes`."""
    return imagecodecs.lz4h5_encode(data, blocksize=block_bytes, out=_allocate_output(data, len(data) // block_bytes))


def _allocate_output(data: ByteArray, block_count: int = 1) -> Any:
    """Return a buffer for the worst-case compressed size of `data` in `block_count` blocks.

    Passing it to a codec library avoids a copy of the result.
    """
    return np.empty(len(data) + len(data) // 8 + 32 * block_count + 1024, np.uint8)


def _to_signed_int32(value: int) -> int:
    """Reinterpret the unsigned filter `value` as a signed 32-bit integer, as for a negative Zstandard level."""
    return value - 2**32 if value >= 2**31 else value


def _encode_bitshuffle(filter_spec: Filter, input_chunks: Sequence[ByteArray]) -> list[bytes]:
    """Encode `input_chunks` as the bitshuffle filter `filter_spec` does, including its compression."""
    chunks = np.asarray(input_chunks)
    chunk_bytes, level = chunks.shape[1], _to_signed_int32(filter_spec.values[5]) if len(filter_spec.values) > 5 else 3
    pipeline = parse_pipeline((filter_spec,), chunk_bytes)
    assert pipeline is not None
    itemsize, block_bytes = pipeline.bitshuffle_itemsize, pipeline.bitshuffle_block_bytes
    # A chunk has full blocks, then one shorter block, then up to 7 unshuffled elements.
    full_blocks_end, shuffled_end = chunk_bytes - chunk_bytes % block_bytes, chunk_bytes - chunk_bytes % (8 * itemsize)
    header = b"" if pipeline.codec is Codec.STORED else BLOCK_HEADER.pack(chunk_bytes, block_bytes)
    parts: list[Any] = [[header] * len(chunks)]
    for begin, end in ((0, full_blocks_end), (full_blocks_end, shuffled_end)):
        if length := min(block_bytes, end - begin):
            blocks = np.ascontiguousarray(chunks[:, begin:end]).reshape(-1)
            bitshuffled = imagecodecs.bitshuffle_encode(
                blocks.data, itemsize=itemsize, blocksize=length // itemsize, out=np.empty_like(blocks).data
            )
            blocks_by_chunk = np.frombuffer(bitshuffled, np.uint8).reshape(len(chunks), -1, length)
            parts.append(_compress_and_frame_blocks(blocks_by_chunk, pipeline.codec, level))
    tails = np.ascontiguousarray(chunks[:, shuffled_end:])
    return list(map(b"".join, zip(*parts, tails, strict=True)))


def _compress_and_frame_blocks(blocks: ByteArray, codec: Codec, level: int) -> Any:
    """Return, for each chunk, its blocks compressed by `codec` at `level`, each with a length prefix.

    `blocks[i, j]` is block j of chunk i. If `codec` is STORED, the blocks are returned unchanged.
    """
    if codec is Codec.STORED:
        return blocks
    if codec is Codec.ZSTD:
        return [
            _join_length_prefixed(compress_stream(codec, level, block) for block in chunk_blocks)
            for chunk_blocks in blocks
        ]
    # One call frames all blocks as the LZ4 filter does. Its raw blocks are recompressed, since bitshuffle allows none.
    _, blocks_per_chunk, length = blocks.shape
    framed = _encode_lz4_blocks(blocks.reshape(-1), length)
    pipeline = CodecPipeline(blocks.size, codec=Codec.LZ4, framing=Framing.LZ4_FILTER)
    streams = list_streams(EncodedChunks(pipeline, framed, np.array([0]), np.array([len(framed)])))
    edges = [*(streams["encoded_offset"][::blocks_per_chunk] - BLOCK_LENGTH.size).tolist(), len(framed)]
    chunks = [framed[begin:end] for begin, end in itertools.pairwise(edges)]
    for chunk_index in set((np.flatnonzero(streams["codec"] == Codec.STORED) // blocks_per_chunk).tolist()):
        chunk_blocks = streams[chunk_index * blocks_per_chunk : (chunk_index + 1) * blocks_per_chunk].tolist()
        chunks[chunk_index] = _join_length_prefixed(
            (imagecodecs.lz4_encode if block_codec == Codec.STORED else bytes)(framed[offset : offset + size])
            for _, block_codec, offset, size, *_ in chunk_blocks
        )
    return chunks


def _join_length_prefixed(streams: Iterable[Any]) -> bytes:
    """Concatenate `streams`, each preceded by its big-endian 32-bit length."""
    return b"".join(part for stream in streams for part in (BLOCK_LENGTH.pack(len(stream)), stream))
