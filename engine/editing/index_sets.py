"""The set of indices that a cut keeps on one axis, for drawing, navigating and editing it."""

import math
from bisect import bisect_left, bisect_right

import numpy as np

from slabcut.engine.indexing.index_list import AxisIndices, to_ascending, to_index_array
from slabcut.engine.types import IntArray


class IndexSet:
    """The distinct values of `indices` in ascending order. A range is never expanded, since an axis can be huge."""

    def __init__(self, indices: AxisIndices) -> None:
        """Sort `indices`, and drop their repeats."""
        self._sorted = to_ascending(indices) if indices else range(0)

    def find_neighbor(self, index: int, direction: int) -> int | None:
        """Return the nearest member after `index` if `direction` is positive, and before it if not. None if none."""
        position = bisect_right(self._sorted, index) if direction > 0 else bisect_left(self._sorted, index) - 1
        return self._sorted[position] if 0 <= position < len(self._sorted) else None

    def find_runs(self, start: float, stop: float, cell_count: int) -> list[tuple[int, int]]:
        """Return the half-open runs of members between the indices `start` and `stop`.

        That interval is divided into about `cell_count` cells, and a run spans adjacent cells that have a member.
        """
        edges = np.unique(np.linspace(math.floor(start), math.ceil(stop), max(1, cell_count) + 1).round())
        if isinstance(members := self._sorted, range):
            counts = np.clip(np.ceil((edges - members.start) / members.step), 0, float(len(members)))
        else:
            counts = np.searchsorted(members.array, edges.astype(np.int64))
        run_edges = list(map(int, edges[np.flatnonzero(np.diff(np.diff(counts) > 0, prepend=False, append=False))]))
        return list(zip(run_edges[::2], run_edges[1::2], strict=True))


def find_positions(available: AxisIndices, requested: AxisIndices) -> IntArray | None:
    """Return a position in `available` for each of `requested`, or None unless it contains all of them."""
    if not available or len(to_ascending(requested) if requested else ()) > len(available):
        return None
    available_array, requested_array = to_index_array(available), to_index_array(requested)
    order = np.argsort(available_array, kind="stable")
    positions = order.take(np.searchsorted(available_array, requested_array, sorter=order), mode="clip")
    return positions if np.array_equal(available_array[positions], requested_array) else None
