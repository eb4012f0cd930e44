"""A source's pixel size without coordinates becomes coordinates in an export."""

import json

import h5py
import numpy as np
import tifffile

from slabcut.engine import open_dataset


def read_dimension_scales(path):
    with h5py.File(path) as file:
        return [axis[0][()].tolist() for axis in file["data"].dims]


def test_eiger_pixel_size_is_exported(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["entry/data/data_000001"] = np.zeros((2, 4, 4), "u2")
        detector = file.create_group("entry/instrument/detector")
        detector["bit_depth_image"] = 16
        for name in "xy":
            detector.create_dataset(f"{name}_pixel_size", data=75e-6).attrs["units"] = "m"
    with open_dataset(tmp_path / "in.h5") as view:
        for name in ("out.h5", "out.ome.tif"):
            view[:, ::2, 2:].export(tmp_path / name)
    assert read_dimension_scales(tmp_path / "out.h5")[1:] == [[0, 150], [150, 225]]
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as tiff:
        assert 'PhysicalSizeY="150.0"' in tiff.ome_metadata


def test_ilastik_resolution_is_exported(tmp_path):
    tags = {"axes": [{"key": "y", "resolution": 0.5}, {"key": "x", "resolution": 2}]}
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (3, 3), "u1").attrs["axistags"] = json.dumps(tags)
    with open_dataset(tmp_path / "in.h5") as view:
        view[::2, ::-2].export(tmp_path / "out.h5")
    assert read_dimension_scales(tmp_path / "out.h5") == [[0, 1], [4, 0]]
