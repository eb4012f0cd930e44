"""The cache policy of `View.read`: detects reads that step along one axis, as a frame loop does, and prefetches.

Without it, a chunk that is several frames deep would be decoded again for each frame, on one core. Random reads cannot
be predicted, but a small dataset is cached whole once they have decoded that much data in excess.
"""

import functools
import os
import threading
import weakref

from slabcut.engine.codecs.pipeline import Codec
from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution import reader
from slabcut.engine.execution.decoded_region import (
    DecodedRegion,
    compute_selection_bytes,
    create_proxy_source,
    load_into_cache,
    read_from_proxy,
)
from slabcut.engine.execution.evaluator import get_source_selection
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.indexing.chunk_grid import ReadPlan
from slabcut.engine.runtime.cache import ChunkCache, contains_selection
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.tracing import record_read_path
from slabcut.engine.sources.base import ArrayReader, DerivedSource, Source
from slabcut.engine.types import Array, Selection

_MAX_CHEAP_COPY_BYTES = 2**17
_BACKOFF_READ_COUNT = 64
_MIN_READS_BEFORE_FULL_LOAD = 3
_MAX_MONITORED_STORES = 8
_MIN_READS_PER_LIBRARY_CHUNK = 8  # libhdf5 takes several times as long to decode a chunk


@functools.cache
def get_cache() -> ChunkCache[DecodedRegion]:
    """Return the cache that all sources of this process share. Each source has at most one region in it."""
    return ChunkCache(config.prefetch_cache_bytes)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_cache.cache_clear)  # another thread may hold its lock, or be loading


