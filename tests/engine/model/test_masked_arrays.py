"""`fill_masked` and the counts of reducers give NumPy's results for sparse, dense and broadcast masks."""

import numpy as np
import pytest

from slabcut.engine.model.masked_arrays import fill_masked
from slabcut.engine.model.reducers import create_reducer

SHAPE = (4, 80, 90)
MASK_SHAPES = [SHAPE, (80, 90), (4, 1, 90), (4, 80, 1), (1, 1, 1)]


@pytest.mark.parametrize("mask_shape", MASK_SHAPES)
@pytest.mark.parametrize("density", [0.02, 0.6])
@pytest.mark.parametrize("order", ["C", "F"])
def test_fill_masked_equals_numpy_where(mask_shape, density, order):
    rng = np.random.default_rng(0)
    values, mask = rng.random(SHAPE).astype(">f4", order=order), rng.random(mask_shape) < density
    expected = np.where(mask, -1, values)
    fill_masked(values, mask, -1)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("mask_shape", MASK_SHAPES)
@pytest.mark.parametrize("factors", [(4, 1, 1), (1, 80, 90), (2, 2, 3), SHAPE, (1, 1, 1)])
def test_sums_and_counts_skip_a_broadcast_mask(mask_shape, factors):
    rng = np.random.default_rng(0)
    values, mask = rng.integers(-128, 128, SHAPE, "i1"), np.broadcast_to(rng.random(mask_shape) < 0.3, SHAPE)
    accumulator = create_reducer("sum", values.dtype, int(np.prod(factors))).accumulate(values, mask, factors)
    bin_shape = [extent for size, factor in zip(SHAPE, factors, strict=True) for extent in (size // factor, factor)]
    np.testing.assert_array_equal(accumulator.valid_count, (~mask).reshape(bin_shape).sum((1, 3, 5)))
    np.testing.assert_array_equal(accumulator.value, np.where(mask, 0, values).reshape(bin_shape).sum((1, 3, 5)))
