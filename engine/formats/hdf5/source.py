"""An HDF5 dataset as a source."""

import os
import posixpath
import weakref
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import h5py

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.hdf5 import swmr
from slabcut.engine.formats.hdf5.array_metadata import apply_convention_metadata
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from slabcut.engine.formats.hdf5.conventions import read_conventions
from slabcut.engine.formats.hdf5.conventions.node import Node
from slabcut.engine.formats.hdf5.conventions.scales import NETCDF_DIMENSION_ONLY_NAME
from slabcut.engine.formats.hdf5.direct import create_direct_store
from slabcut.engine.formats.hdf5.errors import translate_errors
from slabcut.engine.formats.hdf5.external import AccessPolicy
from slabcut.engine.formats.hdf5.files import collect_opened_paths, get_file_path, is_writable
from slabcut.engine.formats.hdf5.libhdf5 import Libhdf5Reader
from slabcut.engine.formats.hdf5.paths import find_dataset, find_linking_files, is_in_same_file
from slabcut.engine.formats.hdf5.raw_file import get_raw_file
from slabcut.engine.formats.hdf5.rewrites import RewriteDetector
from slabcut.engine.formats.hdf5.tracking import track_file, track_paths
from slabcut.engine.formatting import decode_text, escape_text, format_bytes
from slabcut.engine.sources.auxiliary import collect_auxiliary_sources
from slabcut.engine.sources.base import ArrayReader, Source
from slabcut.engine.storage.byte_store import ByteStore
from slabcut.engine.types import MAX_CHUNK_BYTES, Selection


def has_numpy_byte_layout(dataset: h5py.Dataset) -> bool:
    """Return True if the decoded bytes of `dataset` are its NumPy array, with no conversion by libhdf5."""
    dtype = dataset.dtype
    return not (dtype.hasobject or dtype.shape) and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)


class Hdf5Array(Source):
    """A dataset as a source, with only its storage properties as metadata. `name` identifies it in messages.

    A stack creates one for each part, so it is cheap to create, and releases its file when it is garbage collected.
    """

    def __init__(self, dataset: h5py.Dataset, name: str, access_policy: AccessPolicy) -> None:
        """Read the storage metadata of `dataset`, and record its file in the identity of `access_policy`.

        `name` identifies the dataset in messages. Raise `SlabcutError` if it cannot be read.
        """
        self.dataset = dataset
        self._store: Hdf5ChunkStore | ArrayReader | None = None
        self._rewrite_detector: RewriteDetector | None = None
        self.identity = access_policy.identity
        with translate_errors(f"{name} cannot be read"):
            track_file(self.identity, dataset)
            self.has_numpy_layout = has_numpy_byte_layout(dataset)
            self.libhdf5 = Libhdf5Reader(dataset, name, access_policy, has_numpy_layout=self.has_numpy_layout)
        self.metadata = self.libhdf5.metadata

    @property
    def store(self) -> Hdf5ChunkStore | ArrayReader:
        """The fastest store that can read the dataset, created on first use. Raises `SlabcutError` once closed."""
        self.require_open()
        if self._store is None:
            self._store = self._create_store()
        return self._store

    def require_open(self) -> None:
        """Raise `SlabcutError` if this source or its dataset is closed."""
        if not self.libhdf5.is_open:
            raise SlabcutError(f"{self.metadata.name} is closed. Read it before its file is closed.")

    def require_valid_addresses(self) -> None:
        """Raise `SourceChangedError` if the file was rewritten, so that a read may have returned unrelated bytes."""
        if self._rewrite_detector is None:
            self.require_open()
            self._rewrite_detector = RewriteDetector(self.dataset)
        self._rewrite_detector.require_valid_addresses()

    def _create_store(self) -> Hdf5ChunkStore | ArrayReader:
        """Return the fastest store that can read the dataset. Raise `SlabcutError` if its chunks exceed 4 GiB."""
        metadata, libhdf5 = self.metadata, self.libhdf5
        if metadata.chunk_bytes > MAX_CHUNK_BYTES:
            raise SlabcutError(
                f"{metadata.name} has chunks of {format_bytes(metadata.chunk_bytes)}; the limit is 4 GiB."
            )
        if libhdf5.external_data and libhdf5.external_data.raw_storage:  # which takes no lock either
            return ArrayReader("CPU", libhdf5.read_selection, is_direct=True)
        is_direct = self.has_numpy_layout and not libhdf5.external_data
        store = create_direct_store(self.dataset, metadata, libhdf5.read) if is_direct else None
        return store or ArrayReader("libhdf5", libhdf5.read_selection)

    def open_related_dataset(self, path: str) -> "Hdf5Source":
        """Open the dataset `path`, absolute or relative to this dataset's group. Raise `SlabcutError` if missing."""
        self.require_open()
        return Hdf5Source(find_dataset(self.dataset.parent, path), self.libhdf5.access_policy)

    def get_containing_files(self) -> set[Path]:
        """Return a set with the file that contains the dataset, or an empty set if that file is in memory."""
        self.require_open()
        return {file_path} if os.path.exists(file_path := get_file_path(self.dataset)) else set()

    def get_files(self) -> set[Path]:
        """Return the dataset's file, and the files of its virtual sources or external raw storage."""
        return self.get_containing_files() | (
            external_data.get_files() if (external_data := self.libhdf5.external_data) else set()
        )

    def get_byte_stores(self, selection: Selection) -> set[ByteStore]:
        """Return a set with the byte store of the dataset's file, regardless of `selection`.

        The set is empty if the data is in other files, or the file cannot be read by address.
        """
        self.require_open()
        file = None if self.libhdf5.external_data else get_raw_file(self.dataset)
        return {file} if file else set()

    def close(self) -> None:
        """Close the reader and the store. The h5py dataset and its file stay open."""
        self.libhdf5.close()
        if self._store:
            self._store.close()
        self._store = None


