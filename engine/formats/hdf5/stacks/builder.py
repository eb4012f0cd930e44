"""Opens the stack that a `StackSpec` describes."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slabcut.engine.errors import MissingDataError, SlabcutError
from slabcut.engine.formats.hdf5.array_metadata import apply_convention_metadata
from slabcut.engine.formats.hdf5.conventions import read_conventions
from slabcut.engine.formats.hdf5.errors import H5_ERRORS
from slabcut.engine.formats.hdf5.external import AccessPolicy, to_missing_data_error
from slabcut.engine.formats.hdf5.files import get_file_path
from slabcut.engine.formats.hdf5.paths import encode_path, find_dataset, is_in_same_file, iter_linked_files
from slabcut.engine.formats.hdf5.source import Hdf5Array, Hdf5Source
from slabcut.engine.formats.hdf5.stacks.common_metadata import (
    compute_common_attributes,
    compute_common_metadata,
    create_mismatch_error,
    has_descriptive_metadata,
    has_scaling_attributes,
    require_consistent_metadata,
    require_same_scaling_and_layout,
)
from slabcut.engine.formats.hdf5.stacks.concatenated import ConcatenatedSource
from slabcut.engine.formats.hdf5.stacks.homogeneous import HomogeneousPartReader, create_homogeneous_reader
from slabcut.engine.formats.hdf5.stacks.lengths import compute_part_lengths, read_first_frame_index
from slabcut.engine.formats.hdf5.stacks.levels import StackLevels
from slabcut.engine.formats.hdf5.stacks.part_reader import StackParts
from slabcut.engine.formats.hdf5.stacks.parts import Part, ReadValues
from slabcut.engine.formats.hdf5.stacks.spec import StackSpec
from slabcut.engine.formats.hdf5.tracking import track_file, track_paths
from slabcut.engine.formatting import decode_text, escape_text, format_dtype, format_shape
from slabcut.engine.indexing.part_grid import PartGrid
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.model.metadata import Attributes, Axis
from slabcut.engine.sources.auxiliary import select_grid_mappings
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.types import MAX_RANK, Array, DType, Shape

_MAX_PARTS_COMPARED_ON_OPEN = 32
_MAX_NAME_LENGTH = 120


def open_stack(
    file: h5py.File, spec: StackSpec, access_policy: AccessPolicy, read_values: ReadValues, *, owns_file: bool = True
) -> ConcatenatedSource:
    """Open the stack `spec` in `file`. Closing the returned source closes `file` if `owns_file`."""
    builder = _StackBuilder(file, spec, access_policy, owns_file)
    try:
        sample_part = builder.open_part(builder.first_part_index)
        metadata = builder.compute_metadata()
        fill = _create_fill_value(metadata.no_data, metadata.dtype)
        parts = StackParts(
            builder.part_grid,
            builder.open_part,
            cache(builder.get_files),
            builder.find_part_files,
            fill,
            builder.create_homogeneous_reader(),
        )
        open_level = partial(open_stack, file, access_policy=access_policy, read_values=read_values, owns_file=False)
        levels = StackLevels(spec, metadata.shape, open_level)
        return ConcatenatedSource(builder.first_source, metadata, parts, sample_part, read_values, levels)
    except BaseException:
        builder.first_source.close()
        raise


def _create_fill_value(no_data: Any, dtype: DType) -> Array:
    """Return `no_data` as a scalar array of `dtype`, or zero if it is None or an integer type cannot hold it."""
    with np.errstate(all="ignore"):
        fill = np.zeros((), dtype) if no_data is None else np.array(no_data).astype(dtype)
    return fill if dtype.kind not in "iu" or fill == no_data else np.zeros((), dtype)


class _StackBuilder:
    """Opens and validates the parts of the stack `spec`, and derives the stack's part grid and metadata."""

    def __init__(self, file: h5py.File, spec: StackSpec, access_policy: AccessPolicy, owns_file: bool) -> None:
        """Open the first existing part of `spec` in `file` under `access_policy`, and compute the part grid.

        That part closes `file` if `owns_file`.
        Raise `SlabcutError` if no part can be opened, or the stack would exceed `MAX_RANK` axes.
        """
        self._file, self._spec, self._access_policy = file, spec, access_policy
        self._root_file_name = get_file_path(file).name
        path = spec.path if len(spec.path) <= _MAX_NAME_LENGTH else f"{spec.path[:_MAX_NAME_LENGTH]}..."
        self._name = escape_text(f"{self._root_file_name}::{path}")
        self._expected_metadata: ArrayMetadata | None = None
        self._has_external_parts = False
        self._linked_files: dict[int, set[Path]] = {}
        self.first_part_index, dataset = self._find_first_present_part()
        self.first_source = Hdf5Source(
            dataset, access_policy, file if owns_file else None, spec.part_paths[self.first_part_index]
        )
        # Inspecting each link would slow the opening of many datasets in one file.
        if spec.grid_shape is None or not is_in_same_file(dataset.id, file.id):
            track_paths(access_policy.identity, iter_linked_files(file, spec.part_paths))
        self._first_frame_index = read_first_frame_index(dataset) if spec.grid_shape is None else None
        shape, self._new_axis_count = self.first_source.metadata.shape, len(spec.grid_shape or ())
        if self._new_axis_count + len(shape) > MAX_RANK:
            raise SlabcutError(f"{self._name} would have more than {MAX_RANK} axes.")
        if spec.grid_shape is None:
            lengths = compute_part_lengths(len(spec.part_paths), self._open_dataset_if_present, spec.total_length)
            leading_edges, trailing_shape = [np.cumsum([0, *lengths])], shape[1:]
        else:
            leading_edges, trailing_shape = (
                [np.arange(part_count + 1) for part_count in spec.grid_shape],
                spec.unpadded_shape or shape,
            )
        self.part_grid = PartGrid.from_edges([*leading_edges, *(np.array([0, extent]) for extent in trailing_shape)])

    def _find_first_present_part(self) -> tuple[int, h5py.Dataset]:
        """Return the index and dataset of the first part that can be opened. Raise if there is none."""
        error_message = None
        for part_index in range(len(self._spec.part_paths)):
            try:
                return part_index, self._open_dataset(part_index)
            except MissingDataError as error:
                error_message = error_message or str(error)
        raise SlabcutError(f"None of the parts of {self._name} can be opened: {error_message}")

    def _open_dataset(self, part_index: int) -> h5py.Dataset:
        """Open the dataset of a part, recording the files on its link path. Raise MissingDataError if that fails."""
        path = self._spec.part_paths[part_index]
        with contextlib.suppress(*H5_ERRORS):
            if not self._has_external_parts:
                dataset_id = h5py.h5d.open(self._file.id, encode_path(path))  # faster than `find_dataset`
                if is_in_same_file(dataset_id, self._file.id):
                    return h5py.Dataset(dataset_id, readonly=True)
                self._has_external_parts = True
                del dataset_id
        files: set[Path] = set()
        try:
            return find_dataset(self._file, path, files)
        except SlabcutError as error:
            raise to_missing_data_error(error) from None
        finally:
            self._linked_files[part_index] = files
            track_paths(self._access_policy.identity, files)

    def _open_dataset_if_present(self, part_index: int) -> h5py.Dataset | None:
        """Open the dataset of the part `part_index`, or return None if it is missing or cannot be opened."""
        try:
            return self._open_dataset(part_index)
        except MissingDataError:
            return None

    def _open_array(self, part_index: int) -> Hdf5Array:
        """Open a part as a source, without validating it."""
        dataset, name = self._open_dataset(part_index), f"{self._root_file_name}::{self._spec.part_paths[part_index]}"
        if not is_in_same_file(dataset.id, self._file.id):
            name = f"{get_file_path(dataset).name}::{decode_text(dataset.name)}"
        return Hdf5Array(dataset, escape_text(name), self._access_policy)

    def open_part(self, part_index: int) -> Part:
        """Open the part `part_index`. Raise MissingDataError if it is missing, or SlabcutError if it does not fit."""
        array = self._open_array(part_index)
        region_shape = tuple(
            (self.part_grid.stops[part_index] - self.part_grid.starts[part_index])[self._new_axis_count :].tolist()
        )
        self._validate_part(part_index, array, region_shape)
        self._validate_frame_offset(part_index, array)
        axes = tuple(range(self._new_axis_count, self._new_axis_count + len(region_shape)))
        return Part(array, tuple(map(range, region_shape)), axes, self._get_logical_dtype(array.metadata.dtype))

    def _validate_part(self, part_index: int, array: Hdf5Array, region_shape: Shape) -> None:
        """Raise unless `array` fits its `region_shape` in the stack, and has the first part's type and metadata."""
        part_metadata, first_metadata, spec = array.metadata, self.first_source.metadata, self._spec
        if spec.grid_shape is None:
            has_valid_shape = (
                len(part_metadata.shape) == len(region_shape)
                and part_metadata.shape[1:] == region_shape[1:]
                and part_metadata.shape[0] <= region_shape[0]
            )
        else:
            has_valid_shape = part_metadata.shape == first_metadata.shape
        if not has_valid_shape:
            actual, expected = format_shape(part_metadata.shape), format_shape(first_metadata.shape)
            raise create_mismatch_error(self._name, part_metadata, actual, first_metadata, expected)
        if not np.can_cast(part_metadata.dtype, first_metadata.dtype, "equiv"):
            actual, expected = format_dtype(part_metadata.dtype), format_dtype(first_metadata.dtype)
            raise create_mismatch_error(self._name, part_metadata, actual, first_metadata, expected)
        if self._expected_metadata:
            require_consistent_metadata(
                self._name, self._expected_metadata, self._read_part_metadata(part_index, array)
            )
        # Reading the conventions of every part would slow each read.
        elif first_metadata.scaling or has_scaling_attributes(array.dataset.id):
            require_same_scaling_and_layout(self._name, first_metadata, self._read_part_metadata(part_index, array))

    def _validate_frame_offset(self, part_index: int, array: Hdf5Array) -> None:
        """Raise if `image_nr_low` of `array` contradicts its position, unless every file starts at the same number."""
        if (first_index := self._first_frame_index) is None or (
            actual := read_first_frame_index(array.dataset)
        ) is None:
            return
        starts = self.part_grid.starts[:, 0]
        expected = first_index + int(starts[part_index] - starts[self.first_part_index])
        if actual not in (first_index, expected):
            raise SlabcutError(
                f"{self._name} is not one stack: {array.metadata.name} starts at frame {actual + 1:,}, by its "
                f"image_nr_low, but its stack position is frame {expected + 1:,}. Open the data files one by one."
            )

    def _read_part_metadata(self, part_index: int, array: Hdf5Array) -> ArrayMetadata:
        """Return the metadata of the part `array`, including what its conventions say."""
        convention_metadata = read_conventions(array.dataset, self._file, self._spec.part_paths[part_index])
        return apply_convention_metadata(array.metadata, array.dataset, array.libhdf5.fill_value, convention_metadata)

    def _get_logical_dtype(self, stored_dtype: DType) -> DType:
        """Return the type as which the spec reinterprets `stored_dtype`, in the stored byte order."""
        dtype = self._spec.dtype
        return (
            stored_dtype
            if dtype is None or dtype.itemsize != stored_dtype.itemsize
            else dtype.newbyteorder(stored_dtype.byteorder)
        )

    def _iter_present_parts(self, max_count: int) -> Iterator[tuple[int, Part]]:
        """Yield the index and `Part` of each existing part among the first `max_count` and the last."""
        part_count = len(self._spec.part_paths)
        for part_index in itertools.chain(range(min(part_count - 1, max_count)), [part_count - 1]):
            try:
                yield part_index, self.open_part(part_index)
            except MissingDataError:
                continue

    def create_homogeneous_reader(self) -> HomogeneousPartReader | None:
        """Return the fast reader for small or uncompressed parts, or None if each part needs validation."""
        spec, first_source = self._spec, self.first_source
        if not spec.grid_shape or first_source.metadata.scaling or self._expected_metadata:
            return None
        has_several_files = len(set(map(frozenset, self._linked_files.values()))) > 1
        open_linked_part = self._open_tracked_dataset if has_several_files else None
        return create_homogeneous_reader(self._file, spec.part_paths, spec.grid_shape, first_source, open_linked_part)

    def _open_tracked_dataset(self, part_index: int) -> h5py.Dataset:
        """Open the dataset of the part `part_index`, and record the state of its file as a source object would."""
        dataset = self._open_dataset(part_index)
        track_file(self._access_policy.identity, dataset)
        self._linked_files.setdefault(part_index, set()).add(get_file_path(dataset))
        return dataset

    def find_part_files(self, index: int) -> set[Path]:
        """Return the files whose links led to the part `index` when it was last opened, or could if it is missing."""
        return self._linked_files.get(index, set())

    def get_files(self) -> set[Path]:
        """Return the files of all parts, which requires opening each."""
        files = set(self._spec.files)
        for index in range(len(self._spec.part_paths)):
            with contextlib.suppress(MissingDataError):
                files |= self._open_array(index).get_files()
            files |= self.find_part_files(index)
        return files

    def _get_no_data_value(self, first_metadata: ArrayMetadata) -> Any:
        """Return the spec's no-data value, or else that of `first_metadata` in the stack's logical type."""
        no_data, dtype = first_metadata.no_data, first_metadata.dtype
        if self._spec.no_data is not None or no_data is None:
            return self._spec.no_data
        return (
            no_data
            if self._spec.dtype is None
            else _create_fill_value(no_data, dtype).view(self._get_logical_dtype(dtype))[()]
        )

    def compute_metadata(self) -> ArrayMetadata:
        """Return the stack's metadata from a sample of its parts. Raise `SlabcutError` if they do not form a stack.

        For a long stack without a declared layout, the common metadata is kept, to compare the other parts when read.
        """
        part_metadata, spec, new_axis_count = self.first_source.metadata, self._spec, self._new_axis_count
        sample_parts = list(self._iter_present_parts(_MAX_PARTS_COMPARED_ON_OPEN))
        if not spec.layout:  # the user chose the parts, so no convention guarantees that they agree
            part_metadata = compute_common_metadata(
                self._name,
                part_metadata,
                [self._read_part_metadata(part_index, part.array) for part_index, part in sample_parts],
            )
            if len(spec.part_paths) > _MAX_PARTS_COMPARED_ON_OPEN + 1:
                self._expected_metadata = part_metadata if has_descriptive_metadata(part_metadata) else None
                part_metadata = replace(part_metadata, find_late_physical_error=cache(self._find_physical_error))
        letters = part_metadata.layout.resize(len(part_metadata.shape))
        # If the parts have a frame axis (F) already, the new axis is a sample axis (N).
        new_letter = next((letter for letter in "FN" if letter not in letters.roles), UNKNOWN_LETTER)
        new_letters = new_letter if new_axis_count == 1 else UNKNOWN_LETTER * new_axis_count
        layout = Layout(spec.layout or new_letters + letters)
        axes = (Axis(),) * new_axis_count + part_metadata.axes
        if spec.grid_shape is None or spec.unpadded_shape:  # a part's coordinates would have the wrong length
            axes = tuple(replace(axis, coordinates=None) for axis in axes)
        return replace(
            part_metadata,
            name=self._name,
            shape=tuple(int(edges[-1]) for edges in self.part_grid.edges),
            dtype=self._get_logical_dtype(part_metadata.dtype),
            layout=layout,
            no_data=self._get_no_data_value(part_metadata),
            # Concatenated frames are those of one detector. Parts along a new axis may have different masks.
            mask=None if new_axis_count or not (mask := part_metadata.mask) or mask.shape[0] > 1 else mask,
            element_size=spec.element_size or part_metadata.element_size,
            axes=spec.axes
            or tuple(
                replace(axis, letter=letter.strip(UNKNOWN_LETTER)) for axis, letter in zip(axes, layout, strict=False)
            ),
            read_attributes=cache(self._read_common_attributes),
            read_auxiliary_variables=partial(select_grid_mappings, self.first_source.metadata),
        )

    def _iter_all_part_metadata(self) -> Iterator[ArrayMetadata]:
        """Open and validate each existing part in turn, and yield its metadata, including that of its conventions."""
        parts = self._iter_present_parts(len(self._spec.part_paths))
        return (self._read_part_metadata(part_index, part.array) for part_index, part in parts)

    def _find_physical_error(self) -> str:
        """Return the reason why one rule cannot give the physical values of all parts, or an empty string."""
        first = self.first_source.metadata
        pairs = (compute_common_metadata(self._name, first, [part]) for part in self._iter_all_part_metadata())
        return next((pair.physical_error for pair in pairs if pair.physical_error), "")

    def _read_common_attributes(self) -> Attributes:
        """Return the attributes that all existing parts share."""
        others = (part.read_attributes() for part in self._iter_all_part_metadata())
        return compute_common_attributes(self.first_source.metadata.read_attributes(), others)
