"""Detects the NVIDIA driver and the `gpu` extra, without starting CUDA or importing CuPy."""

import os
from functools import cache
from importlib.util import find_spec

INSTALL_INSTRUCTIONS = "Install it from slabcut's source directory with: pip install '.[gpu]'"

_DRIVER_PATHS = (
    "/proc/driver/nvidia/version",
    "/dev/nvidiactl",
    "/usr/lib/wsl/lib/libcuda.so.1",
    os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvcuda.dll"),
)


@cache
def has_driver() -> bool:
    """Return True if a file of the NVIDIA driver exists."""
    return any(map(os.path.exists, _DRIVER_PATHS))


@cache
def has_gpu_extra() -> bool:
    """Return True if CuPy and nvCOMP are installed."""
    return all(find_spec(name) for name in ("cupy", "nvidia", "nvidia.libnvcomp"))


def get_install_hint() -> str:
    """Return how to install the `gpu` extra if it is missing and there is a driver, else an empty string."""
    if has_driver() and not has_gpu_extra():
        return f"This machine has an NVIDIA driver, and slabcut needs its gpu extra to use it. {INSTALL_INSTRUCTIONS}"
    return ""
