"""BigDataViewer: a ZYX volume per time point, setup and resolution level, with the calibration in an XML sidecar."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from slabcut.engine.formats.hdf5.conventions.base import (
    EMPTY_METADATA,
    ConventionMetadata,
    create_axes,
    create_volume_axes,
    list_numbered_names,
    to_voxel_size,
)
from slabcut.engine.formats.hdf5.conventions.bigdataviewer_xml import read_sidecar
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.model.metadata import Axis, create_text_coordinates
from slabcut.engine.types import Shape

_VOLUME_PATTERN = re.compile(r"/(t[0-9]{5,})/(s[0-9]{2,})/([0-9]+)/cells")
_SETUP_PATTERN = re.compile(r"/s[0-9]{2,}")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the ZYX axes and the voxel size if `dataset` is a BigDataViewer volume."""
    if dataset.rank != 3 or not (path_match := _VOLUME_PATTERN.fullmatch(dataset.path)):
        return EMPTY_METADATA
    return _read_grid(dataset.group, path_match[1], path_match[2], int(path_match[3]))


def find_stacks(group: Node) -> list[StackSpec]:
    """Return the TCZYX stack of all setups as channels if `group` is the root, or of one setup if it is like `/s00`.

    If the setups differ in shape, dtype or voxel size, the root has one stack per setup.
    """
    if group.path == "/":
        root, is_recognized = group, any(group.has_link(f"{name}/resolutions") for name in ("s00", "s01"))
    else:
        root, is_recognized = Node(group.h5py_object.file, "/"), bool(_SETUP_PATTERN.fullmatch(group.path))
    if not is_recognized:
        return []
    time_points = list_numbered_names(root, "t")
    setups = list_numbered_names(root, "s") if group is root else [group.name]
    stack_by_setup = {setup: stack for setup in setups if (stack := _create_setup_stack(root, time_points, setup))}
    signatures = {(signature, stack.dtype, stack.element_size) for stack, signature in stack_by_setup.values()}
    if group is not root or len(signatures) != 1:
        return [stack for stack, _ in stack_by_setup.values()]
    first_stack = next(iter(stack_by_setup.values()))[0]
    part_paths, grid_shape = _create_part_paths(time_points, setups), (len(time_points), len(setups))
    spatial_axes = first_stack.axes[2:] if _have_same_origin(root, time_points[0], setups) else create_axes("ZYX")
    axes = (Axis(letter="T"), _create_channel_axis(root, setups), *spatial_axes)
    root_stack = replace(first_stack, path="/", part_paths=part_paths, grid_shape=grid_shape, axes=axes)
    return [replace(root_stack, find_levels=partial(_find_coarser_levels, root, root_stack))]


def _find_coarser_levels(root: Node, stack: StackSpec) -> list[tuple[StackSpec, Shape]]:
    """Return the stack and the shape of each coarser level of `stack`, if its setups have the same resolutions."""
    _, time_point, setup, *_ = stack.part_paths[0].split("/")
    setups = {path.split("/")[2] for path in stack.part_paths}
    resolutions, levels = root.read_field(f"/{setup}/resolutions"), []
    is_shared = all(np.array_equal(root.read_field(f"/{other}/resolutions"), resolutions) for other in setups)
    for level in range(1, len(resolutions) if is_shared and resolutions.ndim == 2 else 0):
        part_paths = tuple(f"{path.removesuffix('/0/cells')}/{level}/cells" for path in stack.part_paths)
        if (volume := root.open_member(part_paths[0])) and volume.rank == 3:
            grid, path = _read_grid(root, time_point, setup, level), f"{stack.path} at level {level}"
            axes = (*stack.axes[:2], *grid.axes)
            spec = replace(stack, path=path, part_paths=part_paths, element_size=grid.element_size, axes=axes)
            levels.append((spec, (*(stack.grid_shape or ()), *volume.shape)))
    return levels


def _create_part_paths(time_points: list[str], setups: list[str]) -> tuple[str, ...]:
    """Return the paths of the full-resolution volumes of `time_points` and `setups`, in that nesting order."""
    return tuple(f"/{time_point}/{setup}/0/cells" for time_point in time_points for setup in setups)


def _create_setup_stack(root: Node, time_points: list[str], setup: str) -> tuple[StackSpec, object] | None:
    """Return the stack of `setup` over `time_points` and the (shape, dtype) of its volumes, or None if it has none."""
    part_paths = _create_part_paths(time_points, [setup])
    first_volume, setup_group = next(filter(None, map(root.open_member, part_paths)), None), root.open_member(setup)
    if first_volume is None or setup_group is None or first_volume.rank != 3:
        return None
    stored_dtype = first_volume.dtype
    # Files that predate the dataType attribute store uint16 as int16, since Java has no unsigned types.
    is_unsigned = stored_dtype.str[1:] == "i2" and setup_group.get_string("dataType").lower() in ("", "uint16")
    grid = _read_grid(root, time_points[0], setup, 0)
    stack = StackSpec(
        f"/{setup}",
        part_paths,
        (len(time_points), 1),
        "TCZYX",
        dtype=np.dtype(stored_dtype.str.replace("i", "u")) if is_unsigned else None,
        element_size=grid.element_size,
        axes=(Axis(letter="T"), _create_channel_axis(root, [setup]), *grid.axes),
        files=grid.files,
    )
    return replace(stack, find_levels=partial(_find_coarser_levels, root, stack)), (first_volume.shape, stored_dtype)


def _get_xml_path(node: Node) -> Path:
    """Return the path of the XML sidecar: that of the file of `node`, with the suffix ".xml"."""
    return get_file_path(node.h5py_object).with_suffix(".xml")


def _read_grid(group: Node, time_point: str, setup: str, level: int) -> ConventionMetadata:
    """Return the ZYX axes and voxel size of the volume of `time_point` and `setup` at the resolution `level`."""
    resolutions, xml_path = group.read_field(f"/{setup}/resolutions"), _get_xml_path(group)
    sidecar, setup_id = read_sidecar(xml_path), int(setup[1:])
    factors = resolutions[level, ::-1].tolist() if resolutions.ndim == 2 and level < len(resolutions) else []
    pairs = list(zip(sidecar.voxel_sizes.get(setup_id, ()), factors, strict=False))
    if not (voxel_size := to_voxel_size(float(f"{size * factor:.12g}") for size, factor in pairs)):
        return ConventionMetadata(create_axes("ZYX"))
    origins = sidecar.origins.get((int(time_point[1:]), setup_id), (0.0, 0.0, 0.0))
    # A voxel of a coarser level is at the center of those that it covers.
    centers = [origin + size * (factor - 1) / 2 for origin, (size, factor) in zip(origins, pairs, strict=True)]
    return ConventionMetadata(
        create_volume_axes(voxel_size, centers), element_size=voxel_size, files=frozenset([xml_path])
    )


def _create_channel_axis(root: Node, setups: list[str]) -> Axis:
    """Return the axis whose elements are `setups`, with their channel names if each has a different one."""
    channel_names = read_sidecar(_get_xml_path(root)).channel_names
    names = [channel_names.get(int(setup[1:]), "") for setup in setups]
    has_names = all(names) and len(set(names)) == len(names)
    return Axis("channel", "C", partial(create_text_coordinates, names)) if has_names else Axis(letter="C")


def _have_same_origin(root: Node, time_point: str, setups: list[str]) -> bool:
    """Return whether all `setups` of the file `root` are registered at one position at `time_point`."""
    origins = read_sidecar(_get_xml_path(root)).origins
    return len({origins.get((int(time_point[1:]), int(setup[1:]))) for setup in setups}) == 1
