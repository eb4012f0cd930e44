"""Decodes many bitshuffled blocks in one call, by wrapping them in a Blosc container.

This serves a process that has not loaded numba, where a call per block would cost more than decoding the block. A
container requires a length prefix before each block, which a bitshuffle chunk already has, in the other byte order.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slabcut.engine.codecs.blosc.blocks import (
    build_container,
    decode_with_blosc2,
)
from slabcut.engine.codecs.framing import (
    BLOCK_LENGTH,
    BLOSC_BITSHUFFLE,
    BLOSC_CODECS,
    BLOSC_HEADER,
    BLOSC_MAX_ITEMSIZE,
    BLOSC_UNSPLIT,
)
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Array, ByteArray

_CODEC_FLAGS: dict[int, int] = {codec: codec_id << 5 for codec_id, codec in BLOSC_CODECS.items()}
_MAX_CONTAINER_BYTES = 2**29


def try_decode_blocks(data: ByteArray, blocks: Array, out: ByteArray) -> bool:
    """Decode the stream table rows `blocks` from `data` into consecutive ranges of `out`.

    The rows must have the same codec and decoded size. Return False if Blosc cannot decode them.
    """
    _, codec, _, _, _, length, itemsize = blocks[0].tolist()
    sizes, starts = blocks["encoded_bytes"], blocks["encoded_offset"] - BLOCK_LENGTH.size
    begin, end = int(starts.min()), int((blocks["encoded_offset"] + sizes).max())
    if codec not in _CODEC_FLAGS or itemsize > BLOSC_MAX_ITEMSIZE or max(end - begin, len(out)) > _MAX_CONTAINER_BYTES:
        return False
    if np.count_nonzero((sizes == length) | (sizes == 0)):  # in Blosc these sizes mean a raw or an all-zero block
        return False
    header = BLOSC_HEADER.pack(2, 1, _CODEC_FLAGS[codec] | BLOSC_UNSPLIT | BLOSC_BITSHUFFLE, itemsize, 0, length, 0)
    container = build_container(header, data[begin:end], starts - begin, len(out))
    sliding_window_view(container[begin - end :], 4, writeable=True).view("<i4")[starts - begin, 0] = sizes
    try:
        decode_with_blosc2(container, out)
    except (ImportError, RuntimeError, ValueError):  # ImportError: imagecodecs was built without Blosc2
        return False
    record_read_path("Blosc loop")
    return True
