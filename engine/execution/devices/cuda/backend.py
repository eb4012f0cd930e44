"""Decodes batches of chunks and copies their selected elements on the GPU, with the CPU as fallback for each batch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from slabcut.engine.codecs.native import jit
from slabcut.engine.execution.devices.cuda import kernels
from slabcut.engine.execution.devices.cuda.array import DeviceArray, compute_c_strides
from slabcut.engine.execution.devices.cuda.decode import DecodeRequest, compute_row_pitch, decode_chunks
from slabcut.engine.execution.devices.cuda.device import CUDA_STREAM_COUNT, CudaStreamContext, Gpu
from slabcut.engine.execution.devices.cuda.errors import GpuError, StreamVerificationError, UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.resident import ResidentScan
from slabcut.engine.execution.devices.cuda.result import download_into, upload_array
from slabcut.engine.execution.devices.cuda.uploaded import UploadedChunks, validate_uploaded_chunks
from slabcut.engine.execution.evaluator import read_on_cpu
from slabcut.engine.indexing.chunk_grid import ChunkBatch, ReadPlan
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import get_core_count, run_parallel
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ChunkStore, FetchedChunks
from slabcut.engine.types import Array, DType, IntArray, get_subview

_BATCH_COST_BYTES = 2**23  # a batch holds the GIL for about as long as reading and uploading this much takes
_RESIDENT_BATCH_COST_BYTES = 2**27  # or as decoding this much from device memory takes
_CHUNK_OVERHEAD_BYTES = 2**12  # the gap that may be read along with a chunk, and its rows in the tables


class CudaBackend:
    """The `Backend` of one read or export on the GPU. It is thread-safe."""

    def __init__(self, gpu: Gpu, resident: ResidentScan | None = None) -> None:
        """Use the started `gpu` for one read or export, until it raises a `GpuError`.

        With `resident`, the backend serves only that source, and keeps its compressed chunks in device memory.
        """
        self._gpu, self._resident = gpu, resident
        self._is_gpu_disabled = False

    def __call__(self, store: ChunkStore, plan: ReadPlan, out: Array, context: ExecutionContext) -> None:
        """Read `plan` from `store` into `out`, a NumPy array or a `DeviceResult`, on several CUDA streams.

        A batch that the GPU cannot decode is read on the CPU.
        """

        def process_batch(batch: ChunkBatch) -> None:
            """Read `batch` into its region of `out` on the GPU, or on the CPU if the GPU cannot. Raise if cancelled."""
            context.raise_if_cancelled()
            destination = get_subview(out, batch.out_selection)
            if self._is_gpu_disabled or not self._try_read_on_gpu(store, batch, destination, context):
                _read_batch_on_cpu(store, batch, destination, context)

        bytes_per_chunk = math.prod(plan.chunk_shape) * out.itemsize + _CHUNK_OVERHEAD_BYTES
        max_batch_size = max(1, self._gpu.batch_bytes // bytes_per_chunk)
        cost_bytes = _RESIDENT_BATCH_COST_BYTES if self._is_resident(store, plan) else _BATCH_COST_BYTES
        optimal_batch_count = max(
            1,
            math.isqrt(plan.chunk_count * bytes_per_chunk // cost_bytes),
            -(-plan.chunk_count // max_batch_size),
        )
        cuda_stream_count = min(CUDA_STREAM_COUNT, get_core_count(), optimal_batch_count)
        chunks_per_batch = plan.compute_batch_size(cuda_stream_count, 1, max_batch_size)
        store.prepare_read(plan.chunk_count)
        run_parallel(
            plan.iter_batches(chunks_per_batch),
            process_batch,
            min(cuda_stream_count, -(-plan.chunk_count // chunks_per_batch)),
        )

    def _is_resident(self, store: ChunkStore, plan: ReadPlan) -> bool:
        """Return True if the first chunk that `plan` needs of `store` is in device memory."""
        chunk_coords = np.array([[indices.start for indices in plan.selection]]) // plan.chunk_shape
        return bool(self._resident and self._resident.find_chunks(store.to_source_coords(chunk_coords)))

    def _try_read_on_gpu(
        self, store: ChunkStore, batch: ChunkBatch, destination: Array, context: ExecutionContext
    ) -> bool:
        """Read `batch` into `destination` on the GPU and return True, or return False if the CPU must do it.

        Record the decoder or the reason in `context`; under "auto", a merely unsupported batch gets no note. A
        `GpuError` also disables the GPU for this backend's remaining batches.
        """
        try:
            read_batch(self._gpu, store, batch, destination, context, self._resident)
        except UnsupportedBatchError as error:
            # "auto" promises no device, so it reports only a failed verification.
            if context.device == "cuda" or isinstance(error, StreamVerificationError):
                context.add_note(f"{error}, so the CPU decoded them.")
            return False
        except GpuError as error:
            self._is_gpu_disabled = True
            context.add_note(f"{error}, so the CPU finished the job.")
            return False
        record_read_path("CUDA")
        context.decoders.add(f"GPU, {self._gpu.name}")
        return True


def read_batch(
    gpu: Gpu,
    store: ChunkStore,
    batch: ChunkBatch,
    destination: Array,
    context: ExecutionContext,
    resident: ResidentScan | None = None,
) -> None:
    """Read `batch` into `destination` on the GPU alone, or raise `UnsupportedBatchError` or `GpuError`.

    Chunks are taken from `resident`, if it is given, and the others are added to it.
    """
    if math.prod(batch.chunk_shape) * destination.itemsize > gpu.batch_bytes:
        raise UnsupportedBatchError("The chunks are too large for the GPU's memory budget")
    with gpu.acquire_stream_context() as stream_context:
        chunks = _decode_batch(gpu, stream_context, store, batch, destination.dtype, context, resident)
        stream_context.reset_pinned_arena()
        if isinstance(destination, np.ndarray):
            download_into(stream_context, destination, partial(_copy_selection, stream_context, batch, chunks))
        else:
            _copy_selection(stream_context, batch, chunks, destination)


def _read_batch_on_cpu(store: ChunkStore, batch: ChunkBatch, destination: Array, context: ExecutionContext) -> None:
    """Read `batch` into `destination` with the CPU backend, which raises the user's error for a damaged chunk."""
    values = destination if isinstance(destination, np.ndarray) else np.empty(destination.shape, destination.dtype)
    read_on_cpu(store, ReadPlan(batch.selection, batch.chunk_shape), values, context)
    if values is not destination:
        destination[(...,)] = values


