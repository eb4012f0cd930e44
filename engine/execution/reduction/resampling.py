"""Resizes an expression, tile by tile and one axis after the other."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from slabcut.engine.execution.computed import ComputedSource
from slabcut.engine.execution.reduction import tiling
from slabcut.engine.execution.reduction.inputs import InputTile, ValidatedInput, create_tile_context
from slabcut.engine.execution.reduction.taps import Kernel, apply_taps, can_multiply_bands, multiply_bands
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.casting import convert_into
from slabcut.engine.model.reducers import create_reducer
from slabcut.engine.runtime.blocks import count_blocks, grow_block_shape, iter_blocks
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import Array, DType, Selection, Slices, to_slice

_BYTES_PER_SUM = 24  # the weighted sum, the weight and their quotient


class ResizedSource(ComputedSource):
    """`input_expression` in the shape of `metadata`.

    The `method` "linear" averages areas along a shrinking axis and interpolates along a growing one. "nearest" copies
    the element at the center, and "any" covers the same areas. `operation`, if given, replaces the weighted mean.
    """

    def __init__(
        self, resized_input: ValidatedInput, metadata: ArrayMetadata, method: str, operation: np.ufunc | None
    ) -> None:
        """Store the arguments, and choose tiles from the input's shape and chunks."""
        expression = resized_input.expression
        self.kernels = tuple(map(Kernel, expression.shape, metadata.shape, itertools.repeat(method)))
        super().__init__(expression, metadata, [axis for axis, item in enumerate(self.kernels) if not item.is_identity])
        self.method, self._operation, self._validity = method, operation, resized_input.validity
        factors = tuple(max(1, kernel.input_extent // max(1, kernel.output_extent)) for kernel in self.kernels)
        reducer = create_reducer("std", expression.dtype, math.prod(factors))  # its accumulator is as large
        self._tiling = tiling.compute_tiling(expression, factors, reducer)
        output_extents = tuple(
            -(-grid.extent * kernel.output_extent // max(1, kernel.input_extent))
            for grid, kernel in zip(self._tiling.tiles, self.kernels, strict=True)
        )
        self._max_sum = 256**metadata.dtype.itemsize * math.prod(kernel.total_weight for kernel in self.kernels)
        """The limit of the weighted sums of integers."""
        self._tile_shape = grow_block_shape((1,) * len(factors), output_extents, 8, 2 * tiling.TILE_BYTES)

    @property
    def working_bytes(self) -> int:
        """The memory that each thread of a read needs."""
        resized_input = ValidatedInput(self.input_expression, self._validity)
        return (
            resized_input.compute_working_bytes(self._tiling.tile_size) + math.prod(self._tile_shape) * _BYTES_PER_SUM
        )

    def map_selection(self, selection: Selection) -> ArrayExpression:
        """Return the part of `input_expression` from the first to the last tap of `selection`."""
        return self.input_expression.crop(
            to_slice(outputs if kernel.is_identity else kernel.find_input_range(outputs, range(kernel.tap_count)))
            for kernel, outputs in zip(self.kernels, selection, strict=True)
        )

    def read_selection(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Compute `selection` into `out`, in parallel tiles."""
        resized_input = ValidatedInput(self.input_expression, self._validity)
        tile_shape = tuple(
            -(-extent // outputs.step) for extent, outputs in zip(self._tile_shape, selection, strict=True)
        )
        tile_count = count_blocks(out.shape, tile_shape)
        thread_count, tile_context = create_tile_context(context, resized_input, self.working_bytes, tile_count)

        def process_tile(slices: Slices) -> None:
            """Compute the part `slices` of `out`."""
            with np.errstate(all="ignore"):
                outputs = tuple(map(range.__getitem__, selection, slices))
                self._resize_tile(resized_input, outputs, out[slices], tile_context)

        run_parallel(iter_blocks(out.shape, tile_shape), process_tile, thread_count)

    def _iter_tap_ranges(self) -> Iterator[Selection]:
        """Yield the taps on each axis that are read together. There are several reads if they exceed a tile."""
        axes = zip(self.kernels, self._tiling.tiles, strict=True)
        taps_and_steps = [
            (range(kernel.tap_count), kernel.tap_count if grid.extent >= grid.factor else grid.extent)
            for kernel, grid in axes
        ]
        return itertools.product(
            *([taps[start : start + step] for start in taps[::step]] for taps, step in taps_and_steps)
        )

    def _resize_tile(
        self, resized_input: ValidatedInput, outputs: Selection, out: Array, context: ExecutionContext
    ) -> None:
        """Compute the elements `outputs` into `out`."""
        reads = list(self._iter_tap_ranges())
        totals = np.empty(out.shape if len(reads) > 1 else 0, self._choose_sum_dtype())
        weights = np.zeros(totals.shape, totals.real.dtype if self._operation is None else bool)
        for read_index, tap_ranges in enumerate(reads):
            tile = tuple(map(Kernel.find_input_range, self.kernels, outputs, tap_ranges))
            input_size = max(math.prod(map(len, tap_ranges)), math.prod(map(len, tile)) // out.size)
            block_shape = grow_block_shape((1,) * out.ndim, out.shape, input_size, tiling.BLOCK_ELEMENT_COUNT)
            with resized_input.read_tile(tile, context) as values:
                for slices in iter_blocks(out.shape, block_shape):
                    block_outputs = tuple(map(range.__getitem__, outputs, slices))
                    total, weight = self._resize_block(values, tile, block_outputs, tap_ranges)
                    if len(reads) == 1:  # while the block is in the CPU cache
                        self._write_result(total, weight, out[slices])
                    else:
                        totals[slices] = (self._operation or np.add)(totals[slices], total) if read_index else total
                        weights[slices] += weight
        if len(reads) > 1:
            self._write_result(totals, weights, out)

    def _write_result(self, totals: Array, weights: Array, out: Array) -> None:
        """Write the result of the sums `totals` with their `weights` to `out`. A weight of 0 gives no data."""
        if self._operation is None:
            totals = np.divide(totals, weights, dtype=np.promote_types(totals.dtype, "f8"))
        if (self.metadata.no_data is not None or self._operation is None) and not weights.all():
            totals = np.where(weights == 0, np.array(self.metadata.no_data or 0, totals.dtype), totals)
        if out.dtype.kind in "fc" or self._operation:
            out[...] = totals
        elif out.itemsize < 8:  # a mean is within the range of its type
            out[...] = np.rint(totals, out=totals)
        else:
            convert_into(totals, out, "clip", None, ())

    def _choose_sum_dtype(self) -> DType:
        """Return the type of the weighted sums, which is float32 only if that is exact."""
        dtype = self.metadata.dtype.newbyteorder("=")
        if self._operation:
            return dtype
        if dtype.kind in "fc":
            return np.promote_types(dtype, "f8")
        return np.dtype("f4" if self._max_sum <= 2**24 else "f8" if dtype.itemsize < 8 else "g")

    def _resize_block(
        self, tile_values: InputTile, tile: Selection, outputs: Selection, tap_ranges: Selection
    ) -> tuple[Array, Array]:
        """Return the weighted sums of `outputs` over `tap_ranges`, and their weights, from the values of `tile`."""
        slices = []
        for axis, kernel in enumerate(self.kernels):
            indices = outputs[axis]
            if not kernel.is_identity:
                indices = kernel.find_input_range(outputs[axis], tap_ranges[axis])
            slices.append(slice(indices.start - tile[axis].start, indices.stop - tile[axis].start, indices.step))
        values, invalid_mask = tile_values.get_block(tuple(slices))
        dtype = self._choose_sum_dtype()
        weight_dtype = np.empty(0, dtype).real.dtype if self._operation is None else np.dtype(bool)
        if invalid_mask is None:
            weights = np.ones((1,) * values.ndim, weight_dtype)
        else:
            values, weights = np.where(invalid_mask, values.dtype.type(0), values), ~invalid_mask
        if self.method == "any" and dtype.kind == "f":
            values = values != 0
        is_exact_sum = self._operation is None and values.dtype.kind in "biu" and self._max_sum <= 2**53
        for axis, (kernel, indices, taps) in enumerate(zip(self.kernels, outputs, tap_ranges, strict=True)):
            if kernel.is_identity:
                continue
            if is_exact_sum and can_multiply_bands(values, axis, indices, taps):
                values = multiply_bands(values, axis, kernel, indices, taps, dtype)
            else:
                values = apply_taps(values, axis, kernel.compute_taps(indices, taps), dtype, self._operation)
            if invalid_mask is not None:
                operation = self._operation and np.maximum
                weights = apply_taps(weights, axis, kernel.compute_taps(indices, taps), weight_dtype, operation)
            elif self._operation is None and len(taps) == kernel.tap_count:
                weights = weights * weight_dtype.type(kernel.total_weight)
            elif self._operation is None:
                axis_weights = kernel.compute_taps(indices, taps).weights.sum(axis=0).astype(weight_dtype)
                weights = weights * axis_weights.reshape(-1, *[1] * (values.ndim - axis - 1))
        return values, weights
