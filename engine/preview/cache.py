"""The cache policy of the viewer: each read loads the whole chunks that it intersects, as far as they fit."""

from collections.abc import Callable

from slabcut.engine.execution import reader
from slabcut.engine.execution.decoded_region import DecodedRegion, compute_selection_bytes, load_into_cache
from slabcut.engine.execution.evaluator import get_source_selection
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview.values import Tile
from slabcut.engine.runtime.cache import ChunkCache, contains_selection
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import Source
from slabcut.engine.types import Array, Selection


class PreviewCache(ChunkCache[DecodedRegion]):
    """A `ChunkCache` that every read fills.

    It also caches sources whose changes cannot be detected, so its owner calls `clear` when one of those grows.
    """

    def __init__(self, budget_bytes: int = 2**30) -> None:
        """Create an empty cache that holds up to `budget_bytes` of decoded data."""
        super().__init__(budget_bytes)
        self.overviews: list[tuple[object, Tile]] = []
        """The key and the tile of the latest overviews of large planes. The list is replaced, never modified."""

    def clear(self, should_evict: Callable[[object], bool] = lambda _: True) -> None:
        """Remove the overviews, and the entries of each source for which `should_evict(source)` is True."""
        self.overviews = []
        super().clear(should_evict)

    def read(self, expression: ArrayExpression, context: ExecutionContext) -> Array:
        """Return the decoded values of `expression`, through the cache if they fit, and else from the source.

        The array may be read-only, since copying a cached frame would take longer than displaying it.
        """
        region = self.load_region(expression, context)
        return region.read(expression, context, copy=False) if region else reader.read(expression, context)

    def load_region(self, expression: ArrayExpression, context: ExecutionContext) -> DecodedRegion | None:
        """Return a cached region that contains the source data of `expression`, and load it if necessary.

        Return None if `expression` reads no data, or more than a quarter of the budget.
        """
        source, requested = expression.source, get_source_selection(expression)
        if requested is None or compute_selection_bytes(source, requested) > self.budget_bytes // 4:
            return None
        if region := self.find_value(source, requested, context.raise_if_cancelled):
            return region
        selection = self._expand_to_chunks(source, requested)
        return load_into_cache(self, source, selection, source.get_byte_stores(selection), context)

    def find_loaded_region(self, expression: ArrayExpression) -> DecodedRegion | None:
        """Return the up-to-date cached region with the source data of `expression`, or None if there is none yet."""
        requested = get_source_selection(expression)
        loading = (entry.selection for entry in self._entries.get(expression.source, ()) if entry.value is None)
        if requested is None or any(contains_selection(selection, requested) for selection in loading):
            return None  # `find_value` would wait for a region that is being loaded
        return self.find_value(expression.source, requested, lambda: None)

    def compute_region_bytes(self, expression: ArrayExpression) -> int:
        """Return the size of the region that a cache miss for `expression` would load."""
        source, requested = expression.source, get_source_selection(expression)
        return 0 if requested is None else compute_selection_bytes(source, self._expand_to_chunks(source, requested))

    def _expand_to_chunks(self, source: Source, requested: Selection) -> Selection:
        """Return `requested` extended towards whole chunks, which are decoded anyway, up to a third of the budget."""
        chunks, max_bytes = source.metadata.chunks, self.budget_bytes // 3
        if chunks is None or any(indices.step > 1 for indices in requested):
            return requested
        expanded = [
            range(indices[0] // extent * extent, min(length, (indices[-1] // extent + 1) * extent))
            for indices, extent, length in zip(requested, chunks, source.metadata.shape, strict=True)
        ]
        while compute_selection_bytes(source, tuple(expanded)) > max_bytes and tuple(expanded) != requested:
            if not source.metadata.filters:  # large unfiltered chunks are read in part anyway
                return requested
            # Halving makes the regions of adjacent frames tile the chunk without overlap.
            axis = max(range(len(expanded)), key=lambda axis: len(expanded[axis]) / len(requested[axis]))
            indices, midpoint = requested[axis], len(expanded[axis]) // 2
            halves = expanded[axis][:midpoint], expanded[axis][midpoint:]
            expanded[axis] = next((half for half in halves if indices[0] in half and indices[-1] in half), indices)
        return tuple(expanded)
