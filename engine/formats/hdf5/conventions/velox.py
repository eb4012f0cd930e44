"""Velox EMD: images stored as rows, columns and frames, with one column of JSON metadata for each frame."""

import json
import re
from typing import Any

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata, create_uniform_axis
from slabcut.engine.formats.hdf5.conventions.node import Node, is_self_contained
from slabcut.engine.formats.hdf5.stream_validation import read_validated
from slabcut.engine.model.metadata import Axis, Spacing

_IMAGES_PATH = "/Data/Image"
_DATA_PATTERN = re.compile(rf"{_IMAGES_PATH}/[^/]+/Data")
_MAX_METADATA_BYTES = 2**24


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the YXF axes and the pixel size if `dataset` is a Velox image."""
    if dataset.rank != 3 or not _DATA_PATTERN.fullmatch(dataset.path):
        return EMPTY_METADATA
    # A Fourier transform stores half of its plane, to which the offsets do not apply.
    is_half_plane = any("Half" in name for name in dataset.dtype.names or ())
    result = {} if is_half_plane else _read_first_frame_metadata(dataset.group).get("BinaryResult", {})
    axes = _read_axis(result, "Y", "height"), _read_axis(result, "X", "width"), Axis(letter="F")
    return ConventionMetadata(axes)


def find_main_paths(group: Node) -> list[str]:
    """Return the images at or below `group`, if it is the root of a Velox file or on the path to an image."""
    if _DATA_PATTERN.fullmatch(path := group.get_member_path("Data")):
        return [path] if group.has_link("Data") else []
    images = group.open_member(_IMAGES_PATH) if group.path in ("/", "/Data", _IMAGES_PATH) else None
    image_groups = images.open_members(h5py.h5g.GROUP) if images else []
    return [image.get_member_path("Data") for image in image_groups if image.has_link("Metadata")]


def _read_first_frame_metadata(image_group: Node) -> Any:
    """Return the JSON in the first column of the byte array "Metadata" of `image_group`, or {} if there is none."""
    field = image_group.open_member("Metadata")
    if not (field and field.rank == 2 and is_self_contained(field.h5py_object) and field.dtype == "u1"):
        return {}
    column = read_validated(field.h5py_object, "Metadata", (slice(0, _MAX_METADATA_BYTES), slice(0, 1)))
    return json.loads(column.tobytes().rstrip(b"\0") or b"{}")


def _read_axis(binary_result: Any, letter: str, size_key: str) -> Axis:
    """Return the axis `letter`, whose pixel size is the entry `size_key` of "PixelSize" in `binary_result`."""
    size = float(binary_result.get("PixelSize", {}).get(size_key, 0))
    origin = float(binary_result.get("Offset", {}).get(letter.lower(), 0))
    unit = str(binary_result.get(f"PixelUnit{letter}", ""))
    if unit == "m":  # an image is nanometers wide
        size, origin, unit = size * 1e9, origin * 1e9, "nm"
    return create_uniform_axis("", letter, Spacing(size, unit), origin)
