"""Scientific Data Exchange (DXchange): projections with their angles, dark fields and flat fields."""

import re
from collections.abc import Iterator

from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays, update_field
from slabcut.engine.wholefile.conventions.nxdata import read_axis_names
from slabcut.engine.wholefile.dimensions import DimensionGraph
from slabcut.engine.wholefile.plan import FilePlan

_GROUP_PATTERN = re.compile(r"exchange(_[0-9]+)?")
_DETECTOR_PATH = "/measurement/instrument/detector"


def _iter_exchange_groups(tree: FileTree) -> Iterator[dict[str, TreeNode]]:
    """Yield the arrays, by name, of each exchange group that has 3-D projections."""
    for group in tree.list_children("/"):
        fields = list_arrays(tree, group.path) if _GROUP_PATTERN.fullmatch(group.name) else {}
        if "data" in fields and len(fields["data"].shape or ()) == 3:
            yield fields


def _read_names(tree: FileTree, node: TreeNode) -> list[str]:
    """Return the name of each of the three axes of the projections, dark fields or flat fields `node`."""
    names = read_axis_names(tree, node.path)
    return names if len(names) == 3 else [node.name.replace("data", "theta", 1), "y", "x"]


def link_projections(graph: DimensionGraph) -> None:
    """Share y and x among the projections, dark fields and flat fields, and each one's angle axis with its angles."""
    for fields in _iter_exchange_groups(graph.tree):
        data = fields["data"]
        names_and_dimensions = zip(_read_names(graph.tree, data), graph.get_dimensions(data.path), strict=True)
        image_dimensions = {name: key for name, key in names_and_dimensions if not name.startswith("theta")}
        for name, images in fields.items():
            if re.fullmatch(r"data(_dark.*|_white.*)?", name) and len(images.shape or ()) == 3:
                axis_names = _read_names(graph.tree, images)
                graph.share(images.path, list(map(image_dimensions.get, axis_names)))
                for axis_name, dimension in zip(axis_names, graph.get_dimensions(images.path), strict=True):
                    coordinates = fields.get(axis_name)
                    # Dark fields have no angle of their own, even if they name that of the projections.
                    if coordinates and len(coordinates.shape or ()) == 1 and (images is data or axis_name != "theta"):
                        graph.share(coordinates.path, [dimension])
                        graph.set_role(coordinates.path, "coordinate")
                        graph.add_companion(images.path, coordinates.path)


def update_projections(plan: FilePlan) -> None:
    """Update the detector's pixel size, and note if a sum of projections no longer matches the dark and flat fields."""
    for fields in _iter_exchange_groups(plan.tree):
        if not plan.is_written((data := fields["data"]).path):
            continue
        for axis, name in enumerate(_read_names(plan.tree, data)):
            mapping = plan.get_axis_cut(data.path, axis)
            if name.startswith("theta") and mapping.summed_count > 1 and fields.keys() & {"data_dark", "data_white"}:
                plan.notes.append(
                    f"Each projection is a sum of {mapping.summed_count:,}, and the dark and flat fields are not."
                )
            if name in ("x", "y") and mapping.is_changed and data.parent_path == "/exchange":
                _update_pixel_size(plan, name, mapping.scale)


def _update_pixel_size(plan: FilePlan, letter: str, scale: float | None) -> None:
    """Multiply the detector's pixel sizes along the axis `letter` by `scale`, or drop them if that is None."""
    for name, field in list_arrays(plan.tree, _DETECTOR_PATH).items():
        if re.fullmatch(rf"({letter}_)(actual_)?pixel_size|(actual_)?pixel_size_{letter}", name):
            if scale is None:
                plan.drop(field.path, "the selected pixels are not evenly spaced")
            else:
                update_field(plan, field, lambda size: size * abs(scale))
