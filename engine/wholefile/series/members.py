"""Summarizes the files of a series, puts them in the order of their coordinates, and merges their attributes."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.attributes import are_values_equal, extract_numbers
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.time_units import TimeUnits, rebase_times
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.types import Array

_PROVENANCE_ATTRIBUTES = ("slabcut_source", "slabcut_recipe", "slabcut_fingerprint", "slabcut_dropped")
"""Those of an earlier export, which the next one replaces."""
_ATTRIBUTES_OF_FIRST = ("history", "time_coverage_start", "units", "calendar")
_MAX_COMMON_ARRAY_BYTES = 2**16


@dataclass(eq=False)
class SeriesMember:
    """One file of a series, as far as it is known without keeping it open."""

    path: Path
    name: str
    nodes: dict[str, TreeNode]
    attributes: dict[str, Attributes]
    files: set[Path]
    coordinates: Array | None
    """Those of the joined axis, or None if it has none."""
    units: TimeUnits
    common_values: dict[str, Array]
    """By path, the stored values of small arrays that lack the joined axis. Those equal to the template's are its."""


def summarize_member(
    path: Path, tree: FileTree, joined_axes: dict[str, int], template: SeriesMember | None
) -> SeriesMember:
    """Return the member for the open `tree` of the file `path`. `joined_axes` has the joined axis of each array.

    Attributes and values that equal those of `template` are shared with it, so that a long series takes little memory.
    """
    attributes = {node.path: tree.read_attributes(node.path) for node in tree.nodes.values() if node.kind != "link"}
    for node_path, known in template.attributes.items() if template else ():
        if _are_attributes_equal(attributes.get(node_path, {}), known):
            attributes[node_path] = known
    metadata, axis = tree.open_source(tree.main_path).metadata, joined_axes[tree.main_path]
    open_coordinates = metadata.axes[axis].coordinates if axis < len(metadata.axes) else None
    coordinates = open_coordinates() if open_coordinates else None
    return SeriesMember(
        path,
        tree.name,
        tree.nodes,
        attributes,
        tree.get_files(),
        coordinates.read(slice(0, metadata.shape[axis], 1)) if coordinates else None,
        TimeUnits.from_attributes(coordinates.attributes if coordinates else {}),
        _read_common_values(tree, joined_axes, template),
    )


def _read_common_values(tree: FileTree, joined_axes: dict[str, int], template: SeriesMember | None) -> dict[str, Array]:
    """Return `SeriesMember.common_values` of `tree`, so that it need not be opened again for each such array.

    An array is left out if it is in `joined_axes`, is unreadable, or differs from that of `template`.
    """
    values_by_path = {}
    for path, node in tree.nodes.items():
        if path not in joined_axes and not node.is_dimension_only and 0 < node.nbytes <= _MAX_COMMON_ARRAY_BYTES:
            with contextlib.suppress(SlabcutError):
                values = reader.read(ArrayExpression.from_source(tree.open_values(path)), ExecutionContext("cpu"))
                expected = template.common_values.get(path) if template else values
                if expected is not None and are_values_equal(values, expected):
                    values_by_path[path] = expected
    return values_by_path


def _are_attributes_equal(first: Attributes, second: Attributes) -> bool:
    """Return whether `first` and `second` have the same names and values."""
    return first.keys() == second.keys() and all(are_values_equal(first[name], second[name]) for name in first)


