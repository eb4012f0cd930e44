"""Strided copies, byte shuffles and stream tables, against NumPy and the codec libraries."""

import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine.codecs import shuffle
from slabcut.engine.codecs.framing import EncodedChunks, list_streams
from slabcut.engine.codecs.native import bindings, compiled
from slabcut.engine.codecs.pipeline import Codec, CodecPipeline
from slabcut.engine.codecs.streams import compress_stream
from slabcut.engine.runtime import copying
from slabcut.engine.runtime.buffer_pool import ScratchBuffers
from support.helpers import (
    DECODE_LOOP_MODES,
    DTYPES,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    use_decode_loop,
)

ENCODERS = {Codec.LZ4: imagecodecs.lz4_encode, Codec.ZLIB: imagecodecs.zlib_encode, Codec.ZSTD: imagecodecs.zstd_encode}


@given(data=st.data())
def test_copy_equals_assignment(set_config, data):
    set_config(min_optimized_copy_bytes=1)
    set_config(copy_aliasing_stride_bytes=data.draw(st.sampled_from([1, 1024])))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 9, 40]), max_size=4).map(tuple))
    values = np.asarray(create_sample(shape, data.draw(st.sampled_from(DTYPES)), noise=True))
    values = values[(*data.draw(create_index_strategy(shape)), ...)]
    order = data.draw(st.just(range(values.ndim)) | st.permutations(range(values.ndim)))
    target = np.zeros([values.shape[axis] for axis in order], values.dtype).transpose(np.argsort(order))
    copying.copy_array(values, target)
    assert_bitwise_equal(target, values)


@given(itemsize=st.sampled_from([2, 3, 4, 8, 16, 17, 255, 256, 300]), count=st.integers(1, 300), data=st.data())
def test_unshuffle_undoes_shuffle(itemsize, count, data):
    size = itemsize * count + data.draw(st.sampled_from([0, 1]))
    rows, out = create_sample((3, size), "u1", noise=True), np.zeros((3, size + 5), "u1")
    with use_decode_loop(data.draw(st.sampled_from(DECODE_LOOP_MODES))):
        shuffle.unshuffle_bytes(shuffle.shuffle_bytes(rows, itemsize), itemsize, out[:, :size])
    assert_bitwise_equal(out, np.pad(rows, [(0, 0), (0, 5)]))


@pytest.mark.parametrize("compiled", [None, compiled])
@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.parametrize(("length", "is_valid"), [(500, True), (499, False), (501, False)])
def test_stream_must_decode_to_exactly_its_row_size(codec, length, is_valid, compiled):
    rows = [create_sample(500, "u1") // 6, create_sample(length, "u1") // 5]
    streams = [ENCODERS[codec](row) for row in rows]
    sizes, out = np.array([len(stream) for stream in streams]), np.zeros((2, 600), "u1")
    data = np.frombuffer(b"".join(streams), "u1")
    encoded = EncodedChunks(CodecPipeline(500, codec=codec), data, sizes.cumsum() - sizes, sizes)
    target = bindings.DecodeBuffer(out[:, :500], range(500))
    assert bindings.try_decode_streams(encoded, list_streams(encoded), target, ScratchBuffers(), compiled) == is_valid
    assert not out[:, 500:].any()
    if is_valid:
        assert_bitwise_equal(out[:, :500], np.stack(rows))


@pytest.mark.parametrize("mode", ["interpreted", "without C functions"])
@pytest.mark.parametrize(
    ("codec", "decompress"), [(Codec.ZLIB, zlib.decompress), (Codec.ZSTD, imagecodecs.zstd_decode)]
)
def test_compressed_stream_is_independent_of_earlier_streams(mode, codec, decompress):
    inputs = [create_sample(size, "u1", noise=noise) for size in (300_000, 1, 700) for noise in (False, True)]
    with use_decode_loop(mode):
        for level in (0, 1, 4, 9, 12):
            streams = [compress_stream(codec, level, data) for data in inputs]
            assert [bytes(decompress(stream)) for stream in streams] == list(map(bytes, inputs))
            assert [compress_stream(codec, level, data) for data in inputs[::-1]] == streams[::-1]
