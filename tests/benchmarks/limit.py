"""A lower bound for a read: the time for I/O, the bare codec and filling new memory, divided by the core count.

Each step runs on one core into a reused buffer. Unshuffling is counted as part of the filling, so it adds no time.
"""

import contextlib
import itertools
import time

import h5py
import imagecodecs
import numpy as np
import peer

from slabcut.engine.runtime.thread_pool import get_core_count

CODECS = {
    1: imagecodecs.deflate_decode,
    32000: imagecodecs.lzf_decode,
    32001: lambda stream, out: imagecodecs.blosc_decode(stream, out=out, numthreads=1),
    32004: imagecodecs.lz4h5_decode,
    32008: imagecodecs.lz4h5_decode,  # bitshuffle frames its LZ4 blocks in the same way
    32015: imagecodecs.zstd_decode,
    32026: lambda stream, out: imagecodecs.blosc2_decode(stream[int.from_bytes(stream[11:15]) :], numthreads=1),
}
BLOCK_BYTES = 2**21


def create_limit_timer(name, source, index):
    """Return a function that measures the lower bound for reading `index`, in seconds.

    Return None if no codec in `CODECS` decodes the stored chunks directly.
    """
    with h5py.File(source) as file:
        data = peer.get_frames(name, file)
        result_bytes = np.broadcast_to(np.zeros((), data.dtype), data.shape)[index].nbytes
        byte_ranges, decode = _get_byte_ranges(name, data, index, result_bytes)
        buffer = np.empty(int(np.prod(data.chunks or 1)) * data.dtype.itemsize, np.uint8).data
    stream = np.zeros(max(length for _, length in byte_ranges), np.uint8).data

    def measure_seconds():
        start_time = time.perf_counter()
        with open(source, "rb", buffering=0) as raw:
            for offset, length in byte_ranges:
                raw.seek(offset)
                raw.readinto(stream[:length])
                if decode and length != len(buffer):
                    decode(stream[:length], out=buffer)
        result = np.empty(result_bytes, np.uint8)
        result.fill(1)
        return (time.perf_counter() - start_time) / min(get_core_count(), len(byte_ranges))

    with contextlib.suppress(RuntimeError, ValueError):
        measure_seconds()
        return measure_seconds
    return None


def _get_byte_ranges(name, data, index, result_bytes):
    """Return the `(offset, length)` file ranges that reading `index` needs, and their decode function or None."""
    if name == "packed":
        start, frames = data.blob.id.get_offset(), np.atleast_1d(np.arange(data.shape[0])[index[0]])
        return [(start + int(data.offsets[i]), int(data.sizes[i])) for i in frames], imagecodecs.lz4_decode
    properties = data.id.get_create_plist()
    filters = [properties.get_filter(filter_index)[0] for filter_index in range(properties.get_nfilters())]
    if not filters:
        return [
            (offset, min(BLOCK_BYTES, result_bytes - offset)) for offset in range(0, result_bytes, BLOCK_BYTES)
        ], None
    stored_ranges = {}
    data.id.chunk_iter(lambda info: stored_ranges.__setitem__(info.chunk_offset, (info.byte_offset, info.size)))
    axis_offsets = [
        np.unique(np.arange(extent)[part] // chunk * chunk).tolist()
        for extent, part, chunk in zip(data.shape, index, data.chunks, strict=True)
    ]
    decode = next(filter(None, map(CODECS.get, filters)))
    return [stored_ranges[chunk_offset] for chunk_offset in itertools.product(*axis_offsets)], decode
