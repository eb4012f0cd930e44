"""The names and coordinates of an expression's axes in an output."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import decode_text, escape_text
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, get_step, to_ascending, to_index_array
from slabcut.engine.model.coordinates import (
    create_uniform_coordinates,
    find_uniform_step,
    read_coordinates,
    shift_longitudes,
)
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.metadata import Axis, Coordinates, Spacing
from slabcut.engine.operators.axes import get_source_letters
from slabcut.engine.types import Array, DType

MICROMETER_UNIT = "um"
_COORDINATE_BLOCK_LENGTH = 2**20


class UniformGrid(NamedTuple):
    """Evenly spaced coordinates: the first value and the step."""

    origin: float
    spacing: float


@dataclass(frozen=True)
class ResultAxis:
    """One source axis as the output describes it. `extent` is its source length, and `source` its coordinates."""

    name: str
    """A name that is non-empty, unique among the axes, and valid in every format."""
    long_name: str
    """The axis name in the source, or ""."""
    letter: str
    indices: AxisIndices
    """The selected source indices. With padding they extend outside `range(extent)`."""
    extent: int
    source: Coordinates | None = None
    voxel_size: float | None = None
    """The source's voxel size along this axis, in micrometers."""
    longitude_origin: float | None = None
    """After a selection across the seam, the start of the 360 degrees into which `source` is shifted."""

    @property
    def unit(self) -> str:
        """The `units` attribute of the coordinates as escaped text, or "" if there is none."""
        units = self.source.attributes.get("units") if self.source else None
        return "" if units is None or not np.size(units) else escape_text(decode_text(np.ravel(units)[0]))

    @property
    def dtype(self) -> DType:
        """The dtype of the output's coordinates. Padded integers become int64 if the step is whole, else float64."""
        assert self.source is not None
        dtype = self.source.dtype
        if self._is_in_bounds or dtype.kind in "fO":
            return dtype
        return np.dtype("i8" if self._source_grid and self._source_grid.spacing.is_integer() else "f8")

    @property
    def _is_in_bounds(self) -> bool:
        """Whether all selected indices are inside the source axis, so that none is padding."""
        return not self.indices or 0 <= (ascending := to_ascending(self.indices))[0] <= ascending[-1] < self.extent

    def iter_coordinate_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the output slice and the values of each bounded block of coordinates, if the axis has any."""
        for start in range(0, len(self.indices) if self.source else 0, _COORDINATE_BLOCK_LENGTH):
            indices = self.indices[start : start + _COORDINATE_BLOCK_LENGTH]
            yield slice(start, start + len(indices)), self._read_coordinates(indices)

    def _read_coordinates(self, source_indices: AxisIndices) -> Array:
        """Return the coordinates at the `source_indices`.

        Outside the source, a uniform grid is extrapolated. Any other coordinate there is NaN, or empty text.
        """
        assert self.source is not None
        indices = to_index_array(source_indices)
        in_bounds = (indices >= 0) & (indices < self.extent)
        values = np.empty(len(indices), self.dtype)
        if in_bounds.any():
            values[in_bounds] = read_coordinates(self.source, create_indices(indices[in_bounds]))
        if not in_bounds.all():
            grid = self._source_grid
            missing_value = "" if self.dtype.hasobject else np.nan
            values[~in_bounds] = grid.origin + grid.spacing * indices[~in_bounds] if grid else missing_value
        return values

    @cached_property
    def _source_grid(self) -> UniformGrid | None:
        """The uniform grid of the whole source axis, or None if it has none."""
        full_axis = ResultAxis(self.name, "", "", range(self.extent), self.extent, self.source, self.voxel_size)
        if self.extent > 1:
            return full_axis.grid
        is_one_voxel = self.extent and self.voxel_size and self.unit == MICROMETER_UNIT
        return (
            UniformGrid(float(full_axis._read_coordinates(range(1))[0]), self.voxel_size or 0) if is_one_voxel else None
        )

    @cached_property
    def grid(self) -> UniformGrid | None:
        """The uniform grid of the selected coordinates, or None if they are not evenly spaced."""
        if self.source is None or self.source.dtype.hasobject or not self.indices:
            return None
        first, last = (
            float(self._read_coordinates(range(index, index + 1))[0]) for index in (self.indices[0], self.indices[-1])
        )
        if len(self.indices) == 1:
            return self._source_grid and UniformGrid(first, self._source_grid.spacing * (get_step(self.indices) or 1))
        spacing = find_uniform_step(
            first, last, len(self.indices), (values for _, values in self.iter_coordinate_blocks())
        )
        return None if spacing is None else UniformGrid(first, spacing)


def find_voxel_axes(expression: ArrayExpression) -> list[int]:
    """Return the ascending source axes of `expression` to which its source's voxel size applies, if it has one."""
    metadata = expression.source.metadata
    return metadata.find_voxel_axes(get_source_letters(expression)) if metadata.element_size else []


