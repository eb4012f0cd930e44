"""Neurodata Without Borders: the times and the pixel grid of a series follow its data."""

from collections.abc import Iterator

import numpy as np

from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays, update_field
from slabcut.engine.wholefile.conventions.calibrated_axes import list_output_axes
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan


def _iter_series(tree: FileTree) -> Iterator[dict[str, TreeNode]]:
    """Yield the arrays, by name, of each time series if `tree` is an NWB file."""
    for group in tree.nodes.values() if tree.get_string("/", "neurodata_type") == "NWBFile" else ():
        fields = list_arrays(tree, group.path) if group.kind == "group" else {}
        if "data" in fields and fields["data"].shape and fields.keys() & {"timestamps", "starting_time"}:
            yield fields


def link_series(graph: DimensionGraph) -> None:
    """Share the time axis of each series with its timestamps and its control values."""
    for fields in _iter_series(graph.tree):
        data = fields["data"]
        time_dimension = graph.get_dimensions(data.path)[0]
        for name, field in fields.items():
            if field is not data:
                graph.add_companion(data.path, field.path)
                # Series that link to one array of timestamps thereby share their time axis.
                graph.share(field.path, [time_dimension] if name in ("timestamps", "control") else ())
                graph.set_role(field.path, "label" if name == "control" else "coordinate")


def update_series(plan: FilePlan) -> None:
    """Update the starting time, the rate and the pixel grid of each series that is cut."""
    for fields in _iter_series(plan.tree):
        if axes := list_output_axes(plan, (data := fields["data"]).path):
            mapping = plan.get_axis_cut(data.path, 0)
            if mapping.is_removed:
                for name in fields.keys() & {"timestamps", "starting_time"}:
                    plan.drop(fields[name].path, "the data has no time axis any more")
            elif (start := fields.get("starting_time")) and mapping.is_changed:
                if (grid := axes[0].grid) and grid.spacing > 0:
                    plan.set_values(start.path, np.float64(grid.origin), "the first selected time")
                    plan.set_attribute(start.path, "rate", np.float64(1 / grid.spacing))
                else:
                    plan.drop(start.path, "the selected times have no constant rate")
            _update_pixel_grid(plan, fields)


def _update_pixel_grid(plan: FilePlan, fields: dict[str, TreeNode]) -> None:
    """Update or drop the objects that describe the images of the series whose arrays are `fields`."""
    data = fields["data"]
    mappings = [plan.get_axis_cut(data.path, axis) for axis in range(1, len(data.shape or ()))]
    if not any(mapping.is_changed for mapping in mappings):
        return
    plane_fields = list_arrays(plan.tree, f"{data.parent_path}/imaging_plane")
    for field in filter(
        None, (fields.get("dimension"), fields.get("field_of_view"), plane_fields.get("origin_coords"))
    ):
        plan.drop(field.path, "it describes the whole image")
    if spacing := plane_fields.get("grid_spacing"):
        if any(mapping.scale is None or mapping.is_removed for mapping in mappings):
            plan.drop(spacing.path, "the output has no such pixel grid")
        else:
            scales = [abs(mapping.scale or 1) for mapping in mappings] + [1] * 3
            update_field(plan, spacing, lambda sizes: sizes * scales[: sizes.size])