class Hdf5Source(Hdf5Array):
    """A dataset as a source, with the metadata that its file's conventions give it.

    `file` is the file through which `path` was reached. If it is given, `close` closes it. Otherwise `dataset` is
    borrowed from the caller, and stays open.
    """

    def __init__(
        self, dataset: h5py.Dataset, access_policy: AccessPolicy, file: h5py.File | None = None, path: str | None = None
    ) -> None:
        """Read the storage and convention metadata of `dataset`, and record its files in `access_policy.identity`.

        `file` is the file through which `path` was reached, and `close` closes it. Without `file`, `dataset` is
        borrowed and stays open. `path` defaults to the dataset's name.
        """
        self._file, self.path = file, path or decode_text(dataset.name)
        self._related_sources: dict[str, Hdf5Source] = {}
        self.is_swmr_reader = swmr.is_swmr_reader(dataset)
        name = escape_text(f"{get_file_path(file or dataset).name}::{self.path}")
        if file is not None and not is_in_same_file(dataset.id, file.id):
            track_file(access_policy.identity, file)
            track_paths(access_policy.identity, find_linking_files(file, self.path))
        self.is_borrowed = file is None
        if file is not None and self.is_swmr_reader:
            dataset = swmr.acquire_shared_handle(dataset)
        super().__init__(dataset, name, access_policy)
        with translate_errors(f"{name} cannot be read"), collect_opened_paths() as linked_paths:
            convention_metadata = read_conventions(dataset, file, self.path)
            self._metadata_files = linked_paths | convention_metadata.files
            track_paths(self.identity, self._metadata_files)
            metadata = apply_convention_metadata(self.metadata, dataset, self.libhdf5.fill_value, convention_metadata)
        # A weak reference, so that dropping the last view closes the file without waiting for the cycle collector.
        open_variable = partial(Hdf5Source._open_variable, weakref.proxy(self))
        self.metadata = replace(
            metadata,
            read_auxiliary_variables=cache(partial(collect_auxiliary_sources, metadata, self.path, open_variable)),
        )

    def _open_variable(self, path: str) -> "Hdf5Source":
        """Open the related dataset `path`. Raise `SlabcutError` if it is missing or only declares a dimension."""
        source = self.open_related_dataset(path)
        if Node(source.dataset).get_string("NAME").startswith(NETCDF_DIMENSION_ONLY_NAME):
            raise SlabcutError(f"{source.metadata.name} is a dimension without values.")
        return source

    def get_caching_reader(self, decoded_bytes: int) -> ArrayReader | None:
        """Return a reader that uses libhdf5's chunk cache, or None unless `decoded_bytes` fit in that cache.

        The dataset must also have filters, and be writable or a borrowed SWMR reader, so that the cache is coherent.
        """
        # libhdf5 sees this process's writes, and another's after a refresh, which the owner of a borrowed dataset does.
        is_coherent = is_writable(self.dataset.id) or (self.is_swmr_reader and self.is_borrowed)
        fits_cache = decoded_bytes <= self.dataset.id.get_access_plist().get_chunk_cache()[1]
        is_usable = self.metadata.filters and is_coherent and fits_cache
        return ArrayReader("libhdf5", self.libhdf5.read_validated_chunks) if is_usable else None

    def has_grown(self) -> bool:
        """Refresh a SWMR dataset, and return True if its shape has changed since the source was opened.

        Return False for any other dataset. Raise `SlabcutError` if the source is closed or the refresh fails.
        """
        self.require_open()
        if not self.is_swmr_reader:
            return False
        with translate_errors(f"{self.metadata.name} cannot be followed"):
            swmr.refresh_dataset(self.dataset)
            return bool(self.dataset.shape + self.dataset.dtype.shape != self.metadata.shape)

    def open_related_dataset(self, path: str) -> "Hdf5Source":
        """Open the dataset `path`, absolute or relative to this dataset's group, as a source that closes with this one.

        If this dataset is behind an external link, as Eiger frames are, `path` may also be in the file that was opened.
        Its files, and those of the links to it, are added to this source's files.
        """
        with collect_opened_paths() as linked_paths:
            try:
                source = super().open_related_dataset(path)
            except SlabcutError:
                self.require_open()
                if self._file is None or is_in_same_file(self.dataset.id, self._file.id):
                    raise
                dataset = find_dataset(self._file, posixpath.join(posixpath.dirname(self.path), path))
                source = Hdf5Source(dataset, self.libhdf5.access_policy)
        self._related_sources[path] = source
        self._metadata_files |= linked_paths
        track_paths(self.identity, linked_paths)
        return source

    def get_files(self) -> set[Path]:
        """Return every file that the source refers to: its data, links, coordinates and related datasets."""
        return super().get_files() | self.get_metadata_files()

    def get_metadata_files(self) -> set[Path]:
        """Return the files of the dataset, its links, coordinates and size tables, but not its external data."""
        containing_files = self.get_containing_files()
        linking_files = find_linking_files(self._file, self.path) if self._file else set()
        return containing_files.union(
            linking_files,
            self._metadata_files,
            *(related_source.get_files() for related_source in self._related_sources.values()),
        )

    def close(self) -> None:
        """Close this source and its related sources and, unless they are borrowed, its dataset and file."""
        super().close()
        for related_source in self._related_sources.values():
            related_source.close()
        file, self._file = self._file, None
        if file is None:
            return
        if self.is_swmr_reader:
            swmr.release_shared_handle(self.dataset)
        elif self.dataset.id.valid:
            self.dataset.id.close()  # behind an external link it keeps the linked file open
        file.close()
