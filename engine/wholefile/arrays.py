"""Builds the expression of one array of a whole file from its resolved steps."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.index_list import create_indices, to_index_array
from slabcut.engine.operators.casting import cast_exactly
from slabcut.engine.operators.recipe import Step
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.types import Array, DType, Shape
from slabcut.engine.wholefile.dimensions import DimensionGraph, Role
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.steps import ArrayStep, compute_axis_mapping

_METHODS_BY_ROLE: dict[Role, dict[str, str]] = {
    "data": {},
    "coordinate": {"bin": "mean", "reduce": "mean", "resize": "linear"},
    "mask": {"bin": "any", "reduce": "any", "resize": "any"},
    "width": {"bin": "sum", "reduce": "sum"},
    "label": {"bin": "mode", "reduce": "mode", "resize": "nearest"},
}
_ARGUMENT_NAMES = {"bin": "factors", "resize": "shape"}


def open_array(graph: DimensionGraph, path: str) -> ArrayExpression:
    """Return the source values of the array `path` with the axes that `graph` gives it, so image rows are decoded.

    An array that is shorter than an unlimited dimension is padded with its no-data value.
    """
    if path in graph.decoded_frames:
        return graph.decoded_frames[path]
    expression = ArrayExpression.from_source(graph.tree.open_source(path))
    if (shape := graph.get_shape(path)) != expression.shape:
        fill_value = cast_exactly(expression.no_data, expression.dtype)
        empty_value = np.full(1, b"" if expression.dtype.hasobject else 0, expression.dtype)
        bounds = {axis: (0, size) for axis, size in enumerate(shape)}
        return expression.pad(bounds, empty_value if fill_value is None else fill_value)
    return expression


def create_values_expression(values: Array, name: str = "the array") -> ArrayExpression:
    """Return an expression for the in-memory `values`. `name` identifies them in messages."""
    source = ArraySource(values)
    source.metadata = replace(source.metadata, name=name)
    return ArrayExpression.from_source(source)


def create_entry_expression(graph: DimensionGraph, entry: PlanEntry) -> ArrayExpression:
    """Return the output values of `entry`. Image rows stay encoded if the entry only selects rows."""
    try:
        if entry.is_selection:
            return apply_array_steps(ArrayExpression.from_source(graph.tree.open_source(entry.path)), entry.steps)
        return apply_array_steps(open_array(graph, entry.path), entry.steps)
    except SlabcutError as error:
        if escape_text(entry.path) not in str(error):
            error.args = (f"For {escape_text(entry.path)}: {error}",)
        raise


def apply_array_steps(expression: ArrayExpression, steps: Iterable[ArrayStep]) -> ArrayExpression:
    """Return `expression`, whose axes are in the source's order, after `steps`."""
    for op, arguments, method, value_arguments in steps:
        by_position = {expression.axis_order.index(axis): argument for axis, argument in arguments.items()}
        if value_arguments is not None:
            expression = OPERATORS[op].apply(expression, value_arguments)
        elif op == "select":
            key: list[slice | int] = [slice(None)] * expression.ndim
            for position, indices in by_position.items():
                if isinstance(indices, int | range):
                    key[position] = indices if isinstance(indices, int) else to_signed_slice(indices)
                else:
                    expression = expression.take(position, to_index_array(indices))
            expression = expression.crop(key)
        else:
            sizes = {_ARGUMENT_NAMES[op]: list(by_position.values())} if op in _ARGUMENT_NAMES else {}
            expression = OPERATORS[op].apply(expression, {"axes": list(by_position), "method": method, **sizes})
    return expression


def to_signed_slice(indices: range) -> slice:
    """Return the slice that selects the non-negative `indices`, which may be descending."""
    return slice(indices.start, None if indices.stop < 0 else indices.stop, indices.step) if indices else slice(0)


def infer_role(dtype: DType | None) -> Role:
    """Return the role of an array that no convention describes: Booleans are masks, and enumerations are labels."""
    if dtype is not None and dtype.kind == "b":
        return "mask"
    return "label" if dtype is not None and "enum" in (dtype.metadata or {}) else "data"


def apply_role(steps: list[ArrayStep], role: Role) -> list[ArrayStep]:
    """Return `steps` with the reduction methods that an array of `role` takes."""
    methods = _METHODS_BY_ROLE[role]
    return [step._replace(method=methods[step.op]) if step.op in methods else step for step in steps]


def get_role_method(graph: DimensionGraph, path: str, step: Step) -> str:
    """Return the method for labels or a mask, if the array `path` is one and `step` bins or resizes it by default."""
    if step.op not in _ARGUMENT_NAMES or step.arguments.get("method") is not None:
        return ""
    role = graph.roles.get(path) or infer_role(graph.tree.nodes[path].dtype)
    return _METHODS_BY_ROLE[role][step.op] if role in ("label", "mask") else ""


def replace_reductions(steps: list[ArrayStep], shape: Shape) -> list[ArrayStep]:
    """Return `steps` for an array of `shape` that is not numeric: a bin or a resize selects one element of each block.

    A bin selects the first element, and a resize the nearest one. `steps` must have no "reduce".
    """
    result: list[ArrayStep] = []
    for step in steps:
        arguments = dict(step.arguments)
        for axis, argument in step.arguments.items() if step.op != "select" else ():
            size = compute_axis_mapping(result, axis, shape[axis]).size
            arguments[axis] = (
                range(0, size - size % argument, argument)
                if step.op == "bin"
                else create_indices((2 * np.arange(argument) + 1) * size // (2 * argument))
            )
        result.append(ArrayStep("select", arguments))
    return result


def select_values(values: Array, steps: Iterable[ArrayStep]) -> Array:
    """Return the source `values` after `steps`, which are all "select", as a C-ordered array."""
    removed_axes = []
    for step in steps:
        for axis, indices in step.arguments.items():
            if isinstance(indices, int):
                removed_axes.append(axis)
                indices = range(indices, indices + 1)
            key = to_signed_slice(indices) if isinstance(indices, range) else to_index_array(indices)
            values = values[(*[slice(None)] * axis, key)]
    return np.array(values.squeeze(tuple(removed_axes)), order="C")


def compose_ranges(entry: PlanEntry, source_shape: Shape) -> list[range] | None:
    """Return the indices that `entry` keeps on each axis of `source_shape`, or None unless they are all ranges."""
    ranges = list(map(range, source_shape))
    for axis, indices in (item for step in entry.steps for item in step.arguments.items()):
        if not (entry.is_selection and isinstance(indices, int | range) and axis < len(ranges)):
            return None
        ranges[axis] = ranges[axis][
            slice(indices, indices + 1) if isinstance(indices, int) else to_signed_slice(indices)
        ]
    return ranges
