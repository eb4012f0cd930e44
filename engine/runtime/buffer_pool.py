"""Scratch buffers that are reused between reads, since fresh memory costs about as much as decoding into it."""

import contextlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.types import ByteArray

_MMAP_THRESHOLD_BYTES = 2**24


@cache
def raise_mmap_threshold() -> None:
    """Have glibc reuse the memory of freed temporary arrays, instead of unmapping it and faulting in new pages.

    Freeing a mapped block raises the mmap threshold to its size, and the trim threshold to twice that; see mallopt(3).
    The block is never written, so this costs nothing with other allocators.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)


class ScratchBuffers:
    """Reusable byte buffers, one for each key. One thread uses an instance at a time."""

    def __init__(self) -> None:
        """Start with no buffers. Each is allocated on first use."""
        self._buffers: dict[str, ByteArray] = {}

    def __call__(self, key: str, size_bytes: int) -> ByteArray:
        """Return an uninitialized buffer of `size_bytes` that is valid until the next call with the same `key`."""
        if size_bytes > config.max_pooled_buffer_bytes:
            return np.empty(size_bytes, np.uint8)
        if key not in self._buffers or len(self._buffers[key]) < size_bytes:
            self._buffers[key] = np.empty(size_bytes + size_bytes // 8, np.uint8)
        return self._buffers[key][:size_bytes]


_scratch_pool: list[ScratchBuffers] = []
tile_pool: list[ScratchBuffers] = []
"""A pool for buffers that a read decodes into. In the shared one, they would take turns and evict each other from the
CPU cache."""


@contextlib.contextmanager
def acquire_scratch(pool: list[ScratchBuffers] = _scratch_pool) -> Iterator[ScratchBuffers]:
    """Yield `ScratchBuffers` from `pool`, for the exclusive use of the block.

    They are not thread-local, because reads nest: fetching a packed frame is itself a read on the same thread.
    """
    try:
        scratch = pool.pop()
    except IndexError:
        scratch = ScratchBuffers()
    yield scratch
    pool.append(scratch)
