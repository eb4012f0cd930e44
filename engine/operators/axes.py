"""The operators that label, index, remove, add and reorder axes."""

import math
from dataclasses import replace
from typing import Any

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text, format_count, format_shape
from slabcut.engine.indexing.dimensions import assign_axes
from slabcut.engine.indexing.labels import ValueMatches, resolve_value_selector
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.parser import CenterSelector, ValueSelector, parse_numpy_key, parse_selection
from slabcut.engine.indexing.positions import RangeSelector, resolve_index
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.image_axes import choose_image_axes
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Axis
from slabcut.engine.operators.arguments import resolve_axes, to_integer_list, to_list


def expect_axes(
    expression: ArrayExpression, image_axes: Any = None, ndim: Any = None, layouts: Any = None
) -> ArrayExpression:
    """Return `expression` unchanged, or raise SlabcutError if it fails one of the given checks.

    Its rank must be `ndim`, its image's rows and columns must be the axes `image_axes`, and one of `layouts` must have
    rows and columns wherever its layout has them. Raise UsageError if no check is given, or one is malformed.
    """
    if image_axes is None and ndim is None and not layouts:
        raise UsageError("expect_axes needs `image_axes`, `ndim` or `layouts`.")
    if ndim is not None and len(to_integer_list(ndim, "ndim")) != 1:
        raise UsageError(f"`ndim` must be one integer; got {repr(ndim)[:80]}.")
    shape, positions = expression.shape, to_integer_list(image_axes, "image_axes")
    if image_axes is not None and len(positions) not in (1, 2):
        raise UsageError(
            f"`image_axes` must be the axis numbers of the rows and the columns; got {repr(image_axes)[:80]}."
        )
    description = f"{escape_text(expression.layout)} {format_shape(shape)}".strip()
    if ndim is not None and (expected_ndim := to_integer_list(ndim, "ndim")[0]) != expression.ndim:
        raise SlabcutError(
            f"The recipe selects by position in data with {format_count(expected_ndim, 'axis', 'axes')}, "
            f"but this data has {expression.ndim} ({description}). Select by axis letter to fit both."
        )
    allowed_layouts = [Layout(layout) for layout in to_list(layouts)]
    if allowed_layouts and not any(_has_same_image_labels(expression.layout, other) for other in allowed_layouts):
        raise SlabcutError(
            f"The recipe is for the layout {' or '.join(map(escape_text, allowed_layouts))}, but this data "
            f"({description}) labels other axes as its rows and columns."
        )
    expected = [position + expression.ndim if position < 0 else position for position in positions]
    actual = choose_image_axes(shape, expression.layout).plane_axes
    # Without labels, an axis of length 1 is never chosen for the image.
    accepted = (expected, [axis for axis in expected if shape[axis : axis + 1] != (1,)])
    if expected and not (all(0 <= axis < expression.ndim for axis in expected) and actual in accepted):
        actual_positions = [axis - expression.ndim if positions[0] < 0 else axis for axis in actual]
        raise SlabcutError(
            f"The recipe is for an image on the axes {positions}, but the image of this data ({description}) is on "
            f"{actual_positions}. Label the axes, and select by letter."
        )
    return expression


def _has_same_image_labels(layout: Layout, other: Layout) -> bool:
    """Return True if `other` has rows and columns at each position at which `layout` has them."""
    return all(other.roles[axis : axis + 1] == role for axis, role in enumerate(layout.roles) if role in "HW")


def with_layout(expression: ArrayExpression, layout: Any = None) -> ArrayExpression:
    """Label the axes of `expression` with `layout`, one letter for each. An empty `layout` removes the labels.

    Raise UsageError if `layout` is None, and SlabcutError if it has the wrong length.
    """
    if layout is None:
        raise UsageError('with_layout needs a layout, such as "FHW"; "" removes the labels.')
    layout = Layout(layout)
    if layout and len(layout) != expression.ndim:
        raise SlabcutError(
            f"The layout {layout!r} has {format_count(len(layout), 'letter')}, "
            f"but the data has {format_count(expression.ndim, 'axis', 'axes')} ({format_shape(expression.shape)})."
        )
    return replace(expression, layout=layout)


def get_source_letters(expression: ArrayExpression) -> str:
    """Return the layout letter that `expression` gives each axis of its source, or else the source's own."""
    metadata = expression.source.metadata
    letters = {**expression.removed_letters, **dict(zip(expression.axis_order, expression.layout, strict=False))}
    axes = range(len(metadata.shape))
    return "".join(letters.get(axis, metadata.layout[axis : axis + 1] or UNKNOWN_LETTER) for axis in axes)


def get_result_coordinate_indexes(expression: ArrayExpression) -> list[CoordinateIndex]:
    """Return the source's `CoordinateIndex` for each result axis of `expression`. An inserted axis has an empty one."""
    source_indexes = list(expression.source.metadata.create_coordinate_indexes(get_source_letters(expression)))
    for axis, origin in expression.longitude_origins.items():
        source_indexes[axis] = source_indexes[axis].shift_longitudes(origin)
    return [
        source_indexes[axis] if axis < len(source_indexes) else CoordinateIndex(Axis(), 1)
        for axis in expression.axis_order
    ]


