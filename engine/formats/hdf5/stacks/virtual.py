"""Reads a virtual dataset with strided mappings directly from its sources, as a concatenation."""

import contextlib
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.external import to_missing_data_error
from slabcut.engine.formats.hdf5.files import get_file_path, open_file
from slabcut.engine.formats.hdf5.mappings import VirtualMapping, expand_name, find_mapped_files
from slabcut.engine.formats.hdf5.paths import find_dataset, find_linking_files, is_in_same_file
from slabcut.engine.formats.hdf5.source import Hdf5Array, Hdf5Source
from slabcut.engine.formats.hdf5.stacks.concatenated import ConcatenatedSource
from slabcut.engine.formats.hdf5.stacks.homogeneous import create_homogeneous_reader
from slabcut.engine.formats.hdf5.stacks.part_reader import StackParts
from slabcut.engine.formats.hdf5.stacks.parts import Part, ReadValues
from slabcut.engine.formats.hdf5.stacks.strided_mappings import StridedMapping, match_axes, to_strided_mappings
from slabcut.engine.formats.hdf5.tracking import track_file, track_paths
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.part_grid import create_part_grid
from slabcut.engine.storage.file_manager import FileManager

_MAX_SAMPLE_ATTEMPTS = 16


def concatenate_if_strided(source: Hdf5Source, read_values: ReadValues) -> Hdf5Source | ConcatenatedSource:
    """Return `source` as a concatenation if it is a virtual dataset with disjoint, strided mappings.

    Otherwise return it unchanged.
    """
    metadata, fill, external_data = source.metadata, source.libhdf5.fill_value, source.libhdf5.external_data
    if not external_data or fill is None or not (metadata.shape and all(metadata.shape)):
        return source
    try:
        strided_mappings = to_strided_mappings(external_data.mappings)
    except H5_ERRORS:
        return source
    selections = [strided_mapping.virtual_selection for strided_mapping in strided_mappings or ()]
    if not strided_mappings or (part_grid := create_part_grid(selections, metadata.shape)) is None:
        return source
    open_arrays = FileManager[Hdf5Array]()  # many mappings may share one source dataset
    linked_files: dict[tuple[str, str], set[Path]] = {}
    virtual_file_path = get_file_path(source.dataset)
    find_files = cache(lambda name: find_mapped_files(name, virtual_file_path))

    def find_part_files(index: int) -> set[Path]:
        """Return the candidate source files of the mapping `index`, and those of any links followed to open it."""
        mapping = strided_mappings[index].mapping
        return find_files(mapping.file_name) | linked_files.get((mapping.file_name, mapping.dataset_path), set())

    def open_part(part_index: int) -> Part:
        """Return the part for the mapping `part_index`, reusing an open source. Raise MissingDataError if missing."""
        mapping = strided_mappings[part_index].mapping
        key = mapping.file_name, mapping.dataset_path
        array = open_arrays.acquire(key, lambda: _open_mapping_source(source, mapping, linked_files))
        return _create_mapped_part(source, strided_mappings[part_index], array)

    def open_tracked_dataset(part_index: int) -> h5py.Dataset:
        """Open the source of the mapping `part_index`, and record the state of its file as a source object would."""
        dataset = _open_mapped_dataset(source, strided_mappings[part_index].mapping, linked_files)
        track_file(source.identity, dataset)
        return dataset

    sample_part = homogeneous_reader = None
    for part_index in range(min(len(strided_mappings), _MAX_SAMPLE_ATTEMPTS)):
        with contextlib.suppress(SlabcutError):  # reading that part reports the error
            sample_part = open_part(part_index)
            break
    if sample_part and _has_file_per_frame(source, strided_mappings, sample_part):
        paths = [strided_mapping.mapping.dataset_path for strided_mapping in strided_mappings]
        homogeneous_reader = create_homogeneous_reader(
            source.dataset.file, paths, (len(paths),), sample_part.array, open_tracked_dataset
        )
    parts = StackParts(part_grid, open_part, set, find_part_files, fill, homogeneous_reader)
    return ConcatenatedSource(source, metadata, parts, sample_part, read_values)


