"""A coarse summary of every frame, from which the profile of any region is estimated without reading data."""

import math
from typing import NamedTuple

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.index_list import AxisIndices, to_index_array
from slabcut.engine.operators.reductions import bin_axes
from slabcut.engine.preview.values import Curve
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, Shape

ESTIMATED_STATISTICS = ("mean", "sum")
_MAX_POINT_COUNT = 2**16


class CoarseSummary(NamedTuple):
    """The mean of each cell of a grid over each frame. Beyond `_MAX_POINT_COUNT` frames, neighbors share a grid."""

    means: Array
    """The float32 means by frame, cell row and cell column, with 0 for a cell that has no valid value."""
    valid_cells: Array | None
    """Like `means`, with 1 for a cell that has a valid value and 0 for another. None if all cells have one."""
    factors: Shape
    """The extent of a cell on each axis of the summarized series."""

    def estimate_profile(self, statistic: str, rows: AxisIndices, columns: AxisIndices) -> Curve:
        """Return the approximate `statistic` (mean or sum) of the region `rows` by `columns` in each frame.

        Each cell counts with the area that it shares with the region.
        """
        weights = [
            np.bincount(np.minimum(to_index_array(indices) // factor, cell_count - 1), minlength=cell_count)
            for indices, factor, cell_count in zip(
                (rows, columns), self.factors[1:], self.means.shape[1:], strict=False
            )
        ]
        areas = np.outer(*weights).astype(np.float32)
        fractions = areas / (total_area := float(areas.sum()) or 1)  # normalized, so that float32 does not overflow
        with np.errstate(all="ignore"):
            values = np.einsum("fhw,hw->f", self.means, fractions).astype(np.float64)
            if statistic == "sum":
                values *= total_area * math.prod(self.factors[3:])
            elif self.valid_cells is not None:
                values /= np.einsum("fhw,hw->f", self.valid_cells, fractions)
        return Curve(np.arange(len(values)) * self.factors[0], values)


def compute_coarse_summary(series: ArrayExpression, context: ExecutionContext) -> CoarseSummary:
    """Scan `series`, whose axes are frames, rows, columns and any others, which are averaged whole.

    The summary has at most `config.max_summary_cells` cells. Raise `SlabcutError` if a part of `series` is unreadable.
    """
    frame_count, height, width, *other_extents = series.shape
    frame_factor = -(-frame_count // _MAX_POINT_COUNT)
    cell_count = max(1, config.max_summary_cells // (frame_count // frame_factor))
    row_count = max(1, min(height, cell_count, round(math.sqrt(cell_count * height / width))))
    row_factor = _choose_factor(height, row_count)
    factors = (frame_factor, row_factor, _choose_factor(width, cell_count // (height // row_factor)), *other_extents)
    binned = bin_axes(series, list(range(series.ndim)), list(factors), "mean")
    with np.errstate(over="ignore"):
        means = reader.read(binned, context).reshape(binned.shape[:3]).astype(np.float32, copy=False)
    is_valid = np.isfinite(means)
    means[~is_valid] = 0
    return CoarseSummary(means, None if is_valid.all() else is_valid.astype(np.float32), factors)


def _choose_factor(extent: int, max_cell_count: int) -> int:
    """Return a cell extent that gives at most `max_cell_count` cells, and leaves few of the `extent` elements over."""
    smallest = -(-extent // max_cell_count)
    return min(range(smallest, min(extent, smallest + smallest // 4) + 1), key=lambda factor: extent % factor)
