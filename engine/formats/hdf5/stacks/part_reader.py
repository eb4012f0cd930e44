"""Reads a stack part by part. A part is opened when it is first read, and only the most recent ones stay open."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from slabcut.engine.config import config
from slabcut.engine.errors import MissingDataError, SlabcutError
from slabcut.engine.formats.hdf5.external import create_unreadable_error
from slabcut.engine.formats.hdf5.source import Hdf5Source
from slabcut.engine.formats.hdf5.stacks.homogeneous import HomogeneousPartReader
from slabcut.engine.formats.hdf5.stacks.parts import Part, ReadValues
from slabcut.engine.formatting import format_shape
from slabcut.engine.indexing.part_grid import NO_PART, PartGrid, get_slice_between
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.thread_pool import run_parallel
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.sources.identity import FileState, get_file_state
from slabcut.engine.storage.byte_store import ByteStore
from slabcut.engine.storage.file_manager import FileManager
from slabcut.engine.types import Array, Selection, get_subview

MIN_PARALLEL_PART_BYTES = 2**18  # with smaller parts, threads only wait for h5py's lock

_FileVersions: TypeAlias = dict[Path, FileState | None]


def _get_file_versions(files: Iterable[Path]) -> _FileVersions:
    """Return the current state of each of `files`, or None for one that is inaccessible."""
    return {file: get_file_state(file) for file in files}


class StackParts(NamedTuple):
    """The arrangement of a stack's parts, and the functions that open them by index."""

    part_grid: PartGrid
    open_part: Callable[[int], Part]
    """Raises MissingDataError for a missing part, with a reason that can follow "cannot be read:"."""
    get_files: Callable[[], set[Path]]
    find_part_files: Callable[[int], set[Path]]
    """Returns the files whose links lead to a part, or that could appear if it is missing."""
    fill_value: Array
    """The value where there is no part, or where one is missing and the user allows that."""
    homogeneous_reader: HomogeneousPartReader | None = None


