"""The named regions of a `Cut`. The cut's own axes hold the active region, so every control edits that one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.errors import UsageError
from slabcut.engine.indexing.positions import RangeSelector
from slabcut.engine.operators.regions import normalize_region_names

if TYPE_CHECKING:
    from slabcut.engine.editing.cut import Cut


class NamedRegion(NamedTuple):
    """One region. Its color and its visibility only affect the display."""

    name: str
    axis_cuts: tuple[AxisCut, ...]
    """The selection on each axis of its `RegionSet`. That of the active region is outdated."""
    color_index: int
    is_visible: bool = True


class RegionSet(NamedTuple):
    """At least one region. They differ on the source `axes`, and share the rest of the cut."""

    axes: tuple[int, ...]
    items: tuple[NamedRegion, ...]
    active_index: int = 0

    @property
    def active(self) -> NamedRegion:
        """The region that the cut's axes hold."""
        return self.items[self.active_index]


def get_axis_cuts(cut: Cut, axes: Sequence[int]) -> tuple[AxisCut, ...]:
    """Return the selection of `cut` on `axes` by NumPy's rules. Raise `UsageError` if a region cannot have it."""
    axis_cuts = []
    for axis in axes:
        axis_cut, (begin, end) = cut.axes[axis], cut.get_bounds(axis)
        if axis_cut.is_removed:
            raise UsageError("The axes of named regions cannot be indexed or squeezed. Select a range.")
        if begin < 0 or end > axis_cut.extent:
            raise UsageError("A named region must lie inside the data.")
        if axis_cut.uses_slice_rules and not axis_cut.index_list:
            indices = range(begin, end)[:: axis_cut.step] or range(0)
            stop = None if indices.stop < 0 else indices.stop
            axis_cut = axis_cut.with_selector(RangeSelector(indices.start, stop, indices.step))
        axis_cuts.append(axis_cut)
    return tuple(axis_cuts)


def with_axis_cuts(cut: Cut, axes: Sequence[int], axis_cuts: Sequence[AxisCut]) -> Cut:
    """Return `cut` with `axis_cuts` on `axes`, which keep their current extents."""
    for axis, axis_cut in zip(axes, axis_cuts, strict=True):
        cut = cut.with_axis(axis, replace(axis_cut, extent=cut.shape[axis]))
    return cut


def list_region_cuts(cut: Cut) -> list[Cut]:
    """Return, for each named region of `cut`, the cut without regions that gives that region's result."""
    regions, plain_cut = cut.regions, replace(cut, regions=None)
    if regions is None:
        return []
    return [with_axis_cuts(plain_cut, regions.axes, item.axis_cuts) for item in _store_active(cut).items]


def _store_active(cut: Cut) -> RegionSet:
    """Return the regions of `cut`, with the active one brought up to date."""
    assert cut.regions is not None
    return _replace_item(cut.regions, cut.regions.active_index, axis_cuts=get_axis_cuts(cut, cut.regions.axes))


def _replace_item(regions: RegionSet, index: int, **changes: object) -> RegionSet:
    """Return `regions` with `changes` to the fields of the region `index`."""
    item = regions.items[index]._replace(**changes)  # type: ignore[arg-type]
    return regions._replace(items=(*regions.items[:index], item, *regions.items[index + 1 :]))


def add_region(cut: Cut, axes: Sequence[int]) -> Cut:
    """Return `cut` with its current selection as a new, active region. The first region fixes the regions' `axes`."""
    regions = _store_active(cut) if cut.regions else RegionSet(tuple(sorted(axes)), ())
    names, color_indices = [item.name for item in regions.items], {item.color_index for item in regions.items}
    name = next(str(number) for number in itertools.count(len(names) + 1) if str(number) not in names)
    normalize_region_names([*names, name])  # raises if there are too many
    color_index = next(index for index in itertools.count() if index not in color_indices)
    item = NamedRegion(name, get_axis_cuts(cut, regions.axes), color_index)
    return replace(cut, regions=RegionSet(regions.axes, (*regions.items, item), len(names)))


def select_region(index: int, cut: Cut) -> Cut:
    """Return `cut` with the region `index` active."""
    if cut.regions is None or index == cut.regions.active_index:
        return cut
    regions = _store_active(cut)._replace(active_index=index)
    return with_axis_cuts(replace(cut, regions=regions), regions.axes, regions.active.axis_cuts)


def rename_region(index: int, text: str, cut: Cut) -> Cut:
    """Return `cut` with the name `text` for the region `index`. Raise `UsageError` if it is invalid or in use."""
    assert cut.regions is not None
    other_names = [item.name for other_index, item in enumerate(cut.regions.items) if other_index != index]
    return replace(
        cut, regions=_replace_item(cut.regions, index, name=normalize_region_names([*other_names, text])[-1])
    )


def set_region_visible(index: int, is_visible: bool, cut: Cut) -> Cut:
    """Return `cut` with the region `index` shown if `is_visible`, and otherwise hidden."""
    assert cut.regions is not None
    return replace(cut, regions=_replace_item(cut.regions, index, is_visible=is_visible))


def remove_region(index: int, cut: Cut) -> Cut:
    """Return `cut` without the region `index`. The selection of the last one stays, as an unnamed region."""
    if cut.regions is None or len(cut.regions.items) == 1:
        return replace(cut, regions=None)
    if index == cut.regions.active_index:
        cut = select_region(index - 1 if index else 1, cut)
    regions = _store_active(cut)
    items = regions.items[:index] + regions.items[index + 1 :]
    return replace(cut, regions=RegionSet(regions.axes, items, regions.active_index - (index < regions.active_index)))


def restore_editor_state(cut: Cut, previous: RegionSet | None) -> Cut:
    """Return `cut`, which was imported from a recipe, with what that recipe did not store of the regions `previous`.

    Those are the colors, the visibility, the active region, and the axes on which the regions may differ but do not.
    """
    regions = cut.regions
    if not (regions and previous and [item.name for item in regions.items] == [item.name for item in previous.items]):
        return cut
    shared_axes = (axis for axis in previous.axes if axis < len(cut.axes) and cut.axes[axis].is_full_range)
    axes = tuple(sorted({*regions.axes, *shared_axes}))
    items = tuple(
        item._replace(axis_cuts=get_axis_cuts(region_cut, axes))
        for item, region_cut in zip(previous.items, list_region_cuts(cut), strict=True)
    )
    return select_region(previous.active_index, replace(cut, regions=RegionSet(axes, items, regions.active_index)))


def merge_region_cuts(cuts_by_name: dict[str, Cut], plane_axes: Sequence[int]) -> Cut:
    """Return one cut with `cuts_by_name` as its regions, which may also differ on `plane_axes` from then on.

    Raise `UsageError` if the cuts differ in more than their ranges and lists.
    """
    cuts = list(cuts_by_name.values())
    axes = tuple(
        axis
        for axis, axis_cut in enumerate(cuts[0].axes)
        if any(cut.axes[axis] != axis_cut for cut in cuts)
        or (axis in plane_axes and not (axis_cut.is_removed or axis_cut.uses_slice_rules))
    )
    items = tuple(
        NamedRegion(name, get_axis_cuts(cut, axes), index) for index, (name, cut) in enumerate(cuts_by_name.items())
    )
    merged_cut = replace(cuts[0], regions=RegionSet(axes, items))
    if any(with_axis_cuts(cuts[0], axes, [cut.axes[axis] for axis in axes]) != cut for cut in cuts):
        raise UsageError("The window edits only regions that differ in ranges and lists. Use `slabcut export`.")
    return merged_cut
