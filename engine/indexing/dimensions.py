"""Assigns each item of a selection to an axis: by position, by layout letter or by the file's axis name."""

from collections.abc import Sequence
from typing import TypeAlias

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.list_selector import ListSelector
from slabcut.engine.indexing.parser import CenterSelector, SelectionItem, ValueSelector, is_index_array
from slabcut.engine.indexing.positions import Position, RangeSelector
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.layout import Layout

AxisSelector: TypeAlias = RangeSelector | Position | CenterSelector | ListSelector | ValueSelector


def assign_axes(
    items: list[SelectionItem], rank: int, layout: Layout, coordinate_indexes: Sequence[CoordinateIndex]
) -> list[AxisSelector | None]:
    """Return one selector for each of `rank` axes, in order, with None wherever `items` inserts an axis.

    An axis that `items` does not mention gets a full range. `layout` and `coordinate_indexes` resolve named items.
    Raise SlabcutError for too many items or ellipses, an unknown or repeated axis, or a name that needs `.index` or
    `.value`.
    """
    positional = [item.selector for item in items if not item.name]
    positional_count = sum(selector is not None and selector is not ... for selector in positional)
    if positional_count > rank:
        raise SlabcutError(f"The selection has {positional_count} parts, but the data has only {rank} axes.")
    if positional.count(...) > 1:
        raise UsageError("A selection can have only one '...'.")
    if ... not in positional:
        positional.append(...)
    selectors: list[AxisSelector | None] = []
    for selector in positional:
        selectors += [RangeSelector()] * (rank - positional_count) if selector is ... else [selector]

    selector_indices = [index for index, selector in enumerate(selectors) if selector is not None]
    named_indices: set[int] = set()
    for item in items:
        if item.name and item.selector is not ...:
            axis, is_letter = find_axis(item.name, layout, coordinate_indexes)
            is_mask = isinstance(item.selector, ListSelector) and item.selector.extent is not None
            is_ambiguous = not (is_letter or is_mask) and coordinate_indexes[axis].axis.coordinates
            if item.unqualified_text is not None and is_ambiguous:
                name = escape_text(item.name)
                text = escape_text(item.unqualified_text) if len(item.unqualified_text) <= 80 else "[...]"
                raise SlabcutError(
                    f"{name} has coordinates, so say which is meant: {name}.index={text} for positions, "
                    f"or {name}.value={text} for coordinates."
                )
            if item.error_message:
                raise UsageError(item.error_message)
            if selector_indices[axis] in named_indices or selectors[selector_indices[axis]] != RangeSelector():
                name = escape_text(item.name)
                raise SlabcutError(f"The selection takes axis {name} twice. Write a list as in {name}=[7,23,24].")
            named_indices.add(selector_indices[axis])
            selectors[selector_indices[axis]] = item.selector
    return selectors


def find_moved_list_axis(keys: Sequence[object], rank: int) -> int:
    """Return the result axis that NumPy moves to the front for the subscript `keys` on `rank` axes, or else 0.

    That is the axis of the one list in `keys`, if a slice, `...` or None separates it from an integer. Raise UsageError
    if `keys` has several lists.
    """
    list_position, *other_positions = [position for position, key in enumerate(keys) if is_index_array(key)]
    if other_positions:
        raise UsageError(
            f"view[...] takes one list; got {len(other_positions) + 1}, which NumPy would pair element by element. "
            "For their outer product, use select, as in view.select(F=[7, 23], H=[0, 5])."
        )
    is_basic = [
        key is None or key is ... or isinstance(key, slice) or (isinstance(key, str) and ":" in key) for key in keys
    ]
    advanced_positions = [position for position, is_basic_key in enumerate(is_basic) if not is_basic_key]
    if advanced_positions[-1] - advanced_positions[0] < len(advanced_positions):
        return 0
    ellipsis_rank = rank - sum(key is not None and key is not ... for key in keys)
    return sum(ellipsis_rank if key is ... else is_basic[position] for position, key in enumerate(keys[:list_position]))


def find_axis(name: str, layout: Layout, coordinate_indexes: Sequence[CoordinateIndex]) -> tuple[int, bool]:
    """Return the index of the axis called `name`, and whether `name` matched as a layout letter.

    A lowercase letter that is not in `layout`, such as "z", matches the file's axis name "z" before the letter Z. Names
    and aliases come from `coordinate_indexes`. Raise SlabcutError if no axis matches.
    """
    is_letter = len(name) == 1 and (name in layout or Layout(name).roles in layout.roles)
    if not (is_letter and (name in layout or name.isupper())):
        axis_names = [normalize_text(coordinate_index.axis.name) for coordinate_index in coordinate_indexes]
        matches = [axis for axis, axis_name in enumerate(axis_names) if axis_name == name]
        if not is_letter:
            matches += [axis for axis, axis_name in enumerate(axis_names) if axis_name.casefold() == name.casefold()]
            matches += [
                axis
                for axis, coordinate_index in enumerate(coordinate_indexes)
                if name.casefold() in coordinate_index.axis.aliases
            ]
        if matches:
            return matches[0], False
    names = ", ".join(coordinate_index.name for coordinate_index in coordinate_indexes if coordinate_index.name)
    if len(name) == 1 and (is_letter or not names):
        return layout.dim_indices(name)[0], True
    descriptions = [f"the layout is {escape_text(layout)}"] * bool(layout) + [f"the names are {names}"] * bool(names)
    raise SlabcutError(
        f"In the selection, {name!r} is not an axis letter or name: "
        f"{' and '.join(descriptions) or 'the axes have neither'}."
    )
