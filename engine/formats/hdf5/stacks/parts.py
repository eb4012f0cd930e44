"""One part of a stack: a region of a dataset, and its correspondence to the stack's axes and chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from slabcut.engine.formats.hdf5.source import Hdf5Array
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, IntArray, Selection, Shape

ReadValues: TypeAlias = Callable[[Hdf5Array, Selection, Array, ExecutionContext], None]
"""Reads a selection of a part, in its stored type. It is injected, so that sources need not import the reader."""


@dataclass(frozen=True)
class Part:
    """A region of the dataset `array`. Its shape differs from its region in the stack only by axes of length 1."""

    array: Hdf5Array
    region: Selection
    """The part's indices in the dataset. They extend beyond its end if it is truncated."""
    axes: tuple[int | None, ...]
    """The stack's axis for each axis of the dataset, or None for an unmatched axis of length 1."""
    dtype: DType
    """The type as which the stored bytes are interpreted."""

    @cached_property
    def is_truncated(self) -> bool:
        """True if the dataset ends before `region` does."""
        return any(
            indices and indices[-1] >= extent
            for indices, extent in zip(self.region, self.array.metadata.shape, strict=True)
        )

    def to_dataset_selection(self, region_selection: Selection) -> Selection:
        """Convert `region_selection`, which is relative to the part's region, to the dataset's coordinates."""
        axis_ranges = (range(1) if axis is None else region_selection[axis] for axis in self.axes)
        return tuple(
            range(region[indices.start], region[indices[-1]] + 1, indices.step * region.step)
            for indices, region in zip(axis_ranges, self.region, strict=True)
        )

    def get_chunk_shape(self, rank: int) -> Shape | None:
        """Return the dataset's chunk shape in the `rank` axes of the stack, or None if it is not chunked."""
        chunk_shape = self.array.metadata.chunks
        return chunk_shape and tuple(
            chunk_shape[self.axes.index(axis)] if axis in self.axes else 1 for axis in range(rank)
        )

    def has_matching_chunks(self, chunk_shape: Shape, dtype: DType) -> bool:
        """Return True if each stack chunk of `chunk_shape` and `dtype` in the region is exactly one dataset chunk."""
        dataset_chunk_shape = tuple(1 if axis is None else chunk_shape[axis] for axis in self.axes)
        return (
            (self.array.metadata.chunks, self.dtype) == (dataset_chunk_shape, dtype)
            and math.prod(dataset_chunk_shape) == math.prod(chunk_shape)
            and all(
                indices.start % extent == 0 and 1 in (indices.step, extent)
                for indices, extent in zip(self.region, dataset_chunk_shape, strict=True)
            )
        )

    def to_dataset_chunk_coords(self, region_chunk_coords: IntArray) -> IntArray:
        """Convert rows of `region_chunk_coords`, relative to the part's region, to the dataset's chunk grid."""
        chunk_coords = np.empty((len(region_chunk_coords), len(self.axes)), np.int64)
        for dataset_axis, (axis, indices, extent) in enumerate(
            zip(self.axes, self.region, self.array.metadata.chunks or (), strict=True)
        ):
            chunk_coords[:, dataset_axis] = indices.start // extent + (
                0 if axis is None else region_chunk_coords[:, axis] * indices.step
            )
        return chunk_coords

    def read(self, selection: Selection, out: Array, read_values: ReadValues, context: ExecutionContext) -> None:
        """Read `selection`, in the dataset's coordinates, with `read_values`, and convert it to the type of `out`."""
        stored_dtype = self.array.metadata.dtype
        if self.dtype == out.dtype:
            read_values(self.array, selection, out if stored_dtype == self.dtype else out.view(stored_dtype), context)
        elif np.can_cast(self.dtype, out.dtype):
            values = np.empty(out.shape, stored_dtype)
            read_values(self.array, selection, values, context)
            out[...] = values.view(self.dtype)
        else:
            self.array.libhdf5.read(selection, out)  # libhdf5 saturates, where NumPy would wrap around