def _decode_batch(
    gpu: Gpu,
    stream_context: CudaStreamContext,
    store: ChunkStore,
    batch: ChunkBatch,
    dtype: DType,
    context: ExecutionContext,
    resident: ResidentScan | None,
) -> DeviceArray:
    """Decode the chunks of `batch`, and return them as an array of shape (chunk count, *chunk shape).

    Those that are not `resident` are fetched from `store` and uploaded.
    """
    chunk_coords, chunk_shape = batch.compute_chunk_coords(), batch.chunk_shape
    chunk_count, pitch = len(chunk_coords), compute_row_pitch(math.prod(chunk_shape) * dtype.itemsize)
    chunks = DeviceArray(
        stream_context.allocate_device(chunk_count * pitch),
        (chunk_count, *chunk_shape),
        (pitch, *compute_c_strides(chunk_shape, dtype.itemsize)),
        dtype,
    )
    byte_range, source_coords = batch.compute_byte_range(dtype.itemsize), store.to_source_coords(chunk_coords)
    requests, is_missing = [], np.ones(chunk_count, bool)
    for uploaded, chunk_indices, slots in resident.find_chunks(source_coords) if resident else ():
        record_read_path("resident chunks")
        requests.append(DecodeRequest(uploaded, chunk_indices, chunks.address + slots * pitch))
        stream_context.retain_memory(uploaded.memory)
        is_missing[slots] = False
    if len(missing_slots := np.flatnonzero(is_missing)):
        fetched = store.fetch_chunks(chunk_coords[missing_slots], stream_context.allocate_pinned, context)
        for rows, values in fetched.decoded:
            offsets = missing_slots[rows] * pitch
            kernels.copy_to_offsets(stream_context, upload_array(stream_context, values), chunks[0,], offsets)
        uploads = _upload_chunks(gpu, stream_context, fetched, byte_range, resident, source_coords[missing_slots])
        for rows, uploaded in uploads:
            requests.append(DecodeRequest(uploaded, np.arange(len(rows)), chunks.address + missing_slots[rows] * pitch))
    decode_chunks(gpu, stream_context, requests, byte_range)
    return chunks


def _upload_chunks(
    gpu: Gpu,
    stream_context: CudaStreamContext,
    fetched: FetchedChunks,
    byte_range: range,
    resident: ResidentScan | None,
    source_coords: IntArray,
) -> Iterator[tuple[IntArray, UploadedChunks]]:
    """Upload and validate at least `byte_range` of the encoded chunks of `fetched`. Yield each group with its slots.

    If `resident` has space for them, add them to it under their `source_coords`.
    """
    if not fetched.encoded:
        return
    data = fetched.encoded[0][1].data  # all groups share one buffer
    memory = stream_context.allocate_resident(len(data)) if resident and resident.reserve_bytes(len(data)) else None
    address = stream_context.upload_bytes(data, int(memory.ptr) if memory else 0)
    stream_context.retain_memory(memory)
    for slots, encoded in fetched.encoded:
        whole_chunk = range(encoded.pipeline.decompressed_bytes)
        if encoded.pipeline.bitshuffle_itemsize:
            jit.get_kernels(len(slots) * len(whole_chunk))  # the compiled scan of block lengths releases the GIL
        uploaded = validate_uploaded_chunks(
            gpu, stream_context, encoded, address, whole_chunk if memory else byte_range, memory
        )
        if resident and memory:
            resident.add_chunks(source_coords[slots], uploaded, len(data))
        yield slots, uploaded


def _copy_selection(
    stream_context: CudaStreamContext, batch: ChunkBatch, chunks: DeviceArray, destination: Any
) -> None:
    """Enqueue the copy of the elements that `batch` selects, from the decoded `chunks` to a device `destination`."""
    pairs: Any = batch.iter_copy_pairs(chunks.cast_to_ndarray(), destination)
    kernels.copy_arrays(stream_context, pairs)
