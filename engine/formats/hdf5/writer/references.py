"""Converts the object and region references of a source to references into the output."""

import contextlib
from typing import Any

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import encode_path
from slabcut.engine.formats.hdf5.tree import Hdf5Tree
from slabcut.engine.formatting import escape_text
from slabcut.engine.types import Array, count_indices_before
from slabcut.engine.wholefile.arrays import compose_ranges
from slabcut.engine.wholefile.entry import PlanEntry
from slabcut.engine.wholefile.plan import FilePlan


class ReferenceTranslator:
    """Translates references from `tree` to `file`, which has all objects of `plan`."""

    def __init__(self, plan: FilePlan, tree: Hdf5Tree, file: h5py.File) -> None:
        """Store the `plan`, its `tree` and the output `file`."""
        self._plan, self._tree, self._file = plan, tree, file
        self._lost_count = 0

    def translate_values(self, values: Array, owner_id: Any, description: str) -> None:
        """Replace each reference in `values`, which the source object `owner_id` holds, in place.

        A reference whose target is not in the output becomes null, and a note of the plan names `description`.
        """
        self._lost_count = 0
        self._translate_array(values, owner_id)
        if self._lost_count:
            self._plan.notes.append(
                f"In {escape_text(description)}, {self._lost_count:,} of the references became null, since what "
                "they refer to is dropped, outside the cut, reduced or selected by a list."
            )

    def _translate_array(self, values: Array, owner_id: Any) -> None:
        """Replace each reference in `values`, in its fields and in its variable-length elements."""
        for name in values.dtype.names or ():
            self._translate_array(values[name], owner_id)
        for index in np.ndindex(values.shape) if values.dtype.kind == "O" else ():
            if isinstance(element := values[index], np.ndarray):
                self._translate_array(element, owner_id)
            elif isinstance(element, h5py.Reference) and element:
                values[index] = (reference := self._translate_reference(element, owner_id)) or type(element)()
                self._lost_count += not reference

    def _translate_reference(self, reference: h5py.Reference, owner_id: Any) -> h5py.Reference | None:
        """Return the output's equivalent of `reference`, which `owner_id` holds, or None if it has none."""
        path = ""
        with contextlib.suppress(*H5_ERRORS):
            path = self._tree.find_object_path(h5py.h5r.dereference(reference, owner_id))
        if not self._plan.is_written(path) or (entry := self._plan.entries[path]).is_external:
            return None
        if not isinstance(reference, h5py.RegionReference):
            return h5py.h5r.create(self._file.id, encode_path(path), h5py.h5r.OBJECT)
        space = h5py.h5r.get_region(reference, owner_id)
        space = space if entry.action == "copy" else _cut_region(space, entry)
        return space and h5py.h5r.create(self._file.id, encode_path(path), h5py.h5r.DATASET_REGION, space)


def _cut_region(space: h5py.h5s.SpaceID, entry: PlanEntry) -> h5py.h5s.SpaceID | None:
    """Return the part of the selection `space` that the cut of `entry` keeps, in the output's indices.

    Return None if that is empty, or if the cut is not a selection of ranges.
    """
    if not entry.shape or (ranges := compose_ranges(entry, space.shape)) is None:
        return None
    result, select_type = h5py.h5s.create_simple(entry.shape), space.get_select_type()
    if select_type == h5py.h5s.SEL_ALL:
        return result
    result.select_none()
    if select_type == h5py.h5s.SEL_POINTS:
        points = [
            [ranges[axis].index(point[axis]) for axis in entry.kept_axes]
            for point in space.get_select_elem_pointlist().tolist()
            if all(map(range.__contains__, ranges, point))
        ]
        if points:
            result.select_elements(np.array(points))
    elif select_type == h5py.h5s.SEL_HYPERSLABS:
        for firsts, lasts in space.get_select_hyper_blocklist().tolist():
            spans = list(map(_find_positions_between, ranges, firsts, lasts))
            if all(spans):
                starts, counts = zip(*((spans[axis].start, len(spans[axis])) for axis in entry.kept_axes), strict=True)
                result.select_hyperslab(starts, counts, op=h5py.h5s.SELECT_OR)
    return result if result.get_select_npoints() else None


def _find_positions_between(indices: range, first: int, last: int) -> range:
    """Return the positions in `indices` of the values from `first` to `last`, both included."""
    start, stop = (first, last + 1) if indices.step > 0 else (last, first - 1)
    return range(count_indices_before(indices, start), count_indices_before(indices, stop))
