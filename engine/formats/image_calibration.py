"""Describes an image by the calibration that OME, ImageJ or an earlier export gives its axes."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabcut.engine.formats.named_dimensions import create_layout
from slabcut.engine.formats.ome import find_mean_grid, parse_ome_unit
from slabcut.engine.model.attributes import METADATA_ERRORS
from slabcut.engine.model.cf import create_axis
from slabcut.engine.model.coordinates import create_uniform_coordinates
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Axis, Coordinates, Spacing, create_text_coordinates, to_micrometers
from slabcut.engine.sources.base import ArrayMetadata

AXES_ATTRIBUTE = "slabcut_axes"

_SPACING_TOLERANCE = 1e-4  # TIFF stores a resolution as a fraction


class ImageAxis(NamedTuple):
    """The calibration of one axis. It has `values`, or a uniform grid if it has a `spacing`, or no coordinates."""

    letter: str = ""
    name: str = ""
    spacing: float | None = None
    origin: float = 0.0
    unit: str = ""
    values: Sequence[float] | Sequence[str] = ()
    colors: tuple[str, ...] = ()
    calendar: str = ""

    def downsample(self, factor: float) -> "ImageAxis":
        """Return the axis of a resolution level whose elements each cover `factor` elements of this one."""
        if factor == 1:
            return self
        if self.spacing is None:
            return ImageAxis(self.letter, self.name)
        return self._replace(spacing=self.spacing * factor, origin=self.origin + self.spacing * (factor - 1) / 2)


def normalize_unit(text: str, letter: str) -> str:
    """Return the ASCII symbol, such as "um", of the unit `text` on the OME axis `letter`, or `text` if it has none."""
    unit = parse_ome_unit(text, letter)
    return unit.ascii_text if unit else text


def parse_spacing(value: Any) -> float | None:
    """Return the number or text `value` as a finite, nonzero float, or None if it is not one."""
    with contextlib.suppress(*METADATA_ERRORS):
        if math.isfinite(spacing := float(value)) and spacing:
            return spacing
    return None


def name_channels(names: Sequence[object]) -> list[str]:
    """Return `names` as text, with the channel's index for a missing one, or an empty list if all are missing."""
    texts = ["" if name is None else str(name).strip() for name in names]
    return [text or str(index) for index, text in enumerate(texts)] if any(texts) else []


def estimate_level_factors(shapes: Sequence[Sequence[int]]) -> tuple[float, ...]:
    """Return the downsampling factor of each axis from the first to the last of `shapes`, which are successive levels.

    Each step is estimated separately, since rounding makes the ratio of distant levels ambiguous: 7, 3, 1 is 4, not 8.
    """
    steps_by_axis = (itertools.pairwise(extents) for extents in zip(*shapes, strict=True))
    return tuple(math.prod(itertools.starmap(_estimate_step_factor, steps), start=1.0) for steps in steps_by_axis)


