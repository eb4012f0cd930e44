"""A Zarr array as a source, whose chunks are files or byte ranges of shards."""

import itertools
import math
import os
from collections.abc import Hashable, Iterator
from collections.abc import Set as AbstractSet
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numcodecs.checksum32 import CRC32C

from slabcut.engine.codecs.pipeline import CHECKSUM_BYTES
from slabcut.engine.config import config
from slabcut.engine.errors import DamagedChunkError
from slabcut.engine.formats.array_file import ArrayFile, FileArray
from slabcut.engine.formats.file_chunks import ChunkRange, FileChunkStore
from slabcut.engine.formats.zarr.directory import StoreDirectory, get_file_version
from slabcut.engine.formats.zarr.encoding import ArrayEncoding, Sharding
from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.projection import count_intersecting_chunks, iter_chunk_projections
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, ChunkStore, allocate_bytes
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.storage.local_file import LocalFile
from slabcut.engine.types import Array, ByteArray, Selection

_ABSENT_OFFSET = 2**64 - 1
_INDEX_ENTRY_BYTES = 16
_CACHED_INDEX_COUNT = 64


class _ChunkFile(NamedTuple):
    """The file of a chunk or a shard, in one version."""

    path: str
    size: int
    version: Hashable

    def open(self) -> LocalFile:
        """Open the file. Raise OSError if it has another version, to which known offsets would not apply."""
        file = LocalFile(self.path)
        if get_file_version(os.fstat(file.fileno())) != self.version:
            raise OSError("its file was written during the read")
        return file


class _FileSet(NamedTuple):
    """The chunk files under a cached region, as one `Versioned` object."""

    paths: tuple[str, ...]

    def get_version(self) -> Hashable:
        """Return the version of each file, or None for an absent one."""
        return tuple(status and get_file_version(status) for status in map(_stat_if_present, self.paths))


class ZarrArray(FileArray):
    """An array of a Zarr store."""

    def __init__(
        self, file: ArrayFile, path: str, directory: StoreDirectory, encoding: ArrayEncoding, document_path: Path
    ) -> None:
        """Describe the array `path` in `directory`, whose metadata file `document_path` declares `encoding`."""
        chunks, filters = encoding.chunk_shape or None, encoding.find_closest_filters()
        metadata = ArrayMetadata(file.format_name(path), encoding.shape, encoding.dtype, chunks=chunks, filters=filters)
        super().__init__(file, path, metadata)
        self.directory, self.encoding, self.document_path = directory, encoding, document_path
        self.metadata_files = {document_path}
        self.key_prefix = f"{path}/".lstrip("/")
        self._file_shape = encoding.sharding.shard_shape if encoding.sharding else encoding.chunk_shape
        self.codec_names = tuple(map(escape_text, encoding.list_codec_names()))
        if encoding.sharding:
            self.storage = f"shards {'x'.join(map(str, self._file_shape))}"
        self.identity.track_directory(document_path.parent)

    def create_store(self) -> ChunkStore | ArrayReader:
        store = ZarrChunkStore(self)
        is_decoded_to_bytes = self.metadata.shape and not self.metadata.dtype.hasobject
        return store if is_decoded_to_bytes else ArrayReader("zarr", partial(_read_by_chunk, store))

    def require_valid_addresses(self) -> None:
        """Raise `SourceChangedError` if the array's metadata file has changed, so that its chunks may not fit it."""
        self.identity.check_unchanged([self.document_path])

    def _list_chunk_paths(self, selection: Selection) -> list[str] | None:
        """Return the paths of the chunk or shard files under `selection`, or None if there are too many to check."""
        axes = list(zip(selection, self._file_shape, strict=True))
        if math.prod(itertools.starmap(count_intersecting_chunks, axes)) > config.max_tracked_chunk_files:
            return None
        keys = map(self.encoding.format_key, itertools.product(*itertools.starmap(_iter_chunk_indices, axes)))
        return [self.directory.get_path(self.key_prefix + key) for key in keys]

    def get_own_files(self, selection: Selection | None) -> set[Path]:
        """Return the metadata files, and the chunk files under `selection` or else the array's directory."""
        paths = None if selection is None else self._list_chunk_paths(selection)
        return self.metadata_files | ({self.document_path.parent} if paths is None else set(map(Path, paths)))

    def get_byte_stores(self, selection: Selection) -> AbstractSet[Versioned]:
        return {_FileSet(tuple(paths))} if (paths := self._list_chunk_paths(selection)) else set()

    def measure_stored_bytes(self) -> int | None:
        paths = self._list_chunk_paths(tuple(map(range, self.metadata.shape))) if self.metadata.nbytes else []
        return None if paths is None else sum(status.st_size for status in map(_stat_if_present, paths) if status)


