"""The preview cache returns the same values as a direct read, within its memory budget."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import open_dataset
from slabcut.engine.execution import reader
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.runtime.context import ExecutionContext
from support.cut_strategies import MANY_EXAMPLES, VALUES, apply_operators, create_operator_strategy
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, write_hdf5


@pytest.fixture(scope="module")
def chunked_view(tmp_path_factory):
    with open_dataset(write_hdf5(tmp_path_factory.mktemp("cut") / "in.h5", VALUES, (2, 4, 3, 2), [DEFLATE])) as view:
        yield view


@MANY_EXAMPLES
@given(
    chains=st.lists(create_operator_strategy(max_size=4), max_size=4), budget_bytes=st.sampled_from([0, 4000, 10**6])
)
def test_cached_read_matches_direct_read_within_budget(chunked_view, chains, budget_bytes):
    cache = PreviewCache(budget_bytes)
    for operators in chains:
        view = apply_operators(chunked_view, operators)
        assert_bitwise_equal(cache.read(view.expression, ExecutionContext("cpu")), view.read())
        assert cache.nbytes <= budget_bytes


@pytest.mark.parametrize("step", [1, -1])
def test_chunks_larger_than_cache_are_cached_partially(tmp_path, monkeypatch, step):
    values, read_shapes, original_read = create_sample((64, 10, 10)), [], reader.read

    def record_read(expression, context):
        read_shapes.append(expression.shape)
        return original_read(expression, context)

    monkeypatch.setattr(reader, "read", record_read)
    cache = PreviewCache(values.nbytes)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (64, 5, 5), [DEFLATE])) as view:
        for frame_index in range(64)[::step]:
            assert_bitwise_equal(cache.read(view[frame_index].expression, ExecutionContext("cpu")), values[frame_index])
    assert read_shapes == [(16, 10, 10)] * 4


def test_only_requested_frame_of_uncompressed_chunks_is_cached(tmp_path):
    values = create_sample((64, 10, 10))
    cache = PreviewCache(values.nbytes)
    with open_dataset(write_hdf5(tmp_path / "in.h5", values, (64, 5, 5))) as view:
        assert_bitwise_equal(cache.read(view[7].expression, ExecutionContext("cpu")), values[7])
    assert cache.nbytes == values[7].nbytes
