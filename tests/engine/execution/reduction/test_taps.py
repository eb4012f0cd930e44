"""Resizing integers by matrix products gives the values of the element-wise path and of the oracle."""

import numpy as np
import pytest

from slabcut import from_array
from support.helpers import assert_bitwise_equal, capture_read_paths
from support.reduction_oracle import assert_matches, resize_masked


@pytest.mark.parametrize(
    ("dtype", "shape", "output_shape"),
    [
        ("u1", (2, 30, 40, 3), (2, 14, 14, 3)),
        ("u1", (2, 9, 11, 6), (3, 20, 27, 6)),
        (">i2", (3, 37, 41), (3, 17, 50)),
        ("u4", (23, 19), (9, 18)),
    ],
)
def test_matrix_products_equal_the_element_wise_sums(set_config, dtype, shape, output_shape):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min + 1, limits.max - 1, shape).astype(dtype)
    view = from_array(values).resize(output_shape, axes=tuple(range(len(shape))))
    set_config(min_matrix_resize_lines=2**60)
    expected = view.read()
    assert_matches(view, resize_masked(np.ma.array(values), output_shape, "linear"))
    set_config(min_matrix_resize_lines=1)
    with capture_read_paths() as read_paths:
        for index in (np.s_[:], np.s_[1:, 3:-2], np.s_[::-1, 1::3]):
            assert_bitwise_equal(view[index].read(), expected[index])
    assert "matrix resize" in read_paths
