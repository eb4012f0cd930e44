"""Reduces the bins of an expression in device memory, so that only the results are downloaded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.execution.devices.cuda import value_kernels
from slabcut.engine.execution.devices.cuda.array import DeviceArray, compute_c_strides
from slabcut.engine.execution.devices.cuda.result import DeviceResult, allocate_scratch
from slabcut.engine.execution.devices.cuda.slabs import SlabEvaluator
from slabcut.engine.execution.devices.steps import ReadMask
from slabcut.engine.execution.scheduler import compute_chunk_extents
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.blocks import compose_slices, compute_grid_shape, grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, DType, Shape, Slices


def can_reduce(dtype: DType, factors: Shape, validity: Validity) -> bool:
    """Return True if the kernels support `dtype` and `validity`, and no sum over a bin of `factors` can overflow."""
    return (
        value_kernels.get_type_name(dtype) in value_kernels.INPUT_TYPES
        and (dtype.kind == "f" or math.prod(factors) << 8 * dtype.itemsize <= 2**63)
        and len(value_kernels.list_sentinels(validity, dtype)) <= value_kernels.MAX_SENTINEL_COUNT
    )


class PartialBins(NamedTuple):
    """The `accumulators` of the bins at `slices` of a result, each in `part_count` parts, for values of `dtype`."""

    slices: Slices
    accumulators: DeviceResult
    part_count: int
    dtype: DType
    is_complete: bool
    input_bytes: int
    """The stored size of the values that were added last."""

    def download_results(self, method: str, no_data: Any, out: Array) -> None:
        """Write `method` of each bin to the host array `out`, with `no_data` where no value was valid."""
        native_dtype = out.dtype.newbyteorder("=")
        with self.accumulators.gpu.acquire_stream_context() as stream_context:
            merged = value_kernels.enqueue_merge(
                stream_context, self.accumulators.address, self.dtype, out.size, self.part_count
            )
            address = stream_context.allocate_device(out.nbytes)
            results = DeviceArray(address, out.shape, compute_c_strides(out.shape, out.itemsize), native_dtype)
            value_kernels.enqueue_finalization(stream_context, merged, self.dtype, method, no_data, results)
            pinned_buffer = stream_context.download_bytes(address, out.nbytes)
            stream_context.synchronize()
            out[...] = pinned_buffer.view(native_dtype).reshape(out.shape)

    def download_accumulators(self) -> Array:
        """Return a 1-D array with a record for each bin: count, sum, min, max and squared_deviations."""
        value_type = "f8" if self.dtype.kind == "f" else "i8"
        fields = [
            ("count", "i8"),
            *((name, value_type) for name in ("sum", "min", "max")),
            ("squared_deviations", "f8"),
        ]
        bin_count = math.prod(bins.stop - bins.start for bins in self.slices)
        with self.accumulators.gpu.acquire_stream_context() as stream_context:
            merged = value_kernels.enqueue_merge(
                stream_context, self.accumulators.address, self.dtype, bin_count, self.part_count
            )
            pinned_buffer = stream_context.download_bytes(merged, bin_count * value_kernels.ACCUMULATOR_BYTES)
            stream_context.synchronize()
            return pinned_buffer.view(fields).copy()


@dataclass(frozen=True)
class DeviceReduction:
    """The bins of the shape `factors` that tile the values of `evaluator`.

    An element is skipped if it is NaN, if `validity` rejects it, or if `read_mask` marks it.
    """

    evaluator: SlabEvaluator
    factors: Shape
    validity: Validity
    read_mask: ReadMask
    has_deviation: bool

    def iter_partial_bins(self, context: ExecutionContext) -> Iterator[PartialBins]:
        """Accumulate one slab after another, and yield the state of its bins. A region is completed before the next.

        Raise as `SlabEvaluator.read_slab` does.
        """
        record_read_path("CUDA reduction")
        slab_shape = self._compute_slab_shape()
        result_shape = compute_grid_shape(self.evaluator.stored.shape, self.factors)
        for slices in iter_blocks(result_shape, compute_grid_shape(slab_shape, self.factors)):
            yield from self._accumulate_region(slices, slab_shape, context)

    def _compute_slab_shape(self) -> Shape:
        """Return a slab shape that along each axis consists of whole bins, or else lies within one bin."""
        stored, factors = self.evaluator.stored, self.factors
        result_shape, unit_shape = compute_grid_shape(stored.shape, factors), (1,) * len(factors)
        bins_per_chunk = compute_grid_shape(compute_chunk_extents(stored) or unit_shape, factors)
        # The results of a region must fit the pinned memory of one batch.
        result_itemsize, max_bytes = 8, self.evaluator.gpu.batch_bytes
        unit_shape = grow_block_shape(unit_shape, result_shape, result_itemsize, max_bytes, bins_per_chunk)
        region_shape = grow_block_shape(unit_shape, result_shape, result_itemsize, max_bytes)
        slab_shape = self.evaluator.compute_slab_shape(tuple(np.multiply(region_shape, factors).tolist()))
        return tuple(extent - extent % factor or extent for extent, factor in zip(slab_shape, factors, strict=True))

    def _accumulate_region(self, slices: Slices, slab_shape: Shape, context: ExecutionContext) -> Iterator[PartialBins]:
        """Accumulate the bins at `slices` in slabs of `slab_shape`, and yield their state after each slab."""
        gpu, axes = self.evaluator.gpu, list(zip(slices, self.factors, strict=True))
        input_slices = tuple(slice(bins.start * factor, bins.stop * factor) for bins, factor in axes)
        input_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in input_slices)
        slab_shape = tuple(map(min, slab_shape, input_shape))
        parts = value_kernels.choose_bin_parts(slab_shape, tuple(map(min, self.factors, slab_shape)))
        accumulator_count = math.prod(bins.stop - bins.start for bins in slices) * parts.part_count
        accumulators = allocate_scratch(gpu, (accumulator_count * value_kernels.ACCUMULATOR_BYTES,), np.dtype("u1"))
        for slab_index, relative_slices in enumerate(iter_blocks(input_shape, slab_shape)):
            slab_slices = compose_slices(input_slices, relative_slices)
            mask = self.read_mask(slab_slices, context)
            with (
                self.evaluator.read_slab(slab_slices, context) as values,
                gpu.acquire_stream_context() as stream_context,
            ):
                value_kernels.enqueue_accumulation(
                    stream_context,
                    values,
                    tuple(map(min, self.factors, values.shape)),
                    self.validity,
                    mask,
                    accumulators.address,
                    parts,
                    is_first=slab_index == 0,
                    has_deviation=self.has_deviation,
                )
                dtype, input_bytes = values.dtype, math.prod(values.shape) * self.evaluator.stored.dtype.itemsize
            del values  # so that the next slab reuses its memory
            is_complete = tuple(axis_slice.stop for axis_slice in relative_slices) == input_shape
            yield PartialBins(slices, accumulators, parts.part_count, dtype, is_complete, input_bytes)
