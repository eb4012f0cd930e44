"""The cache of compressed chunks in device memory, with which a repeated scan reads no file and uploads no data."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.runtime.blocks import compute_grid_shape
from slabcut.engine.sources.base import Source
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.types import IntArray, Selection

if TYPE_CHECKING:
    from slabcut.engine.execution.devices.cuda.uploaded import UploadedChunks

_MAX_CHUNK_COUNT = 2**24  # a source's index takes 8 bytes of host memory for each chunk
_DEVICE_BYTES_PER_TABLE_BYTE = 16  # so that the host's tables take at most a sixteenth of the budget


@dataclass
class _Page:
    """The `chunks` of one upload, what they cost of the budget, and the number of the last scan that used them."""

    chunks: UploadedChunks
    cost_bytes: int
    last_scan: int


@dataclass
class _SourceEntry:
    """The pages of one source by their number, which are valid while each byte store has the version in `versions`."""

    locations: IntArray
    """For each chunk of the grid, its page number and its index in that page. No page has the number 0."""
    versions: dict[Versioned, Hashable] = field(default_factory=dict)
    pages: dict[int, _Page] = field(default_factory=dict)


class ResidentCache:
    """The resident chunks of all sources, within `budget_bytes`. It is thread-safe, and references sources weakly."""

    def __init__(self, budget_bytes: int) -> None:
        """Create an empty cache for `budget_bytes` of device memory."""
        self.budget_bytes = budget_bytes
        self._lock, self._numbers = threading.RLock(), itertools.count(1)
        self._entries: weakref.WeakKeyDictionary[Source, _SourceEntry] = weakref.WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        """The part of the budget that is in use."""
        with self._lock:
            return sum(page.cost_bytes for entry in self._entries.values() for page in entry.pages.values())

    def begin_scan(self, source: Source, selection: Selection) -> ResidentScan | None:
        """Drop the chunks of `source` if its files have changed, and return the access for a scan of `selection`.

        Return None if `source` has too many chunks, or if changes to it cannot be detected.
        """
        grid_shape = compute_grid_shape(source.metadata.shape, source.metadata.chunks or ())
        if math.prod(grid_shape) > _MAX_CHUNK_COUNT or not (byte_stores := source.get_byte_stores(selection)):
            return None
        with self._lock:
            entry = self._entries.get(source)
            if (
                entry is None
                or any(store.get_version() != version for store, version in entry.versions.items())
                or len(byte_stores | entry.versions.keys()) > config.max_open_parts  # each keeps a file open
            ):
                entry = self._entries[source] = _SourceEntry(np.zeros((*grid_shape, 2), np.int32))
            entry.versions.update({store: store.get_version() for store in byte_stores - entry.versions.keys()})
            return ResidentScan(self, entry, next(self._numbers))

    def evict_source(self, source: Source) -> None:
        """Free the chunks of `source` and of the sources that it is derived from, which share its identity."""
        with self._lock:
            for cached_source in [other for other in self._entries if other.identity is source.identity]:
                del self._entries[cached_source]

    def clear(self) -> None:
        """Free all chunks."""
        with self._lock:
            self._entries.clear()

    def evict_pages(self, required_bytes: int, scan_number: int) -> bool:
        """Evict the least recently used pages until `required_bytes` more fit the budget, and return True if they do.

        Pages that the scan `scan_number` or a later one has used are kept. Otherwise, repeated scans of a source that
        exceeds the budget would evict each page just before they need it.
        """
        with self._lock:
            excess_bytes = self.nbytes + required_bytes - self.budget_bytes
            if excess_bytes <= 0 or required_bytes > self.budget_bytes:
                return excess_bytes <= 0
            candidates = [
                (page.last_scan, -number, entry.pages)
                for entry in self._entries.values()
                for number, page in entry.pages.items()
                if page.last_scan < scan_number
            ]
            for _, negated_number, pages in sorted(candidates):
                if (excess_bytes := excess_bytes - pages.pop(-negated_number).cost_bytes) <= 0:
                    return True
            return False

    def add_page(self, entry: _SourceEntry, chunk_coords: IntArray, page: _Page) -> None:
        """Add `page`, which has the chunks at `chunk_coords`, to `entry`, if it fits the budget."""
        with self._lock:
            if self.evict_pages(page.cost_bytes, page.last_scan):
                entry.pages[number := next(self._numbers)] = page
                indices = np.arange(len(chunk_coords))
                entry.locations[tuple(chunk_coords.T)] = np.stack([np.full_like(indices, number), indices], axis=1)

    def find_pages(self, entry: _SourceEntry, chunk_coords: IntArray) -> list[tuple[_Page, IntArray, IntArray]]:
        """Return each page of `entry` that has some of `chunk_coords`, their indices in it, and their rows."""
        with self._lock:
            numbers, indices = entry.locations[tuple(chunk_coords.T)].T
            pages = [(number, entry.pages[number]) for number in set(numbers.tolist()) if number in entry.pages]
        return [(page, indices[rows := np.flatnonzero(numbers == number)], rows) for number, page in pages]


@dataclass(frozen=True)
class ResidentScan:
    """The access of the scan `number` to the resident chunks of one source."""

    cache: ResidentCache
    entry: _SourceEntry
    number: int

    def find_chunks(self, chunk_coords: IntArray) -> list[tuple[UploadedChunks, IntArray, IntArray]]:
        """Return each upload that has some of `chunk_coords`, their indices in it, and their rows in `chunk_coords`."""
        found = self.cache.find_pages(self.entry, chunk_coords)
        for page, _, _ in found:
            page.last_scan = max(page.last_scan, self.number)
        return [(page.chunks, indices, rows) for page, indices, rows in found]

    def reserve_bytes(self, size_bytes: int) -> bool:
        """Evict chunks of earlier scans until `size_bytes` more fit the budget, and return True if they do."""
        return self.cache.evict_pages(size_bytes, self.number)

    def add_chunks(self, chunk_coords: IntArray, chunks: UploadedChunks, size_bytes: int) -> None:
        """Retain `chunks`, which are at `chunk_coords` and take `size_bytes` on the device, if they fit the budget."""
        cost_bytes = max(size_bytes, chunks.table_bytes * _DEVICE_BYTES_PER_TABLE_BYTE)
        self.cache.add_page(self.entry, chunk_coords, _Page(chunks, cost_bytes, self.number))
