"""Reads the calibration of a TIFF series from its OME-XML, its ImageJ description or its resolution tags.

The functions for axes return an `ImageAxis` by tifffile's axis letter.
"""

import contextlib
import itertools
import json
import math
import re
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from slabcut.engine.formats.image_calibration import (
    ImageAxis,
    name_channels,
    normalize_unit,
    parse_spacing,
)
from slabcut.engine.formats.ome import parse_ome_unit
from slabcut.engine.model.attributes import METADATA_ERRORS

_DEFAULT_LENGTH_UNIT = "\N{MICRO SIGN}m"
# By the value of ResolutionUnit. Inches are left out, since writers store 72 or 96 dpi for any image.
_MICROMETERS_PER_RESOLUTION_UNIT = {3: 1e4, 4: 1e3, 5: 1.0}
# In micrometers: 72 dpi, 96 dpi and 1 pixel per centimeter, which converters store for an image without a resolution.
_PLACEHOLDER_PIXEL_SIZES = (25400 / 72, 25400 / 96, 1e4)
_PLACEHOLDER_TOLERANCE = 1e-3
_IMAGEJ_UNCALIBRATED_UNITS = ("", "pixel", "pixels")
_IMAGEJ_LINEAR_FUNCTION, _IMAGEJ_DEFAULT_VALUE_UNIT = 0, "Gray Value"
_NO_DATA_TAG = 42113  # GDAL's


def read_ome_axes(image: Element) -> dict[str, ImageAxis]:
    """Return the voxel size, stage position, times and channels in the OME-XML element `image`."""
    if (pixels := image.find("{*}Pixels")) is None:
        return {}
    planes = pixels.findall("{*}Plane")
    first_plane = next((plane.attrib for plane in planes if _is_first_plane(plane, "ZCT")), {})
    axes = {"C": _read_ome_channels(pixels), "T": _read_ome_times(pixels, planes)}
    for letter in "ZYX":
        unit = pixels.get(f"PhysicalSize{letter}Unit", _DEFAULT_LENGTH_UNIT)
        position_unit = first_plane.get(f"Position{letter}Unit", "")  # the default is an arbitrary reference frame
        origin = _convert_unit(first_plane.get(f"Position{letter}"), position_unit, unit, letter)
        spacing = parse_spacing(pixels.get(f"PhysicalSize{letter}"))
        axes[letter] = ImageAxis(letter, "", spacing, origin, normalize_unit(unit, letter) if spacing else "")
    return axes | {"Z": _apply_plane_depths(axes["Z"], pixels, planes)}


def _apply_plane_depths(axis: ImageAxis, pixels: Element, planes: list[Element]) -> ImageAxis:
    """Return the Z `axis` of `pixels` with the direction of its `planes`, or their positions if it has no spacing."""
    unit = pixels.get("PhysicalSizeZUnit", _DEFAULT_LENGTH_UNIT)
    positions = _list_plane_values(planes, "Z", "PositionZ", "", unit)
    if not (direction := _find_direction(positions)):
        return axis
    if axis.spacing:  # PhysicalSizeZ is always positive
        return axis._replace(spacing=math.copysign(axis.spacing, direction))
    return ImageAxis("Z", unit=normalize_unit(unit, "Z"), values=positions)


def _list_plane_values(planes: list[Element], letter: str, key: str, default_unit: str, unit: str) -> list[float]:
    """Return the attribute `key`, converted to `unit`, of those `planes` that lie along the axis `letter`.

    `default_unit` applies to a plane that names none.
    """
    values = {
        plane.get(f"The{letter}"): _convert_unit(plane.get(key), plane.get(f"{key}Unit", default_unit), unit, letter)
        for plane in planes
        if key in plane.attrib and _is_first_plane(plane, "ZCT".replace(letter, ""))
    }
    return [values[index] for index in map(str, range(len(values))) if index in values]