class PartReader:
    """Opens, validates and reads the `parts` of the stack that `metadata` describes."""

    def __init__(
        self, parent_source: Hdf5Source, metadata: ArrayMetadata, parts: StackParts, read_values: ReadValues
    ) -> None:
        """Prepare to read the `parts` of the stack `metadata` with `read_values`. No part is opened yet.

        `parent_source` holds the file open, and its access policy says whether missing data is allowed.
        """
        self._parent_source, self._name = parent_source, metadata.name
        self._parts, self._part_grid = parts, parts.part_grid
        self._read_values, self._allow_missing = read_values, parent_source.libhdf5.access_policy.allow_missing
        self.fill_value = parts.fill_value.reshape((1,) * len(metadata.shape))
        self._has_padded_chunks = False
        self._validation_cache: tuple[Selection, _FileVersions] | None = None
        self._open_parts = FileManager[Part](config.max_open_parts)

    def close(self) -> None:
        """Close the fast reader and all open parts, but not the dataset of the parent source."""
        if self._parts.homogeneous_reader:
            self._parts.homogeneous_reader.close()
        for array in {part.array for part in self._open_parts.evict_all()}:
            array.close()
            if array.dataset.id.valid and array.dataset is not self._parent_source.dataset:
                array.dataset.id.close()

    def _acquire_part(self, part_index: int) -> Part:
        """Return the part `part_index` from the cache of open parts, opening it if necessary."""
        return self._open_parts.acquire(part_index, lambda: self._open_part(part_index))

    def _open_part(self, part_index: int) -> Part:
        """Open the part `part_index`, bypassing the cache.

        Raise `SlabcutError` if it is missing or the stack is closed.
        """
        self._parent_source.require_open()
        return self._parts.open_part(part_index)

    def get_part_if_present(self, part_index: int) -> Part | None:
        """Return the part `part_index`, or None if its region reads as the fill value. Raise if it must exist."""
        try:
            return None if part_index == NO_PART else self._acquire_part(part_index)
        except MissingDataError as error:
            self._handle_missing_data(error)
            return None

    def _handle_missing_data(self, error: MissingDataError) -> None:
        """Raise `error` as an error about the stack, unless the user allows missing data."""
        self._parent_source.require_open()  # a closed stack is the more likely cause
        if not self._allow_missing:
            raise create_unreadable_error(self._name, error) from None

    def _clip_selection(self, part: Part, requested: Selection, defer_validation: bool = False) -> Selection:
        """Return `requested` without the indices beyond the end of the part's dataset, which count as missing data.

        If `defer_validation` is True, a partly available selection is accepted until `validate_after_read`. Raise
        `SlabcutError` for missing data, unless the user allows it.
        """
        metadata = part.array.metadata
        available = tuple(
            indices[get_slice_between(indices, 0, extent)]
            for indices, extent in zip(requested, metadata.shape, strict=True)
        )
        if available != requested and defer_validation and all(available):
            self._has_padded_chunks = True
        elif available != requested:
            self._handle_missing_data(MissingDataError(f"{metadata.name} is only {format_shape(metadata.shape)}."))
        return available

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files of the parts in `selection`. Raise if one of those parts cannot be read.

        This opens every part, and the export dialog calls it on each keystroke, so the result is cached until a file
        changes.
        """
        cache_entry = self._validation_cache
        if not (cache_entry and cache_entry == (selection, _get_file_versions(cache_entry[1]))):
            files = self._validate_selected_parts(selection)
            cache_entry = self._validation_cache = selection, _get_file_versions(files)
        return set(cache_entry[1])

    def _validate_selected_parts(self, selection: Selection) -> set[Path]:
        """Open and validate the parts in `selection`, and return their files."""
        homogeneous_reader, files = self._parts.homogeneous_reader, set()
        part_indices = self._part_grid.get_selected_part_indices(selection)
        for part_index in homogeneous_reader.find_incompatible_parts(selection) if homogeneous_reader else part_indices:
            part = self.get_part_if_present(part_index)
            if part:
                available = self._clip_selection(
                    part, part.to_dataset_selection(self._part_grid.project_selection(part_index, selection)[0])
                )
                if all(available):
                    part.array.metadata.validate_before_read(available)
                files |= part.array.get_files()
        return files.union(*(self._parts.find_part_files(index) for index in part_indices if index != NO_PART))

    def get_byte_stores(self, selection: Selection) -> set[ByteStore]:
        """Return the byte stores of the parts in `selection`, or none if a part has none or too many are needed."""
        indices = set(self._part_grid.get_selected_part_indices(selection)) - {NO_PART}
        if len(indices) <= config.max_open_parts:
            with contextlib.suppress(SlabcutError):  # reading that part reports the error
                arrays = [self._acquire_part(index).array for index in indices]
                stores = [array.get_byte_stores(tuple(map(range, array.metadata.shape))) for array in arrays]
                return set().union(*stores) if all(stores) else set()
        return set()

    def validate_after_read(self, selection: Selection) -> None:
        """Raise if `selection` includes the padding that `read_part` added to a chunk of a truncated part."""
        if self._has_padded_chunks:
            self._validate_selected_parts(selection)

    def read(self, selection: Selection, out: Array, context: ExecutionContext) -> None:
        """Read `selection` into `out`, on several threads if the parts are large enough."""
        homogeneous_reader = self._parts.homogeneous_reader
        part_indices = (
            homogeneous_reader.read(selection, out)
            if homogeneous_reader
            else self._part_grid.get_selected_part_indices(selection)
        )
        if NO_PART in part_indices[:1]:
            out[...], part_indices = self.fill_value, part_indices[1:]
        should_parallelize = out.nbytes >= len(part_indices) * MIN_PARALLEL_PART_BYTES
        thread_count = min(len(part_indices), context.thread_count if should_parallelize else 1)
        run_parallel(part_indices, lambda part_index: self.read_part(part_index, selection, out, context), thread_count)

    def read_part(
        self,
        part_index: int,
        selection: Selection,
        out: Array,
        context: ExecutionContext,
        defer_validation: bool = False,
    ) -> None:
        """Read the elements of `selection` that lie in the part `part_index` into their region of `out`.

        If `defer_validation` is True, `selection` is whole chunks, within which the part may end. The caller must then
        call `validate_after_read`.
        """
        context.raise_if_cancelled()
        region_selection, out_selection = self._part_grid.project_selection(part_index, selection)
        destination, part = get_subview(out, out_selection), self.get_part_if_present(part_index)
        if part is None:
            destination[...] = self.fill_value
            return
        requested = part.to_dataset_selection(region_selection)
        available = self._clip_selection(part, requested, defer_validation) if part.is_truncated else requested
        if available != requested:
            destination[...] = self.fill_value
        if all(available):
            # Adding and dropping axes of length 1 never needs a copy.
            destination = destination.reshape(tuple(map(len, requested)))
            destination = get_subview(destination, (slice(len(indices)) for indices in available))
            part.read(available, destination, self._read_values, context)
            part.array.require_valid_addresses()
