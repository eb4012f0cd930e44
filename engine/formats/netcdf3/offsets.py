"""Finds where each variable of a netCDF-3 file starts, which netCDF-C does not report.

With these offsets, reads need no lock, and a truncated file is detected. netCDF-C reads its missing part as zeros.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO

_ITEMSIZE_BY_TYPE = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))
_ALIGNMENT_BYTES = 4


def pad_size(size_bytes: int) -> int:
    """Return `size_bytes` rounded up to the format's alignment."""
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def read_variable_offsets(file: BinaryIO) -> list[int]:
    """Return the byte offset of each variable of `file`, in header order. Raise ValueError for a damaged header."""
    version, file_bytes = file.read(4)[3], os.fstat(file.fileno()).st_size
    count_bytes, offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def read_integer(size_bytes: int = count_bytes) -> int:
        """Read a big-endian unsigned integer of `size_bytes`."""
        if len(data := file.read(size_bytes)) < size_bytes:
            raise ValueError("its header is truncated")
        return int.from_bytes(data, "big")

    def read_count(itemsize: int) -> int:
        """Read the number of items that follow, each of at least `itemsize` bytes."""
        if (count := read_integer()) * itemsize > file_bytes - file.tell():
            raise ValueError("its header is truncated")
        return count

    def skip_items(itemsize: int) -> None:
        """Skip a count, and that many items of `itemsize` bytes."""
        file.seek(pad_size(read_count(itemsize) * itemsize), os.SEEK_CUR)

    def iter_named_items() -> Iterator[None]:
        """Yield after the name of each item of the list that starts at the current position."""
        read_integer(4)  # the list's tag
        for _ in range(read_count(2 * count_bytes)):
            skip_items(1)
            yield

    def skip_attributes() -> None:
        """Skip a list of attributes."""
        for _ in iter_named_items():
            if (type_code := read_integer(4)) not in _ITEMSIZE_BY_TYPE:
                raise ValueError(f"an attribute has the unknown type {type_code}")
            skip_items(_ITEMSIZE_BY_TYPE[type_code])

    read_integer()  # the record count
    for _ in iter_named_items():
        read_integer()  # the length of a dimension
    skip_attributes()
    offsets = []
    for _ in iter_named_items():
        skip_items(count_bytes)  # the dimension IDs
        skip_attributes()
        read_integer(4 + count_bytes)  # the type and the size
        offsets.append(read_integer(offset_bytes))
    return offsets
