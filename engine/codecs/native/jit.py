"""Decides when to load numba, whose import and setup cost as much time as its kernels save on about 1 GB.

A process that decodes less never loads it, and any other process loads it once.
"""

import contextlib
import threading
from collections.abc import Iterable
from types import ModuleType

from slabcut.engine.codecs.pipeline import Filter, FilterId
from slabcut.engine.config import config
from slabcut.engine.runtime.thread_pool import is_background_thread

_CALL_COST_BYTES = 2**13  # a call from Python, with its GIL handoff, costs as much as unshuffling this many bytes

_load_attempt_lock = threading.Lock()
_accumulated_bytes = 0
_kernels: ModuleType | None = None
_is_background_only = False


def restrict_loading_to_background() -> None:
    """Load numba only on background threads from now on, so that no displayed frame waits for it."""
    global _is_background_only
    _is_background_only = True


def is_accelerated(filters: Iterable[Filter]) -> bool:
    """Return True if the kernels decode chunks with `filters` much faster, whatever their size."""
    return any(filter_spec.id == FilterId.BITSHUFFLE for filter_spec in filters)


def expect_work(size_bytes: int) -> None:
    """Make the next `get_kernels` load numba if a job that is starting will bit-unshuffle enough `size_bytes`."""
    global _accumulated_bytes
    if size_bytes >= config.numba_load_bytes:
        _accumulated_bytes += size_bytes


def get_kernels(size_bytes: int = 0, call_count: int = 0) -> ModuleType | None:
    """Return the `compiled` module, or None until this process has had `config.numba_load_bytes` of work for it.

    The arguments add to that total: `size_bytes` is the data to bit-unshuffle, and `call_count` is the number of C
    calls that the loop would otherwise make from Python. The call that reaches the total imports the module, once. The
    result stays None if that fails, and while loading is restricted to other threads.
    """
    global _accumulated_bytes, _kernels
    if _kernels or (_is_background_only and not is_background_thread()):
        return _kernels
    _accumulated_bytes += size_bytes + call_count * _CALL_COST_BYTES
    # The lock is never released: one thread makes one attempt, while the others continue without numba.
    if _accumulated_bytes >= config.numba_load_bytes and _load_attempt_lock.acquire(blocking=False):
        with contextlib.suppress(Exception):  # such as no writable cache directory; `slabcut doctor` reports the error
            from slabcut.engine.codecs.native import compiled as module

            _kernels = module
    return _kernels
