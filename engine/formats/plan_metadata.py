"""The attributes of a whole-file output that no convention defines: those that a cut makes false, and provenance."""

import re
from collections.abc import Iterator

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.formats.fingerprint import FINGERPRINT_ATTRIBUTE
from slabcut.engine.formats.hdf5.conventions.fiji import ELEMENT_SIZE_ATTRIBUTE
from slabcut.engine.formats.kept_indices import create_kept_index_attributes, find_kept_indices
from slabcut.engine.formats.metadata import (
    GRID_ATTRIBUTE_PATTERN,
    QUANTITY_ATTRIBUTE_PATTERN,
    STATISTICS_ATTRIBUTE_PATTERN,
    create_value_attributes,
)
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.attributes import extract_numbers
from slabcut.engine.model.metadata import NO_DATA_ATTRIBUTES, VALID_RANGE_ATTRIBUTES
from slabcut.engine.operators.result_axes import compute_result_axes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan

_ENCODING_ATTRIBUTES = (*NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES, "cell_methods")
_SAMPLING_ATTRIBUTE_PATTERN = re.compile(r"(?i)(spatial_)?resolution|(voxel|pixel)_?size.*|spacing|fps|frame_?rate")
"""The descriptions of a grid that a crop leaves true."""
_MAX_LISTED_PATHS = 5
_MAX_CACHED_EXPRESSIONS = 1024  # each keeps a dataset open, which takes about 90 kB


def update_array_attributes(plan: FilePlan) -> None:
    """Update or drop each attribute of the cut arrays of `plan` that has become false, unless a convention set it."""
    for entry in plan.written_entries:
        if entry.action != "cut" or entry.node.is_dimension_only:
            continue
        names = entry.node.attribute_names
        for name in plan.tree.read_attributes(entry.path) if names is None else names:
            if name == FINGERPRINT_ATTRIBUTE or name.startswith("slabcut_indices_"):  # from an earlier export
                plan.set_attribute(entry.path, name, None)
            elif name not in entry.attribute_updates:
                _update_grid_attribute(plan, entry, name)
        if not entry.is_selection and entry.path not in plan.graph.image_rows:
            _update_encoding(plan, entry)
    for path, expression in plan.leader_expressions.items():
        if find_kept_indices(expression):
            axis_names = [axis.name for axis in compute_result_axes(expression)]
            plan.entries[path].attribute_updates |= create_kept_index_attributes(expression, axis_names)


def _update_grid_attribute(plan: FilePlan, entry: PlanEntry, name: str) -> None:
    """Update or drop the attribute `name` of the cut array `entry` if it describes its grid or all of its values."""
    if not (STATISTICS_ATTRIBUTE_PATTERN.fullmatch(name) or GRID_ATTRIBUTE_PATTERN.fullmatch(name)):
        return
    path, rank = entry.path, len(plan.graph.get_shape(entry.path))
    scales = [plan.get_axis_cut(path, axis).scale for axis in range(rank)]
    has_all_axes = len(entry.kept_axes) == rank
    if name == ELEMENT_SIZE_ATTRIBUTE:
        _update_element_size(plan, entry, scales)
    elif name == "axistags" or _SAMPLING_ATTRIBUTE_PATTERN.fullmatch(name):
        has_spacing = name != "axistags" or re.search(r'"resolution":\s*0?\.?0*[1-9]', plan.tree.get_string(path, name))
        if not has_all_axes or (has_spacing and any(scale != 1 for scale in scales)):
            plan.drop_attribute(path, name)
    elif name.lower() != "interpretation" and not (name.lower() in ("dims", "dimensionnames") and has_all_axes):
        plan.drop_attribute(path, name)


