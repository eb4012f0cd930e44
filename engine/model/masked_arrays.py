"""Applies Boolean masks to arrays."""

from typing import Any

import numpy as np

from slabcut.engine.types import Array


def undo_broadcast(values: Array) -> Array:
    """Return a view of `values` with length 1 on each axis along which it is broadcast."""
    return values[(*(slice(None if stride else 1) for stride in values.strides), ...)]


def fill_masked(values: Array, mask: Array, fill_value: Any) -> None:
    """Set `values` to `fill_value` where the Boolean `mask`, which broadcasts to them, is True."""
    np.copyto(values, values.dtype.type(fill_value), where=mask)
