"""The resolved steps of a whole-file cut, and their effect on one axis. These types do no I/O."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class ArrayStep(NamedTuple):
    """One operator, resolved for one array."""

    op: str
    """One of "select", "bin", "resize" or "reduce", or an operator that changes only values, such as "astype"."""
    arguments: Mapping[int, Any]
    """By source axis: for "select" a range, an index array, or an integer that removes the axis; for "bin" the factor;
    for "resize" the new length; for "reduce" None."""
    method: str = ""
    value_arguments: Mapping[str, Any] | None = None
    """The recipe's arguments of an operator that changes only values. Its `arguments` are empty."""


class AxisMapping(NamedTuple):
    """The relation of an output axis to its source axis.

    Element `i` spans the positions `i` to `i + 1`. The output position `p` is the source position `origin + scale * p`.
    """

    source_size: int
    size: int
    origin: float = 0.0
    scale: float | None = 1.0
    """None after an index list that is not evenly spaced."""
    is_removed: bool = False
    steps: tuple[ArrayStep, ...] = ()
    """The steps that act on the axis."""
    summed_count: int = 1
    """The number of source elements that each output element is the sum of."""
    block_size: float = 1
    """The number of source elements that each output element combines, by any method."""

    @property
    def is_changed(self) -> bool:
        """True if any step acts on the axis."""
        return bool(self.steps)

    @property
    def is_reduced(self) -> bool:
        """True if output elements combine source elements."""
        return any(step.op != "select" for step in self.steps)


def compute_axis_mapping(steps: Iterable[ArrayStep], axis: int, source_size: int) -> AxisMapping:
    """Return the effect of `steps` on the source `axis`, whose length is `source_size`."""
    size, origin, summed_count, is_removed = source_size, 0.0, 1, False
    combined_count = 1.0
    scale: float | None = 1.0
    axis_steps = tuple(step for step in steps if axis in step.arguments)
    for op, arguments, method, _ in axis_steps:
        argument, shift = arguments[axis], 0.0
        factor: float | None
        if op == "select":
            if is_removed := isinstance(argument, int):
                argument = range(argument, argument + 1)
            size, factor = len(argument), argument.step if isinstance(argument, range) else None
            shift = 0.0 if factor is None else argument.start + (1 - factor) / 2  # element centers coincide
        elif op == "resize":
            size, factor = argument, size / argument
        else:
            is_removed, block_size = op == "reduce", size if op == "reduce" else argument
            size, factor = 1 if is_removed else size // block_size, block_size
            summed_count *= block_size if method == "sum" else 1
        combined_count *= 1 if op == "select" else factor or 1
        origin += (scale or 0) * shift
        scale = None if scale is None or factor is None else scale * factor
    return AxisMapping(source_size, size, origin, scale, is_removed, axis_steps, summed_count, combined_count)
