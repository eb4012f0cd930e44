"""Chooses the axes that the viewer navigates, and guesses the layout of unlabeled data."""

import re
from collections.abc import Sequence
from functools import lru_cache

from slabcut.engine.model.coordinates import CoordinateIndex
from slabcut.engine.model.image_axes import choose_image_axes, get_roles
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import get_compass_directions, to_micrometers
from slabcut.engine.preview.curves import prefers_curves
from slabcut.engine.types import Shape

MAX_CHANNELS = 8
_TIME_UNIT_PATTERN = re.compile(
    r"[fpnum\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]?s|[hd]"
    r"|(?i:((femto|pico|nano|micro|milli|m)?sec(ond)?|min(ute)?|hr|hour|day|week|month|yr|year)s?|.+ since .+)"
)
_PRESET_LAYOUTS = (
    *("HW", "YX", "FW", "FHW", "DHW", "HWC", "CHW", "NHW", "TYX", "ZYX", "XYZ"),
    *("FHWC", "FCHW", "FDHW", "DHWC", "CDHW", "NHWC", "NCHW", "NFHW", "TZYX", "TCYX", "CZYX", "ZCYX", "TYXC"),
    *("TZCYX", "TCZYX", "TZYXC", "TXYZC", "NFHWC", "NFCHW", "FDHWC", "FCDHW", "NDHWC", "NTZCYX", "NFDHWC"),
)


def get_navigation_axes(shape: Shape, layout: Layout, displayed_axes: list[int]) -> list[int]:
    """Return the axes longer than 1 that are not in `displayed_axes`: frames, depth, any others, then channels."""
    roles = get_roles(shape, layout)
    other_axes = [axis for axis, extent in enumerate(shape) if extent > 1 and axis not in displayed_axes]
    return sorted(other_axes, key=lambda axis: {"F": 0, "D": 1, "C": 3}.get(roles[axis], 2))


def guess_layout(shape: Shape, coordinate_indexes: Sequence[CoordinateIndex]) -> Layout:
    """Return a layout for unlabeled axes that matches the default image and the units of `coordinate_indexes`.

    An axis with a unit of time is F, and one with a unit of length is D. The layout is empty if `shape` has no
    two-dimensional image.
    """
    return _guess_layout_from_units(shape, tuple(index.unit if index.is_cached else "" for index in coordinate_indexes))


@lru_cache(maxsize=8)  # the captions ask several times for each frame
def _guess_layout_from_units(shape: Shape, units: tuple[str, ...]) -> Layout:
    """Return the result of `guess_layout` for `shape` and the `units` of its axes."""
    axes = choose_image_axes(shape, Layout())
    if axes.rows is None:
        return Layout()
    displayed_axes = [axis for axis in axes if axis is not None]
    navigation_axes = get_navigation_axes(shape, Layout(), displayed_axes)
    time_axes = [axis for axis, unit in enumerate(units) if _TIME_UNIT_PATTERN.fullmatch(unit)]
    length_axes = [axis for axis in navigation_axes if to_micrometers(1, units[axis])]
    letters = {axis: letter for axis, letter in zip(axes, "HWC", strict=True) if axis not in time_axes}
    other_axes = [axis for axis in navigation_axes if axis not in (*time_axes, *length_axes)]
    # Labeling an image axis F would make the viewer display a navigation axis instead.
    frame_axes = [
        axis for axis in time_axes if axis in navigation_axes or (axis in displayed_axes and not navigation_axes)
    ]
    frame_axes += [] if time_axes else other_axes
    letters |= dict.fromkeys(frame_axes[:1], "F")
    depth_axes = length_axes[::-1] or [axis for axis in other_axes if not units[axis] and axis not in letters]
    letters |= dict.fromkeys(depth_axes[:1], "D")
    return Layout("".join(letters.get(axis, UNKNOWN_LETTER) for axis in range(len(shape))))


def get_initial_positions(
    shape: Shape, layout: Layout, coordinate_indexes: Sequence[CoordinateIndex]
) -> dict[int, int]:
    """Return the index to display first on each axis of `shape`: the middle of the spatial axes, and otherwise 0.

    The first slices of a volume are mostly empty. A map, whose `coordinate_indexes` include latitudes, starts at its
    first level. Without a `layout`, a short axis may hold channels, so it does not count as depth.
    """
    plane_axes, roles = choose_image_axes(shape, layout).plane_axes, get_roles(shape, layout)
    is_map = any(index.is_cached and get_compass_directions(index.unit) for index in coordinate_indexes)
    if not layout:
        guessed_roles = get_roles(shape, guess_layout(shape, coordinate_indexes))
        roles = "".join(
            role if extent > MAX_CHANNELS else UNKNOWN_LETTER for role, extent in zip(guessed_roles, shape, strict=True)
        )
    if prefers_curves(shape, layout, choose_image_axes(shape, layout)):
        return dict.fromkeys(range(len(shape)), 0)
    return {
        axis: extent // 2 if axis in plane_axes or (roles[axis] in "DHW" and not is_map) else 0
        for axis, extent in enumerate(shape)
    }


def list_compatible_layouts(shape: Shape) -> list[Layout]:
    """Return the preset layouts of the rank of `shape`, except those with too many channels or a 1-pixel side."""

    def is_compatible(layout: Layout) -> bool:
        """Return True if `layout` gives `shape` at most twice `MAX_CHANNELS` channels, and an H and W above 1."""
        extents = dict(zip(layout.roles, shape, strict=True))
        return extents.get("C", 1) <= 2 * MAX_CHANNELS and min(extents.get("H", 2), extents.get("W", 2)) > 1

    return [layout for layout in map(Layout, _PRESET_LAYOUTS) if len(layout) == len(shape) and is_compatible(layout)]
