"""Maps the coordinates of a concatenated array to the parts that hold them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabcut.engine.types import IntArray, Selection, Shape, count_indices_before

NO_PART = -1
"""The part index of a cell that no part covers."""

_MAX_CELL_COUNT = 2**22
_MAX_STRIDED_INDEX_COUNT = 2**18  # each needs a cell edge, which slows opening


class PartGrid(NamedTuple):
    """Divides each axis into cells at `edges`, which include both ends. `cells` holds each cell's part index."""

    edges: tuple[IntArray, ...]
    cells: IntArray
    starts: IntArray
    """The first coordinates of each part's region, one row per part."""
    stops: IntArray
    steps: IntArray
    """The step of each part's region on each axis. It exceeds 1 where parts are interleaved."""

    @classmethod
    def from_edges(cls, edges: list[IntArray]) -> "PartGrid":
        """Return the grid with one part for each cell between `edges`, numbered in C order."""
        cell_counts = [len(axis_edges) - 1 for axis_edges in edges]
        cell_coords = np.indices(cell_counts).reshape(len(cell_counts), -1)
        starts = np.stack([axis_edges[cells] for axis_edges, cells in zip(edges, cell_coords, strict=True)], 1)
        stops = np.stack([axis_edges[cells + 1] for axis_edges, cells in zip(edges, cell_coords, strict=True)], 1)
        part_indices = np.arange(math.prod(cell_counts)).reshape(cell_counts)
        return cls(tuple(edges), part_indices, starts, stops, np.ones_like(starts))

    def get_part_indices(self, coordinates: IntArray) -> IntArray:
        """Return the index of the part that contains each row of `coordinates`, or `NO_PART` in a gap."""
        part_indices: IntArray = self.cells[tuple(map(_get_cell_indices, self.edges, coordinates.T))]
        return part_indices

    def get_selected_part_indices(self, selection: Selection) -> list[int]:
        """Return the sorted indices of the parts in `selection`, starting with `NO_PART` if it includes a gap."""
        selected_cells = np.ix_(*map(_get_selected_cell_indices, self.edges, selection))
        return sorted(set(self.cells[selected_cells].ravel().tolist()))

    def project_selection(self, part_index: int, selection: Selection) -> tuple[Selection, tuple[slice, ...]]:
        """Return the intersection of `selection` with a part, in the part's coordinates and as slices of the output."""
        part_ranges = map(
            range, self.starts[part_index].tolist(), self.stops[part_index].tolist(), self.steps[part_index].tolist()
        )
        region_selection, out_selection = zip(*map(_intersect_ranges, selection, part_ranges), strict=True)
        return region_selection, out_selection

    def to_part_coordinates(self, part_index: int, coordinates: IntArray) -> IntArray:
        """Convert rows of `coordinates` that lie in the part `part_index` to that part's coordinates."""
        part_coordinates: IntArray = (coordinates - self.starts[part_index]) // self.steps[part_index]
        return part_coordinates

    def is_chunk_aligned(self, chunk_shape: Shape) -> bool:
        """Return True if no chunk of `chunk_shape` spans two cells."""
        return not any(
            (axis_edges[axis_edges < axis_edges[-1]] % extent).any()
            for axis_edges, extent in zip(self.edges, chunk_shape, strict=True)
        )


def _intersect_ranges(indices: range, part_range: range) -> tuple[range, slice]:
    """Return the positions of the common values in `part_range` and in `indices`. The two ranges must intersect."""
    overlap = get_slice_between(indices, part_range.start, part_range.stop)
    divisor = math.gcd(indices.step, part_range.step)
    period, step = part_range.step // divisor, indices.step // divisor
    skip_count = (part_range.start - indices[overlap.start]) // divisor * pow(step, -1, period) % period
    intersection = indices[out_slice := slice(overlap.start + skip_count, overlap.stop, period)]
    return range(part_range.index(intersection[0]), part_range.index(intersection[-1]) + 1, step), out_slice


def _get_cell_indices(edges: IntArray, coordinates: IntArray) -> IntArray:
    """Return the cell that contains each of `coordinates`, on an axis with `edges`."""
    return edges.searchsorted(coordinates, "right") - 1


def _get_selected_cell_indices(edges: IntArray, indices: range) -> IntArray:
    """Return the cells that contain at least one of `indices`, on an axis with `edges`."""
    first_cell, last_cell = _get_cell_indices(edges, np.array([indices[0], indices[-1]])).tolist()
    counts_before_edges = np.clip(
        -((indices.start - edges[first_cell : last_cell + 2]) // indices.step), 0, len(indices)
    )
    return np.asarray(first_cell + np.flatnonzero(np.diff(counts_before_edges)))


def get_slice_between(indices: range, start: int, stop: int) -> slice:
    """Return the positions in `indices` of the values from `start` up to, but excluding, `stop`."""
    return slice(count_indices_before(indices, start), count_indices_before(indices, stop))


def create_part_grid(selections: list[Selection], shape: Shape) -> PartGrid | None:
    """Return the grid of an array of `shape` with one part for each of `selections`.

    Return None if they overlap, or need too many cells.
    """
    selections = [
        tuple(indices[: count_indices_before(indices, end)] for indices, end in zip(selection, shape, strict=True))
        for selection in selections
    ]
    ranges_by_axis = list(zip(*selections, strict=True))
    if (
        sum(len(indices) for ranges in ranges_by_axis for indices in ranges if indices.step > 1)
        > _MAX_STRIDED_INDEX_COUNT
    ):
        return None
    edges = tuple(map(_compute_edges, ranges_by_axis, shape))
    if math.prod(grid_shape := [len(axis_edges) - 1 for axis_edges in edges]) > _MAX_CELL_COUNT:
        return None
    cells, covered_count = np.full(grid_shape, NO_PART, np.int64), 0
    for part_index, selection in enumerate(selections):
        if all(selection):
            cell_indices = list(map(_get_range_cell_indices, selection, edges))
            if (covered_count := covered_count + math.prod(map(len, cell_indices))) > cells.size:
                return None
            cells[np.ix_(*cell_indices)] = part_index
    starts, stops, steps = (
        np.array([[getattr(indices, name) for indices in selection] for selection in selections])
        for name in ("start", "stop", "step")
    )
    return PartGrid(edges, cells, starts, stops, steps) if (cells != NO_PART).sum() == covered_count else None


def _compute_edges(ranges: Sequence[range], extent: int) -> IntArray:
    """Return the cell edges of an axis of length `extent`. Each index of a strided range gets a separate cell."""
    unique_ranges = set(filter(None, ranges))
    bounds = [bound for indices in unique_ranges if indices.step == 1 for bound in (indices.start, indices.stop)]
    strided_indices = [
        np.arange(indices.start, indices.stop, indices.step) for indices in unique_ranges if indices.step > 1
    ]
    edges = np.sort(
        np.concatenate([[0, extent, *bounds], *strided_indices, *(indices + 1 for indices in strided_indices)])
    )
    return edges[np.diff(edges, prepend=-1) > 0]


def _get_range_cell_indices(indices: range, edges: IntArray) -> IntArray:
    """Return the indices of the cells that `indices` covers, on an axis whose `edges` were computed from it."""
    if indices.step == 1:
        return np.arange(*edges.searchsorted((indices.start, indices.stop)))
    return edges.searchsorted(np.arange(indices.start, indices.stop, indices.step))
