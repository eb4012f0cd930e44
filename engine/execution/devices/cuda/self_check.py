"""Runs known data through each codec and kernel on the GPU and compares the result with NumPy's, before first use."""

import math
from functools import partial

import numpy as np

from slabcut.engine.codecs.encode import encode_chunks
from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.codecs.pipeline import Codec, Filter, FilterId, parse_pipeline
from slabcut.engine.errors import DeviceError, SlabcutError
from slabcut.engine.execution.devices.cuda import kernels, value_kernels
from slabcut.engine.execution.devices.cuda.backend import read_batch
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext, Gpu
from slabcut.engine.execution.devices.cuda.errors import GpuError, UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.result import allocate_device_result, download_into, upload_array
from slabcut.engine.execution.devices.steps import ScalingStep
from slabcut.engine.indexing.chunk_grid import ReadPlan
from slabcut.engine.model.metadata import Scaling
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Allocator, ChunkStore, FetchedChunks, concatenate_chunks
from slabcut.engine.types import Array, IntArray, Shape

_SHAPE = (8, 67, 71)  # each frame is a chunk with a full bitshuffle block, a short block and unshuffled trailing bytes
_SELECTION = (range(0, 8, 2), range(2, 67, 3), range(1, 71))
_SHUFFLE = Filter(FilterId.SHUFFLE, (2,))
_FILTER_LISTS: dict[Codec, list[tuple[Filter, ...]]] = {
    Codec.STORED: [(_SHUFFLE, Filter(FilterId.FLETCHER32)), (Filter(FilterId.BITSHUFFLE, (0, 0, 2, 0, 0)),)],
    Codec.LZ4: [
        (Filter(FilterId.LZ4),),
        (Filter(FilterId.BITSHUFFLE, (0, 0, 2, 0, 2)),),
        (Filter(FilterId.BLOSC, (2, 2, 2, 0, 5, 1, 1)),),
    ],
    Codec.ZLIB: [(_SHUFFLE, Filter(FilterId.DEFLATE, (4,))), (Filter(FilterId.BLOSC, (2, 2, 2, 0, 5, 1, 4)),)],
    Codec.ZSTD: [(Filter(FilterId.ZSTD),), (Filter(FilterId.BITSHUFFLE, (0, 0, 2, 0, 3)),)],
}
_STREAMS_OF_40_ZEROS = {
    Codec.LZ4: bytes.fromhex("1f0001000f500000000000"),
    Codec.ZLIB: bytes.fromhex("6360200e0000"),
    Codec.ZSTD: bytes.fromhex("28b52ffd000043010000"),
}


class _FrameStore(ChunkStore):
    """Serves each frame of `values` as one chunk, encoded with `filters`."""

    def __init__(self, values: Array, filters: tuple[Filter, ...]) -> None:
        """Encode each frame of `values` as one chunk with `filters`, and keep the chunks in memory."""
        self.pipeline = parse_pipeline(filters, values[0].nbytes)
        self._chunks = encode_chunks(values.reshape(len(values), -1).view(np.uint8), filters)

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Return the encoded frames that the first column of `chunk_coords` indexes, in one buffer from `allocate`."""
        assert self.pipeline is not None
        chunks = [bytes(self._chunks[index]) for index in chunk_coords[:, 0]]
        encoded = EncodedChunks(self.pipeline, *concatenate_chunks(chunks, allocate))
        return FetchedChunks([(np.arange(len(chunks)), encoded)])

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return a DeviceError that reports `error` for the self-check's chunk at `chunk_coords`."""
        return DeviceError(f"The self-check's chunk {chunk_coords} {error}.")


