"""Reads one batch on the CPU: fetches its chunks, decodes them, and copies the selection to the output."""

import contextlib
import math
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from slabcut.engine.codecs.framing import EncodedChunks
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline
from slabcut.engine.config import config
from slabcut.engine.execution.devices.cpu.decode import DecodeResources, decode_fetched_chunks
from slabcut.engine.execution.devices.cpu.in_place import decode_large_chunk
from slabcut.engine.execution.devices.cpu.tile_index import TILE_ERRORS
from slabcut.engine.execution.devices.cpu.tiles import read_tiles, should_decode_tiles
from slabcut.engine.indexing.chunk_grid import ChunkBatch
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.copying import copy_array
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkLocations, ChunkStore
from slabcut.engine.types import Array

CACHE_LINE_BYTES = 64
_ALIASING_STRIDE_BYTES = 4096  # decoded chunks a multiple of this apart would compete for a few sets of the cache


def read_batch(
    store: ChunkStore, batch: ChunkBatch, destination: Array, resources: DecodeResources, context: ExecutionContext
) -> None:
    """Fetch and decode `batch` from `store`, and write its selection to `destination`, its region of the output.

    If the store fetches the chunks only for validation, the copy may be skipped. Raise SlabcutError for a damaged
    chunk.
    """
    chunk_coords = batch.compute_chunk_coords()
    chunk_count, chunk_bytes = len(chunk_coords), math.prod(batch.chunk_shape) * destination.itemsize
    is_direct = (
        destination.nbytes == chunk_count * chunk_bytes and destination.flags.c_contiguous and batch.is_in_output_order
    )
    byte_range = range(chunk_bytes) if is_direct else batch.compute_byte_range(destination.itemsize)
    if chunk_bytes > config.large_chunk_bytes and chunk_count == 1 and not is_direct:
        planes = decode_large_chunk(
            store, chunk_coords, batch.chunk_shape, destination.dtype, byte_range, resources, context
        )
        for plane_index, plane in enumerate(planes):
            _copy_to_destination(batch, plane, destination[..., None].view(plane.dtype)[..., plane_index])
        return
    pitch = chunk_bytes + CACHE_LINE_BYTES * (not is_direct and chunk_bytes % _ALIASING_STRIDE_BYTES == 0)
    buffer = destination.reshape(-1).view(np.uint8) if is_direct else resources.scratch("decoded", chunk_count * pitch)
    rows = buffer.reshape(chunk_count, pitch)[:, :chunk_bytes]
    chunks = rows.view(destination.dtype).reshape(chunk_count, *batch.chunk_shape)

    fetched = store.fetch_chunks(chunk_coords, partial(resources.scratch, "stored"), context)
    encoded = fetched.encoded[0][1] if len(fetched.encoded) == 1 and not fetched.decoded else None
    if encoded and _is_unfiltered_and_packed(encoded):
        record_read_path("unfiltered")
        _copy_to_destination(batch, encoded.data[: chunk_count * chunk_bytes].view(destination.dtype), destination)
        return
    if encoded and should_decode_tiles(encoded.pipeline, chunk_count, destination.nbytes, resources.thread_count):
        with contextlib.suppress(*TILE_ERRORS):
            read_tiles(_locate_in_memory(encoded), batch, destination, resources.thread_count)
            return
    if fetched.is_validation_only:  # all chunks overwrite one row, which stays in the CPU cache
        decode_fetched_chunks(
            store, chunk_coords, fetched, range(chunk_bytes), as_strided(rows, strides=(0, 1)), resources
        )
        return
    for slots, values in fetched.decoded:
        if len(slots) == chunk_count and values.size == 1:  # no chunk was ever written
            destination[...] = values
            return
        chunks[slots] = values
    decode_fetched_chunks(store, chunk_coords, fetched, byte_range, rows, resources)
    if not is_direct:
        _copy_to_destination(batch, chunks, destination)


def _copy_to_destination(batch: ChunkBatch, decoded: Array, destination: Array) -> None:
    """Copy the elements that `batch` selects from its `decoded` chunks to `destination`."""
    for source, target in batch.iter_copy_pairs(decoded, destination):
        copy_array(source, target)


def _is_unfiltered_and_packed(encoded: EncodedChunks) -> bool:
    """Return True if `encoded.data` starts with the decoded chunks, in order and without gaps."""
    pipeline, chunk_bytes = encoded.pipeline, encoded.pipeline.chunk_bytes
    if pipeline.codec is not Codec.STORED or pipeline != CodecPipeline(chunk_bytes):
        return False
    return bool(
        (encoded.sizes == chunk_bytes).all() and (encoded.starts == np.arange(len(encoded)) * chunk_bytes).all()
    )


def _locate_in_memory(encoded: EncodedChunks) -> ChunkLocations:
    """Return `ChunkLocations` for the fetched chunks `encoded`, whose reads copy from `encoded.data`."""

    def read_into(offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes of `encoded.data` that start at `offset`."""
        out[:] = encoded.data.data[offset : offset + len(out)]

    return ChunkLocations(read_into, encoded.starts, encoded.sizes)
