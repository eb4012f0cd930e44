"""OME-Zarr, versions 0.1 to 0.5: multiscale images, their channels and labels, and plates of wells."""

import contextlib
import re
from typing import Any, NamedTuple

from slabcut.engine.formats.image_calibration import ImageAxis, name_channels, normalize_unit, parse_spacing
from slabcut.engine.model.attributes import METADATA_ERRORS

_LEGACY_AXES = "tczyx"
_LETTER_BY_TYPE = {"time": "T", "channel": "C"}
_CHILD_LISTS = (("plate", "wells"), ("well", "images"))


class Level(NamedTuple):
    """One resolution level of an image."""

    path: str
    """The array's path relative to the image's group, as the metadata gives it."""
    axes: list[ImageAxis]


def get_ome_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the OME metadata in a group's `attributes`, which version 0.5 nests under "ome"."""
    return nested if isinstance(nested := attributes.get("ome"), dict) else attributes


def has_ome_metadata(attributes: dict[str, Any]) -> bool:
    """Return True if a group's `attributes` describe an OME image, or a collection of them."""
    return not attributes.keys().isdisjoint(("ome", "multiscales", "bioformats2raw.layout", "plate", "well"))


def list_child_paths(attributes: dict[str, Any]) -> list[str]:
    """Return the relative paths of the wells, fields, label images or series that a group's `attributes` list."""
    ome = get_ome_attributes(attributes)
    with contextlib.suppress(*METADATA_ERRORS):
        for key, list_key in _CHILD_LISTS:
            if key in ome:
                return [str(child["path"]) for child in ome[key][list_key]]
        if isinstance(ome.get("labels"), list):
            return list(map(str, ome["labels"]))
    return []


def parse_images(attributes: dict[str, Any]) -> list[list[Level]]:
    """Return the levels, finest first, of each multiscale image in a group's `attributes`. Skip malformed ones."""
    ome, images = get_ome_attributes(attributes), []
    for multiscale in multiscales if isinstance(multiscales := ome.get("multiscales"), list) else ():
        with contextlib.suppress(*METADATA_ERRORS):
            if levels := [_parse_level(ome, multiscale, dataset) for dataset in multiscale["datasets"]]:
                images.append(levels)
    return images


def _parse_level(ome: dict[str, Any], multiscale: dict[str, Any], dataset: dict[str, Any]) -> Level:
    """Return the level `dataset` of the image `multiscale` in the metadata `ome`. Malformed parts are left out."""
    axes: list[ImageAxis] = []
    with contextlib.suppress(*METADATA_ERRORS):
        axes = [_add_channels(axis, ome) for axis in _parse_axes(multiscale.get("axes", _LEGACY_AXES))]
        if transformations := dataset.get("coordinateTransformations"):
            axes = _apply_transformations(axes, [*transformations, *multiscale.get("coordinateTransformations", ())])
    return Level(str(dataset["path"]), axes)


def _parse_axes(entries: Any) -> list[ImageAxis]:
    """Return the name, letter and unit of each of the axis `entries`, which are only names before version 0.4."""
    entries = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    space_letters = iter("ZYX"[-sum(entry.get("type") == "space" for entry in entries) :])
    axes = []
    for entry in entries:
        name, axis_type = str(entry["name"]), entry.get("type")
        letter = next(space_letters, "") if axis_type == "space" else _LETTER_BY_TYPE.get(axis_type, "")
        letter = name.upper() if name.lower() in set(_LEGACY_AXES) else letter
        axes.append(ImageAxis(letter, name, unit=normalize_unit(str(entry.get("unit") or ""), letter)))
    return axes


def _apply_transformations(axes: list[ImageAxis], transformations: list[dict[str, Any]]) -> list[ImageAxis]:
    """Return `axes` with the spacing and origin that result from the scales and translations in `transformations`."""
    grids = [(1.0, 0.0)] * len(axes)
    for transformation in transformations:
        if (kind := transformation["type"]) != "identity":
            pairs = zip(grids, map(float, transformation[kind]), strict=True)
            if kind == "scale":
                grids = [(spacing * factor, origin * factor) for (spacing, origin), factor in pairs]
            elif kind == "translation":
                grids = [(spacing, origin + shift) for (spacing, origin), shift in pairs]
            else:
                raise ValueError(f"the transformation {kind!r} is unknown")
    return [
        axis._replace(spacing=parse_spacing(spacing), origin=origin)
        for axis, (spacing, origin) in zip(axes, grids, strict=True)
    ]


def drop_placeholder_grid(axis: ImageAxis) -> ImageAxis:
    """Return `axis` without its grid if that only numbers the elements. The format requires a scale for every axis."""
    is_placeholder = axis.letter == "C" or (not axis.unit and (axis.spacing, axis.origin) == (1, 0))
    return axis._replace(spacing=None) if is_placeholder else axis


def _add_channels(axis: ImageAxis, ome: dict[str, Any]) -> ImageAxis:
    """Return `axis`, with the names and colors in the "omero" part of `ome` if it is the channel axis."""
    with contextlib.suppress(*METADATA_ERRORS):
        if axis.letter == "C":
            channels = ome["omero"]["channels"]
            matches = [re.fullmatch("#?([0-9a-f]{6})", str(channel.get("color")).lower()) for channel in channels]
            return axis._replace(
                values=name_channels([channel.get("label") for channel in channels]),
                colors=tuple(f"#{match[1]}" if match else "" for match in matches),
            )
    return axis
