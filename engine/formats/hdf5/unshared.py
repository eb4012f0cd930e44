"""Opens a file without sharing libhdf5's cached metadata with the handles that the process already has.

libhdf5 treats two handles as one file if their inodes and their driver classes are equal, and has no call that drops
such a file's cache. A second registration of the default driver is another class. The files that libhdf5 opens for a
virtual dataset inherit it.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import h5py
from h5py._objects import phil

_HID = ctypes.c_int64
_UNDEFINED_ADDRESS = 2**64 - 1

_copied_driver_ids: set[int] = set()


class _DriverFile(ctypes.Structure):
    """The first fields of the public `H5FD_t`."""

    _fields_ = (("driver_id", _HID), ("driver_class", ctypes.c_void_p))


def create_unshared_access() -> h5py.h5p.PropFAID | None:
    """Return file access properties with a new copy of the default driver, or None if libhdf5's API is inaccessible.

    Only files that are opened with the returned object, or with a copy of it, are shared with each other.
    """
    with phil:
        if (library := _load_library()) is None:
            return None
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_fapl_sec2()
        if not (file := library.H5FDopen(os.fsencode(os.devnull), h5py.h5f.ACC_RDONLY, access.id, _UNDEFINED_ADDRESS)):
            return None
        driver_id = library.H5FDregister(file.contents.driver_class)
        library.H5FDclose(file)
        access.set_driver(driver_id)
        _copied_driver_ids.add(driver_id)
        access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
        library.H5FDunregister(driver_id)  # the properties and each open file hold a reference each
        return access


def is_default_driver(driver_id: int) -> bool:
    """Return True if `driver_id` is the POSIX driver or a copy of it."""
    return driver_id in (h5py.h5fd.SEC2, h5py.h5fd.WINDOWS) or driver_id in _copied_driver_ids


@cache
def _load_library() -> ctypes.PyDLL | None:
    """Return the libhdf5 that h5py has loaded, or None. Its calls hold the GIL, as h5py's do."""
    name = h5py.h5fd.__file__  # dlsym searches a module's dependencies too
    if sys.platform == "win32":
        package = Path(h5py.__file__).parent
        name = str(next(package.parent.glob("h5py.libs/hdf5-*.dll"), "hdf5.dll"))
    try:
        library = ctypes.PyDLL(name)
        library.H5FDopen.argtypes = ctypes.c_char_p, ctypes.c_uint, _HID, ctypes.c_uint64
        library.H5FDopen.restype = ctypes.POINTER(_DriverFile)
        library.H5FDregister.argtypes, library.H5FDregister.restype = (ctypes.c_void_p,), _HID
        library.H5FDunregister.argtypes = (_HID,)
    except (OSError, AttributeError):
        return None
    return library
