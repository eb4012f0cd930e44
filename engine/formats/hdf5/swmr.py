"""Follows a dataset that is being written with SWMR.

Refreshing a dataset that is open more than once in a process corrupts libhdf5's chunk index. So all sources of such a
dataset share one handle, which is refreshed only while there is no other.
"""

from collections import Counter

import h5py
from h5py._objects import phil

_reference_counts: Counter[h5py.Dataset] = Counter()


def is_swmr_reader(dataset: h5py.Dataset) -> bool:
    """Return True if the file of `dataset` is open in single-writer, multiple-reader mode for reading."""
    return bool(h5py.h5i.get_file_id(dataset.id).get_intent() & h5py.h5f.ACC_SWMR_READ)


def acquire_shared_handle(dataset: h5py.Dataset) -> h5py.Dataset:
    """Close `dataset`, and return the refreshed handle that all its sources share.

    The handle stays open until each user has called `release_shared_handle`.
    """
    with phil:
        shared_dataset = next((open_dataset for open_dataset in _reference_counts if open_dataset == dataset), None)
        if shared_dataset is None:
            # Use a separate file handle, since closing a file closes every object that was opened through it.
            file = h5py.h5i.get_file_id(dataset.id).reopen()
            shared_dataset = h5py.Dataset(h5py.h5d.open(file, h5py.h5i.get_name(dataset.id)))
        _reference_counts[shared_dataset] += 1
        dataset.id.close()
        refresh_dataset(shared_dataset)
        return shared_dataset


def release_shared_handle(shared_dataset: h5py.Dataset) -> None:
    """Release one reference from `acquire_shared_handle`, and close the handle after the last."""
    with phil:
        _reference_counts[shared_dataset] -= 1
        if not _reference_counts[shared_dataset]:
            del _reference_counts[shared_dataset]
            shared_dataset.id.close()


def refresh_dataset(dataset: h5py.Dataset) -> None:
    """Reload the shape and chunk index of `dataset`, unless the process has another handle to it."""
    with phil:
        if _count_open_handles(dataset) == 1:
            dataset.refresh()


def _count_open_handles(dataset: h5py.Dataset) -> int:
    """Return the number of handles to `dataset` that are open in this process."""
    handles = h5py.h5f.get_obj_ids(h5py.h5i.get_file_id(dataset.id), h5py.h5f.OBJ_DATASET)
    return sum(handle == dataset.id for handle in handles)
