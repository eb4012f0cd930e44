"""The Climate and Forecast (CF) conventions: the roles of variables, references between them, and summaries."""

import math
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import list_computed_sources
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.references import (
    BOUNDS_ATTRIBUTES,
    REFERENCE_ATTRIBUTES,
    iter_search_paths,
    list_references,
    rename_references,
)
from slabcut.engine.operators.summaries import (
    DescribedCoordinates,
    compute_extent_updates,
    extend_history,
    measure_actual_range,
)
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.tree import FileTree
from slabcut.engine.wholefile.arrays import create_values_expression
from slabcut.engine.wholefile.conventions.cf_coordinates import update_bounds, update_coordinates
from slabcut.engine.wholefile.dimensions import DimensionGraph, Role
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan

_RETAINED_MEMORY_DIVISOR = 16  # a reduced value can be four times as wide as the stored one
_ROLES_BY_REFERENCE: dict[str, Role] = {
    "coordinates": "coordinate",
    "bounds": "coordinate",
    "climatology": "coordinate",
    "cell_measures": "width",
}


def iter_references(tree: FileTree, path: str, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each name in the attributes `keys` of `path` that leads to an array of `tree`, and that array's path."""
    for key in keys:
        for reference in list_references({key: tree.get_attribute(path, key)}, [key]):
            nodes = map(tree.find_array, iter_search_paths(reference, path))
            if node := next((node for node in nodes if node and not node.is_dimension_only), None):
                yield reference, node.path


def link_variables(graph: DimensionGraph) -> None:
    """Record which variables of `graph` describe others, and their roles. None of those stays the main array."""
    tree = graph.tree
    if not tree.follows_convention("netCDF"):
        return
    nodes = [node for node in tree.nodes.values() if node.shape is not None and not node.is_dimension_only]
    auxiliary_paths = {path for node in nodes for path in node.dimensions}
    for node in nodes:
        if tree.get_attribute(node.path, "flag_masks") is not None:
            graph.set_role(node.path, "mask")
        elif tree.get_attribute(node.path, "flag_values") is not None:
            graph.set_role(node.path, "label")
        for key in REFERENCE_ATTRIBUTES:
            for _, path in iter_references(tree, node.path, [key]):
                graph.add_companion(node.path, path)
                auxiliary_paths |= {path} - {node.path}
                is_coefficient = key == "formula_terms" and len(graph.get_shape(path)) == 1
                if role := "coordinate" if is_coefficient else _ROLES_BY_REFERENCE.get(key):
                    graph.set_role(path, role)
    if graph.main_path in auxiliary_paths and not tree.is_main_named:
        candidates = (node for node in nodes if node.dtype is not None and node.dtype.kind in "iuf")
        sizes = {node.path: math.prod(node.shape or (0,)) for node in candidates if node.path not in auxiliary_paths}
        graph.main_path = max(sizes, key=sizes.__getitem__, default=graph.main_path)


def update_variables(plan: FilePlan) -> None:
    """Update the longitudes, bounds, references, ranges, extents and history that the cut of `plan` makes false."""
    tree = plan.tree
    if not tree.follows_convention("netCDF"):
        return
    entries = [entry for entry in plan.written_entries if entry.shape is not None and not entry.node.is_dimension_only]
    bounds_owners = {
        bounds_path: path for path in tree.nodes for _, bounds_path in iter_references(tree, path, BOUNDS_ATTRIBUTES)
    }
    for entry in entries:
        if entry.action != "cut":
            continue
        if entry.path in bounds_owners:
            update_bounds(plan, entry, bounds_owners[entry.path])
            for _, term_path in iter_references(tree, entry.path, ["formula_terms"]):
                _drop_reduced_term_bounds(plan, entry, plan.entries[term_path])
        elif plan.graph.roles.get(entry.path) == "coordinate":
            update_coordinates(plan, entry)
    output_bytes = sum(entry.nbytes for entry in entries)
    for entry in entries:
        if plan.is_written(entry.path):
            _remove_dangling_references(plan, entry)
            _update_cut_variable(plan, entry, output_bytes)
    _update_global_attributes(plan, [entry for entry in entries if entry.path not in bounds_owners])


def _drop_reduced_term_bounds(plan: FilePlan, bounds: PlanEntry, term: PlanEntry) -> None:
    """Drop `term`, a formula term of `bounds`, if it holds bounds too and is reduced. Those need not be monotonic."""
    if term is not bounds and term.node.dimensions == bounds.node.dimensions and not term.is_selection:
        plan.drop(term.path, "bounds of formula terms cannot be combined")


def _remove_dangling_references(plan: FilePlan, entry: PlanEntry) -> None:
    """Remove the names of dropped variables from the attributes of `entry`."""
    for key in REFERENCE_ATTRIBUTES:
        references = iter_references(plan.tree, entry.path, [key])
        if dropped_references := {reference for reference, path in references if not plan.is_written(path)}:
            attributes = plan.tree.read_attributes(entry.path)
            kept_references = set(list_references(attributes, [key])) - dropped_references
            new_names = {posixpath.basename(reference): reference for reference in kept_references}
            if text := rename_references(attributes, new_names, [key]).get(key):
                plan.set_attribute(entry.path, key, text)
            else:
                plan.drop_attribute(entry.path, key)


def _update_cut_variable(plan: FilePlan, entry: PlanEntry, output_bytes: int) -> None:
    """If `entry` is cut, name the coordinates of its removed axes, and have its `actual_range` measured.

    `output_bytes` is the size of all output arrays.
    """
    if entry.action != "cut":
        return
    path, tree = entry.path, plan.tree
    removed_paths = (name for axis, name in enumerate(entry.node.dimensions) if axis not in entry.kept_axes)
    names = [posixpath.basename(name) for name in removed_paths if plan.is_written(name)]
    if names and plan.graph.roles.get(path) != "coordinate":
        references = list_references(plan.get_attributes(path), ["coordinates"])
        plan.set_attribute(path, "coordinates", " ".join(dict.fromkeys([*references, *names])))
    if (old_range := tree.get_attribute(path, "actual_range")) is not None:
        plan.set_attribute(path, "actual_range", old_range)  # so that it is not dropped in the meantime
        plan.preparations.append(partial(_update_actual_range, plan, path, output_bytes))
    for _, mapping_path in iter_references(tree, path, ["grid_mapping"]):
        is_grid_cut = any(plan.get_axis_cut(path, axis).is_changed for axis in range(len(entry.node.shape or ()))[-2:])
        if is_grid_cut and "GeoTransform" in plan.get_attributes(mapping_path):
            plan.drop_attribute(mapping_path, "GeoTransform")


def _update_actual_range(
    plan: FilePlan, path: str, output_bytes: int, context: ExecutionContext, memory_bytes: int
) -> None:
    """Read the output values of `path` in `context` and within `memory_bytes`, and set its `actual_range`.

    If `output_bytes`, the size of all output arrays, is small, reduced values are kept so as to be computed once.
    """
    expression = plan.get_expression(path)
    if output_bytes <= memory_bytes // _RETAINED_MEMORY_DIVISOR and list_computed_sources(expression):
        plan.cache_expression(path, _load_expression(expression, context))
    actual_range = measure_actual_range(plan.get_expression(path), plan.get_attributes(path), context, memory_bytes)
    if actual_range is None:
        plan.drop_attribute(path, "actual_range")
    else:
        plan.set_attribute(path, "actual_range", actual_range)


def _load_expression(expression: ArrayExpression, context: ExecutionContext) -> ArrayExpression:
    """Read `expression` in `context`, and return its values in memory with the same storage settings."""
    metadata = expression.source.metadata
    source = create_values_expression(reader.read(expression, context), metadata.name).source
    source.metadata = replace(
        source.metadata,
        layout=expression.layout,
        chunks=expression.chunks,
        filters=metadata.filters,
        no_data=expression.no_data,
    )
    return ArrayExpression.from_source(source)


def _update_global_attributes(plan: FilePlan, entries: list[PlanEntry]) -> None:
    """Update the extents in the root attributes of `plan` from the coordinates among `entries`, and the history."""
    attributes = plan.get_attributes("/")
    if any(name.startswith(("geospatial_", "time_coverage_")) for name in attributes):
        coordinate_entries = [
            entry
            for entry in entries
            if plan.graph.roles.get(entry.path) == "coordinate" and plan.is_written(entry.path)
        ]
        coordinates = [_describe_coordinates(plan, entry) for entry in coordinate_entries]
        is_space_cut = any(
            plan.get_axis_cut(entry.path, axis).is_changed
            for entry in entries
            for axis, name in enumerate(entry.node.dimensions)
            if entry.action == "cut" and " since " not in plan.tree.get_string(name or "/", "units")
        )
        for name, value in compute_extent_updates(attributes, coordinates, is_space_cut=is_space_cut).items():
            plan.drop_attribute("/", name) if value is None else plan.set_attribute("/", name, value)
    history = extend_history(attributes.get("history"), plan.tree.name, plan.recipe.to_json(one_line=True))
    plan.set_attribute("/", "history", history)


def _describe_coordinates(plan: FilePlan, entry: PlanEntry) -> DescribedCoordinates:
    """Return the output values, bounds and attributes of the coordinates `entry`, and the kind of their cut."""
    bounds_paths = [path for _, path in iter_references(plan.tree, entry.path, BOUNDS_ATTRIBUTES)]
    cuts = [plan.get_axis_cut(entry.path, axis) for axis in range(len(entry.node.shape or ()))]
    attributes: Attributes = plan.get_attributes(entry.path)
    return DescribedCoordinates(
        attributes,
        plan.get_expression(entry.path),
        next(map(plan.get_expression, filter(plan.is_written, bounds_paths)), None),
        is_changed=entry.action == "cut",
        is_reduced=any(cut.is_reduced for cut in cuts),
        is_cropped=all(cut.scale in (1, -1) for cut in cuts),
    )
