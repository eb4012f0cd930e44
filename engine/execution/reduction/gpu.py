"""Runs reductions on the GPU where it is chosen and its kernels support them. CuPy is imported only then."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from slabcut.engine.errors import DeviceError
from slabcut.engine.execution import reader
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.execution.devices.cuda.errors import GpuError, UnsupportedBatchError
from slabcut.engine.execution.devices.selection import choose_gpu
from slabcut.engine.execution.devices.steps import GPU_METHODS, Step, split_steps
from slabcut.engine.execution.evaluator import get_source_selection
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.validity import Validity
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Source
from slabcut.engine.types import Array, Selection, Shape, get_subview

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.reduction import PartialBins
    from slabcut.engine.execution.reduction.source import ReducedSource

_had_gpu_at_first_read: weakref.WeakKeyDictionary[Source, bool] = weakref.WeakKeyDictionary()


def scan_bins_on_gpu(
    expression: ArrayExpression,
    factors: Shape,
    validity: Validity,
    context: ExecutionContext,
    process_bins: "Callable[[PartialBins], None]",
    has_deviation: bool,
    final_steps: Sequence[Step] = (),
) -> bool:
    """Accumulate the bins of the shape `factors` that tile `expression`, and call `process_bins` after each slab.

    `final_steps` apply first. NaN, masked values and those that `validity` rejects are skipped. The bins can give "std"
    only with `has_deviation`. Return False, perhaps after some calls, if the CPU must do the work.
    """
    stored, steps = split_steps(expression)
    selection, steps = get_source_selection(stored), [*steps, *final_steps]
    if selection is None or (gpu := choose_gpu(stored, context, bin_size=math.prod(factors))) is None:
        return False
    from slabcut.engine.execution.devices.cuda.backend import CudaBackend
    from slabcut.engine.execution.devices.cuda.reduction import DeviceReduction, can_reduce
    from slabcut.engine.execution.devices.cuda.slabs import SlabEvaluator, can_evaluate

    if not (can_evaluate(stored, steps) and can_reduce(steps[-1].dtype if steps else stored.dtype, factors, validity)):
        return False
    reader.measure_scale_ranges(expression, context)
    backend = CudaBackend(gpu, gpu.resident_cache.begin_scan(stored.source, selection))
    reduction = DeviceReduction(
        SlabEvaluator(gpu, backend, stored, steps),
        factors,
        validity,
        lambda slices, mask_context: read_mask(expression.crop(slices), mask_context),
        has_deviation,
    )
    try:
        for bins in reduction.iter_partial_bins(context):
            process_bins(bins)
    except UnsupportedBatchError:
        return False
    except (GpuError, DeviceError) as error:
        context.add_note(f"{error.__cause__ or error}, so the CPU finished the job.")
        return False
    return True


def reduce_on_gpu(
    source: "ReducedSource",
    selection: Selection,
    out: Array,
    context: ExecutionContext,
    is_update_due: Callable[[], bool] | None,
) -> bool:
    """Do what `run_reduction` does for `selection` of `source`, or return False if the CPU must."""
    method, factors, validity = source.reducer.method, source.factors, source.input_validity
    skips_bins = any(bins.step > 1 and factor > 1 for bins, factor in zip(selection, factors, strict=True))
    if context.device == "cpu" or method not in GPU_METHODS or validity is None or skips_bins:
        return False
    expression = source.map_selection(selection)
    if context.device == "auto" and (method == "std" or not source.reducer.is_associative):
        # The devices round differently, so CUDA starting between an export and its verification must change nothing.
        gpu = startup.get_running_gpu() or choose_gpu(split_steps(expression)[0], context, bin_size=math.prod(factors))
        if not _had_gpu_at_first_read.setdefault(source, gpu is not None):
            return False

    def write_bins(bins: "PartialBins") -> None:
        """Write the results of `bins` to `out` if they are complete or an update is due, and report the progress."""
        if bins.is_complete or (is_update_due and is_update_due()):
            bins.download_results(method, source.metadata.no_data, get_subview(out, bins.slices))
        if context.on_input_read:
            context.on_input_read(bins.input_bytes)

    return scan_bins_on_gpu(expression, factors, validity, context, write_bins, method == "std")