class _AccessPattern:
    """The recent reads of one source. It has no lock: a race between threads can only cost time."""

    def __init__(self) -> None:
        """Start with no recorded reads and no loaded selection."""
        self.loaded_selection: Selection | None = None
        """The selection that was last loaded into the cache."""
        self.library_proxy: tuple[Selection, Source] | None = None
        """The indices of chunks that decoded without error, and a source that reads them from the library's cache."""
        self._last_selection: Selection = ()
        self._last_step: tuple[int, int, int] | None = None
        """The axis, stride and thread of the last read, if it differed from the one before on a single axis."""
        self._sequential_read_count = 0
        """The number of times that the step has repeated. It is negative while prefetching is suspended."""
        self._wasted_bytes: int | None = 0
        """The bytes decoded but not requested. None after the only attempt to cache the whole dataset."""

    def record_read(self, requested: Selection) -> None:
        """Extend the current sequence of equal steps with a read of `requested`, or start a new sequence.

        A new sequence, or suspended prefetching, also drops `library_proxy`.
        """
        previous, self._last_selection = self._last_selection, requested
        moves = [
            # Reads from several threads are not treated as a loop, since they already use several cores.
            (axis, new_range.start - old_range.start, threading.get_ident())
            for axis, (old_range, new_range) in enumerate(zip(previous, requested, strict=False))
            if old_range != new_range
        ]
        step = moves[0] if len(moves) == 1 else None
        self._sequential_read_count = self._sequential_read_count + 1 if step and step == self._last_step else 0
        self._last_step = step
        if self._sequential_read_count <= 0:
            self.library_proxy = None

    def suspend_prefetch(self) -> None:
        """Disable prefetching for the next `_BACKOFF_READ_COUNT` sequential reads, since it would be wasted again."""
        self.loaded_selection, self._sequential_read_count = None, -_BACKOFF_READ_COUNT

    def choose_selection_to_load(self, source: Source, requested: Selection) -> Selection | None:
        """Return the superset of `requested` to load after a cache miss, or None to read only `requested`.

        Suspend prefetching if the last loaded selection contained `requested`, since that region was lost before its
        use.
        """
        if self.loaded_selection and contains_selection(self.loaded_selection, requested):
            self.suspend_prefetch()  # the region was evicted or outdated before the reads reached its end
        return self._predict_loop_selection(source, requested) or self._choose_whole_dataset(source, requested)

    def _predict_loop_selection(self, source: Source, requested: Selection) -> Selection | None:
        """Return `requested` extended along the loop's axis to a chunk boundary, or None if that saves no read.

        A long loop is also extended into further chunks, in proportion to its length so far.
        """
        read_count, last_step, chunks = self._sequential_read_count, self._last_step, source.metadata.chunks
        if not (read_count > 0 and last_step and chunks):
            return None
        axis, stride, _ = last_step
        indices, read_bytes = requested[axis], compute_selection_bytes(source, requested)
        step = stride if len(indices) == 1 else indices.step
        if stride <= 0 or stride % step or stride > len(indices) * step:
            return None
        extra_count = min(read_count // config.reads_per_speculative_read, config.max_speculative_bytes // read_bytes)
        last_index = indices[-1] + stride * extra_count * _should_speculate(source, read_bytes)
        stop = min((last_index // chunks[axis] + 1) * chunks[axis], source.metadata.shape[axis])
        extended = range(indices.start, stop, step)[: config.max_prefetch_region_bytes // (read_bytes // len(indices))]
        covers_next_read = extended and extended[-1] >= indices[-1] + stride
        return (*requested[:axis], extended, *requested[axis + 1 :]) if covers_next_read else None

    def _choose_whole_dataset(self, source: Source, requested: Selection) -> Selection | None:
        """Count what reading `requested` wastes. Return all of `source` once the total exceeds its size, else None.

        Only a small, filtered dataset without parts that fits in the free cache space is returned, and only once.
        """
        metadata, wasted_bytes = source.metadata, self._wasted_bytes
        dataset_bytes = metadata.nbytes
        # Unfiltered data gains little, and a program that has the file mapped could change it undetected.
        is_cacheable = metadata.filters and dataset_bytes <= config.max_prefetch_region_bytes and not source.has_parts
        if wasted_bytes is None or not is_cacheable:
            return None
        excess_bytes = _compute_decoded_bytes(source, requested) - compute_selection_bytes(source, requested)
        wasted_bytes += min(excess_bytes, dataset_bytes // _MIN_READS_BEFORE_FULL_LOAD)
        # It must fit without eviction, or datasets that are read alternately would keep evicting one another.
        should_load = wasted_bytes > dataset_bytes and dataset_bytes + get_cache().nbytes <= get_cache().budget_bytes
        self._wasted_bytes = None if should_load else wasted_bytes
        return tuple(map(range, metadata.shape)) if should_load else None


_access_patterns: weakref.WeakKeyDictionary[Source, _AccessPattern] = weakref.WeakKeyDictionary()


def read(expression: ArrayExpression, context: ExecutionContext) -> Array:
    """Return the values of `expression` as a new C-ordered array, from the process-wide cache if it has them.

    Record the access pattern, and prefetch into the cache for a loop along one axis or repeated reads of a small
    dataset.
    """
    source = expression.source
    # The bounding range of a list has chunks that the list skips.
    is_cacheable = source.metadata.chunks and not (expression.dtype.hasobject or expression.has_lists)
    if not is_cacheable or not (requested := get_source_selection(expression)):
        return reader.read(expression, context)
    pattern = _access_patterns.get(source) or _access_patterns.setdefault(source, _AccessPattern())
    pattern.record_read(requested)
    if (proxy := pattern.library_proxy) and proxy[0] == _compute_chunk_ranges(source, requested):
        record_read_path("library cache")
        return read_from_proxy(proxy[1], expression, context)
    if pattern.loaded_selection and (region := get_cache().find_value(source, requested, context.raise_if_cancelled)):
        source.require_open()
        return region.read(expression, context)
    if not (selection := pattern.choose_selection_to_load(source, requested)):
        return reader.read(expression, context)
    if region := _try_load_region(source, selection, context):
        pattern.loaded_selection = selection
        return region.read(expression, context)
    values = reader.read(expression, context)
    decoded_bytes = _compute_decoded_bytes(source, requested)
    has_chunk_reuse = decoded_bytes >= _MIN_READS_PER_LIBRARY_CHUNK * compute_selection_bytes(source, requested)
    if has_chunk_reuse and (store := source.get_caching_reader(decoded_bytes)):
        pattern.library_proxy = _compute_chunk_ranges(source, requested), create_proxy_source(source.metadata, store)
    else:
        pattern.suspend_prefetch()
    return values


def evict_source(source: Source) -> None:
    """Free the cached regions of `source` and of every source that is derived from the same dataset.

    Also forget the access pattern of `source`.
    """
    root_source = _find_root_source(source)
    _access_patterns.pop(source, None)
    get_cache().clear(lambda cached_source: _find_root_source(cached_source) is root_source)


def _find_root_source(source: object) -> object:
    """Return the source at the end of the `parent_source` chain of `source`."""
    return _find_root_source(source.parent_source) if isinstance(source, DerivedSource) else source


def _try_load_region(source: Source, selection: Selection, context: ExecutionContext) -> DecodedRegion | None:
    """Evict the cached region of `source`, read `selection` into the cache, and return the new region.

    Return None if `selection` is unreadable, or if changes to it cannot be detected cheaply.
    """
    cache, byte_stores = get_cache(), source.get_byte_stores(selection)
    cache.clear(lambda cached_source: cached_source is source)
    if not 0 < len(byte_stores) <= _MAX_MONITORED_STORES:
        return None
    try:
        return load_into_cache(cache, source, selection, byte_stores, context)
    except CancelledError:
        raise
    except SlabcutError:  # the error may concern data that is never requested
        return None


def _should_speculate(source: Source, read_bytes: int) -> bool:
    """Return True if a loop whose reads have `read_bytes` should prefetch chunks that it has not reached yet.

    A stack would open further parts. With a fast codec, copying a large frame out of the cache costs more than
    parallel decoding saves.
    """
    if source.has_parts or read_bytes <= _MAX_CHEAP_COPY_BYTES:
        return not source.has_parts
    if isinstance(store := source.store, ArrayReader):
        return not store.is_direct
    return store.pipeline is None or store.pipeline.codec not in (Codec.STORED, Codec.LZ4)


def _compute_chunk_ranges(source: Source, requested: Selection) -> Selection:
    """Return, for each axis, the range of chunk indices from the first to the last that `requested` intersects."""
    axes = zip(requested, source.metadata.chunks or (), strict=True)
    return tuple(range(indices[0] // extent, indices[-1] // extent + 1) for indices, extent in axes)


def _compute_decoded_bytes(source: Source, requested: Selection) -> int:
    """Return the decoded size of all chunks of `source` that `requested` intersects."""
    return ReadPlan(requested, source.metadata.chunks or ()).chunk_count * source.metadata.chunk_bytes
