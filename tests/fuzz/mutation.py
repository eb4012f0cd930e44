"""Checks that a damaged chunk decodes to an error or to h5py's values, within bounded memory.

The property tests call `check_mutated_chunk`. With atheris installed, `PYTHONPATH=tests python tests/fuzz/mutation.py
-max_total_time=600` fuzzes it.
"""

import contextlib
import importlib
import sys
import tracemalloc
from functools import cache

import h5py
import numpy as np

from support.helpers import FAST_PIPELINES, create_filtered_dataset, create_sample

# (elements per chunk, chunks per batch). Each pair exercises a different decode loop.
BATCH_SHAPES = [(203, 1), (203, 9), (20_011, 2)]
MEMORY_OVERHEAD_BYTES = 2**17

# imagecodecs loads a codec on first access, which must not count toward the decoder's memory.
for codec in ("bitshuffle", "blosc", "blosc2", "deflate", "h5checksum", "lz4", "lzf", "zstd"):
    importlib.import_module(f"imagecodecs._{codec}")


@cache
def create_valid_chunk(pipeline, element_count):
    """Return an in-memory file with one chunk of `element_count` elements, the encoded chunk, and its values."""
    file = h5py.File.in_memory(rdcc_nbytes=0)
    dataset = create_filtered_dataset(file, "data", (element_count,), "u2", (element_count,), FAST_PIPELINES[pipeline])
    dataset[...] = values = create_sample(element_count) // 5
    return file, dataset.id.read_direct_chunk((0,))[1], values


def check_mutated_chunk(pipeline, element_count, chunk_count, chunk, byte_range=slice(None)):
    """Decode `byte_range` of a batch of `chunk_count` chunks: `chunk`, then valid ones.

    Assert the bounds on streams and memory and the decoded values. Return True if `chunk` was accepted.
    """
    from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
    from slabcut.engine.codecs.pipeline import parse_pipeline
    from slabcut.engine.codecs.raw_streams import UnsupportedStreamError, split_raw_streams
    from slabcut.engine.execution.devices.cpu.decode import DecodeResources, decode_chunks
    from slabcut.engine.formats.hdf5.properties import read_dataset_filters
    from slabcut.engine.runtime.buffer_pool import ScratchBuffers

    file, valid_chunk, values = create_valid_chunk(pipeline, element_count)
    sizes = np.array([len(chunk), *[len(valid_chunk)] * (chunk_count - 1)])
    byte_range = range(values.nbytes)[byte_range]
    data = np.frombuffer(bytearray(chunk + valid_chunk * (chunk_count - 1)), "u1")
    out = np.zeros((chunk_count, values.nbytes), "u1")
    codec_pipeline = parse_pipeline(read_dataset_filters(file["data"]), values.nbytes)
    encoded = EncodedChunks(codec_pipeline, data, sizes.cumsum() - sizes, sizes)
    with contextlib.suppress(UnsupportedStreamError):  # the GPU does not validate these streams
        streams = split_raw_streams(encoded, byte_range).streams
        assert (streams["encoded_offset"] >= encoded.starts[streams["chunk_index"]]).all()
        assert (streams["encoded_offset"] + streams["encoded_bytes"] <= sizes.cumsum()[streams["chunk_index"]]).all()
        assert (streams["decoded_offset"] + streams["decoded_bytes"] <= encoded.pipeline.decompressed_bytes).all()
    tracemalloc.start()
    try:
        decode_chunks(encoded, byte_range, out, DecodeResources(ScratchBuffers()))
    except ChunkDecodeError as error:
        failed_chunk_index = error.chunk_index
    else:
        failed_chunk_index = None
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # Buffers of the declared size, and tables of 56 bytes a block for blocks of 16 bytes or more.
    assert peak_bytes <= MEMORY_OVERHEAD_BYTES + 20 * out.size + 20 * data.size
    if failed_chunk_index is not None:
        assert failed_chunk_index == 0
        return False
    assert (out[1:, byte_range] == values.view("u1")[byte_range]).all()
    if (
        len(byte_range) == values.nbytes
    ):  # h5py's plugins do not validate lengths, so they get only fully decoded chunks
        file["data"].id.write_direct_chunk((0,), b"?")  # libhdf5 would not update an index entry of equal size
        file["data"].id.write_direct_chunk((0,), chunk)
        assert out[0].tobytes() == file["data"][...].tobytes()
    return True


def fuzz_decoder(fuzz_input):
    """Use `fuzz_input` to select a pipeline and batch shape, overwrite bytes of the chunk and truncate it."""
    if len(fuzz_input) < 6:
        return
    pipeline = list(FAST_PIPELINES)[fuzz_input[0] % len(FAST_PIPELINES)]
    element_count, chunk_count = BATCH_SHAPES[fuzz_input[1] % len(BATCH_SHAPES)]
    chunk = bytearray(create_valid_chunk(pipeline, element_count)[1])
    for high_byte, low_byte, value in zip(fuzz_input[6::3], fuzz_input[7::3], fuzz_input[8::3], strict=False):
        chunk[(high_byte * 256 + low_byte) % len(chunk)] = value
    truncated_bytes = int.from_bytes(fuzz_input[2:4]) % len(chunk)
    byte_range = (
        slice(fuzz_input[4] % 100 * element_count // 100, -1 - fuzz_input[5] % 100 * element_count // 100)
        if fuzz_input[5] % 2
        else slice(None)
    )
    check_mutated_chunk(pipeline, element_count, chunk_count, bytes(chunk[: len(chunk) - truncated_bytes]), byte_range)


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["slabcut.engine.codecs", "slabcut.engine.execution.devices.cpu.decode"]):
        check_mutated_chunk("lz4", 203, 1, create_valid_chunk("lz4", 203)[1])
    atheris.Setup(sys.argv, fuzz_decoder)
    atheris.Fuzz()
