"""The range check that lets a reduction skip the masks of a block."""

import numpy as np
import pytest

from slabcut.engine.model.validity import Validity


@pytest.mark.parametrize(
    ("validity", "values", "expected"),
    [
        (Validity(missing=(1e20,)), np.float32([1, 5]), True),
        (Validity(missing=(1e20,)), np.float32([1, 1e20]), False),
        (Validity(missing=(1e300,)), np.float32([1, 5]), True),
        (Validity(missing=(1e20,)), np.float32([1, np.nan, 5]), False),
        (Validity(missing=(0.1,)), np.array([0, 0.1, 1], ">f4"), False),
        (Validity(missing=(-1,), gaps=(65535,)), np.uint16([0, 65534]), True),
        (Validity(gaps=(3,)), np.uint16([0, 3, 9]), False),
        (Validity(minimum=0, maximum=9), np.int8([0, 9]), True),
        (Validity(minimum=0), np.int8([3, -1, 9]), False),
        (Validity(maximum=8), np.int8([3, 9, 1]), False),
    ],
)
def test_range_is_accepted_only_without_invalid_values(validity, values, expected):
    assert validity.accepts_range_of(values) == expected
    assert (validity.find_invalid(values) | np.isnan(values)).any() != expected
