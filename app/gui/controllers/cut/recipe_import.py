"""Converts a recipe to the `Cut` that the window's controls edit, as far as they can represent it exactly."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from slabcut.engine import Recipe, SlabcutError, View
from slabcut.engine.editing.axis_cut import AxisCut
from slabcut.engine.editing.axis_reduction import AxisReduction
from slabcut.engine.editing.cut import Cut, require_cached_coordinates
from slabcut.engine.editing.cut_recipe import DEFAULT_METHODS, group_reductions
from slabcut.engine.editing.named_regions import merge_region_cuts
from slabcut.engine.execution.computed import find_computed_source, list_computed_sources
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.conditions import parse_conditions
from slabcut.engine.indexing.dimensions import AxisSelector, assign_axes
from slabcut.engine.indexing.parser import ValueSelector, parse_selection
from slabcut.engine.indexing.positions import Percent, Position, RangeSelector
from slabcut.engine.model.coordinates import preload_coordinates
from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.operators.arguments import resolve_axes, to_list, to_number_list
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.operators.filtering import resolve_frame_axis
from slabcut.engine.operators.image_decoding import starts_with_image_decoding
from slabcut.engine.operators.mask_text import decode_mask
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.reductions import resolve_axis_values, resolve_reduced_axes
from slabcut.engine.wholefile.options import split_recipe
from slabcut.widgets.cut_editor.reduction_controls import is_offered


def import_recipe(dataset_view: View, recipe: Recipe) -> tuple[View, Cut]:
    """Return the base view and the cut that together equal `recipe` applied to `dataset_view`.

    The base view includes the steps up to the last inflate step. Steps that the controls cannot represent become the
    cut's `extra_steps`. This reads frame offsets and coordinates, so call it on a worker thread. Raise `SlabcutError`
    if a step does not apply.
    """
    is_whole_file, (recipe, file_options) = recipe.is_whole_file, split_recipe(recipe)
    if is_whole_file and dataset_view.ndim > 2 and starts_with_image_decoding(recipe):
        recipe = Recipe(recipe.steps[1:])  # as in the plan, the recipe of a JPEG episode fits a raw one
    base_step_count = max(
        (step_number for step_number, step in enumerate(recipe.steps, 1) if step.op == "inflate"), default=0
    )
    base_recipe, cut_recipe = Recipe(recipe.steps[:base_step_count]), Recipe(recipe.steps[base_step_count:])
    if base_recipe.regions:
        raise SlabcutError("The window cannot edit regions that precede an inflate step.")
    base = dataset_view.apply(base_recipe)
    if cuts := {name: _import_steps(base, list(item.steps)) for name, item in cut_recipe.split_regions().items()}:
        cut = merge_region_cuts(cuts, choose_image_axes(base.shape, next(iter(cuts.values())).layout).plane_axes)
    else:
        cut = _import_steps(base, list(cut_recipe.steps))
    return base, replace(cut, whole_file=file_options.to_step() if is_whole_file else None)


def _import_steps(base: View, steps: list[Step]) -> Cut:
    """Return the cut of `base` that equals `steps`, which have no regions. Raise if a step does not apply."""
    expect_step = steps.pop() if steps and steps[-1].op == "expect" else None
    cut, view = Cut.from_metadata(base.expression.source.metadata), base
    preload_coordinates(cut.coordinate_indexes)
    _validate_steps(base, steps)
    merged_steps: list[Step] = []
    while steps:
        next_view = _apply_unfiltered(view, steps[:1])
        candidate = _merge_step(cut, steps[0], view.expression, next_view.expression)
        merged_steps.append(steps[0])
        if candidate is None or not _is_equivalent(base, candidate, merged_steps, next_view.expression):
            break
        cut, view, steps = candidate, next_view, steps[1:]
    return replace(cut, extra_steps=tuple(steps), expect=expect_step)


def _apply_unfiltered(view: View, steps: Sequence[Step]) -> View:
    """Return `view` after `steps` other than filters, which would scan the data. Those are evaluated on display."""
    return view.apply(Recipe(tuple(step for step in steps if step.op != "filter")))


def _validate_steps(view: View, steps: list[Step]) -> None:
    """Raise `SlabcutError` if `steps` do not apply to `view`, or if reapplying them would read stored coordinates."""
    for step in steps:
        input_expression, view = view.expression, _apply_unfiltered(view, [step])
        is_checked = step.op == "select" and find_computed_source(input_expression.source) is None
        selectors = _parse_indexers(step, input_expression) if is_checked else []
        indexers = (indexer for indexer in selectors if indexer is not None)
        for indexer, coordinate_index in zip(indexers, get_result_coordinate_indexes(input_expression), strict=False):
            if isinstance(indexer, ValueSelector):
                require_cached_coordinates(indexer, coordinate_index)


def _parse_indexers(step: Step, input_expression: ArrayExpression) -> list[AxisSelector | None]:
    """Return the selectors of the select `step` in the axis order of `input_expression`. None inserts an axis."""
    items = parse_selection(step.arguments.get("selection", ""))
    return assign_axes(
        items, input_expression.ndim, input_expression.layout, get_result_coordinate_indexes(input_expression)
    )


def _is_equivalent(base: View, cut: Cut, steps: list[Step], expected: ArrayExpression) -> bool:
    """Return True if `cut` has the reductions of `steps` in their order, and gives `expected` when applied to `base`.

    Filters are left out, as they are in `expected`.
    """

    def get_signature(expression: ArrayExpression) -> object:
        """Return the indices of each computed source's input and of `expression`, and its axes and dtype."""
        order = [min(axis, base.ndim) for axis in expression.axis_order]
        inputs = [source.input_expression for source in list_computed_sources(expression)]
        ranges = [stage.ranges[: base.ndim] for stage in (*inputs, expression)]
        return ranges, order, expression.shape, expression.layout, expression.dtype

    if cut.frame_filter and cut.axes[cut.frame_filter.axis].is_removed:
        return False
    if list(group_reductions(cut)) != [_get_operation(step) for step in steps if step.op in DEFAULT_METHODS]:
        return False
    try:
        return get_signature(_apply_unfiltered(base, cut.recipe.steps).expression) == get_signature(expected)
    except SlabcutError:
        return False


