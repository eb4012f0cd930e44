"""NXdetector and NXmx: the geometry, counts and times that a cut of the frames changes."""

import math
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np

from slabcut.engine.model.attributes import extract_numbers
from slabcut.engine.model.metadata import to_micrometers
from slabcut.engine.sources.tree import TreeNode
from slabcut.engine.types import Array
from slabcut.engine.wholefile.arrays import select_values
from slabcut.engine.wholefile.conventions.base import list_arrays, read_field, update_field, update_number_attribute
from slabcut.engine.wholefile.conventions.nexus_scan import PART_PATTERN, Scan, find_scan
from slabcut.engine.wholefile.conventions.nxdata import get_class
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.steps import AxisMapping

_IRREGULAR_REASON = "the selected pixels are not evenly spaced"
_DIRECTION_NAMES = ("slow_pixel_direction", "fast_pixel_direction")


def update_scan(plan: FilePlan) -> None:
    """Update the fields that describe the frames of a NeXus scan, and drop the parts that a virtual dataset joins."""
    scan = find_scan(plan.graph)
    if scan is None or not plan.is_written(scan.frames.path):
        return
    frames = scan.frames
    if frames.is_indirect and frames.name == "data":
        for member in plan.tree.list_children(frames.parent_path):
            if PART_PATTERN.fullmatch(member.name):
                plan.drop(member.path, f"merged into {frames.path}")
    updater = _ScanUpdater(plan, scan)
    updater.update_frame_fields()
    updater.update_start_positions()
    updater.update_end_positions()
    if scan.detector_path:
        updater.update_value_limits()
        updater.update_geometry()


