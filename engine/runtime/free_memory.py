"""Measures the memory that this process can still use. Linux overcommits, and kills the process later."""

import contextlib
import sys
from pathlib import Path

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def get_available_memory() -> int:
    """Return the available RAM plus free swap in bytes, capped by the cgroup memory limits."""
    import psutil

    # On Windows, `swap_memory` needs performance counters that may be disabled.
    swap_bytes = 0 if sys.platform == "win32" else psutil.swap_memory().free
    return min([int(psutil.virtual_memory().available + swap_bytes), *_read_cgroup_limits()])


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits in bytes of this process's cgroup and its ancestors.

    Containers and SLURM jobs set these limits, which psutil does not report.
    """
    limits = []
    with contextlib.suppress(OSError):
        cgroup_path = Path(_CGROUP_MEMBERSHIP_PATH.read_text().rpartition("::/")[2].strip())
        for cgroup in (cgroup_path, *cgroup_path.parents):
            with contextlib.suppress(OSError, ValueError):  # the file is absent, or contains "max"
                limits.append(int((_CGROUP_DIRECTORY / cgroup / "memory.max").read_text()))
    return limits
