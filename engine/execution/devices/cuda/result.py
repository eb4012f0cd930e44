"""The output array of a read with `to="cuda"`, and the transfers of arrays to and from the device."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabcut.engine.errors import DeviceError, SlabcutError
from slabcut.engine.execution.devices.cuda import kernels
from slabcut.engine.execution.devices.cuda.array import DeviceArray, compute_c_strides
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext, Gpu
from slabcut.engine.execution.devices.cuda.errors import GpuError, GpuMemoryError
from slabcut.engine.formatting import format_array, format_dtype
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.types import Array, DType, IntArray, Shape, get_subview

_INDEX_PAIR_BYTES = 16
_WORKAROUND_HINT = "Read it without to='cuda'."


@dataclass(frozen=True)
class DeviceResult(DeviceArray):
    """A `DeviceArray` that supports assignment from host arrays, for padding and for values that the CPU decoded."""

    gpu: Gpu
    memory: Any = None
    """The CuPy array that owns the memory, unless the caller holds it."""

    def __setitem__(self, key: tuple[Any, ...], values: Array) -> None:
        """Upload the host `values`, broadcast and cast to this dtype, to `self[key]`. Raise DeviceError on failure."""
        target = self[key]
        if 0 in target.shape:
            return
        # Broadcast axes are uploaded with length 1.
        broadcast = np.broadcast_to(np.asarray(values, self.dtype), target.shape)
        compact = get_subview(broadcast, (slice(None if stride else 1) for stride in broadcast.strides))
        block_shape = grow_block_shape((1,) * compact.ndim, compact.shape, self.itemsize, self.gpu.batch_bytes)
        with translate_gpu_errors():
            for slices in iter_blocks(compact.shape, block_shape):
                out_selection = tuple(
                    axis_slice if stride else slice(None)
                    for axis_slice, stride in zip(slices, broadcast.strides, strict=True)
                )
                with self.gpu.acquire_stream_context(for_upload=True) as stream_context:
                    kernels.copy_arrays(
                        stream_context,
                        [(upload_array(stream_context, get_subview(compact, slices)), target[out_selection])],
                    )

    def gather_from(
        self, shape: Shape, fill: Callable[[Array], None], offsets: Sequence[IntArray], positions: Sequence[IntArray]
    ) -> None:
        """Call `fill` with a new device array of `shape`, and copy its elements at `offsets` to `positions` here.

        Both have the indices for each axis. Raise DeviceError if the GPU fails.
        """
        with translate_gpu_errors():
            values = allocate_scratch(self.gpu, shape, self.dtype)
            fill(values.cast_to_ndarray())
            # The indices of one block must fit the pinned memory of a batch.
            block_shape = (self.gpu.batch_bytes // (_INDEX_PAIR_BYTES * self.ndim),) * self.ndim
            for slices in iter_blocks(tuple(map(len, offsets)), block_shape):
                block_offsets = [indices[part] for indices, part in zip(offsets, slices, strict=True)]
                block_positions = [indices[part] for indices, part in zip(positions, slices, strict=True)]
                with self.gpu.acquire_stream_context(for_upload=True) as stream_context:
                    kernels.copy_indexed(stream_context, values, block_offsets, self, block_positions)

    def fill_from_host(self, dtype: DType, fill: Callable[[Array], None]) -> None:
        """Call `fill` with a host array of this shape and `dtype`, pinned if possible, and upload it.

        Raise DeviceError if the GPU fails.
        """
        size_bytes = math.prod(self.shape) * self.itemsize
        if not dtype.isnative or size_bytes > self.gpu.staging_buffer_bytes:
            fill(values := np.empty(self.shape, dtype))
            self[(...,)] = values
            return
        with translate_gpu_errors(), self.gpu.acquire_staging_buffer() as staging_buffer:
            fill(staging_buffer[:size_bytes].view(dtype).reshape(self.shape))
            with self.gpu.acquire_stream_context(for_upload=True) as stream_context:
                uploaded = DeviceArray(
                    stream_context.upload_bytes(staging_buffer[:size_bytes]),
                    self.shape,
                    compute_c_strides(self.shape, self.itemsize),
                    dtype,
                )
                kernels.copy_arrays(stream_context, [(uploaded, self)])


@contextlib.contextmanager
def translate_gpu_errors() -> Iterator[None]:
    """Convert a `GpuError` in the block to the user-facing `DeviceError`, since the CPU cannot replace the device."""
    try:
        yield
    except GpuError as error:
        raise DeviceError(f"{error}, so the result cannot be put on it. {_WORKAROUND_HINT}") from error


def upload_array(stream_context: CudaStreamContext, values: Array) -> DeviceArray:
    """Enqueue the upload of `values`, and return the C-contiguous device array."""
    return DeviceArray(
        stream_context.upload_array(values),
        values.shape,
        compute_c_strides(values.shape, values.itemsize),
        values.dtype,
    )


def download_into(stream_context: CudaStreamContext, out: Array, fill: Callable[[DeviceArray], None]) -> None:
    """Call `fill` to enqueue the writes to a device array like the host array `out`, and download that into `out`."""
    first_offset, strides = _compute_packed_layout(out)
    address = stream_context.allocate_device(out.nbytes)
    fill(DeviceArray(address + first_offset, out.shape, strides, out.dtype))
    pinned_buffer = stream_context.download_bytes(address, out.nbytes)
    stream_context.synchronize()
    out[...] = np.ndarray(out.shape, out.dtype, pinned_buffer, first_offset, strides)


def _compute_packed_layout(array: Array) -> tuple[int, Shape]:
    """Return the first element's offset and the strides of a dense array with the memory order of `array`.

    With this layout the GPU transposes and reverses, and the host only makes a sequential copy.
    """
    strides, first_offset, stride = [0] * array.ndim, 0, array.itemsize
    for axis in sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis])):
        strides[axis] = -stride if array.strides[axis] < 0 else stride
        first_offset -= min(0, strides[axis]) * (array.shape[axis] - 1)
        stride *= array.shape[axis]
    return first_offset, tuple(strides)


def allocate_scratch(gpu: Gpu, shape: Shape, dtype: DType) -> DeviceResult:
    """Return a contiguous array of `shape` and `dtype` that owns its memory. Raise `GpuError` on failure."""
    # With few distinct sizes, CuPy's pool reuses its blocks instead of accumulating them.
    memory = gpu.allocate_array((1 << (math.prod(shape) * dtype.itemsize - 1).bit_length(),), np.dtype("u1"))
    return DeviceResult(memory.data.ptr, shape, compute_c_strides(shape, dtype.itemsize), dtype, gpu, memory)


def allocate_device_result(gpu: Gpu, shape: Shape, dtype: DType) -> tuple[Any, DeviceResult]:
    """Return a new CuPy array of `shape` and `dtype` in native byte order, and a `DeviceResult` view of it.

    Raise SlabcutError if CuPy lacks `dtype`, and DeviceError if the array does not fit or the GPU fails.
    """
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise SlabcutError(f"CuPy has no arrays of {format_dtype(dtype)}. {_WORKAROUND_HINT}")
    native_dtype = np.dtype(dtype.char)
    try:
        array = gpu.allocate_array(shape, native_dtype)
    except (GpuMemoryError, OverflowError, ValueError):
        raise DeviceError(
            f"{format_array('', shape, native_dtype)} does not fit in the GPU's free memory. Read a part of it."
        ) from None
    except GpuError as error:
        raise DeviceError(f"{error}. {_WORKAROUND_HINT}") from None
    return array, DeviceResult(
        array.data.ptr, shape, compute_c_strides(shape, native_dtype.itemsize), native_dtype, gpu
    )
