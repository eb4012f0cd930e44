"""A profile replaces the scan of a filter only if it has the same values."""

import numpy as np
import pytest

from slabcut.engine import from_array
from slabcut.engine.operators.filtering import compute_frame_values
from slabcut.engine.preview.filter_values import to_filter_values
from slabcut.engine.preview.statistics import compute_profile
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext

VALUES = np.random.default_rng(0).integers(250, 256, (6, 7, 9))


def convert_profile(series, statistic):
    transform = ValueTransform.from_expression(series)
    curve = compute_profile(series, transform, ExecutionContext(), lambda _: None, statistic).means
    return to_filter_values(curve, series, transform, statistic)


@pytest.mark.parametrize("statistic", ["mean", "sum", "min", "max"])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "u4"])
@pytest.mark.parametrize("has_mask", [False, True])
def test_profile_of_integers_equals_filter_values(statistic, dtype, has_mask):
    view = from_array(VALUES.astype(dtype))
    series = (view.mask(np.eye(7, 9)) if has_mask else view).expression
    expected = compute_frame_values(series, statistic, 0, ExecutionContext())
    values = convert_profile(series, statistic)
    assert (values.tolist(), values.dtype.name) == (expected.tolist(), expected.dtype.name)


@pytest.mark.parametrize(("dtype", "statistic"), [("f4", "mean"), ("u8", "max"), ("u2", "std")])
def test_profile_that_may_round_differently_is_not_used(dtype, statistic):
    assert convert_profile(from_array(VALUES.astype(dtype)).expression, statistic) is None
