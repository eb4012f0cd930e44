"""External raw storage, in which a dataset's bytes are the concatenated segments of other files."""

import bisect
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py

from slabcut.engine.formats.hdf5.files import get_file_path


class FileSegment(NamedTuple):
    """`size` bytes of a dataset that are stored at `offset` in the file `path`."""

    path: Path
    """The path with all symbolic links resolved."""
    offset: int
    size: int
    dataset_offset: int
    """The offset of the segment within the dataset's bytes."""


def list_file_segments(
    dataset: h5py.Dataset, is_path_allowed: Callable[[Path], bool] | None = None
) -> list[FileSegment]:
    """Return the segments of the external raw storage of `dataset`.

    Without `is_path_allowed`, relative names resolve as in libhdf5: against the configured prefix, or else the working
    directory. With it, they resolve beside the HDF5 file, unless the prefix leads to an existing, allowed file.
    """
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    if is_path_allowed and not prefix:
        prefix = str(get_file_path(dataset).parent)
    segments, dataset_offset, total_bytes = [], 0, dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external or ():
        path, sibling_path = (
            Path(os.path.realpath(Path(directory, name))) for directory in (prefix, get_file_path(dataset).parent)
        )
        if is_path_allowed and (
            not os.path.isfile(path) or (not is_path_allowed(path) and os.path.isfile(sibling_path))
        ):
            path = sibling_path
        segments.append(FileSegment(path, offset, min(size, total_bytes - dataset_offset), dataset_offset))
        dataset_offset += segments[-1].size
    return segments


class RawStorage:
    """Reads `segments` as one byte sequence. Bytes that a file lacks read as zeros, as in libhdf5."""

    def __init__(self, segments: list[FileSegment]) -> None:
        """Keep the nonempty `segments`, which must be in the order of their offsets in the dataset."""
        self._segments = [segment for segment in segments if segment.size]

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the dataset's bytes at `offset`. Raise OSError if the segments end before it is full."""
        first_index = bisect.bisect_right(self._segments, offset, key=lambda segment: segment.dataset_offset) - 1
        for segment_index in range(first_index, len(self._segments)):
            path, file_offset, size, dataset_offset = self._segments[segment_index]
            destination, read_bytes = out[: dataset_offset + size - offset], 0
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    file.seek(file_offset + offset - dataset_offset)
                    read_bytes = file.readinto(destination)
            destination[read_bytes:] = bytes(len(destination) - read_bytes)
            offset, out = offset + len(destination), out[len(destination) :]
            if not out:
                return
        raise OSError("its raw storage is smaller than the dataset")