def _estimate_step_factor(base_extent: int, level_extent: int) -> float:
    """Return the downsampling factor between two extents: a power of two or an integer if one fits after rounding."""
    ratio = base_extent / level_extent if base_extent and level_extent else 1.0
    candidates = (2 if base_extent // 2 == level_extent else 2 ** round(math.log2(ratio)), max(1, round(ratio)))
    return float(next((factor for factor in candidates if abs(base_extent / factor - level_extent) < 1), ratio))


def apply_recorded_axes(
    axes: Sequence[ImageAxis], shape: Sequence[int], entries: Any, *, stores_grids: bool = False
) -> list[ImageAxis]:
    """Return `axes` completed by `entries`, the JSON of `OutputMetadata.serialize_axes`, for an array of `shape`.

    The entries hold what the format cannot, such as irregular coordinates. If another program has since changed the
    shape or the calibration, or if they are malformed, `axes` are returned unchanged. With `stores_grids`, the format
    holds the spacing and origin of every uniform axis, whatever its unit.
    """
    with contextlib.suppress(*METADATA_ERRORS):
        recorded_axes = [_parse_entry(*items) for items in zip(entries, axes, shape, strict=True)]
        if all(_is_consistent(*pair, stores_grids) for pair in zip(recorded_axes, axes, strict=True)):
            return recorded_axes
    return list(axes)


def _parse_entry(entry: dict[str, Any], axis: ImageAxis, extent: int) -> ImageAxis:
    """Return the axis that `entry` records for the format's `axis`. Raise ValueError unless it has `extent`."""
    letter, name = str(entry.get("letter", axis.letter)), str(entry["name"])
    if entry.get("size", extent) != extent or len(letter) > 1:
        raise ValueError("the entry describes another axis")
    values = entry.get("coordinates", axis.values)
    if axis.letter == "C" and len(axis.values) == extent and name_channels(values) != axis.values:
        values = axis.values  # another program has renamed the channels
    if not all(isinstance(value, str) for value in values):
        values = [value if isinstance(value, int) else float(value) for value in values]  # NaN is stored as text
    return ImageAxis(
        letter,
        "" if name == letter or re.fullmatch("dim_[0-9]+", name) else name,
        parse_spacing(entry.get("spacing")),
        float(entry.get("origin", 0)),
        str(entry["unit"]),
        values,
        axis.colors,
        str(entry.get("calendar", "")),
    )


def _is_consistent(recorded: ImageAxis, axis: ImageAxis, stores_grids: bool) -> bool:
    """Return False if the spacing or the origin of the format's `axis` contradicts `recorded`.

    Without `stores_grids`, an origin of 0 and a grid without a unit say nothing.
    """
    if not (axis.spacing and (unit := parse_ome_unit(axis.unit, axis.letter))):
        if not (stores_grids and recorded.spacing) or axis.letter == "C":
            return True
        return math.isclose(axis.spacing or 1, recorded.spacing) and math.isclose(axis.origin, recorded.origin)
    if axis.letter == "T" and not recorded.spacing and (grid := find_mean_grid(recorded.values)):  # type: ignore[arg-type]
        recorded = recorded._replace(origin=grid.origin, spacing=grid.spacing)
    if not (recorded.spacing and (recorded_unit := parse_ome_unit(recorded.unit, axis.letter))):
        return False
    ratio = unit.si_factor / recorded_unit.si_factor
    has_same_origin = not (axis.origin or stores_grids) or math.isclose(
        axis.origin * ratio, recorded.origin, rel_tol=1e-9
    )
    spacings = abs(axis.spacing * ratio), abs(recorded.spacing)
    return has_same_origin and math.isclose(*spacings, rel_tol=_SPACING_TOLERANCE)


def apply_image_axes(metadata: ArrayMetadata, image_axes: Sequence[ImageAxis]) -> ArrayMetadata:
    """Return `metadata` with the axes, the layout and the voxel size that `image_axes` give."""
    axes = tuple(map(_create_axis, image_axes, metadata.shape))
    sizes = [
        to_micrometers(abs(axis.spacing or 0), axis.unit) or 0
        for axis in image_axes
        if axis.letter and Layout(axis.letter).roles in "DHW"
    ]
    element_size = tuple(sizes) if len(sizes) == 3 and all(sizes) else metadata.element_size
    return replace(metadata, axes=axes, layout=create_layout(axes), element_size=element_size)


def apply_axes_attribute(metadata: ArrayMetadata) -> ArrayMetadata:
    """Return `metadata` with the axes that an export recorded as JSON text in its attributes, if there are any."""
    with contextlib.suppress(*METADATA_ERRORS):
        entries = json.loads(metadata.read_attributes()[AXES_ATTRIBUTE])
        axes = [ImageAxis(letter.strip(UNKNOWN_LETTER)) for letter in metadata.layout.resize(len(metadata.shape))]
        return apply_image_axes(metadata, apply_recorded_axes(axes, metadata.shape, entries))
    return metadata


def _create_axis(image_axis: ImageAxis, extent: int) -> Axis:
    """Return the `Axis` of length `extent` that `image_axis` describes."""
    size, origin = image_axis.spacing, image_axis.origin
    attributes = {key: text for key, text in (("units", image_axis.unit), ("calendar", image_axis.calendar)) if text}
    coordinates = None
    if extent and len(image_axis.values) == extent:
        if isinstance(image_axis.values[0], str):
            coordinates = create_text_coordinates(list(map(str, image_axis.values)))
        elif (values := np.array(image_axis.values)).dtype.kind in "iuf":
            coordinates = Coordinates(values.dtype, values.__getitem__, attributes)
    elif size and math.isfinite(origin):
        coordinates = replace(create_uniform_coordinates(Spacing(size), origin), attributes=attributes)
    return Axis(
        image_axis.name,
        image_axis.letter,
        (lambda: coordinates) if coordinates else None,
        create_axis(attributes, image_axis.name).aliases,
        Spacing(size, image_axis.unit) if size else None,
        colors=image_axis.colors if len(image_axis.colors) == extent and any(image_axis.colors) else (),
    )
