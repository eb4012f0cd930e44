"""Validates the source datasets that libhdf5 reads for a virtual dataset."""

import contextlib
import itertools
import os
from bisect import bisect
from collections.abc import Iterator
from functools import cached_property

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.mappings import (
    Hyperslab,
    HyperslabAxis,
    VirtualMapping,
    create_hyperslab,
    read_mappings,
)
from slabcut.engine.formats.hdf5.paths import find_dataset
from slabcut.engine.formats.hdf5.rewrites import RewriteDetector
from slabcut.engine.formats.hdf5.stream_validation import AxisIndices, create_stream_validator
from slabcut.engine.formatting import escape_text
from slabcut.engine.types import IntArray, Shape


class VirtualSources:
    """The sources of the `mappings` of `dataset`. Each is opened when a selection first intersects it."""

    def __init__(self, dataset: h5py.Dataset, mappings: list[VirtualMapping]) -> None:
        """Sort the blocks of the `mappings` of the virtual `dataset` by their first axis. No source is opened yet."""
        self._file, self._path = dataset.file, get_file_path(dataset)
        blocks = (block for mapping in mappings for block in _iter_blocks(mapping, dataset.shape))
        bounded_blocks = (
            ([(axis.start, axis.stop) for axis in block[0].virtual_region.axes] or [(0, 1)], block) for block in blocks
        )
        # Sorted by their bounds on the first axis, so that a frame loop need not visit every mapping.
        self._blocks = sorted(bounded_blocks, key=lambda entry: entry[0][0])
        self._starts = [bounds[0][0] for bounds, _ in self._blocks]
        self._max_stops = list(itertools.accumulate((bounds[0][1] for bounds, _ in self._blocks), max))
        self._sources: dict[tuple[str, str, int], _VirtualSource] = {}

    def validate_selection(self, selection: AxisIndices) -> list[RewriteDetector]:
        """Raise DamagedChunkError if `selection` needs a damaged chunk. Return the detectors of its sources."""
        detectors = []
        for mapping, block_index in self._find_blocks(selection):
            if source := self._open_source(mapping, block_index):
                is_validated = source.stream_validator or source.is_virtual
                if is_validated and (indices := _project_selection(mapping, selection, source.shape)) is not None:
                    if source.stream_validator:
                        source.stream_validator.validate_selection(indices)
                    else:
                        detectors += source.nested_sources.validate_selection(indices)
                detectors.append(source.rewrite_detector)
        return detectors

    def _find_blocks(self, selection: AxisIndices) -> Iterator[tuple[VirtualMapping, int]]:
        """Yield each mapping and block index whose bounding box intersects that of `selection`."""
        rows = selection[0] if selection else range(1)
        for bounds, block in self._blocks[bisect(self._max_stops, rows[0]) : bisect(self._starts, rows[-1])]:
            for (start, stop), indices in zip(bounds, selection, strict=False):
                if start > indices[-1] or stop <= indices[0]:
                    break
            else:
                yield block

    def _open_source(self, mapping: VirtualMapping, block_index: int) -> "_VirtualSource | None":
        """Return the source of the block `block_index` of `mapping`, or None if it is missing."""
        key = mapping.file_name, mapping.dataset_path, block_index
        if source := self._sources.get(key):
            return source
        with contextlib.suppress(SlabcutError, *H5_ERRORS):  # `ExternalData` reports a missing source
            path, dataset_path = mapping.resolve_source(self._path, block_index)
            file, intent = self._file, self._file.id.get_intent()
            if path != self._path:  # the same flags give the same metadata cache as libhdf5's handle
                file = h5py.File(h5py.h5f.open(os.fsencode(path), intent, file.id.get_access_plist()))
            source = _VirtualSource(find_dataset(file, dataset_path), escape_text(f"{path.name}::{dataset_path}"))
            if intent == h5py.h5f.ACC_RDONLY:  # a retained handle would keep a file writable, or break a SWMR refresh
                self._sources[key] = source
        return source


class _VirtualSource:
    """An open source `dataset` with its validators. `name` identifies it in errors."""

    def __init__(self, dataset: h5py.Dataset, name: str) -> None:
        """Create the stream validator, if needed, and the rewrite detector of `dataset`, called `name` in errors."""
        self._dataset, self.shape, self.is_virtual = dataset, dataset.shape or (), dataset.is_virtual
        self.stream_validator, self.rewrite_detector = create_stream_validator(dataset, name), RewriteDetector(dataset)

    @cached_property
    def nested_sources(self) -> VirtualSources:
        """The sources of this dataset, which must itself be virtual."""
        return VirtualSources(self._dataset, read_mappings(self._dataset.id.get_create_plist(), self.shape))


def _iter_blocks(mapping: VirtualMapping, shape: Shape) -> Iterator[tuple[VirtualMapping, int]]:
    """Yield `mapping` and 0 or, if its sources are numbered, a mapping and an index for each block within `shape`."""
    if not mapping.has_block_pattern:
        yield mapping, 0
        return
    axes = list(mapping.virtual_region.axes)
    index, axis = next((index, axis) for index, axis in enumerate(axes) if axis.is_unlimited)
    for block_index, start in enumerate(range(axis.start, shape[index], axis.stride)):
        axes[index] = axis._replace(start=start, block_count=1)
        yield mapping._replace(virtual_region=Hyperslab(tuple(axes))), block_index


def _project_selection(mapping: VirtualMapping, selection: AxisIndices, source_shape: Shape) -> AxisIndices | None:
    """Return the source indices that `mapping` reads for `selection`, or None if it reads none.

    The result can be a superset if the mapping reshapes its source. It is the whole source if a region is irregular.
    """
    region = mapping.source_region or create_hyperslab((0,) * len(source_shape), source_shape)
    if not all(source_shape) or len(region.axes) not in (0, len(source_shape)):
        return None
    if not (region.is_regular and mapping.virtual_region.is_regular):
        return tuple(map(range, source_shape))
    source_axes = list(zip(region.axes, source_shape, strict=True))
    unlimited_count = sum(axis.count_indices_before(extent) for axis, extent in source_axes if axis.is_unlimited)

    def count_indices(axis: HyperslabAxis) -> int:
        """Return the number of indices that `axis` selects. If it is unlimited, that is what the source has so far."""
        return unlimited_count if axis.is_unlimited else axis.block_count * axis.block_length

    # libhdf5 pairs the elements of both regions in C order. A position counts the selected indices of one axis.
    virtual_axes: list[tuple[IntArray, int]] = [(np.zeros(1, np.int64), 1)]
    for axis, indices in zip(mapping.virtual_region.axes, selection, strict=True):
        positions = np.arange(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices
        positions = positions[positions >= axis.start] - axis.start
        if axis.has_gaps:
            blocks, offsets = divmod(positions, axis.stride)
            positions = (blocks * axis.block_length + offsets)[offsets < axis.block_length]
        if not len(positions := positions[positions < count_indices(axis)]):
            return None
        virtual_axes.append((positions, count_indices(axis)))
    source_indices = []
    for axis in reversed(region.axes):
        (positions, count), source_count = virtual_axes.pop(), count_indices(axis)
        while count % source_count and virtual_axes:  # flatten axes until they hold whole rows of the source
            outer_positions, outer_count = virtual_axes.pop()
            positions, count = np.add.outer(outer_positions * count, positions).ravel(), outer_count * count
        virtual_axes.append((np.unique(positions // source_count), count // source_count))
        positions = np.unique(positions % source_count)
        if axis.has_gaps:
            positions = positions // axis.block_length * axis.stride + positions % axis.block_length
        source_indices.append(positions + axis.start)
    return source_indices[::-1]
