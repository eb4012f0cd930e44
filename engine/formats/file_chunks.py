"""The base of the chunk stores whose chunks are byte ranges of ordinary files."""

import itertools
import operator
from abc import abstractmethod
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from slabcut.engine.codecs.framing import ChunkDecodeError, EncodedChunks
from slabcut.engine.errors import DamagedChunkError, SlabcutError
from slabcut.engine.formats.array_file import FileArray
from slabcut.engine.formats.hdf5.chunk_store import create_damaged_chunk_error
from slabcut.engine.formatting import escape_text, format_bytes
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import Allocator, ChunkStore, FetchedChunks, allocate_bytes
from slabcut.engine.storage.local_file import LocalFile
from slabcut.engine.types import MAX_CHUNK_BYTES, Array, ByteArray, IntArray, Shape

FileKey = TypeVar("FileKey", bound=Hashable)

_MAX_EXPANSION_FACTOR, _MAX_OVERHEAD_BYTES = 16, 2**20


class ChunkRange(NamedTuple, Generic[FileKey]):
    """The stored bytes of one chunk."""

    file_key: FileKey
    offset: int
    size: int
    is_regular: bool = True
    """False if the store's `pipeline` does not apply to this chunk."""


class FileChunkStore(ChunkStore, Generic[FileKey]):
    """Reads chunks by their byte ranges. A backend decodes those that `pipeline` describes, and the store the rest."""

    def __init__(self, array: FileArray, fill_value: Array) -> None:
        """Serve the chunks of `array`. One that is not stored has `fill_value`, a scalar array.

        Raise `SlabcutError` if the chunks exceed 4 GiB.
        """
        self.metadata, self._identity = array.metadata, array.identity
        if (chunk_bytes := self.metadata.chunk_bytes) > MAX_CHUNK_BYTES:
            raise SlabcutError(f"{self.metadata.name} has chunks of {format_bytes(chunk_bytes)}; the limit is 4 GiB.")
        self.chunk_shape = self.metadata.chunks or ()
        self._fill_value = fill_value.reshape((1,) * len(self.chunk_shape))
        self._max_stored_bytes = (
            MAX_CHUNK_BYTES if fill_value.dtype.hasobject else _MAX_EXPANSION_FACTOR * chunk_bytes + _MAX_OVERHEAD_BYTES
        )

    @abstractmethod
    def locate_ranges(self, chunk_coords: list[list[int]]) -> list[ChunkRange[FileKey] | None]:
        """Return the byte range of each chunk at `chunk_coords`, or None for one that is not stored."""

    @abstractmethod
    def open_file(self, file_key: FileKey) -> LocalFile:
        """Open the file of a `ChunkRange`. Raise OSError or `SlabcutError` if that fails."""

    @abstractmethod
    def decode_chunk(self, chunk_coords: list[int], data: ByteArray) -> Array:
        """Return the values, in the chunk shape, of a chunk that no backend decodes. Any exception means damage."""

    def strip_checksum(self, data: ByteArray) -> int:
        """Return the size of the chunk `data` without a trailing checksum. Raise ValueError if that is wrong."""
        return len(data)

    def fetch_chunks(self, chunk_coords: IntArray, allocate: Allocator, context: ExecutionContext) -> FetchedChunks:
        """Fetch the chunk at each row of `chunk_coords` into a buffer from `allocate`. Raise if one is damaged."""
        with self._identity.report_changes():
            return self._fetch_chunks(chunk_coords.tolist(), allocate)

    def _fetch_chunks(self, chunk_coords: list[list[int]], allocate: Allocator) -> FetchedChunks:
        """Fetch the chunks at `chunk_coords` into a buffer from `allocate`, opening each file once."""
        ranges, fetched = self.locate_ranges(chunk_coords), FetchedChunks()
        slots_by_file: dict[FileKey, list[tuple[int, ChunkRange[FileKey]]]] = {}
        for slot, chunk_range in enumerate(ranges):
            if chunk_range:
                if chunk_range.size > self._max_stored_bytes:
                    raise self.create_damage_error(chunk_coords[slot], f"has {format_bytes(chunk_range.size)}")
                slots_by_file.setdefault(chunk_range.file_key, []).append((slot, chunk_range))
        if missing_slots := [slot for slot, chunk_range in enumerate(ranges) if not chunk_range]:
            fetched.decoded.append((np.array(missing_slots), self._fill_value))
        bounds = [0, *itertools.accumulate(chunk_range.size if chunk_range else 0 for chunk_range in ranges)]
        data, encoded_rows = allocate(bounds[-1]), []
        for file_key, entries in slots_by_file.items():
            slot = entries[0][0]
            try:
                file = self.open_file(file_key)
                for slot, chunk_range in entries:
                    chunk = data[bounds[slot] : bounds[slot + 1]]
                    file.read_into(chunk_range.offset, chunk.data)
                    if self.pipeline and chunk_range.is_regular:
                        encoded_rows.append((slot, bounds[slot], self.strip_checksum(chunk)))
                    else:
                        fetched.decoded.append((np.array([slot]), self._decode_checked(chunk_coords[slot], chunk)))
            except (OSError, ValueError, OverflowError) as error:
                reason = error.strerror.lower() if isinstance(error, OSError) and error.strerror else error
                raise self.create_damage_error(chunk_coords[slot], f"cannot be read: {reason}") from None
        if self.pipeline and encoded_rows:
            slots, starts, sizes = np.array(sorted(encoded_rows), np.int64).T.copy()
            fetched.encoded.append((slots, EncodedChunks(self.pipeline, data, starts, sizes)))
        return fetched

    def _decode_checked(self, chunk_coords: list[int], data: ByteArray) -> Array:
        """Return the values of the chunk `data` at `chunk_coords`. Raise `DamagedChunkError` if decoding fails."""
        record_read_path("format library")
        try:
            return self.decode_chunk(chunk_coords, data)
        except Exception as error:  # each codec raises its own exception types
            raise self.create_damage_error(chunk_coords, f"cannot be decoded: {str(error)[:200]}") from None

    def fetch_chunk(self, chunk_coords: Shape) -> ByteArray | None:
        """Return the encoded chunk at `chunk_coords`, or None if it is irregular or not stored."""
        with self._identity.report_changes():
            if not ((chunk_range := self.locate_ranges([list(chunk_coords)])[0]) and chunk_range.is_regular):
                return None
            try:
                data = allocate_bytes(min(chunk_range.size, self._max_stored_bytes + 1))
                self.open_file(chunk_range.file_key).read_into(chunk_range.offset, data.data)
                return data[: self.strip_checksum(data)] if len(data) <= self._max_stored_bytes else None
            except (OSError, ValueError, OverflowError):  # `fetch_chunks` reports it
                return None

    def read_chunk(self, chunk_coords: Shape) -> Array:
        """Return the values of the chunk at `chunk_coords`, in a store without a `pipeline`."""
        with self._identity.report_changes():
            values = self._fetch_chunks([list(chunk_coords)], allocate_bytes).decoded[0][1]
        return np.broadcast_to(values, self.chunk_shape)

    def create_error(self, chunk_coords: Shape, error: ChunkDecodeError) -> SlabcutError:
        """Return the error for the chunk at `chunk_coords`, whose decoding raised `error`."""
        return self.create_damage_error(list(chunk_coords), str(error))

    def create_damage_error(self, chunk_coords: list[int], reason: str) -> DamagedChunkError:
        """Return the error for the chunk at `chunk_coords`. `reason` is a predicate, such as "cannot be decoded"."""
        offset = tuple(map(operator.mul, chunk_coords, self.chunk_shape))
        return create_damaged_chunk_error(self.metadata.name, offset, escape_text(reason.rstrip(".")))
