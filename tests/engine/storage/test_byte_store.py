"""Coalescing of byte-range reads."""

import numpy as np

from slabcut.engine.sources.base import allocate_bytes
from slabcut.engine.storage.byte_store import read_byte_ranges


def test_adjacent_ranges_are_coalesced_in_any_request_order():
    content, read_offsets = np.arange(100, dtype="u1"), []

    def read_into(offset, out):
        read_offsets.append(offset)
        out[:] = content[offset : offset + len(out)]

    offsets, sizes = np.array([40, 10, 70, 25]), np.array([30, 15, 5, 15])
    data, starts = read_byte_ranges(read_into, offsets, sizes, allocate_bytes)
    assert read_offsets == [10]
    for offset, size, start in zip(offsets, sizes, starts, strict=True):
        assert data[start : start + size].tolist() == list(range(offset, offset + size))
