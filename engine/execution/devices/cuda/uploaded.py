"""Encoded chunks in device memory, with the tables of their streams, and their validation before any decoder runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabcut.engine.codecs.framing import EncodedChunks
from slabcut.engine.codecs.pipeline import CHECKSUM_BYTES, Codec, CodecPipeline
from slabcut.engine.codecs.raw_streams import CODEC_NAMES, ZLIB_HEADER_BYTES, UnsupportedStreamError, split_raw_streams
from slabcut.engine.execution.devices.cuda import kernels
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext, Gpu
from slabcut.engine.execution.devices.cuda.errors import UnsupportedBatchError
from slabcut.engine.types import Array, IntArray


class SpanTable:
    """Disjoint spans of decoded chunks in ascending order, each with two integer fields.

    All the chunks together, and each field, must be smaller than 2 GiB.
    """

    def __init__(self, records: Array, chunk_bytes: int, field_names: Sequence[str]) -> None:
        """Store the `records` of a stream or block table for chunks of `chunk_bytes`, with the fields `field_names`."""
        self._chunk_bytes = chunk_bytes
        starts = records["chunk_index"] * chunk_bytes + records["decoded_offset"]
        columns = [starts, starts + records["decoded_bytes"], *(records[name] for name in field_names)]
        self._columns = np.array(columns, np.int32)

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes

    def select_spans(self, chunk_indices: IntArray, byte_range: range, *addresses: IntArray) -> IntArray:
        """Return the spans that overlap `byte_range` of the chunks `chunk_indices`, as one row for each property.

        The rows are the length, the two fields, and for each of `addresses`, which give the location of each decoded
        chunk, the address of the span.
        """
        origins = (chunk_indices * self._chunk_bytes).astype(np.int32)
        first_indices = self._columns[1].searchsorted(origins + byte_range.start, "right")
        counts = self._columns[0].searchsorted(origins + byte_range.stop) - first_indices
        indices = np.arange(counts.sum()) + (first_indices + counts - counts.cumsum()).repeat(counts)
        columns = self._columns.take(indices, axis=1)
        spans = np.empty((3 + len(addresses), len(indices)), np.int64)
        spans[0], spans[1:3] = columns[1] - columns[0], columns[2:]
        for row, chunk_addresses in zip(spans[3:], addresses, strict=True):
            np.add(columns[0], (chunk_addresses - origins).repeat(counts), out=row)
        return spans


@dataclass(frozen=True, eq=False)
class UploadedChunks:
    """Chunks of one `pipeline` whose encoded bytes are at the device `address`, and whose streams are all valid."""

    pipeline: CodecPipeline
    address: int
    streams: dict[Codec, SpanTable]
    """The streams of each codec, with their offset from `address` and their encoded size."""
    blocks: SpanTable | None
    """The shuffled blocks, with their element size and whether they are bitshuffled, or None if there are none."""
    memory: Any = None
    """The owner of the memory at `address`, or None if that is the arena of a stream context."""

    @property
    def table_bytes(self) -> int:
        """The host memory that the tables take."""
        return sum(table.nbytes for table in (*self.streams.values(), self.blocks) if table)


def validate_uploaded_chunks(
    gpu: Gpu,
    stream_context: CudaStreamContext,
    encoded: EncodedChunks,
    address: int,
    byte_range: range,
    memory: Any = None,
) -> UploadedChunks:
    """List and validate the streams under `byte_range` of `encoded`, whose data has been uploaded to `address`.

    `memory` is stored in the result. Raise `UnsupportedBatchError` if the GPU cannot decode the chunks, and its
    subclass `StreamVerificationError` if a stream or an outer checksum is invalid.
    """
    pipeline = encoded.pipeline
    try:
        streams, blocks = split_raw_streams(encoded, byte_range)
    except UnsupportedStreamError as error:
        raise UnsupportedBatchError(f"The GPU does not decode {error}") from None
    checks, tables = [], {}
    if pipeline.has_outer_checksum:
        sizes = encoded.sizes - CHECKSUM_BYTES
        checks.append(kernels.enqueue_fletcher32_check(stream_context, address + encoded.starts, sizes))
    for codec, codec_name in CODEC_NAMES.items():
        if not (mask := streams["codec"] == codec).any():
            continue
        if codec in gpu.failed_codecs:
            raise UnsupportedBatchError(f"The GPU failed its self-check on {codec_name} chunks")
        records = streams if mask.all() else streams[mask]
        if codec is Codec.ZLIB:  # nvCOMP takes bare deflate streams
            records["encoded_offset"] += ZLIB_HEADER_BYTES
            records["encoded_bytes"] -= ZLIB_HEADER_BYTES + CHECKSUM_BYTES
        if codec is not Codec.STORED:
            sources, sizes = address + records["encoded_offset"], records["encoded_bytes"]
            checks.append(kernels.enqueue_stream_check(stream_context, codec, sources, sizes, records["decoded_bytes"]))
        tables[codec] = SpanTable(records, pipeline.decompressed_bytes, ("encoded_offset", "encoded_bytes"))
    block_table = None if blocks is None else SpanTable(blocks, pipeline.decompressed_bytes, ("itemsize", "is_bitwise"))
    kernels.verify_checks(stream_context, checks)
    return UploadedChunks(pipeline, address, tables, block_table, memory)
