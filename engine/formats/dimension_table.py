"""Gives every axis of a whole file a named dimension, as netCDF and xarray require."""

import itertools
import posixpath
from collections.abc import Hashable
from typing import NamedTuple

from slabcut.engine.model.layout import UNKNOWN_LETTER
from slabcut.engine.model.references import iter_search_paths
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan


class NamedDimension(NamedTuple):
    """The length of a dimension in the output, and whether it can grow."""

    extent: int
    is_unlimited: bool


class DimensionTable:
    """The dimensions of the written arrays of a plan.

    A declared dimension keeps its path if an array can reach it by name, in its own group or an ancestor. Any other
    axis gets a dimension in the root group, which it shares with the axes that the plan links to it. An axis
    of the main array is named by its layout letter, so that the output reopens with that layout.
    """

    def __init__(self, plan: FilePlan) -> None:
        """Assign the dimensions of all arrays that `plan` writes."""
        self._plan = plan
        self.dimensions: dict[str, NamedDimension] = {}
        """The dimensions by path."""
        self._generated_paths: dict[Hashable, str] = {}
        self._letters = _find_main_letters(plan)
        self._used_names = {name for node in plan.tree.nodes.values() for name in (node.name, *node.dimensions)}
        entries = [entry for entry in plan.written_entries if entry.shape is not None]
        for entry in entries:
            self._add_declared_dimensions(entry)
        self._used_names |= set(map(posixpath.basename, self.dimensions))
        self.names = {
            entry.path: tuple(posixpath.basename(self._assign(entry, axis)) for axis in range(len(entry.shape or ())))
            for entry in entries
            if not entry.node.is_dimension_only
        }
        """The dimension names of each array that has values, by its path."""

    def is_extendable(self, entry: PlanEntry) -> bool:
        """Return whether the array `entry` has an unlimited dimension."""
        paths = (self._find_visible_path(name, entry.path) for name in self.names[entry.path])
        return any(self.dimensions[path].is_unlimited for path in filter(None, paths))

    def has_character_axis(self, entry: PlanEntry) -> bool:
        """Return whether the last axis of `entry` holds the characters of strings, since only text arrays have it."""
        entries, last_names = self._plan.entries, self.names[entry.path][-1:]
        users = (entries[path].node for path, names in self.names.items() if not set(last_names).isdisjoint(names))
        return bool(entry.dimensions) and all(node.dtype == "S1" for node in users)

    def _add_declared_dimensions(self, entry: PlanEntry) -> None:
        """Add the dimensions that the array `entry` declares in a written group, each with its greatest length."""
        for path, extent, source_axis in zip(entry.dimensions, entry.shape or (), entry.kept_axes, strict=False):
            if path and self._plan.is_written(posixpath.dirname(path)):
                known = self.dimensions.get(path, NamedDimension(0, False))
                is_unlimited = known.is_unlimited or source_axis in entry.node.unlimited_axes
                self.dimensions[path] = NamedDimension(max(extent, known.extent), is_unlimited)

    def _assign(self, entry: PlanEntry, axis: int) -> str:
        """Return the path of the dimension for the output `axis` of the array `entry`, adding one if necessary."""
        assert entry.shape is not None
        extent, declared_path = entry.shape[axis], entry.dimensions[axis] if axis < len(entry.dimensions) else ""
        name = posixpath.basename(declared_path)
        is_visible = declared_path and self._find_visible_path(name, entry.path) == declared_path
        if is_visible and ((known := self.dimensions[declared_path]).is_unlimited or known.extent == extent):
            return declared_path
        # A convention may have replaced the values by some with other axes.
        has_source_axes = len(entry.kept_axes) == len(entry.shape)
        source_axis = entry.kept_axes[axis] if has_source_axes else None
        linked = self._plan.graph.get_dimensions(entry.path)[source_axis] if source_axis is not None else None
        key = (linked or (entry.path, "output", axis), extent)
        if key not in self._generated_paths:
            letters = [self._letters[key]] if key in self._letters and not name else []
            numbered_names = (f"{name or 'dim'}_{number}" for number in itertools.count(len(self._generated_paths)))
            new_name = next(item for item in itertools.chain(letters, numbered_names) if item not in self._used_names)
            self._used_names.add(new_name)
            self._generated_paths[key] = f"/{new_name}"
            self.dimensions[f"/{new_name}"] = NamedDimension(extent, False)
        return self._generated_paths[key]

    def _find_visible_path(self, name: str, array_path: str) -> str | None:
        """Return the path of the dimension that `name` means for the array `array_path`, or None if there is none."""
        return next((path for path in iter_search_paths(name, array_path) if path in self.dimensions), None)


def _find_main_letters(plan: FilePlan) -> dict[Hashable, str]:
    """Return the layout letters of the output's main array in `plan`, each by its linked dimension and its extent."""
    layout = plan.get_main_layout()
    if not layout or len(layout) != len((entry := plan.entries[plan.main_path]).kept_axes):
        return {}
    dimensions = plan.graph.get_dimensions(plan.main_path)
    axes = zip(entry.kept_axes, entry.shape or (), layout, strict=True)
    return {(dimensions[axis], extent): letter for axis, extent, letter in axes if letter != UNKNOWN_LETTER}
