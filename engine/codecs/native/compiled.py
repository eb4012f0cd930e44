"""The numba-compiled per-stream loops and sums, and the inverse bitshuffle for default 8 KiB blocks."""

from functools import partial

import numba
import numpy as np
from numba.extending import overload

from slabcut.engine.codecs.native import decode_loop, sum_kernels
from slabcut.engine.codecs.native.bit_transpose import compile_bit_unshuffler


@overload(decode_loop.unpack_length, inline="always")
def _overload_unpack_length(data, offset):  # type: ignore[no-untyped-def]
    """Return numba's implementation of `unpack_length`: a 1-tuple of the big-endian uint32 at `offset` of `data`.

    numba does not support `struct`.
    """
    return lambda data, offset: (
        data[offset] * 16777216 + data[offset + 1] * 65536 + data[offset + 2] * 256 + data[offset + 3],
    )


# Explicit signatures compile everything on import, during a large read, so that no later small read waits for it.
_FUNCTION_TYPE, _BYTES_TYPE, _INTEGERS_TYPE = map(
    numba.typeof, (decode_loop.C_FUNCTION(), memoryview(b""), np.empty(0, np.int64).data)
)
_compile_function = partial(numba.njit, nogil=True, cache=True)
find_block_edges = _compile_function((_BYTES_TYPE, _INTEGERS_TYPE, _INTEGERS_TYPE))(decode_loop.find_block_edges)
decode_streams = _compile_function((numba.int64[:, ::1], *[numba.intp] * 8, *[_FUNCTION_TYPE] * 4))(
    decode_loop.decode_streams
)
add_values = _compile_function("void(u2[::1], u2[::1], u4[::1])")(sum_kernels.add_values)
sum_rows = _compile_function("void(u2[:, ::1], u4[::1])")(sum_kernels.sum_rows)
sum_2x2_blocks = _compile_function("void(u2[:, ::1], u4[:, ::1])")(sum_kernels.sum_2x2_blocks)

_UNSHUFFLERS = {size: compile_bit_unshuffler(size) for size in (1, 2, 4, 8)}  # these keep the machine code alive
BIT_UNSHUFFLERS = {size: decode_loop.C_FUNCTION(function.address) for size, function in _UNSHUFFLERS.items()}
