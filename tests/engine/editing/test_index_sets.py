"""Kept indices as runs, neighbors and brush edits, compared with Python sets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import from_array
from slabcut.engine.editing.cut import Cut
from slabcut.engine.editing.index_sets import IndexSet
from slabcut.engine.indexing.index_list import create_indices


@given(indices=st.lists(st.integers(0, 19), max_size=6), position=st.integers(0, 19))
def test_runs_and_neighbors_match_set(indices, position):
    index_set = IndexSet(create_indices(indices))
    assert [index for run in index_set.find_runs(0, 20, 50) for index in range(*run)] == sorted(set(indices))
    assert index_set.find_neighbor(position, 1) == min((index for index in indices if index > position), default=None)
    assert index_set.find_neighbor(position, -1) == max((index for index in indices if index < position), default=None)


@given(strokes=st.lists(st.tuples(st.integers(1, 16), st.integers(1, 4), st.booleans()), max_size=5))
def test_brush_strokes_match_set_operations(strokes):
    source = from_array(np.arange(20))
    cut, expected = Cut.from_metadata(source.expression.source.metadata).with_selection("~[19]"), set(range(19))
    for start, length, include in strokes:
        frames = range(start, min(start + length, 19))
        cut = cut.with_frames(0, cut.get_indices(0), frames, include=include)
        expected = expected | set(frames) if include else expected - set(frames)
    assert source.apply(cut.recipe).read().tolist() == sorted(expected)