def select(expression: ArrayExpression, selection: Any = None) -> ArrayExpression:
    """Apply the `selection` text to `expression` by NumPy's rules, resolving axis names and coordinates.

    Raise UsageError if `selection` is None or malformed, and SlabcutError if it does not fit the data.
    """
    if selection is None:
        raise UsageError('select needs a selection, such as "F=10:20"; "..." selects everything.')
    if (numpy_index := parse_numpy_key(selection)) and len(numpy_index) <= len(expression.axis_order):
        try:
            return expression.crop(numpy_index)
        except IndexError:
            pass  # the general path below raises an error that names the axis
    slices: list[slice | int] = []
    new_axes: list[int] = []
    shape, items = expression.shape, parse_selection(selection)
    coordinate_indexes = get_result_coordinate_indexes(expression) if any(item.name for item in items) else []
    for selector in assign_axes(items, expression.ndim, expression.layout, coordinate_indexes):
        axis = len(slices)
        if isinstance(selector, ValueSelector):
            source_axis = expression.axis_order[axis]
            matches = resolve_value_selector(selector, coordinate_indexes[axis], expression.ranges[source_axis])
            if isinstance(matches, ValueMatches):
                expression, selector = _take_matches(expression, axis, matches), RangeSelector()
            else:
                selector = matches
        elif isinstance(selector, CenterSelector):
            selector = selector.to_range_selector(shape[axis], expression.format_axis_name(axis))
        elif isinstance(selector, ListSelector):
            positions = selector.to_indices(shape[axis], expression.format_axis_name(axis))
            expression, selector = expression.take(axis, positions), RangeSelector()
        if selector is None:
            new_axes.append(sum(isinstance(key, slice) for key in slices) + len(new_axes))
        elif isinstance(selector, RangeSelector):
            slices.append(selector.to_slice(shape[axis]))
        else:
            slices.append(resolve_index(selector, shape[axis], expression.format_axis_name(axis)))
    expression = expression.crop(slices)
    if not new_axes:
        return expression
    return expand_dims(expression, new_axes, UNKNOWN_LETTER * len(new_axes) if expression.layout else None)


def _take_matches(expression: ArrayExpression, axis: int, matches: ValueMatches) -> ArrayExpression:
    """Return `expression` with the positions of `matches` on its `axis`, and with their longitude origin, if any."""
    expression = expression.take(axis, matches.positions)
    if matches.longitude_origin is None:
        return expression
    origins = {**expression.longitude_origins, expression.axis_order[axis]: matches.longitude_origin}
    return replace(expression, longitude_origins=origins)


def squeeze(expression: ArrayExpression, axes: Any = None, axis_names: Any = None) -> ArrayExpression:
    """Remove the axes that `axes` (numbers) or `axis_names` (letters) gives.

    Raise SlabcutError if that would change the number of elements.
    """
    removed_axes = resolve_axes(expression, axes, axis_names, "squeeze")
    remaining_axes = [axis for axis in range(expression.ndim) if axis not in removed_axes]
    shape = expression.shape
    if math.prod(shape[axis] for axis in remaining_axes) != math.prod(shape):
        axis = next(axis for axis in removed_axes if shape[axis] != 1)
        raise SlabcutError(
            f"Squeeze cannot remove {expression.format_axis_name(axis)}: it has {shape[axis]:,} elements, not 1. "
            "Select one index on it instead."
        )
    return expression.select_axes(remaining_axes)


def squeeze_all(expression: ArrayExpression) -> ArrayExpression:
    """Remove every axis of length 1."""
    return expression.select_axes([axis for axis, extent in enumerate(expression.shape) if extent != 1])


def expand_dims(expression: ArrayExpression, axes: Any = None, new_axis_names: Any = None) -> ArrayExpression:
    """Insert axes of length 1 at the result positions `axes`, labeled with the letters `new_axis_names`.

    Unnamed new axes clear the layout. Raise SlabcutError for missing, repeated or out-of-range `axes`, for the wrong
    number of names, or for names when the existing axes have none.
    """
    if axes is None:
        raise UsageError("expand_dims needs `axes`: the positions of the new axes in the result.")
    new_axes = to_integer_list(axes, "axes")
    rank = expression.ndim + len(new_axes)
    if len(set(new_axes)) < len(new_axes) or not all(0 <= axis < rank for axis in new_axes):
        raise SlabcutError(f"`axes` must be distinct positions from 0 to {rank - 1}; got {new_axes}.")
    names = Layout("" if new_axis_names is None else new_axis_names)
    if not names:
        return expression.insert_axes(new_axes, Layout()) if new_axes else expression
    if len(names) != len(new_axes):
        raise UsageError(f"`new_axis_names` must have one letter for each of {len(new_axes)} new axes; got {names!r}.")
    if expression.ndim and not expression.layout:
        raise SlabcutError("New axes can be named only if the others are. Give a layout first.")
    letters = list(expression.layout)
    for axis, name in sorted(zip(new_axes, names, strict=True)):
        letters.insert(axis, name)
    return expression.insert_axes(new_axes, Layout("".join(letters)))


def transpose(expression: ArrayExpression, layout: Any = None) -> ArrayExpression:
    """Reorder the axes to match `layout`, which is a string of axis letters or a list of axis numbers.

    An empty string changes nothing. Raise SlabcutError if `layout` is None or not a permutation of the axes.
    """
    if layout is None:
        raise UsageError('transpose needs a layout: the new order, such as "FCHW" or [0, 2, 1].')
    if isinstance(layout, list):
        order = resolve_axes(expression, layout, None, "transpose")
        if len(order) != expression.ndim:
            raise SlabcutError(f"transpose needs each of the {expression.ndim} axes once; got {layout}.")
        return expression.select_axes(order)
    target_layout, current_layout = Layout(layout), expression.layout
    if target_layout and not current_layout:
        raise SlabcutError(
            f"The axes have no labels to reorder as {target_layout!r}. Give a layout, or use axis numbers."
        )
    if not target_layout:
        return expression
    has_same_roles = sorted(current_layout.roles) == sorted(target_layout.roles)
    if has_same_roles and not current_layout.is_permutation_of(target_layout):
        current_layout, target_layout = Layout(current_layout.roles), Layout(target_layout.roles)
    return expression.select_axes(list(current_layout.mapping(target_layout)))
