"""Opens HDF5 files for reading, without locking out writers."""

import contextlib
import errno
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from pathlib import Path

import h5py
from h5py._objects import phil

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, TooManyFilesError
from slabcut.engine.formats.hdf5.unshared import create_unshared_access, is_default_driver
from slabcut.engine.formatting import escape_text
from slabcut.engine.sources.identity import FileState, get_file_state

# Within a process, libhdf5 requires the same flags for every handle of a file. h5py's defaults come first, so that
# the caller's h5py.File still opens. The others match a file that is being written, or that the caller has open.
_OPEN_FLAGS: tuple[dict[str, bool], ...] = (
    {},
    {"locking": False},
    {"locking": False, "swmr": True},
    {"swmr": True},
    {"locking": True},
)
_OTHER_FORMAT_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive. Extract a Zarr store or a .npy file from it first",
    b"\x0e\x03\x13\x01": "an HDF4 one. `h4toh5` converts it",
    b"MATLAB 5.0": "a MATLAB one from before version 7.3. Save it with `-v7.3`",
    b"version https://git-lfs": "a Git LFS pointer. `git lfs pull` fetches the file",
}
_MAX_RECORDED_STATES = 4096

_states_at_opening: dict[object, FileState] = {}
"""Keyed by libhdf5's file number, which is equal for handles that share a metadata cache, and is never reused."""
_unshared_access: h5py.h5p.PropFAID | None = None
"""The latest unshared access properties, reused so that the views of a changed file share one descriptor."""
_single_file_ids: deque[int] = deque(maxlen=16)
"""The latest file IDs that passed `is_single_file_driver`, which is slow. libhdf5 never reuses an ID."""
_opened_paths: ContextVar[set[Path] | None] = ContextVar("opened_paths", default=None)


def open_file(path: Path) -> h5py.File:
    """Open `path` as it is now, even if this process has an older handle whose cached metadata is outdated.

    The file is read-only and unlocked. Raise `SlabcutError` if it cannot be opened.
    """
    global _unshared_access
    state = get_file_state(path)
    if state is None or not state.is_regular_file:
        raise SlabcutError(_describe_invalid_path(path, escape_text(str(path))))
    if (opened_paths := _opened_paths.get()) is not None:
        opened_paths.add(path)
    with phil:
        file = _open_with_any_flags(path, None)
        if is_cache_current(file.id, state):
            return file
        if _unshared_access and is_cache_current((file := _open_with_any_flags(path, _unshared_access)).id, state):
            return file
        if access := create_unshared_access():
            _unshared_access, file = access, _open_with_any_flags(path, access)
            _record_state(file.id, state)
        elif file.id.fileno in _states_at_opening and not file.swmr_mode:
            raise SlabcutError(f"{escape_text(str(path))} has changed while it is open. Close its older views first.")
        return file


@contextlib.contextmanager
def collect_opened_paths() -> Iterator[set[Path]]:
    """Yield a set that receives each path that this thread passes to `open_file` within the block."""
    paths: set[Path] = set()
    token = _opened_paths.set(paths)
    try:
        yield paths
    finally:
        _opened_paths.reset(token)


def is_cache_current(file: h5py.h5f.FileID, state: FileState) -> bool:
    """Return True if the metadata that libhdf5 has cached for the new handle `file` was read in `state`.

    If no state is recorded for the file and its cache is fresh, `state` is recorded.
    """
    if file.get_intent() & h5py.h5f.ACC_RDWR:  # every write goes through that cache
        return True
    try:
        recorded = _states_at_opening.get(file.fileno)
    except H5_ERRORS:  # the root group is damaged, which the first access reports
        return True
    if recorded:
        return recorded.has_same_content(state)
    if h5py.h5f.get_obj_count(file) > 1:  # other code opened it, at an unknown time
        return False
    if file.get_intent() == h5py.h5f.ACC_RDONLY and file.get_filesize() != state.size:
        return False  # libhdf5 has it open as the source of a virtual dataset, which is not counted as a handle
    _record_state(file, state)
    return True


def _record_state(file: h5py.h5f.FileID, state: FileState) -> None:
    """Record that `file` was opened in `state`, and drop the oldest record if there are too many."""
    with phil:
        _states_at_opening[file.fileno] = state
        if len(_states_at_opening) > _MAX_RECORDED_STATES:
            del _states_at_opening[next(iter(_states_at_opening))]