def _update_element_size(plan: FilePlan, entry: PlanEntry, scales: list[float | None]) -> None:
    """Multiply Fiji's voxel size of `entry` by the `scales` of its spatial axes, or drop it if it no longer applies."""
    metadata = plan.tree.open_source(entry.path).metadata
    sizes = np.array(extract_numbers(plan.tree.get_attribute(entry.path, ELEMENT_SIZE_ATTRIBUTE)))
    # The link has the letters that the recipe gives the main array.
    is_lettered = len(entry.link) == len(metadata.shape) and entry.link.isalpha()
    axes = metadata.find_voxel_axes(entry.link * is_lettered)
    kept_axes = [axis for axis in axes if axis in entry.kept_axes]
    # The attribute is positional, so only leading spatial axes can be removed.
    if sizes.shape != (3,) or kept_axes != axes[len(axes) - len(kept_axes) :] or None in map(scales.__getitem__, axes):
        plan.drop_attribute(entry.path, ELEMENT_SIZE_ATTRIBUTE)
    elif (factors := [*[1] * (3 - len(axes)), *(abs(scales[axis] or 1) for axis in axes)]) != [1, 1, 1]:
        plan.set_attribute(entry.path, ELEMENT_SIZE_ATTRIBUTE, sizes * factors)


def _update_encoding(plan: FilePlan, entry: PlanEntry) -> None:
    """Give the computed array `entry` the no-data values, scaling and `cell_methods` of an export of it alone."""
    expression, old_attributes = plan.get_expression(entry.path), plan.tree.read_attributes(entry.path)
    if not expression.source.identity.has_files:  # a convention has replaced the values
        return
    if plan.cached_expression_count < _MAX_CACHED_EXPRESSIONS and plan.tree.can_retain_source(entry.path):
        plan.cache_expression(entry.path, expression)
    reader.measure_scale_ranges(expression, ExecutionContext())
    new_attributes = create_value_attributes(expression)
    for name in dict.fromkeys([*old_attributes, *new_attributes]):
        is_encoding = name in _ENCODING_ATTRIBUTES or QUANTITY_ATTRIBUTE_PATTERN.fullmatch(name)
        if is_encoding and name not in entry.attribute_updates and name != "resolution":
            old_value, new_value = old_attributes.get(name), new_attributes.get(name)
            if repr(old_value) != repr(new_value):
                plan.set_attribute(entry.path, name, new_value)


def describe_losses(plan: FilePlan) -> list[str]:
    """Return sentences that say what the output of `plan` lacks, or still takes from other files."""
    paths_by_reason: dict[str, list[str]] = {}
    for entry in _iter_dropped_roots(plan):
        paths_by_reason.setdefault(f"Dropped ({entry.reason})", []).append(entry.path)
    for path, names in plan.dropped_attributes.items():
        if plan.is_written(path):
            attributes = (f"{path}@{name}" for name in names)
            paths_by_reason.setdefault("Dropped attributes that the cut makes false", []).extend(attributes)
    for entry in plan.written_entries:
        node = entry.node
        if node.link and not plan.entries[node.parent_path].is_external:
            if node.kind == "link" and not node.target:
                paths_by_reason.setdefault("Links that are broken, as in the source", []).append(entry.path)
            elif entry.is_external and (not node.target or plan.entries[node.target].is_external):
                paths_by_reason.setdefault("Links that still lead to other files", []).append(entry.path)
    sentences = []
    for reason, paths in paths_by_reason.items():
        remainder = f" and {len(paths) - _MAX_LISTED_PATHS:,} more" * (len(paths) > _MAX_LISTED_PATHS)
        sentences.append(escape_text(f"{reason}: {', '.join(paths[:_MAX_LISTED_PATHS])}{remainder}."))
    return [*sentences, *dict.fromkeys(plan.notes)]


def _iter_dropped_roots(plan: FilePlan) -> Iterator[PlanEntry]:
    """Yield the dropped entries of `plan` whose groups are written, except the parts of a stack, which are kept."""
    for entry in plan.entries.values():
        node = entry.node
        is_lost = entry.action == "drop" and not (entry.reason.startswith("merged into") or node.is_dimension_only)
        if is_lost and plan.is_written(node.parent_path):
            yield entry


def add_provenance(plan: FilePlan) -> None:
    """Record the source, the recipe and all that is dropped in the root attributes of `plan`."""
    dropped = [entry.path for entry in _iter_dropped_roots(plan)]
    dropped += (f"{path}@{name}" for path, names in plan.dropped_attributes.items() for name in names)
    plan.set_attribute("/", "slabcut_source", f"{plan.tree.name}::{escape_text(plan.main_path)}")
    plan.set_attribute("/", "slabcut_recipe", plan.recipe.to_json(one_line=True))
    plan.set_attribute("/", "slabcut_dropped", escape_text(", ".join(dropped)) or None)