def _has_file_per_frame(source: Hdf5Source, strided_mappings: list[StridedMapping], sample_part: Part) -> bool:
    """Return True if `strided_mappings` give each frame of `source`, in order, from another file like `sample_part`.

    Each must map a whole dataset, with no conversion.
    """
    (frame_count, *frame_shape), part_metadata = source.metadata.shape, sample_part.array.metadata
    frame_selection, part_selection = tuple(map(range, frame_shape)), tuple(map(range, part_metadata.shape))
    return (
        len(strided_mappings) == frame_count
        and part_metadata.dtype == source.metadata.dtype
        and part_metadata.shape in ((*frame_shape,), (1, *frame_shape))
        and not sample_part.array.libhdf5.external_data
        and len({strided_mapping.mapping.file_name for strided_mapping in strided_mappings}) == frame_count
        and all(
            strided_mapping.virtual_selection == (range(index, index + 1), *frame_selection)
            and strided_mapping.source_selection in (None, part_selection)
            for index, strided_mapping in enumerate(strided_mappings)
        )
    )


def _open_mapping_source(
    virtual_source: Hdf5Source, mapping: VirtualMapping, linked_files: dict[tuple[str, str], set[Path]]
) -> Hdf5Array:
    """Return the dataset that `_open_mapped_dataset` opens for the same arguments, as a source."""
    dataset = _open_mapped_dataset(virtual_source, mapping, linked_files)
    name = f"{get_file_path(dataset).name}::{expand_name(mapping.dataset_path, 0)}"
    return Hdf5Array(dataset, escape_text(name), virtual_source.libhdf5.access_policy)


def _open_mapped_dataset(
    virtual_source: Hdf5Source, mapping: VirtualMapping, linked_files: dict[tuple[str, str], set[Path]]
) -> h5py.Dataset:
    """Open the source dataset of `mapping`. If external links lead to it, record their files in `linked_files`.

    Raise MissingDataError if it cannot be opened.
    """
    virtual_file_path, file, dataset = get_file_path(virtual_source.dataset), None, None
    path, dataset_path = mapping.resolve_source(virtual_file_path)
    try:
        file = virtual_source.dataset.file if path == virtual_file_path else open_file(path)
        dataset = find_dataset(file, dataset_path)
    except SlabcutError as error:
        raise to_missing_data_error(error) from None
    finally:
        if file is not None and (dataset is None or not is_in_same_file(dataset.id, file.id)):
            linked_files[mapping.file_name, mapping.dataset_path] = files = find_linking_files(file, dataset_path)
            track_paths(virtual_source.identity, files)
    return dataset


def _create_mapped_part(virtual_source: Hdf5Source, strided_mapping: StridedMapping, array: Hdf5Array) -> Part:
    """Return the part that `strided_mapping` takes from `array`, or from `virtual_source` if libhdf5 must read it."""
    source_shape, dtype = array.metadata.shape, array.metadata.dtype
    virtual_shape = tuple(map(len, strided_mapping.virtual_selection))
    is_truncated = source_shape[1:] == virtual_shape[1:] and source_shape[:1] < virtual_shape[:1]
    source_selection = strided_mapping.source_selection or tuple(
        map(range, virtual_shape if is_truncated else source_shape)
    )
    axes = match_axes(source_selection, strided_mapping.virtual_selection)
    is_usable = array.dataset.dtype.kind in "iuf" and (
        not array.libhdf5.external_data or np.can_cast(dtype, virtual_source.metadata.dtype)
    )
    if axes is None or len(source_selection) != len(source_shape) or not is_usable:
        # The mapping reshapes the source, or only libhdf5 can convert its type.
        axes = tuple(range(len(virtual_shape)))
        return Part(virtual_source, strided_mapping.virtual_selection, axes, virtual_source.metadata.dtype)
    return Part(array, source_selection, axes, dtype)