def get_state_at_opening(file: h5py.h5f.FileID, path: Path) -> FileState | None:
    """Return the state in which `open_file` found `file`. For any other handle, return that of `path` now."""
    return _states_at_opening.get(file.fileno) or get_file_state(path)


def has_changed_since_opening(dataset: h5py.h5d.DatasetID) -> bool:
    """Return True unless `open_file` opened the file of `dataset`, and that file still has the same state."""
    state = _states_at_opening.get(dataset.fileno)
    return state is None or state != get_file_state(os.fsdecode(h5py.h5f.get_name(dataset)))


def reopen_unshared(dataset: h5py.Dataset, source_paths: set[Path]) -> h5py.Dataset:
    """Return a handle of the virtual `dataset` for which libhdf5 opens `source_paths` afresh, or else `dataset`.

    A file that this process writes has to stay shared, since its cache has the latest data.
    """
    with phil:
        handles = h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET)
        written_paths = set()
        for handle in handles:
            with contextlib.suppress(*H5_ERRORS):  # a garbage collection may close a handle during this loop
                if is_writable(handle):
                    written_paths.add(os.path.realpath(h5py.h5f.get_name(handle)))
        path = get_file_path(dataset)
        if written_paths and written_paths & {os.fsencode(name.resolve()) for name in (path, *source_paths)}:
            return dataset
        access = create_unshared_access()
        return _open_with_any_flags(path, access)[h5py.h5i.get_name(dataset.id)] if access else dataset


def _open_with_any_flags(path: Path, access: h5py.h5p.PropFAID | None) -> h5py.File:
    """Open `path` read-only with the first of `_OPEN_FLAGS` that works. `access` is None for the default driver.

    The file's lock is released. If no flags work, raise a `SlabcutError` for the first failure.
    """
    failures, name = [], os.path.abspath(path)
    for flags in _OPEN_FLAGS:
        try:
            file = _open_with_access(name, access or _get_access_properties(False), **flags)
        except H5_ERRORS as error:
            failures.append(error.with_traceback(None))  # its frames would keep the callers' handles open
        else:
            _single_file_ids.append(file.id.id)  # both kinds of access properties have the default driver
            release_lock(file)
            return file
    raise create_open_error(path, failures[0])


def _open_with_access(
    name: str, access: h5py.h5p.PropFAID, *, locking: bool | None = None, swmr: bool = False
) -> h5py.File:
    """Open the file `name` read-only with the access properties `access`. `locking` overrides their setting."""
    if locking is not None:
        access = access.copy()
        access.set_file_locking(locking, False)
    return h5py.File(h5py.h5f.open(os.fsencode(name), h5py.h5f.ACC_SWMR_READ if swmr else h5py.h5f.ACC_RDONLY, access))


def open_with_defaults(path: str | Path, *, writable: bool = False) -> h5py.File:
    """Open `path` with cached access properties. `h5py.File` takes as long to create those as to open the file."""
    intent = h5py.h5f.ACC_RDWR if writable else h5py.h5f.ACC_RDONLY
    return h5py.File(h5py.h5f.open(os.fsencode(path), intent, _get_access_properties(writable)))


@cache
def _get_access_properties(writable: bool) -> h5py.h5p.PropFAID:
    """Return the default file access properties, without write buffering if `writable` is True."""
    properties = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    properties.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    if writable:  # no write buffers: libhdf5 crashes if flushing one fails while a dataset closes
        properties.set_sieve_buf_size(0)
        element_count, slot_count, _, policy = properties.get_cache()
        properties.set_cache(element_count, slot_count, 0, policy)
    return properties


def _describe_invalid_path(path: Path, name: str) -> str:
    """Return the error message for a `path` that is not a regular file. `name` is its escaped text."""
    if not os.path.exists(path) and any(os.path.isfile(str(parent).removesuffix(":")) for parent in path.parents):
        return f"There is no file {name}. A dataset is named as in FILE::/path."
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return str(create_open_error(path, error))
    kind = "a directory, and not a Zarr store" if os.path.isdir(path) else "not a regular file"
    return f"{name} cannot be opened: it is {kind}."


