"""Evaluates an expression slab by slab in device memory: decodes, gathers, casts, scales and masks it there."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from slabcut.engine.execution.devices.cuda import kernels, value_kernels
from slabcut.engine.execution.devices.cuda.array import DeviceArray
from slabcut.engine.execution.devices.cuda.device import Gpu
from slabcut.engine.execution.devices.cuda.errors import UnsupportedBatchError
from slabcut.engine.execution.devices.cuda.result import DeviceResult, allocate_scratch
from slabcut.engine.execution.devices.cuda.value_kernels import INPUT_TYPES, OUTPUT_TYPES, get_type_name
from slabcut.engine.execution.devices.steps import MaskStep, Step
from slabcut.engine.execution.evaluator import Backend, read_block
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.blocks import grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Shape, Slices


def can_read_directly(stored: ArrayExpression) -> bool:
    """Return True if `read_block` can write `stored` to a device array. Its casts and scattered padding need NumPy."""
    return not stored.casts and not (stored.has_lists and stored.stages)


def can_evaluate(stored: ArrayExpression, steps: list[Step]) -> bool:
    """Return True if `stored` can be read directly, and the kernels support its type and those of `steps`."""
    *input_names, output_name = map(get_type_name, (stored.dtype, *(step.dtype for step in steps)))
    return output_name in OUTPUT_TYPES and set(input_names) <= set(INPUT_TYPES) and can_read_directly(stored)


@dataclass(frozen=True)
class SlabEvaluator:
    """Applies `steps` to `stored`, which `backend` decodes on `gpu`. `can_evaluate` must accept them."""

    gpu: Gpu
    backend: Backend
    stored: ArrayExpression
    steps: list[Step]

    def compute_slab_shape(self, shape: Shape) -> Shape:
        """Return the largest shape within `shape` and the GPU's budget, in whole chunks as far as they fit."""
        itemsize = max(item.dtype.itemsize for item in (self.stored, *self.steps))
        unit_shape, chunks = (1,) * len(shape), compute_chunk_extents(self.stored)
        unit_shape = grow_block_shape(unit_shape, shape, itemsize, self.gpu.slab_bytes, chunks or unit_shape)
        return grow_block_shape(unit_shape, shape, itemsize, self.gpu.slab_bytes)

    @contextlib.contextmanager
    def read_slab(self, slices: Slices, context: ExecutionContext) -> Iterator[DeviceArray]:
        """Yield the values at `slices` as a contiguous array in native byte order, which is valid in the block.

        Raise `UnsupportedBatchError` if an exact cast changes a value, and `GpuError` or DeviceError if the GPU fails.
        """
        expression = self.stored.crop(slices)
        with self.gpu.slab_semaphore:
            values = allocate_scratch(self.gpu, expression.shape, expression.dtype)
            read_block(expression, values.cast_to_ndarray(), context, self.backend)
            if not values.dtype.isnative:
                values = self._swap_bytes(values)
            for step in self.steps:
                values = self._apply_step(step, values, slices, context)
            yield values

    def read_into(self, out: DeviceResult, context: ExecutionContext) -> None:
        """Write all values to `out`. Raise as `read_slab` does."""
        for slices in iter_blocks(out.shape, self.compute_slab_shape(out.shape)):
            with self.read_slab(slices, context) as values, self.gpu.acquire_stream_context() as stream_context:
                kernels.copy_arrays(stream_context, [(values, out[slices])])

    def _swap_bytes(self, values: DeviceResult) -> DeviceResult:
        """Return the contiguous `values` as a new array in native byte order."""
        swapped = allocate_scratch(self.gpu, values.shape, values.dtype.newbyteorder("="))
        shape, strides = (math.prod(values.shape), values.itemsize), (values.itemsize, 1)
        source, target = (DeviceArray(array.address, shape, strides, np.dtype("u1")) for array in (values, swapped))
        with self.gpu.acquire_stream_context(for_upload=True) as stream_context:
            kernels.copy_arrays(stream_context, [(source[:, ::-1], target)])
        return swapped

    def _apply_step(self, step: Step, values: DeviceResult, slices: Slices, context: ExecutionContext) -> DeviceResult:
        """Return the result of `step` on the contiguous `values`, which are at `slices` and may be overwritten."""
        if isinstance(step, MaskStep):
            if (mask := step.read_mask(slices, context)) is not None:
                with self.gpu.acquire_stream_context() as stream_context:
                    value_kernels.enqueue_mask_fill(stream_context, values, mask, step.fill_value)
            return values
        record_read_path("CUDA conversion")
        converted = allocate_scratch(self.gpu, values.shape, step.dtype.newbyteorder("="))
        with self.gpu.acquire_stream_context(for_upload=True) as stream_context:
            is_exact = value_kernels.enqueue_conversion(stream_context, values, converted, step)
            stream_context.synchronize()
            if not is_exact():
                raise UnsupportedBatchError("A value does not fit its new type")
        return converted
