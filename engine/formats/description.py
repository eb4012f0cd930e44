"""Gathers the coordinates and auxiliary variables of an expression as the named variables of an output."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import list_computed_sources
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.variables import Variable, decode_strings
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.references import list_referenced_names, rename_references
from slabcut.engine.operators.result_axes import NameAllocator, ResultAxis
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.types import Array, DType, Slices

if TYPE_CHECKING:
    from slabcut.engine.formats.auxiliary import AuxiliaryArray


class Description(NamedTuple):
    """The variables that describe an expression, with their source attributes, and the references between them."""

    variables: dict[str, Variable]
    axes: dict[str, ResultAxis]
    """The axis for each of `variables` that holds its coordinates."""
    references: dict[str, str]
    """The dataset's attributes that name `variables`."""
    variable_references: dict[str, dict[str, str]]
    """The attributes of each of `variables` that name others."""
    dropped_names: list[str]
    """The source's auxiliary variables that are left out."""


def describe_expression(
    expression: ArrayExpression,
    all_axes: Sequence[ResultAxis],
    reference_keys: Sequence[str],
    cancel: threading.Event | None,
) -> Description:
    """Return the variables of `expression`, whose `ranges` have `all_axes`, that `reference_keys` lead to.

    With any `reference_keys`, a named axis that was squeezed becomes a scalar coordinate. Setting `cancel` stops reads.
    """
    axes = {all_axes[index].name: all_axes[index] for index in expression.axis_order}
    variables = {name: _create_axis_variable(axis, is_scalar=False) for name, axis in axes.items()}
    scalar_axes = {
        axis.name: axis
        for axis in all_axes
        if reference_keys and axis.name not in axes and axis.long_name and axis.source
    }
    variables |= {name: _create_axis_variable(axis, is_scalar=True) for name, axis in scalar_axes.items()}
    axes |= scalar_axes

    arrays = _cut_auxiliary_sources(expression)
    name_allocator = NameAllocator(axis.name for axis in all_axes)
    new_names = {axis.long_name: name for name, axis in axes.items() if axis.source}
    dimension_names: dict[int | str, str] = {index: axis.name for index, axis in enumerate(all_axes)}
    for name, array in arrays.items():
        if array and _is_supported_dtype(array.expression.dtype):
            for axis, extent in zip(array.axes, array.expression.shape, strict=True):
                if axis not in dimension_names:
                    dimension_names[axis] = dimension = name_allocator.allocate_name(str(axis))
                    variables[dimension] = Variable((dimension,), (extent,))
            new_names[name] = name_allocator.allocate_name(name)
            variables[new_names[name]] = _create_auxiliary_variable(array, dimension_names, cancel)

    references = rename_references(expression.source.metadata.read_attributes(), new_names, reference_keys)
    if scalar_axes:
        names = dict.fromkeys([*references.get("coordinates", "").split(), *scalar_axes])
        references["coordinates"] = " ".join(names)
    variable_references = {
        name: rename_references(variable.attributes, new_names, reference_keys) for name, variable in variables.items()
    }
    kept_names = _find_reachable_names([*axes, *list_referenced_names(references)], variables, variable_references)
    return Description(
        {name: variable for name, variable in variables.items() if name in kept_names},
        axes,
        references,
        variable_references,
        [name for name in arrays if new_names.get(name) not in kept_names],
    )


def _cut_auxiliary_sources(expression: ArrayExpression) -> "dict[str, AuxiliaryArray | None]":
    """Return the auxiliary variables of `expression`. Most sources have none, and need not import what cuts them."""
    stored_expression = next((source.input_expression for source in list_computed_sources(expression)), expression)
    if not stored_expression.source.metadata.read_auxiliary_variables():
        return {}
    from slabcut.engine.formats.auxiliary import cut_auxiliary_sources

    return cut_auxiliary_sources(expression)


def _find_reachable_names(
    root_names: list[str], variables: dict[str, Variable], references: dict[str, dict[str, str]]
) -> set[str]:
    """Return `root_names`, and the `variables` that those need as dimensions or through their `references`."""
    reachable_names, pending_names = set(), list(root_names)
    while pending_names:
        if (name := pending_names.pop()) not in reachable_names:
            reachable_names.add(name)
            pending_names += [*variables[name].dimensions, *list_referenced_names(references[name])]
    return reachable_names


def _is_supported_dtype(dtype: DType) -> bool:
    """Return whether `dtype` is one of real numbers or of text."""
    element_type = dtype.metadata.get("vlen") if dtype.metadata else str
    return dtype.kind in "iufS" or (dtype.kind == "O" and element_type in (str, bytes))


def _create_axis_variable(axis: ResultAxis, is_scalar: bool) -> Variable:
    """Return the coordinates of `axis`, or its bare dimension. With `is_scalar`, return its only coordinate."""
    if axis.source is None:
        return Variable((axis.name,), (len(axis.indices),))

    def read_block(slices: Slices) -> Array:
        """Return the coordinates at `slices` of the selected indices."""
        values = read_coordinates(axis, slices[0] if slices else slice(None))
        return values.reshape(()) if is_scalar else values

    dimensions, shape = ((), ()) if is_scalar else ((axis.name,), (len(axis.indices),))
    return Variable(dimensions, shape, axis.dtype, axis.source.attributes, read_block)


def read_coordinates(axis: ResultAxis, index_slice: slice) -> Array:
    """Return the coordinates at `index_slice` of the selected indices of `axis`, as one array."""
    blocks = replace(axis, indices=axis.indices[index_slice]).iter_coordinate_blocks()
    return np.concatenate([np.empty(0, axis.dtype), *(values for _, values in blocks)], dtype=axis.dtype)


def _create_auxiliary_variable(
    array: "AuxiliaryArray", dimension_names: dict[int | str, str], cancel: threading.Event | None
) -> Variable:
    """Return `array` as a variable whose axes have `dimension_names`. Setting `cancel` stops its reads."""
    expression = array.expression
    attributes: Attributes = expression.source.metadata.read_attributes()
    dimensions = tuple(dimension_names[axis] for axis in array.axes)
    return Variable(
        dimensions, expression.shape, expression.dtype, attributes, partial(read_variable_block, expression, cancel)
    )


def read_variable_block(expression: ArrayExpression, cancel: threading.Event | None, slices: Slices) -> Array:
    """Return the values of `expression` at `slices`, with variable-length text as `str`, unless `cancel` is set."""
    values = reader.read(expression.crop(slices), ExecutionContext("cpu", cancel))
    return decode_strings(values) if values.dtype.hasobject else values
