"""Byte shuffle and bitshuffle on the CPU."""

from collections.abc import Sequence

import imagecodecs
import numpy as np

from slabcut.engine.codecs.native import bindings
from slabcut.engine.types import ByteArray


def shuffle_bytes(input_chunks: Sequence[ByteArray] | ByteArray, itemsize: int) -> ByteArray:
    """Return the byte shuffle of each of the equally sized `input_chunks`, for elements of `itemsize` bytes."""
    chunks = np.asarray(input_chunks)
    element_count = chunks.shape[1] // itemsize
    shuffled_bytes, out = element_count * itemsize, np.empty(chunks.shape, np.uint8)
    out[:, shuffled_bytes:] = chunks[:, shuffled_bytes:]
    planes = out[:, :shuffled_bytes].reshape(len(chunks), itemsize, element_count)
    if itemsize not in (2, 4, 8):
        planes[...] = chunks[:, :shuffled_bytes].reshape(len(chunks), element_count, itemsize).transpose(0, 2, 1)
        return out
    # NumPy narrows words with SIMD, but copies strided bytes one at a time. Byte j is the low byte of a word at j.
    for byte_index in range(itemsize if element_count else 0):
        words = chunks[:, byte_index : byte_index + shuffled_bytes - itemsize].view(f"<u{itemsize}")
        planes[:, byte_index, :-1] = words
        planes[:, byte_index, -1] = chunks[:, byte_index + shuffled_bytes - itemsize]
    return out


def unshuffle_bytes(chunks: ByteArray, itemsize: int, out: ByteArray) -> None:
    """Reverse the byte shuffle of each row of `chunks` into `out`, for elements of `itemsize` bytes."""
    if bindings.try_unshuffle_bytes(chunks, itemsize, out):
        return
    element_count = chunks.shape[1] // itemsize
    shuffled_bytes = element_count * itemsize
    out[:, shuffled_bytes:] = chunks[:, shuffled_bytes:]
    for byte_index in range(itemsize):
        start = byte_index * element_count
        out[:, byte_index:shuffled_bytes:itemsize] = chunks[:, start : start + element_count]


def unshuffle_bits(data: ByteArray, itemsize: int, out: ByteArray, block_bytes: int) -> None:
    """Reverse the bitshuffle of `data` into `out`, for elements of `itemsize` bytes in blocks of `block_bytes`.

    The full blocks may be followed by one shorter block and up to 7 unshuffled elements.
    """
    imagecodecs.bitshuffle_decode(data.data, itemsize=itemsize, blocksize=block_bytes // itemsize, out=out.data)
