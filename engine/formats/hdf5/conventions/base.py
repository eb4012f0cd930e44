"""The interface of a convention, and helpers that several conventions share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.model.coordinates import create_uniform_coordinates
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Attributes, Axis, Scaling, Spacing
from slabcut.engine.model.validity import Validity
from slabcut.engine.sources.base import Mask

_MAX_MISSING_NAMES = 100_000


@dataclass(frozen=True)
class ConventionMetadata:
    """The metadata that one or more conventions supply for a dataset. Empty fields are unknown."""

    axes: tuple[Axis, ...] = ()
    """One `Axis` per dimension of the dataset, or an empty tuple."""
    scaling: Scaling | None = None
    scaling_attributes: Attributes = field(default_factory=dict)
    """Attributes that express a scaling which the file stores elsewhere. A value of None removes the attribute."""
    element_size: tuple[float, ...] = ()
    """The voxel size in micrometers, for the three spatial axes in the dataset's order."""
    no_data: Any = None
    files: frozenset[Path] = frozenset()
    """The files that hold the coordinates, coefficients or voxel size."""
    layout_conventions: tuple[str, ...] = ()
    """The names of the conventions that supplied the axis letters."""
    validity: Validity | None = None
    physical_error: str = ""
    """The reason why physical values cannot be computed, if the file's calibration is malformed or ambiguous."""
    unit: str = ""
    """The unit of the physical values."""
    mask: Mask | None = None

    def get_layout(self, inner_rank: int = 0) -> Layout:
        """Return the layout of `axes`, followed by `inner_rank` unknown letters for the axes of an array dtype."""
        letters = "".join(axis.letter or UNKNOWN_LETTER for axis in self.axes) + UNKNOWN_LETTER * inner_rank
        return Layout(letters if letters.strip(UNKNOWN_LETTER) else "")


EMPTY_METADATA = ConventionMetadata()


class Convention(NamedTuple):
    """The functions that implement one convention."""

    name: str
    read_metadata: Callable[[Node], ConventionMetadata]
    """Return the metadata of a dataset. It runs on every open, so it returns `EMPTY_METADATA` as early as possible."""
    find_main_paths: Callable[[Node], list[str]] = lambda _: []
    """Return the path of a group's main dataset, or several paths if the user has to choose."""
    find_stacks: Callable[[Node], list[StackSpec]] = lambda _: []
    """Return the stacks that a group represents. It runs for each group in the file tree."""


def create_axes(letters: str) -> tuple[Axis, ...]:
    """Return an unnamed `Axis` for each of the layout `letters`."""
    return tuple(Axis(letter=letter.strip(UNKNOWN_LETTER)) for letter in letters)


def create_uniform_axis(name: str, letter: str, spacing: Spacing, origin: float = 0.0) -> Axis:
    """Return an axis with coordinates from `origin`, or with none if `spacing` is zero or a number is not finite."""
    if not (spacing.size and math.isfinite(spacing.size) and math.isfinite(origin)):
        return Axis(name, letter)
    return Axis(name, letter, partial(create_uniform_coordinates, spacing, origin), spacing=spacing)


def create_volume_axes(voxel_size: Sequence[float], origins: Sequence[float]) -> tuple[Axis, ...]:
    """Return ZYX axes with `voxel_size` whose first voxel is centered at `origins`, both in micrometers."""
    grids = zip("ZYX", voxel_size, origins, strict=True)
    return tuple(create_uniform_axis("", letter, Spacing(size, "um"), origin) for letter, size, origin in grids)


def to_voxel_size(sizes: Iterable[float | None]) -> tuple[float, ...]:
    """Return `sizes` as a tuple if they are three positive, finite numbers, and otherwise an empty tuple."""
    size_list = list(sizes)
    valid_sizes = tuple(size for size in size_list if size and 0 < size < math.inf)
    return valid_sizes if len(size_list) == len(valid_sizes) == 3 else ()


def fill_numbering_gaps(names: list[str], prefix: str) -> list[str]:
    """Return `names`, each `prefix` plus a number, with the missing numbers between them inserted.

    Parts after a missing one then keep their indices. `names` is returned unchanged if a number is repeated or more
    than `_MAX_MISSING_NAMES` are missing.
    """
    name_by_number = {int(name[len(prefix) :]): name for name in names}
    number_range = range(min(name_by_number, default=0), max(name_by_number, default=-1) + 1)
    if not 0 <= number_range.stop - number_range.start - len(names) <= _MAX_MISSING_NAMES:
        return names
    return [name_by_number.get(number) or f"{prefix}{number:0{len(names[0]) - len(prefix)}}" for number in number_range]


def list_numbered_names(group: Node, prefix: str) -> list[str]:
    """Return the member names of `group` that consist of `prefix` and a number, in numeric order."""
    names = [name for name in group.list_links() if name.startswith(prefix) and name[len(prefix) :].isdecimal()]
    return sorted(names, key=lambda name: int(name[len(prefix) :]))
