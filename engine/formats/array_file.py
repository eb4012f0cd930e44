"""The base of the formats other than HDF5: a file or store that is a tree of groups and arrays."""

import contextlib
import fnmatch
import itertools
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import MAX_SEARCHED_ENTRIES, Catalog, create_main_data_error
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.path_patterns import RECURSIVE_WILDCARD, validate_path_count
from slabcut.engine.formats.summaries import create_summary, format_attribute_value
from slabcut.engine.formatting import escape_text, get_natural_sort_key
from slabcut.engine.model.cf import read_string
from slabcut.engine.model.metadata import Attributes
from slabcut.engine.model.nodes import DatasetSummary, MainDataset, NodeDetails, NodeInfo, choose_default_entry
from slabcut.engine.model.references import iter_search_paths, list_references
from slabcut.engine.sources.auxiliary import collect_auxiliary_sources
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, ChunkStore, ResolutionLevel, Source
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.types import MAX_EXTENT, MAX_RANK, Selection

if TYPE_CHECKING:
    from slabcut.engine.formats.array_stack import ArrayStack


class ArrayFile(Catalog):
    """An open file or store. Its arrays record their files in `identity`, and become unreadable when it is closed."""

    def __init__(self, access_policy: AccessPolicy) -> None:
        """Refer to `access_policy.root_file`, without reading it."""
        self.access_policy, self.file_path = access_policy, access_policy.root_file
        self.identity = access_policy.identity
        self.is_closed = False

    @abstractmethod
    def find_entry(self, path: str) -> NodeInfo | None:
        """Return the entry at `path`, or None if there is none. Raise `SlabcutError` if it is unreadable."""

    @abstractmethod
    def list_member_names(self, path: str) -> list[str]:
        """Return the names of the members of `path` in any order. An array has none."""

    @abstractmethod
    def read_attributes(self, path: str) -> Attributes:
        """Return the attributes of the group or array `path`, as values that h5py can write."""

    @abstractmethod
    def create_array(self, path: str) -> "FileArray":
        """Return the existing array `path` as a source, with only its storage properties as metadata."""

    def describe_array(self, array: "FileArray") -> None:
        """Add what the format's conventions say of `array` to its metadata. By default, add nothing."""

    def get_dimension_names(self, path: str) -> tuple[str, ...]:
        """Return the declared name, or "", of each dimension of the array `path`. By default none is declared."""
        return ()

    def find_declared_main_paths(self, path: str) -> tuple[str, list[str]]:
        """Return the convention that names the main arrays of the group `path`, and their paths, or ("", [])."""
        return "", []

    def read_global_attributes(self) -> Attributes:
        """Return the attributes of the root group that hold for any array that is exported from it."""
        return self.read_attributes("/")

    def get_group_files(self) -> set[Path]:
        """Return the files that describe the groups that have been read."""
        return {self.file_path}

    def close(self) -> None:
        self.is_closed = True

    def format_name(self, path: str) -> str:
        """Return the name of the object at `path` for messages, such as "cells.zarr::/0"."""
        return escape_text(f"{self.file_path.name}::{path}")

    def require_entry(self, path: str) -> NodeInfo:
        """Return the entry at `path`. Raise `SlabcutError` if it is missing or unreadable."""
        if (entry := self.find_entry(path)) is None:
            location = escape_text(f"{path} in {self.file_path.name}")
            raise SlabcutError(f"There is no {location}. `slabcut info` lists what the file holds.")
        return entry

    def open_array(self, path: str) -> "FileArray":
        """Open the array `path` with all its metadata. Raise `SlabcutError` if it is missing, a group or unreadable."""
        if self.is_group(path):
            raise SlabcutError(escape_text(f"{path} in {self.file_path.name} is not a dataset."))
        array = self.create_array(path)
        self.describe_array(array)
        return array

    def open_source(self, path: str) -> tuple[Source, str]:
        """Open the array, the group's main array or the stack that `path` names, so that closing it closes this file.

        Return the source and its path.
        """
        path = self.normalize_dataset_path(path)
        if self.is_pattern_or_list(path):
            stack = self.open_stack(path)
            stack.parent_source.owns_file = True
            return stack, path
        array = self.open_array(self.resolve_group_path(path) or path)
        array.owns_file = True
        return array, array.path

    def open_stack(self, path: str) -> "ArrayStack":
        from slabcut.engine.formats.array_stack import ArrayStack

        return ArrayStack(self, path, self.find_matching_paths(path))

    def has_link(self, path: str) -> bool:
        try:
            return self.find_entry(path) is not None
        except SlabcutError:
            return True

    def is_group(self, path: str) -> bool:
        return self.require_entry(path).kind == "group"

    def read_entry(self, path: str) -> NodeInfo:
        try:
            return self.require_entry(path)
        except SlabcutError as error:
            return NodeInfo(path, "broken", note=str(error))

    def list_member_paths(self, path: str) -> list[str]:
        return [posixpath.join(path, name) for name in sorted(self.list_member_names(path), key=get_natural_sort_key)]

    def iter_paths(self, path: str = "/") -> Iterator[str]:
        pending = [path]
        while pending:
            yield (path := pending.pop())
            with contextlib.suppress(SlabcutError):  # its entry gives the reason
                pending += reversed(self.list_member_paths(path))

    def expand_pattern(self, pattern: str) -> list[str]:
        paths = ["/"]
        for component in filter(None, pattern.split("/")):
            if component == RECURSIVE_WILDCARD:
                paths = list(dict.fromkeys(itertools.chain.from_iterable(map(self.iter_paths, paths))))
            else:
                paths = [
                    member
                    for path in paths
                    for member in self.list_member_paths(path)
                    if (name := posixpath.basename(member)) == component or fnmatch.fnmatchcase(name, component)
                ]
            validate_path_count(paths, pattern)
        return [path for path in paths if self.read_entry(path).kind != "group"]

    def read_details(self, entry: NodeInfo) -> NodeDetails:
        details = self._describe_entry(entry, detailed=True)
        is_declared = entry.kind == "group" and self.find_declared_main_paths(entry.path)[1]
        return replace(details, main_dataset=self.describe_main_data(entry.path)) if is_declared else details

    def iter_details(self, path: str, *, detailed: bool) -> Iterator[NodeDetails]:
        return (self._describe_entry(self.read_entry(path), detailed=detailed) for path in self.iter_paths(path))

    def _describe_entry(self, entry: NodeInfo, *, detailed: bool) -> NodeDetails:
        """Return the details of `entry`, with attributes and coordinates if `detailed`. Errors go in `storage`."""
        try:
            attributes = self.read_attributes(entry.path) if detailed and entry.kind != "broken" else {}
            texts = {name: format_attribute_value(value) for name, value in attributes.items()}
            if entry.kind != "dataset":
                return NodeDetails(entry, attributes=texts)
            metadata = (array := self.open_array(entry.path)).metadata
        except SlabcutError as error:
            return NodeDetails(entry, storage=f"unreadable: {error}")
        conventions = (array.convention,) if array.convention else ()
        if detailed:
            summary = create_summary(metadata, conventions, read_string(attributes, "units"))
        else:
            summary = DatasetSummary(escape_text(metadata.layout), conventions)
        stored_bytes = array.measure_stored_bytes() if detailed else None
        storage = array.storage or "contiguous" * (metadata.chunks is None)
        return NodeDetails(entry, summary, metadata.chunks, array.codec_names, stored_bytes, storage, texts)

    def _find_main_candidates(self, path: str) -> tuple[str, list[NodeInfo]]:
        """Return the convention that declares the main data of the group `path`, or "", and the largest first."""
        convention, paths = self.find_declared_main_paths(path)
        # A broken array may be the main one, so another must not open in its place.
        all_entries = map(self.read_entry, paths or self.iter_paths(path))
        candidates = (entry for entry in all_entries if paths or entry.is_numeric or entry.kind == "broken")
        entries = list(itertools.islice(candidates, MAX_SEARCHED_ENTRIES))
        if not paths:
            entries = self._exclude_auxiliary_entries(entries) or entries
        return convention, sorted(entries, key=lambda entry: -entry.nbytes)

    def _exclude_auxiliary_entries(self, entries: Sequence[NodeInfo]) -> list[NodeInfo]:
        """Return `entries` without coordinates and other arrays that only describe other data."""
        auxiliary_paths = set()
        for entry in (entry for entry in entries if entry.kind == "dataset"):
            for reference in list_references(self.read_attributes(entry.path)):
                auxiliary_paths |= set(iter_search_paths(reference, entry.path)) - {entry.path}
            names = filter(None, self.get_dimension_names(entry.path))
            auxiliary_paths |= {posixpath.join(posixpath.dirname(entry.path), name) for name in names}
        return [entry for entry in entries if entry.path not in auxiliary_paths]

    def describe_main_data(self, path: str) -> MainDataset | None:
        convention, candidates = self._find_main_candidates(path)
        return MainDataset(candidates[0].path, convention or "the only data") if len(candidates) == 1 else None

    def find_default_entry(self, path: str) -> NodeInfo:
        entry = self.read_entry(path)
        candidates = self._find_main_candidates(path)[1] if entry.kind == "group" else []
        return choose_default_entry(candidates) if candidates else entry

    def resolve_group_path(self, path: str) -> str | None:
        if not self.is_group(path):
            return None
        if len(candidates := self._find_main_candidates(path)[1]) != 1:
            raise create_main_data_error(self.file_path.name, path, [(item.path, item.summary) for item in candidates])
        return candidates[0].path