def create_open_error(path: Path, error: Exception) -> SlabcutError:
    """Return the user-facing error for `path`, whose opening raised `error`."""
    error_code = error.errno if isinstance(error, OSError) else None
    error_prefix = f"{escape_text(str(path))} cannot be opened"
    if error_code in (errno.EMFILE, errno.ENFILE):
        return TooManyFilesError(f"{error_prefix}: too many files are open. Raise the limit, as with `ulimit -n`.")
    if isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError) and error_code:
        return SlabcutError(f"{error_prefix}: {os.strerror(error_code).lower()}.")
    if "signature not found" in str(error):
        return SlabcutError(f"{error_prefix}: {_describe_file_format(path)}.")
    if "truncated file" in str(error):
        return SlabcutError(f"{error_prefix}: it is truncated; the copy may be incomplete.")
    return SlabcutError(f"{error_prefix}: {escape_text(str(error))}.")


def _describe_file_format(path: Path) -> str:
    """Return an error clause for the non-HDF5 file `path`, with advice if its format is recognized."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        header = file.read(64)
        if not header:
            return "it is empty"
        for signature, description in _OTHER_FORMAT_SIGNATURES.items():
            if header.startswith(signature):
                return f"it is not an HDF5 file, but {description}"
    return "it is not an HDF5 file, nor TIFF, netCDF-3 or .npy"


def is_single_file_driver(file: h5py.h5f.FileID) -> bool:
    """Return True if libhdf5 reads `file` through one ordinary file descriptor."""
    if file.id in _single_file_ids:
        return True
    if is_single_file := is_default_driver(file.get_access_plist().get_driver()):
        _single_file_ids.append(file.id)
    return is_single_file


def is_writable(dataset: h5py.h5d.DatasetID) -> bool:
    """Return True if the file of `dataset` is open for writing."""
    return bool(h5py.h5i.get_file_id(dataset).get_intent() & h5py.h5f.ACC_RDWR)


class TruncationDetector:
    """Detects that the file of `dataset` was truncated after opening. libhdf5 reads the lost bytes as zeros."""

    def __init__(self, dataset: h5py.h5d.DatasetID) -> None:
        """Store `dataset`. Its file is not inspected until the first call of `is_truncated`."""
        self._dataset = dataset

    @cached_property
    def _initial_state(self) -> tuple[int, int] | None:
        """libhdf5's file descriptor and the file's size at opening, or None unless it is an ordinary read-only file."""
        file = h5py.h5i.get_file_id(self._dataset)
        is_read_only = file.get_intent() == h5py.h5f.ACC_RDONLY and is_single_file_driver(file)
        return (file.get_vfd_handle(), file.get_filesize()) if is_read_only else None

    @cached_property
    def _data_end(self) -> int:
        """The file offset after the dataset's last stored byte."""
        dataset = self._dataset
        if dataset.get_create_plist().get_layout() != h5py.h5d.CHUNKED:
            return 0 if (start := dataset.get_offset()) is None else int(start + dataset.get_storage_size())
        ends = [0]
        dataset.chunk_iter(lambda chunk: ends.append(chunk.byte_offset + chunk.size))
        # Some versions of libhdf5 list addresses without the user block.
        return max(ends) + int(h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock())

    def is_truncated(self) -> bool:
        """Return True if the file has lost stored bytes of this dataset."""
        if self._initial_state is None:
            return False
        descriptor, initial_size = self._initial_state
        size = os.fstat(descriptor).st_size
        return size < initial_size and size < self._data_end  # in this order, since `_data_end` lists every chunk


def release_lock(file: h5py.File) -> None:
    """Release libhdf5's lock on `file` if it is read-only, so that other programs can write to it."""
    if file.mode != "r" or not is_single_file_driver(file.id):
        return
    descriptor = file.id.get_vfd_handle()
    with contextlib.suppress(OSError):  # some network file systems have no locks
        if sys.platform == "win32":
            import ctypes
            import msvcrt

            # libhdf5 locks the longest possible range, and only the same range unlocks it.
            ctypes.windll.kernel32.UnlockFile(ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), 0, 0, -1, -1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)


def get_file_path(h5py_object: h5py.HLObject) -> Path:
    """Return the absolute path of the file that contains `h5py_object`."""
    return _decode_path(h5py.h5f.get_name(h5py_object.id)).absolute()


@lru_cache(maxsize=16)
def _decode_path(name: bytes) -> Path:
    """Return the file name `name`, in the file system's encoding, as a path. Recent results are cached."""
    return Path(os.fsdecode(name))
