"""The cache of decoded data. It decides what to retain and evict; its users decide what to load."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.types import Selection

Value = TypeVar("Value")

_MAX_ENTRY_COUNT = 256
_CANCEL_POLL_SECONDS = 0.02


def find_relative_slice(cached_indices: range, indices: range) -> slice | None:
    """Return the slice of `cached_indices` that equals `indices`, or None if one of `indices` is not among them."""
    if indices == cached_indices:
        return slice(None)
    if indices[0] not in cached_indices or indices[-1] not in cached_indices:
        return None
    step, remainder = divmod(indices.step, cached_indices.step) if len(indices) > 1 else (1, 0)
    return None if remainder else slice(cached_indices.index(indices[0]), cached_indices.index(indices[-1]) + 1, step)


def contains_selection(cached: Selection, requested: Selection) -> bool:
    """Return True if every element of `requested` is in `cached`."""
    return None not in map(find_relative_slice, cached, requested)


@dataclass(eq=False)
class CacheEntry(Generic[Value]):
    """The decoded `value` of `selection`, which is None until `load_finished` is set, and after a failed load."""

    source_reference: weakref.ref[object]
    selection: Selection
    nbytes: int
    get_version: Callable[[], object]
    version: object
    """The result of `get_version` from before the value was read."""
    last_use: int
    """The value of the cache's use counter when the entry was last created or found."""
    value: Value | None = None
    load_finished: threading.Event = field(default_factory=threading.Event)


class ChunkCache(Generic[Value]):
    """A thread-safe LRU cache of at most `budget_bytes`, keyed by source, selection and source version.

    The newest entry is retained even if it exceeds the budget. A source is referenced weakly, and its entries are freed
    with it, so a value must not refer to its source.
    """

    def __init__(self, budget_bytes: int) -> None:
        """Create an empty cache that evicts the least recently used entries to stay within `budget_bytes`."""
        self.budget_bytes = budget_bytes
        self._lock, self._use_counter = threading.RLock(), itertools.count()
        # The tuples are replaced and never modified, so that lookups need no lock.
        self._entries: weakref.WeakKeyDictionary[object, tuple[CacheEntry[Value], ...]] = weakref.WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        """The total size of the entries, including those that are being loaded."""
        with self._lock:
            return sum(map(attrgetter("nbytes"), itertools.chain(*self._entries.values())))

    def find_value(self, source: object, requested: Selection, raise_if_cancelled: Callable[[], None]) -> Value | None:
        """Return an up-to-date value of `source` whose selection contains `requested`, or None.

        If another thread is loading that value, wait for it, and call `raise_if_cancelled` periodically. An outdated
        entry is removed, and a hit becomes the most recently used entry.
        """
        for entry in self._entries.get(source, ()):
            if not contains_selection(entry.selection, requested):
                continue
            while entry.value is None and not entry.load_finished.wait(_CANCEL_POLL_SECONDS):
                raise_if_cancelled()
            if entry.get_version() != entry.version:
                self._remove_entry(entry)
            elif entry.value is not None:
                entry.last_use = next(self._use_counter)
                record_read_path("cache")
                return entry.value
        return None

    @contextlib.contextmanager
    def reserve_entry(
        self, source: object, selection: Selection, nbytes: int, get_version: Callable[[], object] = lambda: None
    ) -> Iterator[CacheEntry[Value]]:
        """Evict entries until `nbytes` more fit, and yield a new entry whose `value` the caller sets.

        The entry is dropped if the block sets no value, and expires when the result of `get_version` changes.
        """
        entry = CacheEntry[Value](
            weakref.ref(source), selection, nbytes, get_version, get_version(), next(self._use_counter)
        )
        with self._lock:
            self._evict_oldest(self.budget_bytes - nbytes)
            self._entries[source] = (entry, *self._entries.get(source, ()))
        try:
            yield entry
        finally:
            if entry.value is None:
                self._remove_entry(entry)
            entry.load_finished.set()

    def clear(self, should_evict: Callable[[object], bool] = lambda _: True) -> None:
        """Remove the entries of each source for which `should_evict(source)` is True. By default, remove all."""
        with self._lock:
            for source in [*filter(should_evict, self._entries)]:
                del self._entries[source]

    def _evict_oldest(self, max_bytes: int) -> None:
        """Remove the least recently used entries until the rest fit `max_bytes`, and one more entry fits the count."""
        entries = sorted(itertools.chain(*self._entries.values()), key=attrgetter("last_use"), reverse=True)
        total_bytes = self.nbytes
        while entries and (total_bytes > max_bytes or len(entries) >= _MAX_ENTRY_COUNT):
            total_bytes -= entries[-1].nbytes
            self._remove_entry(entries.pop())

    def _remove_entry(self, entry: CacheEntry[Value]) -> None:
        """Remove `entry`, unless it has been removed already."""
        with self._lock:
            if (source := entry.source_reference()) in self._entries:
                self._entries[source] = tuple([other for other in self._entries[source] if other is not entry])
