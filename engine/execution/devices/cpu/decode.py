"""Decodes fetched chunks on the CPU, through a table of their compressed streams."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from slabcut.engine.codecs.blosc import bitshuffle
from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks, format_size_mismatch, list_streams
from slabcut.engine.codecs.native import bindings, jit
from slabcut.engine.codecs.pipeline import BLOSC_CONTAINER_CODECS, Codec, CodecPipeline
from slabcut.engine.codecs.shuffle import unshuffle_bits, unshuffle_bytes
from slabcut.engine.codecs.streams import StreamError, decompress_stream, has_valid_checksum, try_decompress_blosc_range
from slabcut.engine.config import config
from slabcut.engine.runtime.buffer_pool import ScratchBuffers, acquire_scratch
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkStore, FetchedChunks
from slabcut.engine.types import Array, ByteArray, IntArray

_MAX_THREADS_PER_CHUNK = 8
_MAX_SMALL_CHUNK_BLOCK_COUNT = 16
# A call that decodes this many bytes returns before a thread that waits for the GIL has woken.
_SHORT_CALL_BYTES = {Codec.ZLIB: 2**13, Codec.LZF: 2**13, Codec.BLOSC: 2**15, Codec.STORED: 2**17}
_SHORT_CHECKSUM_BYTES = 2**15


class DecodeResources(NamedTuple):
    """The buffers, threads and lock that are available for decoding one batch."""

    scratch: ScratchBuffers
    thread_count: int = 1
    """The number of threads that can share the blocks of one chunk."""
    short_call_lock: AbstractContextManager[object] = nullcontext()

    def lock_if_short(self, is_short: bool) -> AbstractContextManager[object]:
        """Return `short_call_lock` if `is_short` is True, or else a context manager with no effect."""
        return self.short_call_lock if is_short else nullcontext()


def decode_fetched_chunks(
    store: ChunkStore,
    chunk_coords: IntArray,
    fetched: FetchedChunks,
    byte_range: range,
    rows: ByteArray,
    resources: DecodeResources,
) -> None:
    """Decode each encoded chunk of `fetched` into the row of `rows` for its slot, at least within `byte_range`.

    For a damaged chunk, raise the SlabcutError that `store` creates for its row of `chunk_coords`.
    """
    for slots, encoded in fetched.encoded:
        target = rows if len(slots) == len(rows) else np.empty((len(slots), rows.shape[1]), np.uint8)
        try:
            decode_chunks(encoded, byte_range, target, resources)
        except ChunkDecodeError as error:
            raise store.create_error(tuple(chunk_coords[slots[error.chunk_index]].tolist()), error) from None
        if target is not rows:
            rows[slots] = target


def decode_chunks(encoded: EncodedChunks, byte_range: range, out: ByteArray, resources: DecodeResources) -> None:
    """Decode chunk i of `encoded` into row i of `out`. Bytes outside `byte_range` may be left unchanged.

    Raise ChunkDecodeError if a chunk is damaged or fails its checksum.
    """
    record_read_path("stream table")
    pipeline, scratch = encoded.pipeline, resources.scratch
    streams = list_streams(encoded, byte_range)
    if pipeline.has_outer_checksum:
        _verify_checksums([encoded.get_chunk(chunk_index) for chunk_index in range(len(encoded))], resources)
    rows = out
    if pipeline.has_inner_checksum:
        rows = scratch("checksummed", len(encoded) * pipeline.decompressed_bytes).reshape(len(encoded), -1)

    if not pipeline.shuffle_itemsize or (len(streams) == len(encoded) and not pipeline.bitshuffle_itemsize):
        target = bindings.DecodeBuffer(rows, _choose_decode_range(pipeline, byte_range), pipeline.shuffle_itemsize)
        _decode_streams(encoded, streams, target, resources)
    else:
        shuffled = scratch("shuffled", rows.size).reshape(rows.shape)
        _decode_streams(encoded, streams, bindings.DecodeBuffer(shuffled, range(rows.shape[1])), resources)
        unshuffle_bytes(shuffled, pipeline.shuffle_itemsize, rows)

    if pipeline.has_inner_checksum:
        _verify_checksums(list(rows), resources)
        out[...] = rows[:, : pipeline.chunk_bytes]


def should_decode_partially(chunk_bytes: int, required_bytes: int) -> bool:
    """Return True if decoding only `required_bytes` of a Blosc chunk saves more than the extra copy costs."""
    return chunk_bytes - required_bytes >= max(config.min_skipped_blosc_bytes, chunk_bytes // 4)


def _choose_decode_range(pipeline: CodecPipeline, byte_range: range) -> range:
    """Return `byte_range` if limiting the unshuffle, Blosc or a raw copy to it saves time, or else the whole chunk."""
    if pipeline.shuffle_itemsize:
        skipped_bytes = pipeline.chunk_bytes - len(byte_range)
        is_partial_faster = skipped_bytes >= config.min_skipped_unshuffle_bytes * 2 * pipeline.shuffle_itemsize
    elif pipeline.codec in BLOSC_CONTAINER_CODECS:
        is_partial_faster = should_decode_partially(pipeline.chunk_bytes, len(byte_range))
    else:
        is_partial_faster = True
    return byte_range if is_partial_faster and not pipeline.has_inner_checksum else range(pipeline.decompressed_bytes)


def _verify_checksums(chunks: list[ByteArray], resources: DecodeResources) -> None:
    """Raise ChunkDecodeError for the first of `chunks` whose trailing Fletcher32 checksum is wrong."""
    with resources.lock_if_short(len(chunks[0]) <= _SHORT_CHECKSUM_BYTES):
        for chunk_index, chunk in enumerate(chunks):
            if not has_valid_checksum(chunk):
                raise ChunkDecodeError(chunk_index, "fails its Fletcher32 checksum")


def _decode_streams(
    encoded: EncodedChunks, streams: Array, target: bindings.DecodeBuffer, resources: DecodeResources
) -> None:
    """Decode the stream table `streams` into `target`, in a native loop if possible.

    Other codecs and platforms decode one stream per Python call, which also identifies a damaged stream. Raise
    ChunkDecodeError for that stream.
    """
    codec, bitshuffle_itemsize = encoded.pipeline.codec, encoded.pipeline.bitshuffle_itemsize
    kernels = None
    if bindings.can_decode(encoded.pipeline):
        kernels = (
            jit.get_kernels(len(streams) * int(streams["decoded_bytes"][0]))
            if bitshuffle_itemsize
            else jit.get_kernels(call_count=len(streams))
        )
    has_many_blocks = len(streams) > _MAX_SMALL_CHUNK_BLOCK_COUNT * len(encoded)

    def decode_stream_group(stream_group: Array) -> None:
        """Decode the table rows `stream_group` into `target` through Blosc, the native loop, or one call each."""
        with acquire_scratch() as scratch:
            if bitshuffle_itemsize and not kernels and codec is not Codec.STORED:
                _decode_through_blosc(encoded, stream_group, target, DecodeResources(scratch), has_many_blocks)
            elif not bindings.try_decode_streams(encoded, stream_group, target, scratch, kernels):
                _decode_per_stream(encoded, stream_group, target, resources._replace(scratch=scratch))

    thread_count = min(resources.thread_count, _MAX_THREADS_PER_CHUNK) if has_many_blocks else 1
    step = -(-len(streams) // thread_count)
    run_parallel(
        (streams[start : start + step] for start in range(0, len(streams), step)), decode_stream_group, thread_count
    )


def _decode_through_blosc(
    encoded: EncodedChunks,
    streams: Array,
    target: bindings.DecodeBuffer,
    resources: DecodeResources,
    group_by_chunk: bool,
) -> None:
    """Decode bitshuffled `streams` into `target` with one Blosc call for each group of blocks of equal length.

    If `group_by_chunk` is True, a group is a run within one chunk, and is decoded directly into that chunk.
    """
    lengths = streams["decoded_bytes"]
    if group_by_chunk:
        is_boundary = (streams["chunk_index"][1:] != streams["chunk_index"][:-1]) | (lengths[1:] != lengths[:-1])
        groups = np.split(streams, np.flatnonzero(is_boundary) + 1)
    else:
        groups = [streams[lengths == length] for length in set(lengths.tolist())]
    for blocks in groups:
        chunk_index, _, _, _, offset, length, bitshuffle_itemsize = blocks[0].tolist()
        total_bytes = len(blocks) * length
        out = (
            target.rows[chunk_index, offset : offset + total_bytes]
            if group_by_chunk
            else resources.scratch("blocks", total_bytes)
        )
        # An unshuffled tail is shorter than any block, so it forms its own group.
        if not (bitshuffle_itemsize and bitshuffle.try_decode_blocks(encoded.data, blocks, out)):
            _decode_per_stream(encoded, blocks, target, resources)
        elif not group_by_chunk:
            windows = np.lib.stride_tricks.sliding_window_view(target.rows, length, axis=1, writeable=True)
            windows[blocks["chunk_index"], blocks["decoded_offset"]] = out.reshape(-1, length)


def _decode_per_stream(
    encoded: EncodedChunks, streams: Array, target: bindings.DecodeBuffer, resources: DecodeResources
) -> None:
    """Decode `streams` into `target` with one library call each. Raise ChunkDecodeError for a damaged one."""
    record_read_path("per stream")
    stream_rows, data, settings = streams.tolist(), encoded.data, encoded.pipeline.settings
    rows = (
        resources.scratch("planes", target.rows.size).reshape(target.rows.shape)
        if target.shuffle_itemsize
        else target.rows
    )
    byte_range = range(rows.shape[1]) if target.shuffle_itemsize else target.byte_range
    is_parallel = (
        resources.thread_count > 1 and config.min_parallel_chunk_bytes <= len(byte_range) <= config.large_chunk_bytes
    )
    is_partial = encoded.pipeline.codec in BLOSC_CONTAINER_CODECS and (len(byte_range) < rows.shape[1] or is_parallel)
    with resources.lock_if_short(stream_rows[0][5] <= _SHORT_CALL_BYTES.get(stream_rows[0][1], 0)):
        for chunk_index, codec, start, size, offset, length, itemsize in stream_rows:
            destination = rows[chunk_index, offset : offset + length]
            if is_partial and try_decompress_blosc_range(
                codec, data[start : start + size], destination, byte_range, resources.thread_count
            ):
                continue
            decompressed = resources.scratch("bitshuffled", length) if itemsize else destination
            _decompress_checked(chunk_index, codec, data[start : start + size], decompressed, settings)
            if itemsize:
                unshuffle_bits(decompressed, itemsize, destination, length)
    if target.shuffle_itemsize:
        unshuffle_bytes(rows, target.shuffle_itemsize, target.rows)


def _decompress_checked(
    chunk_index: int, codec: int, stream: ByteArray, out: ByteArray, settings: tuple[int, ...]
) -> None:
    """Decompress `stream` into `out`. Raise ChunkDecodeError for `chunk_index` unless it fills `out` exactly."""
    try:
        actual_bytes = decompress_stream(codec, stream, out, settings)
    except StreamError:
        raise ChunkDecodeError(chunk_index, "cannot be decoded") from None
    if actual_bytes != len(out):
        raise ChunkDecodeError(chunk_index, format_size_mismatch(actual_bytes, len(out)))
