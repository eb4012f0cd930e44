"""NeXus: the axes and scaling of an NXdata group's signals."""

import re
from dataclasses import replace

import h5py

from slabcut.engine.formats.hdf5.conventions.base import EMPTY_METADATA, ConventionMetadata
from slabcut.engine.formats.hdf5.conventions.coordinates import (
    can_hold_coordinates,
    matches_extent,
    read_axes_from_fields,
)
from slabcut.engine.formats.hdf5.conventions.nexus_scaling import read_scaling
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.model.layout import Layout
from slabcut.engine.model.metadata import Axis

_LETTERS_BY_INTERPRETATION = {"image": "HW", "rgb-image": "HWC", "rgba-image": "HWC"}


def read_metadata(dataset: Node) -> ConventionMetadata:
    """Return the axes and scaling that the NeXus attributes of `dataset` and its group specify."""
    if not (dataset.attribute_names or dataset.group.attribute_names):
        return EMPTY_METADATA
    signal, names = _find_signal_name(dataset), read_axis_names(dataset)
    letters = _LETTERS_BY_INTERPRETATION.get(dataset.get_string("interpretation").lower(), "")
    is_legacy_signal = bool(dataset.get_string("signal"))
    is_in_nxdata = dataset.group.get_string("NX_class") == "NXdata"
    if not (signal or names or letters or is_legacy_signal):
        return read_scaling(dataset, dataset.name) if is_in_nxdata else EMPTY_METADATA
    if signal:
        names = _read_indexed_axis_names(dataset) or names
    if is_legacy_signal and not names:
        names = _read_legacy_axis_names(dataset)
    field_names = names if len(names) == dataset.rank else ["."] * dataset.rank
    metadata = read_axes_from_fields(dataset, field_names, read_scaling if is_in_nxdata else None)
    if 0 < len(letters) <= dataset.rank:
        metadata = replace(metadata, axes=_apply_interpretation(metadata.axes, letters))
    is_signal = bool(signal) or is_legacy_signal
    if not (is_signal or is_in_nxdata):
        return metadata
    scaling_metadata = read_scaling(dataset, signal or dataset.name, is_signal=is_signal, axis_names=names)
    return replace(scaling_metadata, axes=metadata.axes, files=metadata.files | scaling_metadata.files)


def read_axis_names(node: Node) -> list[str]:
    """Return the names in the `axes` attribute of `node`, with "." for an unnamed axis.

    Old files join the names in one string, with colons or commas.
    """
    names = node.get_strings("axes")
    names = re.split("[:,]", names[0].strip("[]")) if len(names) == 1 else names
    return [name.strip() or "." for name in names]


def _find_signal_name(dataset: Node) -> str:
    """Return the name under which the NXdata group of `dataset` lists it as a signal or auxiliary signal, or ""."""
    group = dataset.group
    if group.get_string("NX_class") != "NXdata":
        return ""
    signals = [name.strip() for name in group.get_strings("signal") + group.get_strings("auxiliary_signals")]
    if dataset.name in signals:
        return dataset.name
    return next((name for name in signals if (member := group.open_member(name)) and member.id == dataset.id), "")


def _read_indexed_axis_names(dataset: Node) -> list[str]:
    """Return the name, or ".", of each axis of `dataset` from its group's `axes` and `AXISNAME_indices` attributes.

    Return an empty list if the group has no `axes` attribute.
    """
    group, name_by_axis = dataset.group, ["."] * dataset.rank
    names = read_axis_names(group)
    for name_index, name in enumerate(names):
        indices = [int(text) for text in group.get_strings(f"{name}_indices") if text.isdecimal()]
        indices = [int(index) for index in group.get_numbers(f"{name}_indices")] or indices
        if not indices:  # some writers name only the leading axes
            indices = [name_index] * (
                len(names) == dataset.rank or name_index in _find_matching_axes(dataset, group.open_member(name))
            )
        if name != "." and len(indices) == 1 and 0 <= indices[0] < dataset.rank:
            name_by_axis[indices[0]] = name
    return name_by_axis if names else []


def _find_matching_axes(dataset: Node, field: Node | None) -> list[int]:
    """Return the indices of the axes of `dataset` whose length allows `field` to be their coordinates."""
    if field is None or not can_hold_coordinates(field.h5py_object):
        return []
    return [axis for axis, extent in enumerate(dataset.shape) if matches_extent(field.h5py_object, extent)]


def _read_legacy_axis_names(dataset: Node) -> list[str]:
    """Return the name, or ".", of each axis of `dataset` from the sibling fields that have an `axis` attribute.

    Writers count `axis` from either end, so a field is used only if its length matches exactly one axis.
    """
    names = ["."] * dataset.rank
    for field in sorted(
        dataset.group.open_members(h5py.h5g.DATASET), key=lambda field: field.get_string("primary") == "1"
    ):
        if field.get_string("axis").isdecimal() and len(axes := _find_matching_axes(dataset, field)) == 1:
            names[axes[0]] = field.name
    return names


def _apply_interpretation(axes: tuple[Axis, ...], letters: str) -> tuple[Axis, ...]:
    """Return `axes` with the image roles `letters` assigned to the last ones.

    A leading x or y axis is a scan position, so it loses its letter. A single leading axis becomes F.
    """
    leading_count = len(axes) - len(letters)
    result = []
    for axis, expected_letter in zip(axes, [""] * leading_count + list(letters), strict=True):
        role = Layout(axis.letter).roles
        keeps_letter = role == expected_letter if expected_letter else role not in letters
        result.append(axis if keeps_letter else replace(axis, letter=expected_letter or "F" * (leading_count == 1)))
    return tuple(result)
