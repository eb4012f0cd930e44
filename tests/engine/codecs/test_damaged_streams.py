"""A crop of a damaged chunk raises an error or returns the undamaged values, wherever h5py detects the damage."""

import contextlib
import struct

import h5py
import hdf5plugin
import lz4.block
import numpy as np
import pytest

from slabcut.engine import DamagedChunkError, SlabcutError, from_array, open_dataset
from support.helpers import (
    DECODE_LOOP_MODES,
    assert_bitwise_equal,
    create_filtered_dataset,
    create_sample,
    pack_frames,
    use_decode_loop,
)

VALUES = np.random.default_rng(0).poisson(3, (2, 256, 256)).astype("u2")
# h5py reports no such damage in Zstandard or LZF chunks, so it cannot be the oracle for those.
FILTERS = {
    "lz4": hdf5plugin.LZ4(),
    "lz4-blocks": hdf5plugin.LZ4(nbytes=100_000),
    "shuffle-lz4": {"shuffle": True, **hdf5plugin.LZ4()},
    "gzip": {"compression": "gzip"},
}


def iter_damaged_copies(chunk):
    """Yield copies of `chunk` with a flipped bit or a zeroed sector in its first third."""
    rng = np.random.default_rng(1)
    for trial in range(16):
        damaged, offset = bytearray(chunk), int(rng.integers(64, len(chunk) // 3))
        if trial % 2:
            damaged[offset] ^= 1 << int(rng.integers(8))
        else:
            damaged[offset : offset + 512] = bytes(512)
        yield bytes(damaged)


def replace_chunk(dataset, offset, chunk):
    dataset.id.write_direct_chunk(offset, b"?")  # libhdf5 would keep a cached chunk of the same size
    dataset.id.write_direct_chunk(offset, chunk)


@pytest.mark.usefixtures("read_mode")
@pytest.mark.parametrize("mode", DECODE_LOOP_MODES)
@pytest.mark.parametrize("name", FILTERS)
def test_crop_reports_damage_that_h5py_reports(name, mode):
    rejected_count = 0
    with h5py.File.in_memory(rdcc_nbytes=0) as file, use_decode_loop(mode):
        dataset = file.create_dataset("data", data=VALUES, chunks=(1, 256, 256), **FILTERS[name])
        for chunk in iter_damaged_copies(dataset.id.read_direct_chunk((1, 0, 0))[1]):
            replace_chunk(dataset, (1, 0, 0), chunk)
            try:
                dataset[1]
            except OSError:
                rejected_count += 1
                with pytest.raises(DamagedChunkError):
                    open_dataset(dataset)[:, :128].read()
    assert rejected_count


def test_crop_of_a_packed_frame_reports_damage():
    frame, rejected_count = VALUES[0], 0
    for block in iter_damaged_copies(lz4.block.compress(frame, store_size=False)):
        with contextlib.suppress(lz4.block.LZ4BlockError):
            if len(lz4.block.decompress(block, frame.nbytes)) == frame.nbytes:
                continue
        rejected_count += 1
        blob, _, sizes = pack_frames([frame], lambda _, block=block: struct.pack("<I", frame.nbytes) + block)
        with pytest.raises(SlabcutError):
            from_array(blob).inflate(frame.shape, "u2", chunk_sizes=sizes)[:, :128].read()
    assert rejected_count


@pytest.mark.usefixtures("batched_reads")
def test_damaged_length_before_the_crop_cannot_shift_it_to_other_blocks():
    values = np.repeat(np.arange(1, 9, dtype="u1"), 1000)
    with h5py.File.in_memory(rdcc_nbytes=0) as file:
        dataset = file.create_dataset("data", data=values, chunks=values.shape, **hdf5plugin.LZ4(nbytes=1000))
        chunk = bytearray(dataset.id.read_direct_chunk((0,))[1])
        (length,) = struct.unpack_from(">I", chunk, 12)
        struct.pack_into(">I", chunk, 12, 2 * length + 4)  # the first block now ends where the third begins
        for trailer in (b"", bytes(100)):
            replace_chunk(dataset, (0,), bytes(chunk) + trailer)
            with pytest.raises(DamagedChunkError):
                open_dataset(dataset)[3000:4000].read()


@pytest.mark.usefixtures("read_mode")
def test_bytes_after_the_last_block_are_ignored_as_in_h5py():
    with h5py.File.in_memory(rdcc_nbytes=0) as file:
        dataset = file.create_dataset("data", data=VALUES[0], chunks=(256, 256), **hdf5plugin.Bitshuffle())
        replace_chunk(dataset, (0, 0), dataset.id.read_direct_chunk((0, 0))[1] + bytes(9))
        assert_bitwise_equal(open_dataset(dataset)[100:120].read(), dataset[100:120])


@pytest.mark.usefixtures("read_mode")
@pytest.mark.parametrize("declared_block_size", [0, 16])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f8", "S100"])
def test_bitshuffle_block_size_zero_is_the_default(dtype, declared_block_size):
    values = create_sample((20_001,), dtype)
    with h5py.File.in_memory(rdcc_nbytes=0) as file:
        template = file.create_dataset("template", data=values, chunks=values.shape, **hdf5plugin.Bitshuffle())
        chunk = template.id.read_direct_chunk((0,))[1]
        dataset = create_filtered_dataset(
            file, "data", values.shape, dtype, values.shape, [(32008, (declared_block_size, 2))]
        )
        dataset.id.write_direct_chunk((0,), chunk[:8] + bytes(4) + chunk[12:])
        assert_bitwise_equal(dataset[...], values)
        assert_bitwise_equal(open_dataset(dataset).read(), values)
        assert_bitwise_equal(open_dataset(dataset)[9000:9100].read(), values[9000:9100])
