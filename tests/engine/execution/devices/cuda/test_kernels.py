"""Each kernel on its own, against NumPy and zlib."""

import itertools
import zlib

import h5py
import imagecodecs
import lz4.block
import numpy as np
import pytest

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.execution.devices.cuda import kernels
from slabcut.engine.execution.devices.cuda.array import DeviceArray, compute_c_strides
from slabcut.engine.execution.devices.cuda.result import upload_array
from support.helpers import FLETCHER32, create_sample, write_hdf5


def download_bytes(stream_context, address, size):
    pinned = stream_context.download_bytes(address, size)
    stream_context.synchronize()
    return pinned.tobytes()


@pytest.mark.parametrize("element", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize("count", [8, 1000, 40_000])
def test_unshuffle_equals_numpy(gpu, element, count):
    elements, tail = create_sample((count, element), "u1", noise=True), b"xy"[: element - 1]
    by_bytes = elements.T
    by_bits = np.packbits(np.unpackbits(elements, axis=1, bitorder="little").T, axis=1, bitorder="little")
    with gpu.acquire_stream_context() as stream_context:
        size = elements.size + len(tail)
        sources = np.array(
            [stream_context.upload_array(np.frombuffer(data.tobytes() + tail, "u1")) for data in (by_bytes, by_bits)]
        )
        targets = stream_context.allocate_device(2 * size) + np.array([0, size])
        kernels.unshuffle_blocks(stream_context, sources, targets, size, element, [False, True])
        assert download_bytes(stream_context, int(targets[0]), 2 * size) == 2 * (elements.tobytes() + tail)


@pytest.mark.parametrize("dtype", ["u1", "f2", "S3", "f4", "c16"])
@pytest.mark.parametrize("index", [np.s_[:,], np.s_[1:, :, 1:], np.s_[::-2, 5::3, ::-1], np.s_[2, :, 16:48]])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_strided_copy_equals_numpy(gpu, dtype, index, is_transposed):
    values = create_sample((6, 40, 64), dtype, noise=True)
    order = range(values[index].ndim)[:: -1 if is_transposed else 1]
    expected = values[index].transpose(order)
    with gpu.acquire_stream_context() as stream_context:
        strides = compute_c_strides(expected.shape, expected.itemsize)
        target = DeviceArray(stream_context.allocate_device(expected.nbytes), expected.shape, strides, expected.dtype)
        kernels.copy_arrays(stream_context, [(upload_array(stream_context, values)[index].transpose(order), target)])
        assert download_bytes(stream_context, target.address, expected.nbytes) == expected.tobytes()


def test_table_may_exceed_the_grid_height(gpu):
    values = create_sample(70_000, "u1", noise=True)
    with gpu.acquire_stream_context() as stream_context:
        indices, target = np.arange(len(values)), stream_context.allocate_device(len(values))
        kernels.copy_bytes(
            stream_context, stream_context.upload_array(values) + indices, target + indices[::-1], np.ones_like(indices)
        )
        assert download_bytes(stream_context, target, len(values)) == values[::-1].tobytes()


@pytest.mark.parametrize("size", [1, 2, 255, 131_070, 1_000_001])
@pytest.mark.parametrize("fill", [0, 255, None])
def test_checksums_equal_zlib_and_libhdf5(gpu, tmp_path, size, fill):
    data = create_sample(size, "u1", noise=True) if fill is None else np.full(size, fill, "u1")
    with h5py.File(write_hdf5(tmp_path / "in.h5", data, (size,), [FLETCHER32])) as file:
        checksummed = file["data"].id.read_direct_chunk((0,))[1]
    valid_chunk = np.frombuffer(checksummed + zlib.adler32(data).to_bytes(4, "big"), "u1")
    corrupt_chunk_bytes = valid_chunk.copy()
    corrupt_chunk_bytes[size // 2] ^= 1
    with gpu.acquire_stream_context() as stream_context:
        checks = []
        for chunk in (valid_chunk, corrupt_chunk_bytes):
            address, length = np.array([stream_context.upload_array(chunk)]), np.array([size])
            checks.append(kernels.enqueue_fletcher32_check(stream_context, address, length))
            checks.append(kernels.enqueue_adler32_check(stream_context, address, length, address + size + 4))
        stream_context.synchronize()
        assert [check() for check in checks] == [True, True, False, False]


def decompress_deflate(stream, _length):
    decompressor = zlib.decompressobj(-15)
    data = decompressor.decompress(stream)
    return data if decompressor.eof else b""


CODECS = {
    Codec.LZ4: (lambda data, _: lz4.block.compress(data, store_size=False), lz4.block.decompress),
    Codec.ZLIB: (lambda data, level: zlib.compress(data, level)[2:-4], decompress_deflate),
    Codec.ZSTD: (imagecodecs.zstd_encode, lambda stream, length: imagecodecs.zstd_decode(stream, out=length)),
}


def is_valid_for_library(codec, stream, length):
    try:
        return len(CODECS[codec][1](stream, length)) == length
    except (lz4.block.LZ4BlockError, zlib.error, RuntimeError):
        return False


def validate_on_device(gpu, codec, streams, lengths):
    """Return whether the validator accepts each of `streams` for the decompressed size in `lengths`."""
    with gpu.acquire_stream_context() as stream_context:
        checks = []
        for stream, length in zip(streams, lengths, strict=True):
            row = stream_context.upload_array(np.frombuffer(stream, "u1")), len(stream), length
            checks.append(kernels.enqueue_stream_check(stream_context, codec, *np.array(row)[:, None]))
        stream_context.synchronize()
        return [check() for check in checks]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", ["zeros", "counts", "noise", "runs"])
def test_validators_accept_only_what_the_libraries_accept(gpu, codec, kind):
    random = np.random.default_rng(0)
    for length, level in [(1, 1), (13, 0), (270, 9), (3000, 1), (3000, 9), (140_000, 3)]:
        counts = {"zeros": 0, "counts": 2, "noise": 10**6, "runs": 50}[kind]
        data = random.poisson(counts, length).repeat(random.geometric(0.2, length) if kind == "runs" else 1)
        stream = bytes(CODECS[codec][0](data[:length].astype("u1"), level))
        assert validate_on_device(gpu, codec, [stream] * 3, range(length - 1, length + 2)) == [False, True, False]
        damaged_streams = [stream + b"\0", stream[:-1]]
        for position in random.integers([min(len(stream), 30), len(stream)], size=(10, 2)).flat:
            damaged_streams.append(damaged := bytearray(stream))
            damaged[position] ^= 1 << random.integers(8)
        verdicts = validate_on_device(gpu, codec, damaged_streams, [length] * len(damaged_streams))
        assert verdicts[:2] == [False, False]
        for damaged in itertools.compress(damaged_streams, verdicts):
            assert is_valid_for_library(codec, bytes(damaged), length)


@pytest.mark.parametrize(("empty_block_count", "expected"), [(10, True), (1000, False)])
def test_validators_refuse_streams_of_too_many_blocks(gpu, empty_block_count, expected):
    streams = {
        Codec.ZLIB: b"\0\0\0\xff\xff" * empty_block_count + zlib.compress(b"x")[2:-4],
        Codec.ZSTD: b"\x28\xb5\x2f\xfd\0\0" + bytes(3 * empty_block_count) + b"\x09\0\0x",
    }
    for codec, stream in streams.items():
        assert is_valid_for_library(codec, stream, 1)
        assert validate_on_device(gpu, codec, [stream], [1]) == [expected]
