"""Builds the `tifffile.imwrite` arguments that describe the axes in ImageJ's or tifffile's convention.

`axes` is always a string of tifffile's axis letters.
"""

import json
import math
import re
from typing import Any

from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.ome import parse_ome_unit
from slabcut.engine.model.units import Unit
from slabcut.engine.operators.result_axes import UniformGrid
from slabcut.engine.types import DType, Shape

_MAX_RATIONAL = 2**32 - 1
_HYPERSTACK_ORDER = "TZC"
_IMAGEJ_DIMENSIONS = {"C": "channels", "Z": "slices", "T": "frames"}


def _get_calibrated_axes(output_metadata: OutputMetadata, axes: str) -> dict[str, tuple[UniformGrid, Unit]]:
    """Return the grid and unit, by letter, of those `axes` in TZYX that have a uniform grid in a known unit."""
    units = (
        (letter, axis, parse_ome_unit(axis.unit, letter))
        for letter, axis in zip(axes, output_metadata.axes, strict=False)
    )
    return {letter: (axis.grid, unit) for letter, axis, unit in units if unit and letter in "TZYX" and axis.grid}


def _get_resolution_settings(*spacings: float) -> dict[str, Any]:
    """Return the `resolution` argument for the X and Y `spacings`, or nothing if it would overflow a TIFF rational."""
    resolution = tuple(1 / abs(spacing) for spacing in spacings)
    return {"resolution": resolution} if all(1 / _MAX_RATIONAL < value < _MAX_RATIONAL for value in resolution) else {}


def get_hyperstack_order(axes: str, shape: Shape) -> list[int] | None:
    """Return the permutation that puts `axes` in ImageJ's page order, or None if they are not a hyperstack's.

    ImageJ takes the pages in the order TZC, whatever the file says. Other axes of length 1 keep their positions.
    """
    page_axes = "".join(letter for letter, extent in zip(axes, shape, strict=False) if extent > 1 or letter in "YX")
    if not re.fullmatch("[TZC]*YXS?", page_axes) or len(set(page_axes)) < len(page_axes):
        return None
    leading_axes = [axis for axis in range(axes.index("Y")) if axes[axis] in _HYPERSTACK_ORDER]
    axis_mapping = dict(
        zip(leading_axes, sorted(leading_axes, key=lambda axis: _HYPERSTACK_ORDER.index(axes[axis])), strict=True)
    )
    return [axis_mapping.get(axis, axis) for axis in range(len(axes))]


def _get_imagej_calibration(output_metadata: OutputMetadata, axes: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the calibration as entries of ImageJ's description, and as tifffile's `resolution` argument."""
    calibrated_axes = _get_calibrated_axes(output_metadata, axes)
    entries: dict[str, Any] = {}
    resolution: dict[str, Any] = {}
    if "T" in calibrated_axes:
        entries["finterval"] = abs(calibrated_axes["T"][0].spacing) * calibrated_axes["T"][1].si_factor
    if {*"YX"} <= set(calibrated_axes):
        common_unit = calibrated_axes["X"][1]
        spacings = {
            letter: grid.spacing * (unit.si_factor / common_unit.si_factor)
            for letter, (grid, unit) in calibrated_axes.items()
        }
        if resolution := _get_resolution_settings(spacings["X"], spacings["Y"]):
            entries["unit"] = common_unit.ascii_text
            entries |= {"spacing": abs(spacings["Z"])} if "Z" in spacings else {}
    return entries, resolution


def get_imagej_settings(
    output_metadata: OutputMetadata, axes: str, shape: Shape, dtype: DType
) -> dict[str, Any] | None:
    """Return the arguments for tifffile's ImageJ mode, or None if that mode cannot round-trip `shape` and `dtype`."""
    is_supported_dtype = dtype.char in ("B" if axes.endswith("S") else "BHhf")
    if not (is_supported_dtype and re.fullmatch("T?Z?C?YXS?", axes)) or 1 in shape:
        return None
    entries, resolution = _get_imagej_calibration(output_metadata, axes)
    return {"imagej": True, "metadata": {"axes": axes, "Info": output_metadata.to_json(), **entries}, **resolution}


def get_dual_description_settings(output_metadata: OutputMetadata, axes: str, shape: Shape) -> dict[str, Any]:
    """Return the settings for a hyperstack whose type or `shape` tifffile's ImageJ mode would lose.

    The file has two descriptions. tifffile reads the exact shape from the first, and ImageJ uses the last.
    """
    entries, resolution = _get_imagej_calibration(output_metadata, axes)
    extents = {
        letter: math.prod(extent for other_letter, extent in zip(axes, shape, strict=True) if other_letter == letter)
        for letter in "QTZCYXS"
    }
    extents["T"] *= extents["Q"]  # ImageJ has no other axes
    page_counts = {key: extents[letter] for letter, key in _IMAGEJ_DIMENSIONS.items()}
    image_count = math.prod(page_counts.values())
    entries = {"ImageJ": "1.11a", "images": image_count, **page_counts, "hyperstack": "true", **entries}
    return {
        "ome": False,
        "metadata": None,  # or tifffile would leave an axis X of length 1 out of the pages
        "shape": (image_count, *(extents[letter] for letter in ("YXS" if "S" in axes else "YX"))),
        "description": json.dumps({"shape": shape, "axes": axes, "slabcut": output_metadata.to_dict()}),
        "second_description": "".join(f"{key}={value}\n" for key, value in entries.items()),
        "resolutionunit": "none",
        **resolution,
    }


def get_default_settings(output_metadata: OutputMetadata, axes: str, row_axis: int) -> dict[str, Any]:
    """Return the arguments for tifffile's own JSON description. `row_axis` is the index of a page's row axis."""
    metadata = ({"axes": axes} if axes else {}) | {"slabcut": output_metadata.to_dict()}
    settings: dict[str, Any] = {"ome": False, "metadata": metadata}
    plane_axes = _get_calibrated_axes(output_metadata, "?" * row_axis + "YX")
    if len(plane_axes) == 2:
        spacings_cm = (plane_axes[letter][0].spacing * plane_axes[letter][1].si_factor * 100 for letter in "XY")
        if resolution := _get_resolution_settings(*spacings_cm):
            settings |= resolution | {"resolutionunit": "centimeter"}
    return settings
