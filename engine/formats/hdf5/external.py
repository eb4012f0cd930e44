"""Data that a dataset stores in other files: virtual sources and external raw storage."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import h5py
from h5py._objects import phil

from slabcut.engine.errors import MissingDataError, OutsideDataError, SlabcutError
from slabcut.engine.formats.hdf5.errors import H5_ERRORS, TooManyFilesError, translate_errors
from slabcut.engine.formats.hdf5.files import (
    create_open_error,
    get_file_path,
    is_cache_current,
    open_file,
    release_lock,
    reopen_unshared,
)
from slabcut.engine.formats.hdf5.mappings import (
    PREFIX_VARIABLE,
    Hyperslab,
    HyperslabAxis,
    VirtualMapping,
    expand_name,
    find_mapped_files,
    read_mappings,
)
from slabcut.engine.formats.hdf5.paths import (
    encode_path,
    find_dataset,
    find_linking_files,
    get_relative_name,
    iter_search_paths,
)
from slabcut.engine.formats.hdf5.raw_storage import FileSegment, RawStorage, list_file_segments
from slabcut.engine.formats.hdf5.tracking import track_file, track_paths
from slabcut.engine.formatting import escape_text, format_shape
from slabcut.engine.sources.identity import SourceIdentity, get_file_state
from slabcut.engine.types import Selection, Shape

_MAX_NESTING_DEPTH = 8
_RESERVED_DESCRIPTOR_COUNT = 16


class AccessPolicy(NamedTuple):
    """The files that the datasets of one opened source may read, and the identity that records those files."""

    root_file: Path
    """The file that the user opened. Raw storage in its directory is allowed."""
    identity: SourceIdentity
    allow_missing: bool = False
    allow_outside: bool = False

    def is_path_allowed(self, raw_path: Path) -> bool:
        """Return True if raw storage may be read from the resolved path `raw_path`.

        Hidden directories count as outside, since a file in the home directory has `.ssh` beside it.
        """
        directories = (self.root_file.parent.resolve(), self.root_file.resolve().parent)
        relative_paths = (
            raw_path.relative_to(directory) for directory in directories if raw_path.is_relative_to(directory)
        )
        return self.allow_outside or any(
            not any(name.startswith(".") for name in path.parts) for path in relative_paths
        )


def create_unreadable_error(name: str, error: SlabcutError) -> SlabcutError:
    """Return an error of the same type as `error` that names the dataset `name` and gives advice."""
    hints = {
        MissingDataError: " If you allow missing data, that part reads as the fill value.",
        OutsideDataError: " If you trust the file, allow outside data.",
    }
    return type(error)(f"{name} cannot be read: {error}{hints.get(type(error), '')}")


def to_missing_data_error(error: SlabcutError) -> SlabcutError:
    """Convert the `error` from opening a part to MissingDataError, unless the descriptor limit caused it."""
    return error if isinstance(error, TooManyFilesError) else MissingDataError(str(error))


class _Dependency(NamedTuple):
    """The `files` that one region of a dataset depends on, and the `errors` that reading the region must raise."""

    files: set[Path]
    errors: list[SlabcutError]
    source_files: set[Path]
    """The files that libhdf5 opens by itself."""
    region: Hyperslab = Hyperslab(())
    """The affected region. The default restricts no axis, so it is the whole dataset."""
    fallbacks: frozenset[tuple[str, Path]] = frozenset()
    """Each name that libhdf5 would try in the working directory, and the file that the name really refers to."""

    def clip_to_shape(self, shape: Shape) -> "_Dependency":
        """Drop the errors if the region is outside `shape`, as the end of an unlimited mapping can be."""
        is_out_of_bounds = self.errors and not self.region.intersects(tuple(map(range, shape)))
        return self._replace(errors=[]) if is_out_of_bounds else self


class ExternalData:
    """Validates the other files that a dataset reads.

    libhdf5 silently gives fill values for a virtual source that it cannot open, and reads any file that is named.
    """

    def __init__(
        self,
        dataset: h5py.Dataset,
        properties: h5py.h5p.PropDCID,
        name: str,
        access_policy: AccessPolicy,
        *,
        has_numpy_layout: bool,
    ) -> None:
        """Record the files that `dataset`, with the creation `properties`, names in the identity of `access_policy`.

        `name` identifies the dataset in errors. `raw_storage` is set if the dataset is not virtual and
        `has_numpy_layout` says that its bytes need no conversion.
        """
        self._is_virtual = properties.get_layout() == h5py.h5d.VIRTUAL
        self._segments = [] if self._is_virtual else list_file_segments(dataset, access_policy.is_path_allowed)
        self.raw_storage = RawStorage(self._segments) if has_numpy_layout and not self._is_virtual else None
        self._dataset = self._original_dataset = dataset
        self._properties = properties
        self._name = name
        self._access_policy, self._scanner = access_policy, _DependencyScanner(access_policy)
        self._open_files: list[h5py.File] | None = None
        if self._is_virtual:
            track_paths(access_policy.identity, self.named_files)
        else:
            access_policy.identity.record_files(self.named_files)

    @cached_property
    def named_files(self) -> set[Path]:
        """The candidates for the files that the dataset itself names. Finding them opens none."""
        if not self._is_virtual:
            return {segment.path for segment in self._segments}
        path = get_file_path(self._dataset)
        with contextlib.suppress(*H5_ERRORS):  # a read reports it
            names = {mapping.file_name for mapping in self.mappings}
            return set().union(*(find_mapped_files(name, path) for name in names))
        return set()

    @cached_property
    def mappings(self) -> list[VirtualMapping]:
        """The nonempty virtual mappings of the dataset, or an empty list if it is not virtual."""
        return read_mappings(self._properties, self._dataset.shape) if self._is_virtual else []

    @property
    def max_chunk_bytes(self) -> int:
        """The size of the largest chunk in the virtual sources, once `validate_selection` has run."""
        return self._scanner.max_chunk_bytes

    def get_files(self) -> set[Path]:
        """Return every file that the dataset refers to, directly or through its virtual sources."""
        return self.named_files.union(*(dependency.files for dependency in self._unique_source_dependencies))

    def validate_selection(self, selection: Selection) -> None:
        """Raise `SlabcutError` if `selection` needs a forbidden file, or missing data that is not allowed."""
        for dependency in self._dependencies:
            for error in dependency.errors:
                is_allowed = isinstance(error, MissingDataError) and self._access_policy.allow_missing
                if not is_allowed and dependency.region.intersects(selection):
                    raise create_unreadable_error(self._name, error)
        for dependency in self._dependencies:
            for name, expected in dependency.fallbacks:
                is_other_file = os.path.isfile(name) and Path(name).resolve() != expected.resolve()
                if is_other_file and dependency.region.intersects(selection):
                    raise create_unreadable_error(self._name, _create_working_directory_error(name))

    def open_sources(self) -> h5py.Dataset:
        """Open the virtual sources before libhdf5 does, and return the handle through which to read the dataset.

        libhdf5 then cannot fail to open them, and leaves them unlocked.
        """
        with phil:
            if self._open_files is None:
                files = self._open_sources()
                states = ((file.id, get_file_state(get_file_path(file))) for file in files)
                if not all(state and is_cache_current(file, state) for file, state in states):
                    self._dataset = reopen_unshared(self._dataset, set(map(get_file_path, files)))
                    files.clear()
                    files = self._open_sources()
                self._open_files = files
            return self._dataset

    def _open_sources(self) -> list[h5py.File]:
        """Open and return the virtual source files, while reserving descriptors for the rest of the process.

        The list is empty if the virtual dataset's file is open for writing.
        """
        virtual_file = self._dataset.file
        source_files = (
            set().union(*(dependency.source_files for dependency in self._dependencies))
            if virtual_file.mode == "r"
            else set()
        )
        with contextlib.ExitStack() as reserved_descriptors:
            for _ in range(_RESERVED_DESCRIPTOR_COUNT if source_files else 0):
                reserved_descriptors.enter_context(open(os.devnull, "rb"))
            return [
                self._open_with_same_flags(virtual_file, path) for path in source_files - {get_file_path(virtual_file)}
            ]

    def release_sources(self) -> None:
        """Drop the handles that `open_sources` opened."""
        self._open_files, self._dataset = None, self._original_dataset

    def _open_with_same_flags(self, virtual_file: h5py.File, path: Path) -> h5py.File:
        """Open `path` with the access mode and driver of `virtual_file`, as libhdf5 does, and unlock it.

        Raise `SlabcutError` if it cannot be opened.
        """
        try:
            file = h5py.File(
                h5py.h5f.open(os.fsencode(path), virtual_file.id.get_intent(), virtual_file.id.get_access_plist())
            )
        except H5_ERRORS as error:
            open_error = create_open_error(path, error)
            if not isinstance(open_error, TooManyFilesError):
                open_error = SlabcutError(
                    f"its source file {escape_text(str(path))} is open for writing. Open that file."
                )
            raise create_unreadable_error(self._name, open_error) from None
        release_lock(file)
        return file

    @cached_property
    def _dependencies(self) -> list[_Dependency]:
        """The files and read errors of each raw segment or virtual mapping, scanned on first use."""
        return self._scan_dependencies(lambda: self.mappings)

    @cached_property
    def _unique_source_dependencies(self) -> list[_Dependency]:
        """The dependencies of one mapping per source, which suffice to list the files."""
        return self._scan_dependencies(lambda: {mapping[:2]: mapping for mapping in self.mappings}.values())

    def _scan_dependencies(self, get_mappings: Callable[[], Iterable[VirtualMapping]]) -> list[_Dependency]:
        """Return the dependencies of the raw storage or, for a virtual dataset, of `get_mappings()`."""
        with translate_errors(f"{self._name} cannot be read"):
            if self.raw_storage:
                return list(self._scanner.scan_raw_segments(self._segments, self._dataset.shape, can_fill=True))
            if self._is_virtual:
                return self._scanner.scan_virtual_mappings(self._dataset, get_mappings(), 0)
            return self._scanner.scan_dataset(self._dataset, 0)


def _create_working_directory_error(name: str) -> SlabcutError:
    """Return the error that libhdf5 would read `name`, possibly an unrelated file, from the working directory."""
    return SlabcutError(
        f"libhdf5 would read {escape_text(name)} from the working directory, where it may belong to other data. "
        "Change to the directory of the HDF5 file."
    )


def _find_fallback(name: str, virtual_file_path: Path, *, is_readable: bool) -> set[tuple[str, Path]]:
    """Return the `_Dependency.fallbacks` entry of the source file `name`, if libhdf5 would try the working directory.

    `is_readable` says whether the file that `name` refers to could be opened.
    """
    *earlier_paths, last_path = iter_search_paths(name, virtual_file_path, PREFIX_VARIABLE)
    earlier_path = next(filter(os.path.isfile, earlier_paths), None)
    if name == "." or (earlier_path and is_readable):
        return set()
    return {(get_relative_name(name), earlier_path or last_path)}


def _create_short_source_error(mapping: VirtualMapping, source_shape: Shape) -> MissingDataError:
    """Return the error that the source of `mapping`, which has `source_shape`, is smaller than the mapped region."""
    return MissingDataError(f"its source {escape_text(mapping.file_name)} is only {format_shape(source_shape)}.")


def _find_shape_error(mapping: VirtualMapping, source_shape: Shape) -> SlabcutError | None:
    """Return an error if `source_shape` is not what `mapping` declares. libhdf5 would pad or reshape it silently."""
    if mapping.source_region is not None:
        stops = [0 if axis.is_unlimited else axis.stop for axis in mapping.source_region.axes]
        return _create_short_source_error(mapping, source_shape) if any(map(int.__gt__, stops, source_shape)) else None
    expected_shape = mapping.virtual_region.counts
    if expected_shape is None or math.prod(source_shape) == math.prod(expected_shape):
        return None
    if (
        math.prod(source_shape) > math.prod(expected_shape)
        and source_shape[1:] == expected_shape[len(expected_shape) - len(source_shape) + 1 :]
    ):
        return None  # the source has grown, and the mapping takes its first rows
    return SlabcutError(
        f"its source {escape_text(mapping.file_name)} is {format_shape(source_shape)}, but is mapped to "
        f"{format_shape(expected_shape)}."
    )


class _DependencyScanner:
    """Finds the dependencies of datasets, opening each virtual source once however many mappings name it."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Start with an empty cache. `access_policy` says which files may be read, and records those that are found."""
        self._access_policy, self._find_fallback = access_policy, cache(_find_fallback)
        self.max_chunk_bytes = 0
        self._source_cache: dict[tuple[Path, str], tuple[_Dependency, Shape | None]] = {}

    def scan_dataset(self, dataset: h5py.Dataset, depth: int) -> list[_Dependency]:
        """Return the dependencies of a `dataset` that libhdf5 reads, nested in `depth` virtual datasets."""
        if dataset.external:
            expected = list_file_segments(dataset, self._access_policy.is_path_allowed)
            actual = list_file_segments(dataset)
            dependencies = list(self.scan_raw_segments(expected, dataset.shape, can_fill=False))
            names = (
                segment.path.name for segment, other in zip(actual, expected, strict=True) if segment.path != other.path
            )
            return [*dependencies, _Dependency(set(), list(map(_create_working_directory_error, names)), set())]
        if not dataset.is_virtual:
            return []
        return self.scan_virtual_mappings(dataset, read_mappings(dataset.id.get_create_plist(), dataset.shape), depth)

    def scan_virtual_mappings(
        self, dataset: h5py.Dataset, mappings: Iterable[VirtualMapping], depth: int
    ) -> list[_Dependency]:
        """Return the dependencies of `mappings` of the virtual `dataset`, nested in `depth` others."""
        virtual_file_path, shape = get_file_path(dataset), dataset.shape
        return [
            dependency.clip_to_shape(shape)
            for mapping in mappings
            for dependency in self._scan_mapping(mapping, virtual_file_path, depth)
        ]

    def scan_raw_segments(self, segments: list[FileSegment], shape: Shape, *, can_fill: bool) -> Iterator[_Dependency]:
        """Yield a dependency for each of the `segments` of a dataset of `shape`.

        If `can_fill` is True, a missing file gives MissingDataError, which the user can allow.
        """
        row_bytes = max(1, sum(segment.size for segment in segments) // max((1, *shape[:1])))
        for path, offset, size, start in segments:
            location = f"its raw data is in {escape_text(str(path))}"
            first_row, stop_row = start // row_bytes, -(-(start + size) // row_bytes)
            row_region = Hyperslab((HyperslabAxis(first_row, 1, 1, stop_row - first_row),))
            errors: list[SlabcutError] = []
            if not self._access_policy.is_path_allowed(path):
                errors = [OutsideDataError(f"{location}, outside the directory of the HDF5 file.")]
                row_region = Hyperslab(())
            elif size and not os.path.isfile(path):
                errors = [(MissingDataError if can_fill else SlabcutError)(f"{location}, which is missing.")]
            elif size and os.path.getsize(path) < offset + size:  # libhdf5 would give zeros
                errors = [MissingDataError(f"{location}, which is truncated.")]
            yield _Dependency({path}, errors, set(), row_region)

    def _scan_mapping(self, mapping: VirtualMapping, virtual_file_path: Path, depth: int) -> Iterator[_Dependency]:
        """Yield the dependencies of each source of `mapping`, and of the regions that those sources do not fill."""
        for block_index in itertools.count() if mapping.has_block_pattern else [0]:
            try:
                dependency, shape = self._scan_source_cached(
                    *mapping.resolve_source(virtual_file_path, block_index), depth
                )
            except MissingDataError as error:
                dependency, shape = _Dependency(set(), [to_missing_data_error(error)], set()), None
            name = expand_name(mapping.file_name, block_index)
            fallback = self._find_fallback(name, virtual_file_path, is_readable=bool(dependency.source_files))
            dependency = dependency._replace(fallbacks=dependency.fallbacks | fallback)
            if mapping.has_block_pattern and shape is None:  # the dataset ends where its numbered sources do
                yield dependency._replace(
                    errors=[] if not dependency.files or dependency.source_files else dependency.errors,
                    region=mapping.virtual_region,
                )
                return
            if shape is not None and (shape_error := _find_shape_error(mapping, shape)):
                dependency = dependency._replace(errors=[*dependency.errors, shape_error])
            yield dependency._replace(region=mapping.virtual_region)
            for region in () if shape is None else mapping.find_unfilled_regions(shape):
                yield _Dependency(set(), [_create_short_source_error(mapping, shape or ())], set(), region)

    def _scan_source_cached(self, path: Path, dataset_path: str, depth: int) -> tuple[_Dependency, Shape | None]:
        """Return the dependency on the dataset `dataset_path` in `path`, and its shape (None if missing), memoized.

        The dependency has an error if the sources form a cycle, or if `depth` reaches `_MAX_NESTING_DEPTH`.
        """
        key = path, dataset_path
        if key not in self._source_cache:
            # A source that leads back to this one during the scan finds this placeholder.
            cycle_error = SlabcutError(
                f"its virtual sources form a cycle, or nest more than {_MAX_NESTING_DEPTH} deep."
            )
            self._source_cache[key] = _Dependency({path}, [cycle_error], set()), ()
            if depth < _MAX_NESTING_DEPTH:
                self._source_cache[key] = self._scan_source(path, dataset_path, depth)
        return self._source_cache[key]

    def _scan_source(self, path: Path, dataset_path: str, depth: int) -> tuple[_Dependency, Shape | None]:
        """Return the dependency on the dataset `dataset_path` in `path`, and its shape (None if it is missing).

        This includes its nested sources, records their files in the identity, and updates `max_chunk_bytes`. Only
        `TooManyFilesError` is raised for a source that cannot be opened; other errors go into the dependency.
        """
        files, source_files, file = {path}, set(), None
        try:
            file = open_file(path)
            source_files.add(path)
            files |= find_linking_files(file, dataset_path)
            source = find_dataset(file, dataset_path)
        except TooManyFilesError:
            raise
        except SlabcutError as error:
            errors = [to_missing_data_error(error)]
            if file is not None and (other := _find_with_libhdf5(file, dataset_path)):
                errors.append(_create_working_directory_error(other.name))
            return _Dependency(files, errors, source_files), None
        track_file(self._access_policy.identity, source)
        self.max_chunk_bytes = max(self.max_chunk_bytes, math.prod(source.chunks or (0,)) * source.dtype.itemsize)
        nested_dependencies = self.scan_dataset(source, depth + 1)
        nested_errors = (error for dependency in reversed(nested_dependencies) for error in dependency.errors)
        errors = list({type(error): error for error in nested_errors}.values())  # one of each type
        source_files = files.union(*(dependency.source_files for dependency in nested_dependencies))
        files = files.union(*(dependency.files for dependency in nested_dependencies))
        self._access_policy.identity.record_files(files)
        fallbacks = frozenset().union(*(dependency.fallbacks for dependency in nested_dependencies))
        return _Dependency(files, errors, source_files, fallbacks=fallbacks), source.shape or ()


def _find_with_libhdf5(file: h5py.File, path: str) -> Path | None:
    """Return the file of the dataset `path` if libhdf5 finds one, as it does through the working directory."""
    with contextlib.suppress(*H5_ERRORS):
        if isinstance(dataset := file[encode_path(path)], h5py.Dataset):
            return get_file_path(dataset)
    return None
