"""A selection of a source that is decoded into memory, and the evaluation of expressions from it."""

import math
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from dataclasses import replace
from typing import TypeAlias, cast

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.cache import ChunkCache, find_relative_slice
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.runtime.copying import copy_array
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.sources.base import ArrayMetadata, ArrayReader, Source
from slabcut.engine.storage.byte_store import Versioned
from slabcut.engine.types import Array, Selection, get_subview

ReadFunction: TypeAlias = Callable[[ArrayExpression, ExecutionContext], Array]


def compute_selection_bytes(source: Source, selection: Selection) -> int:
    """Return the size of the decoded values of `selection` of `source`."""
    return math.prod(map(len, selection)) * source.metadata.dtype.itemsize


class DecodedRegion:
    """The values of `selection` of `source`, which the constructor reads. It holds no reference to `source`."""

    def __init__(
        self, source: Source, selection: Selection, context: ExecutionContext, read: ReadFunction | None = None
    ) -> None:
        """Read `selection` of `source` into memory with `context`, and record which decoders did so.

        `read` replaces `reader.read` for that.
        """
        values = (read or reader.read)(ArrayExpression.from_source(source, selection), context)

        def get_values(requested: Selection) -> Array:
            """Return a view of the decoded values at `requested`, which is in source indices within the region."""
            return get_subview(values, map(find_relative_slice, selection, requested))

        self._get_values, self._decoders = get_values, set(context.decoders)
        self.store = ArrayReader("", lambda requested, out, _: copy_array(get_values(requested), out))
        self._proxy_source = create_proxy_source(source.metadata, self.store)

    def read(self, expression: ArrayExpression, context: ExecutionContext, *, copy: bool = True) -> Array:
        """Return the values of `expression`, whose source selection is within this region, in C order.

        Unless `copy` is True, they may be a read-only view, which keeps the whole region in memory. Add the decoders
        that loaded the region to `context.decoders`.
        """
        context.decoders.update(self._decoders)
        if expression.is_contiguous_selection:
            context.raise_if_cancelled()
            values = self._get_values(cast("Selection", expression.ranges)).reshape(expression.shape)
            if not copy and values.flags.c_contiguous:
                values.flags.writeable = False
                return values
            out = np.empty(values.shape, expression.dtype)
            copy_array(values, out)
            return out
        return read_from_proxy(self._proxy_source, expression, context)


def load_into_cache(
    cache: ChunkCache[DecodedRegion],
    source: Source,
    selection: Selection,
    byte_stores: AbstractSet[Versioned],
    context: ExecutionContext,
    read: ReadFunction | None = None,
) -> DecodedRegion:
    """Read `selection` of `source` into a new entry of `cache`, and return the region.

    The entry may evict older ones, and expires when one of `byte_stores` changes. `read` replaces `reader.read`.
    """

    def get_versions() -> list[object]:
        """Return the current version token of each of `byte_stores`."""
        return [store.get_version() for store in byte_stores]

    with cache.reserve_entry(source, selection, compute_selection_bytes(source, selection), get_versions) as entry:
        entry.value = DecodedRegion(source, selection, context, read)
    return entry.value


def create_proxy_source(metadata: ArrayMetadata, store: ArrayReader) -> Source:
    """Return an unchunked source with the shape and dtype of `metadata`, whose values come from `store`."""
    source = ArraySource(np.broadcast_to(np.empty((), metadata.dtype), metadata.shape))
    source.store = store
    return source


def read_from_proxy(proxy_source: Source, expression: ArrayExpression, context: ExecutionContext) -> Array:
    """Return the values of `expression`, padding and casts included, with `proxy_source` in place of its source."""
    reader.measure_scale_ranges(expression, context)
    return reader.read(replace(expression, source=proxy_source), context)
