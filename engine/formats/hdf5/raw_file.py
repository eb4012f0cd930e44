"""Opens an HDF5 file as a `ByteStore`, so that any thread can read it without h5py's lock."""

import os

import h5py

from slabcut.engine.formats.hdf5.files import is_single_file_driver
from slabcut.engine.storage.file_manager import FileManager
from slabcut.engine.storage.local_file import LocalFile

_raw_files = FileManager[LocalFile]()


def get_raw_file(dataset: h5py.Dataset) -> LocalFile | None:
    """Return the byte store of the file that contains `dataset`. All datasets of a file share it.

    Return None if libhdf5's addresses may not match the bytes on disk: the file is open for writing or SWMR, uses
    another driver, or has been replaced.
    """
    try:
        return _raw_files.acquire(dataset.id.fileno, lambda: _open_raw_file(h5py.h5i.get_file_id(dataset.id)))
    except OSError:
        return None


def _open_raw_file(file: h5py.h5f.FileID) -> LocalFile:
    """Open `file` by its name. Raise OSError if its addresses may not match the bytes of that file."""
    if file.get_intent() == h5py.h5f.ACC_RDONLY and is_single_file_driver(file):
        # A duplicate of libhdf5's descriptor would share its position, and keep its lock after it is closed.
        raw_file = LocalFile(os.fsdecode(file.name))
        if os.path.sameopenfile(raw_file.fileno(), file.get_vfd_handle()):
            return raw_file
    raise OSError("the file cannot be read by address")