class _ScanUpdater:
    """Updates the fields of `scan` in `plan`."""

    def __init__(self, plan: FilePlan, scan: Scan) -> None:
        """Compute how `plan` changes each axis of the frames of `scan`."""
        self._plan, self._tree, self._scan = plan, plan.tree, scan
        self._mappings = [plan.get_axis_cut(scan.frames.path, axis) for axis in range(len(scan.frames.shape or ()))]

    def _find_field(self, name: str) -> TreeNode | None:
        """Return the detector's array `name`, which may be a path, or None."""
        return self._tree.find_array(name, self._scan.detector_path) if self._scan.detector_path else None

    def _update_constants(self, names: tuple[str, ...], compute: Callable[[Array], Any]) -> None:
        """Apply `compute` once to each of the detector's fields `names` that the cut does not change by itself."""
        for field in dict.fromkeys(filter(None, map(self._find_field, names))):
            if self._plan.entries[field.path].action == "copy":
                update_field(self._plan, field, compute)

    def update_frame_fields(self) -> None:
        """Update the number of frames, their exposure times, and the rotation that each one covers."""
        plan, frames, scan_mappings = self._plan, self._scan.frames, self._mappings[:-2]
        frame_count = math.prod(mapping.size for mapping in scan_mappings)
        is_whole_run = frames.is_indirect or not PART_PATTERN.fullmatch(frames.name) or self._has_one_part()
        if frames.is_indirect or plan.entries[frames.path].action == "cut":
            update_number_attribute(plan, frames.path, "image_nr_low", 1)
            update_number_attribute(plan, frames.path, "image_nr_high", frame_count)
        if not (is_whole_run and any(mapping.is_changed for mapping in scan_mappings)):
            return
        self._update_constants(("detectorSpecific/nimages",), lambda _: frame_count)
        self._update_constants(("detectorSpecific/ntrigger",), lambda _: 1)
        summed_count = math.prod(mapping.summed_count for mapping in scan_mappings)
        self._update_constants(("count_time",), lambda time: time * summed_count)
        last_mapping = scan_mappings[-1]
        self._update_constants(("frame_time",), lambda time: time * abs(last_mapping.scale or last_mapping.block_size))
        for node in self._tree.iter_descendants(self._scan.entry_path):
            if node.shape is None or plan.entries[node.path].action != "copy":
                continue
            if node.name == "scan_shape" and node.shape == (len(scan_mappings),):
                update_field(plan, node, lambda _: [mapping.size for mapping in scan_mappings])
            elif get_class(self._tree, node.parent_path) == "NXtransformations" and math.prod(node.shape) == 1:
                if re.fullmatch(r".*_(increment(_set)?|range_average)", node.name):
                    update_field(plan, node, lambda width: width * last_mapping.block_size)
                elif node.name.endswith("_range_total"):
                    covered_count = last_mapping.size * last_mapping.block_size
                    update_field(plan, node, lambda total: total * covered_count / last_mapping.source_size)  # noqa: B023

    def update_start_positions(self) -> None:
        """Set each scalar `AXIS_start` to the position at which the first kept source frame starts."""
        plan = self._plan
        if len(self._mappings) != 3 or not (mapping := self._mappings[0]).is_changed:
            return
        for node in self._tree.iter_descendants(self._scan.entry_path):
            if node.name.endswith("_start") and node.shape in ((), (1,)) and plan.entries[node.path].action == "copy":
                positions = self._tree.find_array(node.name.removesuffix("_start"), node.parent_path)
                is_motion = get_class(self._tree, node.parent_path) == "NXtransformations"
                if is_motion and positions and positions.shape == (mapping.source_size,):
                    self._update_start_position(node, positions)

    def _update_start_position(self, start: TreeNode, positions: TreeNode) -> None:
        """Shift the scalar `start` by the distance from the first of `positions` to the first kept one."""
        plan = self._plan
        if (values := read_field(plan, positions)) is not None:
            selections = takewhile(lambda step: step.op == "select", plan.entries[positions.path].steps)
            kept_values = select_values(values, selections).ravel()
            if kept_values.size:
                update_field(plan, start, lambda position: position + (kept_values[0] - values[0]))

    def update_end_positions(self) -> None:
        """Make each combined frame's `AXIS_end` exceed its `AXIS` by the range of all of its source frames."""
        plan = self._plan
        for node in self._tree.iter_descendants(self._scan.entry_path):
            if not node.name.endswith("_end") or len(node.shape or ()) != 1 or plan.entries[node.path].is_selection:
                continue
            start = self._tree.find_array(node.name.removesuffix("_end"), node.parent_path)
            if start and get_class(self._tree, node.parent_path) == "NXtransformations":
                block_size = plan.get_axis_cut(node.path, 0).block_size
                if block_size != 1 and plan.entries[start.path].shape == plan.entries[node.path].shape:
                    starts = plan.read_values(start.path)
                    update_field(plan, node, lambda ends: starts + (ends - starts) * block_size)  # noqa: B023

    def _has_one_part(self) -> bool:
        """Return True if the frames' group has exactly one Eiger part."""
        members = self._tree.list_children(self._scan.frames.parent_path)
        return sum(bool(PART_PATTERN.fullmatch(member.name)) for member in members) == 1

    def update_value_limits(self) -> None:
        """Update the saturation limits after a sum, the bit depth, and the number of masked pixels."""
        plan, path = self._plan, self._scan.frames.path
        summed_count = math.prod(mapping.summed_count for mapping in self._mappings)
        limit_names = ("saturation_value", "underload_value", "detectorSpecific/countrate_correction_count_cutoff")
        self._update_constants(limit_names, lambda limit: limit * summed_count)
        if (
            not plan.entries[path].is_selection
            and (dtype := plan.get_expression(path).dtype) != self._scan.frames.dtype
        ):
            self._update_constants(("bit_depth_image",), lambda _: 8 * dtype.itemsize)
        mask = self._find_field("pixel_mask") or self._find_field("detectorSpecific/pixel_mask")
        if mask and len(mask.shape or ()) == 2 and plan.entries[mask.path].action == "cut":
            self._update_constants(
                ("detectorSpecific/number_of_excluded_pixels",), lambda _: np.count_nonzero(plan.read_values(mask.path))
            )

    def update_geometry(self) -> None:
        """Update the beam center, the pixel sizes and counts, and the position and extent of each module."""
        mappings = self._mappings[-2:]
        if not any(mapping.is_changed for mapping in mappings):
            return
        self._update_legacy_geometry()
        for letter, mapping in zip("yx", mappings, strict=True):
            self._update_pixel_fields(letter, mapping)
        for module in self._tree.iter_descendants(self._scan.detector_path):
            if get_class(self._tree, module.path) == "NXdetector_module":
                if any(mapping.scale is None for mapping in mappings):
                    self._plan.drop(module.path, _IRREGULAR_REASON)
                else:
                    self._update_module(module.path)

    def _read_length(self, field: TreeNode | None, unit: str) -> float | None:
        """Return the single source value of `field` in `unit`, or None. Without known units it is not converted."""
        if field is None or (values := read_field(self._plan, field)) is None or values.size != 1:
            return None
        field_unit, target_unit = to_micrometers(1, self._tree.get_string(field.path, "units")), to_micrometers(1, unit)
        return float(values.item()) * (field_unit / target_unit if field_unit and target_unit else 1)

    def _update_pixel_fields(self, letter: str, mapping: AxisMapping) -> None:
        """Update the beam center, pixel size and pixel count along the axis `letter`, which `mapping` describes."""
        plan, origin, scale = self._plan, mapping.origin, mapping.scale
        center, pixel_size = self._find_field(f"beam_center_{letter}"), self._find_field(f"{letter}_pixel_size")
        self._update_constants((f"detectorSpecific/{letter}_pixels_in_detector",), lambda _: mapping.size)
        if scale is None:
            for field in filter(None, (center, pixel_size)):
                plan.drop(field.path, _IRREGULAR_REASON)
            return
        unit = self._tree.get_string(center.path, "units") if center else ""
        if not to_micrometers(1, unit):
            update_field(plan, center, lambda pixels: (pixels - origin) / scale)
        elif (length := self._read_length(pixel_size, unit)) is not None:
            update_field(plan, center, lambda position: (position - origin * length) * math.copysign(1, scale))
        elif center and mapping.is_changed:
            plan.drop(center.path, "it is a length, and the pixel size is unknown")
        if pixel_size is not None and pixel_size is self._find_field("y_pixel_size") and letter == "x":
            if abs(scale) != abs(self._mappings[-2].scale or 0):  # both names lead to one field
                plan.drop(pixel_size.path, "it holds the size along both axes, which now differ")
        else:
            update_field(plan, pixel_size, lambda size: size * abs(scale))

    def _update_legacy_geometry(self) -> None:
        """Move the detector's NXgeometry, which an Eiger writes, to the first pixel of the output."""
        plan, position = self._plan, self._find_field("geometry/translation/distances")
        orientation = self._find_field("geometry/orientation/value")
        if position is None or position.shape != (3,):
            return
        cosines, unit = read_field(plan, orientation), self._tree.get_string(position.path, "units")
        sizes = [self._read_length(self._find_field(f"{letter}_pixel_size"), unit) for letter in "xy"]
        mappings = self._mappings[:-3:-1]
        if cosines is None or cosines.shape != (6,) or None in sizes or any(item.scale is None for item in mappings):
            plan.drop(position.path, "the position of the first pixel cannot be computed")
            return
        distances = [mapping.origin * (size or 0) for mapping, size in zip(mappings, sizes, strict=True)]
        update_field(plan, position, lambda values: values + distances @ cosines.reshape(2, 3))
        signs = np.repeat([np.sign(mapping.scale or 1) for mapping in mappings], 3)
        update_field(plan, orientation, lambda values: values * signs)

    def _update_module(self, path: str) -> None:
        """Clip the NXdetector_module `path` to the output, and move its origin to its first remaining pixel."""
        plan, fields, mappings = self._plan, list_arrays(self._tree, path), self._mappings[-2:]
        image_shape = [mapping.source_size for mapping in mappings]
        old_starts, old_sizes = (read_field(plan, fields.get(name)) for name in ("data_origin", "data_size"))
        if old_starts is None or old_sizes is None or not old_starts.shape == old_sizes.shape == (2,):
            old_starts, old_sizes = np.zeros(2), np.array(image_shape)
            fields = {name: field for name, field in fields.items() if not name.startswith("data_")}
        # NXmx orders these as the axes of the data, but many files have the fast axis first.
        order = -1 if (old_starts + old_sizes > image_shape).any() else 1
        starts, sizes, shifts = [], [], []
        for mapping, old_start, old_size in zip(mappings, old_starts[::order], old_sizes[::order], strict=True):
            scale = mapping.scale or 1
            ends = sorted((position - mapping.origin) / scale for position in (old_start, old_start + old_size))
            start, stop = (min(max(math.ceil(end - 0.5), 0), mapping.size) for end in ends)
            starts.append(start)
            sizes.append(stop - start)
            shifts.append(mapping.origin + scale * start - old_start)
        if not all(sizes):
            plan.drop(path, "the module is outside the cut")
            return
        update_field(plan, fields.get("data_origin"), lambda _: starts[::order])
        update_field(plan, fields.get("data_size"), lambda _: sizes[::order])
        if all(name in fields for name in _DIRECTION_NAMES):
            self._move_module([fields[name] for name in _DIRECTION_NAMES], fields.get("module_offset"), shifts)

    def _move_module(self, directions: list[TreeNode], module_offset: TreeNode | None, shifts: list[float]) -> None:
        """Move a module by `shifts` source pixels along its slow and fast `directions`, and rescale those.

        The shift goes into the `offset` of `module_offset` if the directions depend on it, and else into their own.
        """
        plan, tree = self._plan, self._tree
        vectors = [self._read_vector(direction, "vector") for direction in directions]
        parents = {tree.resolve(tree.get_string(node.path, "depends_on"), node.parent_path) for node in directions}
        moved_nodes = directions
        if module_offset and parents == {module_offset}:
            is_rotation = tree.get_string(module_offset.path, "transformation_type") == "rotation"
            moved_nodes = directions if is_rotation else [module_offset]
        for node in moved_nodes:
            unit = tree.get_string(node.path, "offset_units") or tree.get_string(node.path, "units")
            lengths = [self._read_length(direction, unit) or 0 for direction in directions]
            if (shift := np.multiply(shifts, lengths) @ vectors).any():
                plan.set_attribute(node.path, "offset", self._read_vector(node, "offset") + shift)
        for direction, vector, mapping in zip(directions, vectors, self._mappings[-2:], strict=True):
            scale = mapping.scale or 1
            if plan.entries[direction.path].action == "copy":  # it may be a link to the pixel size
                update_field(plan, direction, lambda size: size * abs(scale))  # noqa: B023
            if scale < 0:
                plan.set_attribute(direction.path, "vector", -vector)

    def _read_vector(self, node: TreeNode, name: str) -> Array:
        """Return the attribute `name` of `node` as three floats, which are zero if it is absent or malformed."""
        numbers = extract_numbers(self._tree.get_attribute(node.path, name))
        return np.array(numbers, float) if len(numbers) == 3 else np.zeros(3)