class FileArray(Source):
    """The array at `path` in `file`."""

    owns_file = False
    """True if `close` closes the file."""
    convention = ""
    """The name of the convention that supplied the layout."""
    codec_names: tuple[str, ...] = ()
    storage = ""
    """A description of the storage for display, if it is neither plainly chunked nor contiguous."""
    find_levels: Callable[[], tuple[ResolutionLevel, ...]] = tuple

    def __init__(self, file: ArrayFile, path: str, metadata: ArrayMetadata) -> None:
        """Describe the array `path` of `file` by `metadata`. Raise `SlabcutError` if its shape exceeds the limits."""
        if len(metadata.shape) > MAX_RANK or not all(0 <= extent <= MAX_EXTENT for extent in metadata.shape):
            raise SlabcutError(f"{metadata.name} has more than {MAX_RANK} axes, or an axis longer than 2**62.")
        self.file, self.path, self.identity = file, path, file.identity
        self.metadata = replace(
            metadata,
            read_attributes=partial(file.read_attributes, path),
            read_global_attributes=file.read_global_attributes,
            read_auxiliary_variables=cache(
                lambda: collect_auxiliary_sources(self.metadata, path, self.open_related_dataset)
            ),
        )
        self.related_arrays: dict[str, FileArray] = {}
        """The arrays that describe this one, such as coordinates, by path. Their files count as its own."""
        self._store: ChunkStore | ArrayReader | None = None

    @abstractmethod
    def create_store(self) -> ChunkStore | ArrayReader:
        """Return the store of the array. Raise `SlabcutError` if its encoding is unsupported."""

    @abstractmethod
    def get_own_files(self, selection: Selection | None) -> set[Path]:
        """Return the files that hold or describe `selection`, or the whole array for None, without related arrays."""

    @abstractmethod
    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        """Return objects of which at least one changes its version whenever the values of `selection` change."""

    def measure_stored_bytes(self) -> int | None:
        """Return the size of the stored values, or None if measuring it would take long."""
        return self.metadata.nbytes

    @property
    def store(self) -> ChunkStore | ArrayReader:
        """The store, which is created on first use. Raises `SlabcutError` once the file is closed."""
        self.require_open()
        if self._store is None:
            self._store = self.create_store()
        return self._store

    def require_open(self) -> None:
        """Raise `SlabcutError` if the file is closed."""
        if self.file.is_closed:
            raise SlabcutError(f"{self.metadata.name} is closed. Read it before its file is closed.")

    def open_related_dataset(self, path: str) -> "FileArray":
        """Open the array `path`, absolute or relative to this array's group. Raise `SlabcutError` if it is missing."""
        self.require_open()
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), path))
        self.related_arrays[path] = array = self.file.open_array(path)
        return array

    def find_resolution_levels(self) -> tuple[ResolutionLevel, ...]:
        """Return the coarser levels of the array's pyramid, finest first."""
        return self.find_levels()

    def get_files(self) -> set[Path]:
        """Return the files and directories of this array and of its related arrays."""
        return self.get_own_files(None) | self._get_related_files()

    def get_selected_files(self, selection: Selection) -> set[Path]:
        """Return the files that hold or describe `selection`."""
        return self.get_own_files(selection) | self._get_related_files()

    def _get_related_files(self) -> set[Path]:
        """Return the files of the related arrays."""
        return {path for array in list(self.related_arrays.values()) for path in array.get_files()}

    def close(self) -> None:
        """Close the file if this array owns it."""
        if self.owns_file:
            self.file.close()