def _find_direction(values: list[float]) -> int:
    """Return 1 if `values` strictly increase, -1 if they strictly decrease, and otherwise 0."""
    signs = {(second > first) - (second < first) for first, second in itertools.pairwise(values)}
    return signs.pop() if len(signs) == 1 else 0


def _is_first_plane(plane: Element, letters: str) -> bool:
    """Return True if the OME-XML `plane` has the index 0 on each of the axes `letters`."""
    return all(plane.get(f"The{letter}") == "0" for letter in letters)


def _convert_unit(text: str | None, unit: str, target_unit: str, letter: str) -> float:
    """Return the number `text` in `unit` as one in `target_unit` on the axis `letter`, or 0 if either is unknown."""
    source, target = parse_ome_unit(unit, letter), parse_ome_unit(target_unit, letter)
    factor = 1 if unit == target_unit else source.si_factor / target.si_factor if source and target else 0
    return (parse_spacing(text) or 0) * factor


def _read_ome_times(pixels: Element, planes: list[Element]) -> ImageAxis:
    """Return the time axis, from the increment of `pixels` unless the times of its `planes` contradict that."""
    spacing, unit = parse_spacing(pixels.get("TimeIncrement")), pixels.get("TimeIncrementUnit", "s")
    times = _list_plane_values(planes, "T", "DeltaT", "s", unit)
    if spacing:
        # The increment is only the requested interval, which a pause or a slow acquisition exceeds.
        is_measured = str(len(times)) == pixels.get("SizeT") and _find_direction(times)
        deviations = (abs(time - times[0] - index * spacing) for index, time in enumerate(times))
        if not (is_measured and max(deviations) > abs(spacing) / 2):
            return ImageAxis("T", "", spacing, next(iter(times), 0.0), normalize_unit(unit, "T"))
    return ImageAxis("T", unit=normalize_unit(unit, "T"), values=times) if any(times) else ImageAxis("T")


def _read_ome_channels(pixels: Element) -> ImageAxis:
    """Return the channel axis with the names and colors of the channels of `pixels`."""
    channels = pixels.findall("{*}Channel")
    texts = [channel.get("Color", "") for channel in channels]
    # A color is RGBA in a signed 32-bit integer.
    colors = (f"#{int(text) >> 8 & 0xFFFFFF:06x}" if re.fullmatch("-?[0-9]{1,10}", text) else "" for text in texts)
    return ImageAxis("C", values=name_channels([channel.get("Name") for channel in channels]), colors=tuple(colors))


def read_imagej_axes(description: dict[str, Any], page: Any) -> dict[str, ImageAxis]:
    """Return the calibration in ImageJ's parsed `description` and the resolution tags of `page`."""
    axes = {"C": _read_imagej_channels(description)}
    if interval := parse_spacing(description.get("finterval")):
        axes["T"] = ImageAxis("T", spacing=interval, unit=_parse_imagej_unit(description.get("tunit", "s"), "T"))
    if _parse_imagej_unit(description.get("unit", ""), "X") in _IMAGEJ_UNCALIBRATED_UNITS:
        return axes
    for letter, spacing in {"Z": parse_spacing(description.get("spacing")), **_read_pixel_sizes(page)}.items():
        unit = _parse_imagej_unit(description.get(f"{letter.lower()}unit", description["unit"]), letter)
        origin_index = parse_spacing(description.get(f"{letter.lower()}origin"))  # the pixel at the coordinate 0
        if spacing:
            axes[letter] = ImageAxis(letter, "", spacing, -origin_index * spacing if origin_index else 0.0, unit)
    return axes


def read_imagej_scaling(description: dict[str, Any]) -> dict[str, Any]:
    """Return the linear calibration of values in ImageJ's parsed `description` as CF attributes, or {} if it has none.

    ImageJ also stores signed 16-bit values this way, as unsigned ones with an offset of -32768.
    """
    scale, offset = parse_spacing(description.get("c1")), parse_spacing(description.get("c0"))
    if description.get("cf") != _IMAGEJ_LINEAR_FUNCTION or not scale or description.get("zeroclip"):
        return {}
    attributes = {"scale_factor": scale, "add_offset": offset or 0.0} if offset or scale != 1 else {}
    unit = _unescape_imagej_text(description.get("vunit", _IMAGEJ_DEFAULT_VALUE_UNIT))
    return attributes | ({} if unit == _IMAGEJ_DEFAULT_VALUE_UNIT else {"units": unit})


