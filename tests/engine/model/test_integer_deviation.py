"""The standard deviation of small integers equals NumPy's, also where a formula in floats would cancel."""

import numpy as np
import pytest

from slabcut.engine import from_array


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2"])
@pytest.mark.parametrize("axes", [(0,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("distribution", ["both limits", "almost constant minimum", "almost constant maximum"])
def test_std_equals_numpy_at_the_limits_of_the_dtype(dtype, axes, distribution):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    pair = {"both limits": (low, high), "almost constant minimum": (low, low + 1)}.get(distribution, (high, high - 1))
    probability = 0.5 if distribution == "both limits" else 1e-4
    values = np.where(np.random.default_rng(0).random((3, 260, 260)) < probability, pair[1], pair[0]).astype(dtype)
    result = from_array(values).reduce("std", axes).read()
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, values.std(axes, "f8"), rtol=2e-7)
