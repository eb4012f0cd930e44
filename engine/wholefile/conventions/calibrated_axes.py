"""Helpers for conventions that store the calibration of an array's axes in other objects."""

import numpy as np

from slabcut.engine.operators.result_axes import ResultAxis, compute_result_axes
from slabcut.engine.types import Array
from slabcut.engine.wholefile.plan import FilePlan


def list_output_axes(plan: FilePlan, path: str) -> list[ResultAxis] | None:
    """Return the axes of the array `path` by source axis number, as the cut leaves them, or None unless it is cut."""
    if not plan.is_written(path) or plan.entries[path].action != "cut":
        return None
    return compute_result_axes(plan.get_expression(path))


def read_output_coordinates(axis: ResultAxis) -> Array:
    """Return all coordinates of `axis`, which must have some."""
    return np.concatenate([np.empty(0, axis.dtype), *(values for _, values in axis.iter_coordinate_blocks())])
