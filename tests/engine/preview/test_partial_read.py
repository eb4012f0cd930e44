"""Partial reads return the readable values and locate the unreadable regions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import MissingDataError, from_array, open_dataset
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.preview.partial_read import find_unreadable_regions, read_partially
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import FLETCHER32, assert_bitwise_equal, corrupt_chunk, create_slice_strategy, write_hdf5

VALUES = 1000 + np.arange(40 * 60, dtype="u2").reshape(40, 60)


@pytest.fixture(scope="module")
def damaged_view_and_mask(tmp_path_factory):
    """A view with two corrupt chunks, and the mask of their elements."""
    path = write_hdf5(tmp_path_factory.mktemp("damaged") / "in.h5", VALUES, (7, 9), [FLETCHER32])
    unreadable_mask = np.zeros(VALUES.shape, bool)
    for row, column in ((7, 18), (35, 54)):
        corrupt_chunk(path, (row, column))
        unreadable_mask[row : row + 7, column : column + 9] = True
    with open_dataset(path) as view:
        yield view, unreadable_mask


@given(st.tuples(create_slice_strategy(40), create_slice_strategy(60)))
def test_unreadable_regions_match_damaged_chunks(damaged_view_and_mask, index):
    view, unreadable_mask = damaged_view_and_mask
    values, regions = read_partially(view[index].expression, PreviewCache(), ExecutionContext("cpu"))
    assert_bitwise_equal(values, np.where(unreadable_mask, 0, VALUES)[index])
    assert sum(len(rows) * len(columns) for (rows, columns), _ in regions) == unreadable_mask[index].sum()


def test_large_unreadable_range_is_located_with_few_reads():
    requested_slices = []

    def read_region(slices):
        requested_slices.append(slices)
        if slices[0].start < 71_234 and slices[0].stop > 20_001:
            raise MissingDataError("missing part")

    regions = find_unreadable_regions(from_array(np.empty(100_000, "u1")).expression, 1, read_region)
    assert sorted(index for region in regions for index in region.ranges[0]) == list(range(20_001, 71_234))
    assert len(requested_slices) < 1000
