"""The GPU and its memory budget. Every call into CuPy is in this module.

A `CudaStreamContext` is a CUDA stream with a fixed share of pinned and device memory. One thread at a time uses it to
process a batch, so file reads, uploads, decoding and downloads overlap between stream contexts.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices.cuda.errors import GpuError, GpuMemoryError, UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.nvcomp import Nvcomp
from slabcut.engine.execution.devices.cuda.resident import ResidentCache
from slabcut.engine.types import Array, ByteArray, DType, Shape

CUDA_STREAM_COUNT = 8  # CUDA's default number of hardware work queues
ALIGNMENT_BYTES = 256
KERNEL_NAMES = (
    *("copy_strided", "copy_indexed", "unshuffle_blocks", "adler_sums", "fletcher_sums"),
    *("validate_lz4", "validate_deflate", "validate_zstd"),
    *("convert_values", "fill_masked", "accumulate_bins", "merge_accumulators", "finalize_bins"),
)
COMPILER_OPTIONS = ("--fmad=false",)  # a fused multiply-add rounds differently from NumPy

_KERNEL_FILE_NAMES = ("common.cu", "decode.cu", "validate.cu", "validate_zstd.cu", "convert.cu", "reduce.cu")
_DEVICE_INDEX = 0
# A stream takes as long alone as among thousands, so throughput grows with the batch size.
_MAX_BATCH_BYTES = 2**27
_STAGING_BUFFERS_PER_BATCH = 4
_MIN_BATCH_BYTES = 2**20
_FREE_MEMORY_FRACTION = 0.25
# A batch is on the device as stored, in three stages of decoding and as a result. Zstandard needs four more.
_DEVICE_BYTES_PER_BYTE = 10
_PINNED_BYTES_PER_BYTE = 1.25
_PINNED_SIZE_DIVISORS = (16, 4, 1)  # pinning takes 0.3 ms per MB, so the buffer grows in steps
_TIMEOUT_SECONDS = 20.0
_MIN_STREAM_THROUGHPUT = 1e6
_STATUS_OUT_OF_MEMORY, _STATUS_NOT_READY = 2, 600  # CUDA's status codes


def read_kernel_source() -> str:
    """Return the CUDA source text of all kernels."""
    directory = resources.files(__package__).joinpath("kernel_sources")
    return "".join(directory.joinpath(name).read_text("ascii") for name in _KERNEL_FILE_NAMES)


def format_cuda_error(error: Exception) -> str:
    """Return the first line of the message of `error`, without a final period."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def _allocate_pinned_memory(cuda: Any, size_bytes: int) -> ByteArray:
    """Allocate page-locked host memory outside CuPy's pool, which would round `size_bytes` up to a power of two."""
    memory = cuda.PinnedMemory(size_bytes, cuda.runtime.hostAllocPortable)
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8)


def _create_lazy_pool(slot_count: int) -> queue.LifoQueue[Any]:
    """Return a queue of `slot_count` None entries. The thread that takes a None creates the pooled object."""
    pool: queue.LifoQueue[Any] = queue.LifoQueue()
    for _ in range(slot_count):
        pool.put(None)
    return pool


