"""Converts the mappings of a virtual dataset to strided selections, and merges per-frame mappings into runs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slabcut.engine.formats.hdf5.mappings import VirtualMapping
from slabcut.engine.types import Selection


class StridedMapping(NamedTuple):
    """One or more mappings of one source, as a strided selection of it and of the virtual dataset."""

    mapping: VirtualMapping
    """The first of the merged mappings. It names the source."""
    virtual_selection: Selection
    source_selection: Selection | None
    """None for the whole source."""


def to_strided_mappings(mappings: list[VirtualMapping]) -> list[StridedMapping] | None:
    """Return `mappings` as strided selections, or None if one is irregular or reshapes its source.

    Writers often create one mapping per frame. Evenly spaced runs of those are merged.
    """
    strided_mappings: list[StridedMapping] = []
    frame_groups: dict[object, list[StridedMapping]] = {}
    for mapping in mappings:
        virtual_selection, source_selection = (
            mapping.virtual_region.ranges,
            mapping.source_region and mapping.source_region.ranges,
        )
        if not virtual_selection or (mapping.source_region and not source_selection):
            return None
        strided_mapping = StridedMapping(mapping, virtual_selection, source_selection)
        if source_selection and len(virtual_selection[0]) == len(source_selection[0]) == 1:
            key = (*mapping[:2], virtual_selection[1:], source_selection[1:])
            frame_groups.setdefault(key, []).append(strided_mapping)
        else:
            strided_mappings.append(strided_mapping)
    strided_mappings += [run for group in frame_groups.values() for run in _merge_frame_runs(group)]
    are_shapes_compatible = all(
        source_selection is None or match_axes(source_selection, virtual_selection) is not None
        for _, virtual_selection, source_selection in strided_mappings
    )
    return strided_mappings if are_shapes_compatible else None


def _merge_frame_runs(frame_mappings: list[StridedMapping]) -> Iterator[StridedMapping]:
    """Yield one mapping for each evenly spaced run in `frame_mappings`, which differ only in their frame index."""
    virtual_starts = [frame.virtual_selection[0].start for frame in frame_mappings]
    source_starts = [frame.source_selection[0].start for frame in frame_mappings if frame.source_selection]
    deltas = list(zip(np.diff(virtual_starts).tolist(), np.diff(source_starts).tolist(), strict=True))
    first_index = 0
    while first_index < len(frame_mappings):
        last_index, (mapping, virtual_selection, source_selection) = first_index, frame_mappings[first_index]
        while last_index < len(deltas) and deltas[last_index] == deltas[first_index] and min(deltas[first_index]) > 0:
            last_index += 1
        if source_selection and last_index > first_index:
            virtual_selection = (
                range(virtual_starts[first_index], virtual_starts[last_index] + 1, deltas[first_index][0]),
                *virtual_selection[1:],
            )
            source_selection = (
                range(source_starts[first_index], source_starts[last_index] + 1, deltas[first_index][1]),
                *source_selection[1:],
            )
        yield StridedMapping(mapping, virtual_selection, source_selection)
        first_index = last_index + 1


def match_axes(source_selection: Selection, virtual_selection: Selection) -> tuple[int | None, ...] | None:
    """Return the axis of `virtual_selection` for each axis of `source_selection`, or None for an extra one of length 1.

    Return None if their shapes differ by more than axes of length 1.
    """
    source_shape, virtual_shape = tuple(map(len, source_selection)), tuple(map(len, virtual_selection))
    first_axis = len(virtual_shape) - len(source_shape)
    if source_shape == virtual_shape[first_axis:] and math.prod(source_shape) == math.prod(virtual_shape):
        return tuple(range(first_axis, len(virtual_shape)))
    non_unit_axes = [axis for axis, extent in enumerate(virtual_shape) if extent != 1]
    if [extent for extent in source_shape if extent != 1] != [virtual_shape[axis] for axis in non_unit_axes]:
        return None
    return tuple(None if extent == 1 else non_unit_axes.pop(0) for extent in source_shape)
