"""Decompresses, unshuffles and verifies uploaded chunks on the GPU."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from slabcut.engine.codecs.pipeline import CHECKSUM_BYTES, Codec
from slabcut.engine.execution.devices.cuda import kernels
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext, Gpu
from slabcut.engine.execution.devices.cuda.errors import UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.kernels import MAX_WORD_BYTES, DeferredCheck
from slabcut.engine.execution.devices.cuda.nvcomp import BatchTables
from slabcut.engine.execution.devices.cuda.uploaded import UploadedChunks
from slabcut.engine.types import IntArray


class DecodeRequest(NamedTuple):
    """The chunks at `chunk_indices` of `chunks`, and the device addresses to which they are decoded."""

    chunks: UploadedChunks
    chunk_indices: IntArray
    addresses: IntArray


def compute_row_pitch(chunk_bytes: int) -> int:
    """Return the aligned distance between decoded chunks of `chunk_bytes`, with space for a checksum after each."""
    return -(-(chunk_bytes + CHECKSUM_BYTES) // MAX_WORD_BYTES) * MAX_WORD_BYTES


def decode_chunks(
    gpu: Gpu, stream_context: CudaStreamContext, requests: list[DecodeRequest], byte_range: range
) -> None:
    """Decode and verify the chunks of `requests`. Bytes of a chunk outside `byte_range` may stay unwritten.

    Raise `UnsupportedBatchError` if the GPU cannot, and its subclass `StreamVerificationError` if a check fails.
    """
    groups = defaultdict(list)
    for request in requests:
        groups[request.chunks.pipeline, request.chunks.blocks is None].append(request)
    checks = [check for group in groups.values() for check in _enqueue_group(gpu, stream_context, group, byte_range)]
    kernels.verify_checks(stream_context, checks)


def _enqueue_group(
    gpu: Gpu, stream_context: CudaStreamContext, requests: list[DecodeRequest], byte_range: range
) -> list[DeferredCheck]:
    """Enqueue the decoding of `byte_range` for `requests` that have the same stages, and return its checks."""
    pipeline, has_blocks = requests[0].chunks.pipeline, requests[0].chunks.blocks is not None
    if not pipeline.is_divisible:
        byte_range = range(pipeline.decompressed_bytes)
    decoded = np.concatenate([request.addresses for request in requests])
    pitch = compute_row_pitch(pipeline.chunk_bytes)

    def allocate_rows() -> IntArray:
        """Allocate device memory for one row of `pitch` bytes per chunk, and return the rows' addresses."""
        return stream_context.allocate_device(len(decoded) * pitch) + pitch * np.arange(len(decoded))

    shuffled = allocate_rows() if pipeline.shuffle_itemsize else decoded
    decompressed = allocate_rows() if has_blocks else shuffled
    streams, blocks, first_row = defaultdict(list), [], 0
    for chunks, chunk_indices, _ in requests:
        rows = slice(first_row, first_row := first_row + len(chunk_indices))
        for codec, table in chunks.streams.items():
            spans = table.select_spans(chunk_indices, byte_range, decompressed[rows])
            spans[1] += chunks.address
            streams[codec].append(spans)
        if chunks.blocks:
            blocks.append(chunks.blocks.select_spans(chunk_indices, byte_range, decompressed[rows], shuffled[rows]))
    checks = []
    for codec, span_tables in streams.items():
        lengths, sources, sizes, targets = np.concatenate(span_tables, axis=1)
        if not len(lengths):
            continue
        if codec is Codec.STORED:
            kernels.copy_bytes(stream_context, sources, targets, sizes)
            continue
        checks.append(_run_nvcomp(gpu, stream_context, codec, sources, sizes, targets, lengths))
        if codec is Codec.ZLIB:
            checks.append(kernels.enqueue_adler32_check(stream_context, targets, lengths, sources + sizes))
    if has_blocks:
        lengths, itemsizes, is_bitwise, sources, targets = np.concatenate(blocks, axis=1)
        kernels.unshuffle_blocks(stream_context, sources, targets, lengths, itemsizes, is_bitwise)
    if pipeline.shuffle_itemsize:
        kernels.unshuffle_blocks(
            stream_context, shuffled, decoded, pipeline.decompressed_bytes, pipeline.shuffle_itemsize, False
        )
    if pipeline.has_inner_checksum:
        checks.append(kernels.enqueue_fletcher32_check(stream_context, decoded, pipeline.chunk_bytes))
    return checks


def _run_nvcomp(
    gpu: Gpu,
    stream_context: CudaStreamContext,
    codec: Codec,
    sources: IntArray,
    sizes: IntArray,
    targets: IntArray,
    lengths: IntArray,
) -> DeferredCheck:
    """Enqueue one nvCOMP call for raw streams of `codec`. Return the check of each stream's status and length.

    It decompresses `sizes` bytes at `sources` to `lengths` bytes at `targets`. Unaligned sources are copied first;
    unaligned targets raise `UnsupportedBatchError`.
    """
    stream_count, max_stream_bytes, alignments = len(sources), int(lengths.max()), gpu.nvcomp.get_alignments(codec)
    if alignments.input > 1 and (sources % alignments.input).any():
        sources = _realign_streams(stream_context, sources, sizes, max(alignments.input, MAX_WORD_BYTES))
    if alignments.output > 1 and (targets % alignments.output).any():
        raise UnsupportedBatchError("The GPU cannot align the streams of some chunks")
    temp_bytes = gpu.nvcomp.get_temp_bytes(
        codec, stream_count, max_stream_bytes, int(lengths.sum()), stream_context.stream.ptr
    )
    temp_address = stream_context.allocate_device(temp_bytes + alignments.temp)
    temp_address += -temp_address % alignments.temp

    sentinels = np.full(stream_count, -1)  # so that a stream which nvCOMP never reports on fails
    columns = np.stack([sources, sizes, targets, lengths, sentinels, sentinels])
    address, column_bytes = stream_context.upload_array(columns), columns[0].nbytes
    tables = BatchTables(*range(address, address + columns.nbytes, column_bytes))
    stream_context.extend_timeout(max_stream_bytes)
    gpu.nvcomp.decompress_batch(codec, stream_count, tables, temp_address, temp_bytes, stream_context.stream.ptr)
    results = stream_context.download_bytes(tables.actual_sizes, 2 * column_bytes)
    actual_sizes, statuses = results[:column_bytes].view(np.int64), results[column_bytes:].view(np.int32)[:stream_count]
    return lambda: not statuses.any() and bool((actual_sizes == lengths).all())


def _realign_streams(
    stream_context: CudaStreamContext, source_addresses: IntArray, sizes: IntArray, alignment: int
) -> IntArray:
    """Copy the streams to multiples of `alignment`, and return those addresses. That is far cheaper on the device."""
    padded_sizes = sizes + -sizes % alignment
    aligned_addresses: IntArray = (
        stream_context.allocate_device(int(padded_sizes.sum())) + np.cumsum(padded_sizes) - padded_sizes
    )
    kernels.copy_bytes(stream_context, source_addresses, aligned_addresses, sizes)
    return aligned_addresses