def sort_members(members: Sequence[SeriesMember], axis_name: str) -> list[SeriesMember]:
    """Return `members` in the order of their numeric coordinates on `axis_name`, or unchanged if they have none.

    The order is descending if their coordinates are. Raise `SlabcutError` if coordinates overlap, are not monotonic, or
    have units that cannot be converted.
    """
    first = members[0]
    if other := next((item for item in members if (item.coordinates is None) != (first.coordinates is None)), None):
        raise SlabcutError(f"Only one of {first.name} and {other.name} has coordinates for {axis_name}.")
    if first.coordinates is None:
        return list(members)
    if any(member.coordinates is not None and member.coordinates.dtype.hasobject for member in members):
        _require_distinct_labels(members, axis_name)
        return list(members)
    pairs = [(_convert_coordinates(member, first, axis_name), member) for member in members]
    pairs, empty_members = [pair for pair in pairs if len(pair[0])], [pair[1] for pair in pairs if not len(pair[0])]
    is_descending = any(values[0] > values[-1] for values, _ in pairs)
    is_ordered = np.greater if is_descending else np.less
    for values, member in pairs:
        if np.isnan(values).any() or not is_ordered(values[:-1], values[1:]).all():
            direction = "descending" if is_descending else "ascending"
            raise SlabcutError(f"The coordinates of {axis_name} in {member.name} are not strictly {direction}.")
    pairs.sort(key=lambda pair: pair[0][0], reverse=is_descending)
    for (earlier_values, earlier), (later_values, later) in itertools.pairwise(pairs):
        if not is_ordered(earlier_values[-1], later_values[0]):
            raise SlabcutError(f"{earlier.name} and {later.name} overlap in {axis_name}, so they cannot be joined.")
    return [*(member for _, member in pairs), *empty_members]


def _convert_coordinates(member: SeriesMember, first: SeriesMember, axis_name: str) -> Array:
    """Return the coordinates of `member` on `axis_name` in the units of `first`, or raise `SlabcutError`."""
    assert member.coordinates is not None
    if (values := rebase_times(member.coordinates, member.units, first.units)) is None:
        raise create_units_error(axis_name, first.name, first.units, member.name, member.units)
    return values


def _require_distinct_labels(members: Sequence[SeriesMember], axis_name: str) -> None:
    """Raise `SlabcutError` if two of `members` have the same text coordinate on `axis_name`."""
    owners: dict[object, SeriesMember] = {}
    for member in members:
        for label in () if member.coordinates is None else member.coordinates:
            if (owner := owners.setdefault(label, member)) is not member:
                raise SlabcutError(f"{owner.name} and {member.name} overlap in {axis_name}: both have {label}.")


def create_units_error(
    name: str, first_name: str, first_units: TimeUnits, other_name: str, other_units: TimeUnits
) -> SlabcutError:
    """Return the error that `name` has `first_units` in the file `first_name`, and `other_units` in `other_name`."""
    has_same_calendar = first_units.calendar == other_units.calendar
    kind, index = ("units", 0) if has_same_calendar else ("calendar", 1)
    return SlabcutError(
        escape_text(
            f"{name} has the {kind} {first_units[index]!r} in {first_name} and {other_units[index]!r} in {other_name}, "
            "so it cannot be joined."
        )
    )


def merge_attributes(attribute_sets: Sequence[Attributes]) -> dict[str, Any]:
    """Return the attributes of an object from its `attribute_sets` in the sorted members, with None where they differ.

    Ranges and extents cover all members. The history and the units of time are those of the first.
    """
    distinct_sets = list({id(attributes): attributes for attributes in attribute_sets}.values())
    merged = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(distinct_sets)):
        if name in _PROVENANCE_ATTRIBUTES:
            continue
        values = [attributes.get(name) for attributes in distinct_sets]
        numbers = [number for value in values for number in extract_numbers(value)]
        if name in _ATTRIBUTES_OF_FIRST or all(are_values_equal(values[0], value) for value in values[1:]):
            merged[name] = values[0]
        elif name == "time_coverage_end":
            merged[name] = attribute_sets[-1].get(name)
        elif name == "actual_range" and len(numbers) == 2 * len(values):
            merged[name] = np.array([np.nanmin(numbers), np.nanmax(numbers)])
        elif name.startswith("geospatial_") and name.endswith(("_min", "_max")) and len(numbers) == len(values):
            merged[name] = min(numbers) if name.endswith("_min") else max(numbers)
        else:
            merged[name] = None
    if len(attribute_sets) > 1 and "time_coverage_duration" in merged:
        merged["time_coverage_duration"] = None
    return merged
