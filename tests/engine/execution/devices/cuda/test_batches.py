"""Batches that stay on the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from slabcut.engine import open_dataset
from support.helpers import assert_bitwise_equal, create_sample, write_hdf5


@pytest.fixture
def sliceable_arrays(gpu, request, monkeypatch):
    """Let fake CuPy arrays be sliced. A slice is an object whose `get` downloads those rows."""
    if "fake_cuda" in request.fixturenames:

        def slice_rows(array, part):
            return SimpleNamespace(get=lambda: array.get()[part])

        monkeypatch.setattr(request.getfixturevalue("fake_cuda").cupy.ndarray, "__getitem__", slice_rows, raising=False)


@pytest.mark.parametrize("size", [4, 8, 11])
def test_device_batches_equal_numpy(sliceable_arrays, tmp_path, set_config, size):
    values = create_sample((30, 16, 16))
    set_config(block_bytes=1)
    with open_dataset(write_hdf5(tmp_path / "a.h5", values, (8, 16, 16), compression="gzip"), device="cuda") as view:
        actual = list(view.batches(size, to="cuda"))
    assert not any(isinstance(batch, np.ndarray) for batch in actual)
    for start, batch in zip(range(0, 30, size), actual, strict=True):
        assert_bitwise_equal(batch.get(), values[start : start + size])
