"""Type aliases, input limits, and helpers for index ranges."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
ByteArray: TypeAlias = NDArray[np.uint8]
IntArray: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Slices: TypeAlias = tuple[slice, ...]
Selection: TypeAlias = tuple[range, ...]
"""The selected indices on each axis of a source. Each range is in bounds, ascending and not empty."""

MAX_RANK = 32
MAX_EXTENT = 2**62
MAX_CHUNK_BYTES = 2**32 - 1  # HDF5's limit before format 2.0
MAX_RECIPE_BYTES = 16 * 2**20
MAX_RECIPE_STEPS = 200


def to_slice(indices: range) -> slice:
    """Return the slice that selects `indices`, which must be ascending and non-negative."""
    return slice(indices.start, indices.stop, indices.step)


def count_indices_before(indices: range, boundary_index: int) -> int:
    """Return how many of `indices` precede `boundary_index` in the direction of the range's step."""
    return min(len(indices), max(0, -((indices.start - boundary_index) // indices.step)))


def get_subview(array: Array, index: Iterable[slice | int | None]) -> Array:
    """Apply the basic `index` to the leading axes of `array`. The result is always a view, never a scalar."""
    key: Any = (*index, ...)
    subview: Array = array[key]
    return subview
