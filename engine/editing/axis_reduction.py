"""The settings of a cut that combine or drop elements: the reduction of an axis, and the frame filter."""

from typing import NamedTuple

from slabcut.engine.indexing.conditions import Condition

PROJECTION_METHODS = ("mean", "sum", "min", "max", "std")


class AxisReduction(NamedTuple):
    """The operator `op` with its `method` on one axis. `size` is the bin factor or the new extent.

    The empty `method` of "resize" lets the operator choose one that suits the data.
    """

    op: str
    """One of "bin", "resize" and "reduce"."""
    method: str
    size: int = 0

    def compute_extent(self, input_extent: int) -> int:
        """Return the number of elements that remain of `input_extent`."""
        return input_extent // self.size if self.op == "bin" else self.size if self.op == "resize" else 1


class FrameFilter(NamedTuple):
    """Keeps the indices of the source axis `axis` that pass all `conditions`."""

    axis: int
    conditions: tuple[Condition, ...]