class ZarrChunkStore(FileChunkStore[_ChunkFile]):
    """The chunks of a Zarr array. One without a file, or without an entry in its shard, has the fill value."""

    def __init__(self, array: ZarrArray) -> None:
        """Serve the chunks of `array`."""
        super().__init__(array, array.encoding.fill_value)
        self._directory, self._encoding, self._key_prefix = array.directory, array.encoding, array.key_prefix
        self._document_path, self._has_checksum = array.document_path, array.encoding.has_checksum
        self.pipeline = array.encoding.create_pipeline(array.metadata.chunk_bytes)
        self._read_index = lru_cache(_CACHED_INDEX_COUNT)(_read_shard_index)

    def _find_chunk_file(self, file_coords: tuple[int, ...]) -> _ChunkFile | None:
        """Return the file of the chunk or shard at `file_coords`, or None if there is none."""
        status = self._directory.find_file(key := self._key_prefix + self._encoding.format_key(file_coords))
        return status and _ChunkFile(self._directory.get_path(key), status.st_size, get_file_version(status))

    def locate_ranges(self, chunk_coords: list[list[int]]) -> list[ChunkRange[_ChunkFile] | None]:
        if sharding := self._encoding.sharding:
            ranges = self._locate_in_shards(np.array(chunk_coords, np.int64), sharding)
        else:
            files = (self._find_chunk_file(tuple(coords)) for coords in chunk_coords)
            ranges = [file and ChunkRange(file, 0, file.size) for file in files]
        if not all(ranges):  # the chunks of a deleted store must not read as the fill value
            self._identity.check_unchanged([self._document_path])
        return ranges

    def _locate_in_shards(self, chunk_coords: Array, sharding: Sharding) -> list[ChunkRange[_ChunkFile] | None]:
        """Return the byte range of each inner chunk at a row of `chunk_coords`, or None for an absent one."""
        inner_grid_shape = tuple(map(int.__floordiv__, sharding.shard_shape, self.chunk_shape))
        shard_coords, inner_coords = np.divmod(chunk_coords, inner_grid_shape)
        entry_indices = np.ravel_multi_index(tuple(inner_coords.T), inner_grid_shape).tolist()
        slots_by_shard: dict[tuple[int, ...], list[int]] = {}
        for slot, coords in enumerate(map(tuple, shard_coords.tolist())):
            slots_by_shard.setdefault(coords, []).append(slot)
        ranges: list[ChunkRange[_ChunkFile] | None] = [None] * len(chunk_coords)
        for coords, slots in slots_by_shard.items():
            if file := self._find_chunk_file(coords):
                try:
                    index = self._read_index(file, math.prod(inner_grid_shape), sharding)
                except (OSError, ValueError) as error:
                    name = self._directory.format_key(self._key_prefix + self._encoding.format_key(coords))
                    raise DamagedChunkError(f"{self.metadata.name}: the shard {name} is damaged: {error}.") from None
                entries = index[[entry_indices[slot] for slot in slots]].tolist()
                for slot, (offset, size) in zip(slots, entries, strict=True):
                    ranges[slot] = None if offset == size == _ABSENT_OFFSET else ChunkRange(file, offset, size)
        return ranges

    def open_file(self, file_key: _ChunkFile) -> LocalFile:
        return file_key.open()

    def strip_checksum(self, data: ByteArray) -> int:
        return _verify_checksum(data) if self._has_checksum else len(data)

    def decode_chunk(self, chunk_coords: list[int], data: ByteArray) -> Array:
        return self._encoding.decode_chunk(data)


def _read_by_chunk(store: ZarrChunkStore, selection: Selection, out: Array, context: ExecutionContext) -> None:
    """Read `selection` of a scalar or variable-length array from `store` into `out`, unless `context` is cancelled."""
    if not selection:
        out[...] = store.read_chunk(())
        return
    for chunk_coords, chunk_selection, out_selection in iter_chunk_projections(selection, store.chunk_shape):
        context.raise_if_cancelled()
        out[out_selection] = store.read_chunk(chunk_coords)[chunk_selection]


def _read_shard_index(file: _ChunkFile, entry_count: int, sharding: Sharding) -> Array:
    """Return the `entry_count` pairs of offset and size in the shard `file`. Raise ValueError if they are damaged."""
    index_bytes = entry_count * _INDEX_ENTRY_BYTES + CHECKSUM_BYTES * sharding.has_index_checksum
    if index_bytes > file.size:
        raise ValueError("it is shorter than its index")
    data = allocate_bytes(index_bytes)
    file.open().read_into(0 if sharding.is_index_first else file.size - index_bytes, data.data)
    return data[: _verify_checksum(data) if sharding.has_index_checksum else None].view("<u8").reshape(-1, 2)


def _verify_checksum(data: ByteArray) -> int:
    """Return the size of `data` without its trailing CRC-32C. Raise ValueError if the checksum is wrong."""
    size = len(data) - CHECKSUM_BYTES
    if size < 0 or CRC32C.checksum(data[:size].tobytes()) != int.from_bytes(data[size:].data, "little"):
        raise ValueError("its CRC-32C checksum is wrong, so it may be truncated")
    return size


def _iter_chunk_indices(indices: range, chunk_extent: int) -> Iterator[int]:
    """Yield the index of each chunk of `chunk_extent` elements that contains one of `indices`."""
    if indices.step > chunk_extent:
        return (index // chunk_extent for index in indices)
    return iter(range(indices[0] // chunk_extent, indices[-1] // chunk_extent + 1))


def _stat_if_present(path: str) -> os.stat_result | None:
    """Return the status of `path`, or None if it is missing or inaccessible."""
    try:
        return os.stat(path)
    except OSError:
        return None
