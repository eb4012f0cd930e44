"""The projection of a selection onto chunks, against zarr's indexers and NumPy, and its division into batches."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.core.indexing import SliceDimIndexer

from slabcut.engine.indexing.chunk_grid import ReadPlan
from slabcut.engine.indexing.projection import find_chunk_runs, iter_chunk_projections
from slabcut.engine.types import to_slice


def create_plan(grid_shape):
    return ReadPlan(tuple(map(range, grid_shape)), (1,) * len(grid_shape))


@pytest.mark.parametrize("chunk_extent", [1, 2, 3, 4, 6, 7, 30, 40])
def test_projection_equals_zarr(chunk_extent):
    chunk_positions, out_positions = range(chunk_extent), range(30)
    for indices in (range(start, stop, step) for stop in (9, 28, 30) for start in range(9) for step in range(1, 14)):
        expected = [
            (item.dim_chunk_ix, chunk_positions[item.dim_chunk_sel], out_positions[item.dim_out_sel])
            for item in SliceDimIndexer(to_slice(indices), 30, chunk_extent)
        ]
        actual = [
            (chunk_index, chunk_positions[chunk_slice], out_positions[: len(indices)][out_slice])
            for (chunk_index,), (chunk_slice,), (out_slice,) in iter_chunk_projections((indices,), (chunk_extent,))
        ]
        assert actual == expected
        plan = ReadPlan((indices,), (chunk_extent,))
        assert plan.chunk_count == len(expected)
        for chunks_per_batch in (1, 3, 100):
            chunk_coords = np.concatenate(
                [batch.compute_chunk_coords() for batch in plan.iter_batches(chunks_per_batch)]
            )
            assert chunk_coords[:, 0].tolist() == [chunk_index for chunk_index, _, _ in expected]


@pytest.mark.parametrize(("step", "chunk_extent"), [(1, 1), (1, 8), (2, 8), (8, 8), (24, 8)])
def test_periodic_selection_has_at_most_three_runs(step, chunk_extent):
    assert len(find_chunk_runs(range(3, 10**12 + 5, step), chunk_extent)) <= 3


@settings(max_examples=200)
@given(data=st.data(), chunk_shape=st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple))
def test_batch_copies_equal_numpy(data, chunk_shape):
    shape = tuple(4 * extent for extent in chunk_shape)
    values = np.arange(math.prod(shape)).reshape(shape)
    starts = [data.draw(st.integers(0, extent - 1)) for extent in shape]
    selection = tuple(
        range(start, data.draw(st.integers(start + 1, extent)), data.draw(st.integers(1, 7)))
        for start, extent in zip(starts, shape, strict=True)
    )
    actual = np.full(tuple(map(len, selection)), -1)
    for batch in ReadPlan(selection, chunk_shape).iter_batches(data.draw(st.integers(1, 20))):
        offsets = batch.compute_chunk_coords() * chunk_shape
        decoded = np.stack([values[tuple(map(slice, offset, offset + chunk_shape))] for offset in offsets])
        for source, target in batch.iter_copy_pairs(decoded, actual[batch.out_selection]):
            target[...] = source
    np.testing.assert_array_equal(actual, values[tuple(map(to_slice, selection))])


@given(
    grid_shape=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    thread_count=st.integers(1, 40),
    round_count=st.integers(1, 4),
    max_batch_size=st.integers(1, 3000),
)
def test_batches_contain_each_chunk_once_within_size_limit(grid_shape, thread_count, round_count, max_batch_size):
    plan, visit_counts = create_plan(grid_shape), np.zeros(grid_shape, int)
    for batch in plan.iter_batches(plan.compute_batch_size(thread_count, round_count, max_batch_size)):
        assert visit_counts[batch.out_selection].size <= max_batch_size
        visit_counts[batch.out_selection] += 1
    assert (visit_counts == 1).all()


@pytest.mark.parametrize("grid_shape", [(60,), (16, 8, 11), (4, 9, 9), (5, 7), (3, 100)])
@pytest.mark.parametrize("thread_count", [2, 4, 7, 16])
def test_single_round_has_at_most_one_batch_per_thread(grid_shape, thread_count):
    plan = create_plan(grid_shape)
    batches = list(plan.iter_batches(plan.compute_batch_size(thread_count, 1, math.prod(grid_shape))))
    assert thread_count / 2 <= len(batches) <= thread_count
