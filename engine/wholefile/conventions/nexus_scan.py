"""NeXus scans and NXmx: the fields that have one value for each frame or pixel of a detector."""

import re
from typing import NamedTuple

from slabcut.engine.sources.tree import FileTree, TreeNode
from slabcut.engine.wholefile.conventions.base import list_arrays
from slabcut.engine.wholefile.conventions.nxdata import get_class, iter_data_groups
from slabcut.engine.wholefile.dimensions import DimensionGraph, Role

PART_PATTERN = re.compile(r"data_[0-9]{6}")

_FRAME_FIELDS: dict[str, tuple[tuple[str, Role], ...]] = {
    "NXdetector": (
        ("data|sum|count_time|real_time|dead_time", "data"),
        ("frame_time", "width"),
        ("image_key(_control)?", "label"),
        ("(time_?stamp|sequence_number|start_time|stop_time|distance|beam_center_[xy])s?", "coordinate"),
    ),
    "NXmonitor": (("data|integral|count_time", "data"), (".*", "coordinate")),
    "NXbeam": (("(total_)?flux(_integrated)?", "data"),),
    "NXsample": (("rotation_angle|[xyz]_translation|temperature", "coordinate"),),
    "NXpositioner": ((".*", "coordinate"),),
    "NXtransformations": ((".*_(increment(_set)?|range)", "width"), (".*", "coordinate")),
}
"""For each class, patterns of the names whose first axis is the scan's, with their roles. The first match counts."""
_PIXEL_FIELDS: tuple[tuple[str, Role], ...] = (
    ("pixel_mask.*|mask", "mask"),
    ("flat_?field.*|[xyz]_pixel_offset|(polar|azimuthal)_angle|solid_angle|distance|angular_calibration", "coordinate"),
    ("dark(_?field)?", "data"),
)
_FIXED_SHAPE_PATTERN = re.compile(
    r".*/(?:(?:geometry|detectorModule_[0-9]+)/.*|.*_table|unit_cell.*|.*_matrix|sample_orientation|scan_shape"
    r"|incident_polari[sz]ation.*)"
)


class Scan(NamedTuple):
    """The detector `frames` of an NXentry at `entry_path`. `detector_path` is "" if no NXdetector describes them."""

    entry_path: str
    frames: TreeNode
    detector_path: str


def find_scan(graph: DimensionGraph) -> Scan | None:
    """Return the frames, entry and detector that go with the main array, or None if it is not in a NeXus scan.

    The frames are the main array if it has images, or else the only signal of its entry that has.
    """
    tree, main = graph.tree, graph.tree.nodes.get(graph.main_path)
    entry_path = "/".join(graph.main_path.split("/")[:2])
    if main is None or get_class(tree, entry_path) != "NXentry":
        return None
    signals = {group.signal for group in iter_data_groups(tree) if group.path.startswith(f"{entry_path}/")}
    signals |= {node for node in tree.list_children(f"{entry_path}/data") if PART_PATTERN.fullmatch(node.name)}
    stacks = [signal for signal in signals if len(signal.shape or ()) >= 3]
    frames = stacks[0] if len(stacks) == 1 and len(main.shape or ()) < 3 and main not in signals else main
    detectors = [node.path for node in tree.iter_descendants(entry_path) if get_class(tree, node.path) == "NXdetector"]
    owners = [path for path in detectors if frames in list_arrays(tree, path).values()]
    if not owners and frames.parent_path == f"{entry_path}/data":  # as in NXmx and Eiger master files
        owners = [path for path in detectors if not tree.resolve("data", path)]
    return Scan(entry_path, frames, owners[0] if len(owners) == 1 and len(frames.shape or ()) >= 2 else "")


def link_scan(graph: DimensionGraph) -> None:
    """Share the frame axis with the entry's per-frame fields, and the image axes with the detector's per-pixel ones."""
    if (scan := find_scan(graph)) is None:
        return
    tree, shape, dimensions = graph.tree, scan.frames.shape or (), graph.get_dimensions(scan.frames.path)
    scan_shape = shape[:-2] or None
    scan_rank = len(scan_shape or ())
    for group in (node for node in tree.iter_descendants(scan.entry_path) if node.kind == "group"):
        group_class = get_class(tree, group.path)
        is_detector = scan.detector_path and group.path in (
            scan.detector_path,
            f"{scan.detector_path}/detectorSpecific",
        )
        for name, field in list_arrays(tree, group.path).items():
            if not field.shape or field is scan.frames:
                continue
            if group_class == "NXdetector_module" or _FIXED_SHAPE_PATTERN.fullmatch(f"{group.path}/{name}"):
                graph.share(field.path, ())
            elif is_detector and field.shape in (shape, shape[-2:]) and (role := _find_role(_PIXEL_FIELDS, name)):
                graph.share(field.path, dimensions[-len(field.shape) :])
                graph.set_role(field.path, role)
            elif PART_PATTERN.fullmatch(name) and field.shape[1:] == shape[1:]:
                graph.share(field.path, [None, *dimensions[1:]])
            elif field.shape[:scan_rank] == scan_shape and (role := _find_frame_role(tree, group_class, name, field)):
                graph.share(field.path, dimensions[:scan_rank])
                graph.set_role(field.path, role)


def _find_frame_role(tree: FileTree, group_class: str, name: str, field: TreeNode) -> Role | None:
    """Return the role of `field`, called `name` in a group of `group_class`, if it can have a value for each frame."""
    is_motion = bool(tree.get_string(field.path, "transformation_type"))
    return _find_role(_FRAME_FIELDS.get("NXtransformations" if is_motion else group_class, ()), name)


def _find_role(rules: tuple[tuple[str, Role], ...], name: str) -> Role | None:
    """Return the role of the first of `rules` whose pattern matches `name`, or None."""
    return next((role for pattern, role in rules if re.fullmatch(pattern, name)), None)
