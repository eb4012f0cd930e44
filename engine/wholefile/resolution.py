"""Resolves a recipe on the main array and its peers, which gives the steps of each dimension."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression, PadStage
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.conditions import format_conditions, parse_conditions
from slabcut.engine.indexing.dimensions import find_axis
from slabcut.engine.indexing.index_list import AxisIndices, create_indices, to_index_array
from slabcut.engine.indexing.parser import parse_selection
from slabcut.engine.operators.axes import get_result_coordinate_indexes
from slabcut.engine.operators.filtering import resolve_filter
from slabcut.engine.operators.masking import MaskedSource
from slabcut.engine.operators.recipe import Recipe, Step
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.wholefile.arrays import apply_array_steps, get_role_method, open_array
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.steps import ArrayStep

FilterCache: TypeAlias = dict[tuple[str, str], Step]
"""The selection that each filter resolved to, by the array's path and the recipe so far."""

VALUE_OPERATORS = ("mask", "astype", "with_values")
_SELECTING_OPERATORS = ("select", "slice", "filter", "squeeze", "squeeze_all", "expect")
_MAIN_ONLY_OPERATORS = ("expect_axes", "expect")
_DEFAULT_METHODS = {"bin": "mean", "resize": "linear", "reduce": "mean"}


class DimensionStep(NamedTuple):
    """One step of the recipe, with the argument of `ArrayStep` for each dimension that it changes."""

    step: Step
    arguments: dict[Dimension, Any]

    def to_array_step(self, dimensions: tuple[Dimension, ...]) -> ArrayStep | None:
        """Return the step for an array with `dimensions`, or None if it changes none of them."""
        op, arguments = self.step.op, self.arguments
        by_axis = {axis: arguments[dimension] for axis, dimension in enumerate(dimensions) if dimension in arguments}
        if not by_axis:
            return None
        if op not in _DEFAULT_METHODS:
            return ArrayStep("select", by_axis)
        return ArrayStep(op, by_axis, str(self.step.arguments.get("method", _DEFAULT_METHODS[op])).strip().lower())


