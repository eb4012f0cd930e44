"""Reads a plane that is binned, resized or projected, with progress and through the viewer's cache."""

from collections.abc import Callable
from dataclasses import replace

from slabcut.engine.config import config
from slabcut.engine.errors import CancelledError, SlabcutError
from slabcut.engine.execution.computed import ComputedSource, find_computed_source
from slabcut.engine.execution.decoded_region import DecodedRegion, load_into_cache
from slabcut.engine.execution.evaluator import get_source_selection
from slabcut.engine.execution.reduction.progressive import read_progressively
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.preview.cache import PreviewCache
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayReader, DerivedSource, Source
from slabcut.engine.types import Array


class _CachedSource(DerivedSource):
    """`parent_source`, with the values of a region of it served from memory. Nothing else may be read."""

    def __init__(self, parent_source: Source, region: DecodedRegion) -> None:
        """Keep the metadata of `parent_source`, and read from `region`."""
        super().__init__(parent_source)
        self.metadata, self._region = parent_source.metadata, region

    @property
    def store(self) -> ArrayReader:
        """The reader of the decoded region."""
        return self._region.store


def read_computed_plane(
    plane: ArrayExpression, cache: PreviewCache, context: ExecutionContext, on_progress: Callable[[Array, float], None]
) -> Array:
    """Return the values of `plane`, whose source is computed. They equal those that an export writes.

    `on_progress` is called periodically with the values so far and the fraction of the input that has been read. The
    computed values are cached before any cast or transposition, so a change of those does not compute them again.
    """
    source, selection = plane.source, get_source_selection(plane)
    if selection is None:
        return cache.read(plane, context)

    def report_progress(values: Array, fraction: float) -> None:
        """Pass the partial `values` of the selection, converted like `plane`, and `fraction` to `on_progress`."""
        try:
            on_progress(DecodedRegion(source, selection, context, lambda *_: values).read(plane, context), fraction)
        except CancelledError:
            raise
        except SlabcutError:  # an exact cast can reject a partial value and accept the final one
            return

    def read_values(expression: ArrayExpression, context: ExecutionContext) -> Array:
        """Return the values of `expression` with `context`, and report the progress."""
        return read_progressively(
            _serve_input_from_cache(expression, expression, cache, context), context, report_progress
        )

    region = cache.find_value(source, selection, context.raise_if_cancelled) or load_into_cache(
        cache, source, selection, source.get_byte_stores(selection), context, read_values
    )
    return region.read(plane, context)


def is_quickly_computed(plane: ArrayExpression, cache: PreviewCache) -> bool:
    """Return True if the stored input of `plane` is small enough to be read through `cache`."""
    computed, selection = find_computed_source(plane.source), get_source_selection(plane)
    if computed and selection:
        return is_quickly_computed(computed.map_selection(selection), cache)
    return cache.compute_region_bytes(plane) <= config.max_cached_input_bytes


def _serve_input_from_cache(
    expression: ArrayExpression, requested: ArrayExpression, cache: PreviewCache, context: ExecutionContext
) -> ArrayExpression:
    """Return `expression` with its stored input in `cache`, if the input of its part `requested` is small.

    Stepping and dragging then decode nothing that the source pane has decoded.
    """
    source, selection = expression.source, get_source_selection(requested)
    if selection is None:
        return expression
    if isinstance(source, ComputedSource):
        cached_input = _serve_input_from_cache(source.input_expression, source.map_selection(selection), cache, context)
        return replace(expression, source=source.with_input(cached_input))
    region = cache.find_value(source, selection, context.raise_if_cancelled)
    if region is None and is_quickly_computed(requested, cache):
        region = cache.load_region(requested, context)
    return expression if region is None else replace(expression, source=_CachedSource(source, region))