def compute_result_axes(expression: ArrayExpression) -> list[ResultAxis]:
    """Return an axis for each of `expression.ranges`, including the axes that were squeezed out of the result."""
    metadata = expression.source.metadata
    rank = len(metadata.shape)
    letters = {**expression.removed_letters, **dict(zip(expression.axis_order, expression.layout, strict=False))}
    spatial_indices = find_voxel_axes(expression)
    voxel_axes = dict(
        zip(reversed(spatial_indices), zip("xyz", reversed(metadata.element_size), strict=False), strict=False)
    )
    axes: dict[int, ResultAxis] = {}
    name_allocator = NameAllocator(())
    for axis_index in (
        *expression.axis_order,
        *(axis for axis in range(len(expression.ranges)) if axis not in expression.axis_order),
    ):
        source_axis = metadata.axes[axis_index] if axis_index < len(metadata.axes) else Axis()
        letter = letters.get(axis_index, UNKNOWN_LETTER).strip(UNKNOWN_LETTER)
        default_name, voxel_size = voxel_axes.get(
            axis_index, (f"dim_{len(axes) if axis_index in expression.axis_order else axis_index}", None)
        )
        spacing = Spacing(voxel_size, MICROMETER_UNIT) if voxel_size else source_axis.spacing
        coordinates = (
            source_axis.coordinates()
            if source_axis.coordinates
            else create_uniform_coordinates(spacing)
            if spacing
            else None
        )
        longitude_origin = expression.longitude_origins.get(axis_index)
        if coordinates and longitude_origin is not None:
            coordinates = shift_longitudes(coordinates, longitude_origin)
        name = name_allocator.allocate_name(source_axis.name or letter or default_name)
        extent = metadata.shape[axis_index] if axis_index < rank else 1
        axes[axis_index] = ResultAxis(
            name,
            escape_text(source_axis.name),
            letter,
            expression.ranges[axis_index],
            extent,
            coordinates,
            voxel_size,
            longitude_origin,
        )
    return [axes[axis_index] for axis_index in sorted(axes)]


class NameAllocator:
    """Allocates unique names within one group, which already contains `used_names`."""

    def __init__(self, used_names: Iterable[str]) -> None:
        """Mark `used_names` as taken, ignoring case."""
        self._casefolded_names = {name.casefold() for name in used_names}

    def allocate_name(self, requested_name: str, prefix: str = "") -> str:
        """Return `requested_name` made safe as a path component and unique ignoring case, and mark it as used.

        A conflict is resolved by adding `prefix`, and then a numeric suffix.
        """
        name, prefix = _sanitize_name(requested_name)[:100] or "axis", _sanitize_name(prefix)
        candidates = itertools.chain(
            (name, prefix + name), (f"{prefix}{name}_{suffix}" for suffix in itertools.count(2))
        )
        unique_name = next(candidate for candidate in candidates if candidate.casefold() not in self._casefolded_names)
        self._casefolded_names.add(unique_name.casefold())
        return unique_name

    def release_name(self, name: str) -> None:
        """Make `name` available for allocation again, ignoring case. An unused name is ignored."""
        self._casefolded_names.discard(name.casefold())


def _sanitize_name(name: str) -> str:
    """Return `name` with "_" for each character that is not alphanumeric or "-", and no leading underscore."""
    return re.sub(r"[^\w-]", "_", escape_text(name)).lstrip("_")
