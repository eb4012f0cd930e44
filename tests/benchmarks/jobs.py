"""The selections and conversions that the benchmarks time, and an h5py script that saves one as a .npy file.

Usage: jobs.py WORKLOAD SOURCE JOB SHAPE OUTPUT
"""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import peer


class Conversion(NamedTuple):
    """One conversion, as a function of a view, as a function of an array, and as command-line flags."""

    convert_view: Callable
    convert_array: Callable
    flags: list


def get_selections(name, shape):
    """Return an index tuple with one entry per axis for each job, for the workload `name` of `shape`."""
    row_axis = len(shape) - (3 if name == "camera" else 2)
    height, width = shape[row_axis : row_axis + 2]
    full_slices, center = (slice(None),) * len(shape), np.s_[height // 4 : 3 * height // 4, width // 4 : 3 * width // 4]
    indices = {
        "whole": (),
        "crop": peer.CROPS.get(name) or (*full_slices[:row_axis], *center),
        "one frame": tuple(extent // 2 for extent in shape[:row_axis]),
        "plane across": (*full_slices[:row_axis], height // 3),
        "strided": (slice(None, None, 2), *full_slices[1:row_axis], slice(None, None, 4), slice(None, None, 4)),
        "pixel series": (*full_slices[:row_axis], height // 3, width // 3),
    }
    return {job: (*index, *full_slices[len(index) :]) for job, index in indices.items()}


def get_conversions(name, shape):
    """Return the `Conversion` for each job, for the workload `name` of `shape`."""
    column_axis, order = len(shape) - (2 if name == "camera" else 1), [*range(1, len(shape)), 0]
    pad_widths, end = (
        [(16, 16) if axis == column_axis else (0, 0) for axis in range(len(shape))],
        shape[column_axis] + 16,
    )
    return {
        "padded": Conversion(
            lambda view: view.slice(axes=column_axis, start=-16, end=end, out_of_bounds_policy="pad"),
            lambda values: np.pad(values, pad_widths),
            ["--axes", column_axis, "--start=-16", "--end", end, "--out-of-bounds", "pad"],
        ),
        "as float32": Conversion(
            lambda view: view.astype("f4", "clip"),
            lambda values: values.astype("f4", copy=False),
            ["--dtype", "float32", "--cast", "clip"],
        ),
        "clipped to uint8": Conversion(
            lambda view: view.astype("u1", "clip"),
            lambda values: np.clip(np.rint(values) if values.dtype.kind == "f" else values, 0, 255).astype("u1"),
            ["--dtype", "uint8", "--cast", "clip"],
        ),
        "transposed": Conversion(
            lambda view: view.transpose(order),
            lambda values: np.ascontiguousarray(values.transpose(order)),
            ["--transpose", ",".join(map(str, order))],
        ),
    }


def run_h5py_job(name, source, job, shape):
    """Return the result of the selection or conversion `job`, computed with h5py and NumPy."""
    if conversion := get_conversions(name, shape).get(job):
        return conversion.convert_array(peer.read(name, source, np.s_[:,]))
    return peer.read(name, source, get_selections(name, shape)[job])


if __name__ == "__main__":
    start_time = time.perf_counter()
    np.save(sys.argv[5], run_h5py_job(*sys.argv[1:4], json.loads(sys.argv[4])))
    print(time.perf_counter() - start_time)
