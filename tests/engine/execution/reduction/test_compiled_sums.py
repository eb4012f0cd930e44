"""The compiled sums of uint16 frames equal NumPy's."""

import numpy as np
import pytest

from slabcut import open_dataset
from support.helpers import assert_bitwise_equal, capture_read_paths, create_sample, use_decode_loop, write_hdf5
from support.reduction_oracle import use_small_tiles


@pytest.mark.parametrize("factors", [(1, 2, 2), (3, 2, 2), (6, 1, 1), (1, 10, 70), (1, 1, 70)])
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_compiled_sum_equals_numpy(tmp_path, monkeypatch, factors, dtype):
    use_small_tiles(monkeypatch, 1400, 4096)
    values = create_sample((6, 10, 70), dtype, noise=True).copy()
    values[values == 65535], values[1, 3:5, 7] = 0, 65535
    bins = np.where(values == 65535, 0, values).reshape(
        6 // factors[0], factors[0], -1, factors[1], 70 // factors[2], factors[2]
    )
    path = write_hdf5(tmp_path / "in.h5", values, (1, 10, 70), fillvalue=65535)
    with use_decode_loop("compiled"), capture_read_paths() as paths, open_dataset(path) as view:
        assert_bitwise_equal(view.bin(factors, axes=[0, 1, 2], method="sum").read(), bins.sum((1, 3, 5), "u4"))
    assert "compiled sum" in paths
