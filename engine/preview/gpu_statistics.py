"""Accumulates the statistics of each index of an expression's first axis on the GPU."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from slabcut.engine.execution.devices.steps import GPU_METHODS, ScalingStep
from slabcut.engine.execution.reduction.gpu import scan_bins_on_gpu
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.reducers import Accumulator, Reducer
from slabcut.engine.model.validity import Validity
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.reduction import PartialBins

_MIN_ROW_SIZE = 64  # the accumulators of shorter rows are nearly as large as their values


def scan_rows_on_gpu(
    expression: ArrayExpression,
    transform: ValueTransform,
    reducers: Mapping[str, Reducer],
    context: ExecutionContext,
    add_rows: Callable[[slice, dict[str, Accumulator]], None],
) -> int:
    """Call `add_rows` with consecutive slices of the first axis, and their accumulators for `reducers`, by method.

    The values are those of `expression` after `transform`. Return how many indices were added: fewer than all if the
    GPU is not chosen, does not support the data or fails.
    """
    dtype, factors, done_count = expression.dtype, (1, *expression.shape[1:]), 0
    is_supported = dtype.kind in "iuf" and dtype.itemsize <= 8 and (transform.scaling or not transform.is_unsigned)
    if not is_supported or math.prod(factors) < _MIN_ROW_SIZE or not set(reducers) <= set(GPU_METHODS):
        return 0
    validity, steps = _get_validity(transform, transform.to_unscaled(np.zeros(1, dtype)).dtype), []
    if transform.scaling:
        physical_dtype = transform.scaling.get_physical_dtype(dtype)
        steps = [ScalingStep(replace(transform.scaling, is_unsigned=transform.is_unsigned), validity, physical_dtype)]
        validity = _get_validity(ValueTransform(), physical_dtype)

    def process_bins(bins: "PartialBins") -> None:
        """Pass the accumulators of `bins` to `add_rows` if they are complete."""
        nonlocal done_count
        if bins.is_complete:
            records = bins.download_accumulators()[:, None]
            add_rows(bins.slices[0], {name: _to_accumulator(records, reducer) for name, reducer in reducers.items()})
            done_count = bins.slices[0].stop

    scan_bins_on_gpu(expression, factors, validity, context, process_bins, "std" in reducers, steps)
    return done_count


def _get_validity(transform: ValueTransform, dtype: DType) -> Validity:
    """Return the rules that reject what `transform.find_invalid_stored` does for `dtype`, except for NaN."""
    validity = transform.validity or Validity()
    missing = [*validity.missing, *[-1, -2] * transform.masks_negative_gaps]
    missing += [] if transform.no_data is None else [transform.no_data]
    missing += [np.iinfo(dtype).max] if dtype.kind == "u" and dtype.itemsize > 2 else []
    validity = replace(validity, missing=tuple(missing))
    if dtype.kind != "f":
        return validity
    limit = np.float64(np.finfo(dtype).max)
    minimum = -limit if validity.minimum is None else max(-limit, validity.minimum)
    return replace(
        validity, minimum=minimum, maximum=limit if validity.maximum is None else min(limit, validity.maximum)
    )


def _to_accumulator(records: Array, reducer: Reducer) -> Accumulator:
    """Return the accumulator of `reducer` from the GPU's `records`."""
    counts = records["count"]
    if reducer.method in ("min", "max"):
        return Accumulator(
            counts, np.where(counts, records[reducer.method], reducer.identity).astype(reducer.value_dtype)
        )
    if reducer.method == "std":
        return Accumulator(counts, records["sum"].astype(reducer.value_dtype), records["squared_deviations"])
    # Only a sum over several rows can need the high bits of an accumulator, and then it is just summarized.
    return Accumulator(counts, records["sum"].astype(reducer.value_dtype))
