"""The mappings of a virtual dataset, as immutable values that hold no HDF5 handle."""

import itertools
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from slabcut.engine.errors import MissingDataError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.paths import find_candidate_files, resolve_linked_file
from slabcut.engine.formatting import escape_text
from slabcut.engine.types import MAX_EXTENT, Selection, Shape, count_indices_before

_MAX_TESTED_COORDINATES = 2**20
PREFIX_VARIABLE = "HDF5_VDS_PREFIX"


class HyperslabAxis(NamedTuple):
    """One axis of a regular hyperslab. `block_count` or `block_length` may be `h5py.h5s.UNLIMITED` (2**64 - 1)."""

    start: int
    stride: int
    block_count: int
    block_length: int

    @property
    def stop(self) -> int:
        """The coordinate after the end of the last block."""
        return self.start + (self.block_count - 1) * self.stride + self.block_length

    @property
    def is_unlimited(self) -> bool:
        """True if the block count or the block length is `h5py.h5s.UNLIMITED`."""
        return h5py.h5s.UNLIMITED in (self.block_count, self.block_length)

    @property
    def has_gaps(self) -> bool:
        """True if there are several blocks, and they are not adjacent."""
        return self.block_count > 1 and self.stride != self.block_length

    def count_indices_before(self, end: int) -> int:
        """Return the number of coordinates below `end` that this unlimited axis selects."""
        span = max(0, end - self.start)
        return (
            span // self.stride * self.block_length + min(span % self.stride, self.block_length)
            if self.has_gaps
            else span
        )

    def skip_indices(self, index_count: int) -> list["HyperslabAxis"]:
        """Return the axes that together select all but the first `index_count` coordinates of this unlimited axis."""
        if not self.has_gaps:
            return [self._replace(start=self.start + index_count)]
        full_block_count, remainder = divmod(index_count, self.block_length)
        start = self.start + full_block_count * self.stride
        return [
            HyperslabAxis(start + remainder, 1, 1, self.block_length - remainder),
            self._replace(start=start + self.stride),
        ]

    def intersects(self, indices: range) -> bool:
        """Return True if this axis selects any of `indices`. If there are too many to test, assume that it does."""
        overlap = indices[count_indices_before(indices, self.start) :]
        # After `stride` indices, their positions within the blocks repeat.
        candidates = range(overlap.start, min(overlap.stop, self.stop), overlap.step)[: self.stride]
        if not candidates or not self.has_gaps or len(candidates) > _MAX_TESTED_COORDINATES:
            return bool(candidates)
        offsets = np.arange(candidates.start, candidates.stop, candidates.step) - self.start
        return bool((offsets % self.stride < self.block_length).any())


class Hyperslab(NamedTuple):
    """A region of a dataspace."""

    axes: tuple[HyperslabAxis, ...]
    """The region on each axis or, if it is irregular, its bounding box."""
    is_regular: bool = True

    @property
    def ranges(self) -> Selection | None:
        """The selected coordinates, or None unless they are evenly spaced and bounded on each axis."""
        ranges = tuple(map(_to_range, self.axes))
        return ranges if self.is_regular and all(ranges) else None

    @property
    def counts(self) -> Shape | None:
        """The number of selected coordinates on each axis, or None if the region is irregular or unlimited."""
        is_bounded = self.is_regular and not any(axis.is_unlimited for axis in self.axes)
        return tuple(axis.block_count * axis.block_length for axis in self.axes) if is_bounded else None

    def intersects(self, selection: Selection) -> bool:
        """Return True if the region may contain an element of `selection`. An irregular one tests its bounding box."""
        return all(map(HyperslabAxis.intersects, self.axes, selection))


