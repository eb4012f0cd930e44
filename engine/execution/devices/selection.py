"""Chooses the device for a read or a reduction, and starts CUDA when that pays."""

from typing import TYPE_CHECKING

from slabcut.engine.config import config
from slabcut.engine.execution.devices.cuda import startup
from slabcut.engine.execution.devices.workload import estimate_seconds_saved, estimate_workload
from slabcut.engine.execution.evaluator import Backend, read_on_cpu
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import get_core_count
from slabcut.engine.sources.base import ArrayReader

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.device import Gpu

_missed_savings_seconds = 0.0


def choose_backend(expression: ArrayExpression, context: ExecutionContext, to_device: bool = False) -> Backend:
    """Return the backend for `expression` on `context.device`. With `to_device` the result goes to GPU memory.

    This may start the GPU, and raises as `choose_gpu` does.
    """
    if (gpu := choose_gpu(expression, context, to_device)) is None:
        return read_on_cpu
    from slabcut.engine.execution.devices.cuda.backend import CudaBackend

    return CudaBackend(gpu)


def choose_gpu(
    expression: ArrayExpression, context: ExecutionContext, to_device: bool = False, bin_size: int = 1
) -> "Gpu | None":
    """Return the GPU if it should decode `expression` and reduce each `bin_size` elements to one, or else None.

    With `to_device` the result goes to GPU memory. This may start the GPU. For the device "cuda", raise DeviceError if
    it is unusable, unless `context` already notes a fallback to the CPU.
    """
    if context.device == "cuda":
        # After a GPU failure in an earlier pass over the data, the remaining passes run on the CPU.
        gpu = startup.get_running_gpu() if context.notes else startup.require_gpu()
        return None if isinstance(expression.source.store, ArrayReader) else gpu
    if context.device == "cpu" or not (startup.get_running_gpu() or startup.can_start()):
        return None
    if (workload := estimate_workload(expression, context)) is None:
        return None
    result_bytes, reduced_bytes = expression.nbytes // bin_size, expression.nbytes * (bin_size > 1)
    device_bytes, host_bytes = (result_bytes, 0) if to_device else (0, result_bytes)
    saved_seconds = estimate_seconds_saved(workload, device_bytes, host_bytes, reduced_bytes, get_core_count())
    gpu = _start_gpu_if_worthwhile(saved_seconds) if saved_seconds > 0 else None
    is_supported = gpu and workload.codec not in gpu.failed_codecs
    return gpu if gpu and is_supported and expression.source.metadata.chunk_bytes <= gpu.batch_bytes else None


def _start_gpu_if_worthwhile(saved_seconds: float) -> "Gpu | None":
    """Return the GPU if it is running, or if `saved_seconds` pay for starting it, or else None.

    Smaller savings accumulate over reads, and eventually start it in the background.
    """
    global _missed_savings_seconds
    gpu = startup.start_gpu() if saved_seconds > config.gpu_startup_seconds else startup.get_running_gpu()
    if gpu is None:
        _missed_savings_seconds += saved_seconds
        if _missed_savings_seconds > config.gpu_startup_seconds:
            startup.start_gpu_in_background()
    return gpu
