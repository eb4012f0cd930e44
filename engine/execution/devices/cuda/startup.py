"""Starts the GPU once per process, and records the reason if it is unusable."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from slabcut.engine.errors import DeviceError
from slabcut.engine.execution.devices.cuda import installation

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.device import Gpu
    from slabcut.engine.sources.base import Source

_NO_DRIVER_MESSAGE = "No NVIDIA driver was found."


@dataclass
class _StartupState:
    """The result of starting the GPU. `lock` is held during the start."""

    gpu: Gpu | None = None
    failure_reason: str = ""
    """Why the start failed."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_scheduled: bool = False
    """True once a background thread has been created for the start."""


_state = _StartupState()


def get_running_gpu() -> Gpu | None:
    """Return the GPU if it has started and has not failed, else None. Never blocks."""
    gpu = _state.gpu
    return None if gpu is None or gpu.failure_reason else gpu


def is_uninitialized() -> bool:
    """Return True if no attempt to start the GPU has finished yet."""
    return _state.gpu is None and not _state.failure_reason


def is_starting() -> bool:
    """Return True if the first attempt to start the GPU is in progress."""
    return (_state.is_scheduled or _state.lock.locked()) and is_uninitialized()


def can_start() -> bool:
    """Return True if the driver and the `gpu` extra are installed, and no attempt to start the GPU has finished."""
    return is_uninitialized() and installation.has_driver() and installation.has_gpu_extra()


def get_unavailable_reason() -> str:
    """Return a sentence on why the GPU is unusable, or an empty string if it is usable or not started yet."""
    return _state.gpu.failure_reason if _state.gpu else _state.failure_reason


def start_gpu() -> Gpu | None:
    """Return the GPU, or None if it is unusable. The first call compiles the kernels and runs the self-check.

    A failure is not raised, but recorded for `get_unavailable_reason`.
    """
    with _state.lock:
        if is_uninitialized():
            try:
                _state.gpu = _initialize_gpu()
            except DeviceError as error:
                _state.failure_reason = str(error)
            except Exception as error:  # a broken installation can raise anything
                from slabcut.engine.execution.devices.cuda.device import format_cuda_error

                _state.failure_reason = (
                    f"CUDA did not start ({format_cuda_error(error)})."
                    if installation.has_driver()
                    else _NO_DRIVER_MESSAGE
                )
    return get_running_gpu()


def start_gpu_in_background() -> None:
    """Run `start_gpu` on a new thread, unless a start has finished or is in progress."""
    if is_uninitialized() and not is_starting():
        _state.is_scheduled = True
        # Not a daemon: Python cannot safely shut down around a thread that is loading CUDA.
        threading.Thread(target=start_gpu, name="slabcut-cuda-start", daemon=False).start()


def require_gpu() -> Gpu:
    """Return the started GPU, or raise `DeviceError` with the reason why it is unusable."""
    if gpu := start_gpu():
        return gpu
    raise DeviceError(f"The GPU cannot be used. {get_unavailable_reason()}")


def evict_resident_chunks(source: Source) -> None:
    """Free the device memory that holds chunks of the files of `source`, if the GPU is running."""
    if gpu := get_running_gpu():
        gpu.resident_cache.evict_source(source)


def _initialize_gpu() -> Gpu:
    """Return a new, self-checked `Gpu`. Raise `DeviceError` if the `gpu` extra is missing or the GPU is unusable."""
    if not installation.has_gpu_extra():
        raise DeviceError(installation.get_install_hint() or _NO_DRIVER_MESSAGE)
    from slabcut.engine.execution.devices.cuda import self_check
    from slabcut.engine.execution.devices.cuda.device import Gpu

    gpu = Gpu(*_load_libraries())
    self_check.run_self_check(gpu)
    return gpu


def _load_libraries() -> tuple[Any, Any]:
    """Return the `cupy` module and nvCOMP's shared library. Raise `DeviceError` if the library does not load."""
    import cupy
    from nvidia import libnvcomp

    library = libnvcomp.load_library()
    if library is None:
        raise DeviceError("nvCOMP's library does not load. Reinstall slabcut's gpu extra.")
    return cupy, library


def _disable_gpu_after_fork() -> None:
    """In a forked child, replace the startup lock, and disable the GPU if the parent had begun to use CUDA."""
    reason = "CUDA does not work in a forked process; start workers with the method 'spawn'."
    if _state.gpu:
        _state.gpu.failure_reason = reason
    elif is_starting():
        _state.failure_reason = reason
    _state.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_gpu_after_fork)
