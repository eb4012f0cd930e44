"""The interface to stored bytes, and coalesced reads of byte ranges."""

import itertools
from collections.abc import Callable, Hashable
from typing import Protocol, TypeAlias

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.types import ByteArray, IntArray

ReadInto: TypeAlias = Callable[[int, memoryview], None]
"""Fills a buffer with the bytes at an offset, as `ByteStore.read_into` does."""


class Versioned(Protocol):
    """Stored data whose changes can be detected."""

    def get_version(self) -> Hashable:
        """Return a token that changes when any program modifies the data. It is called before each cached read."""


class ByteStore(Versioned, Protocol):
    """Thread-safe random access to one stored object, such as a file."""

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `offset`. Raise OSError if the object ends before `out` is full."""

    def get_size(self) -> int:
        """Return the current size in bytes."""


def read_byte_ranges(
    read_into: ReadInto,
    offsets: IntArray,
    sizes: IntArray,
    allocate: Callable[[int], ByteArray],
    packed: bool = False,
) -> tuple[ByteArray, IntArray]:
    """Read the ranges at `offsets` with `sizes` into one buffer from `allocate`, coalescing nearby ranges.

    Return the buffer and the start of each range in it. The ranges are in file order and may have small gaps between
    them. If `packed` is True, they are in the given order and have no gaps.
    """
    if not packed and (offsets[1:] < offsets[:-1]).any():  # libhdf5 writes chunks in cache eviction order
        order, starts = offsets.argsort(), np.empty_like(offsets)
        data, starts[order] = read_byte_ranges(read_into, offsets[order], sizes[order], allocate)
        return data, starts
    gaps = offsets[1:] - (offsets + sizes)[:-1]
    starts_new_read = (gaps < 0) | (gaps > (0 if packed else config.max_coalesced_gap_bytes))
    ends = sizes.copy()
    ends[1:] += gaps * ~starts_new_read
    ends = ends.cumsum()
    starts, data = ends - sizes, allocate(int(ends[-1]))
    first_indices = [0, *(starts_new_read.nonzero()[0] + 1).tolist()]
    read_bounds = itertools.pairwise([*starts[first_indices].tolist(), len(data)])
    view = data.data
    for offset, (begin, end) in zip(offsets[first_indices].tolist(), read_bounds, strict=True):
        read_into(offset, view[begin:end])
    return data, starts