class RecipeResolver:
    """Applies a recipe to the `leaders`: the main array, and the peers that have dimensions of their own."""

    def __init__(
        self, graph: DimensionGraph, leaders: list[str], context: ExecutionContext, filter_cache: FilterCache
    ) -> None:
        """Open the `leaders` of `graph`, without those whose dimensions all belong to earlier ones.

        Filters are looked up in `filter_cache`, or else read their values in `context`.
        """
        self._graph, self._context, self._filter_cache = graph, context, filter_cache
        self.steps: list[DimensionStep] = []
        self.expressions: dict[str, ArrayExpression] = {}
        """The result of the steps so far for each leader."""
        self.longitude_origins: dict[Dimension, float] = {}
        """For each dimension that is selected across the seam, the start of the 360 degrees of its coordinates."""
        self.mask_dimensions: dict[str, tuple[Dimension, ...]] = {}
        """By the `source` of each mask, the main array's dimensions from the first that this mask has."""
        self._owners: dict[Dimension, str] = {}
        for path in leaders:
            if not self.expressions or not self._owners.keys() >= set(graph.get_dimensions(path)):
                self.expressions[path] = open_array(graph, path)
                self._owners |= {key: path for key in graph.get_dimensions(path) if key not in self._owners}

    def resolve(self, recipe: Recipe) -> None:
        """Append a `DimensionStep` to `steps` for each step of `recipe`. Raise `SlabcutError` if one does not fit."""
        for step in recipe.steps:
            self.steps.append(dimension_step := DimensionStep(step, {}))
            leader_step, other_steps = self._split_by_carrier(step)
            for path, other_step in other_steps.items():
                before = apply_array_steps(open_array(self._graph, path), self._list_array_steps(path, self.steps[:-1]))
                self._record_changes(path, before, _apply_step(before, other_step))
            for position, path in enumerate(self.expressions if leader_step else ()):
                assert leader_step
                if not position:
                    self._apply_to_main(path, leader_step)
                elif step.op not in _MAIN_ONLY_OPERATORS:
                    self._apply_to_peer(path, leader_step, dimension_step)

    def _list_array_steps(self, path: str, steps: list[DimensionStep]) -> list[ArrayStep]:
        """Return those of `steps` that change an axis of the array `path`."""
        dimensions = self._graph.get_dimensions(path)
        return list(filter(None, (step.to_array_step(dimensions) for step in steps)))

    def _apply_to_main(self, path: str, step: Step) -> None:
        """Apply `step` to the first leader, `path`, and record its effect on each dimension."""
        before = self.expressions[path]
        self.expressions[path] = after = self._apply_cached(path, before, step)
        self._record_changes(path, before, after)
        if step.op == "mask" and isinstance(after.source, MaskedSource):
            extents = after.source.applied_mask.shape
            varying_axes = [axis for axis, extent in enumerate(extents) if extent > 1]
            first_axis = min([*varying_axes, len(extents) - after.source.mask_rank])
            self.mask_dimensions[step.arguments["source"]] = self._graph.get_dimensions(path)[first_axis:]

    def _apply_to_peer(self, path: str, step: Step, dimension_step: DimensionStep) -> None:
        """Resolve `step` for the dimensions that only the peer `path` has, and apply the whole `dimension_step`."""
        before, dimensions = self.expressions[path], self._graph.get_dimensions(path)
        if step.op == "with_layout" and len(step.arguments.get("layout", "")) != before.ndim:
            return
        try:
            # A filter acts on the frames, which are resolved once.
            if step.op != "filter" or self._owners[dimensions[0]] == path:
                after = self._apply_cached(path, before, step)
                self._record_changes(path, before, after)
                if step.op not in _SELECTING_OPERATORS or all(self._owners[key] == path for key in dimensions):
                    self.expressions[path] = after
                    return
        except SlabcutError as error:
            error.args = (f"For {escape_text(path)}: {error}",)
            raise
        self.expressions[path] = apply_array_steps(before, self._list_array_steps(path, [dimension_step]))

    def _apply_cached(self, path: str, expression: ArrayExpression, step: Step) -> ArrayExpression:
        """Return `expression`, the array `path` so far, after `step`. A filter's result is looked up in the cache."""
        if step.op != "filter":
            role_method = get_role_method(self._graph, path, step)
            return _apply_step(
                expression, Step(step.op, {**step.arguments, "method": role_method}) if role_method else step
            )
        key = (path, Recipe(tuple(dimension_step.step for dimension_step in self.steps)).to_json())
        if key not in self._filter_cache:
            self._filter_cache[key] = resolve_filter(
                expression, self._context, **self._localize_filter(path, step.arguments)
            )
        return _apply_step(expression, self._filter_cache[key])

    def _localize_filter(self, path: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the filter `arguments` for the leader `path`. A dataset of another episode becomes that of its own."""
        own_episode = self._graph.find_episode(path)
        conditions = []
        for condition in parse_conditions(arguments.get("condition")):
            if own_episode and (episode := self._graph.find_episode(condition.subject)):
                condition = condition._replace(subject=own_episode + condition.subject.removeprefix(episode))
            conditions.append(condition)
        return {**arguments, "condition": format_conditions(conditions)} if own_episode else arguments

    def _record_changes(self, path: str, before: ArrayExpression, after: ArrayExpression) -> None:
        """Add the difference between `before` and `after` to the current step, for the dimensions that `path` owns."""
        step, arguments = self.steps[-1]
        dimensions = self._graph.get_dimensions(path)
        self.longitude_origins |= {dimensions[axis]: origin for axis, origin in after.longitude_origins.items()}
        for axis, argument in _iter_axis_changes(step.op, before, after):
            if self._owners.get(dimensions[axis], path) == path:
                arguments[dimensions[axis]] = argument

    def _split_by_carrier(self, step: Step) -> tuple[Step | None, dict[str, Step]]:
        """Split off the parts of `step` that name a dimension which the main array lacks.

        Return the rest, or None if there is none, and each part by the path of an array that has its dimension.
        """
        if not (names := _list_axis_names(step)):
            return step, {}
        main = next(iter(self.expressions.values()))
        positions_by_path: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            path = "" if _has_axis(main, name) else self._find_carrier(name)
            positions_by_path.setdefault(path, []).append(position)
        if list(positions_by_path) == [""]:
            return step, {}
        steps = {path: _take_axes(step, positions) for path, positions in positions_by_path.items()}
        return steps.pop("", None), steps

    def _find_carrier(self, name: str) -> str:
        """Return the path of an array that declares a dimension called `name`, preferring data to coordinates."""
        paths = [
            node.path
            for node in self._graph.tree.nodes.values()
            if not node.is_dimension_only and any(path.rpartition("/")[2] == name for path in node.dimensions if path)
        ]
        return min(paths, key=self._graph.roles.__contains__, default="")


def _apply_step(expression: ArrayExpression, step: Step) -> ArrayExpression:
    """Return `expression` after `step`. Raise `UsageError` if other arrays could not follow that step."""
    is_supported = step.op in (*_SELECTING_OPERATORS, *_DEFAULT_METHODS, *VALUE_OPERATORS, "with_layout", "expect_axes")
    result = OPERATORS[step.op].apply(expression, step.arguments) if is_supported else None
    if (
        result is None
        or len(result.ranges) > len(expression.ranges)
        or any(isinstance(stage, PadStage) for stage in result.stages[len(expression.stages) :])
    ):
        raise UsageError(
            f"A whole file cannot follow the step {step.op} here, since it keeps the order of its axes, and adds "
            "neither axes nor padding. Export the dataset alone instead."
        )
    if step.op in ("bin", "resize") and result.shape == expression.shape:
        # No dimension changes, so the other arrays are copied. The type and packing of this one must stay too.
        if isinstance(result.source, ReducedSource) and result.source.reducer.method == "std":
            raise UsageError("In a whole file, the method std needs a bin factor above 1.")
        return expression
    return result


def _iter_axis_changes(op: str, before: ArrayExpression, after: ArrayExpression) -> Iterator[tuple[int, Any]]:
    """Yield each source axis that the operator `op` changed from `before` to `after`, with its `ArrayStep` argument."""
    for axis in before.axis_order:
        old_indices, new_indices, is_removed = before.ranges[axis], after.ranges[axis], axis not in after.axis_order
        if op in _SELECTING_OPERATORS:
            if is_removed or new_indices != old_indices:
                positions = _find_positions(old_indices, new_indices)
                yield axis, int(positions[0]) if is_removed else positions
        elif op == "reduce" and is_removed:
            yield axis, None
        elif op == "resize" and len(new_indices) != len(old_indices):
            yield axis, len(new_indices)
        elif op == "bin" and len(new_indices) != len(old_indices):
            assert isinstance(after.source, ReducedSource)
            yield axis, after.source.factors[axis]


def _find_positions(old_indices: AxisIndices, new_indices: AxisIndices) -> AxisIndices:
    """Return the position in `old_indices` of each of `new_indices`. Of repeated indices, any one is equivalent."""
    if isinstance(old_indices, range) and isinstance(new_indices, range):
        if not new_indices:
            return range(0)
        start = old_indices.index(new_indices[0])
        step = new_indices.step // old_indices.step if len(new_indices) > 1 else 1
        return range(start, start + step * len(new_indices), step)
    if isinstance(old_indices, range):
        return create_indices((to_index_array(new_indices) - old_indices.start) // old_indices.step)
    old_array = to_index_array(old_indices)
    order = np.argsort(old_array, kind="stable")
    return create_indices(order[np.searchsorted(old_array, to_index_array(new_indices), sorter=order)])


def _list_axis_names(step: Step) -> list[str]:
    """Return the text by which each part of `step` names its axis, or "" for a part that does not."""
    arguments = step.arguments
    if step.op == "select" and isinstance(selection := arguments.get("selection"), str):
        return [item.name or getattr(item.selector, "name", "") for item in parse_selection(selection)]
    if step.op == "reduce" and isinstance(axis_names := arguments.get("axis_names"), str):
        return [name.strip() for name in axis_names.split(",")]
    if step.op in _DEFAULT_METHODS and isinstance(axes := arguments.get("axes"), list):
        return [axis if isinstance(axis, str) else "" for axis in axes]
    return []


def _has_axis(expression: ArrayExpression, name: str) -> bool:
    """Return True if `name` is empty, or is the letter or name of an axis of `expression`."""
    try:
        return not name or bool(find_axis(name, expression.layout, get_result_coordinate_indexes(expression)))
    except SlabcutError:
        return False


def _take_axes(step: Step, positions: list[int]) -> Step:
    """Return `step` with only the parts at `positions` of the list that `_list_axis_names` gives."""
    arguments: Mapping[str, Any] = step.arguments
    if step.op == "select":
        items = [parse_selection(arguments["selection"])[position] for position in positions]
        texts = (f"{item.name}={item.unqualified_text}" if item.unqualified_text else str(item) for item in items)
        return Step(step.op, {"selection": ", ".join(texts)})
    names = _list_axis_names(step)
    arguments = {"axes": names} | {key: value for key, value in arguments.items() if key != "axis_names"}
    return Step(
        step.op,
        {
            key: [value[position] for position in positions]
            if isinstance(value, list) and len(value) == len(names)
            else value
            for key, value in arguments.items()
        },
    )
