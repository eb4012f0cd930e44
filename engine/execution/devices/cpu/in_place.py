"""Decodes a very large chunk in place where possible, so that memory holds only one copy of it."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from slabcut.engine.codecs.framing import BLOCK_HEADER, EncodedChunks
from slabcut.engine.codecs.pipeline import Framing
from slabcut.engine.config import config
from slabcut.engine.errors import DamagedChunkError
from slabcut.engine.execution.devices.cpu.decode import DecodeResources, decode_fetched_chunks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkStore, FetchedChunks, allocate_bytes
from slabcut.engine.types import Array, ByteArray, DType, IntArray, Shape

# The margin is several times what LZ4 and Zstandard require. Deflate has no bound, but its streams have a checksum.
_MARGIN_DIVISOR = 64
_MIN_BLOCK_BYTES = 2**13


def decode_large_chunk(
    store: ChunkStore,
    chunk_coords: IntArray,
    chunk_shape: Shape,
    dtype: DType,
    byte_range: range,
    resources: DecodeResources,
    context: ExecutionContext,
) -> Array:
    """Decode the one chunk in `chunk_coords`, at least within `byte_range`, and return it as one row of `dtype`.

    A shuffled chunk is returned as one uint8 row per byte plane, since unshuffling it would need a second copy. If
    `context` has a chunk cache, the chunk is taken from it, or else replaces its content.
    """
    cache = context.chunk_cache
    chunk_bytes = math.prod(chunk_shape) * dtype.itemsize
    grid_selection = tuple(range(index, index + 1) for index in chunk_coords[0].tolist())
    cached = cache.find_value(store, grid_selection, context.raise_if_cancelled) if cache else None
    if isinstance(cached, np.ndarray):
        return cached
    if cache:
        cache.clear()  # before the allocation, so that two chunks are never in memory at once
    buffer = allocate_bytes(chunk_bytes + chunk_bytes // _MARGIN_DIVISOR + config.in_place_margin_bytes)

    def allocate_at_end(size_bytes: int) -> ByteArray:
        """Return the last `size_bytes` of `buffer`, so that decompression overwrites only consumed input.

        If `buffer` is too small, return a new buffer.
        """
        return buffer[len(buffer) - size_bytes :] if size_bytes <= len(buffer) else allocate_bytes(size_bytes)

    def decode_into_buffer(fetched: FetchedChunks, resources: DecodeResources) -> Array:
        """Decode `fetched` into the start of `buffer`, and return one row of `dtype` or one row per byte plane.

        If there is a cache, store those rows in it, or for a bitshuffled chunk the encoded data.
        """
        planes, decoded_bytes = _to_byte_planes(fetched, dtype.itemsize), buffer[:chunk_bytes]
        # Bitshuffle's blocks decode independently, so the cache can hold them encoded.
        is_blockwise = not planes and any(encoded.pipeline.bitshuffle_itemsize for _, encoded in fetched.encoded)
        needs_full_chunk = planes or fetched.is_validation_only or (cache and not is_blockwise)
        for _, values in fetched.decoded:
            decoded_bytes.view(dtype).reshape(chunk_shape)[...] = values
        decode_range = range(chunk_bytes) if needs_full_chunk else byte_range
        decode_fetched_chunks(store, chunk_coords, planes or fetched, decode_range, decoded_bytes[None], resources)
        rows = decoded_bytes.reshape(dtype.itemsize, -1) if planes else decoded_bytes.view(dtype)[None]
        if cache:
            with cache.reserve_entry(store, grid_selection, chunk_bytes) as entry:
                entry.value = fetched if is_blockwise else rows
        return rows

    pipeline = store.pipeline
    if pipeline and pipeline.is_single_stream and pipeline.shuffle_itemsize in (0, dtype.itemsize):
        with contextlib.suppress(DamagedChunkError):  # also raised if the output overwrote unread input
            fetched = store.fetch_chunks(chunk_coords, allocate_at_end, context)
            if not any(_has_short_blocks(encoded) for _, encoded in fetched.encoded):
                rows = decode_into_buffer(fetched, resources._replace(thread_count=1))
                record_read_path("in place")
                return rows
    fetched = cached if isinstance(cached, FetchedChunks) else store.fetch_chunks(chunk_coords, allocate_bytes, context)
    return decode_into_buffer(fetched, resources)


def _has_short_blocks(encoded: EncodedChunks) -> bool:
    """Return True if `encoded` has LZ4 blocks so short that their length prefixes could exhaust the margin.

    An uncompressed block could then be overwritten without any error.
    """
    header = encoded.get_chunk(0)[: BLOCK_HEADER.size].tobytes().ljust(BLOCK_HEADER.size, b"\0")
    return encoded.pipeline.framing is Framing.LZ4_FILTER and BLOCK_HEADER.unpack(header)[1] < _MIN_BLOCK_BYTES


def _to_byte_planes(fetched: FetchedChunks, itemsize: int) -> FetchedChunks | None:
    """Return `fetched` without its unshuffle stage if it is one chunk shuffled by `itemsize`, or else None."""
    if fetched.decoded or [len(slots) for slots, _ in fetched.encoded] != [1]:
        return None
    ((slots, encoded),) = fetched.encoded
    if encoded.pipeline.shuffle_itemsize != itemsize or encoded.pipeline.has_inner_checksum:
        return None
    return FetchedChunks([(slots, replace(encoded, pipeline=replace(encoded.pipeline, shuffle_itemsize=0)))])
