"""Detects that another program has rewritten a file in place, so that an open dataset's addresses are invalid."""

import operator
import os
from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError, SourceChangedError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import get_file_path, get_state_at_opening, is_single_file_driver, open_file
from slabcut.engine.formats.hdf5.properties import read_dataset_filters
from slabcut.engine.formatting import escape_text


class RewriteDetector:
    """Accepts the changes that leave `dataset` where it is stored: appends, new values and other datasets."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        """Record the inode, size and ctime that the file of `dataset` had when opened, if it is plain read-only."""
        file = h5py.h5i.get_file_id(dataset.id)
        self._dataset, self._path = dataset, get_file_path(dataset)
        # libhdf5 keeps the metadata of a writable or SWMR handle valid.
        is_read_only = file.get_intent() == h5py.h5f.ACC_RDONLY
        state = get_state_at_opening(file, self._path) if is_read_only else None
        self._version = state and (state.inode, state.size, state.ctime_ns)
        # Every read checks the file, and a descriptor needs no path lookup.
        self._open_file = file.get_vfd_handle() if is_single_file_driver(file) else self._path

    def has_changed(self) -> bool:
        """Return True if the open file was modified, renamed or removed since a change was last accepted."""
        return self._version is not None and _read_version(self._open_file) != self._version

    def require_valid_addresses(self) -> None:
        """Raise SourceChangedError if the file no longer stores the dataset as it did when it was opened.

        A modified file is reopened for the comparison. A harmless change is accepted, and is not checked again.
        """
        if self._version is None or not self.has_changed():
            return
        # The descriptor still reads a file that was removed or replaced, so only a change in place matters.
        version = _read_version(self._path)
        if version and version[0] == self._version[0] and version != self._version:
            message = f"The source file {escape_text(str(self._path))} was rewritten since it was opened."
            try:
                file = open_file(self._path)
            except SlabcutError as error:
                raise SourceChangedError(f"{message} {error}") from None
            with file:
                if not self._has_same_storage(file):
                    raise SourceChangedError(f"{message} Open it again.")
            self._version = version

    def _has_same_storage(self, file: h5py.File) -> bool:
        """Return True if the reopened `file` stores the dataset as the original handle describes."""
        expected = self._dataset
        try:
            actual = file[h5py.h5i.get_name(expected.id)]
            has_all_elements = all(map(operator.le, expected.shape, actual.shape))
            return has_all_elements and _describe_storage(actual) == _describe_storage(expected)
        except (AttributeError, TypeError, *H5_ERRORS):  # it is absent, or is no array any more
            return False


def _read_version(file: int | Path) -> tuple[int, int, int] | None:
    """Return the inode, size and ctime of `file`, a descriptor or a path, or None if it is closed or missing."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _describe_storage(dataset: h5py.Dataset) -> tuple[object, ...]:
    """Return the properties that determine the addresses and the encoding of the values of `dataset`."""
    addresses = h5py.h5g.get_objinfo(dataset.id).objno, dataset.id.get_offset()
    return addresses, dataset.dtype, dataset.maxshape, dataset.chunks, read_dataset_filters(dataset)
