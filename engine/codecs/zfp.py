"""Decodes chunks of the ZFP filter, which stores the stream header in its filter values, after a version word.

The header is a magic number, 52 bits for the type and the extents, and the mode. With a 12-bit mode it ends on a byte
boundary, so a chunk can be appended to it. The longer mode of expert settings is left to libhdf5.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from slabcut.engine.types import ByteArray, DType, Shape

_MAGIC = int.from_bytes(b"zfp\5", "little")
_HEADER = struct.Struct("<3I")
_TYPES = ("i4", "i8", "f4", "f8")
_EXTENT_BITS = 48
_LONG_MODE = 0xFFF
_BLOCK_EXTENT = 4
_MAX_FIXED_BLOCK_BYTES = 256


class ZfpField(NamedTuple):
    """The shape and dtype of the array in each ZFP chunk."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        """The decoded size of one chunk."""
        return math.prod(self.shape) * self.dtype.itemsize


def parse_field(values: tuple[int, ...]) -> ZfpField | None:
    """Return the field that the filter `values` describe, or None unless they hold a header with a 12-bit mode."""
    if len(values) != 4 or values[1] != _MAGIC or values[3] >> 20 == _LONG_MODE:
        return None
    bits = values[2] | values[3] << 32
    rank = (bits >> 2 & 3) + 1
    extent_bits = _EXTENT_BITS // rank
    shape = tuple((bits >> 4 + axis * extent_bits) % 2**extent_bits + 1 for axis in reversed(range(rank)))
    return ZfpField(shape, np.dtype(_TYPES[bits & 3]))


def decompress_stream(stream: ByteArray, out: ByteArray, *values: int) -> ByteArray:
    """Decompress the headerless ZFP `stream` into `out`, using the header in the filter `values`, and return `out`."""
    import imagecodecs

    field = parse_field(values)
    assert field is not None
    # The library does not check for the end of its input, so pad it to the most that a damaged stream could consume.
    max_block_bytes = max(_MAX_FIXED_BLOCK_BYTES, _BLOCK_EXTENT ** len(field.shape) * (field.dtype.itemsize + 1))
    max_stream_bytes = math.prod(-(-extent // _BLOCK_EXTENT) for extent in field.shape) * max_block_bytes
    padded_stream = np.zeros(_HEADER.size + max(len(stream), max_stream_bytes) + 16, np.uint8)
    _HEADER.pack_into(padded_stream.data, 0, *values[1:])
    padded_stream[_HEADER.size : _HEADER.size + len(stream)] = stream
    imagecodecs.zfp_decode(padded_stream, out=out.view(field.dtype).reshape(field.shape), numthreads=1)
    return out
