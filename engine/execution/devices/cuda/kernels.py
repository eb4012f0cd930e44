"""Builds the tables of the kernels that decode chunks, and enqueues those kernels. Addresses are device addresses."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsInt, TypeAlias

import numpy as np

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices.cuda.array import DeviceArray
from slabcut.engine.execution.devices.cuda.device import CudaStreamContext
from slabcut.engine.execution.devices.cuda.errors import StreamVerificationError
from slabcut.engine.types import IntArray

DeferredCheck: TypeAlias = Callable[[], bool]
"""Returns True if the enqueued work succeeded. Valid only after `CudaStreamContext.synchronize`."""

MAX_WORD_BYTES = 16

_THREADS_PER_BLOCK = 256
_ITEMS_PER_THREAD = 16
_WARP_SIZE, _CONCURRENT_WARP_COUNT = 32, 512
_MAX_GRID_BLOCKS = 2**16 - 1  # CUDA's limit on the y of a grid, and enough to fill any GPU
_ADLER_MODULUS, _FLETCHER_MODULUS = 65521, 65535
_VALIDATOR_NAMES = {Codec.LZ4: "validate_lz4", Codec.ZLIB: "validate_deflate", Codec.ZSTD: "validate_zstd"}


def verify_checks(stream_context: CudaStreamContext, checks: list[DeferredCheck]) -> None:
    """Wait for the enqueued work, and raise `StreamVerificationError` if one of `checks` fails."""
    stream_context.synchronize()
    if not all(check() for check in checks):
        raise StreamVerificationError


def create_table(*columns: Any) -> IntArray:
    """Return an int64 table of `columns`. The first is an array; each other is an array or one value for all rows."""
    table = np.empty((len(columns[0]), len(columns)), np.int64)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


def copy_arrays(stream_context: CudaStreamContext, pairs: Iterable[tuple[DeviceArray, DeviceArray]]) -> None:
    """Enqueue one kernel that copies each (source, target) of `pairs`. Source axes of length 1 are broadcast."""
    descriptors = [_create_copy_descriptor(source, target) for source, target in pairs]
    column_count = max(map(len, descriptors))
    _launch_copy(
        stream_context,
        np.array([descriptor + [0] * (column_count - len(descriptor)) for descriptor in descriptors], np.int64),
    )


def copy_indexed(
    stream_context: CudaStreamContext,
    source: DeviceArray,
    source_indices: Sequence[IntArray],
    target: DeviceArray,
    target_indices: Sequence[IntArray],
) -> None:
    """Enqueue `target[np.ix_(*target_indices)] = source[np.ix_(*source_indices)]`."""
    word_bytes = math.gcd(8, source.itemsize)
    word_offsets = np.arange(0, source.itemsize, word_bytes)
    axes = zip(source_indices, source.strides, target_indices, target.strides, strict=True)
    tables = [create_table(word_offsets, word_offsets)]
    tables += [create_table(sources * step, targets * stride) for sources, step, targets, stride in axes][::-1]
    row = [source.address, target.address, word_bytes, word_count := math.prod(map(len, tables))]
    row += [field for table in tables for field in (len(table), stream_context.upload_array(table))]
    _launch_over_table(stream_context, "copy_indexed", np.array([row], np.int64), word_count)


def copy_to_offsets(
    stream_context: CudaStreamContext, source: DeviceArray, target: DeviceArray, offsets: IntArray
) -> None:
    """Enqueue copies of `source` to `target` shifted by each of the byte `offsets`, multiples of `MAX_WORD_BYTES`."""
    table = np.tile(np.array(_create_copy_descriptor(source, target), np.int64), (len(offsets), 1))
    table[:, 1] += offsets
    _launch_copy(stream_context, table)


def copy_bytes(stream_context: CudaStreamContext, sources: IntArray, targets: IntArray, sizes: IntArray) -> None:
    """Enqueue the copy of `sizes[i]` bytes from the device address `sources[i]` to `targets[i]`, for each i."""
    _launch_copy(stream_context, create_table(sources, targets, 1, sizes, sizes, 1, 1))


def unshuffle_blocks(
    stream_context: CudaStreamContext,
    sources: IntArray,
    targets: IntArray,
    lengths: IntArray | int,
    itemsizes: IntArray | int,
    is_bitwise: Any,
) -> None:
    """Enqueue the unshuffle of blocks of `lengths` bytes from the device addresses `sources` to `targets`.

    Their elements of `itemsizes` bytes are bitshuffled where `is_bitwise` is set, and otherwise byte-shuffled.
    """
    table = create_table(sources, targets, lengths, itemsizes, is_bitwise)
    _launch_over_table(stream_context, "unshuffle_blocks", table, table[:, 2].max())


def enqueue_adler32_check(
    stream_context: CudaStreamContext, addresses: IntArray, lengths: IntArray, checksum_addresses: IntArray
) -> DeferredCheck:
    """Compare the Adler-32 of `lengths` bytes at `addresses` with the zlib trailers at `checksum_addresses`.

    The returned function, valid once the stream is synchronized, returns True if all match.
    """
    simple_sum, weighted_sum, expected = _compute_checksum_sums(
        stream_context, "adler_sums", addresses, lengths, checksum_addresses
    )

    def is_valid() -> bool:
        """Return True if every Adler-32 equals its stored checksum. The stream must have been synchronized."""
        actual = (weighted_sum + lengths) % _ADLER_MODULUS << 16 | (simple_sum + 1) % _ADLER_MODULUS
        return bool((actual == expected.astype(np.uint32).byteswap()).all())

    return is_valid


def enqueue_fletcher32_check(
    stream_context: CudaStreamContext, addresses: IntArray, lengths: IntArray | int
) -> DeferredCheck:
    """Compare the Fletcher32 of `lengths` bytes at `addresses` with the checksums that follow those bytes.

    The returned function, valid once the stream is synchronized, returns True if all match.
    """
    simple_sum, weighted_sum, expected = _compute_checksum_sums(
        stream_context, "fletcher_sums", addresses, lengths, addresses + lengths
    )

    def is_valid() -> bool:
        """Return True if every Fletcher32 equals its stored checksum. The stream must have been synchronized."""
        # HDF5 writes a multiple of the modulus as the modulus itself, unless all the data is 0.
        low, high = (
            np.where(simple_sum, (total - 1) % _FLETCHER_MODULUS + 1, 0) for total in (simple_sum, weighted_sum)
        )
        return bool(((high << 16 | low) == expected).all())

    return is_valid


def enqueue_stream_check(
    stream_context: CudaStreamContext, codec: Codec, addresses: IntArray, sizes: IntArray, lengths: IntArray
) -> DeferredCheck:
    """Check that each bare `codec` stream of `sizes` bytes at `addresses` decompresses to exactly `lengths` bytes.

    The returned function, valid once the stream is synchronized, returns True if all do.
    """
    table = create_table(addresses, sizes, lengths, 0)
    address = stream_context.upload_array(table)
    # Streams in one warp wait for each other, so they share one only when there are too few warps.
    # Deflate and Zstandard never do, since each stream needs the shared memory of a thread block.
    thread_count = min(_WARP_SIZE, -(-len(table) // _CONCURRENT_WARP_COUNT)) if codec is Codec.LZ4 else 1
    grid = (-(-len(table) // thread_count), 1)
    stream_context.extend_timeout(int(lengths.max()))
    stream_context.launch_kernel(_VALIDATOR_NAMES[codec], grid, thread_count, address, *table.shape)
    first_row = stream_context.download_bytes(address, table[0].nbytes).view(np.int64)
    return lambda: not first_row[3]


def _compute_checksum_sums(
    stream_context: CudaStreamContext,
    kernel_name: str,
    addresses: IntArray,
    lengths: IntArray | int,
    checksum_addresses: IntArray,
) -> IntArray:
    """Enqueue a checksum kernel. Return simple sums, weighted sums and stored checksums, valid once synchronized."""
    table = create_table(addresses, lengths, checksum_addresses, 0, 0, 0)
    # Each thread gets 16 times the default share, since it ends with two atomic additions.
    address = _launch_over_table(stream_context, kernel_name, table, table[:, 1].max() // 16)
    return stream_context.download_bytes(address, table.nbytes).view(np.int64).reshape(table.shape).T[3:]


def _launch_copy(stream_context: CudaStreamContext, table: IntArray) -> None:
    """Upload `table`, which has one copy descriptor per row, and enqueue the kernel `copy_strided` on it."""
    _launch_over_table(stream_context, "copy_strided", table, table[:, 3].max())


def _launch_over_table(
    stream_context: CudaStreamContext, kernel_name: str, table: IntArray, max_item_count: SupportsInt
) -> int:
    """Upload `table` and return its address, after enqueuing `kernel_name` on its rows.

    The grid is sized for rows of up to `max_item_count` items.
    """
    grid_height = min(len(table), _MAX_GRID_BLOCKS)
    grid_width = max(
        1, min(int(max_item_count) // (_THREADS_PER_BLOCK * _ITEMS_PER_THREAD), _MAX_GRID_BLOCKS // grid_height)
    )
    address = stream_context.upload_array(table)
    stream_context.launch_kernel(kernel_name, (grid_width, grid_height), _THREADS_PER_BLOCK, address, *table.shape)
    return address


def _create_copy_descriptor(source: DeviceArray, target: DeviceArray) -> list[int]:
    """Return the table row of `copy_strided` that copies `source` to `target`, with merged axes and wide words."""
    source_strides = (stride if extent > 1 else 0 for extent, stride in zip(source.shape, source.strides, strict=True))
    non_unit_axes = [axis for axis in zip(target.shape, source_strides, target.strides, strict=True) if axis[0] > 1]
    axes = [(target.itemsize, 1, 1)]
    # In the target's order, so that adjacent threads write to adjacent addresses.
    for extent, source_stride, target_stride in sorted(non_unit_axes, key=lambda axis: abs(axis[2])):
        inner_extent, inner_source_stride, inner_target_stride = axes[-1]
        if (source_stride, target_stride) == (inner_extent * inner_source_stride, inner_extent * inner_target_stride):
            axes[-1] = (inner_extent * extent, inner_source_stride, inner_target_stride)
        else:
            axes.append((extent, source_stride, target_stride))
    run_bytes, outer_axes = axes[0][0], axes[1:]
    word_bytes = math.gcd(
        MAX_WORD_BYTES,
        run_bytes,
        source.address,
        target.address,
        *(axis_stride for axis in outer_axes for axis_stride in axis[1:]),
    )
    axes = [(run_bytes // word_bytes, word_bytes, word_bytes), *outer_axes] if run_bytes > word_bytes else outer_axes
    return [source.address, target.address, word_bytes, math.prod(axis[0] for axis in axes), *itertools.chain(*axes)]
