"""CuPy and nvCOMP on host memory, as strict as a device.

Queued work runs only when its stream is polled or synchronized, so a missing wait is detected. New memory is poisoned.
Copies and streams must lie inside live memory of the right kind. The real nvCOMP library gives alignments and
temporary sizes, and the real kernels run.
"""

import collections
import ctypes
import threading
import weakref
import zlib
from types import SimpleNamespace

import cupy
import lz4.block
import numpy as np
from nvidia import libnvcomp

from slabcut.engine.execution.devices.cuda.device import read_kernel_source
from slabcut.engine.execution.devices.cuda.nvcomp import FORMAT_NAMES, Nvcomp

FAKE_DEVICE_NAME = "Fake GPU"
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_POISON_BYTE = 0xA5


def _decompress_zstd(data, capacity):
    import imagecodecs

    return imagecodecs.zstd_decode(data, out=capacity)


_DECOMPRESSORS = {
    "LZ4": lambda data, capacity: lz4.block.decompress(data, capacity),
    "Deflate": lambda data, capacity: zlib.decompress(data, -15),
    "Zstd": _decompress_zstd,
}


def _view_memory(address, element_count, dtype=np.uint8):
    return np.frombuffer((ctypes.c_char * (element_count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class FakeCuda:
    def __init__(self, kernels):
        self.kernels = kernels
        self.violations = []
        self.free_bytes = 2**31
        self.capacity_bytes = 2**40
        """Device allocations fail beyond this."""
        self.status = 0
        """What every stream reports, if not 0: a fault, or "not ready" for a hang."""
        self.after_decompress = lambda name, outputs, sizes, statuses: None
        self.decompress_calls = []
        self.copied_bytes = collections.Counter()
        self.peak_bytes = collections.Counter()
        self.thread_local = threading.local()
        self._allocations = {"device": {}, "pinned": {}}
        self.cupy = _create_fake_cupy(self)
        self.nvcomp = _create_fake_nvcomp(self)

    def assert_rule(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise AssertionError(rule)

    def get_allocated_bytes(self, kind):
        return sum(list(self._allocations[kind].values()))

    def allocate(self, kind, size):
        self.assert_rule(getattr(self.thread_local, "device", None) == 0, "the device is selected")
        if kind == "device" and self.get_allocated_bytes(kind) + size > self.capacity_bytes:
            raise cupy.cuda.memory.OutOfMemoryError(size, self.get_allocated_bytes(kind))
        memory = _FakeMemory(size)
        self._allocations[kind][memory.ptr] = size
        weakref.finalize(memory, self._allocations[kind].pop, memory.ptr)
        self.peak_bytes[kind] = max(self.peak_bytes[kind], self.get_allocated_bytes(kind))
        return memory

    def assert_allocated(self, kind, addresses, sizes):
        allocations = list(self._allocations[kind].items())
        containment_masks = [(start <= addresses) & (addresses + sizes <= start + size) for start, size in allocations]
        self.assert_rule(np.any(containment_masks, axis=0).all(), f"the bytes lie in live {kind} memory")


class _FakeMemory:
    def __init__(self, size):
        self._bytes = np.empty(size + 512, np.uint8)
        self._bytes[: 2**20] = _POISON_BYTE
        self.ptr, self.size = self._bytes.ctypes.data + -self._bytes.ctypes.data % 512, size


def _create_fake_cupy(fake_cuda):
    """Parameters are named and ordered as CuPy's are, which a test checks."""
    real_runtime = cupy.cuda.runtime
    streams = fake_cuda.streams = {}

    class Device:
        def __init__(self, device=None):
            self._number = device

        def __enter__(self):
            self._before, fake_cuda.thread_local.device = getattr(fake_cuda.thread_local, "device", None), self._number

        def __exit__(self, *_):
            fake_cuda.thread_local.device = self._before

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            self.ptr, self.queue = id(self), collections.deque()
            streams[self.ptr] = self

        def __enter__(self):
            fake_cuda.thread_local.stream = self

        def __exit__(self, *_):
            fake_cuda.thread_local.stream = default_stream

        def synchronize(self):
            fake_cuda.assert_rule(fake_cuda.status != _NOT_READY, "nothing blocks on a hung device")
            while self.queue and not fake_cuda.status:
                self.queue.popleft()()
            if fake_cuda.status:
                raise real_runtime.CUDARuntimeError(fake_cuda.status)

    default_stream = Stream()

    def get_current_stream():
        return getattr(fake_cuda.thread_local, "stream", default_stream)

    def query_stream(stream):
        queue = streams[stream].queue
        for _ in range(min(len(queue), 4)):
            if not fake_cuda.status:
                queue.popleft()()
        return fake_cuda.status or (_NOT_READY if queue else 0)

    def memcpy_async(dst, src, size, kind, stream):
        destination_kind, source_kind = {
            real_runtime.memcpyHostToDevice: ("device", "pinned"),
            real_runtime.memcpyDeviceToHost: ("pinned", "device"),
        }[kind]

        def copy_memory():
            fake_cuda.assert_allocated(destination_kind, dst, size)
            fake_cuda.assert_allocated(source_kind, src, size)
            ctypes.memmove(dst, src, size)
            fake_cuda.copied_bytes[destination_kind] += size

        streams[stream].queue.append(copy_memory)

    def allocate_unpooled(size):
        try:
            return fake_cuda.allocate("device", size)
        except cupy.cuda.memory.OutOfMemoryError:
            raise real_runtime.CUDARuntimeError(_OUT_OF_MEMORY) from None

    class RawKernel:
        def __init__(self, code, name):
            self._name = name

        def __call__(self, grid, block, args):
            fake_cuda.assert_rule(
                0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] <= 1024, "the grid is legal"
            )
            fake_cuda.assert_rule({type(size) for size in grid + block} == {int}, "the grid is a tuple of integers")
            fake_cuda.assert_rule(
                [type(value) for value in args] == [np.int64] * 3, "arguments have the kernel's widths"
            )

            def run_kernel():
                fake_cuda.assert_allocated("device", args[0], 8 * args[1] * args[2])
                table = _view_memory(int(args[0]), args[1] * args[2], np.int64).reshape(args[1:])
                fake_cuda.assert_allocated("device", table[:, 0], 1)
                if self._name.startswith("validate"):
                    fake_cuda.assert_rule(block == (1,) or self._name == "validate_lz4", "shared memory has one user")
                    fake_cuda.assert_allocated("device", table[:, 0], table[:, 1])
                else:
                    fake_cuda.assert_allocated("device", table[:, 2 if self._name.endswith("sums") else 1], 1)
                fake_cuda.kernels.launch_kernel(self._name, grid, block[0], args)

            get_current_stream().queue.append(run_kernel)

    class RawModule:
        def __init__(self, code=None, *, options=()):
            fake_cuda.assert_rule(code == read_kernel_source(), "the module is the source that g++ compiled")

        def get_function(self, name):
            return RawKernel(None, name)

    class ndarray:
        def __init__(self, shape, dtype=float):
            self.shape, self.dtype, self.size = shape, np.dtype(dtype), int(np.prod(shape))
            fake_cuda.assert_rule(self.dtype.isnative, "CuPy has only the native byte order")
            self.data = fake_cuda.allocate("device", self.size * self.dtype.itemsize)

        def get(self):
            return _view_memory(self.data.ptr, self.size, self.dtype).reshape(self.shape).copy()

    runtime = SimpleNamespace(
        CUDARuntimeError=real_runtime.CUDARuntimeError,
        getDeviceProperties=lambda device: {"name": FAKE_DEVICE_NAME.encode()},
        hostAllocPortable=real_runtime.hostAllocPortable,
        memcpyAsync=memcpy_async,
        memcpyDeviceToHost=real_runtime.memcpyDeviceToHost,
        memcpyHostToDevice=real_runtime.memcpyHostToDevice,
        memGetInfo=lambda: (fake_cuda.free_bytes, 2 * fake_cuda.free_bytes),
        streamQuery=query_stream,
    )
    cuda = SimpleNamespace(
        alloc=lambda size: fake_cuda.allocate("device", size),
        Device=Device,
        driver=SimpleNamespace(CUDADriverError=cupy.cuda.driver.CUDADriverError),
        Memory=allocate_unpooled,
        get_current_stream=get_current_stream,
        memory=SimpleNamespace(OutOfMemoryError=cupy.cuda.memory.OutOfMemoryError),
        PinnedMemory=lambda size, flags=0: fake_cuda.allocate("pinned", size),
        PinnedMemoryPointer=cupy.cuda.PinnedMemoryPointer,
        runtime=runtime,
        Stream=Stream,
    )
    return SimpleNamespace(
        cuda=cuda,
        empty=lambda shape, dtype=float: ndarray(shape, dtype),
        ndarray=ndarray,
        RawKernel=RawKernel,
        RawModule=RawModule,
    )


def _create_fake_nvcomp(fake_cuda):
    library = libnvcomp.load_library()
    real_nvcomp = Nvcomp(library)
    functions = {"nvcompGetStatusString": library.nvcompGetStatusString}
    for codec, name in FORMAT_NAMES.items():
        prefix = f"nvcompBatched{name}Decompress"
        get_temp_size = getattr(library, prefix + "GetTempSize")
        functions[prefix + "GetRequiredAlignments"] = getattr(library, prefix + "GetRequiredAlignments")
        functions[prefix + "GetTempSize"] = lambda *arguments, query_size=get_temp_size: query_size(
            *arguments[:-1], None
        )
        functions[prefix + "Async"] = _create_decompress_async(fake_cuda, real_nvcomp, codec, name)
    return SimpleNamespace(**functions)


def _create_decompress_async(fake_cuda, real_nvcomp, codec, name):
    def decompress_async(
        device_compressed_chunk_ptrs,
        device_compressed_chunk_bytes,
        device_uncompressed_buffer_bytes,
        device_uncompressed_chunk_bytes,
        num_chunks,
        device_temp_ptr,
        temp_bytes,
        device_uncompressed_chunk_ptrs,
        decompress_opts,
        device_statuses,
        stream,
    ):
        """The parameters are those of nvCOMP's header, which a test checks."""

        def view_column(address, dtype=np.int64):
            fake_cuda.assert_rule(
                type(address) is int and address % np.dtype(dtype).itemsize == 0, "tables are aligned"
            )
            fake_cuda.assert_allocated("device", address, num_chunks * np.dtype(dtype).itemsize)
            return _view_memory(address, num_chunks, dtype)

        def run_batch():
            sources, sizes = view_column(device_compressed_chunk_ptrs), view_column(device_compressed_chunk_bytes)
            targets, capacities = (
                view_column(device_uncompressed_chunk_ptrs),
                view_column(device_uncompressed_buffer_bytes),
            )
            actual_sizes, statuses = (
                view_column(device_uncompressed_chunk_bytes),
                view_column(device_statuses, np.int32),
            )
            pointers = (sources, targets, device_temp_ptr)
            fake_cuda.assert_rule(
                not any(map(np.any, map(np.mod, pointers, real_nvcomp.get_alignments(codec)))), "streams are aligned"
            )
            required_bytes = real_nvcomp.get_temp_bytes(
                codec, num_chunks, int(capacities.max()), int(capacities.sum()), 0
            )
            fake_cuda.assert_rule(temp_bytes >= required_bytes, "there is enough temporary memory")
            for addresses, lengths in zip(pointers, (sizes, capacities, temp_bytes), strict=True):
                fake_cuda.assert_allocated("device", addresses, lengths)
            outputs = [_view_memory(*entry) for entry in zip(targets.tolist(), capacities.tolist(), strict=True)]
            for index, (source, size, out) in enumerate(zip(sources.tolist(), sizes.tolist(), outputs, strict=True)):
                try:
                    data = np.frombuffer(_DECOMPRESSORS[name](ctypes.string_at(source, size), len(out)), np.uint8)
                    out[: len(data)] = data
                    actual_sizes[index], statuses[index] = len(data), 0
                except (lz4.block.LZ4BlockError, zlib.error, RuntimeError, ValueError):
                    fake_cuda.assert_rule(False, "nvCOMP gets only valid streams")
            fake_cuda.after_decompress(name, outputs, actual_sizes, statuses)

        fake_cuda.assert_rule(type(num_chunks) is int and num_chunks > 0, "a batch has streams")
        fake_cuda.assert_rule(bytes(decompress_opts) == bytes([2]) + bytes(63), "the CUDA backend is chosen")
        fake_cuda.decompress_calls.append((name, num_chunks))
        fake_cuda.streams[stream].queue.append(run_batch)
        return 0

    return decompress_async
