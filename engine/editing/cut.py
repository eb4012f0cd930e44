"""A recipe in the form that the window edits: selections, mask, filter, reductions, axis order, cast and shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.editing.axis_reduction import AxisReduction, FrameFilter
from slabcut.engine.editing.cut_recipe import build_recipe, build_regions_recipe, format_selectors, get_unique_letters
from slabcut.engine.editing.named_regions import RegionSet
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.indexing.bounds import apply_policy
from slabcut.engine.indexing.conditions import Condition
from slabcut.engine.indexing.dimensions import AxisSelector, assign_axes, find_axis
from slabcut.engine.indexing.index_list import MAX_LIST_LENGTH, AxisIndices, create_indices, to_index_array
from slabcut.engine.indexing.labels import ValueMatches, resolve_value_selector
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.parser import CenterSelector, ValueSelector, parse_selection
from slabcut.engine.indexing.positions import RangeSelector
from slabcut.engine.indexing.text_input import parse_layout
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.operators.recipe import Recipe, Step
from slabcut.engine.types import Shape

if TYPE_CHECKING:
    from slabcut.engine.sources.base import ArrayMetadata

NEW_AXIS = "+"


@dataclass(frozen=True)
class Cut:
    """The immutable state of the cut editor. Each `with_` method returns a copy, and `recipe` converts it to steps."""

    axes: tuple[AxisCut, ...]
    source_layout: Layout
    """The layout of the source before any step."""
    layout: Layout
    policy: str = "error"
    """The `out_of_bounds_policy` of the `slice` steps."""
    fill_values: tuple[Any, ...] = ()
    axis_order: tuple[int | str, ...] = ()
    """For each result axis, its index in `axes` or the letter of an inserted axis. Empty keeps the source's order."""
    cast: Step | None = None
    extra_steps: tuple[Step, ...] = ()
    """The steps of a loaded recipe that no control can represent. They run unchanged."""
    expect: Step | None = None
    whole_file: Step | None = None
    """The `whole_file` step of an export of the whole file. It is not in `recipe`, which applies to one dataset."""
    mask: str = ""
    """The `source` argument of the `mask` step, or "" for none."""
    frame_filter: FrameFilter | None = None
    reductions: Mapping[int, AxisReduction] = field(default_factory=dict)
    """The reduction of each source axis that has one."""
    regions: RegionSet | None = None
    """The named regions. `axes`, and so `recipe`, have the active one."""
    get_coordinate_indexes: Callable[[Layout], tuple[CoordinateIndex, ...]] = field(default=lambda _: (), compare=False)
    """Returns `coordinate_indexes` for a layout, which determines the axes of the source's voxel size."""

    @classmethod
    def from_metadata(cls, metadata: ArrayMetadata) -> Cut:
        """Return the cut that selects all of the source that `metadata` describes."""
        axes, layout = tuple(map(AxisCut, metadata.shape)), metadata.layout
        return cls(axes, layout, layout, get_coordinate_indexes=cache(metadata.create_coordinate_indexes))

    @property
    def coordinate_indexes(self) -> tuple[CoordinateIndex, ...]:
        """The source's axis names and coordinates. Only cached coordinates are used, so a cut never reads a file."""
        return self.get_coordinate_indexes(self.layout)

    @property
    def shape(self) -> Shape:
        """The shape of the source, before the cut."""
        return tuple(axis_cut.extent for axis_cut in self.axes)

    @property
    def uses_slice_rules(self) -> bool:
        """True if edited bounds follow the `slice` operator's rules, so that `policy` applies to them."""
        return self.policy != "error"

    def get_bounds(self, axis: int) -> tuple[int, int]:
        """Return the begin and exclusive end on `axis` after the out-of-bounds policy, ignoring the step.

        Raise `SlabcutError` if the policy rejects the bounds.
        """
        axis_cut = self.axes[axis]
        return apply_policy(axis_cut.bounds, axis_cut.extent, f"axis {axis}", self.policy)

    def get_indices(self, axis: int) -> AxisIndices:
        """Return the source indices that are selected on `axis`, in the result's order, before any filter."""
        axis_cut = self.axes[axis]
        if axis_cut.listed_indices is not None:
            return axis_cut.listed_indices
        return range(*self.get_bounds(axis))[:: axis_cut.step if axis_cut.index is None else 1]

    def with_axis(self, axis: int, axis_cut: AxisCut) -> Cut:
        """Return a copy with `axis_cut` on `axis`."""
        return replace(self, axes=(*self.axes[:axis], axis_cut, *self.axes[axis + 1 :]))

    def with_bounds(self, axis: int, begin: int, end: int) -> Cut:
        """Return a copy that selects `begin:end` on `axis`, in the units that its bounds have now."""
        axis_cut = self.axes[axis]
        if (begin, end) == self.get_bounds(axis):
            return self
        return self.with_axis(axis, axis_cut.with_bounds(begin, end, use_slice_rules=self.uses_slice_rules))

    def with_policy(self, policy: str) -> Cut:
        """Return a copy with the out-of-bounds `policy`. For "error", bounds outside the data are first clamped."""

        def convert_axis_cut(axis_cut: AxisCut) -> AxisCut:
            """Return `axis_cut` with its range under the rules of `policy`, clamped to the data for "error"."""
            if axis_cut.is_full_range or not isinstance(axis_cut.selector, RangeSelector):
                return axis_cut
            bounds = (
                apply_policy(axis_cut.bounds, axis_cut.extent, "", "trim_to_shape")
                if policy == "error"
                else axis_cut.bounds
            )
            return axis_cut.with_bounds(*bounds, use_slice_rules=policy != "error")

        return replace(self, policy=policy, axes=tuple(map(convert_axis_cut, self.axes)))

    # The selection as text

    def get_original_selector(self, axis: int) -> ValueSelector | CenterSelector | None:
        """Return the value or center selector that the user typed for `axis`, if it still applies.

        A value selector applies only while its name resolves to `axis`, which a new layout can change.
        """
        selector = self.axes[axis].original_selector
        if not isinstance(selector, ValueSelector):
            return selector
        try:
            return selector if find_axis(selector.name, self.layout, self.coordinate_indexes)[0] == axis else None
        except SlabcutError:
            return None

    def _get_selector(self, axis: int) -> AxisSelector:
        """Return the selector that represents `axis` in `selection_text`."""
        axis_cut, (begin, end) = self.axes[axis], self.get_bounds(axis)
        if not axis_cut.squeeze and (original_selector := self.get_original_selector(axis)):
            return original_selector
        if axis_cut.index is not None:
            return axis_cut.index
        if axis_cut.squeeze and 0 <= begin < axis_cut.extent:
            return self.get_indices(axis)[0]
        if axis_cut.is_full_range or axis_cut.index_list or not (axis_cut.uses_slice_rules or self.policy == "pad"):
            return axis_cut.selector
        if axis_cut.step < 0:
            return (
                RangeSelector(end - 1, begin - 1 if begin else None, axis_cut.step)
                if end > begin
                else RangeSelector(0, 0)
            )
        is_unmodified = axis_cut.uses_slice_rules and not axis_cut.stop_is_size and axis_cut.bounds == (begin, end)
        return axis_cut.selector if is_unmodified else RangeSelector(begin, end, axis_cut.step)

    @property
    def selection_text(self) -> str:
        """The selection on all axes as text, which `with_selection` parses."""
        return format_selectors(self.layout, [self._get_selector(axis) for axis in range(len(self.axes))])

    def with_selection(self, text: str) -> Cut:
        """Return a copy with the selection `text`.

        NumPy's rules apply, except that under the policy "pad" a bound below 0 or past the end lies outside the data.
        Raise `SlabcutError` if `text` is invalid or would add an axis.
        """
        selectors = assign_axes(parse_selection(text), len(self.axes), self.layout, self.coordinate_indexes)
        cut = self
        for axis, selector in enumerate(selectors):
            if selector is None:
                raise UsageError("A selection here cannot add axes. Type the new axis under Order.")
            if selector == self._get_selector(axis):
                continue
            axis_cut = self.resolve_axis_cut(axis, selector)
            if isinstance(selector, RangeSelector):
                axis_cut = replace(axis_cut, uses_slice_rules=self.policy == "pad" and selector.step > 0)
            cut = cut.with_axis(axis, axis_cut)
        return cut

    def resolve_axis_cut(self, axis: int, selector: AxisSelector) -> AxisCut:
        """Return the `AxisCut` for `selector` on `axis`, with a value or center selector resolved to indices.

        Raise `SlabcutError` if a value selector's coordinates are not cached, or if it cannot be resolved.
        """
        axis_cut, coordinate_index = self.axes[axis], self.coordinate_indexes[axis]
        if isinstance(selector, CenterSelector):
            return axis_cut.with_selector(selector.to_range_selector(axis_cut.extent, f"axis {axis}"), selector)
        if not isinstance(selector, ValueSelector):
            return axis_cut.with_selector(selector)
        require_cached_coordinates(selector, coordinate_index)
        resolved = resolve_value_selector(selector, coordinate_index, range(axis_cut.extent))
        return axis_cut.with_selector(
            ListSelector.from_indices(resolved.positions) if isinstance(resolved, ValueMatches) else resolved, selector
        )

    def uses_axis_letters(self, text: str) -> bool:
        """Return True if the selection `text` names an axis by a layout letter instead of the file's axis name."""
        names = {coordinate_index.axis.name for coordinate_index in self.coordinate_indexes}
        return any(len(item.name) == 1 and item.name not in names for item in parse_selection(text))

    # The order of the result's axes

    @property
    def remaining_axes(self) -> list[int]:
        """The source axes that are not indexed, squeezed or projected."""
        return [axis for axis, axis_cut in enumerate(self.axes) if not (axis_cut.is_removed or self.is_projected(axis))]

    @property
    def result_axes(self) -> list[int | str]:
        """`axis_order` without the removed axes, and with the remaining axes that it does not list."""
        remaining_axes = self.remaining_axes
        entries = [entry for entry in self.axis_order if isinstance(entry, str) or entry in remaining_axes]
        for axis in remaining_axes:
            if axis not in entries:
                entries.insert(min(axis, len(entries)), axis)
        return entries

    @property
    def order_text(self) -> str:
        """The result's axis order: letters such as "FCHW" if they are unique, else axis numbers such as "0,2,1"."""
        letters = get_unique_letters(self.layout, self.remaining_axes)
        if letters is None:
            return ",".join(NEW_AXIS if isinstance(entry, str) else str(entry) for entry in self.result_axes)
        return "".join(entry if isinstance(entry, str) else self.layout[entry] for entry in self.result_axes)

    def with_order(self, text: str) -> Cut:
        """Return a copy with the axis order `text`.

        A new letter, or "+", inserts an axis of length 1. Empty `text` restores the source's order. Raise `UsageError`
        unless `text` names each remaining axis once.
        """
        remaining_axes = self.remaining_axes
        axis_by_number = {str(axis): axis for axis in remaining_axes}
        if get_unique_letters(self.layout, remaining_axes) is None or any(map(str.isdigit, text)):
            tokens = text.replace(",", " ").split()
            entries: list[int | str] = [
                axis_by_number.get(token, UNKNOWN_LETTER if token == NEW_AXIS else "") for token in tokens
            ]
        else:
            axis_by_letter = {self.layout[axis].upper(): axis for axis in remaining_axes}
            entries = [
                axis_by_letter.get(letter, letter.replace(NEW_AXIS, UNKNOWN_LETTER)) for letter in parse_layout(text)
            ]
        if entries and (
            "" in entries or sorted(entry for entry in entries if isinstance(entry, int)) != remaining_axes
        ):
            default_order = replace(self, axis_order=()).order_text
            raise UsageError(
                f"The order needs each of {default_order} once. Another letter, or {NEW_AXIS}, adds an axis."
            )
        return replace(self, axis_order=() if entries == remaining_axes else tuple(entries))

    # Filter and reductions

    def with_reduction(self, axis: int, reduction: AxisReduction | None) -> Cut:
        """Return a copy with `reduction` on `axis`, or with none there if it is None."""
        reductions = {other: value for other, value in self.reductions.items() if other != axis}
        return replace(self, reductions=reductions | ({axis: reduction} if reduction else {}))

    def get_reduction(self, axis: int) -> AxisReduction | None:
        """Return the reduction that applies to `axis`. That of an indexed or squeezed axis is dormant."""
        return None if self.axes[axis].is_removed else self.reductions.get(axis)

    def is_projected(self, axis: int) -> bool:
        """Return True if a `reduce` step removes `axis`."""
        reduction = self.get_reduction(axis)
        return reduction is not None and reduction.op == "reduce"

    def with_conditions(self, axis: int, conditions: Sequence[Condition]) -> Cut:
        """Return a copy that filters `axis` by `conditions`, in place of any other filter. No conditions remove it."""
        return replace(self, frame_filter=FrameFilter(axis, tuple(conditions)) if conditions else None)

    def keep_selection(self) -> Cut:
        """Return a copy with only the layout, the selection and the axis order, whose steps read no file."""
        return replace(self, mask="", frame_filter=None, reductions={}, cast=None, extra_steps=(), expect=None)

    def validate_filter_axis(self) -> None:
        """Raise `UsageError` if the filter's axis is indexed or squeezed."""
        if self.frame_filter and self.axes[self.frame_filter.axis].is_removed:
            raise UsageError("The filtered axis cannot be indexed or squeezed. Clear Filter, or select a range.")

    def with_frames(self, axis: int, kept_indices: AxisIndices, frames: range, *, include: bool) -> Cut:
        """Return a copy that includes `frames` on `axis` if `include`, and otherwise excludes them.

        `kept_indices` are the indices that pass the selection and the filter now. If all of the axis is kept, including
        keeps only `frames`. Including a frame that the filter may reject replaces the filter with a list. Raise
        `UsageError` if no frame would remain, or if the axis is too long for a list.
        """
        axis_cut, selected = self.axes[axis], self.get_indices(axis)
        is_filtered = self.frame_filter is not None and self.frame_filter.axis == axis
        if include and axis_cut.is_full_range and not is_filtered:
            return self.with_axis(axis, axis_cut.with_indices(frames))
        if max(len(selected), len(frames)) > MAX_LIST_LENGTH:
            raise UsageError(f"A list has at most {MAX_LIST_LENGTH:,} indices. Select a shorter range first.")
        old_indices = to_index_array(kept_indices if include else selected)
        is_in_frames = (old_indices >= frames.start) & (old_indices < frames.stop)
        indices = np.union1d(old_indices, to_index_array(frames)) if include else old_indices[~is_in_frames]
        if len(indices) == len(np.unique(old_indices) if include else old_indices):
            return self
        if not (indices := indices[(indices >= 0) & (indices < axis_cut.extent)]).size:
            raise UsageError("At least one frame must be kept.")
        cut = replace(self, frame_filter=None) if include and is_filtered else self
        return cut.with_axis(axis, axis_cut.with_indices(create_indices(indices)))

    # The recipe

    @cached_property
    def recipe(self) -> Recipe:
        """The steps that produce this cut from the source."""
        return build_recipe(self)

    @cached_property
    def regions_recipe(self) -> Recipe:
        """`recipe` with all the named regions instead of the active one. Raises `UsageError` if one is invalid."""
        return build_regions_recipe(self) if self.regions else self.recipe


def require_cached_coordinates(selector: ValueSelector, coordinate_index: CoordinateIndex) -> None:
    """Raise `SlabcutError` unless `coordinate_index` is cached, so that resolving `selector` reads no file."""
    if not coordinate_index.is_cached:
        is_too_long = coordinate_index.extent > config.max_cached_coordinates
        cause = f"are more than the window's {config.max_cached_coordinates:,}" if is_too_long else "cannot be read"
        hint = ", or use `slabcut export`" * is_too_long
        raise SlabcutError(f"The coordinates of {selector.name!r} {cause}. Select by index{hint}.")