def _merge_step(
    cut: Cut, step: Step, input_expression: ArrayExpression, output_expression: ArrayExpression
) -> Cut | None:
    """Return `cut` extended by `step`, or None if a `Cut` cannot represent the combination.

    `step` transforms `input_expression` into `output_expression`.
    """
    ndim = len(cut.axes)
    if cut.cast:
        return None
    if step.op == "expect_axes":  # `Cut.recipe` generates this step
        return cut if input_expression.axis_order == tuple(range(ndim)) else None
    if step.op == "astype":
        return replace(cut, cast=step)
    if step.op == "with_layout":
        return (
            replace(cut, layout=output_expression.layout) if input_expression.axis_order == tuple(range(ndim)) else None
        )
    if step.op in ("transpose", "expand_dims"):
        letters = output_expression.layout.resize(output_expression.ndim, UNKNOWN_LETTER)
        entries = (
            axis if axis < ndim else letter for axis, letter in zip(output_expression.axis_order, letters, strict=True)
        )
        return replace(cut, axis_order=tuple(entries))
    if max(input_expression.axis_order, default=0) >= ndim:
        return None
    if step.op == "squeeze":
        for axis in set(input_expression.axis_order) - set(output_expression.axis_order):
            cut = cut.with_axis(axis, replace(cut.axes[axis], squeeze=True))
        return cut
    if step.op in DEFAULT_METHODS:
        return _merge_reduction(cut, step, input_expression)
    if cut.frame_filter or cut.reductions:
        return None  # the remaining operators do not commute with those
    if step.op == "filter":
        axis = input_expression.axis_order[resolve_frame_axis(input_expression, step.arguments.get("axis"))]
        return cut.with_conditions(axis, parse_conditions(step.arguments.get("condition", "")))
    if cut.mask:
        return None
    if step.op == "mask":
        is_path = decode_mask(source := step.arguments["source"]) is None
        return replace(cut, mask=source) if is_path else None
    if step.op == "select":
        return _merge_selection(cut, _parse_indexers(step, input_expression), input_expression)
    return _merge_slice(cut, dict(step.arguments), input_expression) if step.op == "slice" else None


