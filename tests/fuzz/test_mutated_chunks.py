"""Every length field in a chunk is validated before use."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.mutation import BATCH_SHAPES, check_mutated_chunk, create_valid_chunk
from support.helpers import DECODE_LOOP_MODES, FAST_PIPELINES, use_decode_loop


@pytest.fixture(params=FAST_PIPELINES)
def pipeline(request):
    """The name of a pipeline whose valid chunks are accepted by every decode loop."""
    for (element_count, chunk_count), mode in itertools.product(BATCH_SHAPES, DECODE_LOOP_MODES):
        chunk = create_valid_chunk(request.param, element_count)[1]
        with use_decode_loop(mode):
            assert check_mutated_chunk(request.param, element_count, chunk_count, chunk)
    return request.param


@settings(max_examples=2 * settings().max_examples)
@given(batch_shape=st.sampled_from(BATCH_SHAPES), data=st.data())
def test_mutated_chunk_raises_or_matches_h5py(pipeline, batch_shape, data):
    chunk = bytearray(create_valid_chunk(pipeline, batch_shape[0])[1])
    byte_indices = st.integers(0, min(40, len(chunk) - 1)) | st.integers(0, len(chunk) - 1)
    for byte_index, value in data.draw(st.lists(st.tuples(byte_indices, st.integers(0, 255)), max_size=3)):
        chunk[byte_index] = value
    truncated_size = data.draw(st.just(len(chunk)) | st.integers(1, len(chunk)))
    with use_decode_loop(data.draw(st.sampled_from(DECODE_LOOP_MODES))):
        byte_range = data.draw(st.sampled_from([slice(None), slice(50, 90)]))
        check_mutated_chunk(pipeline, *batch_shape, bytes(chunk[:truncated_size]), byte_range)


def test_truncated_chunk_is_rejected(pipeline):
    chunk = create_valid_chunk(pipeline, 203)[1]
    assert not any(check_mutated_chunk(pipeline, 203, 1, chunk[:size]) for size in range(0, len(chunk), 7))
