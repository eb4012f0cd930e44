"""The indices that an expression selects on one axis: a range, or a list in any order and with repeats."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from slabcut.engine.errors import SlabcutError
from slabcut.engine.types import IntArray, Selection

Result = TypeVar("Result")

MAX_LIST_LENGTH = 2**24


class IndexList(Sequence[int]):
    """An immutable sequence of the integers in `array`. Use `create_indices`, which prefers a range."""

    def __init__(self, array: IntArray) -> None:
        """Wrap the 1-D int64 `array`, which must not be modified afterwards."""
        self.array = array

    def __len__(self) -> int:
        """Return the number of indices, repeats included."""
        return len(self.array)

    @overload
    def __getitem__(self, key: int) -> int: ...

    @overload
    def __getitem__(self, key: slice) -> "AxisIndices": ...

    def __getitem__(self, key: int | slice) -> "int | AxisIndices":
        """Return the index at the position `key`, or the indices in the slice `key`, as a range if possible."""
        if not isinstance(key, slice):
            return int(self.array[range(len(self))[key]])  # `range` raises IndexError for any size of integer
        return self if key.indices(len(self)) == (0, len(self), 1) else create_indices(self.array[key])

    def __iter__(self) -> Iterator[int]:
        """Iterate over the indices as Python integers."""
        return map(int, self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> IntArray:
        """Return the indices as an array of `dtype`, which is a new one if `copy` is True."""
        return np.array(self.array, dtype, copy=copy or None)

    def __contains__(self, index: object) -> bool:
        """Return True if `index` is one of the indices."""
        return bool(np.any(self.array == index))

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """Return the first position of `value` from `start` to `stop`. Raise ValueError if there is none."""
        if not (positions := np.flatnonzero(self.array[start:stop] == value)).size:
            raise ValueError(f"{value} is not in the index list")
        return start + int(positions[0])

    def __eq__(self, other: object) -> bool:
        """Return True if `other` is an `IndexList` of the same indices in the same order."""
        return self is other or (isinstance(other, IndexList) and np.array_equal(self.array, other.array))

    def __hash__(self) -> int:
        """Return a hash of the indices."""
        return hash(self.array.tobytes())

    def __repr__(self) -> str:
        """Return the indices, abbreviated if there are many."""
        return f"IndexList({np.array2string(self.array, threshold=20, separator=', ')})"

    @cached_property
    def distinct(self) -> "AxisIndices":
        """The indices in ascending order, without repeats."""
        ascending = np.sort(self.array)
        return create_indices(ascending[np.concatenate([[True], ascending[1:] != ascending[:-1]])])


AxisIndices: TypeAlias = range | IndexList


def create_indices(values: ArrayLike) -> AxisIndices:
    """Return the 1-D integers `values` as a range if they are evenly spaced and distinct, or else as an `IndexList`."""
    array = np.asarray(values, np.int64)
    if not len(array):
        return range(0)
    first, last = int(array[0]), int(array[-1])
    step = int(array[1]) - first if len(array) > 1 else 1
    if step and last - first == step * (len(array) - 1) and (np.diff(array) == step).all():
        return range(first, last + (1 if step > 0 else -1), step)
    return IndexList(array)


def to_index_array(indices: AxisIndices) -> IntArray:
    """Return `indices` as an int64 array, which must not be modified."""
    return indices.array if isinstance(indices, IndexList) else indices.start + indices.step * np.arange(len(indices))


def take_indices(indices: AxisIndices, positions: IntArray) -> AxisIndices:
    """Return the elements of `indices` at the non-negative `positions`. A range is not expanded for that."""
    if isinstance(indices, IndexList):
        return create_indices(indices.array[positions])
    return create_indices(indices.start + indices.step * positions)


def get_step(indices: AxisIndices) -> int | None:
    """Return the step of `indices` if they are a range, or None for a list."""
    return indices.step if isinstance(indices, range) else None


def to_ascending(indices: AxisIndices) -> AxisIndices:
    """Return the distinct elements of the non-empty `indices` in ascending order. A single index gets step 1."""
    if not isinstance(indices, range):  # faster than the check for `IndexList`, which has an abstract base
        return indices.distinct
    indices = indices[::-1] if indices.step < 0 else indices
    return range(indices[0], indices[-1] + 1, indices.step if len(indices) > 1 else 1)


def compute_bounding_range(indices: AxisIndices) -> range:
    """Return the shortest ascending range that contains all of the non-empty `indices`."""
    ascending = to_ascending(indices)
    if isinstance(ascending, range):
        return ascending
    return range(ascending[0], ascending[-1] + 1, int(np.gcd.reduce(np.diff(ascending.array))))


def count_touched_chunks(indices: AxisIndices, chunk_extent: int) -> int:
    """Return the number of chunks of `chunk_extent` elements that contain one of the non-empty `indices`."""
    ascending = to_ascending(indices)
    if isinstance(ascending, IndexList):
        return int(np.count_nonzero(np.diff(ascending.array // chunk_extent))) + 1
    return min(len(ascending), ascending[-1] // chunk_extent - ascending[0] // chunk_extent + 1)


def map_covering_selections(function: Callable[[Selection], Result], indices: Sequence[AxisIndices]) -> list[Result]:
    """Return the results of `function` for range selections that together cover the outer product of `indices`.

    One bounding selection is tried first. If `function` raises SlabcutError, the cause may lie between the listed
    indices, so the lists are bisected until the error is known to concern selected elements.
    """
    try:
        return [function(tuple(map(compute_bounding_range, indices)))]
    except SlabcutError:
        indices = list(map(to_ascending, indices))
        axis = next((axis for axis, axis_indices in enumerate(indices) if isinstance(axis_indices, IndexList)), None)
        if axis is None:
            raise
    midpoint = len(indices[axis]) // 2
    return [
        result
        for half in (indices[axis][:midpoint], indices[axis][midpoint:])
        for result in map_covering_selections(function, [*indices[:axis], half, *indices[axis + 1 :]])
    ]
