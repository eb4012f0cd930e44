"""Chooses and attaches the dimension scales of a whole file."""

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.conventions.scales import NETCDF_DIMENSION_ONLY_NAME
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.formats.hdf5.writer.scale_lists import attach_scales
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan


def list_regenerated_attributes(entry: PlanEntry) -> tuple[str, ...]:
    """Return the source attributes of `entry` that must not be copied: `write_scales` writes those that still apply."""
    node = entry.node
    names = ("DIMENSION_LIST",) * bool(node.scale_paths) + ("REFERENCE_LIST",) * node.is_scale
    names += ("NAME",) * (node.is_dimension_only and entry.action == "cut")
    if len(entry.kept_axes) < len(node.shape or ()):
        names += ("_Netcdf4Coordinates", *(("CLASS", "NAME", "_Netcdf4Dimid") if 0 not in entry.kept_axes else ()))
    return names


def write_scales(plan: FilePlan, entries: list[PlanEntry], file: h5py.File) -> None:
    """Attach their scales to the arrays `entries` of `plan` in `file`.

    A dimension that has no coordinates in the output gets netCDF's placeholder, unless the source is HDF5.
    """
    is_hdf5_source = isinstance(plan.tree, Hdf5Tree)
    scales_by_path = {}
    for entry in entries:
        if is_hdf5_source and entry.node.is_dimension_only and entry.action == "cut" and entry.shape:
            file[encode_path(entry.path)].attrs["NAME"] = np.bytes_(_format_placeholder_name(entry.shape[0]))
        scales_by_path[entry.path] = _list_kept_scales(plan, entry) if is_hdf5_source else _create_scales(entry, file)
    attach_scales(file, scales_by_path)


def _list_kept_scales(plan: FilePlan, entry: PlanEntry) -> list[list[str]]:
    """Return, for each output axis of `entry`, the scales of the HDF5 source that still describe it."""
    node = entry.node
    if len(entry.kept_axes) != len(entry.shape or ()):
        return []

    def is_kept(path: str, axis: int) -> bool:
        """Return True if the scale `path` is written, and was cut like the source `axis` of the entry."""
        scale = plan.entries[path]
        if scale.action == "drop" or scale.is_external or not scale.shape:
            return False
        if node.dimensions[axis] and not plan.graph.is_detached(entry.path, axis):
            return not plan.graph.is_detached(path, 0) or scale.shape[0] == entry.shape[entry.kept_axes.index(axis)]  # type: ignore[index]
        return not any(axis in step.arguments for step in entry.steps) and scale.action == "copy"

    return [
        [path for path in node.scale_paths[axis] if is_kept(path, axis)]
        for axis in entry.kept_axes
        if axis < len(node.scale_paths)
    ]


def _create_scales(entry: PlanEntry, file: h5py.File) -> list[list[str]]:
    """Make each declared dimension of `entry` a scale in `file`, and return the scales to attach to each axis."""
    if not (entry.dimensions and all(entry.dimensions)):  # netCDF readers require a scale on every axis or on none
        return []
    scale_paths = []
    for axis, path, size in zip(entry.kept_axes, entry.dimensions, entry.shape or (), strict=False):
        if path not in file:
            max_shape = (None,) if axis in entry.node.unlimited_axes else None
            file.create_dataset(path, (size,), "f4", maxshape=max_shape).make_scale(_format_placeholder_name(size))
        scale = file[path]
        if not isinstance(scale, h5py.Dataset) or scale.shape[:1] != (size,):
            return []
        if "CLASS" not in scale.attrs:
            scale.make_scale(path.rpartition("/")[2])
        scale_paths.append([path])
    return [] if entry.path in entry.dimensions else scale_paths


def _format_placeholder_name(size: int) -> str:
    """Return the name by which netCDF recognizes a dimension of `size` that has no coordinates."""
    return f"{NETCDF_DIMENSION_ONLY_NAME}{size:10}"
