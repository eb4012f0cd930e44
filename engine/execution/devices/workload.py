"""Estimates the time of a read or a reduction on the CPU and on the GPU, for the device "auto".

A GPU decompresses thousands of streams concurrently, each far slower than a CPU core would. The throughputs are those
of an H100 and its Xeon host; `tests/benchmarks/gpu.py` shows where they lead to the wrong choice.
"""

import math
import weakref
from typing import NamedTuple

import numpy as np

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.codecs.raw_streams import UnsupportedStreamError, split_raw_streams
from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.evaluator import get_source_indices
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices, count_touched_chunks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayReader, ChunkStore, Source, allocate_bytes
from slabcut.engine.types import Shape

_MAX_GPU_CHUNK_BYTES = 2**26
_MIN_STREAM_COUNT = 128
_MAX_CONCURRENT_STREAMS = 4096
_MAX_CUDA_STREAMS, _CUDA_BATCH_BYTES = 8, 2**27
# Decompressed bytes per second. Those of a GPU stream include its validation.
_CPU_CORE_THROUGHPUT = {Codec.LZ4: 2e9, Codec.ZLIB: 0.7e9, Codec.ZSTD: 0.9e9}
_GPU_STREAM_THROUGHPUT = {Codec.LZ4: 33e6, Codec.ZLIB: 11e6, Codec.ZSTD: 8e6}
_TRANSFER_THROUGHPUT = 40e9
_MEMORY_FILL_THROUGHPUT = 8e9  # of one thread that writes to newly allocated memory
_REDUCTION_THROUGHPUT = 2e9  # of one core
_GPU_LATENCY_SECONDS = 0.003


class Encoding(NamedTuple):
    """The `codec` of a chunk, and the decompressed size of its longest stream."""

    codec: Codec
    stream_bytes: int
    is_divisible: bool
    """True if only the streams under the selected bytes of a chunk are decoded."""


class Workload(NamedTuple):
    """The compressed data under a read. `chunk_bytes` and `stream_bytes` are decoded of each chunk and stream."""

    codec: Codec
    chunk_count: int
    chunk_bytes: int
    stream_bytes: int


_encodings: weakref.WeakKeyDictionary[Source, Encoding] = weakref.WeakKeyDictionary()


def estimate_seconds_saved(
    workload: Workload, device_bytes: int, host_bytes: int, reduced_bytes: int, core_count: int
) -> float:
    """Return the estimated time of `core_count` cores for `workload` minus a started GPU's, or 0 if that cannot win.

    `device_bytes` of the result go to GPU memory and `host_bytes` to the host. `reduced_bytes` are reduced on the way.
    """
    total_bytes, cuda_stream_count = workload.chunk_count * workload.chunk_bytes, min(core_count, _MAX_CUDA_STREAMS)
    in_flight_bytes = min(total_bytes, cuda_stream_count * _CUDA_BATCH_BYTES)
    stream_count = min(in_flight_bytes // workload.stream_bytes, _MAX_CONCURRENT_STREAMS)
    if stream_count < _MIN_STREAM_COUNT or workload.codec not in _GPU_STREAM_THROUGHPUT:
        return 0.0
    core_seconds = total_bytes / _CPU_CORE_THROUGHPUT[workload.codec] + reduced_bytes / _REDUCTION_THROUGHPUT
    cpu_seconds = core_seconds / min(core_count, workload.chunk_count) + device_bytes / _TRANSFER_THROUGHPUT
    gpu_seconds = _GPU_LATENCY_SECONDS + total_bytes / (_GPU_STREAM_THROUGHPUT[workload.codec] * stream_count)
    gpu_seconds += (total_bytes + host_bytes) / _TRANSFER_THROUGHPUT
    return cpu_seconds - gpu_seconds - host_bytes / (_MEMORY_FILL_THROUGHPUT * cuda_stream_count)


def estimate_workload(expression: ArrayExpression, context: ExecutionContext) -> Workload | None:
    """Return the workload of `expression`, or None if it is too small or the GPU cannot decode it."""
    source, indices = expression.source, get_source_indices(expression)
    store, chunk_shape, chunk_bytes = source.store, source.metadata.chunks, source.metadata.chunk_bytes
    if isinstance(store, ArrayReader) or chunk_shape is None or indices is None:
        return None
    chunk_count = math.prod(map(count_touched_chunks, indices, chunk_shape))
    if chunk_bytes > _MAX_GPU_CHUNK_BYTES or chunk_count * chunk_bytes < config.min_gpu_workload_bytes:
        return None
    first_coords = tuple(axis[0] // extent for axis, extent in zip(indices, chunk_shape, strict=True))
    encoding = _encodings.get(source) or _read_encoding(store, first_coords, context)
    if encoding is None:
        return None
    _encodings[source] = encoding
    if encoding.is_divisible:
        chunk_bytes = max(encoding.stream_bytes, round(chunk_bytes * _compute_selected_fraction(indices, chunk_shape)))
    return Workload(encoding.codec, chunk_count, chunk_bytes, encoding.stream_bytes)


def _compute_selected_fraction(indices: tuple[AxisIndices, ...], chunk_shape: Shape) -> float:
    """Return the fraction of a chunk of `chunk_shape` that the ascending `indices` span along its slowest axis."""
    spans = ((axis[-1] - axis[0] + 1) / extent for axis, extent in zip(indices, chunk_shape, strict=True) if extent > 1)
    return min(1.0, next(spans, 1.0))


def _read_encoding(store: ChunkStore, chunk_coords: Shape, context: ExecutionContext) -> Encoding | None:
    """Return the encoding of the chunk of `store` at `chunk_coords`. Only a chunk shows the length of its streams.

    Return None if the store does not return that chunk encoded, or the GPU cannot decode it.
    """
    try:
        for _, encoded in store.fetch_chunks(np.array([chunk_coords]), allocate_bytes, context).encoded:
            streams = split_raw_streams(encoded, range(encoded.pipeline.chunk_bytes)).streams
            return Encoding(
                Codec(streams["codec"].max()), int(streams["decoded_bytes"].max()), encoded.pipeline.is_divisible
            )
    except (UnsupportedStreamError, SlabcutError):
        pass
    return None
