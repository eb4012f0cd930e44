"""Prevents a libhdf5 crash when the disk fills up while it stores variable-length values.

libhdf5 keeps those values in global heaps in its metadata cache. If adding a heap evicts an entry that cannot be
written, libhdf5 uses freed memory. Any other failed write is an ordinary error.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

import h5py

_MAX_CACHE_BYTES = 2**27  # libhdf5's limit
_RESERVE_MARGIN_BYTES = 2**20


@contextlib.contextmanager
def suspend_evictions(file: h5py.File) -> Iterator[None]:
    """Make the metadata cache of `file` grow instead of evicting entries, until the block ends."""
    config, previous_config = file.id.get_mdc_config(), file.id.get_mdc_config()
    previous_config.set_initial_size, previous_config.initial_size = True, file.id.get_mdc_size()[0]
    config.set_initial_size, config.initial_size, config.max_size = True, _MAX_CACHE_BYTES, _MAX_CACHE_BYTES
    config.evictions_enabled = False
    config.incr_mode = config.flash_incr_mode = config.decr_mode = 0  # required without evictions
    file.id.set_mdc_config(config)
    yield
    file.id.set_mdc_config(previous_config)  # the decrease in size makes the next access evict the excess


def evict_excess_entries(dataset: h5py.Dataset) -> None:
    """Write and free the cache entries that the file of `dataset` accumulated under `suspend_evictions`."""
    dataset.file.flush()
    h5py.h5a.get_num_attrs(dataset.id)  # any cache access triggers the eviction


@contextlib.contextmanager
def reserve_space(file: h5py.File, byte_count: int) -> Iterator[None]:
    """On Linux, allocate disk space for adding about `byte_count` bytes to `file` in the block, or raise `OSError`.

    This is for a single call that writes too much for `suspend_evictions`. The unused space is released afterward.
    """
    if sys.platform == "linux":
        file.flush()
        reserved_bytes = byte_count + byte_count // 8 + _RESERVE_MARGIN_BYTES
        os.posix_fallocate(file.id.get_vfd_handle(), file.id.get_filesize(), reserved_bytes)
    yield
    if sys.platform == "linux":
        file.flush()
        os.ftruncate(file.id.get_vfd_handle(), file.id.get_filesize())
