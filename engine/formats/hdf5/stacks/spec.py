"""The description of a stack: its datasets and their arrangement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slabcut.engine.model.metadata import Axis
from slabcut.engine.types import DType, Shape


@dataclass(frozen=True)
class StackSpec:
    """The datasets that form a stack, with the metadata that a convention or a pattern gives it."""

    path: str
    """The stack's name in its file: a group or a pattern. Opening this path gives the stack again."""
    part_paths: tuple[str, ...]
    """The datasets' absolute paths, in C order over `grid_shape`. They may be dangling links."""
    grid_shape: Shape | None = None
    """The extents of the new leading axes. If None, the parts are concatenated along their first axis."""
    layout: str = ""
    """The layout of the whole stack. If empty, the parts' layout applies, after an F for one new axis."""
    unpadded_shape: Shape | None = None
    """The shape of each part without its stored padding. It requires `grid_shape`."""
    dtype: DType | None = None
    """A type of the same size as which the stored bytes are reinterpreted."""
    total_length: int | None = None
    """The declared total length of concatenated parts. It determines only the lengths of missing parts."""
    element_size: tuple[float, ...] = ()
    """The voxel size in micrometers, for the three spatial axes in the stack's order."""
    no_data: Any = None
    axes: tuple[Axis, ...] = ()
    """Names and coordinates: one for each axis of the stack, or none."""
    files: frozenset[Path] = frozenset()
    """Other files that describe the stack, which no export may replace."""
    find_levels: Callable[[], list[tuple["StackSpec", Shape]]] = field(default=list, compare=False)
    """Return the stack and the shape of each coarser resolution level, finest first. The file must be open."""