class _Arena:
    """A bump allocator of aligned offsets in a block of `capacity_bytes`."""

    def __init__(self, capacity_bytes: int) -> None:
        """Create an empty arena of `capacity_bytes`. It tracks offsets only, and allocates no memory."""
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0

    def allocate_bytes(self, size_bytes: int) -> int:
        """Return the offset of `size_bytes` new bytes, or raise `UnsupportedBatchError` if the arena is full."""
        start = self.used_bytes
        # The gap after each allocation is for decoders that read whole words past the end of their input.
        end = start + (size_bytes // ALIGNMENT_BYTES + 2) * ALIGNMENT_BYTES
        if end > self.capacity_bytes:
            raise UnsupportedBatchError("Some chunks do not fit the GPU's memory budget")
        self.used_bytes = end
        return start


class CudaStreamContext:
    """A CUDA stream with its memory arenas. Copies and launches are asynchronous; allocations last until `close`."""

    def __init__(self, cupy: Any, kernels: dict[str, Any], pinned_bytes: int) -> None:
        """Create a non-blocking CUDA stream that may use up to `pinned_bytes` of pinned host memory.

        `cupy` is the CuPy module, and `kernels` has the compiled kernels by name. No buffer is allocated yet.
        """
        self._cuda, self._kernels = cupy.cuda, kernels
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # Superseded buffers are kept: copies may still use them, and freeing one waits for the whole device.
        self._pinned_buffers: list[ByteArray] = []
        self._host_arena, self._device_arena = _Arena(pinned_bytes), _Arena(0)
        self._device_memory: Any = None
        self._retained_memory: list[Any] = []
        self._extra_timeout_seconds = 0.0
        self._has_pending_work = False

    def open(self, device_bytes: int) -> None:
        """Reset the arenas, and borrow `device_bytes` from CuPy's pool, which can free them after `close`.

        Wait for any enqueued work first.
        """
        self.synchronize()  # the previous `close` may have been interrupted
        self._device_memory = self._cuda.alloc(device_bytes)
        self._device_arena, self._host_arena.used_bytes, self._extra_timeout_seconds = _Arena(device_bytes), 0, 0.0

    def close(self) -> None:
        """Wait for the enqueued work, and return the device memory to CuPy's pool."""
        self.synchronize()
        self._device_memory, self._retained_memory = None, []

    def allocate_pinned(self, size_bytes: int) -> ByteArray:
        """Return a buffer of `size_bytes` of pinned host memory. Raise `UnsupportedBatchError` if the arena is full."""
        start = self._host_arena.allocate_bytes(size_bytes)
        if not self._pinned_buffers or len(self._pinned_buffers[-1]) < self._host_arena.used_bytes:
            capacities = (self._host_arena.capacity_bytes // divisor for divisor in _PINNED_SIZE_DIVISORS)
            self._pinned_buffers.append(
                _allocate_pinned_memory(
                    self._cuda, next(capacity for capacity in capacities if capacity >= self._host_arena.used_bytes)
                )
            )
        return self._pinned_buffers[-1][start : start + size_bytes]

    def reset_pinned_arena(self) -> None:
        """Wait for the enqueued work, and invalidate all buffers from `allocate_pinned`."""
        self.synchronize()
        self._host_arena.used_bytes = 0

    def allocate_device(self, size_bytes: int) -> int:
        """Return the address of `size_bytes` of device memory. Raise `UnsupportedBatchError` if the arena is full."""
        return int(self._device_memory.ptr) + self._device_arena.allocate_bytes(size_bytes)

    def allocate_resident(self, size_bytes: int) -> Any:
        """Return `size_bytes` of device memory that is freed with the returned object, or None if there is too little.

        It is outside CuPy's pool, which would keep it from other programs after it is freed.
        """
        try:
            return self._cuda.Memory(size_bytes + ALIGNMENT_BYTES)  # with the same gap as in an arena
        except self._cuda.runtime.CUDARuntimeError as error:
            if error.status != _STATUS_OUT_OF_MEMORY:
                raise
            return None

    def retain_memory(self, memory: Any) -> None:
        """Keep the owner `memory` alive until `close`, since enqueued work uses it."""
        self._retained_memory.append(memory)

    def upload_bytes(self, pinned_buffer: ByteArray, address: int = 0) -> int:
        """Enqueue the upload of `pinned_buffer` to `address`, by default in the arena, and return that address."""
        address = address or self.allocate_device(len(pinned_buffer))
        self._enqueue_copy(
            address, pinned_buffer.ctypes.data, len(pinned_buffer), self._cuda.runtime.memcpyHostToDevice
        )
        return address

    def upload_array(self, values: Array) -> int:
        """Enqueue the upload of a C-ordered copy of `values`, and return its device address."""
        pinned_buffer = self.allocate_pinned(values.nbytes)
        pinned_buffer.view(values.dtype).reshape(values.shape)[...] = values
        return self.upload_bytes(pinned_buffer)

    def download_bytes(self, address: int, size_bytes: int) -> ByteArray:
        """Enqueue the download of `size_bytes` at `address`. The returned buffer is valid after `synchronize`."""
        pinned_buffer = self.allocate_pinned(size_bytes)
        self._enqueue_copy(pinned_buffer.ctypes.data, address, size_bytes, self._cuda.runtime.memcpyDeviceToHost)
        return pinned_buffer

    def launch_kernel(self, kernel_name: str, grid: tuple[int, int], thread_count: int, *arguments: int) -> None:
        """Enqueue `kernel_name` on a `grid` of blocks of `thread_count` threads, with int64 `arguments`."""
        self._has_pending_work = True
        self._kernels[kernel_name](grid, (thread_count,), tuple(map(np.int64, arguments)))

    def extend_timeout(self, stream_bytes: int) -> None:
        """Extend the timeout of `synchronize` by the longest time to decompress one stream to `stream_bytes`."""
        self._extra_timeout_seconds += stream_bytes / _MIN_STREAM_THROUGHPUT

    def synchronize(self) -> None:
        """Wait for the enqueued work, or raise `GpuError` after the timeout.

        It polls because a decoder can hang on damaged input. `Stream.done` would mistake a fault for pending work.
        """
        if not self._has_pending_work:
            return
        start_time, timeout_seconds = time.monotonic(), _TIMEOUT_SECONDS + self._extra_timeout_seconds
        elapsed_seconds = 0.0
        while self._cuda.runtime.streamQuery(self.stream.ptr) == _STATUS_NOT_READY:
            if elapsed_seconds > timeout_seconds:
                raise GpuError(f"The GPU did not answer within {timeout_seconds:.0f} s")
            time.sleep(min(max(elapsed_seconds / 16, 2e-5), 0.01))
            elapsed_seconds = time.monotonic() - start_time
        self.stream.synchronize()  # raises the fault, if there was one
        self._has_pending_work = False

    def _enqueue_copy(self, target_address: int, source_address: int, size_bytes: int, direction: int) -> None:
        """Enqueue a copy of `size_bytes`, unless that is 0, on the stream. `direction` is a `cudaMemcpyKind`."""
        if size_bytes:
            self._has_pending_work = True
            self._cuda.runtime.memcpyAsync(target_address, source_address, size_bytes, direction, self.stream.ptr)


class Gpu:
    """The first visible CUDA device, with its compiled kernels and its pools of stream contexts. It is thread-safe."""

    staging_buffer_count = 16

    def __init__(self, cupy: Any, nvcomp_library: Any) -> None:
        """Compile the kernels on device 0, and size the batches and the lazily filled pools from its free memory.

        `cupy` is the CuPy module, and `nvcomp_library` is nvCOMP's loaded shared library.
        """
        self._cupy = cupy
        self.nvcomp = Nvcomp(nvcomp_library)
        self.failure_reason = ""
        """Why the GPU is disabled for the rest of the process, as a sentence."""
        self.failed_codecs: dict[Codec, str] = {}
        """The codecs that failed the self-check, each with the reason."""
        runtime = cupy.cuda.runtime
        with cupy.cuda.Device(_DEVICE_INDEX):
            self.name: str = runtime.getDeviceProperties(_DEVICE_INDEX)["name"].decode()
            free_bytes, _ = runtime.memGetInfo()
            module = cupy.RawModule(code=read_kernel_source(), options=COMPILER_OPTIONS)
            self._kernels = {name: module.get_function(name) for name in KERNEL_NAMES}
        max_batch_bytes = int(free_bytes * _FREE_MEMORY_FRACTION) // (CUDA_STREAM_COUNT * _DEVICE_BYTES_PER_BYTE)
        self.batch_bytes = max(_MIN_BATCH_BYTES, min(_MAX_BATCH_BYTES, max_batch_bytes))
        """The maximum decompressed size of one batch."""
        self._device_bytes_per_stream = self.batch_bytes * _DEVICE_BYTES_PER_BYTE
        self._pinned_bytes_per_stream = int(self.batch_bytes * _PINNED_BYTES_PER_BYTE)
        self.staging_buffer_bytes = self.batch_bytes // _STAGING_BUFFERS_PER_BATCH
        self.resident_cache = ResidentCache(int(free_bytes * _FREE_MEMORY_FRACTION))
        self.slab_bytes = CUDA_STREAM_COUNT * self.batch_bytes
        """The maximum size of the values that are gathered for one cast or reduction kernel."""
        self.slab_semaphore = threading.BoundedSemaphore(2)
        """Held while a slab is in device memory. Its holder may also acquire stream contexts."""
        self._fairness_lock = threading.Lock()
        self._idle_stream_contexts: queue.LifoQueue[CudaStreamContext | None] = _create_lazy_pool(CUDA_STREAM_COUNT)
        self._idle_staging_buffers: queue.LifoQueue[ByteArray | None] = _create_lazy_pool(self.staging_buffer_count)

    @property
    def device_budget_bytes(self) -> int:
        """The upper bound on device memory use. CuPy's pool may keep one block of each size per stream context."""
        return CUDA_STREAM_COUNT * (self._device_bytes_per_stream + self._pinned_bytes_per_stream)

    @property
    def pinned_budget_bytes(self) -> int:
        """The upper bound on pinned host memory use, for all stream contexts and staging buffers."""
        bytes_per_stream = sum(self._pinned_bytes_per_stream // divisor for divisor in _PINNED_SIZE_DIVISORS)
        return CUDA_STREAM_COUNT * bytes_per_stream + self.staging_buffer_count * self.staging_buffer_bytes

    def allocate_array(self, shape: Shape, dtype: DType) -> Any:
        """Return an uninitialized CuPy array that any stream context may write to. Raise `GpuError` on failure."""
        with self._guard_cuda_calls():
            array = self._cupy.empty(shape, dtype)
            # The pool returns memory that work queued on the caller's stream may still be using.
            self._cupy.cuda.get_current_stream().synchronize()
            return array

    @contextlib.contextmanager
    def acquire_staging_buffer(self) -> Iterator[ByteArray]:
        """Wait for a pooled pinned buffer for the CPU to decode into, and yield it for the duration of the block.

        Its holder may also acquire stream contexts.
        """
        buffer = self._idle_staging_buffers.get()
        try:
            if buffer is None:
                with self._guard_cuda_calls():
                    buffer = _allocate_pinned_memory(self._cupy.cuda, self.staging_buffer_bytes)
            yield buffer
        finally:
            self._idle_staging_buffers.put(buffer)

    @contextlib.contextmanager
    def acquire_stream_context(self, for_upload: bool = False) -> Iterator[CudaStreamContext]:
        """Wait for an idle stream context, yield it, and synchronize it on exit.

        `for_upload` gives it far less device memory. CUDA's errors in the block are raised as `GpuError`.
        """
        # Without the lock, an export's threads would reacquire each context before a waiting preview woke up.
        with self._fairness_lock:
            stream_context = self._idle_stream_contexts.get()
        try:
            with self._guard_cuda_calls():
                stream_context = stream_context or CudaStreamContext(
                    self._cupy, self._kernels, self._pinned_bytes_per_stream
                )
                with stream_context.stream:
                    stream_context.open(self._pinned_bytes_per_stream if for_upload else self._device_bytes_per_stream)
                    try:
                        yield stream_context
                    except GpuError:
                        raise  # the context keeps its memory, which a hung decoder may still write to
                    except BaseException:
                        stream_context.close()
                        raise
                    stream_context.close()
        finally:
            self._idle_stream_contexts.put(stream_context)

    @contextlib.contextmanager
    def _guard_cuda_calls(self) -> Iterator[None]:
        """Select the device for this thread, and translate CUDA's errors in the block into `GpuError`.

        Running out of memory raises `GpuMemoryError`. Any other GPU failure disables the GPU for this process, after
        which entering the block raises at once.
        """
        cuda = self._cupy.cuda
        if self.failure_reason:
            raise GpuError(self.failure_reason.removesuffix("."))
        try:
            with cuda.Device(_DEVICE_INDEX):
                yield
        except cuda.memory.OutOfMemoryError:
            self.resident_cache.clear()
            raise GpuMemoryError from None
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if error.status == _STATUS_OUT_OF_MEMORY:
                raise GpuMemoryError from None
            raise self._mark_failed(f"The GPU failed ({format_cuda_error(error)})") from None
        except GpuError as error:
            raise self._mark_failed(str(error)) from None

    def _mark_failed(self, cause: str) -> GpuError:
        """Disable the GPU for this process and return the error: neither a fault nor a hang can be recovered from."""
        self.failure_reason = self.failure_reason or f"{cause}."
        return GpuError(self.failure_reason.removesuffix("."))
