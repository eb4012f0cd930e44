"""Converts a `Cut` to the steps of a recipe, in the order of the command line's options."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.editing.named_regions import list_region_cuts, with_axis_cuts
from slabcut.engine.indexing.conditions import find_frame_axis, format_conditions
from slabcut.engine.indexing.dimensions import AxisSelector
from slabcut.engine.indexing.parser import SelectionItem, ValueSelector, format_selection
from slabcut.engine.indexing.positions import RangeSelector
from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.model.layout import Layout
from slabcut.engine.operators.recipe import Recipe, Step
from slabcut.engine.operators.regions import REGIONS

if TYPE_CHECKING:
    from slabcut.engine.editing.cut import Cut

DEFAULT_METHODS = {"bin": "mean", "resize": "", "reduce": ""}
"""The method that each reducing operator has if its step names none."""


def build_recipe(cut: Cut) -> Recipe:
    """Return the steps that produce `cut` from its source."""
    return _build_steps(cut, *_get_axis_check(cut))


def build_regions_recipe(cut: Cut) -> Recipe:
    """Return the steps that produce all the named regions of `cut`: a `regions` step, and those that they share."""
    assert cut.regions is not None
    axes, region_cuts = cut.regions.axes, list_region_cuts(cut)
    # The check must cover each axis that any region cuts.
    check, from_end = _get_axis_check(with_axis_cuts(cut, axes, [AxisCut(0, stop=1)] * len(axes)))
    selections = []
    for region_cut in region_cuts:
        selectors = [
            region_cut.get_original_selector(axis) or axis_cut.selector if axis in axes else RangeSelector()
            for axis, axis_cut in enumerate(region_cut.axes)
        ]
        selections.append(format_selectors(cut.layout, selectors, from_end) or "...")
    step = Step.from_arguments(REGIONS, names=[item.name for item in cut.regions.items], selections=selections)
    return _build_steps(with_axis_cuts(cut, axes, [AxisCut(0)] * len(axes)), check, from_end, step)


def _build_steps(cut: Cut, check: Step | None, from_end: bool, regions_step: Step | None = None) -> Recipe:
    """Return the recipe of `cut` with `check` and `regions_step`. With `from_end`, axes count from the last one."""
    unindexed_axes = [axis for axis, axis_cut in enumerate(cut.axes) if axis_cut.index is None]
    steps = (
        check,
        Step.from_arguments("with_layout", layout=cut.layout) if cut.layout != cut.source_layout else None,
        regions_step,
        *_iter_selection_steps(cut, unindexed_axes, from_end),
        Step.from_arguments("mask", source=cut.mask) if cut.mask else None,
        _create_filter_step(cut, unindexed_axes),
        *_iter_reduction_steps(cut, unindexed_axes, from_end),
        *_iter_reorder_steps(cut),
        cut.cast,
        *cut.extra_steps,
        cut.expect,
    )
    return Recipe(tuple(filter(None, steps)))


def _get_axis_check(cut: Cut) -> tuple[Step | None, bool]:
    """Return the `expect_axes` step, if one is needed, and whether the recipe counts axes from the end.

    The step rejects a source on which the recipe would cut other axes. Counting from the end lets a region fit any
    number of leading axes.
    """
    cut_axes = [
        axis
        for axis, axis_cut in enumerate(cut.axes)
        if axis_cut.squeeze
        or cut.get_reduction(axis)
        or (cut.frame_filter and cut.frame_filter.axis == axis)
        or not (axis_cut.is_full_range or isinstance(cut.get_original_selector(axis), ValueSelector))
    ]
    rank, plane = len(cut.axes), choose_image_axes(cut.shape, cut.source_layout).plane_axes
    if cut.layout != cut.source_layout:
        # `with_layout` checks the rank.
        typed_plane = choose_image_axes(cut.shape, cut.layout).plane_axes
        if not set(cut_axes) & set(typed_plane):
            return None, False
        if typed_plane == plane:
            return Step.from_arguments("expect_axes", image_axes=plane), False
        # The user corrected the default image, which says nothing of a source with other labels than this one.
        layouts = [layout for layout in (cut.layout, cut.source_layout) if layout]
        return Step.from_arguments("expect_axes", layouts=layouts), False
    used_axes = list(range(rank)) if cut.axis_order else cut_axes
    if not used_axes or get_unique_letters(cut.layout, used_axes):
        return None, False
    if set(used_axes) <= set(plane) and len(plane) == 2 and not (cut.axis_order or cut.extra_steps):
        return Step.from_arguments("expect_axes", image_axes=[axis - rank for axis in plane]), True
    return Step.from_arguments("expect_axes", image_axes=plane or None, ndim=rank), False


def _iter_selection_steps(cut: Cut, unindexed_axes: list[int], from_end: bool) -> Iterator[Step]:
    """Yield the `select` and `slice` steps of `cut`, which leave the source axes `unindexed_axes`.

    With `from_end`, axis positions count from the last axis.
    """
    selectors = [
        cut.get_original_selector(axis)
        or (RangeSelector() if axis_cut.uses_slice_rules and axis_cut.index is None else axis_cut.selector)
        for axis, axis_cut in enumerate(cut.axes)
    ]
    if text := format_selectors(cut.layout, selectors, from_end):
        yield Step.from_arguments("select", selection=text)

    layout, axis_cuts = cut.layout.take(unindexed_axes), [cut.axes[axis] for axis in unindexed_axes]
    offset = -len(axis_cuts) if from_end else 0
    # One slice step takes one kind of start and stop. Channels are sliced first, to match the fill value count.
    groups: dict[tuple[str, ...], list[int]] = {}
    for axis, axis_cut in enumerate(axis_cuts):
        if axis_cut.uses_slice_rules and axis_cut.slice_arguments:
            groups.setdefault(tuple(axis_cut.slice_arguments), []).append(axis)
    for keys, axes in sorted(groups.items(), key=lambda group: layout.channel_index not in group[1]):
        yield Step.from_arguments(
            "slice",
            **_create_axes_argument(layout, axes, offset),
            **{key: [axis_cuts[axis].slice_arguments[key] for axis in axes] for key in keys},
            out_of_bounds_policy=cut.policy if cut.uses_slice_rules else None,
            fill_values=cut.fill_values if cut.policy == "pad" and cut.fill_values else None,
        )
    strides = [RangeSelector(step=axis_cut.step if axis_cut.uses_slice_rules else 1) for axis_cut in axis_cuts]
    if text := format_selectors(layout, strides, from_end):
        yield Step.from_arguments("select", selection=text)


def _create_filter_step(cut: Cut, input_axes: list[int]) -> Step | None:
    """Return the `filter` step of `cut` for an input with the source axes `input_axes`, or None if it has none."""
    if cut.frame_filter is None:
        return None
    layout, axis = cut.layout.take(input_axes), input_axes.index(cut.frame_filter.axis)
    return Step.from_arguments(
        "filter",
        condition=format_conditions(cut.frame_filter.conditions),
        axis=None if axis == find_frame_axis(layout) else get_unique_letters(layout, [axis]) or axis,
    )


def group_reductions(cut: Cut) -> dict[tuple[str, str], list[int]]:
    """Return the source axes of each reduction step of `cut` by its operator and method, in the order of the steps.

    Of different methods, that of the last axis applies first, so that a maximum along Z precedes a mean along T.
    """
    groups: dict[tuple[str, str], list[int]] = {}
    for op in DEFAULT_METHODS:
        for axis in reversed(range(len(cut.axes))):
            if (reduction := cut.get_reduction(axis)) and reduction.op == op:
                groups.setdefault((op, reduction.method), []).insert(0, axis)
    return groups


def _iter_reduction_steps(cut: Cut, input_axes: list[int], from_end: bool) -> Iterator[Step]:
    """Yield the `bin`, `resize`, `reduce` and `squeeze` steps of `cut` for an input with the source axes `input_axes`.

    With `from_end`, axis positions count from the last axis.
    """

    def create_axes_argument(source_axes: list[int]) -> dict[str, Any]:
        """Return the argument that names `source_axes` among the current `input_axes`."""
        axes = list(map(input_axes.index, source_axes))
        return _create_axes_argument(cut.layout.take(input_axes), axes, -len(input_axes) if from_end else 0)

    for (op, method), source_axes in group_reductions(cut).items():
        axes_argument = create_axes_argument(source_axes)
        if op == "reduce":
            yield Step.from_arguments(op, method=method, **axes_argument)
            input_axes = [axis for axis in input_axes if axis not in source_axes]
        else:
            yield Step.from_arguments(
                op,
                axes=list(axes_argument.get("axis_names") or axes_argument["axes"]),
                **{"factors" if op == "bin" else "shape": [cut.reductions[axis].size for axis in source_axes]},
                method=None if method == DEFAULT_METHODS[op] else method,
            )
    if squeezed_axes := [axis for axis in input_axes if cut.axes[axis].squeeze]:
        yield Step.from_arguments("squeeze", **create_axes_argument(squeezed_axes))


def _iter_reorder_steps(cut: Cut) -> Iterator[Step]:
    """Yield the `expand_dims` and `transpose` steps that `axis_order` needs."""
    result_axes, remaining_axes = cut.result_axes, cut.remaining_axes
    new_axes = {result_index: entry for result_index, entry in enumerate(result_axes) if isinstance(entry, str)}
    if new_axes:
        yield Step.from_arguments(
            "expand_dims", axes=list(new_axes), new_axis_names="".join(new_axes.values()) if cut.layout else None
        )
    index_by_axis = dict(
        zip(remaining_axes, (index for index in range(len(result_axes)) if index not in new_axes), strict=True)
    )
    order = [
        result_index if isinstance(entry, str) else index_by_axis[entry]
        for result_index, entry in enumerate(result_axes)
    ]
    if order != sorted(order):
        letters = Layout(
            "".join(entry if isinstance(entry, str) else cut.layout[entry : entry + 1] for entry in result_axes)
        )
        yield Step.from_arguments("transpose", layout=get_unique_letters(letters, list(range(len(order)))) or order)


def get_unique_letters(layout: Layout, axes: list[int]) -> str | None:
    """Return the letters of `axes` in `layout`, or None unless each of them identifies exactly one axis."""
    if len(layout) <= max(axes, default=0):
        return None
    letters = layout.take(axes)
    return (
        letters if all(letter.isalpha() and layout.upper().count(letter.upper()) == 1 for letter in letters) else None
    )


def _create_axes_argument(layout: Layout, axes: list[int], offset: int) -> dict[str, Any]:
    """Return the argument `axis_names` if `axes` have unique letters, or else `axes` with `offset` added to each."""
    letters = get_unique_letters(layout, axes)
    return {"axis_names": letters} if letters else {"axes": [axis + offset for axis in axes]}


def format_selectors(layout: Layout, selectors: Sequence[AxisSelector], from_end: bool = False) -> str:
    """Return the selection text for `selectors`, one for each axis, by letter if `layout` allows it.

    Otherwise the text is positional, and with `from_end` it starts with "...".
    """
    items = {
        axis: SelectionItem(selector, selector.name)
        for axis, selector in enumerate(selectors)
        if isinstance(selector, ValueSelector)
    }
    indexed_axes = [
        axis for axis, selector in enumerate(selectors) if selector != RangeSelector() and axis not in items
    ]
    if get_unique_letters(layout, indexed_axes):
        items |= {axis: SelectionItem(selectors[axis], layout[axis]) for axis in indexed_axes}
        return format_selection(items[axis] for axis in sorted(items))
    positional = [
        SelectionItem(RangeSelector() if axis in items else selector) for axis, selector in enumerate(selectors)
    ]
    if from_end and indexed_axes:
        return format_selection([SelectionItem(...), *positional[min(indexed_axes) :], *items.values()])
    return format_selection([*positional[: max(indexed_axes, default=-1) + 1], *items.values()])