def run_self_check(gpu: Gpu) -> None:
    """Decode known chunks of each codec on `gpu`, and record each codec that fails in `gpu.failed_codecs`.

    Raise `DeviceError` if the GPU cannot be used at all.
    """
    ramp = np.arange(math.prod(_SHAPE)).reshape(_SHAPE)
    values = (ramp // 7 + (ramp * ramp % 251 < 25) * 0x8421).astype(np.uint16)
    for codec, filter_lists in _FILTER_LISTS.items():
        for filters in filter_lists:
            if reason := _find_failure_reason(gpu, _FrameStore(values, filters), values):
                if codec is Codec.STORED:  # these cases run only the kernels that every codec needs
                    raise DeviceError(f"The self-check failed. {reason}")
                gpu.failed_codecs[codec] = reason
                break
    try:
        with gpu.acquire_stream_context(for_upload=True) as stream_context:
            for codec in _find_lenient_validators(stream_context):
                gpu.failed_codecs[codec] = "The GPU accepts an oversized stream."
            has_correct_values = _check_value_kernels(stream_context, values)
    except GpuError as error:
        raise DeviceError(f"{error} during the self-check.") from None
    if not has_correct_values:
        raise DeviceError("The self-check failed. The GPU's casts or reductions differ from the CPU's.")


def _find_lenient_validators(stream_context: CudaStreamContext) -> list[Codec]:
    """Return the codecs whose validator accepts a stream that is longer than expected."""
    checks = {}
    for codec, stream in _STREAMS_OF_40_ZEROS.items():
        row = stream_context.upload_array(np.frombuffer(stream, np.uint8)), len(stream), 39
        checks[codec] = kernels.enqueue_stream_check(stream_context, codec, *np.array(row)[:, None])
    stream_context.synchronize()
    return [codec for codec, is_accepted in checks.items() if is_accepted()]


def _check_value_kernels(stream_context: CudaStreamContext, values: Array) -> bool:
    """Return True if the GPU gathers, masks, scales and reduces the frames `values` as NumPy does."""
    order, mask = np.roll(np.arange(len(values)), 3), values[:1] % 5 == 0
    scaling, validity = Scaling(0.1, -7.0, is_single_precision=True), Validity(missing=(9,), maximum=38_000)
    expected = scaling.to_physical(np.where(mask, 9, values[order]), validity)
    gathered, physical = (upload_array(stream_context, np.zeros_like(array)) for array in (values, expected))
    indices = list(map(np.arange, values.shape))
    kernels.copy_indexed(stream_context, upload_array(stream_context, values), [order, *indices[1:]], gathered, indices)
    value_kernels.enqueue_mask_fill(stream_context, gathered, mask, np.array(9, values.dtype))
    value_kernels.enqueue_conversion(stream_context, gathered, physical, ScalingStep(scaling, validity, expected.dtype))
    bin_shape, results = (1, *values.shape[1:]), np.zeros(len(values))
    parts = value_kernels.choose_bin_parts(values.shape, bin_shape)
    for frames, reference in ((gathered, np.where(mask, 9, values[order])), (physical, expected)):
        address = stream_context.allocate_device(len(values) * parts.part_count * value_kernels.ACCUMULATOR_BYTES)
        value_kernels.enqueue_accumulation(
            stream_context, frames, bin_shape, Validity(), None, address, parts, is_first=True, has_deviation=True
        )
        merged = value_kernels.enqueue_merge(stream_context, address, frames.dtype, len(values), parts.part_count)
        for method, reduce in (("mean", np.nanmean), ("std", np.nanstd)):
            finalize = partial(value_kernels.enqueue_finalization, stream_context, merged, frames.dtype, method, None)
            download_into(stream_context, results, finalize)
            if not np.allclose(results, reduce(reference.astype(np.float64), (1, 2)), rtol=1e-10, atol=0):
                return False
    return True


def _find_failure_reason(gpu: Gpu, store: ChunkStore, values: Array) -> str:
    """Read a fixed selection of `store` on `gpu` into host and device memory, and compare both with `values`.

    Return why the read was refused or differs, or an empty string. Raise `DeviceError` if the GPU itself fails.
    """
    expected = values[np.ix_(*_SELECTION)][:, ::-1].transpose(2, 0, 1)
    (batch,) = ReadPlan(_SELECTION, (1, *_SHAPE[1:])).iter_batches(len(values))
    host_result = np.zeros(expected.shape, expected.dtype)
    device_result, device_view = allocate_device_result(gpu, expected.shape, expected.dtype)
    try:
        for out in (host_result, device_view.cast_to_ndarray()):
            read_batch(gpu, store, batch, out.transpose((1, 2, 0))[:, ::-1], ExecutionContext("cuda"))
    except UnsupportedBatchError as error:
        return f"{error}."
    except GpuError as error:
        raise DeviceError(f"{error} during the self-check.") from None
    is_equal = np.array_equal(host_result, expected) and np.array_equal(device_result.get(), expected)
    return "" if is_equal else "The GPU's values differ from the CPU's."