def read_no_data_value(page: Any) -> Any:
    """Return GDAL's no-data value of `page` in its dtype, or None if it has none that the dtype can hold.

    tifffile's `nodata` is 0 for a value that it rejects, such as the lowest float32.
    """
    with contextlib.suppress(*METADATA_ERRORS), np.errstate(over="ignore"):
        text = page.tags[_NO_DATA_TAG].value.replace(",", ".").strip()
        number = int(text) if text.lstrip("-").isdigit() else float(text)
        value = page.dtype.type(number)
        if value.item() == number or (page.dtype.kind == "f" and not np.isinf(value)):
            return value
    return None


def _unescape_imagej_text(value: object) -> str:
    """Return `value`, in which ImageJ escapes characters as Java does, as plain text."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), str(value))


def _parse_imagej_unit(value: object, letter: str) -> str:
    """Return the unit in ImageJ's text `value` on the axis `letter`."""
    return normalize_unit(_unescape_imagej_text(value), letter)


def _read_imagej_channels(description: dict[str, Any]) -> ImageAxis:
    """Return the channel axis with the colors of the lookup tables and the labels in ImageJ's `description`."""
    axis = ImageAxis("C")
    with contextlib.suppress(*METADATA_ERRORS):
        axis = axis._replace(colors=tuple(f"#{bytes(table[:, -1].tolist()).hex()}" for table in description["LUTs"]))
    with contextlib.suppress(*METADATA_ERRORS):
        labels, count = list(description["Labels"]), description["channels"]
        if labels == labels[:count] * (len(labels) // count):  # each plane has a label, which may name more than that
            axis = axis._replace(values=name_channels(labels[:count]))
    return axis


def _read_pixel_sizes(page: Any) -> dict[str, float | None]:
    """Return the reciprocals of the resolution tags of `page`."""
    sizes = {}
    for letter in "YX":
        with contextlib.suppress(*METADATA_ERRORS, ZeroDivisionError):
            numerator, denominator = page.tags[f"{letter}Resolution"].value
            sizes[letter] = parse_spacing(f"{denominator / numerator:.12g}")
    return sizes


def read_resolution_axes(page: Any) -> dict[str, ImageAxis]:
    """Return the pixel size in the resolution tags of `page`, if their unit is metric and it is no placeholder."""
    factor = _MICROMETERS_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0)
    sizes = {letter: size * factor for letter, size in _read_pixel_sizes(page).items() if size and factor}
    for placeholder in _PLACEHOLDER_PIXEL_SIZES:
        if all(math.isclose(size, placeholder, rel_tol=_PLACEHOLDER_TOLERANCE) for size in sizes.values()):
            return {}
    return {letter: ImageAxis(letter, spacing=float(f"{size:.12g}"), unit="um") for letter, size in sizes.items()}


def read_export_record(tiff: Any, image: Element | None) -> dict[str, Any]:
    """Return the axes and attributes that an export stored in `tiff` or its OME `image`, or {} if there are none.

    Other programs keep the text when they save a modified image, but replace the Software tag.
    """
    page = tiff.pages.first
    with contextlib.suppress(*METADATA_ERRORS):
        if page.software == "slabcut":
            if image is not None:
                record = json.loads(image.findtext("{*}Description", ""))
            elif page.shaped_description:
                record = json.loads(page.shaped_description)["slabcut"]
            else:
                record = json.loads(tiff.imagej_metadata["Info"])
            return {"axes": list(map(dict, record["axes"])), "attributes": dict(record["attributes"])}
    return {}
