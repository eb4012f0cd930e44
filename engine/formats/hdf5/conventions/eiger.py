"""Eiger master files and NXmx: frames in linked files, the pixel size, and the value of masked pixels."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from slabcut.engine.formats.hdf5.conventions.base import (
    EMPTY_METADATA,
    ConventionMetadata,
    create_axes,
    fill_numbering_gaps,
)
from slabcut.engine.formats.hdf5.conventions.nexus_scaling import read_scaling
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formatting import decode_text
from slabcut.engine.model.metadata import Axis, Spacing, to_micrometers
from slabcut.engine.model.validity import Validity
from slabcut.engine.types import DType

_DATA_PATH = "/entry/data"
_DETECTOR_PATH = "/entry/instrument/detector"
_UINT32_GAP = 2**32 - 1
_PART_PATTERN = re.compile(r"data_[0-9]{6}")


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes, pixel size, gap values and scaling if `dataset` holds Eiger or NXmx frames.

    The axes are FHW, or FCHW with one channel for each energy threshold. A 3-D integer dataset that only has the
    attribute `image_nr_low` gets just the axes.
    """
    if dataset.rank not in (3, 4) or dataset.dtype.kind not in "iu":
        return EMPTY_METADATA
    is_frame_dataset = posixpath.dirname(dataset.path) == _DATA_PATH and (
        dataset.name == "data" or _PART_PATTERN.fullmatch(dataset.name)
    )
    if is_frame_dataset and (detector := _find_detector(dataset.group)):
        no_data = _read_masked_value(detector, dataset.dtype)
        # Signed frames have -1 in the gaps and -2 in defective pixels.
        gaps: tuple[int, ...] = () if no_data is None else (-1, -2) if no_data == -1 else (int(no_data),)
        if dataset.dtype.itemsize == 8 and _UINT32_GAP not in gaps:  # a virtual dataset that widens uint32 frames
            gaps += (_UINT32_GAP,)
        # Each data_NNNNNN part has the scaling of the NXmx field "data".
        metadata = EMPTY_METADATA if dataset.name == "data" else read_scaling(dataset, "data")
        frame_axis, *image_axes = _create_axes(detector)
        # NXmx also allows four axes for a detector of several modules, or a 3-D one.
        has_channels = dataset.rank == 4 and dataset.group.has_link("channel")
        axes = (frame_axis, *create_axes("C" * has_channels), *image_axes)
        return replace(metadata, axes=axes, no_data=no_data, validity=Validity(gaps=gaps))
    return ConventionMetadata(create_axes("FHW")) if dataset.get_numbers("image_nr_low") else EMPTY_METADATA


def find_stacks(group: Node) -> list[StackSpec]:
    """Return the stack of the `data_NNNNNN` links if `group` is `/entry/data` of a master file, or an ancestor."""
    data_group = group.open_member(_DATA_PATH) if group.path in ("/", "/entry", _DATA_PATH) else None
    # A member "data" is a virtual dataset of all the parts, which makes a stack unnecessary.
    if data_group is None or not data_group.is_group or data_group.has_link("data"):
        return []
    names = sorted(filter(_PART_PATTERN.fullmatch, data_group.list_links()))
    if not names:
        return []
    first_part = next((part for part in map(data_group.open_member, names) if part), None)
    if first_part and first_part.rank != 3:
        return []
    part_paths = tuple(map(data_group.get_member_path, fill_numbering_gaps(names, "data_")))
    stack = StackSpec(_DATA_PATH, part_paths, layout="FHW")
    if detector := _find_detector(data_group):
        image_count, trigger_count = (
            detector.read_scalar_field(f"detectorSpecific/{name}") for name in ("nimages", "ntrigger")
        )
        no_data = _read_masked_value(detector, first_part.dtype) if first_part else None
        total_length = int((image_count or 0) * (trigger_count or 1)) or None
        stack = replace(stack, total_length=total_length, no_data=no_data, axes=_create_axes(detector))
    return [stack]


def _find_detector(group: Node) -> Node | None:
    """Return the detector group in the file of `group`, or None unless it is an Eiger or NXmx detector."""
    detector = group.open_member(_DETECTOR_PATH)
    if detector is None or detector.has_link("detectorSpecific") or detector.has_link("bit_depth_image"):
        return detector
    return detector if "NXmx" in map(decode_text, group.read_field("/entry/definition").ravel().tolist()) else None


def _create_axes(detector: Node) -> tuple[Axis, ...]:
    """Return FHW axes with the pixel size of `detector`."""
    row_spacing, column_spacing = (_read_pixel_size(detector, f"{name}_pixel_size") for name in "yx")
    return Axis(letter="F"), Axis(letter="H", spacing=row_spacing), Axis(letter="W", spacing=column_spacing)


def _read_pixel_size(detector: Node, name: str) -> Spacing | None:
    """Return the field `name` of `detector` in micrometers, or None unless it is a positive length."""
    size, field = detector.read_scalar_field(name), detector.open_member(name)
    micrometers = to_micrometers(size, field.get_string("units")) if field and size and size > 0 else None
    return Spacing(micrometers, "um") if micrometers else None


def _read_masked_value(detector: Node, dtype: DType) -> Any:
    """Return the value of masked pixels in frames of `dtype`, or None if `detector` applied no mask.

    Gaps and defective pixels have all bits of the image's bit depth set.
    """
    bit_depth = detector.read_scalar_field("bit_depth_image")
    mask_applied = detector.read_field("pixel_mask_applied")
    if not (mask_applied.any() if mask_applied.size else bit_depth) or dtype.kind not in "iu":
        return None
    dtype_bits = 8 * dtype.itemsize
    if bit_depth and bit_depth in (8, 16, 32) and bit_depth < dtype_bits:
        return dtype.type(2 ** int(bit_depth) - 1)
    return ~dtype.type(0)
