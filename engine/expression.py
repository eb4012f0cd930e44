"""The normal form of a chain of operators: one selection of a source, followed by padding and cast stages.

Each source axis, and each inserted axis, has a range or a list of source indices. Padding extends them beyond the
data. A padding stage records source indices, so later operators change only the indices and the axis order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formatting import format_array, format_bytes
from slabcut.engine.indexing.index_list import MAX_LIST_LENGTH, AxisIndices, IndexList, create_indices, take_indices
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.validity import Validity
from slabcut.engine.sources.base import Source
from slabcut.engine.types import MAX_EXTENT, MAX_RANK, Array, DType, IntArray, Selection, Shape


@dataclass(frozen=True, eq=False)
class PadStage:
    """A stage that writes `fill_values` to every element outside `valid_ranges`."""

    valid_ranges: Mapping[int, range]
    """For each padded axis, a range from one extreme to the other of the indices selected before the padding."""
    fill_values: Array
    """One value, or one for each of `channel_indices`."""
    channel_axis: int = 0
    channel_indices: AxisIndices | None = None


@dataclass(eq=False)
class CastStage:
    """A stage that converts the values of `input_expression` to `dtype` by the cast `rule`."""

    input_expression: ArrayExpression
    dtype: DType
    rule: str
    scale_range: tuple[float, float] | None = None
    """The input range of the rule "scale". If None, the first read measures `input_expression` and stores it here."""
    gaps: tuple[int, ...] = ()
    """The detector gap values that become NaN."""


@dataclass(frozen=True, eq=False)
class ArrayExpression:
    """An immutable description of an array that is computed from `source`. Its methods do no I/O."""

    source: Source
    ranges: tuple[AxisIndices, ...]
    """The indices on each source axis, then on each inserted axis. An axis not in `axis_order` has one index."""
    axis_order: tuple[int, ...]
    """For each axis of the result, its index in `ranges`."""
    layout: Layout
    dtype: DType
    no_data: Any = None
    stages: tuple[PadStage | CastStage, ...] = ()
    removed_letters: Mapping[int, str] = field(default_factory=dict)
    """The layout letter that each removed axis had, by its index in `ranges`."""
    has_explicit_value_mode: bool = False
    """True if `with_values` has chosen stored or physical values."""
    listed_axes: frozenset[int] = frozenset()
    """The indices in `ranges` of the axes that a list or a filter selected, even if the result is a range."""
    longitude_origins: Mapping[int, float] = field(default_factory=dict)
    """For each source axis that was selected across its seam, the start of the 360 degrees that its coordinates use."""

    @classmethod
    def from_source(cls, source: Source, selection: Selection = ()) -> ArrayExpression:
        """Return the expression for the unchanged values of `selection` of `source`, by default all of them."""
        metadata = source.metadata
        ranges, axis_order = selection or tuple(map(range, metadata.shape)), tuple(range(len(metadata.shape)))
        return cls(source, ranges, axis_order, metadata.layout, metadata.dtype, metadata.no_data)

    @property
    def shape(self) -> Shape:
        """The extent of each axis of the result."""
        return tuple(map(len, map(self.ranges.__getitem__, self.axis_order)))

    @property
    def ndim(self) -> int:
        return len(self.axis_order)

    @property
    def nbytes(self) -> int:
        """The size of the result's decoded values in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunks(self) -> Shape | None:
        """The source's chunk extent along each result axis (1 for an inserted one), or None if it is not chunked."""
        chunks = self.source.metadata.chunks
        return None if chunks is None else tuple(chunks[axis] if axis < len(chunks) else 1 for axis in self.axis_order)

    @property
    def casts(self) -> list[CastStage]:
        """The cast stages, in the order in which they apply."""
        return [stage for stage in self.stages if isinstance(stage, CastStage)] if self.stages else []

    @property
    def validity(self) -> Validity:
        """The source's rules for invalid values, or no rules after a cast to a narrower type or a scaling cast."""
        metadata = self.source.metadata
        is_unchanged = all(cast.rule != "scale" and np.can_cast(metadata.dtype, cast.dtype) for cast in self.casts)
        return metadata.validity if is_unchanged else Validity()

    @property
    def has_lists(self) -> bool:
        """True if the indices of some axis are a list instead of a range."""
        return IndexList in map(type, self.ranges)

    @property
    def is_contiguous_selection(self) -> bool:
        """True if the result is one block of the source: step 1, no stages, and no inserted or reordered axes."""
        if self.stages or len(self.ranges) != len(self.source.metadata.shape):
            return False
        for indices in self.ranges:
            if type(indices) is not range or indices.step != 1:
                return False
        return sorted(self.axis_order) == list(self.axis_order)

    @property
    def summary(self) -> str:
        """A description such as "FHW 4x512x512 uint16, 2.1 MB"."""
        return f"{format_array(self.layout, self.shape, self.dtype)}, {format_bytes(self.nbytes)}"

    def format_axis_name(self, axis: int) -> str:
        """Return the name of the result's `axis` for messages, as in "axis 1 (H)"."""
        return f"axis {axis} ({self.layout[axis]})" if self.layout else f"axis {axis}"

    def crop(self, key: Iterable[slice | int]) -> ArrayExpression:
        """Apply `key` to the leading axes by NumPy's rules.

        An integer removes its axis, and raises IndexError if it is out of bounds.
        """
        ranges, axis_order = list(self.ranges), self.axis_order
        layout, removed_letters = self.layout, self.removed_letters
        for axis, indexer in zip(self.axis_order, key, strict=False):
            selected = ranges[axis][indexer]
            if isinstance(selected, range):
                # With fewer than two elements the step is irrelevant, and a huge step would overflow int64.
                ranges[axis] = selected if len(selected) > 1 else range(selected.start, selected.start + len(selected))
                continue
            if not isinstance(selected, int):
                ranges[axis] = selected
                continue
            output_axis = axis_order.index(axis)
            ranges[axis] = range(selected, selected + 1)
            axis_order = axis_order[:output_axis] + axis_order[output_axis + 1 :]
            if layout:
                removed_letters = {axis: layout[output_axis], **removed_letters}
                layout = Layout(layout[:output_axis] + layout[output_axis + 1 :])
        # `dataclasses.replace` would double the time of this method, which runs for every frame.
        other_fields = self.dtype, self.no_data, self.stages, removed_letters, self.has_explicit_value_mode
        list_fields = self.listed_axes, self.longitude_origins
        return ArrayExpression(self.source, tuple(ranges), axis_order, layout, *other_fields, *list_fields)

    def take(self, axis: int, positions: IntArray) -> ArrayExpression:
        """Select the non-negative, in-bounds `positions` on the result's `axis`, in that order and with any repeats."""
        source_axis, ranges = self.axis_order[axis], list(self.ranges)
        ranges[source_axis] = take_indices(ranges[source_axis], positions)
        return replace(self, ranges=tuple(ranges), listed_axes=self.listed_axes | {source_axis})

    def select_axes(self, axes: list[int]) -> ArrayExpression:
        """Keep only the result axes `axes`, in that order.

        Each other axis must have one element, unless the result is empty anyway.
        """
        axis_order = tuple(self.axis_order[axis] for axis in axes)
        ranges = tuple(
            axis_range if axis in axis_order or len(axis_range) == 1 else range(1)
            for axis, axis_range in enumerate(self.ranges)
        )
        removed_letters = {
            axis: letter for axis, letter in zip(self.axis_order, self.layout, strict=False) if axis not in axis_order
        }
        removed_letters.update(self.removed_letters)
        return replace(
            self, ranges=ranges, axis_order=axis_order, layout=self.layout.take(axes), removed_letters=removed_letters
        )

    def insert_axes(self, new_axes: list[int], layout: Layout) -> ArrayExpression:
        """Insert axes of length 1 at the positions `new_axes` of the result, whose layout becomes `layout`.

        Return a new expression. Raise `SlabcutError` if it would have more than `MAX_RANK` axes.
        """
        if self.ndim + len(new_axes) > MAX_RANK or len(self.ranges) + len(new_axes) > 2 * MAX_RANK:
            raise SlabcutError(f"A view can have at most {MAX_RANK} axes.")
        axis_order = list(self.axis_order)
        for new_axis_index, output_axis in enumerate(sorted(new_axes)):
            axis_order.insert(output_axis, len(self.ranges) + new_axis_index)
        return replace(
            self, ranges=self.ranges + (range(1),) * len(new_axes), axis_order=tuple(axis_order), layout=layout
        )

    def pad(self, bounds: Mapping[int, tuple[int, int]], fill_values: Array) -> ArrayExpression:
        """Select `start:stop` on each result axis in `bounds`, with `fill_values` where that is out of bounds.

        `fill_values` has one value, or one for each channel of the result. Return a new expression. Raise
        `SlabcutError` if an axis would exceed `MAX_EXTENT` elements.
        """
        ranges, valid_ranges = list(self.ranges), {}
        for output_axis, (start, stop) in bounds.items():
            source_axis = self.axis_order[output_axis]
            indices = ranges[source_axis]
            if stop - start > (limit := MAX_EXTENT if isinstance(indices, range) else MAX_LIST_LENGTH):
                name = self.format_axis_name(output_axis)
                raise SlabcutError(f"The slice of {name} has {stop - start:,} elements; the limit is {limit:,}.")
            ranges[source_axis], valid_range = _extend_indices(indices, start, stop)
            if start < 0 or stop > len(indices):
                valid_ranges[source_axis] = valid_range
        stage = PadStage(valid_ranges, fill_values)
        if len(fill_values) > 1:
            channel_axis = self.axis_order[self.layout.channel_index]
            channels = ranges[channel_axis]
            if len(set(channels)) < len(set(zip(channels, (fill.tobytes() for fill in fill_values), strict=False))):
                raise SlabcutError("A list repeats a channel, and the repeats have different fill values.")
            stage = PadStage(valid_ranges, fill_values, channel_axis, channels)
        return replace(self, ranges=tuple(ranges), stages=(*self.stages, stage) if valid_ranges else self.stages)


def _extend_indices(indices: AxisIndices, start: int, stop: int) -> tuple[AxisIndices, range]:
    """Return the positions `start:stop` of `indices`, continued past both ends, and a range that spans `indices`.

    A list continues below its lowest index and above its highest, so that the range excludes every added index.
    """
    if isinstance(indices, range):
        return range(indices.start + start * indices.step, indices.start + stop * indices.step, indices.step), indices
    lowest, highest, length = int(indices.array.min()), int(indices.array.max()), len(indices)
    # Padding that is far from the list is moved next to it, where its indices cannot overflow.
    shift = max(0, start - length) + min(0, stop)
    positions = np.arange(start - shift, stop - shift)
    added = np.where(positions < 0, lowest + positions, highest + 1 + positions - length)
    is_listed = (positions >= 0) & (positions < length)
    extended = np.where(is_listed, indices.array.take(positions, mode="clip"), added)
    return create_indices(extended), range(lowest, highest + 1)
