"""Records the files of open HDF5 objects in a source's identity."""

import contextlib
import operator
import time
import weakref
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import get_file_path, get_state_at_opening, open_file
from slabcut.engine.formatting import decode_text
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.types import Shape

_SWMR_FLAGS = h5py.h5f.ACC_SWMR_READ | h5py.h5f.ACC_SWMR_WRITE
_VERSION_3_SUPERBLOCK = b"\x89HDF\r\n\x1a\n\x03"
_STATUS_OFFSET, _SWMR_WRITE_STATUS = 11, 0x04
_MAX_WRITER_IDLE_NS = 3600 * 10**9  # older files are not inspected, since opening thousands would be slow


def track_paths(identity: SourceIdentity, paths: Iterable[Path]) -> None:
    """Record the HDF5 files `paths` in `identity` without libhdf5. Those with a SWMR writer may grow."""
    for path, state in identity.record_files(paths).items():
        is_recent = state and state.is_regular_file and time.time_ns() - state.mtime_ns < _MAX_WRITER_IDLE_NS
        if is_recent and _has_swmr_writer(path):
            identity.allow_appends(path, "/", path.exists)


def _has_swmr_writer(path: Path) -> bool:
    """Return True if the superblock of the file `path` says that a SWMR writer has it open."""
    with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
        superblock = file.read(_STATUS_OFFSET + 1)
        return superblock.startswith(_VERSION_3_SUPERBLOCK) and bool(superblock[_STATUS_OFFSET] & _SWMR_WRITE_STATUS)
    return False


def track_file(identity: SourceIdentity, member: h5py.Dataset | h5py.Group) -> None:
    """Record the file that contains `member` in `identity`, with the changes that its access mode permits."""
    file, path = h5py.h5i.get_file_id(member.id), get_file_path(member)
    intent = file.get_intent()
    if intent & h5py.h5f.ACC_RDWR:
        identity.allow_writes(path, partial(_flush_file, weakref.ref(member)))
    if intent & _SWMR_FLAGS:
        name = h5py.h5i.get_name(member.id) or b""
        if name and isinstance(member, h5py.Dataset) and intent & h5py.h5f.ACC_SWMR_READ:
            is_intact = partial(_is_dataset_intact, path, name, member.shape, _compute_first_chunk_checksum(member))
            identity.allow_appends(path, decode_text(name), is_intact)
        else:
            identity.allow_appends(path, decode_text(name), path.exists)
    identity.record_open_file(path, get_state_at_opening(file, path))


def _flush_file(reference: "weakref.ref[h5py.HLObject]") -> None:
    """Flush the file of the object that `reference` refers to, if that object is still open."""
    if (member := reference()) is not None and member.id.valid:
        h5py.h5f.flush(member.id)


def _compute_first_chunk_checksum(dataset: h5py.Dataset) -> int | None:
    """Return the CRC-32 of the first chunk of `dataset`, or None if it is unwritten or an append could change it."""
    with contextlib.suppress(*H5_ERRORS, MemoryError):
        if dataset.chunks and all(map(operator.le, dataset.chunks, dataset.shape)):
            return zlib.crc32(dataset.id.read_direct_chunk((0,) * dataset.ndim)[1])
    return None


def _is_dataset_intact(path: Path, name: bytes, shape: Shape, checksum: int | None) -> bool:
    """Return True if the dataset `name` in `path` still covers `shape`, and its first chunk has `checksum`.

    This distinguishes appends from a new recording in the same file.
    """
    try:
        with open_file(path) as file:
            dataset = file[name]
            has_all_elements = dataset.ndim == len(shape) and all(map(operator.le, shape, dataset.shape))
            return has_all_elements and checksum in (None, _compute_first_chunk_checksum(dataset))
    except (SlabcutError, AttributeError, *H5_ERRORS):
        return False
