"""The display options that the user chose, and their resolved values for the displayed dataset."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from slabcut.app.gui.models.document import CutState
from slabcut.engine.model.coordinates import CoordinateIndex, compute_aspect_ratio
from slabcut.engine.model.image_axes import ImageAxes
from slabcut.engine.model.links import can_plot_curves
from slabcut.engine.model.metadata import get_compass_directions
from slabcut.engine.preview.curves import prefers_curves
from slabcut.engine.preview.display_axes import MAX_CHANNELS

SINGLE, RGB, OVERLAY = "one at a time", "RGB", "overlay"
SQUARE, VOXEL, STRETCHED = "square", "voxel size", "stretched"
_MAX_ASPECT_RATIO = 16
_MIN_CURVE_ASPECT_RATIO = 2


@dataclass(frozen=True)
class DisplayOptions:
    """The user's display choices. A field that is None gets a default that depends on the dataset."""

    as_table: bool = False
    orthogonal: bool = False
    channels: str | None = None
    pixels: str | None = None
    upwards: bool | None = None
    as_curves: bool | None = None
    hidden_curves: frozenset[int] = frozenset()


@dataclass(frozen=True)
class ResolvedDisplayOptions:
    """The channel mode, pixel mode and row direction in effect, with the modes that the dataset supports."""

    channels: str = SINGLE
    channel_options: tuple[str, ...] = (SINGLE,)
    pixels: str = SQUARE
    pixel_options: tuple[str, ...] = (SQUARE,)
    upwards: bool = False
    as_curves: bool = False
    can_show_curves: bool = False

    @classmethod
    def from_options(cls, state: CutState, axes: ImageAxes, options: DisplayOptions) -> "ResolvedDisplayOptions":
        """Resolve `options` for the dataset in `state`, displayed along `axes`. Unsupported modes get the default."""
        expression, coordinate_indexes = state.base.expression, state.cut.coordinate_indexes
        channel_count = 0 if axes.channel is None or axes.rows is None else expression.shape[axes.channel]
        channel_modes = (
            (SINGLE,) + (RGB,) * (channel_count in (3, 4)) + (OVERLAY,) * (1 < channel_count <= MAX_CHANNELS)
        )
        is_photographic = RGB in channel_modes and (expression.dtype == np.uint8 or axes.channel == expression.ndim - 1)
        has_colors = (
            OVERLAY in channel_modes and axes.channel is not None and any(coordinate_indexes[axes.channel].axis.colors)
        )
        pixel_modes = (
            (SQUARE,)
            + (VOXEL,) * any(compute_aspect_ratio(*pair) for pair in combinations(coordinate_indexes, 2))
            + (STRETCHED,)
        )
        extents: list[float] = [expression.shape[axis] for axis in axes.plane_axes] or [1]
        if len(extents) == 2:
            extents[0] *= compute_aspect_ratio(*(coordinate_indexes[axis] for axis in axes.plane_axes)) or 1
        is_elongated = max(extents) > _MAX_ASPECT_RATIO * min(extents)
        upwards = options.upwards
        if upwards is None:
            upwards = axes.rows is not None and _is_ascending_latitude(coordinate_indexes[axes.rows])
        plane_shape = tuple(expression.shape[axis] for axis in axes.plane_axes)
        is_default = prefers_curves(expression.shape, state.cut.layout, axes)
        is_narrow = len(plane_shape) == 2 and plane_shape[0] > _MIN_CURVE_ASPECT_RATIO * plane_shape[1]
        can_show_curves = is_default or (is_narrow and can_plot_curves(plane_shape))
        as_curves = is_default if options.as_curves is None else options.as_curves
        return cls(
            _resolve_option(
                options.channels, channel_modes, OVERLAY if has_colors else RGB if is_photographic else SINGLE
            ),
            channel_modes,
            _resolve_option(options.pixels, pixel_modes, STRETCHED if is_elongated else pixel_modes[-2]),
            pixel_modes,
            upwards,
            as_curves and can_show_curves,
            can_show_curves,
        )


def _is_ascending_latitude(coordinates: CoordinateIndex) -> bool:
    """Return True if `coordinates` holds cached latitudes that increase with the index."""
    if not (coordinates.has_coordinates and coordinates.is_cached and coordinates.extent) or coordinates.is_text:
        return False
    is_latitude = get_compass_directions(coordinates.unit) == "NS"
    return is_latitude and bool(coordinates.get_value(0) < coordinates.get_value(coordinates.extent - 1))


def _resolve_option(requested: str | None, options: tuple[str, ...], default: str) -> str:
    """Return `requested` if it is one of `options`, and `default` otherwise."""
    return requested if requested is not None and requested in options else default
