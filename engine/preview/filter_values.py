"""Decides whether a profile has exactly the values that a frame filter would compute."""

import math

import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.reducers import create_reducer
from slabcut.engine.preview.values import Curve, ValueTransform
from slabcut.engine.types import Array


def to_filter_values(curve: Curve, series: ArrayExpression, transform: ValueTransform, statistic: str) -> Array | None:
    """Return `curve`, the `statistic` of each frame of `series` under `transform`, as the values that a filter tests.

    Return None if they may differ. They are equal only for plain integers, whose sums do not depend on their order.
    """
    metadata, frame_size = series.source.metadata, math.prod(series.shape[1:])
    is_plain = series.dtype.kind in "biu" and not (metadata.scaling or metadata.physical_error)
    is_complete = len(curve.y) == series.shape[0] and not curve.unreadable_regions and frame_size > 0
    fits_float64 = frame_size * 256**series.dtype.itemsize <= 2**53
    if not (is_plain and is_complete and fits_float64) or transform.masks_negative_gaps or statistic == "std":
        return None
    dtype = create_reducer(statistic, series.dtype, frame_size).result_dtype
    return curve.y.astype(dtype) if dtype.kind == "f" or not np.isnan(curve.y).any() else curve.y