def _get_operation(step: Step) -> tuple[str, str]:
    """Return the operator and the method of the bin, resize or reduce `step`."""
    return step.op, step.arguments.get("method", DEFAULT_METHODS[step.op]).strip().lower()


def _merge_reduction(cut: Cut, step: Step, expression: ArrayExpression) -> Cut | None:
    """Return `cut` extended by the bin, resize or reduce `step` on `expression`, or None if that is impossible."""
    arguments = step.arguments
    if step.op == "reduce":
        sizes = dict.fromkeys(resolve_reduced_axes(expression, arguments.get("axes"), arguments.get("axis_names")), 0)
    else:
        name = "factors" if step.op == "bin" else "shape"
        sizes = resolve_axis_values(expression, arguments.get("axes"), arguments.get(name), step.op, name)
    for input_axis, size in sizes.items():
        axis, reduction = expression.axis_order[input_axis], AxisReduction(*_get_operation(step), size)
        if axis in cut.reductions or not is_offered(reduction):
            return None
        cut = cut.with_reduction(axis, reduction)
    return cut


def _merge_selection(cut: Cut, indexers: list[AxisSelector | None], input_expression: ArrayExpression) -> Cut | None:
    """Return `cut` extended by `indexers`, one for each axis of `input_expression`, or None if that is impossible."""
    for axis, indexer in zip(input_expression.axis_order, indexers, strict=False):
        axis_cut = cut.axes[axis]
        if indexer == RangeSelector():
            continue
        has_channel_fills = len(cut.fill_values) > 1 and axis == cut.layout.channel_index
        if indexer is None or (has_channel_fills and axis_cut.is_full_range):
            return None  # fill values are per channel, so channels cannot be selected before padding
        if axis_cut.is_full_range:
            axis_cut = replace(cut.resolve_axis_cut(axis, indexer), squeeze=axis_cut.squeeze)
        elif (
            axis_cut.uses_slice_rules
            and axis_cut.step == 1
            and isinstance(indexer, RangeSelector)
            and indexer == RangeSelector(step=indexer.step)
        ):
            axis_cut = replace(axis_cut, step=indexer.step)
        else:
            return None
        cut = cut.with_axis(axis, axis_cut)
    return cut


def _merge_slice(cut: Cut, arguments: dict[str, Any], expression: ArrayExpression) -> Cut | None:
    """Return `cut` extended by a slice step with `arguments` on `expression`, or None if that is impossible."""
    slice_axes = resolve_axes(expression, arguments.get("axes"), arguments.get("axis_names"), "slice")
    slice_axes = slice_axes or list(range(expression.ndim))
    policy = arguments.get("out_of_bounds_policy", "error").strip().lower()
    fill_values = tuple(to_list(arguments.get("fill_values")))
    has_slice = any(axis_cut.uses_slice_rules for axis_cut in cut.axes)
    has_conflict = has_slice and (policy, fill_values) != (cut.policy, cut.fill_values)
    if (
        "anchor" in arguments
        or has_conflict
        or not all(cut.axes[expression.axis_order[input_axis]].is_full_range for input_axis in slice_axes)
    ):
        return None
    if len(cut.fill_values) > 1 and expression.layout.channel_index in slice_axes:
        return None

    def get_position(index: int, *names: str) -> Position | None:
        """Return element `index` of the first of the arguments `names` that is given. A `rel_` value is a `Percent`."""
        for name in names:
            if values := to_number_list(arguments.get(name), name):
                value = values[index % len(values)]
                return Percent((Decimal(repr(value)) * 100).normalize()) if name.startswith("rel_") else int(value)
        return None

    cut = replace(cut, policy=policy, fill_values=fill_values)
    for index, input_axis in enumerate(slice_axes):
        axis, size = expression.axis_order[input_axis], get_position(index, "shape", "rel_shape")
        start = get_position(index, "start", "rel_start")
        stop = get_position(index, "end", "rel_end") if size is None else size
        cut = cut.with_axis(
            axis, AxisCut(cut.axes[axis].extent, start, stop, uses_slice_rules=True, stop_is_size=size is not None)
        )
    return cut
