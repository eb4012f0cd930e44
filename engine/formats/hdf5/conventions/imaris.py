"""Imaris: a ZYX volume, with padding, for each resolution level, time point and channel."""

import contextlib
import re
from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np

from slabcut.engine.formats.hdf5.conventions.base import (
    EMPTY_METADATA,
    ConventionMetadata,
    create_axes,
    create_volume_axes,
    fill_numbering_gaps,
    list_numbered_names,
    to_voxel_size,
)
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formatting import decode_text
from slabcut.engine.model.metadata import Axis, Coordinates, create_text_coordinates, to_micrometers
from slabcut.engine.types import Shape

_LEVEL_PATTERN = re.compile(r"/DataSet/ResolutionLevel [0-9]+")
_VOLUME_PATTERN = re.compile(rf"{_LEVEL_PATTERN.pattern}/TimePoint [0-9]+/Channel [0-9]+/Data")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the ZYX axes and the voxel size if `dataset` is an Imaris volume."""
    if dataset.rank != 3 or not _VOLUME_PATTERN.fullmatch(dataset.path):
        return EMPTY_METADATA
    return _read_grid(dataset.group, _read_unpadded_shape(dataset.group, dataset.shape))


def find_stacks(group: Node) -> list[StackSpec]:
    """Return the TCZYX stack of the resolution level `group`, or of level 0 if `group` is `/` or `/DataSet`."""
    path = "/DataSet/ResolutionLevel 0" if group.path in ("/", "/DataSet") else group.path
    level = group.open_member(path) if _LEVEL_PATTERN.fullmatch(path) else None
    if level is None or not (time_points := list_numbered_names(level, "TimePoint ")):
        return []
    first_time_point = level.open_member(time_points[0])
    if not first_time_point or not (channels := list_numbered_names(first_time_point, "Channel ")):
        return []
    first_channel = first_time_point.open_member(channels[0])
    if not first_channel or not (volume := first_channel.open_member("Data")) or volume.rank != 3:
        return []
    time_points = fill_numbering_gaps(time_points, "TimePoint ")
    unpadded_shape = _read_unpadded_shape(first_channel, volume.shape)
    info_groups = [group.open_member(f"/DataSetInfo/{channel}") for channel in channels]
    channel_names = [_read_text_attribute(info_group, "Name") if info_group else "" for info_group in info_groups]
    channel_axis = (
        Axis(
            "channel",
            "C",
            partial(create_text_coordinates, [name or str(index) for index, name in enumerate(channel_names)]),
        )
        if any(channel_names)
        else Axis(letter="C")
    )
    channel_axis = replace(channel_axis, colors=tuple(_read_color(info) if info else "" for info in info_groups))
    grid = _read_grid(first_channel, unpadded_shape)
    return [
        StackSpec(
            path,
            tuple(f"{path}/{time_point}/{channel}/Data" for time_point in time_points for channel in channels),
            (len(time_points), len(channels)),
            "TCZYX",
            unpadded_shape=unpadded_shape,
            element_size=grid.element_size,
            axes=(_read_time_axis(group, time_points), channel_axis, *grid.axes),
            find_levels=partial(_find_coarser_levels, level),
        )
    ]


def _find_coarser_levels(level: Node) -> list[tuple[StackSpec, Shape]]:
    """Return the stack and the shape of each resolution level after the group `level`."""
    parent = level.open_member("/DataSet")
    names = list_numbered_names(parent, "ResolutionLevel ") if parent else []
    groups = (level.open_member(f"/DataSet/{name}") for name in names[names.index(level.name) + 1 :])
    stacks = (stack for group in groups if group for stack in find_stacks(group))
    return [(stack, (*(stack.grid_shape or ()), *(stack.unpadded_shape or ()))) for stack in stacks]


def _read_text_attribute(node: Node, name: str) -> str:
    """Return the attribute `name` of `node` as text. Imaris stores each attribute as an array of single bytes."""
    value = node.get(name)
    is_bytes = isinstance(value, np.ndarray) and value.dtype.kind == "S"
    return decode_text(b"".join(value.ravel().tolist())).strip() if is_bytes else node.get_string(name)


def _read_color(channel_info: Node) -> str:
    """Return the "Color" attribute of `channel_info`, three numbers from 0 to 1, as "#rrggbb", or "" if invalid."""
    texts = _read_text_attribute(channel_info, "Color").split()
    if len(texts) != 3 or not all(re.fullmatch(r"0(\.[0-9]*)?|1(\.0*)?", text) for text in texts):
        return ""
    return "#" + "".join(f"{round(255 * float(text)):02x}" for text in texts)


def _read_unpadded_shape(channel: Node, stored_shape: Shape) -> Shape:
    """Return the ZYX image size in the attributes of `channel`, using `stored_shape` where a size is invalid."""
    texts = (_read_text_attribute(channel, f"ImageSize{name}") for name in "ZYX")
    return tuple(
        int(text) if text.isdecimal() and 0 < int(text) <= extent else extent
        for text, extent in zip(texts, stored_shape, strict=True)
    )


def _read_grid(channel: Node, shape: Shape) -> ConventionMetadata:
    """Return the ZYX axes and the voxel size of an image of `shape` in the file of `channel`.

    The extents in the file are the outer edges of the image, so they are the same for all resolution levels.
    """
    with contextlib.suppress(ValueError):
        if image_info := channel.open_member("/DataSetInfo/Image"):
            unit = _read_text_attribute(image_info, "Unit") or "um"
            starts, stops = (
                [float(_read_text_attribute(image_info, f"{name}{axis}")) for axis in "210"]
                for name in ("ExtMin", "ExtMax")
            )
            steps = [(stop - start) / max(extent, 1) for start, stop, extent in zip(starts, stops, shape, strict=True)]
            if voxel_size := to_voxel_size(to_micrometers(abs(step), unit) for step in steps):
                centers = (min(edges) + abs(step) / 2 for *edges, step in zip(starts, stops, steps, strict=True))
                origins = [to_micrometers(center, unit) or 0.0 for center in centers]
                return ConventionMetadata(create_volume_axes(voxel_size, origins), element_size=voxel_size)
    return ConventionMetadata(create_axes("ZYX"))


def _read_time_axis(group: Node, time_points: list[str]) -> Axis:
    """Return the axis of the groups `time_points`, in seconds from the first if `group`'s file has their times."""
    with contextlib.suppress(ValueError, TypeError):
        if time_info := group.open_member("/DataSetInfo/TimeInfo"):
            # The groups count from 0, and the attributes from 1.
            names = (f"TimePoint{int(name.removeprefix('TimePoint ')) + 1}" for name in time_points)
            times = [datetime.fromisoformat(_read_text_attribute(time_info, name)) for name in names]
            seconds = np.array([(time - times[0]).total_seconds() for time in times])
            if seconds.any():  # converters repeat one time stamp if they know none
                return Axis(
                    letter="T", coordinates=partial(Coordinates, seconds.dtype, seconds.__getitem__, {"units": "s"})
                )
    return Axis(letter="T")
