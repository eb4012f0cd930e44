"""Outputs record the source indices that a list kept, and their coordinates follow the list."""

import h5py
import numpy as np
import pytest

from slabcut.engine import from_array, open_dataset
from support.helpers import assert_bitwise_equal, create_sample

VALUES = create_sample((12, 6, 8))
VIEW = from_array(VALUES, layout="FHW")
PADDING = {"axis_names": "F", "start": -1, "end": 3, "out_of_bounds_policy": "pad"}


@pytest.mark.parametrize(
    ("create_view", "expected"),
    [
        (lambda view: view[2:][[7, 1, 1, 2]][1:], [3, 3, 4]),
        (lambda view: view[[4, 5, 6]], [4, 5, 6]),
        (lambda view: view[[9, 1, 2, 7, 5]].bin(F=2), [9, 1, 2, 7]),
        (lambda view: view.bin(F=3)[[3, 0]].bin(H=2), [9, 10, 11, 0, 1, 2]),
        (lambda view: view[[9, 1, 2]].reduce("max", axis_names="F"), [9, 1, 2]),
        (lambda view: view[[9, 1, 2]].resize(F=2), [9, 1, 2]),
        (lambda view: view[[9, 4, 5]].slice(**PADDING), [-1, 9, 4, 5]),
    ],
)
def test_attribute_has_the_stored_indices(create_view, expected):
    assert create_view(VIEW).attrs["slabcut_indices_F"].tolist() == expected


def test_range_records_no_indices():
    assert not [key for key in VIEW[2:9:2].attrs if key.startswith("slabcut_indices")]


def test_long_list_is_recorded_as_text(tmp_path):
    view, indices = from_array(np.arange(30_000), layout="F"), np.random.default_rng(0).integers(0, 30_000, 20_000)
    view[indices].export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(view.select(F=file["data"].attrs["slabcut_indices_F"]).read(), indices)


@pytest.mark.parametrize("suffix", [".h5", ".zarr", ".ome.zarr", ".tif", ".ome.tif", ".npy"])
def test_uneven_list_of_a_calibrated_axis_is_exported(tmp_path, suffix):
    with h5py.File.in_memory() as file:
        dataset = file.create_dataset("data", data=VALUES)
        dataset.attrs["element_size_um"] = [2.0, 0.5, 0.5]
        view = open_dataset(dataset, layout="ZYX")[[9, 1, 2]]
        assert view.coords["Z"].tolist() == [18, 2, 4]
        assert "element_size_um" not in view.attrs
        view.export(tmp_path / f"out{suffix}", verify=True)
    with open_dataset(tmp_path / f"out{suffix}") as exported:
        assert_bitwise_equal(exported.read(), VALUES[[9, 1, 2]])