class VirtualMapping(NamedTuple):
    """Maps `source_region` of a source dataset to `virtual_region` of a virtual dataset."""

    file_name: str
    """The stored name: "." is the virtual dataset's file, "%b" is the block index, and "%%" is "%"."""
    dataset_path: str
    virtual_region: Hyperslab
    source_region: Hyperslab | None
    """None for the whole source dataset."""

    @property
    def has_block_pattern(self) -> bool:
        """True if each block of the mapping has a separate, numbered source."""
        return any("%b" in name.replace("%%", "") for name in (self.file_name, self.dataset_path))

    def find_unfilled_regions(self, source_shape: Shape) -> list[Hyperslab]:
        """Return the virtual regions of an unlimited mapping for which a source of `source_shape` has no data yet."""
        source_axes = zip(self.source_region.axes if self.source_region else (), source_shape, strict=False)
        counts = [axis.count_indices_before(extent) for axis, extent in source_axes if axis.is_unlimited]
        axes = self.virtual_region.axes
        return [
            Hyperslab((*axes[:axis_index], remaining_axis, *axes[axis_index + 1 :]))
            for axis_index, axis in enumerate(axes)
            if axis.is_unlimited and counts
            for remaining_axis in axis.skip_indices(counts[0])
        ]

    def resolve_source(self, virtual_file_path: Path, block_index: int = 0) -> tuple[Path, str]:
        """Return the source file and dataset path of the block `block_index`, or raise MissingDataError."""
        file_name, dataset_path = expand_name(self.file_name, block_index), expand_name(self.dataset_path, block_index)
        file_path = (
            virtual_file_path
            if file_name == "."
            else resolve_linked_file(file_name, virtual_file_path, PREFIX_VARIABLE)
        )
        if file_path is None:
            raise MissingDataError(f"its source file {escape_text(file_name)} is missing.")
        return file_path, dataset_path


def expand_name(pattern: str, block_index: int) -> str:
    """Return the file or dataset name that a mapping's `pattern` stands for in the block `block_index`."""
    return "%".join(text.replace("%b", str(block_index)) for text in pattern.split("%%"))


def find_mapped_files(pattern: str, virtual_file_path: Path) -> set[Path]:
    """Return the candidate files for a mapping's file name `pattern`, without opening any."""
    if (name := expand_name(pattern, 0)) == expand_name(pattern, 1):
        return {virtual_file_path} if name == "." else find_candidate_files(name, virtual_file_path, PREFIX_VARIABLE)
    files = (
        resolve_linked_file(expand_name(pattern, block_index), virtual_file_path, PREFIX_VARIABLE)
        for block_index in itertools.count()
    )
    return set(filter(None, itertools.takewhile(bool, files)))


def read_mappings(properties: h5py.h5p.PropDCID, shape: Shape) -> list[VirtualMapping]:
    """Return the nonempty mappings in the creation `properties` of a virtual dataset of `shape`."""
    mappings, full_region = [], create_hyperslab((0,) * len(shape), shape)
    for index in range(properties.get_virtual_count()):
        virtual_space = properties.get_virtual_vspace(index)
        if virtual_space.get_select_type() != h5py.h5s.SEL_NONE:
            names = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
            mappings.append(
                VirtualMapping(
                    *names, _to_hyperslab(virtual_space) or full_region, _read_source_region(properties, index)
                )
            )
    return mappings


def _read_source_region(properties: h5py.h5p.PropDCID, index: int) -> Hyperslab | None:
    """Return the source region of the mapping `index`, or None if it is the whole source."""
    try:
        return _to_hyperslab(properties.get_virtual_srcspace(index))
    except H5_ERRORS:  # libhdf5 looks for the bounds of a selection that may have none
        return Hyperslab((), is_regular=False)


def _to_hyperslab(space: h5py.h5s.SpaceID) -> Hyperslab | None:
    """Return the selection of `space`, or None if it selects everything."""
    if (selection_type := space.get_select_type()) == h5py.h5s.SEL_ALL:
        return None
    if selection_type == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        return Hyperslab(tuple(map(_get_cached_axis, *space.get_regular_hyperslab())))
    first, last = space.get_select_bounds()
    shape = tuple(end + 1 - start for start, end in zip(first, last, strict=True))
    return create_hyperslab(first, shape)._replace(is_regular=False)


def create_hyperslab(starts: Shape, shape: Shape) -> Hyperslab:
    """Return the contiguous region of `shape` that begins at `starts`."""
    return Hyperslab(tuple(HyperslabAxis(start, 1, 1, extent) for start, extent in zip(starts, shape, strict=True)))


# With a mapping for each frame, all axes but one are the same in thousands of them.
_get_cached_axis = lru_cache(maxsize=64)(HyperslabAxis)


@lru_cache(maxsize=64)
def _to_range(axis: HyperslabAxis) -> range:
    """Return the coordinates of `axis` as a range, or an empty range if they are unlimited or unevenly spaced."""
    if axis.is_unlimited or (axis.has_gaps and axis.block_length > 1) or axis.stop > MAX_EXTENT:
        return range(0)
    return range(axis.start, axis.stop, axis.stride if axis.has_gaps else 1)
